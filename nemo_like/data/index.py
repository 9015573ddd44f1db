"""A source's rows by number: in memory if they are few, and otherwise in an index in the cache."""

import bisect
import dataclasses
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut

from nemo_like.data.cache import cached_folder, digest_of
from nemo_like.data.cuts import Row, audio_files, audio_sources, member_source, slots_of
from nemo_like.data.overlap import Identity, identity_of
from nemo_like.data.packing import into_windows
from nemo_like.data.sources import Data, Source, SourceSpec, open_source, parse_source
from nemo_like.data.sources.nemo_config import NemoConfig
from nemo_like.errors import InputError
from nemo_like.files import read_json, stamp, to_json, write_json
from nemo_like.logging import Progress, notice
from nemo_like.parallel import chunked, map_in_processes, map_in_threads

# What is known of every row without reading it. A broken row has zeros.
_COLUMNS = {"duration": "f8", "is_divisible": "?", "lacks_language": "?"} | dict.fromkeys(
    Identity._fields, "u8"
)


def _describe(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    def values(cut: Cut | None) -> tuple[Any, ...]:
        if cut is None:
            return (0,) * len(_COLUMNS)
        return (
            cut.duration,
            len(cut.supervisions) > 1,
            slots_of(cut)["source_lang"] is None,
            *identity_of(cut),
        )

    described = np.array([values(row.cut) for row in rows], dtype=list(_COLUMNS.items()))
    return {name: np.ascontiguousarray(described[name]) for name in _COLUMNS}


def _stamps(paths: Iterable[str]) -> bytes:
    return ascii([*map(stamp, paths)]).encode()


def has_audio_in_memory(row: Row) -> bool:
    return row.cut is not None and any(source.type == "memory" for source in audio_sources(row.cut))


def portable_line(row: Row) -> str:
    """A window, or a row whose audio was copied into the index, can be written only as its cut."""
    return to_json(row.portable or (row.cut.to_dict() if row.cut is not None else {}))


class Table:
    """`key` stands for the content, so that what is worked out from it can be cached, unless it is None."""

    key: str | None

    def __len__(self) -> int:
        return len(self.column("duration"))

    def column(self, name: str) -> np.ndarray:
        raise NotImplementedError

    def rows(self, start: int, stop: int) -> list[Row]:
        raise NotImplementedError

    def portable_lines(self, start: int, stop: int) -> list[str]:
        raise NotImplementedError


class MemoryTable(Table):
    def __init__(self, rows: list[Row], origin: object | None) -> None:
        self._rows = rows
        files = (path for row in rows for path in audio_files(row))
        self.key = None if origin is None else digest_of([origin, _stamps(files)])

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        return _describe(self._rows)

    def column(self, name: str) -> np.ndarray:
        return self._columns[name]

    def rows(self, start: int, stop: int) -> list[Row]:
        return self._rows[start:stop]

    def portable_lines(self, start: int, stop: int) -> list[str]:
        return [portable_line(row) for row in self._rows[start:stop]]


class StoredTable(Table):
    """Each row is two lines of `rows`: its portable form, and its cut. Audio from memory is in `audio`."""

    def __init__(self, folder: Path, key: str | None) -> None:
        self._folder, self.key = folder, key
        # Held open, so that a run outlives the clearing of the cache.
        self._descriptor = os.open(folder / "rows", os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self._offsets = np.memmap(folder / "offset", "i8", "r")
        self._durations = np.memmap(folder / "duration", _COLUMNS["duration"], "r")

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "_descriptor"):
            close(self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._folder, self.key)

    def column(self, name: str) -> np.ndarray:
        # The others are needed only at the start, so they leave memory when their caller is done.
        return self._durations if name == "duration" else np.memmap(self._folder / name, _COLUMNS[name], "r")

    def _lines(self, start: int, stop: int) -> list[str]:
        begin, end = (int(self._offsets[number]) for number in (start, stop))
        if hasattr(os, "pread"):  # Forked workers share the descriptor, and so its position.
            content = os.pread(self._descriptor, end - begin, begin)
        else:
            os.lseek(self._descriptor, begin, os.SEEK_SET)
            content = os.read(self._descriptor, end - begin)
        return content.decode().split("\n")[:-1]

    def _row(self, portable: str, line: str) -> Row:
        where, problem, raw = json.loads(line)
        cut = raw and deserialize_cut(raw)
        for source in audio_sources(cut) if cut is not None else []:
            if source.type == "file" and source.source.startswith("#bytes="):
                source.source = f"{self._folder / 'audio'}{source.source}"
        fields = json.loads(portable)
        return Row(where, fields, cut, problem, fields)

    def rows(self, start: int, stop: int) -> list[Row]:
        lines = self._lines(start, stop)
        return [self._row(*pair) for pair in zip(lines[::2], lines[1::2], strict=True)]

    def portable_lines(self, start: int, stop: int) -> list[str]:
        lines = self._lines(start, stop)
        pairs = zip(lines[::2], lines[1::2], strict=True)
        return [portable_line(self._row(line, cut)) if line == "{}" else line for line, cut in pairs]


@dataclasses.dataclass
class Chunk:
    """Rows in the form that they are stored in. Making it is most of the cost of indexing."""

    # A row with audio in memory is left as it is, since only the writer knows where that will lie.
    entries: list[bytes | Row]
    columns: dict[str, np.ndarray]
    # Those that hold the rows' audio, or should.
    files: list[str]
    stamps: bytes

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Chunk":
        entries = [row if has_audio_in_memory(row) else _encode(row) for row in rows]
        files = list(dict.fromkeys(path for row in rows for path in audio_files(row)))
        return cls(entries, _describe(rows), files, _stamps(files))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else None if isinstance(value, bytes) else str(value)


def _encode(row: Row, store: Callable[[bytes], str] | None = None) -> bytes:
    def with_stored_audio(value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") == "memory" and store is not None:
            return value | {"type": "file", "source": store(value["source"])}
        if isinstance(value, dict):
            return {name: with_stored_audio(item) for name, item in value.items()}
        return [with_stored_audio(item) for item in value] if isinstance(value, list) else value

    raw = None if row.cut is None else row.cut.to_dict()
    content = [row.where, row.problem, raw if store is None else with_stored_audio(raw)]
    return f"{to_json(row.portable)}\n{json.dumps(content, default=_plain)}\n".encode()


def _write(chunks: Iterable[Chunk], folder: Path, label: str) -> None:
    stamps = hashlib.sha256()
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(f"Indexing {label}", None))
        names = [*_COLUMNS, "offset", "rows", "audio", "files"]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}

        @lru_cache(1)  # Neighbouring rows can be segments of one recording.
        def store(audio: bytes) -> str:
            name = member_source(Path("audio"), files["audio"].tell(), len(audio)).removeprefix("audio")
            files["audio"].write(audio)
            return name

        files["offset"].write(np.zeros(1, "i8").tobytes())
        for chunk in chunks:
            entries = [_encode(entry, store) if isinstance(entry, Row) else entry for entry in chunk.entries]
            ends = files["rows"].tell() + np.cumsum([len(entry) for entry in entries], dtype="i8")
            files["rows"].writelines(entries)
            for name, values in (chunk.columns | {"offset": ends}).items():
                files[name].write(values.tobytes())
            files["files"].write(f"{json.dumps(chunk.files)}\n".encode())
            stamps.update(chunk.stamps)
            progress.advance(len(entries))
    sizes = {name: (folder / name).stat().st_size for name in names}
    write_json(folder / "state.json", {"sizes": sizes, "stamps": stamps.hexdigest()})


def _is_current(folder: Path) -> bool:
    """Whether the index is whole, and none of its audio files has changed, come or gone."""
    state, stamps = read_json(folder / "state.json"), hashlib.sha256()
    if any((folder / name).stat().st_size != size for name, size in state["sizes"].items()):
        return False
    with (folder / "files").open("rb") as lines:
        for some in map_in_processes(lambda line: _stamps(json.loads(line)), lines):
            stamps.update(some)
    return stamps.hexdigest() == state["stamps"]


def stored_table(origin: object | None, chunks: Callable[[], Iterator[Chunk]], label: str) -> StoredTable:
    """`origin` is plain values that change when the rows could have. `chunks` is called only then."""
    folder = cached_folder(origin, lambda folder: _write(chunks(), folder, label), _is_current)
    return StoredTable(folder, None if origin is None else folder.name)


Sources: TypeAlias = Data | Sequence[Data]

MAX_ROWS_IN_MEMORY = 2_000
# Of a sequential source, to learn its language, tokenizer and lengths from.
_NUM_SAMPLED = 1_000
# Rows that carry their audio are large.
_RECORDS_PER_CHUNK = 256
ROWS_PER_CHUNK = 1_024
# Of a sequential source that is only sampled from, so that a huge one is not read whole.
_NUM_UNLABELLED = 5_000


@dataclass(frozen=True)
class Part:
    name: str
    source: Source
    table: Table
    # The table then holds only the source's first rows.
    is_streamed: bool


def _resolve(source: Source, records: list[Row]) -> list[Row]:
    # Opening each file waits on the disk, so threads help even on one core.
    return list(map_in_threads(source.resolve, records, chunk_size=32))


def _open_source(spec: SourceSpec, needs_text: bool, **purpose: bool) -> Source:
    """With its text, if it has any."""
    try:
        source = open_source(spec, with_text=True, **purpose)
        if not needs_text:
            next(source.records(0), None)
        return source
    except InputError:
        if needs_text:
            raise
        return open_source(spec, with_text=False, **purpose)


def _open_sources(spec: SourceSpec, needs_text: bool, **purpose: bool) -> list[Source]:
    if isinstance(source := _open_source(spec, needs_text, **purpose), NemoConfig):
        return [_open_source(listed, needs_text, **purpose) for listed in source.listed]
    return [source]


def _open_table(source: Source, name: str, limit: int | None) -> Table:
    def records() -> Iterator[Row]:
        shards = (source.records(shard) for shard in range(source.num_shards))
        every = itertools.islice(itertools.chain.from_iterable(shards), limit)
        if (first := next(every, None)) is None:
            raise InputError(f"The source {name} has no rows. Remove it, or give one that has.")
        return itertools.chain([first], every)

    if isinstance(source.spec.path, CutSet):
        return MemoryTable([source.resolve(record) for record in records()], None)
    spec = dataclasses.replace(source.spec, name=None, weight=None, pipeline="plain")
    # Messages name the source as it was written, and relative paths start from the working folder.
    origin = [repr(spec), str(Path.cwd()), source.fingerprint(), limit]
    if not source.is_sequential:
        head = records()
        first = next(head)
        if not has_audio_in_memory(source.resolve(first)):
            few = [first, *itertools.islice(head, MAX_ROWS_IN_MEMORY)]
            if len(few) <= MAX_ROWS_IN_MEMORY:
                return MemoryTable(_resolve(source, few), origin)

    def chunks() -> Iterator[Chunk]:
        pieces = chunked(records(), _RECORDS_PER_CHUNK)
        return map_in_processes(lambda piece: Chunk.of(_resolve(source, piece)), pieces)

    return stored_table(origin, chunks, name)


def _names(sources: Sequence[Source], setting: str) -> list[str]:
    given = [source.spec.name for source in sources if source.spec.name]
    if repeated := [name for name in given if given.count(name) > 1]:
        raise InputError(f"{setting} has two sources named {repeated[0]}. Give each its own name.")
    paths = [Path("cuts" if isinstance(s.spec.path, CutSet) else s.spec.path) for s in sources]
    stems = [path.name.split(".")[0] or "data" for path in paths]
    names: list[str] = []
    for source, path, stem in zip(sources, paths, stems, strict=True):
        name = f"{path.absolute().parent.name}/{stem}" if stems.count(stem) > 1 else stem
        names.append(source.spec.name or (f"{name} {len(names) + 1}" if name in names + given else name))
    return names


def _spans(table: Table) -> Iterator[tuple[int, int]]:
    return (
        (start, min(start + ROWS_PER_CHUNK, len(table))) for start in range(0, len(table), ROWS_PER_CHUNK)
    )


def _windowed(part: Part, max_seconds: float) -> Part:
    table, is_timed = part.table, part.source.spec.pipeline == "timestamped"
    if not is_timed and not (table.column("is_divisible") & (table.column("duration") > max_seconds)).any():
        return part
    rows = into_windows((row for span in _spans(table) for row in table.rows(*span)), max_seconds, is_timed)
    origin = None if table.key is None else [table.key, max_seconds, is_timed]
    if isinstance(table, MemoryTable):
        return dataclasses.replace(part, table=MemoryTable(list(rows), origin))
    table = stored_table(origin, lambda: map(Chunk.of, chunked(rows, ROWS_PER_CHUNK)), part.name)
    return dataclasses.replace(part, table=table)


class Collection:
    def __init__(self, setting: str, parts: Sequence[Part]) -> None:
        self.setting, self.parts = setting, list(parts)
        # The first row of each part, and the end of the last.
        self.starts = [0, *itertools.accumulate(len(part.table) for part in parts)]
        keys = [part.table.key for part in parts]
        is_indexed = any(not isinstance(part.table, MemoryTable) for part in parts)
        # What is worked out from the rows is cached under this. For a few rows, that is not worth a file.
        self.key = keys if is_indexed and None not in keys else None

    @classmethod
    def open(
        cls,
        setting: str,
        sources: "Sources | Collection",
        codec: str | None,
        *,
        needs_text: bool = True,
        is_unsifted: bool = False,
    ) -> "Collection":
        """Only training streams a sequential source. Anything else reads it whole, once, into the cache."""
        if isinstance(sources, Collection):
            return sources
        listed = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
        if not listed:
            raise InputError(f"{setting} has no rows. Give a manifest or a folder of audio.")
        specs = [parse_source(source, setting) for source in listed]
        specs = [
            dataclasses.replace(spec, codec=spec.codec or codec, is_unsifted=is_unsifted) for spec in specs
        ]
        purpose = {
            "for_training": setting in ("data.train", "data.replay"),
            "for_validation": setting == "data.val",
        }
        opened = [source for spec in specs for source in _open_sources(spec, needs_text, **purpose)]
        parts = []
        for source, name in zip(opened, _names(opened, setting), strict=True):
            is_streamed = setting == "data.train" and source.is_sequential and needs_text
            limit = _NUM_UNLABELLED if source.is_sequential and not needs_text else None
            table = _open_table(source, name, _NUM_SAMPLED if is_streamed else limit)
            if len(table) == limit:
                notice(
                    f"{setting}: the source {name} is sequential, so only its first {limit:,} rows are read."
                )
            parts.append(Part(name, source, table, is_streamed))
        return cls(setting, parts)

    def windowed(self, max_seconds: float) -> "Collection":
        """After each source's pipeline."""
        return Collection(self.setting, [_windowed(part, max_seconds) for part in self.parts])

    def __len__(self) -> int:
        return self.starts[-1]

    def __iter__(self) -> Iterator[Row]:
        return (row for span in self.spans() for row in self.rows(*span))

    def part_of(self, number: int) -> int:
        return bisect.bisect_right(self.starts, number) - 1

    def __getitem__(self, number: int) -> Row:
        return self.rows(number, number + 1)[0]

    def rows(self, start: int, stop: int) -> list[Row]:
        """Of one part."""
        index = self.part_of(start)
        return self.parts[index].table.rows(start - self.starts[index], stop - self.starts[index])

    def spans(self) -> Iterator[tuple[int, int]]:
        """Every row, in stretches that each lie in one part."""
        for part, first in zip(self.parts, self.starts, strict=False):
            yield from ((first + start, first + stop) for start, stop in _spans(part.table))

    def portable_lines(self, start: int, stop: int) -> list[str]:
        index = self.part_of(start)
        return self.parts[index].table.portable_lines(start - self.starts[index], stop - self.starts[index])

    def column(self, name: str) -> np.ndarray:
        columns = [part.table.column(name) for part in self.parts]
        return columns[0] if len(columns) == 1 else np.concatenate(columns)
