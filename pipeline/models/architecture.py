"""What a family works out from a checkpoint's settings, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass

from mlx_batch.mlx_kernels.ops import Array, HostArray, Ops
from mlx_batch.pipeline.checkpoint.weights import Weights
from mlx_batch.pipeline.models.decoder import DecoderSpec
from mlx_batch.pipeline.preprocess.images import ImageProcessor

Encoder = Callable[[HostArray], Array]  # An image's pixels to [its tokens, the text model's width].


@dataclass(frozen=True, slots=True)
class Vision:
    processor: ImageProcessor
    parameters: int
    load: Callable[[Ops, Weights], Encoder]


@dataclass(frozen=True, slots=True)
class Architecture:
    text: DecoderSpec
    vision: Vision | None = None

    @property
    def parameters(self) -> int:
        return self.text.parameters + (self.vision.parameters if self.vision else 0)
