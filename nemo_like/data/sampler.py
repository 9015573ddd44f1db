"""The one seeded, endless stream of batches. It depends on the rows' lengths, their shares and the seed."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nemo_like.data.cuts import Row

# Rows are shuffled among batches only with rows this near in length, which bounds the padding.
_BUCKET_RATIO = 1.15
# A larger corpus is shuffled in blocks, this many rows at a time, so that the disk's cache helps.
SHUFFLE_WINDOW = 65_536
_ROWS_PER_BLOCK = 64
_ROWS_PER_LAP = 1_024
_CLIPS_PER_BATCH = 12


@dataclass(frozen=True)
class Bucket:
    rows: np.ndarray
    batch_size: int
    # Each source's rows here, and how many of them a pass takes on average. Empty if it takes each once.
    draws: list[tuple[np.ndarray, float]]

    @property
    def num_batches(self) -> int:
        most = sum(math.ceil(quota) for _, quota in self.draws) if self.draws else len(self.rows)
        return math.ceil(most / self.batch_size)


def _by_length(lengths: np.ndarray, batch_duration: float) -> list[tuple[np.ndarray, int]]:
    rows = np.argsort(lengths, kind="stable").astype(np.int32)
    lengths, buckets, end = lengths[rows], [], len(rows)
    while end:
        longest = lengths[end - 1]
        batch_size = max(1, int(batch_duration // longest))
        num_near = end - int(np.searchsorted(lengths[:end], longest / _BUCKET_RATIO))
        # Whole batches only, so that just the last bucket can have a short one.
        start = max(0, end - max(1, num_near // batch_size) * batch_size)
        buckets.append((rows[start:end], batch_size))
        end = start
    return buckets


def _interleaving(counts: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    """An order for several lists laid end to end, which spreads each evenly and keeps its own order."""
    return np.argsort(np.concatenate([(np.arange(n) + generator.random(n)) / max(n, 1) for n in counts]))


class BucketedBatches:
    """`stream[i]` is the row numbers of batch i. Every pass has equally many batches.

    A pass holds each row once. With `mixture`, each source's number of rows and share of the rows drawn, it
    holds as many rows as there are, and each source carries on from where the last pass left it.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        batch_duration: float,
        seed: int,
        *,
        mixture: Sequence[tuple[int, float]] = (),
        shuffle_window: float = SHUFFLE_WINDOW,
    ) -> None:
        self._seed, self._num_rows = seed, len(lengths)
        self._num_windows = max(1, math.ceil(len(lengths) / shuffle_window))
        self.buckets = []
        for rows, batch_size in _by_length(lengths, batch_duration):
            draws, start = [], 0
            for count, share in mixture:
                if len(own := rows[(rows >= start) & (rows < start + count)]):
                    draws.append((own, len(own) * share * len(lengths) / count))
                start += count
            self.buckets.append(Bucket(rows, batch_size, draws))
        self.batches_per_pass = sum(bucket.num_batches for bucket in self.buckets)
        self._current: tuple[int, np.ndarray, np.ndarray] = (-1, np.empty(0), np.empty(0))

    def _shuffled(self, rows: np.ndarray, cycle: int, generator: np.random.Generator) -> np.ndarray:
        if self._num_windows == 1:
            return generator.permutation(rows)
        num_blocks = self._num_rows // _ROWS_PER_BLOCK + 1
        windows = np.random.default_rng([self._seed, cycle, 2]).integers(self._num_windows, size=num_blocks)
        return rows[np.argsort(windows[rows // _ROWS_PER_BLOCK] + generator.random(len(rows)))]

    def _draw(self, rows: np.ndarray, quota: float, number: int) -> np.ndarray:
        """Pass `number`'s stretch of an endless list of `rows`, which is shuffled anew each time round."""
        phase = np.random.default_rng([self._seed, int(rows[0]), 3]).random()
        start, stop = (math.floor(passes * quota + phase) for passes in (number, number + 1))
        # A small source goes round many times in a pass, so its cycles are shuffled many at a time.
        num_cycles = max(1, _ROWS_PER_LAP // len(rows))
        size, laps = num_cycles * len(rows), []
        for lap in range(start // size, stop // size + 1):
            generator = np.random.default_rng([self._seed, lap, int(rows[0]), 4])
            if num_cycles == 1:
                laps.append(self._shuffled(rows, lap, generator))
            else:
                laps.append(generator.permuted(np.tile(rows, (num_cycles, 1)), axis=1).ravel())
        return np.concatenate(laps)[start % size :][: stop - start]

    def _pass(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The pass's rows, and each batch's start and end among them."""
        if self._current[0] == number:
            return self._current[1:]
        generator = np.random.default_rng([self._seed, number])
        pieces, spans, first = [], [], 0
        for bucket in self.buckets:
            places = np.arange(bucket.num_batches + 1)
            if bucket.draws:
                drawn = [self._draw(rows, quota, number) for rows, quota in bucket.draws]
                rows = np.concatenate(drawn)[_interleaving([len(piece) for piece in drawn], generator)]
                edges = places * len(rows) // bucket.num_batches
            else:
                rows = self._shuffled(bucket.rows, number, generator)
                edges = np.minimum(places * bucket.batch_size, len(rows))
            pieces.append(rows)
            spans.append(first + np.stack([edges[:-1], edges[1:]], axis=1))
            first += len(rows)
        if self._num_windows == 1 and not self.buckets[0].draws:
            order = generator.permutation(self.batches_per_pass)
        else:
            order = _interleaving([bucket.num_batches for bucket in self.buckets], generator)
        self._current = (number, np.concatenate(pieces), np.concatenate(spans)[order])
        return self._current[1:]

    def __getitem__(self, index: int) -> list[int]:
        number, place = divmod(index, self.batches_per_pass)
        rows, spans = self._pass(number)
        return rows[spans[place, 0] : spans[place, 1]].tolist()

    def sums(self, values: np.ndarray, number: int) -> np.ndarray:
        """The sum of a value for each row, over each batch of a pass."""
        rows, spans = self._pass(number)
        running = np.concatenate([[0], np.cumsum(values[rows], dtype=np.int64)])
        return running[spans[:, 1]] - running[spans[:, 0]]


def batch_seed(seed: int, index: int) -> int:
    """Seeds all that is random about batch `index`, whichever rank or worker gets it."""
    return int(np.random.SeedSequence([seed, index, 1]).generate_state(1)[0])


def default_batch_duration(padded_seconds: np.ndarray) -> float:
    """It does not follow the hardware, so that a command trains the same way everywhere."""
    return float(math.ceil(max(30.0, _CLIPS_PER_BATCH * padded_seconds.mean())))


class RankLayout(NamedTuple):
    rank: int = 0
    num_ranks: int = 1
    accumulation: int = 1

    @property
    def step_size(self) -> int:
        return self.num_ranks * self.accumulation


class SamplerState(NamedTuple):
    """How far a run is: the whole state of its data. A step here is of the size that the run began with."""

    # The batches consumed, over all ranks.
    position: int = 0
    step: float = 0.0
    # The epochs finished, and the steps since the last one.
    epoch: int = 0
    epoch_step: float = 0.0
    # Only for sequential sources: the target tokens in this epoch, and the shards read of each.
    tokens: int = 0
    shards: tuple[int, ...] = ()


@dataclass(frozen=True)
class BatchIndices:
    """What a worker makes a batch from. With no rows it is a filler, which has no weight."""

    # Row numbers, or rows that were streamed, each with the number of its source.
    rows: Sequence[int] | Sequence[tuple[int, Row]] = ()
    seed: int | None = None
    # Only the last batch of a step has one.
    sampler_state: SamplerState | None = None
    # The batch's place in the stream, unless its source is sequential.
    index: int | None = None
    # If rows are restyled: the texts to train each one with, or None for its own.
    texts: Sequence[list[str] | None] = ()


def empty_step(mark: SamplerState, layout: RankLayout) -> list[BatchIndices]:
    return [BatchIndices()] * (layout.accumulation - 1) + [BatchIndices(sampler_state=mark)]


class Feed:
    """`step_size` is the batches in a step when the run began. The stream ends after `last_step` of those."""

    step_size: int
    last_step: float = math.inf

    def steps_in(self, num_epochs: int) -> float:
        """The steps that the first epochs take. It is infinite if they never end."""
        raise NotImplementedError

    def orders(self, mark: SamplerState, layout: RankLayout) -> Iterator[BatchIndices]:
        """This rank's batches from `mark` to the end of its epoch, in whole steps."""
        raise NotImplementedError


class IndexedFeed(Feed):
    def __init__(
        self,
        stream: BucketedBatches,
        rows: np.ndarray,
        seed: int,
        step_size: int,
        *,
        batches_per_epoch: int | None = None,
        budget: tuple[int, np.ndarray] | None = None,
    ) -> None:
        """`rows` numbers the stream's rows. `budget` is an epoch's target tokens, and those of each row."""
        self.stream, self._rows, self._seed, self.step_size = stream, rows, seed, step_size
        self._batches_per_epoch, self._budget = batches_per_epoch or stream.batches_per_pass, budget
        # The batches and the steps before each epoch, as far as they have been worked out.
        self._positions, self._steps = [0], [0]
        self._running: tuple[int, np.ndarray] = (-1, np.empty(0))

    def _end_of_epoch(self, position: int) -> int:
        if self._budget is None:
            return position + self._batches_per_epoch
        wanted, tokens = self._budget
        number, place = divmod(position, self.stream.batches_per_pass)
        while True:
            if self._running[0] != number:
                self._running = (number, np.concatenate([[0], np.cumsum(self.stream.sums(tokens, number))]))
            running = self._running[1]
            if running[-1] - running[place] >= wanted:
                end = int(np.searchsorted(running, running[place] + wanted))
                return number * self.stream.batches_per_pass + end
            wanted, number, place = wanted - (running[-1] - running[place]), number + 1, 0

    def _work_out(self, num_epochs: float = 0, position: float = -1, step: float = -1) -> None:
        while (
            len(self._positions) <= num_epochs or self._positions[-1] <= position or self._steps[-1] <= step
        ):
            start = self._positions[-1]
            self._positions.append(self._end_of_epoch(start))
            self._steps.append(self._steps[-1] + math.ceil((self._positions[-1] - start) / self.step_size))

    def steps_in(self, num_epochs: int) -> int:
        self._work_out(num_epochs)
        return self._steps[num_epochs]

    def mark_at(self, position: int) -> SamplerState:
        self._work_out(position=position)
        epoch = bisect.bisect_right(self._positions, position) - 1
        epoch_step = (position - self._positions[epoch]) / self.step_size
        return SamplerState(position, self._steps[epoch] + epoch_step, epoch, epoch_step)

    def position_of(self, step: int) -> int:
        self._work_out(step=step)
        epoch = bisect.bisect_right(self._steps, step) - 1
        return self._positions[epoch] + (step - self._steps[epoch]) * self.step_size

    def orders(self, mark: SamplerState, layout: RankLayout) -> Iterator[BatchIndices]:
        self._work_out(mark.epoch + 1)
        end = self._positions[mark.epoch + 1]
        if self.last_step < self._steps[mark.epoch + 1]:
            end = self.position_of(int(self.last_step))
        for first in range(mark.position, end, layout.step_size):
            after = self.mark_at(min(first + layout.step_size, end))
            own = range(first + layout.rank, first + layout.step_size, layout.num_ranks)
            for index in own:
                rows = self._rows[self.stream[index]].tolist() if index < end else []
                yield BatchIndices(
                    rows, batch_seed(self._seed, index), after if index == own[-1] else None, index
                )
