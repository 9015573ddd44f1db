"""Replaces two layers that torch trains slowly on a processor. On other devices they act as before."""

from functools import lru_cache

import torch
from torch import Tensor, nn

from nemo_like.nn.cpu import is_ours

# The number of different masks of each shape. It is prime, so that no width divides it.
_RING_SIZE = 2**21 - 9


def optimize_for_cpu_training(module: nn.Module) -> None:
    """Changes the layers' classes in place, so that their weights, names and hooks stay as they are."""
    if type(module) is nn.Dropout:
        module.__class__ = RingDropout
    elif type(module) is nn.Conv2d and module.groups > 1:
        module.__class__ = _UnmixedConv2d
    elif is_ours(module) or type(module) is nn.ModuleList:
        for child in module.children():
            optimize_for_cpu_training(child)


@lru_cache(maxsize=8)
def _ring(p: float, dtype: torch.dtype) -> Tensor:
    """Shuffled factors, twice over so that a mask can start anywhere. Seeded, for a resumed run's sake."""
    num_kept = max(1, round((1 - p) * _RING_SIZE))
    with torch.inference_mode(False):
        order = torch.randperm(_RING_SIZE, generator=torch.Generator().manual_seed(0), device="cpu")
        return (order < num_kept).to(dtype).mul_(_RING_SIZE / num_kept).repeat(2)


class RingDropout(nn.Dropout):
    """Dropout whose mask is a slice of one shuffled ring, from a random start.

    On a processor, torch's own draws a number for each element, on one thread.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and 0 < self.p < 1) or torch.compiler.is_compiling():
            return super().forward(input)
        ring, (num_whole, rest) = _ring(self.p, input.dtype), divmod(input.numel(), _RING_SIZE)
        sizes = [_RING_SIZE] * num_whole + [rest]
        slices = [ring.narrow(0, int(torch.randint(_RING_SIZE, (), device="cpu")), size) for size in sizes]
        return input * (torch.cat(slices) if num_whole else slices[0]).view(input.shape)


class _UnmixedConv2d(nn.Conv2d):
    """Trains outside autocast, since a strided depthwise gradient is several times slower in bf16."""

    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and torch.is_grad_enabled()):
            return super().forward(input)
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.to(self.weight.dtype))
