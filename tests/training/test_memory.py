"""Activation checkpointing, the memory probe and the trimming of the heap."""

import itertools
import json
import math

import pytest
import torch

from nemo_like import InputError
from nemo_like.nn.network import EncoderDecoder
from nemo_like.training import memory
from tests.helpers import (
    PLAIN_TRAINING,
    SMALL_CANARY,
    read_metrics,
)
from tests.training.runs import assert_same_run, crash, last


def test_activation_checkpointing_keeps_less_and_changes_nothing(train, at_step, tmp_path):
    kept = []

    def count_saved(module, _):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            module.made_up_loss(2, 16_000, 8)
        kept.append(sum(sizes))

    for is_on in (False, True):
        at_step(1, count_saved)
        train(f"model.activation_checkpointing={is_on}", model=SMALL_CANARY, out=str(is_on))
    ours, theirs = (dict(last(tmp_path / name).network.state_dict()) for name in ("False", "True"))
    assert all(torch.equal(ours[name], theirs[name]) for name in ours if "num_batches" not in name)
    assert kept[1] < 0.9 * kept[0]


@pytest.fixture
def small_card(monkeypatch):
    """Stands in for a GPU that holds 2.5 s of audio, or twice that with activation checkpointing."""
    forward = EncoderDecoder.forward

    def limited(self, audio, *arguments, **options):
        limit = 80_000 if "forward" in vars(self.encoder.layers[0]) else 40_000
        if torch.is_grad_enabled() and audio.numel() > limit:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, audio, *arguments, **options)

    monkeypatch.setattr(EncoderDecoder, "forward", limited)
    monkeypatch.setattr(memory, "has_own_memory", lambda device: True)


def test_a_batch_too_large_is_found_at_the_start_with_overrides_that_fit(
    train, small_card, at_step, tmp_path
):
    at_step(1, crash)
    with pytest.raises(InputError, match="A batch of 8 s does not fit") as caught:
        train("data.batch_duration=8")
    smaller, recomputed = (
        "data.batch_duration=4 trainer.accumulate_grad_batches=2",
        "model.activation_checkpointing=true",
    )
    assert f"This fits: {smaller}. So does this: {recomputed}." in str(caught.value)
    at_step(0, crash)
    assert (
        train(smaller.split())["steps"] == train("data.batch_duration=8", recomputed, out="b")["steps"] == 8
    )


def test_probing_leaves_no_trace(train, tmp_path):
    for is_on in (False, True):
        train(f"data.probe_memory={is_on}", PLAIN_TRAINING, model=SMALL_CANARY, out=str(is_on))
    ours, theirs = (last(tmp_path / name).network.state_dict() for name in ("False", "True"))
    assert all(torch.equal(ours[name], theirs[name]) for name in ours if "num_batches" not in name)


def test_auto_finds_a_batch_size_and_the_run_keeps_it(train, small_card, at_step, tmp_path, monkeypatch):
    options = ["data.batch_duration=auto", "checkpoint.every_n_steps=2"]
    train(options, out="unbroken")
    found = json.loads((tmp_path / "unbroken/run.json").read_text())["pace"]["batch_duration"]
    assert 3 <= found <= 5 and f"batch_duration: {found}" in (tmp_path / "unbroken/config.yaml").read_text()
    at_step(4, crash)
    with pytest.raises(ZeroDivisionError):
        train(options)
    train(options, "model.activation_checkpointing=true")
    assert_same_run(tmp_path)


def test_the_schedule_follows_the_length_that_the_measured_batch_size_gives(train, small_card, tmp_path):
    steps = train("data.batch_duration=auto", "trainer.max_steps=-1", "trainer.max_epochs=4")["steps"]
    rates = [float(row["lr"]) for row in read_metrics(tmp_path / "run") if row["lr"]]
    assert steps > 10 and rates.index(max(rates)) + 1 == math.ceil(steps / 10)


def test_the_heap_is_trimmed_when_it_has_grown_and_left_alone_when_level(monkeypatch):
    trimmer, trimmed_at = memory.HeapTrimmer(), []
    monkeypatch.setattr(memory, "_trim", lambda: trimmed_at.append(step))
    monkeypatch.setattr(memory, "_resident_bytes", lambda: sizes[step])
    sizes = [50, 90, 100, 110, 120, 80, 190, 200, 200, 210, 200, 240]
    for step in range(len(sizes)):  # noqa: B007
        trimmer.on_train_batch_end()
    assert trimmed_at == [4, 11]


def test_a_run_on_a_processor_trims(train, monkeypatch):
    sizes, trim, calls = itertools.count(1), memory._trim, []
    monkeypatch.setattr(memory, "_resident_bytes", lambda: 2 ** next(sizes))
    monkeypatch.setattr(memory, "_trim", lambda: calls.append(trim()))
    train("trainer.max_steps=4")
    assert len(calls) == 1
