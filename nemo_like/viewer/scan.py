"""Passes over a source that go a little at a time, so that the page can show, stop and retry them.

Listings and metrics are such scans. So is the search for faults in the data, which is here too.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from nemo_like.check.dataset import DatasetChecks
from nemo_like.check.model import model_faults
from nemo_like.data.cuts import Row
from nemo_like.data.packing import into_windows
from nemo_like.data.screening import KINDS, Examined, Finding, examine, finding
from nemo_like.data.sources import Source
from nemo_like.errors import InputError, first_line
from nemo_like.model import Model

_STEP_SECONDS = 0.5
# Duplicates and rare characters show only among many rows.
_FIRST_ROUND = 1_000
# These kinds of finding need a second set, or a ranking of the whole one.
_ONLY_IN_CHECK = ("shared_audio", "shared_speaker", "shared_sentence", "poor_fit")
# The choices of the Findings filter, each with the severities or kinds that it lets through.
FINDING_FILTERS = {"Any finding": {"error", "warning"}, "Errors": {"error"}, "Warnings": {"warning"}} | {
    kind.replace("_", " ").capitalize(): {kind} for kind in sorted(KINDS) if kind not in _ONLY_IN_CHECK
}
# Given a row's number, yields the records from that one on, each with its number.
Records = Callable[[int], Iterator[tuple[int, Row]]]


def explain(error: Exception) -> str:
    """A plain message for the page. The traceback of anything unforeseen goes to the terminal."""
    if isinstance(error, InputError):
        return str(error)
    logging.getLogger("nemo_like").error("The viewer met an error.", exc_info=error)
    return f"That failed ({first_line(error)}). The terminal has the details."


class Scan:
    """Feeds a source's records to `add_record`, which a subclass supplies, in steps of half a second."""

    def __init__(self, records: Records) -> None:
        self._records_from = records
        self.num_read = 0
        self.has_ended = False
        self.is_stopped = False
        self.error: str | None = None
        # Held while the scan changes, and by whoever reads its state.
        self.lock = threading.RLock()
        self._records: Iterator[tuple[int, Row]] | None = None

    def add_record(self, number: int, record: Row) -> None:
        """Takes in one record. If this raises, a retry offers the same record again."""
        raise NotImplementedError

    def flush(self) -> None:
        """Finishes any work that `add_record` has put off."""

    @property
    def has_enough(self) -> bool:
        """Whether it has read all that is wanted for now."""
        return False

    @property
    def is_running(self) -> bool:
        return not (self.has_ended or self.has_enough or self.is_stopped or self.error)

    def stop(self) -> None:
        self.is_stopped = True

    def resume(self) -> None:
        self.is_stopped, self.error = False, None

    def _rewind(self) -> None:
        self.num_read, self.has_ended, self._records = 0, False, None

    def _advance(self) -> None:
        if self._records is None:
            self._records = self._records_from(self.num_read + 1)
        if (numbered := next(self._records, None)) is None:
            self.flush()
            self.has_ended = True
        else:
            self.add_record(*numbered)
            self.num_read = numbered[0]

    def step(self) -> None:
        """Reads for a moment. An error stops the scan, and is kept in `error` until it is resumed."""
        with self.lock:
            deadline = time.monotonic() + _STEP_SECONDS
            try:
                while self.is_running and time.monotonic() < deadline:
                    self._advance()
                if not self.is_running:
                    self.flush()
            except Exception as error:  # A stream passes on those of its network and archive libraries.
                self.error, self._records = explain(error), None

    def steps(self) -> Iterator[None]:
        """Yields whenever there is something new to show, and at least once."""
        is_last = False
        while not is_last:
            self.step()
            is_last = not self.is_running
            yield


class FindingsScan(Scan):
    """Collects what `check` would find in each row, or with a model what `check --model` would.

    It decodes every row, so it goes only as far as a filter needs, and all sessions share it.
    """

    def __init__(self, source: Source, records: Records, model: Model | None) -> None:
        super().__init__(records)
        self._source, self._model = source, model
        self._checks = DatasetChecks()
        self._wheres: list[str] = []
        self._by_where: dict[str, list[Finding]] = {}
        self._num_covered = self._num_wanted = 0

    def _examined(self, row: Row) -> Examined:
        examined = examine(row)
        if self._model is None or row.cut is None or not examined.is_good:
            return examined
        windows = [
            part.cut for part in into_windows([row], self._model.max_seconds, False) if part.cut is not None
        ]
        more = [finding(row, *fault) for fault in model_faults(self._model, row.cut, windows)]
        return replace(examined, findings=examined.findings + more)

    def add_record(self, number: int, record: Row) -> None:
        examined = self._examined(self._source.resolve(record))
        # A finding that names another row must give the page's number for it, which a header is not part of.
        self._checks.add(replace(examined, row=replace(examined.row, where=f"row {number:,}")))
        self._wheres.append(record.where)

    @property
    def has_enough(self) -> bool:
        return self.num_read >= self._num_wanted

    def flush(self) -> None:
        if self._num_covered < self.num_read:
            by_where = defaultdict(list)
            for index, found in self._checks.indexed_findings():
                by_where[self._wheres[index]].append(found)
            self._by_where, self._num_covered = by_where, self.num_read

    def covers(self, number: int) -> bool:
        """Whether that row's findings are known."""
        return self.has_ended or number <= self._num_covered

    def step_towards(self, number: int) -> None:
        with self.lock:
            # The rounds grow, since each ends by going through all the rows so far.
            if self.has_enough and not self.covers(number):
                self._num_wanted = number + max(_FIRST_ROUND, number // 4)
            self.resume()
            self.step()

    def known(self, where: str) -> list[Finding]:
        """The findings so far of the row with that `where`."""
        return self._by_where.get(where, [])

    def of_row(self, number: int, row: Row) -> list[Finding]:
        """If the scan has not come this far, those that the row shows by itself."""
        return self.known(row.where) if self.covers(number) else self._examined(row).findings

    def passes(self, label: str, where: str) -> bool:
        """Whether the row has a finding of the sort that `label` names in `FINDING_FILTERS`."""
        return any({found.severity, found.kind} & FINDING_FILTERS[label] for found in self.known(where))
