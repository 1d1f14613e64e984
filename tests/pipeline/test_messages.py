"""Rows that bring several turns."""

import base64
import json

import pytest

from tests.conftest import write_parquet
from tests.pictures import png

TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "A <eos> river")]
CHAT = [{"role": role, "content": text} for role, text in TURNS]


def planned(command, tiny, family, columns):
    source = write_parquet("a.parquet", columns)
    out = command("plan", "job=generate", f"model.path={tiny(family)}", source).out
    return out.partition("Prompt of row 0:\n")[2]


def test_every_turn_is_in_the_prompt(command, tiny):
    turns = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in TURNS)
    for cell in CHAT, json.dumps(CHAT), [{"from": r, "value": t} for r, t in TURNS]:
        assert planned(command, tiny, "qwen3", {"messages": [cell]}).startswith(turns)


def test_a_template_that_takes_no_system_message_gets_it_in_the_first_turn(command, tiny):
    prompt = planned(command, tiny, "mistral", {"messages": [CHAT]})
    assert prompt.startswith("<s>[INST] Be brief.\n\nHi[/INST] Yes?</s>[INST] A <eos> river[/INST]")


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_images_may_be_in_parts_or_in_their_column(answers, family):
    def ask(*parts, **columns):
        [row] = answers(
            {"messages": [[{"role": "user", "content": list(parts)}]], **columns}, family=family
        )
        return row["error"] or row["token_logprobs"]

    [expected] = answers(
        {"prompt": ["A<image>B<image>"], "images": [[png(0), png(1)]]}, family=family
    )
    a, b = ({"type": "text", "text": text} for text in "AB")
    slot, own = {"type": "image"}, {"type": "image", "image": png(0)}
    url = "data:image/png;base64," + base64.b64encode(png(1)).decode()
    linked = {"type": "image_url", "image_url": {"url": url}}
    assert ask(a, slot, b, slot, images=[[png(0), png(1)]]) == expected["token_logprobs"]
    assert ask(a, own, b, linked) == expected["token_logprobs"]
    assert ask(a, own, b, slot, image=[png(1)]) == expected["token_logprobs"]
    assert "2 places for images" in ask(a, slot, b, slot, image=[png(1)])


def test_bad_messages_fail_their_row_alone(answers):
    cells = [CHAT, CHAT[:3], [{"role": "tool", "content": "x"}], [], {"role": "user"}]
    errors = [row["error"] for row in answers({"messages": [*map(json.dumps, cells), "[", None]})]
    assert errors[0] is None
    causes = "nothing is asked", "role 'tool'", "not a list", "not a list", "not JSON", "not a list"
    assert all(cause in error for cause, error in zip(causes, errors[1:], strict=True))


def test_half_a_character_fails_its_row(answers):
    cells = [json.dumps([{"role": "user", "content": text}]) for text in ("cut \ud83d", "whole")]
    assert [bool(row["error"]) for row in answers({"messages": cells})] == [True, False]


def test_no_system_message_is_dropped_in_silence(answers, tmp_path):
    first_only = "{% for m in messages if m.role != 'system' or m == messages[0] %}"
    (tmp_path / "chat.jinja").write_text(first_only + "{{ m.content }}{% endfor %}")
    extra = {"role": "developer", "content": "Second."}
    cells = [CHAT, [CHAT[0], extra, *CHAT[1:]], [*CHAT[:3], extra, CHAT[3]]]
    plain, joined, late = answers(
        {"messages": cells}, "model.chat_template=chat.jinja", family="llama"
    )
    assert joined["prompt_tokens"] > plain["prompt_tokens"] + len("Second.") - 1
    assert "drops a system message" in late["error"]


def test_image_data_is_left_out_of_the_results(answers):
    url = "data:image/png;base64," + base64.b64encode(png()).decode()
    chat = [{"role": "user", "content": [{"image": url}, {"text": "What?"}]}]
    for cell in chat, json.dumps(chat):
        [row] = answers({"messages": [cell]})
        assert (row["error"], "What?" in str(row), len(str(row["messages"])) < 150) == (
            None,
            True,
            True,
        )
