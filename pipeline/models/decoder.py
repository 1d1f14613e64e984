"""The text model that all families share: a pre-norm transformer over a packed batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlx_batch.mlx_kernels.ops import Activation, Array, AttentionLayout, Handle, HostArray, Ops
from mlx_batch.pipeline.checkpoint.weights import Weights
from mlx_batch.pipeline.models.layers import load_linear, split_heads
from mlx_batch.pipeline.models.rope import cos_and_sin


@dataclass(frozen=True, slots=True)
class DecoderSpec:
    prefix: str  # Of the weights' names, apart from the head's.
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context_tokens: int
    eps: float
    activation: Activation
    frequencies: HostArray
    tied: bool

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.width * (self.layers * (attention + 3 * self.mlp_width) + 2 * self.vocab_size)

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of one forward pass, from any number of rows."""

    token_ids: HostArray  # [tokens]; 0 where an image goes.
    positions: HostArray  # [tokens]
    layout: AttentionLayout
    image_rows: HostArray  # The tokens that take the rows of `image_pieces`, in order.
    image_pieces: Sequence[Array]  # Each [some tokens, width].
    logit_rows: HostArray  # The tokens after which one is sampled.


class _Layer:
    def __init__(self, ops: Ops, weights: Weights, spec: DecoderSpec) -> None:
        self.ops, self.spec = ops, spec
        q, kv = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        attention, mlp = weights.under("self_attn"), weights.under("mlp")
        self.attention_norm = ops.activations(weights.get("input_layernorm.weight", spec.width))
        self.qkv = load_linear(
            ops, attention, {"q_proj": q, "k_proj": kv, "v_proj": kv}, spec.width
        )
        self.out = load_linear(ops, attention, {"o_proj": spec.width}, q)
        self.mlp_norm = ops.activations(weights.get("post_attention_layernorm.weight", spec.width))
        gate_and_up = {"gate_proj": spec.mlp_width, "up_proj": spec.mlp_width}
        self.up = load_linear(ops, mlp, gate_and_up, spec.width, gated=True)
        self.down = load_linear(ops, mlp, {"down_proj": spec.width}, spec.mlp_width)

    def __call__(self, x: Array, cos: Array, sin: Array, cache: Handle, plan: Handle) -> Array:
        ops, spec = self.ops, self.spec
        qkv = ops.linear(ops.rms_norm(x, self.attention_norm, spec.eps), self.qkv)
        q, k, v = split_heads(qkv, spec.heads, spec.kv_heads)
        q, k = ops.rotary(q, cos, sin), ops.rotary(k, cos, sin)
        mixed = ops.paged_attention(q, k, v, cache, plan, spec.head_size**-0.5)
        x = ops.linear(mixed, self.out, residual=x)
        hidden = ops.linear(ops.rms_norm(x, self.mlp_norm, spec.eps), self.up, spec.activation)
        return ops.linear(hidden, self.down, residual=x)


class Decoder:
    def __init__(self, ops: Ops, weights: Weights, spec: DecoderSpec) -> None:
        self.ops, self.spec = ops, spec
        body = weights.under(spec.prefix)
        table = body.get("embed_tokens.weight", spec.vocab_size, spec.width)
        self._table = ops.embedding_table(table)
        self._layers = [_Layer(ops, body.under(f"layers.{i}"), spec) for i in range(spec.layers)]
        self._norm = ops.activations(body.get("norm.weight", spec.width))
        if spec.tied and "lm_head.weight" not in weights:
            self._head = ops.linear_weights(table)
        else:
            self._head = load_linear(ops, weights, {"lm_head": spec.vocab_size}, spec.width)

    def new_cache(self, pages: int) -> list[Handle]:
        spec = self.spec
        return [self.ops.kv_cache(pages, spec.kv_heads, spec.head_size) for _ in self._layers]

    def __call__(self, batch: Batch, cache: Sequence[Handle]) -> Array | None:
        """Add the batch to the cache. Returns float32 logits for its `logit_rows`, if any."""
        ops = self.ops
        x = ops.embed(self._table, batch.token_ids)
        if batch.image_pieces:
            x = ops.replace_rows(x, batch.image_rows, ops.xp.concatenate(batch.image_pieces))
        cos, sin = map(ops.array, cos_and_sin(batch.positions, self.spec.frequencies))
        plan = ops.attention_plan(batch.layout)
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            x = layer(x, cos, sin, layer_cache, plan)
        if not len(batch.logit_rows):
            ops.start(x)
            return None
        x = ops.rms_norm(x[ops.array(batch.logit_rows)], self._norm, self.spec.eps)
        return ops.xp.asarray(ops.linear(x, self._head), dtype=ops.xp.float32)
