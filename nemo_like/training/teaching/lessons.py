"""What the teacher said of each example, and the folder that keeps it."""

import dataclasses
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.dataset import collate
from nemo_like.data.loading import load_audio
from nemo_like.files import require_version, to_json, write_lines
from nemo_like.formats.weights import read_tensors, reading, write_tensors
from nemo_like.nn.distillation import SoftTargets
from nemo_like.nn.layers import length_mask
from nemo_like.training.teaching.speech import Span, Speech

FORMAT_VERSION = 1
_LESSONS_FILE, _TARGETS_FILE = "lessons.json", "targets.safetensors"


@dataclass(frozen=True)
class Lesson:
    # Laid end to end. With none, the sound is white noise at `noise_level`.
    spans: Sequence[Span]
    seconds: float
    noise_level: float = 0.0
    is_blank_padded: bool = False
    # The rest is the teacher's.
    language: str = ""
    # The prompt, the text and the end token.
    tokens: Sequence[int] = ()
    prompt_length: int = 0
    first_target: int = 0

    def audio(self, speech: Speech) -> np.ndarray:
        """Raises InputError."""
        pieces = [load_audio(speech.sound(span)) for span in self.spans]
        return np.concatenate(pieces) if pieces else self.noise()

    def noise(self) -> np.ndarray:
        num_samples = round(self.seconds * SAMPLE_RATE)
        return self.noise_level * np.random.default_rng(num_samples).standard_normal(num_samples, np.float32)


def _read_listing(path: Path) -> dict[str, Any]:
    with reading(path):  # It may be longer than a file of the user's is allowed to be.
        return json.loads(path.read_bytes())


def target_mask(lessons: Sequence[Lesson]) -> tuple[Tensor, Tensor]:
    """The lessons' tokens (rows, time), and which of them are targets."""
    tokens, lengths = collate([lesson.tokens for lesson in lessons], 0, torch.long)
    firsts = torch.tensor([lesson.first_target for lesson in lessons])
    return tokens, length_mask(lengths, tokens.shape[1]) & ~length_mask(firsts, tokens.shape[1])


class Lessons:
    """Those that one teacher made of some speech, by one plan."""

    def __init__(self, folder: Path) -> None:
        stored = _read_listing(folder / _LESSONS_FILE)
        require_version(stored, FORMAT_VERSION, folder / _LESSONS_FILE)
        with reading(folder):
            self._lessons = [
                Lesson(**fields | {"spans": [Span(*span) for span in fields["spans"]]})
                for fields in stored["lessons"]
            ]
            # Each unreadable clip's place, and the reason.
            self.problems: dict[str, str] = stored["problems"]
            self.num_dropped: int = stored["num_dropped"]
            self._targets = SoftTargets(**read_tensors(folder / _TARGETS_FILE))
        self._starts = [0, *itertools.accumulate(len(one.tokens) - one.first_target for one in self._lessons)]

    def __len__(self) -> int:
        return len(self._lessons)

    def __getitem__(self, number: int) -> Lesson:
        return self._lessons[number]

    def __iter__(self) -> Iterator[Lesson]:
        return iter(self._lessons)

    def lean_towards_languages(self, tokens: Collection[int], share: float) -> None:
        """Where a lesson's first target is one of these language `tokens`, gives it `share` of the weight."""
        ids, log_probs = (tensor.clone() for tensor in self._targets)
        for lesson, row in zip(self._lessons, self._starts, strict=False):
            if lesson.spans and (token := lesson.tokens[lesson.first_target]) in tokens:
                if token not in ids[row]:
                    ids[row, -1] = token
                mixed = (1 - share) * log_probs[row].float().exp() + share * (ids[row] == token)
                log_probs[row] = mixed.log().clamp(min=-1e4, max=0)
        self._targets = SoftTargets(ids, log_probs)

    def targets(self, numbers: Sequence[int]) -> SoftTargets:
        rows = [row for n in numbers for row in range(self._starts[n], self._starts[n + 1])]
        return SoftTargets(*(tensor[rows] for tensor in self._targets))


def write_lessons(
    folder: Path, taught: Sequence[tuple[Lesson, SoftTargets]], problems: dict[str, str], num_dropped: int
) -> None:
    lessons, targets = [lesson for lesson, _ in taught], [own for _, own in taught]
    targets = targets or [SoftTargets(torch.empty(0, 0), torch.empty(0, 0))]
    joined = SoftTargets(*map(torch.cat, zip(*targets, strict=True)))
    write_tensors(folder / _TARGETS_FILE, joined._asdict())
    content = {
        "problems": problems,
        "num_dropped": num_dropped,
        "lessons": [*map(dataclasses.asdict, lessons)],
    }
    write_lines(folder / _LESSONS_FILE, [to_json({"format_version": FORMAT_VERSION, **content})])
