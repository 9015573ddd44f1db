"""Builds Lightning's Trainer from a run's settings, and keeps it quiet."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.utilities.exceptions import SIGTERMException

from nemo_like.errors import InputError, first_line
from nemo_like.training import defaults

_LIGHTNING_LOGGERS = ("lightning.pytorch", "lightning.fabric")
# Lightning's advice on matters that the run has seen to.
_ANSWERED_WARNINGS = (
    "Experiment logs directory",
    "It is recommended to use `self.log",
    "`isinstance\\(treespec, LeafSpec\\)`",
    "Detected call of `lr_scheduler.step",
)


@contextmanager
def lightning_session() -> Iterator[None]:
    """Hides Lightning's chatter, and keeps its way of stopping from looking like success."""
    levels = {name: logging.getLogger(name).level for name in _LIGHTNING_LOGGERS}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            for message in _ANSWERED_WARNINGS:
                warnings.filterwarnings("ignore", message)
            for name in levels:
                logging.getLogger(name).setLevel(logging.WARNING)
            yield
    except SIGTERMException:
        raise SystemExit(143) from None
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    except MisconfigurationException as error:
        raise InputError(f"A trainer setting is not valid: {first_line(error)}.") from None
    except torch.OutOfMemoryError:
        raise InputError(
            "The device ran out of memory. "
            "Halve data.batch_duration, and double trainer.accumulate_grad_batches."
        ) from None
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


def build_trainer(options: dict[str, Any], **own: Any) -> Trainer:
    quiet: dict[str, Any] = {"enable_model_summary": False, "num_sanity_val_steps": 0}
    # The run has its own callbacks for these two.
    replaced: dict[str, Any] = {"enable_progress_bar": False, "enable_checkpointing": False}
    try:
        return Trainer(**(quiet | options | replaced | own))
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"A trainer setting is not valid: {first_line(error)}.") from None


def fill_defaults(
    options: dict[str, Any], batches_per_pass: int, epochs_for: Callable[[int], int]
) -> tuple[dict[str, Any], int]:
    """`options` with the precision, length and validation points worked out, and the number of steps."""
    options = {key: value for key, value in options.items() if value is not None}
    # Only a Trainer can say which device, and how many of them, the options mean.
    trial = build_trainer(options, logger=False)
    options.setdefault("precision", defaults.precision(trial.strategy.root_device))

    accumulation = trial.accumulate_grad_batches
    num_batches = math.ceil(batches_per_pass / (trial.world_size * accumulation)) * accumulation
    limit = trial.limit_train_batches
    num_batches = min(num_batches, limit) if isinstance(limit, int) else max(1, int(num_batches * limit))
    steps_per_epoch = math.ceil(num_batches / accumulation)
    if options.get("max_epochs", -1) == -1:
        options["max_epochs"] = -1 if trial.max_steps > 0 else epochs_for(steps_per_epoch)
    total_steps = min(n for n in (trial.max_steps, options["max_epochs"] * steps_per_epoch) if n > 0)

    interval = options.get("val_check_interval")
    if "check_val_every_n_epoch" not in options and (interval is None or isinstance(interval, int)):
        # Counts batches across epochs. By default Lightning refuses an interval longer than an epoch.
        options["check_val_every_n_epoch"] = None
        options.setdefault(
            "val_check_interval", defaults.steps_between_validations(total_steps) * accumulation
        )
    return options, total_steps
