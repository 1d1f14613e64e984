"""Image files, presented as a table of `id` (the relative path) and `image` (the whole path)."""

import hashlib
import os
from pathlib import Path

import pyarrow as pa

from mlx_batch.pipeline.dataset.rows import Source, source_of
from mlx_batch.pipeline.errors import UsageError

# Formats that Pillow may not read are listed too, so that they get an error row, not silence.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".jxl"),
}
_SCHEMA = pa.schema({"id": pa.string(), "image": pa.string()})


def open_images(paths: list[Path], root: Path) -> Source:
    ids = [path.relative_to(root).as_posix() for path in paths]
    digest = hashlib.sha256()
    for name, path in zip(ids, paths, strict=True):
        try:
            digest.update(f"{name}\0{path.stat().st_size if path.exists() else -1}\0".encode())
        except UnicodeEncodeError:
            raise UsageError(f"The name {os.fsencode(path)!r} is not UTF-8. Rename it.") from None

    table = pa.table([ids, list(map(str, paths))], schema=_SCHEMA)
    return source_of(table, str(root), digest.hexdigest(), root)
