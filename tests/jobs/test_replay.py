"""`mlx-batch replay`, from `run.json` and the stored rows alone."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import mlx_batch
from tests.conftest import write_parquet
from tests.pictures import png
from tests.tiny.families import template


@pytest.fixture
def stored(command, tiny):
    shutil.copytree(tiny("idefics3"), "model")
    Path("0.png").write_bytes(png())
    files = {
        "p.txt": "Say {{ word }}",
        "chat.j2": template("<|turn|>", "<s>", "<image>"),
        "s.json": "{}",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    source = write_parquet(
        "a.parquet", {"image": ["0.png", "absent", "0.png", "0.png"], "word": list("abcd")}
    )
    named = "prompt.file=p.txt", "model.chat_template=chat.j2", "generation.json_schema=s.json"
    command("run", source, *named, "model.path=model", "sampler=llama_cpp", "input.limit=3")
    for name in files:
        Path(name).unlink()


@pytest.mark.usefixtures("stored")
def test_it_matches_from_elsewhere_and_writes_nothing(command, monkeypatch):
    before = {path: path.stat().st_mtime_ns for path in Path().absolute().rglob("*")}
    monkeypatch.chdir("out/results")
    assert command("replay", "..", "engine.n_ubatch=3")[:2] == (0, "All 3 rows match.\n")
    assert {
        path: path.stat().st_mtime_ns for path in Path().absolute().parents[1].rglob("*")
    } == before


@pytest.mark.usefixtures("stored")
def test_it_says_where_they_first_differ(command, caplog):
    assert not mlx_batch.replay("out", "sampler.temperature=9", "sampler.min_p=0").matches
    assert "sampler.temperature was 0.8 and is now 9" in caplog.text
    [part] = Path("out/results").iterdir()
    table = pq.read_table(part)
    texts = table["text"].to_pylist()
    pq.write_table(table.set_column(3, "text", [[*texts[:2], texts[2][0] + "other"]]), part)
    status, out, _ = command("replay", "out")
    assert status == 1
    assert "1 of 3 rows differ. The first is row 2: text from position 1 was 'other'" in out
    Path("0.png").write_bytes(png(1))
    assert "row 0: its input has changed" in command("replay", "out").out
    write_parquet("a.parquet", {"image": ["0.png"], "word": ["a"]})
    assert mlx_batch.replay("out")[:2] == (3, 3)


def test_a_sweep_and_no_run(command):
    command("run", "-m", "sampler.temperature=0,1", "input.limit=1")
    assert command("replay", "out").out == "All 2 rows match.\n"
    assert command("replay", "absent").status == 2
