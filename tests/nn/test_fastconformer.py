"""The fast forms of FastConformer's parts, beside the plain ones. NeMo's own outputs are in tests/formats."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.nn.attention import length_mask, sinusoids
from nemo_like.nn.fastconformer import Convolution, FastConformerConfig, RelativeAttention, Subsampling
from tests.helpers import assert_close

LENGTHS = st.lists(st.integers(1, 40), min_size=2, max_size=3).map(torch.tensor)


def built(kind, *arguments):
    torch.manual_seed(0)
    module = kind(*arguments or [FastConformerConfig(8, 2, 1, 16, 8, attention_dropout=0.0)]).double()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def assert_same_with_gradients(fast, plain, leaves):
    assert_close(fast, plain, 1e-9)
    weights = torch.randn_like(plain)
    ours, theirs = (torch.autograd.grad(output, leaves, weights) for output in (fast, plain))
    torch.testing.assert_close(ours, theirs)


@settings(max_examples=20)
@given(LENGTHS, st.sampled_from([2, 4, 8]), st.integers(7, 10), st.sampled_from([1, 500, 10**6]))
def test_subsampling_in_groups_equals_one_pass(lengths, factor, num_mels, at_once):
    module = built(Subsampling, num_mels, factor, 4, 8)
    features = torch.randn(len(lengths), num_mels, int(lengths.max())).double()
    with mock.patch("nemo_like.nn.fastconformer._ELEMENTS_AT_ONCE", at_once):
        fast, fast_lengths = module(features, lengths)
    x, lengths = F.relu(module.first(features.transpose(1, 2)[:, None])), (lengths + 1) // 2
    for depthwise, pointwise in zip(module.depthwise, module.pointwise, strict=True):
        x = x * length_mask(lengths, x.shape[2])[:, None, :, None]
        x, lengths = F.relu(pointwise(depthwise(x))), (lengths + 1) // 2
    assert torch.equal(fast_lengths, lengths)
    assert_same_with_gradients(fast, module.out(x.transpose(1, 2).flatten(2)), list(module.parameters()))


@settings(max_examples=15)
@given(LENGTHS, st.booleans())
def test_the_convolution_equals_its_layers(lengths, is_training):
    module, valid = built(Convolution).train(is_training), length_mask(lengths, int(lengths.max()))
    x = torch.randn(*valid.shape, 8).double().requires_grad_()
    gated = F.glu(module.gate(x.transpose(1, 2)), dim=1) * valid[:, None]
    plain = module.out(F.silu(module.batch_norm(module.depthwise(gated)))).transpose(1, 2)
    assert_same_with_gradients(module(x, valid), plain, [x, *module.parameters()])


@settings(max_examples=15)
@given(LENGTHS)
def test_attention_is_the_same_in_training_as_in_the_fused_kernel(lengths):
    module, time = built(RelativeAttention), int(lengths.max())
    x = torch.randn(len(lengths), time, 8).double().requires_grad_()
    inputs = x, sinusoids(torch.arange(time - 1, -time - 1, -1), 8).double(), length_mask(lengths, time)
    assert_same_with_gradients(module.train()(*inputs), module.eval()(*inputs), [x, *module.parameters()])


@pytest.mark.parametrize("is_training", [False, True])
def test_scores_beyond_the_range_of_fp16_do_not_overflow(is_training):
    module = built(RelativeAttention).float().train(is_training)
    for layer in (module.query, module.key, module.distance):
        layer.weight.data *= 400
    inputs = (
        torch.randn(2, 9, 8),
        sinusoids(torch.arange(8, -10, -1), 8),
        length_mask(torch.tensor([9, 5]), 9),
    )
    with torch.autocast("cpu", torch.float16):
        half = module(*inputs)
    assert_close(half.float(), module(*inputs), 1e-2)
