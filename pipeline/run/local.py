"""Runs jobs in this process, from files into run folders. Several can share one engine."""

import heapq
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mlx_batch.pipeline.dataset.rows import Slice, Source
from mlx_batch.pipeline.run.answer import answer
from mlx_batch.pipeline.run.folder import Run, RunFolder, check_folder, open_folder
from mlx_batch.pipeline.run.meter import Meter
from mlx_batch.pipeline.run.questions import Question
from mlx_batch.pipeline.run.record import make_record
from mlx_batch.pipeline.run.results import Result
from mlx_batch.pipeline.run.setup import Model, Setup

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Tally:
    """A run's counts so far. The token counts leave out rows that were already done."""

    rows: int = 0
    errors: int = 0
    resumed_rows: int = 0
    input_rows: int = 0
    images_encoded: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def count(self, result: Result) -> None:
        self.rows += 1
        self.input_rows += result.key.item == 0
        self.errors += result.answer.error is not None
        self.prompt_tokens += result.answer.prompt_tokens
        self.completion_tokens += len(result.answer.token_ids)


class Job:
    """A config that has passed every check, and its folder."""

    def __init__(self, setup: Setup, source: Source, warnings: Sequence[str]) -> None:
        self.setup, self.source, config = setup, source, setup.config
        self.record = make_record(setup, source, warnings)
        usual = f"outputs/{config.job.name}-{self.record['id']}"
        self.path = Path(config.output.path or usual).expanduser()
        check_folder(self.path, self.record)
        self.rows = (
            source.rows if config.input.limit is None else min(config.input.limit, source.rows)
        )

    @property
    def engine_key(self) -> Hashable:
        """Jobs with the same key, and the same `setup.model_key`, can run together."""
        config = self.setup.config
        return config.engine, config.input, self.setup.stopper


def load_model(setup: Setup) -> Model:
    settings = " ".join(f"{key}={value}" for key, value in setup.in_force().items())
    log.info("Loading %s: %s", setup.config.model.path, settings)
    return setup.load_model()


def run_together(
    jobs: Sequence[Job], model: Model, load_seconds: float, progress: Callable[[list[Tally]], None]
) -> list[Run]:
    """In one walk over the input."""
    began, setups = time.perf_counter(), [job.setup for job in jobs]
    engine, tallies = setups[0].new_engine(model), [Tally() for _ in jobs]
    meter = Meter(engine)
    with ExitStack() as stack:
        folders = [
            stack.enter_context(open_folder(job.path, job.record, job.setup.results_format))
            for job in jobs
        ]
        walks = [
            _not_yet_done(setups[i].reader.questions(slices, i), folders[i], setups[i], tallies[i])
            for i, slices in enumerate(_copies(jobs[0].source.slices(), len(jobs)))
        ]
        questions = (q for _, q in heapq.merge(*walks, key=lambda each: each[0]) if q)
        progress(tallies)
        for results in answer(setups, engine, questions, meter):
            for result in results:
                folders[result.key.job].add(result)
                tallies[result.key.job].count(result)
            for index, folder in enumerate(folders):
                folder.save_if_due()
                tallies[index].images_encoded = engine.images_encoded[index]
            progress(tallies)
        for folder in folders:
            folder.save()
        progress(tallies)
        seconds, runs = time.perf_counter() - began, []
        for index, (job, tally) in enumerate(zip(jobs, tallies, strict=True)):
            rate, run = (tally.rows - tally.resumed_rows) / seconds, Run(job.path)
            alone = rate / meter.share(index) if len(jobs) > 1 else rate
            metrics: dict[str, Any] = asdict(tally) | {
                "load_seconds": load_seconds,
                "seconds": seconds,
                "rows_per_s": rate,
                "rows_per_s_alone": alone or run.metrics.get("rows_per_s_alone"),
                "shared_prompt_tokens": engine.scheduler.shared_tokens[index],
                "kv_peak_bytes": engine.scheduler.peak_bytes,
            }
            run.write_metrics(metrics)
            runs.append(run)
    return runs


def _copies(slices: Iterator[Slice], count: int) -> list[Iterator[Slice]]:
    """As `itertools.tee`, which would keep dozens of slices after all had read them."""
    queues: list[deque[Slice]] = [deque() for _ in range(count)]

    def copy(own: deque[Slice]) -> Iterator[Slice]:
        while True:
            if not own:
                if (piece := next(slices, None)) is None:
                    return
                for queue in queues:
                    queue.append(piece)
            yield own.popleft()

    return list(map(copy, queues))


def _not_yet_done(
    questions: Iterable[Question], folder: RunFolder, setup: Setup, tally: Tally
) -> Iterator[tuple[int, Question | None]]:
    """Each question's row, and None for one that is done: the jobs' walks must keep in step."""
    for question in questions:
        input_hash, failed = folder.stored(question.key) or (None, False)
        if input_hash != question.input_hash or (failed and setup.config.output.retry_errors):
            yield question.key.row, question
        else:
            tally.rows += 1
            tally.resumed_rows += 1
            tally.input_rows += question.key.item == 0
            tally.errors += failed
            yield question.key.row, None
