"""SpeechDataModule: screens the rows, holds some out, and deals the stream's batches to the ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lhotse.cut import Cut
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.augmentation import change_speed
from nemo_like.data.batch import PromptedAudioToTextMiniBatch
from nemo_like.data.dataset import PromptedAudioToTextLhotseDataset, tokenize
from nemo_like.data.rows import Row
from nemo_like.data.split import hold_out
from nemo_like.data.stream import BatchStream
from nemo_like.errors import InputError, Problem, require_at_least
from nemo_like.inference.transcriber import default_batch_size
from nemo_like.model import Model
from nemo_like.text.languages import resolve_language
from nemo_like.training import defaults
from nemo_like.training.corpus import Corpus, Sources

# A batch's cuts and its seed. With no cuts it is a filler, which has no weight.
_Order = tuple[list[Cut], int | None]


class _Batches(Dataset):
    def __init__(self, model: Model, speed_change: float) -> None:
        self.speed_change, self.max_samples = speed_change, model.network.encoder.max_samples
        self.dataset = PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt)

    def __getitem__(self, order: _Order) -> PromptedAudioToTextMiniBatch:
        cuts, seed = order
        batch = self.dataset[cuts]
        batch.seed = seed
        # Only training batches have a seed.
        is_changed = self.speed_change and seed is not None
        return change_speed(batch, self.speed_change, self.max_samples) if is_changed else batch


class _Dealer(DistributedSampler):
    """Already deals to one rank. Being a DistributedSampler stops Lightning from wrapping it in another."""

    def __init__(self, deal: Callable[[], Iterator[_Order]], length: int) -> None:
        self._deal, self._length, self.shuffle = deal, length, False

    def __iter__(self) -> Iterator[Any]:
        return self._deal()

    def __len__(self) -> int:
        return self._length


def _cuts(rows: Sequence[Row]) -> list[Cut]:
    return [row.cut for row in rows if row.cut is not None]


class SpeechDataModule(LightningDataModule):
    """`train` and `val` are each a path, a CutSet, or a list of those or of `{path, language}`.

    The sources are read here, so that a fault shows before anything is trained.
    """

    def __init__(
        self,
        model: Model,
        train: Sources,
        val: Sources | None = None,
        *,
        language: str | None = None,
        batch_duration: float | None = None,
        num_workers: int | None = None,
        speed_change: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_at_least("data.batch_duration", batch_duration, 0.1)
        require_at_least("data.num_workers", num_workers, 0)
        if not 0 <= (speed_change or 0) <= 0.5:
            raise InputError(f"data.speed_change cannot be {speed_change}. Give a share from 0 to 0.5.")
        require_at_least("seed", seed, 0)
        if language is not None:
            language = resolve_language(language, model.prompt.languages, "data.language")
        self._model, self._batch_duration, self._num_workers = model, batch_duration, num_workers
        self._seed, self._speed_change = seed, speed_change or 0.0
        self._resumed_step = 0

        self.train_corpus = Corpus("data.train", train, model)
        self.val_corpus = self.train_corpus if val is None else Corpus("data.val", val, model)
        self.language = self.train_corpus.fill_language(language)
        self.train_corpus.drop_unusable(for_training=True)
        self.train_rows = self.train_corpus.rows
        self.held_out_by: str | None = None
        if val is None:
            self._hold_out()
        else:
            self.val_corpus.fill_language(self.language)
            self.val_corpus.drop_unusable(for_training=False)
            self.val_rows = self.val_corpus.rows
        self.train_cuts = _cuts(self.train_rows)

    def _hold_out(self) -> None:
        rows = self.train_rows
        if len(rows) < 2:
            raise InputError("data.train has one row, so none can be held out. Add rows, or set data.val.")
        held, self.held_out_by = hold_out(_cuts(rows), self._seed)
        self.train_rows = [row for index, row in enumerate(rows) if index not in held]
        self.val_rows = [row for index, row in enumerate(rows) if index in held]

    def answers(self) -> Iterator[list[int]]:
        """The tokens that the model is taught to write after each training prompt."""
        for cut in self.train_cuts:
            tokens = tokenize(cut, self._model.tokenizer, self._model.prompt)
            yield tokens.prompted_transcript[len(tokens.prompt) :]

    def plan(self, window: str) -> tuple[BatchStream, float]:
        """The stream of batches for a training window, and the padded seconds that each may hold."""
        lengths = torch.tensor([round(cut.duration * SAMPLE_RATE) for cut in self.train_cuts])
        seconds = np.asarray(self._model.network.encoder.padded_samples(lengths, window)) / SAMPLE_RATE
        batch_duration = self._batch_duration or defaults.batch_duration(seconds)
        return BatchStream(seconds, batch_duration, self._seed), batch_duration

    def _layout(self) -> tuple[int, int, int]:
        """This rank, the number of ranks, and the batches that each accumulates for a step."""
        trainer = self.trainer
        if trainer is None:
            return 0, 1, 1
        return trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches

    def _step(self) -> int:
        # Workers start to prefetch before Lightning has restored its own count from a checkpoint.
        return max(self.trainer.global_step if self.trainer else 0, self._resumed_step)

    def _loader(self, deal: Callable[[], Iterator[_Order]], length: int) -> DataLoader:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        workers = defaults.num_workers(device) if self._num_workers is None else self._num_workers
        return DataLoader(
            _Batches(self._model, self._speed_change),
            sampler=_Dealer(deal, length),
            batch_size=None,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
        )

    def train_dataloader(self) -> DataLoader:
        trainer = self.trainer
        stream, _ = self.plan(getattr(trainer and trainer.lightning_module, "window", "fit"))
        rank, num_ranks, accumulation = self._layout()
        step_size = num_ranks * accumulation
        steps_per_pass = math.ceil(stream.batches_per_pass / step_size)

        def deal() -> Iterator[_Order]:
            # The step count is the only state, so a resumed run starts at its next batch and reads no other.
            number, step = divmod(self._step(), steps_per_pass)
            for place in range(step * step_size + rank, steps_per_pass * step_size, num_ranks):
                index = number * stream.batches_per_pass + place
                rows = stream[index] if place < stream.batches_per_pass else []
                yield [self.train_cuts[row] for row in rows], stream.seed_of(index)

        return self._loader(deal, steps_per_pass * accumulation)

    def val_dataloader(self) -> DataLoader:
        size = default_batch_size(self._model)
        cuts = sorted(_cuts(self.val_rows), key=lambda cut: -cut.duration)
        # A recording of several windows fills a batch by itself.
        batches = [[cut] for cut in cuts if cut.duration > self._model.max_seconds]
        batches += [cuts[start : start + size] for start in range(len(batches), len(cuts), size)]
        rank, num_ranks, _ = self._layout()
        # Fillers, not repeated rows, give every rank as many batches.
        batches += [[]] * (-len(batches) % num_ranks)
        own: list[_Order] = [(batch, None) for batch in batches[rank::num_ranks]]
        return self._loader(lambda: iter(own), len(own))

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        is_training = self.trainer is None or self.trainer.training
        (self.train_corpus if is_training else self.val_corpus).count_skipped(batch.skipped)
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step(),
            "skipped": {
                corpus.setting: {where: problem.reason for where, problem in corpus.skipped.items()}
                for corpus in (self.train_corpus, self.val_corpus)
            },
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_step = state_dict["step"]
        for corpus in (self.train_corpus, self.val_corpus):
            stored = state_dict["skipped"].get(corpus.setting, {})
            # Only rows that passed the screening: the others have just been counted again.
            corpus.count_skipped(Problem(r.where, stored[r.where]) for r in corpus.rows if r.where in stored)

    def teardown(self, stage: str) -> None:
        self._resumed_step = 0
