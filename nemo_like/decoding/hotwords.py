"""Favours a list of terms, but only where one is written whole.

Raising a term's first tokens would bend every word that starts like one. So the search keeps to its own
choices, and follows a few trials beside them: texts that are in the middle of a term. A trial that finishes
its term gains a bonus and competes with the others. One that does not is dropped, and has changed nothing.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_like.nn.decoder import Decoder

NUM_TRIALS = 3
# The token after a term, which shows that its word has ended, is one of this many likeliest.
NUM_LIKELIEST = 4
# The rest are in nats. A term's bonus is this fraction of its surprisal, less that of an everyday word.
_BONUS_FRACTION, _EVERYDAY_SURPRISAL = 0.5, 5.0
# The most for each token. A trial is taken to be worth that, until it has finished.
_BONUS_PER_TOKEN = 4.0
# Each term of a longer list than this is less likely to be spoken, in proportion.
_SHORT_LIST = 25
# How far a term's first token, and each later one, may be behind the likeliest.
_MAX_FIRST_GAP, _MAX_LATER_GAP = 4.0, 7.0
# How much of the first gap comes off the bonus. Models get a rare word's start right, if nothing else.
_FIRST_GAP_FRACTION = 0.5
# A bonus is at most the first plus this fraction of what the term cost, or writing terms would pay in itself.
_MAX_GAIN, _MAX_REFUND = 1.5, 0.8
# A term that comes again after no more tokens than this gets nothing, since that is how loops start.
_REPEAT_TOKENS = 2

Tokens = tuple[int, ...]


class Term(NamedTuple):
    """One hotword, as the token sequences that can spell it."""

    spellings: tuple[Tokens, ...]
    # False where there are no spaces, or endings are joined on, so that any token may follow it.
    needs_boundary: bool = True


@dataclass(eq=False)
class _Node:
    """A node in the trie of all spellings. `term` is the one that ends here."""

    depth: int = 0
    children: dict[int, "_Node"] = field(default_factory=dict)
    term: Term | None = None


class _Match(NamedTuple):
    """A term that a text has begun."""

    node: _Node
    # How far its first token was behind the likeliest, in nats.
    first_gap: float
    # The negative log-probability of its tokens so far.
    cost: float


@dataclass(frozen=True, eq=False)
class Prefix:
    """A text that the search is extending: one of a clip's beams, or a trial."""

    tokens: Tokens = ()
    # Its log-probability, with the bonuses of the terms that it has finished.
    score: float = 0.0
    # The place, among its clip's prefixes of the step before, of the one that it continues.
    parent: int = 0
    # The terms that its last tokens begin, the longest first.
    matches: tuple[_Match, ...] = ()
    is_trial: bool = False


def _is_repeat(term: Term, before: Tokens) -> bool:
    ends = range(len(before), max(len(before) - _REPEAT_TOKENS - 1, 0), -1)
    return any(before[:end][-len(spelling) :] == spelling for end in ends for spelling in term.spellings)


class Hotwords:
    """A list of terms, which tells the search how each prefix may go on and what that earns."""

    def __init__(
        self, terms: Sequence[Term], surprisal: Callable[[Tokens], float], is_boundary: Callable[[int], bool]
    ) -> None:
        """`surprisal` is asked only of finished terms. `is_boundary` tells if a token ends a word."""
        self._surprisal, self._is_boundary = cache(surprisal), cache(is_boundary)
        self._root, self._dilution = _Node(), math.log(max(len(terms) / _SHORT_LIST, 1))
        for term in terms:
            for spelling in term.spellings:
                node = self._root
                for token in spelling:
                    node = node.children.setdefault(token, _Node(node.depth + 1))
                node.term = term
        self._first_tokens = torch.tensor(list(self._root.children), dtype=torch.long)

    def _worth(self, term: Term) -> float:
        """The rarer a word is to the model, the more it underrates one that the user expects."""
        # A capital can split a common word into more tokens, which makes it no rarer.
        rarity = _BONUS_FRACTION * (min(map(self._surprisal, term.spellings)) - _EVERYDAY_SURPRISAL)
        return min(rarity, _BONUS_PER_TOKEN * min(map(len, term.spellings))) - self._dilution

    def _bonuses(self, prefix: Prefix, likeliest: Sequence[int], beam: int) -> dict[int, float]:
        """For each next token that would finish a term, what it earns."""
        bonuses: dict[int, float] = {}
        for node, first_gap, cost in prefix.matches:
            if (term := node.term) is None or _is_repeat(term, prefix.tokens[: -node.depth]):
                continue
            for token in [t for t in likeliest if not term.needs_boundary or self._is_boundary(t)][:beam]:
                bonus = min(
                    self._worth(term) - _FIRST_GAP_FRACTION * first_gap, _MAX_GAIN + _MAX_REFUND * cost
                )
                if bonus > bonuses.get(token, 0.0):
                    bonuses[token] = bonus
        return bonuses

    def extend(
        self, prefix: Prefix, place: int, log_probs: Tensor, likeliest: Sequence[int], beam: int
    ) -> Iterator[Prefix]:
        """The prefixes that are one token longer. `likeliest` are the best of `log_probs` (vocabulary,)."""
        best, bonuses = float(log_probs[likeliest[0]]), self._bonuses(prefix, likeliest, beam)
        ordinary = [*([] if prefix.is_trial else likeliest[:beam]), *bonuses]
        first = self._first_tokens[best - log_probs[self._first_tokens] <= _MAX_FIRST_GAP].tolist()
        tokens = [*ordinary, *first, *(token for match in prefix.matches for token in match.node.children)]
        costs = dict(zip(tokens, log_probs[tokens].neg().tolist(), strict=True))
        matches: dict[int, list[_Match]] = {token: [] for token in ordinary}
        for node, first_gap, cost in prefix.matches:
            for token, child in node.children.items():
                if best + costs[token] <= _MAX_LATER_GAP:
                    matches.setdefault(token, []).append(_Match(child, first_gap, cost + costs[token]))
        for token in first:
            if not prefix.is_trial or token in bonuses:
                match = _Match(self._root.children[token], best + costs[token], costs[token])
                matches.setdefault(token, []).append(match)
        for token, own in matches.items():
            score = prefix.score - costs[token] + bonuses.get(token, 0.0)
            # The likeliest always goes on, so that a network whose output is NaN still ends.
            if score > -math.inf or (token == likeliest[0] and not prefix.is_trial):
                yield Prefix(
                    (*prefix.tokens, token), score, place, tuple(own), is_trial=token not in ordinary
                )


def survivors(candidates: Iterable[Prefix], beam: int) -> list[Prefix]:
    """The best `beam` prefixes, and then the trials that promise most."""
    ranked = sorted(candidates, key=lambda prefix: -prefix.score)
    kept = [prefix for prefix in ranked if not prefix.is_trial][:beam]
    others = [prefix for prefix in ranked if prefix.matches and prefix not in kept]
    others.sort(key=lambda prefix: -prefix.score - _BONUS_PER_TOKEN * prefix.matches[0].node.depth)
    return kept + [replace(prefix, is_trial=True) for prefix in others[:NUM_TRIALS]]


@torch.no_grad()
def text_only_surprisal(decoder: Decoder, prompt: Sequence[int], eos_id: int, tokens: Tokens) -> float:
    """The negative log-probability that a text starts with `tokens`, to a decoder that is given no audio."""
    device = decoder.positions.device
    blank = decoder.positions.new_zeros(1, 1, decoder.config.width)
    cross = decoder.cross_cache(blank, torch.ones(1, dtype=torch.long, device=device))
    ids = torch.tensor([[*prompt, *tokens][: decoder.config.max_positions]], device=device)
    logits = decoder.logits(decoder(ids, cross)[0, len(prompt) - 1 : -1])
    logits[:, eos_id] = -torch.inf
    return -float(logits.log_softmax(dim=-1).gather(1, ids[0, len(prompt) :, None]).sum())
