"""SpeechModule: the training step, the optimiser, and validation by decoding."""

import functools
import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from lightning import LightningModule
from omegaconf import OmegaConf
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from nemo_like.api import load
from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.corpus import Corpus
from nemo_like.data.dataset import PromptedAudioToTextMiniBatch
from nemo_like.errors import InputError, require_at_least, require_choice
from nemo_like.formats import native
from nemo_like.model import Model
from nemo_like.nn.dropout import Dropout
from nemo_like.text.normalizers import NORMALIZERS
from nemo_like.training import defaults, optim, parallelize, ranks, validation
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.lora import LoraOptions, LoraTraining, hold_frozen_statistics, set_frozen, to_freeze
from nemo_like.training.objective import (
    GradientNormalizer,
    Objective,
    StepResult,
    require_share,
    why_rows_are_too_long,
)
from nemo_like.training.parallelize import compile_layers, set_activation_checkpointing, steady_statistics

_HALF_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
# Short, since the whole run may be.
_WARMUP_OF_UNKNOWN_LENGTH = 10


def _as_whole_step(training_step: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves a `training_step` only its loss to work out. A call through `super()` is not wrapped again."""

    @functools.wraps(training_step)
    def step(self: "SpeechModule", batch: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._is_in_step or not self.automatic_optimization:
            return training_step(self, batch, *arguments, **keywords)
        self._is_in_step = True
        try:
            return self._whole_step(batch, lambda: training_step(self, batch, *arguments, **keywords))
        finally:
            self._is_in_step = False

    return step


class SpeechModule(LightningModule):
    """Trains `model` in place. Logs `train_loss`, `lr`, `grad_norm`, `val_loss`, `val_wer` and `val_cer`.

    A subclass's `training_step` returns its mean loss over the batch's targets. The replay's is added to it,
    and the batches of a step count by their targets.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.training_step.__code__ is not SpeechModule.training_step.__code__:
            cls.training_step = _as_whole_step(cls.training_step)  # type: ignore[method-assign]

    def __init__(
        self,
        model: Model,
        *,
        lr: float | None = None,
        warmup_steps: int | None = None,
        weight_decay: float = 0.01,
        optimizer: optim.MakeOptimizer = torch.optim.AdamW,
        scheduler: str | optim.MakeScheduler = "linear",
        label_smoothing: float = 0.0,
        dropout: float | None = None,
        window: str = "own",
        decode_window: str = "auto",
        spec_augment: Mapping[str, float] | None = None,
        token_dropout: float = 0.0,
        loss_on_prompt: bool = False,
        activation_checkpointing: bool = False,
        compile: bool = False,
        metric: str = "wer",
        normalizer: str = "auto",
        freeze: Sequence[str] = (),
        lora: Mapping[str, Any] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        # Only plain values, so that a checkpoint loads without running anything.
        del arguments["model"]
        plain = {name: value for name, value in arguments.items() if not callable(value)}
        self.save_hyperparameters(OmegaConf.to_object(OmegaConf.create(plain)))
        if isinstance(scheduler, str):
            require_choice("scheduler.name", scheduler, optim.SCHEDULES)
        require_share("model.dropout", dropout or 0)
        self.has_fixed_length = not isinstance(scheduler, str) and optim.takes_length(scheduler)
        self._optimizer, self._scheduler, self._dropout = optimizer, scheduler, dropout
        require_at_least("optim.lr", lr, 0)
        require_at_least("optim.warmup_steps", warmup_steps, 0)
        require_at_least("optim.weight_decay", weight_decay, 0)
        self.objective = Objective(
            model, window, decode_window, spec_augment or {}, token_dropout, loss_on_prompt, label_smoothing
        )
        is_own, window, windows = window == "own", self.objective.window, model.network.encoder.windows
        require_choice("model.decode_window", decode_window, ("auto", *windows))
        require_choice("validation.metric", metric, validation.METRICS)
        require_choice("validation.normalizer", normalizer, NORMALIZERS)
        self.model = model
        self.lora = None if lora is None else LoraTraining(model, LoraOptions.of(lora), freeze)
        # What is trained: the model's own network, or a copy of it that has adapters or is sharded.
        self.network = model.network if self.lora is None else self.lora.network
        self._frozen = to_freeze(self.network, freeze if lora is None else ())
        self.num_trained_parameters = sum(
            p.numel()
            for name, p in self.network.named_parameters()
            if p.requires_grad and name not in self._frozen
        )
        if lora is not None:
            self.strict_loading = False  # Its checkpoints hold only what is trained.
        self._is_sharded = False
        factor = 1 if lora is None else LoraOptions.RATE_FACTOR
        self.lr = factor * defaults.learning_rate(model.num_parameters) if lr is None else lr
        self.window, self.metric = window, metric
        self.last_validation: validation.Validation | None = None
        self.last_step = StepResult()
        self.warmup_steps = warmup_steps
        # The steps done and in all. A run gives its own, which do not depend on the number of ranks.
        self.progress: Callable[[], tuple[float, float]] | None = None
        self.activation_checkpointing, self._compiles = activation_checkpointing, compile
        self._weight_decay, self._normalizer = weight_decay, normalizer
        undecided = (model.window,) if is_own else windows if window == "fit" else ("full",)
        self._decode_windows = undecided if decode_window == "auto" else (decode_window,)
        self._is_trained = self._is_in_step = self._is_fused = False
        self._total_steps, self._usual_warmup = math.inf, 0
        self._own_dropouts: dict[Dropout, float] = {}
        self._ledger = GradientNormalizer()
        self._tallies: dict[str, validation.Tally] = {}

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **settings: Any) -> Self:
        """A checkpoint holds its model. Any adapters come merged into it, and are no longer apart."""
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

    @property
    def _data(self) -> SpeechDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, SpeechDataModule) else None

    def _update_model(self) -> None:
        """Gives the model what a copy of its network has learnt."""
        if self.lora is not None:
            self.lora.merge(self.network)
        elif self._is_sharded:
            parallelize.copy_weights(self.network, self.model.network)

    def made_up_loss(self, num_rows: int, num_samples: int, num_tokens: int) -> Tensor:
        """The loss of a silent batch of this shape. It leaves no trace in the network."""
        audio = torch.zeros(num_rows, num_samples, device=self.device)
        lengths = torch.full((num_rows,), num_samples, device=self.device)
        tokens = torch.zeros(num_rows, num_tokens, dtype=torch.long, device=self.device)
        hold_frozen_statistics(self.network)
        with steady_statistics(self.network):
            return self.network(audio, lengths, tokens, tokens == 0, self.window, self.objective.augment)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.train()  # Lightning leaves a module in the mode that it finds, and `load` gives eval.
            set_frozen(self.network, self._frozen, True)
            # A fused optimiser unscales fp16 gradients itself, too late for the clipping here.
            scales_loss = getattr(self.trainer.precision_plugin, "scaler", None) is not None
            self._is_fused = self.trainer.strategy.root_device.type in ("cpu", "cuda") and not scales_loss

    def configure_model(self) -> None:
        if self.device_mesh is not None and not self._is_sharded:
            self.network = parallelize.sharded_copy(self.network, self.device_mesh["data_parallel"])
            self._is_sharded = True
        elif self.lora is not None and (dtype := _HALF_TYPES.get(self.trainer.precision)):
            self.lora.halve_frozen(dtype)
        if self._compiles:
            compile_layers(self.network, checkpointing=self.activation_checkpointing)
        else:
            set_activation_checkpointing(self.network, self.activation_checkpointing)

    def teardown(self, stage: str) -> None:
        for layer, share in self._own_dropouts.items():
            layer.p = share
        set_activation_checkpointing(self.network, False)
        set_frozen(self.model.network, self._frozen, False)

    def on_train_start(self) -> None:
        self._is_trained = True
        if self.model.window not in self._decode_windows:
            self.model.window = self._decode_windows[0]
        if self._data is not None:
            self.model.allow_tokens_of(self._data.answers())
            self.model.prompt.follow_training(map(json.loads, self._data.train_corpus.stats.prompts))
        if self._dropout is not None:
            for layer in (one for one in self.network.modules() if isinstance(one, Dropout)):
                self._own_dropouts[layer], layer.p = layer.p, self._dropout
        # The rate in a checkpoint is wrong for a run that is being extended.
        if self.progress is not None and isinstance(self._scheduler, str):
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = self.lr * self._rate_factor(self.global_step)

    def on_train_epoch_start(self) -> None:
        num_epochs = self.trainer.max_epochs or -1
        if math.isinf(self._total_steps) and self.current_epoch and num_epochs > 0:
            self._total_steps = self.global_step / self.current_epoch * num_epochs

    def on_train_end(self) -> None:
        self._update_model()

    @_as_whole_step
    def training_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> Tensor:
        return self.objective.training_loss(self.network, batch)

    def _begin_batch(self, batch: PromptedAudioToTextMiniBatch) -> None:
        for index, reason in enumerate(why_rows_are_too_long(self.model, batch)):
            if reason is not None:
                raise InputError(f"Row {index + 1} of a batch in step {self.global_step + 1}: {reason}")
        hold_frozen_statistics(self.network)
        if batch.seed is not None:
            torch.manual_seed(batch.seed)
        # The text of a stream, or of the caller's own loader, is known only as it comes.
        if batch.seed is None or (self._data is not None and self._data.batching.is_sequential):
            rows = zip(
                batch.prompted_transcript, batch.prompt_lens, batch.prompted_transcript_lens, strict=True
            )
            self.model.allow_tokens_of(tokens[start:end].tolist() for tokens, start, end in rows)

    def _whole_step(self, batch: Any, own_step: Callable[[], Any]) -> Any:
        """`batch` may be of the caller's own kind. It then counts as one target."""
        self._ledger.open(self.network)
        is_ours, output = isinstance(batch, PromptedAudioToTextMiniBatch), None
        if is_ours and len(batch.audio):
            self._begin_batch(batch)
        if not is_ours or len(batch.audio):
            output = own_step()
        if (loss := output["loss"] if isinstance(output, Mapping) else output) is None:
            loss, num_targets = self._filler_loss(), torch.zeros((), device=self.device)
        elif is_ours:
            loss, num_targets = self.objective.with_replay(self.network, batch, loss.float())
        else:
            num_targets = torch.ones((), device=self.device)
        loss = loss.reshape(()) + self._replay_filler(batch)
        loss = self._ledger.enter(self.trainer, loss, num_targets, getattr(batch, "cuts", None))
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def _filler_loss(self) -> Tensor:
        """Other ranks wait for a gradient of every parameter, and for shards at every layer."""
        if self._is_sharded:
            return self.made_up_loss(2, SAMPLE_RATE // 2, 2) * 0
        return torch.stack([p.flatten()[0] * 0 for p in self.parameters() if p.requires_grad]).sum()

    def _replay_filler(self, batch: PromptedAudioToTextMiniBatch) -> Tensor | float:
        """Sharded ranks must all pass through the network a second time, if any does."""
        is_missing = self._data is not None and self._data.replay and getattr(batch, "replayed", None) is None
        return self._filler_loss() if self._is_sharded and is_missing else 0.0

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if not self.automatic_optimization:
            return
        clips_values = self.trainer.gradient_clip_algorithm == "value"
        max_norm = None if clips_values else self.trainer.gradient_clip_val
        may_defer = type(self) is SpeechModule and not clips_values  # A subclass may read the gradient.
        self.last_step = step = self._ledger.close(self.trainer, optimizer, max_norm, may_defer=may_defer)
        if step.loss is not None and step.grad_norm is not None:
            self.log("train_loss", step.loss, prog_bar=True, batch_size=1, logger=self._feeds_loggers)
            figures = {"lr": step.lr, "grad_norm": step.grad_norm}
            self.log_dict(figures, batch_size=1, logger=self._feeds_loggers)
            # Lightning's own step count starts at 0, and would differ from that of checkpoints and reports.
            self.log("step", self.global_step + 1.0, batch_size=1)

    @property
    def _feeds_loggers(self) -> bool | None:
        """False in a run, whose ThroughputMonitor gives the loggers these figures. Otherwise the default."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return False if any(hasattr(callback, "logs_module_figures") for callback in callbacks) else None

    def _rate_factor(self, step: float) -> float:
        step, total = self.progress() if self.progress else (step, self._total_steps)
        warmup = self._usual_warmup if self.warmup_steps is None else self.warmup_steps
        return optim.rate_factor(step, warmup, total, str(self._scheduler))

    def _planned_steps(self) -> float | None:
        """None if that is known only after the first epoch."""
        if self.progress is not None:
            return self.progress()[1]
        trainer = self.trainer
        total, num_epochs = trainer.estimated_stepping_batches, trainer.max_epochs or -1
        total = math.inf if total < 0 else total
        if num_epochs < 0 or math.isfinite(trainer.num_training_batches):
            return total
        if self._data is not None:
            return min(total, self._data.current_feed().steps_in(num_epochs))
        if (num_batches := optim.count_batches(trainer.train_dataloader)) is None:
            return None if math.isinf(total) else total
        if math.isinf(num_batches):
            return total
        return min(total, num_epochs * math.ceil(num_batches / trainer.accumulate_grad_batches))

    def configure_optimizers(self) -> Any:
        optimizer = optim.make_optimizer(
            self._optimizer, self.parameters(), self.lr, self._weight_decay, fused=self._is_fused
        )
        planned = self._planned_steps()
        self._total_steps = math.inf if planned is None else planned
        self._usual_warmup = _WARMUP_OF_UNKNOWN_LENGTH if planned is None else defaults.warmup_steps(planned)
        if isinstance(self._scheduler, str):
            scheduler: LRScheduler = LambdaLR(optimizer, lambda step: self._rate_factor(step))
        else:
            scheduler = optim.make_scheduler(self._scheduler, optimizer, self._total_steps)
        # Lightning wants a monitor for a plateau, though `on_validation_epoch_end` is what steps it.
        config = {"scheduler": scheduler, "interval": "step", "monitor": "lr", "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        # A resumed run may lead with an empty step, which an unbroken one did not have.
        is_due = self.last_step.num_targets and not isinstance(scheduler, ReduceLROnPlateau)
        if is_due and optim.has_steps_left(scheduler):
            scheduler.step()

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # The ledger has clipped by norm. Lightning's mixed-precision plugin refuses a fused optimiser.
        if gradient_clip_val and gradient_clip_algorithm == "value" and self.last_step.grad_norm is not None:
            torch.nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val, foreach=False)

    def _share_allowed_tokens(self) -> None:
        """Each rank has met only the text of its own shards."""
        if self._data is not None and self._data.batching.is_sequential:
            for tokens in (self.model.suppressed_tokens, self.model.suppressed_first_tokens):
                everywhere = set(tokens).intersection(*ranks.gather(self.trainer, tokens))
                tokens[:] = [token for token in tokens if token in everywhere]

    def on_validation_epoch_start(self) -> None:
        self._ready_to_decode(self._decode_windows if self._is_trained else [self.model.window])

    def _ready_to_decode(self, windows: Sequence[str]) -> None:
        self._tallies = {window: validation.Tally() for window in windows}
        self._share_allowed_tokens()
        if self.network is not self.model.network:
            self._update_model()
            self.model.network.eval().to(self.device)

    def validation_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> None:
        for window, tally in self._tallies.items():
            loss, num_targets = self.objective.validation_loss(self.model, batch, window)
            tally.summed_loss, tally.num_targets = tally.summed_loss + loss, tally.num_targets + num_targets
            tally.utterances += validation.decode_batch(self.model, batch, window)
            tally.sources += getattr(batch, "sources", [0] * len(batch.audio))

    def _conclude(self, corpus: Corpus | None) -> validation.Validation:
        if self.network is not self.model.network:
            self.model.network.cpu()
        names = [] if corpus is None else [part.name for part in corpus.index.sources]
        return validation.conclude(
            ranks.gather(self.trainer, self._tallies),
            names,
            step=self.global_step,
            metric=self.metric,
            normalizer=self._normalizer,
        )

    def on_validation_epoch_end(self) -> None:
        self.last_validation = self._conclude(None if self._data is None else self._data.val_corpus)
        scores = self.last_validation.scores
        self.model.window = scores["window"]
        self.log_dict(validation.logged_figures(scores), prog_bar=True, logger=self._feeds_loggers)
        self.log("step", float(self.global_step))
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            for config in self.trainer.lr_scheduler_configs:
                if isinstance(config.scheduler, ReduceLROnPlateau):
                    config.scheduler.step(validation.merit(scores, self.metric))

    def on_test_epoch_start(self) -> None:
        self._ready_to_decode([self.model.window])

    def test_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> None:
        SpeechModule.validation_step(self, batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        scores = self._conclude(None if self._data is None else self._data.test_corpus).scores
        self.log_dict(validation.logged_figures(scores, "test"))

    def on_predict_epoch_start(self) -> None:
        self._ready_to_decode([])

    def predict_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> list[dict[str, Any]]:
        """A result for each of `batch.cuts`."""
        clips, transcripts = validation.transcribe_batch(self.model, batch, self.model.window)
        return [
            {"where": clip.where, "pred_text": one.text, "language": one.language, "truncated": one.truncated}
            for clip, one in zip(clips, transcripts, strict=True)
        ]

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.lora is not None:
            self.lora.unmerge()

    def _trained_names(self) -> set[str]:
        return {name for name, parameter in self.named_parameters() if parameter.requires_grad}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._share_allowed_tokens()
        adapter = None if self.lora is None else self.lora.adapter(self.network)
        checkpoint[native.CHECKPOINT_KEY] = native.checkpoint_entry(self.model, adapter)
        if self.lora is not None:
            trained, weights = self._trained_names(), checkpoint["state_dict"]
            checkpoint["state_dict"] = {name: tensor for name, tensor in weights.items() if name in trained}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.lora is not None and checkpoint["state_dict"].keys() != self._trained_names():
            raise InputError(
                "The checkpoint has other adapters than this module. Give it the same lora and freeze."
            )
        native.restore_decoding(self.model, checkpoint[native.CHECKPOINT_KEY])
        self._is_trained = True
        for group in (g for state in checkpoint.get("optimizer_states", []) for g in state["param_groups"]):
            if optim.is_adam(self._optimizer):
                group["fused"] = self._is_fused or None  # The device or the precision may have changed.
