"""CSV, TSV and .xlsx files, with a row for each clip or segment."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from nemo_like.data.cuts import Row
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.columns import (
    TIME_FIELDS,
    Columns,
    could_be,
    in_seconds,
    nested_span,
    notice_unused_start,
    standard_header,
    units_per_second,
    with_vague_span,
)
from nemo_like.data.sources.delimited import WORKBOOK_SUFFIXES, Layout, TableFile, cells_of, find_layout
from nemo_like.data.sources.paths import AUDIO_FOLDERS, exists, find_file, is_media, media_named_like
from nemo_like.data.sources.segments import (
    NUM_ROWS_SAMPLED,
    expanded,
    from_cell,
    inner_segments,
    refuse_unread_times,
)
from nemo_like.data.sources.splits import row_split, split_column
from nemo_like.data.sources.texts import BAD_BYTES, SNIFFED, notice_once
from nemo_like.errors import InputError
from nemo_like.files import is_unicode

_SUFFIXES = (".csv", ".tsv", ".psv", ".tab", *WORKBOOK_SUFFIXES)
_NO_VALUE = ("nan", "na", "n/a", "#n/a", "null", "none")
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")
_DECIMAL_COMMA = re.compile(r"(\d+|\d{1,3}(\.\d{3})+),\d+")
_DECIMAL_POINT = re.compile(r"(\d*|\d{1,3}(,\d{3})+)\.\d+")
_GROUPED = re.compile(r"0|[1-9]\d{0,2}([.,]\d{3})*")
_GROUPING_SPACE = re.compile(r"(?<=\d)[\s'’](?=\d{3})")


def _comma_is_decimal(rows: list[dict[str, str]], layout: Layout) -> bool | None:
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


def _structured(row: Row, time_unit: str | None) -> Iterator[Row]:
    """The row, or its segments, if cells hold JSON: annotation tools export their lists so."""
    parsed = {name: from_cell(cell) if isinstance(cell, str) else cell for name, cell in row.fields.items()}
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


class Table(Source):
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
        self.choose_rows()

    def choose_rows(self) -> None:
        """By the split column, if there is one."""
        with suppress(InputError):  # Reported when the rows are read.
            self.split_column = split_column(self.header(self.tables[0]))
        self.choose_parts(are_folders=False)

    def header(self, path: Path) -> Iterable[str]:
        table = TableFile(path, self.spec.encoding or SNIFFED, self.spec.subset)
        return find_layout(table, self.spec.separator, self.spec.columns).names

    def part_of(self, row: Row, table: Path) -> str:
        return row_split(row.fields, self.split_column)

    def part_names(self) -> Iterator[str]:
        for table in self.tables if self.split_column else ():
            yield from (self.part_of(row, table) for row in self.records_of(table) if row.problem is None)

    def files(self) -> Iterable[Path]:
        return self.tables

    def searched(self) -> Iterable[Path]:
        return [table.parent / name for table in self.tables for name in (".", *AUDIO_FOLDERS)]

    def records(self, shard: int) -> Iterator[Row]:
        return self.in_parts(self.records_of(self.tables[shard]), self.tables[shard])

    def in_parts(self, rows: Iterator[Row], table: Path) -> Iterator[Row]:
        if self.parts is None:
            return rows
        # A broken row may have its split in the wrong cell.
        return (row for row in rows if row.problem is not None or self.reads_part(self.part_of(row, table)))

    def records_of(self, path: Path, *, may_be_empty: bool = False) -> Iterator[Row]:
        """The payload is the folders that its audio may be in."""
        rows = self._rows(path, may_be_empty)
        start = list(itertools.islice(rows, NUM_ROWS_SAMPLED))
        refuse_unread_times(path, (row.fields for row in start), self.spec.columns)
        yield from start
        yield from rows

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
        as_written = [dict(zip(layout.names, cells, strict=False)) for _, cells in start]
        columns = with_vague_span(self.spec.columns, layout.names, as_written)
        if not layout.has_header:
            columns = _numbered_columns(path, start[0][1], columns, self.with_text)
        # The segments of one recording, as ELAN exports them, are named like it.
        has_span = all(could_be(role, layout.names, columns) for role in ("offset", "end"))
        own = media_named_like(path) if has_span and not could_be("audio", layout.names, columns) else None
        names = standard_header(
            path,
            layout.names,
            columns,
            with_text=self.with_text,
            needs_text=self.for_training,
            needs_audio=own is None,
        )
        notice_unused_start(path, names, columns)
        sample = [dict(zip(names, cells, strict=False)) for _, cells in start]
        comma_is_decimal = _comma_is_decimal(sample, layout)
        times = {
            name: _time_reader(name, units_per_second(column, self.spec.time_unit), sample, comma_is_decimal)
            for column, name in zip(layout.names, names, strict=True)
            if name in TIME_FIELDS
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

    def locate(self, record: Row) -> Row:
        row = self.with_audio(record.where, record.fields, folders=record.payload)
        if row.audio_path is None or is_media(Path(row.audio_path)):
            return row
        written = record.fields["audio_filepath"]
        # ELAN names its own file, which is named like the recording.
        if written.lower().endswith(".eaf"):
            written = written[:-4]
        elif exists(row.audio_path):
            return row
        # LJSpeech and early Common Voice leave the suffix out.
        guesses = (
            find_file(written + suffix, record.payload) for suffix in (".wav", ".mp3", ".flac", ".mp4")
        )
        found = next(filter(exists, guesses), None)
        return row if found is None else self.with_audio(record.where, record.fields, found)
