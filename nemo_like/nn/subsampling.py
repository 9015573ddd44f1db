"""FastConformer's first stage: strided convolutions that halve time and the mel bins again and again."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.nn.layers import length_mask

# On a processor, rows go through in groups whose largest tensor (32 MB) stays near the cache.
_ELEMENTS_AT_ONCE = 2**23


def _halved(length: Tensor) -> Tensor:
    return (length + 1) // 2


def _masked(x: Tensor, lengths: Tensor) -> Tensor:
    """x: (batch, time, mels, channels)."""
    return x * length_mask(lengths, x.shape[1])[:, :, None, None].to(x.dtype)


def _rectified(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer and ReLU. On a view, autograd would answer the change in place with copies."""
    return F.linear(x.flatten(0, -2), weight, bias).relu_().unflatten(0, x.shape[:-1])


def _unmixed(layer: Callable[[Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
    """Trains in the type of `weight` on a processor, where a strided depthwise gradient crawls in bf16."""
    if not (x.is_cpu and torch.is_grad_enabled()):
        return layer(x)
    with torch.autocast("cpu", enabled=False):
        return layer(x.to(weight.dtype))


class Subsampling(nn.Module):
    def __init__(self, num_mels: int, factor: int, channels: int, width: int) -> None:
        super().__init__()
        num_more = factor.bit_length() - 2
        self.first = nn.Conv2d(1, channels, 3, stride=2, padding=1)
        self.depthwise = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, stride=2, padding=1, groups=channels) for _ in range(num_more)
        )
        self.pointwise = nn.ModuleList(nn.Conv2d(channels, channels, 1) for _ in range(num_more))
        self.out = nn.Linear(channels * math.ceil(num_mels / factor), width)

    def initialize(self) -> None:
        """He et al.'s scale. With torch's own, the biases drown the audio, and a new model stalls."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(
                    layer.weight, nonlinearity="linear" if layer in self.depthwise else "relu"
                )
                assert layer.bias is not None
                nn.init.zeros_(layer.bias)

    def _convolve(self, features: Tensor, lengths: Tensor) -> Tensor:
        # The first layer's output is the network's largest tensor, so it is written once, by a matrix
        # product, with its channels last. The bias is a tenth input, and masking the inputs masks it too.
        padded = F.pad(features.transpose(1, 2), (1, 1, 1, 1))
        _, time, mels = padded.shape
        taps = [padded[:, i : time - 2 + i : 2, j : mels - 2 + j : 2] for i in range(3) for j in range(3)]
        patches, lengths = torch.stack([*taps, torch.ones_like(taps[0])], dim=-1), _halved(lengths)
        assert self.first.bias is not None
        weight = torch.cat([self.first.weight.flatten(1).T, self.first.bias[None]])
        frames = (_masked(patches, lengths) if self.depthwise else patches).flatten(0, 1)
        # A product for each frame, since threads share out a single thin one badly.
        x = _unmixed(lambda x: x.bmm(weight.expand(len(x), -1, -1)), frames, weight)
        x = x.relu_().unflatten(0, patches.shape[:2])
        for index, (depthwise, pointwise) in enumerate(zip(self.depthwise, self.pointwise, strict=True)):
            assert isinstance(pointwise, nn.Conv2d)
            image = (_masked(x, lengths) if index else x).permute(0, 3, 1, 2)
            x = _unmixed(depthwise, image, weight).permute(0, 2, 3, 1)
            x, lengths = _rectified(x, pointwise.weight.flatten(1), pointwise.bias), _halved(lengths)
        return x.transpose(2, 3).flatten(2)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, mels, frames) -> (batch, frames / factor, width) and each row's length."""
        if features.is_cpu and not torch.compiler.is_compiling():
            size = max(1, 4 * _ELEMENTS_AT_ONCE // (features[0].numel() * self.first.out_channels))
            x = torch.cat(list(map(self._convolve, features.split(size), lengths.split(size))))
        else:
            x = self._convolve(features, lengths)
        factor = 2 ** (len(self.depthwise) + 1)
        return self.out(x), (lengths + factor - 1) // factor
