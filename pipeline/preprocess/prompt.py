"""The user's prompt: a sandboxed template over a row's columns, which gives chat messages."""

from collections.abc import Mapping
from typing import Any

from jinja2 import StrictUndefined, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mlx_batch.pipeline.checkpoint.chat import Message
from mlx_batch.pipeline.config import PromptConfig
from mlx_batch.pipeline.errors import RowError
from mlx_batch.pipeline.templates import compile_template, read_template

IMAGE_MARKER = "<image>"
MOST_CHARACTERS = 4_000_000  # Past the longest context of any model; tokenising more is slow.


class PromptTemplate:
    def __init__(self, config: PromptConfig, default: str) -> None:
        if config.file:
            key, text = "prompt.file", read_template(config.file, "prompt.file")
        else:
            key, text = "prompt.text", default if config.text is None else config.text
        self.text, self.system = text, config.system

        sandbox = ImmutableSandboxedEnvironment(
            undefined=StrictUndefined, keep_trailing_newline=True, finalize=_printable
        )
        self._text = compile_template(sandbox, text, key)
        self._system = compile_template(sandbox, config.system or "", "prompt.system")
        self.variables = frozenset(
            name
            for source in (text, config.system or "")
            for name in meta.find_undeclared_variables(sandbox.parse(source))
        )

    def messages(self, values: Mapping[str, Any], images: int) -> list[Message]:
        try:
            text, system = self._text.render(values), self._system.render(values)
        except Exception as error:  # A template can raise whatever its expressions do.
            nulls = "".join(f" '{name}' is null." for name in values if values[name] is None)
            raise RowError(f"Cannot fill in the prompt: {error}.{nulls}") from None
        if len(text) + len(system) > MOST_CHARACTERS:
            raise RowError(f"The prompt is over the limit of {MOST_CHARACTERS:,} characters.")

        pieces = text.split(IMAGE_MARKER)
        if len(pieces) != images + 1:
            pieces = [""] * images + [text]
        parts = [part for piece in pieces for part in (None, piece)][1:]
        user = Message("user", tuple(part for part in parts if part != "") or ("",))
        return [Message("system", (system,)), user] if system else [user]


def _printable(value: Any) -> Any:
    if value is None:
        raise ValueError("it would print a null")  # Jinja would write the word "None".
    return value.decode() if isinstance(value, bytes) else value  # Some writers store text so.
