"""Rounds rows of weights or activations to int8.

Both sides of a product first get the same Hadamard rotation, in blocks of 64. That leaves the
product as it was, but spreads each outlier over its block, where it costs the others far fewer
bits. Each group of values within a row then gets its own scale.

The dot products take unsigned weights, so 128 is added to those. `offsets` holds -128 times each
group's sum of activations: sums start from it, which takes that bias out again.

Weights that keep their file's codes cannot be rotated, so neither are their activations. The middle
code then takes the place of 128.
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
    sums: HostArray  # float32 [rows, groups], before rounding. Set only for a product with codes.


def group_size(depth: int, *, coarse: bool) -> int:
    """The longest group that the form allows and that divides the padded depth."""
    return math.gcd(
        ceil_div(depth, BLOCK) * BLOCK, FORM.coarse_group if coarse else FORM.fine_group
    )


def quantise(
    x: HostArray, height: int, group: int, bits: int, threads: int, *, weights: bool
) -> Panels:
    """Round float32 [rows, depth] for a product whose weights have `bits` bits."""
    panels, depth = ceil_div(len(x), height), x.shape[1]
    if bits == 8:
        depth = ceil_div(depth, BLOCK) * BLOCK
    result = Panels(
        np.empty((panels, depth // WIDTH, height, WIDTH), np.int8),
        np.empty((panels, depth // group, height), np.float32),
        np.empty((panels, depth // group, height), np.int32),
        np.empty((len(x), depth // group), np.float32),
    )
    _quantise(threads, x, *result, bits, weights)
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
def _scale_and_sum(x: Any, group: int) -> tuple[Any, Any]:
    """Against codes, nothing can overflow. A value that is not finite shows in the sum."""
    peak, sums = simd.splat(0.0), simd.splat(0.0)
    for i in range(0, group, WIDTH):
        peak, sums = simd.maximum(peak, simd.absolute(load(x, i))), sums + load(x, i)
    scale = max(lane(simd.largest(peak), 0) * np.float32(1 / 127), np.float32(1e-30))
    return scale, lane(simd.total(sums), 0)


@helper
def _round(x: Any, group: int, scale: Any, middle: int, out: Any, chunk_stride: int) -> int:
    """Write a group's bytes, and return its offset."""
    inverse, sums = np.float32(1) / scale, simd.splat(0.0)
    for chunk in range(group // WIDTH):
        rounded = simd.fma(load(x, chunk * WIDTH), inverse, ROUNDER)
        simd.store_low(out, chunk * chunk_stride, rounded)
        sums = sums + (rounded - ROUNDER)
    halves = simd.half_totals(sums)
    low, high = -middle * int(lane(halves, 0)), -middle * int(lane(halves, 2))
    return (low & 0xFFFF) | (high << 16) if _NARROW_SUMS else low + high


@kernel("f4[:, ::1], i1[:, :, :, ::1], f4[:, :, ::1], i4[:, :, ::1], f4[:, ::1], i8, b1")
def _quantise(
    team: Team,
    x: HostArray,
    values: HostArray,
    scales: HostArray,
    offsets: HostArray,
    sums: HostArray,
    bits: int,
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
            row = panel * height + r
            source = at(x, row * depth)
            # Scales first, because short dependency chains overlap better than one long one.
            if bits == 8:
                _rotate(source, depth, at(rotated, 0))
                source = at(rotated, 0)
                for g in range(groups):
                    scales[panel, g, r] = _scale(at(source, g * group), group, weights)
            else:
                for g in range(groups):
                    scales[panel, g, r], sums[row, g] = _scale_and_sum(at(source, g * group), group)
            for g in range(groups):
                out = at(values, (panel * padded + g * group) * height + r * WIDTH)
                scale, middle = scales[panel, g, r], 1 << bits - 1
                offsets[panel, g, r] = _round(
                    at(source, g * group), group, scale, middle, out, height * WIDTH
                )
        panel = take_task(team)
