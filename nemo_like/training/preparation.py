"""From a run's settings to its model, data and module. Only the cache is written."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nemo_like.data.corpus import Corpus
from nemo_like.data.index import RowIndex
from nemo_like.data.sources.reading import source_files
from nemo_like.files import PathLike
from nemo_like.formats.load import model_files
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.training import defaults
from nemo_like.training.build_model import build_module, default_language, starting_model, warn_of_text_faults
from nemo_like.training.config import Settings
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.distill.course import Distillation
from nemo_like.training.identity import identify
from nemo_like.training.module import SpeechModule


def _build_data(
    model: Model,
    settings: Settings,
    rows: RowIndex | None,
    val: RowIndex | None,
    tested: RowIndex | None,
    course: Distillation,
) -> SpeechDataModule:
    options: dict[str, Any] = dataclasses.asdict(settings.data)
    # The run does its labelling last, once all else has been checked.
    options |= {"replay": None, "style": "as_written"}
    options |= {"train": rows, "val": val, "test": tested, "language": default_language(settings)}
    for name in ("probe_memory", "general"):
        del options[name]
    if settings.model.pretrained is None and options["speed_change"] is None:
        options["speed_change"] = defaults.NEW_MODEL_SPEED_CHANGE
    distilled = None
    if rows is None:
        options["train"], options["val"], distilled = course.distilled()
    # A student's general speech may be its own validation clips.
    if (rows is not None or settings.data.general) and (general := course.general_rows()):
        options["general"] = {course.general_setting: general}
    data = SpeechDataModule(model, **options, seed=settings.seed)
    data.distilled = distilled
    return data


@dataclass(frozen=True)
class Prepared:
    settings: Settings
    rows: RowIndex | None
    module: SpeechModule
    data: SpeechDataModule
    test: Corpus | None
    course: Distillation
    identity: dict[str, Any]

    def starting_model(self) -> Model:
        """A fresh copy, which is the same each time."""
        return starting_model(self.settings, self.rows)

    def files(self) -> Iterator[PathLike]:
        """All that the run reads."""
        model, data = self.settings.model, self.data
        yield from (
            path for name in (model.pretrained, model.tokenizer) if name for path in model_files(name)
        )
        yield from filter(None, [self.settings.data.noise])
        corpora = filter(None, (data.train_corpus, data.val_corpus, self.test))
        for index in {*(corpus.original for corpus in corpora), *self.course.collections()}:
            yield from (path for part in index.sources for path in source_files(part.source, ()))


def prepare(settings: Settings, device: torch.device, labels: Path | None, *, is_unsifted: bool) -> Prepared:
    """A teacher works on `device`, unless its labels are in the cache, or a resumed run's `labels`."""
    is_new, sources = settings.model.pretrained is None, settings.data
    if not is_new and (settings.model.encoder or settings.model.decoder):
        warn("model.pretrained has its own sizes, so model.encoder and model.decoder are not used.")

    def open_sources(name: str, needs_text: bool = True) -> RowIndex | None:
        if (given := getattr(sources, name)) is None:
            return None
        return RowIndex.open(
            f"data.{name}", given, sources.codec, needs_text=needs_text, is_unsifted=is_unsifted
        )

    rows, val = (None if settings.teacher.labels_train else open_sources(name) for name in ("train", "val"))
    tested = open_sources("test")
    model = starting_model(settings, rows)
    module = build_module(model, settings)
    course = Distillation(settings, model, device, labels, open_sources)
    if tested is not None:
        course.refuse_overlap(tested, "data.test")
    data = _build_data(model, settings, rows, val, tested, course)
    test = data.test_corpus
    held_out = "the rows held out of data.train (or set data.val)" if data.held_out_by else "data.val"
    course.refuse_overlap((data.val_corpus[row] for row in data.val_rows.tolist()), held_out)
    data.restyle(sources.style, course.store)
    warn_of_text_faults(data.train_corpus.stats, is_new_model=is_new, is_restyled=bool(data.train_style))
    data.replay = course.replay(data.batching.seconds)
    identity = identify(settings, model, data, test) | {
        "teacher_prompts": course.prompts(),
        "is_unsifted": is_unsifted,
    }
    return Prepared(settings, rows, module, data, test, course, identity)
