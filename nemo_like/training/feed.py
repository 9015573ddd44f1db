"""Deals the stream's batches to the ranks, and counts the run's progress in batches consumed."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nemo_like.data.rows import Row
from nemo_like.data.stream import BatchStream, batch_seed


class Layout(NamedTuple):
    rank: int = 0
    num_ranks: int = 1
    accumulation: int = 1

    @property
    def step_size(self) -> int:
        return self.num_ranks * self.accumulation


class Mark(NamedTuple):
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
class Order:
    """What a worker makes a batch from. With no rows it is a filler, which has no weight."""

    # Row numbers, or rows that were streamed, each with the number of its source.
    rows: Sequence[int] | Sequence[tuple[int, Row]] = ()
    seed: int | None = None
    # Only the last batch of a step has one.
    mark: Mark | None = None
    # The batch's place in the stream, unless its source is sequential.
    index: int | None = None
    # If rows are restyled: the texts to train each one with, or None for its own.
    texts: Sequence[list[str] | None] = ()


def empty_step(mark: Mark, layout: Layout) -> list[Order]:
    return [Order()] * (layout.accumulation - 1) + [Order(mark=mark)]


class Feed:
    """`step_size` is the batches in a step when the run began. The stream ends after `last_step` of those."""

    step_size: int
    last_step: float = math.inf

    def steps_in(self, num_epochs: int) -> float:
        """The steps that the first epochs take. It is infinite if they never end."""
        raise NotImplementedError

    def orders(self, mark: Mark, layout: Layout) -> Iterator[Order]:
        """This rank's batches from `mark` to the end of its epoch, in whole steps."""
        raise NotImplementedError


class IndexedFeed(Feed):
    def __init__(
        self,
        stream: BatchStream,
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

    def mark_at(self, position: int) -> Mark:
        self._work_out(position=position)
        epoch = bisect.bisect_right(self._positions, position) - 1
        epoch_step = (position - self._positions[epoch]) / self.step_size
        return Mark(position, self._steps[epoch] + epoch_step, epoch, epoch_step)

    def position_of(self, step: int) -> int:
        self._work_out(step=step)
        epoch = bisect.bisect_right(self._steps, step) - 1
        return self._positions[epoch] + (step - self._steps[epoch]) * self.step_size

    def orders(self, mark: Mark, layout: Layout) -> Iterator[Order]:
        self._work_out(mark.epoch + 1)
        end = self._positions[mark.epoch + 1]
        if self.last_step < self._steps[mark.epoch + 1]:
            end = self.position_of(int(self.last_step))
        for first in range(mark.position, end, layout.step_size):
            after = self.mark_at(min(first + layout.step_size, end))
            own = range(first + layout.rank, first + layout.step_size, layout.num_ranks)
            for index in own:
                rows = self._rows[self.stream[index]].tolist() if index < end else []
                yield Order(rows, batch_seed(self._seed, index), after if index == own[-1] else None, index)
