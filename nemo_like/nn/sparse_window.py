"""Chooses which positions of Whisper's 30 s window to compute, since most are only the padding's silence.

Silent positions differ only in where they lie. So a few can stand for all, if attention adds to the score of
each the log of how many it stands for. Unlike the `fit` window, this hardly changes a stock model's
predictions: docs/fast-decoding.md has the error.

Training *samples* short stretches of the silence, other ones at each step. Decoding *thins* it to every
second or fourth position, which costs more and is closer. Users ask for either as the `sampled` window.
"""

import math

import torch
from torch import Tensor

from nemo_like.nn.attention import round_up
from nemo_like.nn.encoder import Encoder

SAMPLED = "sampled"
# The window's end is like no other part of it, so this many positions there are always kept.
_END = 16
# Some heads look at a position's neighbours, so sampling keeps one whole stretch in each period.
_STRETCH = 16
PERIOD = 12 * _STRETCH
# Thinning starts at a multiple of this, since each new number of positions costs the products a new kernel.
_START_STEP = 32


def windows_of(encoder: Encoder) -> tuple[str, ...]:
    return (*encoder.windows, SAMPLED) if encoder.has_sparse_window else encoder.windows


def cheapest_like(encoder: Encoder, window: str) -> str:
    """The window that stands in for this one at the least cost."""
    return SAMPLED if window == "full" and encoder.has_sparse_window else window


def sample_positions(clip_size: int, size: int, phase: int) -> tuple[Tensor, Tensor]:
    """The positions (kept,) to keep of a window of `size`, and the log of how many each stands for.

    The first `clip_size` are all kept. `phase`, below `PERIOD`, shifts the stretches.
    """
    end = max(clip_size, size - _END)
    silent = torch.arange(clip_size, end)
    kept = silent if len(silent) < PERIOD else silent[(silent + phase) % PERIOD < _STRETCH]
    positions = torch.cat([torch.arange(clip_size), kept, torch.arange(end, size)])
    log_weights = torch.zeros(len(positions))
    if len(kept):
        log_weights[clip_size : clip_size + len(kept)] = math.log(len(silent) / len(kept))
    return positions, log_weights


def thin_positions(clip_size: int, size: int, stride: int) -> tuple[Tensor, Tensor]:
    """As `sample_positions`, but keeps the middle one of each `stride` silent positions."""
    start = min(round_up(clip_size, _START_STEP), size)
    count = max(0, size - _END - start) // stride
    end = start + count * stride
    middles = start + stride // 2 + stride * torch.arange(count)
    positions = torch.cat([torch.arange(start), middles, torch.arange(end, size)])
    log_weights = torch.zeros(len(positions))
    log_weights[start : start + count] = math.log(stride)
    return positions, log_weights
