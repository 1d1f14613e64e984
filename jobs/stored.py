"""Runs and sweeps on disk, opened again with their configs and scores."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mlx_batch.jobs.compose import compose
from mlx_batch.jobs.overrides import Overrides
from mlx_batch.jobs.scores.answers import Answers
from mlx_batch.jobs.scores.score import Scores, score
from mlx_batch.jobs.tasks import task_of
from mlx_batch.pipeline.config import Config
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.run.folder import Run


class ScoredRun:
    def __init__(self, run: Run, config: Config, *, reparse: bool = False) -> None:
        if not run.parts():
            raise UsageError(f"{run.path} has no results yet.")
        self.run, self.config, self.task = run, config, task_of(config.job)
        self.answers = Answers(run.parts(), config, self.task, reparse=reparse)

    @cached_property
    def scores(self) -> Scores:
        return score(self.answers)

    def same_rows(self, other: "ScoredRun") -> bool:
        """Whether the two answer the same rows, so that they can be paired."""
        inputs = self.run.record["input"]["hash"], other.run.record["input"]["hash"]
        return inputs[0] == inputs[1] and np.array_equal(self.scores.rows, other.scores.rows)


def stored_config(run: Run, overrides: Iterable[Overrides] = (), **files: str | None) -> Config:
    """Its prompt is the text that was used, as a prompt's file may have changed since."""
    record = run.record
    used = {"prompt.file": None, "prompt.text": record["identity"]["prompt"]["text"]}
    from_file = record["config"]["prompt"]["file"]
    return compose(record["config"], used if from_file else {}, *overrides, **files).config


def reopen(path: Path) -> ScoredRun:
    return ScoredRun(Run(path), stored_config(Run(path)))


@dataclass(frozen=True, slots=True)
class Sweep:
    """A sweep's folder, for reading."""

    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / "sweep.parquet").exists()

    def table(self) -> pa.Table:
        """A row for each config, the best first."""
        try:
            return pq.ParquetFile(self.path / "sweep.parquet").read()
        except pa.ArrowException as error:
            raise UsageError(f"Cannot read {self.path / 'sweep.parquet'}: {error}") from None

    @property
    def record(self) -> dict[str, Any]:
        """The swept `keys`, the `scores`, and the one that it is `ranked_by`."""
        return dict(json.loads(self.table().schema.metadata[b"sweep"]))

    def runs(self) -> list[Run]:
        """Those that finished, the best first."""
        rows = self.table().to_pylist()
        return [Run(self.path / Path(row["folder"]).name) for row in rows if not row["error"]]
