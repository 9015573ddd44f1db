"""Stores the user's corrections and exclusions, in a file of their own so that the source never changes."""

import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from lhotse import CutSet
from pydantic import TypeAdapter, ValidationError

from nemo_like.data.sources import SourceSpec
from nemo_like.errors import InputError
from nemo_like.files import WriteError, open_text, require_version, stamp, to_json, write_lines, writing
from nemo_like.viewer.reading import RowHashes

if TYPE_CHECKING:
    from nemo_like.viewer.outline import Outline

FORMAT_VERSION = 1
_LOCK_SECONDS = 60


@dataclass(frozen=True)
class Anchor:
    """What tells an edit's row from every other, once the source has changed. See `Outline`."""

    # Of the version of the source in which the edit's row number holds.
    stamp: str
    # As in `RowHashes`.
    content: int
    clip: int = 0
    # The `audio_hash` of its file, if that is known.
    audio: int | None = None
    # The rest is known once the source has been read to its end.
    # For each likeness, the hash that such rows share, and the sum of the other such rows' contents.
    groups: tuple[tuple[int, int], ...] = ()
    # How many identical rows come before it.
    copy: int = 0
    # The clips of the rows before and after it.
    neighbours: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Edit:
    """What the user has changed in one row. Its fields are those of a line in the edits file."""

    # The row's number from 1, and a hash of its fields. Typing that was never saved has no hash.
    row: int
    digest: str
    original: str | None
    # None leaves the text as it is.
    text: str | None = None
    excluded: bool = False
    # None in an earlier release's edit, until the source has been read to its end.
    anchor: Anchor | None = None
    # The stamp of the version of the source in which its row was looked for and not found.
    lapsed_in: str | None = None
    # The SHA-256 of the last manifest that was written with it.
    written: str | None = None
    # Whether it has no row because the source itself has been mended.
    is_taken_in: bool = False

    def fits(self, row: RowHashes) -> bool:
        """Whether its row had that content."""
        return row.content == self.anchor.content if self.anchor else f"{row.digest:016x}" == self.digest


class EditConflict(InputError):
    """Someone else has changed the row's text since the user saw it."""


class EditStore:
    """Keeps one source's edits, saves each change at once, and follows their rows when the source changes.

    Several viewers may share the file. An edit whose row is not found is kept, and is applied to no row.
    """

    def __init__(self, path: Path, outline: "Outline") -> None:
        self.path, self.outline = path, outline
        # Rises with every change, so that figures which rest on the edits can tell when they are stale.
        self.version = 0
        self._edits: list[Edit] = []
        self._by_row: dict[int, Edit] = {}
        # Those whose rows have not been looked for in this version of the source.
        self._unsettled: list[Edit] = []
        self._unsettled_digests: set[str] = set()
        self._needs_outline = False
        self._stamp: object = None
        self._lock = threading.RLock()
        self._anchoring: threading.Thread | None = None
        self.refresh()

    def __len__(self) -> int:
        return len(self._edits)

    def in_order(self) -> list[Edit]:
        """Those that have a row."""
        return [edit for _, edit in sorted(self._by_row.items())]

    @property
    def lapsed(self) -> list[Edit]:
        """Those whose rows were not found, and which the user may want to give to one."""
        return [e for e in self._edits if e.lapsed_in == self.outline.stamp and not e.is_taken_in]

    @property
    def taken_in(self) -> list[Edit]:
        """Those that the source has by now, as when a mended manifest was put in its place."""
        return [e for e in self._edits if e.lapsed_in == self.outline.stamp and e.is_taken_in]

    def get(self, row: int, hashes: Callable[[], RowHashes]) -> Edit | None:
        """That row's edit. It may first have to read the whole source, once after each change to that."""
        if self._unsettled and (self._needs_outline or self.outline.read_briefly()):
            self.anchor()
        if (edit := self._by_row.get(row)) is not None and edit.fits(hashes()):
            return edit
        if self._unsettled and f"{hashes().digest:016x}" in self._unsettled_digests:
            self._follow_rows()
            return self.get(row, hashes)
        return None

    # Following rows

    def move_to(self, outline: "Outline") -> None:
        """Takes a new version of the source."""
        with self._lock:
            self.outline = outline
            self._adopt(self._edits)

    def anchor(self) -> None:
        """Finds each edit's row, or that it has none, and notes what will tell it from others later."""
        outline, placed = self.outline, self.in_order()
        if outline.is_costly and not (outline.is_complete or self._needs_outline):
            if not all(outline.has_in_place(edit) for edit in self._unsettled):
                self._follow_rows()
        elif self._unsettled or not all(edit.anchor and edit.anchor.groups for edit in placed):
            self._follow_rows()

    def _follow_rows(self) -> None:
        (outline := self.outline).read_all()
        with self._lock:
            self.refresh()
            if outline is self.outline:
                self._adopt(settled := outline.settle(self._edits))
                # If that cannot be saved, the rows are followed again at the next start.
                with suppress(InputError), self._updating() as edits:
                    # Another viewer may have saved meanwhile.
                    if edits != settled:
                        edits[:] = outline.settle(edits)

    def _anchor_soon(self) -> None:
        def anchor() -> None:
            with suppress(InputError):  # The source has changed or is damaged, as its listing will say.
                self.anchor()

        if not (self.outline.is_costly or (self._anchoring and self._anchoring.is_alive())):
            self._anchoring = threading.Thread(target=anchor, name="viewer anchors", daemon=True)
            self._anchoring.start()

    def _adopt(self, edits: list[Edit]) -> None:
        outline, by_row, unsettled, needs_outline = self.outline, dict[int, Edit](), [], False
        for edit in (edit for edit in edits if edit.lapsed_in != outline.stamp):
            if edit.anchor and edit.anchor.stamp == outline.stamp and not edit.lapsed_in:
                by_row[edit.row] = edit
                continue
            unsettled.append(edit)
            needs_outline |= not outline.trusts_place(edit) or by_row.setdefault(edit.row, edit) is not edit
        self._edits, self._by_row, self._needs_outline = edits, by_row, needs_outline
        self._unsettled_digests, self._unsettled = {edit.digest for edit in unsettled}, unsettled
        self.version += 1

    # The file

    def refresh(self) -> None:
        """Takes in what another viewer has saved."""
        with self._lock:
            if (now := stamp(self.path)) is not None and now != self._stamp:
                with open_text(self.path) as file:
                    lines = [(number, line) for number, line in enumerate(file, start=1) if line.strip()]
                self._adopt([_parse(line, self.path, number) for number, line in lines])
                self._stamp = now

    @contextmanager
    def _updating(self) -> Iterator[list[Edit]]:
        """Yields the file's edits to change. If they cannot then be saved, nothing changes."""
        try:
            with self._lock, writing(self.path):
                (path := self.path.resolve()).parent.mkdir(parents=True, exist_ok=True)
                with FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS):
                    self.refresh()
                    yield (edits := list(self._edits))
                    kept = [edit for edit in edits if edit.text is not None or edit.excluded]
                    kept.sort(key=lambda edit: edit.row)
                    write_lines(self.path, map(_as_line, kept))
                    self._stamp = stamp(self.path)
                self._adopt(kept)
        except WriteError as error:
            raise InputError(f"The edit was not saved: {error} Or give another file with --edits.") from None

    def change(self, blank: Edit, hashes: RowHashes, seen: str | None, **changes: str | bool | None) -> None:
        """Saves a change to the row that `blank` names, unless its text is no longer the one `seen`."""
        is_complete = self.outline.read_briefly()
        self.get(blank.row, lambda: hashes)  # Any long reading is done before the file is locked.
        with self._updating() as edits:
            if self._needs_outline:
                edits[:] = self.outline.settle(edits)
                self._adopt(list(edits))
            old = self._by_row.get(blank.row)
            if old is not None and old.fits(hashes):
                edits.remove(old)
                blank = replace(blank, text=old.text, excluded=old.excluded)
            new = replace(blank, **changes)  # type: ignore[arg-type]
            if seen is not None and _words(blank) not in (seen.split(), _words(new)):
                raise EditConflict("Another window has changed this row's text.")
            edits.append(self.outline.anchored(new))
        if not is_complete:
            self._anchor_soon()

    def add_lapsed(self, edit: Edit) -> None:
        with self._updating() as edits:
            if (lapsed := replace(edit, lapsed_in=self.outline.stamp)) not in edits:
                edits.append(lapsed)

    def forget(self, unwanted: Collection[Edit]) -> None:
        with self._updating() as edits:
            edits[:] = set(edits) - set(unwanted)

    def note_written(self, used: Collection[Edit], manifest: Path) -> None:
        """So that they are known to be done with, if that manifest is put in the source's place."""
        digest, used = file_digest(manifest), set(used)
        with suppress(InputError), self._updating() as edits:
            edits[:] = [replace(edit, written=digest) if edit in used else edit for edit in edits]


def _words(edit: Edit) -> list[str]:
    return (edit.original or "" if edit.text is None else edit.text).split()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def default_edits_path(spec: SourceSpec) -> Path:
    """Not beside the data, which may be read-only, and not in the cache, which may be emptied."""
    if isinstance(spec.path, CutSet):
        place = next((cut.id for cut in spec.path), "")
    else:
        place = str(spec.path if "://" in str(spec.path) else Path(spec.path).expanduser().resolve())
    digest = hashlib.sha256(ascii([place, spec.subset, spec.split]).encode()).hexdigest()[:8]
    stem = re.sub(r"[^\w-]", "_", Path(place).stem)[:40]
    home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return home / "nemo_like" / "edits" / f"{stem}-{digest}.jsonl"


_STORED_EDIT = TypeAdapter(Edit)


def _as_line(edit: Edit) -> str:
    anchor = edit.anchor and vars(edit.anchor)
    return to_json({"format_version": FORMAT_VERSION} | vars(edit) | {"anchor": anchor})


def _parse(line: str, path: Path, number: int) -> Edit:
    try:
        stored = json.loads(line)
    except (ValueError, RecursionError):
        stored = None
    if isinstance(stored, dict) and "format_version" in stored:
        require_version(stored, FORMAT_VERSION, path)
        with suppress(ValidationError):
            return _STORED_EDIT.validate_python(stored)
    raise InputError(
        f"{path} row {number} is not an edit that the viewer saved. Mend or remove that line, "
        "or give another file with --edits."
    )
