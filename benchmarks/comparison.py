"""What a comparison of `make bench` is made of. It needs only the standard library, as NeMo's side does."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Setup:
    """What the command line asks for. Exactly one of `speech` and `data` is set."""

    # The folder with an4/, librispeech/ and long/.
    speech: Path | None
    # The user's own clips, which take the place of those.
    data: Path | None
    models: Sequence[str]
    # Kept between runs, for converted weights and the like.
    work: Path
    # Multiplies the clips, steps or tokens of each turn.
    scale: float = 1.0
    nemo_python: str | None = None
    # The first of `models`, after recipe=short_window.
    short_window: str | None = None
    # Whether the peers also run in the settings that are slower on the machine of the docs.
    all_settings: bool = False

    @property
    def data_label(self) -> str:
        return "/".join(self.data.parts[-2:]) if self.data else ""

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


@dataclass(frozen=True)
class Turn:
    """What one repeat gave. Without `seconds`, the whole call is timed."""

    seconds: float | None = None
    # One for each of the comparison's references.
    texts: Sequence[str] | None = None
    # A few words for the table, such as the precision that was chosen.
    note: str = ""
    # The clips that it covered. If a peer covered fewer than we did, its seconds are scaled up.
    amount: int | None = None


@dataclass(frozen=True)
class Contender:
    """`prepare(**arguments)` loads and warms up in a process of its own, and returns what is timed.

    It is a function at the top of a module, and its arguments are plain values or paths (given as strings).
    """

    prepare: Callable[..., Callable[[], Turn | None]]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    # Another environment's interpreter.
    python: str | None = None
    # For one that takes too long to repeat.
    max_turns: int | None = None

    def order(self) -> str:
        where = [self.prepare.__module__, self.prepare.__name__]
        return json.dumps([*where, dict(self.arguments)], default=str)


@dataclass(frozen=True)
class Row:
    """A line of the table: the contender `ours`, beside the fastest of `peers` that is as accurate."""

    work: str
    ours: str
    peers: Sequence[str]
    target: float
    # The contender whose WER is that of full precision.
    fp32: str | None = None


@dataclass(frozen=True)
class Comparison:
    """Contenders that take turns. Rows may share them."""

    # What `--only` matches, such as training/an4/whisper-tiny. A new result replaces that of the same name.
    name: str
    contenders: Mapping[str, Contender]
    rows: Sequence[Row]
    # The true texts, for WER, and their language.
    references: Callable[[], Sequence[str]] | None = None
    language: str | None = "en"
    # Runs first, in a process of its own, to convert weights or train a model.
    before: Contender | None = None


def short_name(model: str) -> str:
    return Path(model).name
