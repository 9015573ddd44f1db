"""Decodes a cut, a block at a time, and measures it."""

import hashlib
from dataclasses import dataclass

import numpy as np
from lhotse.cut import Cut

from nemo_like.audio.samples import to_model_audio, to_mono
from nemo_like.data.loading import audio_blocks

# From peak to peak: -70 dB, which is above dither and the idle pattern of a telephone codec.
SILENCE = 6e-4
_FLAT = 0.9999
# Below this, a few equal samples at the peak are only the coarseness of 8 or 16 bits.
_MIN_CLIPPED_PEAK = 0.2
_START_SECONDS = 30


@dataclass(frozen=True)
class Sound:
    # Of the samples as 16-bit numbers, so a lossless copy in another format has the same one.
    digest: int
    # From peak to peak, with the channels mixed as a model hears them.
    swing: float
    clipped_share: float
    # Its first seconds, as a model hears them.
    start: np.ndarray


def _num_clipped(block: np.ndarray) -> int:
    """Samples in a flat top, even one that was turned down later, or beyond full scale, as in lossy files."""
    size = np.abs(block)
    if (peak := min(float(size.max()), 1.0)) < _MIN_CLIPPED_PEAK:
        return 0
    top = size >= peak * _FLAT
    return int(((top[:, :-2] & top[:, 1:-1] & top[:, 2:]) | (size[:, 1:-1] > 1.0)).sum())


def measure(cut: Cut) -> Sound:
    """Raises InputError where training would fail to load it."""
    digest = hashlib.blake2b(str(cut.sampling_rate).encode(), digest_size=8)
    swing = 0.0
    num_clipped, num_samples, start = 0, 0, None
    for block in audio_blocks(cut):
        if start is None or not np.isfinite(block).all():
            # This also refuses what a model cannot hear, such as NaN.
            is_sound = np.isfinite(block).all()
            start = to_model_audio(
                [block[:, : _START_SECONDS * cut.sampling_rate] if is_sound else block], cut.sampling_rate
            )
        mono = to_mono(block, cut.sampling_rate)
        digest.update(np.rint(mono.clip(-1, 1) * 32_768).astype(np.int32).tobytes())
        swing = max(swing, float(np.ptp(mono)))
        num_clipped, num_samples = num_clipped + _num_clipped(block), num_samples + block.size
    assert start is not None
    return Sound(int.from_bytes(digest.digest()) | 1, swing, num_clipped / num_samples, start)
