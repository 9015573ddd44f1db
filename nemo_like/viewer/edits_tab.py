"""The Edits tab: what has been mended, and the button that writes it out."""

import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import gradio as gr
from markupsafe import Markup

from nemo_like.errors import InputError
from nemo_like.logging import counted
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.edits import Edit
from nemo_like.viewer.exchange import Event, Exchange
from nemo_like.viewer.markup import join, note, problem, tag
from nemo_like.viewer.mended import Written, new_path, write_mended
from nemo_like.viewer.row_table import clickable, text_cell
from nemo_like.viewer.screen import Drawing, Steps
from nemo_like.viewer.session import Tab, Workspace
from nemo_like.viewer.widgets import button, html

_NUM_LISTED = 500


def _edit_row(workspace: Workspace, corpus: Corpus, edit: Edit) -> Markup:
    now = [None if edit.text is None else text_cell(edit.text, None)]
    now += [tag("span.badge.edit", "excluded")] * edit.excluded
    cells = [tag("td.half", text_cell(edit.original, None)), tag("td.half", now)]
    if edit in corpus.edits.lapsed:
        return tag("tr", tag("td.number", tag("span.badge.warning", "row gone")), cells)
    return clickable(workspace.key(corpus, edit.row), tag("td.number", f"{edit.row:,}"), cells)


def _edit_list(workspace: Workspace, corpus: Corpus) -> Markup:
    if not (edits := corpus.edits.in_order()):
        return note("No edits yet. Select a row, then correct its text or exclude it.")
    rows = (_edit_row(workspace, corpus, edit) for edit in edits[:_NUM_LISTED])
    head = tag("tr", tag("th.number", "Row"), tag("th", "In the source"), tag("th", "Now"))
    return join(
        note(f"{counted(len(edits), 'edit')}, saved in {corpus.edits.path}"),
        tag("table.rows", tag("thead", head), tag("tbody", rows)),
        note(f"And {len(edits) - _NUM_LISTED:,} more.") if len(edits) > _NUM_LISTED else None,
    )


def _report(written: Written) -> Markup:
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


class EditsTab:
    def __init__(self, exchange: Exchange, source: gr.Dropdown) -> None:
        self._exchange, self._workspace, self._source = exchange, exchange.workspace, source
        # Two at once would choose the same name.
        self._writing = threading.Lock()
        with gr.Row(elem_classes="toolbar"):
            write = button("Write a new manifest", variant="primary", min_width=190)
            html("written", note("It will hold every row but those excluded. The source is never changed."))
        self.view = html("edits")
        exchange.listen([write.click], self._write, [source], ["written"])

    def _write(self, tab: Tab, _: Event, source: int) -> Drawing | None:
        corpus, done = self._workspace.corpora[source], list[Written]()

        def steps() -> Steps:
            # A job that is started again must not write a second copy.
            for written in done or self._written(corpus):
                done[:] = [written] * written.is_done
                yield {"written": _report(written)}

        return None if tab.screen.is_drawing("written") else steps

    def _written(self, corpus: Corpus) -> Iterator[Written]:
        if not self._writing.acquire(blocking=False):
            raise InputError("A manifest is being written. Try again when it is done.")
        try:
            yield from write_mended(corpus, new_path(corpus, self._workspace.output_folder))
        finally:
            self._writing.release()

    def listen(self, events: list[Any], *, anchors: bool = False) -> None:
        """With `anchors` it also looks for moved rows, which reads the source up to the last edit."""

        def steps(corpus: Corpus) -> Steps:
            yield {"edits": _edit_list(self._workspace, corpus)}
            if anchors:
                corpus.edits.anchor()
                yield {"edits": _edit_list(self._workspace, corpus)}

        def show(_tab: Tab, _event: Event, source: int) -> Drawing:
            return partial(steps, self._workspace.corpora[source])

        self._exchange.listen(events, show, [self._source], ["edits"])
