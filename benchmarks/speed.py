"""Times the standard workloads through the command, and then on OpenVINO, one after the other.

The first run installs OpenVINO into an environment of its own (several GB, as it needs PyTorch).
Run: python -m benchmarks.speed PHOTOS
"""

import argparse
import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from platformdirs import user_cache_path

from benchmarks.workloads import LONGEST_EDGE, MODEL, WORKLOADS, questions

HERE = Path(__file__).parent
PEER = user_cache_path("mlx-batch") / "openvino-peer"


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), cwd=HERE.parent, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def install_peer() -> None:
    requirements, installed = HERE / "openvino-requirements.txt", PEER / "requirements.txt"
    if installed.exists() and installed.read_text() == requirements.read_text():
        return
    print(f"Installing OpenVINO in {PEER}", file=sys.stderr)
    venv.create(PEER, clear=True, with_pip=True)
    run(PEER / "bin/pip", "install", "--requirement", requirements)
    run(PEER / "bin/pip", "uninstall", "--yes", "openvino-telemetry")  # It reports usage.
    installed.write_text(requirements.read_text())


def time_peer(name: str, photos: Path, scale: int) -> dict:
    peer = PEER / "bin/python", "-m", "benchmarks.openvino_peer"
    return json.loads(run(*peer, PEER / "export", photos, name, scale).splitlines()[-1])


def time_ours(name: str, photos: Path, scale: int) -> dict:
    rows = questions(name, photos, scale)
    columns = {"prompt": [prompt for _, prompt in rows]}
    if rows[0][0]:
        columns["image"] = [photo.read_bytes() for photo, _ in rows]
    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder) / "rows.parquet", Path(folder) / "run"
        pq.write_table(pa.table(columns), data)
        run(
            Path(sys.executable).with_name("mlx-batch"),
            "run",
            "job=generate",
            f"model.path={MODEL}",
            f"input.path={data}",
            f"output.path={output}",
            "engine.device=cpu",
            f"image.longest_edge={LONGEST_EDGE}",
            f"generation.max_tokens={WORKLOADS[name].tokens}",
            "generation.ignore_eos=true",
        )
        record = json.loads((output / "run.json").read_text())
        return json.loads((output / "metrics.json").read_text()) | record["engine"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of at least 8 JPEG files")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of rows")
    parser.add_argument("--no-peer", action="store_true", help="time mlx-batch alone")
    arguments = parser.parse_args()
    job = arguments.photos.absolute(), arguments.scale
    if not arguments.no_peer:
        install_peer()

    print("| Workload | Rows | mlx-batch, rows/s | OpenVINO, rows/s (best batch) | Ratio |")
    print("|---|---|---|---|---|")
    for name in arguments.workloads:
        ours, comparison = time_ours(name, *job), "| |"
        if not arguments.no_peer:
            peer = time_peer(name, *job)
            if peer["prompt_tokens"] != ours["prompt_tokens"]:
                raise SystemExit(f"The two did different work on {name}: {ours} against {peer}")
            ratio = ours["rows_per_s"] / peer["rows_per_s"]
            comparison = f"{peer['rows_per_s']:.3f} ({peer['batch']}) | {ratio:.2f} |"
        print(f"| {name} | {ours['rows']} | {ours['rows_per_s']:.3f} | {comparison}", flush=True)
    versions = "" if arguments.no_peer else f" OpenVINO {peer['version']}."
    print(f"\n{ours['threads']} threads, {ours['kernels']} kernels.{versions}")


if __name__ == "__main__":
    main()
