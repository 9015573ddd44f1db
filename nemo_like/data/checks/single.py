"""The faults that one row shows by itself."""

import io
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lhotse.cut import Cut
from lhotse.cut.data import DataCut

from nemo_like.audio.truncation import why_cut_off
from nemo_like.data.checks.findings import ERRORS, Fault, Finding, finding
from nemo_like.data.checks.sound import SILENCE, Sound, measure
from nemo_like.data.checks.transcripts import text_faults, text_runs_on
from nemo_like.data.cuts import (
    Row,
    audio_sources,
    custom_fields,
    is_tokenized,
    leaves,
    text_of,
)
from nemo_like.data.loading import load_audio, open_audio
from nemo_like.data.sources.columns import fold_names
from nemo_like.data.sources.lhotse_cuts import is_cut
from nemo_like.data.sources.paths import exists
from nemo_like.data.sources.probing import recording_of
from nemo_like.data.sources.utterances import CLEARLY_SHORTER_SECONDS, seconds_in
from nemo_like.errors import InputError

_MAX_CLIPPED_SHARE = 0.001


@dataclass(frozen=True)
class Examined:
    row: Row
    findings: list[Finding]
    # Of its decoded samples. 0 if it has none, or they are silent.
    digest: int = 0

    @property
    def is_good(self) -> bool:
        return all(found.severity != "error" for found in self.findings)


def _cut_off(audio: str | bytes) -> str | None:
    with suppress(InputError, OSError):  # Reported as what it is.
        seconds = recording_of(audio, has_duration=True).duration
        if isinstance(audio, bytes):
            return why_cut_off(io.BytesIO(audio), seconds)
        with (
            open_audio(audio) as opened,
            opened.open("rb") if isinstance(opened, Path) else opened as file,
        ):
            return why_cut_off(file, seconds)
    return None


def _cut_off_faults(sources: list[str | bytes]) -> list[Fault]:
    reasons = filter(None, map(_cut_off, sources))
    return [("cut_off_audio", f"its audio is cut off: {why}. Copy or export it again.") for why in reasons][
        :1
    ]


def _problem_faults(row: Row) -> list[Fault]:
    problem = str(row.problem)
    kind = row.problem_kind or "bad_row"
    if kind == "past_end" and row.audio_path is not None and exists(row.audio_path):
        return [*_cut_off_faults([row.audio_path]), (kind, problem)]
    return [(kind, problem)]


def _past_end(end: float, available: float) -> str:
    return f"it asks for audio up to {end:g} s, but its file ends at {available:.2f} s."


def _load_fault(cut: Cut, error: InputError) -> Fault:
    """A Lhotse cut is taken at its word until it is loaded."""
    if error.kind == "bad_samples":
        return "unreadable_audio", str(error)
    for leaf in leaves(cut):
        if isinstance(leaf, DataCut) and leaf.has_recording and not leaf.recording.transforms:
            with suppress(InputError):
                found = recording_of(leaf.recording.sources[0].source, has_duration=True)
                if leaf.end > found.duration + 0.01 and found.sampling_rate == leaf.sampling_rate:
                    message = _past_end(leaf.end, found.duration)
                    return "past_end", f"{message} Correct its times, or restore the file."
                # Its header was read and its times fit, so its samples end too soon or are damaged.
                if found.sampling_rate == leaf.sampling_rate >= 1_000:
                    return "cut_off_audio", f"its audio is cut off or damaged: {error}"
    return error.kind or "unreadable_audio", str(error)


def _sound_faults(cut: Cut, sound: Sound) -> Iterator[Fault]:
    # An empty text says that silence is meant.
    if sound.swing < SILENCE and text_of(cut) != "":
        yield "silent_audio", "its audio is all silence. Record it again, or remove the row."
    elif sound.clipped_share > _MAX_CLIPPED_SHARE:
        yield (
            "clipping",
            f"{sound.clipped_share:.1%} of its samples are clipped. Use a quieter copy, if there is one.",
        )


def _stated_times(row: Row, cut: Cut) -> tuple[float | None, float | None]:
    """The offset and duration as the row has them, before the reader fitted them to the file."""
    if "audio_filepath" not in custom_fields(cut):
        is_supervision = "recording_id" in row.fields
        return (cut.start, seconds_in(row.fields, "duration")) if is_supervision else (None, None)
    fields = fold_names(row.fields)
    if (end := seconds_in(fields, "ends_at")) is not None:
        return cut.start, end - cut.start
    return seconds_in(fields, "offset"), seconds_in(fields, "duration")


def _duration_faults(row: Row, cut: Cut) -> Iterator[Fault]:
    if not isinstance(cut, DataCut) or is_cut(row.fields):
        return
    (offset, stated), whole = _stated_times(row, cut), cut.recording.duration
    if not stated:
        return
    if cut.end < whole - CLEARLY_SHORTER_SECONDS and text_runs_on(cut, is_segment=offset is not None):
        yield (
            "cut_off_speech",
            f"it ends at {cut.end:g} s, but the speech goes on, and its text is too long to end there. "
            "Correct its duration, or take the later words out of its text.",
        )
    elif offset is None and cut.duration < whole:
        yield (
            "short_duration",
            f"its duration is {stated:g} s and its file lasts {whole:.2f} s, so the rest is not heard. "
            'Correct the duration, or add "offset": 0 if that is meant.',
        )
    elif (end := stated + (offset or 0)) > whole + CLEARLY_SHORTER_SECONDS:
        # The reader lets a second pass, which is much of a short clip.
        kind = "past_end" if stated > 1.5 * cut.duration else "long_duration"
        yield kind, f"{_past_end(end, whole)} Check that the file is whole."


def _faults(row: Row, hear: Callable[[Cut], Sound]) -> tuple[list[Fault], Sound | None]:
    cut, sound = row.cut, None
    if cut is None:
        return _problem_faults(row), None
    faults = _cut_off_faults([item.source for item in audio_sources(cut) if item.type in ("file", "memory")])
    try:
        sound = hear(cut)
        faults += _sound_faults(cut, sound)
    except InputError as error:
        faults = faults or [_load_fault(cut, error)]
    faults += _duration_faults(row, cut)
    if not is_tokenized(cut):
        faults += text_faults(cut, sound)
    return faults, sound


def examine(row: Row) -> Examined:
    """Decodes a resolved row. It is safe in threads."""
    faults, sound = _faults(row, measure)
    digest = sound.digest if sound is not None and sound.swing >= SILENCE else 0
    return Examined(row, [finding(row, *fault) for fault in faults], digest)


def require_usable(row: Row, samples: np.ndarray | None = None, kinds: Container[str] = ERRORS) -> None:
    """Raises the first error that `examine` would find. `samples` saves decoding the row again."""

    def hear(cut: Cut) -> Sound:
        audio = load_audio(cut) if samples is None else samples
        return Sound(digest=0, swing=float(np.ptp(audio)), clipped_share=0.0, start=audio)

    for kind, message in _faults(row, hear)[0]:
        if kind in kinds:
            raise InputError(message, kind)
