"""The Browse tab: its filters, the listing of the rows that pass them, and the way through its pages."""

import heapq
import json
import math
import unicodedata
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import gradio as gr
from markupsafe import Markup

from nemo_like.data.cuts import Row
from nemo_like.data.sources.segments import seconds_in
from nemo_like.errors import InputError
from nemo_like.logging import counted
from nemo_like.viewer.dataset import EditableDataset, RowEntry
from nemo_like.viewer.events import EventChannel, PageEvent, button, html_part
from nemo_like.viewer.predictions import RowScorer, ScoredPrediction
from nemo_like.viewer.render import action, join, legend, problem, row_table, tag
from nemo_like.viewer.scan import FINDING_FILTERS, Scan
from nemo_like.viewer.state import Drawing, Session, Steps, Updates

# Previous reads the source again from its start only when it goes further back than this.
_NUM_REMEMBERED = 2_000
_NUM_RANKED = 1_000
# Rows that a model transcribes at once.
BATCH_SIZE = 8
_PAGE_SIZES = (5, 10, 20, 50, 100)
_DEFAULT_PAGE_SIZE = 20
SOURCE_ORDER = "As in the source"
MOST_MENDED, MOST_BROKEN = "Most mended", "Most broken"
_NO_FILTERS = ("", "", "", "", "", SOURCE_ORDER)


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
        codes = tuple(_folded(languages).replace(",", " ").replace("_", "-").split())
        return cls(_folded(search), low, high, codes, finding or None)

    @cached_property
    def is_everything(self) -> bool:
        return self == RowFilter()

    def _cannot_hold_text(self, dataset: EditableDataset, number: int, record: Row) -> bool:
        """Spares a search the opening of each row's audio."""
        text = None if dataset.source.spec.columns else record.fields.get("text")
        if text is None and record.problem is None:
            with suppress(InputError):
                text = dataset.source.fields_of(record).get("text")
        if not isinstance(text, str) or self.search in _folded(text):
            return False
        return dataset.edit_at(number, record) is None

    def _fits_duration(self, seconds: float | None) -> bool:
        if self.min_seconds is None and self.max_seconds is None:
            return True
        high = math.inf if self.max_seconds is None else self.max_seconds
        # As the table shows it, since a file's length is seldom a round number.
        return seconds is not None and (self.min_seconds or 0) <= round(seconds, 2) <= high

    def _fits_language(self, language: str | None) -> bool:
        code = _folded(language or "none").replace("_", "-")
        return not self.languages or code in self.languages or code.partition("-")[0] in self.languages

    def match(self, dataset: EditableDataset, number: int, record: Row) -> RowEntry | None:
        """The row's entry, if it passes."""
        if self.search and self._cannot_hold_text(dataset, number, record):
            return None
        entry = dataset.entry(number, record)
        texts = (entry.joined(text or "") for text in (entry.text, dataset.text_of(entry)))
        fits = (
            (not self.search or any(self.search in _folded(text) for text in texts))
            and self._fits_duration(entry.duration)
            and self._fits_language(entry.language)
            and (self.finding is None or dataset.findings.passes(self.finding, entry.where))
        )
        return entry if fits else None


def _folded(text: str) -> str:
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
        self.dataset, self.row_filter = dataset, row_filter
        # The place among the matches of the page's first row, and how many rows a page has.
        self.start, self.size = 0, 1
        self.num_matches = 0
        self._recent: deque[RowEntry] = deque(maxlen=_NUM_REMEMBERED)

    @property
    def waits_for_check(self) -> bool:
        return self.row_filter.finding is not None and not self.dataset.findings.covers(self.num_read + 1)

    def _advance(self) -> None:
        if self.waits_for_check:
            self.dataset.findings.step_towards(self.num_read + 1)
            self.error = self.dataset.findings.error
        else:
            super()._advance()

    def add_record(self, number: int, record: Row) -> None:
        if (entry := self.row_filter.match(self.dataset, number, record)) is not None:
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
        """Chooses the page. It does not wait for a step that is under way: the next one goes there."""
        self.start, self.size = max(start, 0), size

    def step(self) -> None:
        with self.lock:
            if self._recent and self.start < self.num_matches - len(self._recent):
                self._rewind()
                self.num_matches = 0
                self._recent.clear()
            super().step()

    def _listed(self) -> tuple[int, list[RowEntry]]:
        """The place among the matches of the first entry that is held, and all those entries."""
        return self.num_matches - len(self._recent), list(self._recent)

    def page(self) -> list[RowEntry]:
        if self.has_ended and self.start >= self.num_listed:
            self.start = max(self.num_listed - 1, 0) // self.size * self.size
        first, entries = self._listed()
        return entries[self.start - first :][: self.size] if self.start >= first else []


@dataclass(frozen=True)
class SortOrder:
    """Gives each row a score to rank it by. Higher scores come first, and None leaves a row out."""

    by_entry: Callable[[RowEntry], float | None] | None = None
    by_scores: Callable[[list[ScoredPrediction]], float | None] | None = None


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


def _gain(scores: list[ScoredPrediction], better: int) -> int | None:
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

    def in_order(self) -> list[RowEntry]:
        return [entry for *_, entry in sorted(self._heap, reverse=True)]


class Ranking(Listing):
    """Lists the rows with the highest scores. It reads the whole source, and can be paged meanwhile."""

    def __init__(
        self, dataset: EditableDataset, row_filter: RowFilter, order: SortOrder, scorer: RowScorer
    ) -> None:
        super().__init__(dataset, row_filter)
        self.order, self._scorer = order, scorer
        self._top = TopEntries(_NUM_RANKED)
        self._waiting: list[RowEntry] = []

    def add_record(self, number: int, record: Row) -> None:
        if len(self._waiting) >= BATCH_SIZE:
            self.flush()
        if (entry := self.row_filter.match(self.dataset, number, record)) is not None:
            self._waiting.append(entry)

    def _score(self, entry: RowEntry) -> float | None:
        if self.order.by_scores is None:
            return self.order.by_entry(entry) if self.order.by_entry else None
        scores = self._scorer.comparable_scores(self.dataset, entry)
        return None if scores is None else self.order.by_scores(scores)

    def flush(self) -> None:
        if self.order.by_scores is not None:
            self._scorer.prepare(self.dataset, self._waiting)
        for score, entry in [(self._score(entry), entry) for entry in self._waiting]:
            self._top.offer(score, entry)
            self.num_matches += score is not None
        self._waiting = []

    @property
    def has_enough(self) -> bool:
        return False

    @property
    def num_listed(self) -> int:
        return min(self.num_matches, _NUM_RANKED)

    def _listed(self) -> tuple[int, list[RowEntry]]:
        return 0, self._top.in_order()


# The tab


class BrowseTab:
    """Lays out the Browse tab and handles its events. Selecting a row of `table` is for the panel."""

    def __init__(self, channel: EventChannel, source: gr.Dropdown) -> None:
        workspace = channel.workspace
        self._channel, self._datasets, self._scorer = channel, workspace.datasets, workspace.scorer
        self._orders = sort_orders(self._scorer)
        with gr.Row(elem_classes="controls"):
            search = gr.Textbox(
                label="Search the text", placeholder="then press Enter", scale=5, min_width=150
            )
            shortest = gr.Textbox(label="Min s", scale=1, min_width=64)
            longest = gr.Textbox(label="Max s", scale=1, min_width=64)
            language = gr.Textbox(label="Language", placeholder="any", scale=1, min_width=84)
            finding = gr.Dropdown(
                [("All rows", ""), *((name, name) for name in FINDING_FILTERS)],
                value="",
                label="Findings",
                filterable=False,
                scale=3,
                min_width=140,
            )
            order = gr.Dropdown(
                [SOURCE_ORDER, *self._orders], label="Order", filterable=False, scale=3, min_width=164
            )
        with gr.Row(elem_classes="toolbar"):
            pager = html_part("pager", _pager(False, False), scale=0, min_width=176)
            reset = button("Reset")
            size = gr.Dropdown(
                [(f"{size} a page", size) for size in _PAGE_SIZES],
                value=_DEFAULT_PAGE_SIZE,
                label="Page size",
                show_label=False,
                container=False,
                filterable=False,
                scale=0,
                min_width=130,
            )
            position = html_part("position", tag("p.basis", "Reading…"))
        if workspace.scorer.predictors:
            html_part("legend", legend(self._scorer))
        self.table = html_part("rows")

        boxes = [search, shortest, longest, language]
        filters = [*boxes, finding, order]
        self._inputs = [source, size, *filters]
        changes = [event for box in boxes for event in (box.submit, box.blur)]
        self.listen([*changes, *(choice.change for choice in (source, finding, order, size))])
        self.listen([pager.click, position.click], None)
        reset.click(None, None, filters, js=f"() => {json.dumps(_NO_FILTERS)}")
        self.listen([reset.click], "reset")

    def listen(self, events: list[Any], move: str | None = "stay") -> None:
        """Makes `move` on each of the events, and draws the page. None takes the clicked button's move."""

        def browse(session: Session, event: PageEvent, source: int, size: int, *filters: str) -> Drawing:
            dataset = self._datasets[source]
            dataset.reread() if move == "reset" else dataset.refresh()
            given = _NO_FILTERS if move == "reset" else filters
            return partial(
                self._steps, session, self._moved(session, move or event.clicked, source, size, *given)
            )

        self._channel.listen(events, browse, self._inputs, ["position", "pager", "rows"])

    def _steps(self, session: Session, listing: Listing) -> Steps:
        """Draws the rows first, and then their predictions."""
        scorer, dataset = self._scorer, listing.dataset
        for _ in listing.steps():
            # Asked before the table is drawn, since another job may transcribe a row just after.
            with listing.lock:
                pending = [entry for entry in listing.page() if not scorer.is_prepared(dataset, entry)]
            yield self._shown(session, listing)
        for start in range(0, len(pending), BATCH_SIZE):
            scorer.prepare(dataset, pending[start : start + BATCH_SIZE])
            yield self._shown(session, listing)

    def _moved(self, session: Session, move: str, source: int, size: int, *filters: str) -> Listing:
        """The session's listing after `move`. It is a new one if the source, filter or order has changed."""
        search, shortest, longest, languages, finding, order_name = filters
        row_filter = RowFilter.parse(search, shortest, longest, languages, finding)
        dataset, order = self._datasets[source], self._orders.get(order_name)
        listing = session.scans.get("browse")
        if (
            not isinstance(listing, Listing)
            or move == "reset"
            or (listing.dataset, listing.row_filter) != (dataset, row_filter)
            or (listing.order if isinstance(listing, Ranking) else None) is not order
        ):
            listing = (
                Ranking(dataset, row_filter, order, self._scorer) if order else Listing(dataset, row_filter)
            )
            session.scans["browse"], move = listing, "stay"
        if move == "stop":
            listing.stop()
        elif move == "resume" or (move in ("next", "previous") and not isinstance(listing, Ranking)):
            listing.resume()
        listing.turn_to(listing.start + {"next": size, "previous": -size}.get(move, 0), size)
        return listing

    def _shown(self, session: Session, listing: Listing) -> Updates:
        with listing.lock:
            entries = listing.page()
            updates: Updates = {
                "position": _position_line(listing, len(entries)),
                "pager": _pager(listing.start > 0, listing.has_next),
            }
        session.remember(listing.dataset, entries)
        return updates | {"rows": row_table(self._scorer, listing.dataset, entries)}


def _position_line(listing: Listing, num_shown: int) -> Markup:
    """Which rows these are, how far the source has been read, and a button to stop or go on."""
    is_ranked, is_filtered = isinstance(listing, Ranking), not listing.row_filter.is_everything
    noun = "Ranks" if is_ranked else "Matches" if is_filtered else "Rows"
    line = f"{noun} {listing.start + 1:,}–{listing.start + num_shown:,}" if num_shown else "No rows"
    if listing.has_ended and num_shown:
        line += f" of {listing.num_listed:,}"
    if is_ranked or is_filtered:
        line += f", from {'all' if listing.has_ended else 'the first'} {counted(listing.num_read, 'row')}"
    if listing.is_running and listing.waits_for_check:
        state = f"Checking the audio: {counted(listing.dataset.findings.num_read, 'row')} so far…"
    elif listing.has_ended:
        state = "" if listing.has_next else "End of the stream."
    else:
        state = "Reading on…" if listing.is_running else "Stopped." if listing.is_stopped else "More to read."
    if listing.error is not None:
        failure = f"The stream failed after {counted(listing.num_read, 'row')}: {listing.error}"
        return join(tag("div.line", tag("p.basis", f"{line}."), action("Retry", "resume")), problem(failure))
    button = action("Stop", "stop") if listing.is_running else None
    if listing.is_stopped and not listing.has_ended:
        button = action("Continue", "resume")
    return tag("div.line", tag("p.basis", f"{line}. {state}".strip()), button)


def _pager(has_previous: bool, has_next: bool) -> Markup:
    previous = action("Previous", "previous", is_enabled=has_previous)
    return tag("div.line", previous, action("Next", "next", is_enabled=has_next))
