"""What the rest of the pipeline needs from a model's files, whatever their format."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlx_batch.mlx_kernels.quantised import Format
from mlx_batch.pipeline.checkpoint.tokenizer import Tokenizer
from mlx_batch.pipeline.checkpoint.weights import Weights


class Checkpoint(ABC):
    name: str  # For messages.
    revision: str | None  # The Hub commit; None for local files.
    config: dict[str, Any]  # As in transformers' config.json.
    processor: dict[str, Any]  # As in its preprocessor_config.json.

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def chat_template(self) -> tuple[str | None, str | None]:
        """The template, if there is one, and a warning if it is not the checkpoint's own."""

    @abstractmethod
    def end_ids(self) -> list[int]:
        """The tokens that the files say end an answer."""

    @abstractmethod
    def weights(self) -> Weights:
        """This may download them. It reads their headers alone."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the model, without reading its weights."""

    def download(self) -> None:  # noqa: B027
        """Fetch whatever `weights` has left on the Hub."""

    def has_headers(self) -> bool:
        """Whether `weights` can answer without a download."""
        return True

    def promised_format(self) -> Format | None:
        """How the config says that weights are stored, for sizing before they are downloaded."""
        return None

    def why_no_images(self) -> str | None:
        """What to tell someone who gives images to a text model, if a file is all that it lacks."""
        return None


def file_stamps(paths: Iterable[Path], *texts: str | None) -> str:
    digest = hashlib.sha256(repr(texts).encode())
    for path in paths:
        content = path.resolve()
        if content.parent.name == "blobs":  # The Hub's cache names a file by its hash.
            digest.update(content.name.encode())
        else:  # A fine-tuned model has the sizes and headers of its base, so the time must count.
            digest.update(f"{path.stat().st_size} {path.stat().st_mtime_ns} ".encode())
    return digest.hexdigest()
