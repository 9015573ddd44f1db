"""The Summary and Mistakes tabs: figures over a data set's first rows or all of them, shown as they grow."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gradio as gr
from markupsafe import Markup

from nemo_like.data.cuts import Row
from nemo_like.logging import counted
from nemo_like.markup import Content, figure, join, note, shortened, speech, table, tag
from nemo_like.text.metrics import Confusion, ScoredUtterance, Utterance, percent, score_translations
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.events import EventChannel, PageEvent, html_part
from nemo_like.viewer.listing import BATCH_SIZE, MOST_BROKEN, MOST_MENDED, TopEntries, sort_orders
from nemo_like.viewer.predictions import RowScorer
from nemo_like.viewer.reading import RowEntry
from nemo_like.viewer.render import action, doubts, legend, letter, problem, row_table
from nemo_like.viewer.scan import Scan
from nemo_like.viewer.state import Drawing, Session, Steps

# In seconds. They widen, so that one histogram suits both single words and whole chapters.
_BIN_STARTS = (0, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 60, 120, 300, 600, 1_800, 3_600)
# A model has to transcribe each row, so it is given fewer than a results file.
_NUM_ROWS_FOR_A_MODEL = 200
_MAX_CONFUSIONS = 100_000
_NUM_TOP_ROWS = 3
_NUM_LISTED = 10
_NUM_LANGUAGES = 30


class MetricScan(Scan):
    """Adds up figures over a data set's first `limit` rows, and draws them. None is the usual number."""

    default_limit = 2_000
    first_words = "Reading…"

    def __init__(self, dataset: EditableDataset, limit: float | None = None) -> None:
        super().__init__(dataset.records)
        self.dataset, self.limit = dataset, limit or self.default_limit
        self.num_counted = 0
        self._generation = dataset.generation

    def add(self, entry: RowEntry) -> None:
        raise NotImplementedError

    def report(self, session: Session) -> Markup:
        raise NotImplementedError

    def add_record(self, number: int, record: Row) -> None:
        self.add(self.dataset.entry(number, record))

    def read_on(self) -> None:
        """Tries again after an error, and otherwise goes on to the last row."""
        self.limit = self.limit if self.error else math.inf
        self.resume()

    @property
    def has_enough(self) -> bool:
        return self.num_read >= self.limit

    @property
    def is_stale(self) -> bool:
        """Whether a change to the source, or an edit, has made its figures wrong."""
        return self._generation != self.dataset.generation

    def _basis(self, *remarks: str) -> Markup:
        """The line that says how many rows the figures rest on, with a button to stop or go on."""
        rows = counted(self.num_counted, "row")
        basis = f"Rests on all {rows}." if self.has_ended else f"Rests on the first {rows}."
        words = " ".join(filter(None, [basis, *remarks, "Reading on…" * self.is_running]))
        line = tag("p.basis", self.first_words if self.is_running and not self.num_counted else words)
        if self.is_running:
            button = action("Stop", "stop")
        else:
            button = (
                Markup() if self.has_ended else action("Retry" if self.error else "Read all rows", "resume")
            )
        return join(tag("div.line", line, button), self.error and problem(f"The stream failed: {self.error}"))


class MetricsTab:
    """A tab that shows a scan's report while it reads. `start(dataset, limit)` makes the scan."""

    def __init__(
        self,
        name: str,
        channel: EventChannel,
        source: gr.Dropdown,
        start: Callable[[EditableDataset, float | None], MetricScan],
    ) -> None:
        self._name, self._channel, self._source, self._start = name, channel, source, start
        self.view = html_part(name)
        self.listen([self.view.click], None)

    def listen(self, events: list[Any], move: str | None = "open") -> None:
        """None takes the clicked button's move. "refresh" does nothing until the tab has been opened."""

        def show(session: Session, event: PageEvent, source: int) -> Drawing | None:
            if move == "refresh" and self._name not in session.scans:
                return None
            scan = self._current_scan(session, self._channel.workspace.datasets[source])
            if (move or event.clicked) == "stop":
                scan.stop()
            elif (move or event.clicked) == "resume":
                scan.read_on()
            return partial(self._steps, session, scan)

        self._channel.listen(events, show, [self._source], [self._name])

    def _current_scan(self, session: Session, dataset: EditableDataset) -> MetricScan:
        dataset.refresh()
        old, limit = session.scans.get(self._name), None
        if isinstance(old, MetricScan) and old.dataset is dataset:
            if not old.is_stale:
                return old
            limit = max(old.num_read, 1) if old.is_stopped else old.limit
        session.scans[self._name] = new = self._start(dataset, limit)
        return new

    def _steps(self, session: Session, scan: MetricScan) -> Steps:
        # The first step of a model can take long, so the tab is drawn before it too.
        for _ in itertools.chain([None], scan.steps()):
            with scan.lock:
                report = scan.report(session)
            yield {self._name: report}


# Summary


class SummaryScan(MetricScan):
    """Counts a data set's hours and rows, by language and by duration."""

    def __init__(self, dataset: EditableDataset, limit: float | None = None) -> None:
        super().__init__(dataset, limit)
        self.num_unusable = 0
        self.seconds: defaultdict[str | None, float] = defaultdict(float)
        self.rows: Counter[str | None] = Counter()
        self.histogram = [0] * len(_BIN_STARTS)

    def add(self, entry: RowEntry) -> None:
        self.num_counted += 1
        if entry.duration is None:
            self.num_unusable += 1
            return
        self.seconds[entry.language_code] += entry.duration
        self.rows[entry.language_code] += 1
        self.histogram[bisect.bisect(_BIN_STARTS, entry.duration) - 1] += 1

    def report(self, session: Session) -> Markup:
        unusable = f"{counted(self.num_unusable, 'row')} with no usable audio." * bool(self.num_unusable)
        if not self.rows:
            return self._basis(unusable)
        total, count = sum(self.seconds.values()), self.rows.total()
        longest = sorted(self.seconds.items(), key=lambda item: -item[1])
        languages = (
            [
                shortened(code or "not given", 20),
                f"{self.rows[code]:,}",
                _hours(seconds),
                f"{seconds / total:.0%}",
            ]
            for code, seconds in longest[:_NUM_LANGUAGES]
        )
        figures = [
            figure(_hours(total), "hours"),
            figure(f"{count:,}", "rows with audio"),
            figure(f"{total / count:.1f} s", "on average"),
        ]
        return join(
            self._basis(unusable),
            tag("div.figures", figures),
            tag("h3", "Languages"),
            table("table.languages", ["Language", ">Rows", ">Hours", ">Share"], languages),
            note(f"And {len(longest) - _NUM_LANGUAGES:,} more.") if len(longest) > _NUM_LANGUAGES else None,
            tag("h3", "Rows by duration"),
            _histogram(self.histogram),
        )


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:,.{2 if seconds >= 360 else 4}f}"


def _histogram(counts: list[int]) -> Markup:
    filled = [index for index, count in enumerate(counts) if count]
    bars = []
    for index in range(filled[0], filled[-1] + 1):
        start = _BIN_STARTS[index]
        label = (
            f"{start:g}–{_BIN_STARTS[index + 1]:g} s" if index + 1 < len(counts) else f"{start:g} s or more"
        )
        bar = tag("span.bar", style=f"width: {85 * counts[index] / max(counts):.1f}%")
        bars.append(tag("div", tag("span.label", label), tag("span.track", bar, f"{counts[index]:,}")))
    return tag("div.histogram", bars)


# Mistakes


@dataclass
class MistakeCounts:
    """Adds up one predictor's errors, and which words it confused."""

    num_errors: int = 0
    num_words: int = 0
    confusions: Counter[Confusion] = field(default_factory=Counter)
    translations: list[Utterance] = field(default_factory=list)
    _translation_scores: dict[str, Any] = field(default_factory=dict)

    @property
    def wer(self) -> float:
        return percent(self.num_errors, self.num_words)

    def translation_scores(self) -> dict[str, Any]:
        if self._translation_scores.get("num_translations") != len(self.translations):
            self._translation_scores = score_translations(self.translations)
        return self._translation_scores

    def add(self, scored: ScoredUtterance) -> None:
        if scored.utterance.is_translation:
            self.translations.append(scored.utterance)
        self.num_errors += scored.num_errors
        self.num_words += scored.num_words
        _count(self.confusions, scored.confusions)


@dataclass
class Improvements:
    """Counts the rows and words that one predictor gets right and the other does not."""

    num_rows: int = 0
    words: Counter[str] = field(default_factory=Counter)

    def add(self, worse: ScoredUtterance, better: ScoredUtterance) -> None:
        self.num_rows += better.num_errors < worse.num_errors
        _count(self.words, Counter(better.words_mended(worse)))


class MistakesScan(MetricScan):
    """Scores the predictors on a data set's rows, leaving out the excluded ones."""

    def __init__(self, scorer: RowScorer, dataset: EditableDataset, limit: float | None = None) -> None:
        super().__init__(dataset, limit or (_NUM_ROWS_FOR_A_MODEL if scorer.models else None))
        self.scorer = scorer
        if scorer.models:
            self.first_words = "Transcribing the first rows…"
        self.num_scored = self.num_excluded = 0
        self.mistakes = [MistakeCounts() for _ in scorer.predictors]
        self.mended, self.broken = Improvements(), Improvements()
        self._rankings = {
            name: order.by_scores for name, order in sort_orders(scorer).items() if order.by_scores
        }
        self.top = {name: TopEntries(_NUM_TOP_ROWS) for name in self._rankings}
        self._waiting: list[RowEntry] = []
        self._edits_version = dataset.edits.version

    @property
    def is_stale(self) -> bool:
        return super().is_stale or self._edits_version != self.dataset.edits.version

    def add(self, entry: RowEntry) -> None:
        if len(self._waiting) >= BATCH_SIZE:
            self.flush()
        self._waiting.append(entry)

    def flush(self) -> None:
        kept = [entry for entry in self._waiting if not self.dataset.edit_of(entry).excluded]
        self.scorer.prepare(self.dataset, kept)
        for entry, scores in [(entry, self.scorer.comparable_scores(self.dataset, entry)) for entry in kept]:
            if scores is None:
                continue
            self.num_scored += 1
            for counts, scored in zip(self.mistakes, scores, strict=True):
                counts.add(scored)
            if len(scores) == 2:
                self.mended.add(*scores)
                self.broken.add(*reversed(scores))
            for name, score in self._rankings.items():
                self.top[name].offer(score(scores) or None, entry)
        self.num_counted += len(self._waiting)
        self.num_excluded += len(self._waiting) - len(kept)
        self._waiting = []

    def report(self, session: Session) -> Markup:
        num_unscored = self.num_counted - self.num_scored - self.num_excluded
        left_out = [f"{self.num_excluded:,} excluded"] * bool(self.num_excluded)
        left_out += [f"{num_unscored:,} with no text, no prediction or damaged audio"] * bool(num_unscored)
        basis = self._basis(f"Left out: {', and '.join(left_out)}." * bool(left_out))
        if self.num_counted:
            basis = join(basis, doubts(self.scorer, self.dataset))
        if not self.num_scored:
            return basis
        letters = [letter(index, self.scorer) for index in range(len(self.mistakes))]
        figures = [
            figure(
                f"{counts.wer:.2f}%",
                [label, f"WER: {counts.num_errors:,} in {counted(counts.num_words, 'word')}"],
            )
            for counts, label in zip(self.mistakes, letters, strict=True)
        ]
        # They go through all the translations again, so they wait for the end.
        for counts, label in () if self.is_running else zip(self.mistakes, letters, strict=True):
            if found := counts.translation_scores():
                figures += [figure(f"{found[name.lower()]:.2f}", [label, name]) for name in ("BLEU", "chrF")]
        sections = [tag("div.columns", map(_confusions, self.mistakes, letters))]
        titles = {"Most errors": "Rows with the most errors"}
        if len(self.mistakes) == 2:
            figures.append(figure(f"{self.mended.num_rows:,}", "rows better in B"))
            figures.append(figure(f"{self.broken.num_rows:,}", "rows worse in B"))
            mended = _changed_words("mended", "Wrong in A, right in B", self.mended.words)
            broken = _changed_words("broken", "Right in A, wrong in B", self.broken.words)
            sections.insert(0, tag("div.columns", mended, broken))
            titles = {MOST_MENDED: "Rows most mended", MOST_BROKEN: "Rows most broken"}
            titles |= {f"Most errors of {side}": f"Rows with the most errors of {side}" for side in "AB"}
        for name, title in titles.items():
            if entries := self.top[name].in_order():
                sections.append(tag("h3", title))
                session.remember(self.dataset, entries)
                sections.append(row_table(self.scorer, self.dataset, entries))
                sections.append(note(f"For the rest, choose the order “{name}” under Browse."))
        return join(basis, legend(self.scorer), tag("div.figures", figures), sections)


def _count(counter: Counter, more: Counter) -> None:
    """Adds `more`, and forgets the rare half when there are too many to keep."""
    counter.update(more)
    if len(counter) > _MAX_CONFUSIONS:
        for rare, _ in counter.most_common()[_MAX_CONFUSIONS // 2 :]:
            del counter[rare]


def _words(words: str) -> Markup:
    return speech("span", shortened(words, 60), None) if words else tag("span.note", "(nothing)")


def _confusions(counts: MistakeCounts, label: Content) -> Markup:
    pairs = counts.confusions.most_common(_NUM_LISTED)
    rows = [[_words(missed), _words(written), f"{count:,}"] for (missed, written), count in pairs]
    listed = table("table.confusions", ["Text", "Written", ">Times"], rows) if rows else note("None.")
    return tag("div", tag("h3", label, "Most frequent confusions"), listed)


def _changed_words(kind: str, meaning: str, words: Counter[str]) -> Markup:
    rows = [[_words(word), f"{count:,}"] for word, count in words.most_common(_NUM_LISTED)]
    listed = table(f"table.{kind}", [meaning, ">Times"], rows) if rows else note("None.")
    return tag("div", tag("h3", f"Words {kind}"), listed)
