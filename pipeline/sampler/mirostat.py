"""Mirostat, which cuts the tail so that the surprise of the drawn tokens stays near a target.

`limit` [rows, 1] is llama.cpp's mu, in bits. It is the only sampler state that a row carries.
"""

import numpy as np

from mlx_batch.mlx_kernels.ops import Array
from mlx_batch.pipeline.sampler.candidates import Candidates

_FITTED = 100


def version_1(c: Candidates, limit: Array) -> Candidates:
    """Fit Zipf's law to the best tokens, and keep as many as would then give that surprise."""
    c = c if c.narrows else c.in_order()
    xp, best = c.ops.xp, c.top(_FITTED).logits
    ranks, counted = np.arange(1, best.shape[1]), best[:, 1:] > -np.inf
    gaps = c.ops.array(np.log((ranks + 1) / ranks).astype(np.float32)) * counted
    falls = xp.where(counted, best[:, :-1] - best[:, 1:], 0)
    slope = (gaps * falls).sum(axis=1, keepdims=True) / (gaps * gaps).sum(axis=1, keepdims=True)
    excess = slope - 1
    count = (excess * 2.0**limit / (1 - float(c.vocab_size) ** -excess)) ** (1 / slope)
    c = c.in_order(count)
    return c.keep((c.ranks + 1 <= count) | (c.ranks == 0))


def version_2(c: Candidates, limit: Array) -> Candidates:
    xp, kept = c.ops.xp, c.probabilities() >= 2.0**-limit
    kept[xp.arange(len(kept)), xp.argmax(c.logits, axis=1)] = True
    return c.keep(kept)
