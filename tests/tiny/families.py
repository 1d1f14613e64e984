"""One tiny checkpoint for each family."""

from tests.tiny.checkpoint import Tiny, decoder, linear, siglip
from tests.tiny.tokenizer import byte_level

# The width is not heads x head size, and no size is a whole number of tiles or blocks.
TEXT = {
    "num_hidden_layers": 2,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
}
SIGLIP = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 76,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
}


def template(opening, closing, image="", first=""):
    """A chat template whose turns are `opening`, the role, a newline, the content and `closing`."""
    content = "{{ m.content }}"
    if image:
        content = (
            "{% for part in m.content %}"
            f"{{{{ '{image}' if part.type == 'image' else part.text }}}}{{% endfor %}}"
        )
    return (
        f"{first}{{% for m in messages %}}{opening}{{{{ m.role }}}}\n{content}{closing}\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{opening}assistant\n{{% endif %}}"
    )


def tokenizer_config(**named):
    return {"tokenizer_class": "PreTrainedTokenizerFast", **named}


def llama():
    """Tied. Its template prints a BOS that its tokenizer also adds, and it stops at no `eot`."""
    tokenizer = byte_level(["<s>", "</s>", "<|turn|>", "<|eot|>"], bos="<s>")
    config = TEXT | {"model_type": "llama", "vocab_size": tokenizer.get_vocab_size()}
    config |= {"rope_theta": 500.0, "tie_word_embeddings": True, "eos_token_id": 1}
    chat = template("<|turn|>", "<|eot|>", first="{{ bos_token }}")
    files = {
        "config.json": config,
        "tokenizer_config.json": tokenizer_config(
            bos_token="<s>", eos_token="</s>", chat_template=chat
        ),
    }
    return Tiny(files, tokenizer, decoder("model", config))


def idefics3():
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    control = ["<s>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    tokenizer = byte_level([*control, "<|turn|>", *places], bos="<s>")
    vocabulary = tokenizer.get_vocab_size()
    text = TEXT | {"model_type": "llama", "vocab_size": vocabulary, "rms_norm_eps": 1e-5}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 2000.0}
    files = {
        "config.json": {
            "model_type": "idefics3",
            "text_config": text,
            "vision_config": SIGLIP,
            "image_token_id": 2,
            "pad_token_id": 1,
        },
        "preprocessor_config.json": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 96},
            "max_image_size": {"longest_edge": 32},
            "image_mean": [0.5, 0.4, 0.3],
            "image_std": [0.2, 0.3, 0.4],
        },
        "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 16},
        "tokenizer_config.json": tokenizer_config(bos_token="<s>", eos_token=control[1]),
        "chat_template.jinja": template("<|turn|>", control[1], image="<image>"),
    }
    shapes = decoder("model.text_model", text) | siglip("model.vision_model", SIGLIP)
    shapes |= linear("model.connector.modality_projection.proj", 72, 4 * 48)
    return Tiny(files, tokenizer, shapes | linear("lm_head", vocabulary, 72))


FAMILIES = {"llama": llama, "idefics3": idefics3}
