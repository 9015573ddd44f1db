"""From a run's settings to its model, data and module. Only the cache is written."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nemo_like.data.collection import Collection
from nemo_like.formats.models import load_model
from nemo_like.model import Model
from nemo_like.progress import warn
from nemo_like.training import defaults
from nemo_like.training.adapting import LoraOptions
from nemo_like.training.corpus import Corpus
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.identity import identify
from nemo_like.training.module import SpeechModule
from nemo_like.training.new_languages import add_languages, only_code
from nemo_like.training.overlap import warn_of_trained_on
from nemo_like.training.scratch import new_model
from nemo_like.training.settings import Settings
from nemo_like.training.teaching.course import Course
from nemo_like.training.texts import sample_text, warn_of_text_faults


def _default_language(settings: Settings) -> str | None:
    return settings.data.language or only_code(settings.model.add_languages)


def _starting_model(settings: Settings, rows: Collection | None) -> Model:
    """With no `rows`, the text is the model's own to write."""
    options, language = settings.model, _default_language(settings)
    if options.pretrained is None:
        assert rows is not None
        return new_model(options, rows, language, settings.seed)
    model = load_model(options.pretrained)
    if rows is not None:
        sample_of = lambda code: sample_text(rows, language, code).lines  # noqa: E731
        add_languages(model, options.add_languages, sample_of, options.vocab_size)
    return model


def _build_module(model: Model, settings: Settings) -> SpeechModule:
    optim, lora = settings.optim, settings.model.lora
    by_size = defaults.learning_rate if settings.model.pretrained else defaults.new_model_rate
    usual = (
        optim.lr_scale * by_size(model.num_parameters) * (1 if lora.rank is None else LoraOptions.RATE_FACTOR)
    )
    return SpeechModule(
        model,
        lr=float(f"{usual:.3g}") if optim.lr is None else optim.lr,
        warmup_steps=optim.warmup_steps,
        weight_decay=optim.weight_decay,
        window=settings.model.window,
        decode_window=settings.model.decode_window,
        spec_augment=settings.model.spec_augment,
        token_dropout=settings.model.token_dropout,
        loss_on_prompt=settings.model.loss_on_prompt,
        activation_checkpointing=settings.model.activation_checkpointing,
        compile=settings.model.compile,
        metric=settings.validation.metric,
        normalizer=settings.validation.normalizer,
        freeze=settings.model.freeze,
        lora=None if lora.rank is None else dataclasses.asdict(lora),
    )


def _build_data(
    model: Model, settings: Settings, rows: Collection | None, course: Course
) -> SpeechDataModule:
    options: dict[str, Any] = dataclasses.asdict(settings.data)
    # The run does its labelling last, once all else has been checked.
    options |= {"train": rows, "language": _default_language(settings), "replay": None, "style": "as_written"}
    for name in ("test", "probe_memory", "general"):
        del options[name]
    if settings.model.pretrained is None and options["speed_change"] is None:
        options["speed_change"] = defaults.NEW_MODEL_SPEED_CHANGE
    distilled = None
    if rows is None:
        options["train"], options["val"], distilled = course.distilled()
    data = SpeechDataModule(model, **options, seed=settings.seed)
    data.distilled = distilled
    return data


@dataclass(frozen=True)
class Prepared:
    settings: Settings
    rows: Collection | None
    module: SpeechModule
    data: SpeechDataModule
    test: Corpus | None
    course: Course
    identity: dict[str, Any]

    def starting_model(self) -> Model:
        """A fresh copy, which is the same each time."""
        return _starting_model(self.settings, self.rows)


def prepare(settings: Settings, device: torch.device, labels: Path) -> Prepared:
    """A teacher works on `device`, unless its `labels` are in that folder or in the cache."""
    is_new, sources = settings.model.pretrained is None, settings.data
    if not is_new and (settings.model.encoder or settings.model.decoder):
        warn("model.pretrained has its own sizes, so model.encoder and model.decoder are not used.")
    is_distilled = settings.teacher.labels_train
    rows = None if is_distilled else Collection.open("data.train", sources.train, sources.codec)
    tested = None if sources.test is None else Collection.open("data.test", sources.test, sources.codec)
    model = _starting_model(settings, rows)
    module = _build_module(model, settings)
    course = Course(settings, model, device, labels)
    if tested is not None:
        course.refuse_overlap((row for span in tested.spans() for row in tested.rows(*span)), "data.test")
    data = _build_data(model, settings, rows, course)
    test = None if tested is None else Corpus(tested, model, data.language)
    held_out = "the rows held out of data.train (or set data.val)" if data.held_out_by else "data.val"
    course.refuse_overlap((data.val_corpus[row] for row in data.val_rows.tolist()), held_out)
    warn_of_trained_on(course.general_rows(), data.train_corpus, data.train_rows)
    data.restyle(sources.style, course.store)
    warn_of_text_faults(
        data.train_corpus.survey.facts, is_new_model=is_new, is_restyled=bool(data.train_style)
    )
    data.replay = course.replay(data.batching.seconds)
    return Prepared(settings, rows, module, data, test, course, identify(settings, model, data, test))
