"""Finds tokens that repeat back to back. Whether that is a loop depends on the audio, which callers know."""

from collections.abc import Sequence
from dataclasses import dataclass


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
