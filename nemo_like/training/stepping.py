"""Keeps account of an optimiser step's batches, so that its gradient is their true mean or is dropped."""

import math
from dataclasses import dataclass

import torch
from lhotse import CutSet
from lightning import Trainer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from nemo_like.data.cuts import where_is
from nemo_like.errors import InputError
from nemo_like.progress import warn
from nemo_like.training import ranks
from nemo_like.training.sharding import whole

_MAX_BAD_STEPS = 10


def _are_plain(gradients: list[Tensor]) -> bool:
    return all(type(g) is Tensor and g.is_cpu and g.dtype == torch.float32 for g in gradients)


def _gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def total_norm(gradients: list[Tensor]) -> float:
    if _are_plain(gradients):
        # On a processor, torch's norm uses one thread, and a dot product uses all.
        return math.sqrt(sum(float(flat.dot(flat)) for flat in map(torch.flatten, gradients)))
    return float(whole(torch.nn.utils.get_total_norm(gradients)))


@dataclass(frozen=True)
class StepResult:
    """`loss` and `grad_norm` are None if the weights were not changed."""

    lr: float = 0.0
    num_targets: int = 0
    loss: float | None = None
    grad_norm: float | None = None


class StepLedger:
    def __init__(self) -> None:
        self._totals: list[Tensor] = []
        self._cuts: list[CutSet | None] = []
        self._statistics: list[tuple[Tensor, Tensor]] | None = None
        self._num_targets, self._num_bad = 0.0, 0

    def open(self, network: nn.Module) -> None:
        """Before each batch. A bad one spoils batch norm's statistics as it passes, so they are copied."""
        if self._statistics is None:
            norms = (module for module in network.modules() if isinstance(module, _BatchNorm))
            self._statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]

    def enter(
        self, trainer: Trainer, summed_loss: Tensor, num_targets: Tensor, cuts: CutSet | None
    ) -> Tensor:
        """Returns the batch's mean loss, with a gradient that keeps the step's a mean over its targets.

        Every rank must call it for every batch.
        """
        self._totals.append(torch.stack([summed_loss.detach().float(), num_targets.float()]))
        self._cuts.append(cuts)
        earlier = self._num_targets
        self._num_targets += ranks.reduce(trainer, [float(num_targets)], "sum")[0]
        if earlier and (gradients := _gradients(trainer.optimizers[0])):
            torch._foreach_mul_(gradients, earlier / self._num_targets)
        # Lightning will divide by the accumulation, and DDP or FSDP by the number of ranks.
        share = trainer.world_size * trainer.accumulate_grad_batches / max(self._num_targets, 1)
        weighted = summed_loss * share
        return summed_loss.detach() / num_targets.clamp(min=1) + (weighted - weighted.detach())

    def close(
        self, trainer: Trainer, optimizer: torch.optim.Optimizer, max_norm: float | None, *, may_defer: bool
    ) -> StepResult:
        """Clips the gradient to `max_norm`, or drops it if it is not finite.

        With `may_defer`, nothing reads the gradient before the optimiser. A fused one then scales it itself.
        """
        own = torch.stack(self._totals).tolist() if self._totals else []
        cuts, statistics = self._cuts, self._statistics or []
        self._totals, self._cuts, self._statistics = [], [], None
        num_targets, self._num_targets = self._num_targets, 0.0
        [summed_loss] = ranks.reduce(trainer, [sum(loss for loss, _ in own)], "sum")
        lr, norm = optimizer.param_groups[0]["lr"], math.nan
        if num_targets and math.isfinite(summed_loss):
            # The ranks have shared their gradients, so they agree on this.
            norm = total_norm(gradients := _gradients(optimizer))
            factor = min(1.0, (max_norm or math.inf) / (norm + 1e-6))
            if may_defer and _are_plain(gradients) and all(g.get("fused") for g in optimizer.param_groups):
                vars(optimizer)["grad_scale"] = torch.tensor(factor, dtype=torch.float32).reciprocal()
            elif factor < 1:
                torch._foreach_mul_(gradients, factor)
        if math.isfinite(norm):
            self._num_bad = 0
            return StepResult(lr, int(num_targets), summed_loss / num_targets, norm)

        optimizer.zero_grad(set_to_none=True)  # Otherwise momentum would still move the weights.
        for buffer, before in statistics:
            buffer.copy_(before)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # fp16's loss scale is meant to overflow now and then: that is how it finds its size.
        is_overflow = math.isfinite(summed_loss) and scaler is not None and scaler.get_scale() > 1
        if num_targets and not is_overflow:
            is_loss = not math.isfinite(summed_loss)
            suspects = [
                c
                for c, (loss, count) in zip(cuts, own, strict=True)
                if count and not (is_loss and math.isfinite(loss))
            ]
            self._count_bad(trainer.global_step + 1, "loss" if is_loss else "gradient", suspects)
        return StepResult(lr, int(num_targets))

    def _count_bad(self, step: int, what: str, suspects: list[CutSet | None]) -> None:
        if suspects:
            places = ", ".join(where_is(cut) for cuts in suspects for cut in cuts or ())
            warn(f"skipped step {step}, whose {what} is not finite. Its rows: {places or 'not named'}.")
        self._num_bad += 1
        if self._num_bad >= _MAX_BAD_STEPS:
            raise InputError(
                f"The {what} is not finite at step {step}, and {self._num_bad} steps in a row were skipped. "
                "Lower optim.lr, or look at the rows named above with `nemo-like check`."
            )
