"""CSV and JSON Lines input. Each file is checked whole at the start, and then read in slices."""

import csv
import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any, TextIO

import pyarrow as pa

from mlx_batch.pipeline.dataset.slices import MOST_SLICE_ROWS, Slice, Source, Wanted
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.storage import AnyPath

TEXT_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson"}
_SLICE_CHARACTERS, _MOST_LINE_CHARACTERS = 8 << 20, 512 << 20
_MISFITS = pa.ArrowException, OverflowError, TypeError
Record = dict[str, Any]


def open_text(paths: list[AnyPath], images: AnyPath | None) -> Source:
    kinds: dict[str, pa.DataType | None] = {}  # None for a column that no one type can hold.
    names: dict[AnyPath, dict[str, None]] = {}
    rows, digest = 0, hashlib.sha256()
    for path in paths:
        for records in _batches(path, names.setdefault(path, {})):
            rows += len(records)
            digest.update("".join(map(repr, records)).encode())  # However the file was saved.
            for name in names[path]:
                kinds[name] = _widened(kinds.get(name, pa.null()), [r.get(name) for r in records])
    schemas = {
        path: pa.schema({name: kinds.get(name, pa.null()) or pa.string() for name in own})
        for path, own in names.items()
    }
    read = partial(_read, schemas, images)
    return Source(
        {str(path): each for path, each in schemas.items()}, rows, digest.hexdigest(), read
    )


def _widened(kind: pa.DataType | None, values: list[Any]) -> pa.DataType | None:
    """Where some cells are lists, a single value stands for a list of one."""
    if kind is None:
        return None
    if pa.types.is_list(kind) or any(isinstance(value, list) for value in values):
        kind, values = kind if pa.types.is_list(kind) else pa.list_(kind), _as_lists(values)
    try:
        both = [pa.schema({"a": each}) for each in (kind, pa.array(values).type)]
        found = pa.unify_schemas(both, promote_options="permissive")[0].type
    except _MISFITS:
        return None
    return None if "struct<>" in str(found) else found  # Parquet cannot hold that.


def _as_lists(values: list[Any]) -> list[Any]:
    return [value if value is None or isinstance(value, list) else [value] for value in values]


def _read(
    schemas: dict[AnyPath, pa.Schema], images: AnyPath | None, wanted: Wanted
) -> Iterator[Slice]:
    start = 0
    for path, schema in schemas.items():
        for records in _batches(path, {}):
            if wanted.any_before(start + len(records)):
                columns = [_column([r.get(f.name) for r in records], f.type) for f in schema]
                batch = pa.record_batch(columns, schema)
                yield from wanted.take(Slice(batch, images or path.parent, start))
            if not wanted:
                return
            start += len(records)


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():  # In a column of mixed types, the others are kept as JSON.
        values = [
            v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False)
            for v in values
        ]
    return pa.array(_as_lists(values) if pa.types.is_list(kind) else values, kind)


def _batches(path: AnyPath, names: dict[str, None]) -> Iterator[list[Record]]:
    """names: gets the columns, as they are found."""
    with _lines(path) as lines:
        is_csv = path.suffix.lower() in (".csv", ".tsv")
        records = _csv_records(lines, names) if is_csv else _json_records(lines, names)
        while True:
            batch, limit = [], lines.characters + _SLICE_CHARACTERS
            for record in islice(records, MOST_SLICE_ROWS):
                batch.append(record)
                if lines.characters > limit:
                    break
            if not batch:
                return
            yield batch


class _Lines(Iterator[str]):
    def __init__(self, file: TextIO) -> None:
        self._file, self.number, self.characters = file, 0, 0

    def __next__(self) -> str:
        if not (line := self._file.readline(_MOST_LINE_CHARACTERS)):
            raise StopIteration
        self.number, self.characters = self.number + 1, self.characters + len(line)
        if len(line) == _MOST_LINE_CHARACTERS:
            raise ValueError(f"it is over the limit of {_MOST_LINE_CHARACTERS:,} characters")
        return line


@contextmanager
def _lines(path: AnyPath) -> Iterator[_Lines]:
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
            raw.seek(0)
            yield (lines := _Lines(io.TextIOWrapper(raw, encoding)))
    except UnicodeDecodeError:
        raise UsageError(f"input.path: {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise UsageError(
            f"input.path: cannot read line {lines.number} of {path}: {error}."
        ) from None
    except OSError as error:
        raise UsageError(f"input.path: cannot read {path}: {error}") from None


def _csv_records(lines: _Lines, names: dict[str, None]) -> Iterator[Record]:
    """Every cell is text, so that an id such as 007 stays as it is."""
    header = next((line for line in lines if line.strip(",;\t \n") and line[:4] != "sep="), "")
    # The header says what divides columns. If there is only one, nothing does.
    delimiter = max("\x1f,;\t", key=header.count)
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_LINE_CHARACTERS))
    spaced = f"{delimiter} " in header
    reader = csv.reader(
        chain([header], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    columns = [name.strip() for name in next(reader, [])]
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise ValueError(f"it has more than one column called '{repeated[0]}'")
    names.update(dict.fromkeys(filter(None, columns)))
    for cells in reader:
        if not any(map(str.strip, cells)):
            continue
        if any(cells[len(columns) :]) or (
            any(cells[len(names) :]) and not any(columns[len(names) :])
        ):
            raise ValueError(
                f"it has more cells than the header, which must be the first line. Text with a "
                f"'{delimiter}' needs quotes"
            )
        record: Record = dict.fromkeys(names, "") | {
            n: c for n, c in zip(columns, cells, strict=False) if n
        }
        yield record | {name: None for name in ("image", "images") if record.get(name) == ""}


def _json_records(lines: _Lines, names: dict[str, None]) -> Iterator[Record]:
    for line in filter(str.strip, lines):
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON: {error.msg}, at character {error.pos + 1}") from None
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
        if "\\ud" in line.lower():  # Scraped text can hold half an emoji, which Arrow cannot.
            text = json.dumps(record, ensure_ascii=False).encode("utf-16", "surrogatepass")
            record = json.loads(text.decode("utf-16", "replace"))
        names.update(dict.fromkeys(record))
        yield record
