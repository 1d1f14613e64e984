"""The stages that drop tokens by their probabilities, and the temperature.

"Probability" is always over the tokens that earlier stages have left.
"""

import math
from dataclasses import replace

from mlx_batch.mlx_kernels.ops import Array
from mlx_batch.pipeline.sampler.candidates import LARGEST, Candidates

_COLDEST, _HOTTEST = 1e-20, 1e20  # Past these the outcome is the same.


def top_n_sigma(c: Candidates, n: float) -> Candidates:
    xp, alive = c.ops.xp, c.alive
    count = alive.astype(xp.float32).sum(axis=1, keepdims=True)
    mean = xp.where(alive, c.logits, 0).sum(axis=1, keepdims=True) / count
    variance = xp.square(xp.where(alive, c.logits - mean, 0)).sum(axis=1, keepdims=True) / count
    return c.keep(~(c.logits < c.best - n * xp.sqrt(variance)))


def tail_free(c: Candidates, z: float, min_keep: int) -> Candidates:
    """Cut where the curvature of the sorted probabilities has added up to z of its total."""
    c = c.in_order()
    if c.logits.shape[1] <= 2:
        return c
    xp, p = c.ops.xp, c.probabilities()
    counted = c.alive[:, 2:].astype(xp.float32)
    curvature = xp.abs((p[:, :-2] - p[:, 1:-1]) - (p[:, 1:-1] - p[:, 2:])) * counted
    curvature = xp.where(curvature.sum(axis=1, keepdims=True) > 1e-6, curvature, counted)
    shares = xp.cumsum(curvature / curvature.sum(axis=1, keepdims=True), axis=1)
    cuts = (shares > z) & (c.ranks[:, :-2] >= min_keep) & c.alive[:, 2:]
    kept = xp.argmax(cuts, axis=1, keepdims=True)
    return c.keep((c.ranks < kept) | ~cuts.any(axis=1, keepdims=True))


def typical(c: Candidates, mass: float, min_keep: int) -> Candidates:
    """Keep the tokens whose surprise is nearest the entropy, until they hold more than `mass`."""
    c = c.in_order() if c.narrows else c
    xp, p = c.ops.xp, c.probabilities()
    surprise = -xp.log(p)
    entropy = xp.where(p > 0, p * surprise, 0).sum(axis=1, keepdims=True)
    c = c.columns(c.ops.top_k(-xp.abs(surprise - entropy), p.shape[1]), ranked=False)
    return c.keep((_mass_before(c, c.probabilities()) <= mass) | (c.ranks < min_keep))


def top_p(c: Candidates, mass: float, min_keep: int) -> Candidates:
    xp, weights = c.ops.xp, c.ops.xp.exp(c.logits - c.best)
    total = weights.sum(axis=1, keepdims=True)
    # All the tokens under this floor together hold less than the mass that is dropped.
    over_floor = (weights >= total * ((1 - mass) / weights.shape[1])).sum(axis=1, keepdims=True)
    c = c.in_order(xp.maximum(over_floor, min_keep))
    before = _mass_before(c, xp.exp(c.logits - c.best) / total)
    return c.keep((before < mass) | (c.ranks < min_keep))


def _mass_before(c: Candidates, p: Array) -> Array:
    xp = c.ops.xp
    return xp.concatenate([xp.zeros_like(p[:, :1]), xp.cumsum(p[:, :-1], axis=1)], axis=1)


def min_p(c: Candidates, fraction: float, min_keep: int) -> Candidates:
    if min_keep == 1:  # The best always passes, so there is no need to sort.
        return c.keep(c.logits >= c.best + math.log(fraction))
    c = c.in_order()
    return c.keep((c.logits >= c.best + math.log(fraction)) | (c.ranks < min_keep))


def exclude_top_choices(
    c: Candidates, chosen: Array, threshold: float, min_keep: int
) -> Candidates:
    """In the `chosen` [rows, 1], drop all but the least likely of the tokens over the threshold."""
    c = c.in_order()
    dropped = ((c.probabilities() >= threshold) & c.alive).sum(axis=1, keepdims=True) - 1
    applies = chosen & (c.alive.sum(axis=1, keepdims=True) - dropped >= min_keep)
    return c.keep(~applies | (c.ranks >= dropped), prefix=False)


def temperature(c: Candidates, value: float) -> Candidates:
    return c.top(1) if value == 0 else _divided(c, min(max(value, _COLDEST), _HOTTEST))


def dynamic_temperature(c: Candidates, value: float, spread: float, exponent: float) -> Candidates:
    """Within `spread` of the value: the hotter, the nearer the entropy is to its most."""
    xp, p = c.ops.xp, c.probabilities()
    entropy = -xp.where(p > 0, p * xp.log(p), 0).sum(axis=1, keepdims=True)
    count = c.alive.astype(xp.float32).sum(axis=1, keepdims=True)
    low, high = min(max(0, value - spread), _HOTTEST), min(value + spread, _HOTTEST)
    heat = low + (high - low) * (xp.abs(entropy) / xp.log(count)) ** exponent
    return _divided(c, xp.where(count > 1, xp.clip(heat, _COLDEST, _HOTTEST), 1))


def _divided(c: Candidates, heat: Array) -> Candidates:
    """The scale is kept, as a later penalty depends on it, unless the best would overflow."""
    best = c.best
    shift = c.ops.xp.where(c.ops.xp.abs(best / heat) < LARGEST, 0, best)
    return replace(c, logits=(c.logits - shift) / heat)
