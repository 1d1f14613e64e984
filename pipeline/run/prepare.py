"""Takes rows to requests: read, group for sharing, tokenise, and decode images on threads."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, repeat
from typing import Any

from mlx_batch.mlx_kernels.ops import HostArray
from mlx_batch.pipeline.checkpoint.chat import Message
from mlx_batch.pipeline.dataset import cells
from mlx_batch.pipeline.dataset.rows import Origin, Row, Slice
from mlx_batch.pipeline.engine.request import Answer, ImageInput, Request
from mlx_batch.pipeline.errors import RowError
from mlx_batch.pipeline.preprocess.conversation import read_conversation
from mlx_batch.pipeline.preprocess.images import Picture
from mlx_batch.pipeline.preprocess.tokenise import Tokens
from mlx_batch.pipeline.run.setup import Setup

_WINDOW_ROWS, _WINDOW_BYTES = 1024, 128 << 20  # How far ahead rows are read, to group them.
_AHEAD_IMAGES = 16  # How far ahead of the model images are decoded.
_MOST_DECODERS = 4


@dataclass(frozen=True, slots=True)
class Question:
    """What a row asks, or why it asks nothing."""

    origin: Origin
    input_hash: str
    messages: tuple[Message, ...] = ()
    pictures: tuple[Picture, ...] = ()
    error: str | None = None


def read_questions(setup: Setup, slices: Iterable[Slice]) -> Iterator[Question]:
    rows = islice(setup.columns.rows(slices), setup.config.input.limit)
    return (_question(setup, row) for row in rows)


def _question(setup: Setup, row: Row) -> Question:
    def digest(*content: object) -> str:
        return hashlib.sha256(repr((row.origin.id, content)).encode()).hexdigest()[:16]

    try:
        if row.fault:
            raise RowError(row.fault)
        items = cells.items(row.image_cell)
        if setup.task.needs_image and not items:
            raise RowError(f"The row has no image: its '{setup.columns.image}' is null or empty.")
        messages, items = _conversation(setup, row, items)
        pictures = tuple(Picture.of(cells.read_image(item, row.folder)) for item in items)
    except RowError as error:
        return Question(row.origin, digest(str(error)), error=str(error))
    content = [(message.role, message.parts) for message in messages], [p.key for p in pictures]
    return Question(row.origin, digest(*content), tuple(messages), pictures)


def _conversation(setup: Setup, row: Row, images: list[Any]) -> tuple[list[Message], list[Any]]:
    prompt = setup.prompt
    has_prompt = prompt.text is not None and row.values.get("prompt") is not None
    if not setup.columns.messages or has_prompt:
        return prompt.messages(row.values, len(images)), images
    messages, images = read_conversation(row.messages_cell, images)
    return prompt.with_system(messages, row.values), images


def tokenise(setup: Setup, question: Question) -> Tokens:
    """This reads only the images' headers."""
    if question.error:
        raise RowError(question.error)
    return setup.tokeniser.tokenise(question.messages, [p.size() for p in question.pictures])


def misfit(setup: Setup, prompt_tokens: int) -> str | None:
    """Why a prompt of this length cannot run, if it cannot."""
    max_tokens, cache_tokens = setup.config.generation.max_tokens, setup.memory.longest_row
    needed = prompt_tokens + max_tokens
    if needed <= min(setup.n_ctx, cache_tokens):
        return None
    limit = (
        f"engine.n_ctx is {setup.n_ctx}" if needed > setup.n_ctx else f"memory holds {cache_tokens}"
    )
    return (
        f"The row needs {needed} tokens ({prompt_tokens} of prompt and "
        f"generation.max_tokens={max_tokens}), but {limit}."
    )


def grouped(questions: Iterable[Question]) -> Iterator[Question]:
    """Within a window, bring together the rows that have the same images, then the same text."""
    window: list[Question] = []
    order: dict[Picture, tuple[int, Picture]] = {}  # Also keeps one copy of each picture's bytes.
    size = 0

    def drain() -> Iterator[Question]:
        window.sort(
            key=lambda q: ([order[p][0] for p in q.pictures], repr(q.messages), q.origin.row)
        )
        window.reverse()
        order.clear()
        while window:
            yield window.pop()

    for question in questions:
        size += sum(len(p.data) for p in question.pictures if p not in order)
        size += sum(len(part or "") for message in question.messages for part in message.parts)
        pictures = tuple(order.setdefault(p, (len(order), p))[1] for p in question.pictures)
        window.append(replace(question, pictures=pictures))
        if len(window) == _WINDOW_ROWS or size > _WINDOW_BYTES:
            yield from drain()
            size = 0
    yield from drain()


def requests(
    setup: Setup, questions: Iterable[Question]
) -> Iterator[tuple[Question, Request | Answer]]:
    """Each question, in order, with its request or, if it cannot run, its error."""
    pool = ThreadPoolExecutor(min(setup.device.threads, _MOST_DECODERS), "images")
    processor = setup.tokeniser.processor

    @lru_cache(_AHEAD_IMAGES)
    def decode(picture: Picture) -> Future[HostArray]:
        assert processor is not None
        return pool.submit(lambda: processor.pixels(picture.decode()))

    def begin(question: Question) -> tuple[Tokens, list[Future[HostArray]]] | Answer:
        try:
            tokens = tokenise(setup, question)
        except RowError as error:
            return Answer("error", error=str(error))
        if reason := misfit(setup, len(tokens.ids)):
            return Answer("error", error=reason, prompt_tokens=len(tokens.ids))
        return tokens, [decode(picture) for picture in question.pictures]

    def finish() -> tuple[Question, Request | Answer]:
        question, begun = ahead.popleft()
        if isinstance(begun, Answer):
            return question, begun
        tokens, decoding = begun
        try:
            pixels = [future.result() for future in decoding]
        except RowError as error:
            return question, Answer("error", error=str(error))
        keys = [picture.key for picture in question.pictures]
        images = tuple(map(ImageInput, keys, pixels, tokens.image_indices, repeat(setup.two_way)))
        key, config = (question.origin.row, 0), setup.config
        return question, Request(
            key, tokens.ids, tokens.positions, images, config.sampler, config.generation
        )

    ahead: deque[tuple[Question, tuple[Tokens, list[Future[HostArray]]] | Answer]] = deque()
    try:
        for question in questions:
            ahead.append((question, begin(question)))
            while sum(max(1, len(each.pictures)) for each, _ in ahead) > _AHEAD_IMAGES:
                yield finish()
        while ahead:
            yield finish()
    finally:
        pool.shutdown(cancel_futures=True)
