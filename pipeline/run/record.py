"""`run.json`: what a run was, and the identity that decides whose rows a folder may hold."""

import hashlib
import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from mlx_batch.pipeline.dataset.rows import Source
from mlx_batch.pipeline.run.setup import Setup

FORMAT_VERSION = 1
_PACKAGES = ("mlx-batch", "mlx", "numba", "numpy", "pillow", "pyarrow", "tokenizers")


def make_record(setup: Setup, source: Source, warnings: Sequence[str]) -> dict[str, Any]:
    config, device = setup.config.model_dump(mode="json"), setup.device
    config["job"] = setup.task.job.model_dump(mode="json")
    model_hash, columns = setup.checkpoint.fingerprint(), setup.reader.columns
    schema = setup.grammar and json.dumps(setup.grammar.schema)  # Its keys' order matters.
    # All that can change a stored row. Batch settings and input.limit cannot.
    identity = {
        "job": setup.task.identity,
        "model": {"hash": model_hash, "chat_template": _hash(setup.tokeniser.chat.source)},
        "input": {
            "hash": source.fingerprint,
            "image": columns.image,
            "id": columns.id,
            "messages": columns.messages,
        },
        "prompt": {
            "text": setup.reader.prompt.text,
            "system": setup.reader.prompt.system,
            "thinking": setup.config.prompt.thinking,
        },
        "image": setup.image.model_dump(),
        "sampler": config["sampler"],
        "generation": config["generation"] | {"json_schema": schema},
        "engine": {
            "n_ctx": setup.n_ctx,
            "device": device.name if device.kind == "gpu" else "cpu",
            "kernels": device.kernels,
            "arithmetic": device.arithmetic,
            "exact_weights": device.exact,
        },
    }
    return {
        "format_version": FORMAT_VERSION,
        "id": _hash(json.dumps(identity, sort_keys=True)),
        "identity": identity,
        "config": config,
        "model": {
            "path": setup.checkpoint.name,
            "revision": setup.checkpoint.revision,
            "hash": model_hash,
        },
        "input": {"rows": source.rows, "hash": source.fingerprint},
        "working_folder": str(Path.cwd()),  # The config's relative paths start here.
        "engine": setup.in_force(),
        "device": {"kind": device.kind, "name": device.name, "platform": platform.platform()},
        "versions": {"python": platform.python_version(), **dict(_versions())},
        "warnings": [*warnings, *setup.warnings],
    }


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield f"{key} was {old!r} and is now {new!r}"


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _versions() -> Iterator[tuple[str, str]]:
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):  # macOS has no Numba.
            yield package, version(package)
