import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like import InputError
from nemo_like.data.augment import Augmentation
from nemo_like.data.config import DataSettings
from nemo_like.text.tokenizer import BpeDropout
from tests.helpers import RATE, plain_data, sound, write_wav

WHITE = np.random.default_rng(0).standard_normal(RATE).astype(np.float32) / 10


def changed(samples, seed=0, max_samples=10 * RATE, **settings):
    return Augmentation(DataSettings(**settings)).apply(samples, np.random.default_rng(seed), max_samples)


def decibels(samples):
    return 10 * np.log10(np.mean(np.abs(samples) ** 2))


def test_speed_and_gain_stay_in_their_ranges_and_a_clip_is_never_cut():
    speeds = [RATE / len(changed(WHITE, seed, speed_change=0.2)) for seed in range(40)]
    gains = [decibels(changed(WHITE, seed, gain_db=6)) - decibels(WHITE) for seed in range(40)]
    assert (
        0.79 < min(speeds) < 0.85 < 1.15 < max(speeds) < 1.21 and -6 <= min(gains) < -4 < 4 < max(gains) <= 6
    )
    slowed = changed(WHITE, int(np.argmin(speeds)), max_samples=RATE, speed_change=0.2)
    assert np.array_equal(slowed, WHITE)


@pytest.mark.parametrize("seconds", [0.3, 5])
def test_noise_is_mixed_in_below_the_speech_in_its_share_of_clips(tmp_path, seconds):
    write_wav(tmp_path / "hum.wav", sound(seconds, rate=8_000), 8_000)
    added = [changed(WHITE, seed, noise=tmp_path) - WHITE for seed in range(30)]
    ratios = [decibels(WHITE) - decibels(noise) for noise in added if noise.any()]
    assert 8 < len(ratios) < 22 and all(4.9 < ratio < 25.1 for ratio in ratios)


def test_a_room_adds_a_dying_tail_and_no_delay():
    click = np.zeros(RATE, np.float32)
    click[100] = 1
    wet = changed(click, reverb_share=1)
    assert np.abs(wet).argmax() == 100 and np.abs(wet[:100]).max() < 1e-6
    assert (
        decibels(wet[101:1100]) > decibels(wet[1100:2100]) > -90
        and abs(decibels(wet) - decibels(click)) < 0.1
    )


def test_a_telephone_keeps_only_its_band():
    before, after = (np.fft.rfft(samples) for samples in (WHITE, changed(WHITE, telephone_share=1)))
    assert abs(decibels(after[400:3300]) - decibels(before[400:3300])) < 0.5
    assert max(decibels(after[:100]), decibels(after[4000:])) < decibels(before) - 30


@given(st.integers(1, 3_000), st.integers(0, 99))
def test_any_clip_stays_finite_and_the_seed_decides(length, seed):
    settings = {"speed_change": 0.5, "gain_db": 40, "reverb_share": 0.5, "telephone_share": 0.5}
    first, second = (changed(WHITE[:length], seed, **settings) for _ in range(2))
    assert (
        np.array_equal(first, second)
        and len(first)
        and np.isfinite(first).all()
        and first.dtype == np.float32
    )


def test_bad_settings_are_named(model, manifest, tmp_path):
    with pytest.raises(InputError, match=r"data\.reverb_share cannot be 2"):
        plain_data(model, manifest, reverb_share=2)
    with pytest.raises(InputError, match=r"data\.noise is .*gone"):
        plain_data(model, manifest, noise=tmp_path / "gone")


@pytest.mark.parametrize("family", ["whisper_tiny", "canary"])
def test_split_tokens_spell_the_same_text_and_avoid_the_suppressed(request, family):
    model = request.getfixturevalue(family)
    suppressed = {*model.suppressed_tokens, *model.suppressed_first_tokens}
    splitter = BpeDropout(model.tokenizer, 0.5, suppressed)
    tokens = model.tokenizer.encode("Ja, wir können. Go on, then. Eine Hälfte?", "en")
    spellings = [splitter.split(tokens, np.random.default_rng(seed)) for seed in range(20)]
    assert {model.tokenizer.decode(ids) for ids in spellings} == {model.tokenizer.decode(tokens)}
    assert len(set(map(tuple, spellings))) > 10 and not suppressed & {
        token for ids in spellings for token in ids
    }
