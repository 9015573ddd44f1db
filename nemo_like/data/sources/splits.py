"""Which part of a data set to read, when it has several."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from nemo_like.data.sources.texts import notice_once, warn_once
from nemo_like.errors import InputError, suggest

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
    """Scoring on what is for training, or training on what is held out."""
    named = purpose_of(split)
    return None not in (named, purpose) and (named == "training") != (purpose == "training")


def _no_split_for(name: object, available: Sequence[str], purpose: str) -> InputError:
    return InputError(
        f"{name} has the split{'s' * (len(available) > 1)} {', '.join(available[:20])}, and none is named "
        f"for {purpose}. Choose one {_SETTING}, or {ALL} for the whole set."
    )


def choose_split(name: object, asked: str | None, available: Sequence[str], purpose: str | None) -> str:
    """Of splits that are stored apart: the one asked for, or the one that is named for the purpose."""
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


def choose_parts(name: object, sizes: Mapping[str, int], purpose: str, *, are_folders: bool) -> set[str]:
    """Of the folders or the column's values that divide one listing. Rows in no split count under ""."""
    named = sorted(filter(is_split_name, sizes))
    chosen = {split for split in named if purpose_of(split) == purpose}
    if not named or chosen == sizes.keys():
        return set(sizes)
    if len(sizes) == 1:
        if are_folders:
            return {choose_split(name, None, named, purpose)}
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
