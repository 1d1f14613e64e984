"""A checkpoint's tokenizer, in which only the chat template can write a control token."""

import re
from collections.abc import Sequence
from functools import cached_property

import tokenizers
from tokenizers import normalizers

from mlx_batch.pipeline.checkpoint.files import Checkpoint
from mlx_batch.pipeline.errors import UsageError

# Unicode non-characters, which text never holds. `escape` puts them inside a control token's
# spelling. The tokenizer looks for control tokens first, and only then does its normaliser take
# these out again. So the whole prompt is still tokenised in one piece, as the model was trained.
_BREAK = "\ufdd0\ufdef\ufdd1"
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer, named: dict[str, str]) -> None:
        self.named = named  # Such as {"bos_token": "<s>"}.
        self._inner = inner
        inner.no_padding()
        inner.no_truncation()
        remove_breaks = normalizers.Replace(_BREAK, "")
        steps = [remove_breaks, inner.normalizer] if inner.normalizer else [remove_breaks]
        inner.normalizer = normalizers.Sequence(steps)

        added = inner.get_added_tokens_decoder()
        control = {
            index: token
            for index, token in added.items()
            if token.special or token.content in named.values()
        }
        inner.add_special_tokens([_before_normalising(token) for token in control.values()])
        self.control_ids = frozenset(control)
        spellings = "|".join(re.escape(token.content) for token in control.values())
        self._control_start = re.compile(f"(?={spellings or '(?!)'}).", re.DOTALL)

    def escape(self, text: str) -> str:
        """Make sure that `encode` reads this as plain text."""
        return self._control_start.sub(rf"\g<0>{_BREAK}", text)

    def encode(self, text: str, *, add_bos: bool = False) -> list[int]:
        """With `add_bos`, the tokenizer adds its BOS if it has one and the text does not."""
        bos = self.named.get("bos_token")
        add = add_bos and not (bos and text.startswith(bos))
        ids: list[int] = self._inner.encode(text, add_special_tokens=add).ids
        return ids

    def decode(self, ids: Sequence[int], *, control: bool = False) -> str:
        text: str = self._inner.decode(list(ids), skip_special_tokens=not control)
        return text

    def token_id(self, token: str) -> int | None:
        index: int | None = self._inner.token_to_id(token)
        return index

    @cached_property
    def pieces(self) -> list[str]:
        """Every token's text."""
        ids = [[index] for index in range(self._inner.get_vocab_size())]
        texts: list[str] = self._inner.decode_batch(ids, skip_special_tokens=False)
        return texts


def _before_normalising(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    spacing = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
    return tokenizers.AddedToken(token.content, normalized=False, special=True, **spacing)


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    source = checkpoint.text("tokenizer.json")
    if source is None:
        raise UsageError(f"model.path: {checkpoint.name} has no tokenizer.json.")
    try:
        inner = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(f"Cannot read {checkpoint.folder}/tokenizer.json: {error}.") from None
    settings = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
    named = {role: settings[role] for role in _ROLES if settings.get(role)}
    return Tokenizer(
        inner, {role: t["content"] if isinstance(t, dict) else t for role, t in named.items()}
    )
