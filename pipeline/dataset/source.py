"""Finds the input that `input.path` names, and opens it."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from mlx_batch.pipeline.dataset.coco import open_coco
from mlx_batch.pipeline.dataset.folder import IMAGE_SUFFIXES, open_images
from mlx_batch.pipeline.dataset.parquet import PARQUET_SUFFIXES, open_parquet
from mlx_batch.pipeline.dataset.patterns import matches, nothing_at
from mlx_batch.pipeline.dataset.slices import Source
from mlx_batch.pipeline.dataset.text import TEXT_SUFFIXES, open_text
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.storage import AnyPath, RemotePath, locate

# A folder is read as the first of these that it holds.
_KINDS = {"Parquet": PARQUET_SUFFIXES, "images": IMAGE_SUFFIXES, "CSV or JSON Lines": TEXT_SUFFIXES}
Sizes = dict[AnyPath, int | None]  # Files in order, each with its size if a listing gave that.


def open_input(patterns: Sequence[str], image_folder: str | None = None) -> Source:
    """Open files, folders and globs. A file that is named twice is read once."""
    base = locate(image_folder) if image_folder else None
    if base and not base.is_dir():
        raise UsageError(f"input.image_folder: there is no folder {base}.")
    base = base.absolute() if isinstance(base, Path) else base
    by_kind: dict[str, Sizes] = {}
    roots: list[AnyPath] = []
    for pattern in patterns:
        own_roots, files, outright = _listed(pattern, "input.path")
        roots += own_roots
        for kind, suffixes in _KINDS.items():
            if found := {f: size for f, size in files.items() if f.suffix.lower() in suffixes}:
                by_kind.setdefault(kind, {}).update(found)
                break
        else:
            if not outright:
                raise UsageError(f"input.path: {roots[-1]} holds no {', '.join(_KINDS)} files.")
            is_json = all(file.suffix.lower() == ".json" for file in files)
            by_kind.setdefault("COCO JSON" if is_json else "Parquet", {}).update(files)
    if len(by_kind) > 1:
        raise UsageError(f"input.path names both {' and '.join(by_kind)}. Give one kind.")
    [(kind, files)] = by_kind.items()
    if kind == "images":
        return open_images(files, roots)
    opener = {"Parquet": open_parquet, "COCO JSON": open_coco}.get(kind, open_text)
    return opener(list(files), base)


def parquet_files(pattern: str) -> list[AnyPath]:
    roots, files, outright = _listed(pattern, "PATH")
    if not (found := [f for f in files if outright or f.suffix.lower() in PARQUET_SUFFIXES]):
        raise UsageError(f"{roots[0]} holds no Parquet files.")
    return found


def _listed(pattern: str, key: str) -> tuple[list[AnyPath], Sizes, bool]:
    """The folders that hold the files, the files, and whether the pattern named no folder."""
    path = locate(pattern)
    try:
        roots, files = _remote(path) if isinstance(path, RemotePath) else _local(path)
    except OSError as error:
        raise UsageError(f"{key}: cannot list {path}: {error}") from None
    if not roots:
        raise nothing_at(pattern, key)
    return (
        roots,
        files,
        bool(files) and all(file.suffix == path.suffix for file in files) and not path.is_dir(),
    )


def _local(path: Path) -> tuple[list[AnyPath], Sizes]:
    found = sorted(Path(os.path.abspath(name)) for name in matches(path))  # noqa: PTH100 (Keeps links.)
    files = (file for each in found for file in (_walk(each) if each.is_dir() else [each]))
    return [each if each.is_dir() else each.parent for each in found], dict.fromkeys(files)


def _walk(root: Path) -> list[Path]:
    """The files below a folder in a stable order, less hidden ones and those of runs."""

    def refuse(error: OSError) -> None:
        raise error

    found, seen = [], set()
    for name, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(name)
        is_run = "sweep.parquet" in files or ("run.json" in files and "results" in folders)
        if is_run and folder == root:
            folders[:] = [child for child in folders if child != "results"]
        elif is_run or folder.resolve() in seen:  # Links can form a loop.
            folders.clear()
            continue
        seen.add(folder.resolve())
        folders[:] = sorted(c for c in folders if not c.startswith(".") and c != "__MACOSX")
        found += [folder / file for file in sorted(files) if not file.startswith(".")]
    return sorted(found, key=str)


def _remote(path: RemotePath) -> tuple[list[AnyPath], Sizes]:
    from fsspec.utils import glob_translate

    root = path
    while glob.has_magic(str(root.key)):
        root = root.parent
    if not root.is_dir():
        return (
            ([root.parent], {root: root.info().size})
            if root == path and root.exists()
            else ([], {})
        )
    listed, depth = root.files(recursive=True), len(root.key.parts)
    runs = {file.key.parent for file in listed if file.name in ("run.json", "sweep.parquet")}
    wanted = re.compile("" if root == path else glob_translate(str(path.key)))
    files: Sizes = {
        file: listed[file].size
        for file in sorted(listed, key=str)
        if wanted.match(str(file.key))
        and not any(part.startswith(".") for part in file.key.parts[depth:])
        and not runs & set(file.key.parents)
    }
    return [root] if files or root == path else [], files
