"""Reads and writes SubRip and WebVTT subtitles, and reads the labels that Audacity and ELAN export."""

import csv
import html
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nemo_like.errors import InputError
from nemo_like.logging import printable
from nemo_like.text.segments import Segment, Word, divide, joined, spaced_words
from nemo_like.text.words import Break, breaks_between, with_leading_space

_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[.,](\d{1,9}))?"
_TIMING = re.compile(rf"{_TIME}\s*-{{1,3}}>\s*{_TIME}(?:\s.*)?")
_BROKEN_TIMING = re.compile(r"-?\d[\d:.,]*\s*-->")
_COMMENT = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")
_VOICE = re.compile(r"<v(?:\.[\w.-]{1,99})?\s([^<>]{1,200})>")
_WORD_TIME = re.compile(r"<\d[\d:.]{4,14}>")
# Only the formats' own tags: a < in speech stays.
_MARKUP = re.compile(
    r"<rt>[^<]{0,200}</rt>|</?(?:[bciuv]|font|lang|ruby|rt)(?:[ .][^<>]{0,200})?>|\{\\[^{}]{0,200}\}",
    re.IGNORECASE,
)
_ENTITY = re.compile(r"&#?\w{1,8};")
# Scrolling captions hold each finished line for a hundredth of a second.
_HOLD_SECONDS = 0.011
_MIN_LINGERING_CUES = 5
_SPEAKER_LABEL = re.compile(r"([^\s:][^:.!?]{0,59}(?:\.[^:.!?]{0,30}){0,2}): +(\S.*)")
_MAX_NAME_WORDS = 6
_LABEL_TIME = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,2}):)?(\d{1,9})(?:[.,](\d{1,9}))?")
# Times so exact tell labels from speech even where a spreadsheet or an editor has replaced the tabs.
_EXACT_SPAN = re.compile(r'\d[.:]\d+"?(,)"?\d+[.:]\d|\d[.,:]\d+"?(;)"?\d+[.,:]\d')
_SPACED_SPAN = re.compile(r"^(\d+[.,]\d{6}) +(\d+[.,]\d{6})(?: +|$)", re.MULTILINE)
_LABEL_HEADER = re.compile(
    r"(^|\t)(begin|start|onset|from)[^\t]*\t(.*\t)?(end|stop|offset|to)", re.IGNORECASE
)


@dataclass(frozen=True)
class Cue:
    """One subtitle or label: its start and end in seconds, its text, and its speaker if it names one."""

    start: float
    end: float
    text: str
    speaker: str | None = None


# Reading subtitles


def parse_cues(text: str, name: str) -> list[Cue]:
    """The cues that have text, in time order and without markup. `name` is for messages."""
    blocks = _blocks(text, name)
    if not blocks:
        raise InputError(
            f"{name} has no cues. Give subtitles with lines such as 00:00:01,000 --> 00:00:02,500."
        )
    # Automatic captions scroll: each cue first shows the line before again.
    scrolls = "><c>" in text or any(
        end - start < _HOLD_SECONDS and lines and lines == before[-1:]
        for (_, _, before), (start, end, lines) in itertools.pairwise(blocks)
    )
    cues, last_line = [], None
    for start, end, lines in blocks:
        said = [plain for plain in map(_plain, lines) if plain]
        if scrolls and said[:1] == [last_line] and not _WORD_TIME.search(lines[0]):
            said.pop(0)
        if said:
            last_line = said[-1]
            voices = {voice.strip() for line in lines for voice in _VOICE.findall(line)}
            joined = "".join(map(with_leading_space, said)).strip()
            cues.append(Cue(start, end, joined, voices.pop() if len(voices) == 1 else None))
    cues = _with_speakers(cues, name.lower().endswith(".transcript.vtt"))
    return _without_lingering(sorted(cues, key=lambda cue: cue.start))


def _blocks(text: str, name: str) -> list[tuple[float, float, list[str]]]:
    """Each cue's times and lines. A timing line starts a cue, so stray blank lines do no harm."""
    blocks: list[tuple[float, float, list[str]]] = []
    is_vtt = text.lstrip().upper().startswith("WEBVTT")
    lines: list[str] = []
    num_adjacent, in_comment, is_numbered = 0, False, False
    for number, line in enumerate((line.strip().strip("\ufeff\x1a") for line in text.split("\n")), start=1):
        if timing := _TIMING.fullmatch(line):
            start, end = _seconds(*timing.groups()[:4]), _seconds(*timing.groups()[4:])
            if end < start:
                raise InputError(f"{name} line {number}: the cue ends before it starts. Correct its times.")
            has_number = bool(lines) and lines[-1].isdigit()
            is_numbered = is_numbered if blocks else has_number
            # The line before is this cue's number or name, unless it is the last cue's text.
            if lines and ((has_number and is_numbered) or (num_adjacent == 1 and (is_vtt or has_number))):
                lines.pop()
            lines, num_adjacent, in_comment = [], 2, False
            blocks.append((start, end, lines))
        elif _BROKEN_TIMING.match(line):
            raise InputError(
                f"{name} line {number} has times that cannot be read: {line[:60]}. "
                "Write them as 00:01:02,500 --> 00:01:04,000."
            )
        elif not line:
            num_adjacent, in_comment = 0, False
        elif in_comment or (is_vtt and not num_adjacent and _COMMENT.match(line)):
            in_comment = True
        else:
            lines.append(line)
            num_adjacent += 1
    return blocks


def _seconds(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> float:
    return round(int(hours or 0) * 3600 + int(minutes) * 60 + float(f"{seconds}.{fraction or 0}"), 6)


def _plain(line: str) -> str:
    bare = _WORD_TIME.sub("", _MARKUP.sub("", line)).replace("\\N", " ")
    return " ".join(_ENTITY.sub(lambda match: html.unescape(match[0]), bare).split())


def _with_speakers(cues: list[Cue], is_zoom: bool) -> list[Cue]:
    """Zoom and other meeting tools start each cue with "Name: ", which nobody said."""
    labels = [None if cue.speaker else _SPEAKER_LABEL.fullmatch(cue.text) for cue in cues]
    counts = Counter(label[1] for label in labels if label and len(label[1].split()) <= _MAX_NAME_WORDS)
    num_named = sum(n for name, n in counts.items() if n > 1 or not any(map(str.islower, name.split())))
    # A cue here and there that starts so is speech.
    if not is_zoom and num_named <= max(1, len(cues) / 2):
        return cues
    return [
        replace(cue, text=label[2], speaker=label[1].strip()) if label and label[1] in counts else cue
        for cue, label in zip(cues, labels, strict=True)
    ]


def _without_lingering(cues: list[Cue]) -> list[Cue]:
    """Automatic captions can leave each line up while the next is spoken, so that nearly all overlap."""
    pairs = list(itertools.pairwise(cues))
    lingers = [cue.start < after.start < cue.end and cue.speaker == after.speaker for cue, after in pairs]
    if sum(lingers) < max(_MIN_LINGERING_CUES, len(pairs) / 2):
        return cues
    return [
        replace(cue, end=after.start) if is_late else cue
        for (cue, after), is_late in zip(pairs, lingers, strict=True)
    ] + cues[-1:]


# Reading labels


def parse_labels(text: str, name: str) -> list[Cue] | None:
    """Lines of start, end and text, with ELAN's tier and participant before them. None for plain text."""
    separator = "\t"
    if separator not in text:
        text = _SPACED_SPAN.sub("\\1\t\\2\t", text)
    if separator not in text:
        if (span := _EXACT_SPAN.search(text)) is None:
            return None
        separator = span[1] or span[2]
    # Audacity puts a label's frequencies on a line after a backslash, and ELAN its sources after a #.
    numbered = enumerate((line.strip("\ufeff\x1a") for line in text.split("\n")), start=1)
    lines = [
        (number, line)
        for number, line in numbered
        if line.strip() and not line.startswith(("\\", "#file", '"#file'))
    ]
    header = (
        lines.pop(0)[1] if lines and _LABEL_HEADER.search("\t".join(_cells(lines[0][1], separator))) else ""
    )
    in_milliseconds = bool(re.search(r"(?<![a-z])ms(ec)?\b", header.lower()))
    labels = [_label(_cells(line, separator), in_milliseconds) for _, line in lines]
    if not labels or 2 * labels.count(None) > len(labels):
        return None
    cues: dict[tuple[float, float], Cue] = {}
    for (number, _), label in zip(lines, labels, strict=True):
        where = f"{name} line {number}"
        if label is None:
            raise InputError(f"{where} has no times. Write a start, an end and the text, with tabs between.")
        start, end, before, texts = label
        if not texts:
            continue
        if end <= start:
            raise InputError(f"{where}: the label does not end after it starts. Make it cover its speech.")
        if len(texts) > 1 or (start, end) in cues:
            raise InputError(
                f"{where} gives more than one text for the same time. Export only the transcript's tier, "
                "or give the file as a table with --kind table and --columns text=NAME."
            )
        speaker = next(filter(None, reversed(before)), None)
        cues[start, end] = Cue(start, end, " ".join(texts[0].split()), speaker)
    return sorted(cues.values(), key=lambda cue: cue.start)


def _cells(line: str, separator: str) -> list[str]:
    cells = line.split(separator)
    # A spreadsheet quotes cells, and Audacity leaves quotation marks as they are.
    if separator != "\t" or line.startswith('"') or '""' in line:
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, strict=True))
    return [
        f"{float(cell):.6f}" if re.fullmatch(r"\d(\.\d+)?[eE][-+]0\d", cell) else cell.strip()
        for cell in cells
    ]


def _label(cells: list[str], in_milliseconds: bool) -> tuple[float, float, list[str], list[str]] | None:
    """A line's start and end, and the cells before and after its times."""
    times = [_LABEL_TIME.fullmatch(cell) for cell in cells]
    first = next((index for index in range(len(cells) - 1) if times[index] and times[index + 1]), None)
    if first is None:
        return None
    run = [time for time in itertools.takewhile(bool, times[first:]) if time]
    # The last cell is the text even if it is a number.
    run = run[: max(2, len(cells) - first - 1)]
    # ELAN can give each time as a clock, in seconds and in milliseconds.
    forms = [[time for time in run if time[2]], [time for time in run if time[4]], run]
    start, end, *_ = next(form for form in forms if len(form) > 1) if len(run) > 2 else run
    is_whole = start[0].isdigit() and end[0].isdigit()
    scale = 1000 if is_whole and (first or in_milliseconds) else 1
    start_at, end_at = (_seconds(time[1], time[2] or "0", time[3], time[4]) / scale for time in (start, end))
    return start_at, end_at, cells[:first], [cell for cell in cells[first + len(run) :] if cell]


# Writing subtitles


# Broadcasters' usual limits: two lines of 42 columns, shown for 1 to 7 seconds.
LINE_WIDTH = 42
_MIN_SECONDS, _MAX_SECONDS = 1.0, 7.0
_COLUMNS_A_SECOND = 17
# Where speech leaves no more room than this, a cue delays the next.
_BRIEFEST_SECONDS = 0.3


def subtitle_lines(segments: Sequence[Segment], format: str) -> list[str]:
    """The lines of an `srt` or `vtt` file. Each channel has cues of its own, which may overlap another's."""
    cues = []
    for channel in dict.fromkeys(segment.channel for segment in segments):
        own, name = (
            [s for s in segments if s.channel == channel],
            "" if channel is None else channel_name(channel),
        )
        # WebVTT has a tag for who speaks. In SRT it is a part of the text.
        for start, end, text in cues_of(own, f"{name}: " if name and format == "srt" else ""):
            text = [html.escape(line, quote=False) if format == "vtt" else _inert(line) for line in text]
            cues.append(
                (start, end, [f"<v {name}>{text[0]}", *text[1:]] if name and format == "vtt" else text)
            )
    lines = ["WEBVTT", ""] if format == "vtt" else []
    for number, (start, end, text) in enumerate(sorted(cues, key=lambda cue: cue[0]), start=1):
        if format == "vtt":
            lines += [f"{timecode(start)} --> {timecode(end)}", *text, ""]
        else:
            lines += [str(number), f"{timecode(start, ',')} --> {timecode(end, ',')}", *text, ""]
    return lines


def channel_name(channel: int) -> str:
    return f"Channel {channel}"


def timecode(seconds: float, separator: str = ".") -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return (
        f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{separator}{milliseconds % 1000:03}"
    )


def _inert(line: str) -> str:
    """SRT has no escapes, so what a player would obey gets a look-alike."""
    return re.sub(r"<(?=\s*[/\w])(?!\s*\d)", "‹", line).replace("-->", "--›").replace("{", "｛")


def cues_of(segments: Sequence[Segment], label: str = "") -> Iterator[tuple[float, float, list[str]]]:
    """Each cue's start, end and lines, cut and timed to be comfortable to read. `label` leads each."""

    def labelled(words: Sequence[Word]) -> list[Word]:
        return [replace(words[0], word=label + words[0].word.lstrip()) if label else words[0], *words[1:]]

    def fits(words: Sequence[Word]) -> bool:
        return _fits(labelled(words))

    groups: list[list[Word]] = []
    for segment in segments:
        for words in divide(list(_showable(segment)), fits):
            if groups and words[0].start - groups[-1][0].start < _MIN_SECONDS and fits([*groups[-1], *words]):
                groups[-1] += words
            else:
                groups.append(list(words))
    end = 0.0
    for words, following in zip(groups, [*(group[0].start for group in groups[1:]), math.inf], strict=False):
        start = max(words[0].start, end)
        wanted = max(words[-1].end, start + max(_MIN_SECONDS, _width(joined(words)) / _COLUMNS_A_SECOND))
        end = max(min(wanted, following, start + _MAX_SECONDS), start + _BRIEFEST_SECONDS)
        yield start, end, _lines(labelled(words))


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


def _fits(words: Sequence[Word]) -> bool:
    if words[-1].end - words[0].start > _MAX_SECONDS or _width(joined(words)) > 2 * LINE_WIDTH + 1:
        return False
    lines = _lines(words)
    return bool(lines) and max(map(_width, lines)) <= LINE_WIDTH


def _lines(words: Sequence[Word]) -> list[str]:
    """The words as one line or two, or as none if no good break lets both fit."""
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


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if unicodedata.category(c) != "Mn")
