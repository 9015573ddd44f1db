"""CSV, TSV and .xlsx files as people save them, with a row for each clip or segment.

`Table` makes rows of the cells. Below it, `find_layout` finds the separator and the header, and `cells_of`
reads the cells.
"""

import csv
import datetime
import itertools
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nemo_like.audio.io import MEDIA_SUFFIXES
from nemo_like.data.cuts import Row, file_of
from nemo_like.data.sources.base import BAD_BYTES, SNIFFED, Source, row_split, split_column
from nemo_like.data.sources.columns import (
    ROLES,
    TIME_FIELDS,
    Columns,
    could_be,
    in_seconds,
    nested_span,
    standard_header,
    time_units,
    with_vague_span,
)
from nemo_like.data.sources.paths import AUDIO_FOLDERS, exists, find_file, is_media, media_named_like
from nemo_like.data.sources.segments import (
    NUM_ROWS_SAMPLED,
    expanded,
    inner_segments,
    parse_cell,
    with_times_checked,
)
from nemo_like.errors import InputError, first_line
from nemo_like.files import MAX_TEXT_CHARS, bounded_lines, is_unicode, open_text
from nemo_like.logging import notice_once

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_SUFFIXES = (".csv", ".tsv", ".psv", ".tab", *_WORKBOOK_SUFFIXES)
_GUESSED_SUFFIXES = (".wav", ".mp3", ".flac", ".mp4")
_NO_VALUE = ("nan", "na", "n/a", "#n/a", "null", "none")
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")
_DECIMAL_COMMA = re.compile(r"(\d+|\d{1,3}(\.\d{3})+),\d+")
_DECIMAL_POINT = re.compile(r"(\d*|\d{1,3}(,\d{3})+)\.\d+")
_GROUPED = re.compile(r"0|[1-9]\d{0,2}([.,]\d{3})*")
_GROUPING_SPACE = re.compile(r"(?<=\d)[\s'’](?=\d{3})")
_MAX_TITLE_LINES = 50
_MAX_CELL_LINES = 1_000
_MAX_HEADER_CHARS = 20_000
_USUAL_SEPARATORS = "\t,;|"
_NAMES_MEDIA = re.compile(rf"\w({'|'.join(map(re.escape, sorted(MEDIA_SUFFIXES)))})(?![\w.])", re.IGNORECASE)
_DECLARED = re.compile(r'"?sep=(.)"?', re.IGNORECASE)

csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_CHARS))


@dataclass(frozen=True)
class TableFile:
    """The file of a table, and how to open it."""

    path: Path
    encoding: str | None = None
    sheet: str | None = None

    @property
    def is_workbook(self) -> bool:
        return self.path.suffix.lower() in _WORKBOOK_SUFFIXES


@dataclass(frozen=True)
class _TableLayout:
    """How a table's file is laid out: its separator and its header."""

    separator: str
    # With no header, the columns are named by number from 1.
    names: list[str]
    # The number of the header's line, or of the last line before the rows.
    header_line: int
    has_header: bool = True
    is_quoted: bool = False


class Table(Source):
    """A CSV, TSV or .xlsx file. Its subclasses read folders of such files, which `tables` lists."""

    @classmethod
    def detects(cls, path: Path) -> bool:
        if path.is_dir():
            return False
        if Path(path.name.lower().removesuffix(".gz")).suffix in _SUFFIXES:
            return True
        # Excel saves tab-separated text as .txt.
        with suppress(InputError):
            if path.suffix.lower() == ".txt":
                names = find_layout(TableFile(path, SNIFFED), "\t", {}).names
                return len(names) > 1 and bool(could_be("audio", names, {}))
        return False

    def prepare(self) -> None:
        self.tables = [self.path]
        self.choose_by_column()

    def choose_by_column(self) -> None:
        """Chooses the rows by the split column, if there is one."""
        with suppress(InputError):  # Reported when the rows are read.
            self.split_column = split_column(self.header(self.tables[0]))
        self.choose_among_rows(are_folders=False)

    def header(self, path: Path) -> Iterable[str]:
        table = TableFile(path, self.spec.encoding or SNIFFED, self.spec.subset)
        return find_layout(table, self.spec.separator, self.spec.columns).names

    def split_of(self, row: Row, table: Path) -> str:
        return row_split(row.fields, self.split_column)

    def row_splits(self) -> Iterator[str]:
        for table in self.tables if self.split_column else ():
            yield from (self.split_of(row, table) for row in self.records_of(table) if row.problem is None)

    def files(self) -> Iterable[Path]:
        return self.tables

    def searched(self) -> Iterable[Path]:
        return [table.parent / name for table in self.tables for name in (".", *AUDIO_FOLDERS)]

    def records(self, shard: int) -> Iterator[Row]:
        return self.kept(self.records_of(self.tables[shard]), self.tables[shard])

    def kept(self, rows: Iterator[Row], table: Path) -> Iterator[Row]:
        """The rows of the splits that are read."""
        if self.kept_splits is None:
            return rows
        # A broken row may have its split in the wrong cell.
        return (row for row in rows if row.problem is not None or self.keeps(self.split_of(row, table)))

    def records_of(self, path: Path, *, may_be_empty: bool = False) -> Iterator[Row]:
        """The rows of one table, of every split. The payload is the folders that its audio may be in."""
        return with_times_checked(path, self._rows(path, may_be_empty), self.spec.columns)

    def _standard_names(
        self, path: Path, layout: _TableLayout, start: list[list[str]]
    ) -> tuple[list[str], Path | None]:
        """The columns' standard names, and the recording beside the table if its rows name none."""
        as_written = [dict(zip(layout.names, cells, strict=False)) for cells in start]
        columns = with_vague_span(self.spec.columns, layout.names, as_written)
        if not layout.has_header:
            columns = _numbered_columns(path, start[0], columns, self.with_text)
        # The segments of one recording, as ELAN exports them, are named like it.
        has_span = all(could_be(role, layout.names, columns) for role in ("offset", "end"))
        own = media_named_like(path) if has_span and not could_be("audio", layout.names, columns) else None
        names = standard_header(
            path,
            layout.names,
            columns,
            with_text=self.with_text,
            needs_text=self.needs_text,
            needs_audio=own is None,
        )
        return names, own

    def _rows(self, path: Path, may_be_empty: bool) -> Iterator[Row]:
        table = TableFile(path, self.spec.encoding, self.spec.subset)
        layout = find_layout(table, self.spec.separator, self.spec.columns)
        # Common Voice writes quotation marks as they are in the sentence.
        is_bare = layout.separator == "\t" and "client_id" in map(str.lower, layout.names)
        rows = cells_of(table, layout, has_bare_quotes=is_bare)
        start = list(itertools.islice(rows, NUM_ROWS_SAMPLED))
        if not start and may_be_empty:
            return
        if not start:
            raise InputError(f"{path} has no rows below its header. Add a row for each clip.")
        names, own = self._standard_names(path, layout, [cells for _, cells in start])
        sample = [dict(zip(names, cells, strict=False)) for _, cells in start]
        comma_is_decimal = _comma_is_decimal(sample, layout)
        times = {
            name: _time_reader(name, per_second, sample, comma_is_decimal)
            for name, per_second in time_units(layout.names, names, self.spec.time_unit).items()
        }
        folder = path.absolute().parent
        folders = [folder, *(folder / name for name in AUDIO_FOLDERS if (folder / name).is_dir())]
        if is_bare:
            folders.sort(key=lambda folder: folder.name != "clips")
        width = max(index + 1 for index, name in enumerate(names) if name)
        for number, cells in itertools.chain(start, rows):
            where = f"{path} row {number}"
            if not is_unicode(joined := "".join(cells)):
                yield Row(where, problem=BAD_BYTES)
                continue
            # A spreadsheet cannot tell an empty transcript from none, and none is far likelier.
            fields: dict[str, Any] = {
                name: cell for name, cell in zip(names, cells, strict=False) if name and cell
            }
            if any(cells[width:]):
                problem = (
                    f"it has {len(cells)} cells, and the header has {width}. "
                    f'Put any cell that holds a {layout.separator!r} between " marks.'
                )
                yield Row(where, fields, problem=problem)
                continue
            fields |= {name: read(fields[name]) for name, read in times.items() if name in fields}
            if "offset" in times and "ends_at" in fields:
                fields.setdefault("offset", None)  # An empty start is a mistake, and not 0.
            row = Row(
                where, fields if own is None else {"audio_filepath": own.name} | fields, payload=folders
            )
            if "{" in joined or "[" in joined:
                yield from _structured(row, self.spec.time_unit)
            else:
                yield row

    def fields_of(self, record: Row) -> dict[str, Any]:
        return record.fields

    def make_row(self, record: Row) -> Row:
        audio = self.find_audio(record.fields, record.payload)
        if audio is not None and not is_media(path := Path(file_of(audio))):
            written = record.fields["audio_filepath"]
            # ELAN names its own file, which is named like the recording. LJSpeech leaves the suffix out.
            if (is_elan := written.lower().endswith(".eaf")) or not exists(path):
                stem = written[:-4] if is_elan else written
                guesses = (find_file(stem + suffix, record.payload) for suffix in _GUESSED_SUFFIXES)
                audio = next(filter(exists, guesses), audio)
        return self.row_from(record.where, record.fields, audio)


def _numbered_columns(path: Path, first: list[str], chosen: Columns, with_text: bool) -> Columns:
    """With no header, the audio is the cell that names a file, and the text is the only other with words."""
    cells = {str(index + 1): cell for index, cell in enumerate(first)}
    audio = next((name for name, cell in cells.items() if is_media(Path(cell))), "1")
    texts = [
        name
        for name, cell in cells.items()
        if name != audio and (len(cells) == 2 or re.search(r"[^\W\d]", cell))
    ]
    if len(texts) > 1 and with_text and "text" not in chosen:
        raise InputError(
            f"{path} has no header, and the columns {' and '.join(texts)} could each be the text. "
            f"Add a header, or choose with --columns text={texts[-1]} (columns in a source's settings)."
        )
    if "offset" not in chosen and sum(bool(re.fullmatch(r"[\d:.,]+", cell)) for cell in first) > 1:
        notice_once(
            f"{path} has no header, so each row is its whole file. If rows are segments, give the numbers "
            "of their columns with --columns offset=N,end=N."
        )
    return {"audio": audio, "text": texts[0] if len(texts) == 1 else None, **chosen}


def _structured(row: Row, time_unit: str | None) -> Iterator[Row]:
    """The row, or its segments, if cells hold JSON: annotation tools export their lists so."""
    parsed = {name: parse_cell(cell) if isinstance(cell, str) else cell for name, cell in row.fields.items()}
    if isinstance(audio := parsed.get("audio_filepath"), dict):
        row.fields.update(nested_span(audio, time_unit), audio_filepath=audio.get("path", audio))
    elif segments := inner_segments(parsed):
        yield from expanded(row, segments)
        return
    if isinstance(text := parsed.get("text"), list) and len(text) == 1 and isinstance(text[0], str):
        row.fields["text"] = text[0]
    elif isinstance(text, list | dict):
        problem = (
            "its text is JSON, and no cell has a start and an end for each of its parts. "
            "Write the transcript as plain text, with a row for each segment."
        )
        row = Row(row.where, row.fields, problem=problem)
    yield row


def _time_reader(
    name: str, per_second: float, rows: list[dict[str, str]], comma_is_decimal: bool | None
) -> Callable[[str], Any]:
    """Turns the cells of one column into seconds."""
    if per_second == 1:
        return partial(_as_seconds, comma_is_decimal=comma_is_decimal)
    cells = [row[name] for row in rows if row.get(name)]
    # Nobody times speech to a thousandth of a millisecond, so 3,275 and 3.275 are both thousands.
    is_grouped = per_second >= 1000 and all(map(_GROUPED.fullmatch, cells))

    def read(cell: str) -> Any:
        plain = re.sub("[.,]", "", cell) if is_grouped and _GROUPED.fullmatch(cell) else cell
        return in_seconds(_as_seconds(plain, comma_is_decimal), per_second)

    return read


def _comma_is_decimal(rows: list[dict[str, str]], layout: _TableLayout) -> bool | None:
    """What 1,500 means, going by the table's other times. None if nothing tells."""
    times = [row[name] for row in rows for name in TIME_FIELDS if row.get(name)]
    clear = [time for time in times if not _AMBIGUOUS_COMMA.fullmatch(time)]
    if any(map(_DECIMAL_COMMA.fullmatch, clear)):
        return True
    if any(map(_DECIMAL_POINT.fullmatch, clear)):
        return False
    # Spreadsheets save with semicolons where the comma is decimal, and clips do not last 1,000 s.
    return True if layout.separator == ";" or not any(row.get("offset") for row in rows) else None


def _as_seconds(cell: str, comma_is_decimal: bool | None) -> float | str | None:
    """What is not clearly a number is left for the row's reader to explain."""
    if cell.lower() in _NO_VALUE:
        return None
    number = _GROUPING_SPACE.sub("", cell)
    if _AMBIGUOUS_COMMA.fullmatch(number):
        return (
            cell if comma_is_decimal is None else float(number.replace(",", "." if comma_is_decimal else ""))
        )
    if _DECIMAL_COMMA.fullmatch(number):
        return float(number.replace(".", "").replace(",", "."))
    if _DECIMAL_POINT.fullmatch(number) or re.fullmatch("[0-9]+", number):
        return float(number.replace(",", ""))
    return cell


def find_layout(table: TableFile, separator: str | None, columns: Columns) -> _TableLayout:
    """Finds the separator and the header, which may lie below a title, from the first lines."""
    separator = "\t" if table.is_workbook else separator
    filled = ((number, line) for number, line in _numbered_lines(table) if re.search(r"\w", line))
    lines = [
        (number, line[:_MAX_HEADER_CHARS]) for number, line in itertools.islice(filled, _MAX_TITLE_LINES + 1)
    ]
    if lines and (declared := _DECLARED.match(lines[0][1])):
        separator, lines = separator or declared[1], lines[1:]
    if not lines:
        raise InputError(
            f"{table.path} has no rows. Give a header such as path,text, and a row for each clip."
        )
    return _known_header(lines, separator, columns) or _unknown_header(lines, separator)


def _known_header(
    lines: list[tuple[int, str]], separator: str | None, columns: Columns
) -> _TableLayout | None:
    """The line that best names the usual columns, if any does."""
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
                    best, most = _TableLayout(candidate, names, number, is_quoted=line.startswith('"')), score
    return best


def _unknown_header(lines: list[tuple[int, str]], separator: str | None) -> _TableLayout:
    """The header is the line before the first that names a file, if it has as many cells."""
    first = next((index for index, (_, line) in enumerate(lines) if _NAMES_MEDIA.search(line)), None)

    def regularity(candidate: str) -> tuple[bool, bool]:
        counts = {len(_split(line, candidate)) for _, line in lines[first or 0 :]}
        return min(counts) > 1, len(counts) == 1

    separator = separator or max("\t|;,", key=regularity)
    number, line = lines[first or 0]
    cells = _split(line, separator)
    if first and len(names := _split(lines[first - 1][1], separator)) == len(cells) and any(names[1:]):
        return _TableLayout(separator, names, lines[first - 1][0])
    # LJSpeech's rows have an id in place of a file.
    if first is None and separator != "|":
        return _TableLayout(separator, cells, number)
    return _TableLayout(
        separator, [str(index + 1) for index in range(len(cells))], number - 1, has_header=False
    )


def cells_of(
    table: TableFile, layout: _TableLayout, *, has_bare_quotes: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line's number. `has_bare_quotes`: the writer did not quote."""
    rest = itertools.islice(_numbered_lines(table), layout.header_line, None)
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
        while num_used < _MAX_CELL_LINES and size < MAX_TEXT_CHARS:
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


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in _unquoted([line.rstrip(" ")], separator) or line.split(separator)]


def _unquoted(lines: Iterable[str], separator: str) -> list[str] | None:
    """The first row's cells. None if its quotation marks are not CSV's, and so are part of the text."""
    try:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return None


def _numbered_lines(table: TableFile) -> Iterator[tuple[int, str]]:
    if table.is_workbook:
        yield from enumerate(_workbook_lines(table), start=1)
        return
    with open_text(table.path, table.encoding) as file:
        for number, line in enumerate(bounded_lines(file, table.path), start=1):
            yield number, line.rstrip("\n").strip("\ufeff\x1a")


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


def _chosen_sheet(sheets: list[Any], table: TableFile) -> Any:
    """The one that is named, or else the only one that lists audio."""
    if table.sheet is not None:
        fitting = [sheet for sheet in sheets if sheet.title == table.sheet]
    else:
        starts = [
            (sheet, "\n".join(itertools.islice(_sheet_lines(sheet), _MAX_TITLE_LINES))) for sheet in sheets
        ]
        fitting = [sheet for sheet, start in starts if _NAMES_MEDIA.search(start)]
        fitting = fitting or [sheet for sheet, start in starts if start.strip()] or sheets[:1]
    if len(fitting) != 1:
        raise InputError(
            f"{table.path} has the sheets: {', '.join(sheet.title for sheet in sheets)}. "
            "Choose one with --subset (subset in a source's settings)."
        )
    return fitting[0]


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
