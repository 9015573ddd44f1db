"""The Edits tab, which lists the edits, and writes the data set out as a new manifest with them made."""

import copy
import itertools
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from lhotse import SupervisionSegment
from lhotse.cut import Cut
from markupsafe import Markup

from nemo_like.check.manifest import rows_file
from nemo_like.data.cuts import TOKEN_FIELDS, WHERE_FIELD, Row, is_cut, leaves
from nemo_like.errors import InputError
from nemo_like.files import WriteError
from nemo_like.logging import counted
from nemo_like.markup import Content, join, note, tag
from nemo_like.overwriting import Outputs
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.edits import Edit
from nemo_like.viewer.events import EventChannel, PageEvent, button, html_part
from nemo_like.viewer.reading import digest_of, stored_cues
from nemo_like.viewer.render import action, clickable, problem, text_cell
from nemo_like.viewer.state import Drawing, Session, Steps

_NUM_LISTED = 500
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


# The tab


class EditsTab:
    """Lays out the Edits tab and handles its events. Selecting a row of `view` is for the panel."""

    def __init__(self, channel: EventChannel, source: gr.Dropdown) -> None:
        self._channel, self._workspace, self._source = channel, channel.workspace, source
        # Two at once would choose the same name.
        self._writing = threading.Lock()
        with gr.Row(elem_classes="toolbar"):
            write = button("Write a new manifest", variant="primary", min_width=190, elem_id="write")
            html_part(
                "written", note("It will hold every row but those excluded. The source is never changed.")
            )
        self.view = html_part("edits")
        channel.listen([write.click], self._write, [source], ["written"])
        channel.listen([self.view.click], self._settle, [source], ["edits"])

    def _write(self, session: Session, _: PageEvent, source: int) -> Drawing | None:
        dataset, done = self._workspace.datasets[source], list[WriteProgress]()

        def steps() -> Steps:
            # A job that is started again must not write a second copy.
            for written in done or self._written(dataset):
                done[:] = [written] * written.is_done
                yield {"written": _report(written)}

        return None if session.screen.is_drawing("written") else steps

    def _written(self, dataset: EditableDataset) -> Iterator[WriteProgress]:
        if not self._writing.acquire(blocking=False):
            raise InputError("A manifest is being written. Try again when it is done.")
        try:
            yield from write_mended(dataset, mended_path(dataset, self._workspace.output_folder))
        finally:
            self._writing.release()

    def _settle(self, _session: Session, event: PageEvent, source: int) -> Drawing:
        """Gives an edit that has no row to one, or forgets it."""
        dataset, error = self._workspace.datasets[source], None
        move, name, key = [*event.clicked.split(" "), "", ""][:3]
        try:
            dataset.refresh()
            named = [edit for edit in dataset.edits.lapsed if _name_of(edit) == name]
            if move == "place" and named:
                dataset.place(named[0], dataset.find(key))
            elif move == "forget":
                dataset.edits.forget(named)
        except InputError as refusal:
            error = problem(str(refusal))

        def steps() -> Steps:
            yield {"edits": join(error, _edit_list(dataset))}

        return steps

    def listen(self, events: list[Any], *, anchors: bool = False) -> None:
        """Redraws the list. `anchors` also looks for moved rows, which may read the whole source."""

        def steps(dataset: EditableDataset) -> Steps:
            dataset.refresh()
            yield {"edits": _edit_list(dataset)}
            if anchors:
                dataset.edits.anchor()
                if dataset.edits.lapsed and not dataset.edits.outline.is_costly:
                    dataset.edits.outline.read_all()  # For the rows that they might be given to.
                yield {"edits": _edit_list(dataset)}

        def show(_session: Session, _event: PageEvent, source: int) -> Drawing:
            return partial(steps, self._workspace.datasets[source])

        self._channel.listen(events, show, [self._source], ["edits"])


def _edit_list(dataset: EditableDataset) -> Markup:
    store = dataset.edits
    if not store:
        return note("No edits yet. Select a row, then correct its text or exclude it.")
    placed, lapsed, num_taken_in = store.in_order(), store.lapsed, len(store.taken_in)
    num_sought = len(store) - len(placed) - len(lapsed) - num_taken_in
    unplaced = f"{counted(len(lapsed), 'edit')} matched no row, and no manifest will have them."
    why = (
        "The source has changed, and each one's row is gone, has another text, or cannot be told from "
        "another. An edit is kept until you forget it, and returns if its row does."
    )
    return join(
        note(f"{counted(len(store), 'edit')}, saved in {store.path}"),
        note(f"The source has taken in {num_taken_in:,} of them.") if num_taken_in else None,
        note(f"Looking for the rows of {num_sought:,}, since the source has changed…")
        if num_sought
        else None,
        [problem(unplaced), note(why)] if lapsed else None,
        _edit_table(
            "lapsed", ["Was row", "Was in the source", "Edit", ""], lapsed, partial(_lapsed_row, dataset)
        ),
        _edit_table("placed", ["Row", "In the source", "Now"], placed, partial(_placed_row, dataset)),
    )


def _edit_table(kind: str, headings: list[str], edits: list[Edit], draw: Callable[[Edit], Markup]) -> Content:
    head = tag("tr", tag("th.number", headings[0]), (tag("th", heading) for heading in headings[1:]))
    listed = tag(f"table.rows.{kind}", tag("thead", head), tag("tbody", map(draw, edits[:_NUM_LISTED])))
    more = note(f"And {len(edits) - _NUM_LISTED:,} more.") if len(edits) > _NUM_LISTED else None
    return [listed, more] if edits else None


def _edit_cells(edit: Edit) -> list[Markup]:
    now = [None if edit.text is None else text_cell(edit.text, None)]
    now += [tag("span.badge.edit", "excluded")] * edit.excluded
    return [
        tag("td.number", f"{edit.row:,}"),
        tag("td.half", text_cell(edit.original, None)),
        tag("td.half", now),
    ]


def _placed_row(dataset: EditableDataset, edit: Edit) -> Markup:
    return clickable(dataset.key_of_edit(edit), _edit_cells(edit))


def _lapsed_row(dataset: EditableDataset, edit: Edit) -> Markup:
    buttons = [
        action(f"Apply to row {there.row:,}", f"place {_name_of(edit)} {dataset.key_of_edit(there)}")
        for there in dataset.edits.outline.suggestions(edit)
    ]
    buttons.append(action("Forget", f"forget {_name_of(edit)}"))
    return tag("tr", _edit_cells(edit), tag("td.number", (tag("div.line", one) for one in buttons)))


def _name_of(edit: Edit) -> str:
    return digest_of(vars(edit))


def _report(written: WriteProgress) -> Markup:
    rows = counted(written.num_rows, "row")
    if not written.is_done:
        return tag("p.basis", f"Writing… {rows} so far.")
    counts = f"{written.num_corrected:,} corrected, and {written.num_excluded:,} excluded"
    lost = (
        f"Left out {counted(written.num_lost, 'row')} that cannot be read. The first is {written.first_loss}"
    )
    unused = f"{counted(written.num_unused_edits, 'edit')} matched no row, since the source has changed."
    return join(
        tag("p.basis", f"Wrote {rows} to {written.path}: {counts}."),
        note(f"It keeps {counted(written.num_broken, 'row')} with no usable audio.")
        if written.num_broken
        else None,
        problem(lost) if written.num_lost else None,
        problem(unused) if written.num_unused_edits > 0 else None,
    )
