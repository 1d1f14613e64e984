"""The families that can be run, by the `model_type` of a checkpoint's config."""

from mlx_batch.pipeline.checkpoint.base import Checkpoint
from mlx_batch.pipeline.config import ImageConfig
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.models import gemma, idefics3, llama, qwen3
from mlx_batch.pipeline.models.architecture import Architecture

FAMILIES = {
    "gemma2": gemma.describe_gemma2,
    "gemma3": gemma.describe_gemma3,
    "gemma3_text": gemma.describe_gemma3_text,
    "idefics3": idefics3.describe,
    "llama": llama.describe,
    "mistral": llama.describe_mistral,
    "qwen3": qwen3.describe,
    "qwen3_vl": qwen3.describe_vl,
    "qwen3_vl_text": qwen3.describe_vl_text,
}


def describe(checkpoint: Checkpoint, image: ImageConfig) -> Architecture:
    family = str(checkpoint.config.get("model_type"))
    if family not in FAMILIES:
        raise UsageError(
            f"{checkpoint.name} is a '{family}' model, which is not supported. "
            f"The supported families are: {', '.join(FAMILIES)}."
        )
    try:
        return FAMILIES[family](checkpoint, image)
    except UsageError as error:
        raise UsageError(f"{checkpoint.name}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UsageError(
            f"The files of {checkpoint.name} do not describe a '{family}' model: {error!r}."
        ) from None
