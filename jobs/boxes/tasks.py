"""`ground` (a phrase to a box) and `detect` (labels to all their boxes)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from statistics import fmean
from typing import Any, Self

import pyarrow as pa

from mlx_batch.jobs.boxes import cells, conventions
from mlx_batch.jobs.boxes.conventions import Corners
from mlx_batch.jobs.boxes.parser import Written, find_boxes
from mlx_batch.pipeline.dataset.rows import check_type
from mlx_batch.pipeline.errors import RowError, UsageError
from mlx_batch.pipeline.preprocess.processors import Sizes
from mlx_batch.pipeline.run.task import Reply, Task

Box = dict[str, Any]
TRUTH = "the truth"  # A key that no template can name.
CORNERS = ("x1", "y1", "x2", "y2")
SIZE_COLUMNS = ("image_width", "image_height", "resized_width", "resized_height")
_BOX = pa.struct({"label": pa.string(), **dict.fromkeys((*CORNERS, "confidence"), pa.float64())})


def corners(box: Box) -> Corners:
    return box["x1"], box["y1"], box["x2"], box["y2"]


def iou(a: Corners, b: Corners) -> float:
    both = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    either = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - both
    return both / either if either else 0.0


@lru_cache(4096)
def plain(label: str | None) -> str:
    """Labels are compared in this form."""
    return " ".join((label or "").replace("_", " ").casefold().split())


@dataclass(frozen=True)
class BoxTask(Task):
    needs_image = one_image = True
    least_image_tokens = 1024  # What Qwen3-VL needs to place boxes well.

    def __post_init__(self) -> None:
        if self.job.truth and not self.job.truth_format:
            raise UsageError(
                "job.truth needs job.truth_format: xyxy (two corners) or xywh (a corner and a "
                "size, as in COCO), in pixels."
            )
        if self.job.convention:
            conventions.look_up(self.job.convention)

    @cached_property
    def known(self) -> conventions.Known:
        assert self.job.convention
        return conventions.look_up(self.job.convention)

    @property
    def prompt(self) -> str:
        if self.job.prompt is not None or not self.job.convention:
            return super().prompt
        return conventions.prompt_for(self.known, self.job.name)

    @property
    def fields(self) -> dict[str, pa.DataType]:
        score = {"iou": pa.float64()} if self.job.truth else {}
        return {"boxes": pa.list_(_BOX), **score, **dict.fromkeys(SIZE_COLUMNS, pa.int32())}

    @property
    def identity(self) -> dict[str, Any]:
        unused = "labels" if self.job.name == "ground" else "phrase"
        return self.job.model_dump(mode="json", exclude={"prompt", unused})

    def for_family(self, family: str) -> Self:
        convention = self.job.convention or conventions.of_family(family)
        return replace(self, job=self.job.model_copy(update={"convention": convention}))

    def read(self, reply: Reply) -> dict[str, Any]:
        boxes = None
        if reply.text is not None:
            written = find_boxes(reply.text)
            confidences = [reply.probability(*each.span) for each in written]
            boxes = self.boxes(written, reply.sizes, reply.values.get("labels"), confidences)
        sizes = dict(zip(SIZE_COLUMNS, reply.sizes, strict=True)) if reply.sizes else {}
        score = None
        if not reply.values or reply.values[TRUTH] is not None:
            score = 0 if boxes is None else self.overlap(boxes, reply.values[TRUTH])
        return {"boxes": boxes, "iou": score, **sizes}

    def boxes(
        self,
        found: Sequence[Written],
        sizes: Sizes | None,
        labels: Sequence[str] | None,
        confidences: Sequence[float] = (),
    ) -> list[Box]:
        """Without `confidences`, a box has the one that the answer gives it, or 1."""
        convention = self.known.convention
        spellings = {plain(label): label for label in labels or ()}
        only = labels[0] if labels and len(spellings) == 1 else None
        if len(confidences) != len(found):
            confidences = [1.0 if each.score is None else each.score for each in found]
        boxes = []
        for each, confidence in zip(found, confidences, strict=True):
            label = spellings.get(plain(each.label), each.label or only)
            x1, y1, x2, y2 = conventions.in_pixels(each.numbers, convention, sizes)
            boxes.append(
                {"label": label, "x1": x1, "y1": y1, "x2": x2, "y2": y2, "confidence": confidence}
            )
        return boxes

    def truth(self, values: Mapping[str, Any], item: int) -> Any:
        """From a row's cells; None if it has none. It may raise RowError."""
        raise NotImplementedError

    def overlap(self, boxes: list[Box], truth: Any) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class Ground(BoxTask):
    variables = ("phrase",)

    @property
    def columns(self) -> dict[str, str]:
        return {"job.phrase": self.job.phrase, **super().columns}

    def check(self, schema: pa.Schema) -> None:
        check_type(schema, "job.phrase", self.job.phrase, "string", "text, or lists of texts")
        if self.job.truth:
            wanted = r"^(\w*list\w*<\w+: )+(u?int|\w*float|double|decimal)|^\w*string"
            check_type(schema, "job.truth", self.job.truth, wanted, "lists of four numbers")

    def truth(self, values: Mapping[str, Any], item: int) -> Corners | None:
        cell = values[self.job.truth] if self.job.truth else None
        return cells.true_box(cell, item, str(self.job.truth_format))

    def items(self, values: Mapping[str, Any]) -> list[dict[str, Any] | RowError]:
        cell = values[self.job.phrase]
        listed = cell if isinstance(cell, list) and cell else [cell]

        def item(index: int) -> dict[str, Any] | RowError:
            try:
                phrase = cells.texts(listed[index], "phrase")[0]
                count = cells.box_count(values[self.job.truth]) if self.job.truth else 1
                if count not in (1, len(listed)):
                    raise RowError(f"The row has {len(listed)} phrases, and {count} true boxes.")
                return {self.job.phrase: phrase, "phrase": phrase, TRUTH: self.truth(values, index)}
            except RowError as error:
                return error

        return list(map(item, range(len(listed))))

    def overlap(self, boxes: list[Box], truth: Corners) -> float:
        """Of the first box, as RefCOCO is scored."""
        return iou(corners(boxes[0]), truth) if boxes else 0.0


@dataclass(frozen=True)
class Detect(BoxTask):
    variables = ("labels",)

    @property
    def columns(self) -> dict[str, str]:
        labels = self.job.labels
        own = (
            {"job.labels (unless it is a list, as [cat,dog])": labels}
            if isinstance(labels, str)
            else {}
        )
        return own | super().columns

    def check(self, schema: pa.Schema) -> None:
        if isinstance(self.job.labels, str):
            check_type(schema, "job.labels", self.job.labels, "string", "text, or lists of texts")
        if self.job.truth:
            wanted = "lists of {label, bbox}, with text for labels"
            check_type(schema, "job.truth", self.job.truth, r"struct.*string|^\w*string", wanted)

    def labels(self, values: Mapping[str, Any]) -> list[str] | None:
        """None for another engine's answers that do not say what was asked."""
        if not isinstance(name := self.job.labels, str):
            return list(name)
        return cells.texts(values[name], "labels") if name in values else None

    def truth(self, values: Mapping[str, Any], item: int) -> list[cells.TrueObject] | None:
        """Those with a label that was asked for."""
        cell = values[self.job.truth] if self.job.truth else None
        objects, labels = cells.true_objects(cell, str(self.job.truth_format)), self.labels(values)
        if objects is None or labels is None:
            return objects
        asked = set(map(plain, labels))
        return [each for each in objects if plain(each.label) in asked]

    def items(self, values: Mapping[str, Any]) -> list[dict[str, Any] | RowError]:
        return [{"labels": self.labels(values), TRUTH: self.truth(values, 0)}]

    def overlap(self, boxes: list[Box], truth: list[cells.TrueObject]) -> float:
        """The mean, over true objects, of the best overlap with a box of the same label."""
        by_label: dict[str, list[Corners]] = {}
        for box in boxes:
            by_label.setdefault(plain(box["label"]), []).append(corners(box))
        best = [
            max((iou(box, each.corners) for box in by_label.get(plain(each.label), ())), default=0)
            for each in truth
            if not each.crowd
        ]
        return fmean(best) if best else float(bool(truth) or not boxes)
