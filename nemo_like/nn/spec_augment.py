"""SpecAugment (Park et al., 2019): blanks random bands and spans of the features."""

from dataclasses import dataclass

import torch
from torch import Tensor


def _random_spans(extents: Tensor, size: int, count: int, max_fraction: float) -> Tensor:
    """(batch, size), true in `count` spans that lie within each row's extent."""
    draws = torch.rand(2, len(extents), count, 1, device=extents.device)
    extents = extents[:, None, None]
    widths = (draws[0] * max_fraction * extents).round()
    starts = (draws[1] * (extents - widths + 1)).floor()
    index = torch.arange(size, device=extents.device)
    return ((index >= starts) & (index < starts + widths)).any(dim=1)


@dataclass(frozen=True)
class SpecAugment:
    """Masks some bands of frequency and some spans of time in each clip's features.

    A width is the largest fraction of the mel bins, or of the clip, that one mask covers.
    """

    freq_masks: int = 1
    freq_width: float = 0.12
    time_masks: int = 1
    time_width: float = 0.05

    def __call__(self, features: Tensor, speech_frames: Tensor) -> Tensor:
        """features: (batch, mels, frames). The padding after `speech_frames` (batch,) is left alone."""
        _, num_mels, num_frames = features.shape
        all_mels = torch.full_like(speech_frames, num_mels)
        bands = _random_spans(all_mels, num_mels, self.freq_masks, self.freq_width)
        spans = _random_spans(speech_frames, num_frames, self.time_masks, self.time_width)
        speech = torch.arange(num_frames, device=features.device) < speech_frames[:, None]
        return features.masked_fill((bands[:, :, None] & speech[:, None]) | spans[:, None], 0.0)
