"""CIDEr-D and BLEU-4, as COCO's caption evaluation defines them, over whole arrays."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from mlx_batch.jobs.scores.bootstrap import Bootstrap, Estimate
from mlx_batch.mlx_kernels.ops import HostArray

_LONGEST, _LENGTH_SIGMA = 4, 6.0
# The Penn Treebank's words, less the punctuation that COCO drops. It keeps brackets.
_CLITIC = r"(?:n't|'(?:s|re|ve|ll|d|m))\b"
_WORD = re.compile(
    rf"can(?=not\b)|\w+?(?=n't\b)|{_CLITIC}|(?:[a-z]\.){{2,}}"
    rf"|\w+(?:(?:[-/.]|(?<=\d)[,:](?=\d)|(?!{_CLITIC})')\w+)*"
    r"""|[^\w\s.,:;?!'"`\u201c\u201d\u2018\u2013\u2014\u2026-]"""
)


def words(text: str) -> list[str]:
    return _WORD.findall(text.lower().replace("\u2019", "'"))


class _Grams(NamedTuple):
    """Each distinct n-gram of each sentence, in order of sentence and then of n-gram."""

    sentence: HostArray
    gram: HostArray
    times: HostArray


class Captions:
    """`add` each answer, and then `score` them."""

    def __init__(self) -> None:
        self._ids: defaultdict[str, int] = defaultdict(count().__next__)
        self._words, self._lengths, self._sizes = array("i"), array("i"), array("i")

    def add(self, answer: str, references: Sequence[str]) -> None:
        self._sizes.append(1 + len(references))
        for text in answer, *references:
            found = words(text)
            self._words.extend(map(self._ids.__getitem__, found))
            self._lengths.append(len(found))

    def _grams(self) -> Iterator[_Grams]:
        ids, lengths = np.array(self._words, np.int64), np.array(self._lengths)
        sentence, grams = np.repeat(np.arange(len(lengths)), lengths), ids
        for n in range(_LONGEST):
            if n:  # Numbered afresh each time, so that they stay small.
                grams = np.unique(grams[:-1] * len(self._ids) + ids[n:], return_inverse=True)[1]
            whole = sentence[: len(grams)] == sentence[n:]
            keys, counts = np.unique(sentence[n:][whole] << 32 | grams[whole], return_counts=True)
            yield _Grams(keys >> 32, keys & 0xFFFFFFFF, counts)

    def score(self, bootstrap: Bootstrap) -> tuple[dict[str, Estimate], HostArray]:
        """Also returns each answer's own CIDEr-D."""
        sizes, lengths = np.array(self._sizes), np.array(self._lengths)
        rows, answer_of = len(sizes), np.cumsum(sizes) - sizes  # Each row's first sentence.
        row_of = np.repeat(np.arange(rows), sizes)
        is_reference = np.arange(len(lengths)) != answer_of[row_of]
        similarity, precision = np.zeros(len(lengths)), np.ones(len(bootstrap.weights))
        for n, grams in enumerate(self._grams()):
            theirs = is_reference[grams.sentence]
            keys = row_of[grams.sentence] << 32 | grams.gram
            in_rows = np.bincount(
                np.unique(keys[theirs]) & 0xFFFFFFFF, minlength=grams.gram.max(initial=0) + 1
            )
            weight = grams.times * np.log(rows / np.maximum(in_rows, 1))[grams.gram]
            norms = np.sqrt(np.bincount(grams.sentence, weight**2, len(lengths)))

            # Each n-gram that a reference has in common with its row's answer, in both.
            own = np.flatnonzero(~theirs)
            there = np.flatnonzero(theirs & np.isin(keys, keys[own]))
            here = own[np.searchsorted(keys[own], keys[there])]
            products = np.minimum(weight[here], weight[there]) * weight[there]
            common = np.bincount(grams.sentence[there], products, len(lengths))
            similarity += common / np.maximum(norms * norms[answer_of[row_of]], 1e-30)

            matched = np.zeros(len(keys))
            np.maximum.at(matched, here, np.minimum(grams.times[here], grams.times[there]))
            matches = bootstrap.sums(np.bincount(row_of[grams.sentence], matched, rows))
            precision *= matches / bootstrap.sums((lengths[answer_of] - n).clip(0)).clip(1)

        gaps = lengths - lengths[answer_of[row_of]]
        similarity *= np.exp(-(gaps**2.0) / (2 * _LENGTH_SIGMA**2))
        cider = 10 / _LONGEST * np.bincount(row_of, similarity) / (sizes - 1)

        # BLEU's brevity penalty is against the nearest reference length, the shorter on a tie.
        nearness = np.where(is_reference, np.abs(gaps).astype(np.int64) << 32 | lengths, 1 << 62)
        nearest = np.minimum.reduceat(nearness, answer_of) & 0xFFFFFFFF
        shortfall = bootstrap.sums(nearest) / bootstrap.sums(lengths[answer_of]).clip(1)
        bleu = precision ** (1 / _LONGEST) * np.exp(np.minimum(1 - shortfall, 0))
        return {
            "cider_d": bootstrap.mean(cider),
            "bleu4": Estimate(float(bleu[0]), bleu[1:]),
        }, cider
