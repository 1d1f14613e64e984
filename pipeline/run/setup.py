"""Everything that can be checked and worked out before the weights load."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mlx_batch.mlx_kernels.ops import PAGE_TOKENS
from mlx_batch.pipeline.checkpoint.chat import ChatTemplate, stop_ids, template_source
from mlx_batch.pipeline.checkpoint.files import find_checkpoint
from mlx_batch.pipeline.checkpoint.tokenizer import load_tokenizer
from mlx_batch.pipeline.checkpoint.weights import Weights
from mlx_batch.pipeline.config import Config
from mlx_batch.pipeline.dataset.rows import NO_COLUMN, Columns
from mlx_batch.pipeline.engine.engine import Engine
from mlx_batch.pipeline.engine.pages import pages_for
from mlx_batch.pipeline.engine.scheduler import Limits
from mlx_batch.pipeline.engine.stopping import Stopper
from mlx_batch.pipeline.errors import RowError, UsageError
from mlx_batch.pipeline.models.architecture import Encoder
from mlx_batch.pipeline.models.decoder import Decoder
from mlx_batch.pipeline.models.families import describe
from mlx_batch.pipeline.preprocess.prompt import PromptTemplate
from mlx_batch.pipeline.preprocess.tokenise import PromptTokeniser
from mlx_batch.pipeline.run.device import choose_device

_CACHE_SHARE = 0.6  # Of the memory that the weights leave. The rest is for activations and images.
_TYPICAL_ROW_TOKENS = 1024
# On a CPU, encoding an image takes far longer than decoding its answer. More rows in flight would
# gain almost nothing, and would hold every answer back until all their images were encoded.
_MOST_PARALLEL, _MOST_PARALLEL_CPU_IMAGES = 64, 8


@dataclass(frozen=True, slots=True)
class Task:
    """What a job adds to its config."""

    needs_image: bool
    read_answer: Callable[[str], str]


class Setup:
    def __init__(self, config: Config, task: Task, schemas: Mapping[str, pa.Schema]) -> None:
        self.config, self.task = config, task
        self.prompt = PromptTemplate(config.prompt, config.job.prompt)
        self.columns = Columns(schemas, config.input, self.prompt.variables)
        if task.needs_image and not self.columns.image:
            raise UsageError(
                f"job={config.job.name} needs images. Set input.image to the column that has them, "
                f"out of: {', '.join(self.columns.names)}."
            )
        self.device = choose_device(config)
        self._read_model()
        self.n_ctx = config.engine.n_ctx or self.architecture.text.context_tokens
        if config.generation.max_tokens >= self.n_ctx:
            raise UsageError(
                f"generation.max_tokens={config.generation.max_tokens} leaves no room for a prompt "
                f"in engine.n_ctx={self.n_ctx}."
            )
        self._size_engine()

    def _read_model(self) -> None:
        model = self.config.model
        self.checkpoint = find_checkpoint(model)
        self.architecture = describe(self.checkpoint, self.config.image)
        vision = self.architecture.vision
        if self.columns.image and not vision:
            ignore = f", or set input.image={NO_COLUMN}" * (not self.task.needs_image)
            raise UsageError(
                f"The input has images in '{self.columns.image}', but {model.path} reads only "
                f"text. Choose a vision model{ignore}."
            )
        tokenizer = load_tokenizer(self.checkpoint)
        source = template_source(self.checkpoint, model.chat_template)
        chat = ChatTemplate(source, tokenizer, takes_parts=vision is not None)
        try:
            self.stopper = Stopper(tokenizer, stop_ids(self.checkpoint, tokenizer, chat))
        except RowError as error:
            raise UsageError(str(error)) from None
        processor = vision.processor if vision else None
        self.tokeniser = PromptTokeniser(
            chat, tokenizer, processor, self.architecture.text.vocab_size
        )

    def _size_engine(self) -> None:
        engine, device = self.config.engine, self.device
        self.weight_bytes = int(self.architecture.parameters * device.bytes_per_weight)
        values = self.architecture.text.cache_values_per_token
        self.page_bytes = PAGE_TOKENS * values * device.bytes_per_activation
        pages = int(_CACHE_SHARE * (device.free_bytes - self.weight_bytes)) // self.page_bytes
        if pages < 1:
            raise UsageError(
                f"The model needs {self.weight_bytes / 2**30:.1f} GiB in {device.arithmetic}, "
                f"but the {device.kind} has {device.free_bytes / 2**30:.1f} GiB free."
            )
        slow_images = device.kind == "cpu" and self.columns.image
        most = _MOST_PARALLEL_CPU_IMAGES if slow_images else _MOST_PARALLEL
        fitting = pages // pages_for(min(self.n_ctx, _TYPICAL_ROW_TOKENS))
        n_parallel = engine.n_parallel or max(1, min(most, fitting))
        pages = min(pages, n_parallel * pages_for(self.n_ctx))
        self.limits = Limits(engine.n_batch, engine.n_ubatch, n_parallel, pages, engine.share)

    def in_force(self) -> dict[str, Any]:
        """The engine's settings, with every automatic choice made."""
        limits, device = self.limits, self.device
        return {
            "n_ctx": self.n_ctx,
            "n_batch": limits.n_batch,
            "n_ubatch": limits.n_ubatch,
            "n_parallel": limits.n_parallel,
            "share": limits.share,
            "device": device.kind,
            "kernels": device.kernels,
            "arithmetic": device.arithmetic,
            "threads": device.threads,
            "cache_tokens": limits.pages * PAGE_TOKENS,
        }

    def load_model(self) -> tuple[Decoder, Encoder | None]:
        weights = Weights(self.checkpoint.weight_files())
        ops, vision = self.device.load_ops(), self.architecture.vision
        encoder = vision.load(ops, weights) if vision and self.columns.image else None
        return Decoder(ops, weights, self.architecture.text), encoder

    def load_engine(self) -> Engine:
        return Engine(*self.load_model(), self.stopper, self.limits)
