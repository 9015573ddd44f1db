"""Tells which of a row's columns is the audio, the text and so on, and gives each NeMo's name for it.

`standard_header` does that for a table, and `standard_fields` for one JSON row. The user's `columns` setting
comes first, then the usual names below, and then what the other columns imply.
"""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from nemo_like.errors import InputError, suggest
from nemo_like.logging import notice_once

# What `columns` can map, and the field that each becomes.
ROLES = {
    "audio": "audio_filepath",
    "text": "text",
    "duration": "duration",
    "offset": "offset",
    # Not a name that manifests have: in a NeMo row, an end is only a note of where the clip came from.
    "end": "ends_at",
    "speaker": "speaker",
    "language": "lang",
}
SLOT_FIELDS = (
    *("lang", "source_lang", "target_lang", "task", "taskname"),
    *("pnc", "itn", "timestamp", "diarize", "emotion", "decodercontext"),
)
KNOWN_FIELDS = {*ROLES.values(), *SLOT_FIELDS, "language", "audio_tokens"}
TIME_FIELDS = ("offset", "ends_at", "duration")
_TIME_NAMES = {
    "duration": ("duration", "dur"),
    "offset": (
        *("offset", "start", "begin", "beg", "onset", "starttime", "begintime", "onsettime", "offsettime"),
        *("timestart", "timebegin", "timefrom", "fromtime", "startat", "startsat", "startoffset"),
        *("segmentstart", "segstart", "starttimestamp", "tstart", "tmin", "xmin"),
    ),
    "end": (
        *("endsat", "end", "stop", "finish", "endtime", "stoptime", "finishtime", "timeend", "timestop"),
        *("timeto", "totime", "endat", "endoffset", "segmentend", "segend", "endtimestamp", "tend"),
        *("tmax", "xmax"),
    ),
}
# In a call log these are telephone numbers, so their values decide.
_VAGUE_SPANS = (("from", "to"), ("in", "out"))
_MILLISECONDS = ("ms", "msec", "msecs", "millis", "millisec", "milliseconds")
# What may follow a time's name, and how many of that unit make a second. The long ones are ELAN's.
_UNITS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds", "insec", "inseconds"), 1),
    **dict.fromkeys(("ssmsec", "hhmmssms", "hhmmss", "mmss"), 1),
    **{prefix + unit: 1000 for unit in _MILLISECONDS for prefix in ("", "in")},
}
_TIMES = {
    name + unit: (name, per_second)
    for names in (*_TIME_NAMES.values(), *_VAGUE_SPANS)
    for name in names
    for unit, per_second in _UNITS.items()
}
_ELAN_COLUMN = re.compile(r"(Begin Time|End Time|Duration) - .*|File( Path)?|Tier|Participant", re.IGNORECASE)
_NAMES_A_START = re.compile(r"start|begin|offset")
# Without case, spaces or punctuation.
_USUAL_NAMES: dict[str, Container[str]] = {
    "audio": (
        *("audiofilepath", "audio", "path", "filename", "file", "filepath"),
        *("audiopath", "audiofile", "audiofilename", "wav", "wavpath", "wavfilename"),
    ),
    "text": ("text", "sentence", "transcription", "transcript"),
    **{role: {name + unit for name in names for unit in _UNITS} for role, names in _TIME_NAMES.items()},
    "speaker": ("speaker", "speakerid", "clientid"),
    "language": ("lang", "language", "sourcelang", "locale"),
}
# The text only if no column has a name from above. NeMo's prompted manifests have an answer.
_OTHER_TEXT_NAMES = ("answer", "annotation")

Columns = Mapping[str, str | None]


def standard_header(
    table: object,
    header: Iterable[str],
    columns: Columns,
    *,
    with_text: bool,
    needs_text: bool,
    needs_audio: bool = True,
) -> list[str]:
    """The standard names of a table's columns.

    Raises InputError if they are ambiguous, or lack the audio or a text that is needed.
    """
    written = tuple(header)
    shown = ", ".join(filter(None, written[:20]))[:400]
    try:
        renaming = _renaming(written, tuple(columns.items()), with_text, False)
    except InputError as error:
        raise InputError(f"{table}: {error}") from None
    names = [renaming.get(name, name) for name in written]
    names = [name.lower() if name.lower() in KNOWN_FIELDS else name for name in names]
    if repeated := [name for name, count in Counter(names).items() if count > 1 and name in KNOWN_FIELDS]:
        raise InputError(f"{table} has two {repeated[0]} columns. Rename or remove one.")
    advice = "Name it with --columns {}=NAME (columns in a source's settings)."
    if needs_audio and not {"audio_filepath", "audio_tokens"} & set(names):
        raise InputError(f"{table} has no column of audio among: {shown}. {advice.format('audio')}")
    has_others = any(name and name not in KNOWN_FIELDS for name in names)
    if with_text and has_others and "text" not in (*names, *columns):
        message = f"{table} has no column of text among: {shown}. {advice.format('text')}"
        if needs_text:
            raise InputError(message)
        notice_once(message)
    starts = [name for name in names if _NAMES_A_START.match(_bare(name))]
    if starts and "offset" not in (*names, *columns):
        notice_once(
            f"{table}: each row is read from the start of its file, and the column {starts[0]} is not used. "
            "If rows are segments, name their times with --columns offset=NAME,end=NAME."
        )
    return names


def time_units(header: Iterable[str], names: Iterable[str], time_unit: str | None) -> dict[str, float]:
    """For each of the standard `names` that is a time, how many of its column's units make a second."""
    pairs = zip(header, names, strict=True)
    return {name: _units_per_second(column, time_unit) for column, name in pairs if name in TIME_FIELDS}


def standard_fields(
    fields: dict[str, Any], columns: Columns, *, with_text: bool, time_unit: str | None = None
) -> dict[str, Any]:
    """A JSON row under the standard names, with its times in seconds."""
    if "answer" in fields and "text" not in columns:
        fields = _with_answer(fields)
    if not isinstance(fields.get("audio_filepath"), str):
        fields = _flattened(fields, columns)
        columns = with_vague_span(columns, fields, [fields])
    elif "onset" in fields and "offset" in fields and "duration" in fields and not _ends_at_offset(fields):
        columns = {"offset": "offset", **columns}
    renaming = _renaming(tuple(fields), tuple(columns.items()), with_text, True)
    if not renaming and time_unit is None:
        return fields
    standard = {}
    for name, value in fields.items():
        field = renaming.get(name, name)
        standard[field] = (
            in_seconds(value, _units_per_second(name, time_unit)) if field in TIME_FIELDS else value
        )
    return standard


def nested_span(audio: dict[str, Any], time_unit: str | None) -> dict[str, Any]:
    """The times in an audio object of a table, under their standard names."""
    inner = standard_fields(audio, {}, with_text=False, time_unit=time_unit)
    return {field: inner[field] for field in TIME_FIELDS if inner.get(field) is not None}


def fold_names(fields: dict[str, Any]) -> dict[str, Any]:
    """Puts the names that have a meaning in lower case."""
    if fields.keys() <= KNOWN_FIELDS:
        return fields
    folded: dict[str, Any] = {}
    for name, value in fields.items():
        key = name.strip().lower()
        if key not in KNOWN_FIELDS or (key != name and key in fields):
            key = name
        if key in folded and folded[key] != value:
            raise InputError(f"it has two {key} fields that differ in letter case. Keep one.")
        folded[key] = value
    return folded


def could_be(role: str, names: Iterable[str], columns: Columns) -> list[str]:
    """The names that are the one mapped to `role`, or else usual for it."""
    names = list(names)
    if role not in columns:
        taken = {_bare(column) for column in columns.values() if column is not None}
        return [name for name in names if _bare(name) in _USUAL_NAMES[role] and _bare(name) not in taken]
    if (column := columns[role]) is None:
        return []
    return [column] if column in names else [name for name in names if _bare(name) == _bare(column) != ""]


@lru_cache(maxsize=256)
def _renaming(
    names: tuple[str, ...], mapped: tuple[tuple[str, str | None], ...], with_text: bool, is_json: bool
) -> dict[str, str]:
    """The new name of each column that needs one."""
    columns = {**_implied(names, dict(mapped)), **dict(mapped)}
    folded = {name.strip().lower() for name in names}
    is_nemo = is_json and "audio_filepath" in folded
    has_span = bool(could_be("offset", names, columns)) and bool(
        could_be("end", names, columns) or could_be("duration", names, columns)
    )
    renaming: dict[str, str] = {}
    for role, field in ROLES.items():
        if role not in columns:
            # NeMo's rows mean what they mean to NeMo, whatever other fields they carry.
            if is_nemo and (role != "text" or "text" in folded or not with_text):
                continue
            if role in ("offset", "end") and not has_span:
                continue
            if role == "language" and folded & {"lang", "language", "source_lang"}:
                continue
        is_needed = {"audio": True, "text": with_text}.get(role, role in columns or role in ("offset", "end"))
        chosen = _choose(role, names, columns, is_needed)
        if chosen is not None or role in columns:
            # A column that only has the role's name must not be taken for it.
            rivals = {field, "source_lang", "language"} if role == "language" else {field}
            displaced = (name for name in names if name.strip().lower() in rivals and name not in renaming)
            renaming |= {name: f"original_{name}" for name in displaced}
        if chosen is not None:
            renaming[chosen] = field
    return {old: new for old, new in renaming.items() if old != new}


def _choose(role: str, names: tuple[str, ...], columns: Columns, is_needed: bool) -> str | None:
    """The one column that has `role`, if any has."""
    found = could_be(role, names, columns)
    if (column := columns.get(role)) is not None and not found and is_needed:
        raise InputError(
            f"it has no column {column}, which is mapped to {role}.{suggest(column, names)} "
            f"Its columns: {', '.join(names[:20])}."
        )
    if len(set(found)) < len(found) and is_needed:
        raise InputError(f"two columns are named {found[0]}, and each could be the {role}. Rename one.")
    if role in _TIME_NAMES and role not in columns and len(set(map(_time_name, found))) == 1:
        # ELAN writes each time in several units.
        return min(found, key=lambda name: _bare(name) != _time_name(name))
    if len(found) > 1 and is_needed:
        raise InputError(
            f"the columns {' and '.join(found)} could each be the {role}. Choose with --columns "
            f"{role}={found[-1]}, or with columns: {{{role}: {found[-1]}}} in the source's settings."
        )
    return found[0] if len(found) == 1 else None


def _implied(names: tuple[str, ...], columns: Columns) -> Columns:
    """The roles that a column has only because of the columns beside it."""
    implied: dict[str, str | None] = {}
    onset = next((name for name in names if _time_name(name) in ("onset", "onsettime")), None)
    offset = next((name for name in names if _time_name(name) in ("offset", "offsettime")), None)
    if onset and offset and columns.get("offset", onset) == onset and not could_be("end", names, columns):
        implied |= {"offset": onset, "end": offset}
    if not could_be("text", names, columns):
        texts = [name for name in names if _bare(name) in _OTHER_TEXT_NAMES]
        if not texts and any(name.lower().startswith("begin time - ") for name in names):
            # ELAN names the column for its tier.
            others = (name for name in names if name and not _ELAN_COLUMN.fullmatch(name))
            texts = [name for name in others if not could_be("audio", [name], columns)]
        if len(texts) == 1 and texts[0] not in columns.values():
            implied["text"] = texts[0]
    return implied


def with_vague_span(columns: Columns, names: Iterable[str], rows: Sequence[Mapping[str, Any]]) -> Columns:
    """Maps columns such as from and to to the start and the end, if `rows` hold times in them."""
    if (span := _vague_span(tuple(names))) is None or columns.keys() & {"offset", "end"}:
        return columns
    cells = [str(row.get(name)) for row in rows for name in span]
    is_time = [bool(re.fullmatch(r"(?!0\d+$)\d{1,7}([:.,]\d+)* ?(ms|s)?", cell)) for cell in cells]
    return {"offset": span[0], "end": span[1], **columns} if 2 * sum(is_time) > len(cells) else columns


@lru_cache(maxsize=256)
def _vague_span(names: tuple[str, ...]) -> tuple[str, str] | None:
    by_time = {_time_name(name): name for name in names}
    if could_be("offset", names, {}):
        return None
    return next(((by_time[a], by_time[b]) for a, b in _VAGUE_SPANS if a in by_time and b in by_time), None)


def _flattened(fields: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Moves the path and the times of a nested audio object up among the other fields."""
    nested = [name for name, value in fields.items() if isinstance(value, dict)]
    for name in could_be("audio", nested, columns) if nested else ():
        inner = fields[name]
        if paths := could_be("audio", inner, {}):
            path = inner[paths[0]]
            same = [other for other in could_be("audio", fields, {}) if fields[other] == path]
            outer = {key: value for key, value in fields.items() if key not in (name, *same)}
            times = {key: value for key, value in inner.items() if _time_name(key) or key in columns.values()}
            # Under NeMo's name, the row's other names would not count.
            return outer | times | {"audio" if "audio" not in columns else name: path}
    return fields


def _with_answer(fields: dict[str, Any]) -> dict[str, Any]:
    """NeMo's prompted rows have what is to be written as their answer, or "na" if that is not known."""
    if fields["answer"] == "na":
        return {name: value for name, value in fields.items() if name != "answer"}
    is_translation = fields.get("target_lang") not in (
        None,
        "",
        fields.get("source_lang", fields.get("lang")),
    )
    if "text" in fields and fields["answer"] and (is_translation or not fields["text"]):
        return fields | {"text": fields["answer"]}
    return fields


def _ends_at_offset(fields: dict[str, Any]) -> bool:
    try:
        return abs(float(fields["offset"]) - float(fields["onset"]) - float(fields["duration"])) < 0.02
    except (KeyError, TypeError, ValueError):
        return False


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def words_of(name: str) -> list[str]:
    """The words of a name such as start_time, Start Time or startTime."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _time_name(column: str) -> str | None:
    """The column's name without its unit, if it is the name of a time."""
    return _TIMES.get(_bare(column), (None, 1))[0]


def _units_per_second(column: str, time_unit: str | None) -> float:
    """Goes by the source's setting, or else by the column's name."""
    if time_unit is not None:
        return {"s": 1, "ms": 1000}.get(time_unit) or float(time_unit)
    if _bare(column) in _TIMES:
        return _TIMES[_bare(column)][1]
    words = words_of(column)
    return 1000 if words and words[-1] in _MILLISECONDS and "ss" not in words else 1


def in_seconds(value: Any, per_second: float) -> Any:
    """Converts a plain number. Anything else, such as a clock time, is left for `seconds_in`."""
    if per_second != 1 and re.fullmatch(r"[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?", str(value).strip()):
        return round(float(value) / per_second, 6)
    return value
