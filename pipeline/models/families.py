"""The families that can be run, by the `model_type` of a checkpoint's config."""

from mlx_batch.pipeline.checkpoint.files import Checkpoint
from mlx_batch.pipeline.config import ImageConfig
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.models import idefics3, llama
from mlx_batch.pipeline.models.architecture import Architecture

FAMILIES = {"idefics3": idefics3.describe, "llama": llama.describe}


def describe(checkpoint: Checkpoint, image: ImageConfig) -> Architecture:
    config = checkpoint.json("config.json")
    family = str(config.get("model_type"))
    if family not in FAMILIES:
        raise UsageError(
            f"{checkpoint.name} is a '{family}' model, which is not supported. "
            f"The supported families are: {', '.join(FAMILIES)}."
        )
    if config.get("quantization") or config.get("quantization_config"):
        raise UsageError(f"{checkpoint.name} is quantised. Use its float weights.")
    try:
        return FAMILIES[family](checkpoint, image)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"The files of {checkpoint.name} do not describe a '{family}' model: {error!r}."
        ) from None
