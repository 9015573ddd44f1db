"""The panel beside the tabs, where the selected row is heard and mended."""

import dataclasses
from functools import partial
from typing import Any

import gradio as gr
from markupsafe import Markup

from nemo_like.data.cuts import Row
from nemo_like.viewer import row_view, training_view
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.entries import Entry
from nemo_like.viewer.exchange import Event, Exchange
from nemo_like.viewer.frames import frames_view
from nemo_like.viewer.markup import action, join, note
from nemo_like.viewer.mended import with_text
from nemo_like.viewer.row_view import section
from nemo_like.viewer.screen import Drawing, Steps, Updates
from nemo_like.viewer.session import Tab
from nemo_like.viewer.widgets import button, html

# "edited" is the key of the row whose text is in the editor. The two are drawn together, and the page sends
# that key with each event, so an edit cannot go to a row that was clicked but is not shown yet.
_TEXT_PARTS = ("editor", "edited")
_EDIT_PARTS = ("edit-status", "exclusion", "about")
_ALL_PARTS = ("sound", "augmented", "fields", *_TEXT_PARTS, *_EDIT_PARTS)


def _edit_state(key: str, corpus: Corpus, entry: Entry) -> Updates:
    label, move = ("Include row", "include") if corpus.edit_of(entry).excluded else ("Exclude row", "exclude")
    return {
        "edited": key,
        "editor": corpus.text_of(entry) or "",
        "exclusion": action(label, move),
        "edit-status": row_view.edit_status(corpus, entry),
    }


class RowPanel:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._workspace = exchange, exchange.workspace
        html("sound", note("Select a row to hear it. The arrow keys then go through the rows."))
        # The style sheet hides it while there is no row.
        with gr.Column(elem_id="mend"):
            text = gr.Textbox(label="Text", lines=2, max_lines=10, elem_id="editor", interactive=True)
            with gr.Row(elem_classes="toolbar"):
                save = button("Save text", variant="primary", min_width=100)
                exclusion = html("exclusion", scale=0, min_width=120)
            status = html("edit-status")
            html("about")
            augmented = html("augmented")
            html("fields")
        # The events after which other views of the edits are stale.
        self.edited = [save.click, status.click, exclusion.click]
        exchange.listen([save.click], self._edit, [text], [*_EDIT_PARTS, *_TEXT_PARTS])
        exchange.listen([status.click], self._edit, [], [*_EDIT_PARTS, *_TEXT_PARTS])
        # Not the editor, which may hold words that are not saved yet.
        exchange.listen([exclusion.click], self._edit, [], _EDIT_PARTS)
        exchange.listen([augmented.click], self._augment_again, [], ["augmented"])

    def listen(self, events: list[Any]) -> None:
        """To clicks on the rows of tables."""
        self._exchange.listen(events, self._select, [], _ALL_PARTS)

    def _select(self, tab: Tab, event: Event) -> Drawing:
        tab.selected = event.clicked
        return partial(self._row_steps, tab, event.clicked)

    def _edit(self, tab: Tab, event: Event, text: str | None = None) -> Drawing | None:
        corpus, entry = self._workspace.find(tab, event.edited)
        if text is not None:
            corpus.correct(entry, text)
        elif event.clicked == "undo":
            corpus.edits.change(corpus.edit_of(entry), text=None, excluded=False)
        else:
            corpus.edits.change(corpus.edit_of(entry), excluded=event.clicked == "exclude")

        def steps() -> Steps:
            yield _edit_state(event.edited, corpus, entry)
            yield from self._about_steps(corpus, entry, corpus.row(entry))

        return steps if tab.selected in (event.edited, None) else None

    def _augment_again(self, tab: Tab, event: Event) -> Drawing | None:
        def steps() -> Steps:
            corpus, entry = self._workspace.find(tab, event.edited)
            yield {"augmented": self._augmented_view(corpus, corpus.row(entry))}

        return steps if tab.selected in (event.edited, None) else None

    def _tokens_view(self, corpus: Corpus, entry: Entry, row: Row) -> Markup | None:
        if not self._workspace.models or row.cut is None:
            return None
        predictor = self._workspace.models[-1]
        if (text := corpus.edit_of(entry).text) is not None:
            row = dataclasses.replace(row, cut=with_text(row.cut, text))
        prediction = predictor.known(corpus, entry)
        if prediction is None and entry.language is None:
            return None  # It waits for the language that the model detects.
        is_timed = corpus.source.spec.pipeline == "timestamped"
        detected = prediction.language if prediction else None
        return training_view.tokens_view(predictor.model, row, is_timed=is_timed, detected=detected)

    def _about_view(self, corpus: Corpus, entry: Entry, row: Row) -> Markup:
        return join(
            section("Findings", lambda: row_view.findings_view(corpus, entry)),
            section(None, lambda: row_view.predictions_view(self._workspace, corpus, entry)),
            section("As training sees it", lambda: self._tokens_view(corpus, entry, row)),
        )

    def _augmented_view(self, corpus: Corpus, row: Row) -> Markup:
        workspace, is_timed = self._workspace, corpus.source.spec.pipeline == "timestamped"
        return section(
            "After augmentation",
            lambda: training_view.augmented_view(
                workspace.models[-1].model, row, workspace.augmentation, workspace.media, is_timed=is_timed
            ),
        )

    def _about_steps(self, corpus: Corpus, entry: Entry, row: Row) -> Steps:
        # Asked before it is drawn, since another job may transcribe the row just after.
        is_heard = self._workspace.judge.is_prepared(corpus, entry)
        yield {"about": self._about_view(corpus, entry, row)}
        if not is_heard:
            self._workspace.judge.prepare(corpus, [entry])
            yield {"about": self._about_view(corpus, entry, row)}

    def _row_steps(self, tab: Tab, key: str) -> Steps:
        """The quick ones first. The first replaces all that was shown of the last row."""
        corpus, entry = self._workspace.find(tab, key)
        workspace, row = self._workspace, corpus.row(entry)
        sound = row_view.sound_view(workspace, corpus, entry, row)
        fields = section("Fields", lambda: row_view.fields_view(entry))
        yield _edit_state(key, corpus, entry) | {
            "sound": sound,
            "about": "",
            "augmented": "",
            "fields": fields,
        }
        if frames := section("Frames", lambda: frames_view(row, workspace.media)):
            yield {"sound": join(sound, frames)}
        about = self._about_steps(corpus, entry, row)
        yield next(about)
        if workspace.models and row.cut is not None:
            yield {"augmented": self._augmented_view(corpus, row)}
        yield from about
