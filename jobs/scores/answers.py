"""Reads answers for scoring: a run's own, or any Parquet file with a `text` column."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pyarrow as pa
from PIL import Image

from mlx_batch.jobs.boxes import cells as truths
from mlx_batch.jobs.boxes.parser import find_boxes
from mlx_batch.jobs.boxes.tasks import SIZE_COLUMNS, Box, BoxTask, Detect
from mlx_batch.pipeline.config import Config
from mlx_batch.pipeline.dataset import cells
from mlx_batch.pipeline.dataset.remote import fetch
from mlx_batch.pipeline.dataset.rows import NO_COLUMN
from mlx_batch.pipeline.dataset.slices import Slice, Source
from mlx_batch.pipeline.errors import RowError, UsageError, suggestion
from mlx_batch.pipeline.preprocess.images import Picture
from mlx_batch.pipeline.preprocess.processors import GridProcessor, Sizes
from mlx_batch.pipeline.run.results import carried_name
from mlx_batch.pipeline.run.task import Task
from mlx_batch.pipeline.storage import AnyPath

_QWEN2_CELL, _QWEN2_LEAST, _QWEN2_MOST = 28, 4, 16384  # Qwen2.5-VL's resizing, in tokens.
_SIZE_KEYS = [f".{name}" for name in SIZE_COLUMNS]


@dataclass(slots=True)
class Marked:
    """An answer beside its truth."""

    row: int
    item: int
    text: str | None  # None if the row failed.
    values: dict[str, Any]  # The cells that were read, by the names that the config knows.
    truth: Any = None  # None for a row that has none.
    fault: str | None = None  # Why the truth or the image's size cannot be read.
    boxes: list[Box] | None = None
    labels: list[str] | None = None


class Answers:
    def __init__(self, source: Source, config: Config, task: Task, *, reparse: bool) -> None:
        """reparse: read boxes from the text again, rather than from the stored column."""
        self.source, self._config, self.task, self._reparse = source, config, task, reparse
        schema = next(iter(self.source.schemas.values()))
        names, self._ours = schema.names, "input_hash" in schema.names
        needed = {"Scoring": "text"} | {"job.truth": carried_name(task.job.truth or "text", names)}
        for file, each in self.source.schemas.items():
            for user, name in needed.items():
                if name not in each.names and (task.job.truth or name == "text"):
                    hint = suggestion(name, each.names)
                    raise UsageError(f"{user} needs a column '{name}', which {file} lacks. {hint}")
        if "string" not in str(kind := schema.field("text").type) and kind != "null":
            raise UsageError(f"The column 'text' has the type {kind}, and must hold the answers.")
        own = ["text", "id", *("row", "item", "boxes", *SIZE_COLUMNS) * self._ours]
        given = [*task.columns.values(), "width", "height"]
        self._image, self._resized = None, lru_cache(4096)(self._resize)
        if isinstance(task, BoxTask) and not (self._ours and SIZE_COLUMNS[0] in names):
            usual = [config.input.image] if config.input.image else ["image", "images"]
            self._image = next((n for n in usual if n in names and n != NO_COLUMN), None)
            if task.known.convention.frame != "original" and not (
                self._image or {"width", "height"} <= set(names)
            ):
                raise UsageError("Scoring boxes needs an 'image' column, or 'width' and 'height'.")
        # The stored name of each cell, by its key in `values`. The run's own have a dot in front.
        self._columns = {f".{name}": name for name in own}
        self._columns |= {name: carried_name(name, names) for name in given}
        self._columns |= {".image": self._image or ""}
        self._columns = {key: name for key, name in self._columns.items() if name in names}
        task.check(pa.schema(schema.field(n).with_name(key) for key, n in self._columns.items()))

    def __iter__(self) -> Iterator[Marked]:
        limit = self._config.input.limit
        for piece in self.source.slices():
            for marked in self.mark(piece):
                if limit is not None and marked.row >= limit:
                    return
                yield marked

    def mark(self, piece: Slice) -> Iterator[Marked]:
        columns = [piece.batch[name].to_pylist() for name in self._columns.values()]
        for number, row in enumerate(zip(*columns, strict=True), piece.start):
            values, task = dict(zip(self._columns, row, strict=True)), self.task
            marked = Marked(
                values.get(".row", number), values.get(".item", 0), values[".text"], values
            )
            try:
                if isinstance(task, BoxTask):
                    marked.labels = task.labels(values) if isinstance(task, Detect) else None
                    marked.truth = task.truth(values, marked.item)
                    marked.boxes = self._boxes(task, marked, piece.folder)
                    if isinstance(task, Detect):
                        marked.fault = next((t.fault for t in marked.truth or () if t.fault), None)
                elif task.job.truth and values[task.job.truth] not in (None, [], ""):
                    marked.truth = truths.texts(values[task.job.truth], "references")
            except RowError as error:
                marked.fault = str(error)
            yield marked

    def _boxes(self, task: BoxTask, marked: Marked, folder: AnyPath) -> list[Box] | None:
        stored: list[Box] | None = marked.values.get(".boxes")
        if marked.text is None or not self._reparse:
            return stored
        needs_size = task.known.convention.frame != "original"
        sizes = self._sizes(marked.values, folder) if needs_size else None
        return task.boxes(
            find_boxes(marked.text), sizes, marked.labels, [b["confidence"] for b in stored or ()]
        )

    def _sizes(self, values: dict[str, Any], folder: AnyPath) -> Sizes:
        if values.get(_SIZE_KEYS[0]):
            return Sizes._make(map(values.get, _SIZE_KEYS))
        size: Any = values.get("width"), values.get("height")
        is_stated = all(isinstance(side, int | float) and 0 < side < 1e9 for side in size)
        try:
            if self._image or not is_stated:
                size = self._image_size(values.get(".image"), folder)
        except (RowError, ValueError) as error:
            if not is_stated:
                raise RowError(f"The image's size is not known. {error}") from None
        return self._resized(*size)

    def _image_size(self, cell: Any, folder: AnyPath) -> tuple[int, int]:
        [image] = cells.items(cell) or [None]
        found = cells.find_image(image, folder, allow_urls=self._config.input.allow_urls)
        data = found if isinstance(found, bytes) else fetch(found, cells.MOST_IMAGE_BYTES)
        return Picture.of(data).size()

    def _resize(self, width: int, height: int) -> Sizes:
        image, area = self._config.image, _QWEN2_CELL**2
        areas = (image.min_tokens or _QWEN2_LEAST) * area, (image.max_tokens or _QWEN2_MOST) * area
        grid = GridProcessor("", "", 0, _QWEN2_CELL, *areas, Image.Resampling.BICUBIC)
        return Sizes(width, height, *grid.expand(width, height).size)
