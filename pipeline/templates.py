"""Sandboxed Jinja, for users' prompts and checkpoints' chat templates."""

from pathlib import Path

from jinja2 import Template, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mlx_batch.pipeline.errors import UsageError


def read_text(path: str, key: str) -> str:
    """The text of the file that a config key names, less the newline that editors end it with."""
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig").removesuffix("\n")
    except OSError as error:
        raise UsageError(f"{key}: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{key}: {path} is not UTF-8 text. Save it as UTF-8.") from None


def compile_template(sandbox: ImmutableSandboxedEnvironment, source: str, name: str) -> Template:
    try:
        return sandbox.from_string(source)
    except TemplateSyntaxError as error:
        raise UsageError(
            f"{name} is not a valid Jinja template: {error.message} (line {error.lineno})."
        ) from None
