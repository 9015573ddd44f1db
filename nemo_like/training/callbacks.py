"""The callbacks that decide when a run validates, stops and saves.

Lightning's own arguments for this count one rank's batches, and act in the middle of a step. These count the
sampler's steps, which other ranks do not change, and all ranks act together at the end of one.

Each derives from `Checkpoint`, because Lightning calls those after all other callbacks.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from types import FrameType
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from nemo_like.data.loader import SampledBatch
from nemo_like.data.sampler import SamplerState
from nemo_like.data.workers import STOP_SIGNALS
from nemo_like.launcher import srun_task
from nemo_like.logging import counted, notice
from nemo_like.training import ranks
from nemo_like.training.checkpoint import BestModelCheckpoint
from nemo_like.training.config import CheckpointSettings
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.resume import STATE_KEY, allow_stopping

_NO_EPOCH = 2**62


def seconds_of(time: str | Mapping[str, int] | None) -> float:
    """From Lightning's ways of writing a time, which it has checked. None is for ever."""
    if time is None:
        return math.inf
    if isinstance(time, str):
        time = dict(zip(("days", "hours", "minutes", "seconds"), map(int, time.split(":")), strict=True))
    return timedelta(**time).total_seconds()


class ValidationSchedule(Checkpoint):
    """Validates when these Trainer arguments say, as if the ranks and accumulation had never changed.

    The Trainer must be set to validate after every batch. This then sets its `check_val_every_n_epoch` to
    an epoch that never comes, except after a step whose validation is due.
    """

    def __init__(
        self, data: SpeechDataModule, val_check_interval: Any, check_val_every_n_epoch: int | None
    ) -> None:
        self._data, self._interval, self._every_n_epochs = data, val_check_interval, check_val_every_n_epoch
        self._is_timed = isinstance(val_check_interval, str | Mapping)
        # It is saved, since a signal does not wait for the validation.
        self.is_due = False

    def request(self, trainer: Trainer) -> None:
        """Has the step that just ended validated."""
        self._set_due(trainer, True)

    def _set_due(self, trainer: Trainer, is_due: bool) -> None:
        self.is_due, trainer.check_val_every_n_epoch = is_due, None if is_due else _NO_EPOCH

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._state, self._validated_at = self._data.sampler.state, time.monotonic()
        self._set_due(trainer, self.is_due)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: SampledBatch, batch_idx: int
    ) -> None:
        if batch.sampler_state is None:
            return
        before, self._state = self._state, batch.sampler_state
        if self._is_timed:
            # The ranks' clocks differ, so any one of them decides for all.
            is_late = time.monotonic() - self._validated_at >= seconds_of(self._interval)
            self._set_due(trainer, bool(ranks.reduce(trainer, [is_late], "max")[0]))
        else:
            self._set_due(trainer, self._falls_between(before, self._state))

    def _falls_between(self, before: SamplerState, after: SamplerState) -> bool:
        sampler, interval, every = self._data.sampler, self._interval, self._every_n_epochs
        if every is not None and (before.epoch + 1) % every:
            return False
        # With a number of epochs or a share of one, the interval starts anew in each epoch.
        start = before.step if every is None and not isinstance(interval, float) else before.epoch_step
        if isinstance(interval, int):
            steps = interval / sampler.size.accumulation
        elif interval is None and every is None:
            steps = _default_interval(int(sampler.total_steps))
        elif interval in (None, 1.0):
            return after.epoch > before.epoch
        else:
            steps = max(1, int(min(sampler.steps_in(1), sampler.total_steps) * interval))
        # A step of another size ends between points, and thirds do not add up exactly.
        return (start + after.step - before.step + 1e-6) // steps > (start + 1e-6) // steps

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated_at = time.monotonic()
        self._set_due(trainer, False)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        checkpoint["callbacks"][STATE_KEY]["owes_validation"] = self.is_due

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        self.is_due = checkpoint["callbacks"][STATE_KEY]["owes_validation"]


def _default_interval(total_steps: int) -> int:
    """About four validations, evenly spaced so that one falls at or just after the last step."""
    count = max(min(4, total_steps // 50), math.ceil(total_steps / 1_000), 1)
    return math.ceil(total_steps / count)


class Stopping(Checkpoint):
    """Ends training after a validation: at the last step, or sooner by time, patience or request.

    A request is another callback's `trainer.should_stop`. It is taken back until the step is whole and all
    ranks know of it. `stopped_by` is `max_time`, `patience` or `callback`, if that came before the last step.
    """

    def __init__(
        self,
        data: SpeechDataModule,
        validation: ValidationSchedule,
        best: BestModelCheckpoint,
        *,
        max_time: str | Mapping[str, int] | None,
        patience: int | None,
    ) -> None:
        self._data, self._validation, self._best = data, validation, best
        self._max_seconds, self._patience = seconds_of(max_time), patience
        self.stopped_by: str | None = None
        self._seconds_trained, self._is_requested = 0.0, False

    @property
    def _is_over(self) -> bool:
        sampler = self._data.sampler
        return self.stopped_by is not None or sampler.state.step >= sampler.total_steps

    def _take_over_should_stop(self, trainer: Trainer, *_: Any) -> None:
        self._is_requested |= trainer.should_stop
        trainer.should_stop = self._is_over and not self._validation.is_due
        if trainer.should_stop:
            allow_stopping(trainer)

    on_train_epoch_start = on_train_epoch_end = _take_over_should_stop  # type: ignore[assignment]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stepped_at = time.monotonic()
        self._take_over_should_stop(trainer)  # A resumed run may have no step left.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: SampledBatch, batch_idx: int
    ) -> None:
        self._is_requested, trainer.should_stop = self._is_requested or trainer.should_stop, False
        if batch.sampler_state is None:
            return
        now = time.monotonic()
        self._seconds_trained, self._stepped_at = self._seconds_trained + now - self._stepped_at, now
        own = [self._seconds_trained >= self._max_seconds, self._is_requested]
        is_out_of_time, is_requested = ranks.reduce(trainer, own, "max")
        if (is_out_of_time or is_requested) and not self._is_over:
            self.stopped_by = "max_time" if is_out_of_time else "callback"
        if self._is_over:
            self._validation.request(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and not self._is_over:
            [is_requested] = ranks.reduce(trainer, [self._is_requested or trainer.should_stop], "max")
            if self._patience is not None and (count := self._best.num_without_gain) >= self._patience:
                notice(f"Stopping early: {counted(count, 'validation')} with no gain.")
                self.stopped_by = "patience"
            elif is_requested:
                notice("Stopping early: a callback asked for it.")
                self.stopped_by = "callback"
        self._take_over_should_stop(trainer)

    @property
    def state_key(self) -> str:
        return STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        return {
            "seconds_trained": self._seconds_trained,
            "stopped_by": self.stopped_by,
            "total_steps": int(self._data.sampler.total_steps),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A run that was stopped goes on if it is given more time, or else more steps."""
        self._seconds_trained, reason = state_dict["seconds_trained"], state_dict["stopped_by"]
        if reason == "max_time":
            still_holds = self._seconds_trained >= self._max_seconds
        else:
            still_holds = self._data.sampler.total_steps <= state_dict["total_steps"]
        self.stopped_by = reason if still_holds else None


class StoppedBySignal(Exception):
    """Every rank raises it, once the checkpoint is saved."""

    def __init__(self, number: int) -> None:
        self.number = number


class Checkpointing(Checkpoint):
    """Calls `save` after each validation, at the intervals in `settings`, and on a signal, which then stops.

    The signal's handler only takes a note, which the ranks compare at the end of a step or a validation.
    """

    def __init__(
        self, settings: CheckpointSettings, validation: ValidationSchedule, save: Callable[[Trainer], None]
    ) -> None:
        self._validation, self._write = validation, save
        self._every_n_steps = settings.every_n_steps
        self._every_seconds = 60 * (settings.every_minutes or math.inf)
        self._signal = 0
        self._earlier_handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()
        if threading.current_thread() is threading.main_thread():
            self._earlier_handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            # Not print, which may be what the signal interrupted.
            os.write(2, b"\nSaving at the end of this step. Ctrl-C again stops at once.\n")
        self._signal = number

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: SampledBatch, batch_idx: int
    ) -> None:
        if batch.sampler_state is None:
            return
        is_late = time.monotonic() - self._saved_at >= self._every_seconds
        number, is_late_somewhere = ranks.reduce(trainer, [self._signal, is_late], "max")
        is_nth = self._every_n_steps is not None and trainer.global_step % self._every_n_steps == 0
        # A validation ends with a checkpoint anyway, but a job that was warned may not live so long.
        if number or ((is_late_somewhere or is_nth) and not self._validation.is_due):
            self._save(trainer)
        self._stop_if_signalled(trainer, number)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._save(trainer)
            self._stop_if_signalled(trainer, ranks.reduce(trainer, [self._signal], "max")[0])

    def _save(self, trainer: Trainer) -> None:
        self._write(trainer)
        self._saved_at = time.monotonic()

    def _stop_if_signalled(self, trainer: Trainer, number: float) -> None:
        if number:
            if self._earlier_handlers and srun_task() is not None:
                # srun answers the first rank's exit with SIGTERM for the others, and would report that.
                self._earlier_handlers[signal.SIGTERM] = signal.SIG_IGN
            notice(
                f"Stopped after step {trainer.global_step}, with a checkpoint. The same command continues."
            )
            raise StoppedBySignal(int(number))

    def _restore_handlers(self, *_: Any, **__: Any) -> None:
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    teardown = on_exception = _restore_handlers
