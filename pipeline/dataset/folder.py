"""Image files, presented as a table of `id` (the relative path) and `image` (the whole path)."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from mlx_batch.pipeline.dataset.rows import Slice, Source
from mlx_batch.pipeline.errors import UsageError

# Formats that Pillow may not read are listed too, so that they get an error row, not silence.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".jxl"),
}
_SCHEMA = pa.schema({"id": pa.string(), "image": pa.string()})
_SLICE_ROWS = 256


def open_images(paths: list[Path], root: Path) -> Source:
    ids = [path.relative_to(root).as_posix() for path in paths]
    digest = hashlib.sha256()
    for name, path in zip(ids, paths, strict=True):
        try:
            digest.update(f"{name}\0{path.stat().st_size if path.exists() else -1}\0".encode())
        except UnicodeEncodeError:
            raise UsageError(f"The name {os.fsencode(path)!r} is not UTF-8. Rename it.") from None

    def slices() -> Iterator[Slice]:
        for start in range(0, len(ids), _SLICE_ROWS):
            part = slice(start, start + _SLICE_ROWS)
            yield Slice(pa.record_batch([ids[part], list(map(str, paths[part]))], _SCHEMA), root)

    return Source({str(root): _SCHEMA}, len(ids), digest.hexdigest(), slices)
