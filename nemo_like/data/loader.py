"""The workers' side of loading: from the sampler's `BatchIndices` to a batch of tensors.

A batch depends on its indices alone, so neither the number of workers nor a resume changes it.
"""

import os
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from nemo_like.data.augment import Augmentation
from nemo_like.data.config import DataSettings
from nemo_like.data.cuts import Row, slots_of, with_styled_texts
from nemo_like.data.dataset import PromptedAudioToTextLhotseDataset, PromptedAudioToTextMiniBatch, collate
from nemo_like.data.index import RowIndex
from nemo_like.data.loading import load_each
from nemo_like.data.packing import concatenate_clips
from nemo_like.data.sampler import BatchIndices, SamplerState
from nemo_like.data.screening import require_usable
from nemo_like.data.workers import for_workers, start_worker
from nemo_like.errors import InputError
from nemo_like.logging import profile_stages, timed
from nemo_like.model import Model
from nemo_like.text.tokenizer import BpeDropout


@dataclass
class SampledBatch(PromptedAudioToTextMiniBatch):
    """A batch from a `SpeechDataModule`, with what the data module and the loggers need to know of it."""

    # Only the last batch of an optimiser step has one.
    sampler_state: SamplerState | None = None
    # The number of each clip's source. A row holds several clips if they were joined.
    sources: list[int] = field(default_factory=list)
    # The corpus's number for each of `skipped`, unless its rows are streamed.
    skipped_rows: list[int] = field(default_factory=list)
    # With data.profile, the seconds that each stage of loading took.
    seconds: dict[str, float] = field(default_factory=dict)

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        # Lightning asks for a copy that does not wait only when a batch is a bare tensor.
        return super().to(
            device, non_blocking or (torch.device(device).type == "cuda" and self.audio.is_pinned())
        )


class BatchDataset(Dataset):
    """`dataset[indices]` reads those rows of `index`, and augments, joins and respells them if it is to.

    With `is_screened`, it skips the rows whose audio `check` would call an error.
    """

    def __init__(
        self,
        model: Model,
        index: RowIndex,
        *,
        augmentation: Augmentation | None = None,
        splitter: BpeDropout | None = None,
        join_share: float = 0.0,
        is_screened: bool = False,
        profile: bool = False,
    ) -> None:
        # The network stays out of this object, which spawned workers get as a pickle.
        self._dataset = PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt)
        self._max_samples, self._max_tokens = model.network.encoder.max_samples, model.max_tokens
        self._index, self._augmentation, self._splitter = index, augmentation, splitter
        self._join_share, self._is_screened, self._profile = join_share, is_screened, profile

    def __getitem__(self, indices: BatchIndices) -> SampledBatch:
        if not self._profile:
            return self._make(indices)
        # What no other stage claims is collating.
        with profile_stages() as seconds, timed("collate"):
            batch = self._make(indices)
        batch.seconds = dict(seconds)
        return batch

    def _make(self, indices: BatchIndices) -> SampledBatch:
        batch = self._read(indices)
        if self._augmentation:
            with timed("augment"):
                self._augment(batch, self._augmentation)
        # All of a batch is joined or none, so that its rows stay alike in length.
        generator = np.random.default_rng([batch.seed or 0, 2])
        if len(batch.audio) > 1 and generator.random() < self._join_share:
            batch = concatenate_clips(
                batch, self._dataset.prompt, self._max_samples, self._max_tokens, generator
            )
        if self._splitter is not None:
            with timed("tokenise"):
                self._split_tokens(batch, self._splitter)
        return batch

    def _read(self, indices: BatchIndices) -> SampledBatch:
        index = self._index
        with timed("read"):
            rows = [
                (index.source_of(row), index[row]) if isinstance(row, int) else row for row in indices.rows
            ]
        cuts = [row.cut for _, row in rows]
        with timed("decode"):
            loaded = load_each(cuts)
            if self._is_screened:
                loaded = [_screened(row, samples) for (_, row), samples in zip(rows, loaded, strict=True)]
        if indices.texts:
            cuts = list(map(with_styled_texts, cuts, indices.texts))
        plain = self._dataset.batch_of(cuts, loaded)
        failed = {problem.where for problem in plain.skipped}
        numbered = zip(indices.rows, rows, strict=True)
        return SampledBatch(
            **vars(replace(plain, seed=indices.seed)),
            sampler_state=indices.sampler_state,
            sources=[source for source, row in rows if row.where not in failed],
            skipped_rows=[n for n, (_, row) in numbered if isinstance(n, int) and row.where in failed],
        )

    def _augment(self, batch: SampledBatch, augmentation: Augmentation) -> None:
        generator, clips = np.random.default_rng(batch.seed), []
        for padded, length, cut in zip(batch.audio.numpy(), batch.audio_lens, batch.cuts or (), strict=True):
            # A change of speed would make the times in the text untrue.
            is_timed = self._dataset.prompt.is_timed(slots_of(cut))
            clips.append(
                augmentation.apply(padded[:length], generator, self._max_samples, keep_times=is_timed)
            )
        batch.audio, batch.audio_lens = collate(clips, 0.0, torch.float32)

    def _split_tokens(self, batch: SampledBatch, splitter: BpeDropout) -> None:
        generator, rows = np.random.default_rng([batch.seed or 0, 1]), []
        lengths = zip(batch.prompt_lens.tolist(), batch.prompted_transcript_lens.tolist(), strict=True)
        for tokens, (start, end) in zip(batch.prompted_transcript.tolist(), lengths, strict=True):
            spelt = tokens[:start] + splitter.split(tokens[start:end], generator)
            rows.append(spelt if len(spelt) <= self._max_tokens else tokens[:end])
        pad_id = self._dataset.tokenizer.pad_id
        batch.prompted_transcript, batch.prompted_transcript_lens = collate(rows, pad_id, torch.long)
        answers = [row[start:-1] for row, start in zip(rows, batch.prompt_lens.tolist(), strict=True)]
        batch.transcript, batch.transcript_lens = collate(answers, pad_id, torch.long)


def _screened(row: Row, samples: np.ndarray | InputError) -> np.ndarray | InputError:
    try:
        if isinstance(samples, np.ndarray):
            require_usable(row, samples)
    except InputError as error:
        return error
    return samples


def make_loader(
    dataset: Dataset, sampler: Sampler, settings: DataSettings, device: torch.device
) -> DataLoader:
    """`device` is where the batches are going."""
    if (num_workers := settings.num_workers) is None:
        # On a processor, workers would only take cores from the network.
        num_workers = 0 if device.type == "cpu" else min(4, os.cpu_count() or 1)
    dataset, context = for_workers(dataset) if num_workers else (dataset, None)
    return DataLoader(
        dataset,
        sampler=sampler,
        batch_size=None,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        prefetch_factor=settings.prefetch_factor if num_workers else None,
        worker_init_fn=start_worker,
        multiprocessing_context=context,
        pin_memory=device.type == "cuda" if settings.pin_memory is None else settings.pin_memory,
    )
