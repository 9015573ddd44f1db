"""Stopping, damage and continuing, in one process."""

import os
import signal
import threading

import pytest
import torch

from nemo_like import InputError
from tests.helpers import (
    read_metrics,
)
from tests.training.runs import assert_same_run, crash


@pytest.mark.parametrize("step", [2, 3, 8], ids=["plain", "before a validation", "the last"])
def test_a_signal_saves_at_the_end_of_the_step(train, at_step, tmp_path, step):
    options = ["trainer.val_check_interval=6", "trainer.accumulate_grad_batches=2"]
    unbroken, handler = train(options, out="unbroken"), signal.getsignal(signal.SIGTERM)
    at_step(step, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        train(options)
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == step
    assert signal.getsignal(signal.SIGTERM) == handler and not (tmp_path / "run/report.json").exists()
    assert train(options)["history"] == unbroken["history"]
    assert_same_run(tmp_path)


def test_checkpoints_are_saved_by_elapsed_time(train, at_step, tmp_path):
    at_step(2, lambda *_: (threading.Event().wait(0.1), at_step(3, crash)))
    with pytest.raises(ZeroDivisionError):
        train("checkpoint.every_minutes=0.001")
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 2


def test_a_finished_run_can_be_extended_but_not_shortened(train, tmp_path, capsys):
    train("trainer.max_steps=-1", "trainer.max_epochs=1")
    before = read_metrics(tmp_path / "run")
    report = train("trainer.max_steps=-1", "trainer.max_epochs=2")
    rows = read_metrics(tmp_path / "run")
    assert rows[: len(before)] == before and report["steps"] == 2 * int(before[-1]["step"])
    assert float(rows[len(before)]["lr"]) > 0
    assert train("trainer.max_steps=-1", "trainer.max_epochs=2") == report
    assert "already finished" in capsys.readouterr().err
    assert train("trainer.max_steps=15")["steps"] == 15
    with pytest.raises(InputError, match="it has 15 steps"):
        train()


def test_a_run_that_ran_out_of_time_continues_with_more(train):
    assert [train("trainer.max_time=00:00:00:00")["stopped_by"] for _ in range(2)] == ["max_time"] * 2
    assert train()["steps"] == 8
