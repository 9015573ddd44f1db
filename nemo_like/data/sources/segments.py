"""Which stretch of its file a row is: its times, and the segments that may be listed inside one row."""

import ast
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from rapidfuzz import fuzz

from nemo_like.data.cuts import Row
from nemo_like.data.sources.columns import (
    KNOWN_FIELDS,
    TIME_FIELDS,
    Columns,
    could_be,
    standard_fields,
    words_of,
)
from nemo_like.errors import InputError

# The words of every message about times past the end of a file.
PAST_END = "asks for audio up to"
# The field of a cut that is shorter than its row asked for. It holds a warning.
SHORTFALL_FIELD = "nemo_like_shortfall"
# Durations in manifests are rounded, and decoders disagree a little about lossy files.
CLEARLY_SHORTER_SECONDS = 0.2
CLEARLY_LONGER_SECONDS = 1.0
_CLOCK = re.compile(r"(\d{1,4}):([0-5]?\d):([0-5]?\d(?:[.,]\d+)?)|(\d{1,4}):([0-5]\d(?:[.,]\d+)?)")
_WITH_UNIT = re.compile(r"(\d+(?:\.\d+)?) ?(?:(ms|msec)|s|sec)", re.IGNORECASE)
# How many of a source's first rows are looked at to tell how it writes its times.
NUM_ROWS_SAMPLED = 500
_MAX_PARSED_CHARS = 1_000_000
_LOOKS_LIKE_TIMES = re.compile(r"[\[(]?\s*(PT)?\d[\d\s:;.,'>–hmsecHMS-]*[\])]?")
_START_WORDS = {"start", "starts", "begin", "onset", "from", "first"}
_END_WORDS = {"end", "ends", "stop", "to", "last"}
_TIME_WORDS = {"time", "times", "timestamp", "timecode", "span", "sec", "second", "seconds", "ms"}
# Two people's transcripts of the same speech are at least this alike, out of 100.
_SAME_SPEECH = 60
_VARIANT_FIELDS = ("lang", "source_lang", "target_lang", "task", "taskname", "channel")


def seconds_in(fields: dict[str, Any], name: str) -> float | None:
    """A field as seconds. It may be a number, a clock time or a number with its unit."""
    value = fields.get(name)
    if value is None or value == "":
        return None
    if type(value) is float and 0 <= value < math.inf:
        return value
    text = str(value).strip()
    if clock := _CLOCK.fullmatch(text):
        parts = [float(part.replace(",", ".")) for part in clock.groups() if part is not None]
        return round(sum(part * 60**power for power, part in enumerate(reversed(parts))), 6)
    if with_unit := _WITH_UNIT.fullmatch(text):
        return float(with_unit[1]) / (1000 if with_unit[2] else 1)
    # 1,5 can only be a decimal comma. 1,500 could be either, so it is refused.
    if re.fullmatch(r"\d+,(\d{1,2}|\d{4,})|0,\d+", text):
        text = text.replace(",", ".")
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f"its {name} is {str(value)[:40]!r}. Give seconds, as a number such as 2.5.")
    return seconds


def span_of(
    fields: dict[str, Any], audio: str, available: float, *, may_overrun: bool = False
) -> tuple[float, float]:
    """The start and duration that the fields ask for, in `audio` that lasts `available` seconds."""
    offset, duration = _times(fields)
    start = offset or 0.0
    left = available - start
    if (left <= 0 or not may_overrun) and (overrun := why_past_end(fields, audio, available)):
        raise InputError(overrun, kind="past_end")
    if not duration or (offset is None and duration > left - CLEARLY_SHORTER_SECONDS):
        return start, left
    return start, min(duration, left)


def why_past_end(fields: dict[str, Any], audio: str, available: float) -> str | None:
    """The message for a row that runs well past the end of its audio, if it does."""
    start, duration = (seconds or 0.0 for seconds in _times(fields))
    if start < available and duration <= available - start + CLEARLY_LONGER_SECONDS:
        return None
    return (
        f"it {PAST_END} {start + duration:g} s, but {audio} ends at {available:.2f} s. "
        "Correct its times, pass --time-unit if they are not seconds, or restore the file if it was cut off."
    )


def _times(fields: dict[str, Any]) -> tuple[float | None, float | None]:
    """The offset and the duration, from either an end or a duration."""
    offset, duration = seconds_in(fields, "offset"), seconds_in(fields, "duration")
    if (end := seconds_in(fields, "ends_at")) is not None:
        if offset is None and "offset" in fields:
            raise InputError(f"it ends at {end:g} s and has no start. Give its start, even if that is 0.")
        offset = offset or 0.0
        if end <= offset:
            raise InputError(f"it starts at {offset:g} s and ends at {end:g} s. Correct its times.")
        duration = round(end - offset, 6)
    return offset, duration


def with_times_checked(
    table: object,
    rows: Iterable[Row],
    columns: Columns,
    *,
    fields_of: Callable[[Row], dict[str, Any]] = lambda row: row.fields,
    needs_name: bool = False,
) -> Iterator[Row]:
    """The same rows, unless the first of them seem to be segments whose times were not understood.

    Each would then be taken for its whole file. With `needs_name`, only a column named as a time counts.
    """
    rows, start = iter(rows), []
    for row in itertools.islice(rows, NUM_ROWS_SAMPLED):
        start.append(row)
        if isinstance(row.payload, bytes):  # Such rows are large, and name no file.
            break
    if "offset" not in columns:
        _refuse_unread_times(table, map(fields_of, start), needs_name)
    yield from start
    yield from rows


def _refuse_unread_times(table: object, rows: Iterable[dict[str, Any]], needs_name: bool) -> None:
    by_file, num_rows = defaultdict(list), 0
    for fields in rows:
        num_rows += 1
        if isinstance(audio := fields.get("audio_filepath"), str) and not _has_span(fields):
            by_file[audio, *(str(fields.get(name)) for name in _VARIANT_FIELDS)].append(fields)
    found = [
        (group, names)
        for group in by_file.values()
        if len(group) > 1 and (names := _unread_times(group, needs_name=needs_name))
    ]
    # A row or two that were entered twice do not make a table of segments.
    if not found or sum(len(group) for group, _ in found) < min(4, num_rows / 2):
        return
    group, names = found[0]
    if "offset" in group[0]:
        names = [*names, "offset"]
    with suppress(InputError):
        names = sorted(names, key=lambda name: seconds_in(group[0], name) or 0)
    end = f",end={names[1]}" if names[1:] else "" if could_be("duration", group[0], {}) else ",end=NAME"
    raise InputError(
        f"{table} lists {group[0]['audio_filepath']} {len(group)} times, and its times ({', '.join(names)}) "
        f"are not understood. Name a start and an end with --columns offset={names[0]}{end}, and add "
        "--time-unit if they are not seconds (columns and time_unit in a source's settings). If each row "
        "is its whole file, pass --columns offset=."
    )


def _has_span(fields: Mapping[str, Any]) -> bool:
    return "ends_at" in fields or (fields.get("offset") is not None and bool(fields.get("duration")))


def _unread_times(rows: list[dict[str, Any]], *, needs_name: bool) -> list[str]:
    """The columns that seem to tell where in their one file these rows are."""
    values = {name: [str(row.get(name)) for row in rows] for name in rows[0] if name not in KNOWN_FIELDS}
    varying = [
        name
        for name, cells in values.items()
        if len(set(cells)) > 1 and all(map(_LOOKS_LIKE_TIMES.fullmatch, cells)) and "id" not in words_of(name)
    ]
    if bounds := [name for name in varying if {*words_of(name)} & (_START_WORDS | _END_WORDS)]:
        return bounds
    texts = [str(row.get("text", "")) for row in rows]
    if any(texts) and all(fuzz.ratio(texts[0].lower(), text.lower()) >= _SAME_SPEECH for text in texts):
        return []
    if (named := [name for name in varying if {*words_of(name)} & _TIME_WORDS]) or needs_name:
        return named
    # One column of whole numbers only counts the rows.
    return varying if len(varying) > 1 else [name for name in varying if not "".join(values[name]).isdigit()]


def inner_segments(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """A row for each of the segments that this one lists, as Label Studio exports its regions. Or none."""
    text = fields.get("text")
    texts: list[Any]
    for name, value in fields.items():
        if not (spans := _spans(value)):
            continue
        if isinstance(text, str) and len(spans) == 1 and "labels" in spans[0]:
            texts = [text]
        elif name == "text" or text is None:
            texts = [span.get("text") for span in spans]
        else:
            texts = text if isinstance(text, list) else []
        if len(texts) == len(spans) and any(texts):
            shared = {key: item for key, item in fields.items() if key not in (name, *TIME_FIELDS)}
            own = ({key: span[key] for key in (*TIME_FIELDS, "speaker") if key in span} for span in spans)
            return [shared | times | {"text": said} for times, said in zip(own, texts, strict=True)]
    return []


def _spans(value: Any) -> list[dict[str, Any]]:
    """The items of a list, with standard names, if each has a start and an end."""
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        return []
    with suppress(InputError):
        items = [standard_fields(item, {}, with_text=False) for item in value]
        if all("offset" in item and item.keys() & {"ends_at", "duration"} for item in items):
            return items
    return []


def expanded(row: Row, segments: list[dict[str, Any]]) -> Iterator[Row]:
    """A record for each of the segments that `inner_segments` found in the row."""
    for number, fields in enumerate(segments, start=1):
        yield Row(f"{row.where} segment {number}", fields, payload=row.payload)


def parse_cell(cell: str) -> Any:
    """The list or object that a cell holds, as JSON or as Python prints it. Else the cell itself."""
    if re.match(r"""\[\s*["'{]|\{\s*["']""", cell) and len(cell) < _MAX_PARSED_CHARS:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(parse(cell)))
    return cell
