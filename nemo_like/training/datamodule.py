"""SpeechDataModule: screens the rows, holds some out, and deals the stream's batches to the ranks."""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from nemo_like.data.augment import Augmentation
from nemo_like.data.batching import Batching, BatchingOptions
from nemo_like.data.config import DataSettings
from nemo_like.data.corpus import Corpus, warn_of_overlap, warn_of_validating_on
from nemo_like.data.cuts import Row
from nemo_like.data.index import RowIndex, Sources
from nemo_like.data.loader import BatchDataset, Dealer, SampledBatch, start_worker
from nemo_like.data.overlap import AudioIndex
from nemo_like.data.sampler import BatchIndices, Feed, IndexedFeed, RankLayout, SamplerState, empty_step
from nemo_like.errors import InputError, Problem, require_at_least, require_choice
from nemo_like.files import PathLike
from nemo_like.inference.language import detect_languages
from nemo_like.inference.transcribe import default_batch_size
from nemo_like.logging import notice
from nemo_like.model import Model
from nemo_like.parallel import chunked
from nemo_like.text.languages import resolve_language
from nemo_like.text.tokenizer import BpeDropout
from nemo_like.training import defaults, ranks
from nemo_like.training.distill.dataset import DistillationDataset
from nemo_like.training.distill.labels import LabelStore, PseudoLabels
from nemo_like.training.distill.replay import SHIPPED, Replay, is_users_own, own_replay, shipped_replay
from nemo_like.training.distill.restyle import STYLES, Restyler
from nemo_like.training.distill.speech import UnlabelledSpeech


class SpeechDataModule(LightningDataModule):
    """`train`, `val` and `test` are each a source or a list of them. The keywords are the `data.*` settings.

    The sources are read here, so that a fault shows before anything is trained. The model labels the replay
    and restyles the text here too, while it is still the starting model. `general` is the rows of
    general speech that a run scores, by setting. Their audio, like that of `test`, is kept out of training.
    """

    def __init__(
        self,
        model: Model,
        train: Sources | RowIndex,
        val: Sources | RowIndex | None = None,
        test: Sources | RowIndex | None = None,
        *,
        replay: Sources | None = SHIPPED,
        replay_ratio: float | None = None,
        style: str = "auto",
        join_share: float = defaults.JOIN_SHARE,
        screen: bool = True,
        general: Mapping[str, Iterable[Row]] | None = None,
        language: str | None = None,
        codec: str | None = None,
        batch_duration: float | str | None = None,
        batch_tokens: int | None = None,
        temperature: float = 1.0,
        tokens_per_epoch: int | None = None,
        shuffle_buffer: int | None = None,
        min_duration: float | None = None,
        max_duration: float | None = None,
        min_tokens_per_second: float | None = None,
        max_tokens_per_second: float | None = None,
        speed_change: float | None = None,
        gain_db: float = 0.0,
        noise: PathLike | None = None,
        noise_share: float = 0.5,
        reverb_share: float = 0.0,
        telephone_share: float = 0.0,
        token_splitting: float = 0.0,
        num_workers: int | None = None,
        pin_memory: bool | None = None,
        prefetch_factor: int = 2,
        profile: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        options = BatchingOptions(
            batch_duration, batch_tokens, temperature, tokens_per_epoch, shuffle_buffer, seed
        )
        settings = DataSettings(
            screen=screen,
            min_duration=min_duration,
            max_duration=max_duration,
            min_tokens_per_second=min_tokens_per_second,
            max_tokens_per_second=max_tokens_per_second,
            speed_change=speed_change,
            gain_db=gain_db,
            noise_share=noise_share,
            reverb_share=reverb_share,
            telephone_share=telephone_share,
            noise=None if noise is None else str(noise),
        )
        self.augmentation = Augmentation(settings)
        require_at_least("data.num_workers", num_workers, 0)
        require_at_least("data.prefetch_factor", prefetch_factor, 1)
        require_at_least("data.replay_ratio", replay_ratio, 0.01)
        require_choice("data.style", style, STYLES)
        for name, share in (("token_splitting", token_splitting), ("join_share", join_share)):
            if not 0 <= share <= 1:
                raise InputError(f"data.{name} cannot be {share}. Give a share from 0 to 1.")
        self.join_share = join_share
        if language is not None:
            language = resolve_language(language, model.prompt.languages, "data.language")
        self._model, self.profile, self.token_splitting = model, profile, token_splitting
        self._num_workers, self._pin_memory, self._prefetch_factor = num_workers, pin_memory, prefetch_factor
        suppressed = {*model.suppressed_tokens, *model.suppressed_first_tokens}
        self._splitter = BpeDropout(model.tokenizer, token_splitting, suppressed) if token_splitting else None
        # Read now, so that workers need not, and a wrong folder shows at once.
        self.noise_cuts = self.augmentation.noise_cuts

        train = RowIndex.open("data.train", train, codec)
        test = None if test is None else RowIndex.open("data.test", test, codec)
        scored = {**({} if test is None else {"data.test": test}), **(general or {})}
        tested = {setting: AudioIndex(rows) for setting, rows in scored.items()}
        self.train_corpus = self.val_corpus = Corpus(
            train,
            model,
            language,
            settings,
            detect_languages=detect_languages,
            scored=tested,
        )
        self.language, self.train_rows = self.train_corpus.language, self.train_corpus.usable
        self.held_out_by: str | None = None
        if val is None:
            self.train_rows, self.val_rows, self.held_out_by = self.train_corpus.hold_out(seed)
        else:
            rows = RowIndex.open("data.val", val, codec)
            self.val_corpus = Corpus(
                rows,
                model,
                self.language,
                detect_languages=detect_languages,
                is_detected=self.train_corpus.is_detected,
            )
            self.val_rows = self.val_corpus.usable
            warn_of_validating_on(tested, self.val_corpus)
        self.batching = Batching(self.train_corpus, self.train_rows, model.network.encoder, options)
        warn_of_overlap(self.train_corpus, self.train_rows, self.val_corpus, self.val_rows)
        self.test_corpus: Corpus | None = None
        if test is not None:
            self.test_corpus = Corpus(
                test,
                model,
                self.language,
                detect_languages=detect_languages,
                is_detected=self.train_corpus.is_detected,
            )
            warn_of_overlap(self.train_corpus, self.train_rows, self.test_corpus, self.test_corpus.usable)
        if self.batching.is_sequential:
            notice(
                "data.train has a sequential source. Its shards are split among the ranks, and a resumed run "
                "starts at the beginning of a shard, so it repeats some rows."
            )

        # A student's run sets this: the lessons that the training rows stand for.
        self.distilled: PseudoLabels | None = None
        store = LabelStore(model, model.device)
        self.restyle(style, store)
        self.replay: Replay | None = None
        if is_users_own(replay):
            rows = RowIndex.open("data.replay", replay, codec, needs_text=False)
            assumed = None if model.prompt.language_probe else self.language
            speech = UnlabelledSpeech(rows, model, assumed, max_hours=defaults.TEACHER_HOURS, seed=seed)
            self.replay = own_replay(store, speech, replay_ratio, seed)
        elif replay == SHIPPED:
            self.replay = shipped_replay(
                store, self.batching.seconds, replay_ratio, seed, defaults.TEACHER_HOURS
            )
        self.sampler_state = SamplerState()
        # A run sets its own feed, and may ask for a step of no rows to come first.
        self.feed: Feed | None = None
        self.leads_with_empty_step = False
        self._is_planned = False
        self._stored: dict[str, Any] = {}
        self._failed_rows: dict[str, set[int]] = {"data.train": set(), "data.val": set()}

    def restyle(self, style: str, store: LabelStore) -> None:
        """Settles how the text is written for training, and so for the validation loss."""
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

    def answers(self) -> Iterator[list[int]]:
        """Between them, they hold each token that the training text has, and each that it starts with."""
        facts = self.train_corpus.stats
        yield from ([int(token)] for token in facts.first_tokens)
        yield [int(next(iter(facts.first_tokens))), *map(int, facts.answer_tokens)]

    def _layout(self) -> RankLayout:
        trainer = self.trainer
        if trainer is None:
            return RankLayout()
        return RankLayout(trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches)

    def plan(self, window: str, batch_duration: float, step_size: int, **options: Any) -> Feed:
        """Fixes the feed, for a caller who also decides when epochs and validations end."""
        self.feed = self.batching.feed(window, batch_duration, step_size, self._sum_over_ranks, **options)
        self._is_planned, self._size = True, (window, batch_duration)
        return self.feed

    def _sum_over_ranks(self, count: int) -> int:
        return count if self.trainer is None else int(ranks.reduce(self.trainer, [count], "sum")[0])

    def current_feed(self) -> Feed:
        if self.feed is None:
            window = getattr(self.trainer and self.trainer.lightning_module, "window", "fit")
            step_size = self._stored.get("step_size") or self._layout().step_size
            duration = self.batching.usual_duration(window)
            self.feed = self.batching.feed(window, duration, step_size, self._sum_over_ranks)
            self._size = (window, duration)
        return self.feed

    def _loader(
        self, batches: Dataset, deal: Callable[[], Iterator[BatchIndices]], length: int | None
    ) -> DataLoader:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        workers = defaults.num_workers(device) if self._num_workers is None else self._num_workers
        return DataLoader(
            batches,
            sampler=Dealer(deal, length),
            batch_size=None,
            num_workers=workers,
            persistent_workers=workers > 0,
            prefetch_factor=self._prefetch_factor if workers else None,
            worker_init_fn=start_worker,
            pin_memory=device.type == "cuda" if self._pin_memory is None else self._pin_memory,
        )

    def train_dataloader(self) -> DataLoader:
        feed, layout = self.current_feed(), self._layout()

        def deal() -> Iterator[BatchIndices]:
            if self.leads_with_empty_step:
                self.leads_with_empty_step = False
                yield from empty_step(self.sampler_state, layout)
            for order in feed.orders(self.sampler_state, layout):
                if self.trainer is None:  # Nothing will say which batches were used.
                    self.sampler_state = order.sampler_state or self.sampler_state
                yield dataclasses.replace(order, texts=self.train_style.texts(order.rows))

        length = None
        if (
            isinstance(feed, IndexedFeed)
            and not self._is_planned
            and not self.batching.options.tokens_per_epoch
        ):
            length = -(-feed.stream.batches_per_pass // layout.step_size) * layout.accumulation
        reader = self.train_corpus.index
        batches: Dataset = BatchDataset(
            self._model,
            reader,
            self.augmentation,
            self._splitter,
            join_share=self.join_share,
            is_screened=self.train_corpus.screens_on_loading,
            profile=self.profile,
        )
        if self.distilled is not None or self.replay is not None:
            batches = DistillationDataset(batches, self._model, *self._size, self.distilled, self.replay)
        return self._loader(batches, deal, length)

    def _scored_batches(self, corpus: Corpus, numbers: np.ndarray) -> list[list[int]]:
        size, durations, batches = default_batch_size(self._model), corpus.index.column("duration"), []
        for own in np.split(numbers, np.cumsum(corpus.counts(numbers))[:-1]):
            rows = own[np.argsort(-durations[own], kind="stable")].tolist()
            # A recording of several windows fills a batch by itself.
            long = [[row] for row in rows if durations[row] > self._model.max_seconds]
            batches += long + [rows[start : start + size] for start in range(len(long), len(rows), size)]
        return batches

    def _val_orders(self) -> list[BatchIndices]:
        batches = self._scored_batches(self.val_corpus, self.val_rows)
        return [BatchIndices(batch, texts=self._val_style.texts(batch)) for batch in batches]

    def val_batches(self, most: int) -> list[SampledBatch]:
        """An even sample of them, whatever the rank."""
        batches, orders = BatchDataset(self._model, self.val_corpus.index), self._val_orders()
        return [batches[order] for order in orders[:: -(-len(orders) // most)]]

    def _scoring_loader(self, corpus: Corpus, orders: list[BatchIndices]) -> DataLoader:
        rank, num_ranks, _ = self._layout()
        # Fillers, not repeated rows, give every rank as many batches.
        own = (orders + [BatchIndices()] * (-len(orders) % num_ranks))[rank::num_ranks]
        return self._loader(BatchDataset(self._model, corpus.index), lambda: iter(own), len(own))

    def val_dataloader(self) -> DataLoader:
        return self._scoring_loader(self.val_corpus, self._val_orders())

    def _tested(self) -> Corpus:
        if self.test_corpus is None:
            raise InputError("This SpeechDataModule has nothing to test or predict. Give it test=DATA.")
        return self.test_corpus

    def test_dataloader(self) -> DataLoader:
        corpus = self._tested()
        return self._scoring_loader(corpus, [*map(BatchIndices, self._scored_batches(corpus, corpus.usable))])

    def predict_dataloader(self) -> DataLoader:
        """The usable rows of `test`, in their order."""
        corpus, size = self._tested(), default_batch_size(self._model)
        return self._scoring_loader(corpus, [*map(BatchIndices, chunked(corpus.usable.tolist(), size))])

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        trainer = self.trainer
        if trainer is not None and (trainer.testing or trainer.predicting):
            if self.test_corpus is not None and isinstance(batch, SampledBatch):
                self.test_corpus.count_skipped(batch.skipped)
            return batch
        corpus = self.train_corpus if trainer is None or trainer.training else self.val_corpus
        corpus.count_skipped(batch.skipped)
        if isinstance(batch, SampledBatch):
            self._failed_rows[corpus.setting].update(batch.skipped_rows)
            # Here, and not as batches are dealt, since workers run ahead.
            self.sampler_state = batch.sampler_state or self.sampler_state
        return batch

    def setup(self, stage: str) -> None:
        if (
            stage == "fit"
            and not self._is_planned
            and self.trainer is not None
            and not self.trainer.global_step
        ):
            self.sampler_state, self.feed, self._stored = SamplerState(), None, {}

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it: each has met its own unreadable rows, and has read its own shards."""
        corpora = {corpus.setting: corpus for corpus in (self.train_corpus, self.val_corpus)}
        failed = {
            setting: {row: corpus.skipped[corpus[row].where].reason for row in self._failed_rows[setting]}
            for setting, corpus in corpora.items()
        }
        corpus, is_sequential = self.train_corpus, self.batching.is_sequential
        streamed = corpus.skipped_elsewhere | corpus.skipped if is_sequential else {}
        own = (
            failed,
            {where: problem.reason for where, problem in streamed.items()},
            self.sampler_state.shards,
        )
        all_failed, all_streamed, all_shards = zip(*ranks.gather(self.trainer, own), strict=True)
        state = {
            "mark": self.sampler_state._replace(
                shards=tuple(map(min, zip(*all_shards, strict=True)))
            )._asdict(),
            "step_size": self.current_feed().step_size,
            "failed_rows": {name: dict(ChainMap(*(rank[name] for rank in all_failed))) for name in failed},
            "failed_streamed": dict(ChainMap(*all_streamed)),
        }
        self._take_failed(state)
        return state

    def _take_failed(self, state: dict[str, Any]) -> None:
        """By number, since a row's place in messages changes when its data is moved."""
        for corpus in (self.train_corpus, self.val_corpus):
            reasons = state["failed_rows"][corpus.setting]
            self._failed_rows[corpus.setting].update(reasons)
            corpus.count_skipped(
                Problem(corpus[row].where, reason) for row, reason in sorted(reasons.items())
            )
        streamed = state["failed_streamed"]
        self.train_corpus.note_skipped_elsewhere(Problem(where, why) for where, why in streamed.items())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored, self.sampler_state = dict(state_dict), SamplerState(**state_dict["mark"])
        self.feed = self.feed if self._is_planned else None
        self._take_failed(state_dict)
