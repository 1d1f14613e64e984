"""Matrix products in int8 or float32, with bias, activation, gate and residual in the tile."""

import math
from typing import Any

import numpy as np

from mlx_batch.mlx_kernels.cpu import simd
from mlx_batch.mlx_kernels.cpu.jit import Team, ceil_div, helper, kernel, scratch, take_task
from mlx_batch.mlx_kernels.cpu.quantise import Panels, quantise
from mlx_batch.mlx_kernels.cpu.simd import WIDTH, as_words, at, load, load_until, store_until
from mlx_batch.mlx_kernels.cpu.tiles import COLUMNS, ROWS, float_tile, int8_tile
from mlx_batch.mlx_kernels.cpu.weights import Weights, expand
from mlx_batch.mlx_kernels.ops import Activation, HostArray

_TILE = ROWS * COLUMNS
_BLOCK_BYTES = 160_000  # The rows of one task stay in the L2 cache while the weights pass by.
_TASKS_PER_THREAD = 16

# Each activation is x * sigmoid(x * p(x * x)). These are p's terms, highest power first.
_TANH = 2 * math.sqrt(2 / math.pi)
_POLYNOMIALS = {
    None: [],
    "silu": [1.0],
    "gelu_tanh": [0.044715 * _TANH, _TANH],
    # A minimax fit, within 1e-7 of the form with erf.
    "gelu": [
        *(3.6278544e-09, -2.6756639e-07, 7.9481414e-06, -1.1054677e-04),
        *(-6.6053404e-05, 7.2668298e-02, 1.5957685),
    ],
}
_CURVES = {
    name: (np.array(terms) / math.log(2)).astype(np.float32) for name, terms in _POLYNOMIALS.items()
}
_NO_ROWS = np.empty((0, 0), np.float32)
_NO_SCALES = np.empty((0, 0, 0), np.float32), np.empty((0, 0, 0), np.int32)


def linear(
    x: HostArray,
    w: Weights,
    activation: Activation | None,
    residual: HostArray | None,
    threads: int,
) -> HostArray:
    if w.group:
        rows = quantise(x, ROWS, w.group, w.bits, threads, weights=False)
    else:
        rows = Panels(x.view(np.int8), *_NO_SCALES, _NO_ROWS)
    out = np.empty((len(x), w.outputs), np.float32)
    residual = _NO_ROWS if residual is None else residual
    matrices = rows.values.reshape(-1), *rows[1:], w.values, w.scales, w.centres, w.bits
    _multiply(threads, *matrices, w.bias, w.gated, _CURVES[activation], residual, out)
    return out


@helper
def _activate(y: Any, terms: Any, count: int) -> Any:
    square, factor = y * y, simd.splat(terms[0])
    for i in range(1, count):
        factor = simd.fma(factor, square, terms[i])
    return y / (1 + simd.exp2(0 - simd.maximum(y * factor, -100)))


@kernel(
    "i1[::1], f4[:, :, ::1], i4[:, :, ::1], f4[:, ::1],"
    " i1[:, ::1], f4[:, :, ::1], f4[:, :, ::1], i8,"
    " f4[:, ::1], b1, f4[::1], f4[:, ::1], f4[:, ::1]"
)
def _multiply(
    team: Team,
    x: HostArray,
    x_scales: HostArray,
    x_offsets: HostArray,
    x_sums: HostArray,
    w: HostArray,
    w_scales: HostArray,
    w_centres: HostArray,
    bits: int,
    bias: HostArray,
    gated: bool,
    curve: HostArray,
    residual: HostArray,
    out: HostArray,
) -> None:
    tokens, outputs = out.shape
    groups, parts = w_scales.shape[1], 2 if gated else 1
    panel_bytes = w.shape[1] * 8 // min(bits, 8)
    row_bytes = panel_bytes // COLUMNS
    chunks, depth = row_bytes // (WIDTH * max(groups, 1)), row_bytes // 4  # In int8; in float32.
    tiles = scratch(2 * _TILE)
    expanded = scratch(parts * panel_bytes // 4 if bits < 8 else 0).view(np.int8)

    def multiply_tile(row: int, rows: int, panel: int, part: int) -> None:
        left, tile = at(x, row * row_bytes), at(tiles, part * _TILE)
        right = at(expanded, part * panel_bytes) if bits < 8 else at(w, panel * panel_bytes)
        if groups:
            scales, offsets = at(x_scales, row * groups), at(x_offsets, row * groups)
            column_scales = at(w_scales, panel * groups * COLUMNS)
            int8_tile(rows, left, scales, offsets, right, column_scales, groups, chunks, tile)
        if bits != 8:  # The whole product in float32, or what the codes' centres add.
            a, b, count = as_words(left), as_words(right), depth
            if groups:
                a, count = as_words(at(x_sums, row * groups)), groups
                b = as_words(at(w_centres, panel * groups * COLUMNS))
            float_tile(rows, a, count, b, COLUMNS, count, tile, COLUMNS, groups > 0)

    def write_tile(row: int, rows: int, panel: int, column: int) -> None:
        columns, biases = min(COLUMNS, outputs - column), at(bias, panel * COLUMNS)
        for r in range(rows):
            sums, start = at(tiles, r * COLUMNS), (row + r) * outputs + column
            for c in range(0, columns, WIDTH):
                y = load(sums, c) + load(biases, c)
                if len(curve):
                    y = _activate(y, at(curve, 0), len(curve))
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
            for part in range(parts if bits < 8 else 0):
                squeezed = as_words(at(w, (panel + part) * w.shape[1]))
                expand(squeezed, panel_bytes // 8, bits, as_words(at(expanded, part * panel_bytes)))
            for row in range(top, min(top + block_rows, tokens), ROWS):
                rows = min(ROWS, tokens - row)
                for part in range(parts):
                    multiply_tile(row, rows, panel + part, part)
                write_tile(row, rows, panel, column)
        task = take_task(team)
