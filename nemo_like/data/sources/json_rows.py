"""Reads JSON Lines, or one JSON array, a row at a time, so that a broken row spoils only itself."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from nemo_like.data.cuts import Row
from nemo_like.data.sources.texts import SNIFFED
from nemo_like.errors import InputError, first_line
from nemo_like.files import MAX_TEXT_CHARS, NOT_UNICODE, is_unicode, numbered_lines, open_text

_MAX_DEPTH = 32
_BLOCK_CHARS = 1 << 16
# A file that starts with this many broken rows is taken to be something else.
_MAX_BROKEN_AT_START = 10_000
_EXAMPLE = 'Write one object on each line, such as {"audio_filepath": "a.wav", "text": "hello"}.'
_NOT_UNICODE = f"{NOT_UNICODE[:-1]}, or name its encoding with --encoding."
_ARRAY_START = re.compile(r"\s*\[\s*(\{|\]|$)")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# pandas writes NaN for an empty cell. Not strict, so that a raw tab inside a transcript is text.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None, strict=False)


def looks_like_json(path: Path) -> bool:
    try:
        with open_text(path, SNIFFED) as file:
            return file.read(256).lstrip().startswith(("{", "["))
    except InputError:
        return False


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth >= _MAX_DEPTH or any(_is_too_deep(child, depth + 1) for child in children)


def _as_row(where: str, value: Any, text: str) -> Row:
    if not is_unicode(text):
        return Row(where, problem=_NOT_UNICODE)
    if not isinstance(value, dict):
        return Row(where, problem=f"it is not a JSON object. {_EXAMPLE}")
    if text.count("{") + text.count("[") > _MAX_DEPTH and _is_too_deep(value):
        return Row(where, problem=f"it nests over {_MAX_DEPTH} levels deep. {_EXAMPLE}")
    if _ESCAPED_SURROGATE.search(text) and not is_unicode(json.dumps(value, ensure_ascii=False)):
        return Row(where, problem="it has half of a surrogate pair, such as \\ud83d. Remove or complete it.")
    return Row(where, value)


def parse_row(where: str, line: str) -> Row:
    try:
        return _as_row(where, _DECODER.decode(line), line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except RecursionError:
        cause = f"it nests over {_MAX_DEPTH} levels deep"
    except ValueError as error:
        cause = first_line(error)
    return Row(
        where, problem=f"it is not valid JSON ({cause}). {_EXAMPLE}" if is_unicode(line) else _NOT_UNICODE
    )


def _array_rows(file: TextIO, path: Path) -> Iterator[Row]:
    text = file.read(_BLOCK_CHARS)
    position, number = text.index("[") + 1, 1
    while True:
        position = _BETWEEN_ITEMS.match(text, position).end()  # type: ignore[union-attr]
        if text.startswith("]", position):
            if (text[position + 1 :] + file.read(_BLOCK_CHARS)).strip().strip("\x1a"):
                raise InputError(f"{path}: it is not valid JSON (more follows its array). {_EXAMPLE}")
            return
        try:
            value, end = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            # The row may only be cut short by the end of the block.
            if len(text) - position > MAX_TEXT_CHARS:
                cause = f"it is broken, or over {MAX_TEXT_CHARS:,} characters long"
            elif isinstance(error, RecursionError):
                cause = f"it nests over {_MAX_DEPTH} levels deep"
            elif more := file.read(max(_BLOCK_CHARS, len(text) - position)):
                text, position = text[position:] + more, 0
                continue
            else:
                cause = getattr(error, "msg", first_line(error)).removesuffix(" at")
            raise InputError(f"{path} row {number}: it is not valid JSON ({cause}). {_EXAMPLE}") from None
        yield _as_row(f"{path} row {number}", value, text[position:end])
        position, number = end, number + 1


def _all_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    with open_text(path, encoding) as file:
        is_array = _ARRAY_START.match(file.read(_BLOCK_CHARS))
        file.seek(0)
        if is_array:
            yield from _array_rows(file, path)
            return
        for number, line in numbered_lines(file, path):
            yield parse_row(f"{path} row {number}", line.removesuffix(","))


def json_rows(path: Path, encoding: str | None = None) -> Iterator[Row]:
    """Rows are numbered by line, or by place in an array, from 1."""
    rows, start = _all_rows(path, encoding), []
    for row in itertools.islice(rows, _MAX_BROKEN_AT_START):
        start.append(row)
        if row.problem is None:
            yield from start
            yield from rows
            return
    if not start:
        raise InputError(f"{path} has no rows. {_EXAMPLE}")
    raise InputError(f"No row of {path} can be read. {start[0].where}: {start[0].problem}")


def first_fields(path: Path) -> dict[str, Any]:
    """Enough to tell a manifest's kind by. Empty if it cannot be read."""
    # Any bytes are Latin-1, and the names of fields are the same in it as in the file's true encoding.
    for encoding in (SNIFFED, "latin-1"):
        with suppress(InputError):
            for row in itertools.islice(_all_rows(path, encoding), 8):
                if row.fields:
                    return row.fields
    return {}
