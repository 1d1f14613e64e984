"""Runs, scores and reports on one config. The command and the Python API both come here."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from mlx_batch.jobs.boxes.tasks import BoxTask
from mlx_batch.jobs.compose import Composed, compose
from mlx_batch.jobs.display import showing_log, showing_progress
from mlx_batch.jobs.overrides import Overrides
from mlx_batch.jobs.report.write import write_run_report, write_sweep_report
from mlx_batch.jobs.scores.answers import Answers
from mlx_batch.jobs.scores.score import score
from mlx_batch.jobs.stored import ScoredRun, Sweep, reopen, stored_config
from mlx_batch.jobs.tasks import job_input, task_of
from mlx_batch.pipeline.checkpoint.find import find_checkpoint
from mlx_batch.pipeline.config import Config
from mlx_batch.pipeline.dataset.source import parquet_files
from mlx_batch.pipeline.run.folder import Run
from mlx_batch.pipeline.run.local import Job, load_model, run_together
from mlx_batch.pipeline.run.setup import Model, Setup
from mlx_batch.pipeline.run.stream import run_on_batches
from mlx_batch.pipeline.run.task import Task

log = logging.getLogger(__name__)


def warn(composed: Composed) -> None:
    with showing_log():
        for warning in composed.warnings:
            log.warning("%s", warning)


def run(composed: Composed) -> Run:
    warn(composed)
    began, config = time.perf_counter(), composed.config
    with showing_log():
        task, source = task_of(config.job), job_input(config)
        job = Job(Setup(config, task, source.schemas), source, composed.warnings)
        model = load_model(job.setup)
        log.info("Writing to %s", job.path)
        run_jobs([job], model, time.perf_counter() - began)
        del model
        return finish(job).run


def run_jobs(jobs: Sequence[Job], model: Model, load_seconds: float) -> None:
    with showing_progress(sum(job.rows for job in jobs)) as progress:
        run_together(jobs, model, load_seconds, progress)


def finish(job: Job) -> ScoredRun:
    """Add the scores to the metrics, and write the report."""
    config = job.setup.config.model_copy(update={"job": job.setup.task.job})
    scored = ScoredRun(Run(job.path), config)
    scored.run.write_metrics(scored.run.metrics | scored.scores.metrics())
    write_run_report(scored)
    return scored


def stream(
    composed: Composed, batches: Iterable[pa.RecordBatch] | pa.Table | pa.RecordBatch
) -> Iterator[pa.RecordBatch]:
    warn(composed)
    if isinstance(batches, pa.Table | pa.RecordBatch):
        batches = pa.table(batches).to_batches()
    return run_on_batches(composed.config, task_of(composed.config.job), batches)


def score_path(
    given: str | Path,
    overrides: Sequence[Overrides],
    config_dir: str | None,
    config_name: str | None,
) -> dict[str, Any]:
    path, files = Path(given).expanduser(), {"config_dir": config_dir, "config_name": config_name}
    if Sweep(path).exists:
        return {r.path.name: score_path(r.path, overrides, **files) for r in Sweep(path).runs()}
    with showing_log():
        if (path / "run.json").exists():
            config = stored_config(Run(path), overrides, **files)
            paths = Run(path).parts() or parquet_files(str(path))
        else:
            config, paths = compose(*overrides, **files).config, parquet_files(str(path))
        if not config.job.truth:
            log.warning("There is nothing to score against. Set job.truth to that column.")
        return score(Answers(paths, config, _with_convention(config), reparse=True)).metrics()


def _with_convention(config: Config) -> Task:
    task = task_of(config.job)
    if not isinstance(task, BoxTask) or config.job.convention:
        return task
    family = "qwen3_vl"
    if not config.model.path.startswith("Qwen/Qwen3-VL-"):  # No need to ask the Hub about those.
        family = find_checkpoint(config.model, wants_images=False).config["model_type"]
    task = task.for_family(family)
    log.warning(
        "Boxes are read as %s writes them. For another model's, set job.convention.",
        config.model.path,
    )
    return task


def report_path(given: str | Path) -> Path:
    path = Path(given).expanduser()
    with showing_log():
        if Sweep(path).exists:
            runs = [reopen(each.path) for each in Sweep(path).runs()]
            for scored in runs:
                write_run_report(scored)
            write_sweep_report(Sweep(path), runs)
        else:
            write_run_report(reopen(path))
    return path / "report.html"
