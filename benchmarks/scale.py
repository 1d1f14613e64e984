"""How time and peak memory grow with the number of rows, on a model too small to hide anything.

Run: python -m benchmarks.scale
"""

import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import measure
from tests.pictures import png
from tests.tiny.families import gemma3


def write(path: Path, rows: int) -> None:
    """One row group of 50 kB images, all different."""
    pq.write_table(pa.table({"image": [png(row, 128, 128) for row in range(rows)]}), path)


def main() -> None:
    print("| Rows | Command, s | On the rows, s | Peak memory, MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model, data = gemma3().write(Path(folder, "model")), Path(folder, "rows.parquet")
        for rows in 2000, 20_000:
            write(data, rows)
            found = measure(f"model.path={model}", f"input.path={data}", "generation.max_tokens=4")
            times = f"{found['command_seconds']:.1f} | {found['seconds']:.1f}"
            print(f"| {rows:,} | {times} | {found['peak_bytes'] / 2**20:.0f} |")


if __name__ == "__main__":
    main()
