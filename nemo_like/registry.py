"""The encoders, tokenizers and prompt formats that a model can name, the user's own included.

A saved model holds only names. Loading it looks them up here, and never imports what the file says.
"""

import importlib
import os
import runpy
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any, TypeVar

from nemo_like.errors import InputError, first_line
from nemo_like.nn.encoder import Encoder
from nemo_like.nn.fastconformer import FastConformer
from nemo_like.nn.whisper_encoder import WhisperEncoder
from nemo_like.text.canary import Canary2Prompt, CanaryPrompt, CanaryTokenizer
from nemo_like.text.prompt import PromptFormat
from nemo_like.text.whisper import WhisperPrompt, WhisperTokenizer

Part = TypeVar("Part", bound=type)

ENCODERS: dict[str, type[Encoder]] = {"whisper": WhisperEncoder, "fastconformer": FastConformer}
PROMPTS: dict[str, type[PromptFormat]] = {
    "whisper": WhisperPrompt,
    "canary": CanaryPrompt,
    "canary2": Canary2Prompt,
}
TOKENIZERS: dict[str, Any] = {"whisper": WhisperTokenizer, "sentencepiece": CanaryTokenizer}


def register(table: dict[str, Any], base: type, name: str) -> Callable[[Part], Part]:
    def add(part: Part) -> Part:
        if not issubclass(part, base):
            raise TypeError(f"{part.__name__} must be a subclass of nemo_like.{base.__name__}.")
        # The same class again is a notebook cell or a module that ran twice.
        if name in table and (
            table[name].__name__ != part.__name__ or table[name].__module__.startswith("nemo_like.")
        ):
            raise InputError(f"The name {name} is taken by {table[name].__name__}. Choose another.")
        table[name] = part
        return part

    return add


def register_encoder(name: str) -> Callable[[Part], Part]:
    """A class decorator. `model.encoder.name` can then be `name`."""
    return register(ENCODERS, Encoder, name)


def register_prompt_format(name: str) -> Callable[[Part], Part]:
    """A class decorator. `model.prompt` can then be `name`."""
    return register(PROMPTS, PromptFormat, name)


@cache
def import_plugins(listed: str) -> None:
    installed = [point.module for point in entry_points(group="nemo_like.plugins")]
    for plugin in [*installed, *filter(None, map(str.strip, listed.split(",")))]:
        try:
            _ = runpy.run_path(plugin) if plugin.endswith(".py") else importlib.import_module(plugin)
        except (ImportError, OSError) as error:
            raise InputError(
                f"The plugin {plugin} did not load ({first_line(error)}). Check NEMO_LIKE_PLUGINS."
            ) from error


def find(table: Mapping[str, Part], kind: str, name: str) -> Part:
    if name not in table:
        import_plugins(os.environ.get("NEMO_LIKE_PLUGINS", ""))
    if name not in table:
        raise InputError(
            f"no {kind} is named {name!r}. Choose from: {', '.join(table)}. If it is your own, import its "
            "module first, or name that module or file in the NEMO_LIKE_PLUGINS environment variable."
        )
    return table[name]


def name_of(part: object, table: Mapping[str, type]) -> str:
    # By class name, so that a part still saves after its class was defined again.
    return next(name for name, kind in table.items() if kind.__name__ == type(part).__name__)
