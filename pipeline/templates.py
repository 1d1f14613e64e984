"""Sandboxed Jinja, for users' prompts and checkpoints' chat templates."""

from jinja2 import Template, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mlx_batch.pipeline.errors import UsageError


def compile_template(sandbox: ImmutableSandboxedEnvironment, source: str, name: str) -> Template:
    try:
        template = sandbox.from_string(source)
    except TemplateSyntaxError as error:
        raise UsageError(
            f"{name} is not a valid Jinja template: {error.message} (line {error.lineno})."
        ) from None
    template.globals = dict(template.globals)  # Each rendering copies them; a ChainMap is slow.
    return template
