"""The files of a folder or of a Hub repository, whose large files are fetched when asked for."""

import glob
import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from http import HTTPStatus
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

    def read(self, path: Path, start: int, count: int) -> tuple[bytes, int]:
        """As `read_local`, for a file that need not have been downloaded."""
        if self.repository and not path.exists():
            name = path.relative_to(self.folder).as_posix()
            if found := _read_range(self.repository, self.folder.name, name, start, count):
                return found
            self.fetch([name])
        return read_local(path, start, count)


def read_local(path: Path, start: int, count: int) -> tuple[bytes, int]:
    """Up to `count` bytes, and the file's size. Not mapped: a mapping counts as our memory."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(start)
        return file.read(min(count, size)), size


def _read_range(
    repository: str, commit: str, name: str, start: int, count: int
) -> tuple[bytes, int] | None:
    """None if the server will not give a range. A download then says what is wrong, if anything."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils._headers import build_hf_headers

    url, wanted = (
        hf_hub_url(repository, name, revision=commit),
        f"bytes={start}-{start + count - 1}",
    )
    headers = build_hf_headers() | {"Range": wanted, "Accept-Encoding": "identity"}
    with (
        suppress(Exception),
        get_session().stream("GET", url, headers=headers, timeout=60) as reply,
    ):
        if reply.status_code == HTTPStatus.PARTIAL_CONTENT:
            return reply.read(), int(reply.headers["Content-Range"].rpartition("/")[2])
    return None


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
