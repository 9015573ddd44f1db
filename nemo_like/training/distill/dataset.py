"""Adds the teacher's soft targets to training batches, which stay pure functions of their indices."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from nemo_like.data.cuts import custom_fields
from nemo_like.data.dataset import collate
from nemo_like.data.loader import SampledBatch
from nemo_like.data.sampler import BatchIndices
from nemo_like.errors import InputError
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.training.distill.labels import PseudoLabels, collate_tokens
from nemo_like.training.distill.replay import Replay

# A field of a student's training cut: the number of the example that the cut was made from.
EXAMPLE_FIELD = "nemo_like_lesson"


class SoftTargetBatch(NamedTuple):
    """Labelled examples as tensors, for the loss against the teacher's distributions."""

    audio: Tensor  # (rows, samples)
    audio_lens: Tensor  # (rows,)
    tokens: Tensor  # (rows, time)
    is_target: Tensor  # (rows, time)
    is_blank_padded: Tensor  # (rows,)
    # The teacher's likeliest tokens for each target: both (targets, choices).
    ids: Tensor
    log_probs: Tensor

    @classmethod
    def of(cls, labels: PseudoLabels, numbers: Sequence[int], audio: Tensor, audio_lens: Tensor) -> Self:
        chosen = [labels[number] for number in numbers]
        is_blank_padded = torch.tensor([example.is_blank_padded for example in chosen])
        return cls(audio, audio_lens, *collate_tokens(chosen), is_blank_padded, *labels.targets(numbers))


@dataclass
class DistillationBatch(SampledBatch):
    """A training batch with soft targets: for its own rows, for replayed speech beside them, or both."""

    # A student's: the batch's own rows with the teacher's targets, which replace their text.
    distilled: SoftTargetBatch | None = None
    replayed: SoftTargetBatch | None = None
    replay_weight: float = 1.0

    def _map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        distilled, replayed = (
            part and SoftTargetBatch(*map(change, part)) for part in (self.distilled, self.replayed)
        )
        return dataclasses.replace(super()._map_tensors(change), distilled=distilled, replayed=replayed)


class DistillationDataset(Dataset):
    """Wraps the dataset of training `batches`. `distilled` has the labels of a student's own rows."""

    def __init__(
        self,
        batches: Dataset,
        model: Model,
        window: str,
        batch_duration: float,
        distilled: PseudoLabels | None,
        replay: Replay | None,
    ) -> None:
        self._batches, self._distilled, self._replay = batches, distilled, replay
        self._stream = (
            None if replay is None else replay.stream(model.network.encoder, window, batch_duration)
        )
        self._max_samples = model.network.encoder.max_samples
        self._warned: set[int] = set()

    def _replayed(self, index: int) -> SoftTargetBatch | None:
        """The replay's batch of this index, less any example that cannot be read."""
        assert self._replay is not None and self._stream is not None
        speech, labels, audio = self._replay.speech, self._replay.labels, {}
        for number in self._stream[index]:
            try:
                audio[number] = labels[number].load_audio(speech)[: self._max_samples]
            except InputError as error:
                if number not in self._warned:
                    self._warned.add(number)
                    warn(f"skipped {speech.where(labels[number].spans[0])}: {error}")
        if not audio:
            return None
        return SoftTargetBatch.of(labels, list(audio), *collate(list(audio.values()), 0.0, torch.float32))

    def __getitem__(self, indices: BatchIndices) -> DistillationBatch:
        batch = DistillationBatch(**vars(self._batches[indices]))
        if not len(batch.audio):
            return batch
        if self._distilled is not None:
            numbers = [custom_fields(cut)[EXAMPLE_FIELD] for cut in batch.cuts or ()]
            batch.distilled = SoftTargetBatch.of(self._distilled, numbers, batch.audio, batch.audio_lens)
        if self._replay is not None:
            # A sequential source's batches have no place in one stream, so theirs are drawn at random.
            batch.replayed = self._replayed((indices.seed or 0) if indices.index is None else indices.index)
            batch.replay_weight = self._replay.weight
        return batch
