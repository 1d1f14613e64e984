"""Finding and reading the input."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mlx_batch.pipeline.dataset.source import open_input
from tests.conftest import results, write_parquet
from tests.pictures import png


def test_a_folder_gives_its_images_in_order(command):
    for name in "b/2.PNG", "b/10.png", "a [1].png", "._a.png", ".DS_Store", "a.txt", ".git/x.png":
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).write_bytes(png())
    assert command("run", "input.path=photos").status == 0
    assert [row["id"] for row in results()] == ["a [1].png", "b/10.png", "b/2.PNG"]


def test_files_are_read_by_column_name_and_paths_start_from_their_file(command):
    for name in "ab":
        Path("data", name).mkdir(parents=True)
        Path("data", name, "same.png").write_bytes(png(ord(name)))
    write_parquet("data/a/0.parquet", {"id": [7], "image": ["same.png"], "text": ["theirs"]})
    write_parquet("data/b/1.parquet", {"extra": [1.5], "image": ["same.png"], "id": [8]})
    assert command("run", "input.path=data/*/*.parquet").status == 0
    first, second = results()
    assert (first["id"], first["input_text"], first["extra"]) == ("7", "theirs", None)
    assert (second["id"], second["input_id"], second["extra"]) == ("8", 8, 1.5)
    assert first["logprob"] != second["logprob"]


def test_image_bytes_are_left_out_of_the_results(command):
    command("run", write_parquet("a.parquet", {"image": [{"bytes": png(), "path": "a.png"}]}))
    assert results()[0]["image_path"] == "a.png"
    assert "image" not in results()[0]


def test_no_rows_give_an_empty_table(command):
    assert command("run", write_parquet("a.parquet", {"image": pa.array([], "binary")})).status == 0
    table = pq.read_table("out/results")
    assert (len(table), table.schema.names[:4]) == (0, ["row", "item", "id", "text"])


def test_a_large_row_group_is_read_in_slices():
    write_parquet("a.parquet", {"image": [bytes([i]) * 2**20 for i in range(64)]})
    sizes = [len(piece.batch) for piece in open_input(["a.parquet"]).slices()]
    assert sum(sizes) == 64
    assert max(sizes) <= 8


def test_columns_of_public_parquet_files_pass_through(command, shared):
    paths = sorted(shared.glob("parquet/*.parquet"))
    assert paths
    for path in paths:
        job = "job=generate", "prompt.text=Hi", "input.limit=5", "generation.max_tokens=1"
        assert command("run", *job, f"input.path={path}", f"output.path={path.stem}").status == 0
        given, found = pq.read_table(path)[:5], pq.read_table(f"{path.stem}/results")
        carried = found.select(range(len(found.schema) - len(given.schema), len(found.schema)))
        for theirs, ours in zip(given.columns, carried.columns, strict=True):
            assert ours.equals(theirs), path.name
