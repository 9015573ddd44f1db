"""The rows that match a query, a page at a time: in the source's order, or ranked."""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from nemo_like.data.cuts import Row
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.entries import Entry
from nemo_like.viewer.mistakes import Judge, Verdict
from nemo_like.viewer.query import Query
from nemo_like.viewer.scans import Scan

# Previous reads the source again from its start only when it goes further back than this.
_NUM_REMEMBERED = 2_000
NUM_RANKED = 1_000
BATCH_SIZE = 8


class Listing(Scan):
    """In the source's order. It reads no further than the page that is asked for."""

    def __init__(self, corpus: Corpus, query: Query) -> None:
        super().__init__(corpus)
        self.query = query
        self.start, self.size = 0, 1
        self.num_matches = 0
        self._recent: deque[Entry] = deque(maxlen=_NUM_REMEMBERED)

    @property
    def waits_for_check(self) -> bool:
        return self.query.finding is not None and not self.corpus.findings.covers(self.num_read + 1)

    def _advance(self) -> None:
        if self.waits_for_check:
            self.corpus.findings.step_towards(self.num_read + 1)
            self.error = self.corpus.findings.error
        else:
            super()._advance()

    def take(self, number: int, record: Row) -> None:
        if (entry := self.query.match(self.corpus, number, record)) is not None:
            self._recent.append(entry)
            self.num_matches += 1

    @property
    def has_enough(self) -> bool:
        # One record past a full page tells whether the stream ends with it.
        missing = self.start + self.size - self.num_matches
        return missing < 0 or (
            missing == 0 and bool(self._recent) and self._recent[-1].number < self.num_read
        )

    @property
    def num_listed(self) -> int:
        return self.num_matches

    @property
    def has_next(self) -> bool:
        return self.num_listed > self.start + self.size or (self.has_enough and not self.has_ended)

    def turn_to(self, start: int, size: int) -> None:
        """It does not wait for a step that is under way. The next one goes there."""
        self.start, self.size = max(start, 0), size

    def step(self) -> None:
        with self.lock:
            if self._recent and self.start < self.num_matches - len(self._recent):
                self.rewind()
                self.num_matches = 0
                self._recent.clear()
            super().step()

    def _listed(self) -> tuple[int, list[Entry]]:
        """The entries that are held, after the place of the first."""
        return self.num_matches - len(self._recent), list(self._recent)

    def page(self) -> list[Entry]:
        if self.has_ended and self.start >= self.num_listed:
            self.start = max(self.num_listed - 1, 0) // self.size * self.size
        first, entries = self._listed()
        return entries[self.start - first :][: self.size] if self.start >= first else []


@dataclass(frozen=True)
class Order:
    """Higher scores come first, and None leaves a row out."""

    by_entry: Callable[[Entry], float | None] | None = None
    by_verdicts: Callable[[list[Verdict]], float | None] | None = None


def _gain(verdicts: list[Verdict], better: int) -> int | None:
    return max(verdicts[1 - better].num_errors - verdicts[better].num_errors, 0) or None


SOURCE_ORDER = "As in the source"
MOST_MENDED, MOST_BROKEN = "Most mended", "Most broken"


def orders(judge: Judge) -> dict[str, Order]:
    """The rankings that there are, by the names that the page gives them."""
    named = {}
    if len(judge.predictors) == 1:
        named["Most errors"] = Order(by_verdicts=lambda verdicts: verdicts[0].num_errors)
    elif judge.predictors:
        named["Most errors of A"] = Order(by_verdicts=lambda verdicts: verdicts[0].num_errors)
        named["Most errors of B"] = Order(by_verdicts=lambda verdicts: verdicts[1].num_errors)
        named[MOST_MENDED] = Order(by_verdicts=lambda verdicts: _gain(verdicts, 1))
        named[MOST_BROKEN] = Order(by_verdicts=lambda verdicts: _gain(verdicts, 0))
    named["Longest"] = Order(by_entry=lambda entry: entry.duration)
    named["Shortest"] = Order(by_entry=lambda entry: entry.duration and -entry.duration)
    return named


class Leaders:
    """The entries with the highest scores so far. Of equals, the earlier rows win."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._heap: list[tuple[float, int, Entry]] = []

    def offer(self, score: float | None, entry: Entry) -> None:
        if score is not None:
            push = heapq.heappush if len(self._heap) < self._count else heapq.heappushpop
            push(self._heap, (score, -entry.number, entry))

    def in_order(self) -> list[Entry]:
        return [entry for *_, entry in sorted(self._heap, reverse=True)]


class Ranking(Listing):
    """It reads the whole source and keeps only the leaders, which can be paged through meanwhile."""

    def __init__(self, corpus: Corpus, query: Query, order: Order, judge: Judge) -> None:
        super().__init__(corpus, query)
        self._order, self._judge = order, judge
        self._leaders = Leaders(NUM_RANKED)
        self._waiting: list[Entry] = []

    def take(self, number: int, record: Row) -> None:
        if len(self._waiting) >= BATCH_SIZE:
            self.settle()
        if (entry := self.query.match(self.corpus, number, record)) is not None:
            self._waiting.append(entry)

    def _score(self, entry: Entry) -> float | None:
        if self._order.by_verdicts is None:
            return self._order.by_entry(entry) if self._order.by_entry else None
        verdicts = self._judge.scored(self.corpus, entry)
        return None if verdicts is None else self._order.by_verdicts(verdicts)

    def settle(self) -> None:
        if self._order.by_verdicts is not None:
            self._judge.prepare(self.corpus, self._waiting)
        for score, entry in [(self._score(entry), entry) for entry in self._waiting]:
            self._leaders.offer(score, entry)
            self.num_matches += score is not None
        self._waiting = []

    @property
    def has_enough(self) -> bool:
        return False

    @property
    def num_listed(self) -> int:
        return min(self.num_matches, NUM_RANKED)

    def _listed(self) -> tuple[int, list[Entry]]:
        return 0, self._leaders.in_order()
