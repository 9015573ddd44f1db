"""Training in bf16 on a processor attends in fp32."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.nn.attention import attend
from nemo_like.nn.cpu.training import optimize_for_cpu_training
from tests.nn.networks import FAMILIES, LENGTHS, MASKS, attention_inputs, make_batch, make_network, outcome


@settings(max_examples=25)
@given(LENGTHS, st.integers(1, 20), MASKS, st.booleans())
def test_training_in_bf16_only_rounds_the_result(lengths, num_queries, kind, causal):
    heads, mask = attention_inputs(lengths, num_queries, kind)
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
        optimize_for_cpu_training(network := make_network(family))
        for module in network.modules() if is_mixed and are_linears_halved else ():
            if isinstance(module, torch.nn.Linear):
                module.weight.data = module.weight.data.bfloat16()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            loss = network(*make_batch(3, 9_000, 6), "fit")
        return torch.cat([x.float().flatten() for x in outcome(network, loss)[1].values()])

    mixed, plain = gradient(True), gradient(False)
    assert 0 < (mixed - plain).norm() < 0.1 * plain.norm()
