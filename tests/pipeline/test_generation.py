"""Where answers end, and what fits."""

import json
import math

import pytest

from mlx_batch.pipeline.engine.stopping import is_looping
from mlx_batch.pipeline.errors import UsageError
from tests.tiny.families import FAMILIES, llama

HELLO = {"prompt": ["Hello"]}


def changed(folder, file, **settings):
    checkpoint = llama()
    checkpoint.files[file] = checkpoint.files.get(file, {}) | settings
    return {"model.path": checkpoint.write(folder)}


def test_an_end_token_stops_the_answer_unless_ignored(answers, tmp_path):
    job = HELLO, "sampler=llama_cpp", "sampler.temperature=5", "generation.max_tokens=8"
    [free] = answers(*job, family="llama")
    assert (free["finish_reason"], free["completion_tokens"]) == ("length", 8)
    end = free["token_ids"][3]
    model = changed(tmp_path / "model", "generation_config.json", eos_token_id=[end])
    [stopped] = answers(*job, model)
    assert stopped["finish_reason"] == "stop"
    assert stopped["token_ids"] == free["token_ids"][: free["token_ids"].index(end) + 1]
    assert stopped["text"] == llama().tokenizer.decode(stopped["token_ids"][:-1])
    assert stopped["logprob"] == pytest.approx(sum(stopped["token_logprobs"]))
    assert answers(*job, model, "generation.ignore_eos=true") == [free]


def test_the_answer_is_cut_before_a_stop_text_that_spans_tokens(answers):
    job = HELLO, "sampler=llama_cpp", "sampler.temperature=5", "generation.max_tokens=60"
    text = answers(*job, "generation.ignore_eos=true")[0]["text"]
    stop = next(text[i : i + 3] for i in range(5, 50) if text[i : i + 3].isascii())
    [row] = answers(*job, "generation.ignore_eos=true", {"generation.stop": ["never said", stop]})
    assert (row["finish_reason"], row["text"]) == ("stop", text[: text.index(stop)])


def test_a_row_fails_exactly_when_it_exceeds_n_ctx(answers):
    needed = answers(HELLO)[0]["prompt_tokens"] + 4
    rows = {"prompt": ["Hello"] * 17 + ["Hello!"]}
    *fitting, too_long = answers(rows, f"engine.n_ctx={needed}", "engine.n_parallel=17")
    assert {row["completion_tokens"] for row in fitting} == {4}
    assert too_long["finish_reason"] == "error"
    assert f"needs {needed + 1} tokens" in too_long["error"]
    assert f"engine.n_ctx is {needed}" in too_long["error"]


@pytest.mark.parametrize("kernels", ["auto", "mlx"])
def test_logits_that_are_not_finite_fail_their_row_alone(answers, tmp_path, kernels):
    checkpoint = FAMILIES["idefics3"]()
    tensors = checkpoint.tensors()
    tensors["model.text_model.embed_tokens.weight"][checkpoint.tokenizer.token_to_id("@")] = (
        math.nan
    )
    model = {"model.path": checkpoint.write(tmp_path / "model", tensors)}
    rows = {"prompt": ["A", "a long row @" * 9, "B", "a long row #" * 8]}
    settings = f"engine.kernels={kernels}", "engine.n_parallel=2", "engine.share=false"
    found = answers(rows, model, *settings)
    assert "not finite" in found[1]["error"]
    assert [row["error"] is None for row in found] == [True, False, True, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' model, which is not supported"),
        ({"hidden_size": 64}, "settings call for"),
        ({"hidden_size": "big"}, "hidden_size is 'big'"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"hidden_act": "relu9"}, "activation function 'relu9'"),
        ({"rope_scaling": {"type": "spiral"}}, "RoPE scaling 'spiral'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised by 'awq'"),
    ],
)
def test_a_model_that_cannot_run_is_refused(answers, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        answers(HELLO, changed(tmp_path / "model", "config.json", **settings))


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_cut_off_file_is_named(answers, tmp_path, file):
    path = llama().write(tmp_path / "model") / file
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UsageError, match=file):
        answers(HELLO, {"model.path": path.parent})


def test_a_stale_index_of_shards_is_ignored(answers, tmp_path):
    folder = llama().write(tmp_path / "model")
    index = {"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert answers(HELLO, {"model.path": folder}) == answers(HELLO, family="llama")


def test_a_missing_shard_is_named(answers, tmp_path):
    folder = llama().write(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    with pytest.raises(UsageError, match="lacks model-00002-of-00002"):
        answers(HELLO, {"model.path": folder})


def test_a_stored_head_is_used_even_where_the_config_says_tied(answers, tmp_path):
    checkpoint = FAMILIES["llama3"]()
    checkpoint.files["config.json"]["tie_word_embeddings"] = True
    model = {"model.path": checkpoint.write(tmp_path / "model")}
    assert answers(HELLO, model) == answers(HELLO, family="llama3")


def test_an_answer_cut_inside_a_character_keeps_the_text_before(answers):
    settings = {"generation.json_schema": {"const": "é猫"}, "generation.max_tokens": 5}
    [row] = answers(HELLO, settings, {"sampler.logit_bias": {" \n": "-inf"}}, family="mistral")
    assert (row["finish_reason"], row["text"]) == ("length", '"é')


def test_an_endless_repetition_stops_early_unless_ends_are_ignored(answers):
    job = HELLO, {"sampler.logit_bias": {"a": 99}}, "generation.max_tokens=400"
    assert [(r["finish_reason"], r["text"]) for r in answers(*job)] == [("loop", "a" * 192)]
    assert answers(*job, "generation.ignore_eos=true")[0]["completion_tokens"] == 400


def test_what_counts_as_a_loop():
    def stops(text):
        ids = list(text.encode())
        return any(is_looping(ids[:count]) for count in range(len(ids) + 1))

    assert stops("At first it is well. " + "And there is a plant, " * 20)
    assert stops("".join(f"Sentence {n} of a long paragraph. " for n in range(9)) * 6)
    assert not stops(
        json.dumps([{"bbox_2d": [n, 0, n + 9, 9], "label": "book"} for n in range(99)])
    )
    assert not stops(
        "A table:\n"
        + "-" * 120
        + "\n"
        + "The chorus, which is sung four times in all. " * 4
        + "The end."
    )
