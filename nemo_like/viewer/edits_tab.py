"""The Edits tab, which lists the edits, settles those with no row, and has the mended manifest written."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gradio as gr
from markupsafe import Markup

from nemo_like.errors import InputError
from nemo_like.logging import counted
from nemo_like.markup import Content, join, note, tag
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.edits import Edit
from nemo_like.viewer.events import EventChannel, PageEvent, button, html_part
from nemo_like.viewer.mend import WriteProgress, mended_path, write_mended
from nemo_like.viewer.reading import digest_of
from nemo_like.viewer.render import action, clickable, problem, text_cell
from nemo_like.viewer.state import Drawing, Session, Steps

_NUM_LISTED = 500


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
