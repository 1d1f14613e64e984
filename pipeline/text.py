"""Reads the text files that a config names, however the user's editor has saved them."""

import io
import json
from pathlib import Path

from mlx_batch.pipeline.errors import UsageError


def read_text(path: str, key: str) -> str:
    """The text of the file that a config key names, less the newline that editors end it with."""
    try:
        data = Path(path).expanduser().read_bytes()
        return (
            io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().removesuffix("\n")
        )
    except OSError as error:
        raise UsageError(f"{key}: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{key}: {path} is not UTF-8 text. Save it as UTF-8.") from None
