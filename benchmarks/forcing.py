"""Scores given answer tokens, so that two arithmetics can be compared on the same text."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from mlx_batch.jobs.compose import compose
from mlx_batch.jobs.overrides import Overrides
from mlx_batch.jobs.tasks import task_of
from mlx_batch.pipeline.dataset.slices import Slice
from mlx_batch.pipeline.engine.encodings import Encodings
from mlx_batch.pipeline.engine.packing import pack
from mlx_batch.pipeline.engine.request import Request
from mlx_batch.pipeline.engine.scheduler import Scheduler
from mlx_batch.pipeline.run.prepare import requests
from mlx_batch.pipeline.run.setup import Setup


def prepared(rows: pa.RecordBatch, *overrides: Overrides) -> tuple[Setup, list[Request]]:
    config = compose(*overrides).config
    setup = Setup(config, task_of(config.job), {"rows": rows.schema})
    found = [
        each for _, each in requests([setup], setup.reader.questions([Slice(rows, Path.cwd())]))
    ]
    assert all(isinstance(each, Request) for each in found), found
    return setup, found


def forced_logprobs(
    rows: pa.RecordBatch, answers: list[list[int]], *overrides: Overrides
) -> list[np.ndarray]:
    """For each row, the model's [answer tokens, vocabulary] log-probabilities."""
    in_one_pass = {"engine": {"n_batch": 1 << 20, "n_ubatch": 1 << 20}}
    setup, asked = prepared(rows, *overrides, in_one_pass)
    decoder, encoder = setup.load_model()
    cache, results = decoder.new_cache([kind.pages for kind in setup.limits.caches]), []
    windows = [kind.window for kind in decoder.spec.kinds]
    for request, answer in zip(asked, answers, strict=True):
        ids = np.array([*request.token_ids, *answer[:-1]], np.int32)
        following = request.positions[-1] + np.arange(1, len(answer))[:, None]
        positions = np.concatenate([request.positions, following])
        scheduler = Scheduler(setup.limits)
        scheduler.add(replace(request, token_ids=ids, positions=positions))
        encodings = encoder and Encodings(decoder.ops, encoder, share=False)
        batch = pack(next(scheduler.step()), encodings, windows)
        last = np.arange(len(ids) - len(answer), len(ids), dtype=np.int32)
        logits = decoder.ops.host(decoder(replace(batch, logit_rows=last), cache)).astype(float)
        results.append(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    return results


def kl_divergence(reference: np.ndarray, other: np.ndarray) -> float:
    """The mean over positions, from two [positions, outcomes] arrays of log-probabilities."""
    return float((np.exp(reference) * (reference - other)).sum(axis=1).mean())
