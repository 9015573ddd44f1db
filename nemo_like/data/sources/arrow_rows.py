"""Rows of Arrow tables, as Parquet files and Hugging Face data sets give them."""

import io
import math
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
import soundfile

from nemo_like.data.cuts import Row
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.columns import (
    TIME_FIELDS,
    could_be,
    in_seconds,
    nested_span,
    notice_unused_start,
    standard_header,
    units_per_second,
    with_vague_span,
)
from nemo_like.data.sources.segments import NUM_ROWS_SAMPLED, refuse_unread_times
from nemo_like.errors import InputError, first_line

# Rows carry their audio, so few are held at once.
ROWS_AT_ONCE = 16


def hub_package(name: str, data: object) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"{data} needs a package that does not load ({first_line(error)}). "
            "Run: pip install 'nemo_like[hub]'"
        ) from None


def holds_audio(kind: Any) -> bool:
    """Whether a column of this Arrow type can be audio itself, rather than a file's name."""
    if str(kind).startswith("struct"):
        return bool({field.name for field in kind} & {"bytes", "array"})
    return "binary" in str(kind)


def _plain(value: Any) -> Any:
    """As JSON can hold it, since results repeat a row's fields."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items() if not isinstance(item, bytes)}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _as_wav(audio: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    try:
        samples = np.asarray(audio["array"], dtype=np.float32)
        soundfile.write(file, samples.T, int(audio["sampling_rate"]), format="WAV", subtype="FLOAT")
    except (KeyError, TypeError, ValueError, soundfile.SoundFileError):
        return b""
    return file.getvalue()


def _names(source: Source, batch: Any, name: str) -> list[str]:
    columns, schema = dict(source.spec.columns), batch.schema
    embedded = [field.name for field in schema if holds_audio(field.type)]
    embedded = could_be("audio", embedded, columns) or ([] if "audio" in columns else embedded)
    if len(embedded) == 1:
        # Beside the audio itself, a path and times say where the clip once came from.
        columns = {
            "audio": embedded[0],
            "end": None,
            "offset": "offset" if "offset" in schema.names else None,
        } | columns
    elif not embedded:
        columns = dict(with_vague_span(columns, schema.names, batch.to_pylist()))
    languages = could_be("language", schema.names, columns)
    if "language" not in columns and any("int" in str(schema.field(name).type) for name in languages):
        columns["language"] = None  # A class's number is no code.
    names = standard_header(
        name, schema.names, columns, with_text=source.with_text, needs_text=source.for_training
    )
    notice_unused_start(name, names, columns)
    return names


def _records(source: Source, batches: Iterable[Any], name: str) -> Iterator[Row]:
    number, schema, names = 0, None, []
    for batch in batches:
        if batch.schema != schema:
            schema, names = batch.schema, _names(source, batch, name)
            units = {
                field: units_per_second(column, source.spec.time_unit)
                for column, field in zip(schema.names, names, strict=True)
                if field in TIME_FIELDS
            }
        for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            number += 1
            fields = {name: value for name, value in zip(names, values, strict=True) if value is not None}
            fields |= {field: in_seconds(fields[field], units[field]) for field in units.keys() & fields}
            audio = fields.get("audio_filepath")
            if isinstance(audio, dict) and audio.get("bytes") is None and audio.get("array") is None:
                fields |= nested_span(audio, source.spec.time_unit)
            if isinstance(audio, dict):
                fields["audio_filepath"] = audio.get("path")
                audio = _as_wav(audio) if audio.get("array") is not None else audio.get("bytes")
            plain = _plain(fields)
            if isinstance(audio, bytes) and not plain.get("audio_filepath"):
                plain["audio_filepath"] = f"{name} row {number}"
            yield Row(f"{name} row {number}", plain, payload=audio if isinstance(audio, bytes) else None)


def arrow_records(source: Source, batches: Iterable[Any], name: str) -> Iterator[Row]:
    """The payload is the audio's bytes, if the table holds them."""
    rows, start = _records(source, batches, name), []
    for row in rows:
        start.append(row)
        if row.payload is not None or len(start) == NUM_ROWS_SAMPLED:
            break
    refuse_unread_times(name, (row.fields for row in start), source.spec.columns)
    yield from start
    yield from rows
