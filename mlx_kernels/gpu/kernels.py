"""The operations that have custom kernels. A kernel runs once it is proven on this device."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import mlx.core as mx

from mlx_batch.mlx_kernels.gpu import attention, blocks
from mlx_batch.mlx_kernels.gpu.blocks import Blocks as Blocks

Language: TypeAlias = Literal["metal", "cuda"]
Launcher: TypeAlias = Callable[..., Callable[..., Any]]


class Kernels:
    """language: None runs the definitions alone.

    launcher: stands in for `mx.fast.metal_kernel` or `mx.fast.cuda_kernel`.
    """

    def __init__(self, language: Language | None, launcher: Launcher | None = None) -> None:
        self.ran: dict[str, str] = {}  # For each kernel in use: its language, or "definition".

    def prepare_decode(self, heads: int, kv_heads: int, size: int, dtype: mx.Dtype) -> None:
        """Check `paged_decode` for these shapes now, rather than at its first use."""
        self.ran["paged_decode"] = "definition"

    def prepare_blocks(self, kind: str, dtype: mx.Dtype) -> None:
        """Check `block_product` and `block_floats` for this type now."""
        self.ran[f"block_product {kind}"] = self.ran[f"block_floats {kind}"] = "definition"

    def paged_decode(
        self,
        q: mx.array,
        keys: mx.array,
        values: mx.array,
        page_tables: mx.array,
        key_starts: mx.array,
        key_stops: mx.array,
        scale: float,
        cap: float = 0,
    ) -> mx.array:
        """Attend with one query for each row: [rows, heads, size] to [rows, heads * size].

        keys, values: [slots, kv_heads, size]. The rest are int32, as in `AttentionLayout`. Every
        row sees at least one key. Table entries for pages that it does not see are never used.
        """
        self.prepare_decode(q.shape[1], keys.shape[1], q.shape[2], q.dtype)
        return attention.paged_decode(
            q, keys, values, page_tables, key_starts, key_stops, scale, cap
        )

    def block_product(self, x: mx.array, matrix: Blocks) -> mx.array:
        """x @ matrix.T, for [tokens, columns]."""
        self.prepare_blocks(matrix.kind, x.dtype)
        return blocks.block_product(x, matrix)

    def block_floats(
        self, matrix: Blocks, dtype: mx.Dtype, rows: mx.array | None = None
    ) -> mx.array:
        """The matrix as floats, or only these int32 rows of it."""
        self.prepare_blocks(matrix.kind, dtype)
        return blocks.block_floats(matrix, dtype, rows)
