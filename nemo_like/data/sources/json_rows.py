"""Reads JSON Lines, or one JSON array, so that a broken row spoils only itself."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from nemo_like.data.rows import Row
from nemo_like.errors import InputError, first_line
from nemo_like.files import MAX_TEXT_CHARS, NOT_UNICODE, is_unicode, open_text

_MAX_DEPTH = 32
_EXAMPLE = 'Write one object on each line, such as {"audio_filepath": "a.wav", "text": "hello"}.'
_ARRAY_START = re.compile(r"\s*\[\s*(\{|\]|$)")


def looks_like_json(path: Path) -> bool:
    try:
        with open_text(path) as file:
            return file.read(256).lstrip().startswith(("{", "["))
    except InputError:
        return False


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth >= _MAX_DEPTH or any(_is_too_deep(child, depth + 1) for child in children)


def _as_row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        return Row(where, problem=f"it is not a JSON object. {_EXAMPLE}")
    if _is_too_deep(value):
        return Row(where, problem=f"it nests over {_MAX_DEPTH} levels deep. {_EXAMPLE}")
    if not is_unicode(json.dumps(value, ensure_ascii=False)):
        return Row(where, problem="it has half of a surrogate pair, such as \\ud83d. Remove or complete it.")
    return Row(where, value)


def _parse(text: str) -> Any:
    if not is_unicode(text):
        raise InputError(NOT_UNICODE)
    try:
        # pandas writes NaN for an empty cell. Not strict, so that a raw tab inside a transcript is text.
        return json.loads(text, parse_constant=lambda _: None, strict=False)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        cause = f"{error.msg.removesuffix(' at')} at {place}"
    except (RecursionError, ValueError) as error:
        cause = first_line(error)
    raise InputError(f"it is not valid JSON ({cause}). {_EXAMPLE}")


def _lines(file: TextIO, path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_CHARS + 1), ""), start=1):
        if len(line) > MAX_TEXT_CHARS:
            raise InputError(f"{path} row {number} is over {MAX_TEXT_CHARS:,} characters long. {_EXAMPLE}")
        # Files that were joined keep each part's byte-order mark, and old editors end one with Ctrl-Z.
        yield number, line.strip().strip("\ufeff\x1a")


def read_json_rows(path: Path) -> list[Row]:
    """Rows are numbered by line, or by place in an array, from 1."""
    with open_text(path) as file:
        lines = list(_lines(file, path))
    filled = [(number, line) for number, line in lines if line]
    rows = []
    if filled and _ARRAY_START.match(filled[0][1]):
        try:
            values = _parse("\n".join(line for _, line in lines))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        rows = [_as_row(f"{path} row {number}", value) for number, value in enumerate(values, start=1)]
    else:
        for number, line in filled:
            where = f"{path} row {number}"
            try:
                rows.append(_as_row(where, _parse(line.removesuffix(","))))
            except InputError as error:
                rows.append(Row(where, problem=str(error)))
    if not rows:
        raise InputError(f"{path} has no rows. {_EXAMPLE}")
    if all(row.problem for row in rows):
        raise InputError(f"No row of {path} can be read. {rows[0].where}: {rows[0].problem}")
    return rows
