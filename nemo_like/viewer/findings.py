"""The data check's findings by row. It decodes every row, so it runs only as far as a filter needs."""

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from nemo_like.check.dataset import DatasetChecks
from nemo_like.check.model import model_faults
from nemo_like.data.cuts import Row
from nemo_like.data.faults import KINDS, Examined, Finding, examine, finding
from nemo_like.data.packing import into_windows
from nemo_like.model import Model
from nemo_like.viewer.entries import Entry
from nemo_like.viewer.scans import Scan

if TYPE_CHECKING:
    from nemo_like.viewer.corpus import Corpus

# They need a second set, or a ranking of the whole one.
_ONLY_IN_CHECK = ("shared_audio", "shared_speaker", "shared_sentence", "poor_fit")
# By their labels: the severities or kinds that pass.
FINDING_FILTERS = {"Any finding": {"error", "warning"}, "Errors": {"error"}, "Warnings": {"warning"}} | {
    kind.replace("_", " ").capitalize(): {kind} for kind in sorted(KINDS) if kind not in _ONLY_IN_CHECK
}
# Duplicates and rare characters show only among many rows.
_FIRST_ROUND = 1_000


class Findings(Scan):
    """All browser tabs share it."""

    def __init__(self, corpus: "Corpus") -> None:
        super().__init__(corpus)
        # With one, the findings are those of `check --model`.
        self.model: Model | None = None
        self._survey = DatasetChecks()
        self._by_where: dict[str, list[Finding]] = {}
        self._num_covered = self._num_wanted = 0

    def _examined(self, row: Row) -> Examined:
        examined = examine(row)
        if self.model is None or row.cut is None or not examined.is_good:
            return examined
        windows = [
            part.cut for part in into_windows([row], self.model.max_seconds, False) if part.cut is not None
        ]
        more = [finding(row, *fault) for fault in model_faults(self.model, row.cut, windows)]
        return replace(examined, findings=examined.findings + more)

    def take(self, number: int, record: Row) -> None:
        self._survey.add(self._examined(self.corpus.source.resolve(record)))

    @property
    def has_enough(self) -> bool:
        return self.num_read >= self._num_wanted

    def settle(self) -> None:
        if self._num_covered < self.num_read:
            by_where = defaultdict(list)
            for found in self._survey.findings():
                by_where[found.where].append(found)
            self._by_where, self._num_covered = by_where, self.num_read

    def covers(self, number: int) -> bool:
        return self.has_ended or number <= self._num_covered

    def step_towards(self, number: int) -> None:
        with self.lock:
            # The rounds grow, since each ends by going through all the rows so far.
            if self.has_enough and not self.covers(number):
                self._num_wanted = number + max(_FIRST_ROUND, number // 4)
            self.resume()
            self.step()

    def known(self, entry: Entry) -> list[Finding]:
        return self._by_where.get(entry.where, [])

    def of_row(self, entry: Entry) -> list[Finding]:
        """If the check has not come this far, those that the row shows by itself."""
        if self.covers(entry.number):
            return self.known(entry)
        return self._examined(self.corpus.row(entry)).findings

    def passes(self, label: str, entry: Entry) -> bool:
        return any({found.severity, found.kind} & FINDING_FILTERS[label] for found in self.known(entry))
