"""Hands out the cache's pages, and finds those that already hold a prompt's beginning."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Sequence

import numpy as np

from mlx_batch.mlx_kernels.ops import PAGE_TOKENS
from mlx_batch.pipeline.engine.request import Request


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_keys(request: Request) -> list[bytes]:
    """A key for each whole page of the prompt, covering every token and image up to its end."""
    images = [b""] * pages_for(len(request.token_ids))
    for image in request.images:
        for page in np.unique(image.indices // PAGE_TOKENS):
            images[page] += image.key
    digest, keys = hashlib.sha256(), []
    for page in range(len(request.token_ids) // PAGE_TOKENS):
        digest.update(request.token_ids[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS].tobytes())
        digest.update(images[page])
        keys.append(digest.digest())
    return keys


class PagePool:
    """Pages with reference counts.

    A page that no row holds keeps its contents until it is needed. Such pages are reused before a
    new one is touched, so memory never grows past the most that rows have held at once.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.peak = 0
        self._holders: Counter[int] = Counter()
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Still keyed; the oldest first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.capacity - len(self._holders)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def find(self, keys: Sequence[bytes]) -> list[int]:
        """The pages of the longest run of these keys, from the first, that the pool has."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def take(self, key: bytes | None = None) -> int:
        """Hold a page to write to. Others can find it by `key` from now on."""
        if self._blank:
            page = self._blank.pop()
        elif self._idle:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        else:
            assert self.peak < self.capacity, "Admission reserves every page that a row can need."
            page, self.peak = self.peak, self.peak + 1
        if key is not None and key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key
        return self.hold(page)

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prompt's end goes first: its start is shared more often.
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)
