"""The faults of one row's text."""

import math
import unicodedata
from collections.abc import Iterator

import numpy as np
import regex
from lhotse.cut import Cut
from lhotse.cut.data import DataCut

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector
from nemo_like.data.checks.findings import Fault
from nemo_like.data.checks.sound import SILENCE, Sound
from nemo_like.data.cuts import slots_of, text_of, without_text
from nemo_like.data.loading import load_audio
from nemo_like.data.screening import require_reference
from nemo_like.errors import InputError
from nemo_like.text.languages import language_code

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


def _num_letters(cut: Cut) -> float:
    """Of its text, as a measure of the time that it takes to say."""
    spoken = _UNSPOKEN.sub("", text_of(cut) or "")
    # A syllable takes as long to say as two letters.
    count = len(_LETTER.findall(spoken)) + len(_SYLLABLE.findall(spoken))
    source, target = (language_code(slots_of(cut)[name]) for name in ("source_lang", "target_lang"))
    return count / (1 if target in (None, source) else _TRANSLATION_ALLOWANCE)


def _seconds(speech: np.ndarray) -> float:
    return float(speech.sum()) * VAD_FRAME / SAMPLE_RATE


def text_runs_on(cut: DataCut, *, is_segment: bool) -> bool:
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
    kept, rest = _seconds(speech[:end]), _seconds(speech[end:])
    is_midway = bool(speech[max(end - 2, 0) : end + _FRAMES_OF_TAIL].all())
    if rest < _MIN_LOST_SECONDS:
        return False
    if is_segment or (is_midway and rest < kept):
        return is_midway
    return num_letters > (_SLOW_PACE if is_midway else _BRISK_PACE) * math.sqrt(kept * (kept + rest))


def _too_much_text(cut: Cut, text: str) -> str | None:
    # Speakers can talk over each other.
    seconds = max(cut.duration, sum(supervision.duration for supervision in cut.supervisions))
    if _num_letters(cut) <= _MAX_LETTERS_PER_SECOND * seconds + _SPARE_LETTERS:
        return None
    return (
        f"its {len(text):,} characters are more text than could be spoken in {cut.duration:.2f} s. "
        "Check that the text is this audio's, and that the audio is whole."
    )


def text_faults(cut: Cut, sound: Sound | None) -> Iterator[Fault]:
    try:
        text = require_reference(cut)
    except InputError as error:
        yield error.kind or "bad_row", str(error)
        return
    if not text:
        is_audible = sound is not None and sound.swing >= SILENCE
        if (
            sound
            and is_audible
            and _seconds(VoiceActivityDetector().speech(sound.start)) >= _MIN_SPEECH_SECONDS
        ):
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
