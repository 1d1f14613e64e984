"""Phrases, labels and true boxes, from the cells that datasets keep them in."""

import json
import math
from typing import Any, NamedTuple

from mlx_batch.jobs.boxes.conventions import Corners
from mlx_batch.pipeline.errors import RowError

_TEXT_KEYS = ("sent", "raw", "text", "caption", "phrase")
_BOX_KEYS = ("bbox", "box", "boxes", "bboxes")
_LABEL_KEYS = ("label", "labels", "name", "category_name", "category", "class")


class TrueObject(NamedTuple):
    label: str
    corners: Corners
    crowd: bool
    fault: str | None = None  # Why its box cannot be read. Nothing then matches it.


def texts(cell: Any, what: str) -> list[str]:
    """From a text, or a list of texts or of structs that hold one."""
    items = cell if isinstance(cell, list) else [cell]
    found = [_first(item, _TEXT_KEYS) if isinstance(item, dict) else item for item in items]
    if not found or not all(isinstance(text, str) and text.strip() for text in found):
        raise RowError(f"The row's {what} must be text, or a list of texts: {cell!r:.100}.")
    return found


def true_box(cell: Any, item: int, form: str) -> Corners | None:
    """From one box for the row, or a list with one for each item. None for a null."""
    cell = _decoded(cell)
    if isinstance(cell, list) and cell and isinstance(cell[0], list):
        if item >= len(cell) > 1:
            raise RowError(f"The row has {len(cell)} true boxes, and more phrases than that.")
        cell = cell[min(item, len(cell) - 1)]
    return None if cell is None else _corners(cell, form)


def box_count(cell: Any) -> int:
    cell = _decoded(cell)
    return len(cell) if isinstance(cell, list) and cell and isinstance(cell[0], list) else 1


def true_objects(cell: Any, form: str) -> list[TrueObject] | None:
    """From a list of structs, or a struct of lists. None for a null."""
    cell = _decoded(cell)
    if isinstance(cell, dict):
        lists = {key: value for key, value in cell.items() if isinstance(value, list)}
        cell = [dict(zip(lists, each, strict=False)) for each in zip(*lists.values(), strict=False)]
    if cell is None:
        return None
    if not isinstance(cell, list) or not all(isinstance(each, dict) for each in cell):
        raise RowError(f"The true objects must be a list of {{label, bbox}}: {cell!r:.100}.")
    objects = []
    for each in cell:
        if not isinstance(label := _first(each, _LABEL_KEYS), str):
            raise RowError(f"A true object's label must be text: {each!r:.100}.")
        try:
            corners, fault = _corners(_first(each, _BOX_KEYS), form), None
        except RowError as error:
            corners, fault = (0, 0, 0, 0), str(error)
        objects.append(TrueObject(label, corners, bool(each.get("iscrowd")), fault))
    return objects


def _first(values: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := values.get(key)) is not None:
            return value
    return None


def _decoded(cell: Any) -> Any:
    try:
        return json.loads(cell.strip() or "null") if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        raise RowError(f"The truth is text, but not JSON: {cell!r:.100}.") from None


def _corners(numbers: Any, form: str) -> Corners:
    try:
        x1, y1, x2, y2 = map(float, numbers)
    except (TypeError, ValueError, OverflowError):
        raise RowError(f"A true box must be four numbers: {numbers!r:.100}.") from None
    if form == "xywh":
        x2, y2 = x1 + x2, y1 + y2
    if not (x1 <= x2 and y1 <= y2 and math.isfinite(x1 + y1 + x2 + y2)):
        raise RowError(f"The true box {numbers} is no box in job.truth_format={form}.")
    return x1, y1, x2, y2
