"""Figures over a corpus's first rows, or all of them: how much audio it has, and the mistakes made on it."""

import bisect
from collections import Counter, defaultdict

from nemo_like.data.cuts import Row
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.entries import Entry
from nemo_like.viewer.listing import BATCH_SIZE, Leaders, orders
from nemo_like.viewer.mistakes import Change, Judge, Tally
from nemo_like.viewer.predictions import ModelPredictor
from nemo_like.viewer.scans import Scan

# In seconds. They widen, so that one histogram suits both single words and whole chapters.
BIN_STARTS = (0, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 60, 120, 300, 600, 1_800, 3_600)
_NUM_LEADERS = 3


class Survey(Scan):
    # How many rows it reads unless it is asked for all. None is all.
    limit: int | None = 2_000

    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus)
        self.num_surveyed = 0

    def add(self, entry: Entry) -> None:
        raise NotImplementedError

    def take(self, number: int, record: Row) -> None:
        self.add(self.corpus.entry(number, record))

    @property
    def has_enough(self) -> bool:
        return self.limit is not None and self.num_read >= self.limit

    @property
    def is_stale(self) -> bool:
        return False


class Summary(Survey):
    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus)
        self.num_unusable = 0
        self.seconds: defaultdict[str | None, float] = defaultdict(float)
        self.rows: Counter[str | None] = Counter()
        self.histogram = [0] * len(BIN_STARTS)

    def add(self, entry: Entry) -> None:
        self.num_surveyed += 1
        if entry.duration is None:
            self.num_unusable += 1
            return
        self.seconds[entry.language] += entry.duration
        self.rows[entry.language] += 1
        self.histogram[bisect.bisect(BIN_STARTS, entry.duration) - 1] += 1


class MistakeSurvey(Survey):
    def __init__(self, corpus: Corpus, judge: Judge) -> None:
        super().__init__(corpus)
        self.judge = judge
        if any(isinstance(predictor, ModelPredictor) for predictor in judge.predictors):
            self.limit = 200
        self.num_scored = self.num_excluded = 0
        self.tallies = [Tally() for _ in judge.predictors]
        self.mended, self.broken = Change(), Change()
        self._scores = {name: order.by_verdicts for name, order in orders(judge).items() if order.by_verdicts}
        self.leaders = {name: Leaders(_NUM_LEADERS) for name in self._scores}
        self._waiting: list[Entry] = []
        self._edits_version = corpus.edits.version

    @property
    def is_stale(self) -> bool:
        return self._edits_version != self.corpus.edits.version

    def add(self, entry: Entry) -> None:
        if len(self._waiting) >= BATCH_SIZE:
            self.settle()
        self._waiting.append(entry)

    def settle(self) -> None:
        kept = [entry for entry in self._waiting if not self.corpus.edit_of(entry).excluded]
        self.judge.prepare(self.corpus, kept)
        for entry, verdicts in [(entry, self.judge.scored(self.corpus, entry)) for entry in kept]:
            if verdicts is None:
                continue
            self.num_scored += 1
            for tally, verdict in zip(self.tallies, verdicts, strict=True):
                tally.add(verdict)
            if len(verdicts) == 2:
                self.mended.add(*verdicts)
                self.broken.add(*reversed(verdicts))
            for name, score in self._scores.items():
                self.leaders[name].offer(score(verdicts) or None, entry)
        self.num_surveyed += len(self._waiting)
        self.num_excluded += len(self._waiting) - len(kept)
        self._waiting = []
