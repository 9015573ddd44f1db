"""Rules that steer a search. Filters and biases change the next token's logits in place.

The last ones find tokens that repeat. Whether that is a loop depends on the audio, which callers know.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Takes the logits (rows, vocabulary) and the number of tokens generated so far.
LogitFilter = Callable[[Tensor, int], None]
# Takes one row's logits (vocabulary,) and the tokens that it has generated.
Bias = Callable[[Tensor, Sequence[int]], None]
# Takes a clip's index and its likeliest unfinished text, after each step. A text that it stops is truncated.
StopRule = Callable[[int, Sequence[int]], bool]

# Text starts within the first second, which has this many time tokens.
_MAX_FIRST_TIME = 50


def suppress(token_ids: Sequence[int], device: torch.device, *, only_first: bool = False) -> LogitFilter:
    """Forbids these tokens at every step, or only at the first."""
    index = torch.tensor(token_ids, dtype=torch.long, device=device)

    def apply(logits: Tensor, step: int) -> None:
        if step == 0 or not only_first:
            logits.index_fill_(1, index, -torch.inf)

    return apply


def timestamp_rules(first_time: int, eos_id: int) -> Bias:
    """Whisper's rules: each stretch of text lies between two times, which never go backwards.

    `first_time` is the id of the token for 0 s.
    """

    def apply(logits: Tensor, tokens: Sequence[int]) -> None:
        logits[eos_id + 1 : first_time] = -torch.inf
        if not tokens:
            logits[:first_time] = logits[first_time + _MAX_FIRST_TIME + 1 :] = -torch.inf
            return
        has_opened = tokens[-1] >= first_time and (len(tokens) == 1 or tokens[-2] >= first_time)
        has_closed = tokens[-1] >= first_time and not has_opened
        if has_opened:
            logits[first_time:] = -torch.inf
        elif has_closed:
            logits[:eos_id] = -torch.inf
        logits[first_time : max(tokens) + (not has_closed)] = -torch.inf
        # The chance of a time is spread over many tokens, so together they compete with the best other one.
        if logits[first_time:].logsumexp(dim=0) > logits[:first_time].max():
            logits[:first_time] = -torch.inf

    return apply


@dataclass(frozen=True)
class Repeat:
    """A span `tokens[start:end]` that repeats its first `period` tokens, the last time perhaps in part."""

    start: int
    end: int
    period: int

    @property
    def count(self) -> int:
        return (self.end - self.start) // self.period

    @property
    def num_copied(self) -> int:
        return self.end - self.start - self.period


def _longest(repeats: list[Repeat]) -> Repeat | None:
    return max((r for r in repeats if r.count > 1), key=lambda repeat: repeat.num_copied, default=None)


def closing_repeat(tokens: Sequence[int]) -> Repeat | None:
    """The longest repeat that reaches the last token."""
    repeats, end = [], len(tokens)
    for period in range(1, end // 2 + 1):
        start = end - period
        while start and tokens[start - 1] == tokens[start - 1 + period]:
            start -= 1
        if end - start >= 2 * period:
            repeats.append(Repeat(start, end, period))
            if 2 * repeats[-1].num_copied >= end:
                break  # Multiples of this period would only find it again.
    return _longest(repeats)


def longest_repeat(tokens: Sequence[int]) -> Repeat | None:
    """The repeat that copies the most tokens, wherever it lies."""
    repeats = []
    for period in range(1, len(tokens) // 2 + 1):
        start = 0
        for end in range(period, len(tokens) + 1):
            if end == len(tokens) or tokens[end] != tokens[end - period]:
                if end - start >= 2 * period:
                    repeats.append(Repeat(start, end, period))
                start = end - period + 1
    return _longest(repeats)
