"""A file's own codes in the layout of `weights.py`, at about the size that they have in the file.

A panel is a series of lines, each with a 32-bit word for every column. An expanded line has the
bytes of four weights in each word. Squeezed, each byte of a word belongs to a stream of bits that
runs on through the following lines, and holds that byte's codes. Where an index stands for 4 or 8
weights, the whole word belongs to one stream.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mlx_batch.mlx_kernels.cpu import simd
from mlx_batch.mlx_kernels.cpu.isa import I8, I32, shuffle
from mlx_batch.mlx_kernels.cpu.jit import Team, helper, kernel, share
from mlx_batch.mlx_kernels.cpu.simd import FLOATS, INTS, WIDTH, at, broadcast, load, store, vector
from mlx_batch.mlx_kernels.cpu.tiles import COLUMNS
from mlx_batch.mlx_kernels.ops import HostArray

_AHEAD = 32 * COLUMNS  # Values fetched ahead of their use.


@helper
def _lanes(unit: int) -> tuple[int, int]:
    """The log of a stream's bits in a word, and a word with the lowest bit of each stream set."""
    return (3, 0x01010101) if unit == 1 else (5, 1)


@kernel("u4[:, ::1], i8, i8, u4[:, :, ::1]")
def squeeze(team: Team, words: HostArray, bits: int, unit: int, out: HostArray) -> None:
    """From [rows, words] of four codes or one index, to zeroed [panels, lines, COLUMNS]."""
    log, ones = _lanes(unit)
    for panel in share(team, len(out)):
        for i in range(words.shape[1]):
            line, shift = i * bits >> log, i * bits & (1 << log) - 1
            fitting = min(bits, (1 << log) - shift)
            low, high = ones * ((1 << fitting) - 1), ones * ((1 << bits - fitting) - 1)
            for column in range(COLUMNS):
                word = np.int64(words[panel * COLUMNS + column, i])
                out[panel, line, column] |= (word & low) << shift
                if high:
                    out[panel, line + 1, column] |= word >> fitting & high


@intrinsic
def _field(_: Any, words: Any, down: Any, mask: Any, up: Any, others: Any) -> Any:
    """(words >> down & mask) << up | others."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        down, mask, up = (broadcast(builder, each, WIDTH) for each in args[1:4])
        field = builder.and_(builder.lshr(builder.bitcast(args[0], INTS), down), mask)
        joined = builder.or_(builder.shl(field, up), builder.bitcast(args[4], INTS))
        return builder.bitcast(joined, FLOATS)

    return vector(vector, types.int32, types.int32, types.int32, vector), emit


@intrinsic
def _look_up_bytes(_: Any, table: Any, codes: Any) -> Any:
    """In a table of 16. LLVM makes one instruction of each 16 look-ups, where the CPU has it."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        sixteen, quarters = ir.VectorType(I8, 16), []
        entries = builder.load(builder.bitcast(args[0], sixteen.as_pointer()), align=4)
        codes = builder.bitcast(args[1], ir.VectorType(I8, 64))
        for start in range(0, 64, 16):
            own, found = shuffle(builder, codes, [*range(start, start + 16)]), sixteen(None)
            for i in map(I32, range(16)):
                entry = builder.extract_element(entries, builder.extract_element(own, i))
                found = builder.insert_element(found, entry, i)
            quarters.append(found)
        halves = [_joined(builder, *quarters[:2]), _joined(builder, *quarters[2:])]
        return builder.bitcast(_joined(builder, *halves), FLOATS)

    return vector(table, vector), emit


def _joined(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.shuffle_vector(
        a, b, ir.VectorType(I32, 2 * a.type.count)([*range(2 * a.type.count)])
    )


@helper
def expand(panel: Any, form: Any, table: Any, start: int, stop: int, out: Any) -> None:
    """Write the lines for weights `start` to `stop` of each column. Pointers are to uint32."""
    (log, ones), bits, unit = _lanes(form.unit), form.bits, max(form.unit, 4)
    nothing = simd.splat(0.0)
    for i in range(start // unit, stop // unit):
        line, shift = at(panel, (i * bits >> log) * COLUMNS), i * bits & (1 << log) - 1
        fitting = min(bits, (1 << log) - shift)
        low, high = ones * ((1 << fitting) - 1), ones * ((1 << bits - fitting) - 1)
        for c in range(0, COLUMNS, WIDTH):
            simd.prefetch(line, c + _AHEAD)
            codes = _field(load(line, c), shift, low, 0, nothing)
            if high:
                codes = _field(load(line, COLUMNS + c), 0, high, fitting, codes)
            store(out, c, _look_up_bytes(table, codes) if form.entries == 16 else codes)
        if form.unit == 4:
            for c in range(COLUMNS):
                out[c] = table[out[c]]
        elif form.unit == 8:
            for c in range(COLUMNS):
                index = 2 * np.int64(out[c])
                out[c], out[COLUMNS + c] = table[index], table[index + 1]
        out = at(out, unit // 4 * COLUMNS)


@helper
def expand_scales(
    factors: Any, steps: Any, form: Any, start: int, stop: int, scales: Any, centres: Any
) -> None:
    """Write [groups, COLUMNS] for weights `start` to `stop`.

    With biases, a centre is the weight that the zero byte stands for. Its share of a product uses
    the activations before rounding, so rounding costs least about the middle code.
    """
    parts = 1 + form.biased
    for g in range((stop - start) // form.group):
        first = start + g * form.group
        factor = at(factors, (first >> form.log_block) * parts * COLUMNS)
        step = at(steps, (first >> form.log_step) * parts * COLUMNS)
        for c in range(0, COLUMNS, WIDTH):
            simd.prefetch(factor, _AHEAD // 4 + c * parts + (g & 1) * WIDTH)
            scale = load(factor, c)
            if form.log_step < form.log_block:
                simd.prefetch(step, _AHEAD + c * parts)
                scale = scale * simd.load_int8(step, c)
            store(scales, g * COLUMNS + c, scale)
            if form.biased:
                bias = load(factor, COLUMNS + c)
                if form.log_step < form.log_block:
                    bias = bias * simd.load_int8(step, COLUMNS + c)
                store(centres, g * COLUMNS + c, simd.fma(scale, form.zero, bias))
