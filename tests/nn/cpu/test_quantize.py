import copy

import pytest
import torch
from torch import nn

import nemo_like
from nemo_like.nn.cpu.quantize import inference_copy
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
    names = ["self_attention.fused", "self_attention.out", "cross_attention.query", "cross_attention.out"]
    names += ["feed_forward.up", "feed_forward.down"]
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
