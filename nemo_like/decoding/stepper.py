"""Runs the decoder for a search, a token at a time, and keeps its caches in step with the search's rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_like.nn.cache import CrossCache, SelfCache
from nemo_like.nn.decoder import Decoder

Prompts = Sequence[Sequence[int]]

# Most texts end within so many tokens. Room for the longest would take as much memory as the audio's keys.
_FIRST_CAPACITY = 64


def left_padded(prompts: Prompts, width: int, device: torch.device) -> tuple[Tensor, list[int]]:
    """Each prompt `width` times, (rows, longest), and how much padding each row has."""
    longest, rows = max(map(len, prompts)), [prompt for prompt in prompts for _ in range(width)]
    padding = [longest - len(row) for row in rows]
    return torch.tensor([[0] * (longest - len(row)) + list(row) for row in rows], device=device), padding


class Stepper:
    """Each clip has `width` neighbouring rows. One that has ended leaves the caches, and costs no more.

    A search calls `logits`, `feed` and `keep` in turn. A clip's place is its index among those that are left.
    """

    def __init__(
        self, decoder: Decoder, cross: CrossCache, prompts: Prompts, width: int, max_new_tokens: int
    ) -> None:
        self._decoder, self._cross, self.width = decoder, cross, width
        self._pending, padding = left_padded(prompts, width, cross.keys[0].device)
        self._cache = SelfCache(cross, padding, self._pending.shape[1] + min(max_new_tokens, _FIRST_CAPACITY))
        self._parents: Tensor | None = None

    def logits(self, rows: list[int] | None, with_queries: bool) -> tuple[Tensor, Tensor | None]:
        """(rows, vocabulary), where no `rows` is all of them.

        And if asked, the cross-attention queries (clips, layers, heads, head width) of a greedy search.
        """
        queries: list[Tensor] = []
        on_queries = (lambda _, own: queries.append(own[:, :, -1])) if with_queries else None
        hidden = self._decoder(self._pending, self._cross, self._cache, on_queries)[:, -1]
        logits = self._decoder.logits(hidden if rows is None else hidden[rows])
        return logits, torch.stack(queries, dim=1) if queries else None

    def feed(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """`tokens` (clips, width) continue each clip's rows `parents` (clips, width), or else their own."""
        self._pending, self._parents = tokens, parents

    def keep(self, places: list[int]) -> None:
        """Goes on with only these clips, in this order."""
        tokens, parents = self._pending, self._parents
        if len(places) < len(tokens) or parents is not None:
            index = torch.tensor(places, dtype=torch.long, device=tokens.device)
            rows = index if parents is None else (index[:, None] * self.width + parents[index]).flatten()
            self._cache.select(rows)
            self._cross.select(index)
            tokens = tokens[index]
        self._pending = tokens.reshape(-1, 1)

    def widen(self, width: int) -> None:
        """Gives each clip that many rows, each a copy of its first. It comes before the first `feed`."""
        old, first = self._cache, slice(None, None, self.width)
        padding = old.padding[first].repeat_interleave(width).tolist()
        self._cache, self.width = SelfCache(self._cross, padding, old.keys[0].shape[2]), width
        for layer, pair in enumerate(zip(old.keys, old.values, strict=True)):
            self._cache.write(layer, *(t[first, :, : old.length].repeat_interleave(width, 0) for t in pair))
        self._cache.advance(old.length)

    def audio_keys(self, place: int) -> list[Tensor]:
        """One clip's cross-attention keys (heads, frames, head width), for each layer."""
        return [self._cross.clip_keys(layer, place) for layer in range(len(self._cross.keys))]
