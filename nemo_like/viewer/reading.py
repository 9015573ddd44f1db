"""Reads one version of a source on demand, as numbered rows with the hashes by which they are known again."""

import hashlib
import itertools
import json
import os
import pickle
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache

from nemo_like.audio.io import MEDIA_SUFFIXES
from nemo_like.data import codec_rows
from nemo_like.data.cuts import Row, composed, in_time_order, is_cut, slots_of, text_of
from nemo_like.data.sources import Source
from nemo_like.data.sources.paths import stamps
from nemo_like.data.sources.segments import seconds_in
from nemo_like.errors import InputError
from nemo_like.text.languages import language_code
from nemo_like.text.words import with_leading_space

_MAX_SMALL_RECORD = 4_096
# Records that hold their audio are kept a while, since a stream gives one again only from a shard's start.
_MAX_RECORD_BYTES = 128 * 2**20
_NUM_CODES_SHOWN = 6
_MAX_WATCHED_FILES = 200
_AUDIO_FIELDS = ("audio_filepath", "recording")
_LINE_OF_A_FILE = re.compile(r"(\.(?:[ctp]sv|tab|txt|jsonl|gz)) row (?=\d+( segment \d+)?$)", re.IGNORECASE)


class RowHashes(NamedTuple):
    """Hashes of a record and of its parts. Making them opens no audio."""

    # Of its fields, as the edits file has it.
    digest: int
    # Of its fields and any audio or codes that it holds. Rows that share it are identical.
    content: int
    # Of all that but the audio's path.
    rest: int
    # Of the name of the audio's folder.
    folder: int
    # Of the audio's name without its folder or suffix, and the offset in it.
    clip: int
    # 0 if the record has none, as in a folder, whose texts are in files of their own.
    text: int


@dataclass(frozen=True)
class RowEntry:
    """What the page keeps of a row: enough to list, filter and score it, and none of its audio."""

    # In the whole source, from 1.
    number: int
    # Of the version of the source in which it has that number.
    stamp: str
    hashes: RowHashes
    where: str
    fields: dict[str, Any]
    # As it is edited: with a line for each cue, if the row has several.
    text: str | None
    num_cues: int
    duration: float | None
    slots: dict[str, Any]
    audio_path: str | None
    # The shape and first codes of its `audio_tokens`.
    codes: str | None
    problem: str | None
    # The pickled record, if it is small.
    record: bytes | None = field(repr=False)

    @property
    def digest(self) -> str:
        return f"{self.hashes.digest:016x}"

    @property
    def language(self) -> str | None:
        """As the row writes it."""
        return None if self.slots.get("source_lang") is None else str(self.slots["source_lang"])

    @property
    def language_code(self) -> str | None:
        """The same for de, DE, de-AT and German."""
        return self.language and (language_code(self.language) or self.language.strip().lower())

    @property
    def origin(self) -> str:
        """Its file and line. A header or a blank line sets that apart from the row's number."""
        return _LINE_OF_A_FILE.sub(r"\1 line ", self.where)

    def joined(self, text: str) -> str:
        """Its text, or a correction of that, as the one transcript that is scored."""
        return "".join(map(with_leading_space, text.split("\n"))).strip() if self.num_cues > 1 else text


class SourceReading:
    """A source as it was when it was opened. Its row numbers hold for as long as its `stamp` does."""

    def __init__(self, source: Source, label: str) -> None:
        self.source, self.label = source, label
        files = list(source.files())
        self.stamp = self._stamp_of(files)
        # Whether `has_changed` is quick enough to ask at every click.
        self.is_watched = 0 < len(files) <= _MAX_WATCHED_FILES
        self._has_files, self._is_outdated = bool(files), False
        # The number of each shard's first row, as far as they have been read.
        self._shard_starts = {0: 1}
        self._large_records, self._lock = byte_cache(_MAX_RECORD_BYTES), threading.Lock()
        self._is_folder = source.path.is_dir()

    def _stamp_of(self, files: list[Path]) -> str:
        spec = self.source.spec
        settings = [self.source.split, spec.subset, spec.kind, spec.columns, spec.encoding, spec.separator]
        return digest_of([settings, list(stamps(files))] if files else self.source.fingerprint())

    def has_changed(self) -> bool:
        if self._has_files and not self._is_outdated:
            self._is_outdated = self._stamp_of(list(self.source.files())) != self.stamp
        return self._is_outdated

    def changed_error(self) -> InputError:
        return InputError(f"{self.label} has changed since it was read. Press Reset.")

    def records(self, first: int = 1) -> Iterator[tuple[int, Row]]:
        """The rows from number `first` on, with their numbers. Their audio has not been looked at."""
        known = [shard for shard, start in list(self._shard_starts.items()) if start <= first]
        number = self._shard_starts[max(known)]
        for shard in range(max(known), self.source.num_shards):
            self._shard_starts[shard] = number
            for record in self.source.records(shard):
                if self._is_outdated:
                    raise self.changed_error()
                if number >= first:
                    yield number, record
                number += 1

    def record_at(self, number: int) -> Row:
        with self._lock:
            packed = self._large_records.get(number)
        if packed is not None:
            return pickle.loads(packed)
        for _, record in itertools.islice(self.records(number), 1):
            return record
        raise InputError(f"{self.label} has no row {number:,}.")

    def entries_at(self, numbers: Collection[int]) -> dict[int, RowEntry]:
        """In one pass."""
        span = (
            itertools.islice(self.records(min(numbers)), max(numbers) - min(numbers) + 1) if numbers else ()
        )
        return {number: self.entry(number, record) for number, record in span if number in numbers}

    def entry(self, number: int, record: Row) -> RowEntry:
        packed = pickle.dumps(record)
        if is_large := len(packed) > _MAX_SMALL_RECORD:
            with self._lock:
                self._large_records[number] = packed
        hashes, row = self.hashes(record), self.source.resolve(record)
        fields = fields_without_audio(row.fields)
        if row.cut is None:
            cues = [" ".join(str(cue.get("text") or "").split()) for cue in stored_cues(fields)]
            own = fields["text"] if isinstance(fields.get("text"), str) else None
            language = next(filter(None, map(fields.get, ("source_lang", "lang", "language"))), None)
            text, duration, slots = "\n".join(cues) if cues else own, None, {"source_lang": language}
        else:
            cues = [" ".join((cue.text or "").split()) for cue in in_time_order(row.cut)]
            text, duration = "\n".join(cues) if len(cues) > 1 else text_of(row.cut), row.cut.duration
            slots = {k: v for k, v in slots_of(row.cut).items() if isinstance(v, str | int | float | None)}
        return RowEntry(
            number=number,
            stamp=self.stamp,
            hashes=hashes,
            where=row.where,
            fields=fields,
            text=text,
            num_cues=len(cues),
            duration=duration,
            slots=slots,
            audio_path=row.audio_path,
            codes=_codes(row.fields),
            problem=row.problem,
            record=None if is_large else packed,
        )

    def digest(self, record: Row) -> str:
        fields = fields_without_audio(record.fields)
        # A folder's rows name their files by way of the folder, however that was typed.
        if self._is_folder and isinstance(fields.get("audio_filepath"), str):
            with suppress(ValueError):
                fields["audio_filepath"] = (
                    Path(fields["audio_filepath"]).relative_to(self.source.path).as_posix()
                )
        return digest_of(fields)

    def hashes(self, record: Row) -> RowHashes:
        digest, fields, offset = self.digest(record), record.fields, None
        with suppress(InputError):  # The row's problem says why.
            fields = fields if is_cut(fields) else self.source.fields_of(record)
            offset = seconds_in(fields, "offset" if "offset" in fields else "start")
        others = {str(name): value for name, value in fields.items() if name not in _AUDIO_FIELDS}
        rest = _short_hash(digest_of(others))
        if isinstance(record.payload, bytes):
            # Not by its path: audio that has none is named by its place.
            folder, name = "", hashlib.sha256(record.payload).hexdigest()
            content = _short_hash(name, rest)
        else:
            content = _short_hash(digest, rest if codec_rows.has_tokens(fields) else None)
            folder, name = _folder_and_stem(self.source.folders[0], written_path(fields) or str(content))
        cues = [str(cue.get("text") or "") for cue in stored_cues(fields)]
        text = text_hash(" ".join(cues) if cues else str(fields.get("text") or ""))
        clip = _short_hash(name, offset or 0.0)
        return RowHashes(int(digest, 16), content, rest, _short_hash(folder), clip, text)


def byte_cache(max_bytes: int) -> LRUCache[Any, bytes]:
    """An item that is over the budget is kept too, alone. The cache is not thread-safe."""
    return LRUCache(max_bytes, getsizeof=lambda content: min(len(content), max_bytes))


def fields_without_audio(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        str(name): value
        for name, value in fields.items()
        if not isinstance(value, bytes) and str(name).strip().lower() != codec_rows.TOKENS_FIELD
    }


def digest_of(content: object) -> str:
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def stored_cues(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The supervisions of a Lhotse cut that could not be read, in the order that they were written."""
    cues = fields.get("supervisions")
    return [cue for cue in cues if isinstance(cue, dict)] if isinstance(cues, list) else []


def _short_hash(*parts: object) -> int:
    """Of 48 bits, so that every reader of JSON holds it exactly."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=6).digest())


def text_hash(text: str | None) -> int:
    """The same for any spacing and Unicode form, and 0 for no text."""
    words = composed(text or "").split()
    return _short_hash("text", " ".join(words)) if words else 0


def audio_hash(path: str | None) -> int:
    """Of a file's size and start, which renaming it leaves alone. 0 if there is no such file."""
    with suppress(OSError, ValueError):
        if path is not None and Path(path).is_file():
            with Path(path).open("rb") as file:
                return _short_hash(hashlib.sha256(file.read(2**18)).hexdigest(), file.seek(0, os.SEEK_END))
    return 0


def written_path(fields: Mapping[str, Any]) -> str:
    """That of a row's audio, or else the row's id."""
    with suppress(LookupError, TypeError):
        return str(fields["recording"]["sources"][0]["source"])
    return str(fields.get("audio_filepath") or fields.get("id") or "")


def _folder_and_stem(base: Path, written: str) -> tuple[str, str]:
    # Paths would take several times as long to make.
    parts = os.path.normpath(f"{base}/{written}").replace("\\", "/").split("/")
    is_media = (name := parts[-1].rpartition("."))[1] and f".{name[2].lower()}" in MEDIA_SUFFIXES
    return parts[-2], name[0] if is_media else parts[-1]


def _codes(fields: Mapping[str, Any]) -> str | None:
    try:
        matrix = codec_rows.token_matrix(fields) if codec_rows.has_tokens(fields) else None
    except InputError:
        return None  # The row's problem says why.
    if matrix is None:
        return None
    first = " ".join(f"{code:.0f}" for code in matrix[0, :_NUM_CODES_SHOWN])
    return f"{matrix.shape[0]} × {matrix.shape[1]} codes: {first}{' …' * (matrix.size > _NUM_CODES_SHOWN)}"
