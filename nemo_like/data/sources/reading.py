"""Reads a source's rows in order, with threads that run ahead."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from nemo_like.data.cuts import Row, audio_files
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.media_files import MediaFiles
from nemo_like.data.sources.registry import open_source
from nemo_like.data.sources.spec import Data, SourceSpec
from nemo_like.files import PathLike
from nemo_like.logging import Progress
from nemo_like.parallel import map_in_threads

Result = TypeVar("Result")


def all_records(source: Source) -> Iterator[Row]:
    return itertools.chain.from_iterable(map(source.records, range(source.num_shards)))


def with_progress(source: Source, work: Callable[[Row], Result], stage: str) -> Iterator[Result]:
    """`work` on each resolved row, in threads and in order."""
    # Listing is cheap beside decoding, except where the listing carries the audio.
    total = None if source.is_sequential else sum(1 for _ in all_records(source))
    with Progress(f"{stage} {source.spec.label}", total) as bar:
        for result in map_in_threads(
            lambda record: work(source.resolve(record)), all_records(source), chunk_size=2
        ):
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
    source = open_source(data, with_text=with_text, for_training=for_training)
    return _resolved(source, list(all_records(source)), source.spec.label)


def read_media(paths: Sequence[Path], *, with_text: bool = False, label: str = "files") -> list[Row]:
    source = MediaFiles(SourceSpec("."), with_text=with_text)
    return _resolved(source, list(source.records_of(paths)), label)


def source_files(source: Source, rows: Iterable[Row] | None = None) -> Iterator[PathLike]:
    """Without `rows`, they are read from the source."""
    yield from (path for path in (source.spec.path, source.spec.codec) if isinstance(path, str | os.PathLike))
    yield from source.files()
    if rows is None:
        # A sequential source's audio is in its shards.
        rows = () if source.is_sequential else map_in_threads(source.resolve, all_records(source))
    yield from (path for row in rows for path in audio_files(row))
