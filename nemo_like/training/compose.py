"""Turns a user's command into `Settings`, through Hydra, and makes the objects that they name by `_target_`.

The defaults come from the dataclasses in `config.py`. Hydra lays the groups and recipes of conf/ over them,
and then the user's overrides. A key that nothing would read is refused, with the one that was likely meant.
"""

import inspect
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, get_origin

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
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
from nemo_like.training.config import FIELDS, PATH_KEYS, TRAINER_KEYS, Settings, TrainerSettings
from nemo_like.training.constraints import finalize

Overrides = str | Sequence[str] | Mapping[str, Any]
Paths = PathLike | Sequence[PathLike] | None

TARGET = "_target_"

# In these sections, any key that is not ours is an argument of a class. `Settings` has those as `options`.
_MIXED_SECTIONS = tuple(key.removesuffix(".options") for key in FIELDS if key.endswith(".options"))
# These hold only the arguments of whichever class is chosen.
_OPEN_SECTIONS = ("model.encoder", "model.decoder", "module", "callbacks", *_MIXED_SECTIONS)
_KNOWN_KEYS = {
    *(key for key in FIELDS if key != "trainer" and not key.endswith(".options")),
    *(f"trainer.{name}" for name in TRAINER_KEYS),
}
_LIST_KEYS = tuple(key for key, entry in FIELDS.items() if get_origin(entry.type) is list)
_SOURCE_KEYS = tuple(key for key in PATH_KEYS if FIELDS[key].type is Any)
# What people call a setting in other libraries.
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


class Command:
    """The settings that a user gave. Later layers outrank earlier ones, and all outrank conf/."""

    def __init__(self, *layers: Overrides, config_dir: Paths = None) -> None:
        self._folders = [folder.absolute() for folder in as_paths(config_dir)]
        self._groups = _find_groups(self._folders)
        with _as_input_errors():
            self._overrides = [override for layer in layers for override in self._for_hydra(layer)]
            self.composed = _compose(self._overrides, self._folders)
            self._values = dict(flatten(self.composed))
        self.out = self._values.get("out")
        self.is_quick_trial = bool(self._values.get("trainer.fast_dev_run"))

    def sets(self, key: str) -> bool:
        """Whether the command sets `key`: by its name, or through a recipe or another group."""
        names = {override.partition("=")[0].lstrip("+~") for override in self._overrides}
        group, _, name = key.partition(".")
        is_named = key in names or (group in names and name in ("name", TARGET))
        return is_named or self._values.get(key, MISSING) != _FLAT_DEFAULTS.get(key, MISSING)

    def settings(self, inherited: Mapping[str, Any] | None = None) -> Settings:
        """The checked settings. `inherited` stands in for the defaults of the keys that it has."""
        with _as_input_errors():
            composed = self.composed
            if left_out := {key: value for key, value in (inherited or {}).items() if not self.sets(key)}:
                composed = _compose(self._for_hydra(left_out) + self._overrides, self._folders)
            settings = _as_settings(composed)
        finalize(settings)
        return settings

    def _for_hydra(self, layer: Overrides) -> list[str]:
        if isinstance(layer, Mapping):
            overrides = [f"{key}={literal(value)}" for key, value in flatten(layer)]
        else:
            overrides = [layer] if isinstance(layer, str) else list(layer)
        _warn_of_repeats(overrides)
        return [_hydra_override(override, self._groups) for override in overrides]


def flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key. A source that is written as a mapping stays whole."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in PATH_KEYS:
            yield from flatten(value, f"{key}.")
        else:
            yield key, value


# Config files and folders.


def conf_folder() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def as_paths(given: Paths) -> list[Path]:
    listed = [given] if isinstance(given, str | os.PathLike) else given or []
    return [Path(path).expanduser() for path in listed]


def config_layers(files: Paths) -> list[Mapping[str, Any]]:
    return [read_config_file(path) for path in as_paths(files)]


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


def _find_groups(folders: Sequence[Path]) -> dict[str, list[str]]:
    """The options of each config group, in conf/ and in the user's `folders`."""
    found: dict[tuple[str, str], Path] = {}
    for folder in (conf_folder(), *folders):
        if not folder.is_dir():
            raise InputError(f"The config folder {folder} does not exist. Check the path.")
        for path in sorted(folder.glob("*/*.yaml")):
            if (first := found.setdefault((path.parent.name, path.stem), path)) != path:
                raise InputError(f"{path} has the name of {first}, so Hydra would not read it. Rename it.")
    return {group: sorted(name for own, name in found if own == group) for group, _ in found}


# Overrides, from how people write them to Hydra's grammar.


def _hydra_override(override: str, groups: Mapping[str, list[str]]) -> str:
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
    _require_known(key)
    if written.startswith("~"):
        return override
    is_grammar = value == "null" or (value[:1] + value[-1:]) in ("[]", "{}", "''", '""')
    if key in _LIST_KEYS and not value.startswith("["):
        value = "[]" if value == "null" else f"[{value}]"
    if key in PATH_KEYS and not is_grammar:
        # Hydra's grammar refuses spaces, commas, brackets and letters beyond ASCII unless they are quoted.
        value = literal(value)
    return f"++{key}={value}"


def literal(value: Any) -> str:
    """A Python value in Hydra's override grammar."""
    if isinstance(value, DictConfig | ListConfig):
        value = OmegaConf.to_container(value, resolve=True)
    if isinstance(value, str | os.PathLike):
        return QuotedString(os.fspath(value), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(literal, value)) + "]"
    if isinstance(value, int | float | None):
        return json.dumps(value)
    raise InputError(f"A setting cannot be a {type(value).__name__}. Give a path, text, a number or a list.")


def _require_known(key: str) -> None:
    if key in _KNOWN_KEYS or any(known.startswith(f"{key}.") for known in _KNOWN_KEYS) or _is_argument(key):
        return
    last = key.rpartition(".")[2]
    elsewhere = sorted(known for known in _KNOWN_KEYS if known.rpartition(".")[2] == last)
    meant = _MEANT.get(last) or next(iter(elsewhere), None)
    hint = f" Did you mean {meant}?" if meant else suggest(key, _KNOWN_KEYS)
    raise InputError(f"{key} is not a setting.{hint} See `nemo-like train --help`.")


def _is_argument(key: str) -> bool:
    """Whether `key` is for a class that its section names, and is not a slip for a setting of ours."""
    section, _, name = key.partition(".")
    if section not in _MIXED_SECTIONS or "." in name:
        return any(key.startswith(f"{open_section}.") for open_section in _OPEN_SECTIONS)
    own = [known.partition(".")[2] for known in _KNOWN_KEYS if known.startswith(f"{section}.")]
    return bool(name) and name not in _MEANT and not get_close_matches(name, own, cutoff=0.85)


def _warn_of_repeats(overrides: list[str]) -> None:
    """As in Hydra, the last one holds. For a setting that takes a list, both may have been meant."""
    values: dict[str, str] = {}
    for key, _, value in (override.lstrip("+").partition("=") for override in overrides):
        if key in ("recipe", *_LIST_KEYS, *_SOURCE_KEYS) and values.get(key, value) != value:
            warn(f"{key} is set twice, and {value} holds. For both, write '{key}=[{values[key]},{value}]'.")
        values[key] = value


# Composing.


def _default_values() -> dict[str, Any]:
    """Plain values, since a typed node would refuse the arguments that an optimiser's file adds."""
    values = asdict(Settings()) | {"trainer": asdict(TrainerSettings())}
    for section in _MIXED_SECTIONS:
        del values[section]["options"]
    return values


_DEFAULTS = _default_values()
_FLAT_DEFAULTS = dict(flatten(_DEFAULTS))


def _compose(overrides: list[str], folders: Sequence[Path]) -> DictConfig:
    ConfigStore.instance().store("nemo_like_settings", _DEFAULTS)  # conf/config.yaml starts from it.
    # A caller inside @hydra.main has initialised Hydra already, and must get its own back.
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(conf_folder()), version_base="1.3"):
            searched = literal([f"file://{folder}" for folder in folders])
            return compose("config", [f"hydra.searchpath={searched}", *overrides])
    finally:
        GlobalHydra.instance().hydra = callers


def _as_settings(composed: DictConfig) -> Settings:
    """The structured config checks the types, and then the dataclasses check the values."""
    values: Any = OmegaConf.to_container(composed, resolve=True)
    for name in _MIXED_SECTIONS:
        section = values[name]
        arguments = {key: section.pop(key) for key in list(section) if f"{name}.{key}" not in FIELDS}
        section["options"] = (section.get("options") or {}) | arguments
    settings = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Settings), values))
    assert isinstance(settings, Settings)
    return settings


@contextmanager
def _as_input_errors() -> Iterator[None]:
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


# The classes that settings name by `_target_`.


def partial_of(setting: str, config: Mapping[str, Any], base: type) -> partial:
    """The subclass of `base` that `config` names, with its other keys as keywords."""
    kind = _find_class(setting, config.get(TARGET), base)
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


def make_callbacks(configs: Mapping[str, Any]) -> list[Callback]:
    callbacks = []
    for setting, config in _named_configs("callbacks", configs).items():
        if issubclass((make := partial_of(setting, config, Callback)).func, Checkpoint):  # type: ignore[arg-type]
            raise InputError(f"A run writes its own checkpoints. Remove {setting}, and set checkpoint.*.")
        callbacks.append(_call(setting, make))
    return callbacks


def make_loggers(configs: Mapping[str, Any], folder: Path) -> list[Logger]:
    """They write in the run's `folder`, unless they are given another."""
    loggers = []
    for setting, config in _named_configs("logger", configs).items():
        make = partial_of(setting, config, Logger)
        if "save_dir" in inspect.signature(make).parameters and "save_dir" not in config:
            make = partial(make, save_dir=str(folder))
        loggers.append(_call(setting, make))
    return loggers


def _find_class(setting: str, name: object, base: type) -> type:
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


def _named_configs(setting: str, configs: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """A name that is set to null is turned off."""
    for name, config in configs.items():
        if not isinstance(config, Mapping | None):
            raise InputError(
                f"{setting}.{name} is not a setting. Write {setting}.NAME.{TARGET}=package.Class."
            )
    return {f"{setting}.{name}": config for name, config in configs.items() if config is not None}


def _call(setting: str, make: partial) -> Any:
    try:
        return make()
    except (TypeError, ValueError, ImportError) as error:
        raise InputError(f"{setting} cannot be made: {first_line(error)}.") from error
