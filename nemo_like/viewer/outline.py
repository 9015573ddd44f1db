"""Finds an edit's row again after the source has changed, or says that it cannot. It never guesses.

A row is known by its content. Of identical rows it is the one at the same place among them, but only if they
are as many as before, and it still has a neighbour that it had. A row whose audio path or other fields were
changed is known as the one newcomer among the rows that are like it, if its audio or its place agrees.
"""

import heapq
import math
import threading
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nemo_like.data.cuts import Row
from nemo_like.viewer.edits import Anchor, Edit, file_digest
from nemo_like.viewer.reading import RowEntry, RowHashes, SourceReading, audio_hash, text_hash, written_path

# Of processor time. It is enough for several thousand rows.
_BRIEF_SECONDS = 0.3
# The ways in which rows can be alike, the closest first, each as the `RowHashes` that such rows share.
_IDENTICAL = ("content",)
_LIKENESSES = (_IDENTICAL, ("folder", "clip", "text"), ("clip", "text"), ("rest",))
_MODULUS = 2**48
_NUM_SUGGESTED = 3


@dataclass(frozen=True)
class _Match:
    """A row that may be an edit's."""

    number: int
    likeness: tuple[str, ...] = _IDENTICAL


class Outline:
    """The hashes of all the rows in one version of a source. They are read only when an edit needs them."""

    def __init__(self, reading: SourceReading) -> None:
        self.stamp, self._reading = reading.stamp, reading
        # Whether listing the rows means reading or downloading all their audio.
        self.is_costly = reading.source.is_sequential
        self.is_complete = self._was_read_briefly = False
        self._hashes = array("Q")
        self._records: Iterator[tuple[int, Row]] | None = None
        self._sorted: dict[tuple[str, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._lock = threading.Lock()

    # Reading

    def __len__(self) -> int:
        return len(self._hashes) // len(RowHashes._fields)

    def read_all(self) -> None:
        self._read_to(math.inf)

    def read_briefly(self) -> bool:
        """Reads a small source whole, and says whether it has."""
        if not self._was_read_briefly and "://" not in str(self._reading.source.spec.path):
            self._was_read_briefly, deadline = True, time.thread_time() + _BRIEF_SECONDS
            with suppress(Exception):  # The source's listing says what is wrong with it.
                while not self.is_complete and time.thread_time() < deadline:
                    self._read_to(len(self) + 1)
        return self.is_complete

    def _read_to(self, last: float) -> None:
        while not self.is_complete and len(self) < last:
            with self._lock:
                if self.is_complete:
                    return
                # After an error, the next try opens the source again.
                records, self._records = self._records or self._reading.records(len(self) + 1), None
                if (numbered := next(records, None)) is not None:
                    self._hashes.extend(self._reading.hashes(numbered[1]))
                    self._records = records
                elif self._reading.has_changed():
                    raise self._reading.changed_error()
                else:
                    self.is_complete = True

    def _row(self, number: int) -> RowHashes:
        width = len(RowHashes._fields)
        return RowHashes(*self._hashes[(number - 1) * width : number * width])

    def _column(self, name: str) -> np.ndarray:
        return np.frombuffer(self._hashes, np.uint64)[RowHashes._fields.index(name) :: len(RowHashes._fields)]

    def _rows_with(self, likeness: tuple[str, ...], shared: int) -> np.ndarray:
        """The numbers, in order, of the rows whose hashes of that likeness come to `shared`."""
        if likeness not in self._sorted:
            values = np.bitwise_xor.reduce([self._column(name) for name in likeness])
            order = np.argsort(values, kind="stable")
            self._sorted[likeness] = values[order], order + 1
        values, numbers = self._sorted[likeness]
        wanted = np.uint64(shared % 2**64)
        return numbers[np.searchsorted(values, wanted) : np.searchsorted(values, wanted, "right")]

    def _sum_of(self, numbers: np.ndarray) -> int:
        return int(self._column("content")[numbers - 1].sum()) % _MODULUS

    def _neighbours(self, number: int) -> tuple[int, int]:
        before, after = (self._row(n).clip if 1 <= n <= len(self) else 0 for n in (number - 1, number + 1))
        return before, after

    def _num_neighbours_kept(self, anchor: Anchor, number: int) -> int:
        return sum(old == new for old, new in zip(anchor.neighbours, self._neighbours(number), strict=True))

    # Anchoring

    def anchored(self, edit: Edit) -> Edit:
        """The edit with all that tells its row from the others, if it is of this version and that is read."""
        anchor = edit.anchor
        is_known = anchor is not None and anchor.stamp == self.stamp and self.is_complete
        return self._at(edit, edit.row) if is_known and self.has_in_place(edit) else edit

    def _at(self, edit: Edit, number: int) -> Edit:
        row, groups = self._row(number), []
        for likeness in _LIKENESSES:
            shared = int(np.bitwise_xor.reduce([getattr(row, name) for name in likeness]))
            groups.append(
                (shared, (self._sum_of(self._rows_with(likeness, shared)) - row.content) % _MODULUS)
            )
        anchor = Anchor(
            self.stamp,
            row.content,
            row.clip,
            edit.anchor.audio if edit.anchor else None,
            tuple(groups),
            int(np.searchsorted(self._rows_with(_IDENTICAL, row.content), number)),
            self._neighbours(number),
        )
        return replace(
            edit, row=number, digest=f"{row.digest:016x}", anchor=anchor, lapsed_in=None, is_taken_in=False
        )

    def has_in_place(self, edit: Edit) -> bool:
        """Whether the row at the edit's number has its content. It reads no further than that."""
        self._read_to(edit.row)
        return 1 <= edit.row <= len(self) and edit.fits(self._row(edit.row))

    def trusts_place(self, edit: Edit) -> bool:
        """Whether the same row at the same number must do as proof, since nothing more was ever known."""
        is_bare = edit.anchor is None or (self.is_costly and not edit.anchor.groups)
        return is_bare and edit.lapsed_in is None

    # Following

    def settle(self, edits: Sequence[Edit]) -> list[Edit]:
        """Each edit on its row in this version, or marked as having none. No row gets two."""
        self.read_all()
        path, settled, taken = self._reading.source.path, [], set()
        has_moved = any(edit.written and edit.anchor and edit.anchor.stamp != self.stamp for edit in edits)
        own = file_digest(path) if has_moved and path.is_file() else ""
        edits = sorted(edits, key=lambda edit: (edit.lapsed_in is not None, not self.has_in_place(edit)))
        for edit, found in zip(edits, self.follow(edits), strict=True):
            # Only the user gives a row to typing that was never saved.
            is_withheld = edit.written == own or edit.lapsed_in == self.stamp or not edit.digest
            if found is None or found.row in taken or is_withheld:
                is_taken_in = edit.written == own or self._has_taken_in(edit)
                settled.append(replace(edit, lapsed_in=self.stamp, is_taken_in=is_taken_in))
            else:
                settled.append(found)
                taken.add(found.row)
        return settled

    def follow(self, edits: Sequence[Edit]) -> list[Edit | None]:
        """Each edit on its row in this version. None if the row is gone, or might be another."""
        self.read_all()
        matches = [self._match(edit) for edit in edits]
        is_unmended = any(e.anchor is None and e.text is not None and len(self._copies(e)) for e in edits)
        doubts = [
            match and self._is_in_doubt(edit, match, is_unmended)
            for edit, match in zip(edits, matches, strict=True)
        ]
        entries = self._reading.entries_at(
            {match.number for match, doubt in zip(matches, doubts, strict=True) if match and doubt}
        )
        found: list[Edit | None] = []
        for edit, match, doubt in zip(edits, matches, doubts, strict=True):
            checked = self._confirmed(edit, match, entries[match.number]) if match and doubt else edit
            found.append(self._at(checked, match.number) if match and checked else None)
        return found

    def _copies(self, edit: Edit) -> np.ndarray:
        if edit.anchor is not None:
            return self._rows_with(_IDENTICAL, edit.anchor.content)
        with suppress(ValueError):
            return self._rows_with(("digest",), int(edit.digest, 16))
        return np.array([], int)

    def _match(self, edit: Edit) -> _Match | None:
        anchor, copies = edit.anchor, self._copies(edit)
        is_unchanged = anchor is not None and anchor.stamp == self.stamp
        if self.has_in_place(edit) and (is_unchanged or self.trusts_place(edit)):
            return _Match(edit.row)
        if anchor is None or not anchor.groups:
            # It is not known whether the row had a copy. If so, an exclusion would remove the last of them.
            is_safe = anchor is None or not edit.excluded or self.has_in_place(edit)
            return _Match(int(copies[0])) if len(copies) == 1 and is_safe else None
        if len(copies):
            return self._among_copies(edit, anchor, copies)
        # A row that has been away comes back only as it was. One that is like it may be a new recording.
        return None if edit.lapsed_in else self._newcomer(anchor)

    def _are_as_many(self, anchor: Anchor, copies: np.ndarray) -> bool:
        return (self._sum_of(copies) - anchor.content) % _MODULUS == anchor.groups[0][1]

    def _among_copies(self, edit: Edit, anchor: Anchor, copies: np.ndarray) -> _Match | None:
        if not self._are_as_many(anchor, copies):
            return None
        if len(copies) == 1 and not edit.is_taken_in:
            return _Match(int(copies[0]))
        if anchor.copy not in range(len(copies)):
            return None
        number = int(copies[anchor.copy])
        kept = self._num_neighbours_kept(anchor, number)
        others = (self._num_neighbours_kept(anchor, int(copy)) for copy in copies if copy != number)
        return _Match(number) if kept == 2 or (kept and not edit.lapsed_in and not any(others)) else None

    def _newcomer(self, anchor: Anchor) -> _Match | None:
        """The row that has taken the place of the anchor's among those like it, which are all still there."""
        for likeness, (shared, others) in zip(_LIKENESSES, anchor.groups, strict=False):
            alike = self._rows_with(likeness, shared)
            new = alike[self._column("content")[alike - 1] == (self._sum_of(alike) - others) % _MODULUS]
            if len(new) == 1:
                return _Match(int(new[0]), likeness)
        return None

    def _is_in_doubt(self, edit: Edit, match: _Match, is_unmended: bool) -> bool:
        """Whether it takes the row's audio, its path, or a text that its record lacks, to be sure."""
        if edit.anchor is None:
            return edit.excluded and match.number != edit.row and not is_unmended
        is_corrected = edit.text is not None and edit.anchor.stamp != self.stamp
        return match.likeness != _IDENTICAL or (is_corrected and not self._row(match.number).text)

    def _confirmed(self, edit: Edit, match: _Match, entry: RowEntry) -> Edit | None:
        if edit.anchor is None:
            # In a mended manifest, whose paths are absolute, this would be a copy of the excluded row.
            return None if Path(written_path(entry.fields)).is_absolute() else edit
        has_text = bool(entry.hashes.text or entry.text)
        if not (entry.hashes.text or entry.problem) and text_hash(entry.text) != text_hash(edit.original):
            return None
        audio, kept = audio_hash(entry.audio_path), self._num_neighbours_kept(edit.anchor, match.number)
        is_namesake, is_restored = "clip" in match.likeness, edit.anchor.audio == 0 and audio != 0
        is_sure = (
            match.likeness == _IDENTICAL
            or audio == edit.anchor.audio != 0
            or (is_namesake and (kept == 2 or is_restored))
            or (has_text and is_restored and kept >= 1)
            # An exclusion was for the old recording, and this may be one that was made to replace it.
            or (has_text and kept == 2 and not edit.excluded)
        )
        return replace(edit, anchor=replace(edit.anchor, audio=audio)) if is_sure else None

    def _has_taken_in(self, edit: Edit) -> bool:
        """Whether its row has the corrected text, or it was taken in before and the old row is not back."""
        if edit.anchor is None or len(edit.anchor.groups) < 3:
            return edit.is_taken_in
        if edit.is_taken_in and not self._are_as_many(edit.anchor, self._copies(edit)):
            return True
        if edit.excluded or not edit.text:
            return False
        shared = edit.anchor.groups[1][0] ^ edit.anchor.groups[2][0] ^ edit.anchor.clip ^ text_hash(edit.text)
        return len(self._rows_with(_LIKENESSES[1], shared)) > 0

    def suggestions(self, edit: Edit) -> list[Edit]:
        """For an edit that has no row: the edit on each of a few rows that may be meant, likeliest first."""
        if not self.is_complete:
            return []
        candidates = (
            self._copies(edit),
            self._rows_with(("clip",), edit.anchor.clip if edit.anchor else 0),
            self._rows_with(("text",), text_hash(edit.original)) if edit.original else (),
        )
        numbers = next((list(map(int, rows)) for rows in candidates if len(rows)), [])
        nearest = heapq.nsmallest(_NUM_SUGGESTED, numbers, key=lambda number: abs(number - edit.row))
        if (anchor := edit.anchor) is not None:
            nearest.sort(key=lambda number: -self._num_neighbours_kept(anchor, number))
        return [self._at(edit, number) for number in nearest]
