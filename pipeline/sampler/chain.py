"""Runs the stages that a config lists, in its order, and draws a token from what is left."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlx_batch.mlx_kernels.ops import Array, Ops
from mlx_batch.pipeline.checkpoint.tokenizer import Tokenizer
from mlx_batch.pipeline.config import SamplerConfig
from mlx_batch.pipeline.sampler import penalties, truncation
from mlx_batch.pipeline.sampler.candidates import Candidates


class Draw(NamedTuple):
    """All that a row's next token depends on, apart from its logits and the config."""

    key: tuple[int, int]  # (row, item)
    step: int
    history: Sequence[int]


class Sampler:
    def __init__(self, ops: Ops, config: SamplerConfig, tokenizer: Tokenizer) -> None:
        self._ops, self._config, self._tokenizer = ops, config, tokenizer

    def __call__(self, logits: Array, draws: Sequence[Draw]) -> Array:
        """float32 [rows, vocabulary] to token ids [rows], which stay on the device."""
        xp = self._ops.xp
        with np.errstate(all="ignore"):  # Dropped tokens are infinite on purpose.
            c = self.candidates(logits, draws)
            if c.logits.shape[1] > 1:
                p = c.probabilities()
                mass = xp.cumsum(p, axis=1)
                reached = (mass > self._uniform(draws, "draw") * mass[:, -1:]) & (p > 0)
                c = c.columns(xp.argmax(reached, axis=1, keepdims=True), ranked=True)
        return c.top(1).ids[:, 0]  # type: ignore[index]  # `top` always sets the ids.

    def candidates(self, logits: Array, draws: Sequence[Draw]) -> Candidates:
        c = Candidates(self._ops, logits.shape[1], logits)
        for stage in self._config.chain:
            c = self._apply(stage, c, draws)
        return c

    def _apply(self, stage: str, c: Candidates, draws: Sequence[Draw]) -> Candidates:
        config = self._config
        min_keep = min(max(1, config.min_keep), c.vocab_size)  # Never 0: a row needs a candidate.
        sizes = config.repeat_penalty, config.frequency_penalty, config.presence_penalty
        match stage:
            case "penalties" if config.repeat_last_n and sizes != (1, 0, 0):
                return penalties.repetition(c, [draw.history for draw in draws], config)
            case "dry" if config.dry_multiplier and config.dry_penalty_last_n:
                return penalties.dry(c, [draw.history for draw in draws], config, self._breakers)
            case "top_n_sigma" if config.top_n_sigma > 0:
                return truncation.top_n_sigma(c, config.top_n_sigma)
            case "top_k" if config.top_k > 0:
                return c.top(config.top_k)
            case "tfs_z" if config.tfs_z < 1:
                return truncation.tail_free(c, config.tfs_z, min_keep)
            case "typ_p" if config.typical_p < 1:
                return truncation.typical(c, config.typical_p, min_keep)
            case "top_p" if config.top_p < 1:
                return truncation.top_p(c, config.top_p, min_keep)
            case "min_p" if config.min_p > 0:
                return truncation.min_p(c, config.min_p, min_keep)
            case "xtc" if config.xtc_probability > 0 and config.xtc_threshold <= 0.5:
                chosen = self._uniform(draws, "xtc") < config.xtc_probability
                return truncation.exclude_top_choices(c, chosen, config.xtc_threshold, min_keep)
            case "temperature":
                return truncation.temperature(c, config.temperature)
        return c  # The stage's parameters switch it off.

    def _uniform(self, draws: Sequence[Draw], purpose: str) -> Array:
        """[rows, 1] in [0, 1): a hash of the seed, row, item and step, so there is no state."""
        names = (f"{self._config.seed} {d.key[0]} {d.key[1]} {d.step} {purpose}" for d in draws)
        words = b"".join(hashlib.blake2b(name.encode(), digest_size=4).digest() for name in names)
        # 23 bits, so that no product with one rounds up to the other factor.
        return self._ops.array(
            (np.frombuffer(words, "<u4")[:, None] >> 9).astype(np.float32) / 2**23
        )

    @cached_property
    def _breakers(self) -> frozenset[int]:
        breakers, pieces = self._config.dry_sequence_breakers, self._tokenizer.pieces
        return frozenset(i for i, text in enumerate(pieces) if any(b in text for b in breakers))
