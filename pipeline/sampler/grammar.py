"""Keeps answers within a JSON schema, through llguidance."""

import json
from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from mlx_batch.mlx_kernels.ops import Array, HostArray, Ops
from mlx_batch.pipeline.checkpoint.tokenizer import Tokenizer
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.text import read_text

# Between two tokens of JSON: a space, or one line's break and its indent. So none can stall there.
_WHITE_SPACE = r"\x20|\x0A[\x20\x09]{0,16}"
_BANS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)
_vocabularies = WeakKeyDictionary[Tokenizer, dict[frozenset[int], Any]]()


def read_schema(given: str | dict[str, Any]) -> dict[str, Any]:
    """From a mapping, JSON text, or the path of a JSON file."""
    if isinstance(given, dict):
        return given
    key, inline = "generation.json_schema", given.lstrip().startswith("{")
    try:
        schema = json.loads(given if inline else read_text(given, key))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{key}: {'it' if inline else given} is not JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise UsageError(f"{key}: {given} does not hold a JSON object.")
    return schema


class Cursor:
    """One answer's place in the schema."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def allowed(self) -> HostArray:
        """A bit for each token."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8)

    def advance(self, token: int) -> str | None:
        """Returns the reason, if the answer cannot go on."""
        self._matcher.consume_token(token)
        return self._matcher.get_error().partition("\n")[0] or None

    @property
    def complete(self) -> bool:
        return bool(self._matcher.is_stopped())


def _vocabulary(tokenizer: Tokenizer, ends: frozenset[int]) -> Any:
    """A large one takes seconds to build, so a sweep's configs share it."""
    from llguidance import LLTokenizer

    if ends not in (built := _vocabularies.setdefault(tokenizer, {})):
        built[ends] = LLTokenizer(tokenizer.as_json(), tokenizer.size, sorted(ends) or None)
    return built[ends]


class Grammar:
    def __init__(self, schema: dict[str, Any], tokenizer: Tokenizer, ends: Collection[int]) -> None:
        from llguidance import LLMatcher  # Most runs have no use for it.

        self.schema = schema
        try:
            vocabulary = _vocabulary(tokenizer, frozenset(ends))
            source = LLMatcher.grammar_from_json_schema(
                json.dumps(schema), overrides={"whitespace_pattern": _WHITE_SPACE, "lenient": False}
            )
        except ValueError as error:
            raise UsageError(f"generation.json_schema cannot be used: {error}") from None
        self._start = LLMatcher(vocabulary, source, log_level=0)
        if reason := self._start.get_error().partition("\n")[0]:
            raise UsageError(f"generation.json_schema cannot be used: {reason}")

    def start(self) -> Cursor:
        return Cursor(self._start.deep_copy())


def restricted(ops: Ops, logits: Array, allowed: Sequence[HostArray | None]) -> Array:
    """allowed: each row's bits, or None if it may have any token."""
    rows, width = logits.shape
    bits = np.full((rows, -(-width // 8)), 255, np.uint8)
    for row, own in zip(bits, allowed, strict=True):
        if own is not None:
            row[: len(own)], row[len(own) :] = own[: len(row)], 0
    # A look-up for each byte: less to copy to a GPU, and no branch to mispredict on a CPU.
    bans = ops.xp.take(ops.array(_BANS), ops.array(bits), axis=0)
    return logits + bans.reshape(rows, -1)[:, :width]
