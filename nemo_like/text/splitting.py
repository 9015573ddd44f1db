"""Spells tokens with smaller ones at random (as in BPE dropout, Provilkov et al., 2020).

A small corpus in a new language meets most of its tokens once or never. Their parts it meets often.
"""

import json
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from nemo_like.text import pieces
from nemo_like.text.canary import CanaryTokenizer
from nemo_like.text.prompt import Tokenizer
from nemo_like.text.whisper import WhisperTokenizer


def _merges(tokenizer: Tokenizer) -> Iterator[tuple[int, int, int]]:
    """A token and two that spell it. Its likeliest two come first."""
    if isinstance(tokenizer, WhisperTokenizer):
        model = json.loads(tokenizer.definition)["model"]
        for merge in model["merges"]:
            left, right = merge.split(" ") if isinstance(merge, str) else merge
            yield model["vocab"][left + right], model["vocab"][left], model["vocab"][right]
    elif isinstance(tokenizer, CanaryTokenizer):
        for name, part in tokenizer.parts.items():
            numbered = enumerate(part.pieces, start=tokenizer.offsets[name])
            ids = {
                p.piece: token
                for token, p in numbered
                if p.type == pieces.NORMAL and not pieces.is_special(p)
            }
            for text, token in ids.items():
                halves = ((text[:cut], text[cut:]) for cut in range(len(text) - 1, 0, -1))
                yield from ((token, ids[a], ids[b]) for a, b in halves if a in ids and b in ids)


class TokenSplitter:
    def __init__(self, tokenizer: Tokenizer, share: float, suppressed: Collection[int]) -> None:
        self._share = share
        self._halves: dict[int, tuple[int, int]] = {}
        for token, left, right in _merges(tokenizer):
            # The model would learn a spelling that decoding forbids.
            if left not in suppressed and right not in suppressed:
                self._halves.setdefault(token, (left, right))

    def split(self, tokens: Iterable[int], generator: np.random.Generator) -> list[int]:
        spelt = []
        for token in tokens:
            is_split = token in self._halves and generator.random() < self._share
            spelt += self.split(self._halves[token], generator) if is_split else [token]
        return spelt
