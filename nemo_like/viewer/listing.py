"""The rows that Browse lists: those that pass its filter, in order or ranked, a page at a time."""

import bisect
import heapq
import math
import unicodedata
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

from nemo_like.data.cuts import Row
from nemo_like.data.sources.segments import seconds_in
from nemo_like.errors import InputError
from nemo_like.text.languages import language_code
from nemo_like.text.metrics import ScoredUtterance
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.predictions import RowScorer
from nemo_like.viewer.reading import RowEntry
from nemo_like.viewer.scan import Scan

# Previous reads the source again from its start only when it goes further back than this.
_NUM_REMEMBERED = 2_000
_NUM_RANKED = 1_000
# Rows that a model transcribes at once.
BATCH_SIZE = 8
MOST_MENDED, MOST_BROKEN = "Most mended", "Most broken"
# What a listing sorts by: a row's score negated, and its number. Unlike a row's place, it does not change
# when other rows are edited.
Rank: TypeAlias = tuple[float, int]


# Filtering


@dataclass(frozen=True)
class RowFilter:
    """The search and the filters that a row must pass to be listed."""

    search: str = ""
    min_seconds: float | None = None
    max_seconds: float | None = None
    languages: tuple[str, ...] = ()
    # A key of FINDING_FILTERS.
    finding: str | None = None

    @classmethod
    def parse(cls, search: str, shortest: str, longest: str, languages: str, finding: str | None) -> Self:
        """From what was typed in the tab's boxes."""
        low, high = _seconds(shortest, "The shortest duration"), _seconds(longest, "The longest duration")
        if low is not None and high is not None and low > high:
            raise InputError(f"No row lasts from {low:g} s to {high:g} s. Swap the two durations.")
        codes = tuple(folded(languages).replace(",", " ").replace("_", "-").split())
        return cls(folded(search), low, high, codes, finding or None)

    @cached_property
    def is_everything(self) -> bool:
        return self == RowFilter()

    def _cannot_hold_text(self, dataset: EditableDataset, number: int, record: Row) -> bool:
        """Spares a search the opening of each row's audio."""
        text = None if dataset.source.spec.columns else record.fields.get("text")
        if text is None and record.problem is None:
            with suppress(InputError):
                text = dataset.source.fields_of(record).get("text")
        if not isinstance(text, str) or self.search in folded(text):
            return False
        return dataset.edit_at(number, record) is None

    def _fits_duration(self, seconds: float | None) -> bool:
        if self.min_seconds is None and self.max_seconds is None:
            return True
        high = math.inf if self.max_seconds is None else self.max_seconds
        # As the table shows it, since a file's length is seldom a round number.
        return seconds is not None and (self.min_seconds or 0) <= round(seconds, 2) <= high

    def _fits_language(self, language: str | None) -> bool:
        code = folded(language or "none").replace("_", "-")
        # `de` and `German` let all German through, and `de-AT` only itself.
        return not self.languages or any(
            code == wanted or ("-" not in wanted and language_code(code) == (language_code(wanted) or wanted))
            for wanted in self.languages
        )

    def match(self, dataset: EditableDataset, number: int, record: Row) -> RowEntry | None:
        """The row's entry, if it passes."""
        if self.search and self._cannot_hold_text(dataset, number, record):
            return None
        entry = dataset.entry(number, record)
        return entry if self.passes(dataset, entry) else None

    def passes(self, dataset: EditableDataset, entry: RowEntry) -> bool:
        texts = (entry.joined(text or "") for text in (entry.text, dataset.text_of(entry)))
        return (
            (not self.search or any(self.search in folded(text) for text in texts))
            and self._fits_duration(entry.duration)
            and self._fits_language(entry.language)
            and (self.finding is None or dataset.findings.passes(self.finding, entry.where))
        )


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _seconds(text: str, name: str) -> float | None:
    try:
        return seconds_in({name: text.strip()}, name)
    except InputError:
        raise InputError(f"{name} is {text.strip()[:40]!r}. Give a number of seconds, such as 2.5.") from None


# Listing and ranking


class Listing(Scan):
    """Lists the rows that pass a filter, in the source's order. It reads no further than the page shown."""

    def __init__(self, dataset: EditableDataset, row_filter: RowFilter) -> None:
        super().__init__(dataset.records)
        self.dataset, self.row_filter, self.generation = dataset, row_filter, dataset.generation
        # The place among the matches of the page's first row, and how many rows a page has.
        self.start, self.size = 0, 1
        self.num_matches = 0
        self._recent: deque[RowEntry] = deque(maxlen=_NUM_REMEMBERED)
        # The number of a row whose page is wanted.
        self._sought: int | None = None

    def turn_to(self, start: int, size: int) -> None:
        """Chooses the page. It does not wait for a step that is under way: the next one goes there."""
        self.start, self.size, self._sought = max(start, 0), size, None

    def turn_to_row(self, number: int) -> None:
        """Chooses the page that has that row, in the same way."""
        self._sought = number

    def rank_of(self, entry: RowEntry) -> Rank | None:
        return 0, entry.number

    def held(self) -> tuple[int, list[tuple[Rank, RowEntry]]]:
        """The place among the matches of the first entry that is in memory, and all those entries."""
        return self.num_matches - len(self._recent), [((0, entry.number), entry) for entry in self._recent]

    def ranked_page(self) -> list[tuple[Rank, RowEntry]]:
        first, ranked = self.held()
        return ranked[self.start - first :][: self.size] if self.start >= first else []

    def page(self) -> list[RowEntry]:
        return [entry for _, entry in self.ranked_page()]

    @property
    def num_listed(self) -> int:
        return self.num_matches

    @property
    def has_next(self) -> bool:
        return self.num_listed > self.start + self.size or (self.has_enough and not self.has_ended)

    @property
    def has_enough(self) -> bool:
        if (sought := self._sought) is not None:
            return sought <= self.num_read
        # One record past a full page tells whether the stream ends with it.
        missing = self.start + self.size - self.num_matches
        return missing < 0 or (
            missing == 0 and bool(self._recent) and self._recent[-1].number < self.num_read
        )

    @property
    def waits_for_check(self) -> bool:
        return self.row_filter.finding is not None and not self.dataset.findings.covers(self.num_read + 1)

    def step(self) -> None:
        with self.lock:
            self._settle()
            super().step()
            self._settle()

    def _advance(self) -> None:
        if self.waits_for_check:
            self.dataset.findings.step_towards(self.num_read + 1)
            self.error = self.dataset.findings.error
        else:
            super()._advance()

    def add_record(self, number: int, record: Row) -> None:
        if self.row_filter.is_everything and number < (self._sought or self.start) - _NUM_REMEMBERED // 2:
            # Rows far before the page are only counted, which spares the opening of their audio.
            self._recent.clear()
            self.num_matches += 1
        elif (entry := self.row_filter.match(self.dataset, number, record)) is not None:
            self._recent.append(entry)
            self.num_matches += 1

    def _settle(self) -> None:
        """Finds the page as far as the rows so far allow, and starts over if it needs forgotten ones."""
        first, sought = self.num_matches - len(self._recent), self._sought
        if sought is not None and (sought <= self.num_read or self.has_ended):
            if first and (not self._recent or sought < self._recent[0].number):
                self._sought = min(sought, self.num_read)
                return self._start_over()
            self._show_place(first + bisect.bisect_left(self._recent, sought, key=lambda row: row.number))
            self._sought = None if self._sought == sought else self._sought
        if self.has_ended:
            self._show_place(self.start)
        if self._sought is None and self.start < first:
            self._start_over()

    def _show_place(self, place: int) -> None:
        """Turns to the page with that place among the matches, or to the last page."""
        place = max(min(place, self.num_listed - 1), 0)
        if not self.start <= place < self.start + self.size:
            self.start = place // self.size * self.size

    def _start_over(self) -> None:
        self._rewind()
        self.num_matches = 0
        self._recent.clear()


@dataclass(frozen=True)
class SortOrder:
    """Gives each row a score to rank it by. Higher scores come first, and None leaves a row out."""

    by_entry: Callable[[RowEntry], float | None] | None = None
    by_scores: Callable[[list[ScoredUtterance]], float | None] | None = None


def sort_orders(scorer: RowScorer) -> dict[str, SortOrder]:
    """The rankings that there are, by the names that the page gives them."""
    named = {}
    if len(scorer.predictors) == 1:
        named["Most errors"] = SortOrder(by_scores=lambda scores: scores[0].num_errors)
    elif scorer.predictors:
        named["Most errors of A"] = SortOrder(by_scores=lambda scores: scores[0].num_errors)
        named["Most errors of B"] = SortOrder(by_scores=lambda scores: scores[1].num_errors)
        named[MOST_MENDED] = SortOrder(by_scores=lambda scores: _gain(scores, 1))
        named[MOST_BROKEN] = SortOrder(by_scores=lambda scores: _gain(scores, 0))
    named["Longest"] = SortOrder(by_entry=lambda entry: entry.duration)
    named["Shortest"] = SortOrder(by_entry=lambda entry: entry.duration and -entry.duration)
    return named


def _gain(scores: list[ScoredUtterance], better: int) -> int | None:
    """How many fewer errors the predictor `better` makes than the other, if any."""
    return max(scores[1 - better].num_errors - scores[better].num_errors, 0) or None


class TopEntries:
    """Keeps the entries with the highest scores so far. Of equals, the earlier rows win."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._heap: list[tuple[float, int, RowEntry]] = []

    def offer(self, score: float | None, entry: RowEntry) -> None:
        if score is not None:
            push = heapq.heappush if len(self._heap) < self._count else heapq.heappushpop
            push(self._heap, (score, -entry.number, entry))

    def take(self, number: int) -> RowEntry | None:
        """Removes that row's entry, if it is among them."""
        entry = next((entry for *_, entry in self._heap if entry.number == number), None)
        # A sorted list is a heap.
        self._heap = sorted(item for item in self._heap if item[2] is not entry)
        return entry

    def ranked(self) -> list[tuple[Rank, RowEntry]]:
        return [((-score, entry.number), entry) for score, _, entry in sorted(self._heap, reverse=True)]

    def in_order(self) -> list[RowEntry]:
        return [entry for _, entry in self.ranked()]


class Ranking(Listing):
    """Lists the rows with the highest scores. It reads the whole source, and can be paged meanwhile.

    An edited row is ranked again. As many rows as are listed are kept in reserve, to move up in its place.
    """

    def __init__(
        self, dataset: EditableDataset, row_filter: RowFilter, order: SortOrder, scorer: RowScorer
    ) -> None:
        super().__init__(dataset, row_filter)
        self.order, self._scorer = order, scorer
        self._top = TopEntries(2 * _NUM_RANKED)
        self._waiting: list[RowEntry] = []
        # The corrections that the ranking rests on, and the entries that it has ranked again.
        self._corrections = self._corrections_now()
        self._reranked: dict[int, RowEntry] = {}

    def rank_of(self, entry: RowEntry) -> Rank | None:
        self._prepare([entry])
        return None if (score := self._score(entry)) is None else (-score, entry.number)

    def held(self) -> tuple[int, list[tuple[Rank, RowEntry]]]:
        return 0, self._top.ranked()[:_NUM_RANKED]

    @property
    def num_listed(self) -> int:
        return min(self.num_matches, _NUM_RANKED)

    @property
    def has_enough(self) -> bool:
        return False

    def add_record(self, number: int, record: Row) -> None:
        if len(self._waiting) >= BATCH_SIZE:
            self.flush()
        if (entry := self.row_filter.match(self.dataset, number, record)) is not None:
            self._waiting.append(entry)

    def flush(self) -> None:
        self._prepare(self._waiting)
        for score, entry in [(self._score(entry), entry) for entry in self._waiting]:
            self._top.offer(score, entry)
            self.num_matches += score is not None
        self._waiting = []

    def _prepare(self, entries: list[RowEntry]) -> None:
        if self.order.by_scores is not None:
            self._scorer.prepare(self.dataset, entries)

    def _score(self, entry: RowEntry) -> float | None:
        if self.order.by_scores is None:
            return self.order.by_entry(entry) if self.order.by_entry else None
        scores = self._scorer.comparable_scores(self.dataset, entry)
        return None if scores is None else self.order.by_scores(scores)

    def _corrections_now(self) -> dict[int, str]:
        edits = self.dataset.edits.in_order() if self.order.by_scores else []
        return {edit.row: edit.text for edit in edits if edit.text is not None}

    def _rerank(self) -> None:
        before, self._corrections = self._corrections, self._corrections_now()
        unscored = {entry.number for entry in self._waiting}
        for number in {number for number, _ in before.items() ^ self._corrections.items()} - unscored:
            if number > self.num_read:
                continue
            listed = self._top.take(number)
            if (entry := listed or self._reranked.get(number)) is None or len(self._reranked) >= _NUM_RANKED:
                return self._start_over()
            self._reranked[number] = entry
            self.num_matches -= listed is not None
            self._top.offer(score := self._score(entry), entry)
            self.num_matches += score is not None

    def _settle(self) -> None:
        self._rerank()
        sought, numbers = self._sought, [entry.number for _, entry in self.held()[1]]
        if sought in numbers:
            self._show_place(numbers.index(sought))
        if self.has_ended:
            self._sought = None if self._sought == sought else self._sought
            self._show_place(self.start)

    def _start_over(self) -> None:
        super()._start_over()
        self._top, self._waiting, self._reranked = TopEntries(2 * _NUM_RANKED), [], {}
        self.is_stopped = False
