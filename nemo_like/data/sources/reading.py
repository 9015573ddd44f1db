"""Tells which kind of source DATA is, opens it, and reads its rows in order with threads that run ahead."""

import copyreg
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from lhotse import CutSet

from nemo_like.audio.codecs import find_codec
from nemo_like.data.cuts import Row, audio_files
from nemo_like.data.sources.base import Data, Source, SourceSpec, parse_source, require_split
from nemo_like.data.sources.folder import MediaFiles
from nemo_like.data.sources.lhotse import CutSetSource
from nemo_like.files import PathLike
from nemo_like.logging import Progress
from nemo_like.parallel import map_in_threads
from nemo_like.registry import Class, Registry, import_plugins

Result = TypeVar("Result")

# The kinds of source by name: ours, which the package lists, and those of `register_source`.
SOURCES = Registry("kind of source", Source)


def register_source(name: str) -> Callable[[Class], Class]:
    """A class decorator that adds a kind of source.

    The class is asked about a path before ours are, and the `kind` setting can be `name`.
    """

    def add(kind: Class) -> Class:
        SOURCES.register(name)(kind)
        # By name, since another process cannot import a class from a plugin's file.
        copyreg.pickle(kind, lambda source: (_unfilled, (name,), source.__getstate__()))
        return kind

    return add


def _unfilled(name: str) -> Source:
    """An instance for pickle to fill."""
    return object.__new__(SOURCES.find(name))


def open_source(
    data: Data, *, with_text: bool, for_training: bool = False, for_validation: bool = False
) -> Source:
    """Reads no more than it takes to tell the kind. The purpose chooses the split, if none is named."""
    spec = parse_source(data)
    if spec.codec is not None:
        find_codec(spec.codec)  # A wrong name fails once, rather than on every row.
    if isinstance(spec.path, CutSet):
        kind: type[Source] = CutSetSource
    elif spec.kind is not None:
        kind = SOURCES.find(spec.kind)
    elif spec.tars is not None:
        kind = SOURCES["tarred"]
    elif spec.separator is not None and Path(spec.path).expanduser().is_file():
        kind = SOURCES["table"]
    else:
        kind = _detect(Path(spec.path).expanduser())
    source = kind(spec, with_text=with_text, for_training=for_training, for_validation=for_validation)
    if spec.split is not None:
        require_split(spec.label, spec.split, source.splits())
    return source


def _detect(path: Path) -> type[Source]:
    import_plugins()
    # The user's kinds come first.
    names = sorted(SOURCES, key=lambda name: SOURCES[name].__module__.startswith("nemo_like."))
    return next(SOURCES[name] for name in names if SOURCES[name].detects(path))


def all_records(source: Source) -> Iterator[Row]:
    """The records of every shard, in order."""
    return itertools.chain.from_iterable(map(source.records, range(source.num_shards)))


def with_progress(source: Source, work: Callable[[Row], Result], stage: str) -> Iterator[Result]:
    """The result of `work` on each resolved row, in order, with a progress bar."""
    # Listing is cheap beside decoding, except where the listing carries the audio.
    total = None if source.is_sequential else sum(1 for _ in all_records(source))
    with Progress(f"{stage} {source.spec.label}", total) as bar:
        results = map_in_threads(lambda row: work(source.resolve(row)), all_records(source), chunk_size=2)
        for result in results:
            yield result
            bar.advance()


def iter_rows(data: Data, *, with_text: bool) -> Iterator[Row]:
    """Every row in order, the broken ones too. Raises only if the source as a whole is unusable."""
    source = open_source(data, with_text=with_text)
    return map_in_threads(source.resolve, all_records(source))


def _resolved(source: Source, records: Sequence[Row], label: str) -> list[Row]:
    rows = []
    with Progress(f"Reading {label}", len(records)) as bar:
        for row in map_in_threads(source.resolve, records):
            rows.append(row)
            bar.advance()
    return rows


def read_rows(data: Data, *, with_text: bool, for_training: bool = False) -> list[Row]:
    """Every row at once, with a progress bar."""
    source = open_source(data, with_text=with_text, for_training=for_training)
    return _resolved(source, list(all_records(source)), source.spec.label)


def read_media(paths: Sequence[Path], *, with_text: bool = False, label: str = "files") -> list[Row]:
    """A row for each of these media files."""
    source = MediaFiles(SourceSpec("."), with_text=with_text)
    return _resolved(source, list(source.records_of(paths)), label)


def source_files(source: Source, rows: Iterable[Row] | None = None) -> Iterator[PathLike]:
    """The files and folders behind a source, which no output may replace. `rows` saves reading it."""
    yield from (path for path in (source.spec.path, source.spec.codec) if isinstance(path, str | os.PathLike))
    yield from source.files()
    if rows is None:
        # A sequential source's audio is in its shards.
        rows = () if source.is_sequential else map_in_threads(source.resolve, all_records(source))
    yield from (path for row in rows for path in audio_files(row))
