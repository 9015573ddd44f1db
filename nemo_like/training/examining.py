"""Scores models on a run's data once its last step is done."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch

from nemo_like.data.corpus import Corpus
from nemo_like.data.loader import SampledBatch
from nemo_like.inference.evaluation import Evaluation, evaluate_rows
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.passages import Transcript
from nemo_like.model import Model
from nemo_like.text.scoring import Utterance
from nemo_like.training.comparing import Comparison, written_scores
from nemo_like.training.keeping import Keeping
from nemo_like.training.preparation import Prepared
from nemo_like.training.validation import Validation, by_source, choosing_precision

# A blend's loss is taken on this many validation batches at most.
_NUM_LOSS_BATCHES = 16


@contextmanager
def without_warnings() -> Iterator[None]:
    """A starting model may loop on every row, and rows that fail are named when the best one is tested."""
    logger = logging.getLogger("nemo_like")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _score(
    model: Model, corpus: Corpus, numbers: np.ndarray, normalizer: str, stage: str, precision: str
) -> Evaluation:
    rows = [corpus[number] for number in numbers.tolist()]
    evaluation = evaluate_rows(
        model, rows, DecodeOptions(precision=precision), normalizer=normalizer, stage=stage
    )
    pairs = zip(numbers.tolist(), evaluation.results, strict=True)
    sources = [corpus.collection.part_of(n) for n, result in pairs if isinstance(result.outcome, Transcript)]
    names = [part.name for part in corpus.collection.parts]
    evaluation.scores.update(by_source(evaluation.utterances, sources, names, normalizer))
    return evaluation


class Examiner:
    """Scores models on the first rank's device."""

    def __init__(self, run: Prepared, device: torch.device) -> None:
        self._run, self._device = run, device

    def placed(self, model: Model) -> Model:
        model.network.to(self._device)
        return model

    @cached_property
    def start(self) -> Model:
        return self.placed(self._run.starting_model())

    def written(self, utterances: list[Utterance]) -> dict[str, Any]:
        return written_scores(utterances, is_restyled=bool(self._run.data.train_style))

    def score(
        self, model: Model, corpus: Corpus, numbers: np.ndarray, stage: str, precision: str = "auto"
    ) -> Evaluation:
        normalizer = self._run.settings.validation.normalizer
        evaluation = _score(self.placed(model), corpus, numbers, normalizer, stage, precision)
        evaluation.scores.update(self.written(evaluation.utterances))
        return evaluation

    def validate(self, model: Model, stage: str) -> Evaluation:
        data, precision = self._run.data, choosing_precision(self.placed(model))
        with without_warnings():
            return self.score(model, data.val_corpus, data.val_rows, stage, precision)

    @cached_property
    def _loss_batches(self) -> list[SampledBatch]:
        with without_warnings():
            return self._run.data.val_batches(_NUM_LOSS_BATCHES)

    def loss(self, model: Model) -> float | None:
        """On the validation data. None if every row is too long to have one."""
        objective = self._run.module.objective
        sums = [
            objective.validation_loss(model, b.to(self._device), model.window) for b in self._loss_batches
        ]
        num_targets = sum(count for _, count in sums)
        return sum(loss for loss, _ in sums) / num_targets if num_targets else None

    def keeping(self, first: Validation) -> Keeping:
        run, data = self._run, self._run.data
        is_choosing = run.settings.validation.guard
        keeping = Keeping(
            self.start,
            first.utterances,
            [data.val_corpus[number] for number in data.val_rows.tolist()],
            run.course.held_out_rows(),
            normalizer=run.settings.validation.normalizer,
            precision=choosing_precision(self.start) if is_choosing else "auto",
            is_restyled=bool(data.train_style),
        )
        if (replay := keeping.comparisons.get("held_out_replay")) is not None:
            run.course.count("data.replay", replay.problems)
        return keeping

    def general(self) -> Comparison | None:
        """Of data.general, or of a student's own clips. None if there are none that can be read."""
        settings, course = self._run.settings, self._run.course
        if not (settings.data.general or settings.teacher.labels_train) or not (
            rows := course.general_rows()
        ):
            return None
        general = Comparison.of_rows(
            rows,
            self.start,
            stage="Testing on general speech",
            normalizer=settings.validation.normalizer,
            is_timed=settings.teacher.labels_train,
        )
        course.count(course.general_setting, general.problems)
        return general if len(general.problems) < len(rows) else None
