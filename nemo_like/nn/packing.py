"""Lays a padded batch's real places end to end, so that the linear layers spend nothing on padding."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


def _moved(x: Tensor, real: Tensor, rows: Tensor, is_real: Tensor, packs: bool) -> Tensor:
    if packs:
        return x.index_select(0, real)
    return x.index_select(0, rows).mul_(is_real.reshape(-1, 1).to(x.dtype))


class _Move(torch.autograd.Function):
    """Each way is the other's gradient, so both copy whole rows. Autograd alone would scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, real: Tensor, rows: Tensor, is_real: Tensor, packs: bool) -> Tensor:
        ctx.packs = packs
        ctx.save_for_backward(real, rows, is_real)
        return _moved(x, real, rows, is_real, packs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        real, rows, is_real = ctx.saved_tensors
        return _moved(gradient, real, rows, is_real, not ctx.packs), None, None, None, None


@dataclass(frozen=True)
class Packing:
    # The real places in the flattened batch, each place's row when packed, and which are real (batch, time).
    # Without them, a batch stays padded.
    plan: tuple[Tensor, Tensor, Tensor] | None = None

    @classmethod
    def of(cls, is_real: Tensor | None) -> Self:
        """`is_real`: (batch, time), or with axes of one between them."""
        # A GPU would have to be waited for, and one whole graph cannot have a size that the data decides.
        if is_real is None or not is_real.is_cpu or torch.compiler.is_compiling():
            return cls()
        flat = is_real.flatten()
        if not 0 < int(flat.sum()) < len(flat):
            return cls()
        return cls((flat.nonzero()[:, 0], (flat.cumsum(0) - 1).clamp(min=0), is_real.flatten(1)))

    def pack(self, x: Tensor) -> Tensor:
        """(batch, time, width) -> (real places, width)."""
        return x if self.plan is None else _Move.apply(x.flatten(0, 1), *self.plan, True)

    def unpack(self, x: Tensor) -> Tensor:
        """(real places, width) -> (batch, time, width), with zeros as padding."""
        return x if self.plan is None else _Move.apply(x, *self.plan, False).unflatten(0, self.plan[2].shape)


PADDED = Packing()
