"""The `mlx-batch` command. Imports wait until needed, so that help and errors are quick."""

import argparse
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from mlx_batch.pipeline.errors import UsageError

_GROUPS = "job", "model", "sampler", "+experiment"
_EXAMPLES = """\
examples:
  mlx-batch run                                     caption the bundled sample
  mlx-batch run input.path=photos/                  caption a folder of images
  mlx-batch run input.path=data.parquet "prompt.text=Is there a {{ animal }}?"
  mlx-batch run job=generate input.path=prompts.parquet sampler=llama_cpp
  mlx-batch run model.path=model.gguf model.mmproj=mmproj.gguf
  mlx-batch plan input.path=data.parquet            check a job without running it
  mlx-batch run --cfg job                           list every key and its value

config groups:
{groups}

exit status:
  0 done; 3 done, and some rows failed; 2 bad config or input; 1 anything else
"""


def _options(group: str) -> str:
    folder = Path(__file__).parents[1] / "conf" / group.lstrip("+")
    names = ", ".join(sorted(path.stem for path in folder.glob("*.yaml")))
    return textwrap.fill(f"{group}: {names}", 80, initial_indent="  ", subsequent_indent="    ")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlx-batch",
        description="Run a vision-language model over a Parquet dataset or a folder of images.",
        epilog=_EXAMPLES.replace("{groups}", "\n".join(map(_options, _GROUPS))),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", choices=["run", "plan"], help="run a job, or show what a run would do")
    add("overrides", nargs="*", default=[], metavar="key=value", help="changes to the config")
    add("--config-dir", "-cd", metavar="DIR", help="another folder of configs and groups")
    add("--config-name", "-cn", metavar="NAME", help="the config file to start from")
    add("--cfg", "-c", choices=["job"], help="print the config and exit")
    add("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; --cfg always does.
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _dispatch(arguments)
    except UsageError as error:
        return _fail(2, f"Error: {error}")
    except OSError as error:
        return _fail(1, f"Error: {error}")
    except KeyboardInterrupt:
        return _fail(1, "Stopped. Finished rows are saved, and the same command goes on from them.")
    finally:
        signal.signal(signal.SIGTERM, previous)


def _fail(status: int, message: str) -> int:
    print(message, file=sys.stderr)
    return status


def _dispatch(arguments: argparse.Namespace) -> int:
    from mlx_batch.jobs.compose import compose

    composed = compose(
        arguments.overrides, config_dir=arguments.config_dir, config_name=arguments.config_name
    )
    if arguments.cfg:
        print(composed.as_yaml(), end="")
        return 0
    if arguments.command == "plan":
        from mlx_batch.jobs.plan import plan

        print(plan(composed))
        return 0

    from mlx_batch.jobs import display, execute

    run = execute.run(composed)
    display.show_summary(run)
    return 3 if run.metrics["errors"] else 0
