"""Idefics3, such as SmolVLM: SigLIP over tiles, blocks of patches joined and projected, Llama."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from mlx_batch.mlx_kernels.ops import Array, HostArray, Ops
from mlx_batch.pipeline.checkpoint.files import Checkpoint
from mlx_batch.pipeline.checkpoint.weights import Weights
from mlx_batch.pipeline.config import ImageConfig
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.models.architecture import Architecture, Encoder, Vision
from mlx_batch.pipeline.models.layers import load_linear, read_size
from mlx_batch.pipeline.models.llama import read_decoder
from mlx_batch.pipeline.models.siglip import Siglip, join_blocks, read_siglip
from mlx_batch.pipeline.preprocess.tiles import LONGEST_EDGE_LIMIT, TileProcessor


def describe(checkpoint: Checkpoint, image: ImageConfig) -> Architecture:
    config = checkpoint.json("config.json")
    text_config = dict(config["text_config"])
    if (kind := text_config.get("model_type", "llama")) != "llama":
        raise UsageError(f"Idefics3 with a '{kind}' text model is not supported.")
    text_config["tie_word_embeddings"] = config.get("tie_word_embeddings")
    text = read_decoder(text_config, "model.text_model")
    tower = read_siglip(config["vision_config"], width=1152, heads=16, patch=32)
    block_edge = read_size(config, "scale_factor", 2)
    joined_width = tower.width * block_edge**2

    settings = checkpoint.json("processor_config.json").get("image_processor")
    settings = settings or checkpoint.json("preprocessor_config.json")
    if not settings:
        raise UsageError(f"model.path: {checkpoint.name} has no preprocessor_config.json.")
    tile_edge = read_size(settings.get("max_image_size") or {}, "longest_edge", 364)
    if tile_edge != tower.image_edge or tower.side_patches % block_edge:
        raise UsageError(f"The model's tiles of {tile_edge} pixels do not fit its vision tower.")
    processor = TileProcessor(
        token_id=config.get("image_token_id", 128257),
        tile_edge=tile_edge,
        tile_tokens=(tower.side_patches // block_edge) ** 2,
        longest_edge=_longest_edge(settings, image),
        split=settings.get("do_image_splitting", True),
        resample=Image.Resampling(settings.get("resample", Image.Resampling.LANCZOS)),
    )
    scale, shift = _normalisation(settings)

    def load(ops: Ops, weights: Weights) -> Encoder:
        siglip = Siglip(ops, weights.under("model.vision_model"), tower)
        connector = weights.under("model.connector.modality_projection")
        projection = load_linear(ops, connector, {"proj": text.width}, joined_width)

        def encode_tile(tile: HostArray) -> Array:
            grid = siglip(tile, scale, shift).reshape(tower.side_patches, tower.side_patches, -1)
            tokens = ops.linear(join_blocks(grid, block_edge), projection)
            ops.start(tokens)
            return tokens

        return lambda tiles: ops.xp.concatenate([encode_tile(tile) for tile in tiles])

    return Architecture(text, Vision(processor, tower.parameters + joined_width * text.width, load))


def _longest_edge(settings: Mapping[str, Any], image: ImageConfig) -> int | None:
    if image.longest_edge is None and not settings.get("do_resize", True):
        return None
    edge = image.longest_edge or read_size(settings.get("size") or {}, "longest_edge", 1456)
    if edge > LONGEST_EDGE_LIMIT:
        raise UsageError(
            f"image.longest_edge is {edge}; this model takes {LONGEST_EDGE_LIMIT} at most."
        )
    return edge


def _normalisation(settings: Mapping[str, Any]) -> tuple[HostArray, HostArray]:
    """The scale and shift, for each channel, that take a byte to the tower's input."""
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, deviation = np.zeros(3), np.ones(3)
    if settings.get("do_normalize", True):
        mean[:], deviation[:] = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
    return (factor / deviation).astype(np.float32), (-mean / deviation).astype(np.float32)
