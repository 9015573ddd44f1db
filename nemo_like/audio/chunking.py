"""Cuts a recording that is too long for a model into windows, as it is read.

With VAD, windows end at pauses and silence is left out. Without it, or where speech has no pause, they are
equal chunks that overlap by a second, which is also how training splits a long row.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.vad import (
    VAD_FRAME,
    VoiceActivityDetector,
    boost_quiet_speech,
    is_silent,
    loud_level,
    runs_of,
)

OVERLAP = SAMPLE_RATE


def _frames(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE / VAD_FRAME)


# A pause this long always ends a window: models invent text in silence, or stop at it.
_LONG_PAUSE = _frames(3.0)
_SHORT_PAUSE, _AMPLE_PAUSE = _frames(0.1), _frames(0.32)
# Kept on each side of speech, whose soft edges the detector misses.
_MARGIN = _frames(0.4)
_MIN_SPEECH = _frames(0.1)
_DETECTOR_BLOCK, _BOOST_CONTEXT = _frames(2.0), _frames(1.0)
# What is left of a loud level a block later. It outlasts the peak by which the detector sets its own gain.
_LOUDNESS_MEMORY = 0.9


@dataclass(frozen=True)
class Window:
    """A piece of a recording that is short enough for a model to decode at once."""

    # In samples from the start of the clip.
    start: int
    # (samples,) at 16 kHz.
    samples: np.ndarray
    overlaps_previous: bool = False
    overlaps_next: bool = False

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def span(self) -> tuple[float, float]:
        return self.start / SAMPLE_RATE, (self.start + len(self.samples)) / SAMPLE_RATE

    @cached_property
    def speech_probabilities(self) -> np.ndarray:
        """(VAD frames,). Several checks of a window's text need them, so they are worked out once."""
        return VoiceActivityDetector().levelled_probabilities(self.samples)

    def halves(self, point: int) -> tuple["Window", "Window"]:
        """What lies before the sample `point`, and the rest."""
        return (
            Window(self.start, self.samples[:point], overlaps_previous=self.overlaps_previous),
            Window(self.start + point, self.samples[point:], overlaps_next=self.overlaps_next),
        )

    def divided(self, points: Sequence[int]) -> list["Window"]:
        """The windows between the samples `points`."""
        parts = [self]
        for point in sorted(points, reverse=True):
            parts[:1] = parts[0].halves(point)
        return parts


class SampleBuffer:
    """Reads a recording once, from start to end, and holds in memory only the samples still in use."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self._blocks = iter(blocks)
        self._start, self._held = 0, np.zeros(0, dtype=np.float32)

    def read(self, start: int, end: int) -> np.ndarray:
        """A copy of those samples. It is shorter than asked where the recording ends."""
        pieces, reached = [self._held], self._start + len(self._held)
        while reached < end and (block := next(self._blocks, None)) is not None:
            pieces.append(block)
            reached += len(block)
        if len(pieces) > 1:
            self._held = np.concatenate(pieces, dtype=np.float32)
        assert start >= self._start, "those samples were forgotten"
        return self._held[start - self._start : end - self._start].copy()

    def forget(self, before: int) -> None:
        """Frees the samples before that one."""
        count = min(before - self._start, len(self._held))
        self._start, self._held = self._start + count, self._held[count:]


def cut_windows(
    blocks: Iterable[np.ndarray], chunk_seconds: tuple[int, int], *, vad: bool, seconds: float | None
) -> Iterator[Window]:
    """The windows of a recording that comes in `blocks` (samples,).

    `chunk_seconds` is as for `plan_chunks`. `seconds` is the recording's expected length, if it is known.
    """
    buffer, limit = SampleBuffer(blocks), chunk_seconds[1] * SAMPLE_RATE
    if len(whole := buffer.read(0, limit + 1)) <= limit:
        windows: Iterable[Window] = [] if vad and is_silent(whole) else [Window(0, whole)]
    elif vad:
        windows = _cut_at_pauses(buffer, chunk_seconds)
    else:
        expected = max(round(seconds * SAMPLE_RATE), limit + 1) if seconds else limit
        windows = _equal_chunks(buffer, plan_chunks(expected, chunk_seconds)[0][1])
    for window in windows:
        yield replace(window, samples=boost_quiet_speech(window.samples))


# Equal chunks


def plan_chunks(num_samples: int, chunk_seconds: tuple[int, int]) -> list[tuple[int, int]]:
    """The start and end sample of each chunk. `chunk_seconds` is the smallest and largest size allowed.

    The size chosen leaves the longest last chunk, since a short scrap gives a model little to go on.
    """
    smallest, largest = chunk_seconds
    if num_samples <= largest * SAMPLE_RATE:
        return [(0, num_samples)]

    def starts(size: int) -> range:
        return range(0, num_samples - OVERLAP, size - OVERLAP)

    # min keeps the first of equals, so a tie goes to the smallest size.
    sizes = (seconds * SAMPLE_RATE for seconds in range(smallest, largest + 1))
    size = min(sizes, key=lambda size: starts(size)[-1])
    return [(start, min(start + size, num_samples)) for start in starts(size)]


def _equal_chunks(buffer: SampleBuffer, size: int) -> Iterator[Window]:
    start, has_more = 0, True
    while has_more:
        buffer.forget(start)
        samples = buffer.read(start, start + size + 1)
        has_more = len(samples) > size
        yield Window(start, samples[:size], start > 0, has_more)
        start += size - OVERLAP


# Cutting at pauses


def _cut_at_pauses(buffer: SampleBuffer, chunk_seconds: tuple[int, int]) -> Iterator[Window]:
    speech, limit = _SpeechMask(buffer), chunk_seconds[1] * SAMPLE_RATE // VAD_FRAME
    start, is_overlapped, is_contiguous = 0, False, False
    while len(ahead := speech.between(start, start + _LONG_PAUSE)):
        buffer.forget(start * VAD_FRAME)
        lead = int(ahead.argmax()) if ahead.any() else _LONG_PAUSE
        if lead > _MARGIN and not is_contiguous:
            start += min(lead - _MARGIN, len(ahead))
            continue
        mask, is_finished = speech.until_long_pause(start, limit)
        size = len(mask) if is_finished else _best_pause(mask)
        if size is None:
            length = len(speech.until_long_pause(start, 2 * limit)[0]) * VAD_FRAME
            end = start * VAD_FRAME + plan_chunks(length, chunk_seconds)[0][1]
            # The overlap is whole frames here, so it is a little over the dataset's second.
            following = (end - OVERLAP) // VAD_FRAME
        else:
            end, following = (start + size) * VAD_FRAME, start + size
        window = Window(start * VAD_FRAME, buffer.read(start * VAD_FRAME, end), is_overlapped, size is None)
        if (
            is_overlapped
            or size is None
            or (mask[:size].sum() >= _MIN_SPEECH and not is_silent(window.samples))
        ):
            yield window
        start, is_overlapped, is_contiguous = following, size is None, not is_finished


def _best_pause(mask: np.ndarray) -> int | None:
    """The frame to cut at. A late pause makes for fewer windows, but a short one may lie inside a word."""
    pauses = [(a, b) for a, b in runs_of(~mask) if b - a >= _SHORT_PAUSE and a * VAD_FRAME > OVERLAP]
    if not pauses:
        return None
    start, end = max(pauses, key=lambda pause: min(pause[1] - pause[0], _AMPLE_PAUSE) * pause[0])
    return (start + end) // 2


class _SpeechMask:
    """Says which frames of a recording are speech, and runs the detector only as far as it is asked about."""

    def __init__(self, buffer: SampleBuffer) -> None:
        self._buffer, self._detector = buffer, VoiceActivityDetector()
        self._first, self._mask = 0, np.zeros(0, dtype=bool)
        self._before, self._loud = np.zeros(0, dtype=np.float32), 0.0

    def _next_block(self, start: int) -> np.ndarray:
        """The detector's next input. Boosting a quiet speaker in it needs some audio on each side."""
        ahead = self._buffer.read(start * VAD_FRAME, (start + _DETECTOR_BLOCK + _BOOST_CONTEXT) * VAD_FRAME)
        if not len(block := ahead[: _DETECTOR_BLOCK * VAD_FRAME]):
            return block
        raised = boost_quiet_speech(np.concatenate([self._before, ahead]), self._loud)[len(self._before) :]
        self._before = block[-_BOOST_CONTEXT * VAD_FRAME :]
        self._loud = max(self._loud * _LOUDNESS_MEMORY, loud_level(block))
        return raised[: len(block)]

    def between(self, start: int, end: int) -> np.ndarray:
        """Shorter than asked where the recording ends. Frames before `start` are forgotten."""
        while (known := self._first + len(self._mask)) < end:
            block = self._next_block(known)
            if not len(block):
                break
            self._mask = np.concatenate([self._mask, self._detector.speech(block)])
        self._first, self._mask = start, self._mask[start - self._first :]
        return self._mask[: end - start]

    def until_long_pause(self, start: int, limit: int) -> tuple[np.ndarray, bool]:
        """At most `limit` frames, and whether the speech ends there."""
        for size in range(_DETECTOR_BLOCK, limit + _LONG_PAUSE + _DETECTOR_BLOCK, _DETECTOR_BLOCK):
            mask = self.between(start, start + size)
            pauses = [first for first, last in runs_of(~mask) if last - first >= _LONG_PAUSE]
            if pauses or len(mask) < size:
                end = min(pauses[0] + _MARGIN, len(mask)) if pauses else len(mask)
                spoken = np.flatnonzero(mask[:end]).max(initial=0) + 1
                return mask[: min(end, spoken + _MARGIN, limit)], spoken <= limit
        return mask[:limit], False
