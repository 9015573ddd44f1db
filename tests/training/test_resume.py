"""Stopping and continuing in one process, and the parts of Lightning that this relies on."""

import os
import signal

import lightning
import pytest
import torch

from nemo_like import InputError
from nemo_like.training.distill import labels
from nemo_like.training.resume import allow_stopping, disable_signal_handlers, start_of_epoch
from tests.helpers import (
    make_rows,
    read_metrics,
    write_rows,
)
from tests.training.runs import assert_same_run, crash


def test_a_signal_saves_at_the_end_of_the_step(train, at_step, tmp_path):
    options = ["trainer.val_check_interval=6", "trainer.accumulate_grad_batches=2"]
    unbroken, handler = train(options, out="unbroken"), signal.getsignal(signal.SIGTERM)
    # A plain step, one that leaves its validation to the next start, and the last.
    for step in (2, 3, 8):
        at_step(step, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit, match="143"):
            train(options)
        assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == step
        assert signal.getsignal(signal.SIGTERM) == handler and not (tmp_path / "run/report.json").exists()
    assert train(options)["history"] == unbroken["history"]
    assert_same_run(tmp_path)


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


class Recorder(lightning.LightningModule):
    """Notes what Lightning has it do, and gives a checkpoint the loop state of step 7 in epoch 2."""

    def __init__(self, *, is_automatic=True, validates_first=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.automatic_optimization, self.validates_first, self.events = is_automatic, validates_first, []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_load_checkpoint(self, checkpoint):
        state = start_of_epoch(self.trainer, step=7, epoch=2, validates_first=self.validates_first)
        checkpoint["loops"]["fit_loop"] = state

    def on_train_epoch_start(self):
        self.events.append(f"epoch {self.current_epoch}")

    def training_step(self, batch, batch_idx):
        self.events.append(f"batch {batch_idx} of step {self.global_step + 1}")
        self.log("figure", 1.0)
        self.handler = signal.getsignal(signal.SIGTERM)
        return self.weight**2

    def validation_step(self, batch, batch_idx):
        self.events.append(f"validation of step {self.global_step}")
        self.trainer.check_val_every_n_epoch = 100


class StepLogger(lightning.pytorch.loggers.logger.DummyLogger):
    def log_metrics(self, metrics, step):
        if "figure" in metrics:
            self.step = step


def fit(module, checkpoint=None, prepare=lambda trainer: None, **options):
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"val_check_interval": 1, "check_val_every_n_epoch": 100, "logger": False} | quiet | options
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, num_sanity_val_steps=0, log_every_n_steps=1, **options
    )
    prepare(trainer)
    trainer.fit(module, [0.0] * 4, [0.0], ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("validates_first", [False, True])
def test_lightning_goes_on_from_the_loop_state_that_it_is_given(tmp_path, validates_first):
    """If it fails, Lightning has changed its loops, and training/resume.py must follow."""
    fit(Recorder(), max_steps=3).save_checkpoint(path := tmp_path / "mid-epoch.ckpt")
    module, logger = Recorder(validates_first=validates_first), StepLogger()
    every = None if validates_first else 100
    fit(module, path, accumulate_grad_batches=2, check_val_every_n_epoch=every, logger=logger)
    batches = [f"batch {index} of step {8 + index // 2}" for index in range(4)]
    assert module.events == ["epoch 2", *["validation of step 7"] * validates_first, *batches]
    assert logger.step == 8  # Loggers count from 0.
    assert fit(Recorder(is_automatic=False), path).global_step == 7


def test_lightnings_signal_handlers_can_be_turned_off():
    usual, kept = Recorder(), Recorder()
    fit(usual, max_steps=1), fit(kept, prepare=disable_signal_handlers, max_steps=1)
    assert kept.handler == signal.getsignal(signal.SIGTERM) != usual.handler


def test_lightning_ignores_a_request_to_stop_until_it_is_allowed():
    def ask(trainer, *_):
        trainer.should_stop = True
        if trainer.global_step == 3:
            allow_stopping(trainer)

    asking = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=ask)
    assert fit(Recorder(), min_steps=2**62, min_epochs=0, callbacks=[asking]).global_step == 3


def test_the_language_is_detected_once_and_a_resumed_run_keeps_it(train, tmp_path, monkeypatch):
    rows = [row | {"lang": None} for row in make_rows(tmp_path / "bare", 8)]
    data = f"data.train={write_rows(tmp_path / 'bare/train.jsonl', rows)}"
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(labels, "detect_languages", lambda _, audio: ["de"] * len(audio))
    train(data, "trainer.max_steps=1")
    monkeypatch.setattr(labels, "detect_languages", crash)
    assert train(data, "trainer.max_steps=1", out="other")["language"] == "de"
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "another host's"))
    assert train(data, "trainer.max_steps=2")["language"] == "de"
