"""The error that a user can mend, and the record of a row that could not be used."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any


class InputError(ValueError):
    """A file, row or setting cannot be used. The message says which, and what to do."""

    def __init__(self, message: object, kind: str | None = None) -> None:
        super().__init__(message)
        # For a fault of one row, what `check` calls it, such as "missing_audio".
        self.kind = kind
        # What the call would have returned, if only saving it failed.
        self.result: Any = None


@contextmanager
def keeping(result: object) -> Iterator[None]:
    """Attaches `result` to an `InputError` from saving it, so that the caller need not work it out again."""
    try:
        yield
    except InputError as error:
        error.result = result
        raise


@dataclass(frozen=True)
class Problem:
    """Records why one row of data was left out. `where` names the file and the row."""

    where: str
    reason: str

    def __str__(self) -> str:
        return f"{self.where}: {self.reason}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, with a leading space, or nothing."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def require_choice(setting: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"{setting} cannot be {value!r}. Choose from: {', '.join(choices)}.")


def require_at_least(setting: str, value: float | None, minimum: float) -> None:
    """None passes: it stands for a default that is worked out later."""
    if value is not None and not minimum <= value < float("inf"):
        raise InputError(f"{setting} cannot be {value}. Give a number of {minimum} or more.")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__
