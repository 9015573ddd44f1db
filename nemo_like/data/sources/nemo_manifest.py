"""A row of a NeMo manifest, as a cut."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lhotse import AudioSource, Recording, SupervisionSegment

from nemo_like.audio.media import AudioInfo
from nemo_like.data.rows import Row
from nemo_like.errors import InputError

_KNOWN_FIELDS = {"audio_filepath", "text", "duration", "offset", "speaker"} | {
    "lang",
    "language",
    "source_lang",
    "target_lang",
    "task",
    "taskname",
    *("pnc", "itn", "timestamp", "diarize", "emotion", "decodercontext"),
}
# Durations in manifests are rounded, and decoders disagree a little about lossy files.
_CLEARLY_SHORTER_SECONDS = 0.2
_CLEARLY_LONGER_SECONDS = 1.0


def _fold_names(fields: dict[str, Any]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for name, value in fields.items():
        key = name.strip().lower()
        if key not in _KNOWN_FIELDS or (key != name and key in fields):
            key = name
        if key in folded and folded[key] != value:
            raise InputError(f"it has two {key} fields that differ in letter case. Keep one.")
        folded[key] = value
    return folded


def _seconds(fields: dict[str, Any], name: str) -> float | None:
    value = fields.get(name)
    if value is None or value == "":
        return None
    text = str(value).strip()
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


def find_file(written: str, folders: list[Path]) -> Path:
    """The first place that has the file, or else the first place, for the error to name."""
    spellings = dict.fromkeys([written, written.strip().replace("\\", "/")])
    candidates = [folder / os.path.expanduser(name) for folder in folders for name in spellings]  # noqa: PTH111
    # os.path.exists, unlike Path's, does not raise on a name that is too long or holds a NUL.
    return next((path for path in candidates if os.path.exists(path)), candidates[0])  # noqa: PTH110


def _span(fields: dict[str, Any], path: Path, available: float) -> tuple[float, float]:
    offset, duration = _seconds(fields, "offset"), _seconds(fields, "duration")
    start = offset or 0.0
    left = available - start
    if left <= 0 or (duration or 0) > left + _CLEARLY_LONGER_SECONDS:
        raise InputError(
            f"it asks for audio up to {start + (duration or 0):g} s, but {path} ends at {available:.2f} s. "
            "Correct offset and duration, which are in seconds, or restore the file if it was cut off."
        )
    if not duration or (offset is None and duration > left - _CLEARLY_SHORTER_SECONDS):
        return start, left
    return start, min(duration, left)


def _text(fields: dict[str, Any]) -> str | None:
    text = fields.get("text")
    if isinstance(text, bool | list | dict):
        raise InputError(f"its text is a {type(text).__name__}. Write the transcript as one string.")
    return None if text is None else str(text)


def read_row(row: Row, folder: Path, probe: Callable[[Path], AudioInfo]) -> Row:
    fields = _fold_names(row.fields)
    written = fields.get("audio_filepath")
    if not isinstance(written, str) or not written.strip() or "\0" in written:
        found = ", ".join(list(row.fields)[:8]) or "none"
        raise InputError(f'it names no audio file (its fields: {found}). Add "audio_filepath": "a.wav".')
    path = find_file(written, [folder])
    info = probe(path)
    start, duration = _span(fields, path, info.duration)

    channels = list(range(info.num_channels))
    source = AudioSource(type="file", channels=channels, source=str(path))
    cut = Recording(
        os.path.normpath(path), [source], info.sample_rate, info.num_samples, info.duration
    ).to_cut()
    cut.id, cut.start, cut.duration = row.where, start, duration
    cut.custom = {name: value for name, value in fields.items() if name not in ("text", "duration", "offset")}
    speaker = None if fields.get("speaker") in (None, "") else str(fields["speaker"])
    cut.supervisions = [
        SupervisionSegment(
            cut.id, cut.recording_id, 0.0, duration, cut.channel, _text(fields), speaker=speaker
        )
    ]
    return Row(row.where, row.fields, cut, portable=fields | {"audio_filepath": str(path)})
