"""Turns chat messages and picture sizes into the tokens that the model sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlx_batch.mlx_kernels.ops import HostArray
from mlx_batch.pipeline.checkpoint.chat import ChatTemplate, Message
from mlx_batch.pipeline.checkpoint.tokenizer import Tokenizer
from mlx_batch.pipeline.errors import RowError
from mlx_batch.pipeline.preprocess.processors import Expansion, ImageProcessor, Sizes


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: HostArray  # int32 [tokens]
    positions: HostArray  # int32 [tokens, 3]: for rotation. Made here, so no split can skew them.
    image_indices: tuple[HostArray, ...]  # For each image, where its tokens are in `ids`.
    image_sizes: tuple[Sizes, ...]


@dataclass(frozen=True, slots=True)
class PromptTokeniser:
    chat: ChatTemplate
    tokenizer: Tokenizer
    processor: ImageProcessor | None
    vocab_size: int

    def tokenise(self, messages: Sequence[Message], sizes: Sequence[tuple[int, int]]) -> Tokens:
        text, expansions = self.chat.render(messages), []
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RowError(f"The prompt holds half a character: {text[error.start]!r}.") from None
        if sizes:
            if not self.processor:
                raise RowError("The row has images, but the model reads only text.")
            # Expanded before tokenising, because white space can merge across an image's edges.
            first, *rest = text.split(self.processor.marker)
            if len(rest) != len(sizes):
                raise RowError(f"The chat template placed {len(rest)} of {len(sizes)} images.")
            expansions = [self.processor.expand(*size) for size in sizes]
            text = first + "".join(
                e.text + after for e, after in zip(expansions, rest, strict=True)
            )

        ids = np.array(self.tokenizer.encode_prompt(text), np.int32)
        if not len(ids):
            raise RowError("The prompt is empty.")
        counts = [expansion.tokens for expansion in expansions]
        is_image = ids == (self.processor.token_id if self.processor else -1)
        if is_image.sum() != sum(counts):
            raise RowError(f"The prompt has {is_image.sum()} image tokens, not {sum(counts)}.")
        if (highest := ids[~is_image].max(initial=0)) >= self.vocab_size:
            raise RowError(f"The tokenizer gave token {highest}, which the model does not have.")
        indices = np.split(np.flatnonzero(is_image), np.cumsum(counts, dtype=int))[:-1]
        seen = tuple(Sizes(*size, *e.size) for size, e in zip(sizes, expansions, strict=True))
        return Tokens(ids, _positions(len(ids), indices, expansions), tuple(indices), seen)


def _positions(count: int, indices: Sequence[HostArray], images: Sequence[Expansion]) -> HostArray:
    """(time, row, column). Text has all three the same. A grid takes up its longer side."""
    steps, offsets = np.ones(count, np.int32), np.zeros((count, 3), np.int32)
    for tokens, image in zip(indices, images, strict=True):
        if image.columns:
            offsets[tokens, 1], offsets[tokens, 2] = np.divmod(
                np.arange(len(tokens)), image.columns
            )
            steps[tokens] = 0
            steps[tokens[-1]] = max(image.columns, len(tokens) // image.columns)
    return (np.cumsum(steps, dtype=np.int32) - steps)[:, None] + offsets
