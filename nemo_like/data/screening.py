"""Finds the faults that one row shows by itself: first from its metadata, then in its audio and text.

`check` and the viewer report them all, through `examine`. Training and `shard` leave out the rows that have
an error, through `require_usable`. A warning is only worth a look.
"""

import hashlib
import io
import math
import unicodedata
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import regex
from lhotse.cut import Cut
from lhotse.cut.data import DataCut

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.io import why_cut_off
from nemo_like.audio.samples import to_model_audio, to_mono
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector
from nemo_like.data.config import DataSettings
from nemo_like.data.cuts import (
    Row,
    audio_sources,
    custom_fields,
    is_cut,
    is_tokenized,
    leaves,
    slots_of,
    text_of,
    without_text,
)
from nemo_like.data.dataset import Tokens, tokenize
from nemo_like.data.loading import audio_blocks, load_audio, open_audio, recording_of, require_audio
from nemo_like.data.sources.columns import fold_names
from nemo_like.data.sources.paths import exists
from nemo_like.data.sources.segments import CLEARLY_SHORTER_SECONDS, seconds_in
from nemo_like.errors import InputError
from nemo_like.files import NOT_UNICODE, is_unicode
from nemo_like.model import Model
from nemo_like.text.languages import language_code
from nemo_like.text.prompt import Slots

_OVERHANG_SECONDS = 0.5
# No token is this long, so a longer text can be refused without the cost of tokenising it.
_MAX_CHARS_PER_TOKEN = 64

NO_TRANSCRIPT = 'it has no transcript. Give the row a "text" field, or put a .txt file beside its audio file.'


def screen(cut: Cut, model: Model, *, for_training: bool) -> Tokens:
    """The cut's tokens. Raises InputError if it is unusable. A row that is only scored may be any length."""
    require_audio(cut)
    text = "" if is_tokenized(cut) else require_reference(cut)
    if for_training and (reason := why_too_long(model, cut.duration, len(text) // _MAX_CHARS_PER_TOKEN)):
        raise InputError(reason, "too_long")
    require_decodable(model, slots_of(cut))  # Any training row may be held out for validation.
    tokens = tokenize(cut, model.tokenizer, model.prompt)
    sequence = tokens.prompted_transcript
    if for_training and (reason := why_too_long(model, cut.duration, len(sequence))):
        raise InputError(reason, "too_long")
    vocab_size = model.network.decoder.config.vocab_size
    if len(sequence) <= max(len(tokens.prompt), 1) or not all(0 <= token < vocab_size for token in sequence):
        raise InputError("its token ids do not fit this model. Tokenise it with the model's own tokenizer.")
    return tokens


def require_reference(cut: Cut) -> str:
    """The cut's transcript. Raises InputError if it has none that its audio can be compared with."""
    text = text_of(cut)
    if text is None:
        raise InputError(NO_TRANSCRIPT, "missing_text")
    if not is_unicode(text):
        raise InputError(NOT_UNICODE)
    for supervision in cut.supervisions:
        if max(-supervision.start, supervision.end - cut.duration) > _OVERHANG_SECONDS and supervision.text:
            raise InputError(
                f"supervision {supervision.id} runs past the cut's edge, so some of its words are not in "
                "the audio. Cut at the supervisions' boundaries.",
                "past_end",
            )
    return text


def require_decodable(model: Model, given: Slots) -> Slots:
    """The prompt's resolved slots. Only a model that can detect the language may be given none."""
    slots = model.prompt.resolve(given)
    if model.prompt.language_probe is None:
        model.prompt.require_language(slots)
        if len(model.prompt.encode(slots)) >= model.max_tokens:
            raise InputError(f"its prompt fills the model's {model.max_tokens} tokens. Shorten its context.")
    return slots


def why_too_long(model: Model, seconds: float, num_tokens: int) -> str | None:
    if seconds > model.max_seconds:
        return (
            f"the audio lasts {seconds:.2f} s, and the model trains on at most {model.max_seconds:g} s. "
            "Cut it into rows with `nemo-like align MODEL DATA OUT`, or give its text as subtitles."
        )
    if num_tokens > model.max_tokens:
        return (
            f"the text is too long: with the prompt, it is over the model's {model.max_tokens} tokens. "
            "Split the row into shorter ones."
        )
    return None


def excluding_filter(settings: DataSettings | None, measure: str, value: float) -> str | None:
    """The setting that leaves out a row with this `duration` or `tokens_per_second`, if one does."""
    if settings is None:
        return None
    least, most = getattr(settings, f"min_{measure}"), getattr(settings, f"max_{measure}")
    if least is not None and value < least:
        return f"data.min_{measure}"
    return f"data.max_{measure}" if most is not None and value > most else None


_ERRORS = (
    *("bad_row", "missing_audio", "empty_audio", "unreadable_audio", "cut_off_audio", "silent_audio"),
    *("past_end", "missing_text", "too_much_text", "too_long", "unknown_language", "command"),
    "cut_off_speech",
)
_WARNINGS = (
    *("short_duration", "long_duration", "clipping", "empty_text", "untimed_text", "duplicate"),
    *("mixed_casing", "unicode_form", "rare_character", "unknown_character", "no_language", "poor_fit"),
    *("shared_audio", "shared_speaker", "shared_sentence", "no_style"),
)
KINDS = dict.fromkeys(_ERRORS, "error") | dict.fromkeys(_WARNINGS, "warning")
# A kind and a message.
_Fault = tuple[str, str]
_MAX_CLIPPED_FRACTION = 0.001
# From peak to peak: -70 dB, which is above dither and the idle pattern of a telephone codec.
_SILENCE = 6e-4
_FLAT = 0.9999
# Below this, a few equal samples at the peak are only the coarseness of 8 or 16 bits.
_MIN_CLIPPED_PEAK = 0.2
_START_SECONDS = 30
# About 350 English words a minute. Read speech has 10 to 15.
_MAX_LETTERS_PER_SECOND = 28
_SPARE_LETTERS = 8
# In letters a second of speech, without its pauses.
_SLOW_PACE, _BRISK_PACE, _FAST_PACE = 8, 15, 21
# The detector takes up to this long to let go of a word.
_FRAMES_OF_TAIL = 6
_MIN_LOST_SECONDS = 0.35
# A translation can be longer than what was said.
_TRANSLATION_ALLOWANCE = 1.5
_MIN_SPEECH_SECONDS = 0.15
# No model here trains on more in one piece.
_LONG_SECONDS = 40
_UNSPOKEN = regex.compile(r"<[^<>]{0,40}>|\[[^\[\]]{0,40}\]")
_LETTER = regex.compile(r"[\p{L}\p{N}]")
_SYLLABLE = regex.compile(r"[\p{Han}\p{Hangul}\p{Hiragana}\p{Katakana}\p{Ethiopic}]")


@dataclass(frozen=True)
class Finding:
    """One fault of one row, as `check` reports it."""

    where: str
    audio_filepath: str | None
    severity: str
    kind: str
    message: str


@dataclass(frozen=True)
class Examined:
    """A row, with the faults that it shows by itself."""

    row: Row
    findings: list[Finding]
    # Of its decoded samples. 0 if it has none, or they are silent.
    digest: int = 0

    @property
    def is_good(self) -> bool:
        return all(found.severity != "error" for found in self.findings)


@dataclass(frozen=True)
class AudioStats:
    """What decoding a cut showed about its samples."""

    # Of the samples as 16-bit numbers, so a lossless copy in another format has the same one.
    digest: int
    # From peak to peak, with the channels mixed as a model takes them.
    swing: float
    clipped_fraction: float
    # Its first seconds, as a model takes them.
    start: np.ndarray


def examine(row: Row) -> Examined:
    """Decodes a resolved row. It is safe in threads."""
    faults, sound = _faults(row, measure_audio)
    digest = sound.digest if sound is not None and sound.swing >= _SILENCE else 0
    return Examined(row, [finding(row, *fault) for fault in faults], digest)


def require_usable(row: Row, samples: np.ndarray | None = None, kinds: Container[str] = _ERRORS) -> None:
    """Raises the first error that `examine` would find. `samples` saves decoding the row again."""

    def decode(cut: Cut) -> AudioStats:
        audio = load_audio(cut) if samples is None else samples
        return AudioStats(digest=0, swing=float(np.ptp(audio)), clipped_fraction=0.0, start=audio)

    for kind, message in _faults(row, decode)[0]:
        if kind in kinds:
            raise InputError(message, kind)


def finding(row: Row, kind: str, message: str) -> Finding:
    return Finding(row.where, audio_name(row), KINDS[kind], kind, message)


def audio_name(row: Row) -> str | None:
    """The row's audio file, as the row writes it if it does."""
    written = row.fields.get("audio_filepath")
    return written if isinstance(written, str) else row.audio_path


def _faults(row: Row, decode: Callable[[Cut], AudioStats]) -> tuple[list[_Fault], AudioStats | None]:
    cut, sound = row.cut, None
    if cut is None:
        return _problem_faults(row), None
    faults = _cut_off_faults([item.source for item in audio_sources(cut) if item.type in ("file", "memory")])
    try:
        sound = decode(cut)
        faults += _level_faults(cut, sound)
    except InputError as error:
        faults = faults or [_load_fault(cut, error)]
    faults += _duration_faults(row, cut)
    if not is_tokenized(cut):
        faults += _text_faults(cut, sound)
    return faults, sound


def _problem_faults(row: Row) -> list[_Fault]:
    """The faults of a row that has no cut."""
    problem = str(row.problem)
    kind = row.problem_kind or "bad_row"
    if kind == "past_end" and row.audio_path is not None and exists(row.audio_path):
        return [*_cut_off_faults([row.audio_path]), (kind, problem)]
    return [(kind, problem)]


def _cut_off_faults(sources: list[str | bytes]) -> list[_Fault]:
    why = next(filter(None, map(_why_cut_off, sources)), None)
    return [("cut_off_audio", f"its audio is cut off: {why}. Copy or export it again.")] if why else []


def _why_cut_off(audio: str | bytes) -> str | None:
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


def measure_audio(cut: Cut) -> AudioStats:
    """Decodes the cut a block at a time. Raises InputError where training would fail to load it."""
    digest = hashlib.blake2b(str(cut.sampling_rate).encode(), digest_size=8)
    swing = 0.0
    num_clipped, num_samples, start = 0, 0, None
    for block in audio_blocks(cut):
        if start is None or not np.isfinite(block).all():
            # This also refuses what a model cannot take, such as NaN.
            is_sound = np.isfinite(block).all()
            start = to_model_audio(
                [block[:, : _START_SECONDS * cut.sampling_rate] if is_sound else block], cut.sampling_rate
            )
        mono = to_mono(block, cut.sampling_rate)
        digest.update(np.rint(mono.clip(-1, 1) * 32_768).astype(np.int32).tobytes())
        swing = max(swing, float(np.ptp(mono)))
        num_clipped, num_samples = num_clipped + _num_clipped(block), num_samples + block.size
    assert start is not None
    return AudioStats(int.from_bytes(digest.digest()) | 1, swing, num_clipped / num_samples, start)


def _num_clipped(block: np.ndarray) -> int:
    """Counts samples in a flat top, even one that was turned down later, or beyond full scale."""
    size = np.abs(block)
    if (peak := min(float(size.max()), 1.0)) < _MIN_CLIPPED_PEAK:
        return 0
    top = size >= peak * _FLAT
    return int(((top[:, :-2] & top[:, 1:-1] & top[:, 2:]) | (size[:, 1:-1] > 1.0)).sum())


def _level_faults(cut: Cut, sound: AudioStats) -> Iterator[_Fault]:
    # An empty text says that silence is meant.
    if sound.swing < _SILENCE and text_of(cut) != "":
        yield "silent_audio", "its audio is all silence. Record it again, or remove the row."
    elif sound.clipped_fraction > _MAX_CLIPPED_FRACTION:
        yield (
            "clipping",
            f"{sound.clipped_fraction:.1%} of its samples are clipped. Use a quieter copy, if there is one.",
        )


def _load_fault(cut: Cut, error: InputError) -> _Fault:
    """Why a cut did not load. A Lhotse cut is taken at its word until then."""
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


def _duration_faults(row: Row, cut: Cut) -> Iterator[_Fault]:
    """Compares the row's stated duration with its file's."""
    if not isinstance(cut, DataCut) or is_cut(row.fields):
        return
    (offset, stated), whole = _stated_times(row, cut), cut.recording.duration
    if not stated:
        return
    if cut.end < whole - CLEARLY_SHORTER_SECONDS and _text_runs_on(cut, is_segment=offset is not None):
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


def _stated_times(row: Row, cut: Cut) -> tuple[float | None, float | None]:
    """The offset and duration as the row has them, before the reader fitted them to the file."""
    if "audio_filepath" not in custom_fields(cut):
        is_supervision = "recording_id" in row.fields
        return (cut.start, seconds_in(row.fields, "duration")) if is_supervision else (None, None)
    fields = fold_names(row.fields)
    if (end := seconds_in(fields, "ends_at")) is not None:
        return cut.start, end - cut.start
    return seconds_in(fields, "offset"), seconds_in(fields, "duration")


def _past_end(end: float, available: float) -> str:
    return f"it asks for audio up to {end:g} s, but its file ends at {available:.2f} s."


def _text_runs_on(cut: DataCut, *, is_segment: bool) -> bool:
    """Whether its text also covers speech after its end.

    Speech is expected after a segment, so that takes strong evidence: a word cut in two, and a pace that
    hardly anyone keeps up. But nobody means to take most of a file and stop in mid-word. Otherwise it is
    whichever of the two readings gives the more usual pace.
    """
    num_letters = _num_letters(cut)
    if not num_letters or (is_segment and num_letters - _SPARE_LETTERS < _FAST_PACE * cut.duration):
        return False
    longer = without_text(cut).extend_by(
        duration=min(_LONG_SECONDS, 3 * cut.duration), direction="right", pad_silence=False
    )
    try:
        speech = VoiceActivityDetector().speech(load_audio(longer))
    except InputError:
        return False
    end = round(cut.duration * SAMPLE_RATE / VAD_FRAME)
    kept, rest = _speech_seconds(speech[:end]), _speech_seconds(speech[end:])
    is_midway = bool(speech[max(end - 2, 0) : end + _FRAMES_OF_TAIL].all())
    if rest < _MIN_LOST_SECONDS:
        return False
    if is_segment or (is_midway and rest < kept):
        return is_midway
    return num_letters > (_SLOW_PACE if is_midway else _BRISK_PACE) * math.sqrt(kept * (kept + rest))


def _text_faults(cut: Cut, sound: AudioStats | None) -> Iterator[_Fault]:
    try:
        text = require_reference(cut)
    except InputError as error:
        yield error.kind or "bad_row", str(error)
        return
    if not text:
        is_audible = sound is not None and sound.swing >= _SILENCE
        if sound and is_audible and has_speech(sound.start):
            yield (
                "missing_text",
                "its text is empty, but someone speaks. Add the transcript, or remove the row.",
            )
        else:
            yield "empty_text", "its text is empty, which teaches the model to write nothing for such sound."
    elif reason := _too_much_text(cut, text):
        yield "too_much_text", reason
    if text and cut.duration > _LONG_SECONDS and len(cut.supervisions) == 1:
        yield (
            "untimed_text",
            (
                f"it lasts {cut.duration:.0f} s and its text has no times, so it cannot be trained on. "
                "`nemo-like align MODEL DATA OUT` cuts it into short rows."
            ),
        )
    if not all(unicodedata.is_normalized("NFC", supervision.text or "") for supervision in cut.supervisions):
        yield (
            "unicode_form",
            (
                "its text is not in Unicode's composed form (NFC). It is composed when read, but "
                "other tools will take its words for different ones."
            ),
        )


def _num_letters(cut: Cut) -> float:
    """The letters of its text, as a measure of the time that it takes to say."""
    spoken = _UNSPOKEN.sub("", text_of(cut) or "")
    # A syllable takes as long to say as two letters.
    count = len(_LETTER.findall(spoken)) + len(_SYLLABLE.findall(spoken))
    source, target = (language_code(slots_of(cut)[name]) for name in ("source_lang", "target_lang"))
    return count / (1 if target in (None, source) else _TRANSLATION_ALLOWANCE)


def has_speech(samples: np.ndarray) -> bool:
    """Whether someone speaks, so that an empty text cannot be right."""
    return _speech_seconds(VoiceActivityDetector().speech(samples)) >= _MIN_SPEECH_SECONDS


def _speech_seconds(speech: np.ndarray) -> float:
    return float(speech.sum()) * VAD_FRAME / SAMPLE_RATE


def _too_much_text(cut: Cut, text: str) -> str | None:
    # Speakers can talk over each other.
    seconds = max(cut.duration, sum(supervision.duration for supervision in cut.supervisions))
    if _num_letters(cut) <= _MAX_LETTERS_PER_SECOND * seconds + _SPARE_LETTERS:
        return None
    return (
        f"its {len(text):,} characters are more text than could be spoken in {cut.duration:.2f} s. "
        "Check that the text is this audio's, and that the audio is whole."
    )
