"""Makes the examples that the teacher labels, from neighbouring clips: whole, cropped or joined.

A plan is a function that yields them, each with the way in which the teacher is to be prompted. Stored labels
depend on the order of a plan's random draws, so a change to one needs a new revision in labels.py.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.vad import VAD_FRAME, frame_levels
from nemo_like.model import Model
from nemo_like.text.prompt import Slots
from nemo_like.training.distill.labels import Example
from nemo_like.training.distill.speech import Span

# The probabilities that a replayed clip has time tokens, the previous text, or zero features as its padding.
_P_TIMED, _P_CONTEXT, _P_BLANK = 0.45, 0.3, 0.3
# The probabilities that it is translated, and that it has any one of Canary's other switches.
_P_TRANSLATED, _P_SWITCHED = 0.12, 0.1
# The probability that a window of joined clips has time tokens.
_P_TIMED_WINDOW = 0.6
_CLIPS_PER_LONG_WINDOW, _CLIPS_PER_SILENCE = 16, 32
_SECONDS_PER_CROP, _MIN_CROP_SECONDS = 4.0, 0.4
# In frames. A crop's edge moves up to this far to the quietest frame, which usually lies between words.
_REACH = round(0.15 * SAMPLE_RATE / VAD_FRAME)


class LoadedClip(NamedTuple):
    """A clip with its samples, and the language that its row names."""

    span: Span
    audio: np.ndarray
    language: str | None = None


@dataclass(frozen=True)
class LabelRequest:
    """An example that has no label yet, with its samples and the way to prompt the teacher for one."""

    example: Example
    audio: np.ndarray
    is_timed: bool = False
    # Whether the prompt has the text of the examples before it.
    has_context: bool = False
    # A crop may hold half a word, for which the teacher makes something up.
    needs_confidence: bool = False
    # If a translation is asked for: a random number below one, which picks its language.
    translation: float | None = None
    # Prompt slots that replace the clip's own.
    switches: Slots = field(default_factory=dict)


Plan = Callable[[Sequence[LoadedClip], Model, np.random.Generator], Iterator[LabelRequest]]


def whole_clip_requests(
    clips: Sequence[LoadedClip], model: Model, generator: np.random.Generator
) -> Iterator[LabelRequest]:
    """The plan for a student's validation: each clip as it is."""
    return (_request([clip]) for clip in clips)


def crop_requests(
    clips: Sequence[LoadedClip], model: Model, generator: np.random.Generator
) -> Iterator[LabelRequest]:
    """The plan for a student's training: every length that it will meet, from a word to several clips."""
    for index, clip in enumerate(clips):
        yield _request([clip])
        if clip.span.duration > 2 * _MIN_CROP_SECONDS:
            for _ in range(int(clip.span.duration / _SECONDS_PER_CROP + generator.random())):
                yield _request([_crop(clip, generator)], needs_confidence=True)
        if index % _CLIPS_PER_LONG_WINDOW == 1:
            window = _fill_window(clips[index:], model, cuts_last=False)
            if len(window) > 1:
                yield _request(window)


def replay_requests(
    clips: Sequence[LoadedClip], model: Model, generator: np.random.Generator
) -> Iterator[LabelRequest]:
    """The plan for replay: all that a user may ask later, such as long windows, times and translations."""

    def happens(p: float) -> bool:
        return bool(generator.random() < p)

    # Other runtimes prompt Whisper with times and the previous text, and give it silence.
    is_sequential = model.prompt.decodes_sequentially
    for index, clip in enumerate(clips):
        how: dict[str, Any] = {"translation": generator.random() if happens(_P_TRANSLATED) else None}
        if is_sequential:
            how["is_blank_padded"] = happens(_P_BLANK)
            how["is_timed"] = happens(_P_TIMED)
            how["has_context"] = happens(_P_CONTEXT)
        elif switches := [switch for switch in _switches(model) if happens(_P_SWITCHED)]:
            how["switches"] = switches[0]
        yield _request([clip], **how)
        if index % _CLIPS_PER_LONG_WINDOW == 1:
            # Other runtimes cut a window anywhere and ask for times. Ours end at pauses, and have none.
            is_timed = is_sequential and happens(_P_TIMED_WINDOW)
            if len(window := _fill_window(clips[index:], model, cuts_last=is_timed)) > 1:
                yield _request(window, is_timed=is_timed, has_context=is_timed and happens(0.75))
        if is_sequential and index % _CLIPS_PER_SILENCE == 0:
            seconds = min(round(generator.uniform(1, 6), 2), model.max_seconds)
            noise_level = happens(0.7) * 10 ** generator.uniform(-4, -2)
            silence = Example([], seconds, float(noise_level), happens(_P_BLANK))
            yield LabelRequest(silence, silence.noise(), is_timed=happens(0.5), has_context=happens(0.3))


def _request(clips: Sequence[LoadedClip], *, is_blank_padded: bool = False, **how: Any) -> LabelRequest:
    audio = np.concatenate([clip.audio for clip in clips])
    example = Example(
        [clip.span for clip in clips], len(audio) / SAMPLE_RATE, is_blank_padded=is_blank_padded
    )
    return LabelRequest(example, audio, **how)


def _switches(model: Model) -> Iterator[Slots]:
    if "pnc" in model.prompt.slots:
        yield {"pnc": False}
    if model.prompt.has_word_times:
        yield {"timestamp": True}


def _fill_window(clips: Sequence[LoadedClip], model: Model, *, cuts_last: bool) -> list[LoadedClip]:
    """The first clips, while they share a language and fit. With `cuts_last`, a part of the next one too."""
    # Resampling can make a piece a sample longer when it is read again.
    room = model.network.encoder.max_samples - SAMPLE_RATE // 100
    window: list[LoadedClip] = []
    for clip in itertools.takewhile(lambda clip: clip.language == clips[0].language, clips):
        if len(clip.audio) > room:
            if cuts_last and room > SAMPLE_RATE // 10:
                window.append(_slice(clip, 0, room))
            break
        window.append(clip)
        room -= len(clip.audio)
    return window


def _crop(clip: LoadedClip, generator: np.random.Generator) -> LoadedClip:
    """A random part of a clip, whose length is uniform on a log scale."""
    loudness = frame_levels(clip.audio)
    seconds = np.exp(generator.uniform(np.log(_MIN_CROP_SECONDS), np.log(clip.span.duration)))
    length = min(round(seconds * SAMPLE_RATE / VAD_FRAME), len(loudness))
    start = int(generator.integers(len(loudness) - length + 1))

    def quietest(first: int, last: int) -> int:
        first = max(first, 0)
        return first + int(loudness[first : last + 1].argmin())

    inward = min(_REACH, length // 3)
    first = quietest(start - _REACH, start + inward)
    last = quietest(start + length - inward - 1, start + length + _REACH)
    return _slice(clip, first * VAD_FRAME, min((last + 1) * VAD_FRAME, len(clip.audio)))


def _slice(clip: LoadedClip, start: int, end: int) -> LoadedClip:
    span = Span(clip.span.row, clip.span.offset + start / SAMPLE_RATE, (end - start) / SAMPLE_RATE)
    return LoadedClip(span, clip.audio[start:end], clip.language)
