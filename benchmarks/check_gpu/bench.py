"""What all the steps share: the sizes, the models and clips, the commands, and the figures that they give."""

import functools
import itertools
import json
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from benchmarks.check_gpu.random_whisper import Shape, write_random_whisper
from nemo_like import cli
from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.io import read_audio
from nemo_like.audio.samples import from_array
from nemo_like.data.index import RowIndex
from nemo_like.devices import has_fast_bf16
from nemo_like.formats import native
from nemo_like.training.build_model import starting_model
from nemo_like.training.compose import Command

_DEMO = Path(__file__).parents[2] / "examples" / "demo" / "train.jsonl"
_MIN_SECONDS, _MAX_SECONDS = 7.5, 8.5


@dataclass(frozen=True)
class Size:
    """How much work the steps do."""

    whispers: dict[str, Shape]
    # The settings that build Canary.
    canary: tuple[str, ...]
    # The models' one language. A run scores all the shipped speech in it, of which English has the most.
    language: str
    num_clips: int
    # The clips that are validated on, and that the CPU decodes too.
    num_compared: int
    num_steps: int
    # For Whisper's adapters. It lowers the loss, and leaves the random model's clock as it is.
    lr: float
    clips_per_step: int
    replay_hours: float


REAL = Size(
    {"large-v3": Shape(1_280, 20, 32, 32, 51_866), "turbo": Shape(1_280, 20, 32, 4, 51_866)},
    ("model=canary_1b",),
    language="en",
    num_clips=128,
    num_compared=3,
    num_steps=16,
    lr=2e-5,
    clips_per_step=32,
    replay_hours=0.08,
)
TOY = Size(
    {"large-v3": Shape(80, 2, 1, 2, 3_000), "turbo": Shape(80, 2, 1, 1, 3_000)},
    (
        "model=canary_tiny",
        "model.encoder.subsampling_channels=8",
        "model.decoder.max_positions=64",
        *(f"model.{side}.{size}" for side in ("encoder", "decoder") for size in ("width=32", "num_layers=1")),
    ),
    language="it",
    num_clips=4,
    num_compared=2,
    num_steps=6,
    lr=5e-4,
    clips_per_step=2,
    replay_hours=0.004,
)


@dataclass(frozen=True)
class Figure:
    """One measurement. Outside its bounds its step fails, unless they are only a target."""

    name: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    is_target: bool = False

    @property
    def verdict(self) -> str:
        if self.at_least is None and self.at_most is None:
            return ""
        # NaN is within no bound.
        is_within = (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )
        return "ok" if is_within else "missed" if self.is_target else "FAILED"


class Skipped(Exception):
    """A step that this machine cannot take, through no fault of its card."""


def command(*arguments: object) -> None:
    """Runs `nemo-like` with these arguments."""
    print("$ nemo-like", *arguments, flush=True)
    if code := cli.main([str(argument) for argument in arguments]):
        raise RuntimeError(f"nemo-like {arguments[0]} ended with code {code}.")


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@dataclass(frozen=True)
class Bench:
    """The device under test, and a folder in which each input is made when a step first asks for it."""

    device: torch.device
    size: Size
    folder: Path

    @property
    def has_card(self) -> bool:
        return self.device.type == "cuda"

    @property
    def half_precisions(self) -> tuple[str, ...]:
        """Those that the device computes in, its default first. At a toy size, a CPU may emulate bf16."""
        return ("fp16",) if self.has_card and not has_fast_bf16(self.device) else ("bf16", "fp16")

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """`make` writes a file or a folder. One that it leaves unfinished is not used."""
        if not (path := self.folder / name).exists():
            staging = Path(tempfile.mkdtemp(dir=self.folder), name)
            make(staging)
            staging.rename(path)
        return path

    def whisper(self, name: str) -> Path:
        texts = [row["text"] for row in read_rows(_DEMO)]
        shape, language = self.size.whispers[name], self.size.language
        return self.made(name, lambda path: write_random_whisper(path, shape, language, texts))

    def canary(self) -> Path:
        """With the weights that training from scratch begins with."""

        def write(path: Path) -> None:
            clips = self.clips()
            settings = Command(self.size.canary, {"data.train": str(clips), "out": str(path)}).settings()
            path.mkdir()
            native.write_folder(starting_model(settings, RowIndex.open("data.train", clips, None)), path)

        return self.made("canary", write)

    def clips(self) -> Path:
        """A manifest of clips of about 8 s, each of which is two of the demo's."""
        return self.made("clips", self._write_clips) / "all.jsonl"

    def few_clips(self) -> Path:
        """The first few of those."""
        return self.clips().with_name("few.jsonl")

    def _write_clips(self, folder: Path) -> None:
        folder.mkdir()
        load = functools.cache(lambda name: from_array(*read_audio(_DEMO.parent / name)))
        demo = read_rows(_DEMO)
        pairs = [
            (first, second)
            for first, second in itertools.combinations(demo, 2)
            if _MIN_SECONDS < first["duration"] + second["duration"] < _MAX_SECONDS
            and first["text"] != second["text"]
        ]
        lines = []
        for index, pair in enumerate(random.Random(0).sample(pairs, self.size.num_clips)):
            samples = np.concatenate([load(row["audio_filepath"]) for row in pair])
            soundfile.write(folder / f"{index}.wav", samples, SAMPLE_RATE)
            text = " ".join(row["text"] for row in pair)
            row = {"audio_filepath": f"{index}.wav", "duration": len(samples) / SAMPLE_RATE, "text": text}
            lines.append(json.dumps(row | {"lang": self.size.language}) + "\n")
        (folder / "all.jsonl").write_text("".join(lines))
        (folder / "few.jsonl").write_text("".join(lines[: self.size.num_compared]))
