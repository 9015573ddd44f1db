"""SpeechDataModule: reads the sources, has the starting model label what it must, and makes the loaders.

A training batch goes from the sampler (`data/sampler.py`), which picks its rows, to a worker
(`data/loader.py`), which reads, augments and tokenises them. `distill/dataset.py` then adds the replay.
"""

import dataclasses
import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from nemo_like.data.augment import Augmentation
from nemo_like.data.config import DataSettings
from nemo_like.data.corpus import Corpus
from nemo_like.data.index import RowIndex, Sources
from nemo_like.data.loader import BatchDataset, SampledBatch, make_loader
from nemo_like.data.overlap import AudioIndex
from nemo_like.data.sampler import (
    BatchIndices,
    GlobalBatchSize,
    RankLayout,
    SamplerState,
    ScoringSampler,
    TrainingLimits,
    TrainingSampler,
    default_batch_duration,
    padded_seconds,
    source_shares,
)
from nemo_like.data.sources.reading import source_files
from nemo_like.data.streaming import StreamingSampler, require_streamable
from nemo_like.errors import InputError, Problem, require_at_least, suggest
from nemo_like.files import PathLike
from nemo_like.inference.batch_size import MAX_BATCH_SIZE, default_batch_size
from nemo_like.logging import notice
from nemo_like.model import Model
from nemo_like.parallel import chunked
from nemo_like.text.languages import resolve_language
from nemo_like.text.tokenizer import BpeDropout
from nemo_like.training import ranks
from nemo_like.training.config import TeacherSettings
from nemo_like.training.corpora import Corpora, Subset, SyntheticSpeech
from nemo_like.training.distill.dataset import DistillationDataset
from nemo_like.training.distill.distillation import Distillation
from nemo_like.training.distill.labels import LabelStore, PseudoLabels
from nemo_like.training.distill.restyle import Restyler, Texts


@dataclasses.dataclass(frozen=True)
class RunContext:
    """What a data module needs to know besides the `data.*` settings. The defaults suit any Trainer."""

    teacher: TeacherSettings = dataclasses.field(default_factory=TeacherSettings)
    # Where the starting model labels. None is the Trainer's device, or with no Trainer the model's.
    device: torch.device | None = None
    # A resumed run's own labels, which are used before those in the cache.
    labels: Path | None = None
    # With adapters, gives the starting model on a device as the same weights with the adapters off.
    switched_off: Callable[[torch.device], Model] | None = None
    # Starts any ranks that are not yet running, when there is labelling to divide.
    start_ranks: Callable[[], None] | None = None
    # The spoken `data.text`.
    synthetic: SyntheticSpeech | None = None
    # Whether `language` is what a teacher detected.
    is_language_detected: bool = False
    # Whether the starting model was given languages that it cannot label.
    adds_languages: bool = False
    # Whether sources are read as a run of format 3 read them.
    is_unsifted: bool = False
    # None leaves the end of training to the Trainer's own limits.
    limits: TrainingLimits | None = None
    # Has the last word on the size that follows from the settings and the Trainer.
    choose_size: Callable[[GlobalBatchSize], GlobalBatchSize] | None = None


class SpeechDataModule(LightningDataModule):
    """Turns speech with text into batches for a `SpeechModule` that trains `model`.

    `train`, `val` and `test` are each a source or a list of them. With no `val`, some of `train` is held out.
    The other keywords are the `data.*` settings. Nothing is read before `prepare_data` or `setup`, where
    `model` also labels the replay and restyles the text, so it must still be the starting model then.
    """

    def __init__(
        self,
        model: Model,
        train: Sources | RowIndex | None,
        val: Sources | RowIndex | None = None,
        test: Sources | RowIndex | None = None,
        *,
        seed: int = 0,
        context: RunContext | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        known = [field.name for field in dataclasses.fields(DataSettings)]
        for name in sorted(settings.keys() - known):
            raise InputError(f"SpeechDataModule has no setting {name}.{suggest(name, known)}")
        self.settings = DataSettings(train=train, val=val, test=test, **settings)
        require_at_least("seed", seed, 0)
        self._model, self._seed, self._context = model, seed, context or RunContext()
        if self.settings.text and self._context.synthetic is None:
            raise InputError("SpeechDataModule does not speak text. Use nemo_like.train with data.text.")
        given = self.settings.language
        self._given_language = given and resolve_language(given, model.prompt.languages, "data.language")
        self._is_read = False
        self._sampler: TrainingSampler | None = None
        self._val_texts: dict[int, Texts] = {}
        # From a checkpoint: the batches in a step when training began.
        self._first_batches_per_step: int | None = None
        # By setting, the numbers of the rows whose audio did not load.
        self._failed_rows: dict[str, set[int]] = {"data.train": set(), "data.val": set()}

    # Reading

    def prepare_data(self) -> None:
        """Builds the indexes and the labels in the cache, where the other ranks' `setup` finds them."""
        self._read()

    def setup(self, stage: str | None = None) -> None:
        """Reads the sources, the first time that it is called."""
        self._read()
        if stage == "fit" and self.trainer is not None and not self.trainer.global_step:
            # A new Trainer starts from the first batch, unless it goes on to load a checkpoint.
            self._sampler = self._first_batches_per_step = None

    def _read(self) -> None:
        if self._is_read:
            return
        settings, model, context = self.settings, self._model, self._context
        self.augmentation = Augmentation(settings)
        # Read now, so that workers need not, and a wrong folder shows at once.
        self.noise_cuts = self.augmentation.noise_cuts
        # Made now, since training changes which tokens are suppressed.
        suppressed = {*model.suppressed_tokens, *model.suppressed_first_tokens}
        splitting = settings.token_splitting
        self._splitter = BpeDropout(model.tokenizer, splitting, suppressed) if splitting else None

        device = context.device or (self.trainer.strategy.root_device if self.trainer else model.device)
        self.distillation = Distillation(
            settings,
            context.teacher,
            LabelStore(model, device, context.labels, context.switched_off, context.start_ranks),
            self._open,
            adds_languages=context.adds_languages,
            seed=self._seed,
        )
        self._read_corpora()
        self.source_shares = source_shares(self.train_corpus, self.train_rows, settings.temperature)
        if self.is_sequential:
            if context.limits is not None:
                require_streamable(context.limits, settings.tokens_per_epoch)
            notice(
                "data.train has a sequential source. Its shards are split among the ranks, and a resumed run "
                "starts at the beginning of a shard, so it repeats some rows."
            )
        # Labelling is slow, so it comes after every check.
        self._restyle()
        # Spoken text is left out: it repeats a few sentences, which are learnt by heart however long it is.
        seconds = math.inf if self.is_sequential else self.corpora.recorded_seconds
        self.replay = self.distillation.label_replay(seconds)
        self._is_read = True

    def _open(self, name: str, *, needs_text: bool = True) -> RowIndex | None:
        if (sources := getattr(self.settings, name)) is None:
            return None
        codec, is_unsifted = self.settings.codec, self._context.is_unsifted
        return RowIndex.open(f"data.{name}", sources, codec, needs_text=needs_text, is_unsifted=is_unsifted)

    def _read_corpora(self) -> None:
        """Finds the rows to train, validate and test on, and keeps scored audio out of training."""
        settings, distillation, is_student = self.settings, self.distillation, self.is_student
        scored: dict[str, AudioIndex] = {}
        if (test := self._open("test")) is not None:
            distillation.refuse_overlap(test, "data.test")
            scored["data.test"] = AudioIndex(test)
        # A student's general speech may be its own validation clips.
        if (not is_student or settings.general) and (general := distillation.general_rows()):
            scored[distillation.general_setting] = AudioIndex(general)
        self._student_labels: PseudoLabels | None = None
        if is_student:
            train_cuts, val_cuts, self._student_labels = distillation.label_for_student()
            train: RowIndex | None = RowIndex.open("data.train", train_cuts, settings.codec)
            val: RowIndex | None = RowIndex.open("data.val", val_cuts, settings.codec)
        else:
            train, val = self._open("train"), self._open("val")
        self.corpora = corpora = Corpora(
            partial(Corpus, model=self._model, detect_languages=distillation.store.detect_languages),
            settings,
            {"train": train, "val": val, "test": test},
            self._context.synthetic,
            scored,
            language=self._given_language,
            is_detected=self._context.is_language_detected,
            seed=self._seed,
        )
        self.train_corpus, self.train_rows = corpora.train.corpus, corpora.train.rows
        self.val_corpus, self.val_rows = corpora.val.corpus, corpora.val.rows
        self.language, self.held_out_by = self.train_corpus.language, corpora.val.held_out_by
        held = "the rows held out of data.train (or set data.{})"
        distillation.refuse_overlap(corpora.val, held.format("val") if self.held_out_by else "data.val")
        distillation.refuse_overlap(corpora.held_out.get("test", ()), held.format("test"))

    def _restyle(self) -> None:
        """Settles how the text is written for training, and so for the validation loss."""
        style, store = self.settings.style, self.distillation.store
        self.train_style = self._val_style = Restyler(self.train_corpus, style, store)
        if self.val_corpus is not self.train_corpus:
            self._val_style = Restyler(self.val_corpus, style if self.train_style else "as_written", store)
        if self.train_style:
            why = "" if style == "model" else "has no case or punctuation, so it "
            example = f' ("{text}")' if (text := self.train_style.example()) else ""
            notice(
                f"data.train {why}is trained with the starting model's case and punctuation{example}. "
                "data.style=as_written keeps it as it is."
            )

    # What was read

    @property
    def is_sequential(self) -> bool:
        """Whether `train` has a sequential source. `train_rows` are then only its first rows."""
        return self.train_corpus.is_streamed

    @property
    def is_student(self) -> bool:
        """Whether the teacher's labels replace the text of `train`."""
        return self._context.teacher.labels_train

    @property
    def train_durations(self) -> np.ndarray:
        return self.train_corpus.index.column("duration")[self.train_rows]

    def answers(self) -> Iterator[list[int]]:
        """Between them, they hold each token that the training text has, and each that it starts with."""
        stats = self.train_corpus.stats
        yield from ([int(token)] for token in stats.first_tokens)
        yield [int(next(iter(stats.first_tokens))), *map(int, stats.answer_tokens)]

    def input_files(self) -> Iterator[PathLike]:
        yield from filter(None, [self.settings.noise])
        for index in {*(corpus.original for corpus in self.corpora.distinct), *self.distillation.indexes()}:
            yield from (path for one in index.sources for path in source_files(one.source, ()))

    # Training batches

    @property
    def sampler(self) -> TrainingSampler:
        """It is made when first asked for, since it follows the Trainer's ranks and the module's window."""
        if self._sampler is None:
            self._read()
            window = getattr(self.trainer and self.trainer.lightning_module, "window", "fit")
            self._sampler = self.make_sampler(window, self._global_batch_size(window), self._context.limits)
        return self._sampler

    @property
    def total_steps(self) -> int | None:
        """The steps that the sampler yields before training ends. None if the Trainer's own limits end it."""
        return None if self._context.limits is None else int(self.sampler.total_steps)

    def _global_batch_size(self, window: str) -> GlobalBatchSize:
        _, num_ranks, accumulation = self._layout or RankLayout()
        if self._first_batches_per_step is not None:
            num_ranks, accumulation = 1, self._first_batches_per_step
        if (duration := self.settings.batch_duration) in (None, "auto"):
            encoder = self._model.network.encoder
            duration = default_batch_duration(padded_seconds(self.train_durations, encoder, window))
        size = GlobalBatchSize(num_ranks, accumulation, float(duration))
        return size if self._context.choose_size is None else self._context.choose_size(size)

    def make_sampler(
        self, window: str, size: GlobalBatchSize, limits: TrainingLimits | None = None
    ) -> TrainingSampler:
        """A new one, at the first batch."""
        kind: Callable[..., TrainingSampler] = TrainingSampler
        if self.is_sequential:
            kind = partial(StreamingSampler, sum_over_ranks=self._sum_over_ranks)
        return kind(
            self.train_corpus,
            self.train_rows,
            self.settings,
            encoder=self._model.network.encoder,
            window=window,
            size=size,
            seed=self._seed,
            layout=self._layout,
            limits=limits,
            texts_of=self.train_style.texts,
        )

    @property
    def _layout(self) -> RankLayout | None:
        if (trainer := self.trainer) is None:
            return None
        return RankLayout(trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches)

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _sum_over_ranks(self, count: int) -> int:
        return int(ranks.reduce(self.trainer, [count], "sum")[0])

    def train_dataloader(self) -> DataLoader:
        sampler, corpus = self.sampler, self.train_corpus
        dataset: Dataset = BatchDataset(
            self._model,
            corpus.index,
            augmentation=self.augmentation,
            splitter=self._splitter,
            join_share=self.settings.join_share,
            is_screened=corpus.screens_on_loading,
            profile=self.settings.profile,
        )
        if self._student_labels is not None or self.replay is not None:
            dataset = DistillationDataset(
                dataset,
                self._model,
                sampler.window,
                sampler.size.batch_duration,
                self._student_labels,
                self.replay,
            )
        return make_loader(dataset, sampler, self.settings, self._device)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Counts the batch as consumed, and its unreadable rows as skipped."""
        if not isinstance(batch, SampledBatch):
            return batch
        trainer = self.trainer
        if trainer is not None and (trainer.testing or trainer.predicting):
            self._require_test().corpus.count_skipped(batch.skipped)
            return batch
        corpus = self.train_corpus if trainer is None or trainer.training else self.val_corpus
        corpus.count_skipped(batch.skipped)
        self._failed_rows[corpus.setting].update(batch.skipped_rows)
        if batch.sampler_state is not None:
            self.sampler.advance_to(batch.sampler_state)
        return batch

    # Scored batches

    def val_dataloader(self) -> DataLoader:
        self._read()
        return self._scoring_loader(self.val_corpus, self._val_indices(self._scoring_batch_size))

    def test_dataloader(self) -> DataLoader:
        test = self._require_test()
        batches = self._by_length(test.corpus, test.rows, self._scoring_batch_size)
        return self._scoring_loader(test.corpus, [*map(BatchIndices, batches)])

    def predict_dataloader(self) -> DataLoader:
        """The usable rows of `test`, in their order."""
        test, size = self._require_test(), self._scoring_batch_size
        return self._scoring_loader(test.corpus, [*map(BatchIndices, chunked(test.rows.tolist(), size))])

    def val_batches(self, most: int) -> list[SampledBatch]:
        """An even sample of the validation batches, whatever the rank and the device."""
        dataset = BatchDataset(self._model, self.val_corpus.index)
        batches = self._val_indices(default_batch_size(self._model))
        return [dataset[indices] for indices in batches[:: math.ceil(len(batches) / most)]]

    def _require_test(self) -> Subset:
        self._read()
        if self.corpora.test is None:
            raise InputError("This SpeechDataModule has nothing to test or predict. Give it test=DATA.")
        return self.corpora.test

    def release_teacher(self) -> None:
        """Frees any model that restyles as rows are loaded. After it, only validation rows can be."""
        self._val_indices(default_batch_size(self._model))
        self.distillation.store.release_teacher()

    @property
    def _scoring_batch_size(self) -> int:
        """The same on every rank. A card then decodes as many of the rows at once as it has room for."""
        # A number of batches must mean the same rows on any device.
        limit = self.trainer and self.trainer.limit_val_batches
        is_whole = isinstance(limit, float) and limit == 1
        return MAX_BATCH_SIZE if self._device.type == "cuda" and is_whole else default_batch_size(self._model)

    def _val_indices(self, size: int) -> list[BatchIndices]:
        batches = self._by_length(self.val_corpus, self.val_rows, size)
        for rows in (rows for rows in batches if rows[0] not in self._val_texts):
            self._val_texts.update(zip(rows, self._val_style.texts(rows), strict=True))
        return [BatchIndices(rows, texts=[self._val_texts[row] for row in rows]) for rows in batches]

    def _by_length(self, corpus: Corpus, numbers: np.ndarray, size: int) -> list[list[int]]:
        """These rows in batches: one source after another, and the longest rows first."""
        durations, batches = corpus.index.column("duration"), []
        for own in np.split(numbers, np.cumsum(corpus.counts(numbers))[:-1]):
            rows = own[np.argsort(-durations[own], kind="stable")].tolist()
            # A recording of several windows fills a batch by itself.
            long = [[row] for row in rows if durations[row] > self._model.max_seconds]
            batches += long + [rows[start : start + size] for start in range(len(long), len(rows), size)]
        return batches

    def _scoring_loader(self, corpus: Corpus, batches: list[BatchIndices]) -> DataLoader:
        sampler = ScoringSampler(batches, self._layout or RankLayout())
        return make_loader(BatchDataset(self._model, corpus.index), sampler, self.settings, self._device)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it: each has met its own unreadable rows, and has read its own shards."""
        sampler, train = self.sampler, self.train_corpus
        failed = {
            corpus.setting: {
                n: corpus.skipped[corpus[n].where].reason for n in self._failed_rows[corpus.setting]
            }
            for corpus in (train, self.val_corpus)
        }
        streamed = train.skipped_elsewhere | train.skipped if self.is_sequential else {}
        own = (failed, {where: problem.reason for where, problem in streamed.items()}, sampler.state.shards)
        all_failed, all_streamed, all_shards = zip(*ranks.gather(self.trainer, own), strict=True)
        state = {
            "mark": sampler.state._replace(shards=tuple(map(min, zip(*all_shards, strict=True))))._asdict(),
            "step_size": sampler.size.num_batches,
            "failed_rows": {name: dict(ChainMap(*(rank[name] for rank in all_failed))) for name in failed},
            "failed_streamed": dict(ChainMap(*all_streamed)),
        }
        self._count_failed(state)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._first_batches_per_step = state_dict["step_size"]
        sampler = self._sampler
        # An open stream cannot go back.
        if sampler is not None and (
            self.is_sequential or sampler.size.num_batches != state_dict["step_size"]
        ):
            self._sampler = None
        self.sampler.advance_to(SamplerState(**state_dict["mark"]))
        self._count_failed(state_dict)

    def _count_failed(self, state: dict[str, Any]) -> None:
        """Rows are stored by number, since their place in messages changes when the data is moved."""
        for corpus in (self.train_corpus, self.val_corpus):
            reasons = state["failed_rows"][corpus.setting]
            self._failed_rows[corpus.setting].update(reasons)
            corpus.count_skipped(Problem(corpus[n].where, reason) for n, reason in sorted(reasons.items()))
        self.train_corpus.note_skipped_elsewhere(Problem(*pair) for pair in state["failed_streamed"].items())
