"""What every kind of source is: a cheap listing of rows, and the costly step that gives each a cut."""

import dataclasses
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from lhotse import CutSet

from nemo_like.data.codec_rows import has_tokens, token_recording
from nemo_like.data.cuts import WHERE_FIELD, Row, file_of, with_fields
from nemo_like.data.sources.columns import fold_names, standard_fields
from nemo_like.data.sources.paths import contents, exists, find_file, stamps, walk
from nemo_like.data.sources.probing import recording_of
from nemo_like.data.sources.slots import with_slots
from nemo_like.data.sources.spec import SourceSpec
from nemo_like.data.sources.splits import ALL, choose_parts, choose_split
from nemo_like.data.sources.utterances import utterance
from nemo_like.errors import InputError


class Source:
    """Subclass it with `detects` and `rows`, and name it with `register_source`."""

    # Whether its audio can be reached only by reading a shard from its start.
    is_sequential = False
    num_shards = 1
    # Whether each split has files of its own. If not, folders or a column may divide one listing.
    has_splits_apart = False
    # Of a listing that is divided, the parts that are read. None is all of it.
    parts: set[str] | None = None
    split_column: str | None = None

    def __init__(
        self, spec: SourceSpec, *, with_text: bool, for_training: bool = False, for_validation: bool = False
    ) -> None:
        self.spec, self.with_text = spec, with_text
        self.for_training, self.for_validation = for_training, for_validation
        self.path = Path("" if isinstance(spec.path, CutSet) else spec.path).expanduser()
        # Where relative audio paths start from. The first that has the file wins.
        self.folders = [self.path.absolute() if self.path.is_dir() else self.path.absolute().parent]
        # The split that is read. None if the source has none, or is read whole.
        self.split = spec.split
        self.prepare()

    @classmethod
    def detects(cls, path: Path) -> bool:
        return False

    def prepare(self) -> None:
        """Cheap work to do once, such as counting the shards."""

    def rows(self, shard: int) -> Iterable[Mapping[str, Any]]:
        """Rows as a manifest has them. `audio` may also be a file's bytes."""
        raise NotImplementedError

    def files(self) -> Iterable[Path]:
        """Those that the rows and their text come from. An index is built again when one changes."""
        if not self.path.is_dir():
            return [self.path]
        return walk(self.path)

    def searched(self) -> Iterable[Path]:
        """The folders that audio is looked for in. An index is built again when audio arrives in one."""
        return []

    @property
    def purpose(self) -> str | None:
        """None if the audio is only to be heard."""
        if self.for_training or self.spec.makes_training_data:
            return "training"
        if self.for_validation:
            return "validation"
        return "testing" if self.with_text else None

    def splits(self) -> list[str]:
        """What `split` can be, beside all."""
        return sorted(filter(None, self._part_sizes))

    def chosen_splits(self, default: str | None = None) -> list[str]:
        """Of those that are stored apart."""
        self.has_splits_apart, available = True, self.splits()
        self.split = choose_split(self.spec.path, self.spec.split or default, available, self.purpose)
        return [self.split] if self.split in available else available

    def part_names(self) -> Iterable[str]:
        """For each row, the folder or the column's value that puts it in a split. Nothing if none does."""
        return []

    @cached_property
    def _part_sizes(self) -> Counter[str]:
        return Counter(self.part_names())

    def choose_parts(self, *, are_folders: bool) -> None:
        if (asked := self.spec.split) is not None:
            self.parts = None if asked == ALL and ALL not in self._part_sizes else {asked}
        elif self.purpose is not None and not self.spec.is_unsifted:
            chosen = choose_parts(self.spec.path, self._part_sizes, self.purpose, are_folders=are_folders)
            if chosen != self._part_sizes.keys():
                self.parts = chosen
                self.split = next(iter(chosen)) or None if len(chosen) == 1 else None

    def reads_part(self, name: str) -> bool:
        return self.parts is None or name in self.parts

    def fingerprint(self) -> list[Any]:
        unread = ("path", "name", "weight", "pipeline")
        options = {name: value for name, value in vars(self.spec).items() if name not in unread}
        digest = hashlib.sha256()
        for stamp in stamps(self.files()):
            digest.update(ascii(stamp).encode())
        for folder in self.searched():
            digest.update(ascii(contents(folder)).encode())
        return [
            type(self).__name__,
            options,
            self.split if self.parts is None else sorted(self.parts),
            self.with_text,
            self.for_training,
            digest.hexdigest(),
        ]

    def records(self, shard: int) -> Iterator[Row]:
        """Rows with no cut yet. Raises InputError only if the shard as a whole is unusable."""
        name = self.path if self.num_shards == 1 else f"{self.path} shard {shard}"
        for number, fields in enumerate(self.rows(shard), start=1):
            audio = next((value for value in fields.values() if isinstance(value, bytes)), None)
            plain = {
                key: os.fspath(value) if isinstance(value, os.PathLike) else value
                for key, value in fields.items()
                if not isinstance(value, bytes)
            }
            yield Row(f"{name} row {number}", plain, payload=audio)

    def locate(self, record: Row) -> Row:
        """Gives the columns their standard names, and finds the audio: the payload is its path or bytes."""
        return self.with_audio(record.where, self.standard(record.fields), record.payload)

    def standard(self, fields: dict[str, Any]) -> dict[str, Any]:
        return standard_fields(
            fields, self.spec.columns, with_text=self.with_text, time_unit=self.spec.time_unit
        )

    def with_audio(
        self,
        where: str,
        fields: dict[str, Any],
        audio: str | bytes | None = None,
        folders: Sequence[Path] = (),
    ) -> Row:
        if audio is None:
            written = fold_names(fields).get("audio_filepath")
            if isinstance(written, str) and written.strip() and "\0" not in written:
                audio = find_file(written, folders or self.folders)
            # Rows of tokens often still name the file that they were made from.
            if (audio is None or (self.spec.codec and not exists(file_of(audio)))) and has_tokens(fields):
                return Row(where, fields)
            if audio is None and isinstance(written, dict | list):
                raise InputError(
                    f"its audio is {str(written)[:80]}, which names no file. Give the file's path there.",
                    kind="missing_audio",
                )
            if audio is None:
                raise InputError(
                    f"it names no audio file (its fields: {', '.join(list(fields)[:8]) or 'none'}). "
                    'Add "audio_filepath": "a.wav", or name its column with --columns audio=NAME.',
                    kind="missing_audio",
                )
        return Row(
            where, fields, audio_path=file_of(audio) if isinstance(audio, str) else None, payload=audio
        )

    def make_cut(self, located: Row) -> Row:
        fields, audio = fold_names(located.fields), located.payload
        if audio is None:
            recording = token_recording(fields, self.spec.codec, located.where)
            portable = {name: value for name, value in fields.items() if name != "audio_filepath"}
        else:
            recording = recording_of(audio, has_duration=bool(fields.get("duration")))
            portable = fields | {"audio_filepath": audio} if isinstance(audio, str) else {}
        # A row that training holds out is saved in a file of its own, which is then read whole.
        if self.split_column is not None:
            portable.pop(self.split_column, None)
        # Part of a row's audio is worth hearing, but would not match its text.
        cut = utterance(located.where, fields, recording, may_overrun=not self.with_text)
        if portable.pop("ends_at", None) is not None:
            portable |= {"offset": cut.start, "duration": cut.duration}
        return Row(located.where, located.fields, cut, None, portable, located.audio_path)

    def resolve(self, record: Row) -> Row:
        if record.problem is not None:
            return record
        try:
            record = self.locate(record)
            row = self.make_cut(record)
        except InputError as error:
            return Row(
                record.where,
                record.fields,
                None,
                str(error),
                audio_path=record.audio_path,
                problem_kind=error.kind,
            )
        assert row.cut is not None
        row = dataclasses.replace(row, cut=with_fields(row.cut, **{WHERE_FIELD: row.where}), payload=None)
        if self.spec.language is None and not self.spec.fields:
            return row
        language = {} if self.spec.language is None else {"source_lang": self.spec.language}
        return with_slots(row, self.spec.fields | language)
