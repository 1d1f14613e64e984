"""What each job asks of a row, and how it reads the answer. Its prompt is in `conf/job/`."""

from pathlib import Path

from mlx_batch.pipeline.config import Config
from mlx_batch.pipeline.dataset.rows import Source
from mlx_batch.pipeline.dataset.source import open_input
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.run.setup import Task

SAMPLE = Path(__file__).parent / "sample"
TASKS = {
    "caption": Task(needs_image=True, takes_messages=False, read_answer=str.strip),
    "generate": Task(needs_image=False, takes_messages=True, read_answer=str),
}


def job_input(config: Config) -> Source:
    prompt = config.prompt
    if not config.input.path and config.job.name == "generate" and not (prompt.text or prompt.file):
        raise UsageError(
            "job=generate needs input.path: Parquet with a 'prompt' or 'messages' column."
        )
    return open_input(config.input.path or [str(SAMPLE)])
