"""Rounds rows of weights or activations to int8.

Both sides of a product first get the same Hadamard rotation, in blocks of 64. That leaves the
product as it was, but spreads each outlier over its block, where it costs the others far fewer
bits. Each group of values within a row then gets its own scale.

The dot products take unsigned weights, so 128 is added to those. `offsets` holds -128 times each
group's sum of activations: sums start from it, which takes that bias out again.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from mlx_batch.mlx_kernels.cpu import simd
from mlx_batch.mlx_kernels.cpu.isa import FORM
from mlx_batch.mlx_kernels.cpu.jit import (
    Team,
    ceil_div,
    helper,
    kernel,
    scratch,
    take_task,
)
from mlx_batch.mlx_kernels.cpu.simd import ROUNDER, WIDTH, at, lane, load, load_until, store
from mlx_batch.mlx_kernels.ops import HostArray

BLOCK = 64
_NARROW_SUMS = FORM.narrow_sums
# A 16-bit sum may wrap on the way, as long as its true total fits. By Cauchy-Schwarz it does when
# both sides' values have a length of at most sqrt(32767) = 181.02. Rounding the 32 values that one
# sum takes from a group of 64 adds at most sqrt(32) / 2 = 2.83 to that length.
_LONGEST = 178.0


class Panels(NamedTuple):
    """A matrix in panels of `height` rows. Rows that pad the last panel are left unset."""

    values: HostArray  # int8 [panels, depth / 16, height, 16]
    scales: HostArray  # float32 [panels, groups, height]
    offsets: HostArray  # int32 [panels, groups, height]


def group_size(depth: int, *, coarse: bool) -> int:
    """The longest group that the form allows and that divides the padded depth."""
    return math.gcd(
        ceil_div(depth, BLOCK) * BLOCK, FORM.coarse_group if coarse else FORM.fine_group
    )


def quantise(x: HostArray, height: int, group: int, threads: int, *, weights: bool) -> Panels:
    """Round float32 [rows, depth], padding the depth with zeros to whole blocks."""
    panels, depth = ceil_div(len(x), height), ceil_div(x.shape[1], BLOCK) * BLOCK
    result = Panels(
        np.empty((panels, depth // WIDTH, height, WIDTH), np.int8),
        np.empty((panels, depth // group, height), np.float32),
        np.empty((panels, depth // group, height), np.int32),
    )
    _quantise(threads, x, *result, weights)
    return result


@helper
def _rotate(x: Any, depth: int, out: Any) -> None:
    for i in range(0, depth, BLOCK):
        a = simd.hadamard(load_until(x, i, depth, 0.0))
        b = simd.hadamard(load_until(x, i + WIDTH, depth, 0.0))
        c = simd.hadamard(load_until(x, i + 2 * WIDTH, depth, 0.0))
        d = simd.hadamard(load_until(x, i + 3 * WIDTH, depth, 0.0))
        a, b, c, d = a + b, a - b, c + d, c - d
        store(out, i, (a + c) * 0.125)
        store(out, i + WIDTH, (b + d) * 0.125)
        store(out, i + 2 * WIDTH, (a - c) * 0.125)
        store(out, i + 3 * WIDTH, (b - d) * 0.125)


@helper
def _scale(x: Any, group: int, weights: bool) -> Any:
    """The smallest scale under which nothing overflows; NaN if a value is not finite."""
    peak, squares = simd.splat(0.0), simd.splat(0.0)
    for i in range(0, group, WIDTH):
        value = load(x, i)
        peak = simd.maximum(peak, simd.absolute(value))
        squares = simd.fma(value, value, squares)
        if _NARROW_SUMS and not weights:
            # AVX2 saturates the sum of two neighbouring products, and a weight can be 255.
            peak = simd.maximum(peak, simd.absolute(simd.pair_sums(value)))
    halves = simd.half_totals(squares)
    scale = max(lane(simd.largest(peak), 0) * np.float32(1 / 127), np.float32(1e-30))
    if _NARROW_SUMS:
        length = math.sqrt(max(lane(halves, 0), lane(halves, 2)))
        scale = max(scale, length * np.float32(1 / _LONGEST))
    return scale + np.float32(0) * lane(halves, 0)  # The rotation has spread any NaN to this lane.


@helper
def _round(x: Any, group: int, scale: Any, out: Any, chunk_stride: int) -> int:
    """Write a group's bytes, and return its offset."""
    inverse, sums = np.float32(1) / scale, simd.splat(0.0)
    for chunk in range(group // WIDTH):
        rounded = simd.fma(load(x, chunk * WIDTH), inverse, ROUNDER)
        simd.store_bytes(out, chunk * chunk_stride, rounded)
        sums = sums + (rounded - ROUNDER)
    halves = simd.half_totals(sums)
    low, high = -128 * int(lane(halves, 0)), -128 * int(lane(halves, 2))
    return (low & 0xFFFF) | (high << 16) if _NARROW_SUMS else low + high


@kernel("f4[:, ::1], i1[:, :, :, ::1], f4[:, :, ::1], i4[:, :, ::1], b1")
def _quantise(
    team: Team,
    x: HostArray,
    values: HostArray,
    scales: HostArray,
    offsets: HostArray,
    weights: bool,
) -> None:
    panels, groups, height = scales.shape
    rows, depth = x.shape
    padded = values.shape[1] * WIDTH
    group = padded // groups
    rotated = scratch(padded)
    panel = take_task(team)
    while panel < panels:
        for r in range(min(height, rows - panel * height)):
            _rotate(at(x, (panel * height + r) * depth), depth, at(rotated, 0))
            # Two loops, because short dependency chains overlap better than one long one.
            for g in range(groups):
                scales[panel, g, r] = _scale(at(rotated, g * group), group, weights)
            for g in range(groups):
                out = at(values, (panel * padded + g * group) * height + r * WIDTH)
                offsets[panel, g, r] = _round(
                    at(rotated, g * group), group, scales[panel, g, r], out, height * WIDTH
                )
        panel = take_task(team)
