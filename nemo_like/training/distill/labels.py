"""The teacher's pseudo-labels: what they hold, their files, and the store that saves making them twice."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cache import cached_folder, digest_of, find_cached
from nemo_like.data.dataset import collate
from nemo_like.data.loading import load_audio
from nemo_like.files import require_version, staged_folder, to_json, write_lines
from nemo_like.formats.weights import read_tensors, reading, write_tensors
from nemo_like.inference.language import detect_languages
from nemo_like.inference.prepare import PreparedModel, prepare
from nemo_like.model import Model
from nemo_like.nn.attention import length_mask
from nemo_like.nn.loss import SoftTargets
from nemo_like.training.distill.shared_work import SharedWork
from nemo_like.training.distill.speech import Span, UnlabelledSpeech
from nemo_like.training.placement import held_precision, host_copy, model_on

FORMAT_VERSION = 1
_EXAMPLES_FILE, _TARGETS_FILE, STYLES_FILE = "lessons.json", "targets.safetensors", "styles.json"
_LANGUAGES_FILE = "languages.json"
LABEL_FILES = (_EXAMPLES_FILE, _TARGETS_FILE, STYLES_FILE, _LANGUAGES_FILE)
# Raise it when the teacher would label the same speech in another way. A run keeps the labels that it has.
_REVISION = 2

# Writes labels that have been made into a folder.
Writer = Callable[[Path], None]


@dataclass(frozen=True)
class Example:
    """A piece of audio, and the tokens that the teacher gave it. The fields' names are stored."""

    # The stretches of speech that are laid end to end. With none, the sound is white noise at `noise_level`.
    spans: Sequence[Span]
    seconds: float
    noise_level: float = 0.0
    # Whether its features are padded with zeros, as other runtimes do, and not its audio with silence.
    is_blank_padded: bool = False
    # The teacher fills in the rest. The tokens are the prompt, the text and the end token.
    language: str = ""
    tokens: Sequence[int] = ()
    prompt_length: int = 0
    # The index of the first token that is trained on, which may be in the prompt.
    first_target: int = 0

    def plain(self) -> dict[str, Any]:
        return vars(self) | {"spans": [list(span) for span in self.spans]}

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Example":
        fields = fields | {"spans": [Span(*span) for span in fields["spans"]]}
        return cls(**fields)

    @property
    def num_targets(self) -> int:
        return len(self.tokens) - self.first_target

    def load_audio(self, speech: UnlabelledSpeech) -> np.ndarray:
        """Raises InputError if a file cannot be read."""
        pieces = [load_audio(speech.sound(span)) for span in self.spans]
        return np.concatenate(pieces) if pieces else self.noise()

    def noise(self) -> np.ndarray:
        num_samples = round(self.seconds * SAMPLE_RATE)
        return self.noise_level * np.random.default_rng(num_samples).standard_normal(num_samples, np.float32)


class LabelledExample(NamedTuple):
    """An example, with the teacher's distribution for each of its targets."""

    example: Example
    targets: SoftTargets

    def plain(self) -> tuple[dict[str, Any], list[Tensor]]:
        """As values that load with no code. A slice is copied, or its whole batch would be saved with it."""
        return self.example.plain(), [tensor.clone() for tensor in self.targets]

    @classmethod
    def of(cls, fields: dict[str, Any], targets: Sequence[Tensor]) -> "LabelledExample":
        return cls(Example.of(fields), SoftTargets(*targets))


def collate_tokens(examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """The examples' padded tokens (rows, time), and which of them are targets (rows, time)."""
    tokens, lengths = collate([example.tokens for example in examples], 0, torch.long)
    firsts = torch.tensor([example.first_target for example in examples])
    return tokens, length_mask(lengths, tokens.shape[1]) & ~length_mask(firsts, tokens.shape[1])


def write_labels(
    folder: Path, labelled: Sequence[LabelledExample], problems: dict[str, str], num_dropped: int
) -> None:
    """Writes the folder that `PseudoLabels` reads."""
    targets = [one.targets for one in labelled] or [SoftTargets(torch.empty(0, 0), torch.empty(0, 0))]
    write_tensors(folder / _TARGETS_FILE, SoftTargets(*map(torch.cat, zip(*targets, strict=True)))._asdict())
    content = {
        "format_version": FORMAT_VERSION,
        "problems": problems,
        "num_dropped": num_dropped,
        "lessons": [one.example.plain() for one in labelled],
    }
    write_lines(folder / _EXAMPLES_FILE, [to_json(content)])


def read_label_file(path: Path, newest_version: int) -> dict[str, Any]:
    with reading(path):  # `read_json` would refuse it, as longer than a file of the user's may be.
        content = json.loads(path.read_bytes())
        require_version(content, newest_version, path)
        return content


class PseudoLabels:
    """The sequence of examples that a teacher labelled, with their soft targets, read from a folder."""

    def __init__(self, folder: Path) -> None:
        stored = read_label_file(folder / _EXAMPLES_FILE, FORMAT_VERSION)
        with reading(folder):
            self._examples = [*map(Example.of, stored["lessons"])]
            # Where each unreadable clip is, and the reason.
            self.problems: dict[str, str] = stored["problems"]
            self.num_dropped: int = stored["num_dropped"]
            # All the examples' targets in turn: (targets, choices).
            self._targets = SoftTargets(**read_tensors(folder / _TARGETS_FILE))
        self._first_rows = [0, *itertools.accumulate(example.num_targets for example in self._examples)]

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, number: int) -> Example:
        return self._examples[number]

    def __iter__(self) -> Iterator[Example]:
        return iter(self._examples)

    def targets(self, numbers: Sequence[int]) -> SoftTargets:
        """Those of the examples with these numbers, in turn: (targets, choices)."""
        rows = [row for n in numbers for row in range(self._first_rows[n], self._first_rows[n + 1])]
        return SoftTargets(*(tensor[rows] for tensor in self._targets))

    def mix_in_true_language(self, language_tokens: Collection[int], alpha: float) -> None:
        """Where an example's first target is its language, mixes `alpha` of it into the soft target."""
        ids, log_probs = (tensor.clone() for tensor in self._targets)
        for example, row in zip(self._examples, self._first_rows, strict=False):
            if example.spans and (token := example.tokens[example.first_target]) in language_tokens:
                if token not in ids[row]:
                    ids[row, -1] = token
                mixed = (1 - alpha) * log_probs[row].float().exp() + alpha * (ids[row] == token)
                log_probs[row] = mixed.log().clamp(min=-1e4, max=0)
        self._targets = SoftTargets(ids, log_probs)


class LabelStore:
    """Finds the labels that `model` has made, or has it make them on `device` and caches them.

    `run_labels` is a resumed run's own copy. It comes first, since labels differ a little by processor.
    `switched_off` gives the starting model while adapters are trained, on the weights that they share.
    `start_ranks` is called before labelling that the ranks can divide.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        run_labels: Path | None = None,
        switched_off: Callable[[torch.device], Model] | None = None,
        start_ranks: Callable[[], None] | None = None,
    ) -> None:
        self.model, self.device, self._run_labels = model, device, run_labels
        self._switched_off, self.start_ranks = switched_off, start_ranks
        self._cached: dict[str, Path] = {}
        self._teacher: Model | None = None
        self.is_teacher_retained = False

    def retain_teacher(self) -> None:
        """Call it before training, if `teacher` is needed during it. Without adapters, that takes a copy."""
        self.is_teacher_retained = True
        if self._switched_off is None and self._teacher is None:
            self._teacher = host_copy(self.model, self.device)

    def teacher(self) -> Model:
        """The starting model on the device, whatever training has done since. Drop it before the next step.

        So a copy is on a card only between batches, in the room that their half-precision weights have left.
        """
        if self._teacher is None:
            assert self._switched_off is not None
            model = self._switched_off(self.device)
            self._teacher = prepare(model, held_precision(model))
        elif not isinstance(self._teacher, PreparedModel):
            model = prepare(model_on(self.device, self._teacher), "auto")
            if self.device.type == "cuda":
                return model
            self._teacher = model
        return self._teacher

    def release_teacher(self) -> None:
        self._teacher = None

    def detect_languages(self, audio: Sequence[np.ndarray]) -> list[str]:
        """The language of each clip. It is kept as labels are, so that ranks and resumed runs agree on it."""

        def label(model: Model, work: SharedWork) -> Writer:
            [(_, languages)] = work.map(lambda _: detect_languages(model, audio), ["languages"])
            content = {"format_version": FORMAT_VERSION, "languages": languages}
            return lambda folder: write_lines(folder / _LANGUAGES_FILE, [to_json(content)])

        def details() -> list[str]:
            return [hashlib.sha256(samples.tobytes()).hexdigest() for samples in audio]

        # Another machine's decoder may give other samples, but not other lengths.
        path = self.folder(["languages", [*map(len, audio)]], details, label) / _LANGUAGES_FILE
        with reading(path):
            return read_label_file(path, FORMAT_VERSION)["languages"]

    def folder(
        self,
        key_parts: Sequence[object],
        details: Callable[[], object],
        label: Callable[[Model, SharedWork], Writer],
    ) -> Path:
        """The folder of some labels. If there is none, each rank calls `label` with the model on its device.

        `key_parts` tell apart the labels of one run. The cache serves all runs, so it also needs the
        `details`: everything else that the labels depend on.
        """
        model = self.model
        tokenizer = hashlib.sha256(b"".join(model.tokenizer.files().values())).hexdigest()
        decoding = [model.window, model.suppressed_tokens, model.suppressed_first_tokens]
        key = digest_of([model.digest(), tokenizer, decoding, *key_parts])
        if self._run_labels is not None and (self._run_labels / key).is_dir():
            return self._run_labels / key

        cache_key = ["labels", _REVISION, key, model.prompt.settings(), details()]
        if (folder := find_cached(cache_key)) is None:
            work = SharedWork(cache_key, self.start_ranks)
            folder = cached_folder(cache_key, label(model_on(self.device, model), work))
        self._cached[key] = folder
        return folder

    def keep(self, run_labels: Path) -> None:
        """Copies the labels that came from the cache into a run's folder."""
        for key, folder in self._cached.items():
            with staged_folder(run_labels / key) as staging:
                for file in folder.iterdir():
                    shutil.copyfile(file, staging / file.name)
