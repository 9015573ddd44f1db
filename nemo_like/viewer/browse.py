"""The Browse tab: its filters, its table of rows, and the way through its pages."""

import json
from functools import partial
from typing import Any

import gradio as gr
from markupsafe import Markup

from nemo_like.logging import counted
from nemo_like.markup import join, tag
from nemo_like.viewer.events import EventChannel, PageEvent, button, html_part
from nemo_like.viewer.listing import BATCH_SIZE, Listing, Ranking, RowFilter, sort_orders
from nemo_like.viewer.render import action, doubts, legend, problem, row_table
from nemo_like.viewer.scan import FINDING_FILTERS
from nemo_like.viewer.state import Drawing, Session, Steps, Updates

_PAGE_SIZES = (5, 10, 20, 50, 100)
_DEFAULT_PAGE_SIZE = 20
SOURCE_ORDER = "As in the source"
BROWSE_PARTS = ("position", "pager", "rows")


class BrowseTab:
    """Lays out the Browse tab and handles its events. `controls` are those that choose what it lists."""

    def __init__(self, channel: EventChannel, source: gr.Dropdown) -> None:
        workspace = channel.workspace
        self._channel, self._datasets, self._scorer = channel, workspace.datasets, workspace.scorer
        self._orders = sort_orders(self._scorer)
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
            pager = html_part("pager", _pager(False, False), scale=0, min_width=176)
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
            position = html_part("position", tag("p.basis", "Reading…"))
        if workspace.scorer.predictors:
            html_part("legend", legend(self._scorer))
        html_part("rows")

        boxes = [search, shortest, longest, language]
        filters = [*boxes, finding, order]
        self.controls = [source, size, *filters]
        changes = [event for box in boxes for event in (box.submit, box.blur)]
        changes += [choice.change for choice in (source, finding, order, size)]
        self.listen([*changes, "browse", pager.click, position.click])
        blank = json.dumps({control.label: control.value or "" for control in filters})
        reset.click(None, None, filters, js=f"() => viewer.reset({blank})")

    def listen(self, events: list[Any]) -> None:
        """Makes the move that each of the events names, if any, and draws the page."""

        def browse(session: Session, event: PageEvent, *values: Any) -> Drawing:
            if event.clicked == "reset":
                self._datasets[values[0]].reread()
            if event.clicked in ("stop", "reset") and "search" in session.scans:
                session.scans["search"].stop()
            listing = self.listing(session, *values)
            _move(session, listing, event)
            return partial(self._steps, session, listing)

        self._channel.listen(events, browse, self.controls, BROWSE_PARTS)

    def listing(self, session: Session, source: int, size: int, *filters: str) -> Listing:
        """The session's listing, for the values of `controls`. It is new if they or the source changed."""
        search, shortest, longest, languages, finding, order_name = filters
        row_filter = RowFilter.parse(search, shortest, longest, languages, finding)
        dataset, order = self._datasets[source], self._orders.get(order_name)
        dataset.refresh()
        old, start = session.scans.get("browse"), 0
        if isinstance(old, Listing):
            old_order = old.order if isinstance(old, Ranking) else None
            if (old.dataset, old.row_filter, old_order) == (dataset, row_filter, order):
                old.size, start = size, old.start
                if old.generation == dataset.generation:
                    return old
            old.stop()
        new = Ranking(dataset, row_filter, order, self._scorer) if order else Listing(dataset, row_filter)
        new.turn_to(start, size)
        session.scans["browse"] = new
        return new

    def _steps(self, session: Session, listing: Listing) -> Steps:
        """Draws the rows first, and then their predictions."""
        scorer, dataset = self._scorer, listing.dataset
        for _ in listing.steps():
            # Asked before the table is drawn, since another job may transcribe a row just after.
            with listing.lock:
                pending = [entry for entry in listing.page() if not scorer.is_prepared(dataset, entry)]
            yield self.shown(session, listing)
        for start in range(0, len(pending), BATCH_SIZE):
            scorer.prepare(dataset, pending[start : start + BATCH_SIZE])
            yield self.shown(session, listing)

    def shown(self, session: Session, listing: Listing) -> Updates:
        """The listing as it is now."""
        with listing.lock:
            ranked, start = listing.ranked_page(), listing.start
            position, pager = _position_line(listing, len(ranked)), _pager(start > 0, listing.has_next)
        dataset, entries = listing.dataset, [entry for _, entry in ranked]
        session.remember(dataset, entries)
        table = row_table(self._scorer, dataset, entries, [rank for rank, _ in ranked])
        if lapsed := len(dataset.edits.lapsed):
            lost = f"The source no longer has the row of {counted(lapsed, 'edit')}. See the Edits tab."
            table = join(problem(lost), table)
        rows = tag(
            "div", doubts(self._scorer, dataset), table, data_start=start, data_generation=listing.generation
        )
        return {"position": position, "pager": pager, "rows": rows}


def _move(session: Session, listing: Listing, event: PageEvent) -> None:
    move, size = event.clicked, listing.size
    if move == "stop":
        listing.stop()
    elif move == "resume" or (move in ("next", "previous", "follow") and not isinstance(listing, Ranking)):
        listing.resume()
    if move in ("next", "previous"):
        listing.turn_to(listing.start + (size if move == "next" else -size), size)
    elif move in ("reset", "turn"):
        listing.turn_to(int(event.details.get("start", 0)), size)
    elif move == "follow":
        dataset, entry = session.find(event.details["row"])
        if dataset is listing.dataset:
            listing.turn_to_row(entry.number)


def _position_line(listing: Listing, num_shown: int) -> Markup:
    """Which rows these are, how far the source has been read, and a button to stop or go on."""
    is_ranked, is_filtered = isinstance(listing, Ranking), not listing.row_filter.is_everything
    noun = "Ranks" if is_ranked else "Matches" if is_filtered else "Rows"
    line = f"{noun} {listing.start + 1:,}–{listing.start + num_shown:,}" if num_shown else "No rows"
    if listing.has_ended and num_shown:
        line += f" of {listing.num_listed:,}"
    if is_ranked or is_filtered:
        line += f", from {'all' if listing.has_ended else 'the first'} {counted(listing.num_read, 'row')}"
    if listing.is_running and listing.waits_for_check:
        state = f"Checking the audio: {counted(listing.dataset.findings.num_read, 'row')} so far…"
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
