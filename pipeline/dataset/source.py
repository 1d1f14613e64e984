"""Finds the input that `input.path` names, and opens it."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from mlx_batch.pipeline.dataset.coco import open_coco
from mlx_batch.pipeline.dataset.folder import IMAGE_SUFFIXES, open_images
from mlx_batch.pipeline.dataset.parquet import PARQUET_SUFFIXES, open_parquet
from mlx_batch.pipeline.dataset.rows import Source
from mlx_batch.pipeline.errors import UsageError


def open_input(paths: Sequence[str], image_folder: str | None = None) -> Source:
    """Open files, folders and globs. They hold Parquet files or, where there are none, images."""
    base = Path(image_folder).expanduser().absolute() if image_folder else None
    if base and not base.is_dir():
        raise UsageError(f"input.image_folder: there is no folder {image_folder}.")
    tables: dict[Path, None] = {}  # As ordered sets: a file that is named twice is read once.
    images: dict[Path, None] = {}
    roots = []
    for pattern in paths:
        matches = _matches(pattern)
        roots += [path if path.is_dir() else path.parent for path in matches]
        files = [file for path in matches for file in (_walk(path) if path.is_dir() else [path])]
        found = [file for file in files if file.suffix.lower() in PARQUET_SUFFIXES]
        pictures = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        if found:
            tables.update(dict.fromkeys(found))
        elif pictures:
            images.update(dict.fromkeys(pictures))
        elif len(matches) == 1 and matches[0].is_file():
            tables[matches[0]] = None  # Named outright, so its suffix need not say what it is.
        else:
            raise UsageError(f"input.path: {pattern} holds no Parquet files and no images.")
    if tables and images:
        raise UsageError("input.path names both Parquet files and images. Give one kind.")
    if tables and all(path.suffix.lower() == ".json" for path in tables):
        return open_coco(list(tables), base)
    if tables:
        return open_parquet(list(tables), base)
    return open_images(list(images), Path(os.path.commonpath(roots)))


def parquet_files(pattern: str) -> list[Path]:
    files = []
    for path in _matches(pattern, "PATH"):
        inside = (
            [f for f in _walk(path) if f.suffix.lower() in PARQUET_SUFFIXES]
            if path.is_dir()
            else [path]
        )
        files += inside
    if not files:
        raise UsageError(f"{pattern} holds no Parquet files.")
    return files


def _matches(pattern: str, key: str = "input.path") -> list[Path]:
    path = Path(pattern).expanduser()
    # A name that exists is not a glob, even if it has brackets in it.
    names = [str(path)] if os.path.exists(path) else glob.glob(str(path), recursive=True)  # noqa: PTH110, PTH207
    if not names:
        raise UsageError(f"{key}: there is no file or folder {pattern}.")
    return sorted(Path(os.path.abspath(name)) for name in names)  # noqa: PTH100 (Keeps link names.)


def _walk(root: Path) -> list[Path]:
    """The files below a folder in a stable order, less hidden ones and those of run folders."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"input.path: cannot list {error.filename}: {error.strerror}.")

    found, seen = [], set()
    for name, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(name)
        is_run = folder != root and "run.json" in files and "results" in folders
        if is_run or folder.resolve() in seen:  # Links can form a loop.
            folders.clear()
            continue
        seen.add(folder.resolve())
        folders[:] = sorted(child for child in folders if not child.startswith("."))
        found += [folder / file for file in sorted(files) if not file.startswith(".")]
    return sorted(found, key=str)
