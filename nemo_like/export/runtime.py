"""The base class of the runtimes that a model can be exported to.

A runtime is one file, with a subclass of `Runtime`, and its entry in `run.RUNTIMES`. The subclass writes the
model, and gives the few lines of Python that run it. A check runs those very lines, so what it prints is what
it ran. Every value enters them through `repr`.
"""

import io
import logging
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.model import Model
from nemo_like.registry import Family
from nemo_like.text.prompt import Slots


class Runtime:
    """Another program that runs the models of one family, and how to write and call a model for it."""

    # What `--to` calls it. Runtimes of different families may share a target.
    target: ClassVar[str]
    family: ClassVar[type[Family]]
    # Its name in messages, on PyPI and in an import.
    name: ClassVar[str]
    package: ClassVar[str]
    module: ClassVar[str]
    install: ClassVar[str] = "pip install 'nemo_like[export]'"
    # For a model that is one file: its name inside OUT. OUT itself is that file if it has the same suffix.
    file_name: ClassVar[str | None] = None
    # Whether our own commands take the export as their MODEL.
    loads_as_model: ClassVar[bool] = False
    # Whether it takes a Hub repository's name in place of a folder.
    loads_from_hub: ClassVar[bool] = True
    # The most audio that is scored as long recordings. Attention over a whole one grows with its square.
    # 0 if the runtime takes none.
    long_seconds: ClassVar[float] = 300.0
    # Code that pads `audio` so that the runtime gets the same features as we do, if it would not.
    padding: ClassVar[str | None] = None
    # The number format of its weights, and the smaller ones that `--quantize` may name.
    precision: ClassVar[str] = "fp32"
    quantizations: ClassVar[tuple[str, ...]] = ()
    # Whether a call can shorten Whisper's window to the clip, which is what makes a `fit` model fast.
    can_fit_window: ClassVar[bool] = False

    def __init__(self, model: Model, quantize: str | None = None) -> None:
        self.model, self.quantize = model, quantize
        # The window that `greedy_call` must use. An encoder that has only one keeps it.
        is_padded = not self.can_fit_window and "full" in model.network.encoder.windows
        self.window = "full" if is_padded else model.window
        self._namespace: dict[str, Any] = {}

    @classmethod
    def require_writer(cls) -> None:
        """Raises InputError if writing needs a package that is missing."""

    def require_representable(self) -> None:
        """Raises InputError if the runtime cannot hold the model."""
        raise NotImplementedError

    def write(self, path: Path) -> None:
        """`path` is an empty folder, or the file to make if the runtime has a `file_name`."""
        raise NotImplementedError

    def language_codes(self) -> dict[str, str]:
        """The languages that the export has, each with the code by which the runtime knows it."""
        return {code: code for code in self.model.prompt.languages}

    def notes(self) -> list[str]:
        """Sentences that its users need, for the command to print and the model card to keep."""
        return []

    def setup(self, location: str, device: str) -> str:
        """Code that loads the export."""
        raise NotImplementedError

    def greedy_call(self, slots: Slots) -> str:
        """Code that follows `setup`, and turns one window of `audio` into `text` by greedy search."""
        raise NotImplementedError

    def clip_call(self, slots: Slots) -> str:
        """The call to print: `greedy_call`, with any second try that the runtime has for a loop."""
        return self.greedy_call(slots)

    def full_window_call(self, slots: Slots) -> str | None:
        """If `greedy_call` shortens the window: the same with the full one, for the check to time."""
        return None

    def default_call(self, slots: Slots) -> str:
        """The same for a long recording, with nothing set but the languages."""
        return self.greedy_call(slots)

    def example(self, location: str, device: str, slots: Slots) -> str:
        audio = f"# audio: mono float32 samples at {SAMPLE_RATE // 1000} kHz"
        return "\n".join([self.setup(location, device), audio, self.clip_call(slots)])

    def title(self) -> str:
        """Its name, with the version that is installed."""
        try:
            return f"{self.name} {metadata.version(self.package)}"
        except metadata.PackageNotFoundError:
            return self.name

    def load(self, location: str, device: str) -> None:
        with _without_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            exec(self.setup(location, device), self._namespace)

    def unload(self) -> None:
        self._namespace.clear()

    def run(self, call: str, audio: np.ndarray) -> str:
        namespace = self._namespace | {"audio": audio}
        with _without_warnings():
            exec(call, namespace)
        return str(namespace["text"]).strip()


def keywords(values: dict[str, Any]) -> str:
    """`values` as the keyword arguments of a call, in Python."""
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def suppressed_list(model: Model) -> str:
    """A Python statement that sets `suppressed`. The check runs it, so it may hold only numbers."""
    return textwrap.fill(
        f"suppressed = {[*map(int, model.suppressed_tokens)]}", 100, subsequent_indent="    "
    )


def fitted_positions(model: Model) -> str:
    """A Python expression for the positions of `audio` in a Whisper's fitted window."""
    encoder = model.network.encoder
    size, tail = int(encoder.settings["max_positions"]), int(encoder.settings["tail_positions"])
    step = encoder.samples_per_frame
    return f"min((len(audio) + {step - 1}) // {step} + {tail}, {size})"


def task_of(slots: Slots) -> str:
    # Some fine-tunes that translate were saved with English as their language.
    translates = slots["source_lang"] != slots["target_lang"] or slots.get("task") == "translate"
    return "translate" if translates else "transcribe"


@contextmanager
def _without_warnings() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
