"""A checkpoint's chat template, run in a sandbox, and the tokens that end its turns."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mlx_batch.pipeline.checkpoint.files import Checkpoint
from mlx_batch.pipeline.checkpoint.tokenizer import Tokenizer
from mlx_batch.pipeline.errors import RowError, UsageError
from mlx_batch.pipeline.templates import compile_template, read_template


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    parts: tuple[str | None, ...]  # Text, or None in the place of an image.


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, *, takes_parts: bool) -> None:
        """takes_parts: content is a list of parts, as vision models' templates want it."""
        self.source, self._tokenizer, self._takes_parts = source, tokenizer, takes_parts
        # The settings that transformers renders with. There is no `strftime_now`: an answer must
        # not depend on the day, and templates that print a date fall back to a fixed one.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals["raise_exception"] = _raise
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False, **how}
        )
        self._template = compile_template(sandbox, source, "The model's chat template")

    def render(self, messages: Sequence[Message], *, open_turn: bool = True) -> str:
        """The prompt, with the messages' own text escaped for the tokenizer."""
        chat = [{"role": each.role, "content": self._content(each)} for each in messages]
        try:
            return self._template.render(
                messages=chat, add_generation_prompt=open_turn, **self._tokenizer.named
            )
        except Exception as error:  # A template can raise whatever its expressions do.
            raise RowError(f"The model's chat template refused the prompt: {error}") from None

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        escape = self._tokenizer.escape
        if not self._takes_parts:
            return escape("".join(part or "" for part in message.parts))
        return [
            {"type": "image"} if part is None else {"type": "text", "text": escape(part)}
            for part in message.parts
        ]

    def end_of_turn(self) -> int | None:
        """The control token with which the template closes an answer."""
        answer = "An answer"
        turns = [Message("user", ("A question",)), Message("assistant", (answer,))]
        _, found, closing = self.render(turns, open_turn=False).rpartition(answer)
        ids = self._tokenizer.encode(closing) if found else []
        return next((index for index in ids if index in self._tokenizer.control_ids), None)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def template_source(checkpoint: Checkpoint, override: str | None) -> str:
    if override:
        return read_template(override, "model.chat_template")
    source = checkpoint.text("chat_template.jinja")
    for file in "chat_template.json", "processor_config.json", "tokenizer_config.json":
        source = source or checkpoint.json(file).get("chat_template")
    if isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    if not source:
        raise UsageError(
            f"{checkpoint.name} has no chat template. Use an instruction-tuned model, or set "
            "model.chat_template to a Jinja file."
        )
    return source


def stop_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, chat: ChatTemplate) -> frozenset[int]:
    """The tokens that end an answer. The declared ones often leave out the end of a turn."""
    config = checkpoint.json("config.json")
    declared = (
        _eos_ids(checkpoint.json("generation_config.json"))
        or _eos_ids(config)
        or _eos_ids(config.get("text_config") or {})
    )
    others = [tokenizer.token_id(tokenizer.named.get("eos_token", "")), chat.end_of_turn()]
    return frozenset(declared + [index for index in others if index is not None])


def _eos_ids(settings: Mapping[str, Any]) -> list[int]:
    ids = settings.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or [])
