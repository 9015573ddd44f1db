"""Detects what DATA is, and reads it as rows."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeAlias

from lhotse import CutSet

from nemo_like.audio import media
from nemo_like.data.cuts import WHERE_FIELD, where_is, with_fields
from nemo_like.data.rows import Row
from nemo_like.data.sources import lhotse_cuts, media_files, nemo_manifest
from nemo_like.data.sources.json_rows import looks_like_json, read_json_rows
from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.progress import Progress, counted, notice

Data: TypeAlias = PathLike | CutSet

_MANIFEST_SUFFIXES = (".jsonl", ".json", ".ndjson", ".manifest", ".gz")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".yaml", ".yml")
_ROWS_AT_ONCE = 1_024


def _in_parallel(read: Callable[[Row], Row], rows: Sequence[Row], label: str) -> list[Row]:
    """Opening each file waits on the disk, so threads help. An InputError becomes the row's problem."""

    def attempt(row: Row) -> Row:
        try:
            return row if row.problem else read(row)
        except InputError as error:
            return Row(row.where, row.fields, problem=str(error))

    done = []
    with (
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
        Progress(f"Reading {label}", len(rows)) as bar,
    ):
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            for row in pool.map(attempt, rows[start : start + _ROWS_AT_ONCE]):
                done.append(row)
                bar.advance()
    return done


def _read_manifest(path: Path) -> list[Row]:
    # Many rows can be segments of one recording.
    probe = cache(media.probe)
    folder = path.absolute().parent

    def read(row: Row) -> Row:
        if lhotse_cuts.is_cut(row.fields):
            return lhotse_cuts.read_row(row, folder, probe)
        return nemo_manifest.read_row(row, folder, probe)

    rows = read_json_rows(path)
    kept = [row for row in rows if not row.fields.get("_skipme")]
    if len(kept) < len(rows):
        notice(f"{path}: left out {counted(len(rows) - len(kept), 'row')} marked _skipme.")
    return _in_parallel(read, kept, path.name)


def read_media(paths: Sequence[Path], *, with_text: bool = False, label: str = "files") -> list[Row]:
    rows = [Row(str(path), {"audio_filepath": str(path)}) for path in paths]
    return _in_parallel(lambda row: media_files.read_row(row, with_text=with_text), rows, label)


def _read_path(path: Path, with_text: bool) -> list[Row]:
    suffix = path.suffix.lower()
    if path.is_dir():
        return read_media(media_files.find_media(path), with_text=with_text, label=path.name)
    if suffix in _TABLE_SUFFIXES:
        raise InputError(
            f"{path}: {suffix} files are not read. Convert it to JSON Lines, with a row such as "
            '{"audio_filepath": "a.wav", "text": "hello"} on each line.'
        )
    if suffix in _MANIFEST_SUFFIXES or (suffix not in media.MEDIA_SUFFIXES and looks_like_json(path)):
        return _read_manifest(path)
    if with_text and not path.exists():
        raise InputError(f"{path} does not exist. Give a manifest, or a folder of audio with .txt files.")
    return read_media([path], with_text=with_text)


def read_rows(data: Data, *, with_text: bool) -> list[Row]:
    """Every row in order, the broken ones too. Raises only if the source as a whole is unusable."""
    if isinstance(data, CutSet):
        return [Row(where_is(cut), {"id": cut.id}, cut) for cut in data]
    return [
        Row(row.where, row.fields, with_fields(row.cut, **{WHERE_FIELD: row.where}), None, row.portable)
        if row.cut is not None
        else row
        for row in _read_path(Path(data).expanduser(), with_text)
    ]
