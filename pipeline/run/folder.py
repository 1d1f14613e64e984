"""The run folder. Every file is replaced in one step, so what is on disk can always be read."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import pyarrow as pa
import pyarrow.parquet as pq

from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.run.record import FORMAT_VERSION, differences
from mlx_batch.pipeline.run.results import Result, ResultsFormat, take_rows

PART_ROWS = 4096  # Part k holds the finished rows from k * PART_ROWS on, in order.
_SAVE_SECONDS = 10


def check_folder(path: Path, record: Mapping[str, Any]) -> None:
    """Refuse a folder that holds anything of another run's."""
    advice = "Choose another output.path."
    existing = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"output.path: {existing} is not a folder that can be written to.")
    if not (path / "run.json").exists():
        if any(path.glob("results/*")) or (path / "metrics.json").exists():
            raise UsageError(f"{path} has results or metrics, but no run.json. {advice}")
        return
    try:
        stored = json.loads((path / "run.json").read_text(encoding="utf-8"))
        version, identity = stored["format_version"], stored["identity"]
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{path / 'run.json'} is not a record of a run. {advice}") from None
    if version != FORMAT_VERSION:
        raise UsageError(f"{path} is in format {version}, from another version. {advice}")
    if changes := list(differences(identity, record["identity"])):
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
        folder.write_json("run.json", record)
        try:
            yield folder
        finally:
            folder.save()


class RunFolder:
    def __init__(self, path: Path, form: ResultsFormat) -> None:
        self.path, self._form = path, form
        self._unsaved: defaultdict[int, list[Result]] = defaultdict(list)
        self._saved_at = time.monotonic()
        self._stored_part, self._stored = -1, dict[int, tuple[str, bool]]()

    def stored(self, row: int) -> tuple[str, bool] | None:
        """The input hash of a row that an earlier run finished, and whether it failed."""
        if self._stored_part != row // PART_ROWS:
            self._stored_part = row // PART_ROWS
            rows = self._read(self._stored_part, ["row", "input_hash", "error"]).to_pylist()
            self._stored = {r["row"]: (r["input_hash"], r["error"] is not None) for r in rows}
        return self._stored.get(row)

    def add(self, results: Iterable[Result]) -> None:
        for result in results:
            self._unsaved[result.origin.row // PART_ROWS].append(result)
        if time.monotonic() - self._saved_at > _SAVE_SECONDS or len(self._unsaved) > 2:
            self.save()

    def save(self) -> None:
        if not self._part(0).exists():
            self._unsaved.setdefault(0, [])  # So that even a run of no rows has its schema.
        for part in list(self._unsaved):
            table = _merged(self._read(part), self._form.table(self._unsaved[part]))
            with self._replacing(self._part(part)) as file:
                pq.write_table(table, file, compression="zstd")
            del self._unsaved[part]
        self._saved_at = time.monotonic()

    def write_json(self, name: str, values: Mapping[str, Any]) -> None:
        with self._replacing(self.path / name) as file:
            file.write(json.dumps(values, indent=2, ensure_ascii=False).encode() + b"\n")

    def _part(self, part: int) -> Path:
        return self.path / "results" / f"part-{part:06d}.parquet"

    def _read(self, part: int, columns: list[str] | None = None) -> pa.Table:
        if not self._part(part).exists():
            return self._form.schema.empty_table()
        with pq.ParquetFile(self._part(part)) as file:
            return file.read(columns, use_threads=False)

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[BinaryIO]:
        unfinished = self.path / ".unfinished"  # Outside results/, where readers would find it.
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)


def _merged(old: pa.Table, new: pa.Table) -> pa.Table:
    """Both tables' rows in order, with the new in place of the old."""
    both = pa.concat_tables([old.cast(new.schema), new])
    latest = {row: index for index, row in enumerate(both["row"].to_pylist())}
    return take_rows([(both, latest[row]) for row in sorted(latest)]) if latest else new
