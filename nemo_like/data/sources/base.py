"""What a user says about a source, what every kind of source is, and how the split to read is chosen.

A source is read in two steps. `records` lists its rows, which is cheap and goes in order. `resolve` opens one
record's audio and makes its cut, which is slow and can be done in parallel, or only for some rows.
"""

import dataclasses
import hashlib
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.cut import Cut

from nemo_like.data.codec_rows import has_tokens, token_recording
from nemo_like.data.cuts import WHERE_FIELD, Row, file_of, with_fields, with_slots
from nemo_like.data.loading import recording_of
from nemo_like.data.sources.columns import ROLES, SLOT_FIELDS, fold_names, standard_fields
from nemo_like.data.sources.paths import audio_names, exists, find_file, stamps, walk
from nemo_like.data.sources.segments import SHORTFALL_FIELD, span_of, why_past_end
from nemo_like.errors import InputError, require_choice, suggest
from nemo_like.files import PathLike
from nemo_like.logging import notice_once, warn_once

_PIPELINES = ("plain", "timestamped")

_TEXT_KEYS = {"name", "language", "codec", "split", "kind", "subset", "tars"}
_TEXT_KEYS |= {"encoding", "separator", "time_unit"}
_ROLE_SPELLINGS = {"audio_filepath": "audio", "lang": "language"}


@dataclass(frozen=True)
class SourceSpec:
    """The settings of one source, which are the keys of the mapping that a user may give for it."""

    path: PathLike | CutSet
    name: str | None = None
    weight: float | None = None
    pipeline: str = "plain"
    language: str | None = None
    # Prompt fields for every row.
    fields: dict[str, Any] = field(default_factory=dict)
    codec: str | None = None
    split: str | None = None
    kind: str | None = None
    # For each of ROLES, the column that holds it. None says that no column does.
    columns: dict[str, str | None] = field(default_factory=dict)
    encoding: str | None = None
    separator: str | None = None
    # A Hugging Face data set's configuration, which is often a language, or a workbook's sheet.
    subset: str | None = None
    # The archives of a NeMo tarred set, as a shard pattern.
    tars: str | None = None
    allow_commands: bool = False
    # Of times that are plain numbers: s, ms, or how many make a second. None goes by the columns' names.
    time_unit: str | None = None
    # The rest is for our own commands to set.
    # Keeps every split of a listing, and empty .txt files: the viewer shows them, and format 3 runs had them.
    is_unsifted: bool = False
    # A teacher will label the rows with no text, so a table needs no column of it, and a .txt may be empty.
    is_for_teacher: bool = False
    # Takes the split that training would.
    makes_training_data: bool = False

    @property
    def label(self) -> str:
        """Its name, or else the last part of its path."""
        if self.name is not None or isinstance(self.path, CutSet):
            return self.name or "cuts"
        return Path(self.path).absolute().name or str(self.path)


Data: TypeAlias = PathLike | CutSet | Mapping[str, Any] | SourceSpec

_OWN_KEYS = ("is_unsifted", "is_for_teacher", "makes_training_data")
_KEYS = [entry.name for entry in dataclasses.fields(SourceSpec) if entry.name not in _OWN_KEYS]


def parse_source(data: Data, setting: str = "DATA") -> SourceSpec:
    """Checks what the user gave for one source. `setting` names it in messages."""
    if isinstance(data, SourceSpec):
        return data
    given: dict[str, Any] = dict(data) if isinstance(data, Mapping) else {"path": data}
    if unknown := sorted(map(str, given.keys() - {*_KEYS, *SLOT_FIELDS})):
        raise InputError(
            f"{setting} has a source with {unknown[0]}.{suggest(unknown[0], _KEYS)} "
            f"A source takes: {', '.join(_KEYS)}."
        )
    entry = {key: value for key, value in given.items() if value is not None}
    path = entry.get("path")
    if not isinstance(path, str | os.PathLike | CutSet) or (isinstance(path, str) and not path.strip()):
        raise InputError(f"{setting} has a source with no path: {data}. Give each source one path.")
    what = f"{setting}: the source {entry.get('name') or ('of cuts' if isinstance(path, CutSet) else path)}"
    for key in entry.keys() & _TEXT_KEYS:
        if isinstance(entry[key], bool) or not isinstance(entry[key], str | int | os.PathLike):
            # YAML reads Norwegian's code as false.
            raise InputError(f"{what} has the {key} {entry[key]!r}. Give one word, in quotes if it is no.")
        entry[key] = str(entry[key])
    if "weight" in entry:
        entry["weight"] = _weight(entry["weight"], what)
    require_choice(f"{what}: pipeline", entry.get("pipeline", "plain"), _PIPELINES)
    _check_reading(entry, what)
    slots = {name: entry.pop(name) for name in SLOT_FIELDS if name in entry}
    entry["fields"] = _mapping(entry, "fields", what, "{pnc: yes}") | slots
    entry["columns"] = _columns(entry, what)
    return SourceSpec(**entry)


def _weight(value: object, what: str) -> float:
    try:
        weight = math.nan if isinstance(value, bool) else float(str(value))
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise InputError(f"{what} has the weight {value!r}. Give a number above 0, or remove the source.")
    return weight


def _mapping(entry: dict[str, Any], key: str, what: str, example: str) -> dict[str, Any]:
    value = entry.get(key, {})
    if not isinstance(value, Mapping):
        raise InputError(f"{what} has {key} {value!r}. Give names with their values, such as {example}.")
    for name, item in value.items():
        if not isinstance(item, str | int | float | None):
            raise InputError(f"{what} has {item!r} for {name} in its {key}. Give one value, as in {example}.")
    return {str(name): item for name, item in value.items()}


def _columns(entry: dict[str, Any], what: str) -> dict[str, str | None]:
    columns = {}
    for written, column in _mapping(entry, "columns", what, "{text: Sentence}").items():
        role = _ROLE_SPELLINGS.get(written.lower(), written.lower())
        if role not in ROLES:
            raise InputError(
                f"{what} maps a column to {written}. Write ROLE=COLUMN, such as text=Sentence, "
                f"where the role is one of: {', '.join(ROLES)}."
            )
        columns[role] = None if column in (None, "") else str(column)
    return columns


def _check_reading(entry: dict[str, Any], what: str) -> None:
    try:
        "".encode(entry.get("encoding", "utf-8"))
    except LookupError:
        raise InputError(
            f"{what} has the unknown encoding {entry['encoding']!r}. Give one such as cp1251 or shift_jis."
        ) from None
    if "separator" in entry:
        entry["separator"] = {"tab": "\t", "\\t": "\t"}.get(entry["separator"].lower(), entry["separator"])
        if len(entry["separator"]) != 1 or entry["separator"] in '"\r\n':
            raise InputError(f"{what} has the separator {entry['separator']!r}. Give one character, or tab.")
    if not re.fullmatch(r"s|ms|[1-9][0-9]*(\.[0-9]+)?", entry.get("time_unit", "s")):
        raise InputError(
            f"{what} has the time_unit {entry['time_unit']!r}. Give s, ms, or how many make a second, "
            "such as 16000 for samples."
        )
    if not isinstance(entry.get("allow_commands", False), bool):
        raise InputError(f"{what} has allow_commands {entry['allow_commands']!r}. Give true or false.")


BAD_BYTES = "it has bytes that are not text. Save the file as UTF-8, or name its encoding with --encoding."
# Enough to tell a file's kind by its column names, with no need to search it for its true encoding.
SNIFFED = "utf-8"
_NOT_CUSTOM = ("text", "duration", "offset", "ends_at", "audio_tokens")
# As a source's `split`, the whole set.
ALL = "all"
_USUAL = {"training": ("train",), "validation": ("validation", "dev", "val", "valid"), "testing": ("test",)}
_SPLIT_NAME = re.compile(
    r"(?:(?P<training>train|training)|(?P<validation>validation|valid|val|dev)"
    r"|(?P<testing>test|testing|eval))(?:[-_ ]?set)?(?:[-_.].*|\d+)?",
    re.IGNORECASE,
)
_COLUMNS = ("split", "partition", "set", "subset")
_SETTING = "with --split (split in a source's settings)"


class Source:
    """One data set, in one of the layouts that data comes in.

    For a layout of your own, subclass it with `detects` and `rows`, and name it with `register_source`.
    Without `with_text`, only the audio is wanted. The other keywords choose among its splits.
    """

    num_shards = 1
    # Whether its audio can be reached only by reading a shard from its start.
    is_sequential = False
    # Whether each split has files of its own. If not, folders or a column may divide one listing.
    has_splits_apart = False
    split_column: str | None = None
    # The splits of such a listing that are read. None is all of them.
    kept_splits: set[str] | None = None

    def __init__(
        self, spec: SourceSpec, *, with_text: bool, for_training: bool = False, for_validation: bool = False
    ) -> None:
        self.spec, self.with_text = spec, with_text
        self.for_training, self.for_validation = for_training, for_validation
        self.needs_text = for_training and not spec.is_for_teacher
        self.path = Path("" if isinstance(spec.path, CutSet) else spec.path).expanduser()
        # Where relative audio paths start from. The first that has the file wins.
        self.folders = [self.path.absolute() if self.path.is_dir() else self.path.absolute().parent]
        # The split that is read. None if the source has none, or is read whole.
        self.split = spec.split
        self.prepare()

    # What a subclass gives

    @classmethod
    def detects(cls, path: Path) -> bool:
        """Whether `path` is a data set of this kind."""
        return False

    def prepare(self) -> None:
        """Cheap work to do once, such as counting the shards. What it stores must pickle."""

    def rows(self, shard: int) -> Iterable[Mapping[str, Any]]:
        """Rows as a manifest has them. `audio` may also be a file's bytes."""
        raise NotImplementedError

    def files(self) -> Iterable[Path]:
        """The files that the rows and their text come from. An index is built again when one changes."""
        return walk(self.path) if self.path.is_dir() else [self.path]

    def searched(self) -> Iterable[Path]:
        """The folders that audio is looked for in. An index is built again when audio arrives in one."""
        return []

    def fingerprint(self) -> list[Any]:
        """Plain values that change whenever the records could have."""
        unread = ("path", "name", "weight", "pipeline")
        options = {name: value for name, value in vars(self.spec).items() if name not in unread}
        digest = hashlib.sha256()
        for stamp in stamps(self.files()):
            digest.update(ascii(stamp).encode())
        for folder in self.searched():
            digest.update(ascii(audio_names(folder)).encode())
        split = self.split if self.kept_splits is None else sorted(self.kept_splits)
        return [type(self).__name__, options, split, self.with_text, self.for_training, digest.hexdigest()]

    # From a listing to cuts

    def records(self, shard: int) -> Iterator[Row]:
        """Lists the rows, with no cuts yet. Raises InputError only if the shard as a whole is unusable."""
        name = self.path if self.num_shards == 1 else f"{self.path} shard {shard}"
        for number, fields in enumerate(self.rows(shard), start=1):
            audio = next((value for value in fields.values() if isinstance(value, bytes)), None)
            plain = {
                key: os.fspath(value) if isinstance(value, os.PathLike) else value
                for key, value in fields.items()
                if not isinstance(value, bytes)
            }
            yield Row(f"{name} row {number}", plain, payload=audio)

    def resolve(self, record: Row) -> Row:
        """Opens a record's audio, and gives the row with its cut or its problem. It is safe in threads."""
        if record.problem is not None:
            return record
        try:
            row = self.make_row(record)
        except InputError as error:
            return record.with_problem(error)
        if row.cut is None:
            return row
        row = dataclasses.replace(row, cut=with_fields(row.cut, **{WHERE_FIELD: row.where}))
        if self.spec.language is None and not self.spec.fields:
            return row
        language = {} if self.spec.language is None else {"source_lang": self.spec.language}
        return with_slots(row, self.spec.fields | language)

    def make_row(self, record: Row) -> Row:
        """The step of `resolve` that differs between kinds. By default, a payload is the audio."""
        fields = self.fields_of(record)
        audio = self.find_audio(fields) if record.payload is None else record.payload
        return self.row_from(record.where, fields, audio)

    def fields_of(self, record: Row) -> dict[str, Any]:
        """The record's fields under their standard names. It opens no file."""
        return standard_fields(
            record.fields, self.spec.columns, with_text=self.with_text, time_unit=self.spec.time_unit
        )

    def find_audio(self, fields: dict[str, Any], folders: Sequence[Path] = ()) -> str | None:
        """The path of the audio that the fields name. None if codec tokens stand for it."""
        written, audio = fold_names(fields).get("audio_filepath"), None
        if isinstance(written, str) and written.strip() and "\0" not in written:
            audio = find_file(written, folders or self.folders)
        # Rows of tokens often still name the file that they were made from.
        if (audio is None or (self.spec.codec and not exists(file_of(audio)))) and has_tokens(fields):
            return None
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
        return audio

    def row_from(self, where: str, fields: dict[str, Any], audio: str | bytes | None) -> Row:
        """Makes a cut from standard fields and a path, a file's bytes, or None for the fields' tokens."""
        path = file_of(audio) if isinstance(audio, str) else None
        try:
            folded = fold_names(fields)
            if audio is None:
                recording = token_recording(folded, self.spec.codec, where)
                portable = {name: value for name, value in folded.items() if name != "audio_filepath"}
            else:
                recording = recording_of(audio, has_duration=bool(folded.get("duration")))
                portable = folded | {"audio_filepath": audio} if isinstance(audio, str) else {}
            # Some of a row's audio is worth transcribing, but would not match its text.
            cut = _cut_of(where, folded, recording, may_overrun=not self.with_text)
        except InputError as error:
            return Row(where, fields, audio_path=path).with_problem(error)
        # A row that training holds out is saved in a file of its own, which is then read whole.
        if self.split_column is not None:
            portable.pop(self.split_column, None)
        if portable.pop("ends_at", None) is not None:
            portable |= {"offset": cut.start, "duration": cut.duration}
        return Row(where, fields, cut, None, portable, path)

    # Splits

    @property
    def purpose(self) -> str | None:
        """Training, validation or testing. None if the audio is only to be transcribed."""
        if self.for_training or self.spec.makes_training_data:
            return "training"
        if self.for_validation:
            return "validation"
        return "testing" if self.with_text else None

    def splits(self) -> list[str]:
        """What the `split` setting can be, beside all."""
        return sorted(filter(None, self._split_sizes))

    def choose_among_files(self, default: str | None = None) -> list[str]:
        """For `prepare`, where each split has files of its own. Gives the splits to read."""
        self.has_splits_apart, available = True, self.splits()
        self.split = _choose_split(self.spec.path, self.spec.split or default, available, self.purpose)
        return [self.split] if self.split in available else available

    def choose_among_rows(self, *, are_folders: bool) -> None:
        """For `prepare`, where folders or a column put the rows of one listing in splits."""
        if (asked := self.spec.split) is not None:
            self.kept_splits = None if asked == ALL and ALL not in self._split_sizes else {asked}
        elif self.purpose is not None and not self.spec.is_unsifted:
            kept = _splits_to_keep(self.spec.path, self._split_sizes, self.purpose, are_folders=are_folders)
            if kept != self._split_sizes.keys():
                self.kept_splits = kept
                self.split = next(iter(kept)) or None if len(kept) == 1 else None

    def row_splits(self) -> Iterable[str]:
        """The split of each row of such a listing. Nothing, if it has no splits."""
        return []

    def keeps(self, split: str) -> bool:
        return self.kept_splits is None or split in self.kept_splits

    @cached_property
    def _split_sizes(self) -> Counter[str]:
        return Counter(self.row_splits())


def _cut_of(where: str, fields: dict[str, Any], recording: Recording, *, may_overrun: bool) -> Cut:
    """A cut with one supervision. With `may_overrun`, a row that ends past its audio gets what there is."""
    audio = recording.id if recording.sources[0].type == "file" else "its audio"
    start, duration = span_of(fields, audio, recording.duration, may_overrun=may_overrun)
    cut = recording.to_cut()
    cut.id, cut.start, cut.duration = where, start, duration
    cut.custom = {name: value for name, value in fields.items() if name not in _NOT_CUSTOM}
    if may_overrun and (overrun := why_past_end(fields, audio, recording.duration)):
        cut.custom[SHORTFALL_FIELD] = overrun
    speaker = None if fields.get("speaker") in (None, "") else str(fields["speaker"])
    cut.supervisions = [
        SupervisionSegment(where, recording.id, 0.0, duration, cut.channel, _text(fields), speaker=speaker)
    ]
    return cut


def _text(fields: dict[str, Any]) -> str | None:
    text = fields.get("text")
    if isinstance(text, bool | list | dict):
        raise InputError(
            f"its text is a {type(text).__name__}. Write it as one string, with a row for each segment."
        )
    return None if text is None else str(text)


def purpose_of(split: str) -> str | None:
    """What a split of this name is for: training, validation or testing."""
    match = _SPLIT_NAME.fullmatch(split)
    return match.lastgroup if match else None


def is_split_name(name: str) -> bool:
    return purpose_of(name) is not None


def folder_split(relative: PurePath) -> str:
    """The first folder on the way to a file that is named as a split. Empty if there is none."""
    return next(filter(is_split_name, relative.parts[:-1]), "")


def split_column(names: Iterable[str]) -> str | None:
    """The column that gives each row's split, if there is one."""
    by_folded = {name.strip().lower(): name for name in names}
    return next((by_folded[name] for name in _COLUMNS if name in by_folded), None)


def row_split(fields: Mapping[str, Any], column: str | None) -> str:
    value = None if column is None else fields.get(column)
    return "" if value is None else str(value).strip()


def require_split(name: object, asked: str, available: Sequence[str]) -> None:
    if asked != ALL and asked not in available:
        choice = f"Choose from: {', '.join(available)}." if available else "It has none, so leave split out."
        raise InputError(f"{name} has no split {asked}.{suggest(asked, available)} {choice}")


def _is_misuse(split: str, purpose: str | None) -> bool:
    """Whether it would score on what is for training, or train on what is held out."""
    named = purpose_of(split)
    return None not in (named, purpose) and (named == "training") != (purpose == "training")


def _no_split_for(name: object, available: Sequence[str], purpose: str) -> InputError:
    return InputError(
        f"{name} has the split{'s' * (len(available) > 1)} {', '.join(available[:20])}, and none is named "
        f"for {purpose}. Choose one {_SETTING}, or {ALL} for the whole set."
    )


def _choose_split(name: object, asked: str | None, available: Sequence[str], purpose: str | None) -> str:
    """Among splits that are stored apart, the one asked for, or the one that is named for the purpose."""
    if asked is not None:
        require_split(name, asked, available)
        return asked
    if len(available) == 1 and not _is_misuse(available[0], purpose):
        if purpose is not None and purpose_of(available[0]) not in (None, purpose):
            notice_once(f"{name}: reading its only split, {available[0]}, for {purpose}.")
        return available[0]
    purpose = purpose or "testing"
    fitting = [split for split in available if purpose_of(split) == purpose]
    if not fitting:
        raise _no_split_for(name, available, purpose)
    usual = [split for split in fitting if split.lower() in _USUAL[purpose]]
    if not usual and len(fitting) > 1:
        raise InputError(f"{name} has the splits {', '.join(available)}. Choose one {_SETTING}.")
    split = (usual or fitting)[0]
    notice_once(f"{name}: reading the split {split}, of {', '.join(available)}. Choose another {_SETTING}.")
    return split


def _splits_to_keep(name: object, sizes: Mapping[str, int], purpose: str, *, are_folders: bool) -> set[str]:
    """Among the splits of one listing, those that serve the purpose. Rows in no split count under ""."""
    named = sorted(filter(is_split_name, sizes))
    chosen = {split for split in named if purpose_of(split) == purpose}
    if not named or chosen == sizes.keys():
        return set(sizes)
    if len(sizes) == 1:
        if are_folders:
            return {_choose_split(name, None, named, purpose)}
        # A file with one split was itself the choice, and `check` reads it as training would.
        say = warn_once if purpose_of(named[0]) == "training" else notice_once
        say(f"Every row of {name} is in the split {named[0]}. It is read all the same.")
        return set(sizes)
    if purpose == "training" and (are_folders or not chosen):
        chosen |= sizes.keys() - set(named)
    elif purpose == "testing":
        chosen = {split for split in chosen if not split.lower().startswith("eval")} or chosen
    if not chosen:
        raise _no_split_for(name, sorted(filter(None, sizes)), purpose)
    if left_out := sorted(sizes.keys() - chosen):
        shown = ", ".join(f"{sizes[split]:,} in {split or 'no split'}" for split in left_out[:20])
        notice_once(
            f"{name}: reading {sum(sizes[split] for split in chosen):,} of its {sum(sizes.values()):,} rows "
            f"for {purpose}, without {shown}. Choose a split, or {ALL}, {_SETTING}."
        )
    return chosen
