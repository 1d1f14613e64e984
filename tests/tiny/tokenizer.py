"""Tokenizers of about 300 tokens. Control tokens come first, in the order given."""

from itertools import accumulate

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

# Newlines merge, as they do across an image's edges in real prompts.
WORDS = [" the", " is", " this", "image", "user", "in", "\n\n"]


def _bpe(control, alphabet, words, bos, **options):
    merges = dict.fromkeys(
        pair for word in words for pair in zip(accumulate(word), word[1:], strict=False)
    )
    tokens = [*control, *alphabet, *(a + b for a, b in merges)]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, list(merges), **options))
    tokenizer.add_special_tokens(control)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, control.index(bos))]
        )
    return tokenizer


def byte_level(control, bos=None):
    words = [word.replace(" ", "Ġ").replace("\n", "Ċ") for word in WORDS]
    tokenizer = _bpe(control, sorted(pre_tokenizers.ByteLevel.alphabet()), words, bos)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece(control, bos):
    """With no space in front of the text, as in Gemma and Mistral Large."""
    words = [word.replace(" ", "▁") for word in WORDS]
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set("".join(words)))]
    tokenizer = _bpe(control, alphabet, words, bos, byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
