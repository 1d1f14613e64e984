"""Parquet input, read in small slices whatever the size of its row groups."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mlx_batch.pipeline.dataset.rows import MOST_SLICE_ROWS, Slice, Source
from mlx_batch.pipeline.errors import UsageError

PARQUET_SUFFIXES = {".parquet", ".pq"}
_SLICE_BYTES = 8 << 20


def open_parquet(paths: list[Path], images: Path | None) -> Source:
    """Read the footers alone. images: where relative paths start, if not beside each file."""
    schemas, rows, digest = {}, 0, hashlib.sha256()
    for path in paths:
        try:
            with pq.ParquetFile(path) as file:
                schemas[str(path)] = file.schema_arrow
                rows += file.metadata.num_rows
                footer_bytes = file.metadata.serialized_size + 8
            with path.open("rb") as raw:
                raw.seek(-footer_bytes, os.SEEK_END)
                digest.update(raw.read())
        except (OSError, pa.ArrowException) as error:
            raise UsageError(f"input.path: cannot read {path} as Parquet: {error}") from None
    slices = partial(_slices, paths, images)
    return Source(schemas, rows, digest.hexdigest(), slices, partial(_pick, paths, images))


def _opened(path: Path) -> pq.ParquetFile:
    # Without these two settings, Arrow reads a column of a whole row group at once.
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def _slices(paths: list[Path], images: Path | None) -> Iterator[Slice]:
    start = 0
    for path in paths:
        try:
            with _opened(path) as file:
                for batch in file.iter_batches(_slice_rows(file.metadata), use_threads=False):
                    yield Slice(batch, images or path.parent, start)
                    start += len(batch)
        except (OSError, pa.ArrowException) as error:
            raise OSError(f"Cannot read {path} to its end: {error}") from None


def _pick(paths: list[Path], images: Path | None, rows: Sequence[int]) -> Iterator[Slice]:
    """It reads each row group only as far as the last row that is wanted from it."""
    wanted, end = deque(rows), 0
    for path in paths:
        with _opened(path) as file:
            size = _slice_rows(file.metadata)
            for group in range(file.num_row_groups):
                start, end = end, end + file.metadata.row_group(group).num_rows
                if not wanted or wanted[0] >= end:
                    continue
                for batch in file.iter_batches(size, [group], use_threads=False):
                    while wanted and wanted[0] < start + len(batch):
                        row = wanted.popleft()
                        yield Slice(batch.slice(row - start, 1), images or path.parent, row)
                    start += len(batch)
                    if not wanted or wanted[0] >= end:
                        break


def _slice_rows(metadata: pq.FileMetaData) -> int:
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    return int(min(max(1, _SLICE_BYTES * metadata.num_rows // max(size, 1)), MOST_SLICE_ROWS))
