"""What the teacher said of each example, and the folder that keeps it."""

import dataclasses
import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cache import cached_folder, digest_of
from nemo_like.data.dataset import collate
from nemo_like.data.loading import load_audio
from nemo_like.files import require_version, staged_folder, to_json, write_lines
from nemo_like.formats.weights import read_tensors, reading, write_tensors
from nemo_like.model import Model
from nemo_like.nn.attention import length_mask
from nemo_like.nn.loss import SoftTargets
from nemo_like.training.distill.speech import Span, UnlabelledSpeech

FORMAT_VERSION = 1
_LESSONS_FILE, _TARGETS_FILE = "lessons.json", "targets.safetensors"
STYLES_FILE = "styles.json"
LABEL_FILES = (_LESSONS_FILE, _TARGETS_FILE, STYLES_FILE)


@dataclass(frozen=True)
class Example:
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

    def audio(self, speech: UnlabelledSpeech) -> np.ndarray:
        """Raises InputError."""
        pieces = [load_audio(speech.sound(span)) for span in self.spans]
        return np.concatenate(pieces) if pieces else self.noise()

    def noise(self) -> np.ndarray:
        num_samples = round(self.seconds * SAMPLE_RATE)
        return self.noise_level * np.random.default_rng(num_samples).standard_normal(num_samples, np.float32)


def _read_listing(path: Path) -> dict[str, Any]:
    with reading(path):  # It may be longer than a file of the user's is allowed to be.
        return json.loads(path.read_bytes())


def target_mask(lessons: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """The lessons' tokens (rows, time), and which of them are targets."""
    tokens, lengths = collate([lesson.tokens for lesson in lessons], 0, torch.long)
    firsts = torch.tensor([lesson.first_target for lesson in lessons])
    return tokens, length_mask(lengths, tokens.shape[1]) & ~length_mask(firsts, tokens.shape[1])


class PseudoLabels:
    """Those that one teacher made of some speech, by one plan."""

    def __init__(self, folder: Path) -> None:
        stored = _read_listing(folder / _LESSONS_FILE)
        require_version(stored, FORMAT_VERSION, folder / _LESSONS_FILE)
        with reading(folder):
            self._lessons = [
                Example(**fields | {"spans": [Span(*span) for span in fields["spans"]]})
                for fields in stored["lessons"]
            ]
            # Each unreadable clip's place, and the reason.
            self.problems: dict[str, str] = stored["problems"]
            self.num_dropped: int = stored["num_dropped"]
            self._targets = SoftTargets(**read_tensors(folder / _TARGETS_FILE))
        self._starts = [0, *itertools.accumulate(len(one.tokens) - one.first_target for one in self._lessons)]

    def __len__(self) -> int:
        return len(self._lessons)

    def __getitem__(self, number: int) -> Example:
        return self._lessons[number]

    def __iter__(self) -> Iterator[Example]:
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
    folder: Path, taught: Sequence[tuple[Example, SoftTargets]], problems: dict[str, str], num_dropped: int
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


# Raise it when the teacher would label the same speech in another way. A run keeps the labels that it has.
_REVISION = 2


class LabelStore:
    """`model` labels on `device`. Labels differ a little by processor, so a run's `own` come first."""

    def __init__(self, model: Model, device: torch.device, own: Path | None = None) -> None:
        self.model, self.device, self._own = model, device, own
        self._cached: dict[str, Path] = {}

    def folder(
        self, question: Sequence[object], details: Callable[[], object], label: Callable[[Path], None]
    ) -> Path:
        """The one that `label` fills.

        `question` tells apart the labels of one run. The cache serves all runs, so it also needs the
        `details`: everything else that the labels depend on.
        """
        model = self.model
        tokenizer = hashlib.sha256(b"".join(model.tokenizer.files().values())).hexdigest()
        decodes = [model.window, model.suppressed_tokens, model.suppressed_first_tokens]
        key = digest_of([model.digest(), tokenizer, decodes, *question])
        if self._own is not None and (self._own / key).is_dir():
            return self._own / key

        def build(folder: Path) -> None:
            home = model.device
            model.network.to(self.device)
            label(folder)
            model.network.to(home)

        self._cached[key] = cached_folder(
            ["labels", _REVISION, key, model.prompt.settings(), details()], build
        )
        return self._cached[key]

    def keep(self, labels: Path) -> None:
        """Copies what came from the cache into a run's folder of them."""
        for key, folder in self._cached.items():
            with staged_folder(labels / key) as staging:
                for file in folder.iterdir():
                    shutil.copyfile(file, staging / file.name)
