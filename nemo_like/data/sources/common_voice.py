"""Common Voice releases, and which of their clips can be trained on without flattering a test."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from nemo_like.data.cuts import Row
from nemo_like.data.overlap import hashed, sentence_hash
from nemo_like.data.sources.base import ALL
from nemo_like.data.sources.paths import file_named, member_folders
from nemo_like.data.sources.table import Table
from nemo_like.errors import InputError
from nemo_like.files import open_bytes
from nemo_like.logging import counted, notice_once

_SPLITS = ("train", "dev", "test", "validated", "other", "invalidated")


class CommonVoice(Table):
    """A release folder of scripted or spontaneous speech. One of its TSV files alone is a `Table`."""

    @classmethod
    def detects(cls, path: Path) -> bool:
        return path.is_dir() and bool(_releases(path))

    def prepare(self) -> None:
        found = _releases(self.path)
        chosen = [folder for folder in found if self.spec.subset in (None, folder.name)]
        if len(chosen) != 1:
            names = ", ".join(folder.name for folder in found) or "none"
            raise InputError(
                f"{self.path} holds Common Voice in these languages: {names}. Give one's folder."
            )
        self._by_split = _tables(chosen[0])
        self._held_out: list[Path] = []
        if (table := _spontaneous(chosen[0])) is not None:
            self.tables, self._by_split = [table], {}
            self.choose_by_column()
            return
        self.has_splits_apart = True
        validated = self._by_split.get("validated")
        is_divided = bool(self._by_split.keys() & {"train", "dev", "test"})
        if validated is not None and self.spec.split == ALL:
            self.tables = [validated]
        elif validated is not None and self.spec.split is None and (self.for_training or not is_divided):
            # train.tsv has each sentence only once, which often leaves out most of the audio.
            self.tables = [validated]
            self._held_out = [path for split, path in self._by_split.items() if split in ("dev", "test")]
            if self.purpose in ("validation", "testing"):
                notice_once(f"{self.path} has no dev.tsv or test.tsv, so all of validated.tsv is read.")
        else:
            splits = self.choose_among_files()
            self.tables = [
                self._by_split[split] for split in splits if split != "invalidated" or len(splits) == 1
            ]
        self.num_shards = len(self.tables)
        if self.for_training and self.spec.split is None:
            self._notice_other()

    def _notice_other(self) -> None:
        other, used = self._by_split.get("other"), self.tables[0]
        # The sizes spare counting the rows of a large language.
        if other is None or 2 * other.stat().st_size < used.stat().st_size:
            return
        if (num_other := _num_rows(other)) > (num_used := _num_rows(used)):
            notice_once(
                f"{self.path}: most clips are not used. {used.name} has {num_used:,}, and other.tsv has "
                f"{num_other:,} that too few people have yet voted on. To train on those as well, add the "
                "folder as a second source with split: other."
            )

    def splits(self) -> list[str]:
        return list(self._by_split) or super().splits()

    def files(self) -> Iterable[Path]:
        return [*self.tables, *self._held_out]

    def records(self, shard: int) -> Iterator[Row]:
        return self._not_held_out() if self._held_out else super().records(shard)

    def _not_held_out(self) -> Iterator[Row]:
        held: set[int] = set()
        for path in self._held_out:
            # A small language's dev.tsv can be just a header.
            for row in self.records_of(path, may_be_empty=True):
                held |= _keys(row)
        num_kept = num_left_out = 0
        for row in self.records_of(self.tables[0]):
            if held & _keys(row):
                num_left_out += 1
            else:
                num_kept += 1
                yield row
        if not num_kept:
            raise InputError(
                f"Every validated clip in {self.path} shares its speaker or sentence with dev or test. "
                "Choose a split, such as train."
            )
        if num_left_out:
            notice_once(
                f"{self.path}: reading {counted(num_kept, 'validated clip')}, without the {num_left_out:,} "
                "that share a speaker or a sentence with dev.tsv or test.tsv."
            )


def _tables(folder: Path) -> dict[str, Path]:
    return {split: path for split in _SPLITS if (path := file_named(folder, f"{split}.tsv")) is not None}


def _spontaneous(folder: Path) -> Path | None:
    """Spontaneous Speech has one table, with a split column."""
    return min(folder.glob("ss-corpus-*.tsv"), default=None)


def _num_rows(path: Path) -> int:
    with open_bytes(path) as lines:
        return sum(1 for line in lines if line.strip()) - 1


def _is_release(folder: Path) -> bool:
    if _spontaneous(folder) is not None:
        return True
    return "validated" in (tables := _tables(folder)) or (bool(tables) and (folder / "clips").is_dir())


def _releases(folder: Path) -> list[Path]:
    """An archive unpacks to a folder that holds one for each language."""
    return [folder] if _is_release(folder) else member_folders(folder, _is_release)


def _keys(row: Row) -> set[int]:
    """Hashes of what the row must not share with a held-out row: its speaker, clip and sentence."""
    speaker, clip = row.fields.get("speaker"), row.fields.get("audio_filepath")
    names = (speaker and f"speaker {speaker}", clip and f"clip {clip}")
    return {*(hashed(name) for name in names if name), sentence_hash(row.fields.get("text", ""))} - {0}
