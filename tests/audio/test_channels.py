import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.audio import channels
from nemo_like.audio.channels import is_call, own_sound, watched_mix
from nemo_like.audio.samples import to_model_audio
from tests.audio.helpers import call, spoken
from tests.helpers import RATE, sound


def speakers(second_starts):
    return call((0, 0, spoken("test-00-john")), (1, second_starts, spoken("test-02-cori")))


def delayed(samples, seconds):
    return np.pad(samples, (round(seconds * RATE), 0))[: len(samples)]


def in_a_room(samples, seed):
    echoes = np.random.default_rng(seed).normal(size=RATE // 4) * np.logspace(0, -3, RATE // 4)
    return np.convolve(samples, echoes / np.linalg.norm(echoes))[: len(samples)].astype(np.float32)


def hiss(samples, level):
    return level * samples.std() * np.random.default_rng(0).normal(size=len(samples)).astype(np.float32)


def own(pair, channel, shares_once=True):
    return np.concatenate([*own_sound([pair], RATE, channel, shares_once=shares_once)], axis=1)[0]


@pytest.mark.parametrize("second_starts", [0, 3, 9])
@pytest.mark.parametrize(("gain", "bleed", "rate"), [(1, 0, 16_000), (0.1, 0, 8_000), (1, 0.15, 44_100)])
def test_a_call_is_found_with_overlap_a_quiet_side_or_bleed(second_starts, gain, bleed, rate):
    pair = speakers(second_starts) * np.float32([[1], [gain]])
    assert is_call([soxr.resample((pair + bleed * pair[::-1]).T, RATE, rate).T], rate)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: [x, x],
        lambda x: [x, -x],
        lambda x: [x, 0 * x],
        lambda x: [hiss(x, 0.1), x],
        lambda x: [x, 0.1 * x],
        lambda x: [x, delayed(x, 0.015)],
        lambda x: [delayed(x, 0.3), x],
        lambda x: [x, x + hiss(x, 1)],
        lambda x: [in_a_room(x, 0), in_a_room(x, 1)],
        lambda x: [x, sound(len(x) / RATE) + 0.3 * x],
    ],
)
def test_ordinary_stereo_is_averaged(make):
    pair = np.stack(make(np.concatenate([spoken("test-00-john"), spoken("test-02-cori")])))
    mix = np.concatenate([*watched_mix([pair], RATE, lambda: pytest.fail("it is no call"))])
    np.testing.assert_array_equal(mix, to_model_audio([pair], RATE))


def test_a_moment_of_panned_speech_does_not_make_a_film_a_call():
    centred = np.tile(spoken("test-01-john"), (2, 6))
    assert not is_call([centred, speakers(3)], RATE)
    assert is_call([centred[:, : 3 * RATE], speakers(3)], RATE)


def test_ordinary_stereo_is_not_listened_to_for_ever(monkeypatch):
    monkeypatch.setattr(channels, "_SECONDS_TO_RULE_OUT", 5)
    seconds = iter([np.tile(sound(1), (2, 1))] * 20)
    assert not is_call(seconds, RATE) and len(list(seconds)) == 14


def test_a_channel_with_no_bleed_is_left_as_it_is():
    for pair in (speakers(0), speakers(0) * np.float32([[1], [0.1]]), speakers(4)):
        np.testing.assert_array_equal([own(pair, 0), own(pair, 1)], pair)


@pytest.mark.parametrize("path", [lambda x: x, lambda x: delayed(x, 0.15), lambda x: in_a_room(x, 0)])
def test_bleed_is_muted_and_the_speaker_is_kept(path):
    first, second = speakers(4)
    heard = second + 0.15 * path(first)
    kept = own(np.stack([first, heard]), 1)
    assert kept[: 3 * RATE].std() < 0.05 * heard[: 3 * RATE].std()
    assert second[kept == 0].std() < 0.05 * second.std()


def test_what_both_channels_hold_alike_is_left_on_one_unless_each_is_asked_for():
    pair = np.tile(spoken("test-00-john"), (2, 1))
    assert own(pair, 1).std() < 0.01 * pair.std()
    np.testing.assert_array_equal([own(pair, 0), own(pair, 1, shares_once=False)], pair)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 9 * RATE), max_size=4), st.integers(1, 9 * RATE))
def test_nothing_depends_on_how_the_sound_was_read(cuts, size):
    pair = (speakers(2) + 0.1 * speakers(2)[::-1])[:, :size]
    blocks, told = np.split(pair, sorted(cuts), axis=1), []
    assert sum(map(len, watched_mix(blocks, RATE, lambda: told.append(1)))) == pair.shape[1]
    assert len(told) == is_call([pair], RATE)
    pieces = own_sound(blocks, RATE, 1, shares_once=True)
    np.testing.assert_array_equal(np.concatenate([*pieces], axis=1)[0], own(pair, 1))
