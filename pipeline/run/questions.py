"""From rows to what each asks: its messages, and its images' bytes."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from mlx_batch.pipeline.checkpoint.chat import Message
from mlx_batch.pipeline.config import Config
from mlx_batch.pipeline.dataset import cells
from mlx_batch.pipeline.dataset.rows import NO_COLUMN, Columns, Origin, Row, column_names
from mlx_batch.pipeline.dataset.slices import Slice
from mlx_batch.pipeline.engine.request import RowKey
from mlx_batch.pipeline.errors import RowError, UsageError
from mlx_batch.pipeline.preprocess.conversation import read_conversation
from mlx_batch.pipeline.preprocess.images import Picture
from mlx_batch.pipeline.preprocess.processors import Sizes
from mlx_batch.pipeline.preprocess.prompt import PromptTemplate
from mlx_batch.pipeline.run.task import Task


@dataclass(frozen=True, slots=True)
class Question:
    """What one item of a row asks, or why it asks nothing."""

    key: RowKey
    items: int  # In its row.
    origin: Origin
    input_hash: str
    values: Mapping[str, Any]  # The task's, for reading the answer.
    messages: tuple[Message, ...] = ()
    pictures: tuple[Picture, ...] = ()
    error: str | None = None
    sizes: Sizes | None = None  # Of the first image, once its header has been read.


class Reader:
    """It checks the input's columns against the config, and needs no model."""

    def __init__(self, config: Config, task: Task, schemas: Mapping[str, pa.Schema]) -> None:
        self._config, self._task, names = config, task, column_names(schemas)
        messages = config.input.messages
        may_chat = task.takes_messages and config.prompt.text is config.prompt.file is None
        if messages not in (None, NO_COLUMN) and not may_chat:
            raise UsageError("input.messages needs job=generate, with no prompt.text or file.")
        if messages is None and may_chat and "messages" in names:
            messages, asks_prompt = "messages", "prompt" in names
        else:
            messages = None if messages == NO_COLUMN else messages
            asks_prompt = messages is None
        self.prompt = PromptTemplate(config.prompt, task.prompt if asks_prompt else None)
        variables = sorted(self.prompt.variables - set(task.variables))
        read = [*task.columns.items(), *(("The prompt", name) for name in variables)]
        self.columns = Columns(schemas, config.input, read, messages)
        for schema in schemas.values():
            task.check(schema)
        if task.needs_image and not self.columns.image:
            raise UsageError(
                f"job={config.job.name} needs images. Set input.image to the column that has them, "
                f"out of: {', '.join(names)}."
            )

    def questions(self, slices: Iterable[Slice], job: int = 0) -> Iterator[Question]:
        for row in self.columns.rows(slices):
            yield from self._of_row(row, job)

    def _of_row(self, row: Row, job: int) -> Iterator[Question]:
        try:
            if row.fault:
                raise RowError(row.fault)
            items = self._task.items(row.values)
        except RowError as error:
            items = [error]
        find = partial(
            cells.find_image, folder=row.folder, allow_urls=self._config.input.allow_urls
        )
        pictures: tuple[Picture, ...] = ()  # Every item of a row has the same.
        for item, given in enumerate(items):
            values, messages, fault = {}, list[Message](), None
            try:
                if isinstance(given, RowError):
                    raise given
                messages, images = self._conversation(row, row.values | (values := given))
                pictures = pictures or tuple(map(Picture.of, map(find, images)))
            except RowError as error:
                fault = str(error)
            own = () if fault else pictures
            asked = fault or ([(each.role, each.parts) for each in messages], [p.key for p in own])
            digest = hashlib.sha256(
                repr((row.origin.id, row.carried_cells, values, asked)).encode()
            )
            key, input_hash = RowKey(row.origin.row, item, job), digest.hexdigest()[:16]
            yield Question(
                key, len(items), row.origin, input_hash, values, tuple(messages), own, fault
            )

    def _conversation(self, row: Row, values: Mapping[str, Any]) -> tuple[list[Message], list[Any]]:
        """The turns, and the cell of each image in them."""
        prompt, images = self.prompt, cells.items(row.image_cell)
        if self._task.needs_image and not images:
            raise RowError(f"The row has no image: its '{self.columns.image}' is null or empty.")
        if self._task.one_image and len(images) > 1:
            raise RowError(f"The row has {len(images)} images, and this job takes one.")
        has_prompt = prompt.text is not None and values.get("prompt") is not None
        if not self.columns.messages or has_prompt:
            return prompt.messages(values, len(images)), images
        messages, images = read_conversation(row.messages_cell, images)
        return prompt.with_system(messages, values), images
