"""The scheduler and the page pool, over a pretend cache whose slots hold what produced them."""

import random

import numpy as np
import pytest

from mlx_batch.mlx_kernels.ops import PAGE_TOKENS
from mlx_batch.pipeline.config import GenerationConfig
from mlx_batch.pipeline.engine.request import ImageInput, Request
from mlx_batch.pipeline.engine.scheduler import Limits, Scheduler


def request(row, tokens, max_tokens, image=None):
    ids = np.array(tokens, np.int32)
    images = (ImageInput(image, None, np.arange(min(len(ids), 10))),) if image else ()
    generation = GenerationConfig.model_construct(max_tokens=max_tokens)
    return Request((row, 0), ids, np.arange(len(ids)), images, None, generation)


def contents(row):
    """What each of a row's keys depends on."""
    state, states = hash(tuple(image.key for image in row.request.images)), []
    for token in [*row.request.token_ids.tolist(), *row.token_ids]:
        state = hash((state, token))
        states.append(state)
    return states


def run(scheduler, requests, rng):
    limits, cache, finished, waiting = scheduler.limits, {}, [], requests[::-1]
    while waiting or scheduler.busy:
        while waiting and scheduler.wants_more:
            scheduler.add(waiting.pop())
        passes = scheduler.step()
        sizes = [sum(piece.stop - piece.start for piece in pieces) for pieces in passes]
        assert 0 < sum(sizes) <= limits.n_batch
        assert max(sizes) <= limits.n_ubatch
        assert len({piece.row for pieces in passes for piece in pieces}) <= limits.n_parallel
        for pieces in passes:
            slots = {
                row: [(row.pages[key // PAGE_TOKENS], key % PAGE_TOKENS) for key in range(stop)]
                for row, _, stop in pieces
            }
            for row, start, stop in pieces:
                cache.update(zip(slots[row][start:], contents(row)[start:stop], strict=True))
            for row, _, stop in pieces:
                assert [cache[slot] for slot in slots[row]] == contents(row)[:stop]
        for row in [piece.row for pieces in passes for piece in pieces if piece.samples]:
            row.token_ids.append(rng.randrange(3))
            if len(row.token_ids) == row.request.generation.max_tokens or rng.random() < 0.02:
                scheduler.finish(row)
                finished.append(row.request.key[0])
    return finished


@pytest.mark.parametrize("seed", range(25))
def test_every_row_finishes_and_reads_only_its_own_keys(seed):
    rng = random.Random(seed)
    requests = [
        request(
            row,
            [1] * rng.choice([0, 63, 64, 130]) + [rng.randrange(2)] * rng.choice([1, 64, 70]),
            rng.choice([1, 2, 70]),
            rng.choice([None, b"a", b"b"]),
        )
        for row in range(12)
    ]
    limits = Limits(
        n_batch=rng.choice([9, 100, 2048]),
        n_ubatch=rng.choice([7, 64, 512]),
        n_parallel=rng.choice([1, 3, 20]),
        pages=rng.choice([5, 8, 100]),
        share=rng.random() < 0.8,
    )
    scheduler = Scheduler(limits)
    assert sorted(run(scheduler, requests, rng)) == list(range(12))
    assert scheduler.pool.free == limits.pages >= scheduler.pool.peak


@pytest.mark.parametrize(("share", "shared_tokens"), [(True, 3 * 128), (False, 0)])
def test_a_common_beginning_is_computed_once(share, shared_tokens):
    scheduler = Scheduler(Limits(2048, 512, 4, 100, share))
    run(scheduler, [request(row, [1] * 130 + [row], 2) for row in range(4)], random.Random(0))
    assert scheduler.shared_tokens == shared_tokens


def test_a_request_that_could_never_run_is_refused():
    with pytest.raises(ValueError, match="larger than the whole cache"):
        Scheduler(Limits(8, 8, 1, 1, True)).add(request(0, [1] * 60, 6))
