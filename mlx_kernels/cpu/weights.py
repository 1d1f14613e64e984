"""Lays a matrix out for `linear.py`, in one of three ways.

- float32.
- int8, after a rotation: for floats, and for formats of over 5 bits or with no affine form.
- The file's own codes of up to 5 bits, which are exact. More bits could overflow AVX2's sums.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_batch.mlx_kernels.cpu.jit import aligned_zeros, ceil_div, helper
from mlx_batch.mlx_kernels.cpu.quantise import group_size, quantise
from mlx_batch.mlx_kernels.cpu.tiles import COLUMNS
from mlx_batch.mlx_kernels.ops import HostArray, Rounding
from mlx_batch.mlx_kernels.quantised import Matrix, Quantised, in_pieces
from mlx_batch.mlx_kernels.sizes import CPU_CODE_GROUP, cpu_code_bits

_NIBBLES, _ONES = np.uint64(0x0F0F0F0F0F0F0F0F), np.uint64(0x0101010101010101)


@dataclass(frozen=True, slots=True)
class Weights:
    """A matrix in panels of COLUMNS outputs. With a gate, its panels and the others alternate."""

    # The bytes of each panel: float32 [depth, COLUMNS], uint8 [depth / 4, COLUMNS, 4], or such
    # bytes as `_squeezed` leaves them.
    values: HostArray
    scales: HostArray  # [panels, groups, COLUMNS], with no groups in float32.
    centres: HostArray  # Likewise, for codes alone: the weight that the middle code stands for.
    bias: HostArray  # [panels, COLUMNS]
    outputs: int
    gated: bool
    bits: int  # 32, 8, or the codes' 4 or 5.
    group: int  # 0 in float32.


def pack(
    weight: Matrix, bias: HostArray | None, rounding: Rounding, threads: int, *, gated: bool
) -> Weights:
    parts, depth = (2 if gated else 1), weight.shape[1]
    outputs = len(weight) // parts
    # [panels, COLUMNS]: the row that each column takes. Spare columns repeat the last.
    order = np.minimum(np.arange(ceil_div(outputs, COLUMNS) * COLUMNS), outputs - 1)
    order = (order.reshape(-1, 1, COLUMNS) + outputs * np.arange(parts)[:, None]).reshape(
        -1, COLUMNS
    )

    if rounding == "none":
        bits, group = 32, 0
    elif isinstance(weight, Quantised) and (bits := cpu_code_bits(weight.format)):
        group = CPU_CODE_GROUP
    else:
        bits, group = 8, group_size(depth, coarse=rounding == "coarse")

    whole: list[HostArray] = []
    for panels in in_pieces(len(order), COLUMNS * depth):
        piece = _panels(weight[order[panels].ravel()], bits, group, threads)
        whole = whole or [aligned_zeros((len(order), *a.shape[1:]), a.dtype.type) for a in piece]
        for array, part in zip(whole, piece, strict=True):
            array[panels] = part
    values, scales, centres = whole
    bias = np.zeros(order.shape) if bias is None else bias[order]
    values = values.reshape(len(order), -1).view(np.int8)
    return Weights(values, scales, centres, bias.astype(np.float32), outputs, gated, bits, group)


def _panels(rows: Matrix, bits: int, group: int, threads: int) -> tuple[HostArray, ...]:
    """The values, scales and centres of whole panels."""
    count = len(rows) // COLUMNS
    nothing = np.empty((count, 0, COLUMNS), np.float32)

    def turned(array: HostArray) -> HostArray:
        return array.reshape(count, COLUMNS, -1).swapaxes(1, 2)

    if bits == 32:
        return turned(rows.astype(np.float32)), nothing, nothing
    if bits == 8:
        rounded = quantise(rows.astype(np.float32), COLUMNS, group, 8, threads, weights=True)
        fours = rounded.values.view(np.uint32) ^ np.uint32(0x80808080)  # Adds 128 to each byte.
        return fours.swapaxes(2, 3), rounded.scales, nothing

    assert isinstance(rows, Quantised)
    codes, scales, biases = rows.codes()
    middle = 1 << bits - 1
    if shift := middle - (1 << rows.format.bits - 1):  # Rounding costs least about the middle.
        codes, biases = codes + shift, biases - shift * scales
    fours = np.ascontiguousarray(turned(np.ascontiguousarray(codes).view(np.uint32)))
    scales, centres = (
        turned(each.repeat(rows.format.group // group, axis=1))
        for each in (scales, biases + middle * scales)
    )
    return _squeezed(fours.reshape(count, -1).view(np.uint64), bits), scales, centres


def _squeezed(words: HostArray, bits: int) -> HostArray:
    """A panel's two halves share bytes, a nibble each. Its eighths' fifth bits then do likewise."""
    first, second = np.split(words & _NIBBLES, 2, axis=1)
    planes = [first | second << 4]
    if bits == 5:
        eighths = np.split(words >> 4 & _ONES, 8, axis=1)
        planes.append(np.bitwise_or.reduce([each << i for i, each in enumerate(eighths)]))
    return np.concatenate(planes, axis=1)


@helper
def expand(squeezed: Any, words: int, bits: int, out: Any) -> None:
    """Undo `_squeezed` for one panel, between pointers to uint64."""
    half, eighth, four = words // 2, words // 8, np.uint64(4)
    for i in range(half):
        both = squeezed[i]
        out[i], out[half + i] = both & _NIBBLES, both >> four & _NIBBLES
    if bits == 5:
        for part in range(8):
            for i in range(eighth):
                out[part * eighth + i] |= (squeezed[half + i] >> np.uint64(part) & _ONES) << four
