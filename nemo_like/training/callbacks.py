"""What a run adds to Lightning's loop: the best model, the last checkpoint, and progress."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from nemo_like.audio import SAMPLE_RATE
from nemo_like.files import staged_file
from nemo_like.formats import native
from nemo_like.progress import Progress, notice
from nemo_like.text.scoring import Utterance
from nemo_like.training.module import SpeechModule
from nemo_like.training.validation import Validation


def _speech(module: LightningModule) -> SpeechModule:
    assert isinstance(module, SpeechModule)
    return module


class KeepBest(Callback):
    """The starting model competes too, so the one kept is never worse on validation than it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.first: Validation | None = None
        self.best: Validation | None = None
        self.history: list[dict[str, Any]] = []

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = _speech(pl_module)
        result = module.last_validation
        if trainer.sanity_checking or result is None:
            return
        self.history.append(result.scores)
        self.first = self.first or result
        # A tie goes to the later model, which has learnt more of what the metric does not see.
        is_best = self.best is None or result.scores[module.metric] <= self.best.scores[module.metric]
        if is_best:
            self.best = result
            if trainer.is_global_zero:
                native.save_folder(module.model, self._folder)
        notice(_describe(result.scores) + ("; best so far" if is_best and result is not self.first else ""))

    def state_dict(self) -> dict[str, Any]:
        kept = {"first": self.first, "best": self.best}
        return {"history": self.history} | {name: v and dataclasses.asdict(v) for name, v in kept.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]
        self.first, self.best = (
            Validation(stored["scores"], [Utterance(**fields) for fields in stored["utterances"]])
            for stored in (state_dict["first"], state_dict["best"])
        )


def _describe(scores: dict[str, Any]) -> str:
    label = f"Step {scores['step']}" if scores["step"] else "Starting model"
    others = [
        f"{wer:.2f}% with {name}" for name, wer in scores["wer_by_window"].items() if name != scores["window"]
    ]
    window = f" with the {scores['window']} window ({others[0]})" if others else ""
    loss = "" if scores["loss"] is None else f", loss {scores['loss']:.3f}"
    return f"{label}: validation WER {scores['wer']:.2f}%{window}, CER {scores['cer']:.2f}%{loss}"


class KeepLast(Callback):
    """Saves after each validation, every `every_n_steps`, and at the end. It must follow KeepBest."""

    def __init__(self, path: Path, every_n_steps: int | None) -> None:
        self._path, self._every_n_steps = path, every_n_steps
        self._saved_step = self._seen_step = 0

    def _save(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self._path, weights_only=False)
        self._saved_step = trainer.global_step

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step = self._seen_step = trainer.global_step
        self._is_between_steps = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # A checkpoint holds no gradients, so one taken while they accumulate could not be resumed.
        self._is_between_steps = trainer.global_step > self._seen_step
        self._seen_step = trainer.global_step
        if self._is_between_steps and self._every_n_steps and trainer.global_step % self._every_n_steps == 0:
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self._is_between_steps:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step > self._saved_step:
            self._save(trainer)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages a checkpoint in the temporary folder, so its move can be a copy that a kill tears."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with staged_file(Path(path)) as staging, staging.open("wb") as file:
            torch.save(checkpoint, file)


class ShowProgress(Callback):
    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._validating: Progress | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._total = int(trainer.estimated_stepping_batches)
        self._first_step = self._step = trainer.global_step
        self._progress = Progress("Training", self._total, done=self._step)
        self._loss = math.nan
        self._audio_seconds = self._busy_seconds = 0.0
        self._since = time.monotonic()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating = Progress("Validating", int(np.sum(trainer.num_val_batches)))

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._validating is not None:
            self._validating.advance()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._validating is not None:
            self._validating.close()
        self._since = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        now = time.monotonic()
        self._busy_seconds, self._since = self._busy_seconds + now - self._since, now
        # The ranks' batches are of a size, so this one's stands for the others'.
        self._audio_seconds += int(batch.audio_lens.sum()) / SAMPLE_RATE * trainer.world_size
        if self._progress is None or trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        loss = _speech(pl_module).step_loss
        self._loss = 0.8 * self._loss + 0.2 * loss if math.isfinite(self._loss) else loss
        self._progress.advance(
            detail=f"loss {self._loss:.3f}  {self._audio_seconds / self._busy_seconds:.0f} s of audio/s",
            always=self._step in (self._first_step + 1, self._total),
        )

    def _close(self, *_: Any, **__: Any) -> None:
        for progress in filter(None, (self._validating, self._progress)):
            progress.close()

    on_train_end = on_exception = _close
