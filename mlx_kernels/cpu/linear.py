"""Matrix products in int8 or float32, with bias, activation, gate and residual in the tile."""

import math
from dataclasses import dataclass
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
from mlx_batch.mlx_kernels.cpu.quantise import Panels, group_size, quantise
from mlx_batch.mlx_kernels.cpu.simd import WIDTH, at, load, load_until, store_until
from mlx_batch.mlx_kernels.cpu.tiles import COLUMNS, ROWS, float_tile, int8_tile
from mlx_batch.mlx_kernels.ops import Activation, HostArray, Rounding

_TILE = ROWS * COLUMNS
_BLOCK_BYTES = 160_000  # The rows of one task stay in the L2 cache while the weights pass by.
_PACK_VALUES = 1 << 20  # Weights are packed this many at a time, to bound the float32 copy.
_TASKS_PER_THREAD = 16

# Both activations are x / (1 + 2 ** (x * (a + b * x * x))). These are a and b.
_GELU = -2 * math.sqrt(2 / math.pi) / math.log(2)
_CURVES = {
    None: (0.0, 0.0),
    "silu": (-1 / math.log(2), 0.0),
    "gelu_tanh": (_GELU, 0.044715 * _GELU),
}
_NO_RESIDUAL = np.empty((0, 0), np.float32)
_NO_SCALES = np.empty((0, 0, 0), np.float32), np.empty((0, 0, 0), np.int32)


@dataclass(frozen=True, slots=True)
class Weights:
    """A matrix in panels of COLUMNS outputs. With a gate, its panels and the others alternate."""

    # The bytes of each panel: uint8 [depth / 4, COLUMNS, 4], or float32 [depth, COLUMNS].
    values: HostArray
    scales: HostArray  # [panels, groups, COLUMNS], with no groups in float32.
    bias: HostArray  # [panels, COLUMNS]
    outputs: int
    gated: bool
    group: int  # 0 in float32.


def pack(
    weight: HostArray, bias: HostArray | None, rounding: Rounding, threads: int, *, gated: bool
) -> Weights:
    parts, depth = (2 if gated else 1), weight.shape[1]
    group = 0 if rounding == "none" else group_size(depth, coarse=rounding == "coarse")
    panels = _in_panels(weight, parts)
    values: list[HostArray] = []
    scales = []
    step = ceil_div(_PACK_VALUES, COLUMNS * depth)
    for start in range(0, len(panels), step):
        piece = panels[start : start + step].astype(np.float32)
        if group:
            rounded = quantise(piece.reshape(-1, depth), COLUMNS, group, threads, weights=True)
            fours = rounded.values.view(np.uint32) ^ np.uint32(0x80808080)  # Adds 128 to each byte.
            values.append(fours.swapaxes(2, 3))
            scales.append(rounded.scales)
        else:
            values.append(piece.swapaxes(1, 2))
            scales.append(np.empty((len(piece), 0, COLUMNS), np.float32))
    bias = np.zeros(len(weight)) if bias is None else bias
    return Weights(
        values=_joined(values).reshape(len(panels), -1).view(np.int8),
        scales=_joined(scales),
        bias=_in_panels(bias[:, None], parts)[:, :, 0].astype(np.float32),
        outputs=len(weight) // parts,
        gated=gated,
        group=group,
    )


def _in_panels(matrix: HostArray, parts: int) -> HostArray:
    """[parts * outputs, depth] as [panels, COLUMNS, depth], with the parts taking turns."""
    depth = matrix.shape[1]
    matrix = matrix.reshape(parts, -1, depth)
    if padding := -matrix.shape[1] % COLUMNS:
        matrix = np.concatenate([matrix, np.zeros((parts, padding, depth), matrix.dtype)], axis=1)
    return matrix.reshape(parts, -1, COLUMNS, depth).swapaxes(0, 1).reshape(-1, COLUMNS, depth)


def _joined(pieces: list[HostArray]) -> HostArray:
    out = aligned_zeros((sum(map(len, pieces)), *pieces[0].shape[1:]), pieces[0].dtype.type)
    return np.concatenate(pieces, out=out)


def linear(
    x: HostArray,
    w: Weights,
    activation: Activation | None,
    residual: HostArray | None,
    threads: int,
) -> HostArray:
    if w.group:
        rows = quantise(x, ROWS, w.group, threads, weights=False)
    else:
        rows = Panels(x.view(np.int8), *_NO_SCALES)
    out = np.empty((len(x), w.outputs), np.float32)
    residual = _NO_RESIDUAL if residual is None else residual
    matrices = rows.values.reshape(-1), rows.scales, rows.offsets, w.values, w.scales
    _multiply(threads, *matrices, w.bias, w.gated, *_CURVES[activation], residual, out)
    return out


@helper
def _activate(y: Any, a: float, b: float) -> Any:
    power = y * simd.fma(y * y, -b, -a)
    return y / (1 + simd.exp2(0 - simd.maximum(power, -100)))


@kernel(
    "i1[::1], f4[:, :, ::1], i4[:, :, ::1], i1[:, ::1], f4[:, :, ::1],"
    " f4[:, ::1], b1, f8, f8, f4[:, ::1], f4[:, ::1]"
)
def _multiply(
    team: Team,
    x: HostArray,
    x_scales: HostArray,
    x_offsets: HostArray,
    w: HostArray,
    w_scales: HostArray,
    bias: HostArray,
    gated: bool,
    a: float,
    b: float,
    residual: HostArray,
    out: HostArray,
) -> None:
    tokens, outputs = out.shape
    groups, row_bytes, parts = w_scales.shape[1], w.shape[1] // COLUMNS, 2 if gated else 1
    chunks, depth = row_bytes // (WIDTH * max(groups, 1)), row_bytes // 4  # In int8; in float32.
    tiles = scratch(2 * _TILE)

    def multiply_tile(row: int, rows: int, panel: int, tile: Any) -> None:
        left, right = at(x, row * row_bytes), at(w, panel * w.shape[1])
        if groups:
            scales, offsets = at(x_scales, row * groups), at(x_offsets, row * groups)
            column_scales = at(w_scales, panel * groups * COLUMNS)
            int8_tile(rows, left, scales, offsets, right, column_scales, groups, chunks, tile)
        else:
            float_tile(rows, left, depth, right, COLUMNS, depth, tile, COLUMNS, False)

    def write_tile(row: int, rows: int, panel: int, column: int) -> None:
        columns, biases = min(COLUMNS, outputs - column), at(bias, panel * COLUMNS)
        for r in range(rows):
            sums, start = at(tiles, r * COLUMNS), (row + r) * outputs + column
            for c in range(0, columns, WIDTH):
                y = load(sums, c) + load(biases, c)
                if a != 0:
                    y = _activate(y, a, b)
                if gated:
                    y = y * (load(sums, _TILE + c) + load(biases, COLUMNS + c))
                if len(residual):
                    y = y + load_until(at(residual, start), c, columns, 0.0)
                store_until(at(out, start), c, columns, y)

    # A task is a block of rows by a strip of columns.
    blocks = ceil_div(tokens * row_bytes, _BLOCK_BYTES)
    block_rows = ceil_div(tokens, blocks * ROWS) * ROWS
    strips = ceil_div(_TASKS_PER_THREAD * team[1], blocks)
    strip_columns = ceil_div(outputs, strips * COLUMNS) * COLUMNS
    task = take_task(team)
    while task < blocks * strips:
        top, left = task // strips * block_rows, task % strips * strip_columns
        for column in range(left, min(left + strip_columns, outputs), COLUMNS):
            panel = column // COLUMNS * parts
            for row in range(top, min(top + block_rows, tokens), ROWS):
                rows = min(ROWS, tokens - row)
                for part in range(parts):
                    multiply_tile(row, rows, panel + part, at(tiles, part * _TILE))
                write_tile(row, rows, panel, column)
        task = take_task(team)
