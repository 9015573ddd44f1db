"""The faults that show only across rows or sets, and what a set holds."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from lhotse.cut import Cut

from nemo_like.check.text import Writing
from nemo_like.data.cuts import slots_of, text_of
from nemo_like.data.faults import KINDS, Examined, Finding, audio_name
from nemo_like.data.overlap import KINDS_SHARED, find_shared, overlap_keys
from nemo_like.data.sampler import BucketedBatches, default_batch_duration
from nemo_like.logging import counted
from nemo_like.text.languages import language_code

UNKNOWN = "unknown"
# The fault and the message for what a row shares with the row of another set.
_SHARED = {
    "clip": ("shared_audio", "its audio is also that of {}. Remove it from one set."),
    "copy": ("shared_audio", "its audio is a copy of that of {}. Remove it from one set."),
    "recording": ("shared_audio", "its audio is from the same recording as {}. Remove it from one set."),
    "sentence": ("shared_sentence", "its sentence is also that of {}, which flatters a score there."),
}


def languages_of(cut: Cut) -> tuple[str, str]:
    """Spoken and written."""
    slots = slots_of(cut)
    spoken, written = (language_code(slots[name]) or slots[name] for name in ("source_lang", "target_lang"))
    return str(spoken or UNKNOWN), str(written or spoken or UNKNOWN)


def _keys(examined: Examined) -> dict[str, int]:
    """The row's hash of each kind that `find_shared` compares."""
    if examined.row.cut is None:
        return dict.fromkeys(KINDS_SHARED, 0)
    return overlap_keys(examined.row.cut)._asdict() | {"copy": examined.digest}


class DatasetChecks:
    """Give it every row in order. It keeps a few hundred bytes of each."""

    def __init__(self, against: Iterable[Examined] = ()) -> None:
        self._keys, self._other_keys = ({kind: array("Q") for kind in KINDS_SHARED} for _ in range(2))
        self._other_places: list[str] = []
        for other in against:
            self._other_places.append(other.row.where)
            for kind, key in _keys(other).items():
                self._other_keys[kind].append(key)
        self._places: list[tuple[str, str | None]] = []
        self._faults: list[tuple[int, str, str]] = []
        self._first_with_audio: dict[int, tuple[int, int]] = {}
        self._writing: dict[str, Writing] = defaultdict(Writing)
        self._speaker_names: dict[int, str] = {}
        self._totals: dict[str, dict[str, list[float]]] = {"languages": {}, "speakers": {}}

    def add(self, examined: Examined) -> int:
        """Returns the row's index."""
        row, index = examined.row, len(self._places)
        self._places.append((row.where, audio_name(row)))
        self._faults += [(index, found.kind, found.message) for found in examined.findings]
        for kind, key in (keys := _keys(examined)).items():
            self._keys[kind].append(key)
        if (cut := row.cut) is not None:
            spoken, written = languages_of(cut)
            if text := text_of(cut):
                self._writing[written].add(index, text)
            self._note_duplicate(index, keys, written)
            if keys["speaker"]:
                self._speaker_names[keys["speaker"]] = str(cut.supervisions[0].speaker)
            self._count(cut, spoken)
        return index

    def note(self, index: int, kind: str, message: str) -> None:
        self._faults.append((index, kind, message))

    def _note_duplicate(self, index: int, keys: dict[str, int], written: str) -> None:
        if not keys["copy"]:
            return
        # A transcript and a translation share their audio by right.
        key = hash((keys["copy"], written))
        first, sentence = self._first_with_audio.setdefault(key, (index, keys["sentence"]))
        if first != index:
            text = (
                "the same text. Remove one" if sentence == keys["sentence"] else "another text. Correct one"
            )
            self.note(index, "duplicate", f"it has the same audio as {self._places[first][0]}, with {text}.")

    def _shared_faults(self) -> Iterator[tuple[int, str, str]]:
        shared = find_shared(
            lambda kind: np.array(self._keys[kind]), lambda kind: np.array(self._other_keys[kind])
        )
        for kind, (fault, message) in _SHARED.items():
            for index in np.flatnonzero(shared[kind] >= 0).tolist():
                yield index, fault, message.format(self._other_places[shared[kind][index]])
        # A speaker is named once, at their first row.
        others, firsts, counts = np.unique(shared["speaker"], return_index=True, return_counts=True)
        for other, index, count in zip(others.tolist(), firsts.tolist(), counts.tolist(), strict=True):
            if other >= 0:
                name = self._speaker_names[self._keys["speaker"][index]]
                speaker = f"its speaker, {name} ({counted(count, 'row')} here),"
                message = (
                    f"{speaker} is also that of {self._other_places[other]}, which flatters a score there."
                )
                yield index, "shared_speaker", message

    def _count(self, cut: Cut, language: str) -> None:
        by_speaker: dict[str, float] = defaultdict(float)
        for supervision in cut.supervisions:
            by_speaker[str(supervision.speaker or UNKNOWN)] += supervision.duration
        speakers = by_speaker if len(by_speaker) > 1 else {next(iter(by_speaker), UNKNOWN): cut.duration}
        for table, amounts in (("languages", {language: cut.duration}), ("speakers", speakers)):
            for name, seconds in amounts.items():
                total = self._totals[table].setdefault(name, [0, 0.0])
                total[:] = total[0] + 1, total[1] + seconds

    def _all_faults(self) -> Iterator[tuple[int, str, str]]:
        yield from self._faults
        if self._other_places:
            yield from self._shared_faults()
        for writing in self._writing.values():
            yield from writing.faults()

    def indexed_findings(self) -> list[tuple[int, Finding]]:
        """In the order of the rows, with each one's errors first."""
        faults = sorted(self._all_faults(), key=lambda fault: (fault[0], KINDS[fault[1]]))
        return [
            (index, Finding(*self._places[index], KINDS[kind], kind, message))
            for index, kind, message in faults
        ]

    def findings(self) -> list[Finding]:
        return [found for _, found in self.indexed_findings()]

    def totals(self) -> dict[str, dict[str, Any]]:
        """Rows and hours for each language and speaker, the most first."""
        return {
            table: {
                name: {"num_rows": num_rows, "hours": seconds / 3600}
                for name, (num_rows, seconds) in sorted(totals.items(), key=lambda item: -item[1][1])
            }
            for table, totals in self._totals.items()
        }


_EDGES = (0, 1, 2, 3, 5, 7, 10, 15, 20, 25, 30, 40, 60, 300, np.inf)


def histogram(seconds: np.ndarray) -> list[dict[str, Any]]:
    """From the shortest row's bin to the longest's. A bin holds its upper edge, and the last has none."""
    counts = np.bincount(np.searchsorted(_EDGES[1:], seconds), minlength=len(_EDGES) - 1)
    bins = [
        {"from": low, "to": None if high == np.inf else high, "num_rows": int(count)}
        for (low, high), count in zip(itertools.pairwise(_EDGES), counts, strict=True)
    ]
    filled = np.flatnonzero(counts)
    return bins[filled[0] : filled[-1] + 1] if len(filled) else []


def padding_percent(seconds: np.ndarray) -> float | None:
    """In one pass of the batches that training would make by default."""
    if not len(seconds):
        return None
    stream = BucketedBatches(seconds, default_batch_duration(seconds), seed=0)
    batches = (seconds[stream[index]] for index in range(stream.batches_per_pass))
    padded = sum(len(batch) * float(batch.max()) for batch in batches if len(batch))
    return max(0.0, 100 * (1 - float(seconds.sum()) / padded))
