"""Dropout that is cheap on a processor, where torch's draws a number for each element, on one thread.

There a mask is a stretch of one shuffled ring, from a random start. It is neither drawn nor stored.
"""

from functools import lru_cache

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


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)
