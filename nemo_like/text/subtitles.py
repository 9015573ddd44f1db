"""Writes timed words as SRT or WebVTT cues that are comfortable to read."""

import html
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nemo_like.logging import printable
from nemo_like.text.breaks import Break, breaks_between
from nemo_like.text.timed import Segment, Word, divide, joined, spaced_words

# Broadcasters' usual limits: two lines of 42 columns, shown for 1 to 7 seconds.
LINE_WIDTH = 42
_MIN_SECONDS, _MAX_SECONDS = 1.0, 7.0
_COLUMNS_A_SECOND = 17
# Where speech leaves no more room than this, a cue delays the next.
_BRIEFEST_SECONDS = 0.3


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if unicodedata.category(c) != "Mn")


def _showable(segment: Segment) -> Iterator[Word]:
    for word in spaced_words(segment):
        text = printable(re.sub(r"\s+", " ", word.word))
        # A word that no line can hold, such as an address, is broken anywhere.
        size = len(text) if _width(text.strip()) <= LINE_WIDTH else LINE_WIDTH // 2
        pace = (word.end - word.start) / len(text)
        for place in range(0, len(text), size):
            part = text[place : place + size]
            start = word.start + place * pace
            yield replace(word, start=start, end=start + len(part) * pace, word=part)


def _lines(words: Sequence[Word]) -> list[str]:
    """One or two, or none if no good break lets both fit."""
    if len(words) == 1 or _width(joined(words)) <= LINE_WIDTH:
        return [joined(words)]
    choices = []
    for place, kind in enumerate(breaks_between([word.word for word in words]), start=1):
        pair = [joined(words[:place]), joined(words[place:])]
        first, second = map(_width, pair)
        if kind is not Break.BOUND and first and second:
            choices.append((kind.value * math.sin(math.pi * first / (first + second)) ** 2, kind, pair))
    choices.sort(key=lambda choice: -choice[0])
    for _, kind, pair in choices:
        if max(map(_width, pair)) <= LINE_WIDTH:
            # Two cues that part at a comma are better than a guess at where a word ends.
            return [] if kind is Break.PHRASE and choices[0][1].value > Break.WORD.value else pair
    return []


def _fits(words: Sequence[Word]) -> bool:
    if words[-1].end - words[0].start > _MAX_SECONDS or _width(joined(words)) > 2 * LINE_WIDTH + 1:
        return False
    lines = _lines(words)
    return bool(lines) and max(map(_width, lines)) <= LINE_WIDTH


def cues_of(segments: Sequence[Segment]) -> Iterator[tuple[float, float, list[str]]]:
    groups: list[list[Word]] = []
    for segment in segments:
        for words in divide(list(_showable(segment)), _fits):
            if (
                groups
                and words[0].start - groups[-1][0].start < _MIN_SECONDS
                and _fits([*groups[-1], *words])
            ):
                groups[-1] += words
            else:
                groups.append(list(words))
    end = 0.0
    for words, following in zip(groups, [*(group[0].start for group in groups[1:]), math.inf], strict=False):
        start = max(words[0].start, end)
        wanted = max(words[-1].end, start + max(_MIN_SECONDS, _width(joined(words)) / _COLUMNS_A_SECOND))
        end = max(min(wanted, following, start + _MAX_SECONDS), start + _BRIEFEST_SECONDS)
        yield start, end, _lines(words)


def timecode(seconds: float, separator: str = ".") -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return (
        f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{separator}{milliseconds % 1000:03}"
    )


def _inert(line: str) -> str:
    """SRT has no escapes, so what a player would obey gets a look-alike."""
    return re.sub(r"<(?=\s*[/\w])(?!\s*\d)", "‹", line).replace("-->", "--›").replace("{", "｛")


def subtitle_lines(segments: Sequence[Segment], format: str) -> list[str]:
    lines = ["WEBVTT", ""] if format == "vtt" else []
    for number, (start, end, text) in enumerate(cues_of(segments), start=1):
        if format == "vtt":
            lines += [
                f"{timecode(start)} --> {timecode(end)}",
                *(html.escape(t, quote=False) for t in text),
                "",
            ]
        else:
            lines += [str(number), f"{timecode(start, ',')} --> {timecode(end, ',')}", *map(_inert, text), ""]
    return lines
