"""Tells a call, which has a speaker on each channel, from ordinary stereo, and takes each speaker's sound.

Both rest on one measure: how alike two channels' spectra are around each frame. Unlike their waveforms, the
spectra of one sound stay alike through a delay, a room's echo, a change of level and an inverted wire.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.samples import model_blocks, regrouped, require_rate
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector

_FRAME_SECONDS = VAD_FRAME / SAMPLE_RATE
# A spectrum spans two frames, which resolves a voice's harmonics. These bins are a telephone's band.
_TAPER, _BINS = np.hanning(2 * VAD_FRAME).astype(np.float32), slice(10, 220)
# In frames: the longest delay between channels, and how far each way their spectra are compared.
_MAX_DELAY, _REACH = 12, 6
# For the cosine of the spectra. Between the first two, a frame is evidence of nothing.
_UNLIKE, _ALIKE, _SAME = 0.55, 0.75, 0.97
# For the correlation of the waveforms, to which _ALIKE and _SAME apply too.
_TRACE, _UNCORRELATED = 0.03, 0.45
# A copy is at least this many times fainter than its source, and a speaker's own channel this much louder.
_FAINTER, _LOUDER = 1.4, 2.0
_AUDIBLE = 10 ** (-70 / 20)

_PIECE_SECONDS = 2
# Own speech counts in a piece that has this much of it, and each channel of a call has the second in all.
_MIN_PHRASE_SECONDS, _MIN_OWN_SECONDS = 0.25, 0.5
# When the sound that the channels share is this far ahead of their own speech, the stereo is ordinary.
_SECONDS_TO_RULE_OUT = 300.0


def watched_mix(
    blocks: Iterable[np.ndarray], sample_rate: int, on_call: Callable[[], None]
) -> Iterator[np.ndarray]:
    """`model_blocks`, with one call of `on_call` as soon as the recording turns out to be a call."""
    first, blocks = _peeked(blocks)
    if len(first) != 2:
        return model_blocks(blocks, sample_rate)

    def seconds(detector: _CallDetector) -> Iterator[np.ndarray]:
        is_told = False
        for second in detector.listening(blocks):
            if detector.is_call and not is_told:
                is_told = True
                on_call()
            yield second

    return model_blocks(seconds(_CallDetector(sample_rate)), sample_rate)


def is_call(blocks: Iterable[np.ndarray], sample_rate: int) -> bool:
    """What `watched_mix` would find. It reads no further than it must."""
    first, blocks = _peeked(blocks)
    detector = _CallDetector(sample_rate)
    return len(first) == 2 and any(detector.is_sure for _ in detector.listening(blocks)) and detector.is_call


def _peeked(blocks: Iterable[np.ndarray]) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    first = next(blocks := iter(blocks))
    return first, itertools.chain([first], blocks)


class _CallDetector:
    """Listens to consecutive blocks (2, samples) of a recording until it knows whether that is a call.

    It is one once each channel has had speech of its own, and that outweighs the sound that they share.
    """

    def __init__(self, sample_rate: int) -> None:
        require_rate(sample_rate)
        self._rate = int(sample_rate)
        self._before = np.zeros((2, 0), np.float32)
        self._own_seconds, self._shared_seconds = np.zeros(2), 0.0

    @property
    def is_call(self) -> bool:
        return bool(
            self._own_seconds.min() >= _MIN_OWN_SECONDS and self._own_seconds.sum() > self._shared_seconds
        )

    @property
    def is_sure(self) -> bool:
        return self.is_call or self._shared_seconds > self._own_seconds.sum() + _SECONDS_TO_RULE_OUT

    def listening(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """The same sound, a second at a time. The last may be empty."""
        held: list[np.ndarray] = []
        for second in regrouped(blocks, self._rate):
            held.append(second)
            if len(held) == _PIECE_SECONDS:
                self._weigh(held)
                held = []
            yield second
        self._weigh(held)
        yield self._before[:, :0]

    def _weigh(self, seconds: list[np.ndarray]) -> None:
        if self.is_sure or not seconds:
            return
        before, self._before = self._before, seconds[-1]
        piece = np.concatenate(seconds, axis=1)
        if piece.shape[1] < _MIN_PHRASE_SECONDS * self._rate or not np.isfinite(piece).all():
            return
        correlation, is_balanced = _compare_waveforms(piece)
        # Most ordinary stereo ends here, at next to no cost.
        if correlation > _SAME and is_balanced:
            self._shared_seconds += piece.shape[1] / self._rate
            return
        audio = _at_model_rate(np.concatenate([before, piece], axis=1), self._rate)
        # The second before the piece is there only for what a delayed channel repeats of it.
        new = slice(int(before.shape[1] / self._rate / _FRAME_SECONDS), None)
        is_shared, are_own = _shared_and_own_frames(audio, correlation)
        self._shared_seconds += is_shared[new].sum() * _FRAME_SECONDS
        for channel, is_own in enumerate(are_own[:, new]):
            if is_own.sum() * _FRAME_SECONDS >= _MIN_PHRASE_SECONDS and self._needs_more_of(channel):
                own, other = audio[channel], audio[1 - channel]
                is_own &= _is_speech(own)[new]
                # Music with a trace of the other channel's speech must not pass for a speaker.
                if is_own.any() and _TRACE < correlation < _ALIKE:
                    is_own &= _is_speech(own - other * (own @ other / (other @ other)))[new]
                if (seconds_spoken := is_own.sum() * _FRAME_SECONDS) >= _MIN_PHRASE_SECONDS:
                    self._own_seconds[channel] += seconds_spoken

    def _needs_more_of(self, channel: int) -> bool:
        """Spares the VAD on the speaker of a file whose other channel is silent."""
        return (
            self._own_seconds[channel] < _MIN_OWN_SECONDS or self._own_seconds.sum() <= self._shared_seconds
        )


def _shared_and_own_frames(pair: np.ndarray, correlation: float) -> tuple[np.ndarray, np.ndarray]:
    """(2, samples) -> where both have one sound (frames,), and where each has its own (2, frames)."""
    spectra = _spectra(pair)
    levels, likeness = _levels(spectra), np.stack([_likeness(*spectra), _likeness(*spectra[::-1])])
    is_audible, is_louder = levels > _AUDIBLE, levels > _LOUDER * _around(levels[::-1]).max(axis=-1)
    is_shared = (is_audible & (likeness > _ALIKE) & ~is_louder).all(axis=0)
    if correlation < _UNCORRELATED:
        return is_shared, is_audible & (is_louder | (likeness < _UNLIKE))
    # This is one voice, though noise may make parts of it unlike. A channel owns it if the other has a copy.
    return is_shared, is_audible & is_louder & (likeness > _ALIKE)


def _is_speech(samples: np.ndarray) -> np.ndarray:
    return VoiceActivityDetector().levelled_probabilities(samples) >= 0.5


def _compare_waveforms(pair: np.ndarray) -> tuple[float, bool]:
    """Their correlation, whatever its sign, and whether both are audible and neither is much louder."""
    centred = pair - pair.mean(axis=1, keepdims=True)
    first, second, shared = (float(centred[a] @ centred[b]) for a, b in ((0, 0), (1, 1), (0, 1)))
    least = max(_AUDIBLE**2 * pair.shape[1], max(first, second) / _LOUDER**2)
    return abs(shared) / (math.sqrt(first * second) or 1.0), min(first, second) > least


def own_sound(
    blocks: Iterable[np.ndarray], sample_rate: int, channel: int, *, shares_once: bool
) -> Iterator[np.ndarray]:
    """Blocks (channels, samples) -> blocks (1, samples) of one, muted where it only echoes a louder one.

    With `shares_once`, a sound that is as loud on two channels is left only on the first of them.
    """
    before, margin = None, int(sample_rate)
    pieces = itertools.chain(regrouped(blocks, 2 * _PIECE_SECONDS * margin), [None])
    for piece, after in itertools.pairwise(pieces):
        assert piece is not None
        lead = piece[:, :0] if before is None else before[:, -margin:]
        tail = piece[:, :0] if after is None else after[:, :margin]
        audio = _at_model_rate(np.concatenate([lead, piece, tail], axis=1), sample_rate)
        own, before = piece[channel : channel + 1], piece
        if audio.shape[1] and (is_copy := _copied_frames(_spectra(audio), channel, shares_once)).any():
            frames = (lead.shape[1] + np.arange(own.shape[1])) / (sample_rate * _FRAME_SECONDS) - 0.5
            own = own * np.interp(frames, np.arange(len(is_copy)), ~is_copy).astype(np.float32)
        yield own


def _copied_frames(spectra: np.ndarray, channel: int, shares_once: bool) -> np.ndarray:
    """(channels, frames, bins) -> (frames,): where `channel` holds nothing but another's sound."""
    levels = _levels(spectra)
    own, is_copy = levels[channel], np.zeros(levels.shape[1], dtype=bool)
    for other in set(range(len(spectra))) - {channel}:
        is_fainter = own < levels[other] * (_FAINTER if shares_once and other < channel else 1 / _FAINTER)
        if not is_fainter.any():
            continue
        likeness = _likeness(spectra[channel], spectra[other])
        is_copy |= is_fainter & (likeness > _SAME)
        # Two voices can be alike for a moment. Bleed shows best where only the other is loud.
        loud = np.flatnonzero(levels[other] >= levels[other].max() / 4)
        ratios = own[loud] / levels[other][loud]
        if np.percentile(likeness[loud[ratios <= np.median(ratios)]], 75) > _ALIKE:
            most = _LOUDER * np.percentile(ratios, 35) * _around(levels[other]).max(axis=-1)
            is_copy |= is_fainter & (likeness > _ALIKE) & (own <= most)
    # The soft edges of a copy are lost in noise. Left by themselves, they would be taken for a quiet speaker.
    return own < _FAINTER * _around(own * is_copy).max(axis=-1)


def _at_model_rate(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    samples = np.nan_to_num(samples.astype(np.float32), posinf=0.0, neginf=0.0)  # They are refused later.
    if sample_rate == SAMPLE_RATE:
        return samples
    return np.ascontiguousarray(soxr.resample(samples.T, sample_rate, SAMPLE_RATE, quality="LQ").T)


def _spectra(audio: np.ndarray) -> np.ndarray:
    """(channels, samples) at 16 kHz -> magnitudes (channels, frames, bins), whose norm is about the level."""
    padded = np.pad(audio, ((0, 0), (VAD_FRAME // 2, VAD_FRAME // 2 + -audio.shape[1] % VAD_FRAME)))
    frames = sliding_window_view(padded, len(_TAPER), axis=1)[:, ::VAD_FRAME] * _TAPER
    return np.abs(np.fft.rfft(frames)[..., _BINS]).astype(np.float64) / (0.43 * len(_TAPER))


def _around(values: np.ndarray) -> np.ndarray:
    """(..., frames) -> (..., frames, neighbours)."""
    padded = np.pad(values, [*[(0, 0)] * (values.ndim - 1), (_REACH, _REACH)])
    return sliding_window_view(padded, 2 * _REACH + 1, axis=-1)


def _levels(spectra: np.ndarray) -> np.ndarray:
    """(..., frames, bins) -> the level around each frame."""
    return np.sqrt(_around((spectra**2).sum(axis=-1)).mean(axis=-1))


def _likeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two of (frames, bins) -> (frames,): their cosine around each frame, at the delay that suits it best."""
    delayed = sliding_window_view(np.pad(second, ((_MAX_DELAY, _MAX_DELAY), (0, 0))), len(first), axis=0)
    products = _around(np.einsum("dbf,fb->df", delayed, first)).mean(axis=-1)
    powers = sliding_window_view(np.pad((second**2).sum(axis=-1), _MAX_DELAY), len(first))
    return (products / (_levels(first) * np.sqrt(_around(powers).mean(axis=-1)) + 1e-20)).max(axis=0)
