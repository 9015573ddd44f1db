"""Composes conf/ with a user's overrides through Hydra, and refuses keys that nothing would read."""

import inspect
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, InstantiationException, OverrideParseException
from hydra.utils import get_object, instantiate
from lightning import Callback
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from omegaconf import MISSING, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_like.errors import InputError, first_line, require_choice, suggest
from nemo_like.files import PathLike, read_text
from nemo_like.logging import warn
from nemo_like.training.config import (
    TRAINER_KEYS,
    LoggerSettings,
    OptimSettings,
    SchedulerSettings,
    Settings,
    check,
)

Overrides = str | Sequence[str] | Mapping[str, Any]
Paths = PathLike | Sequence[PathLike] | None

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
# A resumed run keeps these, though a command may change them. The last two say which models are kept.
KEPT_KEYS = (*(key for key in PATH_KEYS if key != "out"), "checkpoint.keep_best", "checkpoint.average")
_LIST_KEYS = ("model.add_languages", "model.freeze", "model.lora.layers")
_TAKE_LISTS = (*_LIST_KEYS, "recipe", "data.train", "data.val", "data.test", "data.replay", "data.general")
# Their keys are the arguments of whichever part is chosen.
_OPEN_SECTIONS = (
    "model.encoder.",
    "model.decoder.",
    "module.",
    "callbacks.",
    "optim.",
    "scheduler.",
    "logger.",
)
# These have keys of their own beside such arguments.
_MIXED_SECTIONS = {"optim": OptimSettings, "scheduler": SchedulerSettings, "logger": LoggerSettings}
# What people call a setting elsewhere.
_MEANT = {
    **dict.fromkeys(("batch_size", "per_device_train_batch_size"), "data.batch_duration"),
    **dict.fromkeys(("lr", "learning_rate"), "optim.lr"),
    **dict.fromkeys(("epochs", "num_epochs", "num_train_epochs"), "trainer.max_epochs"),
    **dict.fromkeys(("output", "output_dir", "exp_dir"), "out"),
    **dict.fromkeys(("manifest_filepath", "train_ds"), "data.train"),
    **dict.fromkeys(("model_name_or_path", "init_from_pretrained_model"), "model.pretrained"),
    "gradient_accumulation_steps": "trainer.accumulate_grad_batches",
    "gradient_checkpointing": "model.activation_checkpointing",
    "lr_scheduler_type": "scheduler",
    "lang": "data.language",
}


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


def _unknown(key: str, known: set[str]) -> InputError:
    last = key.rpartition(".")[2]
    elsewhere = sorted(name for name in known if name.rpartition(".")[2] == last)
    meant = _MEANT.get(last) or next(iter(elsewhere), None)
    hint = f" Did you mean {meant}?" if meant else suggest(key, known)
    return InputError(f"{key} is not a setting.{hint} See `nemo-like train --help`.")


def _is_argument(key: str, known: set[str]) -> bool:
    """Of a class that a section names, as opposed to a slip for a setting of ours."""
    section, _, name = key.partition(".")
    if section not in _MIXED_SECTIONS or "." in name:
        return key.startswith(_OPEN_SECTIONS)
    own = (other.partition(".")[2] for other in known if other.startswith(f"{section}."))
    return bool(name) and name not in _MEANT and not get_close_matches(name, list(own), cutoff=0.85)


def _groups(folders: Sequence[Path]) -> dict[str, list[str]]:
    """The options of each config group, in conf/ and in the user's `folders`."""
    found: dict[tuple[str, str], Path] = {}
    for folder in (conf_folder(), *folders):
        if not folder.is_dir():
            raise InputError(f"The config folder {folder} does not exist. Check the path.")
        for path in sorted(folder.glob("*/*.yaml")):
            if (first := found.setdefault((path.parent.name, path.stem), path)) != path:
                raise InputError(f"{path} has the name of {first}, so Hydra would not read it. Rename it.")
    return {group: sorted(name for own, name in found if own == group) for group, _ in found}


def _prepare(override: str, known: set[str], groups: Mapping[str, list[str]]) -> str:
    written, equals, value = override.partition("=")
    key = written.lstrip("+~")
    if not equals and not written.startswith("~"):
        raise InputError(f"{override} is not a setting. Write KEY=VALUE, such as data.train=train.jsonl.")
    if key in groups and not value.startswith("{"):
        # Sorted, so that recipes mean the same in any order, and adapt's length gives way to the others'.
        chosen = sorted({option.strip("'\" ") for option in value.strip("[]").split(",")})
        for option in chosen:
            require_choice(key, option, groups[key])
        added = "" if (conf_folder() / key).is_dir() else "+"
        return f"{added}{key}=[{','.join(chosen)}]" if len(chosen) > 1 else f"{added}{key}={chosen[0]}"
    is_section = f"{key}." in _OPEN_SECTIONS or any(name.startswith(f"{key}.") for name in known)
    if key not in known and not is_section and not _is_argument(key, known):
        raise _unknown(key, known)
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


def _compose(overrides: list[str], folders: Sequence[Path]) -> DictConfig:
    # A caller inside @hydra.main has initialised Hydra already, and must get its own back.
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(conf_folder()), version_base="1.3"):
            searched = _literal([f"file://{folder}" for folder in folders])
            return compose("config", [f"hydra.searchpath={searched}", *overrides])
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


def as_paths(given: Paths) -> list[Path]:
    listed = [given] if isinstance(given, str | os.PathLike) else given or []
    return [Path(path).expanduser() for path in listed]


def config_layers(files: Paths) -> list[Mapping[str, Any]]:
    return [read_config_file(path) for path in as_paths(files)]


def _with_options(composed: DictConfig) -> dict[str, Any]:
    """With the keys of a section that are no fields of its dataclass under its `options`."""
    values: Any = OmegaConf.to_container(composed, resolve=True)
    for name, kind in _MIXED_SECTIONS.items():
        section = values[name]
        others = {key: section.pop(key) for key in list(section) if key not in kind.__annotations__}
        section["options"] = (section.get("options") or {}) | others
    return values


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

    def __init__(self, *layers: Overrides, config_dir: Paths = None) -> None:
        self._folders = [folder.absolute() for folder in as_paths(config_dir)]
        self._groups = _groups(self._folders)
        self._defaults = dict(flatten(_compose([], [])))
        self._known = self._defaults.keys() | {f"trainer.{key}" for key in TRAINER_KEYS}
        with _explained():
            self._overrides = self._prepared(layers)
            self.composed = _compose(self._overrides, self._folders)
            self._values = dict(flatten(self.composed))
        self.out = self._values.get("out")
        self.is_quick_trial = bool(self._values.get("trainer.fast_dev_run"))

    def _prepared(self, layers: Sequence[Overrides]) -> list[str]:
        for layer in map(_as_strings, layers):
            _warn_of_repeats(layer)
        return [
            _prepare(override, self._known, self._groups)
            for layer in layers
            for override in _as_strings(layer)
        ]

    def sets(self, key: str) -> bool:
        """By its name, or through a recipe or another group."""
        names = {override.partition("=")[0].lstrip("+~") for override in self._overrides}
        group, _, name = key.partition(".")
        is_named = key in names or (group in names and name in ("name", "_target_"))
        return is_named or self._values.get(key, MISSING) != self._defaults.get(key, MISSING)

    def settings(self, inherited: Mapping[str, Any] | None = None) -> Settings:
        """`inherited` stands in for the defaults of the keys that it has."""
        with _explained():
            left_out = {key: value for key, value in (inherited or {}).items() if not self.sets(key)}
            composed = _compose(self._prepared([left_out]) + self._overrides, self._folders)
            settings = OmegaConf.to_object(
                OmegaConf.merge(OmegaConf.structured(Settings), _with_options(composed))
            )
        assert isinstance(settings, Settings)
        check(settings)
        return settings


TARGET = "_target_"


def _locate(setting: str, name: object, base: type) -> type:
    # A console script, unlike `python -m`, does not look in the working folder.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    if not isinstance(name, str):
        raise InputError(f"{setting} has no {TARGET}. Name a class, as in {setting}.{TARGET}=package.Class.")
    try:
        found = get_object(name)
    except (ImportError, ValueError) as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(f"{setting}.{TARGET}={name} did not load ({cause}). Give package.Class.") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{setting}.{TARGET}={name} is no subclass of {base.__name__}. Name one that is.")
    return found


def partial_of(setting: str, config: Mapping[str, Any], base: type) -> partial:
    """The subclass of `base` that `config` names, with its other keys as keywords."""
    kind = _locate(setting, config.get(TARGET), base)
    accepted = inspect.signature(kind).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        for key in config.keys() - {TARGET, *accepted}:
            raise InputError(
                f"{setting}.{key} is not a setting, or an argument of {kind.__name__}."
                + suggest(key, accepted)
            )
    try:
        return instantiate(dict(config), _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise InputError(f"{setting} is not valid: {first_line(error.__cause__ or error)}.") from error


def _made(setting: str, make: partial) -> Any:
    try:
        return make()
    except (TypeError, ValueError, ImportError) as error:
        raise InputError(f"{setting} cannot be made: {first_line(error)}.") from error


def _sections(setting: str, configs: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """A name that is set to null is turned off."""
    for name, config in configs.items():
        if not isinstance(config, Mapping | None):
            raise InputError(
                f"{setting}.{name} is not a setting. Write {setting}.NAME.{TARGET}=package.Class."
            )
    return {f"{setting}.{name}": config for name, config in configs.items() if config is not None}


def make_callbacks(configs: Mapping[str, Any]) -> list[Callback]:
    callbacks = []
    for setting, config in _sections("callbacks", configs).items():
        if issubclass((make := partial_of(setting, config, Callback)).func, Checkpoint):  # type: ignore[arg-type]
            raise InputError(f"A run writes its own checkpoints. Remove {setting}, and set checkpoint.*.")
        callbacks.append(_made(setting, make))
    return callbacks


def make_loggers(configs: Mapping[str, Any], folder: Path) -> list[Logger]:
    """They write in the run's `folder`, unless they are given another."""
    loggers = []
    for setting, config in _sections("logger", configs).items():
        make = partial_of(setting, config, Logger)
        if "save_dir" in inspect.signature(make).parameters and "save_dir" not in config:
            make = partial(make, save_dir=str(folder))
        loggers.append(_made(setting, make))
    return loggers
