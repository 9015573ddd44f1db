"""SpeechModule: the loss, the optimiser, and validation by decoding."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.batch import PromptedAudioToTextMiniBatch
from nemo_like.data.screening import why_too_long
from nemo_like.errors import InputError, require_at_least, require_choice
from nemo_like.formats import native
from nemo_like.model import Model
from nemo_like.nn.layers import length_mask
from nemo_like.nn.spec_augment import SpecAugment
from nemo_like.text.normalizers import NORMALIZERS
from nemo_like.training import defaults, validation
from nemo_like.training.datamodule import SpeechDataModule

# A batch's summed loss is divided by this until the step's true count is known, to stay in fp16's range.
_NOMINAL_TARGETS = 256


def _spec_augment(settings: Mapping[str, float]) -> SpecAugment:
    values: dict[str, Any] = dict(settings)
    for name, value in settings.items():
        require_choice("A key of spec_augment", name, vars(SpecAugment()))
        is_count = name.endswith("masks")
        if not (0 <= value <= 100 and value == int(value) if is_count else 0 <= value <= 1):
            allowed = "a whole number from 0 to 100" if is_count else "a share from 0 to 1"
            raise InputError(f"model.spec_augment.{name} cannot be {value}. Give {allowed}.")
        values[name] = int(value) if is_count else value
    return SpecAugment(**values)


class SpeechModule(LightningModule):
    """Trains `model` in place. Logs `train_loss`, `lr`, `val_loss`, `val_wer` and `val_cer`."""

    def __init__(
        self,
        model: Model,
        *,
        lr: float | None = None,
        warmup_steps: int | None = None,
        weight_decay: float = 0.01,
        window: str = "fit",
        decode_window: str = "auto",
        spec_augment: Mapping[str, float] | None = None,
        token_dropout: float = 0.0,
        loss_on_prompt: bool = False,
        metric: str = "wer",
        normalizer: str = "auto",
    ) -> None:
        super().__init__()
        require_at_least("optim.lr", lr, 0)
        require_at_least("optim.warmup_steps", warmup_steps, 0)
        require_at_least("optim.weight_decay", weight_decay, 0)
        if not 0 <= token_dropout < 1:
            raise InputError(
                f"model.token_dropout cannot be {token_dropout}. Give a share from 0 to below 1."
            )
        windows = model.network.encoder.windows
        require_choice("model.window", window, windows)
        require_choice("model.decode_window", decode_window, ("auto", *windows))
        require_choice("validation.metric", metric, validation.METRICS)
        require_choice("validation.normalizer", normalizer, NORMALIZERS)
        self.model = model
        self.network = model.network
        self.lr = defaults.learning_rate(model.num_parameters) if lr is None else lr
        self.window, self.metric = window, metric
        self.last_validation: validation.Validation | None = None
        self.step_loss = math.nan
        self.warmup_steps = warmup_steps
        self._weight_decay, self._normalizer = weight_decay, normalizer
        self._token_dropout, self._loss_on_prompt = token_dropout, loss_on_prompt
        self._augment = _spec_augment(spec_augment or {})
        undecided = windows if window == "fit" else ("full",)
        self._decode_windows = undecided if decode_window == "auto" else (decode_window,)
        self._is_trained = False
        self._step_totals: list[Tensor] = []
        self._tallies: dict[str, validation.Tally] = {}

    def _summed_loss(
        self, batch: PromptedAudioToTextMiniBatch, rows: list[int], window: str
    ) -> tuple[Tensor, Tensor]:
        """The loss summed over the targets of `rows`, and their number."""
        audio_lens, token_lens = batch.audio_lens[rows], batch.prompted_transcript_lens[rows]
        tokens = batch.prompted_transcript[rows, : int(token_lens.max())]
        width = tokens.shape[1]
        is_target = length_mask(token_lens, width)
        if not self._loss_on_prompt:
            is_taught = torch.isin(tokens, tokens.new_tensor(self.model.prompt.taught_tokens))
            is_target &= ~length_mask(batch.prompt_lens[rows], width) | is_taught
        augment, hidden = (self._augment, self._token_dropout) if self.training else (None, 0.0)
        cross = self.network.listen(batch.audio[rows, : int(audio_lens.max())], audio_lens, window, augment)
        return self.network.summed_loss(cross, tokens, is_target, hidden), is_target[:, 1:].sum()

    def _why_too_long(self, batch: PromptedAudioToTextMiniBatch) -> list[str | None]:
        if batch.chunk_cut_index is not None:
            raise InputError("A chunk has no transcript of its own to train on. Set enable_chunking=False.")
        lengths = zip(batch.audio_lens.tolist(), batch.prompted_transcript_lens.tolist(), strict=True)
        return [why_too_long(self.model, samples / SAMPLE_RATE, tokens) for samples, tokens in lengths]

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.train()  # Lightning leaves a module in the mode that it finds, and `load` gives eval.

    def on_train_start(self) -> None:
        self._is_trained = True
        if self.model.window not in self._decode_windows:
            self.model.window = self._decode_windows[0]
        if isinstance(data := getattr(self.trainer, "datamodule", None), SpeechDataModule):
            self.model.allow_tokens_of(data.answers())

    def training_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> Tensor:
        reasons = self._why_too_long(batch)
        for index, reason in enumerate(reasons):
            if reason is not None:
                raise InputError(f"Row {index + 1} of batch {batch_idx}: {reason}")
        if not reasons:
            # Other ranks wait for a gradient of every parameter, so even an empty batch must give them.
            return torch.stack([p.flatten()[0] * 0 for p in self.parameters() if p.requires_grad]).sum()
        if batch.seed is not None:
            torch.manual_seed(batch.seed)
        else:  # The batch is from the caller's own loader, whose text is known only as it comes.
            rows = zip(
                batch.prompted_transcript, batch.prompt_lens, batch.prompted_transcript_lens, strict=True
            )
            self.model.allow_tokens_of(tokens[start:end].tolist() for tokens, start, end in rows)
        loss, num_targets = self._summed_loss(batch, list(range(len(reasons))), self.window)
        self._step_totals.append(torch.stack([loss.detach(), num_targets]))
        return loss / _NOMINAL_TARGETS

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Turns the gradient into that of the mean over all the step's targets. It runs before clipping."""
        totals = sum(self._step_totals, torch.zeros(2, device=self.device))
        self._step_totals.clear()
        summed_loss, num_targets = self.trainer.strategy.reduce(totals, reduce_op="sum").tolist()
        if not num_targets:
            optimizer.zero_grad(set_to_none=True)  # Otherwise momentum would still move the weights.
            return
        if not math.isfinite(summed_loss) and not self._scales_loss():
            raise InputError(f"The loss is not finite at step {self.global_step + 1}. Lower optim.lr.")
        # Lightning has divided by the accumulation, and DDP by the number of ranks.
        num_batches = self.trainer.world_size * self.trainer.accumulate_grad_batches
        gradients = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        torch._foreach_mul_(gradients, _NOMINAL_TARGETS * num_batches / num_targets)
        self.step_loss = summed_loss / num_targets
        self.log("train_loss", self.step_loss, prog_bar=True, batch_size=1)
        # Lightning's own step count starts at 0, and would differ from that of checkpoints and reports.
        self.log_dict({"lr": optimizer.param_groups[0]["lr"], "step": self.global_step + 1.0}, batch_size=1)

    def _scales_loss(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": self._weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        # A fused optimiser unscales fp16 gradients itself, too late for the rescaling and clipping here.
        fused = self.device.type in ("cpu", "cuda") and not self._scales_loss()
        optimizer = torch.optim.AdamW(groups, lr=self.lr, betas=(0.9, 0.98), eps=1e-6, fused=fused)
        total = self.trainer.estimated_stepping_batches
        total = math.inf if total < 0 else total
        warmup = defaults.warmup_steps(total) if self.warmup_steps is None else self.warmup_steps
        schedule = LambdaLR(optimizer, lambda step: defaults.rate_factor(step, warmup, total))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Lightning's mixed-precision plugin refuses to clip for a fused optimiser, even in bf16.
        if not gradient_clip_val:
            return
        if gradient_clip_algorithm == "value":
            self.trainer.precision_plugin.clip_grad_by_value(optimizer, gradient_clip_val)
        else:
            self.trainer.precision_plugin.clip_grad_by_norm(optimizer, gradient_clip_val)

    def on_validation_epoch_start(self) -> None:
        windows = self._decode_windows if self._is_trained else (self.model.window,)
        self._tallies = {window: validation.Tally() for window in windows}

    def validation_step(self, batch: PromptedAudioToTextMiniBatch, batch_idx: int) -> None:
        short_enough = [row for row, reason in enumerate(self._why_too_long(batch)) if reason is None]
        for window, tally in self._tallies.items():
            tally.utterances += validation.decode_batch(self.model, batch, window)
            if short_enough:
                loss, num_targets = self._summed_loss(batch, short_enough, window)
                tally.summed_loss += float(loss)
                tally.num_targets += int(num_targets)

    def on_validation_epoch_end(self) -> None:
        ranks = [self._tallies] * self.trainer.world_size
        if self.trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, self._tallies)
        self.last_validation = validation.conclude(
            ranks, step=self.global_step, metric=self.metric, normalizer=self._normalizer
        )
        scores = self.last_validation.scores
        self.model.window = scores["window"]
        logged = {f"val_{name}": scores[name] for name in validation.METRICS if scores.get(name) is not None}
        self.log_dict(logged, prog_bar=True)
        self.log("step", float(self.global_step))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[native.CHECKPOINT_KEY] = native.checkpoint_entry(self.model)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        native.restore_decoding(self.model, checkpoint[native.CHECKPOINT_KEY])
        self._is_trained = True
