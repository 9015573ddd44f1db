"""Composes conf/ with a user's overrides through Hydra, and refuses keys that nothing would read."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_like.errors import InputError, first_line, require_choice, suggest
from nemo_like.files import read_text
from nemo_like.progress import warn
from nemo_like.training.settings import TRAINER_KEYS, Settings, check

Overrides = str | Sequence[str] | Mapping[str, Any]

PATH_KEYS = (
    "out",
    "model.pretrained",
    "model.tokenizer",
    "data.train",
    "data.val",
    "data.test",
    "data.replay",
    "data.general",
    "data.noise",
    "data.codec",
)
_LIST_KEYS = ("model.add_languages", "model.freeze", "model.lora.layers")
_TAKE_LISTS = (*_LIST_KEYS, "recipe", "data.train", "data.val", "data.test", "data.replay", "data.general")
# Their keys are the arguments of whichever part is chosen.
_OPEN_SECTIONS = ("model.encoder.", "model.decoder.")


def conf_folder() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in PATH_KEYS:
            yield from flatten(value, f"{key}.")
        else:
            yield key, value


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _literal(value: Any) -> str:
    """A Python value in Hydra's override grammar."""
    if isinstance(value, DictConfig | ListConfig):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, str | os.PathLike):
        return _quoted(os.fspath(value))
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_literal, value)) + "]"
    if isinstance(value, int | float | None):
        return json.dumps(value)
    raise InputError(f"A setting cannot be a {type(value).__name__}. Give a path, text, a number or a list.")


def _as_strings(overrides: Overrides) -> list[str]:
    if isinstance(overrides, Mapping):
        return [f"{key}={_literal(value)}" for key, value in flatten(overrides)]
    return [overrides] if isinstance(overrides, str) else list(overrides)


def _prepare(override: str, known: set[str]) -> str:
    written, equals, value = override.partition("=")
    key = written.lstrip("+~")
    if not equals and not written.startswith("~"):
        raise InputError(f"{override} is not a setting. Write KEY=VALUE, such as data.train=train.jsonl.")
    if key.isidentifier() and (conf_folder() / key).is_dir() and not value.startswith("{"):
        options = sorted(path.stem for path in (conf_folder() / key).glob("*.yaml"))
        chosen = sorted({option.strip("'\" ") for option in value.strip("[]").split(",")})
        for option in chosen:
            require_choice(key, option, options)
        # Sorted, so that recipes mean the same in any order, and adapt's length gives way to the others'.
        return f"{key}=[{','.join(chosen)}]" if len(chosen) > 1 else f"{key}={chosen[0]}"
    is_section = any(name.startswith(f"{key}.") for name in known)
    if key not in known and not is_section and not key.startswith(_OPEN_SECTIONS):
        raise InputError(f"{key} is not a setting.{suggest(key, known)} See `nemo-like train --help`.")
    if written.startswith("~"):
        return override
    is_grammar = value == "null" or (value[:1] + value[-1:]) in ("[]", "{}", "''", '""')
    if key in _LIST_KEYS and not value.startswith("["):
        value = "[]" if value == "null" else f"[{value}]"
    if key in PATH_KEYS and not is_grammar:
        # Hydra's grammar refuses spaces, commas, brackets and letters beyond ASCII unless they are quoted.
        value = _quoted(value)
    return f"++{key}={value}"


def _warn_of_repeats(overrides: list[str]) -> None:
    """As in Hydra, the last one holds. For a setting that takes a list, both may have been meant."""
    values: dict[str, str] = {}
    for key, _, value in (override.lstrip("+").partition("=") for override in overrides):
        if key in _TAKE_LISTS and values.get(key, value) != value:
            warn(f"{key} is set twice, and {value} holds. For both, write '{key}=[{values[key]},{value}]'.")
        values[key] = value


def _compose(overrides: list[str]) -> DictConfig:
    # A caller inside @hydra.main has initialised Hydra already, and must get its own back.
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(conf_folder()), version_base="1.3"):
            return compose("config", overrides)
    finally:
        GlobalHydra.instance().hydra = callers


def read_config_file(path: Path) -> Mapping[str, Any]:
    try:
        content = OmegaConf.to_container(OmegaConf.create(read_text(path)))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or first_line(error)
        raise InputError(f"{path} is not valid YAML{place} ({cause}). Mend it.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold settings. Write lines such as `out: run`.")
    return {str(key): value for key, value in content.items()}


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OverrideParseException as error:
        raise InputError(
            f"{error.override.lstrip('+')} cannot be parsed ({first_line(error)}). "
            "Inside a list, put each path in quotes."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        key = getattr(error, "full_key", None) or "A setting"
        raise InputError(f"{key} is not valid: {first_line(error)}. See `nemo-like train --help`.") from None


class Command:
    """The settings that a user gave. Later layers outrank earlier ones, and all outrank conf/."""

    def __init__(self, *layers: Overrides) -> None:
        self._defaults = dict(flatten(_compose([])))
        self._known = self._defaults.keys() | {f"trainer.{key}" for key in TRAINER_KEYS}
        with _explained():
            self._overrides = self._prepared(layers)
            self._values = dict(flatten(_compose(self._overrides)))
        self.out = self._values.get("out")

    def _prepared(self, layers: Sequence[Overrides]) -> list[str]:
        for layer in map(_as_strings, layers):
            _warn_of_repeats(layer)
        return [_prepare(override, self._known) for layer in layers for override in _as_strings(layer)]

    def sets(self, key: str) -> bool:
        """By its name, or through a recipe or another group."""
        names = (override.partition("=")[0].lstrip("+~") for override in self._overrides)
        return key in names or self._values.get(key, MISSING) != self._defaults.get(key, MISSING)

    def settings(self, inherited: Mapping[str, Any] | None = None) -> Settings:
        """`inherited` stands in for the defaults of the keys that it has."""
        with _explained():
            left_out = {key: value for key, value in (inherited or {}).items() if not self.sets(key)}
            composed = _compose(self._prepared([left_out]) + self._overrides)
            settings = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Settings), composed))
        assert isinstance(settings, Settings)
        check(settings)
        return settings
