"""Runs every check over a source in one pass, and makes the report."""

import dataclasses
import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from nemo_like.check.dataset import DatasetChecks, duration_histogram, padding_percent
from nemo_like.check.manifest import rows_file
from nemo_like.check.model import LabelRanking, model_faults
from nemo_like.data.cuts import Row
from nemo_like.data.packing import into_windows
from nemo_like.data.screening import Examined, examine, finding
from nemo_like.data.sources import Data, Source, open_source, parse_source
from nemo_like.data.sources.reading import source_files, with_progress
from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.inference.outputs import claim_text_file, files_read
from nemo_like.inference.prepare import ready_model
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.overwriting import Outputs

FORMAT_VERSION = 1
# Whisper's, for when no model is given.
_WINDOW_SECONDS = 30.0
_ROW_NUMBER = re.compile(r" row (\d+)$")


def check(
    data: Data,
    model: Model | PathLike | None = None,
    *,
    against: Data | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    language: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Decodes every row of `data`, and returns the object that `nemo-like check --json` prints.

    With a `model`, it also finds the rows that it cannot train on, and ranks the labels that it disagrees
    with. `against` is a set with which nothing should be shared. `output` receives the rows with no error.
    """
    spec = parse_source(data)
    spec = spec if language is None else dataclasses.replace(spec, language=language)
    source = open_source(spec, with_text=True, for_training=True)
    others = [] if against is None else [open_source(parse_source(against, "against"), with_text=True)]
    read = itertools.chain(files_read(model, [], [], with_text=True), *map(source_files, [source, *others]))
    outputs = Outputs("check", read, overwrite=overwrite)
    if output is not None and claim_text_file(outputs, output).suffix.lower() in (".csv", ".tsv", ".gz"):
        raise InputError(f"The output {output} cannot be JSON Lines. Give a name such as good.jsonl.")
    loaded = None if model is None else ready_model(model, device)

    checker = _Checker(loaded, (examined for other in others for examined in _examine_all(other)))
    with ExitStack() as stack:
        write: Callable[[Row], None] | None = None
        for examined in _examine_all(source):
            if checker.add(examined) and output is not None:
                # Begun only now, so that an earlier output is not replaced by an empty one.
                write = write or stack.enter_context(rows_file(outputs, Path(output).expanduser()))
                write(examined.row)
    if not checker.num_rows:
        raise InputError(f"{spec.label} has no rows. Give a source that has some.")
    if output is not None and write is None:
        warn(f"no row is good, so {output} was not written.")
    return checker.report()


def _examine_all(source: Source) -> Iterator[Examined]:
    return with_progress(source, examine, "Checking")


class _Checker:
    """Hands each examined row to the checks of the model and of the whole set, and keeps the counts."""

    def __init__(self, model: Model | None, against: Iterable[Examined]) -> None:
        self._model, self._dataset = model, DatasetChecks(against)
        self._ranking = None if model is None else LabelRanking(model)
        self._max_seconds = _WINDOW_SECONDS if model is None else model.max_seconds
        # Of every row that has audio, and of the windows that training would take from the good ones.
        self._row_seconds, self._window_seconds = array("d"), array("d")
        self.num_rows = self._num_good = 0

    def add(self, examined: Examined) -> bool:
        """Returns whether the row has no error."""
        row = examined.row
        windows = [part.cut for part in into_windows([row], self._max_seconds, False) if part.cut is not None]
        # Decided before the model's checks, since a row that is too long for it is still worth ranking.
        is_ranked = examined.is_good
        if self._model is not None and row.cut is not None:
            examined = _with_model_faults(examined, self._model, windows)
        index = self._dataset.add(examined)
        if self._ranking is not None and is_ranked:
            self._ranking.add(index, row)
        self.num_rows += 1
        if row.cut is not None:
            self._row_seconds.append(row.cut.duration)
        if examined.is_good:
            self._num_good += 1
            self._window_seconds.extend(cut.duration for cut in windows if cut.duration <= self._max_seconds)
        return examined.is_good

    def report(self) -> dict[str, Any]:
        worst, poor_labels = ([], []) if self._ranking is None else self._ranking.finish()
        findings = [_numbered(i, vars(found)) for i, found in self._dataset.indexed_findings(poor_labels)]
        num_errors = sum(found["severity"] == "error" for found in findings)
        report = {
            "format_version": FORMAT_VERSION,
            "num_rows": self.num_rows,
            "num_good_rows": self._num_good,
            "num_errors": num_errors,
            "num_warnings": len(findings) - num_errors,
            "hours": sum(self._row_seconds) / 3600,
            **self._dataset.totals(),
            "durations": duration_histogram(np.array(self._row_seconds)),
            "padding": padding_percent(np.array(self._window_seconds)),
            "findings": findings,
        }
        if self._ranking is not None:
            report["least_fitting"] = [_numbered(index, entry) for index, entry in worst]
        return report


def _with_model_faults(examined: Examined, model: Model, windows: list[Any]) -> Examined:
    row, findings = examined.row, examined.findings
    # What is wrong with the text has been said, and would only be said again.
    if any(found.kind in ("missing_text", "past_end") for found in findings):
        windows = []
    added = [finding(row, *fault) for fault in model_faults(model, row.cut, windows)]
    if any(found.kind == "too_long" for found in added):
        findings = [found for found in findings if found.kind != "untimed_text"]
    return dataclasses.replace(examined, findings=findings + added)


def _numbered(index: int, entry: dict[str, Any]) -> dict[str, Any]:
    """`entry` with its row's number in its file, or else in the source."""
    match = _ROW_NUMBER.search(entry["where"])
    return {"row": int(match[1]) if match else index + 1, **entry}
