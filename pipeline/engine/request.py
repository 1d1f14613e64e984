"""What goes into the engine and what comes out."""

from dataclasses import dataclass
from typing import Literal

from mlx_batch.mlx_kernels.ops import HostArray
from mlx_batch.pipeline.config import GenerationConfig, SamplerConfig

RowKey = tuple[int, int]  # (row, item)


@dataclass(frozen=True, slots=True)
class ImageInput:
    key: bytes  # The same only for images whose pixels are.
    pixels: HostArray
    indices: HostArray  # Where its tokens are in the prompt, ascending.


@dataclass(frozen=True, slots=True)
class Request:
    key: RowKey  # Random numbers derive from this, never from the order of arrival.
    token_ids: HostArray  # int32, with image placeholders already expanded.
    positions: HostArray
    images: tuple[ImageInput, ...]
    sampler: SamplerConfig
    generation: GenerationConfig


@dataclass(frozen=True, slots=True)
class Answer:
    finish_reason: Literal["stop", "length", "error"]
    text: str | None = None
    error: str | None = None
    prompt_tokens: int = 0
    token_ids: tuple[int, ...] = ()  # The end token included.
    token_logprobs: tuple[float, ...] = ()
