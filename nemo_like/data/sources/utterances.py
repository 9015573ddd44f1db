"""A row with NeMo's fields, as a cut. Most sources put their rows in this form."""

import dataclasses
import math
import re
from typing import Any

from lhotse import MonoCut, Recording, SupervisionSegment
from lhotse.cut import Cut

from nemo_like.errors import InputError

# The words of every message about times past the end of a file.
PAST_END = "asks for audio up to"
# The field of a cut that is shorter than its row asked for. It holds a warning.
SHORTFALL_FIELD = "nemo_like_shortfall"
# Durations in manifests are rounded, and decoders disagree a little about lossy files.
CLEARLY_SHORTER_SECONDS = 0.2
CLEARLY_LONGER_SECONDS = 1.0
_NOT_CUSTOM = ("text", "duration", "offset", "ends_at", "audio_tokens")
_CLOCK = re.compile(r"(\d{1,4}):([0-5]?\d):([0-5]?\d(?:[.,]\d+)?)|(\d{1,4}):([0-5]\d(?:[.,]\d+)?)")
_WITH_UNIT = re.compile(r"(\d+(?:\.\d+)?) ?(?:(ms|msec)|s|sec)", re.IGNORECASE)


def seconds_in(fields: dict[str, Any], name: str) -> float | None:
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


def _times(fields: dict[str, Any]) -> tuple[float | None, float | None]:
    offset, duration = seconds_in(fields, "offset"), seconds_in(fields, "duration")
    if (end := seconds_in(fields, "ends_at")) is not None:
        if offset is None and "offset" in fields:
            raise InputError(f"it ends at {end:g} s and has no start. Give its start, even if that is 0.")
        offset = offset or 0.0
        if end <= offset:
            raise InputError(f"it starts at {offset:g} s and ends at {end:g} s. Correct its times.")
        duration = round(end - offset, 6)
    return offset, duration


def _overrun(fields: dict[str, Any], audio: str, available: float) -> str | None:
    start, duration = (seconds or 0.0 for seconds in _times(fields))
    if start < available and duration <= available - start + CLEARLY_LONGER_SECONDS:
        return None
    return (
        f"it {PAST_END} {start + duration:g} s, but {audio} ends at {available:.2f} s. "
        "Correct its times, pass --time-unit if they are not seconds, or restore the file if it was cut off."
    )


def span_of(
    fields: dict[str, Any], audio: str, available: float, *, may_overrun: bool = False
) -> tuple[float, float]:
    offset, duration = _times(fields)
    start = offset or 0.0
    left = available - start
    if (left <= 0 or not may_overrun) and (overrun := _overrun(fields, audio, available)):
        raise InputError(overrun, kind="past_end")
    if not duration or (offset is None and duration > left - CLEARLY_SHORTER_SECONDS):
        return start, left
    return start, min(duration, left)


def _text(fields: dict[str, Any]) -> str | None:
    text = fields.get("text")
    if isinstance(text, bool | list | dict):
        raise InputError(
            f"its text is a {type(text).__name__}. Write it as one string, with a row for each segment."
        )
    return None if text is None else str(text)


def utterance(where: str, fields: dict[str, Any], recording: Recording, *, may_overrun: bool = False) -> Cut:
    """With `may_overrun`, a row that ends past its audio gets what there is."""
    audio = recording.id if recording.sources[0].type == "file" else "its audio"
    start, duration = span_of(fields, audio, recording.duration, may_overrun=may_overrun)
    cut = recording.to_cut()
    cut.id, cut.start, cut.duration = where, start, duration
    cut.custom = {name: value for name, value in fields.items() if name not in _NOT_CUSTOM}
    if may_overrun and (overrun := _overrun(fields, audio, recording.duration)):
        cut.custom[SHORTFALL_FIELD] = overrun
    speaker = None if fields.get("speaker") in (None, "") else str(fields["speaker"])
    cut.supervisions = [
        SupervisionSegment(where, recording.id, 0.0, duration, cut.channel, _text(fields), speaker=speaker)
    ]
    return cut


def on_channel(cut: Cut, channel: int) -> Cut:
    if channel >= (count := cut.recording.num_channels):
        raise InputError(f"it asks for channel {channel + 1}, and its audio has {count}. Correct that.")
    supervisions = [dataclasses.replace(supervision, channel=channel) for supervision in cut.supervisions]
    return MonoCut(cut.id, cut.start, cut.duration, channel, supervisions, None, cut.recording, cut.custom)
