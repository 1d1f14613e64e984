"""Builds a tokenizer from a GGUF file's vocabulary, to give the tokens that llama.cpp gives."""

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from mlx_batch.pipeline.checkpoint.gguf.reader import GgufFile
from mlx_batch.pipeline.checkpoint.tokenizer import Tokenizer
from mlx_batch.pipeline.errors import UsageError

_SPACE = "▁"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# By `tokenizer.ggml.pre`: the patterns that split text into words, one after another.
_SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "qwen2": [rf"{_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"],
    "llama-bpe": [rf"{_WORD}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"],
    "tekken": [
        rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
        rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
    ],
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "pixtral": "tekken"}
_ALIASES["deepseek-r1-qwen"] = "qwen2"
_WHOLE_WORDS = {"llama-bpe", "tekken"}  # They take a word that is a token without merging.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
# Publishers declare one end token or another, so these end an answer wherever they exist.
_ENDINGS = {
    *("<end_of_turn>", "<end_of_utterance>", "<|im_end|>", "<|endoftext|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
}
# Files of fine-tuned models often type these as ordinary tokens.
_ALWAYS_CONTROL = _ENDINGS | {
    "<start_of_turn>",
    "<start_of_image>",
    "<end_of_image>",
    "<|im_start|>",
}


def read_tokenizer(file: GgufFile) -> Tokenizer:
    kind, tokens = file.get("tokenizer.ggml.model", str), file.get("tokenizer.ggml.tokens", list)
    if kind not in ("llama", "gpt2"):
        raise UsageError(f"{file.path} has the tokenizer '{kind}', which is not supported.")
    types = file.get("tokenizer.ggml.token_type", list, [TokenType.NORMAL] * len(tokens))
    pre = file.get("tokenizer.ggml.pre", str, "default")
    pre = _ALIASES.get(pre, pre)
    prefix = kind == "llama" and file.get("tokenizer.ggml.add_space_prefix", bool, True)
    try:
        count = len(tokens)
        while count and types[count - 1] == TokenType.UNUSED:  # Padding, to the embeddings' size.
            count -= 1
        ids = dict(zip(tokens[:count], range(count), strict=True))
        inner = (
            _sentence_piece(file, ids, prefix) if kind == "llama" else _byte_level(file, ids, pre)
        )
        inner.add_tokens(_literal_tokens(ids, types))
        named = {
            role: tokens[index]
            for role, name in _ROLES.items()
            if 0 <= (index := file.get(f"tokenizer.ggml.{name}_token_id", int, -1)) < count
        }
    except UsageError:
        raise
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(f"The vocabulary in {file.path} is damaged: {error!s:.200}.") from None
    usually = kind == "llama" or pre in _WHOLE_WORDS
    adds_bos = file.get("tokenizer.ggml.add_bos_token", bool, usually)
    return Tokenizer(inner, named, adds_bos=adds_bos, adds_spaces=prefix)


def end_ids(file: GgufFile, tokenizer: Tokenizer) -> list[int]:
    declared = [file.get(f"tokenizer.ggml.{n}_token_id", int, None) for n in ("eos", "eot", "eom")]
    named = map(tokenizer.token_id, _ENDINGS)
    # Gemma's, where the declared one is the end of a turn. In other vocabularies it is text.
    gemma = {tokenizer.token_id("<eos>")} & tokenizer.control_ids
    return [index for index in {*declared, *named, *gemma} if index is not None]


def _literal_tokens(ids: dict[str, int], types: list[int]) -> list[AddedToken]:
    """The tokens that are matched as they stand, before any merging."""
    control = {TokenType.CONTROL.value, TokenType.UNKNOWN.value}
    literal = control | {TokenType.USER_DEFINED.value}
    return [
        AddedToken(text, normalized=False, special=types[i] in control or text in _ALWAYS_CONTROL)
        for text, i in ids.items()
        if types[i] in literal or text in _ALWAYS_CONTROL
    ]


def _sentence_piece(file: GgufFile, ids: dict[str, int], prefix: bool) -> tokenizers.Tokenizer:
    """The pair that joins into the best-scoring token goes first, so scores order the merges."""
    scores = file.get("tokenizer.ggml.scores", list)
    merges = [
        (left, right)
        for text in sorted(ids, key=lambda text: -scores[ids[text]])
        for cut in range(len(text) - 1, 0, -1)
        if (left := text[:cut]) in ids and (right := text[cut:]) in ids
    ]
    inner = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    inner.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * prefix, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * prefix])
    return inner


def _byte_level(file: GgufFile, ids: dict[str, int], pre: str) -> tokenizers.Tokenizer:
    if pre not in _SPLITS:
        raise UsageError(
            f"{file.path} has the pre-tokenizer '{pre}', which is not supported. "
            f"The supported ones are: {', '.join(_SPLITS)}."
        )
    merges = [tuple(merge.split(" ")) for merge in file.get("tokenizer.ggml.merges", list)]
    inner = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=pre in _WHOLE_WORDS))
    if pre == "qwen2":
        inner.normalizer = normalizers.NFC()  # As in training. llama.cpp leaves this out.
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[pre]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    inner.decoder = decoders.ByteLevel()
    return inner
