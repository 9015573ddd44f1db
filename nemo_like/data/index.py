"""Gives the rows of a setting's sources numbers, so that any row can be read without those before it.

A source of a few rows is held in memory. A larger one is written once to the cache and read from there, so
its size costs a run no memory. Columns, such as each row's duration, are known without reading the rows.
"""

import bisect
import dataclasses
import hashlib
import itertools
import json
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut

from nemo_like.data.cache import cached_folder, digest_of
from nemo_like.data.cuts import Row, audio_files, audio_sources, member_source, slots_of
from nemo_like.data.overlap import OverlapKeys, overlap_keys
from nemo_like.data.packing import into_windows
from nemo_like.data.sources import Data, Source, SourceSpec, all_records, open_source, parse_source
from nemo_like.data.sources.nemo_config import NemoConfig
from nemo_like.errors import InputError
from nemo_like.files import read_json, stamp, to_json, write_json
from nemo_like.logging import Progress, notice
from nemo_like.parallel import chunked, map_in_processes, map_in_threads

Sources: TypeAlias = Data | Sequence[Data]

MAX_ROWS_IN_MEMORY = 2_000
ROWS_PER_CHUNK = 1_024
# The first rows of a streamed source, which tell its language, its text and its lengths.
_NUM_ROWS_OF_STREAM = 1_000
# Speech that needs no text is only sampled from, so a huge sequential source is not read whole.
_NUM_ROWS_OF_SPEECH = 5_000
# Beside a teacher, one is still streamed whole if this share of its first rows have text.
_MIN_TEXT_OF_STREAM = 0.9
# Fewer than other chunks hold, since records may carry their audio.
_RECORDS_PER_CHUNK = 256
# A row with no cut has zeros. `is_divisible` says that it has several supervisions.
_COLUMNS = {"duration": "f8", "is_divisible": "?", "lacks_language": "?"}
_COLUMNS |= dict.fromkeys(OverlapKeys._fields, "u8")
_SEEK_LOCK = threading.Lock()


class RowIndex:
    """The rows of all the sources of one setting, such as data.train, as one numbered list.

    `transform` is applied to each row as it is read. Loader workers get this object, so it pickles.
    """

    def __init__(
        self, setting: str, sources: Sequence["SourceIndex"], transform: Callable[[Row], Row] | None = None
    ) -> None:
        self.setting, self.sources, self._transform = setting, list(sources), transform
        # The first row of each source, and the end of the last.
        self.starts = [0, *itertools.accumulate(map(len, sources))]
        keys = [source.key for source in sources]
        is_large = any(isinstance(source, _OnDisk) for source in sources)
        # What is worked out from the rows is cached under this. For a few rows, that is not worth a file.
        self.key = keys if is_large and None not in keys else None

    @classmethod
    def open(
        cls,
        setting: str,
        sources: "Sources | RowIndex",
        codec: str | None,
        *,
        needs_text: bool = True,
        is_unsifted: bool = False,
        is_for_teacher: bool = False,
    ) -> "RowIndex":
        """Indexes each source. Only data.train streams a sequential one, and indexes just its start."""
        if isinstance(sources, RowIndex):
            return sources
        listed = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
        if not listed:
            raise InputError(f"{setting} has no rows. Give a manifest or a folder of audio.")
        specs = [parse_source(source, setting) for source in listed]
        own: dict[str, Any] = {"is_unsifted": is_unsifted, "is_for_teacher": is_for_teacher}
        specs = [dataclasses.replace(spec, codec=spec.codec or codec, **own) for spec in specs]
        opened = [source for spec in specs for source in _open_sources(spec, setting, needs_text)]
        names = _names(opened, setting)
        return cls(
            setting, [_index_for(setting, *pair, needs_text) for pair in zip(opened, names, strict=True)]
        )

    def windowed(self, max_seconds: float) -> "RowIndex":
        """The rows that each source's pipeline makes of these, for a model that takes `max_seconds`."""
        return RowIndex(self.setting, [source.windowed(max_seconds) for source in self.sources])

    def map(self, transform: Callable[[Row], Row]) -> "RowIndex":
        """The same rows, changed as they are read. The columns stay as they are."""
        return RowIndex(self.setting, self.sources, transform)

    def __len__(self) -> int:
        return self.starts[-1]

    def __iter__(self) -> Iterator[Row]:
        return (row for span in self.spans() for row in self.rows(*span))

    def __getitem__(self, number: int) -> Row:
        return self.rows(number, number + 1)[0]

    def source_of(self, number: int) -> int:
        """The place among `sources` of the one that has this row."""
        return bisect.bisect_right(self.starts, number) - 1

    def spans(self) -> Iterator[tuple[int, int]]:
        """Starts and stops that cover every row. Each pair lies in one source, as `rows` needs."""
        for source, first in zip(self.sources, self.starts, strict=False):
            yield from ((first + start, first + stop) for start, stop in source.spans())

    def rows(self, start: int, stop: int) -> list[Row]:
        place = self.source_of(start)
        rows = self.sources[place].rows(start - self.starts[place], stop - self.starts[place])
        return rows if self._transform is None else [*map(self._transform, rows)]

    def portable_lines(self, start: int, stop: int) -> list[str]:
        """The rows, without the transform, as the lines of a manifest that can lie in any folder."""
        place = self.source_of(start)
        return self.sources[place].portable_lines(start - self.starts[place], stop - self.starts[place])

    def column(self, name: str) -> np.ndarray:
        """`duration`, `lacks_language` or a field of `OverlapKeys`, for every row."""
        columns = [source.column(name) for source in self.sources]
        return columns[0] if len(columns) == 1 else np.concatenate(columns)


class SourceIndex(ABC):
    """The rows of one source, by number. If the source `is_streamed`, these are only its first rows.

    `key` changes whenever the rows could have. It is None if nothing can tell that, as for a CutSet.
    """

    def __init__(self, source: Source, name: str, is_streamed: bool, key: str | None) -> None:
        self.source, self.name, self.is_streamed, self.key = source, name, is_streamed, key

    @abstractmethod
    def column(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def rows(self, start: int, stop: int) -> list[Row]: ...

    def portable_lines(self, start: int, stop: int) -> list[str]:
        return [portable_line(row) for row in self.rows(start, stop)]

    def __len__(self) -> int:
        return len(self.column("duration"))

    def spans(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise([*range(0, len(self), ROWS_PER_CHUNK), len(self)])

    def windowed(self, max_seconds: float) -> "SourceIndex":
        is_timed = self.source.spec.pipeline == "timestamped"
        if not is_timed and not (self.column("is_divisible") & (self.column("duration") > max_seconds)).any():
            return self
        rows = into_windows((row for span in self.spans() for row in self.rows(*span)), max_seconds, is_timed)
        return self.with_rows(rows, max_seconds, is_timed)

    def with_rows(self, rows: Iterable[Row], *how: object) -> "SourceIndex":
        """The same source with other rows. `how` is plain values that fix them, given these rows."""
        origin = None if self.key is None else [self.key, *how]
        if isinstance(self, _InMemory):
            return _InMemory(self.source, self.name, self.is_streamed, origin, list(rows))
        chunks = map(_Chunk, chunked(rows, ROWS_PER_CHUNK))
        return _OnDisk.cached(self.source, self.name, self.is_streamed, origin, chunks)


def portable_line(row: Row) -> str:
    """The row as a manifest's line. A window, or a row whose audio is in the index, is written as its cut."""
    return to_json(row.portable or (row.cut.to_dict() if row.cut is not None else {}))


def _open_sources(spec: SourceSpec, setting: str, needs_text: bool) -> list[Source]:
    """One source, or those that a NeMo config lists. Each is read with its text, if it has any."""
    purpose = {
        "for_training": setting in ("data.train", "data.replay"),
        "for_validation": setting == "data.val",
    }
    try:
        source = open_source(spec, with_text=True, **purpose)
        if not needs_text:
            next(source.records(0), None)
    except InputError:
        if needs_text:
            raise
        source = open_source(spec, with_text=False, **purpose)
    if isinstance(source, NemoConfig):
        return [one for listed in source.listed for one in _open_sources(listed, setting, needs_text)]
    return [source]


def _names(sources: Sequence[Source], setting: str) -> list[str]:
    """A different name for each source, for logs and reports."""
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


def _index_for(setting: str, source: Source, name: str, needs_text: bool) -> SourceIndex:
    """The whole source, or the start of a sequential one that is streamed or is to be labelled."""
    if not source.is_sequential or (needs_text and setting != "data.train"):
        return _index(source, name, False, None)
    if needs_text:
        start = _index(source, name, True, _NUM_ROWS_OF_STREAM)
        has_text = start.column("sentence")[start.column("duration") > 0] != 0
        if not source.spec.is_for_teacher or has_text.sum() >= _MIN_TEXT_OF_STREAM * len(has_text):
            return start
    index = _index(source, name, False, _NUM_ROWS_OF_SPEECH)
    if len(index) == _NUM_ROWS_OF_SPEECH:
        notice(f"{setting}: the source {name} is sequential, so only its first {len(index):,} rows are read.")
    return index


def _index(source: Source, name: str, is_streamed: bool, limit: int | None) -> SourceIndex:
    """Indexes the source's first `limit` rows, or all of them."""

    def records() -> Iterator[Row]:
        every = itertools.islice(all_records(source), limit)
        if (first := next(every, None)) is None:
            raise InputError(f"The source {name} has no rows. Remove it, or give one that has.")
        yield first
        yield from every

    def resolve(some: list[Row]) -> list[Row]:
        # Opening each file waits on the disk, so threads help even on one core.
        return list(map_in_threads(source.resolve, some, chunk_size=32))

    if isinstance(source.spec.path, CutSet):
        return _InMemory(source, name, is_streamed, None, [*map(source.resolve, records())])
    spec = dataclasses.replace(source.spec, name=None, weight=None, pipeline="plain")
    # Messages name the source as it was written, and relative paths start from the working folder.
    origin = [repr(spec), str(Path.cwd()), source.fingerprint(), limit]
    if not source.is_sequential:
        head = records()
        first = next(head)
        if not _has_audio_in_memory(source.resolve(first)):
            few = [first, *itertools.islice(head, MAX_ROWS_IN_MEMORY)]
            if len(few) <= MAX_ROWS_IN_MEMORY:
                return _InMemory(source, name, is_streamed, origin, resolve(few))
    chunks = map_in_processes(lambda some: _Chunk(resolve(some)), chunked(records(), _RECORDS_PER_CHUNK))
    return _OnDisk.cached(source, name, is_streamed, origin, chunks)


def _has_audio_in_memory(row: Row) -> bool:
    return row.cut is not None and any(source.type == "memory" for source in audio_sources(row.cut))


def _columns_of(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    def values(cut: Cut | None) -> tuple[Any, ...]:
        if cut is None:
            return (0,) * len(_COLUMNS)
        lacks_language = slots_of(cut)["source_lang"] is None
        return cut.duration, len(cut.supervisions) > 1, lacks_language, *overlap_keys(cut)

    table = np.array([values(row.cut) for row in rows], dtype=list(_COLUMNS.items()))
    return {name: np.ascontiguousarray(table[name]) for name in _COLUMNS}


def _stamps(paths: Iterable[str]) -> bytes:
    return ascii([*map(stamp, paths)]).encode()


class _InMemory(SourceIndex):
    def __init__(self, source: Source, name: str, is_streamed: bool, origin: object, rows: list[Row]) -> None:
        files = (path for row in rows for path in audio_files(row))
        key = None if origin is None else digest_of([origin, _stamps(files)])
        super().__init__(source, name, is_streamed, key)
        self._rows = rows

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        return _columns_of(self._rows)

    def column(self, name: str) -> np.ndarray:
        return self._columns[name]

    def rows(self, start: int, stop: int) -> list[Row]:
        return self._rows[start:stop]


class _OnDisk(SourceIndex):
    """An index in a folder, which has a file for each column and these:

    - `rows`: two lines for each row, which are its portable form and its cut
    - `offset`: where in `rows` each row starts
    - `audio`: the audio that rows held in memory
    - `files`: the audio files of the rows, whose stamps `state.json` has a digest of
    """

    def __init__(self, source: Source, name: str, is_streamed: bool, key: str | None, folder: Path) -> None:
        super().__init__(source, name, is_streamed, key)
        self._folder = folder
        # Held open, so that a run outlives the clearing of the cache.
        self._descriptor = os.open(folder / "rows", os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self._offsets = np.memmap(folder / "offset", "i8", "r")
        self._durations = np.memmap(folder / "duration", _COLUMNS["duration"], "r")

    @classmethod
    def cached(
        cls, source: Source, name: str, is_streamed: bool, origin: object, chunks: Iterator["_Chunk"]
    ) -> "_OnDisk":
        """`origin` is plain values that change when the rows could have. `chunks` is read only then."""
        folder = cached_folder(origin, lambda folder: _write(chunks, folder, name), _is_current)
        return cls(source, name, is_streamed, None if origin is None else folder.name, folder)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if hasattr(self, "_descriptor"):
            close(self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.name, self.is_streamed, self.key, self._folder)

    def column(self, name: str) -> np.ndarray:
        # The others are needed only at the start, so they leave memory when their caller is done.
        return self._durations if name == "duration" else np.memmap(self._folder / name, _COLUMNS[name], "r")

    def rows(self, start: int, stop: int) -> list[Row]:
        return [self._decode(*pair) for pair in self._line_pairs(start, stop)]

    def portable_lines(self, start: int, stop: int) -> list[str]:
        pairs = self._line_pairs(start, stop)
        return [portable_line(self._decode(line, cut)) if line == "{}" else line for line, cut in pairs]

    def _line_pairs(self, start: int, stop: int) -> Iterator[tuple[str, str]]:
        begin, end = (int(self._offsets[number]) for number in (start, stop))
        if hasattr(os, "pread"):  # Forked workers share the descriptor, and so its position.
            content = os.pread(self._descriptor, end - begin, begin)
        else:
            with _SEEK_LOCK:
                os.lseek(self._descriptor, begin, os.SEEK_SET)
                content = os.read(self._descriptor, end - begin)
        lines = content.decode().split("\n")[:-1]
        return zip(lines[::2], lines[1::2], strict=True)

    def _decode(self, portable: str, line: str) -> Row:
        where, problem, raw = json.loads(line)
        cut = raw and deserialize_cut(raw)
        for source in audio_sources(cut) if cut is not None else []:
            if source.type == "file" and source.source.startswith("#bytes="):
                source.source = f"{self._folder / 'audio'}{source.source}"
        fields = json.loads(portable)
        return Row(where, fields, cut, problem, fields)


class _Chunk:
    """Rows, ready to be written. Making them so is most of the cost of indexing, and is done in parallel."""

    def __init__(self, rows: Sequence[Row]) -> None:
        # A row with audio in memory is left as it is, since only the writer knows where that will lie.
        self.entries = [row if _has_audio_in_memory(row) else _encode(row) for row in rows]
        self.columns = _columns_of(rows)
        self.files = list(dict.fromkeys(path for row in rows for path in audio_files(row)))
        self.stamps = _stamps(self.files)


def _encode(row: Row, store: Callable[[bytes], str] | None = None) -> bytes:
    """The row's two lines. `store` saves audio that is in memory, and returns its place."""

    def with_stored_audio(value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") == "memory" and store is not None:
            return value | {"type": "file", "source": store(value["source"])}
        if isinstance(value, dict):
            return {name: with_stored_audio(item) for name, item in value.items()}
        return [with_stored_audio(item) for item in value] if isinstance(value, list) else value

    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        return None if isinstance(value, bytes) else str(value)

    raw = None if row.cut is None else row.cut.to_dict()
    content = [row.where, row.problem, raw if store is None else with_stored_audio(raw)]
    return f"{to_json(row.portable)}\n{json.dumps(content, default=plain)}\n".encode()


def _write(chunks: Iterable[_Chunk], folder: Path, label: str) -> None:
    stamps = hashlib.sha256()
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(f"Indexing {label}", None))
        names = [*_COLUMNS, "offset", "rows", "audio", "files"]
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}

        @lru_cache(1)  # Neighbouring rows can be segments of one recording.
        def store(audio: bytes) -> str:
            place = member_source(Path("audio"), files["audio"].tell(), len(audio)).removeprefix("audio")
            files["audio"].write(audio)
            return place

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
