"""Attention within one image, in int16: twice the products of float32 in each instruction.

Two values that are neighbours along a sum share a 32-bit word. Keys lose their mean first, which
changes no weight, and values lose theirs, which is added back.
"""

import math
from typing import Any

import numpy as np

from mlx_batch.mlx_kernels.cpu import simd
from mlx_batch.mlx_kernels.cpu.jit import (
    Team,
    aligned_zeros,
    ceil_div,
    helper,
    kernel,
    scratch,
    take_task,
)
from mlx_batch.mlx_kernels.cpu.simd import ROUNDER, WIDTH, at, lane, load, load_until, store
from mlx_batch.mlx_kernels.cpu.tiles import COLUMNS, ROWS, pair_tile
from mlx_batch.mlx_kernels.ops import HostArray

_BLOCK_QUERIES, _BLOCK_KEYS = 48, 128
# No sum can pass 2**31. Queries and keys have a length of 32,000, so Cauchy-Schwarz bounds theirs.
# Values reach 1000 and weights 2**14, and their products are summed for one block of keys.
_LENGTH, _LARGEST_VALUE, _WEIGHT_BITS = 32000.0, 1000.0, 14


def attend(q: HostArray, k: HostArray, v: HostArray, scale: float, threads: int) -> HostArray:
    tokens, heads, size = q.shape
    padded, width = ceil_div(tokens, _BLOCK_KEYS) * _BLOCK_KEYS, ceil_div(size, COLUMNS) * COLUMNS
    keys = aligned_zeros((heads, padded // COLUMNS, ceil_div(size, 2), COLUMNS), np.int32)
    values = aligned_zeros((heads, padded // 2, width, 2), np.int16)
    key_scales, value_forms = aligned_zeros((heads, padded)), aligned_zeros((heads, 2, width))
    packed = keys, key_scales, values, value_forms
    q, k, v = (a if a.strides[2] == a.itemsize else a.copy() for a in (q, k, v))
    _pack(threads, k, v, *packed)
    out = np.empty(q.shape, np.float32)
    _attend(threads, q, *packed, scale / math.log(2), out)
    return out.reshape(tokens, -1)


@helper
def _head(x: HostArray, token: int, head: int) -> Any:
    return at(x, (token * x.strides[0] + head * x.strides[1]) // 4)


@helper
def _round_vector(x: Any, centre: Any, size: int, out: Any) -> Any:
    """Write x - centre as int16, and return its scale. That is NaN if a value is."""
    squares = simd.splat(0.0)
    for i in range(0, size, WIDTH):
        centred = load_until(x, i, size, 0.0) - load(centre, i)
        squares = simd.fma(centred, centred, squares)
    scale = np.float32(math.sqrt(lane(simd.total(squares), 0)) / _LENGTH + 1e-30)
    for i in range(0, size, WIDTH):
        centred = load_until(x, i, size, 0.0) - load(centre, i)
        simd.store_low(out, i, simd.fma(centred, np.float32(1) / scale, ROUNDER))
    return scale


_PACKED = "i4[:, :, :, ::1], f4[:, ::1], i2[:, :, :, ::1], f4[:, :, ::1]"


@kernel(f"f4[:, :, :], f4[:, :, :], {_PACKED}")
def _pack(
    team: Team,
    k: HostArray,
    v: HostArray,
    keys: HostArray,
    key_scales: HostArray,
    values: HostArray,
    value_forms: HostArray,  # Each column's mean, and then its scale.
) -> None:
    (tokens, heads, size), width = k.shape, values.shape[2]
    centre, inverses, words = scratch(width), scratch(width), scratch(width).view(np.int32)
    highest, lowest, shorts = scratch(width), scratch(width), words.view(np.int16)
    head = take_task(team)
    while head < heads:
        means, scales = at(value_forms, head * 2 * width), at(value_forms, (head * 2 + 1) * width)
        centre[:], highest[:], lowest[:] = 0, -np.inf, -np.inf  # The last is negated.
        for token in range(tokens):
            for i in range(0, size, WIDTH):
                key, value = (
                    load_until(_head(k, token, head), i, size, 0.0),
                    load_until(_head(v, token, head), i, size, 0.0),
                )
                store(at(centre, 0), i, simd.fma(key, 1 / tokens, load(at(centre, 0), i)))
                store(means, i, simd.fma(value, 1 / tokens, load(means, i)))
                store(at(highest, 0), i, simd.maximum(load(at(highest, 0), i), value))
                store(at(lowest, 0), i, simd.maximum(load(at(lowest, 0), i), 0 - value))
        for i in range(size):
            scales[i] = max(highest[i] - means[i], lowest[i] + means[i]) / _LARGEST_VALUE + 1e-30
            inverses[i] = 1 / scales[i]
        for token in range(tokens):
            key_scales[head, token] = _round_vector(
                _head(k, token, head), at(centre, 0), size, at(shorts, 0)
            )
            for pair in range(keys.shape[2]):
                keys[head, token // COLUMNS, pair, token % COLUMNS] = words[pair]
            for i in range(0, size, WIDTH):
                centred = load_until(_head(v, token, head), i, size, 0.0) - load(means, i)
                simd.store_low(
                    at(shorts, 0), i, simd.fma(centred, load(at(inverses, 0), i), ROUNDER)
                )
            for i in range(size):
                values[head, token // 2, i, token % 2] = shorts[i]
        head = take_task(team)


@helper
def _weigh(scores: Any, key_scales: Any, scale: Any, tokens: int, padded: int, out: Any) -> Any:
    """From int32 products to int16 weights. Returns their sum."""
    peak = simd.splat(-np.inf)
    for i in range(0, tokens // WIDTH * WIDTH, WIDTH):
        score = simd.from_integers(load(scores, i)) * load(key_scales, i)
        store(scores, i, score)
        peak = simd.maximum(peak, score)
    for i in range(tokens // WIDTH * WIDTH, padded, WIDTH):
        store(scores, i, simd.from_integers(load(scores, i)) * load(key_scales, i))
        store(scores, i, load_until(scores, i, tokens, -np.inf))
        peak = simd.maximum(peak, load(scores, i))
    peak, sums = simd.largest(peak), simd.splat(0.0)
    for i in range(0, padded, WIDTH):
        weights = simd.rough_exp2(simd.fma(load(scores, i) - peak, scale, _WEIGHT_BITS))
        simd.store_low(out, i, weights + ROUNDER)
        sums = sums + weights
    return lane(simd.total(sums), 0)


@kernel(f"f4[:, :, :], {_PACKED}, f8, f4[:, :, ::1]")
def _attend(
    team: Team,
    q: HostArray,
    keys: HostArray,
    key_scales: HostArray,
    values: HostArray,
    value_forms: HostArray,
    scale: float,
    out: HostArray,
) -> None:
    (tokens, heads, size), padded, width = q.shape, key_scales.shape[1], values.shape[2]
    pairs, blocks = keys.shape[2], ceil_div(tokens, _BLOCK_QUERIES)
    stride, half = (
        padded + WIDTH,
        padded // 2 + WIDTH,
    )  # Odd numbers of cache lines, to spread rows.
    queries = scratch(_BLOCK_QUERIES * width // 2).view(np.int16)
    weights = scratch(_BLOCK_QUERIES * half).view(np.int16)
    scores, mixed = scratch(_BLOCK_QUERIES * stride), scratch(_BLOCK_QUERIES * width)
    tile = scratch(ROWS * COLUMNS)
    factors, zeros = scratch(_BLOCK_QUERIES), np.zeros(width, np.float32)
    task = take_task(team)
    while task < heads * blocks:
        head, first = task // blocks, task % blocks * _BLOCK_QUERIES
        rows = min(_BLOCK_QUERIES, tokens - first)
        for r in range(rows):
            own = _round_vector(
                _head(q, first + r, head), at(zeros, 0), size, at(queries, r * width)
            )
            factors[r] = own * scale + 1e-30  # Never 0, as it multiplies minus infinity.
        for key in range(0, padded, COLUMNS):
            right = at(keys, (head * padded + key) * pairs)
            for r in range(0, rows, ROWS):
                left, corner = at(queries, r * width), at(scores, r * stride + key)
                pair_tile(
                    min(ROWS, rows - r),
                    left,
                    width // 2,
                    right,
                    COLUMNS,
                    pairs,
                    corner,
                    stride,
                    False,
                )
        for r in range(rows):
            row, scales = at(scores, r * stride), at(key_scales, head * padded)
            factors[r] = _weigh(row, scales, factors[r], tokens, padded, at(weights, 2 * r * half))
        mixed[:] = 0
        for key in range(0, padded, _BLOCK_KEYS):
            for c in range(0, size, COLUMNS):
                right_values = at(values, (head * padded + key) * width + 2 * c)
                for r in range(0, rows, ROWS):
                    left, height = at(weights, 2 * r * half + key), min(ROWS, rows - r)
                    pair_tile(
                        height,
                        left,
                        half,
                        right_values,
                        width,
                        _BLOCK_KEYS // 2,
                        at(tile, 0),
                        COLUMNS,
                        False,
                    )
                    for line in range(height):
                        sums, own_sums = at(mixed, (r + line) * width + c), at(tile, line * COLUMNS)
                        for i in range(0, COLUMNS, WIDTH):
                            store(sums, i, load(sums, i) + simd.from_integers(load(own_sums, i)))
        means, scales = at(value_forms, head * 2 * width), at(value_forms, (head * 2 + 1) * width)
        for r in range(rows):
            for i in range(0, size, WIDTH):
                mean = load(at(mixed, r * width), i) * (np.float32(1) / factors[r])
                result = simd.fma(mean, load(scales, i), load(means, i))
                simd.store_until(at(out, ((first + r) * heads + head) * size), i, size, result)
        task = take_task(team)
