"""COCO's average precision, by pycocotools. Its matches are reweighted for the intervals."""

import io
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mlx_batch.jobs.boxes.cells import TrueObject
from mlx_batch.jobs.boxes.tasks import Box, corners, plain
from mlx_batch.jobs.scores.bootstrap import Bootstrap, Estimate
from mlx_batch.mlx_kernels.ops import HostArray

_THRESHOLDS = {"ap": slice(None), "ap50": slice(0, 1), "ap75": slice(5, 6)}
_BUDGET, _LEAST_RESAMPLES = 10_000_000, 100  # Boxes times resamples.


class Detections:
    """`add` each answer, and then `score` them."""

    def __init__(self) -> None:
        # By label, six numbers for each box: its answer, corners, and crowd flag or confidence.
        self._true: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._found: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._order: list[tuple[int, str]] = []
        self.unknown_labels = 0

    def add(
        self,
        boxes: list[Box],
        truth: list[TrueObject],
        labels: Sequence[str] | None,
        name: object = None,
    ) -> None:
        answer, name = len(self._order), "" if name is None else str(name)
        self._order.append((len(name), name) if name.isdecimal() else (0, name))
        asked = None if labels is None else set(map(plain, labels))
        for each in truth:
            self._true[plain(each.label)].extend((answer, *each.corners, each.crowd))
        for box in boxes:
            label = plain(box["label"])
            if label and (asked is None or label in asked):
                self._found[label].extend((answer, *corners(box), box["confidence"]))
            else:
                self.unknown_labels += 1

    def score(self, bootstrap: Bootstrap) -> dict[str, Estimate]:
        """Label by label, as the library would otherwise try every label on every image."""
        boxes = sum(map(len, self._found.values())) // 6
        weights = bootstrap.weights[1 : 1 + max(_LEAST_RESAMPLES, _BUDGET // max(boxes, 1))]
        # COCO gives a tie in confidence to the lower image id, whatever the order of the rows.
        by_id = sorted(range(len(self._order)), key=self._order.__getitem__)
        ranks, groups, estimates = np.argsort(by_id), bootstrap.groups[by_id], {}
        for suffix in "", "_conf1":
            by_label = []
            for label, listed in self._true.items():
                true, found = (np.array(a).reshape(-1, 6) for a in (listed, self._found[label]))
                for each in true, found:
                    each[:, 0] = ranks[each[:, 0].astype(int)]
                if suffix:
                    found[:, 5] = 1
                if not true[:, 5].all():
                    evaluation = _evaluated(true, found)
                    own = evaluation.eval["precision"].mean(axis=1).reshape(1, -1)
                    by_label.append(np.vstack([own, _resampled(evaluation, groups, weights)]))
            for name, thresholds in _THRESHOLDS.items() if by_label else ():
                values = np.array(by_label)[:, :, thresholds].mean(axis=2)  # NaN: no true box.
                means = np.ma.masked_invalid(values).mean(axis=0).filled(np.nan)
                estimates[name + suffix] = Estimate(float(means[0]), means[1:])
        return estimates


def _evaluated(true: HostArray, found: HostArray) -> Any:
    images = [{"id": int(index)} for index in np.union1d(true[:, 0], found[:, 0])]

    def dataset(boxes: HostArray, last: str) -> Any:
        coco = COCO()
        annotations = [
            {"id": number, "image_id": int(image), "category_id": 1, "area": 1, last: value}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1]}
            for number, (image, x1, y1, x2, y2, value) in enumerate(boxes.tolist(), 1)
        ]
        coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(dataset(true, "iscrowd"), dataset(found, "score"), "bbox")
        settings = evaluation.params
        settings.areaRng, settings.maxDets = settings.areaRng[:1], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _resampled(evaluation: Any, groups: HostArray, weights: HostArray) -> HostArray:
    """[resamples, thresholds]: the AP if each image were there as often as its weight says."""
    images, levels = evaluation.evalImgs, evaluation.params.recThrs
    groups = groups[[image["image_id"] for image in images]]
    positives = weights[:, groups] @ [np.sum(image["gtIgnore"] == 0) for image in images]
    order = np.argsort([-score for image in images for score in image["dtScores"]], kind="stable")
    counted = ~np.hstack([image["dtIgnore"] for image in images])[:, order]
    right = (np.hstack([image["dtMatches"] for image in images])[:, order] > 0) & counted
    owners = np.repeat(groups, [len(image["dtScores"]) for image in images])[order]

    result = np.zeros((len(weights), len(right)))
    for block in np.array_split(range(len(weights)), 1 + len(weights) * len(order) // 2**21):
        copies = weights[block][:, owners]
        for threshold in np.flatnonzero(right.any(axis=1)):
            # Recall moves only at a right box, and precision peaks only there.
            hits = copies[:, right[threshold]].cumsum(axis=1)
            tried = (copies * counted[threshold]).cumsum(axis=1)[:, right[threshold]]
            best = np.maximum.accumulate((hits / tried.clip(1))[:, ::-1], axis=1)[:, ::-1]
            recall = hits / positives[block, None].clip(1)
            reached = np.searchsorted(levels, recall, "right") * (hits > 0)
            steps = np.diff(reached, axis=1, prepend=0)
            result[block, threshold] = (best * steps).sum(axis=1) / len(levels)
    result[positives == 0] = np.nan
    return result
