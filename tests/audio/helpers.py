"""Makes media files for the tests, and reads them in each of the ways that the package does."""

import functools

import av
import numpy as np

from nemo_like import InputError
from nemo_like.audio.io import read_blocks
from nemo_like.data import loading
from nemo_like.data.sources import read_media
from tests.helpers import DEMO, RATE

CODECS = {
    "mp3": "libmp3lame",
    "m4a": "aac",
    "webm": "libopus",
    "opus": "libopus",
    "flac": "flac",
    "aac": "aac",
}


def encode(path, samples, rate=48_000, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(CODECS[path.suffix[1:]], rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def load(path):
    [row] = read_media([path])
    if row.problem:
        raise InputError(row.problem)
    return loading.load_audio(row.cut)


def likeness(first, second):
    size = min(len(first), len(second))
    return np.corrcoef(first[:size], second[:size])[0, 1]


def read(path, **options):
    told = []
    return np.concatenate(list(read_blocks(path, told.append, **options))), told


def tone(pitch, seconds, rate=48_000):
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def pitches(samples, rate=RATE):
    """Of the middle of each second, or 0 for silence."""
    middles = [samples[start:][: rate // 5] for start in range(2 * rate // 5, len(samples) - rate // 5, rate)]
    return [5 * int(np.abs(np.fft.rfft(part)).argmax()) if part.std() > 0.05 else 0 for part in middles]


@functools.cache
def spoken(name):
    """A clip of the demo, such as `test-00-john`."""
    return load(DEMO / f"audio/{name}.opus")


def call(*turns):
    """(channels, samples) from each turn's channel, starting second and samples."""
    size = max(round(start * RATE) + len(samples) for _, start, samples in turns)
    channels = np.zeros((1 + max(channel for channel, _, _ in turns), size), np.float32)
    for channel, start, samples in turns:
        channels[channel, round(start * RATE) :][: len(samples)] += samples
    return channels
