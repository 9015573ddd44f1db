"""Builds Lightning's Trainer from a run's settings, and turns its ways of failing into ours."""

import logging
import os
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.utilities import rank_zero_only
from torch import distributed

from nemo_like.devices import (
    has_fast_bf16,
    is_out_of_memory,
    pick_device,
    prefer_tf32,
    restoring_fp32_precision,
    without_cudnn_attention,
)
from nemo_like.errors import InputError, first_line
from nemo_like.parallel import end_with_parent
from nemo_like.training.callbacks import StoppedBySignal
from nemo_like.training.cluster import launch_options
from nemo_like.training.memory import HeapTrimmer
from nemo_like.training.parallelize import ShardedStrategy
from nemo_like.training.resume import disable_signal_handlers

# The sampler and the run's callbacks carry these out, so Lightning is not given them.
_OWN_OPTIONS = (
    "max_epochs",
    "max_steps",
    "max_time",
    "val_check_interval",
    "check_val_every_n_epoch",
    "limit_train_batches",
)
# The last two speak only if a setting asks them to.
_LOG_LEVELS = {
    **dict.fromkeys(("lightning.pytorch", "lightning.fabric"), logging.WARNING),
    **dict.fromkeys(
        ("lightning.pytorch.profilers", "lightning.pytorch.callbacks.model_summary"), logging.INFO
    ),
}
# Lightning's advice on matters that the run has seen to.
_ANSWERED_WARNINGS = (
    "It is recommended to use `self.log",
    "You called `self.log",
    "`isinstance\\(treespec, LeafSpec\\)`",
    "Detected call of `lr_scheduler.step",
    "The `srun` command is available",
)
_LAUNCHER_VARIABLE = "NEMO_LIKE_LAUNCHER"
# Those that Lightning's own launcher sets in the process that calls it.
_LAUNCH_VARIABLES = (
    _LAUNCHER_VARIABLE,
    "MASTER_ADDR",
    "MASTER_PORT",
    "NODE_RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
)
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


class TrainerBuilder:
    """Checks the `trainer.*` settings, works out their defaults, and later builds the run's Trainer.

    `options` has the precision filled in. `preview` is a Trainer that is never run. It shows what Lightning
    makes of them under this launcher, such as the device and the number of ranks.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.options = options = {key: value for key, value in given.items() if value is not None}
        # Kept apart, since the run stores its options, and its next start may have another launcher.
        self._launched = launch_options(options)
        self.preview = _construct(options | self._launched | {"enable_checkpointing": False})
        is_sharded = options.get("strategy") == "fsdp"
        options.setdefault(
            "precision", default_precision(self.preview.strategy.root_device, is_sharded=is_sharded)
        )

    def count_or_share(self, name: str) -> Any:
        """An option that takes either, as Lightning reads it: 3.0 is a count, and 1.0 a share."""
        value = self.options.get(name)
        return getattr(self.preview, name) if isinstance(value, float) else value

    def start_ranks(self) -> None:
        """Has Lightning's launcher start the other ranks before `fit`, so that they share the labelling."""
        launcher = self.preview.strategy.launcher
        # A notebook's ranks are forked, and live only for one call.
        if launcher is not None and not launcher.is_interactive_compatible:
            launcher.launch(lambda: None)

    def build(self, **arguments: Any) -> Trainer:
        """One that never ends and may validate after any batch, so that the run's callbacks decide both."""
        passed = {key: value for key, value in self.options.items() if key not in _OWN_OPTIONS}
        endless = {"max_epochs": -1, "check_val_every_n_epoch": None, "val_check_interval": 1}
        # A module can set `should_stop` after every callback has run, and must wait for `Stopping` too.
        endless |= {"min_steps": 2**62, "min_epochs": 0}
        device = self.preview.strategy.root_device
        if device.type == "cpu":
            arguments["callbacks"] = [HeapTrimmer(), *arguments["callbacks"]]
        elif device.type == "cuda" and has_fast_bf16(device):
            prefer_tf32()  # Until the session ends.
        arguments["plugins"] = [*arguments.get("plugins", ()), *self._launched.get("plugins", ())]
        num_ranks = self.preview.num_nodes * self.preview.num_devices
        trainer = _construct(passed | self._launched | endless | arguments, num_ranks)
        disable_signal_handlers(trainer)
        if trainer.world_size == 1:
            # Otherwise a RANK that is meant for another program silences the loggers.
            rank_zero_only.rank = 0  # type: ignore[attr-defined]
        return trainer


def default_precision(device: torch.device, *, is_sharded: bool = False) -> str:
    if has_fast_bf16(device):
        return "bf16-mixed"
    # Lightning's FSDP2 has no loss scaling.
    return "16-mixed" if device.type == "cuda" and not is_sharded else "32-true"


def _construct(options: Mapping[str, Any], num_ranks: int = 1) -> Trainer:
    strategy = options.get("strategy", "auto")
    if strategy == "fsdp":
        strategy = ShardedStrategy(num_ranks)
    # The run has its own progress bar, and its own way to make a quick trial.
    replaced = {"enable_progress_bar": False, "fast_dev_run": False, "strategy": strategy}
    if options.get("accelerator", "auto") == "auto":
        replaced["accelerator"] = pick_device("auto").type  # Lightning's own choice on a Mac is another.
    try:
        return Trainer(**{"enable_model_summary": False, "logger": False, **options, **replaced})
    except (MisconfigurationException, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"A trainer setting is not valid: {first_line(error)}.") from None


@contextmanager
def lightning_session() -> Iterator[None]:
    """Surrounds a run: hides Lightning's chatter, explains its failures, and undoes what it sets globally."""
    is_child = os.environ.get(_LAUNCHER_VARIABLE) == str(os.getppid()) and "LOCAL_RANK" in os.environ
    if is_child:
        end_with_parent()
    was_distributed = distributed.is_available() and distributed.is_initialized()
    unset = [name for name in _LAUNCH_VARIABLES if name not in os.environ]
    os.environ[_LAUNCHER_VARIABLE] = str(os.getpid())
    try:
        with _quiet(), restoring_fp32_precision(), without_cudnn_attention:
            yield
        if distributed.is_available() and distributed.is_initialized() and not was_distributed:
            distributed.destroy_process_group()  # A later run would wait for ranks that have left.
    except StoppedBySignal as stop:
        if is_child:  # Lightning answers any other code by killing the first rank, which speaks for the job.
            raise SystemExit(0) from None
        raise (
            KeyboardInterrupt() if stop.number == signal.SIGINT else SystemExit(128 + stop.number)
        ) from None
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    except MisconfigurationException as error:
        raise InputError(f"A trainer setting is not valid: {first_line(error)}.") from None
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise InputError(
                "The device ran out of memory. Set model.activation_checkpointing=true. Or, in a new folder, "
                "halve data.batch_duration and double trainer.accumulate_grad_batches."
            ) from None
        if "Duplicate GPU detected" in str(error):
            raise InputError("Two ranks have the same GPU. Start one rank for each GPU.") from None
        if "gloo" in str(error) and any(sign in str(error) for sign in _LOST_PEER):
            raise InputError(
                "Another rank has died. The same command continues from the checkpoint."
            ) from None
        raise
    finally:
        for name in unset:
            os.environ.pop(name, None)


@contextmanager
def _quiet() -> Iterator[None]:
    levels = {name: logging.getLogger(name).level for name in _LOG_LEVELS}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            for message in _ANSWERED_WARNINGS:
                warnings.filterwarnings("ignore", message)
            for name in levels:
                logging.getLogger(name).setLevel(_LOG_LEVELS[name])
            yield
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
