"""Cuts a recording whose transcript has been matched into the windows to keep and the spans to drop."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from nemo_like.text.alignment import Match
from nemo_like.text.segments import Word, divide, joined

_PAUSE_SECONDS, _LONG_PAUSE_SECONDS = 0.12, 2.0
# Of the pause on each side of a window, so that no word is clipped.
MARGIN_SECONDS = 0.5
# How much sound text is given up to cut beside a disagreement at a pause, rather than between two words.
_MAX_RETREAT_SECONDS = 3.0


@dataclass(frozen=True)
class Excerpt:
    start: float
    end: float
    text: str
    heard: str = ""
    # Why it is dropped. None if it is kept.
    reason: str | None = None


def _reason(matches: Sequence[Match]) -> str:
    faults = [match for match in matches if not match.agrees]
    written, heard = sum(len(m.text) for m in faults), sum(len(joined(m.heard)) for m in faults)
    if 2 * min(written, heard) > max(written, heard):
        return "text and speech differ"
    return "text not spoken" if written > heard else "speech not in the text"


def _keepable(matches: Sequence[Match]) -> list[bool]:
    """Those that agree, less the few between a disagreement and the nearest pause."""
    pauses, reached = [], float("-inf")
    for match in matches:
        pauses.append(match.heard[0].start - reached if match.heard else None)
        reached = match.heard[-1].end if match.heard else reached
    # The pause before each match, and after the last. One that was not heard stands in the next pause.
    before = [float("inf")]
    for pause in reversed(pauses):
        before.append(before[-1] if pause is None else pause)
    before.reverse()

    keep = [match.agrees for match in matches]
    for fault in (index for index, match in enumerate(matches) if not match.agrees):
        for step in (-1, 1):
            given_up, index, seconds = [], fault + step, 0.0
            while 0 <= index < len(matches) and matches[index].agrees and seconds <= _MAX_RETREAT_SECONDS:
                if before[index + (step < 0)] >= _PAUSE_SECONDS:
                    break
                given_up.append(index)
                seconds += matches[index].heard[-1].end - matches[index].heard[0].start
                index += step
            for index in given_up if seconds <= _MAX_RETREAT_SECONDS else []:
                keep[index] = False
    return keep


def _windows(matches: Sequence[Match], fits: Callable[[Sequence[Word]], bool]) -> Iterator[Excerpt]:
    runs: list[list[Word]] = []
    for match in matches:
        word = Word(match.heard[0].start, match.heard[-1].end, match.text, 1.0)
        if not runs or word.start - runs[-1][-1].end >= _LONG_PAUSE_SECONDS:
            runs.append([])
        runs[-1].append(word)
    for part in (part for run in runs for part in divide(run, fits)):
        reason = None if fits(part) else "too long to cut"
        yield Excerpt(part[0].start, part[-1].end, joined(part), reason=reason)


def cut_excerpts(
    matches: Sequence[Match], span: tuple[float, float], fits: Callable[[Sequence[Word]], bool]
) -> list[Excerpt]:
    """In order, within the recording's `span`. `fits` says whether some words can be one window."""
    excerpts: list[Excerpt] = []
    for is_kept, group in itertools.groupby(
        zip(_keepable(matches), matches, strict=True), lambda pair: pair[0]
    ):
        run = [match for _, match in group]
        if is_kept:
            excerpts += _windows(run, fits)
            continue
        heard, text = [word for match in run for word in match.heard], "".join(match.text for match in run)
        reached = excerpts[-1].end if excerpts else span[0]
        start, end = (heard[0].start, heard[-1].end) if heard else (reached, reached)
        excerpts.append(Excerpt(start, end, text.strip(), joined(heard), _reason(run)))

    # Each window grows into the pauses beside it, by at most half of one that it shares with other speech.
    spoken = [
        index
        for index, excerpt in enumerate(excerpts)
        if excerpt.reason is None or excerpt.end > excerpt.start
    ]
    middles = [(excerpts[a].end + excerpts[b].start) / 2 for a, b in itertools.pairwise(spoken)]
    for index, (earliest, latest) in zip(
        spoken, itertools.pairwise([span[0], *middles, span[1]]), strict=False
    ):
        if (window := excerpts[index]).reason is None:
            start, end = (
                max(window.start - MARGIN_SECONDS, earliest),
                min(window.end + MARGIN_SECONDS, latest),
            )
            excerpts[index] = Excerpt(
                start, end, window.text, reason=None if end > start else "text not spoken"
            )
    return excerpts
