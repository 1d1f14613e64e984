"""The tokens still in the running, for a batch of rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mlx_batch.mlx_kernels.ops import Array, Ops

LARGEST = 1e18  # Logits stay within this, so that their differences and squares are finite.
_GAPS = range(3, 25, 2)  # Below the first key, in which `leading` looks in turn.


@dataclass(frozen=True, slots=True)
class Candidates:
    """A dropped token has a logit of minus infinity. Every row keeps at least one that has not."""

    ops: Ops
    vocab_size: int
    logits: Array  # float32 [rows, n]
    ids: Array = None  # [rows, n]; None while the columns are the whole vocabulary.
    ranked: bool = False  # Whether each row is in descending order.
    # Whether the width may follow the values. Only for a row alone, as rounding follows the width.
    narrows: bool = False

    @property
    def alive(self) -> Array:
        return self.logits > -np.inf

    @property
    def ranks(self) -> Array:
        return self.ops.xp.arange(self.logits.shape[1], dtype=self.ops.xp.int32)[None]

    @property
    def best(self) -> Array:
        return self.logits.max(axis=1, keepdims=True)

    def probabilities(self) -> Array:
        weights = self.ops.xp.exp(self.logits - self.best)
        weights /= weights.sum(axis=1, keepdims=True)
        return weights

    def count(self) -> Array:
        """Of the survivors, as float32 [rows, 1]."""
        xp, alive = self.ops.xp, self.alive
        if self.ops.eager:  # Several times as fast as a sum.
            return np.array([[np.count_nonzero(row)] for row in alive], np.float32)
        return alive.astype(xp.float32).sum(axis=1, keepdims=True)

    def columns(self, index: Array, *, ranked: bool) -> Self:
        take = self.ops.xp.take_along_axis
        ids = index if self.ids is None else take(self.ids, index, axis=1)
        return replace(self, logits=take(self.logits, index, axis=1), ids=ids, ranked=ranked)

    def top(self, k: int) -> Self:
        """The k best, in descending order."""
        k = min(k, self.logits.shape[1])
        if self.ranked and self.ids is not None:
            return replace(self, logits=self.logits[:, :k], ids=self.ids[:, :k])
        return self.columns(self.ops.top_k(self.logits, k), ranked=True)

    def in_order(self, needed: Array = None) -> Self:
        """In descending order: the survivors, or as many as are `needed`, and perhaps more."""
        if not self.narrows:
            return self.top(self.logits.shape[1])
        if needed is not None:
            return self.top(
                int(min(count, self.vocab_size)) if (count := needed.item()) >= 1 else 1
            )
        alive = np.flatnonzero(self.alive)
        return (
            self.columns(alive[None], ranked=self.ranked).top(len(alive))
            if len(alive)
            else self.top(1)
        )

    def leading(self, keys: Array, p: Array, mass: float, least: int) -> Array:
        """Columns by descending key: enough to hold more than `mass` of p, and perhaps more."""
        if self.narrows:
            first = keys.max()
            for gap in _GAPS:
                near = np.flatnonzero(keys >= first - gap)
                if len(near) >= least and p[0, near].sum() > mass:
                    return near[self.ops.top_k(keys[:, near], len(near))]
        return self.ops.top_k(keys, keys.shape[1])

    def where(self, condition: Array, usual: Array, other: Array) -> Array:
        """As `xp.where`, for a condition that often holds throughout. Checking is far quicker."""
        if self.ops.eager and condition.all():
            return usual
        return self.ops.xp.where(condition, usual, other)

    def keep(self, mask: Array, *, prefix: bool = True) -> Self:
        """prefix: the mask drops only tokens that are worse than all it keeps."""
        logits = self.where(mask, self.logits, -np.inf)
        return replace(self, logits=logits, ranked=self.ranked and prefix)

    def by_token(self) -> Array:
        """A copy of the logits with a column for each token of the vocabulary."""
        xp, rows = self.ops.xp, self.logits.shape[0]
        if self.ids is None:
            return xp.array(self.logits)
        logits = xp.full((rows, self.vocab_size), -np.inf, dtype=xp.float32)
        logits[xp.arange(rows)[:, None], self.ids] = self.logits
        return logits
