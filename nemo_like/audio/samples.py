"""Turns samples of any rate and channel count into a model's input, which is mono float32 at 16 kHz."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.errors import InputError
from nemo_like.logging import timed

# Below this a header is wrong, and resampling would blow a small file up to fill the memory.
MIN_SAMPLE_RATE = 1_000
MAX_CHANNELS = 64
_MAX_SAMPLE = 1e12
# A channel is inverted if the mix then has this many times the power. Spaced microphones stay well below it.
_CANCELLING_RATIO = 4.0
# How much of the evidence for that is left a second later, to last through a pause.
_MEMORY = 0.3
# Channels are compared at about this rate, to save time.
_COMPARED_RATE = 8_000

# Takes consecutive blocks (channels, samples) and their rate, and gives a model's input.
Downmix = Callable[[Iterable[np.ndarray], int], Iterator[np.ndarray]]


def from_array(samples: Any, sample_rate: int) -> np.ndarray:
    """A caller's samples, as `channels_of` takes them -> (samples,) at 16 kHz."""
    return to_model_audio([channels_of(samples)], sample_rate)


def channels_of(samples: Any, channel: int | None = None) -> np.ndarray:
    """An array or tensor of floats or integer PCM, with channels on its shorter axis -> (channels, n)."""
    if isinstance(samples, torch.Tensor):
        samples = samples.detach().cpu()
        samples = samples.float() if samples.is_floating_point() else samples
    array = np.asarray(samples)
    channels = np.atleast_2d(array)
    if array.ndim == 2 and channels.shape[0] > channels.shape[1] > 0:
        channels = channels.T
    if array.ndim not in (1, 2) or not 0 < len(channels) <= MAX_CHANNELS or array.dtype.kind not in "fiu":
        raise InputError(
            f"samples of shape {array.shape} and type {array.dtype} are not audio. "
            f"Give numbers of shape (samples,), or (channels, samples) with up to {MAX_CHANNELS} channels."
        )
    if channel is not None and not len(channels := channels[channel : channel + 1]):
        raise InputError(f"the samples have no channel {channel}. They count from 0.")
    if array.dtype.kind != "f":
        if array.itemsize > 4:
            raise InputError("64-bit integer samples have no usual scale. Give floats between -1 and 1.")
        half_range = 2.0 ** (8 * array.itemsize - 1)
        channels = channels / half_range - (array.dtype.kind == "u")
    return channels


def to_model_audio(blocks: Iterable[np.ndarray], sample_rate: int) -> np.ndarray:
    """Consecutive blocks (channels, samples) -> one array (samples,) at 16 kHz."""
    return np.concatenate(list(model_blocks(blocks, sample_rate)))


def model_blocks(blocks: Iterable[np.ndarray], sample_rate: int) -> Iterator[np.ndarray]:
    """Consecutive blocks (channels, samples) -> blocks (samples,) at 16 kHz."""
    require_rate(sample_rate)
    pieces, is_empty = mono_blocks(blocks, sample_rate), True
    for piece in filter(len, pieces if sample_rate == SAMPLE_RATE else _resampled(pieces, sample_rate)):
        # Written so that NaN fails it. A larger sample would overflow in the features, and become NaN there.
        if not np.abs(piece).max() < _MAX_SAMPLE:
            raise InputError("the audio has NaN or infinite samples. Export it again.", "bad_samples")
        is_empty = False
        yield piece
    if is_empty:
        raise InputError("the audio has no samples. Record or export it again.", kind="empty_audio")


def require_rate(sample_rate: int) -> None:
    if not sample_rate >= MIN_SAMPLE_RATE:
        raise InputError(f"the sample rate is {sample_rate}. It must be in hertz, {MIN_SAMPLE_RATE} or more.")


def to_mono(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """(channels, samples) -> (samples,)."""
    return np.concatenate([np.empty(0, np.float32), *mono_blocks([samples], sample_rate)])


def mono_blocks(blocks: Iterable[np.ndarray], sample_rate: int) -> Iterator[np.ndarray]:
    """The average of the channels, with any inverted that would cancel the others, as a miswired one does."""
    blocks = iter(blocks)
    if (first := next(blocks, None)) is None:
        return
    blocks = itertools.chain([first], blocks)
    if len(first) == 1:
        yield from (np.ascontiguousarray(block[0], np.float32) for block in blocks)
        return
    signs, covariance = np.ones(len(first)), np.zeros((len(first), len(first)))
    # A second at a time, so that the result is the same however the audio was read.
    for second in regrouped(blocks, int(sample_rate)):
        with np.errstate(all="ignore"):  # NaN is refused later.
            centred = second[:, :: max(int(sample_rate) // _COMPARED_RATE, 1)].astype(np.float64, order="C")
            centred -= centred.mean(axis=1, keepdims=True)
            covariance = _MEMORY * covariance + centred @ centred.T
            _choose_signs(covariance, signs)
            mono = (signs / len(signs)).astype(np.float32) @ second.astype(np.float32, copy=False)
        yield mono


def _choose_signs(covariance: np.ndarray, signs: np.ndarray) -> None:
    """Inverts each channel that cancels the sum of those before it. Once inverted, it tends to stay so."""
    for index in range(1, len(signs)):
        before = signs[:index]
        apart = before @ covariance[:index, :index] @ before + covariance[index, index]
        shared = 2 * before @ covariance[:index, index]
        if shared:
            least = _CANCELLING_RATIO if signs[index] > 0 else 1.0
            signs[index] = -1.0 if apart - shared > least * (apart + shared) else 1.0


def regrouped(blocks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Blocks (channels, size), and a shorter last one."""
    held, count = [], 0
    for block in blocks:
        held.append(block)
        if (count := count + block.shape[1]) >= size:
            joined = held[0] if len(held) == 1 else np.concatenate(held, axis=1)
            yield from (joined[:, start : start + size] for start in range(0, count - size + 1, size))
            held, count = [joined[:, count - count % size :]], count % size
    if count:
        yield np.concatenate(held, axis=1)


def _resampled(pieces: Iterable[np.ndarray], sample_rate: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, num_channels=1)
    for piece in pieces:
        with timed("resample"):
            resampled = resampler.resample_chunk(piece)
        yield resampled
    with timed("resample"):
        resampled = resampler.resample_chunk(np.empty(0, np.float32), last=True)
    yield resampled


def mel_filters(num_mels: int, fft_size: int) -> Tensor:
    """The filter bank (mels, fft_size // 2 + 1) that a network is given, with Slaney's scale and norm."""
    # librosa takes a second to import, and our own model folders store their filters.
    from librosa.filters import mel

    return torch.from_numpy(mel(sr=SAMPLE_RATE, n_fft=fft_size, n_mels=num_mels))
