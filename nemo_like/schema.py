"""How a setting is declared: as a dataclass field that carries its default, its limits and its help.

Hydra's defaults, the checks of values, the Lightning classes' keywords and docs/settings.md all come from
these fields. The sections themselves are in `data/config.py` and `training/config.py`.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Real
from types import NoneType
from typing import Any, ClassVar, Literal, get_args

from nemo_like.errors import InputError, require_choice

# What a resumed run does with a setting.
#   fixed: it decides what is learnt, so the run keeps it and refuses another value.
#   kept:  the run keeps it, and a command may change it. A path must lead to the same content.
#   free:  it says only where or how fast the run goes, so each command gives it anew.
OnResume = Literal["fixed", "kept", "free"]


@dataclass(frozen=True)
class SettingInfo:
    """All that is known of a setting besides its name, type and default."""

    help: str
    # What a null stands for, where that is worked out from the model, the data or the hardware.
    null: str = ""
    # The values that are allowed. With bounds as well, they are allowed beside the numbers in bounds.
    choices: Sequence[object] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    is_whole: bool = False
    on_resume: OnResume = "fixed"
    is_path: bool = False
    # Whether `SpeechModule` takes it as a keyword.
    is_module_keyword: bool = False

    @property
    def is_number(self) -> bool:
        return self.at_least is not None or self.above is not None

    def allows(self, value: Any) -> bool:
        if not self.is_number:
            return not self.choices or value in self.choices
        if isinstance(value, bool) or not isinstance(value, Real):
            return value in self.choices
        number = float(value)
        return number in self.choices or (
            math.isfinite(number)
            and (number.is_integer() or not self.is_whole)
            and (self.at_least is None or number >= self.at_least)
            and (self.above is None or number > self.above)
            and (self.at_most is None or number <= self.at_most)
            and (self.below is None or number < self.below)
        )

    def describe_allowed(self) -> str:
        """Such as "auto, or a number of 0.1 or more". It is empty if any value of the type will do."""
        choices = ", ".join(map(str, self.choices))
        if not self.is_number:
            return choices
        if self.above is not None:
            bounds = f"above {self.above}" + (f" and up to {self.at_most}" if self.at_most else "")
        elif self.at_most is not None or self.below is not None:
            bounds = f"from {self.at_least} to {self.at_most or f'below {self.below}'}"
        else:
            bounds = f"of {self.at_least} or more"
        number = f"a {'whole ' if self.is_whole else ''}number {bounds}"
        return f"{choices}, or {number}" if choices else number


def setting(default: Any, help: str, **info: Any) -> Any:
    """A field of a `Section`. The keywords are the fields of `SettingInfo`."""
    metadata = {"info": SettingInfo(help, **info)}
    if isinstance(default, list | dict | Section):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def info_of(entry: Field[Any]) -> SettingInfo:
    return entry.metadata["info"]


@dataclass
class Section:
    """A group of settings, which refuses a value outside its limits when it is made."""

    # What comes before a field's name in its key, such as "data.".
    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for entry in fields(self):
            key, value, info = self.prefix + entry.name, getattr(self, entry.name), info_of(entry)
            if value is None and (entry.default is None or NoneType in get_args(entry.type)):
                continue
            if info.is_number and not info.allows(value):
                raise InputError(f"{key} cannot be {value}. Give {info.describe_allowed()}.")
            if not info.allows(value):
                require_choice(key, value, map(str, info.choices))

    def walk(self) -> Iterator[tuple[str, Any, Field[Any]]]:
        """The key, value and field of each setting, those of inner sections included."""
        for entry in fields(self):
            if isinstance(value := getattr(self, entry.name), Section):
                yield from value.walk()
            else:
                yield self.prefix + entry.name, value, entry
