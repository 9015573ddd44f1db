"""Scores trained models beside the starting one, to see what they learnt and what they lost.

`FinalEvaluator` scores a model on the run's own data. `RetentionSuite` scores it on speech that training may
have harmed: general speech, other languages, and the user's own clips joined.
"""

import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.corpus import Corpus
from nemo_like.data.cuts import Row, slots_of, text_of
from nemo_like.data.loader import SampledBatch
from nemo_like.data.loading import load_audio
from nemo_like.errors import Problem
from nemo_like.inference.evaluate import Evaluation, as_utterance, evaluate_rows
from nemo_like.inference.inputs import Clip, clip_of
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.results import Statistics, Transcript
from nemo_like.inference.transcribe import transcribe_clips
from nemo_like.model import Model
from nemo_like.nn.sparse_window import cheapest_like
from nemo_like.text.comparison import ErrorCounts, clear_rise
from nemo_like.text.metrics import Utterance, count_errors, percent, score, words_of
from nemo_like.text.style import is_bare
from nemo_like.text.words import with_leading_space
from nemo_like.training.candidates import Candidates
from nemo_like.training.config import Settings
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.distill.replay import shipped_test_rows
from nemo_like.training.module import SpeechModule
from nemo_like.training.objective import choosing_precision
from nemo_like.training.validation import Validation, by_source

# A loss is taken on this many validation batches at most.
_NUM_LOSS_BATCHES = 16
_NUM_DICTATIONS = 4
# In samples: the silence after each clip of a dictation.
_PAUSE = SAMPLE_RATE // 4
# In points of WER: what a model may lose, and still not count as worse.
_ALLOWANCE, _WIDE_ALLOWANCE = 1.0, 3.0
# Stock models too end a window early now and then.
_EARLY_ENDS_ALLOWED = 2
_REPORTED_SCORES = ("wer", "wer_interval", "cer", "raw_wer", "written_wer", "num_utterances", "num_words")
# What a model can be worse at: its name in report.json, and in a sentence.
_REGRESSIONS = {
    "general": "general speech",
    "held_out_replay": "speech held out of data.replay",
    "synthetic": "synthetic general speech",
    "other_languages": "other languages",
    "joined": "your clips joined",
    "as_written": "text as written",
}


class FinalEvaluator:
    """Scores the `candidates` on a run's data once its last step is done."""

    def __init__(
        self, settings: Settings, module: SpeechModule, data: SpeechDataModule, candidates: Candidates
    ) -> None:
        self.settings, self.module, self.data, self.candidates = settings, module, data, candidates
        self.normalizer, self.is_restyled = settings.validation.normalizer, bool(data.train_style)

    @property
    def start(self) -> Model:
        """The starting model, in place of the last candidate."""
        return self.candidates.model(0)

    def evaluate(
        self, model: Model, corpus: Corpus, numbers: np.ndarray, stage: str, precision: str = "auto"
    ) -> Evaluation:
        """Scores the corpus's rows of these numbers. `stage` names the work on the progress bar."""
        rows, options = [corpus[number] for number in numbers.tolist()], DecodeOptions(precision=precision)
        found = evaluate_rows(model, rows, options, normalizer=self.normalizer, stage=stage)
        sources = [
            corpus.index.source_of(number)
            for number, result in zip(numbers.tolist(), found.results, strict=True)
            if isinstance(result.outcome, Transcript)
        ]
        names = [source.name for source in corpus.index.sources]
        scores = found.scores | by_source(found.utterances, sources, names, self.normalizer)
        scores = with_written_wer(scores, found.utterances, is_restyled=self.is_restyled)
        return dataclasses.replace(found, scores=scores)

    def validate(self, model: Model, stage: str) -> Evaluation:
        precision = choosing_precision(model)
        with without_warnings():
            return self.evaluate(model, self.data.val_corpus, self.data.val_rows, stage, precision)

    def validation_loss(self, model: Model) -> float | None:
        """None if every row is too long to have one."""
        loss_of = self.module.objective.validation_loss
        sums = [loss_of(model, batch.to(model.device), model.window) for batch in self._loss_batches]
        num_targets = sum(count for _, count in sums)
        return sum(loss for loss, _ in sums) / num_targets if num_targets else None

    @cached_property
    def _loss_batches(self) -> list[SampledBatch]:
        with without_warnings():
            return self.data.val_batches(_NUM_LOSS_BATCHES)


@contextmanager
def without_warnings() -> Iterator[None]:
    """A starting model may loop on every row, and rows that fail are named when the best one is tested."""
    logger = logging.getLogger("nemo_like")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


class _Baseline:
    """Some clips, and the starting model's result on them, `before`, to compare trained models with.

    If a clip has no reference, all are scored against the starting model's own text, which is called drift.
    """

    def __init__(
        self,
        clips: Sequence[Clip],
        references: Sequence[str | None],
        evaluator: FinalEvaluator,
        *,
        name: str,
        precision: str = "auto",
        may_sample: bool = False,
        is_restyled: bool = False,
        is_timed: bool = False,
    ) -> None:
        """`name` is the set's in report.json. `may_sample` saves most of a full window's time.

        With `is_timed`, the scores have the speed too.
        """
        self._clips, self._references, self._name = clips, references, name
        self._normalizer, self._options = evaluator.normalizer, DecodeOptions(precision=precision)
        self._is_restyled, self._is_timed, self._may_sample = is_restyled, is_timed, may_sample
        self.measure = "drift" if None in references else "wer"
        outcomes, statistics = self._transcribe(evaluator.start, "the starting model")
        # The clips that could not be read.
        self.problems = [outcome for outcome in outcomes if isinstance(outcome, Problem)]
        if self.measure == "drift":
            self._references = [getattr(outcome, "text", None) for outcome in outcomes]
        self.before = self._score(evaluator.start, outcomes, statistics)

    @classmethod
    def of_rows(cls, rows: Sequence[Row], evaluator: FinalEvaluator, **options: Any) -> "_Baseline":
        clips = [clip_of(row, DecodeOptions(), None) for row in rows]
        return cls(clips, [text_of(row.cut) for row in rows], evaluator, **options)

    def evaluate(self, model: Model) -> Validation:
        return self._score(model, *self._transcribe(model, "a trained model"))

    def report_entry(self, after: Validation) -> dict[str, Any]:
        return {"measure": self.measure, "before": self.before.scores, "after": after.scores}

    def _transcribe(self, model: Model, label: str) -> tuple[list[Transcript | Problem], Statistics]:
        statistics, options = Statistics(), self._options
        if self._is_timed:  # The first clip pays for getting the model ready, which is no part of its speed.
            transcribe_clips(model, [min(self._clips, key=lambda clip: clip.duration)], options)
        if self._may_sample:
            options = dataclasses.replace(options, window=cheapest_like(model.network.encoder, model.window))
        stage = f"Testing {label} on {_REGRESSIONS[self._name]}"
        outcomes = transcribe_clips(model, self._clips, options, stage=stage, statistics=statistics)
        return outcomes, statistics

    def _score(
        self, model: Model, outcomes: list[Transcript | Problem], statistics: Statistics
    ) -> Validation:
        utterances = [
            as_utterance(model, clip, reference, outcome)
            for clip, reference, outcome in zip(self._clips, self._references, outcomes, strict=True)
            if reference is not None and isinstance(outcome, Transcript)
        ]
        scores = with_written_wer(
            score(utterances, self._normalizer), utterances, is_restyled=self._is_restyled
        )
        scores = {key: scores[key] for key in _REPORTED_SCORES} | {
            "num_early_ends": statistics.num_early_ends
        }
        if self._is_timed:
            scores["rtfx"] = statistics.to_dict()["rtfx"]
        return Validation(scores, utterances)


@dataclass(frozen=True)
class Retention:
    """How much one model has kept of what the starting model could do."""

    # The figures before and after on each set of clips, under its name in report.json.
    entries: dict[str, dict[str, Any]]
    # What it is clearly worse at, and by how many points.
    regressions: dict[str, float]


class RetentionSuite:
    """The sets of clips on which a model must be no worse than the starting one.

    `first` is the starting model's validation. Making the suite decodes every set with that model.
    """

    def __init__(self, evaluator: FinalEvaluator, first: Validation) -> None:
        self._evaluator, self._first = evaluator, first
        settings, start = evaluator.settings, evaluator.start
        precision = choosing_precision(start) if settings.validation.guard else "auto"
        self._dictations = self._choose_dictations()
        self._baselines: dict[str, _Baseline] = {}
        with without_warnings():
            for name, rows in _shipped_sets(start).items():
                self._baselines[name] = _Baseline.of_rows(
                    rows, evaluator, name=name, precision=precision, may_sample=True
                )
            if rows := evaluator.data.distillation.held_out_rows():
                # A student's speed is measured on these, unless there is a data.general.
                is_timed = settings.teacher.labels_train and not settings.data.general
                self._baselines["held_out_replay"] = _Baseline.of_rows(
                    rows, evaluator, name="held_out_replay", precision=precision, is_timed=is_timed
                )
            if dictations := self._dictations.values():
                self._baselines["joined"] = _Baseline(
                    [_joined_clip(rows) for rows in dictations],
                    [_joined_text(text_of(row.cut) or "" for row in rows) for rows in dictations],
                    evaluator,
                    name="joined",
                    precision=precision,
                    is_restyled=evaluator.is_restyled,
                )
        if "held_out_replay" in self._baselines:
            evaluator.data.distillation.count("data.replay", self._baselines["held_out_replay"].problems)
        self._general = self._general_baseline()

    def _general_baseline(self) -> _Baseline | None:
        settings, distillation = self._evaluator.settings, self._evaluator.data.distillation
        is_student = settings.teacher.labels_train
        is_due = settings.data.general or (is_student and "held_out_replay" not in self._baselines)
        if not is_due or not (rows := distillation.general_rows()):
            return None
        baseline = _Baseline.of_rows(rows, self._evaluator, name="general", is_timed=is_student)
        distillation.count(distillation.general_setting, baseline.problems)
        return baseline if len(baseline.problems) < len(rows) else None

    def _choose_dictations(self) -> dict[str, list[Row]]:
        """A few groups of validation rows, each under the name of the clip that joins them."""
        data, readable = self._evaluator.data, {utterance.where for utterance in self._first.utterances}
        groups = _dictations(
            (row for row in data.corpora.val if row.where in readable), self._evaluator.start
        )
        return {_joined_clip(group).where: group for group in itertools.islice(groups, _NUM_DICTATIONS)}

    def measure(self, model: Model | None, validation: Validation) -> Retention:
        """`validation` is the model's own. None stands for the starting model, which is not decoded again."""
        entries, points = {}, {"as_written": self._written_rise(self._first, validation)}
        for name, baseline in self._baselines.items():
            with without_warnings():
                before, after = (
                    baseline.before,
                    baseline.before if model is None else baseline.evaluate(model),
                )
            if after.utterances:
                entries[name] = baseline.report_entry(after)
            if name == "joined":
                points[name] = self._joined_rise(before, after, validation)
            elif baseline.measure == "wer":  # Drift cannot tell a change for the better from a loss.
                allowance = _WIDE_ALLOWANCE if name == "other_languages" else _ALLOWANCE
                points[name] = self._rise(before.utterances, after.utterances, allowance)
            if name == "synthetic" and not points[name]:
                points["as_written"] += self._written_rise(before, after)
        return Retention(entries, {name: lost for name, lost in points.items() if lost > 0})

    def measure_general(self, model: Model) -> Retention:
        """On data.general, or else on a student's own held-out clips. These take no part in the choice."""
        if (baseline := self._general) is None:
            return Retention({}, {})
        after = baseline.evaluate(model)
        lost = baseline.measure == "wer" and self._rise(
            baseline.before.utterances, after.utterances, _ALLOWANCE
        )
        return Retention({"general": baseline.report_entry(after)}, {"general": lost} if lost else {})

    def _rise(self, before: Sequence[Utterance], after: Sequence[Utterance], allowance: float) -> float:
        normalizer = self._evaluator.normalizer
        return clear_rise(_word_errors(before, normalizer), _word_errors(after, normalizer), allowance)

    def _written_rise(self, before: Validation, after: Validation) -> float:
        is_restyled = self._evaluator.is_restyled
        old, new = (_written_errors(one.utterances, is_restyled=is_restyled) for one in (before, after))
        return clear_rise(old, new, _WIDE_ALLOWANCE)

    def _joined_rise(self, before: Validation, after: Validation, validation: Validation) -> float:
        """The worst of three signs that a model stops, or stumbles, between one clip and the next."""
        since_start = self._rise(before.utterances, after.utterances, _WIDE_ALLOWANCE)
        cost_of_joining = self._rise(self._singly(after, validation), after.utterances, _WIDE_ALLOWANCE)
        cost_at_start = self._rise(self._singly(before, self._first), before.utterances, 0.0)
        # Decoding mends an early end, but other runtimes do not.
        num_ends = after.scores["num_early_ends"] - before.scores["num_early_ends"]
        return max(since_start, cost_of_joining - cost_at_start, num_ends * (num_ends > _EARLY_ENDS_ALLOWED))

    def _singly(self, joined: Validation, validation: Validation) -> list[Utterance]:
        """The dictations again, with the texts that validation gave their clips one by one."""
        texts = {utterance.where: utterance.prediction for utterance in validation.utterances}
        return [
            dataclasses.replace(
                one, prediction=_joined_text(texts.get(row.where, "") for row in self._dictations[one.where])
            )
            for one in joined.utterances
        ]


def list_regressions(names: Iterable[str]) -> str:
    """The names as a part of a sentence, such as "general speech and other languages"."""
    *others, last = (_REGRESSIONS[name] for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def _shipped_sets(start: Model) -> dict[str, list[Row]]:
    if start.origin is None:  # A new model has nothing to keep.
        return {}
    rows = shipped_test_rows(start)
    # The voices for other languages are robotic, and their many errors would hide a loss in English.
    english = [row for row in rows if slots_of(row.cut)["source_lang"] == "en"]
    others = [row for row in rows if slots_of(row.cut)["source_lang"] != "en"]
    return dict(zip(("synthetic", "other_languages"), filter(None, (english, others)), strict=False))


def _dictations(rows: Iterable[Row], model: Model) -> Iterator[list[Row]]:
    """Groups of rows with one prompt that fill a window together, or pairs that overfill one."""
    waiting: dict[tuple[int, ...], list[Row]] = defaultdict(list)
    for row in rows:
        slots = model.prompt.resolve(slots_of(row.cut))
        if not text_of(row.cut) or _joined_seconds([row]) > model.max_seconds or model.prompt.is_timed(slots):
            continue
        group = waiting[tuple(model.prompt.encode(slots))]
        if len(group) > 1 and _joined_seconds([*group, row]) > model.max_seconds:
            yield list(group)
            group.clear()
        group.append(row)
    yield from (group for group in waiting.values() if len(group) > 1)


def _joined_seconds(rows: Sequence[Row]) -> float:
    return sum(row.cut.duration + _PAUSE / SAMPLE_RATE for row in rows if row.cut is not None)


def _joined_text(texts: Iterable[str]) -> str:
    return "".join(map(with_leading_space, texts)).strip()


def _joined_clip(rows: Sequence[Row]) -> Clip:
    def load() -> np.ndarray:
        return np.concatenate([np.pad(load_audio(row.cut), (0, _PAUSE)) for row in rows])

    where = f"{rows[0].where} and {len(rows) - 1} more"
    return Clip(where, _joined_seconds(rows), load, slots_of(rows[0].cut))


def with_written_wer(
    scores: dict[str, Any], utterances: Sequence[Utterance], *, is_restyled: bool
) -> dict[str, Any]:
    """The utterances' `scores`, completed with `raw_wer` and `written_wer`, which use no normaliser."""
    raw = scores["raw_wer"] if "raw_wer" in scores else _wer(_word_errors(utterances, "none"))
    written = _wer(_written_errors(utterances, is_restyled=True)) if is_restyled else raw
    return scores | {"raw_wer": raw, "written_wer": written}


def _word_errors(utterances: Sequence[Utterance], normalizer: str) -> ErrorCounts:
    return {u.where: count_errors(*words_of(u, normalizer)) for u in utterances}


def _written_errors(utterances: Sequence[Utterance], *, is_restyled: bool) -> ErrorCounts:
    """A restyled run does not learn a bare text's case, but "7" for its "seven" is still an error."""
    return {
        u.where: count_errors(*words_of(u, "basic" if is_restyled and is_bare(u.reference) else "none"))
        for u in utterances
    }


def _wer(counts: ErrorCounts) -> float | None:
    return percent(*map(sum, zip(*counts.values(), strict=True))) if counts else None
