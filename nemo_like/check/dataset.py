"""The checks across rows: their writing, duplicates, overlap with another set, and what a set holds."""

import itertools
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import regex
from lhotse.cut import Cut

from nemo_like.data.cuts import slots_of, text_of
from nemo_like.data.overlap import KINDS_SHARED, find_shared, overlap_keys
from nemo_like.data.sampler import BucketedBatches, default_batch_duration
from nemo_like.data.screening import KINDS, Examined, Finding, audio_name
from nemo_like.logging import counted
from nemo_like.text.languages import language_code
from nemo_like.text.style import has_case, is_bare, lacks_style

# A row's index, and the kind and message of what is wrong with it.
RowFault = tuple[int, str, str]

_STYLES = {"lower": "all in lower case", "upper": "all in capitals", "mixed": "in mixed case"}
# "OK" and "I" are in no style.
_MIN_CASED_LETTERS = 3
_MIN_ROWS = 5
# A character is rare in one row, or in one of this many.
_ROWS_PER_RARE = 2_000
_MOST_RARE_ROWS = 20
# In less text than this, even common letters and signs can occur only once.
_ENOUGH_CHARS = 20_000
_TOKEN = regex.compile(r"<\|[^|<>]{0,40}\|>")
# The joiners are part of Persian and Indic spelling.
_NEVER_MEANT = regex.compile(r"(?![\s\u200c\u200d])[\p{Cc}\p{Cf}\p{Co}\p{Cn}\ufffd]")
_USUAL_SIGNS = frozenset(".,?!'\"-:;’“”„«»–—…¿¡।、。，？！「」・")
_SCRIPT_ALIASES = dict.fromkeys(("HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "HANGUL"), "CJK")


class TextChecks:
    """Counts the casing and characters of one language's transcripts, to find the rows that stand out."""

    def __init__(self) -> None:
        self._rows_by_style: dict[str, array[int]] = defaultdict(lambda: array("i"))
        self._num_rows_with = Counter[str]()
        self._first_rows_with: dict[str, list[int]] = defaultdict(list)
        self._num_rows = self._num_chars = self._num_with_case = 0
        self._bare_rows = array("i")

    def add(self, index: int, text: str) -> None:
        text = _TOKEN.sub("", text)
        if (style := _style(text)) is not None:
            self._rows_by_style[style].append(index)
        self._num_with_case += has_case(text)
        if is_bare(text):
            self._bare_rows.append(index)
        self._num_rows, self._num_chars = self._num_rows + 1, self._num_chars + len(text)
        for character in set(text.replace("İ", "i").lower()) - set(" \t\r\n"):
            self._num_rows_with[character] += 1
            if self._num_rows_with[character] <= _MOST_RARE_ROWS or _NEVER_MEANT.match(character):
                self._first_rows_with[character].append(index)

    def faults(self) -> Iterator[RowFault]:
        yield from self._no_style()
        yield from self._odd_casing()
        yield from self._rare_characters()

    def _odd_casing(self) -> Iterator[RowFault]:
        styles = sorted(self._rows_by_style.items(), key=lambda item: -len(item[1]))
        for style, rows in styles[1:]:
            usual = (
                f"{len(styles[0][1]):,} of its language's {self._num_rows:,} rows are {_STYLES[styles[0][0]]}"
            )
            message = f"its text is {_STYLES[style]}, and {usual}. A model learns both, so write all one way."
            yield from ((index, "mixed_casing", message) for index in rows)

    def _no_style(self) -> Iterator[RowFault]:
        """Once for the whole language, on its first such row."""
        if lacks_style(len(self._bare_rows), self._num_with_case):
            message = (
                f"its text is in one case with no punctuation, as in {len(self._bare_rows):,} of its "
                f"language's {self._num_rows:,} rows. Fine-tuning adds the starting model's case and "
                "punctuation. To train on the text as it is, set data.style=as_written."
            )
            yield self._bare_rows[0], "no_style", message

    def _is_rare(self, character: str, main_script: str | None) -> bool:
        if _NEVER_MEANT.match(character):
            return True
        most = min(max(1, self._num_rows // _ROWS_PER_RARE), _MOST_RARE_ROWS)
        if self._num_rows < _MIN_ROWS or self._num_rows_with[character] > most:
            return False
        if (script := _script(character)) is None or script != main_script:
            return character not in _USUAL_SIGNS or self._num_chars >= _ENOUGH_CHARS
        # Most of the thousands of ideographs and syllables are rare.
        if script == "CJK" or character.isascii():
            return False
        counts = self._num_rows_with.items()
        num_accented = sum(count for other, count in counts if other.isalpha() and not other.isascii())
        is_only_accent = script == "LATIN" and num_accented <= 3 * most
        return is_only_accent or self._num_chars >= _ENOUGH_CHARS

    def _rare_characters(self) -> Iterator[RowFault]:
        scripts = Counter[str | None]()
        for character, count in self._num_rows_with.items():
            scripts[_script(character)] += count
        main_script = next((script for script, _ in scripts.most_common() if script is not None), None)
        by_row = defaultdict(list)
        for character, rows in sorted(self._first_rows_with.items()):
            for index in rows if self._is_rare(character, main_script) else ():
                by_row[index].append(f"{character!r} (U+{ord(character):04X})")
        for index, shown in by_row.items():
            message = f"its text has {', '.join(shown[:8])}, which is rare here or unprintable. Check it."
            yield index, "rare_character", message


def _script(character: str) -> str | None:
    if unicodedata.category(character)[0] not in "LM":
        return None
    name = unicodedata.name(character, "").split(" ")[0]
    return _SCRIPT_ALIASES.get(name, name)


def _style(text: str) -> str | None:
    num_upper, num_lower = sum(map(str.isupper, text)), sum(map(str.islower, text))
    if num_upper + num_lower < _MIN_CASED_LETTERS:
        return None
    return "mixed" if num_upper and num_lower else "upper" if num_upper else "lower"


_UNKNOWN = "unknown"
_HISTOGRAM_EDGES = (0, 1, 2, 3, 5, 7, 10, 15, 20, 25, 30, 40, 60, 300, np.inf)
_SHARED_AUDIO = {
    "clip": "is also that of",
    "copy": "is a copy of that of",
    "recording": "is from the same recording as",
}


class DatasetChecks:
    """Collects the findings and totals of a set whose rows are added in order. It keeps no audio or text.

    `against` is another set, such as the test set, with which no audio, speaker or sentence should be shared.
    """

    def __init__(self, against: Iterable[Examined] = ()) -> None:
        self._rows, self._others = _RowKeys(), _RowKeys()
        for other in against:
            self._others.add(other)
        self._audio_names: list[str | None] = []
        self._faults: list[RowFault] = []
        self._first_with_audio: dict[tuple[int, str], int] = {}
        self._speaker_names: dict[int, str] = {}
        self._text_by_language: dict[str, TextChecks] = defaultdict(TextChecks)
        # For each language and each speaker, the number of rows and their seconds.
        self._totals: dict[str, dict[str, list[float]]] = {"languages": {}, "speakers": {}}

    def add(self, examined: Examined) -> int:
        """Returns the row's index."""
        row, index = examined.row, len(self._audio_names)
        self._rows.add(examined)
        self._audio_names.append(audio_name(row))
        self._faults += [(index, found.kind, found.message) for found in examined.findings]
        if (cut := row.cut) is not None:
            spoken, written = _languages(cut)
            if text := text_of(cut):
                self._text_by_language[written].add(index, text)
            if speaker := self._rows.keys["speaker"][index]:
                self._speaker_names.setdefault(speaker, str(cut.supervisions[0].speaker))
            self._faults += self._duplicates(index, written)
            self._add_to_totals(cut, spoken)
        return index

    def indexed_findings(self, more: Iterable[RowFault] = ()) -> list[tuple[int, Finding]]:
        """Each finding so far, and `more`, with its row's index. A row's errors come before its warnings."""
        shared = find_shared(self._rows.column, self._others.column)
        faults = [*self._faults, *self._shared_rows(shared), *more]
        faults += [fault for checks in self._text_by_language.values() for fault in checks.faults()]
        faults += self._shared_speakers(shared["speaker"])
        return [
            (index, Finding(self._rows.wheres[index], self._audio_names[index], KINDS[kind], kind, message))
            for index, kind, message in sorted(faults, key=lambda fault: (fault[0], KINDS[fault[1]]))
        ]

    def totals(self) -> dict[str, dict[str, Any]]:
        """The rows and hours of each language and speaker, the most first."""
        return {
            table: {
                name: {"num_rows": num_rows, "hours": seconds / 3600}
                for name, (num_rows, seconds) in sorted(totals.items(), key=lambda item: -item[1][1])
            }
            for table, totals in self._totals.items()
        }

    def _duplicates(self, index: int, written_language: str) -> Iterator[RowFault]:
        digest, sentences = self._rows.keys["copy"][index], self._rows.keys["sentence"]
        # A transcript and a translation have the same audio by right.
        if (
            digest
            and (first := self._first_with_audio.setdefault((digest, written_language), index)) != index
        ):
            is_same = sentences[first] == sentences[index]
            text = "the same text. Remove one" if is_same else "another text. Correct one"
            yield index, "duplicate", f"it has the same audio as {self._rows.wheres[first]}, with {text}."

    def _shared_rows(self, shared: dict[str, np.ndarray]) -> Iterator[RowFault]:
        def pairs(kind: str) -> Iterator[tuple[int, str]]:
            for index in np.flatnonzero(shared[kind] >= 0).tolist():
                yield index, self._others.wheres[shared[kind][index]]

        for kind, relation in _SHARED_AUDIO.items():
            for index, other in pairs(kind):
                yield index, "shared_audio", f"its audio {relation} {other}. Remove it from one set."
        for index, other in pairs("sentence"):
            yield (
                index,
                "shared_sentence",
                f"its sentence is also that of {other}, which flatters a score there.",
            )

    def _shared_speakers(self, others: np.ndarray) -> Iterator[RowFault]:
        """Once for each speaker, on their first row. `others` is each row's match in the other set."""
        for other, index, count in zip(
            *np.unique(others, return_index=True, return_counts=True), strict=True
        ):
            if other >= 0:
                name, where = (
                    self._speaker_names[self._rows.keys["speaker"][index]],
                    self._others.wheres[other],
                )
                speaker = f"its speaker, {name} ({counted(int(count), 'row')} here),"
                message = f"{speaker} is also that of {where}, which flatters a score there."
                yield int(index), "shared_speaker", message

    def _add_to_totals(self, cut: Cut, language: str) -> None:
        by_speaker: dict[str, float] = defaultdict(float)
        for supervision in cut.supervisions:
            by_speaker[str(supervision.speaker or _UNKNOWN)] += supervision.duration
        speakers = by_speaker if len(by_speaker) > 1 else {next(iter(by_speaker), _UNKNOWN): cut.duration}
        for table, amounts in (("languages", {language: cut.duration}), ("speakers", speakers)):
            for name, seconds in amounts.items():
                total = self._totals[table].setdefault(name, [0, 0.0])
                total[:] = total[0] + 1, total[1] + seconds


class _RowKeys:
    """The name of each row of a set, and the hashes by which it can match another row."""

    def __init__(self) -> None:
        self.wheres: list[str] = []
        self.keys = {kind: array("Q") for kind in KINDS_SHARED}

    def add(self, examined: Examined) -> None:
        cut = examined.row.cut
        own = {} if cut is None else overlap_keys(cut)._asdict() | {"copy": examined.digest}
        self.wheres.append(examined.row.where)
        for kind, column in self.keys.items():
            column.append(own.get(kind, 0))

    def column(self, kind: str) -> np.ndarray:
        return np.array(self.keys[kind], dtype=np.uint64)


def _languages(cut: Cut) -> tuple[str, str]:
    """The one spoken, and the one written."""
    slots = slots_of(cut)
    spoken, written = (language_code(slots[name]) or slots[name] for name in ("source_lang", "target_lang"))
    return str(spoken or _UNKNOWN), str(written or spoken or _UNKNOWN)


def duration_histogram(seconds: np.ndarray) -> list[dict[str, Any]]:
    """From the shortest row's bin to the longest's. A bin holds its upper edge, and the last has none."""
    counts = np.bincount(np.searchsorted(_HISTOGRAM_EDGES[1:], seconds), minlength=len(_HISTOGRAM_EDGES) - 1)
    bins = [
        {"from": low, "to": None if high == np.inf else high, "num_rows": int(count)}
        for (low, high), count in zip(itertools.pairwise(_HISTOGRAM_EDGES), counts, strict=True)
    ]
    filled = np.flatnonzero(counts)
    return bins[filled[0] : filled[-1] + 1] if len(filled) else []


def padding_percent(seconds: np.ndarray) -> float | None:
    """How much of the audio would be padding, in one pass of the batches that training makes by default."""
    if not len(seconds):
        return None
    stream = BucketedBatches(seconds, default_batch_duration(seconds), seed=0)
    batches = (seconds[stream[index]] for index in range(stream.batches_per_pass))
    padded = sum(len(batch) * float(batch.max()) for batch in batches if len(batch))
    return max(0.0, 100 * (1 - float(seconds.sum()) / padded))
