"""When a run validates, stops and saves."""

import threading

import lightning
import pytest
import torch

from nemo_like import SpeechModule
from tests.helpers import (
    sound,
    write_wav,
)
from tests.training.runs import crash


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (["trainer.check_val_every_n_epoch=2", "trainer.limit_train_batches=5"], [0, 10, 12]),
        (["trainer.val_check_interval=0.5"], [0, 3, 6, 9, 12]),
        (["trainer.val_check_interval=1.0", "trainer.limit_train_batches=3.0"], [0, 3, 6, 9, 12]),
        (["trainer.val_check_interval=4", "trainer.check_val_every_n_epoch=1"], [0, 4, 10, 12]),
        (["trainer.val_check_interval=8", "trainer.accumulate_grad_batches=2"], [0, 4, 8, 12]),
        (["trainer.val_check_interval='00:01:00:00'"], [0, 12]),
        (["trainer.max_time=00:00:00:00", "trainer.accumulate_grad_batches=2"], [0, 1]),
    ],
)
def test_lightnings_options_for_when_to_validate_and_stop(train, options, steps):
    """An epoch is six batches."""
    assert [entry["step"] for entry in train(options, "trainer.max_steps=12")["history"]] == steps


def test_metrics_measure_each_step(train, tmp_path, capsys):
    for index in range(20):
        write_wav(tmp_path / f"{index}.wav", sound(0.4 + 0.03 * (index % 7), rate=8_000), 8_000)
    report = train("data.profile=true", "data.gain_db=3")
    with (tmp_path / "run/metrics.csv").open() as file:
        names, _, first, *_ = (line.strip().split(",") for line in file)
    row = {name: float(value) for name, value in zip(names, first, strict=True) if value}
    positive = (
        "train_loss",
        "lr",
        "grad_norm",
        "audio_seconds_per_second",
        "tokens_per_second",
        "peak_memory_gb",
    )
    assert all(row[name] > 0 for name in (*positive, "data_wait_seconds")) and row["share/train"] == 1
    assert 0.4 < row["padding_share"] < 0.6  # Half a second of silence follows each half-second clip.
    assert all(
        report["loading"][stage] > 0
        for stage in ("read", "decode", "resample", "augment", "tokenise", "collate")
    )
    assert "The trainer waited for data" in capsys.readouterr().out


def test_checkpoints_are_saved_by_elapsed_time(train, at_step, tmp_path):
    at_step(2, lambda *_: (threading.Event().wait(0.1), at_step(3, crash)))
    with pytest.raises(ZeroDivisionError):
        train("checkpoint.every_minutes=0.001")
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 2


def test_a_run_that_ran_out_of_time_continues_with_more(train):
    assert [train("trainer.max_time=00:00:00:00")["stopped_by"] for _ in range(2)] == ["max_time"] * 2
    assert train()["steps"] == 8


class AsksToStop(lightning.Callback):
    """Sets `trainer.should_stop` the first time that this hook is called."""

    def __init__(self, hook):
        setattr(self, hook, lambda trainer, *_: (setattr(trainer, "should_stop", True), delattr(self, hook)))


@pytest.mark.parametrize(
    ("hook", "steps"),
    [("on_train_epoch_start", [0, 1]), ("on_train_batch_end", [0, 1]), ("on_train_epoch_end", [0, 4])],
)
def test_a_request_to_stop_waits_for_a_whole_step_and_its_validation(train, hook, steps):
    callback = {"callbacks.stop._target_": f"{__name__}.AsksToStop", "callbacks.stop.hook": hook}
    report = train(callback, "trainer.accumulate_grad_batches=2")
    assert report["stopped_by"] == "callback" and [entry["step"] for entry in report["history"]] == steps


class StopsItself(SpeechModule):
    def on_train_batch_end(self, *_):
        self.trainer.should_stop = self.global_step == 3


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_module_may_ask_to_stop_after_the_callbacks_have_run(train, accumulation):
    report = train(
        f"module._target_={__name__}.StopsItself", f"trainer.accumulate_grad_batches={accumulation}"
    )
    assert (report["stopped_by"], report["steps"]) == ("callback", 4)
