"""What stopping and resuming on any number of ranks needs from Lightning beyond its public interface.

No other file relies on the Trainer's internals. tests/training/test_resume.py fails if these ones change.
"""

from typing import Any

from lightning import Callback, LightningModule, Trainer

# A checkpoint has the state of `ValidationSchedule` and `Stopping` under this key.
STATE_KEY = "Steering"


class ResumeOnAnyRanks(Callback):
    """Replaces a checkpoint's loop state with that of the start of an epoch, as Lightning loads it.

    Lightning counts one rank's batches, and takes the end of a step from that count. It is wrong on other
    ranks or with another accumulation, and there is no hook to reset it. The sampler knows what is left of
    the epoch, so Lightning need keep only the step and the epoch.
    """

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        checkpoint["loops"]["fit_loop"] = start_of_epoch(
            trainer,
            step=checkpoint["global_step"],
            epoch=checkpoint["SpeechDataModule"]["mark"]["epoch"],
            validates_first=checkpoint["callbacks"][STATE_KEY]["owes_validation"],
        )


def start_of_epoch(trainer: Trainer, *, step: int, epoch: int, validates_first: bool) -> dict[str, Any]:
    """The loop state of `trainer`, which has not run yet, moved on to this step and epoch."""
    state = trainer.fit_loop.state_dict()
    # `global_step` is read from the first, or with manual optimisation from the second.
    automatic = state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"]
    manual = state["epoch_loop.manual_optimization.optim_step_progress"]["total"]
    for counts in (automatic, manual):
        counts.update(dict.fromkeys(counts, step))
    for counts in state["epoch_progress"].values():
        counts.update(dict.fromkeys(counts, epoch))
    # Loggers and their callbacks count by this one. Lightning adds one after a validation that comes first.
    state["epoch_loop.state_dict"]["_batches_that_stepped"] = step - validates_first
    if validates_first:
        # Lightning validates only after a batch, unless it finds an epoch and a validation both begun.
        for counts in state["epoch_progress"].values():
            counts["ready"] += 1
        state["epoch_loop.val_loop.batch_progress"]["total"].update(ready=1, started=1)
    return state


def allow_stopping(trainer: Trainer) -> None:
    """Lifts `min_steps`, which has no setter. Until then, `should_stop` cannot end a step halfway."""
    trainer.fit_loop.epoch_loop.min_steps = None


def disable_signal_handlers(trainer: Trainer) -> None:
    """Lightning has no argument for it. Its handlers would take a signal that comes before the first step.

    They talk to the other ranks from inside the signal, which hangs, and they exit with 0 as if all was well.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
