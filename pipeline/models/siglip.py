"""The SigLIP vision tower: a square image to one vector for each patch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mlx_batch.mlx_kernels.ops import Activation, Array, HostArray, Ops
from mlx_batch.pipeline.checkpoint.weights import Weights
from mlx_batch.pipeline.models.layers import load_linear, read_activation, read_size, split_heads


@dataclass(frozen=True, slots=True)
class SiglipSpec:
    layers: int
    width: int
    mlp_width: int
    heads: int
    image_edge: int
    patch_edge: int
    eps: float
    activation: Activation

    @property
    def side_patches(self) -> int:
        return self.image_edge // self.patch_edge

    @property
    def parameters(self) -> int:
        blocks = self.layers * (4 * self.width + 2 * self.mlp_width)
        return self.width * (blocks + 3 * self.patch_edge**2 + self.side_patches**2)


def read_siglip(settings: Mapping[str, Any], *, width: int, heads: int, patch: int) -> SiglipSpec:
    """The keywords are the defaults that differ between families."""
    return SiglipSpec(
        layers=read_size(settings, "num_hidden_layers", 12),
        width=read_size(settings, "hidden_size", width),
        mlp_width=read_size(settings, "intermediate_size", 3072),
        heads=read_size(settings, "num_attention_heads", heads),
        image_edge=read_size(settings, "image_size", 224),
        patch_edge=read_size(settings, "patch_size", patch),
        eps=float(settings.get("layer_norm_eps", 1e-6)),
        activation=read_activation(settings.get("hidden_act", "gelu_pytorch_tanh")),
    )


def join_blocks(grid: Array, edge: int) -> Array:
    """[side, side, channels] as one row for each edge x edge block, in (y, x, channel) order."""
    blocks = grid.shape[0] // edge
    return grid.reshape(blocks, edge, blocks, -1).swapaxes(1, 2).reshape(blocks * blocks, -1)


def _load_norm(ops: Ops, weights: Weights, spec: SiglipSpec) -> partial[Array]:
    weight, bias = (ops.activations(weights.get(name, spec.width)) for name in ("weight", "bias"))
    return partial(ops.layer_norm, weight=weight, bias=bias, eps=spec.eps)


class _Block:
    def __init__(self, ops: Ops, weights: Weights, spec: SiglipSpec) -> None:
        self.ops, self.spec = ops, spec
        load = partial(load_linear, ops, rounding="coarse")
        attention, width = weights.under("self_attn"), spec.width
        self.attention_norm = _load_norm(ops, weights.under("layer_norm1"), spec)
        self.qkv = load(attention, {"q_proj": width, "k_proj": width, "v_proj": width}, width)
        self.out = load(attention, {"out_proj": width}, width)
        self.mlp_norm = _load_norm(ops, weights.under("layer_norm2"), spec)
        self.up = load(weights, {"mlp.fc1": spec.mlp_width}, width)
        self.down = load(weights, {"mlp.fc2": width}, spec.mlp_width)

    def __call__(self, x: Array) -> Array:
        ops, heads = self.ops, self.spec.heads
        q, k, v = split_heads(ops.linear(self.attention_norm(x), self.qkv), heads, heads)
        x = ops.linear(ops.full_attention(q, k, v, q.shape[-1] ** -0.5), self.out, residual=x)
        hidden = ops.linear(self.mlp_norm(x), self.up, self.spec.activation)
        return ops.linear(hidden, self.down, residual=x)


class Siglip:
    def __init__(self, ops: Ops, weights: Weights, spec: SiglipSpec) -> None:
        self.ops, self.spec = ops, spec
        patch, edge = weights.under("embeddings.patch_embedding"), spec.patch_edge
        kernel = patch.get("weight", spec.width, 3, edge, edge).transpose(0, 2, 3, 1)
        # Not rounded: a patch's detail is small beside its mean colour, and this layer is cheap.
        self._patches = ops.linear_weights(
            kernel.reshape(spec.width, -1), patch.get("bias", spec.width), rounding="none"
        )
        self._positions = ops.activations(
            weights.get("embeddings.position_embedding.weight", spec.side_patches**2, spec.width)
        )
        self._blocks = [
            _Block(ops, weights.under(f"encoder.layers.{i}"), spec) for i in range(spec.layers)
        ]
        self._norm = _load_norm(ops, weights.under("post_layernorm"), spec)

    def __call__(self, pixels: HostArray, scale: HostArray, shift: HostArray) -> Array:
        """uint8 [edge, edge, 3] to [patches, width]. Channel c is normalised by scale and shift."""
        edge = self.spec.patch_edge
        whole = self.spec.side_patches * edge  # As in a convolution, a partial patch is dropped.
        patches = join_blocks(pixels[:whole, :whole], edge) * np.tile(scale, edge * edge)
        patches += np.tile(shift, edge * edge)
        x = self.ops.linear(self.ops.activations(patches), self._patches, residual=self._positions)
        for block in self._blocks:
            x = block(x)
        return self._norm(x)
