"""Tables of the classes that a saved model or a config can name, and what a model family puts in them.

Files hold only names. Loading looks them up in a registry, and never imports what a file says. The tables of
the models' parts are in formats/families.py, since filling them takes each family's importer.
"""

import importlib
import os
import runpy
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from nemo_like.audio.piper import Piper
from nemo_like.audio.synthesis import Synthesizer
from nemo_like.errors import InputError, first_line
from nemo_like.model import Model
from nemo_like.nn.encoder import Encoder
from nemo_like.text.prompt import PromptFormat
from nemo_like.text.tokenizer import Tokenizer

T = TypeVar("T")
Class = TypeVar("Class", bound=type)


@cache
def _import_once(listed: str) -> None:
    installed = [point.module for point in entry_points(group="nemo_like.plugins")]
    for plugin in [*installed, *filter(None, map(str.strip, listed.split(",")))]:
        try:
            _ = runpy.run_path(plugin) if plugin.endswith(".py") else importlib.import_module(plugin)
        except (ImportError, OSError) as error:
            raise InputError(
                f"The plugin {plugin} did not load ({first_line(error)}). Check NEMO_LIKE_PLUGINS."
            ) from error


def import_plugins() -> None:
    """Runs the user's modules that register classes: the installed ones, and those in NEMO_LIKE_PLUGINS."""
    _import_once(os.environ.get("NEMO_LIKE_PLUGINS", ""))


class Registry(dict[str, type[T]]):
    """The subclasses of `base`, by name. `kind` is what messages call one of them."""

    def __init__(self, kind: str, base: type[T]) -> None:
        super().__init__()
        self._kind, self._base = kind, base

    def register(self, name: str) -> Callable[[Class], Class]:
        """A class decorator."""

        def add(new: Any) -> Any:
            if not issubclass(new, self._base):
                raise TypeError(f"{new.__name__} must be a subclass of nemo_like.{self._base.__name__}.")
            # The same class again is a notebook cell or a module that ran twice.
            if (old := self.get(name)) and (
                old.__name__ != new.__name__ or old.__module__.startswith("nemo_like.")
            ):
                raise InputError(f"The name {name} is taken by {old.__name__}. Choose another.")
            self[name] = new
            return new

        return add

    def find(self, name: str) -> type[T]:
        if name not in self:
            import_plugins()
        if name not in self:
            raise InputError(
                f"no {self._kind} is named {name!r}. Choose from: {', '.join(self)}. If it is your own, "
                "import its module first, or name that module or file in the NEMO_LIKE_PLUGINS environment "
                "variable."
            )
        return self[name]

    def name_of(self, instance: T) -> str:
        # By class name, so that an instance still saves after its class was defined again.
        return next(name for name, known in self.items() if known.__name__ == type(instance).__name__)


SYNTHESIZERS = Registry("synthesiser", Synthesizer)
SYNTHESIZERS.register("piper")(Piper)


def register_synthesizer(name: str) -> Callable[[Class], Class]:
    """A class decorator, after which `data.synthesizer=NAME` speaks `data.text` with that `Synthesizer`."""
    return SYNTHESIZERS.register(name)


class Family:
    """A kind of model, such as Whisper: its encoder, tokenizer and prompts, and how its checkpoints are read.

    Every family shares the decoder, the search and the training code, which ask the parts for what they need
    and never for their class. To add one, subclass this and give it to `formats.families.register_family`.
    The base class itself stands for a user's encoder that has no family.
    """

    # Each part, by the name that a saved model has for it. One that another family registers is left out.
    encoders: ClassVar[Mapping[str, type[Encoder]]] = {}
    tokenizers: ClassVar[Mapping[str, type[Tokenizer]]] = {}
    prompts: ClassVar[Mapping[str, type[PromptFormat]]] = {}
    # The values of `model_type` in a config.json that `load_folder` reads.
    model_types: ClassVar[tuple[str, ...]] = ()
    trains_from_scratch: ClassVar[bool] = True

    def load_folder(self, folder: Path, config: Mapping[str, Any], spares: Sequence[Path]) -> Model:
        """Reads a transformers folder. `spares` are folders that may have the tokenizer, if it has none."""
        raise NotImplementedError

    def initialize(self, encoder: Encoder) -> None:
        """Gives a new encoder the starting values that its constructor leaves to a checkpoint."""

    def to_peft_name(self, layer: str) -> str:
        """What a PEFT adapter calls one of our layers."""
        return layer

    def from_peft_name(self, layer: str) -> str:
        return layer

    def saved_prompt_settings(self, prompt: PromptFormat, folder: Path) -> dict[str, Any]:
        """The settings of `prompt` that another program's files in `folder` change, such as the language."""
        return {}
