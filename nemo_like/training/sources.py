"""A run's sources with all their text: the user's rows, a teacher's labels, and spoken `data.text`.

The order of the work is this file's job. What is quick to check comes first, and the teacher's labelling,
which can take hours, comes last, unless the model's vocabulary is to be learnt from the labels.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nemo_like.data.augment import Augmentation
from nemo_like.data.corpus import Corpus
from nemo_like.data.index import RowIndex
from nemo_like.errors import InputError
from nemo_like.files import PathLike, write_lines
from nemo_like.formats.load import model_files
from nemo_like.logging import notice
from nemo_like.model import Model
from nemo_like.training.build_model import default_language, starting_model
from nemo_like.training.config import Settings
from nemo_like.training.corpora import SyntheticSpeech
from nemo_like.training.distill.label_rows import describe_teacher, manifest_lines, sources_after_mending
from nemo_like.training.distill.replay import is_users_own
from nemo_like.training.distill.untranscribed import Teacher, hotwords_of, untranscribed_rows
from nemo_like.training.run_folder import RunFolder
from nemo_like.training.spoken_text import DESCRIPTION_FILE, TEXT_ONLY_DEFAULTS, SpokenText, TextToSpeak

# Beside sources that have weights, the spoken text gets this much of their sum.
_SPOKEN_WEIGHT = 0.25


def source_defaults(settings: Settings) -> dict[str, Any]:
    """The defaults that suit where the text comes from. Recipes and the user's settings outrank them."""
    if settings.data.text and not settings.data.train:
        return TEXT_ONLY_DEFAULTS
    return {}


class RunSources:
    """Making it opens the sources. Call `starting_model`, then `complete`, and `indexes` have their text.

    `earlier` is the record of a run that the command may continue. Unless it `may_differ`, another teacher
    or other audio is refused before it is labelled, with the error that `refuse` makes.
    """

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        device: torch.device,
        earlier: dict[str, Any] | None,
        *,
        may_differ: bool,
        refuse: Callable[[list[str]], InputError],
        start_ranks: Callable[[], None] | None,
    ) -> None:
        self._settings, self._folder, self._device, self._start_ranks = settings, folder, device, start_ranks
        self._earlier, self._refuse = None if may_differ else earlier, refuse
        self.is_unsifted = earlier is not None and earlier["is_unsifted"]
        self._text = TextToSpeak(settings) if settings.data.text else None
        self.indexes = self._open()
        # For rows that name none, if it is known before the data module reads them.
        self.language, self.is_detected = default_language(settings), False
        self.teacher: Teacher | None = None
        self.spoken: SpokenText | None = None
        self.synthetic: SyntheticSpeech | None = None
        self._needs_teacher = self._has_work_for_teacher()

    def _open(self) -> dict[str, RowIndex]:
        """They come before the model, which is slow to load, and whose tokenizer may be learnt from them."""
        data, teacher, indexes = self._settings.data, self._settings.teacher, {}
        has_text = not teacher.labels_train
        Augmentation(data).require_noise_folder()
        needs_text = {"train": has_text, "val": has_text, "test": True, "general": False, "replay": False}
        for name, is_needed in needs_text.items():
            sources = getattr(data, name)
            if sources is None or (name == "replay" and not is_users_own(sources)):
                continue
            indexes[name] = index = RowIndex.open(
                f"data.{name}",
                sources,
                data.codec,
                needs_text=is_needed,
                is_unsifted=self.is_unsifted,
                is_for_teacher=bool(teacher.pretrained) and name in ("train", "val"),
            )
            # Where no text is needed, a wrong path is taken for one recording that cannot be read.
            if not is_needed and not index.column("duration").any() and (row := index[0]).problem:
                raise InputError(f"data.{name} has no usable row. The first is {row.where}: {row.problem}")
        return indexes

    def _has_work_for_teacher(self) -> bool:
        if not self._settings.teacher.pretrained:
            return False
        if any(untranscribed_rows(self.indexes[name]) for name in ("train", "val") if name in self.indexes):
            return True
        notice("Every row has text, so teacher.pretrained has nothing to label.")
        return False

    def starting_model(self) -> Model:
        """A fresh copy, which is the same each time."""
        options = self._settings.model
        if self._needs_teacher and (options.pretrained is None or options.add_languages):
            self._label(self._open_teacher(None))
        return starting_model(
            self._settings, None if self._settings.teacher.labels_train else self.indexes.get("train")
        )

    def complete(self, model: Model) -> None:
        """Speaks the text and labels the audio, for the starting `model`."""
        teacher = self._open_teacher(model) if self._needs_teacher else None
        if self._text is not None:
            self.spoken = self._speak(self._text, model)
            self.synthetic = self._open_spoken(self.spoken)
        if teacher is not None:
            self._label(teacher)

    def _speak(self, text: TextToSpeak, model: Model) -> SpokenText:
        """A run that continues has its own copy, which no other machine or release would speak again."""
        self._folder.require_free(kept := self._folder.speech)
        if self._earlier is not None and not self._earlier["kept"].get("data.text"):
            raise self._refuse(["it has no data.text"])
        if self._earlier is None or not (kept / DESCRIPTION_FILE).exists():
            return text.speak(model, self.indexes.get("train"))
        if not text.is_spoken_in(spoken := SpokenText(kept)):
            raise self._refuse(["data.text or its voices changed"])
        return spoken

    def _open_spoken(self, spoken: SpokenText) -> SyntheticSpeech:
        own = self.indexes["train"].sources if "train" in self.indexes else []
        weight = _SPOKEN_WEIGHT * sum(one.source.spec.weight or 0 for one in own) or None
        if not own:
            self.language = self.language or spoken.language
        return spoken.open(weight)

    def _open_teacher(self, student: Model | None) -> Teacher:
        self._folder.require_free(self._folder.label_manifest)
        teacher = Teacher(
            self._settings,
            self.indexes,
            student,
            self._device,
            language=self.language,
            kept=self._folder.teacher_labels,
            start_ranks=self._start_ranks,
        )
        if self._earlier is not None and self._earlier["contents"].get("teacher") != teacher.digest:
            raise self._refuse(["the teacher, its settings or the audio that it labels changed"])
        return teacher

    def _label(self, teacher: Teacher) -> None:
        self.teacher, self._needs_teacher = teacher, False
        self.indexes |= teacher.label()
        if self.language is None:
            self.language, self.is_detected = teacher.language, True
        if teacher.places:
            notice(describe_teacher(teacher.summary))

    @property
    def is_mostly_labelled(self) -> bool:
        """Whether a teacher wrote the text of most of the audio in data.train."""
        if self.teacher is None or not self.teacher.places:
            return False
        train = self.indexes["train"]
        is_streamed = any(source.is_streamed for source in train.sources)
        return not is_streamed and 2 * self.teacher.labelled_seconds > train.column("duration").sum()

    def input_files(self) -> Iterator[PathLike]:
        """Those that the data module does not know of."""
        settings = self._settings
        names = (settings.model.pretrained, settings.model.tokenizer, settings.teacher.pretrained)
        yield from itertools.chain.from_iterable(map(model_files, filter(None, names)))
        yield from (item for item in hotwords_of(settings) if not isinstance(item, str))
        yield from filter(None, [settings.data.text])

    def keep(self, train: Corpus) -> None:
        """Writes the run's own copies of the speech and the labels, and the manifest for mending those."""
        if self.spoken is not None:
            self.spoken.keep(self._folder.speech)
        if self.teacher is not None:
            self.teacher.keep(self._folder.teacher_labels)
            # One that is there already is this run's, and the user may have mended it in an editor.
            if self.teacher.places and not self._folder.label_manifest.exists():
                write_lines(self._folder.label_manifest, manifest_lines(train, self.teacher.places))

    def teacher_entry(self) -> dict[str, Any] | None:
        """report.json's `teacher`."""
        if self.teacher is None or not (places := self.teacher.places):
            return None
        specs = [one.source.spec for one in self.indexes["train"].sources]
        others = [spec for place, spec in enumerate(specs) if place not in places]
        return self.teacher.summary | {
            "next_train": sources_after_mending([specs[p] for p in places], others)
        }
