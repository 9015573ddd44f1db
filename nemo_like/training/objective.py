"""What training minimises: the loss of a batch, and the mean of those losses over an optimiser step.

`Objective` sums the loss over a batch's targets. Batches differ in size, so `GradientNormalizer` divides by
the targets of the whole step, over all its batches and ranks.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lhotse import CutSet
from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import where_is
from nemo_like.data.dataset import PromptedAudioToTextMiniBatch
from nemo_like.data.screening import why_too_long
from nemo_like.devices import has_fast_bf16
from nemo_like.errors import InputError, require_choice
from nemo_like.inference.batch_size import fitting_batch_size
from nemo_like.inference.encode import decoding
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.nn.attention import length_mask
from nemo_like.nn.loss import SoftTargets
from nemo_like.nn.sparse_window import SAMPLED, windows_of
from nemo_like.nn.spec_augment import SpecAugment
from nemo_like.parallel import chunked
from nemo_like.training import ranks
from nemo_like.training.config import ModelSettings
from nemo_like.training.distill.dataset import SoftTargetBatch
from nemo_like.training.lora import hold_frozen_statistics
from nemo_like.training.parallelize import is_sharded, steady_statistics, whole
from nemo_like.training.placement import held_precision, within_memory

# Of the clips in a sampled window, the share that is padded as faster-whisper pads them.
_BLANK_PADDED_SHARE = 0.3
_MAX_BAD_STEPS = 10
# From this many parameters, a processor would spend longer validating in fp32 than training.
_LARGE_MODEL = 500_000_000

# A loss summed over its targets, and their number.
Summed = tuple[Tensor, Tensor]


class Objective:
    """The loss of a batch: on its own text or a teacher's labels, and on any replay beside it.

    Methods take the network to run, since what trains may be a copy of the model's own.
    """

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self._model, self._settings = model, settings
        self.window = _training_window(model, settings)
        # Other runtimes decode with the full window, so it stays in use whichever the run trains on.
        alternates = self.window == "fit" and model.network.encoder.has_sparse_window
        self._replay_windows = ("fit", SAMPLED) if alternates else (self.window,)
        masks = settings.spec_augment
        self._augment = SpecAugment(
            int(masks.freq_masks), masks.freq_width, int(masks.time_masks), masks.time_width
        )

    def is_target(self, batch: PromptedAudioToTextMiniBatch) -> Tensor:
        """Which tokens of `prompted_transcript` (rows, time) are trained on."""
        tokens = batch.prompted_transcript
        is_target = length_mask(batch.prompted_transcript_lens, tokens.shape[1])
        if self._settings.loss_on_prompt:
            return is_target
        is_taught = torch.isin(tokens, tokens.new_tensor(self._model.prompt.taught_tokens))
        return is_target & (~length_mask(batch.prompt_lens, tokens.shape[1]) | is_taught)

    def logits(self, network: nn.Module, batch: PromptedAudioToTextMiniBatch) -> Tensor:
        """(rows, time - 1, vocabulary). A network in training mode gets augmented audio."""
        inputs = (batch.audio, batch.audio_lens, batch.prompted_transcript, None)
        if not network.training:
            return network(*inputs, self._model.window)
        return network(*inputs, self.window, self._augment, is_blank_padded=self._blank_padded(batch.audio))

    def training_loss(self, network: nn.Module, batch: PromptedAudioToTextMiniBatch) -> Tensor:
        """The mean over the batch's own targets, without the replay."""
        if (distilled := getattr(batch, "distilled", None)) is not None:
            loss, num_targets = _distillation_loss(network, distilled, self.window, self._augment)
            return loss / num_targets
        audio, audio_lens, tokens, is_target = self._inputs(batch, list(range(len(batch.audio))))
        loss = network(
            *(audio, audio_lens, tokens, is_target, self.window),
            *(self._augment, self._settings.token_dropout, self._blank_padded(audio)),
            smoothing=self._settings.label_smoothing,
        )
        return loss / is_target[:, 1:].sum()

    def batch_loss(
        self, module: LightningModule, batch: Any, mean: Tensor | None, *, has_replay: bool
    ) -> Summed:
        """The whole loss of a batch, from the `mean` that the module's `training_step` returned, if any.

        A batch of the caller's own kind counts as one target. `has_replay` is of the data as a whole.
        """
        network: Any = module.network
        if mean is None:
            loss, num_targets = self._zero_loss(module), torch.zeros((), device=module.device)
        elif isinstance(batch, PromptedAudioToTextMiniBatch):
            loss, num_targets = self._with_replay(network, batch, mean.float())
        else:
            loss, num_targets = mean, torch.ones((), device=module.device)
        # Sharded ranks must all pass through the network a second time, if any does.
        if has_replay and getattr(batch, "replayed", None) is None and is_sharded(network):
            loss = loss + self._zero_loss(module)
        return loss.reshape(()), num_targets

    def validation_loss(
        self, model: Model, batch: PromptedAudioToTextMiniBatch, window: str
    ) -> tuple[float, int]:
        """The summed loss of a model that decodes with `window`, on the rows that are short enough."""
        reasons = why_rows_are_too_long(model, batch)
        if not (rows := [row for row, reason in enumerate(reasons) if reason is None]):
            return 0.0, 0
        window = SAMPLED if (window, self.window) == ("full", SAMPLED) else window

        def sums_of(some: Sequence[int]) -> list[tuple[float, int]]:
            audio, audio_lens, tokens, is_target = self._inputs(batch, list(some))
            with decoding(model, choosing_precision(model)):
                loss = model.network(audio, audio_lens, tokens, is_target, window)
            return [(float(loss), int(is_target[:, 1:].sum()))]

        is_card = model.device.type == "cuda"
        parts = chunked(rows, fitting_batch_size(model, window=window) if is_card else len(rows))
        losses, counts = zip(*(sums for part in parts for sums in within_memory(sums_of, part)), strict=True)
        return sum(losses), sum(counts)

    def dummy_loss(
        self, network: nn.Module, num_rows: int, num_samples: int, num_tokens: int, num_soft_targets: int = 0
    ) -> Tensor:
        """The loss of a silent batch of this `BatchShape`. It leaves no trace in the network."""
        device = next(network.parameters()).device
        audio = torch.zeros(num_rows, num_samples, device=device)
        lengths = torch.full((num_rows,), num_samples, device=device)
        tokens = torch.zeros(num_rows, num_tokens, dtype=torch.long, device=device)
        hold_frozen_statistics(network)
        with steady_statistics(network):
            if not num_soft_targets:
                return network(audio, lengths, tokens, tokens == 0, self.window, self._augment)
            is_target = ~length_mask(torch.full_like(lengths, num_tokens - num_soft_targets), num_tokens)
            ids = tokens.new_zeros(num_rows * num_soft_targets, 1)
            batch = SoftTargetBatch(audio, lengths, tokens, is_target, lengths < 0, ids, ids.float())
            return _distillation_loss(network, batch, self._replay_windows[-1], None)[0]

    def _inputs(self, batch: PromptedAudioToTextMiniBatch, rows: list[int]) -> tuple[Tensor, ...]:
        """The audio, its lengths, the tokens and the target mask of some rows, with no spare padding."""
        audio_lens, width = batch.audio_lens[rows], int(batch.prompted_transcript_lens[rows].max())
        audio = batch.audio[rows, : int(audio_lens.max())]
        return audio, audio_lens, batch.prompted_transcript[rows, :width], self.is_target(batch)[rows, :width]

    def _blank_padded(self, audio: Tensor) -> Tensor | None:
        is_sampled = self.window == SAMPLED
        return torch.rand(len(audio), device=audio.device) < _BLANK_PADDED_SHARE if is_sampled else None

    def _with_replay(self, network: nn.Module, batch: PromptedAudioToTextMiniBatch, mean: Tensor) -> Summed:
        distilled = getattr(batch, "distilled", None)
        num_targets = (self.is_target(batch) if distilled is None else distilled.is_target)[:, 1:].sum()
        if (replayed := getattr(batch, "replayed", None)) is None:
            return mean * num_targets, num_targets
        window = self._replay_windows[(batch.seed or 0) % len(self._replay_windows)]
        loss, num_replayed = _distillation_loss(network, replayed, window, None)
        return mean * num_targets + getattr(batch, "replay_weight", 1.0) * loss, num_targets + num_replayed

    def _zero_loss(self, module: LightningModule) -> Tensor:
        """Other ranks wait for a gradient of every parameter, and for shards at every layer."""
        network: Any = module.network
        if is_sharded(network):
            return self.dummy_loss(network, 2, SAMPLE_RATE // 2, 2) * 0
        return torch.stack([p.flatten()[0] * 0 for p in module.parameters() if p.requires_grad]).sum()


def _training_window(model: Model, settings: ModelSettings) -> str:
    encoder = model.network.encoder
    require_choice("model.window", settings.window, (*windows_of(encoder), "own"))
    if settings.window != "own":
        return settings.window
    if "fit" in (model.window, settings.decode_window):
        return "fit"
    return SAMPLED if encoder.has_sparse_window else "full"


def _distillation_loss(
    network: nn.Module, batch: SoftTargetBatch, window: str, augment: SpecAugment | None
) -> Summed:
    audio, audio_lens, tokens, is_target, is_blank, *targets = batch
    loss = network(
        audio, audio_lens, tokens, is_target, window, augment, 0.0, is_blank, SoftTargets(*targets)
    )
    return loss, is_target[:, 1:].sum()


def why_rows_are_too_long(model: Model, batch: PromptedAudioToTextMiniBatch) -> list[str | None]:
    """For each row, why the model cannot be trained on it, or None."""
    if batch.chunk_cut_index is not None:
        raise InputError("A chunk has no transcript of its own to train on. Set enable_chunking=False.")
    lengths = zip(batch.audio_lens.tolist(), batch.prompted_transcript_lens.tolist(), strict=True)
    return [why_too_long(model, samples / SAMPLE_RATE, tokens) for samples, tokens in lengths]


def choosing_precision(model: Model) -> str:
    """The precision of figures that pick a model. Where fp32 is affordable, no processor sways the choice."""
    if model.device.type == "cpu":
        if model.num_parameters < _LARGE_MODEL:
            return "fp32"
        return "bf16" if has_fast_bf16(model.device) else "auto"
    return held_precision(model)


@contextmanager
def dropout_set_to(network: nn.Module, p: float | None) -> Iterator[None]:
    """Gives every dropout layer the probability `p` for a while. None leaves each its own."""
    own = {layer: layer.p for layer in network.modules() if isinstance(layer, nn.Dropout)}
    for layer in own:
        layer.p = layer.p if p is None else p
    try:
        yield
    finally:
        for layer, own_p in own.items():
            layer.p = own_p


@dataclass(frozen=True)
class StepResult:
    """What an optimiser step did, over all ranks. A skipped step has no `loss` or `grad_norm`."""

    lr: float = 0.0
    num_targets: int = 0
    loss: float | None = None
    grad_norm: float | None = None


class GradientNormalizer:
    """Keeps the gradient of an optimiser step the mean over all its targets, and skips a bad step.

    Lightning's mean of the batches' means would over-weight small batches. Every rank must make every call.
    """

    def __init__(self) -> None:
        # For each of this rank's batches in the step: its summed loss and its targets, and its rows.
        self._totals: list[Tensor] = []
        self._cuts: list[CutSet | None] = []
        # Each buffer of a batch norm, and its value when the step began.
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self._num_targets, self._num_bad_steps = 0.0, 0

    def begin_batch(self, network: nn.Module) -> None:
        """A bad batch spoils batch norm's statistics as it passes, so a step starts by copying them."""
        if not self._totals:
            norms = (module for module in network.modules() if isinstance(module, _BatchNorm))
            self._statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]

    def add_batch(
        self, trainer: Trainer, summed_loss: Tensor, num_targets: Tensor, cuts: CutSet | None
    ) -> Tensor:
        """Returns the batch's mean loss, with a gradient that keeps the step's a mean over its targets."""
        self._totals.append(torch.stack([summed_loss.detach().float(), num_targets.float()]))
        self._cuts.append(cuts)
        earlier = self._num_targets
        self._num_targets += ranks.reduce(trainer, [float(num_targets)], "sum")[0]
        if earlier and (gradients := _gradients(trainer.optimizers[0])):
            torch._foreach_mul_(gradients, earlier / self._num_targets)
        # Lightning will divide by the accumulation, and DDP or FSDP by the number of ranks.
        weight = trainer.world_size * trainer.accumulate_grad_batches / max(self._num_targets, 1)
        weighted = summed_loss * weight
        # The value of the mean, for callbacks, and the gradient of the weighted sum.
        return summed_loss.detach() / num_targets.clamp(min=1) + (weighted - weighted.detach())

    def finish_step(
        self, trainer: Trainer, optimizer: torch.optim.Optimizer, max_norm: float | None
    ) -> StepResult:
        """Clips the gradient to `max_norm`, or drops it if it is not finite."""
        totals = torch.stack(self._totals).tolist() if self._totals else []
        cuts, statistics, num_targets = self._cuts, self._statistics, int(self._num_targets)
        self._totals, self._cuts, self._statistics, self._num_targets = [], [], [], 0.0
        [summed_loss] = ranks.reduce(trainer, [sum(loss for loss, _ in totals)], "sum")
        lr, has_finite_loss = optimizer.param_groups[0]["lr"], math.isfinite(summed_loss)
        if num_targets and has_finite_loss and math.isfinite(norm := _clip(optimizer, max_norm)):
            self._num_bad_steps = 0
            return StepResult(lr, num_targets, summed_loss / num_targets, norm)

        optimizer.zero_grad(set_to_none=True)  # Otherwise momentum would still move the weights.
        for buffer, before in statistics:
            buffer.copy_(before)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # fp16's loss scale is meant to overflow now and then: that is how it finds its size.
        is_overflow = has_finite_loss and scaler is not None and scaler.get_scale() > 1
        if num_targets and not is_overflow:
            # A bad loss points to its own batches, while a bad gradient may come from any.
            suspects = [
                rows
                for rows, (loss, count) in zip(cuts, totals, strict=True)
                if count and (has_finite_loss or not math.isfinite(loss))
            ]
            self._count_bad_step(trainer.global_step + 1, "gradient" if has_finite_loss else "loss", suspects)
        return StepResult(lr, num_targets)

    def _count_bad_step(self, step: int, what: str, suspects: list[CutSet | None]) -> None:
        if suspects:
            places = ", ".join(where_is(cut) for cuts in suspects for cut in cuts or ())
            warn(f"skipped step {step}, whose {what} is not finite. Its rows: {places or 'not named'}.")
        self._num_bad_steps += 1
        if self._num_bad_steps >= _MAX_BAD_STEPS:
            raise InputError(
                f"The {what} is not finite at step {step}, and {_MAX_BAD_STEPS} steps in a row were skipped. "
                "Lower optim.lr, or look at the rows named above with `nemo-like check`."
            )


def _gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def _clip(optimizer: torch.optim.Optimizer, max_norm: float | None) -> float:
    """Returns the norm before clipping. The ranks have shared their gradients, so they agree on it."""
    gradients = _gradients(optimizer)
    norm = float(whole(torch.nn.utils.get_total_norm(gradients)))
    if max_norm and (factor := max_norm / (norm + 1e-6)) < 1:
        torch._foreach_mul_(gradients, factor)
    return norm
