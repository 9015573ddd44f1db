"""Writes a corpus out as a new manifest, with its edits made."""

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

from nemo_like.check.run import rows_file
from nemo_like.data.cuts import TOKEN_FIELDS, WHERE_FIELD, Row, leaves
from nemo_like.data.sources.lhotse_cuts import is_cut
from nemo_like.errors import InputError
from nemo_like.files import WriteError
from nemo_like.overwriting import Outputs
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.entries import stored_cues

_SECONDS_BETWEEN_REPORTS = 0.5


def with_text(cut: Cut, text: str) -> Cut:
    """`text` has a line for each supervision. Tokens that were stored for the old text are dropped."""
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


def _broken_row(row: Row, text: str | None) -> dict[str, Any]:
    """It stays, since its audio may only be out of reach today."""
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


def _mended(row: Row, text: str | None) -> Row:
    """What is written is its `portable`, or if that is empty, its cut."""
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


@dataclass
class Written:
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
    # Edits whose rows the source no longer has.
    num_unused_edits: int = 0


def new_path(corpus: Corpus, folder: Path) -> Path:
    """Never that of an existing file."""
    stem = re.sub(r"[^\w.-]+", "_", re.sub(r"\.(jsonl?|gz|[ct]sv)\b", "", corpus.label)).strip("._")[:80]
    names = (f"{stem}.mended{f'-{count}' * (count > 1)}" for count in itertools.count(1))
    return next(path for name in names if not (path := folder / f"{name}.jsonl").exists())


def write_mended(corpus: Corpus, path: Path) -> Generator[Written, None, None]:
    """Yields the counts as it goes. The file appears only when it is whole."""
    corpus.edits.anchor()
    written, reported = Written(path, num_unused_edits=len(corpus.edits)), time.monotonic()
    with rows_file(Outputs("view"), path) as write:
        for number, record in corpus.records():
            if time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
                yield written
                reported = time.monotonic()
            edit = corpus.edits.get(number, corpus.digest(record))
            written.num_unused_edits -= edit is not None
            if edit is not None and edit.excluded:
                written.num_excluded += 1
                continue
            row, text = corpus.source.resolve(record), edit.text if edit else None
            try:
                write(_mended(row, text))
            except WriteError:
                raise
            except InputError as error:
                written.num_lost += 1
                written.first_loss = written.first_loss or f"{row.where}: {error}"
                continue
            written.num_rows += 1
            written.num_broken += row.cut is None
            written.num_corrected += text is not None
    written.is_done = True
    yield written
