"""CSV and TSV files, with a row for each clip."""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_like.data.rows import Row
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.columns import Columns, could_be, standard_header
from nemo_like.data.sources.delimited import Layout, cells_of, find_layout
from nemo_like.data.sources.paths import exists, is_media
from nemo_like.data.sources.texts import BAD_BYTES, SNIFFED, notice_once
from nemo_like.errors import InputError
from nemo_like.files import is_unicode

_SUFFIXES = (".csv", ".tsv", ".psv", ".tab")
# Common Voice and LJSpeech name their files without these folders.
_AUDIO_FOLDERS = ("clips", "wavs", "audio")
_TIMES = ("duration", "offset", "ends_at")
_NO_VALUE = ("nan", "na", "n/a", "#n/a", "null", "none")
_NUM_ROWS_SAMPLED = 500
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")
_DECIMAL_COMMA = re.compile(r"(\d+|\d{1,3}(\.\d{3})+),\d+")
_DECIMAL_POINT = re.compile(r"(\d*|\d{1,3}(,\d{3})+)\.\d+")
_GROUPING_SPACE = re.compile(r"(?<=\d)[\s'’](?=\d{3})")


def _comma_is_decimal(rows: list[dict[str, Any]], layout: Layout) -> bool | None:
    """What 1,500 means, going by the table's other times. None if nothing tells."""
    times = [row[name] for row in rows for name in _TIMES if row.get(name)]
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
                names = find_layout(path, SNIFFED, "\t", {}).names
                return len(names) > 1 and bool(could_be("audio", names, {}))
        return False

    def prepare(self) -> None:
        self.tables = [self.path]

    def files(self) -> Iterable[Path]:
        return self.tables

    def records(self, shard: int) -> Iterator[Row]:
        return self.records_of(self.tables[shard])

    def records_of(self, path: Path, *, may_be_empty: bool = False) -> Iterator[Row]:
        """The payload is the folders that its audio may be in."""
        encoding = self.spec.encoding
        layout = find_layout(path, encoding, self.spec.separator, self.spec.columns)
        # Common Voice writes quotation marks as they are in the sentence.
        is_bare = layout.separator == "\t" and "client_id" in map(str.lower, layout.names)
        rows = cells_of(path, encoding, layout, has_bare_quotes=is_bare)
        start = list(itertools.islice(rows, _NUM_ROWS_SAMPLED))
        if not start and may_be_empty:
            return
        if not start:
            raise InputError(f"{path} has no rows below its header. Add a row for each clip.")
        columns: Columns = self.spec.columns
        if not layout.has_header:
            columns = _numbered_columns(path, start[0][1], columns, self.with_text)
        names = standard_header(
            path, layout.names, columns, with_text=self.with_text, needs_text=self.for_training
        )
        comma_is_decimal = _comma_is_decimal(
            [dict(zip(names, cells, strict=False)) for _, cells in start], layout
        )
        folder = path.absolute().parent
        folders = [folder, *(folder / name for name in _AUDIO_FOLDERS if (folder / name).is_dir())]
        if is_bare:
            folders.sort(key=lambda folder: folder.name != "clips")
        width = max(index + 1 for index, name in enumerate(names) if name)
        for number, cells in itertools.chain(start, rows):
            where = f"{path} row {number}"
            if not is_unicode("".join(cells)):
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
            fields |= {name: _as_seconds(fields[name], comma_is_decimal) for name in _TIMES if name in fields}
            yield Row(where, fields, payload=folders)

    def locate(self, record: Row) -> Row:
        row = self.with_audio(record.where, record.fields, folders=record.payload)
        if row.audio_path is None or is_media(Path(row.audio_path)) or exists(row.audio_path):
            return row
        # LJSpeech and early Common Voice leave the suffix out.
        written = record.fields["audio_filepath"]
        guesses = (
            folder / f"{written}{suffix}" for folder in record.payload for suffix in (".wav", ".mp3", ".flac")
        )
        found = next(filter(exists, guesses), None)
        return row if found is None else self.with_audio(record.where, record.fields, str(found))
