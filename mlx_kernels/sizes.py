"""The memory that each back end needs for a weight, known without loading the back end."""

from mlx_batch.mlx_kernels.gpu import BLOCK_TYPES
from mlx_batch.mlx_kernels.quantised import Format

CPU_CODE_GROUP = 32
WIDENED_BITS, WIDENED_GROUP = 8, 32  # What MLX makes of a format that it cannot hold exactly.


def cpu_code_bits(stored: Format | None) -> int:
    """The bits in which the CPU kernels keep a format's own codes; 0 if they do not."""
    return max(stored.bits, 4) if stored and 0 < stored.bits <= 5 else 0


def cpu_bits(stored: Format | None, group: int) -> float:
    """With int8 arithmetic, where `group` rotated weights share a scale."""
    bits = cpu_code_bits(stored)
    return bits + 64 / CPU_CODE_GROUP if bits else 8 + 32 / group


def mlx_bits(stored: Format | None, float_bits: int, *, widen: bool, blocks: bool = False) -> float:
    """blocks: there are custom kernels that read GGUF's own."""
    if stored and blocks and stored.name in BLOCK_TYPES:
        return stored.stored_bits
    if stored and stored.bits:
        return stored.bits + 2 * float_bits / stored.group
    return WIDENED_BITS + 2 * float_bits / WIDENED_GROUP if stored and widen else float_bits
