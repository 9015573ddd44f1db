"""Mel filter banks, which the networks are given rather than compute."""

import torch
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE


def mel_filters(num_mels: int, fft_size: int) -> Tensor:
    """(mels, fft_size // 2 + 1), on Slaney's scale and with his normalisation."""
    # librosa takes a second to import, and our own model folders store their filters.
    from librosa.filters import mel

    return torch.from_numpy(mel(sr=SAMPLE_RATE, n_fft=fft_size, n_mels=num_mels))
