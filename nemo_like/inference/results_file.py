"""Reads the results that `evaluate` or `transcribe` saved, and finds the one that belongs to a row.

A result belongs to the row that has the same stretch of the same audio. Text and place prove nothing: a noisy
copy of a test set has the same of both.
"""

import hashlib
import io
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

from lhotse import MonoCut, SupervisionSegment
from lhotse.cut import Cut

from nemo_like.data.cache import digest_of
from nemo_like.data.cuts import Row, composed, file_of, is_cut, slots_of
from nemo_like.data.loading import open_audio
from nemo_like.data.sources.columns import fold_names
from nemo_like.data.sources.manifest import MANIFEST_SUFFIXES, json_rows, looks_like_json
from nemo_like.data.sources.paths import is_media
from nemo_like.data.sources.segments import CLEARLY_SHORTER_SECONDS, seconds_in
from nemo_like.errors import InputError, Problem
from nemo_like.files import PathLike, stamp
from nemo_like.inference.inputs import plain_source
from nemo_like.inference.results import SCORE_FIELDS, SCORED_AS, TRANSCRIPT_FIELDS, Transcript
from nemo_like.logging import counted, warn
from nemo_like.text.languages import language_code
from nemo_like.text.prompt import Slots, asks_translation

RESULT_FIELDS = (*TRANSCRIPT_FIELDS, *SCORE_FIELDS)
# A digest covers this many blocks, spread evenly, so that a long video costs no more than a clip.
_NUM_BLOCKS, _BLOCK_BYTES = 16, 1 << 14
_ROW_NAME = re.compile(r"^.*? row \d+( segment \d+)?: ")


def is_results_file(given: object) -> TypeGuard[PathLike]:
    """Whether what was given as a MODEL is a file of results."""
    if not isinstance(given, str | os.PathLike) or (path := Path(given).expanduser()).is_dir():
        return False
    return path.suffix.lower() in MANIFEST_SUFFIXES or (path.is_file() and looks_like_json(path))


@dataclass(frozen=True, eq=False)
class SavedResult:
    """One row of a results file: the row that was transcribed, with no cut, and what came of it."""

    row: Row
    outcome: Transcript | Problem

    @property
    def scored_as(self) -> dict[str, Any]:
        """What `evaluate` noted of how it scored the row. Empty from `transcribe` and earlier releases."""
        return _scored_as(self.row)

    @cached_property
    def stretch(self) -> "_Stretch":
        return _Stretch(self.row)


# Results by a name or digest of their audio, its offset, and what was asked of it.
_Index = dict[tuple[Any, ...], list[SavedResult]]


class ResultsFile:
    """The `results` in a file, indexed by their audio."""

    def __init__(self, path: Path) -> None:
        self.path = path
        rows = list(json_rows(path))
        read = [as_result(row, path.absolute().parent) for row in rows]
        self.results = [*filter(None, read)]
        if not self.results:
            raise InputError(
                f"{path} has no row with pred_text. Give a file written by `nemo-like evaluate --output`."
            )
        self.num_unreadable = len(rows) - len(self.results)
        if self.num_unreadable:
            count, first = counted(self.num_unreadable, "row"), rows[read.index(None)].where
            warn(f"{path}: passed over {count} with no readable pred_text, such as {first}.")
        self._index: _Index = defaultdict(list)
        for result in self.results:
            stretch, noted = result.stretch, result.scored_as
            names = {stretch.written, stretch.path, stretch.id}
            if stretch.written and "text" not in stretch.fields:  # `transcribe` names a file as it was typed.
                names.add(_absolute(stretch.written))
            for name in names - {None}:
                self._index[name, stretch.offset, stretch.variant].append(result)
            if isinstance(noted.get("audio"), str):
                self._index[noted["audio"], _seconds(noted, "offset"), stretch.variant].append(result)
        self._has_digests = any("audio" in result.scored_as for result in self.results)

    def find(self, row: Row) -> SavedResult | None:
        """`row` needs no cut: its standard fields and its `audio_path` will do."""
        return next(iter(self._candidates(_Stretch(row))), None)

    def pair(self, rows: Sequence[Row]) -> list[SavedResult | None]:
        """Each row's result. One that several recordings could claim by its name is given to none."""
        stretches = [*map(_Stretch, rows)]
        candidates = [*map(self._candidates, stretches)]
        claims: dict[SavedResult, set[str | None]] = defaultdict(set)
        for stretch, results in zip(stretches, candidates, strict=True):
            for result in results:
                claims[result].add(stretch.path)
        paired: list[SavedResult | None] = []
        taken: set[SavedResult | None] = set()
        for stretch, results in zip(stretches, candidates, strict=True):
            own = [one for one in results if len(claims[one]) == 1 or stretch.is_same_audio(one.stretch)]
            paired.append(min(own, key=taken.__contains__, default=None))
            taken.add(paired[-1])
        return paired

    def _candidates(self, stretch: "_Stretch") -> list[SavedResult]:
        """There are several only if the data repeats a row."""
        keys = [(name, stretch.offset, stretch.variant) for name in stretch.names()]
        if not (found := self._fitting(stretch, keys, self._index)) and self._has_digests:
            # The corpus may have moved.
            found = self._fitting(stretch, [(stretch.digest, stretch.start, stretch.variant)], self._index)
        if not found and stretch.is_noted:  # It is a result itself, and its path may lead nowhere.
            found = self._fitting(
                stretch, [(stretch.digest, stretch.offset, stretch.variant)], self._by_sound
            )
        if len(found) > 1:  # The same audio may have been given several prompts.
            found = [result for result in found if result.stretch.fields == stretch.fields] or found
        return found

    @cached_property
    def _by_sound(self) -> _Index:
        """The results that noted no digest, by that of the file which they name. Making it reads each."""
        index: _Index = defaultdict(list)
        for result in self.results:
            if not (stretch := result.stretch).is_noted and stretch.digest:
                index[stretch.digest, stretch.offset, stretch.variant].append(result)
        return index

    @staticmethod
    def _fitting(stretch: "_Stretch", keys: Sequence[tuple[Any, ...]], index: _Index) -> list[SavedResult]:
        """Those under the first key that has any which could be the stretch's."""
        for key in keys:
            found = [result for result in index.get(key, ()) if stretch.could_be(result.stretch)]
            if key[0] == stretch.id and stretch.written:  # Ids repeat from one corpus to the next.
                found = [result for result in found if not result.stretch.written]
            if found:
                return found
        return []


def is_known_match(row: Row, result: SavedResult) -> bool:
    """Whether the two are known to have the same audio, and not only the same name for it."""
    return _Stretch(row).is_same_audio(result.stretch)


def as_result(row: Row, folder: Path) -> SavedResult | None:
    """None if the row is no result. `folder` is that of its file."""
    fields, outcome = row.fields, None
    if isinstance(text := fields.get("pred_text"), str):
        language, warning = (str(fields.get(name) or "") for name in ("language", "warning"))
        is_truncated, is_looped = bool(fields.get("truncated")), bool(fields.get("looped"))
        outcome = Transcript(text, language, is_truncated, is_looped, warning=warning or None)
    elif not fields.get("error"):
        return None
    # A file that lies beside the results is taken to be theirs, as it would be a manifest's.
    path = (written := _written_path(fields)) and str(folder / written)
    failure = Problem(row.where, _ROW_NAME.sub("", str(fields.get("error"))))
    return SavedResult(replace(row, audio_path=path or None), outcome or failure)


# What a row's fields say, when its audio is not opened


def described_cut(row: Row) -> Cut:
    """The row's cut, or else one with no audio that has what its fields say. Unknown times are 0."""
    if row.cut is not None:
        return row.cut
    fields = own_fields(row)
    text, speaker = fields.pop("text", None), fields.get("speaker")
    duration = _duration(fields)
    supervision = SupervisionSegment(row.where, row.where, 0.0, duration)
    supervision.text = None if text is None or isinstance(text, bool | list | dict) else str(text)
    supervision.speaker = None if speaker in (None, "") else str(speaker)
    return MonoCut(row.where, 0.0, duration, 0, [supervision], custom=fields)


def own_fields(row: Row) -> dict[str, Any]:
    """The row's fields without a result's, and with those that a Lhotse cut nests brought to the top."""
    fields = row.fields
    if "pred_text" in fields:
        stale = RESULT_FIELDS if SCORED_AS in fields else TRANSCRIPT_FIELDS
        fields = {name: value for name, value in fields.items() if name not in stale}
    with suppress(InputError):
        fields = fold_names(fields)
    listed = fields.get("supervisions")
    first = _mapping(listed[0] if isinstance(listed, list) and listed else None)
    return _mapping(first.get("custom")) | first | _mapping(fields.get("custom")) | fields


def stated_duration(row: Row) -> float:
    """As the row gives it, or else as its audio does. 0 if neither does."""
    return _duration(own_fields(row)) or (0.0 if row.cut is None else round(row.cut.duration, 3))


def translation_target(slots: Slots) -> str | None:
    """The language that the slots ask for, unless they say that it is the one spoken."""
    target = language_code(slots.get("target_lang") or None)
    with suppress(InputError):  # An unknown task fails the row elsewhere.
        target = target or ("en" if asks_translation(slots.get("task")) else None)
    return None if target == language_code(slots.get("source_lang")) else target


def _scored_as(row: Row) -> dict[str, Any]:
    return _mapping(row.fields.get(SCORED_AS))


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _seconds(fields: dict[str, Any], name: str) -> float:
    with suppress(InputError):
        return round(seconds_in(fields, name) or 0.0, 3)
    return 0.0


def _duration(fields: dict[str, Any]) -> float:
    end = _seconds(fields, "ends_at")
    return end - _seconds(fields, "offset") if end else _seconds(fields, "duration")


def _written_path(fields: dict[str, Any]) -> str | None:
    written, recording = fields.get("audio_filepath"), _mapping(fields.get("recording"))
    if is_cut(fields) and isinstance(sources := recording.get("sources"), list) and len(sources) == 1:
        is_plain = _mapping(sources[0]).get("type") == "file" and not recording.get("transforms")
        written = sources[0].get("source") if is_plain else None
    return _plain_path(written) if isinstance(written, str) and written.strip() else None


def _plain_path(path: str) -> str:
    return posixpath.normpath(path.strip().replace("\\", "/"))


def _absolute(path: str) -> str:
    return composed(_plain_path(str(Path(path).absolute())))


class _Stretch:
    """Which audio a row names, which part of it, and what is asked of it."""

    def __init__(self, row: Row) -> None:
        fields = own_fields(row)
        # Without those that `evaluate` may add.
        self._row, self.fields = row, fields | {"duration": None, "source": None}
        self.written = (written := _written_path(fields)) and composed(written)
        self.path = row.audio_path and _absolute(row.audio_path)
        self.is_noted = row.cut is None and "audio" in _scored_as(row)
        # A row that names no audio at all is known only by its text.
        own_id = fields.get("id", fields.get("audio_tokens", None if written else fields.get("text")))
        self.id = None if own_id is None else digest_of(str(own_id))
        self.offset = _seconds(fields, "start" if is_cut(fields) or "recording_id" in fields else "offset")
        self.start = round(row.cut.start, 3) if row.cut else _seconds(_scored_as(row), "offset")
        self.duration = stated_duration(row)
        channel = fields.get("channel")
        target = translation_target(slots_of(described_cut(replace(row, cut=None))))
        self.variant = ("" if isinstance(channel, list) else str(channel or "").lstrip("0"), target)

    def names(self) -> list[str]:
        """What a result may call this audio, the surest first."""
        names = [self.path, self.written]
        if self.written and Path(self.written).is_absolute():  # A mended manifest has made it absolute.
            parts = self.written.split("/")
            names += ["/".join(parts[start:]) for start in range(1, len(parts))]
        return [*filter(None, [*names, self.id])]

    @cached_property
    def digest(self) -> str | None:
        row = self._row
        return (_scored_as(row).get("audio") if row.cut is None else None) or audio_digest(row)

    def could_be(self, result: "_Stretch") -> bool:
        if (
            self.duration
            and result.duration
            and abs(self.duration - result.duration) > CLEARLY_SHORTER_SECONDS
        ):
            return False
        if self.path == result.path and not result.is_noted:  # Nothing need be read.
            return True
        return result.digest is None or self.digest in (None, result.digest)

    def is_same_audio(self, result: "_Stretch") -> bool:
        return result.digest is not None and result.digest == self.digest


def audio_digest(row: Row) -> str | None:
    """Tells one recording from another, wherever it lies. None if it is not there, or is not one file."""
    if row.cut is None:
        source = row.audio_path if row.audio_path and is_media(Path(row.audio_path)) else None
    else:
        source = getattr(plain_source(row.cut), "source", None)
    if isinstance(source, bytes):
        return _sampled_digest(io.BytesIO(source))
    return None if source is None else _file_digest(source, stamp(file_of(source)))


# Many rows can be segments of one recording.
@lru_cache(maxsize=4_096)
def _file_digest(source: str, version: object) -> str | None:
    if version is not None:
        with (
            suppress(InputError, OSError),
            open_audio(source) as opened,
            opened.open("rb") if isinstance(opened, Path) else nullcontext(opened) as file,
        ):
            return _sampled_digest(file)
    return None


def _sampled_digest(file: BinaryIO) -> str:
    size = file.seek(0, io.SEEK_END)
    digest = hashlib.sha256(str(size).encode())
    for start in range(0, size, max(size // _NUM_BLOCKS, _BLOCK_BYTES)):
        file.seek(start)
        digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]
