"""Finds the row that the page goes to: the next one, one by number or file name, or that of the last visit.

The page goes from row to row by itself within a table (static/route.js), and asks here for the rest.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from nemo_like.data.cuts import Row
from nemo_like.errors import InputError
from nemo_like.logging import counted
from nemo_like.markup import tag
from nemo_like.viewer.bookmark import Bookmark, Draft, Place
from nemo_like.viewer.browse import BROWSE_PARTS, BrowseTab
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.editing import editable_row
from nemo_like.viewer.events import EventChannel, PageEvent, Reply, Replying, value_of
from nemo_like.viewer.listing import Listing, Rank, Ranking, folded
from nemo_like.viewer.reading import RowEntry, fields_without_audio
from nemo_like.viewer.render import action
from nemo_like.viewer.scan import Scan
from nemo_like.viewer.state import Session, Updates

_Job = Callable[[], Replying]


class Navigator:
    """Answers the page's questions about where to go, and keeps its place and its drafts."""

    def __init__(self, channel: EventChannel, browse: BrowseTab) -> None:
        self._browse, self._datasets = browse, channel.workspace.datasets
        self._bookmarks = {dataset: Bookmark(dataset, index) for index, dataset in enumerate(self._datasets)}
        channel.answer("start", self._start)
        channel.answer("drafts", self._drafts)
        channel.answer("keep place", self._keep_place, browse.controls[:1])
        channel.answer("keep draft", self._keep_draft)
        channel.answer("show", self._row)
        channel.answer("row", self._row)
        channel.answer("rank", self._ranked_row, browse.controls)
        channel.answer("neighbour", self._neighbour, browse.controls, BROWSE_PARTS)
        channel.answer("go to", self._go_to, browse.controls, BROWSE_PARTS[:1])

    # The last visit

    def _start(self, _session: Session, event: PageEvent) -> Reply:
        """The browser tab's own place, or else the newest that was kept, as far as this viewer offers it."""
        controls, kept_at, place, reply = self._browse.controls, 0.0, Place(), {}
        for index, bookmark in enumerate(self._bookmarks.values()):
            with suppress(InputError):  # The page hears of it when it asks for the drafts.
                if (kept := bookmark.place())[0] > kept_at:
                    kept_at, place = kept
                    place.view[str(controls[0].label)] = index
        place = Place.model_validate(event.details["place"]) if event.details.get("place") else place
        for control in controls:
            try:
                reply[control.label] = value_of(control, place.view)
            except InputError:
                reply[control.label] = control.value
        return place.model_dump() | {"view": reply}

    def _drafts(self, session: Session, _event: PageEvent) -> _Job:
        """Every draft, under the key that its row has now. `was` is the key that it had."""

        def steps() -> Replying:
            yield {}
            drafts = []
            for dataset, bookmark in self._bookmarks.items():
                for was, draft in bookmark.drafts().items():
                    if (key := _follow(session, dataset, was, draft)) != was:
                        if key is not None:
                            bookmark.keep_draft(key, draft)
                        bookmark.keep_draft(was, None)
                    drafts.append({"key": key, "was": was, "draft": draft.model_dump()})
            return {"drafts": drafts}

        return steps

    def _keep_place(self, _session: Session, event: PageEvent, source: int) -> Reply:
        self._bookmarks[self._datasets[source]].keep_place(Place.model_validate(event.details))
        return {}

    def _keep_draft(self, session: Session, event: PageEvent) -> Reply:
        key, draft = event.details["row"], event.details["draft"]
        self._bookmarks[session.dataset_of(key)].keep_draft(key, draft and Draft.model_validate(draft))
        return {}

    # Rows

    def _row(self, session: Session, event: PageEvent) -> _Job:
        def steps() -> Replying:
            yield {}
            return {"row": editable_row(*session.find(event.details["row"]))}

        return steps

    def _ranked_row(self, session: Session, event: PageEvent, *values: Any) -> _Job:
        listing = self._browse.listing(session, *values)

        def steps() -> Replying:
            yield {}
            dataset, entry = session.find(event.details["row"])
            rank = listing.rank_of(entry) if dataset is listing.dataset else None
            return {"row": editable_row(dataset, entry), "rank": rank}

        return steps

    def _neighbour(self, session: Session, event: PageEvent, *values: Any) -> _Job:
        """The first row in a `direction` from a `rank` that is not among those `passed`."""
        listing, asked = self._browse.listing(session, *values), event.details
        rank = asked["rank"] and tuple(asked["rank"])

        def steps() -> Replying:
            for found in _beside(listing, rank, asked["direction"], set(asked["passed"])):
                if found is not None:
                    session.remember(listing.dataset, [found[1]])
                    return {"row": editable_row(listing.dataset, found[1]), "rank": found[0]}
                yield self._browse.shown(session, listing)
            raise InputError(_why_none(listing, rank, asked["direction"]))

        return steps

    def _go_to(self, session: Session, event: PageEvent, *values: Any) -> _Job:
        listing, query = self._browse.listing(session, *values), str(event.details["query"]).strip()
        session.scans["search"] = search = RowSearch(listing.dataset, query)

        def steps() -> Replying:
            for _ in search.steps():
                yield _progress(search)
            if (entry := search.found) is None:
                where = "its first" if search.is_stopped else "its"
                missing = (
                    f"No row has that number or file name among {where} {counted(search.num_read, 'row')}."
                )
                raise InputError(search.error or f"{listing.dataset.label}: {missing}")
            session.remember(listing.dataset, [entry])
            is_listed = listing.row_filter.passes(listing.dataset, entry)
            reply = {"row": editable_row(listing.dataset, entry), "rank": listing.rank_of(entry)}
            return reply | {"isListed": is_listed and reply["rank"] is not None}

        return steps


def _follow(session: Session, dataset: EditableDataset, key: str, draft: Draft) -> str | None:
    """The key that a draft's row has now, and its number. None if the draft is needed no more."""
    try:
        entry = session.find(key)[1]
    except InputError:
        dataset.keep_unplaced(key, draft.text, draft.seen)
        return None
    draft.number = entry.number
    return None if draft.text.strip() == (dataset.text_of(entry) or "").strip() else dataset.key(entry)


def _beside(
    listing: Listing, rank: Rank | None, direction: int, passed: set[str]
) -> Iterator[tuple[Rank, RowEntry] | None]:
    """Yields None as it reads, and last the row if there is one. With no rank, that is the page's first."""
    if not isinstance(listing, Ranking):
        listing.resume()
        if rank is not None:
            listing.turn_to_row(rank[1])
    while True:
        yield from listing.steps()
        with listing.lock:
            held = listing.held()[1][::direction] if rank else listing.ranked_page()
        for own, entry in held:
            is_beyond = rank is None or (own > rank if direction > 0 else own < rank)
            if is_beyond and listing.dataset.key(entry) not in passed:
                yield own, entry
                return
        has_more = listing.has_next if direction > 0 else listing.start > 0
        if isinstance(listing, Ranking) or listing.is_stopped or listing.error or not has_more:
            return
        listing.turn_to(listing.start + direction * listing.size, listing.size)


def _why_none(listing: Listing, rank: Rank | None, direction: int) -> str:
    if direction < 0 and rank:
        return "This is the first row."
    if not listing.has_ended:
        return listing.error or "The reading was stopped before another row was found."
    if listing.num_matches > listing.num_listed:
        return f"This is the last of the top {listing.num_listed:,} rows."
    return "This is the last row." if rank else "No rows are listed."


class RowSearch(Scan):
    """Looks for the row with a number, or the first with a file name or id. Part of a name will do."""

    def __init__(self, dataset: EditableDataset, query: str) -> None:
        super().__init__(dataset.records)
        self._dataset, self._name = dataset, _as_path(query)
        digits = query.replace(",", "")
        # With a leading zero it is a name.
        self._number = int(digits) if digits.isdecimal() and len(digits) < 13 and int(digits[0]) else None
        self._is_exact = False
        self.found: RowEntry | None = None

    @property
    def has_enough(self) -> bool:
        return self._is_exact

    def add_record(self, number: int, record: Row) -> None:
        if number == self._number:
            self.found, self._is_exact = self._dataset.entry(number, record), True
        # Only then is the row resolved, which opens its audio.
        elif PurePosixPath(self._name).name in folded(
            f"{record.audio_path} {fields_without_audio(record.fields)}"
        ):
            entry = self._dataset.entry(number, record)
            given = (entry.audio_path, entry.fields.get("audio_filepath"), entry.fields.get("id"))
            paths = [f"/{_as_path(str(name))}" for name in given if name]
            names = (name for path in paths for name in (path, path.rpartition(".")[0]))
            is_whole = any(name.endswith(f"/{self._name}") for name in names)
            is_part = self._number is None and any(self._name in path.rpartition("/")[2] for path in paths)
            self._is_exact = is_whole and self._number is None
            if self._is_exact or (self.found is None and (is_whole or is_part)):
                self.found = entry


def _as_path(name: str) -> str:
    return folded(name).replace("\\", "/").lstrip("/")


def _progress(search: RowSearch) -> Updates:
    line = tag("p.basis", f"Looking for the row, in {counted(search.num_read, 'row')} so far…")
    return {"position": tag("div.line", line, action("Stop", "stop"))} if search.is_running else {}
