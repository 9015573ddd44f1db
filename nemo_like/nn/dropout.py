"""Dropout that is cheap on a processor, where torch's draws a number for each element, on one thread.

There a mask is a stretch of one shuffled ring, from a random start. It is neither drawn nor stored.
"""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The number of masks of each shape. It is prime, so that no width divides it.
_RING_SIZE = 2**21 - 9


@lru_cache(maxsize=8)
def _ring(share: float, dtype: torch.dtype) -> Tensor:
    """Twice over, so that a stretch can start anywhere. A resumed run needs the same one, hence the seed."""
    num_kept = max(1, round((1 - share) * _RING_SIZE))
    with torch.inference_mode(False):
        order = torch.randperm(_RING_SIZE, generator=torch.Generator().manual_seed(0), device="cpu")
        return (order < num_kept).to(dtype).mul_(_RING_SIZE / num_kept).repeat(2)


def _mask(x: Tensor, share: float, training: bool) -> Tensor | None:
    """The factors of `x`, or None where torch's dropout is the one to use."""
    if not (training and x.is_cpu and 0 < share < 1) or torch.compiler.is_compiling():
        return None
    ring, (num_whole, rest) = _ring(share, x.dtype), divmod(x.numel(), _RING_SIZE)
    sizes = [_RING_SIZE] * num_whole + [rest]
    parts = [ring.narrow(0, int(torch.randint(_RING_SIZE, (), device="cpu")), size) for size in sizes]
    return (torch.cat(parts) if num_whole else parts[0]).view(x.shape)


def dropout(x: Tensor, share: float, training: bool) -> Tensor:
    mask = _mask(x, share, training)
    return F.dropout(x, share, training) if mask is None else x * mask


class _AddMasked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(mask)
        return torch.addcmul(x, branch, mask, value=scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_branch = torch.addcmul(gradient.new_zeros(()), gradient, *ctx.saved_tensors, value=ctx.scale)
        return gradient, of_branch, None, None


class _MaskedSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(x, mask)
        return F.silu(x).mul_(mask)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, mask = ctx.saved_tensors
        masked = gradient * mask
        return torch.ops.aten.silu_backward(masked, x, grad_input=masked), None


class Dropout(nn.Dropout):
    """`onto` and `after` join it to a neighbouring operation, which spares each pass a new tensor."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)

    def onto(self, x: Tensor, branch: Tensor, scale: float = 1.0) -> Tensor:
        """`x + scale * self(branch)`."""
        mask = _mask(branch, self.p, self.training)
        return x.add(self(branch), alpha=scale) if mask is None else _AddMasked.apply(x, branch, mask, scale)

    def after(self, activation: nn.Module, x: Tensor) -> Tensor:
        """`self(activation(x))`."""
        mask = _mask(x, self.p, self.training) if type(activation) is nn.SiLU else None
        return self(activation(x)) if mask is None else _MaskedSilu.apply(x, mask)
