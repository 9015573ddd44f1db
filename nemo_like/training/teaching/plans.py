"""Which examples the teacher is asked about, made from a run of neighbouring clips."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.vad import FRAME, levels
from nemo_like.model import Model
from nemo_like.text.canary_prompt import Canary2Prompt
from nemo_like.text.protocols import Slots
from nemo_like.text.whisper_prompt import WhisperPrompt
from nemo_like.training.teaching.lessons import Lesson
from nemo_like.training.teaching.speech import Span

# Of the replay clips: with time tokens, with the previous text, and padded with zero features.
_TIMED_SHARE, _CONTEXT_SHARE, _BLANK_SHARE = 0.45, 0.3, 0.3
# Of the replay clips: translated, and for Canary, with each of its other switches.
_TRANSLATED_SHARE, _SWITCHED_SHARE = 0.12, 0.1
_TIMED_WINDOW_SHARE = 0.6
_CLIPS_PER_LONG_WINDOW, _CLIPS_PER_SILENCE = 16, 32
_SECONDS_PER_CROP, _MIN_CROP_SECONDS = 4.0, 0.4
# A crop's edge moves up to this far to the quietest frame, which usually lies between words.
_REACH = round(0.15 * SAMPLE_RATE / FRAME)


class Heard(NamedTuple):
    span: Span
    audio: np.ndarray
    # As its row names it.
    language: str | None = None


@dataclass(frozen=True)
class Question:
    lesson: Lesson
    audio: np.ndarray
    is_timed: bool = False
    has_context: bool = False
    # A crop may hold half a word, for which the teacher makes something up.
    must_be_sure: bool = False
    # If a translation is asked for: a number below one, which picks its language.
    translation: float | None = None
    # Prompt slots, over the clip's own.
    switches: Slots = field(default_factory=dict)


Plan = Callable[[Sequence[Heard], Model, np.random.Generator], Iterator[Question]]


def _part(clip: Heard, start: int, end: int) -> Heard:
    span = Span(clip.span.row, clip.span.offset + start / SAMPLE_RATE, (end - start) / SAMPLE_RATE)
    return Heard(span, clip.audio[start:end], clip.language)


def _question(clips: Sequence[Heard], *, is_blank_padded: bool = False, **how: Any) -> Question:
    audio, spans = np.concatenate([clip.audio for clip in clips]), [clip.span for clip in clips]
    return Question(Lesson(spans, len(audio) / SAMPLE_RATE, is_blank_padded=is_blank_padded), audio, **how)


def _joined(clips: Sequence[Heard], room: int, *, cuts_last: bool) -> list[Heard]:
    joined: list[Heard] = []
    for clip in itertools.takewhile(lambda clip: clip.language == clips[0].language, clips):
        if len(clip.audio) > room:
            return joined + [_part(clip, 0, room)] * (cuts_last and room > SAMPLE_RATE // 10)
        joined.append(clip)
        room -= len(clip.audio)
    return joined


def _room(model: Model) -> int:
    # Resampling can make a piece a sample longer when it is read again.
    return model.network.encoder.max_samples - SAMPLE_RATE // 100


def whole_clips(clips: Sequence[Heard], model: Model, generator: np.random.Generator) -> Iterator[Question]:
    return (_question([clip]) for clip in clips)


def _switches(model: Model) -> Iterator[Slots]:
    if "pnc" in model.prompt.slots:
        yield {"pnc": False}
    if isinstance(model.prompt, Canary2Prompt) and model.prompt.tokenizer.has_token("<|0|>"):
        yield {"timestamp": True}


def replay(clips: Sequence[Heard], model: Model, generator: np.random.Generator) -> Iterator[Question]:
    """Whatever a user may ask later: of long windows, in translation, and as other runtimes ask Whisper."""

    def happens(share: float) -> bool:
        return bool(generator.random() < share)

    is_whisper = isinstance(model.prompt, WhisperPrompt)
    for place, clip in enumerate(clips):
        how: dict[str, Any] = {"translation": generator.random() if happens(_TRANSLATED_SHARE) else None}
        if is_whisper:
            shares = {
                "is_blank_padded": _BLANK_SHARE,
                "is_timed": _TIMED_SHARE,
                "has_context": _CONTEXT_SHARE,
            }
            how |= {name: happens(share) for name, share in shares.items()}
        elif switches := [own for own in _switches(model) if happens(_SWITCHED_SHARE)]:
            how["switches"] = switches[0]
        yield _question([clip], **how)
        if place % _CLIPS_PER_LONG_WINDOW == 1:
            # Other runtimes cut a window anywhere and ask for times. Ours end at pauses, and have none.
            is_timed = is_whisper and happens(_TIMED_WINDOW_SHARE)
            if len(long := _joined(clips[place:], _room(model), cuts_last=is_timed)) > 1:
                yield _question(long, is_timed=is_timed, has_context=is_timed and happens(0.75))
        if not is_whisper:
            continue
        if place % _CLIPS_PER_SILENCE == 0:
            seconds, level = round(generator.uniform(1, 6), 2), happens(0.7) * 10 ** generator.uniform(-4, -2)
            silence = Lesson([], min(seconds, model.max_seconds), float(level), happens(_BLANK_SHARE))
            yield Question(silence, silence.noise(), is_timed=happens(0.5), has_context=happens(0.3))


def _crop(clip: Heard, generator: np.random.Generator) -> Heard:
    loudness = levels(clip.audio)
    seconds = np.exp(generator.uniform(np.log(_MIN_CROP_SECONDS), np.log(clip.span.duration)))
    length = min(round(seconds * SAMPLE_RATE / FRAME), len(loudness))
    start = int(generator.integers(len(loudness) - length + 1))

    def quietest(first: int, last: int) -> int:
        first = max(first, 0)
        return first + int(loudness[first : last + 1].argmin())

    reach = min(_REACH, length // 3)
    start, end = (
        quietest(start - _REACH, start + reach),
        quietest(start + length - reach - 1, start + length + _REACH),
    )
    return _part(clip, start * FRAME, min((end + 1) * FRAME, len(clip.audio)))


def crops(clips: Sequence[Heard], model: Model, generator: np.random.Generator) -> Iterator[Question]:
    """Every length that the student will meet: from a word, through each clip, to several joined."""
    for place, clip in enumerate(clips):
        yield _question([clip])
        if clip.span.duration > 2 * _MIN_CROP_SECONDS:
            for _ in range(int(clip.span.duration / _SECONDS_PER_CROP + generator.random())):
                yield _question([_crop(clip, generator)], must_be_sure=True)
        if (
            place % _CLIPS_PER_LONG_WINDOW == 1
            and len(long := _joined(clips[place:], _room(model), cuts_last=False)) > 1
        ):
            yield _question(long)
