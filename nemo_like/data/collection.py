"""The sources of one setting, such as data.train, as one numbered list of rows."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from lhotse import CutSet

from nemo_like.data.rows import Row
from nemo_like.data.sources import Data, Source, SourceSpec, open_source, parse_source
from nemo_like.data.sources.nemo_config import NemoConfig
from nemo_like.data.table import Chunk, MemoryTable, Table, has_audio_in_memory, stored_table
from nemo_like.data.windows import into_windows
from nemo_like.errors import InputError
from nemo_like.logging import notice
from nemo_like.parallel import ROWS_PER_CHUNK, chunked, map_in_order

Sources: TypeAlias = Data | Sequence[Data]

MAX_ROWS_IN_MEMORY = 2_000
# Of a sequential source, to learn its language, tokenizer and lengths from.
_NUM_SAMPLED = 1_000
# Rows that carry their audio are large.
_RECORDS_PER_CHUNK = 256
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
    with ThreadPoolExecutor(4) as pool:
        shares = pool.map(lambda share: [source.resolve(record) for record in share], chunked(records, 32))
        return [row for share in shares for row in share]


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
        return map_in_order(lambda piece: Chunk.of(_resolve(source, piece)), pieces)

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
