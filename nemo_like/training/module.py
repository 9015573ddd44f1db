"""`SpeechModule`, the LightningModule that trains a model and validates it by decoding.

It holds Lightning's hooks. What they do is in `objective.py` (the loss), `optim.py` (the optimiser and its
rate), `validation.py`, `lora.py` (adapters and freezing) and `parallelize.py`.
"""

import functools
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from lightning import LightningModule
from omegaconf import OmegaConf
from torch import Tensor

from nemo_like.api import load
from nemo_like.data.dataset import PromptedAudioToTextMiniBatch
from nemo_like.devices import without_cudnn_attention
from nemo_like.errors import InputError
from nemo_like.formats import native
from nemo_like.model import Model
from nemo_like.nn.cpu.training import optimize_for_cpu_training
from nemo_like.training import parallelize, ranks
from nemo_like.training.config import SchedulerSettings, from_module_keywords, to_module_keywords
from nemo_like.training.corpora import Subset
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.lora import LoraTraining, frozen, hold_frozen_statistics, names_to_freeze
from nemo_like.training.objective import (
    GradientNormalizer,
    Objective,
    StepResult,
    dropout_set_to,
    why_rows_are_too_long,
)
from nemo_like.training.optim import MakeOptimizer, MakeScheduler, Optimization, default_lr
from nemo_like.training.placement import model_on
from nemo_like.training.validation import (
    Validation,
    Validator,
    candidate_windows,
    logged_figures,
    merit,
    transcribe_batch,
)


def _wrapped(training_step: Callable[..., Any]) -> Callable[..., Any]:
    """Puts `_run_step` around a `training_step`. A call through `super()` is not wrapped a second time."""

    @functools.wraps(training_step)
    def step(self: "SpeechModule", batch: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._is_in_step or not self.automatic_optimization:
            return training_step(self, batch, *arguments, **keywords)
        self._is_in_step = True
        try:
            return self._run_step(batch, lambda: training_step(self, batch, *arguments, **keywords))
        finally:
            self._is_in_step = False

    return step


class SpeechModule(LightningModule):
    """Trains `model` in place. Logs `train_loss`, `lr`, `grad_norm`, `val_loss`, `val_wer` and `val_cer`.

    `optimizer` is a class or a partial, and `scheduler` a name, a class or a partial. The other keywords are
    settings of docs/settings.md, without their section: `lr`, `window`, `freeze`, `lora={"rank": 16}`, ...

    A subclass's `training_step` returns its mean loss over the batch's targets. The replay's is added to it,
    and the batches of a step count by their targets.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.training_step.__code__ is not SpeechModule.training_step.__code__:
            cls.training_step = _wrapped(cls.training_step)  # type: ignore[method-assign]

    def __init__(
        self,
        model: Model,
        *,
        optimizer: MakeOptimizer = torch.optim.AdamW,
        scheduler: str | MakeScheduler = SchedulerSettings.name,
        **settings: Any,
    ) -> None:
        super().__init__()
        options, optim, validation = sections = from_module_keywords(settings)
        # Only plain values, so that a checkpoint loads without running anything.
        plain = to_module_keywords(*sections) | (
            {"scheduler": scheduler} if isinstance(scheduler, str) else {}
        )
        self.save_hyperparameters(OmegaConf.to_object(OmegaConf.create(plain)))

        self.model, self._options = model, options
        self.objective = Objective(model, options)
        self.window, self.metric = self.objective.window, validation.metric
        self._decode_windows = candidate_windows(model, options)
        self._validator = Validator(self.objective, validation)
        # What is decoded with. For the time of a validation, it may be a copy on the device.
        self._decoded = model

        optimize_for_cpu_training(model.network)
        self.lora = LoraTraining(model, options.lora, options.freeze) if options.lora.rank else None
        # What is trained: the model's own network, or a copy of it that has adapters or is sharded.
        self.network = self.lora.network if self.lora else model.network
        self._frozen = names_to_freeze(self.network, () if self.lora else options.freeze)
        self.num_trained_parameters = sum(
            p.numel()
            for name, p in self.network.named_parameters()
            if p.requires_grad and name not in self._frozen
        )
        if self.lora:
            self.strict_loading = False  # Its checkpoints hold only what is trained.
        self.activation_checkpointing = options.activation_checkpointing

        self.lr = default_lr(model, has_lora=bool(self.lora)) if optim.lr is None else optim.lr
        self.optimization = Optimization(
            optimizer, scheduler, optim, self._progress, is_new_model=model.origin is None
        )
        self.has_fixed_length = self.optimization.has_fixed_length
        self._normalizer = GradientNormalizer()

        self.last_step = StepResult()
        self.last_validation: Validation | None = None
        self._is_trained = self._is_in_step = False
        # It undoes what training has changed in the caller's network, apart from the weights.
        self._restore = ExitStack()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **settings: Any) -> Self:
        """A checkpoint holds its model. Any adapters come merged into it."""
        with warnings.catch_warnings():
            if "model" not in settings:
                settings["model"] = load(checkpoint_path, device="cpu")
                if native.base_of_checkpoint(Path(checkpoint_path).expanduser()):
                    settings |= {"lora": None, "strict": False}
                    warnings.filterwarnings("ignore", "Found keys that are")
            return super().load_from_checkpoint(checkpoint_path, *arguments, **settings)

    def forward(self, batch: PromptedAudioToTextMiniBatch) -> Tensor:
        """The logits (rows, time, vocabulary) of the targets in `batch.get_decoder_inputs_outputs()`."""
        return self.objective.logits(self.network, batch)

    def target_mask(self, batch: PromptedAudioToTextMiniBatch) -> Tensor:
        """Which of those targets (rows, time) are trained on: not the prompt, and not the padding."""
        return self.objective.is_target(batch)[:, 1:]

    def made_up_loss(
        self, num_rows: int, num_samples: int, num_tokens: int, num_soft_targets: int = 0
    ) -> Tensor:
        """The loss of a silent batch of this `BatchShape`. It leaves no trace in the network."""
        return self.objective.dummy_loss(self.network, num_rows, num_samples, num_tokens, num_soft_targets)

    @property
    def _data(self) -> SpeechDataModule | None:
        """None with a loader of the caller's own."""
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, SpeechDataModule) else None

    @property
    def _feeds_loggers(self) -> bool | None:
        """False in a run, whose ThroughputMonitor gives the loggers these figures. Otherwise the default."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return False if any(hasattr(callback, "logs_module_figures") for callback in callbacks) else None

    def _progress(self) -> tuple[float, float] | None:
        """The steps done and in all, where the data counts them. They then do not depend on the ranks."""
        if self._data is None or (total := self._data.total_steps) is None:
            return None
        return self._data.sampler.state.step, total

    # Setting up.

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.train()  # Lightning leaves a module in the mode that it finds, and `load` gives eval.
            self._restore.enter_context(without_cudnn_attention)
            self._restore.enter_context(frozen(self.network, self._frozen))
            self._restore.enter_context(dropout_set_to(self.network, self._options.dropout))
            self.optimization.setup(self.trainer)

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            self.network = parallelize.sharded(self.network, self.device_mesh["data_parallel"])
        elif self.lora:
            self.lora.cast_frozen(self.trainer.precision, self.trainer.strategy.root_device)
        self.set_activation_checkpointing(self.activation_checkpointing)

    def set_activation_checkpointing(self, is_on: bool) -> None:
        self.activation_checkpointing = is_on
        if self._options.compile:
            parallelize.compile_layers(self.network, checkpointing=is_on)
        else:
            parallelize.set_activation_checkpointing(self.network, is_on)

    def configure_optimizers(self) -> Any:
        return self.optimization.configure(self.parameters(), self.lr, self.trainer, self._data)

    def teardown(self, stage: str) -> None:
        parallelize.set_activation_checkpointing(self.network, False)
        self._restore.close()

    # Training.

    def on_train_start(self) -> None:
        self._is_trained = True
        if self.model.window not in self._decode_windows:
            self.model.window = self._decode_windows[0]
        if self._data is not None:
            self.model.allow_tokens_of(self._data.answers())
            self.model.prompt.follow_training(map(json.loads, self._data.train_corpus.stats.prompts))
        self.optimization.reset_lr(self.lr, self.trainer)

    def on_train_epoch_start(self) -> None:
        self.optimization.estimate_length(self.trainer)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.lora:
            self.lora.unmerge()

    @_wrapped
    def training_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> Tensor:
        return self.objective.training_loss(self.network, batch)

    def _run_step(self, batch: Any, training_step: Callable[[], Any]) -> Any:
        """All of a step but its own loss. `batch` may be of the caller's own kind."""
        self._normalizer.begin_batch(self.network)
        output = None
        if not isinstance(batch, PromptedAudioToTextMiniBatch):
            output = training_step()
        elif len(batch.audio):
            self._begin_batch(batch)
            output = training_step()
        mean = output["loss"] if isinstance(output, Mapping) else output
        has_replay = self._data is not None and bool(self._data.replay)
        summed, num_targets = self.objective.batch_loss(self, batch, mean, has_replay=has_replay)
        loss = self._normalizer.add_batch(self.trainer, summed, num_targets, getattr(batch, "cuts", None))
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def _begin_batch(self, batch: PromptedAudioToTextMiniBatch) -> None:
        for index, reason in enumerate(why_rows_are_too_long(self.model, batch)):
            if reason is not None:
                raise InputError(f"Row {index + 1} of a batch in step {self.global_step + 1}: {reason}")
        hold_frozen_statistics(self.network)
        if batch.seed is not None:
            torch.manual_seed(batch.seed)
        # The text of a stream, or of the caller's own loader, is known only as it comes.
        if batch.seed is None or (self._data is not None and self._data.is_sequential):
            rows = zip(
                batch.prompted_transcript, batch.prompt_lens, batch.prompted_transcript_lens, strict=True
            )
            self.model.allow_tokens_of(tokens[start:end].tolist() for tokens, start, end in rows)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.automatic_optimization:
            return
        clips_values = self.trainer.gradient_clip_algorithm == "value"
        max_norm = None if clips_values else self.trainer.gradient_clip_val
        self.last_step = step = self._normalizer.finish_step(self.trainer, optimizer, max_norm)
        if step.loss is not None and step.grad_norm is not None:
            self.log("train_loss", step.loss, prog_bar=True, batch_size=1, logger=self._feeds_loggers)
            figures = {"lr": step.lr, "grad_norm": step.grad_norm}
            self.log_dict(figures, batch_size=1, logger=self._feeds_loggers)
            # Lightning's own step count starts at 0, and would differ from that of checkpoints and reports.
            self.log("step", self.global_step + 1.0, batch_size=1)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Clipping by norm is done above. Lightning's mixed-precision plugin refuses a fused optimiser.
        if gradient_clip_val and gradient_clip_algorithm == "value" and self.last_step.grad_norm is not None:
            torch.nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val, foreach=False)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if self.last_step.num_targets:  # A step with no rows does not count.
            self.optimization.after_step(scheduler)

    def on_train_end(self) -> None:
        self._update_model()

    def _update_model(self) -> None:
        """Gives the model what a copy of its network has learnt."""
        if self.lora:
            self.lora.update(self.network)
        elif parallelize.is_sharded(self.network):
            parallelize.copy_weights(self.network, self.model.network)

    # Validation, testing and prediction.

    def on_validation_epoch_start(self) -> None:
        self._start_decoding(self._decode_windows if self._is_trained else [self.model.window])

    def validation_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> None:
        self._validator.add(self._decoded, batch)

    def on_validation_epoch_end(self) -> None:
        self.last_validation = self._finish_decoding(self._data.corpora.val if self._data else None)
        scores = self.last_validation.scores
        self.model.window = scores["window"]
        self.log_dict(logged_figures(scores), prog_bar=True, logger=self._feeds_loggers)
        self.log("step", float(self.global_step))
        self.optimization.after_validation(self.trainer, merit(scores, self.metric))

    def on_test_epoch_start(self) -> None:
        self._start_decoding([self.model.window])

    def test_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> None:
        self._validator.add(self._decoded, batch)

    def on_test_epoch_end(self) -> None:
        scores = self._finish_decoding(self._data.corpora.test if self._data else None).scores
        self.log_dict(logged_figures(scores, "test"))

    def on_predict_epoch_start(self) -> None:
        self._start_decoding([])

    def predict_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> list[dict[str, Any]]:
        """A result for each of `batch.cuts`."""
        return [
            {"where": clip.where, "pred_text": one.text, "language": one.language, "truncated": one.truncated}
            for clip, one in transcribe_batch(self._decoded, batch, self.model.window)
        ]

    def on_predict_epoch_end(self) -> None:
        self._decoded = self.model

    def _start_decoding(self, windows: Sequence[str]) -> None:
        self._validator.start(windows)
        self._sync_suppressed_tokens()
        self._decoded = self.decoding_model()

    def decoding_model(self) -> Model:
        """What has been learnt so far, on the device. Every rank must call it."""
        self._update_model()
        if self.lora:
            return self.lora.adapted(self.model, self.lora.latest, self.device)
        return model_on(self.device, self.model)

    def _finish_decoding(self, subset: Subset | None) -> Validation:
        self._decoded = self.model
        return self._validator.finish(self.trainer, subset)

    def _sync_suppressed_tokens(self) -> None:
        """Of a stream, each rank has met only the text of its own shards."""
        if self._data is not None and self._data.is_sequential:
            for tokens in (self.model.suppressed_tokens, self.model.suppressed_first_tokens):
                everywhere = set(tokens).intersection(*ranks.gather(self.trainer, tokens))
                tokens[:] = [token for token in tokens if token in everywhere]

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._sync_suppressed_tokens()
        adapter = self.lora.adapter(self.network) if self.lora else None
        checkpoint[native.CHECKPOINT_KEY] = native.checkpoint_entry(self.model, adapter)
        if self.lora:
            trained, weights = self._trained_names(), checkpoint["state_dict"]
            checkpoint["state_dict"] = {name: tensor for name, tensor in weights.items() if name in trained}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.lora and checkpoint["state_dict"].keys() != self._trained_names():
            raise InputError(
                "The checkpoint has other adapters than this module. Give it the same lora and freeze."
            )
        native.restore_decoding(self.model, checkpoint[native.CHECKPOINT_KEY])
        self._is_trained = True
        self.optimization.adapt_states(checkpoint.get("optimizer_states", []))

    def _trained_names(self) -> set[str]:
        return {name for name, parameter in self.named_parameters() if parameter.requires_grad}
