"""SpeechModule: the training step, the optimiser, and validation by decoding."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.batch import PromptedAudioToTextMiniBatch
from nemo_like.errors import InputError, require_at_least, require_choice
from nemo_like.formats import native
from nemo_like.model import Model
from nemo_like.text.normalizers import NORMALIZERS
from nemo_like.training import defaults, ranks, sharding, validation
from nemo_like.training.adapting import Adapting, LoraOptions
from nemo_like.training.compiling import set_compiling
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.freezing import hold_frozen_statistics, set_frozen, to_freeze
from nemo_like.training.objective import Objective, why_rows_are_too_long
from nemo_like.training.recomputing import set_recomputing, steady_statistics
from nemo_like.training.stepping import StepLedger, StepResult

_HALF_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class SpeechModule(LightningModule):
    """Trains `model` in place. Logs `train_loss`, `lr`, `grad_norm`, `val_loss`, `val_wer` and `val_cer`."""

    def __init__(
        self,
        model: Model,
        *,
        lr: float | None = None,
        warmup_steps: int | None = None,
        weight_decay: float = 0.01,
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
        super().__init__()
        require_at_least("optim.lr", lr, 0)
        require_at_least("optim.warmup_steps", warmup_steps, 0)
        require_at_least("optim.weight_decay", weight_decay, 0)
        self.objective = Objective(
            model, window, decode_window, spec_augment or {}, token_dropout, loss_on_prompt
        )
        is_own, window, windows = window == "own", self.objective.window, model.network.encoder.windows
        require_choice("model.decode_window", decode_window, ("auto", *windows))
        require_choice("validation.metric", metric, validation.METRICS)
        require_choice("validation.normalizer", normalizer, NORMALIZERS)
        self.model = model
        self.adapting = None if lora is None else Adapting(model, LoraOptions.of(lora), freeze)
        # What is trained: the model's own network, or a copy of it that has adapters or is sharded.
        self.network = model.network if self.adapting is None else self.adapting.network
        self._frozen = to_freeze(self.network, freeze if lora is None else ())
        self.num_trained_parameters = sum(
            p.numel()
            for name, p in self.network.named_parameters()
            if p.requires_grad and name not in self._frozen
        )
        self.strict_loading = lora is None  # With adapters, checkpoints hold only what is trained.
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
        self._is_trained = False
        self._ledger = StepLedger()
        self._tallies: dict[str, validation.Tally] = {}

    @property
    def _data(self) -> SpeechDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, SpeechDataModule) else None

    def _update_model(self) -> None:
        """Gives the model what a copy of its network has learnt."""
        if self.adapting is not None:
            self.adapting.merge(self.network)
        elif self._is_sharded:
            sharding.copy_weights(self.network, self.model.network)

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

    def configure_model(self) -> None:
        if self.device_mesh is not None and not self._is_sharded:
            self.network = sharding.sharded_copy(self.network, self.device_mesh["data_parallel"])
            self._is_sharded = True
        elif self.adapting is not None and (dtype := _HALF_TYPES.get(self.trainer.precision)):
            self.adapting.halve_frozen(dtype)
        if self._compiles:
            set_compiling(self.network, recomputing=self.activation_checkpointing)
        else:
            set_recomputing(self.network, self.activation_checkpointing)

    def teardown(self, stage: str) -> None:
        set_recomputing(self.network, False)
        set_frozen(self.model.network, self._frozen, False)

    def on_train_start(self) -> None:
        self._is_trained = True
        if self.model.window not in self._decode_windows:
            self.model.window = self._decode_windows[0]
        if self._data is not None:
            self.model.allow_tokens_of(self._data.answers())
            self.model.prompt.follow_training(map(json.loads, self._data.train_corpus.survey.facts.prompts))
        if self.progress is not None:  # The rate in a checkpoint is wrong for a run that is being extended.
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = self.lr * self._rate_factor(*self.progress())

    def on_train_end(self) -> None:
        self._update_model()

    def training_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> Tensor:
        reasons = why_rows_are_too_long(self.model, batch)
        for index, reason in enumerate(reasons):
            if reason is not None:
                raise InputError(f"Row {index + 1} of batch {batch_idx}: {reason}")
        self._ledger.open(self.network)
        if not reasons:
            return self._filler_loss() + self._replay_filler(batch)
        hold_frozen_statistics(self.network)
        if batch.seed is not None:
            torch.manual_seed(batch.seed)
        # The text of a stream, or of the caller's own loader, is known only as it comes.
        if batch.seed is None or (self._data is not None and self._data.batching.is_sequential):
            rows = zip(
                batch.prompted_transcript, batch.prompt_lens, batch.prompted_transcript_lens, strict=True
            )
            self.model.allow_tokens_of(tokens[start:end].tolist() for tokens, start, end in rows)
        loss, num_targets = self.objective.training_loss(self.network, batch)
        return self._ledger.enter(loss + self._replay_filler(batch), num_targets, batch.cuts)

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
        clips_values = self.trainer.gradient_clip_algorithm == "value"
        max_norm = None if clips_values else self.trainer.gradient_clip_val
        may_defer = type(self) is SpeechModule and not clips_values  # A subclass may read the gradient.
        self.last_step = step = self._ledger.close(self.trainer, optimizer, max_norm, may_defer=may_defer)
        if step.loss is not None and step.grad_norm is not None:
            self.log("train_loss", step.loss, prog_bar=True, batch_size=1)
            # Lightning's own step count starts at 0, and would differ from that of checkpoints and reports.
            logged = {"lr": step.lr, "grad_norm": step.grad_norm, "step": self.global_step + 1.0}
            self.log_dict(logged, batch_size=1)

    def _rate_factor(self, step: float, total: float) -> float:
        warmup = defaults.warmup_steps(total) if self.warmup_steps is None else self.warmup_steps
        return defaults.rate_factor(step, warmup, total)

    def _total_steps(self) -> float:
        """Of the caller's own Trainer."""
        total, num_epochs = self.trainer.estimated_stepping_batches, self.trainer.max_epochs or -1
        total = math.inf if total < 0 else total
        if self._data is not None and self._data.batching.options.tokens_per_epoch and num_epochs > 0:
            return min(total, self._data.current_feed().steps_in(num_epochs))
        return total

    def _is_fused(self) -> bool:
        # A fused optimiser unscales fp16 gradients itself, too late for the rescaling and clipping here.
        scales_loss = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        return self.trainer.strategy.root_device.type in ("cpu", "cuda") and not scales_loss

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": self._weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=self.lr, betas=(0.9, 0.98), eps=1e-6, fused=self._is_fused())
        progress, total = self.progress, self._total_steps() if self.progress is None else math.inf
        schedule = LambdaLR(
            optimizer, lambda step: self._rate_factor(*progress() if progress else (step, total))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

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
        windows = self._decode_windows if self._is_trained else (self.model.window,)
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

    def on_validation_epoch_end(self) -> None:
        if self.network is not self.model.network:
            self.model.network.cpu()
        names = [] if self._data is None else [part.name for part in self._data.val_corpus.collection.parts]
        self.last_validation = validation.conclude(
            ranks.gather(self.trainer, self._tallies),
            names,
            step=self.global_step,
            metric=self.metric,
            normalizer=self._normalizer,
        )
        scores = self.last_validation.scores
        self.model.window = scores["window"]
        self.log_dict(validation.logged_figures(scores), prog_bar=True)
        self.log("step", float(self.global_step))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.adapting is not None:
            self.adapting.unmerge()

    def _trained_names(self) -> set[str]:
        return {name for name, parameter in self.named_parameters() if parameter.requires_grad}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._share_allowed_tokens()
        adapter = None if self.adapting is None else self.adapting.adapter(self.network)
        checkpoint[native.CHECKPOINT_KEY] = native.checkpoint_entry(self.model, adapter)
        if self.adapting is not None:
            trained, weights = self._trained_names(), checkpoint["state_dict"]
            checkpoint["state_dict"] = {name: tensor for name, tensor in weights.items() if name in trained}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.adapting is not None and checkpoint["state_dict"].keys() != self._trained_names():
            raise InputError(
                "The checkpoint has other adapters than this module. Give it the same lora and freeze."
            )
        native.restore_decoding(self.model, checkpoint[native.CHECKPOINT_KEY])
        self._is_trained = True
        for group in (g for state in checkpoint.get("optimizer_states", []) for g in state["param_groups"]):
            group["fused"] = self._is_fused()  # The device or the precision may have changed.
