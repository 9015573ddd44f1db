"""Lays clips end to end. A model that trains on single sentences alone learns to stop after the first."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from lhotse import CutSet
from lhotse.cut import Cut, MixedCut
from lhotse.cut.mixed import MixTrack

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.batch import PromptedAudioToTextMiniBatch
from nemo_like.data.cuts import WHERE_FIELD, is_tokenized, slots_of, where_is, with_fields
from nemo_like.data.dataset import collate
from nemo_like.text.protocols import PromptFormat

# No more than the silence that pads each clip of a batch, so a joined batch is no larger.
MAX_PAUSE = SAMPLE_RATE // 2
# The most that groups of unequal size may pad a batch.
_MAX_GROWTH = 1.15

Batch = TypeVar("Batch", bound=PromptedAudioToTextMiniBatch)


def _row(batch: PromptedAudioToTextMiniBatch, name: str, row: int) -> np.ndarray:
    """Of the batch's tensor of that name, without its padding."""
    return getattr(batch, name)[row, : getattr(batch, f"{name}_lens")[row]].numpy()


def _num_groups(num_clips: int, most: int, generator: np.random.Generator) -> int:
    """Every size of group up to `most` is about as likely, so windows of all lengths come up."""
    counts = [math.ceil(num_clips / size) for size in range(2, min(most, num_clips) + 1)]
    even = [count for count in counts if count * math.ceil(num_clips / count) <= _MAX_GROWTH * num_clips]
    return int(generator.choice(even)) if even else num_clips


def _groups(
    batch: PromptedAudioToTextMiniBatch,
    prompt: PromptFormat,
    limits: tuple[int, int],
    generator: np.random.Generator,
) -> list[list[int]]:
    alike: dict[object, list[int]] = defaultdict(list)
    for row, cut in enumerate(batch.cuts or ()):
        # Times would be untrue in a joined clip, and ready-made tokens may hold anything.
        stays_alone = is_tokenized(cut) or prompt.is_timed(slots_of(cut))
        alike[row if stays_alone else tuple(_row(batch, "prompt", row))].append(row)
    groups, (max_samples, max_tokens) = [], limits
    for rows in alike.values():
        most = min(
            (max_samples + MAX_PAUSE) // (int(batch.audio_lens[rows].max()) + MAX_PAUSE),
            (max_tokens - int(batch.prompt_lens[rows[0]]) - 1)
            // max(int(batch.transcript_lens[rows].max()), 1),
        )
        groups += [part.tolist() for part in np.array_split(rows, _num_groups(len(rows), most, generator))]
    return groups


def _joined_cut(cuts: Sequence[Cut], clips: Sequence[np.ndarray]) -> Cut:
    if len(cuts) == 1:
        return cuts[0]
    starts = np.cumsum([0, *map(len, clips)]) / SAMPLE_RATE
    tracks = [MixTrack(cut, offset=float(start)) for cut, start in zip(cuts, starts, strict=False)]
    return with_fields(MixedCut(cuts[0].id, tracks), **{WHERE_FIELD: ", ".join(map(where_is, cuts))})


def join_rows(
    batch: Batch, prompt: PromptFormat, max_samples: int, max_tokens: int, generator: np.random.Generator
) -> Batch:
    """The same clips in fewer rows. Only those with the same prompt are joined, after a short pause."""
    all_cuts, eos_id = list(batch.cuts or ()), prompt.tokenizer.eos_id
    audio, cuts = [], []
    tokens: dict[str, list[list[int]]] = {"prompt": [], "transcript": [], "prompted_transcript": []}
    for rows in _groups(batch, prompt, (max_samples, max_tokens), generator):
        pauses = [*generator.integers(MAX_PAUSE + 1, size=len(rows) - 1), 0]
        clips = [
            np.pad(_row(batch, "audio", row), (0, pause)) for row, pause in zip(rows, pauses, strict=True)
        ]
        audio.append(np.concatenate(clips))
        cuts.append(_joined_cut([all_cuts[row] for row in rows], clips))
        own = {name: _row(batch, name, rows[0]).tolist() for name in tokens}
        if len(rows) > 1:
            own["transcript"] = np.concatenate([_row(batch, "transcript", row) for row in rows]).tolist()
            own["prompted_transcript"] = [*own["prompt"], *own["transcript"], eos_id]
        for name, values in own.items():
            tokens[name].append(values)
    tensors: dict[str, Any] = {}
    tensors["audio"], tensors["audio_lens"] = collate(audio, 0.0, torch.float32)
    for name, lists in tokens.items():
        tensors[name], tensors[f"{name}_lens"] = collate(lists, prompt.tokenizer.pad_id, torch.long)
    return dataclasses.replace(batch, cuts=CutSet(cuts), **tensors)
