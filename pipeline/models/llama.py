"""Llama, such as SmolLM2. It is also the text model of Idefics3."""

from collections.abc import Mapping
from typing import Any

from mlx_batch.pipeline.checkpoint.files import Checkpoint
from mlx_batch.pipeline.config import ImageConfig
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.models.architecture import Architecture
from mlx_batch.pipeline.models.decoder import DecoderSpec
from mlx_batch.pipeline.models.layers import read_activation, read_size
from mlx_batch.pipeline.models.rope import read_frequencies


def describe(checkpoint: Checkpoint, image: ImageConfig) -> Architecture:
    return Architecture(read_decoder(checkpoint.json("config.json"), "model"))


def read_decoder(settings: Mapping[str, Any], prefix: str) -> DecoderSpec:
    width = read_size(settings, "hidden_size", 4096)
    heads = read_size(settings, "num_attention_heads", 32)
    kv_heads = read_size(settings, "num_key_value_heads", heads)
    head_size = read_size(settings, "head_dim", width // heads)
    if heads % kv_heads or head_size % 2:
        raise UsageError(f"No model has {heads} heads of size {head_size} on {kv_heads} KV heads.")
    return DecoderSpec(
        prefix=prefix,
        layers=read_size(settings, "num_hidden_layers", 32),
        width=width,
        mlp_width=read_size(settings, "intermediate_size", 11008),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab_size=read_size(settings, "vocab_size", 32000),
        context_tokens=read_size(settings, "max_position_embeddings", 2048),
        eps=float(settings.get("rms_norm_eps", 1e-6)),
        activation=read_activation(settings.get("hidden_act", "silu")),
        frequencies=read_frequencies(settings, head_size),
        tied=bool(settings.get("tie_word_embeddings")),
    )
