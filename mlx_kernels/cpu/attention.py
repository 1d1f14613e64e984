"""Attention over a paged float32 cache. Prefill and decoding take this one path.

A query's scores are computed in full, so there is no running rescaling whose rounding would depend
on how keys were split. Keys that it may not see get a weight of exactly 0, which changes no sum.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mlx_batch.mlx_kernels.cpu import simd
from mlx_batch.mlx_kernels.cpu.jit import (
    Team,
    aligned_zeros,
    ceil_div,
    helper,
    kernel,
    scratch,
    share,
    take_task,
)
from mlx_batch.mlx_kernels.cpu.simd import WIDTH, at, load, store, store_until
from mlx_batch.mlx_kernels.cpu.tiles import COLUMNS, ROWS, float_tile
from mlx_batch.mlx_kernels.ops import PAGE_TOKENS, AttentionLayout, HostArray

Rows = tuple[Any, int]  # A pointer to a matrix, and its row stride.
_BLOCK_QUERIES = 48  # Queries that read each page while it is in the L1 cache.


class Cache(NamedTuple):
    keys: HostArray  # [pages, kv_heads, size, PAGE_TOKENS]
    values: HostArray  # [pages, kv_heads, PAGE_TOKENS, size padded to whole tiles]


def new_cache(pages: int, kv_heads: int, size: int) -> Cache:
    return Cache(
        aligned_zeros((pages, kv_heads, size, PAGE_TOKENS)),
        aligned_zeros((pages, kv_heads, PAGE_TOKENS, ceil_div(size, COLUMNS) * COLUMNS)),
    )


def attend(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    cache: Cache,
    layout: AttentionLayout,
    scale: float,
    cap: float,
    threads: int,
) -> HostArray:
    _store(threads, k, v, layout.slots, *cache)
    out = np.empty(q.shape, np.float32)
    keys_seen = layout.page_tables, layout.key_starts, layout.key_stops
    in_base_2 = scale / math.log(2), cap / math.log(2)
    _attend(threads, q, *cache, layout.segment_bounds, *keys_seen, *in_base_2, out)
    return out.reshape(len(q), -1)


@kernel("f4[:, :, :], f4[:, :, :], i4[::1], f4[:, :, :, ::1], f4[:, :, :, ::1]")
def _store(
    team: Team, k: HostArray, v: HostArray, slots: HostArray, keys: HostArray, values: HostArray
) -> None:
    tokens, kv_heads, size = k.shape
    for token in share(team, tokens):
        page, offset = slots[token] // PAGE_TOKENS, slots[token] % PAGE_TOKENS
        for head in range(kv_heads):
            for i in range(size):
                keys[page, head, i, offset] = k[token, head, i]
                values[page, head, offset, i] = v[token, head, i]


@helper
def _soft_cap(scores: Any, count: int, cap: float) -> None:
    """cap * tanh(score / cap)."""
    slope = 2 / (cap * math.log(2))
    for i in range(0, count, WIDTH):
        decay = simd.exp2(0 - simd.maximum(load(scores, i) * slope, -100))
        store(scores, i, (1 - decay) / (1 + decay) * cap)


@helper
def _softmax(scores: Any, count: int, start: int, stop: int) -> Any:
    """Turn base-2 scores into weights that are 0 outside [start, stop), and return their sum."""
    for i in range(start):
        scores[i] = -np.inf
    for i in range(stop, count):
        scores[i] = -np.inf
    peak = simd.splat(-np.inf)
    for i in range(0, count, WIDTH):
        peak = simd.maximum(peak, load(scores, i))
    peak, sums = simd.largest(peak), simd.splat(0.0)
    for i in range(0, count, WIDTH):
        weights = simd.exp2(load(scores, i) - peak)
        store(scores, i, weights)
        sums = sums + weights
    return simd.lane(simd.total(sums), 0)


@helper
def _product(a: Rows, b: Rows, out: Rows, shape: tuple[int, int, int], accumulate: bool) -> None:
    rows, depth, columns = shape
    for c in range(0, columns, COLUMNS):
        for r in range(0, rows, ROWS):
            left, right, corner = at(a[0], r * a[1]), at(b[0], c), at(out[0], r * out[1] + c)
            height = min(ROWS, rows - r)
            float_tile(height, left, a[1], right, b[1], depth, corner, out[1], accumulate)


@kernel(
    "f4[:, :, :], f4[:, :, :, ::1], f4[:, :, :, ::1], i4[::1], i4[:, ::1], i4[::1], i4[::1],"
    " f8, f8, f4[:, :, ::1]"
)
def _attend(
    team: Team,
    q: HostArray,
    keys: HostArray,
    values: HostArray,
    bounds: HostArray,
    tables: HostArray,
    key_starts: HostArray,
    key_stops: HostArray,
    scale: float,
    cap: float,
    out: HostArray,
) -> None:
    _, heads, size = q.shape
    kv_heads, padded = values.shape[1], values.shape[3]
    group = heads // kv_heads  # The heads of a token that share keys are rows of one product.
    block_tokens = max(1, _BLOCK_QUERIES // group)
    most_rows = block_tokens * group
    stride = tables.shape[1] * PAGE_TOKENS + WIDTH  # An odd number of cache lines, to spread rows.
    queries, mixed = scratch(most_rows * size), scratch(most_rows * padded)
    scores, sums = scratch(most_rows * stride), scratch(most_rows)

    def attend_block(segment: int, head: int, first: int, last: int) -> None:
        rows, start, stop = (last - first) * group, key_starts[first], key_stops[first]
        for row in range(rows):
            token, q_head = first + row // group, head * group + row % group
            start, stop = min(start, key_starts[token]), max(stop, key_stops[token])
            for i in range(size):
                queries[row * size + i] = q[token, q_head, i] * np.float32(scale)

        # Scores start at a page's edge, so a key always lands in the same vector lane.
        origin = start // PAGE_TOKENS * PAGE_TOKENS
        for key in range(origin, stop, PAGE_TOKENS):
            page = tables[segment, key // PAGE_TOKENS] * kv_heads + head
            page_keys = at(keys, page * size * PAGE_TOKENS), PAGE_TOKENS
            shape = rows, size, min(PAGE_TOKENS, stop - key)
            _product(
                (at(queries, 0), size), page_keys, (at(scores, key - origin), stride), shape, False
            )
        count = ceil_div(stop - origin, WIDTH) * WIDTH
        for row in range(rows):
            token = first + row // group
            seen = key_starts[token] - origin, key_stops[token] - origin
            if cap:
                _soft_cap(at(scores, row * stride), count, cap)
            sums[row] = _softmax(at(scores, row * stride), count, *seen)
        for key in range(origin, stop, PAGE_TOKENS):
            page = tables[segment, key // PAGE_TOKENS] * kv_heads + head
            page_values = at(values, page * PAGE_TOKENS * padded), padded
            weights, shape = (
                (at(scores, key - origin), stride),
                (rows, min(PAGE_TOKENS, stop - key), size),
            )
            _product(weights, page_values, (at(mixed, 0), padded), shape, key > origin)

        for row in range(rows):
            result = at(out, ((first + row // group) * heads + head * group + row % group) * size)
            for i in range(0, size, WIDTH):
                store_until(result, i, size, load(at(mixed, row * padded), i) / sums[row])

    # Every thread walks the same list of blocks, and does those whose number it has taken.
    task, number = take_task(team), 0
    for segment in range(len(bounds) - 1):
        for head in range(kv_heads):
            for first in range(bounds[segment], bounds[segment + 1], block_tokens):
                if number == task:
                    attend_block(
                        segment, head, first, min(first + block_tokens, bounds[segment + 1])
                    )
                    task = take_task(team)
                number += 1
