"""GGUF's block types. The `gguf` package reads them as floats; this adds their affine forms."""

from collections.abc import Callable
from functools import cache, partial

import ml_dtypes
import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from mlx_batch.mlx_kernels.quantised import Codes, Format, HostArray

FLOAT_TYPES = {Type.F32: np.float32, Type.F16: np.float16, Type.BF16: ml_dtypes.bfloat16}
Parts = tuple[HostArray, HostArray, HostArray]  # Codes, scales and biases, block by block.


def _half(blocks: HostArray, offset: int) -> HostArray:
    return blocks[:, offset : offset + 2].view(np.float16).astype(np.float32)


def _nibbles(data: HostArray) -> HostArray:
    """The low nibbles of the last axis, and then the high ones."""
    return np.concatenate([data & 15, data >> 4], axis=-1)


def _simple(blocks: HostArray, bits: int, has_minimum: bool) -> Parts:
    """32 weights: a scale, perhaps a minimum, perhaps 4 bytes of fifth bits, and the codes."""
    scales = _half(blocks, 0)
    biases = _half(blocks, 2) if has_minimum else -(1 << bits - 1) * scales
    codes = blocks[:, 2:] ^ 128 if bits == 8 else _nibbles(blocks[:, -16:])
    if bits == 5:
        codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
    return codes, scales, biases


def _super_block(blocks: HostArray, bits: int) -> Parts:
    """8 groups of 32: two factors, 6-bit scales and minima, perhaps fifth bits, and the codes."""
    scales, minima = quants.Q4_K.get_scale_min(blocks[:, 4:16])
    codes = _nibbles(blocks[:, -128:].reshape(-1, 4, 32)).reshape(-1, 8, 32)
    if bits == 5:  # Group g has bit g of each byte.
        codes |= (blocks[:, None, 16:48] >> np.arange(8, dtype=np.uint8)[:, None] & 1) << 4
    return codes, _half(blocks, 0) * scales, -_half(blocks, 2) * minima


_AFFINE: dict[Type, tuple[int, Callable[[HostArray, int], Parts]]] = {
    Type.Q4_0: (4, partial(_simple, has_minimum=False)),
    Type.Q4_1: (4, partial(_simple, has_minimum=True)),
    Type.Q5_0: (5, partial(_simple, has_minimum=False)),
    Type.Q5_1: (5, partial(_simple, has_minimum=True)),
    Type.Q8_0: (8, partial(_simple, has_minimum=False)),
    Type.Q4_K: (4, _super_block),
    Type.Q5_K: (5, _super_block),
}


@cache
def block_format(kind: Type) -> Format | None:
    """For a matrix with one array, uint8 [rows, bytes]. None if the package cannot read it."""
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    try:
        quants.dequantize(np.zeros((1, block_bytes), np.uint8), kind)
    except NotImplementedError:
        return None
    plain = kind.name, 8 * block_bytes / block_values, partial(quants.dequantize, qtype=kind)
    if kind not in _AFFINE:
        return Format(*plain)
    bits, read = _AFFINE[kind]

    def codes(data: HostArray) -> Codes:
        values, scales, biases = read(data.reshape(-1, block_bytes), bits)
        rows = len(data)
        return Codes(
            values.reshape(rows, -1, 32), scales.reshape(rows, -1), biases.reshape(rows, -1)
        )

    return Format(*plain, codes, bits)
