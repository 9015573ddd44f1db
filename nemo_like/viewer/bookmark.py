"""Keeps where the user was in a source, and the typing that is not saved yet, for the next visit."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from nemo_like.errors import InputError
from nemo_like.files import read_json, require_version, write_json, writing
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.edits import default_edits_path
from nemo_like.viewer.listing import Rank
from nemo_like.viewer.reading import digest_of

FORMAT_VERSION = 1


class Draft(BaseModel):
    """Typing in one row that is not saved."""

    number: int
    text: str
    # The row's text when the typing began.
    seen: str


class Place(BaseModel):
    """What a page was showing."""

    # The values of Browse's controls, by their labels, and the place among the matches of its first row.
    view: dict[str, Any] = {}
    start: int = 0
    # The key of the row in the panel, its cue if one was chosen, and whether Browse is to show that row.
    row: str | None = None
    cue: int | None = None
    follows: bool = False
    # The rank that the row had when it was opened, from which the keys go on.
    rank: Rank | None = None


class _Content(BaseModel):
    format_version: int = FORMAT_VERSION
    place: Place = Place()
    placed_at: float = 0
    drafts: dict[str, Draft] = {}


class Bookmark:
    """One source's place and drafts. The file is read for each use, since other viewers may share it.

    A row's key starts with its source's `index` among the viewer's, which the file leaves out.
    """

    def __init__(self, dataset: EditableDataset, index: int) -> None:
        folder = default_edits_path(dataset.source.spec).parent.with_name("bookmarks")
        self.path: Path = folder / f"{digest_of(dataset.edits.path)}.json"
        self._prefix = f"{index}:"

    def place(self) -> tuple[float, Place]:
        """When it was kept, or 0, and the place."""
        content = self._read()
        row = content.place.row and self._prefix + content.place.row
        return content.placed_at, content.place.model_copy(update={"row": row})

    def keep_place(self, place: Place) -> None:
        row = (
            place.row.removeprefix(self._prefix) if place.row and place.row.startswith(self._prefix) else None
        )
        with self._changing() as content:
            content.place, content.placed_at = place.model_copy(update={"row": row}), time.time()

    def drafts(self) -> dict[str, Draft]:
        return {self._prefix + key: draft for key, draft in self._read().drafts.items()}

    def keep_draft(self, key: str, draft: Draft | None) -> None:
        with self._changing() as content:
            content.drafts.pop(key := key.removeprefix(self._prefix), None)
            content.drafts |= {key: draft} if draft else {}

    def _read(self) -> _Content:
        if not self.path.exists():
            return _Content()
        require_version(stored := read_json(self.path), FORMAT_VERSION, self.path)
        try:
            return _Content.model_validate(stored)
        except ValidationError:
            raise InputError(f"{self.path} is damaged. Remove it: the saved edits are elsewhere.") from None

    @contextmanager
    def _changing(self) -> Iterator[_Content]:
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock")):
                yield (content := self._read())
                write_json(self.path, content.model_dump())
