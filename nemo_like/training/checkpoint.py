"""A run's last two checkpoints: written whole or not at all, and checked before they are trusted."""

import dataclasses
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from nemo_like.errors import InputError, first_line
from nemo_like.files import require_version, staged_file, staged_folder
from nemo_like.formats import native, peft
from nemo_like.formats.hf import ADAPTER_FILE
from nemo_like.formats.load import load_model
from nemo_like.logging import is_first_process, notice, warn
from nemo_like.model import Adapter, Model
from nemo_like.text.metrics import Utterance, score
from nemo_like.training.module import SpeechModule
from nemo_like.training.validation import Validation, merit


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(child)


def is_finite(content: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in _tensors(content) if tensor.is_floating_point())


def _read_whole(path: Path) -> dict[str, Any]:
    # torch.load does not look at the checksums, so it would take flipped bits for weights.
    with zipfile.ZipFile(path) as archive:
        if (member := archive.testzip()) is not None:
            raise ValueError(f"{member} fails its checksum")
    return torch.load(path, map_location="cpu", weights_only=True)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages a checkpoint in the temporary folder, so its move can be a copy that a kill tears."""

    def __init__(self, folder: Path) -> None:
        self.last, self.previous = folder / "last.ckpt", folder / "previous.ckpt"
        self._is_last_damaged = False
        self._loaded: dict[str, Any] | None = None

    def exist(self) -> bool:
        return self.last.exists() or self.previous.exists()

    def read_newest(self) -> dict[str, Any] | None:
        """The Trainer is then handed this very object, so the file is read once."""
        for path in filter(Path.exists, (self.last, self.previous)):
            try:
                self._loaded = _read_whole(path)
                entry = self._loaded[native.CHECKPOINT_KEY]
            except (MemoryError, PermissionError):
                raise
            except Exception as error:  # Damage can make the readers raise anything.
                self._is_last_damaged = True
                if path == self.previous or not self.previous.exists():
                    raise InputError(
                        f"{path} is damaged ({first_line(error)}), and the run has no whole checkpoint. "
                        f"Restore one, or set out to a new folder."
                    ) from None
                if is_first_process():
                    warn(f"{path} is damaged ({first_line(error)}). Continuing from {self.previous}.")
                continue
            require_version(entry, native.CHECKPOINT_VERSION, path)
            return self._loaded
        return None

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        loaded, self._loaded = self._loaded, None
        assert loaded is not None
        return loaded

    def _keep_last_as_previous(self) -> None:
        link = self.previous.with_name(".previous.partial")
        try:
            # With a link, last.ckpt is never missing.
            os.link(self.last, link)
            link.replace(self.previous)
        except OSError:
            self.last.replace(self.previous)
        finally:
            with suppress(OSError):
                link.unlink()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if not is_finite(checkpoint):
            raise InputError(
                f"The weights are not finite at step {checkpoint['global_step']}, so they were not saved. "
                "Start again with a lower optim.lr."
            )
        with staged_file(self.last) as staging:
            with staging.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            if self.last.exists() and not self._is_last_damaged:
                self._keep_last_as_previous()
        self._is_last_damaged = False


def _describe(scores: dict[str, Any], is_taught: bool) -> str:
    label = f"Step {scores['step']}" if scores["step"] else "Starting model"
    if is_taught:
        return f"{label}: {scores['wer']:.2f}% of the words differ from the teacher's"
    others = [
        f"{wer:.2f}% with {name}" for name, wer in scores["wer_by_window"].items() if name != scores["window"]
    ]
    window = f" with the {scores['window']} window ({others[0]})" if others else ""
    loss = "" if scores["loss"] is None else f", loss {scores['loss']:.3f}"
    sources = ", ".join(f"{name} {own['wer']:.2f}%" for name, own in scores.get("sources", {}).items())
    by_source = f"; WER on {sources}" if sources else ""
    return f"{label}: validation WER {scores['wer']:.2f}%{window}, CER {scores['cer']:.2f}%{loss}{by_source}"


def save(model: Model, folder: Path, adapter: Adapter | None = None) -> None:
    """The whole model, or only the `adapter` that made it."""
    with staged_folder(folder) as staging:
        native.write_folder(model, staging) if adapter is None else peft.write_folder(adapter, model, staging)


class BestModelCheckpoint(Callback):
    """The starting model competes too, unless it is the teacher, so the one kept is never worse than it."""

    def __init__(
        self,
        folder: Any,
        metric: str,
        count: int,
        before_writing: Callable[[], None],
        *,
        is_taught: bool,
        normalizer: str,
    ) -> None:
        self._is_taught, self._normalizer = is_taught, normalizer
        self._folder, self._metric, self._count, self._before_writing = folder, metric, count, before_writing
        self.first: Validation | None = None
        self.best: Validation | None = None
        self.history: list[dict[str, Any]] = []

    @property
    def state_key(self) -> str:
        return "KeepBest"  # As released checkpoints have it.

    def _ranked_steps(self, history: Sequence[dict[str, Any]]) -> list[int]:
        # A tie goes to the later model, which has learnt more of what the metric does not see.
        ranked = sorted(history, key=lambda scores: (merit(scores, self._metric), -scores["step"]))
        return [scores["step"] for scores in ranked if scores["step"]]

    def kept_steps(self) -> list[int]:
        """Those whose models are on disk, the best first."""
        return [step for step in self._ranked_steps(self.history)[: self._count] if self.path(step).exists()]

    def path(self, step: int) -> Path:
        return self._folder.runners_up / f"step-{step}"

    def load(self, step: int, starting_model: Model) -> Model:
        if (self.path(step) / ADAPTER_FILE).exists():  # The base may have moved since this was written.
            return load_model(str(starting_model.origin), adapter=self.path(step))
        return dataclasses.replace(
            native.load_folder(self.path(step)), attachments=starting_model.attachments
        )

    @property
    def num_without_gain(self) -> int:
        """The validations since the last one that was better than all before it."""
        merits = [merit(scores, self._metric) for scores in self.history[self._is_taught :]]
        return len(merits) - 1 - merits.index(min(merits))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, SpeechModule) and pl_module.last_validation is not None
        result, model, metric = pl_module.last_validation, pl_module.model, self._metric
        if not is_finite(model.network.state_dict()):
            step = trainer.global_step
            raise InputError(f"The weights are not finite at step {step}. Start again with a lower optim.lr.")
        self.history.append(result.scores)
        self.first = self.first or result
        rival = None if self.best is None or (self._is_taught and not self.best.scores["step"]) else self.best
        is_best = rival is None or merit(result.scores, metric) <= merit(rival.scores, metric)
        self.best = result if is_best else self.best
        if trainer.is_global_zero:
            self._before_writing()
            if (step := result.scores["step"]) in self._ranked_steps(self.history)[: self._count]:
                # Attachments can be gigabytes, so only the best model has them.
                adapter = None if pl_module.lora is None else pl_module.lora.merged
                save(dataclasses.replace(model, attachments={}), self.path(step), adapter)
            if is_best and not (self._is_taught and result is self.first):
                save(model, self._folder.model)
        notice(
            _describe(result.scores, self._is_taught)
            + ("; best so far" if is_best and result is not self.first else "")
        )

    def prune(self) -> None:
        """Only after a checkpoint, and sparing the best of the one before: either may be resumed from."""
        kept = self._ranked_steps(self.history)[: self._count] + self._ranked_steps(self.history[:-1])[:1]
        for path in set(self._folder.runners_up.glob("step-*")) - set(map(self.path, kept)):
            shutil.rmtree(path, ignore_errors=True)

    def restore(self, starting_model: Model) -> None:
        """A killed run may have saved a best model that its checkpoint knows nothing of."""
        assert self.best is not None
        if not (step := self.best.scores["step"]):
            if not self._is_taught:
                save(starting_model, self._folder.model)
        elif self.path(step).exists():  # They may have been deleted, to save space.
            save(self.load(step, starting_model), self._folder.model)

    def average(self, starting_model: Model) -> tuple[Model, list[int]]:
        """Saves the mean of the models kept, and returns it with their steps."""
        steps = self.kept_steps()
        model = native.load_folder(self._folder.model)
        weights = model.network.state_dict()
        for count, step in enumerate(steps, start=1):
            other = self.load(step, starting_model)
            for name, tensor in other.network.state_dict().items():
                if tensor.is_floating_point():
                    weights[name] = weights[name].lerp(tensor, 1 / count)
            if count == 1:  # The best may be the starting model, which decodes in another way.
                model = dataclasses.replace(other, attachments=model.attachments)
        model.network.load_state_dict(weights, assign=True)
        save(model, self._folder.average)
        return model, sorted(steps)

    def state_dict(self) -> dict[str, Any]:
        kept = {"first": self.first, "best": self.best}
        return {"history": self.history} | {name: v and dataclasses.asdict(v) for name, v in kept.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.first, self.best = self._rescored(state_dict["first"]), self._rescored(state_dict["best"])
        fresh = {kept.scores["step"]: kept.scores for kept in (self.first, self.best)}
        self.history = [fresh.get(scores["step"], scores) for scores in state_dict["history"]]

    def _rescored(self, stored: dict[str, Any]) -> Validation:
        """Later validations are compared with these, so the same scorer must have given both."""
        utterances = [Utterance(**fields) for fields in stored["utterances"]]
        scores = score(utterances, self._normalizer, always_raw=self._metric == "raw_wer")
        return Validation(stored["scores"] | scores, utterances)
