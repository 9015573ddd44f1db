"""The sampler for sources that can only be read from the start of a shard, such as Hub streams.

Their rows have no numbers to share out. So each rank reads its own shards through a shuffle buffer, and the
batches depend on the number of ranks.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from nemo_like.data.corpus import Corpus
from nemo_like.data.cuts import Row
from nemo_like.data.packing import into_windows
from nemo_like.data.sampler import (
    BatchRows,
    BucketedBatches,
    RankLayout,
    SamplerState,
    TrainingLimits,
    TrainingSampler,
)
from nemo_like.errors import InputError, Problem
from nemo_like.logging import warn
from nemo_like.parallel import read_ahead

_SHUFFLE_BUFFER = 1_000


def require_streamable(limits: TrainingLimits, tokens_per_epoch: int | None) -> None:
    """Refuses limits that need the length of the data."""
    if tokens_per_epoch is None and limits.max_steps is None:
        raise InputError(
            "data.train has a sequential source, whose length is not known. "
            "Set trainer.max_steps, or data.tokens_per_epoch with trainer.max_epochs."
        )
    if limits.limit_train_batches is not None:
        raise InputError(
            "data.train has a sequential source, which has no batches to count. "
            "Set data.tokens_per_epoch in place of trainer.limit_train_batches."
        )


class _StreamedBatch(NamedTuple):
    # Each with the number of its source.
    rows: list[tuple[int, Row]]
    num_targets: int
    # For each source, the shards that lie wholly before this batch's buffer.
    shards: tuple[int, ...]


class StreamingSampler(TrainingSampler):
    """A `TrainingSampler` for a corpus with a sequential source. `batches` covers only its first rows.

    An epoch ends by the target tokens of all ranks, which `sum_over_ranks` adds up.
    """

    def __init__(self, *arguments: Any, sum_over_ranks: Callable[[int], int], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._sum_over_ranks = sum_over_ranks
        self._stream: Iterator[_StreamedBatch] | None = None

    @cached_property
    def _steps_per_epoch(self) -> float:
        """Guessed from the first rows. The schedule follows the tokens, so an error hardly matters."""
        if (tokens_per_epoch := self._settings.tokens_per_epoch) is None:
            return math.inf
        tokens_per_batch = self.batches.sums(self._corpus.num_targets[self._rows], 0).mean()
        return math.ceil(tokens_per_epoch / (tokens_per_batch * self.size.num_batches))

    def steps_in(self, num_epochs: int) -> float:
        return num_epochs * self._steps_per_epoch

    def _rest_of_epoch(self, state: SamplerState) -> Iterator[tuple[BatchRows, int, SamplerState | None]]:
        (rank, num_ranks, accumulation), epoch = self._layout, state.epoch
        self._stream = self._stream or self._read_from(state)
        while state.epoch == epoch and state.step < self.total_steps:
            batches = list(itertools.islice(self._stream, accumulation))
            first, state = state.position + rank, self._state_after(state, batches)
            for place, batch in enumerate(batches):
                yield batch.rows, first + place * num_ranks, state if batch is batches[-1] else None

    def _state_after(self, state: SamplerState, batches: list[_StreamedBatch]) -> SamplerState:
        """`batches` are this rank's part of a step."""
        position, shards = state.position + self._layout.num_ranks * len(batches), batches[-1].shards
        if (tokens_per_epoch := self._settings.tokens_per_epoch) is None:
            step = position / self.size.num_batches
            return SamplerState(position, step, 0, step, 0, shards)
        tokens = state.tokens + self._sum_over_ranks(sum(batch.num_targets for batch in batches))
        epoch, tokens = (state.epoch + 1, 0) if tokens >= tokens_per_epoch else (state.epoch, tokens)
        epoch_step = tokens / tokens_per_epoch * self._steps_per_epoch
        return SamplerState(position, self.steps_in(epoch) + epoch_step, epoch, epoch_step, tokens, shards)

    def _read_from(self, state: SamplerState) -> Iterator[_StreamedBatch]:
        """This rank's endless batches. A thread reads the next buffer while this one is trained on."""
        generator = np.random.default_rng([self._seed, state.position, self._layout.rank])
        reader = _ShardReader(self._corpus, self._shares, self._layout, state.shards, self._seed, generator)
        size = self._settings.shuffle_buffer or _SHUFFLE_BUFFER
        for buffer in read_ahead(partial(reader.fill, size)):
            for problem in buffer.problems:
                if problem.where not in self._corpus.skipped:
                    warn(f"skipped {problem}")
            self._corpus.count_skipped(buffer.problems, num_read=buffer.num_read)
            yield from self._batches_of(buffer)

    def _batches_of(self, buffer: "_Buffer") -> Iterator[_StreamedBatch]:
        sources, rows, num_tokens, num_targets = zip(*buffer.rows, strict=True)
        lengths = self._lengths(np.array([row.cut.duration for row in rows]), np.array(num_tokens))
        batches = BucketedBatches(lengths, self.size.batch_duration, buffer.seed)
        for index in range(batches.batches_per_pass):
            own = batches[index]
            yield _StreamedBatch(
                [(sources[n], rows[n]) for n in own], sum(num_targets[n] for n in own), buffer.shards
            )


class _Buffer(NamedTuple):
    # Each row's source, the row, and its numbers of tokens and of targets.
    rows: list[tuple[int, Row, int, int]]
    shards: tuple[int, ...]
    seed: int
    # The rows that were read to fill it, and those of them that cannot be used.
    num_read: int
    problems: list[Problem]


class _ShardReader:
    """Fills one rank's shuffle buffers with usable rows, drawn from the sources by their shares."""

    def __init__(
        self,
        corpus: Corpus,
        shares: Sequence[float],
        layout: RankLayout,
        shards_read: Sequence[int],
        seed: int,
        generator: np.random.Generator,
    ) -> None:
        """`seed` orders the shards, so all ranks have the same one. `generator` is this rank's own."""
        self._corpus, self._shares, self._layout = corpus, shares, layout
        self._seed, self._generator = seed, generator
        self._shards_read = list(shards_read or [0] * len(shares))
        self._sources = [self._usable_rows(number) for number in range(len(shares))]
        self._num_read = 0
        self._problems: list[Problem] = []

    def fill(self, size: int) -> _Buffer:
        shards, self._num_read, self._problems = tuple(self._shards_read), 0, []
        drawn = self._generator.choice(len(self._sources), size, p=self._shares).tolist()
        rows = [(number, *next(self._sources[number])) for number in drawn]
        return _Buffer(rows, shards, int(self._generator.integers(2**32)), self._num_read, self._problems)

    def _usable_rows(self, number: int) -> Iterator[tuple[Row, int, int]]:
        """One source's rows without end, each with its numbers of tokens and of targets."""
        corpus, indexed = self._corpus, self._corpus.index.sources[number]
        num_barren = 0
        for rows in self._shards(number) if indexed.is_streamed else self._passes(number):
            num_barren += 1
            for row in map(corpus.in_language, rows):
                self._num_read += 1
                try:
                    tokens = corpus.screen(row)
                except InputError as error:
                    self._problems.append(Problem(row.where, str(error)))
                    continue
                if isinstance(tokens, str):
                    corpus.count_filtered(row, tokens)
                else:
                    num_barren, length = 0, len(tokens.prompted_transcript)
                    yield row, length, length - len(tokens.prompt)
            if num_barren > 2 * indexed.source.num_shards:
                raise InputError(
                    f"data.train: the source {indexed.name} has no usable row for rank {self._layout.rank}. "
                    "Give more rows, or use fewer devices."
                )

    def _shards(self, number: int) -> Iterator[Iterator[Row]]:
        """This rank's shards of a sequential source, in a new order each time round."""
        source, (rank, num_ranks, _) = self._corpus.index.sources[number].source, self._layout
        # With fewer shards than ranks, every rank reads every shard and keeps its share of the rows.
        is_split = source.num_shards >= num_ranks
        while True:
            cycle, place = divmod(self._shards_read[number] + rank * is_split, source.num_shards)
            shard = np.random.default_rng([self._seed, number, cycle]).permutation(source.num_shards)[place]
            records = source.records(int(shard))
            own = records if is_split else itertools.islice(records, rank, None, num_ranks)
            is_timed = source.spec.pipeline == "timestamped"
            yield into_windows(map(source.resolve, own), self._corpus.window_seconds, is_timed)
            self._shards_read[number] += num_ranks if is_split else 1

    def _passes(self, number: int) -> Iterator[Iterator[Row]]:
        """Shuffled passes over an ordinary source that is mixed with a sequential one."""
        usable, (start, stop) = self._corpus.usable, self._corpus.index.starts[number : number + 2]
        own = usable[(usable >= start) & (usable < stop)]
        while True:
            yield (self._corpus.index[int(row)] for row in self._generator.permutation(own))
