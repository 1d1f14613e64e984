"""Decides which tokens of which rows each step computes. It knows no model and no clock."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mlx_batch.mlx_kernels.ops import PAGE_TOKENS
from mlx_batch.pipeline.engine.pages import PagePool, page_keys, pages_for
from mlx_batch.pipeline.engine.request import Request


@dataclass(frozen=True, slots=True)
class Limits:
    n_batch: int
    n_ubatch: int
    n_parallel: int
    pages: int
    share: bool


@dataclass(slots=True, eq=False)
class Running:
    """An admitted request: the engine's only mutable record."""

    request: Request
    pages: list[int]
    scheduled: int  # Tokens that are in the cache, or will be by the end of this step.
    token_ids: list[int] = field(default_factory=list)  # The answer so far.
    logprobs: list[float] = field(default_factory=list)

    @property
    def prompt_tokens(self) -> int:
        return len(self.request.token_ids)

    @property
    def pending_tokens(self) -> int:
        return self.prompt_tokens + len(self.token_ids) - self.scheduled


class Piece(NamedTuple):
    """Tokens `start` to `stop` of a row: part of its prompt, or the one token last sampled."""

    row: Running
    start: int
    stop: int

    @property
    def samples(self) -> bool:
        return self.stop >= self.row.prompt_tokens


def _most_pages(request: Request) -> int:
    # The last token sampled is never fed back.
    return pages_for(len(request.token_ids) + request.generation.max_tokens - 1)


class Scheduler:
    """Admits a row only if it can run to its end, so none is ever evicted.

    Prompts are computed strictly in order of admission. A row may therefore share a page that an
    earlier row has yet to fill: the page is full by the time it is read, even in the same pass.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits, self.pool = limits, PagePool(limits.pages)
        self.shared_tokens = 0
        self._waiting: deque[Request] = deque()
        self._running: list[Running] = []
        self._promised = 0  # Pages that running rows may still take.

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def wants_more(self) -> bool:
        """Whether another request could make the next step any larger."""
        if self._waiting or len(self._running) == self.limits.n_parallel:
            return False
        return sum(row.pending_tokens for row in self._running) < self.limits.n_batch

    def add(self, request: Request) -> None:
        if _most_pages(request) > self.limits.pages:
            raise ValueError("The request is larger than the whole cache.")
        self._waiting.append(request)
        self._admit()

    def finish(self, row: Running) -> None:
        self._running.remove(row)
        self._promised -= _most_pages(row.request) - len(row.pages)
        self.pool.release(row.pages)

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self.limits.n_parallel:
            request = self._waiting[0]
            prompt_tokens = len(request.token_ids)
            keys = page_keys(request) if self.limits.share else []
            # The prompt's last token is always computed, for its logits.
            shared = self.pool.find(keys[: (prompt_tokens - 1) // PAGE_TOKENS])
            needed = _most_pages(request) - sum(map(self.pool.is_held, shared))
            if needed > self.pool.free - self._promised:
                return  # Skipping ahead could starve a long prompt.
            pages = [self.pool.hold(page) for page in shared]
            pages += [self.pool.take(key) for key in keys[len(shared) :]]
            self._promised += _most_pages(request) - len(pages)
            self.shared_tokens += len(shared) * PAGE_TOKENS
            self._running.append(Running(self._waiting.popleft(), pages, len(shared) * PAGE_TOKENS))

    def step(self) -> list[list[Piece]]:
        """The next step's forward passes. The caller must run them all, in order."""
        self._admit()
        passes: list[list[Piece]] = []
        room = 0
        for row, start, stop in self._pieces():
            while start < stop:
                if not room:
                    passes.append([])
                    room = self.limits.n_ubatch
                count = min(room, stop - start)
                passes[-1].append(Piece(row, start, start + count))
                start, room = start + count, room - count
        return passes

    def _pieces(self) -> Iterator[Piece]:
        # Rows that are decoding were admitted before any that are not, so they come first.
        budget = self.limits.n_batch
        for row in self._running:
            if not budget:
                return
            start, count = row.scheduled, min(budget, row.pending_tokens)
            row.scheduled += count
            budget -= count
            while len(row.pages) < pages_for(row.scheduled):
                row.pages.append(self.pool.take())
                self._promised -= 1
            yield Piece(row, start, row.scheduled)
