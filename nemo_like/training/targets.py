"""Makes what settings name by `_target_`: optimisers, schedulers, modules, callbacks and loggers."""

import inspect
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from lightning import Callback
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger

from nemo_like.errors import InputError, first_line, suggest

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
