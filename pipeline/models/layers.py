"""What all families share in reading settings and loading layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlx_batch.mlx_kernels.ops import Activation, Array, Handle, Ops, Rounding
from mlx_batch.pipeline.checkpoint.weights import Weights
from mlx_batch.pipeline.errors import UsageError

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def read_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UsageError(f"The model's activation function '{name}' is not supported.")
    return _ACTIVATIONS[name]


def read_size(settings: Mapping[str, Any], key: str, default: int) -> int:
    """`default` is transformers' own: saved configs may leave out a value that equals it."""
    value = default if settings.get(key) is None else settings[key]
    if not isinstance(value, int) or value < 1:
        raise UsageError(f"The model's {key} is {value!r}, not a positive whole number.")
    return value


def load_linear(
    ops: Ops,
    weights: Weights,
    outputs: Mapping[str, int],
    inputs: int,
    *,
    gated: bool = False,
    rounding: Rounding = "fine",
) -> Handle:
    """Load the named layers, which all read the same input, as one."""
    matrices = [weights.get(f"{name}.weight", size, inputs) for name, size in outputs.items()]
    matrix, bias = matrices[0] if len(matrices) == 1 else np.concatenate(matrices), None
    if any(f"{name}.bias" in weights for name in outputs):
        bias = np.concatenate([weights.get(f"{name}.bias", size) for name, size in outputs.items()])
    return ops.linear_weights(matrix, bias, gated=gated, rounding=rounding)


def split_heads(qkv: Array, heads: int, kv_heads: int) -> tuple[Array, Array, Array]:
    """[tokens, (heads + 2 * kv_heads) * size] as views q, k and v of [tokens, heads, size]."""
    qkv = qkv.reshape(qkv.shape[0], heads + 2 * kv_heads, -1)
    return qkv[:, :heads], qkv[:, heads : heads + kv_heads], qkv[:, heads + kv_heads :]
