import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.audio.samples import from_array, mono_blocks, to_mono
from nemo_like.data.screening import measure_audio
from nemo_like.data.sources import read_media
from tests.audio.helpers import likeness, load, read, tone
from tests.helpers import RATE, sound, write_wav


@pytest.mark.parametrize(
    "convert",
    [
        torch.from_numpy,
        lambda x: x.astype(np.float64),
        lambda x: (x * 32768).astype(np.int16),
        lambda x: (x * 128 + 128.5).astype(np.uint8),
        lambda x: np.stack([x, x]),
        lambda x: np.stack([x, x], axis=1),
    ],
)
def test_arrays_of_any_usual_type_and_shape(convert):
    np.testing.assert_allclose(from_array(convert(sound(1)), RATE), sound(1), atol=0.005)


@pytest.mark.parametrize("gains", [(1, -1), (-0.8, 1), (0, 1, -1), (1, 1, -1, -1)])
def test_channels_that_cancel_are_heard_by_every_reader(tmp_path, gains):
    hum = 0.05 * tone(50, 3, RATE)
    channels = np.outer(gains, tone(300, 3, RATE)) + hum
    path = write_wav(tmp_path / "a.wav", channels.T)
    [row] = read_media([path])
    for samples in (load(path), read(path)[0], from_array(channels, RATE), measure_audio(row.cut).start):
        assert abs(likeness(samples, tone(300, 3, RATE))) > 0.99 and samples.std() > 0.1


def test_channels_that_cancel_only_from_midway():
    left = tone(300, 8, RATE)
    mono = to_mono(np.stack([left, left * np.repeat([1, -1], 4 * RATE)]), RATE)
    np.testing.assert_allclose(np.delete(mono, np.s_[4 * RATE : 5 * RATE]), left[: 7 * RATE], atol=1e-4)


@settings(max_examples=30, derandomize=True)
@given(st.lists(st.integers(0, 5_000), max_size=5), st.floats(-1, 1), st.integers(1, 5_000))
def test_a_mix_is_the_average_unless_that_cancels_however_it_is_read(cuts, gain, size):
    own, shared = np.random.default_rng(0).normal(0, 0.1, (2, 5_000)).astype(np.float32)
    channels = np.stack([shared, gain * shared + 0.1 * own])[:, :size]
    mono = np.concatenate([*mono_blocks(np.split(channels, sorted(cuts), axis=1), 1_000)])
    np.testing.assert_allclose(mono, to_mono(channels, 1_000), atol=1e-6)
    if gain > -0.2 and size > 100:
        np.testing.assert_allclose(mono, channels.mean(axis=0), atol=1e-6)
