"""Decides which rows go into which batch, and which rank gets it. It sees lengths only, and reads no audio.

All ranks work out the same endless list of batches from the seed, and each takes its own by index. So the
count of batches consumed is all the state there is, and a run resumes exactly on any number of ranks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.config import DataSettings
from nemo_like.data.corpus import Corpus
from nemo_like.data.cuts import Row
from nemo_like.errors import InputError
from nemo_like.nn.encoder import Encoder

# The default of data.batch_tokens, for each second of a batch. It is well above the rate of speech in any
# script, so it binds only on long contexts and tiny clips.
TOKENS_PER_SECOND = 50
# The default of data.batch_duration, in average clips.
_CLIPS_PER_BATCH = 12
# Rows share a batch only with rows this near in length, which bounds the padding.
_BUCKET_RATIO = 1.15
# A larger corpus is shuffled in blocks, this many rows at a time, so that the disk's cache helps.
_SHUFFLE_BUFFER = 65_536
_ROWS_PER_BLOCK = 64
_ROWS_PER_LAP = 1_024
_ROWS_PADDED_AT_ONCE = 65_536

# Row numbers, or rows that were streamed, each with the number of its source.
BatchRows = Sequence[int] | Sequence[tuple[int, Row]]
# For each row of a batch, the texts to train it with, or None for its own.
BatchTexts = Sequence[list[str] | None]


class RankLayout(NamedTuple):
    """This process's place among the ranks, and the batches that each of them accumulates in a step."""

    rank: int = 0
    num_ranks: int = 1
    accumulation: int = 1


class GlobalBatchSize(NamedTuple):
    """The size of an optimiser step over all ranks, as training began. Progress is counted in such steps."""

    num_ranks: int
    accumulation: int
    batch_duration: float

    @property
    def num_batches(self) -> int:
        return self.num_ranks * self.accumulation


class SamplerState(NamedTuple):
    """How far training is. Steps are of the `GlobalBatchSize`, so on other ranks they can be fractions."""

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
    """All that a worker needs to make one batch. With no rows it is a filler, which has no weight."""

    rows: BatchRows = ()
    seed: int | None = None
    # The state once this batch is consumed. Only the last batch of a step has one.
    sampler_state: SamplerState | None = None
    # The batch's place in the list of all batches, unless a source is sequential.
    index: int | None = None
    texts: BatchTexts = ()


@dataclass(frozen=True)
class TrainingLimits:
    """The Trainer arguments of these names, for the sampler to count over all ranks.

    With neither maximum, training takes whole epochs: enough to reach `target_steps`, within `passes`.
    """

    max_epochs: int | None
    max_steps: int | None
    limit_train_batches: int | float | None
    target_steps: int
    passes: tuple[int, int]

    def num_epochs(self, steps_per_epoch: float) -> int | None:
        """None if only `max_steps` ends training."""
        if self.max_epochs or self.max_steps:
            return self.max_epochs
        fewest, most = self.passes
        return min(max(fewest, math.ceil(self.target_steps / steps_per_epoch)), most)

    def batches_per_epoch(self, batches_per_pass: int, num_ranks: int) -> int:
        if (limit := self.limit_train_batches) is None:
            return batches_per_pass
        if isinstance(limit, int):
            return min(batches_per_pass, limit * num_ranks)
        return max(1, int(batches_per_pass * limit))


class TrainingSampler(DistributedSampler):
    """Yields one rank's `BatchIndices` from `state` to the end of that epoch, in whole optimiser steps.

    `rows` are the numbers of the corpus's training rows. Workers run ahead of the model, so whoever trains
    reports each step to `advance_to`. With no `layout` there is no Trainer to do that, and a batch counts as
    consumed once it is yielded. Being a DistributedSampler stops Lightning from wrapping it in another.
    """

    shuffle = False

    def __init__(
        self,
        corpus: Corpus,
        rows: np.ndarray,
        settings: DataSettings,
        *,
        encoder: Encoder,
        window: str,
        size: GlobalBatchSize,
        seed: int,
        layout: RankLayout | None = None,
        limits: TrainingLimits | None = None,
        texts_of: Callable[[BatchRows], BatchTexts] | None = None,
    ) -> None:
        self.size, self.window, self.state = size, window, SamplerState()
        self._corpus, self._rows, self._settings, self._seed = corpus, rows, settings, seed
        self._encoder, self._limits, self._texts_of = encoder, limits, texts_of
        self._layout, self._advances_itself = layout or RankLayout(), layout is None

        sources = corpus.index.sources
        is_weighted = any(one.source.spec.weight or one.is_streamed for one in sources)
        is_mixed = len(sources) > 1 and (is_weighted or settings.temperature != 1)
        self._shares = source_shares(corpus, rows, settings.temperature)
        self.batches = BucketedBatches(
            self._lengths(corpus.index.column("duration")[rows], corpus.num_tokens[rows]),
            size.batch_duration,
            seed,
            mixture=list(zip(corpus.counts(rows), self._shares, strict=True)) if is_mixed else (),
            shuffle_buffer=settings.shuffle_buffer or _SHUFFLE_BUFFER,
        )
        # The batches and the steps before each epoch, as far as they have been worked out.
        self._epoch_positions, self._epoch_steps = [0], [0]
        # The number of the pass that was looked at last, and the target tokens before each of its batches.
        self._tokens_before: tuple[int, np.ndarray] = (-1, np.empty(0))

    def _lengths(self, durations: np.ndarray, num_tokens: np.ndarray) -> np.ndarray:
        """A row counts as its seconds or its tokens, whichever is more of a batch, so both bounds hold."""
        duration = self.size.batch_duration
        seconds_per_token = duration / (self._settings.batch_tokens or TOKENS_PER_SECOND * duration)
        seconds = padded_seconds(durations, self._encoder, self.window)
        return np.maximum(seconds, num_tokens * seconds_per_token, out=seconds)

    def __iter__(self) -> Iterator[BatchIndices]:
        for rows, index, state in self._rest_of_epoch(self.state):
            if self._advances_itself and state is not None:
                self.advance_to(state)
            # All that is random about a batch follows from its index, whichever rank or worker gets it.
            seed = int(np.random.SeedSequence([self._seed, index, 1]).generate_state(1)[0])
            texts = () if self._texts_of is None else self._texts_of(rows)
            yield BatchIndices(rows, seed, state, None if self._corpus.is_streamed else index, texts)

    def __len__(self) -> int:
        if self._limits is not None or self._settings.tokens_per_epoch or self._corpus.is_streamed:
            raise TypeError("The epochs of this loader differ in length.")
        _, num_ranks, accumulation = self._layout
        return math.ceil(self.batches.batches_per_pass / (num_ranks * accumulation)) * accumulation

    def advance_to(self, state: SamplerState) -> None:
        self.state = state

    @property
    def num_epochs(self) -> int | None:
        """None if no number of epochs ends training."""
        return None if self._limits is None else self._limits.num_epochs(self.steps_in(1))

    @cached_property
    def total_steps(self) -> float:
        """The step after which it yields no more. It is infinite with no `limits`."""
        max_steps = math.inf if self._limits is None else self._limits.max_steps or math.inf
        if self.num_epochs is None:
            return max_steps
        # Every epoch has a step, so no more of them need be worked out.
        return min(self.steps_in(int(min(self.num_epochs, max_steps))), max_steps)

    def steps_in(self, num_epochs: int) -> float:
        """The steps that the first epochs take. It is infinite if they never end."""
        while len(self._epoch_steps) <= num_epochs:
            start = self._epoch_positions[-1]
            end = self._end_of_epoch(start)
            self._epoch_positions.append(end)
            self._epoch_steps.append(self._epoch_steps[-1] + math.ceil((end - start) / self.size.num_batches))
        return self._epoch_steps[num_epochs]

    def _end_of_epoch(self, position: int) -> int:
        """The position after the epoch that starts at this one."""
        per_pass, limits = self.batches.batches_per_pass, self._limits
        if (wanted := self._settings.tokens_per_epoch) is None:
            return position + (
                limits.batches_per_epoch(per_pass, self.size.num_ranks) if limits else per_pass
            )
        number, place = divmod(position, per_pass)
        while True:
            if self._tokens_before[0] != number:
                tokens = self.batches.sums(self._corpus.num_targets[self._rows], number)
                self._tokens_before = (number, np.concatenate([[0], np.cumsum(tokens)]))
            before = self._tokens_before[1]
            if (left := before[-1] - before[place]) >= wanted:
                return number * per_pass + int(np.searchsorted(before, before[place] + wanted))
            wanted, number, place = wanted - left, number + 1, 0

    def _rest_of_epoch(self, state: SamplerState) -> Iterator[tuple[BatchRows, int, SamplerState | None]]:
        """Each batch's rows and index, with the state after it if it ends a step."""
        (rank, num_ranks, accumulation), epoch = self._layout, state.epoch
        steps_after, steps_before = self.steps_in(epoch + 1), self.steps_in(epoch)
        start, epoch_end = self._epoch_positions[epoch : epoch + 2]
        end = epoch_end
        if self.total_steps < steps_after:
            end = start + int(self.total_steps - steps_before) * self.size.num_batches

        def state_at(position: int) -> SamplerState:
            if position == epoch_end:
                return SamplerState(position, float(steps_after), epoch + 1)
            epoch_step = (position - start) / self.size.num_batches
            return SamplerState(position, steps_before + epoch_step, epoch, epoch_step)

        batches_per_step = num_ranks * accumulation
        for first in range(state.position, end, batches_per_step):
            after = state_at(min(first + batches_per_step, end))
            own = range(first + rank, first + batches_per_step, num_ranks)
            for index in own:
                rows = self._rows[self.batches[index]].tolist() if index < end else []
                yield rows, index, after if index == own[-1] else None


class ScoringSampler(DistributedSampler):
    """Yields one rank's share of these batches. Fillers, not repeated rows, give every rank as many."""

    shuffle = False

    def __init__(self, batches: Sequence[BatchIndices], layout: RankLayout) -> None:
        fillers = [BatchIndices()] * (-len(batches) % layout.num_ranks)
        self._own = [*batches, *fillers][layout.rank :: layout.num_ranks]

    def __iter__(self) -> Iterator[BatchIndices]:
        return iter(self._own)

    def __len__(self) -> int:
        return len(self._own)


def source_shares(corpus: Corpus, rows: np.ndarray, temperature: float) -> list[float]:
    """Each source's share of the rows that training draws."""
    sources, counts = corpus.index.sources, corpus.counts(rows)
    weights = [one.source.spec.weight for one in sources]
    if any(weights) and temperature != 1:
        raise InputError("data.train has weights, so data.temperature cannot apply. Remove one of them.")
    for one, count in zip(sources, counts, strict=True):
        if not count:
            raise InputError(f"data.train: all of the source {one.name} was held out. Set data.val.")
    # The size of a sequential source is not known.
    if any(weights) or corpus.is_streamed:
        sizes = [weight or 1.0 for weight in weights]
    else:
        sizes = [count ** (1 / temperature) for count in counts]
    return [size / sum(sizes) for size in sizes]


def padded_seconds(durations: np.ndarray, encoder: Encoder, window: str) -> np.ndarray:
    """What each clip costs the encoder, with the silence that this window adds."""
    seconds = np.empty(len(durations))
    for start in range(0, len(durations), _ROWS_PADDED_AT_ONCE):
        some = durations[start : start + _ROWS_PADDED_AT_ONCE]
        padded = encoder.padded_samples(torch.from_numpy(np.rint(some * SAMPLE_RATE)).long(), window)
        seconds[start : start + len(some)] = padded.numpy() / SAMPLE_RATE
    return seconds


def default_batch_duration(padded: np.ndarray) -> float:
    """For clips of these padded seconds. It ignores the hardware, so a step is about as large anywhere."""
    return float(math.ceil(max(30.0, _CLIPS_PER_BATCH * padded.mean())))


@dataclass(frozen=True)
class Bucket:
    """Rows of about one length, and how many of them fill a batch."""

    rows: np.ndarray
    batch_size: int
    # Each source's rows here, and how many of them a pass takes on average. Empty if it takes each once.
    draws: list[tuple[np.ndarray, float]]

    @property
    def num_batches(self) -> int:
        most = sum(math.ceil(quota) for _, quota in self.draws) if self.draws else len(self.rows)
        return math.ceil(most / self.batch_size)


class BucketedBatches:
    """An endless, seeded list of batches of rows that are alike in length: `batches[i]` is their numbers.

    It is made of passes, which all have equally many batches. A pass holds each row once. `mixture` is each
    source's number of rows, and its share of the rows drawn. With that, a pass holds as many rows as there
    are, and each source carries on from where the last pass left it.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        batch_duration: float,
        seed: int,
        *,
        mixture: Sequence[tuple[int, float]] = (),
        shuffle_buffer: int = _SHUFFLE_BUFFER,
    ) -> None:
        self._seed, self._num_rows = seed, len(lengths)
        self._num_buffers = max(1, math.ceil(len(lengths) / shuffle_buffer))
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
        """Blocks of neighbouring rows go into buffers at random, and each buffer is shuffled by itself."""
        if self._num_buffers == 1:
            return generator.permutation(rows)
        num_blocks = self._num_rows // _ROWS_PER_BLOCK + 1
        buffers = np.random.default_rng([self._seed, cycle, 2]).integers(self._num_buffers, size=num_blocks)
        return rows[np.argsort(buffers[rows // _ROWS_PER_BLOCK] + generator.random(len(rows)))]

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
        if self._num_buffers == 1 and not self.buckets[0].draws:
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


def _by_length(lengths: np.ndarray, batch_duration: float) -> list[tuple[np.ndarray, int]]:
    """Each bucket's rows and batch size, from the longest down."""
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
