"""Reads CSV, TSV and .xlsx as people save them: finds the separator and the header, then the cells."""

import csv
import datetime
import itertools
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_like.audio.io import MEDIA_SUFFIXES
from nemo_like.data.sources.columns import ROLES, Columns, could_be
from nemo_like.errors import InputError, first_line
from nemo_like.files import MAX_TEXT_CHARS, bounded_lines, open_text

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_TITLE_LINES = 50
MAX_CELL_LINES = 1_000
_MAX_HEADER_CHARS = 20_000
_USUAL_SEPARATORS = "\t,;|"
_NAMES_MEDIA = re.compile(rf"\w({'|'.join(map(re.escape, sorted(MEDIA_SUFFIXES)))})(?![\w.])", re.IGNORECASE)
_DECLARED = re.compile(r'"?sep=(.)"?', re.IGNORECASE)

csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARS))


@dataclass(frozen=True)
class Layout:
    separator: str
    # With no header, the columns are named by number from 1.
    names: list[str]
    # The number of the header's line, or of the last line before the rows.
    header_line: int
    has_header: bool = True
    is_quoted: bool = False


@dataclass(frozen=True)
class TableFile:
    path: Path
    encoding: str | None = None
    sheet: str | None = None

    @property
    def is_workbook(self) -> bool:
        return self.path.suffix.lower() in WORKBOOK_SUFFIXES


def _cell_text(value: Any) -> str:
    """A workbook's cell as a TSV file would hold it."""
    if isinstance(value, datetime.timedelta):
        value = f"{value.total_seconds():.6f}s"
    elif isinstance(value, float):
        value = f"{value:.9f}".rstrip("0").removesuffix(".")
    # Excel stores a carriage return as this.
    text = "" if value is None else re.sub(r"(_x000D_|[\t\r\n])+", " ", str(value))
    return '"' + text.replace('"', '""') + '"' if '"' in text else text


def _sheet_lines(sheet: Any) -> Iterator[str]:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    return ("\t".join(map(_cell_text, row)) for row in sheet.iter_rows(values_only=True))


def _chosen_sheet(sheets: list[Any], table: TableFile) -> Any:
    """The one that is named, or else the only one that lists audio."""
    if table.sheet is not None:
        fitting = [sheet for sheet in sheets if sheet.title == table.sheet]
    else:
        starts = [
            (sheet, "\n".join(itertools.islice(_sheet_lines(sheet), MAX_TITLE_LINES))) for sheet in sheets
        ]
        fitting = [sheet for sheet, start in starts if _NAMES_MEDIA.search(start)]
        fitting = fitting or [sheet for sheet, start in starts if start.strip()] or sheets[:1]
    if len(fitting) != 1:
        raise InputError(
            f"{table.path} has the sheets: {', '.join(sheet.title for sheet in sheets)}. "
            "Choose one with --subset (subset in a source's settings)."
        )
    return fitting[0]


def _workbook_lines(table: TableFile) -> Iterator[str]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(table.path, read_only=True, data_only=True)
        with closing(book):
            yield from _sheet_lines(_chosen_sheet(book.worksheets, table))
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{table.path} does not exist. Check the path.") from None
    except Exception as error:  # A damaged workbook raises the errors of zip, XML and openpyxl.
        raise InputError(
            f"{table.path} cannot be read ({first_line(error)}). Save it again, with no password."
        ) from None


def _lines(table: TableFile) -> Iterator[tuple[int, str]]:
    if table.is_workbook:
        yield from enumerate(_workbook_lines(table), start=1)
        return
    with open_text(table.path, table.encoding) as file:
        for number, line in enumerate(bounded_lines(file, table.path), start=1):
            yield number, line.rstrip("\n").strip("\ufeff\x1a")


def _unquoted(lines: Iterable[str], separator: str) -> list[str] | None:
    """The first row's cells. None if its quotation marks are not CSV's, and so are part of the text."""
    try:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return None


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in _unquoted([line.rstrip(" ")], separator) or line.split(separator)]


def _known_header(lines: list[tuple[int, str]], separator: str | None, columns: Columns) -> Layout | None:
    best, most = None, 0
    for number, line in lines:
        if _NAMES_MEDIA.search(line):
            if best is not None:
                break
            continue  # A row, even if its text is "File."
        signs = re.findall(r'[^\w\s"]| ', line)
        for candidate in separator or list(dict.fromkeys([*_USUAL_SEPARATORS, *signs]))[:12]:
            names = _split(line, candidate)
            roles = [role for role in ROLES if could_be(role, names, columns)]
            is_usual = separator or candidate in _USUAL_SEPARATORS
            has_audio = "audio" in roles or "audio_tokens" in map(str.lower, names)
            # The segments of the recording beside the table need not name it.
            has_audio = has_audio or (bool(is_usual) and {"offset", "end"} <= set(roles))
            # A title can have a column's name among its words.
            if has_audio and (is_usual or (len(roles) > 1 and 2 * len(roles) >= len(names))):
                score = 4 * len(roles) + 2 * (len(names) > 1) + bool(is_usual)
                # Of two lines that are alike, the first is a title.
                if score > most or (score == most and best is not None and number > best.header_line):
                    best, most = Layout(candidate, names, number, is_quoted=line.startswith('"')), score
    return best


def _unknown_header(lines: list[tuple[int, str]], separator: str | None) -> Layout:
    """The header is the line before the first that names a file, if it has as many cells."""
    first = next((index for index, (_, line) in enumerate(lines) if _NAMES_MEDIA.search(line)), None)

    def regularity(candidate: str) -> tuple[bool, bool]:
        counts = {len(_split(line, candidate)) for _, line in lines[first or 0 :]}
        return min(counts) > 1, len(counts) == 1

    separator = separator or max("\t|;,", key=regularity)
    number, line = lines[first or 0]
    cells = _split(line, separator)
    if first and len(names := _split(lines[first - 1][1], separator)) == len(cells) and any(names[1:]):
        return Layout(separator, names, lines[first - 1][0])
    # LJSpeech's rows have an id in place of a file.
    if first is None and separator != "|":
        return Layout(separator, cells, number)
    return Layout(separator, [str(index + 1) for index in range(len(cells))], number - 1, has_header=False)


def find_layout(table: TableFile, separator: str | None, columns: Columns) -> Layout:
    separator = "\t" if table.is_workbook else separator
    filled = ((number, line) for number, line in _lines(table) if re.search(r"\w", line))
    lines = [
        (number, line[:_MAX_HEADER_CHARS]) for number, line in itertools.islice(filled, MAX_TITLE_LINES + 1)
    ]
    if lines and (declared := _DECLARED.match(lines[0][1])):
        separator, lines = separator or declared[1], lines[1:]
    if not lines:
        raise InputError(
            f"{table.path} has no rows. Give a header such as path,text, and a row for each clip."
        )
    return _known_header(lines, separator, columns) or _unknown_header(lines, separator)


def cells_of(
    table: TableFile, layout: Layout, *, has_bare_quotes: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line's number. `has_bare_quotes`: the writer did not quote."""
    rest = itertools.islice(_lines(table), layout.header_line, None)
    ahead: deque[tuple[int, str]] = deque()
    num_used = 0

    def continued(line: str) -> Iterator[str]:
        """A quoted cell can run over lines, but an unclosed quotation mark must not swallow other rows."""
        nonlocal num_used
        yield f"{line.rstrip(' ')}\n"
        size, names_media = 0, _NAMES_MEDIA.search(line)
        # Rows such as LJSpeech's have an id in place of a file. Text seldom holds their separators.
        is_whole = line.count(layout.separator) >= len(layout.names) - 1
        has_id = is_whole and not names_media and layout.separator in "|\t"
        while num_used < MAX_CELL_LINES and size < MAX_TEXT_CHARS:
            if num_used == len(ahead):
                ahead.extend(itertools.islice(rest, 1))
            if num_used == len(ahead):
                return
            following = ahead[num_used][1]
            is_row = following.count(layout.separator) >= len(layout.names) - 1
            if is_row and (has_id or (names_media and _NAMES_MEDIA.search(following))):
                return
            num_used, size = num_used + 1, size + len(following)
            yield f"{following}\n"

    while (item := ahead.popleft() if ahead else next(rest, None)) is not None:
        number, line = item
        cells, num_used = None, 0
        is_bare = has_bare_quotes and not layout.is_quoted and '""' not in line
        if '"' in line and not (is_bare and line.count(layout.separator) == len(layout.names) - 1):
            cells = _unquoted(continued(line), layout.separator)
        if cells is None:
            cells = line.split(layout.separator)
        elif num_used:
            cells = [" ".join(cell.split()) for cell in cells]
            for _ in range(num_used):
                ahead.popleft()
        cells = [cell.strip() for cell in cells]
        # Files that were joined repeat their header.
        if any(cells) and cells != layout.names:
            yield number, cells
