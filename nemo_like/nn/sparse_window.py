"""Whisper's full window for training, at a fraction of its cost: most of the clips' padding is left out.

Silent positions differ only in where they lie, so attention can weigh a few stretches of them to stand for
all. Unlike the `fit` window, this changes a stock model's predictions very little.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like.nn.attention import length_mask, round_up
from nemo_like.nn.encoder import Encoder
from nemo_like.nn.whisper import HOP, SAMPLES_PER_POSITION, WhisperEncoder

SAMPLED = "sampled"
# Some heads look at a position's neighbours, so positions are kept in stretches.
_STRETCH = 16
# One stretch is kept in each period, and training sees other ones at each step.
PERIOD = 12 * _STRETCH


def can_sample(encoder: Encoder) -> bool:
    return type(encoder) is WhisperEncoder


def cheapest_like(encoder: Encoder, window: str) -> str:
    """The window that stands in for this one at the least cost."""
    return SAMPLED if window == "full" and can_sample(encoder) else window


def windows_of(encoder: Encoder) -> tuple[str, ...]:
    return (*encoder.windows, SAMPLED) if can_sample(encoder) else encoder.windows


def sample_positions(num_heard: int, size: int, period: int, phase: int) -> tuple[Tensor, Tensor]:
    """The positions to keep of a window of `size`, and the log of how many each stands for."""
    # The window's end is like no other part of it, so it is always kept.
    end = max(num_heard, size - _STRETCH)
    silent = torch.arange(num_heard, end)
    kept = silent if len(silent) < period else silent[(silent + phase) % period < _STRETCH]
    positions = torch.cat([torch.arange(num_heard), kept, torch.arange(end, size)])
    log_weights = torch.zeros(len(positions))
    if len(kept):
        log_weights[num_heard : num_heard + len(kept)] = math.log(len(silent) / len(kept))
    return positions, log_weights


def blank_padding(features: Tensor, audio_lens: Tensor, is_chosen: Tensor) -> Tensor:
    """Zeros after the chosen clips: faster-whisper and OpenAI's code pad the features, not the audio."""
    is_padding = ~length_mask(audio_lens // HOP, features.shape[-1]) & is_chosen[:, None]
    return features.masked_fill(is_padding[:, None], 0.0)


def encode_sampled(encoder: WhisperEncoder, features: Tensor) -> tuple[Tensor, Tensor]:
    """A fitted window's features (batch, mels, frames) -> (batch, kept, width), and its attention bias."""
    x = F.gelu(encoder.conv1(features.to(encoder.conv1.weight.dtype)))
    x = F.gelu(encoder.conv2(x)).transpose(1, 2)
    num_heard, size = x.shape[1], len(encoder.positions)
    phase = int(torch.randint(PERIOD, ())) if encoder.training else 0
    positions, log_weights = (
        tensor.to(x.device) for tensor in sample_positions(num_heard, size, PERIOD, phase)
    )
    # The fitted window's last position saw the convolutions' edge, and the one before it only silence.
    sources = torch.where(positions == size - 1, num_heard - 1, positions.clamp(max=num_heard - 2))
    x = x[:, sources] + encoder.positions[positions]
    bias = log_weights.to(x.dtype).expand(len(x), 1, 1, -1)
    for layer in encoder.layers:
        x = layer(x, bias)
    return encoder.norm(x), bias


# The window's end is like no other part of it, so it is kept whole.
_KEPT_END = 16
# Each new number of positions costs the products a new kernel.
_HEARD_STEP = 32


def thin_positions(num_heard: int, size: int, stride: int) -> tuple[Tensor, Tensor]:
    """The positions to keep of a window of `size`, and the log of how many each stands for."""
    start = min(round_up(num_heard, _HEARD_STEP), size)
    count = max(0, size - _KEPT_END - start) // stride
    end = start + count * stride
    middles = start + stride // 2 + stride * torch.arange(count)
    positions = torch.cat([torch.arange(start), middles, torch.arange(end, size)])
    log_weights = torch.zeros(len(positions))
    log_weights[start : start + count] = math.log(stride)
    return positions, log_weights


class ThinnedWindow:
    """One clip on its way through the encoder, a layer at a time, so that others can take turns with it."""

    def __init__(self, encoder: WhisperEncoder, audio: Tensor, stride: int) -> None:
        """`audio`: (1, samples). One silent position in `stride` is kept."""
        self.encoder = encoder
        self.x = encoder.convolve_full_window(audio) + encoder.positions
        num_heard = int(encoder.padded_samples(torch.tensor(audio.shape[1]), "fit")) // SAMPLES_PER_POSITION
        self.kept, self.log_weights = (
            tensor.to(audio.device) for tensor in thin_positions(num_heard, self.x.shape[1], stride)
        )
        self.is_whole = len(self.kept) == self.x.shape[1]

    def pass_layer(self, index: int) -> None:
        layer = self.encoder.layers[index]
        if self.is_whole:
            y = layer(self.x, None)
        elif index == 0:
            y = layer(self.x, None, kept=self.kept)
        else:
            y = layer(self.x, self.log_weights.to(self.x.dtype)[None, None, None])
        # In place, or a batch's windows would be strewn over the heap among the layers' temporaries.
        self.x = self.x[:, : y.shape[1]].copy_(y)

    def frames(self) -> Tensor:
        """(kept, width), after the last layer."""
        return self.encoder.norm(self.x[0])
