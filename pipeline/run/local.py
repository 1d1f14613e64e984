"""Runs a job in this process: from files into a run folder, or from batches to batches."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mlx_batch.pipeline.config import Config
from mlx_batch.pipeline.dataset.rows import Slice, Source
from mlx_batch.pipeline.run.answer import answer
from mlx_batch.pipeline.run.folder import RunFolder, check_folder, open_folder
from mlx_batch.pipeline.run.prepare import Question, read_questions
from mlx_batch.pipeline.run.record import make_record
from mlx_batch.pipeline.run.results import Result, ResultsFormat
from mlx_batch.pipeline.run.setup import Setup, Task

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Tally:
    """A run's counts so far. The token counts leave out rows that were already done."""

    rows: int = 0
    errors: int = 0
    resumed_rows: int = 0
    images_encoded: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Run:
    """A finished run."""

    path: Path
    metrics: dict[str, Any]

    def parts(self) -> list[Path]:
        return sorted((self.path / "results").glob("*.parquet"))

    def table(self) -> pa.Table:
        """All the results, in input order."""
        return pa.concat_tables(pq.ParquetFile(part).read() for part in self.parts())


def run_to_folder(
    config: Config,
    task: Task,
    source: Source,
    warnings: Sequence[str],
    progress: Callable[[Tally], None],
) -> Run:
    began = time.perf_counter()
    setup = Setup(config, task, source.schemas)
    record = make_record(setup, source, warnings)
    path = Path(config.output.path or f"outputs/{config.job.name}-{record['id']}").expanduser()
    check_folder(path, record)
    settings = " ".join(f"{key}={value}" for key, value in setup.in_force().items())
    log.info("Loading %s: %s", config.model.path, settings)
    engine = setup.load_engine()
    loaded = time.perf_counter()

    log.info("Writing to %s", path)
    tally = Tally()
    form = ResultsFormat(setup.columns.carried, logprobs=config.generation.logprobs)
    with open_folder(path, record, form) as folder:
        progress(tally)
        questions = _not_yet_done(read_questions(setup, source.slices()), folder, config, tally)
        for results in answer(setup, engine, questions):
            folder.add(results)
            _count(tally, results)
            tally.images_encoded = engine.images_encoded
            progress(tally)
        folder.save()
        progress(tally)
        seconds = time.perf_counter() - loaded
        metrics = asdict(tally) | {
            "load_seconds": loaded - began,
            "seconds": seconds,
            "rows_per_s": (tally.rows - tally.resumed_rows) / seconds,
            "shared_prompt_tokens": engine.scheduler.shared_tokens,
            "kv_peak_bytes": engine.scheduler.peak_bytes,
        }
        folder.write_json("metrics.json", metrics)
    return Run(path, metrics)


def _not_yet_done(
    questions: Iterable[Question], folder: RunFolder, config: Config, tally: Tally
) -> Iterator[Question]:
    for question in questions:
        input_hash, failed = folder.stored(question.origin.row) or (None, False)
        if input_hash != question.input_hash or (failed and config.output.retry_errors):
            yield question
        else:
            tally.rows += 1
            tally.resumed_rows += 1
            tally.errors += failed


def _count(tally: Tally, results: Iterable[Result]) -> None:
    for result in results:
        tally.rows += 1
        tally.errors += result.answer.error is not None
        tally.prompt_tokens += result.answer.prompt_tokens
        tally.completion_tokens += len(result.answer.token_ids)


def run_on_batches(
    config: Config, task: Task, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """One batch of results for each batch of input. The engine runs on across their edges."""
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        return
    setup = Setup(config, task, {"the input": first.schema})
    form = ResultsFormat(setup.columns.carried, logprobs=config.generation.logprobs)
    spans: deque[range] = deque()  # The rows of each batch that has yet to be answered.
    done: dict[int, Result] = {}

    def slices() -> Iterator[Slice]:
        start, limit = 0, config.input.limit
        for batch in chain([first], batches):
            setup.columns.check("a later batch", batch.schema)
            taken = batch if limit is None else batch.slice(0, limit - start)
            spans.append(range(start, start + len(taken)))
            start += len(taken)
            yield Slice(taken, Path.cwd())

    for results in chain(answer(setup, setup.load_engine(), read_questions(setup, slices())), [[]]):
        done.update((result.origin.row, result) for result in results)
        while spans and len(done) >= len(spans[0]) and all(row in done for row in spans[0]):
            table = form.table([done.pop(row) for row in spans.popleft()])
            yield from table.to_batches() or [pa.RecordBatch.from_pylist([], form.schema)]
