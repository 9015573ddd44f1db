"""A folder of audio that a metadata.csv lists, or one such folder for each split."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from nemo_like.data.cuts import Row
from nemo_like.data.sources.columns import could_be
from nemo_like.data.sources.delimited import TableFile, cells_of, find_layout
from nemo_like.data.sources.json_rows import first_fields
from nemo_like.data.sources.manifest import kept_rows
from nemo_like.data.sources.paths import is_media, named, parts_of, walk
from nemo_like.data.sources.splits import folder_split, is_split_name
from nemo_like.data.sources.tables import Table
from nemo_like.data.sources.texts import SNIFFED, notice_once
from nemo_like.errors import InputError

_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.xlsx")


def _is_about_audio(path: Path) -> bool:
    if path.suffix.lower() == ".jsonl":
        return bool(could_be("audio", first_fields(path), {}))
    try:
        layout = find_layout(TableFile(path, SNIFFED), None, {})
        cells = next((cells for _, cells in cells_of(TableFile(path, SNIFFED), layout)), [])
    except InputError:
        return True  # So that the fault is reported.
    has_media = any(is_media(Path(cell)) for cell in cells)
    return has_media or not layout.has_header or bool(could_be("audio", layout.names, {}))


def _metadata_files(folder: Path) -> list[Path]:
    """The folder's own, or else those of its subfolders."""
    if (own := named(folder, *_METADATA)) is not None:
        return [own]
    parts = parts_of(folder, lambda subfolder: named(subfolder, *_METADATA))
    return [path for part in parts if (path := named(part, *_METADATA))]


class MetadataFolder(Table):
    @classmethod
    def detects(cls, path: Path) -> bool:
        if not path.is_dir() or not (tables := _metadata_files(path)) or not _is_about_audio(tables[0]):
            return False
        first = next(filter(is_media, walk(path)), None)
        if has_own_text := first is not None and first.with_suffix(".txt").is_file():
            notice_once(f"{path}: reading the files beside its audio. To read {tables[0]}, give that file.")
        return not has_own_text

    def prepare(self) -> None:
        self.tables = _metadata_files(self.path)
        if not self.tables:
            raise InputError(f"{self.path} has no metadata.csv. Add one, or leave kind out.")
        by_split = {path.parent.name: path for path in self.tables if path.parent != self.path}
        self._splits = sorted(by_split) if all(map(is_split_name, by_split)) else []
        if self._splits:
            self.tables = [by_split[split] for split in self.chosen_splits()]
        else:
            self._has_split_folders = any(
                is_split_name(path.name) for pattern in ("*/", "*/*/") for path in self.path.glob(pattern)
            )
            self.choose_rows()
        self.num_shards = len(self.tables)

    def choose_parts(self, *, are_folders: bool) -> None:
        super().choose_parts(are_folders=self.split_column is None)

    def splits(self) -> list[str]:
        return self._splits or super().splits()

    def header(self, path: Path) -> Iterable[str]:
        return first_fields(path) if path.suffix.lower() == ".jsonl" else super().header(path)

    def part_of(self, row: Row, table: Path) -> str:
        if self.split_column is not None:
            return super().part_of(row, table)
        audio = table.absolute().parent / str(row.fields.get("audio_filepath")).replace("\\", "/")
        root = self.path.absolute()
        return folder_split(audio.relative_to(root)) if audio.is_relative_to(root) else ""

    def part_names(self) -> Iterator[str]:
        for table in self.tables if self.split_column or self._has_split_folders else ():
            yield from (self.part_of(row, table) for row in self.records_of(table) if row.problem is None)

    def records(self, shard: int) -> Iterator[Row]:
        return self.in_parts(self._counted(self.tables[shard]), self.tables[shard])

    def _counted(self, table: Path) -> Iterator[Row]:
        num_rows = 0
        for row in self.records_of(table):
            num_rows += 1
            yield row
        if (num_files := sum(map(is_media, walk(table.parent)))) > num_rows:
            notice_once(
                f"{table} lists only {num_rows:,} of the {num_files:,} audio files in its folder. "
                "To read them all, pass --kind media (kind in a source's settings)."
            )

    def _rows(self, path: Path, may_be_empty: bool) -> Iterator[Row]:
        if path.suffix.lower() != ".jsonl":
            yield from super()._rows(path, may_be_empty)
            return
        for row in kept_rows(path, self.spec.encoding):
            try:
                fields = row.fields if row.problem else self.standard(row.fields)
            except InputError as error:
                raise InputError(f"{row.where}: {error}") from None
            yield Row(row.where, fields, problem=row.problem, payload=[path.absolute().parent])
