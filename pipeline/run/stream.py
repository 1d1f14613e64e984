"""Runs a job from record batches to record batches."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa

from mlx_batch.pipeline.config import Config
from mlx_batch.pipeline.dataset.rows import Slice
from mlx_batch.pipeline.run.answer import answer
from mlx_batch.pipeline.run.meter import Meter
from mlx_batch.pipeline.run.questions import Question
from mlx_batch.pipeline.run.results import Result
from mlx_batch.pipeline.run.setup import Setup
from mlx_batch.pipeline.run.task import Task


def run_on_batches(
    config: Config, task: Task, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """One batch of results for each batch of input. The engine runs on across their edges."""
    batches = iter(batches)
    if (first := next(batches, None)) is None:
        return
    setup = Setup(config, task, {"the input": first.schema})
    form, engine = setup.results_format, setup.new_engine(setup.load_model())
    spans: deque[range] = deque()  # The rows of each batch that has yet to be answered.
    done: defaultdict[int, list[Result]] = defaultdict(list)
    open_items: dict[int, int] = {}  # By row. One that has yet to be read is not here.

    def slices() -> Iterator[Slice]:
        start, limit = 0, config.input.limit
        for batch in chain([first], batches):
            setup.reader.columns.check("a later batch", batch.schema)
            taken = batch if limit is None else batch.slice(0, limit - start)
            spans.append(range(start, start + len(taken)))
            yield Slice(taken, Path.cwd(), start)
            start += len(taken)

    def counted() -> Iterator[Question]:
        for question in setup.reader.questions(slices()):
            open_items.setdefault(question.key.row, question.items)
            yield question

    for results in chain(answer([setup], engine, counted(), Meter(engine)), [[]]):
        for result in results:
            done[result.key.row].append(result)
            open_items[result.key.row] -= 1
        while (
            spans and len(done) >= len(spans[0]) and not any(open_items.get(r, 1) for r in spans[0])
        ):
            rows = spans.popleft()
            table = form.table([result for row in rows for result in done.pop(row)])
            for row in rows:
                del open_items[row]
            yield from table.to_batches() or [pa.RecordBatch.from_pylist([], form.schema)]
