"""The feed for sources that can only be read from the start of a shard, such as Hub streams."""

import itertools
import math
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_like.data.corpus import Corpus
from nemo_like.data.cuts import Row
from nemo_like.data.packing import into_windows
from nemo_like.data.sampler import BatchIndices, BucketedBatches, Feed, RankLayout, SamplerState, batch_seed
from nemo_like.errors import InputError, Problem
from nemo_like.logging import warn


@dataclass(frozen=True)
class _Batch:
    rows: list[tuple[int, Row]]
    num_targets: int
    # For each source, the shards that lie wholly before this batch's buffer.
    shards: tuple[int, ...]


@dataclass(frozen=True)
class Buffering:
    size: int
    shares: Sequence[float]
    batch_duration: float
    # The length that bounds a batch, from rows' seconds and tokens.
    measure: Callable[[np.ndarray, np.ndarray], np.ndarray]


class _Reader:
    """One rank's endless batches. It fills the shuffle buffer, deals all of it, and fills it again."""

    def __init__(
        self, corpus: Corpus, buffering: Buffering, seed: int, mark: SamplerState, layout: RankLayout
    ) -> None:
        self._corpus, self._buffering, self._seed, self._layout = corpus, buffering, seed, layout
        self._generator = np.random.default_rng([seed, mark.position, layout.rank])
        self._shards = list(mark.shards or [0] * len(corpus.index.sources))
        self._sources = [self._usable(index) for index in range(len(self._shards))]
        self._num_read = 0
        self._problems: list[Problem] = []

    def _indexed(self, index: int) -> Iterator[Iterator[Row]]:
        usable, (start, stop) = self._corpus.usable, self._corpus.index.starts[index : index + 2]
        own = usable[(usable >= start) & (usable < stop)]
        while True:
            yield (self._corpus.index[int(number)] for number in self._generator.permutation(own))

    def _streamed(self, index: int) -> Iterator[Iterator[Row]]:
        source = self._corpus.index.sources[index].source
        rank, num_ranks, _ = self._layout
        # With fewer shards than ranks, every rank reads every shard and keeps its share of the rows.
        is_split = source.num_shards >= num_ranks
        while True:
            cycle, place = divmod(self._shards[index] + rank * is_split, source.num_shards)
            shard = np.random.default_rng([self._seed, index, cycle]).permutation(source.num_shards)[place]
            records = source.records(int(shard))
            own = records if is_split else itertools.islice(records, rank, None, num_ranks)
            is_timed = source.spec.pipeline == "timestamped"
            yield into_windows(map(source.resolve, own), self._corpus.window_seconds, is_timed)
            self._shards[index] += num_ranks if is_split else 1

    def _usable(self, index: int) -> Iterator[tuple[Row, int, int]]:
        part, num_barren = self._corpus.index.sources[index], 0
        for rows in self._streamed(index) if part.is_streamed else self._indexed(index):
            num_barren += 1
            for row in map(self._corpus.in_language, rows):
                self._num_read += 1
                try:
                    tokens = self._corpus.screen(row)
                except InputError as error:
                    self._problems.append(Problem(row.where, str(error)))
                    continue
                if isinstance(tokens, str):
                    self._corpus.count_filtered(row, tokens)
                else:
                    num_barren, length = 0, len(tokens.prompted_transcript)
                    yield row, length, length - len(tokens.prompt)
            if num_barren > 2 * part.source.num_shards:
                raise InputError(
                    f"data.train: the source {part.name} has no usable row for rank {self._layout.rank}. "
                    "Give more rows, or use fewer devices."
                )

    def fill(self) -> tuple[list[_Batch], int, list[Problem]]:
        """A buffer's batches, and the rows read and the problems met in filling it."""
        buffering, shards = self._buffering, tuple(self._shards)
        self._num_read, self._problems = 0, []
        choices = self._generator.choice(len(self._sources), buffering.size, p=buffering.shares).tolist()
        rows, num_tokens, num_targets = zip(*(next(self._sources[choice]) for choice in choices), strict=True)
        lengths = buffering.measure(np.array([row.cut.duration for row in rows]), np.array(num_tokens))
        stream = BucketedBatches(lengths, buffering.batch_duration, int(self._generator.integers(2**32)))
        batches = [
            _Batch([(choices[n], rows[n]) for n in stream[i]], sum(num_targets[n] for n in stream[i]), shards)
            for i in range(stream.batches_per_pass)
        ]
        return batches, self._num_read, self._problems


def _read_ahead(reader: _Reader, wanted: queue.SimpleQueue, filled: queue.SimpleQueue) -> None:
    while wanted.get():
        try:
            filled.put(reader.fill())
        except Exception as error:  # Raised again where the buffer is waited for.
            filled.put(error)


class SequentialFeed(Feed):
    """Each rank batches its own shards, so the batches depend on the number of ranks."""

    def __init__(
        self,
        corpus: Corpus,
        buffering: Buffering,
        seed: int,
        step_size: int,
        *,
        tokens_per_epoch: int | None,
        tokens_per_batch: float,
        sum_over_ranks: Callable[[int], int],
    ) -> None:
        self._corpus, self._buffering, self._seed, self.step_size = corpus, buffering, seed, step_size
        self._tokens_per_epoch, self._sum_over_ranks = tokens_per_epoch, sum_over_ranks
        # From the first rows. The schedule follows the tokens, so an error in it changes only its grain.
        self._steps_per_epoch = math.inf
        if tokens_per_epoch is not None:
            self._steps_per_epoch = math.ceil(tokens_per_epoch / (tokens_per_batch * step_size))
        self._batches: Iterator[_Batch] | None = None

    def steps_in(self, num_epochs: int) -> float:
        return num_epochs * self._steps_per_epoch

    def _read(self, mark: SamplerState, layout: RankLayout) -> Iterator[_Batch]:
        wanted: queue.SimpleQueue = queue.SimpleQueue()
        filled: queue.SimpleQueue = queue.SimpleQueue()
        reader = _Reader(self._corpus, self._buffering, self._seed, mark, layout)
        threading.Thread(target=_read_ahead, args=(reader, wanted, filled), daemon=True).start()
        weakref.finalize(self, wanted.put, False)
        wanted.put(True)
        while True:
            if isinstance(result := filled.get(), Exception):
                raise result
            wanted.put(True)
            batches, num_read, problems = result
            for problem in problems:
                if problem.where not in self._corpus.skipped:
                    warn(f"skipped {problem}")
            self._corpus.count_skipped(problems, num_read=num_read)
            yield from batches

    def _after(self, mark: SamplerState, batches: list[_Batch], layout: RankLayout) -> SamplerState:
        position, shards = mark.position + layout.step_size, batches[-1].shards
        if self._tokens_per_epoch is None:
            return SamplerState(position, position / self.step_size, 0, position / self.step_size, 0, shards)
        tokens = mark.tokens + self._sum_over_ranks(sum(batch.num_targets for batch in batches))
        epoch, tokens = (mark.epoch + 1, 0) if tokens >= self._tokens_per_epoch else (mark.epoch, tokens)
        epoch_step = tokens / self._tokens_per_epoch * self._steps_per_epoch
        return SamplerState(position, self.steps_in(epoch) + epoch_step, epoch, epoch_step, tokens, shards)

    def orders(self, mark: SamplerState, layout: RankLayout) -> Iterator[BatchIndices]:
        self._batches = self._batches or self._read(mark, layout)
        epoch = mark.epoch
        while mark.epoch == epoch and mark.step < self.last_step:
            batches = list(itertools.islice(self._batches, layout.accumulation))
            first, mark = mark.position + layout.rank, self._after(mark, batches, layout)
            for place, batch in enumerate(batches):
                seed = batch_seed(self._seed, first + place * layout.num_ranks)
                yield BatchIndices(batch.rows, seed, mark if batch is batches[-1] else None)
