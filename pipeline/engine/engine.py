"""Runs the scheduler's steps: pack, forward, sample, and see who has finished."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlx_batch.mlx_kernels.ops import Array
from mlx_batch.pipeline.config import SamplerConfig
from mlx_batch.pipeline.engine.encodings import Encodings
from mlx_batch.pipeline.engine.packing import pack
from mlx_batch.pipeline.engine.request import Answer, Request, RowKey
from mlx_batch.pipeline.engine.scheduler import Limits, Running, Scheduler
from mlx_batch.pipeline.engine.stopping import Stopper
from mlx_batch.pipeline.models.architecture import Encoder
from mlx_batch.pipeline.models.decoder import Decoder
from mlx_batch.pipeline.sampler.chain import Draw, Sampler
from mlx_batch.pipeline.sampler.grammar import allowed_tokens


class _Sampled(NamedTuple):
    """Rows with one sampler, and an array on the device for each thing that they will learn."""

    rows: list[Running]
    tokens: Array
    logprobs: Array
    states: Array | None


class Engine:
    """`add` requests while `scheduler.wants_more`, and `step` while `scheduler.busy`."""

    def __init__(
        self, decoder: Decoder, encoder: Encoder | None, stopper: Stopper, limits: Limits
    ) -> None:
        self.scheduler = Scheduler(limits)
        self._decoder, self._stopper, self._ops = decoder, stopper, decoder.ops
        self._cache = decoder.new_cache([kind.pages for kind in limits.caches])
        self._windows = [kind.window for kind in decoder.spec.kinds]
        self._encodings = Encodings(self._ops, encoder, share=limits.share) if encoder else None
        self._samplers: dict[SamplerConfig, Sampler] = {}
        self._prompt_tokens = self._answer_tokens = 0

    @property
    def images_encoded(self) -> Counter[int]:
        return self._encodings.encoded if self._encodings else Counter()

    @property
    def work(self) -> tuple[int, int, float]:
        """So far: the prompt and answer tokens computed, and the seconds spent on images."""
        seconds = self._encodings.seconds if self._encodings else 0
        return self._prompt_tokens, self._answer_tokens, seconds

    def image_seconds(self, key: bytes) -> float:
        return self._encodings.seconds_by_image.get(key, 0) if self._encodings else 0

    def add(self, request: Request) -> None:
        if request.sampler not in self._samplers:
            sampler = Sampler(self._ops, request.sampler, self._stopper.tokenizer)
            self._samplers[request.sampler] = sampler
        self.scheduler.add(request)

    def step(self) -> list[tuple[RowKey, Answer]]:
        """Compute up to n_batch tokens, and return the answers that this completes."""
        sampled = []
        for pieces in self.scheduler.step():
            decoding = sum(1 for piece in pieces if piece.row.token_ids)
            self._answer_tokens += decoding
            self._prompt_tokens += sum(piece.stop - piece.start for piece in pieces) - decoding
            logits = self._decoder(pack(pieces, self._encodings, self._windows), self._cache)
            if logits is not None:
                sampled += self._sample(logits, [piece.row for piece in pieces if piece.samples])

        finished = []
        for rows, *arrays in sampled:  # The step's only wait for the device.
            values = [
                [None] * len(rows) if a is None else self._ops.host(a).tolist() for a in arrays
            ]
            for row, token, logprob, state in zip(rows, *values, strict=True):
                row.token_ids.append(token)
                row.history.append(token)
                row.logprobs.append(logprob)
                row.sampler_state = state
                if answer := self._stopper.answer(row):
                    self.scheduler.finish(row)
                    finished.append((row.request.key, answer))
        return finished

    def _sample(self, logits: Array, rows: list[Running]) -> list[_Sampled]:
        ops, groups = self._ops, defaultdict(list)
        for index, row in enumerate(rows):
            if not row.token_ids:
                _end_prompt(row)
            groups[row.request.sampler].append(index)

        sampled = []
        for config, indices in groups.items():
            members = [rows[index] for index in indices]
            own = logits if len(groups) == 1 else logits[ops.array(np.array(indices, np.int32))]
            draws = [
                Draw(r.request.key[:2], len(r.token_ids), r.history, r.sampler_state)
                for r in members
            ]
            offered = own[:, : self._decoder.spec.sampled_tokens]
            if any(cursors := [row.cursor for row in members]):
                allowed = ops.array(allowed_tokens(cursors, offered.shape[1]))
                offered = ops.xp.where(allowed, offered, -np.inf)
            tokens, states = self._samplers[config](offered, draws)
            with np.errstate(invalid="ignore"):  # Logits that are not finite fail their row.
                chosen = ops.xp.take_along_axis(own, tokens[:, None], axis=1)[:, 0]
                logprobs = chosen - ops.log_sum_exp(own)
            ops.start(tokens, logprobs)
            sampled.append(_Sampled(members, tokens, logprobs, states))
        return sampled


def _end_prompt(row: Running) -> None:
    request = row.request
    in_images = [index for image in request.images for index in image.indices.tolist()]
    row.history = np.delete(request.token_ids, in_images).tolist()
    row.cursor = request.grammar.start() if request.grammar else None
    row.request = replace(request, images=())  # Lets go of the pixels.
