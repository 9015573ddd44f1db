"""The graphs are traced and run as they are. Only the slow test has them turned into machine code."""

import copy
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from nemo_like.errors import InputError
from nemo_like.training.parallelize import compile_layers, set_activation_checkpointing
from tests.helpers import read_metrics
from tests.nn.networks import FAMILIES, make_batch, make_network, outcome

# Rows, samples and tokens.
SHAPES = [(3, 9_000, 7), (2, 16_000, 12), (5, 7_321, 5), (4, 12_480, 4)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_encoder_and_the_loss_are_one_graph_for_every_length(family):
    network, counter = make_network(family), CompileCounterWithBackend("eager")
    plain = copy.deepcopy(network)

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def loss_of(features, frame_lens, tokens, is_target):
        cross = network.decoder.cross_cache(*network.encoder(features, frame_lens))
        return network.summed_loss(cross, tokens, is_target)

    for audio, audio_lens, *text in (make_batch(*shape) for shape in SHAPES):
        loss = loss_of(*network.encoder.extract(audio, audio_lens, "fit"), *text)
        assert_same(outcome(network, loss), outcome(plain, plain(audio, audio_lens, *text, "fit")))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("family", "checkpointing", "backend"),
    [
        ("whisper", True, "eager"),
        ("canary", False, "eager"),
        pytest.param("whisper", False, "inductor", marks=pytest.mark.slow),
        pytest.param("canary", True, "inductor", marks=pytest.mark.slow),
    ],
)
def test_compiled_layers_share_a_graph_and_train_as_the_plain_ones(family, checkpointing, backend):
    network, counter = make_network(family, num_layers=2), CompileCounterWithBackend(backend)
    plain = copy.deepcopy(network)
    compile_layers(network, checkpointing=checkpointing, backend=counter)
    counts = set()
    for batch in (make_batch(*shape) for shape in SHAPES):
        assert_same(*(outcome(each, each(*batch, "fit")) for each in (network, plain)))
        counts.add(counter.frame_count)
    # One graph for the encoder's layers, and one for the decoder's. Inductor may start one over.
    assert counts == {2} or (backend == "inductor" and len(counts) == 1)

    alone = make_batch(1, 5_000, 3)
    assert_same(network.eval()(*alone, "fit"), plain.eval()(*alone, "fit"))
    set_activation_checkpointing(network.train(), False)
    network(*alone, "fit")
    assert counts == {counter.frame_count}


def test_a_compiler_that_fails_is_named_with_the_remedy():
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    compile_layers(network := make_network("whisper"), checkpointing=False, backend=broken)
    with pytest.raises(InputError, match=r"EncoderLayer .*no C\+\+ compiler.* model.compile=false"):
        network(*make_batch(*SHAPES[0]), "fit")


def test_a_compiled_run_has_the_losses_of_a_plain_one(train, tmp_path, monkeypatch):
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(
        "nemo_like.training.parallelize.compile_layers", partial(compile_layers, backend=counter)
    )
    losses = []
    for is_on in (False, True):
        train(f"model.compile={is_on}", "model.lora.rank=2", "trainer.max_steps=3", out=str(is_on))
        losses.append(
            [float(row["train_loss"]) for row in read_metrics(tmp_path / str(is_on)) if row["train_loss"]]
        )
        assert bool(counter.frame_count) == is_on
    assert len(losses[0]) == 3 and losses[1] == pytest.approx(losses[0], rel=1e-4)
