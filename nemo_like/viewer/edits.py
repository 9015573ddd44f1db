"""Stores the user's corrections and exclusions, in a file of their own so that the source never changes."""

import dataclasses
import hashlib
import json
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from lhotse import CutSet

from nemo_like.data.sources import SourceSpec
from nemo_like.errors import InputError
from nemo_like.files import open_text, require_version, to_json, write_lines

FORMAT_VERSION = 1
_TYPES = {"row": int, "digest": str, "original": str | None, "text": str | None, "excluded": bool}


@dataclass(frozen=True)
class Edit:
    """What the user has changed in one row. Its fields are those of a line in the edits file."""

    # The row's number from 1, and a hash of its fields, by which it is found again if it moves.
    row: int
    digest: str
    original: str | None
    # None leaves the text as it is.
    text: str | None = None
    excluded: bool = False


class EditStore:
    """Keeps one source's edits, saves each change at once, and follows rows that move in the source.

    `digests` lists the number and digest of the source's rows. It is called only when an edited row is met in
    a new place.
    """

    def __init__(self, path: Path, digests: Callable[[], Iterable[tuple[int, str]]]) -> None:
        self.path, self._digests = path, digests
        # Rises with every change, so that figures which rest on the edits can tell when they are stale.
        self.version = 0
        # Edits whose rows `anchor` did not find. They are kept, in case the rows come back.
        self.lapsed: set[Edit] = set()
        self._edits: dict[tuple[int, str], Edit] = {}
        self._edited_digests: set[str] = set()
        self._stamp: tuple[int, ...] | None = None
        self._is_anchored = True
        self._lock = threading.RLock()
        self._reload()

    def _stamp_now(self) -> tuple[int, ...] | None:
        stat = self.path.stat() if self.path.exists() else None
        return stat and (stat.st_ino, stat.st_mtime_ns, stat.st_size)

    def _set_edits(self, edits: Iterable[Edit]) -> None:
        self._edits = {(edit.row, edit.digest): edit for edit in edits}
        self._edited_digests = {digest for _, digest in self._edits}
        self.version += 1

    def _reload(self) -> None:
        """Another viewer may have saved to the same file."""
        if (stamp := self._stamp_now()) is not None and stamp != self._stamp:
            with open_text(self.path) as file:
                lines = [(number, line) for number, line in enumerate(file, start=1) if line.strip()]
            self._set_edits([_parse(line, self.path, number) for number, line in lines])
            self._stamp, self._is_anchored = stamp, False

    def anchor(self) -> None:
        """Moves each edit to where its row now is. A row's copy does not take an edit that is in place."""
        with self._lock:
            if self._is_anchored:
                return
            unplaced, free = dict(self._edits), defaultdict(list)
            for row, digest in self._digests() if unplaced else ():
                if unplaced.pop((row, digest), None) is None and digest in self._edited_digests:
                    free[digest].append(row)
                if not unplaced:
                    break
            edits, self.lapsed = dict(self._edits), set()
            for key, edit in sorted(unplaced.items()):
                if rows := free[edit.digest]:
                    rows.remove(nearest := min(rows, key=lambda row: abs(row - key[0])))
                    edits[key] = dataclasses.replace(edit, row=nearest)
                else:
                    self.lapsed.add(edit)
            self._set_edits(edits.values())
            self._is_anchored = True

    def __len__(self) -> int:
        return len(self._edits)

    def in_order(self) -> list[Edit]:
        return [edit for _, edit in sorted(self._edits.items())]

    def get(self, row: int, digest: str) -> Edit | None:
        """The edit of that row, wherever the row was when it was edited."""
        if digest in self._edited_digests and (row, digest) not in self._edits:
            self.anchor()
        return self._edits.get((row, digest))

    def change(self, blank: Edit, **changes: str | bool | None) -> None:
        """Saves a change to the row that `blank` names. If the file cannot be written, nothing changes."""
        with self._lock:
            self._reload()
            edit = dataclasses.replace(self.get(blank.row, blank.digest) or blank, **changes)  # type: ignore[arg-type]
            edits = self._edits | {(edit.row, edit.digest): edit}
            kept = [edit for _, edit in sorted(edits.items()) if edit.text is not None or edit.excluded]
            try:
                write_lines(self.path, (to_json({"format_version": FORMAT_VERSION} | vars(e)) for e in kept))
            except OSError as error:
                raise InputError(
                    f"The edit was not saved: {error} Or give another file with --edits."
                ) from None
            self._set_edits(kept)
            self._stamp = self._stamp_now()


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


def _parse(line: str, path: Path, number: int) -> Edit:
    try:
        stored = json.loads(line)
    except (ValueError, RecursionError):
        stored = None
    if isinstance(stored, dict) and "format_version" in stored:
        require_version(stored, FORMAT_VERSION, path)
        if all(isinstance(stored.get(name), kind) for name, kind in _TYPES.items()):
            return Edit(**{name: stored.get(name) for name in _TYPES})  # type: ignore[arg-type]
    raise InputError(
        f"{path} row {number} is not an edit that the viewer saved. Mend or remove that line, "
        "or give another file with --edits."
    )
