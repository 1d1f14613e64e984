"""The files of a folder or of a Hub repository, whose large files are fetched when asked for."""

import glob
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from mlx_batch.pipeline.errors import UsageError


@dataclass(frozen=True, slots=True)
class Snapshot:
    folder: Path
    files: list[str]  # Relative paths, downloaded or not.
    repository: str | None = None

    @property
    def revision(self) -> str | None:
        return self.folder.name if self.repository else None

    def fetch(self, names: Sequence[str]) -> list[Path]:
        paths = [self.folder / name for name in names]
        if self.repository and not all(path.exists() for path in paths):
            _download(self.repository, self.revision, list(map(glob.escape, names)), quiet=False)
        return paths


def local_snapshot(folder: Path) -> Snapshot:
    return Snapshot(folder, sorted(path.name for path in folder.glob("[!.]*")))


def hub_snapshot(repository: str, revision: str | None, first: list[str]) -> Snapshot:
    """Fetch the `first` files and list the rest. Offline, both come from the cache."""
    # Slow to import, and local files have no use for it.
    from huggingface_hub import errors, get_cached_repo_tree

    folder = _download(repository, revision, first, quiet=True)
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    with suppress(errors.CachedRepoTreeNotFoundError):  # Other tools fill the cache without one.
        files = {file.path for file in get_cached_repo_tree(repository, revision=folder.name)}
    return Snapshot(folder, sorted(files), repository)


def _download(name: str, revision: str | None, patterns: list[str], *, quiet: bool) -> Path:
    """The snapshot's folder, which is named for its commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars

    hide_bars = quiet and not are_progress_bars_disabled()
    try:
        with disable_progress_bars() if hide_bars else nullcontext():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The Hub client and its HTTP library have no common base class.
        reason = " ".join(line for line in str(error).splitlines() if line)
        raise UsageError(
            f"model.path: {name} is not a folder, and cannot be had from the Hub: {reason}"
        ) from None
