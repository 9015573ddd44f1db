"""Changes to a training batch's audio, as pure functions of the batch and its seed."""

import dataclasses

import numpy as np
import soxr
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.batch import PromptedAudioToTextMiniBatch
from nemo_like.data.dataset import collate


def change_speed(
    batch: PromptedAudioToTextMiniBatch, most: float, max_samples: int
) -> PromptedAudioToTextMiniBatch:
    """Plays each clip faster or slower by up to the share `most`, which also shifts its pitch."""
    speeds = np.random.default_rng(batch.seed).uniform(1 - most, 1 + most, len(batch.audio))
    clips = []
    for padded, length, speed in zip(batch.audio.numpy(), batch.audio_lens.tolist(), speeds, strict=True):
        changed = soxr.resample(padded[:length], round(SAMPLE_RATE * speed, -2), SAMPLE_RATE)
        # Cutting a slowed clip to fit would lose words that its transcript has.
        clips.append(changed if 0 < len(changed) <= max_samples else padded[:length])
    audio, audio_lens = collate(clips, 0.0, torch.float32)
    return dataclasses.replace(batch, audio=audio, audio_lens=audio_lens)
