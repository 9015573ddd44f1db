"""The output layer and the cross-entropy in one, so that the logits of a whole batch are never held."""

from typing import Any, List, NamedTuple  # noqa: UP035

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100
# 128 MB in fp32, or about 650 tokens of Whisper's vocabulary.
_LOGITS_AT_ONCE = 2**25
# The gradients come before fp16's loss scale is known, and small probabilities would be lost without one.
_FP16_SCALE = 256.0


def _wanted(tensor: Tensor | None, is_wanted: bool, like: Tensor) -> Tensor:
    """An operator cannot return None."""
    return like.new_zeros(tensor.shape if tensor is not None and is_wanted else 0, dtype=torch.float32)


# As an operator it is one node to torch.compile, which would compile the loop anew for each length.
@torch.library.custom_op("nemo_like::loss_and_gradients", mutates_args=())
def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    smoothing: float,
    dtype: torch.dtype,
    wants: List[bool],  # noqa: UP006 (torch 2.6 infers no schema from `list`)
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each piece's gradients are taken while its logits are at hand, so nothing is computed twice."""
    loss = hidden.new_zeros((), dtype=torch.float32)
    of_hidden, of_bias = _wanted(hidden, wants[0], loss), _wanted(bias, wants[2], loss)
    of_weight, scale = None, _FP16_SCALE if dtype == torch.float16 else 1.0
    with torch.autocast(hidden.device.type, enabled=False):
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        for rows in (targets != IGNORED).nonzero()[:, 0].split(max(1, _LOGITS_AT_ONCE // len(weight))):
            inputs, answers = hidden[rows].to(dtype), targets[rows, None]
            scores = F.linear(inputs, weight, bias).log_softmax(dim=-1, dtype=torch.float32)
            right = scores.gather(1, answers)
            loss -= (right.lerp(scores.mean(dim=1, keepdim=True), smoothing) if smoothing else right).sum()
            if not any(wants):
                continue
            errors = scores.exp_().scatter_(1, answers, right.expm1() + smoothing)
            if smoothing:
                errors -= smoothing / len(weight)
            if wants[2]:
                of_bias += errors.sum(dim=0)
            errors = (errors if scale == 1 else errors.mul_(scale)).to(dtype)
            if wants[0]:
                of_hidden[rows] = (errors @ weight).float() / scale
            if wants[1]:
                part = errors.T @ (inputs / scale)
                of_weight = part.float() if of_weight is None else of_weight.add_(part)
    return loss, of_hidden, _wanted(weight, wants[1], loss) if of_weight is None else of_weight, of_bias


@_loss_and_gradients.register_fake
def _shapes(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    smoothing: float,
    dtype: torch.dtype,
    wants: list[bool],
) -> tuple[Tensor, ...]:
    loss = hidden.new_zeros((), dtype=torch.float32)
    return loss, *(_wanted(*pair, loss) for pair in zip((hidden, weight, bias), wants, strict=True))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.wants = inputs[-1]
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, of_loss: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.wants, strict=True)
    return *(gradient * of_loss if is_wanted else None for gradient, is_wanted in pairs), *[None] * 4


_loss_and_gradients.register_autograd(_backward, setup_context=_keep)


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    """The cross-entropy of `F.linear(hidden, weight, bias)`, summed in fp32.

    hidden: (..., width). targets: (...), where `IGNORED` marks a place that costs and adds nothing.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    wants = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (hidden, weight, bias)]
    return _loss_and_gradients(
        hidden.flatten(0, -2), weight, bias, targets.flatten(), smoothing, dtype, wants
    )[0]


_NUM_KEPT = 32
_FLOOR = 1e-6


class SoftTargets(NamedTuple):
    """The likeliest tokens, each (targets, kept). All the others count as one more."""

    ids: Tensor
    log_probs: Tensor


def soft_targets_of(logits: Tensor) -> SoftTargets:
    """logits: (targets, vocabulary). Half precision suits logs, which are near 0 where it matters."""
    log_probs, ids = logits.log_softmax(dim=-1).topk(min(_NUM_KEPT, logits.shape[-1]))
    return SoftTargets(ids.int(), log_probs.clamp(min=-1e4).half())


def _with_the_rest(log_probs: Tensor) -> Tensor:
    rest = (1 - log_probs.exp().sum(dim=-1, keepdim=True)).clamp(min=_FLOOR)
    return torch.cat([log_probs, rest.log()], dim=-1)


def summed_divergence(logits: Tensor, targets: SoftTargets) -> Tensor:
    """Kullback-Leibler, of the student's `logits` (targets, vocabulary) from the teacher."""
    student = logits.gather(1, targets.ids.long()) - logits.logsumexp(dim=-1, keepdim=True)
    student, teacher = _with_the_rest(student), _with_the_rest(targets.log_probs.float())
    return (teacher.exp() * (teacher - student)).sum()
