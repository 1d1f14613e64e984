"""The loop that every way of running shares: questions in, results out."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mlx_batch.pipeline.dataset.rows import Origin
from mlx_batch.pipeline.engine.engine import Engine
from mlx_batch.pipeline.engine.request import Answer, RowKey
from mlx_batch.pipeline.run.prepare import Question, grouped, requests
from mlx_batch.pipeline.run.results import Result
from mlx_batch.pipeline.run.setup import Setup


def answer(setup: Setup, engine: Engine, questions: Iterable[Question]) -> Iterator[list[Result]]:
    """One result for each question, as they finish. Every step yields a list, even if empty."""
    in_flight: dict[RowKey, tuple[Origin, str]] = {}

    def step() -> list[Result]:
        results = []
        for key, found in engine.step():
            text = found.text and setup.task.read_answer(found.text)
            results.append(Result(*in_flight.pop(key), replace(found, text=text)))
        return results

    for question, request in requests(
        setup, grouped(questions) if setup.limits.share else questions
    ):
        if isinstance(request, Answer):
            yield [Result(question.origin, question.input_hash, request)]
            continue
        in_flight[request.key] = question.origin, question.input_hash
        engine.add(request)
        while not engine.scheduler.wants_more:
            yield step()
    while engine.scheduler.busy:
        yield step()
