"""The run folder. Every file is replaced in one step, so what is on disk can always be read."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import pyarrow as pa
import pyarrow.parquet as pq

from mlx_batch.pipeline.engine.request import RowKey
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.run.record import FORMAT_VERSION, differences
from mlx_batch.pipeline.run.results import Result, ResultsFormat, take_rows

PART_ROWS = 4096  # Part k holds the finished rows from k * PART_ROWS on, in order.
_SAVE_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Run:
    """A run folder, for reading."""

    path: Path

    @property
    def record(self) -> dict[str, Any]:
        """What `run.json` holds."""
        try:
            record: dict[str, Any] = json.loads((self.path / "run.json").read_bytes())
            version, _ = record["format_version"], record["identity"]
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(f"{self.path} is not a run folder: it has no run.json.") from None
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{self.path / 'run.json'} is not a record of a run.") from None
        if version != FORMAT_VERSION:
            raise UsageError(f"{self.path} is in format {version}, from another version.")
        return record

    @property
    def metrics(self) -> dict[str, Any]:
        """Empty until the run has ended."""
        file = self.path / "metrics.json"
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        write_json(self.path / "metrics.json", metrics)

    def parts(self) -> list[Path]:
        return sorted((self.path / "results").glob("part-*.parquet"))

    def table(self) -> pa.Table:
        """All the results, in input order."""
        return pa.concat_tables(pq.ParquetFile(part).read() for part in self.parts())


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """scratch: a folder for the unfinished file, if not the path's own."""
    unfinished = (scratch or path.parent) / f".unfinished-{os.getpid()}"
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(values, indent=2, ensure_ascii=False).encode() + b"\n")


def check_folder(path: Path, record: Mapping[str, Any]) -> None:
    """Refuse a folder that holds anything of another run's."""
    advice = "Choose another output.path."
    existing = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"output.path: {existing} is not a folder that can be written to.")
    if not (path / "run.json").exists():
        for name in "results/*", "metrics.json", "report.html", "sweep.parquet":
            if any(path.glob(name)):
                raise UsageError(f"{path} has {name}, but no run.json. {advice}")
        return
    if changes := list(differences(Run(path).record["identity"], record["identity"])):
        raise UsageError(f"{path} holds another run: {'; '.join(changes)}. {advice}")


@contextmanager
def open_folder(
    path: Path, record: Mapping[str, Any], form: ResultsFormat
) -> Iterator["RunFolder"]:
    """Hold the folder for writing. Finished rows are saved on the way out, whatever the cause."""
    (path / "results").mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"Another process is writing to {path}.") from None
    with lock:
        check_folder(path, record)
        folder = RunFolder(path, form)
        write_json(path / "run.json", record)
        try:
            yield folder
        finally:
            folder.save()


class RunFolder:
    def __init__(self, path: Path, form: ResultsFormat) -> None:
        self.path, self._form = path, form
        self._unsaved: defaultdict[int, list[Result]] = defaultdict(list)
        self._saved_at = time.monotonic()
        self._stored_part, self._stored = -1, dict[tuple[int, int], tuple[str, bool]]()

    def stored(self, key: RowKey) -> tuple[str, bool] | None:
        """The input hash of a row that an earlier run finished, and whether it failed."""
        if self._stored_part != key.row // PART_ROWS:
            self._stored_part = key.row // PART_ROWS
            rows = self._read(self._stored_part, ["row", "item", "input_hash", "error"]).to_pylist()
            self._stored = {
                (r["row"], r["item"]): (r["input_hash"], r["error"] is not None) for r in rows
            }
        return self._stored.get(key[:2])

    def add(self, result: Result) -> None:
        self._unsaved[result.key.row // PART_ROWS].append(result)

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at > _SAVE_SECONDS or len(self._unsaved) > 2:
            self.save()

    def save(self) -> None:
        if not self._part(0).exists():
            self._unsaved.setdefault(0, [])  # So that even a run of no rows has its schema.
        for part in list(self._unsaved):
            table = _merged(self._read(part), self._form.table(self._unsaved[part]))
            # Not written in results/, where readers would find it.
            with replacing(self._part(part), self.path) as file:
                pq.write_table(table, file, compression="zstd")
            del self._unsaved[part]
        self._saved_at = time.monotonic()

    def _part(self, part: int) -> Path:
        return self.path / "results" / f"part-{part:06d}.parquet"

    def _read(self, part: int, columns: list[str] | None = None) -> pa.Table:
        if not self._part(part).exists():
            return self._form.schema.empty_table()
        with pq.ParquetFile(self._part(part)) as file:
            return file.read(columns, use_threads=False)


def _merged(old: pa.Table, new: pa.Table) -> pa.Table:
    """Both tables' rows in order, with the new in place of the old."""
    both = pa.concat_tables([old.cast(new.schema), new])
    keys = zip(both["row"].to_pylist(), both["item"].to_pylist(), strict=True)
    latest = {key: index for index, key in enumerate(keys)}
    return take_rows([(both, latest[key]) for key in sorted(latest)]) if latest else new
