"""Runs a composed config. The command and the Python API both come here."""

import logging
from collections.abc import Iterable, Iterator

import pyarrow as pa

from mlx_batch.jobs.compose import Composed
from mlx_batch.jobs.display import showing_log, showing_progress
from mlx_batch.jobs.tasks import TASKS, job_input
from mlx_batch.pipeline.run.local import Run, run_on_batches, run_to_folder

log = logging.getLogger(__name__)


def warn(composed: Composed) -> None:
    with showing_log():
        for warning in composed.warnings:
            log.warning("%s", warning)


def run(composed: Composed) -> Run:
    warn(composed)
    config = composed.config
    source, limit = job_input(config), config.input.limit
    total = source.rows if limit is None else min(limit, source.rows)
    with showing_log(), showing_progress(total) as progress:
        return run_to_folder(config, TASKS[config.job.name], source, composed.warnings, progress)


def stream(
    composed: Composed, batches: Iterable[pa.RecordBatch] | pa.Table | pa.RecordBatch
) -> Iterator[pa.RecordBatch]:
    warn(composed)
    if isinstance(batches, pa.Table | pa.RecordBatch):
        batches = pa.table(batches).to_batches()
    return run_on_batches(composed.config, TASKS[composed.config.job.name], batches)
