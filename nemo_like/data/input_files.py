"""The files and folders behind DATA, which no output may replace."""

import os
from collections.abc import Iterable, Iterator

from nemo_like.data.cuts import audio_sources
from nemo_like.data.members import file_of
from nemo_like.data.rows import Row
from nemo_like.data.sources import Source, all_records
from nemo_like.data.sources.reading import in_threads
from nemo_like.files import PathLike


def audio_files(row: Row) -> list[str]:
    """Those that hold its audio, or should."""
    if row.cut is None:
        return [row.audio_path] if row.audio_path else []
    return [file_of(str(source.source)) for source in audio_sources(row.cut) if source.type == "file"]


def source_files(source: Source, rows: Iterable[Row] | None = None) -> Iterator[PathLike]:
    """Without `rows`, they are read from the source."""
    yield from (path for path in (source.spec.path, source.spec.codec) if isinstance(path, str | os.PathLike))
    yield from source.files()
    if rows is None:
        # A sequential source's audio is in its shards.
        rows = () if source.is_sequential else in_threads(source.resolve, all_records(source))
    yield from (path for row in rows for path in audio_files(row))
