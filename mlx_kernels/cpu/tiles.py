"""The inner loops: a few rows times COLUMNS columns, summed in registers.

Each output is summed over the depth in order, so it is the same however many rows a tile has.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mlx_batch.mlx_kernels.cpu.isa import FORM, I8, I16, I32, call
from mlx_batch.mlx_kernels.cpu.simd import F32, WIDTH, broadcast, multiply_add, pointer_to

ROWS, COLUMNS = FORM.rows, FORM.columns
_LANES, _VECTORS = FORM.lanes, FORM.vectors
_FLOATS, _SUMS = ir.VectorType(F32, _LANES), ir.VectorType(I32, _LANES)
_BYTES = ir.VectorType(I8, 4 * _LANES)
_INDEX = ir.IntType(64)


def _for_each_height(emit_tile: Callable[..., None]) -> Callable[..., None]:
    """Numba's lowering of a tile, with a copy of its code for each number of rows."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(args[0], done)
        for rows in range(1, ROWS + 1):
            block = builder.append_basic_block()
            switch.add_case(rows, block)
            builder.position_at_end(block)
            emit_tile(builder, rows, *args[1:])
            builder.branch(done)
        builder.position_at_end(done)

    return emit


def _step(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, stride: int) -> ir.Value:
    return builder.gep(base, [builder.mul(index, _INDEX(stride))])


def _load(builder: ir.IRBuilder, base: ir.Value, index: int, kind: ir.Type) -> ir.Value:
    return builder.load(pointer_to(builder, base, _INDEX(index), kind), align=4)


def _store(builder: ir.IRBuilder, base: ir.Value, index: int, value: ir.Value) -> None:
    builder.store(value, pointer_to(builder, base, _INDEX(index), value.type), align=4)


def _widened(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    if not FORM.narrow_sums:
        return sums
    halves = ir.VectorType(I16, 2 * _LANES)
    return call(builder, "llvm.x86.avx2.pmadd.wd", _SUMS, builder.bitcast(sums, halves), halves(1))


def _emit_int8(builder: ir.IRBuilder, rows: int, *args: ir.Value) -> None:
    x, x_scales, x_offsets, w, w_scales, groups, chunks, out = args
    cells = [(r, v) for r in range(rows) for v in range(_VECTORS)]
    sums = {cell: cgutils.alloca_once(builder, _SUMS) for cell in cells}
    for r, v in cells:
        _store(builder, out, r * COLUMNS + v * _LANES, _FLOATS(0.0))

    with cgutils.for_range(builder, groups) as group:
        offsets = _step(builder, x_offsets, group.index, ROWS)
        for r, v in cells:
            builder.store(broadcast(builder, _load(builder, offsets, r, I32), _LANES), sums[r, v])

        first = builder.mul(group.index, chunks)
        with cgutils.for_range(builder, builder.add(first, chunks), start=first) as chunk:
            x_chunk = _step(builder, x, chunk.index, ROWS * WIDTH)
            w_chunk = _step(builder, w, chunk.index, COLUMNS * WIDTH)
            for k in range(0, WIDTH, 4):
                weights = [
                    _load(builder, w_chunk, k * COLUMNS + 4 * _LANES * v, _BYTES)
                    for v in range(_VECTORS)
                ]
                for r in range(rows):
                    four = broadcast(builder, _load(builder, x_chunk, r * WIDTH + k, I32), _LANES)
                    four = builder.bitcast(four, _BYTES)
                    for v in range(_VECTORS):
                        added = FORM.dot(builder, builder.load(sums[r, v]), weights[v], four)
                        builder.store(added, sums[r, v])

        # The float sums live in `out`: the integer ones leave no registers for them.
        row_scales = _step(builder, x_scales, group.index, ROWS)
        column_scales = _step(builder, w_scales, group.index, COLUMNS)
        by_column = [_load(builder, column_scales, v * _LANES, _FLOATS) for v in range(_VECTORS)]
        for r in range(rows):
            by_row = broadcast(builder, _load(builder, row_scales, r, F32), _LANES)
            for v in range(_VECTORS):
                value = builder.sitofp(_widened(builder, builder.load(sums[r, v])), _FLOATS)
                index = r * COLUMNS + v * _LANES
                before = _load(builder, out, index, _FLOATS)
                after = multiply_add(builder, builder.fmul(value, by_column[v]), by_row, before)
                _store(builder, out, index, after)


def _add_pairs(builder: ir.IRBuilder, *words: ir.Value) -> ir.Value:
    """As `multiply_add`, where the factors' words are pairs of int16, and the sums' are int32."""
    left, right = (builder.bitcast(each, ir.VectorType(I16, 2 * _LANES)) for each in words[:2])
    return builder.bitcast(
        FORM.pair_dot(builder, builder.bitcast(words[2], _SUMS), left, right), _FLOATS
    )


def _emit_words(
    add: Callable[..., ir.Value], builder: ir.IRBuilder, rows: int, *args: ir.Value
) -> None:
    a, a_stride, b, b_stride, depth, out, out_stride, accumulate = args
    a, b = builder.bitcast(a, F32.as_pointer()), builder.bitcast(b, F32.as_pointer())
    cells = [(r, v) for r in range(rows) for v in range(_VECTORS)]
    sums = {cell: cgutils.alloca_once_value(builder, _FLOATS(0.0)) for cell in cells}
    a_rows = [_step(builder, a, a_stride, r) for r in range(rows)]
    out_rows = [_step(builder, out, out_stride, r) for r in range(rows)]
    with builder.if_then(accumulate):
        for r, v in cells:
            builder.store(_load(builder, out_rows[r], v * _LANES, _FLOATS), sums[r, v])

    with cgutils.for_range(builder, depth) as k:
        b_row = builder.gep(b, [builder.mul(k.index, b_stride)])
        right = [_load(builder, b_row, v * _LANES, _FLOATS) for v in range(_VECTORS)]
        for r in range(rows):
            left = broadcast(builder, builder.load(builder.gep(a_rows[r], [k.index])), _LANES)
            for v in range(_VECTORS):
                added = add(builder, left, right[v], builder.load(sums[r, v]))
                builder.store(added, sums[r, v])

    for r, v in cells:
        _store(builder, out_rows[r], v * _LANES, builder.load(sums[r, v]))


@intrinsic
def int8_tile(
    _: Any,
    rows: Any,
    x: Any,
    x_scales: Any,
    x_offsets: Any,
    w: Any,
    w_scales: Any,
    groups: Any,
    chunks: Any,
    out: Any,
) -> Any:
    """out[rows, COLUMNS] = x @ w.T, for one panel of each as `quantise.py` lays them out.

    The depth is `groups` groups of `chunks` chunks of 16.
    """
    size = types.intp
    signature = types.void(size, x, x_scales, x_offsets, w, w_scales, size, size, out)
    return signature, _for_each_height(_emit_int8)


def _word_tile(add: Callable[..., ir.Value]) -> Any:
    """out[rows, COLUMNS] = a[rows, depth] @ b[depth, COLUMNS], plus `out` if `accumulate`.

    Sizes and strides count 32-bit words.
    """

    def tile(
        _: Any,
        rows: Any,
        a: Any,
        a_stride: Any,
        b: Any,
        b_stride: Any,
        depth: Any,
        out: Any,
        out_stride: Any,
        accumulate: Any,
    ) -> Any:
        size = types.intp
        signature = types.void(size, a, size, b, size, size, out, size, types.boolean)
        return signature, _for_each_height(partial(_emit_words, add))

    return intrinsic(tile)


float_tile, pair_tile = _word_tile(multiply_add), _word_tile(_add_pairs)
