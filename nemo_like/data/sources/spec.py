"""What a user says about one source: where it is, how to read it, and how to train on it."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from lhotse import CutSet

from nemo_like.data.sources.columns import ROLES, SLOT_FIELDS
from nemo_like.errors import InputError, require_choice, suggest
from nemo_like.files import PathLike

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
    # Takes the split that training would.
    makes_training_data: bool = False

    @property
    def label(self) -> str:
        """Its name, or else the last part of its path."""
        if self.name is not None or isinstance(self.path, CutSet):
            return self.name or "cuts"
        return Path(self.path).absolute().name or str(self.path)


Data: TypeAlias = PathLike | CutSet | Mapping[str, Any] | SourceSpec

_OWN_KEYS = ("is_unsifted", "makes_training_data")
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
