"""What a run saves as it trains: the checkpoints that it resumes from, and its best models."""

import dataclasses
import os
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from nemo_like.devices import is_out_of_memory
from nemo_like.errors import InputError, first_line
from nemo_like.files import require_version, staged_file, staged_folder
from nemo_like.formats import native, peft
from nemo_like.logging import is_first_process, notice, warn
from nemo_like.model import Adapter, Model
from nemo_like.text.metrics import Utterance, score
from nemo_like.training.agreement import AGREEMENT, describe_rate
from nemo_like.training.config import Settings
from nemo_like.training.module import SpeechModule
from nemo_like.training.run_folder import RunFolder
from nemo_like.training.validation import Validation, merit


class AtomicCheckpointIO(TorchCheckpointIO):
    """Keeps a run's last two checkpoints. Each is written whole or not at all, and checked when it is read.

    Lightning's own plugin stages a file in the temporary folder, so its move can be a copy that a kill tears.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._last, self._previous = folder.last_checkpoint, folder.previous_checkpoint
        self._is_last_damaged = False
        self._loaded: dict[str, Any] | None = None

    def read_newest(self) -> dict[str, Any] | None:
        """The newest checkpoint that is whole, or None if the run has none."""
        for path in filter(Path.exists, (self._last, self._previous)):
            try:
                self._loaded = _read_verified(path)
                entry = self._loaded[native.CHECKPOINT_KEY]
            except Exception as error:  # Damage can make the readers raise anything.
                if isinstance(error, PermissionError) or is_out_of_memory(error):
                    raise
                self._is_last_damaged = True
                if path == self._previous or not self._previous.exists():
                    raise InputError(
                        f"{path} is damaged ({first_line(error)}), and the run has no whole checkpoint. "
                        f"Restore one, or set out to a new folder."
                    ) from None
                if is_first_process():
                    warn(f"{path} is damaged ({first_line(error)}). Continuing from {self._previous}.")
                continue
            require_version(entry, native.CHECKPOINT_VERSION, path)
            return self._loaded
        return None

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """Hands the Trainer what `read_newest` found, so that the file is read once."""
        loaded, self._loaded = self._loaded, None
        assert loaded is not None
        return loaded

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not is_finite(checkpoint):
            raise InputError(
                f"The weights are not finite at step {checkpoint['global_step']}, so they were not saved. "
                "Start again with a lower optim.lr."
            )
        with staged_file(self._last) as staging:
            with staging.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            if self._last.exists() and not self._is_last_damaged:
                self._keep_last_as_previous()
        self._is_last_damaged = False

    def _keep_last_as_previous(self) -> None:
        link = self._previous.with_name(".previous.partial")
        try:
            os.link(self._last, link)  # With a link, last.ckpt is never missing.
            link.replace(self._previous)
        except OSError:
            self._last.replace(self._previous)
        finally:
            with suppress(OSError):
                link.unlink()


def _read_verified(path: Path) -> dict[str, Any]:
    # torch.load does not look at the checksums, so it would take flipped bits for weights.
    with zipfile.ZipFile(path) as archive:
        if (member := archive.testzip()) is not None:
            raise ValueError(f"{member} fails its checksum")
    return torch.load(path, map_location="cpu", weights_only=True)


def is_finite(content: Any) -> bool:
    """Whether every tensor is, at any depth of mappings, lists and tuples."""
    if isinstance(content, torch.Tensor):
        return not content.is_floating_point() or bool(content.isfinite().all())
    if isinstance(content, Mapping | list | tuple):
        return all(map(is_finite, content.values() if isinstance(content, Mapping) else content))
    return True


class BestModelCheckpoint(Callback):
    """After each validation, saves the best model so far, and the best few in `checkpoints/best`.

    The starting model competes as step 0, so the model that is kept is never worse than it. A student's does
    not, because it is the teacher, whose text the student is scored against.
    """

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._folder, self._num_kept = folder, settings.checkpoint.keep_best
        self._metric, self._normalizer = settings.validation.metric, settings.validation.normalizer
        self._is_student, self._has_adapters = settings.teacher.labels_train, bool(settings.model.lora.rank)
        # The starting model's validation, the best one, and the scores of them all.
        self.first: Validation | None = None
        self.best: Validation | None = None
        self.history: list[dict[str, Any]] = []

    @property
    def state_key(self) -> str:
        return "KeepBest"  # As stored checkpoints have it.

    @property
    def num_without_gain(self) -> int:
        """The number of validations since the last one that was better than all before it."""
        merits = [merit(scores, self._metric) for scores in self.history[self._is_student :]]
        return len(merits) - 1 - merits.index(min(merits))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, SpeechModule) and pl_module.last_validation is not None
        result, model, step = pl_module.last_validation, pl_module.model, trainer.global_step
        # With adapters, `model` has the starting weights.
        adapter = None if pl_module.lora is None else pl_module.lora.latest
        if not is_finite(model.network.state_dict() if adapter is None else vars(adapter)):
            raise InputError(f"The weights are not finite at step {step}. Start again with a lower optim.lr.")
        self.history.append(result.scores)
        self.first = self.first or result
        if is_best := self._beats_best(result):
            self.best = result
        if trainer.is_global_zero:
            self._folder.lock.require_held()
            if step in self._top_steps(self.history):
                if adapter is None:  # Attachments can be gigabytes, so only the best model has them.
                    save_model(dataclasses.replace(model, attachments={}), self.path(step))
                else:
                    save_adapter(model, self.path(step), adapter)
            if is_best and (step or not self._is_student):
                save_model(model, self._folder.model, adapter if step else None)
        notice(self._describe(result.scores) + ("; best so far" if is_best and step else ""))

    def _beats_best(self, result: Validation) -> bool:
        if self.best is None or (self._is_student and not self.best.scores["step"]):
            return True
        return merit(result.scores, self._metric) <= merit(self.best.scores, self._metric)

    def _top_steps(self, history: Sequence[dict[str, Any]]) -> list[int]:
        # A tie goes to the later model, which has learnt more of what the metric does not see.
        ranked = sorted(history, key=lambda scores: (merit(scores, self._metric), -scores["step"]))
        return [scores["step"] for scores in ranked if scores["step"]][: self._num_kept]

    def _describe(self, scores: dict[str, Any]) -> str:
        label = f"Step {scores['step']}" if scores["step"] else "Starting model"
        if self._is_student:
            return f"{label}: {scores['wer']:.2f}% of the words differ from the teacher's"
        text = f"{label}: {describe_rate(scores, scores.get('measure', 'wer'))}"
        if scores.get("measure") == AGREEMENT:
            return text if scores["loss"] is None else f"{text}, loss {scores['loss']:.3f}"
        for window, wer in scores["wer_by_window"].items():
            if window != scores["window"]:
                text += f" with the {scores['window']} window ({wer:.2f}% with {window})"
        text += f", CER {scores['cer']:.2f}%"
        if scores["loss"] is not None:
            text += f", loss {scores['loss']:.3f}"
        if sources := scores.get("sources"):
            text += "; WER on " + ", ".join(f"{name} {own['wer']:.2f}%" for name, own in sources.items())
        return text

    def path(self, step: int) -> Path:
        return self._folder.best_models / f"step-{step}"

    def kept_steps(self) -> list[int]:
        """The steps whose models are on disk, the best first."""
        return [step for step in self._top_steps(self.history) if self.path(step).exists()]

    def load(self, step: int, starting_model: Model) -> tuple[Model, Adapter | None]:
        """The model of a kept step, or else its adapter and a model with the weights of `starting_model`."""
        assert self.best is not None
        path = self.path(step)
        if self._has_adapters:
            adapter, description = peft.read_adapter(path, starting_model)
            assert description is not None
            return native.decoding_as(description, starting_model), adapter
        if step == self.best.scores["step"] and not path.exists():  # It was deleted, to save space.
            path = self._folder.model
        return dataclasses.replace(native.load_folder(path), attachments=starting_model.attachments), None

    def prune(self) -> None:
        """Deletes the models that are not among the best few. Call it only after a checkpoint is saved."""
        # The run may resume from the checkpoint before, so the best that it knows of is spared too.
        kept = self._top_steps(self.history) + self._top_steps(self.history[:-1])[:1]
        for path in set(self._folder.best_models.glob("step-*")) - set(map(self.path, kept)):
            shutil.rmtree(path, ignore_errors=True)

    def restore(self, starting_model: Model) -> None:
        """Puts back the best model that the checkpoint knows of. A killed run may have saved a later one."""
        assert self.best is not None
        if not (step := self.best.scores["step"]):
            if not self._is_student:
                save_model(starting_model, self._folder.model)
        elif self.path(step).exists():  # The user may have deleted it, to save space.
            model, adapter = self.load(step, starting_model)
            save_model(model, self._folder.model, adapter)

    def state_dict(self) -> dict[str, Any]:
        kept = {"first": self.first, "best": self.best}
        return {"history": self.history} | {name: v and dataclasses.asdict(v) for name, v in kept.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first, self.best = self._rescored(state_dict["first"]), self._rescored(state_dict["best"])
        fresh = {kept.scores["step"]: kept.scores for kept in (self.first, self.best)}
        self.history = [fresh.get(scores["step"], scores) for scores in state_dict["history"]]

    def _rescored(self, stored: dict[str, Any]) -> Validation:
        """Later validations are compared with a stored one, so this release's scorer must give both."""
        utterances = [Utterance(**fields) for fields in stored["utterances"]]
        scores = score(utterances, self._normalizer, always_raw=self._metric == "raw_wer")
        return Validation(stored["scores"] | scores, utterances)


def save_model(model: Model, folder: Path, adapter: Adapter | None = None) -> None:
    """Writes the whole model, with any `adapter` merged into it."""
    with staged_folder(folder) as staging:
        native.write_folder(model, staging, adapter)


def save_adapter(model: Model, folder: Path, adapter: Adapter) -> None:
    """Writes the adapter alone, with the tokenizer of `model` and its way to decode."""
    with staged_folder(folder) as staging:
        peft.write_folder(adapter, model, staging)
