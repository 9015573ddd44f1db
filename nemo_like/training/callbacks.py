"""How long a run is and when it validates. Both count consumed batches, so other ranks change neither."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
from typing import Any

from lightning import Callback, LightningModule, Trainer

from nemo_like.data.loader import STOP_SIGNALS, SampledBatch
from nemo_like.data.sampler import Feed, SamplerState
from nemo_like.data.streaming import SequentialFeed
from nemo_like.errors import InputError
from nemo_like.logging import counted, notice
from nemo_like.training import defaults, ranks
from nemo_like.training.checkpoint import BestModelCheckpoint
from nemo_like.training.config import Settings
from nemo_like.training.datamodule import SpeechDataModule

# The Trainer options that the run carries out itself, since Lightning counts them on one rank, or acts
# on them in mid-step.
OWN_OPTIONS = (
    "max_epochs",
    "max_steps",
    "max_time",
    "val_check_interval",
    "check_val_every_n_epoch",
    "limit_train_batches",
)


def epoch_limit(options: Mapping[str, Any], num_ranks: int, batches_per_pass: int) -> int:
    """The batches in an epoch, over all ranks."""
    limit = options.get("limit_train_batches")
    if limit is None:
        return batches_per_pass
    return (
        min(batches_per_pass, limit * num_ranks)
        if isinstance(limit, int)
        else max(1, int(batches_per_pass * limit))
    )


def length_of(settings: Settings, options: Mapping[str, Any], feed: Feed) -> tuple[int, int]:
    """The run's `max_epochs`, which is -1 if only its steps end it, and its steps."""
    max_epochs, max_steps = (options.get(key) or -1 for key in ("max_epochs", "max_steps"))
    if math.isinf(feed.steps_in(1)) and max_steps < 0:
        raise InputError(
            "data.train has a sequential source, whose length is not known. "
            "Set trainer.max_steps, or data.tokens_per_epoch with trainer.max_epochs."
        )
    if isinstance(feed, SequentialFeed) and options.get("limit_train_batches") is not None:
        raise InputError(
            "data.train has a sequential source, which has no batches to count. "
            "Set data.tokens_per_epoch in place of trainer.limit_train_batches."
        )
    if max_epochs < 0 and max_steps < 0:
        optim, is_new = settings.optim, settings.model.pretrained is None
        max_epochs = defaults.max_epochs(
            int(feed.steps_in(1)), optim.target_steps, optim.max_passes, is_new=is_new
        )
    if max_epochs < 0:
        return max_epochs, max_steps
    # Every epoch has a step, so no more of them need be worked out.
    steps = feed.steps_in(max_epochs if max_steps < 0 else min(max_epochs, max_steps))
    return max_epochs, int(steps if max_steps < 0 else min(steps, max_steps))


def seconds_of(interval: Any) -> float:
    """From Lightning's ways of writing a time, which it has checked."""
    if interval is None:
        return math.inf
    if isinstance(interval, str):
        interval = dict(
            zip(("days", "hours", "minutes", "seconds"), map(int, interval.split(":")), strict=True)
        )
    return timedelta(**interval).total_seconds()


@dataclass(frozen=True)
class Schedule:
    total_steps: int
    # Between validations, in steps. None is at the ends of epochs.
    interval: float | None = None
    # If set, the interval starts anew in each epoch, and only every so many epochs have validations.
    every_n_epochs: int | None = None
    seconds_between: float = math.inf

    @classmethod
    def of(cls, options: Mapping[str, Any], feed: Feed, total_steps: int, accumulation: int) -> "Schedule":
        """`options` mean what they do to Lightning, with the ranks and `accumulation` of the first start."""
        interval, every = options.get("val_check_interval"), options.get("check_val_every_n_epoch")
        if isinstance(interval, str | Mapping):
            return cls(total_steps, math.inf, seconds_between=seconds_of(interval))
        if isinstance(interval, int):
            return cls(total_steps, interval / accumulation, every)
        if interval is None and every is None:
            return cls(total_steps, defaults.steps_between_validations(total_steps))
        if interval in (None, 1.0):
            return cls(total_steps, None, every or 1)
        return cls(total_steps, max(1, int(min(feed.steps_in(1), total_steps) * interval)), every or 1)

    def is_over(self, mark: SamplerState) -> bool:
        return mark.step >= self.total_steps

    def validates_between(self, before: SamplerState, after: SamplerState) -> bool:
        if self.every_n_epochs is not None and (before.epoch + 1) % self.every_n_epochs:
            return False
        if self.interval is None:
            return after.epoch > before.epoch
        start = before.step if self.every_n_epochs is None else before.epoch_step
        # A step of another size ends between points, and thirds do not add up exactly.
        return (start + after.step - before.step + 1e-6) // self.interval > (start + 1e-6) // self.interval


class Stopped(Exception):
    """Every rank raises it, once the checkpoint is saved."""

    def __init__(self, number: int) -> None:
        self.number = number


class SignalNote:
    def __init__(self) -> None:
        self.number = 0
        self._earlier: dict[int, Any] = {}

    def _take(self, number: int, _: FrameType | None) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            # Not print, which may be what the signal interrupted.
            os.write(2, b"\nSaving at the end of this step. Ctrl-C again stops at once.\n")
        self.number = number

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._take) for number in STOP_SIGNALS}

    def close(self) -> None:
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


# As Lightning's count of batches between validations.
_NOW, _NEVER = 1, 2**62


class Steering(Callback):
    """It must be the last callback. `save` writes a checkpoint. `schedule` is set before training."""

    schedule: Schedule

    def __init__(
        self,
        settings: Settings,
        data: SpeechDataModule,
        keeper: BestModelCheckpoint,
        save: Callable[[Trainer], None],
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
            counts.update(dict.fromkeys(counts, self._data.sampler_state.epoch))
        checkpoint["loops"]["fit_loop"] = state

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.listen()
        self._mark = self._data.sampler_state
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
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: SampledBatch, batch_idx: int
    ) -> None:
        trainer.val_check_batch = _NEVER
        if batch.sampler_state is None:
            return
        before, self._mark, now = self._mark, batch.sampler_state, time.monotonic()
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

        if (is_out_of_time or is_asked_to_stop) and not self.schedule.is_over(batch.sampler_state):
            self.stopped_by = "max_time" if is_out_of_time else "callback"
        is_over = self.schedule.is_over(batch.sampler_state) or self.stopped_by is not None
        is_validated = self._keeper.history[-1]["step"] == trainer.global_step
        wants_validation = (
            is_over or is_validation_due or self.schedule.validates_between(before, batch.sampler_state)
        )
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
