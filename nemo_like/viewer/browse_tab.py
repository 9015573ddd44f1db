"""The Browse tab: the filters, the table, and the way through its pages."""

import json
from functools import partial
from typing import Any

import gradio as gr
from markupsafe import Markup

from nemo_like.logging import counted
from nemo_like.viewer.exchange import Event, Exchange
from nemo_like.viewer.findings import FINDING_FILTERS
from nemo_like.viewer.listing import BATCH_SIZE, SOURCE_ORDER, Listing, Ranking, orders
from nemo_like.viewer.markup import action, join, problem, tag
from nemo_like.viewer.query import Query
from nemo_like.viewer.row_table import legend, row_table
from nemo_like.viewer.screen import Drawing, Steps, Updates
from nemo_like.viewer.session import Tab
from nemo_like.viewer.widgets import button, html

_PAGE_SIZES = (5, 10, 20, 50, 100)
_DEFAULT_PAGE_SIZE = 20
_NO_FILTERS = ("", "", "", "", "", SOURCE_ORDER)


def position_line(listing: Listing, num_shown: int) -> Markup:
    is_ranked, is_filtered = isinstance(listing, Ranking), not listing.query.is_everything
    noun = "Ranks" if is_ranked else "Matches" if is_filtered else "Rows"
    line = f"{noun} {listing.start + 1:,}–{listing.start + num_shown:,}" if num_shown else "No rows"
    if listing.has_ended and num_shown:
        line += f" of {listing.num_listed:,}"
    if is_ranked or is_filtered:
        line += f", from {'all' if listing.has_ended else 'the first'} {counted(listing.num_read, 'row')}"
    if listing.is_running and listing.waits_for_check:
        state = f"Checking the audio: {counted(listing.corpus.findings.num_read, 'row')} so far…"
    elif listing.has_ended:
        state = "" if listing.has_next else "End of the stream."
    else:
        state = "Reading on…" if listing.is_running else "Stopped." if listing.is_stopped else "More to read."
    if listing.error is not None:
        failure = f"The stream failed after {counted(listing.num_read, 'row')}: {listing.error}"
        return join(tag("div.line", tag("p.basis", f"{line}."), action("Retry", "resume")), problem(failure))
    button = action("Stop", "stop") if listing.is_running else None
    if listing.is_stopped and not listing.has_ended:
        button = action("Continue", "resume")
    return tag("div.line", tag("p.basis", f"{line}. {state}".strip()), button)


def _pager(has_previous: bool, has_next: bool) -> Markup:
    previous = action("Previous", "previous", is_enabled=has_previous)
    return tag("div.line", previous, action("Next", "next", is_enabled=has_next))


class BrowseTab:
    def __init__(self, exchange: Exchange, source: gr.Dropdown) -> None:
        workspace = exchange.workspace
        self._exchange, self._workspace, self._orders = exchange, workspace, orders(workspace.judge)
        with gr.Row(elem_classes="controls"):
            search = gr.Textbox(
                label="Search the text", placeholder="then press Enter", scale=5, min_width=150
            )
            shortest = gr.Textbox(label="Min s", scale=1, min_width=64)
            longest = gr.Textbox(label="Max s", scale=1, min_width=64)
            language = gr.Textbox(label="Language", placeholder="any", scale=1, min_width=84)
            finding = gr.Dropdown(
                [("All rows", ""), *((name, name) for name in FINDING_FILTERS)],
                value="",
                label="Findings",
                filterable=False,
                scale=3,
                min_width=140,
            )
            order = gr.Dropdown(
                [SOURCE_ORDER, *self._orders], label="Order", filterable=False, scale=3, min_width=164
            )
        with gr.Row(elem_classes="toolbar"):
            pager = html("pager", _pager(False, False), scale=0, min_width=176)
            reset = button("Reset")
            size = gr.Dropdown(
                [(f"{size} a page", size) for size in _PAGE_SIZES],
                value=_DEFAULT_PAGE_SIZE,
                label="Page size",
                show_label=False,
                container=False,
                filterable=False,
                scale=0,
                min_width=130,
            )
            position = html("position", tag("p.basis", "Reading…"))
        if workspace.judge.predictors:
            html("legend", legend(workspace))
        self.table = html("rows")

        boxes = [search, shortest, longest, language]
        filters = [*boxes, finding, order]
        self._inputs = [source, size, *filters]
        changes = [event for box in boxes for event in (box.submit, box.blur)]
        self.listen([*changes, *(choice.change for choice in (source, finding, order, size))])
        self.listen([pager.click, position.click], None)
        reset.click(None, None, filters, js=f"() => {json.dumps(_NO_FILTERS)}")
        self.listen([reset.click], "reset")

    def listen(self, events: list[Any], move: str | None = "stay") -> None:
        """None is the move of the button that was clicked."""

        def browse(tab: Tab, event: Event, source: int, size: int, *filters: str) -> Drawing:
            given = _NO_FILTERS if move == "reset" else filters
            return partial(self._steps, tab, self._moved(tab, move or event.clicked, source, size, *given))

        self._exchange.listen(events, browse, self._inputs, ["position", "pager", "rows"])

    def _steps(self, tab: Tab, listing: Listing) -> Steps:
        """First the rows, then their predictions."""
        judge, corpus = self._workspace.judge, listing.corpus
        for _ in listing.steps():
            # Asked before the table is drawn, since another job may transcribe a row just after.
            with listing.lock:
                unheard = [entry for entry in listing.page() if not judge.is_prepared(corpus, entry)]
            yield self._shown(tab, listing)
        for start in range(0, len(unheard), BATCH_SIZE):
            judge.prepare(corpus, unheard[start : start + BATCH_SIZE])
            yield self._shown(tab, listing)

    def _moved(self, tab: Tab, move: str, source: int, size: int, *filters: str) -> Listing:
        search, shortest, longest, languages, finding, order = filters
        query = Query.parse(search, shortest, longest, languages, finding)
        if tab.listing is None or tab.listed_by != (source, query, order) or move == "reset":
            corpus, judge, ranked = (
                self._workspace.corpora[source],
                self._workspace.judge,
                self._orders.get(order),
            )
            tab.listing = Ranking(corpus, query, ranked, judge) if ranked else Listing(corpus, query)
            tab.listed_by, move = (source, query, order), "stay"
        listing = tab.listing
        if move == "stop":
            listing.is_stopped = True
        elif move == "resume" or (move in ("next", "previous") and not isinstance(listing, Ranking)):
            listing.resume()
        listing.turn_to(listing.start + {"next": size, "previous": -size}.get(move, 0), size)
        return listing

    def _shown(self, tab: Tab, listing: Listing) -> Updates:
        with listing.lock:
            entries = listing.page()
            updates: Updates = {
                "position": position_line(listing, len(entries)),
                "pager": _pager(listing.start > 0, listing.has_next),
            }
        return updates | {"rows": row_table(self._workspace, tab, listing.corpus, entries)}
