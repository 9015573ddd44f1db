import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nemo_like
from nemo_like.nn.cpu.quantize import Int8Linear, Int8Vocabulary, inference_copy
from tests.helpers import RATE, ROOT, assert_close, needs_int8, sound

TOKENS = torch.arange(5, 12)[None]


@pytest.fixture(scope="module")
def network(tiny):
    return nemo_like.load(tiny, device="cpu").network.requires_grad_(False)


@torch.no_grad()
def log_probs(network, dtype=torch.float32):
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        cross = network.encode(torch.from_numpy(sound(1))[None], torch.tensor([RATE]), "fit")
        return network.decoder.logits(network.decoder(TOKENS, cross)).log_softmax(dim=-1)


@pytest.mark.parametrize("family", ["whisper", "canary"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-5), (torch.bfloat16, 0.03), pytest.param(torch.int8, 0.03, marks=needs_int8)],
)
def test_the_copy_agrees_and_the_network_is_untouched(network, family, dtype, tolerance):
    if family == "canary":
        network = nemo_like.load(ROOT / "tests/stored/3/base", device="cpu").network
    before, modules, exact = copy.deepcopy(network.state_dict()), list(network.modules()), log_probs(network)
    twin = inference_copy(network, dtype)
    assert_close(log_probs(twin, dtype), exact, tolerance)
    assert not any(type(module) is nn.Linear for module in twin.modules())
    assert list(network.modules()) == modules and torch.equal(log_probs(network), exact)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@needs_int8
@pytest.mark.parametrize("has_vnni", [False, True])
def test_only_the_tokens_rows_take_two_bytes_and_only_with_vnni(network, monkeypatch, has_vnni):
    monkeypatch.setattr("nemo_like.nn.cpu.quantize.has_vnni", lambda: has_vnni)
    twin = inference_copy(network, torch.int8)
    assert_close(log_probs(twin), log_probs(network), 0.03)
    found = {name for name, part in twin.named_modules() if getattr(part, "takes_two_bytes", False)}
    names = [f"self_attention.{name}" for name in ("query", "key", "value", "out")]
    names += ["cross_attention.query", "cross_attention.out", "feed_forward.up", "feed_forward.down"]
    expected = {f"decoder.layers.{i}.{name}" for i in range(len(network.decoder.layers)) for name in names}
    assert found == (expected if has_vnni else set())


def test_a_subclass_of_a_linear_layer_still_runs(network):
    class Negated(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    changed = copy.deepcopy(network)
    changed.decoder.layers[0].self_attention.value.__class__ = Negated
    assert_close(log_probs(inference_copy(changed, torch.float32)), log_probs(changed))
    assert not torch.allclose(log_probs(changed), log_probs(network), atol=0.01)


def test_a_wrapper_from_training_does_not_lead_back_to_the_network(network):
    wrapped = copy.deepcopy(network)
    wrapped.encoder.layers[0].forward = lambda *_: pytest.fail("the original layer ran")
    assert_close(log_probs(inference_copy(wrapped, torch.float32)), log_probs(network))


pytestmark = needs_int8


def relative_errors(ours, exact):
    return (ours - exact).norm(dim=-1) / exact.norm(dim=-1)


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(32, 130), st.integers(32, 600), st.booleans(), st.booleans())
def test_each_row_is_accurate_at_its_own_scale_and_the_same_alone(
    num_rows, width, outputs, is_rectified, takes_two_bytes
):
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, width), torch.randn(num_rows, width)
    x = (F.gelu(x) if is_rectified else x) * torch.logspace(-4, 4, num_rows)[:, None]
    layer = Int8Linear(weight.split(20), None, is_rectified=is_rectified, takes_two_bytes=takes_two_bytes)
    assert relative_errors(layer(x), x @ weight.T).max() < 0.03
    assert torch.equal(layer(x[-1:]), layer(x)[-1:])


@settings(max_examples=25)
@given(st.integers(1, 70), st.integers(32, 130), st.booleans())
def test_two_bytes_hold_each_input_to_a_part_in_ten_thousand(num_rows, width, is_rectified):
    torch.manual_seed(0)
    x = torch.randn(num_rows, width)
    x = F.gelu(x) if is_rectified else x
    layer = Int8Linear([torch.eye(width)], None, is_rectified=is_rectified)
    assert relative_errors(layer(x), x).max() > 1e-3
    layer = Int8Linear([torch.eye(width)], None, is_rectified=is_rectified, takes_two_bytes=True)
    assert relative_errors(layer(x), x).max() < 1e-4


@pytest.mark.parametrize("takes_two_bytes", [False, True])
def test_zeros_give_the_bias_and_a_nan_stays_in_its_row(takes_two_bytes):
    weight, bias, x = torch.ones(8, 16), torch.arange(8.0), torch.zeros(2, 16)
    weight[3], x[1, 0] = 0.0, torch.nan
    layer = Int8Linear([weight], bias, takes_two_bytes=takes_two_bytes)
    found = layer(x)
    assert torch.allclose(found[0], bias) and found[1].isnan().all()


def test_a_huge_feature_that_all_tokens_share_does_not_blur_the_probabilities():
    torch.manual_seed(0)
    weight, bias, x = 0.1 * torch.randn(3000, 64), torch.randn(3000), torch.randn(5, 64)
    weight[:, 0], x[:, 0] = 1 + 0.001 * torch.randn(3000), 200.0
    exact = F.linear(x, weight, bias).log_softmax(-1)
    assert (Int8Vocabulary(weight, bias)(x).log_softmax(-1) - exact).abs().max() < 0.1
    assert (Int8Linear([weight], bias)(x).log_softmax(-1) - exact).abs().max() > 0.5


EXTREMES = """
import torch
from nemo_like.nn.cpu.quantize import Int8Linear, weight_limit
torch.manual_seed(0)
weight = torch.cat([torch.ones(1, 384), -torch.ones(1, 384), torch.randn(98, 384).sign()])
for num_rows in (1, 16, 100):
    x = weight[:num_rows]
    assert torch.allclose(Int8Linear([weight], None)(x), x @ weight.T, rtol=0.01, atol=0.05), num_rows
weight = torch.randn(500, 385).abs() ** 3
exact = weight.sum(dim=1)
assert torch.allclose(Int8Linear([weight], None)(torch.ones(1, 385))[0], exact, rtol=0.05)
print(weight_limit())
"""


@pytest.mark.parametrize(
    "caps",
    [{"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}, {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}],
)
def test_the_largest_products_do_not_overflow_without_vnni(caps):
    assert subprocess.check_output([sys.executable, "-c", EXTREMES], env=os.environ | caps).strip() == b"128"
