import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nemo_like
from nemo_like.data.dataset import collate
from nemo_like.nn.cache import SelfCache
from nemo_like.nn.spec_augment import SpecAugment
from tests.helpers import RATE, assert_close, sound


@pytest.fixture(scope="module")
def network(tiny):
    return nemo_like.load(tiny, device="cpu").network.requires_grad_(False)


def encode(network, clips, window):
    return network.encoder(*network.encoder.extract(*collate(clips, 0.0, torch.float32), window))


@settings(max_examples=15)
@given(st.lists(st.integers(1, 3 * RATE) | st.integers(29 * RATE, 30 * RATE), min_size=2, max_size=3))
def test_a_fitted_clip_does_not_depend_on_its_batch(network, lengths):
    clips = [sound(length / RATE, seed) * 10.0**-seed for seed, length in enumerate(lengths)]
    together, sizes = encode(network, clips, "fit")
    for row, clip in enumerate(clips):
        alone, _ = encode(network, [clip], "fit")
        assert_close(together[row, : sizes[row]], alone[0])


def test_the_fitted_window_is_the_clip_and_half_a_second_up_to_the_full_one(network):
    assert encode(network, [sound(2), sound(29.8)], "fit")[1].tolist() == [125, 1500]
    assert encode(network, [sound(2)], "full")[1].tolist() == [1500]


def test_audio_past_the_window_is_refused_not_cut(network):
    with pytest.raises(ValueError, match="longer"):
        encode(network, [sound(30.1)], "full")


def test_cached_steps_after_unequal_prompts_equal_one_pass(network):
    cross = network.encode(*collate([sound(1), sound(2, 1)], 0.0, torch.float32), "fit")
    tokens = torch.randint(256, (2, 9), generator=torch.Generator().manual_seed(0))
    whole = network.decoder(tokens, cross)
    cache = SelfCache(cross, padding=[0, 3], capacity=9)
    shifted = torch.stack([tokens[0], tokens[1].roll(3)])
    steps = [network.decoder(part, cross, cache) for part in shifted.split([5, 1, 1, 1, 1], dim=1)]
    stepped = torch.cat(steps, dim=1)
    assert_close(stepped[0], whole[0])
    assert_close(stepped[1, 3:], whole[1, :6])


@given(st.integers(0, 1000), st.lists(st.integers(0, 200), min_size=1, max_size=4))
def test_spec_augment_stays_within_the_speech_and_its_limits(seed, lengths):
    torch.manual_seed(seed)
    blank = SpecAugment(2, 0.1, 3, 0.1)(torch.ones(len(lengths), 80, 200), torch.tensor(lengths)) == 0
    for row, length in zip(blank, lengths, strict=True):
        assert not row[:, length:].any()
        assert row.all(dim=0).sum() <= 3 * (0.1 * length + 0.5)
        assert length < 10 or row[:, :length].all(dim=1).sum() <= 16


def test_spec_augment_blanks_both_bands_and_spans():
    torch.manual_seed(0)
    blank = SpecAugment(2, 0.2, 2, 0.2)(torch.ones(8, 80, 100), torch.full((8,), 100)) == 0
    assert blank.all(dim=1).any() and blank.all(dim=2).any()
