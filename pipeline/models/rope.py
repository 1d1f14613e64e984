"""Rotary angles. They are worked out on the host, from each token's own position."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlx_batch.mlx_kernels.ops import HostArray
from mlx_batch.pipeline.errors import UsageError


def read_frequencies(settings: Mapping[str, Any], head_size: int) -> HostArray:
    """float32 [head_size / 2], from either the older or the newer config keys."""
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind != "default":
        raise UsageError(f"The model's RoPE scaling '{kind}' is not supported.")
    base = float(rope.get("rope_theta") or settings.get("rope_theta") or 10_000)
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    return 1 / (base ** exponents.astype(np.float64)).astype(np.float32)


def cos_and_sin(positions: HostArray, frequencies: HostArray) -> tuple[HostArray, HostArray]:
    """float32 [tokens, head_size / 2] each. The angle is rounded to float32, as in training."""
    angles = (positions.astype(np.float32)[:, None] * frequencies).astype(np.float64)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
