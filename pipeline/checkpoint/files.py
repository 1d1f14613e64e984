"""Finds a checkpoint in a folder or on the Hub. Its weights are fetched only when asked for."""

import hashlib
import json
import re
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_batch.pipeline.config import ModelConfig
from mlx_batch.pipeline.errors import UsageError

_SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "model.safetensors.index.json",
]
_WEIGHT_FILES = "model*.safetensors"


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str  # As the user gave it.
    folder: Path
    revision: str | None  # The Hub commit; None for a folder.

    def text(self, file: str) -> str | None:
        try:
            return (self.folder / file).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"Cannot read {self.folder / file}: {error}") from None

    def json(self, file: str) -> dict[str, Any]:
        """A settings file; empty if there is none."""
        try:
            settings = json.loads(self.text(file) or "{}")
        except json.JSONDecodeError as error:
            raise UsageError(f"{self.folder / file} is not valid JSON: {error}.") from None
        if not isinstance(settings, dict):
            raise UsageError(f"{self.folder / file} does not hold a JSON object.")
        return settings

    def weight_files(self) -> list[Path]:
        index = self.json("model.safetensors.index.json").get("weight_map")
        names = index.values() if index else ["model.safetensors"]
        listed = sorted({self.folder / Path(name).name for name in names})
        if self.revision and not all(path.exists() for path in listed):
            _download(self.name, self.revision, [_WEIGHT_FILES], quiet=False)
        if all(path.exists() for path in listed):  # Published indexes can be stale.
            return listed
        if found := sorted(self.folder.glob("[!.]*.safetensors")):
            return found
        raise UsageError(f"model.path: {self.name} has no .safetensors files.")

    def fingerprint(self) -> str:
        """Changes with the model, without reading its weights."""
        if self.revision:
            return self.revision
        digest = hashlib.sha256()
        for file in _SETTINGS_FILES:
            digest.update(f"{file}\0{self.text(file)}\0".encode())
        for path in self.weight_files():
            # A fine-tuned model has the sizes and headers of its base, so the time must count.
            digest.update(f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}".encode())
        return digest.hexdigest()


def find_checkpoint(config: ModelConfig) -> Checkpoint:
    path = Path(config.path).expanduser()
    if path.is_dir():
        checkpoint = Checkpoint(config.path, path, None)
    elif path.exists():
        raise UsageError(
            f"model.path: {path} is a file. Give a Hub name, or a folder with config.json and "
            ".safetensors files."
        )
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", config.path) and path.suffix != ".gguf":
        folder = _download(config.path, config.revision, _SETTINGS_FILES, quiet=True)
        checkpoint = Checkpoint(config.path, folder, folder.name)
    else:
        raise UsageError(f"model.path: {config.path} is neither a folder nor a Hub name.")
    if not checkpoint.json("config.json"):
        raise UsageError(f"model.path: {config.path} has no config.json.")
    return checkpoint


def _download(name: str, revision: str | None, patterns: list[str], *, quiet: bool) -> Path:
    """The snapshot's folder, which is named for its commit. Offline, it comes from the cache."""
    # Slow to import, and a folder has no use for it.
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
