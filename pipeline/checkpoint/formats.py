"""The usual chat formats, for GGUF files that have lost their template."""

from mlx_batch.pipeline.checkpoint.tokenizer import Tokenizer

_SYSTEM_REFUSED = "{{ raise_exception('No system role') if m.role == 'system' }}"


def _turns(turn: str, opening: str) -> str:
    return (
        f"{{% for m in messages %}}{turn}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


# By a control token that marks the format; the first that a vocabulary has is taken. Content is a
# string, and the tokenizer adds any BOS.
_FORMATS = {
    "<start_of_turn>": (
        "Gemma",
        _turns(
            _SYSTEM_REFUSED + "<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
            "{{ m.content | trim }}<end_of_turn>\n",
            "<start_of_turn>model\n",
        ),
    ),
    "<end_of_utterance>": (
        "SmolVLM",
        "<|im_start|>"
        + _turns(
            "{{ m.role | capitalize }}:{{ ' ' if not m.content.startswith('<image>') }}"
            "{{ m.content }}<end_of_utterance>\n",
            "Assistant:",
        ),
    ),
    "<|start_header_id|>": (
        "Llama 3",
        _turns(
            "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>",
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ),
    "<|im_start|>": (
        "ChatML",
        _turns("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", "<|im_start|>assistant\n"),
    ),
    "[INST]": (
        "Mistral",
        _turns(
            _SYSTEM_REFUSED + "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
            "{% else %}{{ m.content }}{{ eos_token }}{% endif %}",
            "",
        ),
    ),
}


def usual_template(tokenizer: Tokenizer) -> tuple[str, str | None]:
    """A format's name and its template, or no template if the vocabulary points to none."""
    marked = (each for token, each in _FORMATS.items() if tokenizer.token_id(token) is not None)
    return next(marked, ("", None))
