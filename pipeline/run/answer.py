"""The loop that every way of running shares: questions in, results out."""

import math
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from mlx_batch.pipeline.engine.engine import Engine
from mlx_batch.pipeline.engine.request import Answer, RowKey
from mlx_batch.pipeline.run.meter import Meter
from mlx_batch.pipeline.run.prepare import grouped, requests
from mlx_batch.pipeline.run.questions import Question
from mlx_batch.pipeline.run.results import Result
from mlx_batch.pipeline.run.setup import Setup
from mlx_batch.pipeline.run.task import Reply


def answer(
    setups: Sequence[Setup], engine: Engine, questions: Iterable[Question], meter: Meter
) -> Iterator[list[Result]]:
    """One result for each question, as they finish. Every step yields a list, even if empty."""
    in_flight: dict[RowKey, Question] = {}

    def step() -> list[Result]:
        began = time.perf_counter()
        finished = engine.step()
        meter.stepped(time.perf_counter() - began)
        for key, found in finished:
            meter.answered(key, found)
        return [_result(setups[key.job], in_flight.pop(key), found) for key, found in finished]

    ordered = grouped(setups, questions) if engine.scheduler.limits.share else questions
    for question, request in requests(setups, ordered):
        if isinstance(request, Answer):
            yield [_result(setups[question.key.job], question, request)]
            continue
        in_flight[request.key] = replace(question, messages=(), pictures=())
        engine.add(request)
        meter.asked(request)
        while not engine.scheduler.wants_more:
            yield step()
    while engine.scheduler.busy:
        yield step()


def _result(setup: Setup, question: Question, found: Answer) -> Result:
    token_ends = cache(lambda: setup.checkpoint.tokenizer.text_ends(found.token_ids))

    def probability(start: int, stop: int) -> float:
        tokens = slice(bisect_right(token_ends(), start), bisect_left(token_ends(), stop) + 1)
        logprobs = found.token_logprobs[tokens]
        return math.exp(math.fsum(logprobs) / max(len(logprobs), 1))

    added = setup.task.read(Reply(found.text, question.values, question.sizes, probability))
    return Result(question.key, question.origin, question.input_hash, found, added)
