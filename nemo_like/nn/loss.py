"""The two training losses: cross-entropy against a text, and divergence from a teacher's distribution.

The cross-entropy is fused with the output layer, and takes a batch in chunks. A whole batch's logits, with
their softmax and gradient, would take 0.6 MB for each token of Whisper's.
"""

from typing import Any, List, NamedTuple  # noqa: UP035

import torch
import torch.nn.functional as F
from torch import Tensor

# A target that adds nothing to the loss.
IGNORED = -100
# 128 MB in fp32, or about 650 tokens of Whisper's vocabulary.
_LOGITS_AT_ONCE = 2**25
# The gradients come before fp16's loss scale is known, and small probabilities would be lost without one.
_FP16_SCALE = 256.0
# How many of a teacher's likeliest tokens are stored, and the least probability left for all the others.
_TOP_K = 32
_FLOOR = 1e-6


def _zero_gradient(tensor: Tensor | None, is_needed: bool, like: Tensor) -> Tensor:
    """Empty where no gradient is needed, since an operator cannot return None."""
    return like.new_zeros(tensor.shape if tensor is not None and is_needed else 0, dtype=torch.float32)


# As an operator it is one node to torch.compile, which would compile the loop anew for each length.
@torch.library.custom_op("nemo_like::loss_and_gradients", mutates_args=())
def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    smoothing: float,
    dtype: torch.dtype,
    needs_grad: List[bool],  # noqa: UP006 (torch 2.6 infers no schema from `list`)
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and the gradients of `hidden`, `weight` and `bias` that `needs_grad` asks for.

    A chunk's gradients are taken while its logits are at hand, so nothing is computed twice.
    """
    loss = hidden.new_zeros((), dtype=torch.float32)
    grad_hidden = _zero_gradient(hidden, needs_grad[0], loss)
    grad_bias = _zero_gradient(bias, needs_grad[2], loss)
    grad_weight, scale = None, _FP16_SCALE if dtype == torch.float16 else 1.0
    with torch.autocast(hidden.device.type, enabled=False):
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        for rows in (targets != IGNORED).nonzero()[:, 0].split(max(1, _LOGITS_AT_ONCE // len(weight))):
            inputs, labels = hidden[rows].to(dtype), targets[rows, None]
            log_probs = F.linear(inputs, weight, bias).log_softmax(dim=-1, dtype=torch.float32)
            of_label = log_probs.gather(1, labels)
            smoothed = (
                of_label.lerp(log_probs.mean(dim=1, keepdim=True), smoothing) if smoothing else of_label
            )
            loss -= smoothed.sum()
            if not any(needs_grad):
                continue
            # The probabilities, less the smoothed one-hot labels.
            grad_logits = log_probs.exp_().scatter_(1, labels, of_label.expm1() + smoothing)
            if smoothing:
                grad_logits -= smoothing / len(weight)
            if needs_grad[2]:
                grad_bias += grad_logits.sum(dim=0)
            grad_logits = (grad_logits if scale == 1 else grad_logits.mul_(scale)).to(dtype)
            if needs_grad[0]:
                grad_hidden[rows] = (grad_logits @ weight).float() / scale
            if needs_grad[1]:
                part = grad_logits.T @ (inputs / scale)
                grad_weight = part.float() if grad_weight is None else grad_weight.add_(part)
    if grad_weight is None:
        grad_weight = _zero_gradient(weight, needs_grad[1], loss)
    return loss, grad_hidden, grad_weight, grad_bias


@_loss_and_gradients.register_fake
def _shapes(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    smoothing: float,
    dtype: torch.dtype,
    needs_grad: list[bool],
) -> tuple[Tensor, ...]:
    loss = hidden.new_zeros((), dtype=torch.float32)
    return loss, *(
        _zero_gradient(*pair, loss) for pair in zip((hidden, weight, bias), needs_grad, strict=True)
    )


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.needs_grad = inputs[-1]
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_loss: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.needs_grad, strict=True)
    return *(gradient * grad_loss if is_needed else None for gradient, is_needed in pairs), *[None] * 4


_loss_and_gradients.register_autograd(_backward, setup_context=_setup_context)


def summed_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    """The cross-entropy of `F.linear(hidden, weight, bias)`, summed in fp32.

    hidden: (..., width). targets: (...), where `IGNORED` marks a place that costs and adds nothing.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    needs_grad = [
        torch.is_grad_enabled() and t is not None and t.requires_grad for t in (hidden, weight, bias)
    ]
    return _loss_and_gradients(
        hidden.flatten(0, -2), weight, bias, targets.flatten(), smoothing, dtype, needs_grad
    )[0]


class SoftTargets(NamedTuple):
    """A teacher's likeliest next tokens, both (targets, top k). All the other tokens count as one more."""

    ids: Tensor
    log_probs: Tensor


def soft_targets_of(logits: Tensor) -> SoftTargets:
    """logits: (targets, vocabulary). fp16 suits log-probabilities, which are near 0 where they matter."""
    log_probs, ids = logits.log_softmax(dim=-1).topk(min(_TOP_K, logits.shape[-1]))
    return SoftTargets(ids.int(), log_probs.clamp(min=-1e4).half())


def _with_the_rest(log_probs: Tensor) -> Tensor:
    rest = (1 - log_probs.exp().sum(dim=-1, keepdim=True)).clamp(min=_FLOOR)
    return torch.cat([log_probs, rest.log()], dim=-1)


def summed_divergence(logits: Tensor, targets: SoftTargets) -> Tensor:
    """The Kullback-Leibler divergence of the student's `logits` (targets, vocabulary) from the teacher."""
    student = logits.gather(1, targets.ids.long()) - logits.logsumexp(dim=-1, keepdim=True)
    student, teacher = _with_the_rest(student), _with_the_rest(targets.log_probs.float())
    return (teacher.exp() * (teacher - student)).sum()
