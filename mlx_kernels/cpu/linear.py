"""Matrix products in int8 or float32, with bias, activation, gate and residual in the tile."""

import math
from typing import Any

import numpy as np

from mlx_batch.mlx_kernels.cpu import codes, simd
from mlx_batch.mlx_kernels.cpu.jit import (
    Team,
    await_done,
    ceil_div,
    helper,
    kernel,
    mark_done,
    scratch,
    take_task,
)
from mlx_batch.mlx_kernels.cpu.quantise import quantise_row
from mlx_batch.mlx_kernels.cpu.simd import WIDTH, at, cast, load, load_until, store_until
from mlx_batch.mlx_kernels.cpu.tiles import COLUMNS, ROWS, int8_tile, word_tile
from mlx_batch.mlx_kernels.cpu.weights import WEIGHTS, Form, Weights, read_form
from mlx_batch.mlx_kernels.ops import Activation, HostArray

# A task is a block of rows by a strip of columns. Its rows stay in the L2 cache while the weights
# pass by in slices, each of which stays in the L1 cache while the rows pass by.
_BLOCK_BYTES, _MOST_BLOCK_ROWS = 300_000, 264
_SLICE = 256  # Its depth, which every group's divides.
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
_ONES = np.ones(ROWS, np.float32)


def linear(
    x: HostArray,
    w: Weights,
    activation: Activation | None,
    residual: HostArray | None,
    threads: int,
) -> HostArray:
    _, depth, outputs, _, group = w.form[:5].tolist()
    # Room for the rounded rows: a byte for each value, and three words for each group.
    rounded = np.empty((len(x) + ROWS) * (depth // 4 + 3 * depth // group) if group else 0, "f4")
    out = np.empty((len(x), outputs), np.float32)
    residual = _NO_ROWS if residual is None else residual
    _multiply(threads, x, rounded, *w, _CURVES[activation], residual, out)
    return out


@helper
def _activate(y: Any, terms: Any, count: int) -> Any:
    square, factor = y * y, simd.splat(terms[0])
    for i in range(1, count):
        factor = simd.fma(factor, square, terms[i])
    return y / (1 + simd.exp2(0 - simd.maximum(y * factor, -100)))


@helper
def _rounded_row(rounded: HostArray, form: Form, row: int) -> tuple[Any, Any, Any, Any]:
    """Its place in its panel's values, scales, offsets and sums. See `quantise_row`."""
    groups, r = form.depth // form.group, row % ROWS
    values = at(rounded, (row - r) * (form.depth // 4 + 3 * groups))
    scales = at(values, ROWS * form.depth // 4)
    offsets, sums = cast(at(scales, ROWS * groups), np.int32), at(scales, 2 * ROWS * groups)
    return at(cast(values, np.int8), r * WIDTH), at(scales, r), at(offsets, r), at(sums, r * groups)


@kernel(f"f4[:, ::1], f4[::1], {WEIGHTS}, f4[::1], f4[:, ::1], f4[:, ::1]")
def _multiply(
    team: Team,
    x: HostArray,
    rounded: HostArray,
    numbers: HostArray,
    w: HostArray,
    factors: HostArray,
    steps: HostArray,
    table: HostArray,
    bias: HostArray,
    curve: HostArray,
    residual: HostArray,
    out: HostArray,
) -> None:
    form, (tokens, outputs) = read_form(numbers), out.shape
    depth, group, parts = form.depth, form.group, 1 + form.gated
    groups, panel_words = (depth // group if group else 0), w.shape[1] * COLUMNS

    # First the rows are rounded, a panel to a task.
    first_stage, rotated = (ceil_div(tokens, ROWS) if group else 0), scratch(depth)
    task = take_task(team)
    while task < first_stage:
        for row in range(task * ROWS, min(task * ROWS + ROWS, tokens)):
            target = _rounded_row(rounded, form, row)
            quantise_row(at(x, row * form.inputs), form, at(rotated, 0), ROWS, target)
        mark_done(team)
        task = take_task(team)
    await_done(team, first_stage)

    row_bytes = depth if group else 4 * depth
    blocks = max(ceil_div(tokens * row_bytes, _BLOCK_BYTES), ceil_div(tokens, _MOST_BLOCK_ROWS), 1)
    block_rows = ceil_div(tokens, blocks * ROWS) * ROWS
    wanted_strips = ceil_div(_TASKS_PER_THREAD * team[1], blocks)
    strip_panels = ceil_div(len(w) // parts, wanted_strips) * parts
    strips = ceil_div(len(w), strip_panels)
    sums = scratch(parts * block_rows * COLUMNS)
    lines = scratch(_SLICE // 4 * COLUMNS).view(np.uint32)
    scales, centres = scratch(_SLICE // WIDTH * COLUMNS), scratch(groups * COLUMNS * form.biased)

    def write_tile(row: int, rows: int, panel: int, tile: Any) -> None:
        column = panel // parts * COLUMNS
        columns, biases = min(COLUMNS, outputs - column), at(bias, panel * COLUMNS)
        for r in range(rows):
            own, start = at(tile, r * COLUMNS), (row + r) * outputs + column
            for c in range(0, columns, WIDTH):
                y = load(own, c) + load(biases, c)
                if len(curve):
                    y = _activate(y, at(curve, 0), len(curve))
                if form.gated:
                    y = y * (load(own, block_rows * COLUMNS + c) + load(biases, COLUMNS + c))
                if len(residual):
                    y = y + load_until(at(residual, start), c, columns, 0.0)
                store_until(at(out, start), c, columns, y)

    def multiply_slice(top: int, panel: int, start: int, ahead: Any) -> None:
        """ahead: the weights that come next, which are fetched meanwhile."""
        stop, bottom = min(start + _SLICE, depth), min(top + block_rows, tokens)
        part, first = panel % parts, (start // group if group else 0)
        count, chunks = (stop - start) // max(group, 1), group // WIDTH
        right = at(w, panel * panel_words + (start // 4 if group else start) * COLUMNS)
        column_scales = at(factors, (panel * groups + first) * COLUMNS)
        if form.reach:
            right, column_scales = at(lines, 0), at(scales, 0)
            codes.expand(at(w, panel * panel_words), form, at(table, 0), start, stop, right)
            own = (
                at(factors, panel * factors.shape[1] * COLUMNS),
                at(steps, panel * steps.shape[1] * COLUMNS),
            )
            codes.expand_scales(
                *own, form, start, stop, column_scales, at(centres, first * COLUMNS)
            )
        tiles = ceil_div(bottom - top, ROWS)
        share = (
            0
            if tiles < 2
            else ceil_div((stop - start) * panel_words // depth, tiles * WIDTH) * WIDTH
        )
        ends = stop == depth and part == parts - 1
        for row in range(top, bottom, ROWS):
            rows, tile = (
                min(ROWS, tokens - row),
                at(sums, (part * block_rows + row - top) * COLUMNS),
            )
            for i in range(0, share, WIDTH):
                simd.prefetch(ahead, i)
            ahead = at(ahead, share)
            for r in range(rows if ends else 0):
                for c in range(0, COLUMNS, WIDTH):
                    place = (row + r) * outputs + panel // parts * COLUMNS + c
                    simd.prefetch(at(out, 0), place)
                    if len(residual):
                        simd.prefetch(at(residual, 0), place)
            # The product in float32 or, after that in int8, what the codes' centres add.
            a, stride, b, length = (
                at(x, row * depth + start),
                depth,
                cast(right, np.float32),
                stop - start,
            )
            if group:
                values, row_scales, offsets, a = _rounded_row(rounded, form, row)
                left = (
                    at(values, start * ROWS),
                    at(row_scales, first * ROWS),
                    at(offsets, first * ROWS),
                )
                int8_tile(
                    rows,
                    left[0],
                    left[1],
                    left[2],
                    cast(right, np.int8),
                    column_scales,
                    count,
                    chunks,
                    tile,
                    start > 0,
                )
                stride, b, length = groups, at(centres, 0), groups
            if not group or (form.biased and stop == depth):
                adds = start > 0 or group > 0
                word_tile(rows, a, stride, b, COLUMNS, length, tile, COLUMNS, at(_ONES, 0), adds)
            if ends:
                write_tile(row, rows, panel - part, at(sums, (row - top) * COLUMNS))

    task -= first_stage
    while task < blocks * strips:
        top, left = task // strips * block_rows, task % strips * strip_panels
        right_end = min(left + strip_panels, len(w))
        for panel in range(left, right_end):
            for start in range(0, depth, _SLICE):
                following = panel * panel_words + min(start + _SLICE, depth) * panel_words // depth
                if following == right_end * panel_words:
                    task = take_task(team) - first_stage
                    following = task % strips * strip_panels * panel_words
                multiply_slice(top, panel, start, at(w, following))
