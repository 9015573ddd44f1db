import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.nn.attention import length_mask
from nemo_like.nn.packing import PADDED, Packing
from tests.nn.networks import FAMILIES, make_batch, make_network, outcome


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4).filter(any).map(torch.tensor))
def test_packing_is_indexing_and_unpacking_undoes_it(lengths):
    is_real = length_mask(lengths, 7)
    packing, x = Packing.of(is_real[:, None, None]), torch.randn(*is_real.shape, 2).double().requires_grad_()
    packed = packing.pack(x)
    assert torch.equal(packed, x[is_real]) and torch.equal(packing.unpack(packed), x * is_real[..., None])
    assert torch.autograd.gradcheck(packing.pack, x, fast_mode=True)
    assert torch.autograd.gradcheck(packing.unpack, packed.detach().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("is_real", [None, torch.ones(2, 3).bool(), torch.zeros(2, 3).bool()])
def test_a_batch_with_no_padding_or_nothing_else_is_left_as_it_is(is_real):
    packing, x = Packing.of(is_real), torch.randn(2, 3, 4)
    assert packing.pack(x) is x and packing.unpack(x) is x


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=10)
@given(st.integers(2, 4), st.integers(5_000, 16_000), st.integers(0, 1_000))
def test_the_loss_gradients_and_batch_norm_are_those_of_the_padded_batch(family, num_rows, num_samples, seed):
    network = make_network(family, num_layers=2).double()
    plain = copy.deepcopy(network)
    torch.manual_seed(seed)
    audio, audio_lens, tokens, _ = make_batch(num_rows, num_samples, 8)
    # With gaps, as a prompt leaves, and rows that have no target.
    batch = audio, audio_lens, tokens, torch.rand(tokens.shape) < 0.3, "fit"
    with mock.patch.object(Packing, "of", return_value=PADDED):
        expected = outcome(plain, plain(*batch))
    torch.testing.assert_close(outcome(network, network(*batch)), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_layer_is_given_padding(family):
    network, batch, num_rows = make_network(family), make_batch(3, 16_000, 6), {}
    for name, layer in network.named_modules():
        if name.endswith((".up", ".query", ".key", "attention.out")):
            layer.register_forward_pre_hook(lambda _, x, name=name: num_rows.update({name: x[0].shape[:-1]}))
    lengths = network.encoder(*network.encoder.extract(*batch[:2], "fit"))[1]
    network(*batch, "fit")
    for name, shape in num_rows.items():
        is_audio = name.startswith("encoder") or name.endswith("cross_attention.key")
        assert shape == (lengths.sum() if is_audio else batch[3][:, 1:].sum(),), name
    assert len(num_rows) >= 11
