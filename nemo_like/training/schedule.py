"""How long a run is and when it validates. Both count consumed batches, so other ranks change neither."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from nemo_like.errors import InputError
from nemo_like.training import defaults
from nemo_like.training.feed import Feed, Mark
from nemo_like.training.sequential import SequentialFeed
from nemo_like.training.settings import Settings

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

    def is_over(self, mark: Mark) -> bool:
        return mark.step >= self.total_steps

    def validates_between(self, before: Mark, after: Mark) -> bool:
        if self.every_n_epochs is not None and (before.epoch + 1) % self.every_n_epochs:
            return False
        if self.interval is None:
            return after.epoch > before.epoch
        start = before.step if self.every_n_epochs is None else before.epoch_step
        # A step of another size ends between points, and thirds do not add up exactly.
        return (start + after.step - before.step + 1e-6) // self.interval > (start + 1e-6) // self.interval
