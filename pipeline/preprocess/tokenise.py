"""Turns chat messages and picture sizes into the tokens that the model sees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlx_batch.mlx_kernels.ops import HostArray
from mlx_batch.pipeline.checkpoint.chat import ChatTemplate, Message
from mlx_batch.pipeline.checkpoint.tokenizer import Tokenizer
from mlx_batch.pipeline.errors import RowError
from mlx_batch.pipeline.preprocess.images import ImageProcessor


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: HostArray  # int32 [tokens]
    positions: HostArray  # int32 [tokens]: for rotation. Made here, so that no split can skew them.
    image_indices: tuple[HostArray, ...]  # For each image, where its tokens are in `ids`.


@dataclass(frozen=True, slots=True)
class PromptTokeniser:
    chat: ChatTemplate
    tokenizer: Tokenizer
    processor: ImageProcessor | None
    vocab_size: int

    def tokenise(self, messages: Sequence[Message], sizes: Sequence[tuple[int, int]]) -> Tokens:
        text, counts = self.chat.render(messages), []
        if self.processor and sizes:
            # Expanded before tokenising, because white space can merge across an image's edges.
            text, *rest = text.split(self.processor.marker)
            if len(rest) != len(sizes):
                raise RowError(f"The chat template placed {len(rest)} of {len(sizes)} images.")
            for size, following in zip(sizes, rest, strict=True):
                expansion, count = self.processor.expand(*size)
                text += expansion + following
                counts.append(count)

        # As in transformers: a processor lets the tokenizer add a BOS, a bare template does not.
        ids = np.array(self.tokenizer.encode(text, add_bos=self.processor is not None), np.int32)
        if not len(ids):
            raise RowError("The prompt is empty.")
        is_image = ids == (self.processor.token_id if self.processor else -1)
        if is_image.sum() != sum(counts):
            raise RowError(f"The prompt has {is_image.sum()} image tokens, not {sum(counts)}.")
        if (highest := ids[~is_image].max(initial=0)) >= self.vocab_size:
            raise RowError(f"The tokenizer gave token {highest}, which the model does not have.")
        indices = np.split(np.flatnonzero(is_image), np.cumsum(counts, dtype=int))[:-1]
        return Tokens(ids, np.arange(len(ids), dtype=np.int32), tuple(indices))
