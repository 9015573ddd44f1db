"""Decides at the end of each step, for all ranks together, whether to validate, save or stop."""

import math
import time
from collections.abc import Callable
from typing import Any

from lightning import Callback, LightningModule, Trainer

from nemo_like.progress import counted, notice
from nemo_like.training import ranks
from nemo_like.training.best import KeepBest
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.loader import FedBatch
from nemo_like.training.schedule import Schedule, seconds_of
from nemo_like.training.settings import Settings
from nemo_like.training.signals import SignalNote, Stopped

# As Lightning's count of batches between validations.
_NOW, _NEVER = 1, 2**62


class Steering(Callback):
    """It must be the last callback. `save` writes a checkpoint. `schedule` is set before training."""

    schedule: Schedule

    def __init__(
        self, settings: Settings, data: SpeechDataModule, keeper: KeepBest, save: Callable[[Trainer], None]
    ) -> None:
        self._every_n_steps, self._patience = settings.checkpoint.every_n_steps, settings.validation.patience
        self._seconds_between_saves = 60 * (settings.checkpoint.every_minutes or math.inf)
        self._data, self._keeper, self._write = data, keeper, save
        self.signals = SignalNote()
        self.owes_validation = False
        # `patience`, `max_time` or `callback`, if it ended the run before its last step.
        self.stopped_by: str | None = None
        self._max_seconds, self._seconds_trained = seconds_of(settings.trainer.get("max_time")), 0.0

    def state_dict(self) -> dict[str, Any]:
        return {
            "owes_validation": self.owes_validation,
            "seconds_trained": self._seconds_trained,
            "stopped_by": self.stopped_by,
            "total_steps": self.schedule.total_steps,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.owes_validation, self._seconds_trained = (
            state_dict["owes_validation"],
            state_dict["seconds_trained"],
        )
        still_holds = {
            "patience": self.schedule.total_steps <= state_dict["total_steps"],
            "callback": self.schedule.total_steps <= state_dict["total_steps"],
            "max_time": self._seconds_trained >= self._max_seconds,
        }
        self.stopped_by = state_dict["stopped_by"] if still_holds.get(state_dict["stopped_by"]) else None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Lightning's counts of batches hold only for the same ranks, so it is told that an epoch begins."""
        state = trainer.fit_loop.state_dict()
        # The empty step that leads to a validation or to the end must not count.
        steps = checkpoint["global_step"] - self._data.leads_with_empty_step
        optimizer = state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]
        optimizer["step"]["total"] = dict.fromkeys(optimizer["step"]["total"], steps)
        for counts in state["epoch_progress"].values():
            counts.update(dict.fromkeys(counts, self._data.mark.epoch))
        checkpoint["loops"]["fit_loop"] = state

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.listen()
        self._mark = self._data.mark
        self._saved_at = self._validated_at = self._stepped_at = time.monotonic()

    def _save(self, trainer: Trainer) -> None:
        self._write(trainer)
        self._saved_at = time.monotonic()

    def _stop_if(self, number: float, trainer: Trainer) -> None:
        if number:
            notice(
                f"Stopped after step {trainer.global_step}, with a checkpoint. The same command continues."
            )
            raise Stopped(int(number))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: FedBatch, batch_idx: int
    ) -> None:
        trainer.val_check_batch = _NEVER
        if batch.mark is None:
            return
        before, self._mark, now = self._mark, batch.mark, time.monotonic()
        self._seconds_trained, self._stepped_at = self._seconds_trained + now - self._stepped_at, now
        # The ranks' clocks differ, so any one of them decides for all.
        by_the_clock = [
            now - self._saved_at >= self._seconds_between_saves,
            now - self._validated_at >= self.schedule.seconds_between,
            self._seconds_trained >= self._max_seconds,
            trainer.should_stop,
        ]
        number, *is_due = ranks.reduce(trainer, [self.signals.number, *by_the_clock], "max")
        is_save_due, is_validation_due, is_out_of_time, is_asked_to_stop = map(bool, is_due)

        if (is_out_of_time or is_asked_to_stop) and not self.schedule.is_over(batch.mark):
            self.stopped_by = "max_time" if is_out_of_time else "callback"
        is_over = self.schedule.is_over(batch.mark) or self.stopped_by is not None
        is_validated = self._keeper.history[-1]["step"] == trainer.global_step
        wants_validation = is_over or is_validation_due or self.schedule.validates_between(before, batch.mark)
        self.owes_validation = (self.owes_validation or wants_validation) and not is_validated
        is_nth = self._every_n_steps is not None and trainer.global_step % self._every_n_steps == 0
        # A validation ends with a checkpoint anyway, but a job that was warned may not live so long.
        if number or ((is_save_due or is_nth) and not self.owes_validation and not is_over):
            self._save(trainer)
        self._stop_if(number, trainer)
        trainer.val_check_batch = _NOW if self.owes_validation else _NEVER
        if is_over:
            trainer.fit_loop.epoch_loop.max_steps = trainer.global_step

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self.owes_validation, self._validated_at = False, time.monotonic()
        is_stale = self._patience is not None and self._keeper.num_without_gain >= self._patience
        if (is_stale or trainer.should_stop) and not (self.schedule.is_over(self._mark) or self.stopped_by):
            stale = f"{counted(self._keeper.num_without_gain, 'validation')} with no gain"
            notice(f"Stopping early: {stale if is_stale else 'a callback asked for it'}.")
            self.stopped_by = "patience" if is_stale else "callback"
            trainer.fit_loop.epoch_loop.max_steps = trainer.global_step
        self._save(trainer)
        self._stop_if(ranks.reduce(trainer, [self.signals.number], "max")[0], trainer)
