"""A source's rows by number: in memory if they are few, and otherwise in an index in the cache."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from lhotse.cut import Cut
from lhotse.cut.set import deserialize_cut

from nemo_like.data.caching import cached_folder, digest_of
from nemo_like.data.cuts import audio_sources, slots_of
from nemo_like.data.identity import Identity, identity_of
from nemo_like.data.input_files import audio_files
from nemo_like.data.members import member_source
from nemo_like.data.rows import Row
from nemo_like.files import read_json, stamp, to_json, write_json
from nemo_like.logging import Progress
from nemo_like.parallel import map_in_order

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
        for some in map_in_order(lambda line: _stamps(json.loads(line)), lines):
            stamps.update(some)
    return stamps.hexdigest() == state["stamps"]


def stored_table(origin: object | None, chunks: Callable[[], Iterator[Chunk]], label: str) -> StoredTable:
    """`origin` is plain values that change when the rows could have. `chunks` is called only then."""
    folder = cached_folder(origin, lambda folder: _write(chunks(), folder, label), _is_current)
    return StoredTable(folder, None if origin is None else folder.name)
