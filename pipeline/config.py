"""The checked, frozen form of a config. The defaults, and what each key means, are in `conf/`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from mlx_batch.pipeline.errors import UsageError, suggestion

# Each sampler stage, in llama.cpp's order, with its parameters.
STAGE_PARAMETERS = {
    "penalties": ("repeat_last_n", "repeat_penalty", "frequency_penalty", "presence_penalty"),
    "dry": (
        "dry_multiplier",
        "dry_base",
        "dry_allowed_length",
        "dry_penalty_last_n",
        "dry_sequence_breakers",
    ),
    "top_n_sigma": ("top_n_sigma",),
    "top_k": ("top_k",),
    "tfs_z": ("tfs_z",),
    "typ_p": ("typical_p",),
    "top_p": ("top_p",),
    "min_p": ("min_p",),
    "xtc": ("xtc_probability", "xtc_threshold"),
    "temperature": ("temperature",),
}
_STAGE_ALIASES = {
    "topk": "top_k",
    "tfs": "tfs_z",
    "typ": "typ_p",
    "typical": "typ_p",
    "typical_p": "typ_p",
    "nucleus": "top_p",
    "temp": "temperature",
}


def _as_list(value: Any) -> Any:
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


def _stage_names(chain: tuple[str, ...]) -> tuple[str, ...]:
    names = [name.strip().replace("-", "_") for part in chain for name in part.split(";")]
    stages = tuple(_STAGE_ALIASES.get(name, name) for name in names if name)
    for stage in stages:
        if stage not in STAGE_PARAMETERS:
            raise ValueError(f"there is no stage '{stage}'. {suggestion(stage, STAGE_PARAMETERS)}")
    return stages


Integer = Annotated[int, Field(strict=True)]  # Strict, or `true` would pass as 1.
Count = Annotated[Integer, Field(ge=0)]
Positive = Annotated[Integer, Field(gt=0)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class JobConfig(Section):
    name: Literal["caption", "generate"]
    prompt: str


class ModelConfig(Section):
    path: Text
    revision: Text | None
    precision: Literal["auto", "float32"]
    chat_template: Text | None


class InputConfig(Section):
    path: Texts
    image: Text | None
    id: Text | None
    limit: Count | None


class PromptConfig(Section):
    text: str | None
    file: Text | None
    system: str | None


class ImageConfig(Section):
    longest_edge: Positive | None


class EngineConfig(Section):
    n_ctx: Count
    n_batch: Positive
    n_ubatch: Positive
    n_parallel: Positive | None
    device: Literal["auto", "gpu", "cpu"]
    kernels: Literal["auto", "mlx"]
    threads: Annotated[Positive, Field(le=1024)] | None
    share: bool


class SamplerConfig(Section):
    chain: Annotated[Texts, AfterValidator(_stage_names)]
    seed: Integer
    min_keep: Count
    repeat_last_n: Annotated[Integer, Field(ge=-1)]
    repeat_penalty: Annotated[Number, Field(gt=0)]
    frequency_penalty: Number
    presence_penalty: Number
    dry_multiplier: Annotated[Number, Field(ge=0)]
    dry_base: Annotated[Number, Field(ge=1)]
    dry_allowed_length: Positive
    dry_penalty_last_n: Annotated[Integer, Field(ge=-1)]
    dry_sequence_breakers: Texts
    top_n_sigma: Number
    top_k: Integer
    tfs_z: Fraction
    typical_p: Fraction
    top_p: Fraction
    min_p: Fraction
    xtc_probability: Fraction
    xtc_threshold: Fraction
    temperature: Annotated[Number, Field(ge=0)]


class GenerationConfig(Section):
    max_tokens: Positive
    stop: Texts
    ignore_eos: bool
    logprobs: bool


class OutputConfig(Section):
    path: Text | None
    retry_errors: bool


class Config(Section):
    job: JobConfig
    model: ModelConfig
    input: InputConfig
    prompt: PromptConfig
    image: ImageConfig
    engine: EngineConfig
    sampler: SamplerConfig
    generation: GenerationConfig
    output: OutputConfig


def config_keys() -> Iterator[str]:
    for section, field in Config.model_fields.items():
        assert field.annotation is not None
        yield from (f"{section}.{key}" for key in field.annotation.model_fields)


def unknown_key(key: str) -> UsageError:
    keys = list(config_keys())
    # A right name in the wrong section, or in none, is the commonest slip.
    moved = [known for known in keys if known.split(".")[1] == key.split(".")[-1]]
    hint = (
        f"Did you mean '{moved[0]}'?"
        if len(moved) == 1
        else suggestion(key, [*keys, *Config.model_fields, "experiment"])
    )
    return UsageError(f"Unknown key '{key}'. {hint}")


def check_config(values: Mapping[str, Any]) -> Config:
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"][:2]))
        if fault["type"] == "extra_forbidden":
            raise unknown_key(key) from None
        if fault["type"] == "missing":
            raise UsageError(f"The config has no value for {key}.") from None
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        stop = "" if reason.endswith((".", "?")) else "."
        raise UsageError(f"Bad value {fault['input']!r} for {key}: {reason}{stop}") from None
    if config.prompt.text is not None and config.prompt.file is not None:
        raise UsageError("prompt.text and prompt.file are both set. Set one of them to null.")
    return config
