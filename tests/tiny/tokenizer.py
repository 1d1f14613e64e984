"""A byte-level tokenizer of about 300 tokens."""

from itertools import accumulate

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# Ġ is a space and Ċ a newline. Newlines merge, as they do across an image's edges in real prompts.
WORDS = ["Ġthe", "Ġis", "Ġthis", "image", "user", "in", "ĊĊ"]


def byte_level(control, bos=None):
    """The control tokens come first, so their ids are their places in the list."""
    merges = dict.fromkeys(
        pair for word in WORDS for pair in zip(accumulate(word), word[1:], strict=False)
    )
    tokens = [*control, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(control)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, control.index(bos))]
        )
    return tokenizer
