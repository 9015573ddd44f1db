"""Makes the examples that the teacher labels: speech is cut into clips, which go whole, cropped or joined.

A plan is a function that yields them, each with the way in which the teacher is to be prompted. Stored labels
depend on the order of a plan's random draws, so a change to one needs a new revision in labels.py.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from lhotse.cut import Cut

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.vad import VAD_FRAME, frame_levels
from nemo_like.data.cache import digest_of
from nemo_like.data.cuts import TOKEN_FIELDS, WHERE_FIELD, Row, slots_of, text_of, with_fields, without_text
from nemo_like.data.index import RowIndex
from nemo_like.data.overlap import AudioIndex, digest_audio, hold_out, recording_digest
from nemo_like.data.screening import require_decodable
from nemo_like.errors import InputError, Problem
from nemo_like.logging import clock, notice
from nemo_like.model import Model
from nemo_like.text.prompt import Slots
from nemo_like.training.distill.labels import Example


class Span(NamedTuple):
    """A stretch of a row, in seconds from the row's start."""

    row: int
    offset: float
    duration: float


def _clips_of(durations: np.ndarray, max_seconds: float, budget: float, seed: int) -> list[Span]:
    """The rows in order, with long ones in equal parts. If they exceed `budget` seconds, a random sample."""
    counts = np.ceil(durations / max_seconds).astype(int)
    rows = np.repeat(np.arange(len(durations)), counts)
    lengths, firsts = durations[rows] / counts[rows], (np.cumsum(counts) - counts)[rows]
    shuffled = np.random.default_rng(seed).permutation(len(rows))
    num_taken = max(2, int(np.searchsorted(np.cumsum(lengths[shuffled]), budget, "right")))
    return [
        Span(int(rows[i]), float((i - firsts[i]) * lengths[i]), float(lengths[i]))
        for i in np.sort(shuffled[:num_taken])
    ]


class UnlabelledSpeech:
    """The rows of one data setting as `clips` for the teacher to label, and any that are `held_out` to score.

    `language` is for rows that name none. Without it, the model detects each clip's.
    """

    def __init__(
        self, index: RowIndex, model: Model, language: str | None, *, max_hours: float, seed: int
    ) -> None:
        self.index, self.setting, self.language = index, index.setting, language
        self._prompt = model.prompt
        durations = np.asarray(index.column("duration"))
        self.problems = [
            Problem(row.where, row.problem or "it has no sound. Remove it.")
            for row in (index[int(number)] for number in np.flatnonzero(durations <= 0))
        ]
        self.clips = _clips_of(durations, model.max_seconds, 3_600 * max_hours, seed)
        if not self.clips:
            raise InputError(f"{self.setting} has no usable row. The first is {self.problems[0]}")
        if (taken := sum(clip.duration for clip in self.clips)) < durations.sum() - 1:
            notice(f"{self.setting}: teacher.max_hours takes {clock(taken)} of {clock(durations.sum())}.")
        for number in dict.fromkeys(clip.row for clip in self.clips):
            try:
                require_decodable(model, self.slots(number))
            except InputError as error:
                own = f"A source can name its own, as in '{self.setting}={{path:FOLDER,language:en}}'."
                raise InputError(f"{self.setting}: {index[number].where}: {error} {own}") from None
        self.held_out: list[Span] = []

    @property
    def seconds(self) -> float:
        """The length of the clips, less those held out."""
        return round(sum(clip.duration for clip in self.clips), 1)

    def hold_some_out(self, seed: int) -> None:
        """Moves some clips to `held_out`, by speaker or by recording where it can."""
        if len(self.clips) < 2:
            raise InputError(f"{self.setting} has one clip, so none can be held out. Add more speech.")
        rows = [clip.row for clip in self.clips]
        speakers, recordings = (self.index.column(name)[rows] for name in ("speaker", "recording"))
        held = set(hold_out(speakers, recordings, seed)[0].tolist())
        self.held_out = [clip for place, clip in enumerate(self.clips) if place in held]
        self.clips = [clip for place, clip in enumerate(self.clips) if place not in held]

    def _whole(self, number: int) -> Cut:
        cut = self.index[number].cut
        assert cut is not None
        return cut

    def slots(self, number: int) -> Slots:
        """The prompt slots of the row with this number."""
        slots = slots_of(self._whole(number))
        return {**slots, "source_lang": slots["source_lang"] or self.language}

    def where(self, span: Span) -> str:
        row = self.index[span.row]
        is_whole = math.isclose(span.duration, self._whole(span.row).duration)
        return row.where if is_whole else f"{row.where} at {span.offset:.2f} s"

    def sound(self, span: Span) -> Cut:
        """The span as a cut with no text."""
        cut = without_text(self._whole(span.row))
        if math.isclose(span.duration, cut.duration):
            return cut
        return cut.truncate(offset=span.offset, duration=span.duration, preserve_id=True)

    def fields(self, span: Span) -> dict[str, Any]:
        """The row's prompt fields, and none of its text."""
        return {**self.slots(span.row), **dict.fromkeys(TOKEN_FIELDS), WHERE_FIELD: self.where(span)}

    def rows(self, clips: Sequence[Span]) -> list[Row]:
        """What to score: their whole rows with text, if those are most of them, or else each clip."""
        seconds: dict[int, float] = defaultdict(float)
        for clip in clips:
            seconds[clip.row] += clip.duration
        cuts = {number: self._whole(number) for number in seconds}
        with_text = [n for n, cut in cuts.items() if text_of(cut) and math.isclose(seconds[n], cut.duration)]
        if 2 * sum(seconds[number] for number in with_text) <= sum(seconds.values()):
            return [Row(self.where(c), {}, with_fields(self.sound(c), **self.fields(c))) for c in clips]
        return [
            Row(self.index[n].where, {}, with_fields(cuts[n], source_lang=self.slots(n)["source_lang"]))
            for n in with_text
        ]

    @cached_property
    def _contents(self) -> dict[int, tuple[str, float]]:
        """For each row in use, a digest of its recording, and its start in that."""
        rows = dict.fromkeys(clip.row for clip in (*self.clips, *self.held_out))
        return {number: (recording_digest(self._whole(number)), self._whole(number).start) for number in rows}

    def digest(self) -> str:
        """Identifies the clips by their sound and their languages, wherever the files lie."""

        def described(clip: Span) -> list[object]:
            slots = self.slots(clip.row)
            times = [round(seconds, 2) for seconds in (*clip[1:], self._contents[clip.row][1])]
            return [clip.row, times, self._contents[clip.row][0], slots["source_lang"], slots["target_lang"]]

        return digest_of([list(map(described, clips)) for clips in (self.clips, self.held_out)])

    def prompts(self) -> str:
        """A digest of all that its rows ask of the model, such as `pnc` or `task`."""
        asked = (self._prompt.resolve(self.slots(number)) for number in self._contents)
        names = ("source_lang", "target_lang", *self._prompt.slots)
        return digest_of([[slots.get(name) for name in names] for slots in asked])

    def audio_digest(self) -> str:
        """A digest of every byte of the audio, for the cache that all runs share."""
        return digest_audio(map(self._whole, self._contents))

    def refuse_overlap(self, others: Iterable[Row], setting: str, remedy: str) -> None:
        """Refuses speech that has the audio of `others`, even as a copy or as another segment of it."""
        index = AudioIndex(others)
        for clip in (*self.clips, *self.held_out):
            if where := index.find(self.sound(clip)):
                raise InputError(
                    f"{self.setting} overlaps {setting}, which would flatter the model: "
                    f"{self.where(clip)} has the audio of {where}. {remedy}"
                )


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
