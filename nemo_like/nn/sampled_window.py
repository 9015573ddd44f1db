"""Whisper's full window for training, at a fraction of its cost: most of the clips' padding is left out.

Silent positions differ only in where they lie, so attention can weigh a few stretches of them to stand for
all. Unlike the `fit` window, this changes a stock model's predictions very little.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like.nn.encoder import Encoder
from nemo_like.nn.layers import length_mask
from nemo_like.nn.whisper_encoder import HOP, WhisperEncoder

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
