"""The pass for training on a processor, and the masks of its dropout."""

import pytest
import torch
from torch import nn

from nemo_like.nn.cpu.training import _RING_SIZE, RingDropout, _ring, optimize_for_cpu_training
from tests.nn.networks import FAMILIES, make_batch, make_network, outcome


def dropout(x, p, training):
    return RingDropout(p).train(training)(x)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_pass_reaches_every_dropout_and_changes_nothing_else(family):
    plain, fast, batch = make_network(family), make_network(family), make_batch(3, 9_000, 6)
    optimize_for_cpu_training(fast)
    assert {type(layer) for layer in fast.modules() if isinstance(layer, nn.Dropout)} == {RingDropout}
    torch.testing.assert_close(*(outcome(one, one(*batch, "fit")) for one in (fast, plain)), rtol=0, atol=0)


def test_the_pass_leaves_a_users_own_module_whole():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout = nn.Dropout(0.1)

    network = make_network("whisper")
    network.encoder = Own()
    optimize_for_cpu_training(network)
    assert type(network.encoder.dropout) is nn.Dropout


@pytest.mark.parametrize("p", [0.002, 0.1, 0.5, 0.9])
def test_dropout_drops_at_its_probability_evenly_and_keeps_the_mean(p):
    ones = torch.ones(4_001, 3, requires_grad=True)
    torch.manual_seed(0)
    outputs = torch.stack([dropout(ones, p, training=True) for _ in range(200)]).detach()
    assert float(outputs.mean()) == pytest.approx(1, abs=0.007)
    # Neighbours are dropped as often as each other, and independently.
    dropped = (outputs == 0).flatten(1)[:, :12_000].reshape(-1, 8).float()
    assert dropped.mean(dim=0).tolist() == pytest.approx([p] * 8, abs=0.01 * p**0.5)
    assert (dropped.T.corrcoef() - torch.eye(8)).abs().max() < 0.025
    torch.manual_seed(0)
    output = dropout(ones, p, training=True)
    assert torch.equal(torch.autograd.grad(output.sum(), ones)[0], output)
    assert torch.equal(output, outputs[0]) and not (outputs == output).all()


def test_dropout_at_its_ends():
    ones = torch.ones(7)
    assert dropout(ones, 0.5, training=False).all() and dropout(ones, 0.0, training=True).all()
    assert not dropout(ones, 1.0, training=True).any()


def test_an_element_is_dropped_independently_from_call_to_call():
    torch.manual_seed(0)
    dropped = torch.stack([dropout(torch.ones(16), 0.25, training=True) == 0 for _ in range(4_000)]).float()
    assert dropped.mean(dim=0).tolist() == pytest.approx([0.25] * 16, abs=0.03)
    assert (torch.cat([dropped[1:], dropped[:-1]], dim=1).T.corrcoef() - torch.eye(32)).abs().max() < 0.07


@pytest.mark.parametrize("size", [0, _RING_SIZE, 2 * _RING_SIZE + 5_000])
def test_a_tensor_may_be_empty_or_larger_than_the_ring(size):
    torch.manual_seed(0)
    dropped = dropout(torch.ones(size), 0.1, training=True) == 0
    assert int(dropped.sum()) == pytest.approx(0.1 * size, abs=100)
    # Two independent masks share a hundredth of their places.
    assert int((dropped[_RING_SIZE:] & dropped[:-_RING_SIZE]).sum()) <= 0.011 * max(0, size - _RING_SIZE)


def test_masks_depend_on_the_seed_alone():
    def draw():
        torch.manual_seed(3)
        return dropout(torch.ones(100, requires_grad=True), 0.3, training=True)

    first = draw()
    _ring.cache_clear()
    torch.manual_seed(4)
    with torch.inference_mode():  # A ring made here must serve training too.
        dropout(torch.ones(5), 0.3, training=True)
    assert torch.equal(draw(), first)
