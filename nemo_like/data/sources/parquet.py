"""Local Parquet: one file, a pattern, or a folder as the Hugging Face Hub lays one out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nemo_like.data.cuts import Row
from nemo_like.data.sources.arrow_rows import ROWS_AT_ONCE, arrow_records, hub_package
from nemo_like.data.sources.base import Source
from nemo_like.data.sources.paths import expand, is_media, natural_order, walk
from nemo_like.data.sources.splits import folder_split, is_split_name, row_split, split_column
from nemo_like.errors import InputError, first_line

# Up to this size, training copies the audio into its cache, and can then shuffle it freely.
MAX_INDEXED_BYTES = 2 * 10**9
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*|[-_]\d{4,}$")


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _place(path: Path, root: Path) -> tuple[str, str]:
    """The subset and split of data/train-00000-of-00002.parquet, de/test/0000.parquet and the like."""
    folders, stem = path.relative_to(root).parts[:-1], _SHARD_NUMBER.sub("", path.stem)
    if is_split_name(stem) or "-of-" in path.stem:
        return "/".join(name for name in folders if name not in ("data", stem)), stem
    # The Hub converts only the start of a large split, and names its folder so.
    if folders and is_split_name(split := folders[-1].removeprefix("partial-")):
        return "/".join(name for name in folders[:-1] if name != "data"), split
    return "", ""


class Parquet(Source):
    @classmethod
    def detects(cls, path: Path) -> bool:
        if not path.is_dir():
            return _is_parquet(path)
        found = False
        for file in walk(path):
            if is_media(file):
                return False
            found = found or _is_parquet(file)
        return found

    def prepare(self) -> None:
        hub_package("pyarrow.parquet", self.path)
        self._by_split: dict[str, list[Path]] = {}
        self._paths = self._chosen_files() if self.path.is_dir() else expand(self.path, must_exist=True)
        self._choose_rows()
        self.num_shards = len(self._paths)
        self.is_sequential = sum(path.stat().st_size for path in self._paths) > MAX_INDEXED_BYTES
        self.folders = list(dict.fromkeys([self._paths[0].absolute().parent, *self.folders]))

    def _chosen_files(self) -> list[Path]:
        subsets: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in sorted(filter(_is_parquet, walk(self.path)), key=natural_order):
            subset, split = _place(path, self.path)
            subsets[subset or "default"][split or "unnamed"].append(path)
        subset = self.spec.subset or (next(iter(subsets)) if len(subsets) == 1 else "")
        if subset not in subsets:
            raise InputError(
                f"{self.path} has the subsets: {', '.join(subsets) or 'none'}. "
                "Choose one with --subset (subset in a source's settings)."
            )
        self._by_split = dict(subsets[subset])
        if list(self._by_split) == ["unnamed"]:
            return self._by_split.pop("unnamed")
        if len(self._by_split) == 1 and self._has_own_splits(paths := next(iter(self._by_split.values()))):
            self._by_split = {}
            return paths
        return [path for split in self.chosen_splits() for path in self._by_split[split]]

    def _column(self, paths: list[Path]) -> Iterator[str]:
        """Each row's split, if a column has it."""
        for path in paths:
            with self._opened(path) as file:
                if (column := split_column(file.schema_arrow.names)) is None:
                    return
                for batch in file.iter_batches(columns=[column], use_threads=False):
                    yield from (row_split(fields, column) for fields in batch.to_pylist())

    def _has_own_splits(self, paths: list[Path]) -> bool:
        """A set that was saved whole is all "train" by its file names, and a column may say otherwise."""
        with suppress(InputError):  # Reported when the shard is read.
            return len(set(filter(is_split_name, self._column(paths)))) > 1
        return False

    def _folder_split(self, path: Path) -> str:
        return folder_split(path.relative_to(self.path)) if self.path.is_dir() else ""

    def _choose_rows(self) -> None:
        if self.has_splits_apart:
            return
        self._listed = self._paths
        if any(map(self._folder_split, self._listed)):
            self.choose_parts(are_folders=True)
            self._paths = [
                path for path in self._listed if self.reads_part(self._folder_split(path))
            ] or self._listed
            return
        with suppress(InputError), self._opened(self._paths[0]) as file:  # Reported when it is read.
            self.split_column = split_column(file.schema_arrow.names)
        self.choose_parts(are_folders=False)

    def part_names(self) -> Iterable[str]:
        return self._column(self._listed) if self.split_column else map(self._folder_split, self._listed)

    def splits(self) -> list[str]:
        return list(self._by_split) or super().splits()

    def files(self) -> Iterable[Path]:
        return self._paths

    def searched(self) -> Iterable[Path]:
        return self.folders

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        parquet, arrow = hub_package("pyarrow.parquet", path), hub_package("pyarrow", path)
        try:
            # Buffered, since a row group of audio can be gigabytes.
            with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (arrow.ArrowException, OSError) as error:
            raise InputError(
                f"The shard {path} is damaged ({first_line(error)}). Copy or write it again.",
                kind="unreadable_audio",
            ) from None

    def _batches(self, path: Path) -> Iterator[Any]:
        with self._opened(path) as file:
            if not file.metadata.num_rows and self.num_shards == 1:
                raise InputError(f"{path} has no rows. Give a file that has some.")
            yield from file.iter_batches(ROWS_AT_ONCE, use_threads=False)

    def records(self, shard: int) -> Iterator[Row]:
        rows = arrow_records(self, self._batches(self._paths[shard]), str(self._paths[shard]))
        if self.split_column is None:
            return rows
        return (row for row in rows if self.reads_part(row_split(row.fields, self.split_column)))

    def locate(self, record: Row) -> Row:
        return self.with_audio(record.where, record.fields, record.payload)
