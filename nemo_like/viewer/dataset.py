"""A source as the page sees it: numbered rows that are read on demand, with the edits laid over them."""

import dataclasses
import hashlib
import itertools
import json
import pickle
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from nemo_like.data import codec_rows
from nemo_like.data.cuts import Row, in_time_order, slots_of, text_of
from nemo_like.data.sources import Data, Source, SourceSpec, open_source, parse_source
from nemo_like.data.sources.reading import all_records
from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.model import Model
from nemo_like.text.words import with_leading_space
from nemo_like.viewer.edits import Edit, EditStore, default_edits_path
from nemo_like.viewer.scan import FindingsScan

_MAX_SMALL_RECORD = 4_096
# Records that hold their audio are kept a while, since a stream gives one again only from a shard's start.
_MAX_RECORD_BYTES = 128 * 2**20
_NUM_CODES_SHOWN = 6


@dataclass(frozen=True)
class RowEntry:
    """What the page keeps of a row: enough to list, filter and score it, and none of its audio."""

    # In the whole source, from 1.
    number: int
    # Of its fields. It tells whether the row at this number is still the same one.
    digest: str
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
    def language(self) -> str | None:
        return None if self.slots.get("source_lang") is None else str(self.slots["source_lang"])

    def joined(self, text: str) -> str:
        """Its text, or a correction of that, as the one transcript that is scored."""
        return "".join(map(with_leading_space, text.split("\n"))).strip() if self.num_cues > 1 else text


class EditableDataset:
    """One source that the viewer shows, with its rows by number, its edits and its findings."""

    def __init__(
        self, source: Source, label: str, edits_path: Path, *, index: int = 0, model: Model | None = None
    ) -> None:
        """`index` is its place among the viewer's data sets. With `model`, the findings include its own."""
        self.source, self.label, self._index = source, label, index
        self.edits = EditStore(edits_path, lambda: ((n, self.digest(record)) for n, record in self.records()))
        self.findings = FindingsScan(source, self.records, model)
        # The number of each shard's first row, as far as they have been read.
        self._shard_starts = {0: 1}
        self._large_records, self._lock = byte_cache(_MAX_RECORD_BYTES), threading.Lock()
        self._is_folder = source.path.is_dir()

    @property
    def is_timed(self) -> bool:
        """Whether training would put time tokens in its text."""
        return self.source.spec.pipeline == "timestamped"

    def key(self, number: int) -> str:
        """What a row is called in the page: never its place in a table, which sorting would change."""
        return f"{self._index}:{number}"

    def records(self, first: int = 1) -> Iterator[tuple[int, Row]]:
        """The rows from number `first` on, with their numbers. Their audio has not been looked at."""
        known = [shard for shard, start in list(self._shard_starts.items()) if start <= first]
        number = self._shard_starts[max(known)]
        for shard in range(max(known), self.source.num_shards):
            self._shard_starts[shard] = number
            for record in self.source.records(shard):
                if number >= first:
                    yield number, record
                number += 1

    def digest(self, record: Row) -> str:
        fields = fields_without_audio(record.fields)
        # A folder's rows name their files by way of the folder, however that was typed.
        if self._is_folder and isinstance(fields.get("audio_filepath"), str):
            with suppress(ValueError):
                fields["audio_filepath"] = (
                    Path(fields["audio_filepath"]).relative_to(self.source.path).as_posix()
                )
        return digest_of(fields)

    def entry(self, number: int, record: Row) -> RowEntry:
        packed = pickle.dumps(record)
        if is_large := len(packed) > _MAX_SMALL_RECORD:
            with self._lock:
                self._large_records[number] = packed
        return _make_entry(
            number, self.digest(record), self.source.resolve(record), None if is_large else packed
        )

    def record_at(self, number: int) -> Row:
        with self._lock:
            packed = self._large_records.get(number)
        if packed is not None:
            return pickle.loads(packed)
        for _, record in itertools.islice(self.records(number), 1):
            return record
        raise InputError(f"{self.label} no longer has a row {number}. Press Reset.")

    def row(self, entry: RowEntry) -> Row:
        """The whole row, with its cut."""
        record = self.record_at(entry.number) if entry.record is None else pickle.loads(entry.record)
        if self.digest(record) != entry.digest:
            raise InputError(f"{self.label} has changed since this row was listed. Press Reset.")
        return self.source.resolve(record)

    # Every edit goes through the methods below.

    def edit_of(self, entry: RowEntry) -> Edit:
        """A blank one if the row is as it was."""
        return self.edits.get(entry.number, entry.digest) or Edit(entry.number, entry.digest, entry.text)

    def text_of(self, entry: RowEntry) -> str | None:
        """Its corrected text, or else the source's."""
        edited = self.edit_of(entry).text
        return entry.text if edited is None else edited

    def correct(self, entry: RowEntry, text: str) -> None:
        """Saves what was typed. The source's own text takes the correction away."""
        lines = [line.strip() for line in text.replace("\r\n", "\n").split("\n")]
        if entry.num_cues > 1 and len(lines) > entry.num_cues and not any(lines[entry.num_cues :]):
            del lines[entry.num_cues :]
        if entry.num_cues > 1 and len(lines) != entry.num_cues:
            raise InputError(
                f"Not saved: this row has {entry.num_cues} timed cues, and the text has {len(lines)} lines. "
                "Keep one line for each cue."
            )
        mended = "\n".join(lines) if entry.num_cues > 1 else " ".join(filter(None, lines))
        is_same = entry.text in (text, mended) or (entry.text is None and not mended)
        self.edits.change(self.edit_of(entry), text=None if is_same else mended)

    def exclude(self, entry: RowEntry, excluded: bool = True) -> None:
        self.edits.change(self.edit_of(entry), excluded=excluded)

    def undo(self, entry: RowEntry) -> None:
        self.edits.change(self.edit_of(entry), text=None, excluded=False)


def byte_cache(max_bytes: int) -> LRUCache[Any, bytes]:
    """An item that is over the budget is kept too, alone. The cache is not thread-safe."""
    return LRUCache(max_bytes, getsizeof=lambda content: min(len(content), max_bytes))


# Opening sources


def open_sources(data: Sequence[Data], language: str | None) -> dict[str, Source]:
    """One for each source and split, by the label that the page gives it."""
    specs = []
    for spec in map(parse_source, data):
        splits = [name.strip() for name in spec.split.split(",")] if spec.split else [None]
        specs += [
            dataclasses.replace(spec, split=split, language=language or spec.language, is_unsifted=True)
            for split in splits
        ]
    if not specs:
        raise InputError("There is nothing to view. Give a manifest, a folder or another source.")
    sources = [open_source(spec, with_text=True) for spec in specs]
    labels = _labels([_spec_with_split(source) for source in sources])
    for source in sources:
        # A source that cannot be read at all is refused now. A Hub stream would take a while to answer.
        if "://" not in str(source.spec.path):
            next(all_records(source), None)
    return dict(zip(labels, sources, strict=True))


def make_datasets(
    sources: Mapping[str, Source], edits: PathLike | None = None, model: Model | None = None
) -> list[EditableDataset]:
    """`edits` is the file for a single source's edits."""
    if edits is not None and len(sources) > 1:
        raise InputError("--edits names the file of one source. Give one source and split, or leave it out.")
    named = None if edits is None else Path(edits).expanduser().absolute()
    return [
        EditableDataset(
            source, label, named or default_edits_path(_spec_with_split(source)), index=index, model=model
        )
        for index, (label, source) in enumerate(sources.items())
    ]


def _spec_with_split(source: Source) -> SourceSpec:
    """A split has the same name and edits whether it was asked for or is the default."""
    return dataclasses.replace(source.spec, split=source.split)


def _labels(specs: Sequence[SourceSpec]) -> list[str]:
    """Short names, or whole paths where two would be the same."""

    def label(spec: SourceSpec, name: object) -> str:
        return " · ".join(filter(None, [str(name), spec.subset, spec.split]))

    short = [label(spec, spec.label) for spec in specs]
    shared = {name for name, count in Counter(short).items() if count > 1}
    labels = [
        label(spec, spec.path) if name in shared else name for spec, name in zip(specs, short, strict=True)
    ]
    if twice := [name for name, count in Counter(labels).items() if count > 1]:
        raise InputError(f"{twice[0]} is given twice. Give each source once.")
    return labels


# From a row to its entry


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


def _make_entry(number: int, digest: str, row: Row, record: bytes | None) -> RowEntry:
    fields = fields_without_audio(row.fields)
    if row.cut is None:
        cues = [" ".join(str(cue.get("text") or "").split()) for cue in stored_cues(fields)]
        text = "\n".join(cues) if cues else fields["text"] if isinstance(fields.get("text"), str) else None
        language = next(filter(None, map(fields.get, ("source_lang", "lang", "language"))), None)
        duration, slots = None, {"source_lang": language}
    else:
        cues = [" ".join((cue.text or "").split()) for cue in in_time_order(row.cut)]
        text = "\n".join(cues) if len(cues) > 1 else text_of(row.cut)
        duration = row.cut.duration
        slots = {k: v for k, v in slots_of(row.cut).items() if isinstance(v, str | int | float | None)}
    codes = _codes(row.fields)
    return RowEntry(
        number,
        digest,
        row.where,
        fields,
        text,
        len(cues),
        duration,
        slots,
        row.audio_path,
        codes,
        row.problem,
        record,
    )


def _codes(fields: Mapping[str, Any]) -> str | None:
    try:
        matrix = codec_rows.token_matrix(fields) if codec_rows.has_tokens(fields) else None
    except InputError:
        return None  # The row's problem says why.
    if matrix is None:
        return None
    first = " ".join(f"{code:.0f}" for code in matrix[0, :_NUM_CODES_SHOWN])
    return f"{matrix.shape[0]} × {matrix.shape[1]} codes: {first}{' …' * (matrix.size > _NUM_CODES_SHOWN)}"
