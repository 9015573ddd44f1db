"""Writes a data set out as a new manifest, with its edits made."""

import copy
import itertools
import re
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lhotse import SupervisionSegment
from lhotse.cut import Cut

from nemo_like.check.manifest import rows_file
from nemo_like.data.cuts import TOKEN_FIELDS, WHERE_FIELD, Row, is_cut, leaves
from nemo_like.errors import InputError
from nemo_like.files import WriteError
from nemo_like.overwriting import Outputs
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.reading import stored_cues

_SECONDS_BETWEEN_REPORTS = 0.5


@dataclass
class WriteProgress:
    """How far the writing of a mended manifest has come, and what it has left out."""

    path: Path
    is_done: bool = False
    num_rows: int = 0
    num_corrected: int = 0
    num_excluded: int = 0
    # Written, though their audio cannot be used.
    num_broken: int = 0
    # Rows that could not be written at all, and why the first could not.
    num_lost: int = 0
    first_loss: str | None = None
    # Edits that have no row in the source as it is now.
    num_unused_edits: int = 0


def write_mended(dataset: EditableDataset, path: Path) -> Generator[WriteProgress, None, None]:
    """Yields the counts as it goes. The file appears only when it is whole."""
    dataset.refresh(is_thorough=True)
    dataset.edits.anchor()
    stamp, placed, used = dataset.edits.outline.stamp, dataset.edits.in_order(), []
    written, reported = WriteProgress(path), time.monotonic()
    with rows_file(Outputs("view"), path) as write:
        for number, record in dataset.records():
            if time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
                yield written
                reported = time.monotonic()
            if (edit := dataset.edit_at(number, record)) is not None:
                used.append(edit)
            if edit is not None and edit.excluded:
                written.num_excluded += 1
                continue
            row, text = dataset.source.resolve(record), edit.text if edit else None
            try:
                write(_mended(row, text))
            except WriteError:
                raise
            except InputError as error:
                written.num_lost += 1
                written.first_loss = written.first_loss or f"row {number:,}: {error}"
                continue
            written.num_rows += 1
            written.num_broken += row.cut is None
            written.num_corrected += text is not None
        dataset.require_unchanged(stamp)
    # A source on the Hub can change under the same stamp, which leaves an edit on a row that it does not fit.
    unfitting = {edit.row for edit in placed} - {edit.row for edit in used}
    written.num_unused_edits = len(dataset.edits.lapsed) + len(unfitting)
    if used:
        dataset.edits.note_written(used, path)
    written.is_done = True
    yield written


def mended_path(dataset: EditableDataset, folder: Path) -> Path:
    """A name for the mended manifest that no file in `folder` has."""
    stem = re.sub(r"[^\w.-]+", "_", re.sub(r"\.(jsonl?|gz|[ct]sv)\b", "", dataset.label)).strip("._")[:80]
    names = (f"{stem}.mended{f'-{count}' * (count > 1)}" for count in itertools.count(1))
    return next(path for name in names if not (path := folder / f"{name}.jsonl").exists())


def _mended(row: Row, text: str | None) -> Row:
    """The row with its correction. What gets written is its `portable`, or if that is empty, its cut."""
    if row.cut is None:
        return replace(row, portable=_broken_row(row, text))
    if text is None:
        return row
    if not row.portable:
        return replace(row, cut=with_text(row.cut, text))
    stored = (
        _stored_cut(with_text(row.cut, text)) if is_cut(row.portable) else _with_field(row.portable, text)
    )
    return replace(row, portable=stored)


def _broken_row(row: Row, text: str | None) -> dict[str, Any]:
    """The fields of a row with no usable audio. It stays, since that may only be out of reach today."""
    if not row.fields:
        raise InputError(row.problem)
    stored = copy.deepcopy(row.fields)
    if row.audio_path and not is_cut(stored) and "#bytes=" not in str(stored.get("audio_filepath")):
        stored["audio_filepath"] = row.audio_path
    if text is None:
        return stored
    for cue, line in zip(cues := stored_cues(stored), text.split("\n"), strict=False):
        cue["text"] = line
    return stored if cues else _with_field(stored, text)


def with_text(cut: Cut, text: str) -> Cut:
    """A copy with `text`, which has a line for each supervision. The old text's tokens are dropped."""
    changed = copy.deepcopy(cut)
    cues = [cue for leaf in leaves(changed) for cue in leaf.supervisions]
    if not cues:
        first = next(leaves(changed))
        first.supervisions = [
            SupervisionSegment(cut.id, first.recording_id, 0, first.duration, first.channel)
        ]
        cues = first.supervisions
    # A mixed cut lists copies of its tracks' supervisions, in the same order as `cues`.
    starts = [cue.start for cue in changed.supervisions]
    places = sorted(range(len(cues)), key=starts.__getitem__)
    for place, line in zip(places, text.split("\n") if len(cues) > 1 else [text], strict=True):
        if line != " ".join((cues[place].text or "").split()) or len(cues) == 1:
            cues[place].text, cues[place].alignment = line, None
    for part in (changed, *leaves(changed)):
        for name in TOKEN_FIELDS:
            vars(part).pop(name, None)
            (vars(part).get("custom") or {}).pop(name, None)
    return changed


def _stored_cut(cut: Cut) -> dict[str, Any]:
    for leaf in leaves(cut):
        (leaf.custom or {}).pop(WHERE_FIELD, None)
    return cut.to_dict()


def _with_field(fields: dict[str, Any], text: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in TOKEN_FIELDS} | {"text": text}
