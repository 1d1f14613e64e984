"""Whole runs of tiny models, with the real kernel bodies on the shim."""

import json
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np
import pytest

from mlx_batch.pipeline.run import setup, worker
from mlx_batch.pipeline.run.device import Device
from tests.conftest import results, write_parquet
from tests.mlx_kernels.gpu.shim import Shim
from tests.tiny.rewrite import rewrite

PROMPTS = ["Hi", "What is this?", "Tell me a very long story. " * 9]
IN_BLOCKS = ["block_product IQ4_NL", "block_floats IQ4_NL"]


@pytest.fixture
def run(command):
    """Gives a run's rows, and which kernels it says ran."""
    source = write_parquet("in.parquet", {"prompt": PROMPTS})

    def run(model, folder, *overrides):
        usual = "job=generate", "generation.logprobs=true", "generation.ignore_eos=true"
        paths = source, f"model.path={model}", f"output.path={folder}"
        outcome = command("run", *usual, *paths, "model.precision=float32", *overrides)
        assert outcome.status == 0, outcome.err
        return results(folder), json.loads(Path(folder, "run.json").read_text())["kernels_ran"]

    return run


@pytest.fixture
def use(monkeypatch):
    """Later runs take this shim for their GPU."""

    def use(shim):
        device = Device("cpu", "shim", shim.language, "float32", True, 1, 1 << 32, strict=False)
        monkeypatch.setattr(mx.fast, f"{shim.language}_kernel", shim)
        for module in setup, worker:
            monkeypatch.setattr(module, "choose_device", lambda _: device)

    return use


def assert_same_answers(found, expected):
    for row, other in zip(found, expected, strict=True):
        assert row["token_ids"] == other["token_ids"]
        np.testing.assert_allclose(row["token_logprobs"], other["token_logprobs"], atol=1e-4)


def test_a_model_with_a_window_and_a_cap(run, use, tiny):
    expected, _ = run(tiny("gemma2"), "plain")
    use(Shim("cuda"))
    rows, ran = run(tiny("gemma2"), "kernels")
    assert ran == {"paged_decode": "cuda"}
    assert_same_answers(rows, expected)


@pytest.mark.parametrize("form", ["metal", "definition"])
def test_a_model_in_blocks_with_right_kernels_and_with_wrong_ones(
    run, use, converted, caplog, form
):
    def in_blocks(name, data):
        if data.ndim == 1 or data.shape[1] % 32:
            return name, data, None
        # The package cannot write IQ4_NL. Q4_0 has its layout, and steps about a 16th the size.
        types = gguf.GGMLQuantizationType
        return name, gguf.quantize(data / 16, types.Q4_0), types.IQ4_NL

    def spoilt(text):
        return text.replace("static_cast<T>(", "static_cast<T>(1.1f * ")

    model = rewrite(converted("qwen3_vl-gguf") / "model.gguf", Path("a.gguf"), tensor=in_blocks)
    expected, _ = run(rewrite(model, Path("floats.gguf")), "plain")
    use(Shim("metal") if form == "metal" else Shim("metal", spoilt))
    rows, ran = run(model, "kernels")
    assert ran == dict.fromkeys(["paged_decode", *IN_BLOCKS], form)
    assert caplog.text.count("failed its self-check") == (3 if form == "definition" else 0)
    assert_same_answers(rows, expected)
