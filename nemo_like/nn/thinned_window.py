"""Whisper's full window for decoding, with the silence after the clip computed only at every few positions.

The first layer needs each position's neighbours, so it keeps the keys of all. The later ones do not, and
their attention weighs each position that is left to stand for a few. docs/fast-decoding.md has the error.
"""

import math

import torch
from torch import Tensor

from nemo_like.nn.layers import round_up
from nemo_like.nn.whisper_encoder import SAMPLES_PER_POSITION, WhisperEncoder

# The window's end is like no other part of it, so it is kept whole.
_END = 16
# Each new number of positions costs the products a new kernel.
_HEARD_STEP = 32


def thin_positions(num_heard: int, size: int, stride: int) -> tuple[Tensor, Tensor]:
    """The positions to keep of a window of `size`, and the log of how many each stands for."""
    start = min(round_up(num_heard, _HEARD_STEP), size)
    count = max(0, size - _END - start) // stride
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
