"""Words with their times: how they group into segments, and how those of overlapping chunks are merged.

Text alone cannot tell a word that two chunks both heard from one that was said twice, so times decide.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from nemo_like.text.normalizers import basic
from nemo_like.text.words import Break, breaks_between, with_leading_space

_SEGMENT_PAUSE_SECONDS = 1.0
_MAX_SEGMENT_SECONDS = 15.0


@dataclass(frozen=True)
class Word:
    """A word with its punctuation, its start and end in seconds, and the model's confidence in it.

    Outside a segment, `word` has any space before it too, so that words join to their text.
    """

    start: float
    end: float
    word: str
    confidence: float

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2


@dataclass(frozen=True)
class Segment:
    """A sentence, or a part of one between pauses, with its times and its words."""

    start: float
    end: float
    text: str
    confidence: float
    words: tuple[Word, ...]
    # The spoken language. None where it was stored without one.
    language: str | None = None
    # From 0, where the channels were transcribed apart.
    channel: int | None = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        words = tuple(Word(**word) for word in stored["words"])
        fields = {name: stored[name] for name in ("start", "end", "text", "confidence")}
        return cls(**fields, words=words, language=stored.get("language"), channel=stored.get("channel"))


def spaced_words(segment: Segment) -> Iterator[Word]:
    """The segment's words, each with the space before it again."""
    reached = 0
    for word in segment.words:
        end = segment.text.index(word.word, reached) + len(word.word)
        yield replace(word, word=segment.text[reached:end] if reached else with_leading_space(word.word))
        reached = end


def joined(words: Sequence[Word]) -> str:
    """The text of words that have their spaces."""
    return "".join(word.word for word in words).strip()


def in_order(words: Sequence[Word]) -> list[Word]:
    """The words with their times rounded to the millisecond, and none starting before the last has ended."""
    ordered, reached = [], 0.0
    for word in words:
        start = max(round(word.start, 3), reached)
        reached = max(round(word.end, 3), start)
        ordered.append(replace(word, start=start, end=reached))
    return ordered


def divide(words: Sequence[Word], fits: Callable[[Sequence[Word]], bool]) -> Iterator[Sequence[Word]]:
    """Halves at pauses and punctuation until each part fits, or is one word."""
    if len(words) < 2 or fits(words):
        yield words
        return
    breaks = breaks_between([word.word for word in words])

    def merit(place: int) -> tuple[bool, float]:
        kind, pause = breaks[place - 1], min(words[place].start - words[place - 1].end, 1.0)
        balance = math.sin(math.pi * place / len(words))
        # The times of single characters show pauses that are not there.
        weight = 0.4 if kind is Break.PHRASE else 2.0
        return kind is not Break.BOUND, balance * (max(kind.value, 0.01) + weight * pause)

    place = max(range(1, len(words)), key=merit)
    yield from divide(words[:place], fits)
    yield from divide(words[place:], fits)


def _segment(words: Sequence[Word]) -> Segment:
    bare = tuple(replace(word, word=word.word.strip()) for word in words)
    confidence = round(fmean(word.confidence for word in words), 3)
    return Segment(words[0].start, words[-1].end, joined(words), confidence, bare)


def segments_of(words: Sequence[Word]) -> list[Segment]:
    """A segment ends with a sentence or at a long pause, and one that is still too long is divided."""
    runs: list[list[Word]] = []
    breaks = [Break.SENTENCE, *breaks_between([word.word for word in words])]
    for kind, word in zip(breaks, words, strict=False):
        # A speaker may hesitate between "Dr." and a name.
        pause = _SEGMENT_PAUSE_SECONDS * (2 if kind is Break.BOUND else 1)
        if kind is Break.SENTENCE or word.start - runs[-1][-1].end >= pause:
            runs.append([])
        runs[-1].append(word)
    return [
        _segment(part)
        for run in runs
        for part in divide(run, lambda part: part[-1].end - part[0].start <= _MAX_SEGMENT_SECONDS)
    ]


# More words, or characters of an unspaced script, than fit into the one-second overlap.
SEAM_WORDS = 10
# How far apart two chunks may time the same word. A longer run of equal words is allowed more.
_TOLERANCE_SECONDS, _MAX_TOLERANCE_SECONDS = 0.4, 1.0
_SECONDS_A_WORD_OUTWEIGHS = 0.05
_GAP_SECONDS = 0.15


@dataclass(frozen=True)
class Seam:
    """Where two chunks join: how many words to drop from the end of one and from the start of the next."""

    num_closing: int
    num_opening: int
    # The new spelling of the first word that stays in the next chunk, if both chunks heard it.
    shared_word: str | None = None


def _shared_run(closing: Sequence[Word], opening: Sequence[Word]) -> tuple[int, int, int] | None:
    """Where the same words at the same times start in each, and their number."""
    left, right = ([basic(word.word).split() for word in words] for words in (closing, opening))
    candidates = []
    for i in range(len(left)):
        for j in range(len(right)):
            run = 0
            while i + run < len(left) and j + run < len(right) and left[i + run] == right[j + run]:
                run += 1
            if not run:
                continue
            gap = fmean(abs(closing[i + k].middle - opening[j + k].middle) for k in range(run))
            if gap <= min(_TOLERANCE_SECONDS * run, _MAX_TOLERANCE_SECONDS):
                candidates.append((gap - _SECONDS_A_WORD_OUTWEIGHS * run, (i, j, run)))
    return min(candidates)[1] if candidates else None


def find_seam(closing: Sequence[Word], opening: Sequence[Word], overlap: tuple[float, float]) -> Seam:
    """Where to join two chunks: `closing` ends one, `opening` starts the next, and both cover `overlap`."""
    if (shared := _shared_run(closing, opening)) is not None:
        i, j, run = shared
        # Models skip words that repeat. The new chunk's stay if the old one has a gap in their place.
        lag = fmean(opening[j + k].middle - closing[i + k].middle for k in range(run))
        gap_start = closing[i - 1].end + lag + _GAP_SECONDS if i else math.inf
        if num_skipped := sum(word.middle > gap_start for word in opening[:j]):
            return Seam(len(closing) - i, j - num_skipped)
        old, new = closing[i + run // 2].word, opening[j + run // 2].word
        # The new chunk heard what follows and so punctuates rightly. The old one knows the space and capital.
        space, old, new = old[: len(old) - len(old.lstrip())], old.lstrip(), new.lstrip()
        initial = old[0] if old[0].lower() == new[0].lower() else new[0]
        return Seam(len(closing) - i - run // 2, j + run // 2, space + initial + new[1:])

    # Each chunk is trusted on its own side of the middle, and beyond it where the other heard nothing.
    num_kept = sum(word.middle < fmean(overlap) for word in closing)
    reached = max(closing[num_kept - 1].end if num_kept else 0.0, overlap[0])
    num_dropped = sum(word.middle < min(reached, overlap[1]) for word in opening)
    resumes = opening[num_dropped].start if num_dropped < len(opening) else overlap[1]
    num_kept += sum(word.middle < resumes for word in closing[num_kept:])
    return Seam(len(closing) - num_kept, num_dropped)
