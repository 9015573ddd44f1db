"""Activation checkpointing, the memory probe and the trimming of the heap."""

import errno
import itertools
import json
import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_like import InputError
from nemo_like.devices import is_out_of_memory
from nemo_like.nn.network import EncoderDecoder
from nemo_like.training import memory, placement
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
    forward, limits = EncoderDecoder.forward, {"plain": 40_000, "checkpointed": 80_000}

    def limited(self, audio, *arguments, **options):
        limit = limits["checkpointed" if "forward" in vars(self.encoder.layers[0]) else "plain"]
        if torch.is_grad_enabled() and audio.numel() > limit:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
        return forward(self, audio, *arguments, **options)

    monkeypatch.setattr(EncoderDecoder, "forward", limited)
    monkeypatch.setattr(memory, "has_own_memory", lambda device: True)
    monkeypatch.setattr(memory, "free_memory", lambda: None)  # Collecting garbage is slow.
    return limits


def test_a_default_that_does_not_fit_is_split_and_the_run_resumes_so(
    train, small_card, at_step, tmp_path, capsys
):
    common = ["trainer.max_steps=3", "checkpoint.every_n_steps=1"]
    taken = "data.batch_duration=3.75 trainer.accumulate_grad_batches=16"
    train(common, taken.split(), out="unbroken")
    asked = [*common, "data.batch_duration=null", "trainer.accumulate_grad_batches=2"]
    at_step(2, crash)
    with pytest.raises(ZeroDivisionError):
        train(asked)
    assert f"of 30 s does not fit in the memory of cpu, so the run takes {taken}." in capsys.readouterr().err
    assert "accumulate_grad_batches: 16" in (tmp_path / "run/config.yaml").read_text()
    small_card["plain"] = 20_000
    train(asked)
    assert "so the run takes model.activation_checkpointing=true." in capsys.readouterr().err
    assert_same_run(tmp_path)


def test_checkpointing_comes_when_no_split_fits_and_adapters_when_nothing_does(train, small_card, capsys):
    default = ["data.batch_duration=null", "trainer.max_steps=1"]
    small_card["plain"] = 1_000
    train(default)
    taken = "data.batch_duration=7.5 trainer.accumulate_grad_batches=4 model.activation_checkpointing=true"
    assert f"so the run takes {taken}." in capsys.readouterr().err
    with pytest.raises(InputError, match=r"Leave out model\.activation_checkpointing=false"):
        train(default, "model.activation_checkpointing=false", out="b")
    small_card["checkpointed"] = 1_000
    with pytest.raises(InputError, match=r"Not even one clip fits.*Only adapters would fit: add recipe=lora"):
        train(default, out="b")


@pytest.mark.parametrize(
    ("replay", "taken"), [("auto", "=2 model.activation_checkpointing=true."), ("none", "=16.")]
)
def test_checkpointing_comes_before_a_split_that_the_replay_would_outweigh(
    default_run, small_card, at_step, monkeypatch, capsys, replay, taken
):
    def divisor_that_fits(probe, _):
        return 2 if probe._module.activation_checkpointing else 16

    monkeypatch.setattr(memory._MemoryProbe, "divisor_that_fits", divisor_that_fits)
    small_card.update(plain=10**9, checkpointed=10**9)
    at_step(1, crash)
    with pytest.raises(ZeroDivisionError):
        default_run("data.batch_duration=null", f"data.replay={replay}")
    assert f"trainer.accumulate_grad_batches{taken}" in capsys.readouterr().err


def fill_up(*_):
    raise torch.OutOfMemoryError


def test_a_validation_that_would_not_fit_stops_the_run_before_its_first_step(
    train, small_card, at_step, monkeypatch
):
    at_step(1, crash)
    monkeypatch.setattr(memory, "cross_cache", fill_up)
    with pytest.raises(InputError, match="Validation does not fit"):
        train()


@given(st.integers(1, 40), st.integers(1, 40))
def test_a_batch_is_halved_until_it_fits_and_keeps_its_order(size, room):
    def work(batch):
        return fill_up() if len(batch) > room else [-item for item in batch]

    with mock.patch.object(placement, "free_memory"):
        assert placement.within_memory(work, range(size)) == [-item for item in range(size)]
        with pytest.raises(torch.OutOfMemoryError):
            placement.within_memory(fill_up, range(size))


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY"),
        RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("GET was unable to find an engine to execute this computation"),
        RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
    ],
)
def test_the_libraries_words_for_a_lack_of_memory_are_known(error):
    assert is_out_of_memory(error)
    assert not is_out_of_memory(type(error)("CUDA error: an illegal memory access was encountered"))


def test_a_checkpoint_that_memory_cannot_hold_is_not_taken_for_damaged(train, monkeypatch):
    train("trainer.max_steps=1")
    error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
    monkeypatch.setattr(torch, "load", mock.Mock(side_effect=error))
    with pytest.raises(InputError, match="ran out of memory"):
        train("trainer.max_steps=2")


def test_a_wrong_path_shows_before_the_model_is_loaded(train, monkeypatch):
    monkeypatch.setattr("nemo_like.training.sources.starting_model", crash)
    for name in ("val", "test", "general", "replay", "noise"):
        with pytest.raises(InputError, match="missing"):
            train(f"data.{name}=missing")


def test_wandb_is_not_started_for_a_run_that_does_not_fit(train, small_card, monkeypatch):
    monkeypatch.setattr("nemo_like.training.loggers.ResumableWandbLogger._start_run", crash)
    with pytest.raises(InputError, match="does not fit"):
        train("data.batch_duration=8", "logger=wandb")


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
