"""Parquet input, read in small slices whatever the size of its row groups."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mlx_batch.pipeline.dataset.rows import Slice, Source
from mlx_batch.pipeline.errors import UsageError

PARQUET_SUFFIXES = {".parquet", ".pq"}
_SLICE_BYTES, _MOST_SLICE_ROWS = 8 << 20, 256


def open_parquet(paths: list[Path]) -> Source:
    """Read the footers alone."""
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
    return Source(schemas, rows, digest.hexdigest(), lambda: _slices(paths))


def _slices(paths: list[Path]) -> Iterator[Slice]:
    for path in paths:
        try:
            # Without these two settings, Arrow reads a column of a whole row group at once.
            with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                for batch in file.iter_batches(_slice_rows(file.metadata), use_threads=False):
                    yield Slice(batch, path.parent)
        except (OSError, pa.ArrowException) as error:
            raise OSError(f"Cannot read {path} to its end: {error}") from None


def _slice_rows(metadata: pq.FileMetaData) -> int:
    size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    return int(min(max(1, _SLICE_BYTES * metadata.num_rows // max(size, 1)), _MOST_SLICE_ROWS))
