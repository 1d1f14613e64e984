"""Run a vision-language model over a Parquet dataset, fast and reproducibly.

Overrides are `key=value` strings as on the command line, lists of them, or mappings of keys to
Python values. A bad config, input or model raises `UsageError`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from mlx_batch.pipeline.errors import UsageError

if TYPE_CHECKING:  # The command's --help must not wait for these.
    from collections.abc import Iterable, Iterator

    import pyarrow as pa

    from mlx_batch.jobs.compose import Overrides
    from mlx_batch.pipeline.run.local import Run

__all__ = ["UsageError", "run", "stream"]


def run(
    *overrides: Overrides, config_dir: str | None = None, config_name: str | None = None
) -> Run:
    """Do what `mlx-batch run` does. The result has `path`, `metrics` and `table()`."""
    from mlx_batch.jobs import compose, execute

    return execute.run(compose.compose(*overrides, config_dir=config_dir, config_name=config_name))


def stream(
    batches: Iterable[pa.RecordBatch] | pa.Table | pa.RecordBatch,
    *overrides: Overrides,
    config_dir: str | None = None,
    config_name: str | None = None,
) -> Iterator[pa.RecordBatch]:
    """Map each batch of input rows to a batch of their results, in order. Writes no files."""
    from mlx_batch.jobs import compose, execute

    composed = compose.compose(*overrides, config_dir=config_dir, config_name=config_name)
    return execute.stream(composed, batches)
