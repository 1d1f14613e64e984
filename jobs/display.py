"""What a person sees on standard error: the log, the progress bar and the closing summary."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import pyarrow.parquet as pq
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from mlx_batch.pipeline.run.local import Run, Tally

log = logging.getLogger(__name__)
_LINE_SECONDS = 30  # Between progress lines, where there is no terminal to draw a bar on.
_SHOWN_ROWS, _SHOWN_CHARACTERS = 4, 240


def plain_console(*, stderr: bool) -> Console:
    """Users' text is never read as markup or emoji codes."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " * (record.levelno == logging.WARNING)
        plain_console(stderr=True).print(prefix + printable(record.getMessage()), soft_wrap=True)


@contextmanager
def showing_log() -> Iterator[None]:
    """Print the package's log, unless the calling program handles logging itself."""
    logger, handler = logging.getLogger("mlx_batch"), _Handler()
    level = logger.level
    if not logger.hasHandlers():
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def showing_progress(total: int) -> Iterator[Callable[[Tally], None]]:
    console = plain_console(stderr=True)
    columns = (
        BarColumn(24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    began = last_line = 0.0

    def update(tally: Tally) -> None:
        nonlocal began, last_line
        now = time.monotonic()
        if not bar.tasks:  # The clock starts once the model has loaded.
            began = last_line = now
            bar.add_task("", total=total)
            bar.start()
        status = _status(tally, total, now - began)
        bar.update(bar.task_ids[0], completed=tally.rows, description=status)
        if bar.disable and now - last_line > _LINE_SECONDS:
            last_line = now
            log.info("%d/%d rows, %s", tally.rows, total, status)

    try:
        yield update
    finally:
        if not bar.disable:
            bar.stop()


def _status(tally: Tally, total: int, seconds: float) -> str:
    # The whole run's mean: rows finish in bursts, which a recent rate would follow up and down.
    done = tally.rows - tally.resumed_rows
    if not done or not seconds:
        return f"{tally.images_encoded} images encoded" if tally.images_encoded else "starting"
    left = timedelta(seconds=round((total - tally.rows) * seconds / done))
    failed = f", {tally.errors:,} failed" if tally.errors else ""
    return f"{done / seconds:,.2f} rows/s, {left} left{failed}"


def show_summary(run: Run) -> None:
    metrics, console = run.metrics, plain_console(stderr=True)
    table = Table("id", "answer", box=None, padding=(0, 2, 0, 0))
    for name, text in _examples(run):
        text = " ".join(text.split())
        shown = text[:_SHOWN_CHARACTERS] + "..." * (len(text) > _SHOWN_CHARACTERS)
        table.add_row(printable(name[:60]), printable(shown))
    if table.rows:
        console.print("", table, "", sep="\n")

    resumed, errors = metrics["resumed_rows"], metrics["errors"]
    line = f"{metrics['rows'] - resumed:,} rows in {metrics['seconds']:.1f} s"
    line += f" ({metrics['rows_per_s']:,.2f} rows/s)"
    if resumed:
        line += f", {resumed:,} already done"
    if errors:
        line += f", {errors:,} failed (see the 'error' column)"
    console.print(f"{line}.\nResults: {run.path / 'results'}", soft_wrap=True)


def _examples(run: Run) -> list[tuple[str, str]]:
    """The first few answers, and the first error."""
    answers, errors = [], []
    for part in run.parts():
        for row in pq.ParquetFile(part).read(["id", "text", "error"]).to_pylist():
            if row["error"] is None:
                answers.append((str(row["id"]), row["text"]))
            else:
                errors.append((str(row["id"]), f"Failed: {row['error']}"))
        del answers[_SHOWN_ROWS:]
        if errors or not run.metrics["errors"]:
            break
    return answers + errors[:1]
