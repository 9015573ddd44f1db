"""The stand-ins for torch's fused attention give its results."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.nn.attention import attend, attend_by_heads, length_mask
from tests.helpers import assert_close
from tests.nn.networks import FAMILIES, make_batch, make_network, outcome

LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=3)
MASKS = st.sampled_from(["none", "allowed", "added"])


def inputs(lengths, num_queries, kind):
    torch.manual_seed(0)
    size = max(lengths)
    allowed = length_mask(torch.tensor(lengths), size)[:, None, None]
    added = torch.randn(allowed.shape).masked_fill(~allowed, -torch.inf)
    heads = [torch.randn(len(lengths), 2, time, 8) for time in (num_queries, size, size)]
    return heads, {"none": None, "allowed": allowed, "added": added}[kind]


@settings(max_examples=25)
@given(LENGTHS, st.integers(1, 20), MASKS)
def test_a_head_at_a_time_equals_the_fused_kernel(lengths, num_queries, kind):
    heads, mask = inputs(lengths, num_queries, kind)
    plain = F.scaled_dot_product_attention(*heads, mask)
    assert_close(attend_by_heads(*heads, mask), plain, 1e-5)
    assert_close(attend_by_heads(*(x.bfloat16() for x in heads), mask).float(), plain, 0.03)


@settings(max_examples=40)
@given(LENGTHS, st.integers(-300, 300), MASKS)
def test_scores_too_large_or_small_for_their_powers_give_the_same(lengths, offset, kind):
    (queries, keys, values), mask = inputs(lengths, 3, kind)
    keys[..., 0] = 8**0.5
    plain = F.scaled_dot_product_attention(queries, keys, values, mask)
    queries[:, 0, 1, 0] += offset  # Moves all of one query's scores, which changes no weight.
    assert_close(attend_by_heads(queries, keys, values, mask), plain, 1e-3)


def test_queries_past_one_block_equal_the_fused_kernel():
    heads, mask = inputs([20, 7], 1_203, "allowed")
    assert_close(attend_by_heads(*heads, mask), F.scaled_dot_product_attention(*heads, mask), 1e-5)


@settings(max_examples=25)
@given(LENGTHS, st.integers(1, 20), MASKS, st.booleans())
def test_without_amx_training_in_bf16_only_rounds_the_result(lengths, num_queries, kind, causal):
    heads, mask = inputs(lengths, num_queries, kind)
    heads = [x.bfloat16().requires_grad_() for x in heads]
    causal, mask = causal and mask is None, mask.bfloat16() if kind == "added" else mask
    with torch.autocast("cpu", torch.bfloat16):
        ours = attend(*heads, mask, causal=causal)
    wide = [x.float() for x in heads]
    plain = F.scaled_dot_product_attention(*wide, mask.float() if kind == "added" else mask, is_causal=causal)
    assert torch.equal(ours, plain.bfloat16())
    gradients = [torch.autograd.grad(output.sum(), heads) for output in (ours, plain)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("are_linears_halved", [False, True])
def test_a_mixed_step_has_the_gradient_of_a_plain_one(family, are_linears_halved):
    def gradient(is_mixed):
        network = make_network(family)
        for module in network.modules() if is_mixed and are_linears_halved else ():
            if isinstance(module, torch.nn.Linear):
                module.weight.data = module.weight.data.bfloat16()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            loss = network(*make_batch(3, 9_000, 6), "fit")
        return torch.cat([x.float().flatten() for x in outcome(network, loss)[1].values()])

    mixed, plain = gradient(True), gradient(False)
    assert 0 < (mixed - plain).norm() < 0.1 * plain.norm()
