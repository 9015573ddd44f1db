"""Chooses the model that a run ends with, among its best steps and their blends with the starting model.

A blend moves the trained weights part of the way back to the starting ones, and so keeps more of what the
starting model knew (WiSE-FT: Wortsman et al., 2022). `alpha` is the share of the trained weights in it. The
run wants a model that has learnt the new speech and is worse at nothing.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from nemo_like.logging import notice
from nemo_like.text.metrics import row_interval, score
from nemo_like.training.agreement import describe_rate
from nemo_like.training.checkpoint import BestModelCheckpoint
from nemo_like.training.retention import (
    FinalEvaluator,
    Retention,
    RetentionSuite,
    list_regressions,
    with_written_wer,
)
from nemo_like.training.validation import Validation, merit

ALPHAS = (1.0, 0.85, 0.7, 0.55, 0.4)
# For a student. Where labels are often wrong the loss rewards doubt, and would give away half of the gain.
_TAUGHT_ALPHA = 0.85
# A blend's loss may be this much higher than the least, and may give up this much of the fall in loss.
_MAX_RISE, _MAX_GAIN_SPENT = 0.12, 0.15
# In nats a token. Beside a loss near zero, a rise this small is allowed whatever share of it that is.
_SMALL_RISE = 0.02
# A model has learnt the new speech if it has this much of what the best step gained.
_MIN_GAIN = 0.8


@dataclass(frozen=True)
class Candidate:
    """A model that the run may end with: a step's weights, blended by `alpha`, and how it validates."""

    step: int
    alpha: float
    validation: Validation


class ModelSelector:
    """Validates and measures candidates in order of preference, until one has lost nothing."""

    def __init__(self, evaluator: FinalEvaluator, suite: RetentionSuite, saved: BestModelCheckpoint) -> None:
        assert saved.first is not None and saved.best is not None
        self._evaluator, self._suite, self._saved = evaluator, suite, saved
        self._settings, self._model = evaluator.settings, evaluator.candidates.model
        # The error rate that goes with `validation.metric`.
        self._rate = self._settings.validation.metric.replace("loss", "wer")
        self.start, self._best = self._as_candidate(saved.first), self._as_candidate(saved.best)
        # For the report: what is known of each step and alpha that was looked at.
        self.tried: dict[tuple[int, float], dict[str, Any]] = {}

    def choose(self) -> tuple[Candidate, Retention]:
        """The first candidate that is clearly worse at nothing, or else the one that lost fewest points."""
        measured = []
        for candidate in self._candidates():
            measured.append((candidate, retention := self._measure(candidate)))
            if not retention.regressions or not self._settings.validation.guard:
                break
        return min(measured, key=lambda pair: sum(pair[1].regressions.values()))

    def _as_candidate(self, result: Validation) -> Candidate:
        scores = with_written_wer(result.scores, result.utterances, is_restyled=self._evaluator.is_restyled)
        return Candidate(scores["step"], 1.0, Validation(scores, result.utterances))

    def _candidates(self) -> Iterator[Candidate]:
        """Those that have learnt the new speech. There is always one: the best step, as it was asked for."""
        asked = self._settings.model.blend
        if not self._best.step:
            yield self._best
            return
        fixed = self._fixed_alpha() if asked == "auto" else asked
        start_loss = self._evaluator.validation_loss(self._model(0)) if fixed is None else None
        alphas = list(ALPHAS) if asked == "auto" else [asked]
        for step in self._steps():
            first = preferred_alpha(partial(self._loss, step), start_loss) if fixed is None else fixed
            yield from learnt_blends(partial(self._validate, step), alphas, first, self._has_learnt)

    def _fixed_alpha(self) -> float | None:
        """The alpha to try first, where the validation loss would not show what a blend costs real speech."""
        data, corpora = self._settings.data, self._evaluator.data.corpora
        if not any((data.train, data.val)):  # There is only synthetic speech.
            return 1.0
        train = corpora.train
        is_mostly_labelled = 2 * len(train.corpus.with_origin(train.rows, "label")) > len(train.rows)
        return _TAUGHT_ALPHA if is_mostly_labelled or corpora.val.measure != "wer" else None

    def _steps(self) -> list[int]:
        """The steps that may be chosen, in order of preference."""
        history, options = self._saved.history, self._settings.validation
        if not options.guard:
            return [self._best.step]
        merits = {scores["step"]: merit(scores, options.metric) for scores in history}
        steps = [self._best.step, *(step for step in self._saved.kept_steps() if merits[step] < merits[0])]
        if options.metric != "loss":
            known = [scores for scores in history if scores["step"] in (0, *steps)]
            steps.insert(0, preferred_step(known, self._best.validation.scores, self._rate))
        return list(dict.fromkeys(steps))

    def _has_learnt(self, candidate: Candidate) -> bool:
        if (candidate.step, candidate.alpha) == (self._best.step, self._settings.model.blend):
            return True
        scores, before, best = (one.validation.scores for one in (candidate, self.start, self._best))
        return has_learnt(scores, before, best, self._rate)

    def _loss(self, step: int, alpha: float) -> float | None:
        loss = self._evaluator.validation_loss(self._model(step, alpha=alpha))
        return self._note(step, alpha, loss=loss)["loss"]

    def _validate(self, step: int, alpha: float) -> Candidate:
        candidate = self._best
        if (step, alpha) != (candidate.step, 1):
            model, loss = self._model(step, alpha=alpha), self._note(step, alpha)["loss"]
            if loss is None and alpha == 1:
                loss = next(scores["loss"] for scores in self._saved.history if scores["step"] == step)
            found = self._evaluator.validate(model, "Validating a blend")
            scores = {"step": step, "window": model.window, "loss": loss}
            scores |= {"wer_by_window": {model.window: found.scores["wer"]}, **found.scores}
            if self._rate == "raw_wer":  # Its interval is left out for text with no case or punctuation.
                scores |= score(found.utterances, self._evaluator.normalizer, always_raw=True)
            candidate = Candidate(step, alpha, Validation(scores, found.utterances))
        self._note(step, alpha, wer=candidate.validation.scores["wer"])
        return candidate

    def _measure(self, candidate: Candidate) -> Retention:
        step, alpha, validation = candidate.step, candidate.alpha, candidate.validation
        retention = self._suite.measure(self._model(step, alpha=alpha) if step else None, validation)
        worse_at = list(retention.regressions)
        general = retention.entries.get("held_out_replay") or retention.entries.get("synthetic")
        self._note(step, alpha, general=general and general["after"]["wer"], worse_at=worse_at)
        if step and self._settings.validation.guard and validation.utterances:
            outcome = f"worse at {list_regressions(worse_at)}" if worse_at else "nothing lost"
            rate = describe_rate(validation.scores, self._evaluator.data.corpora.val.measure)
            notice(f"Step {step} at {alpha:.0%}: {rate}, {outcome}.")
        return retention

    def _note(self, step: int, alpha: float, **figures: Any) -> dict[str, Any]:
        unknown = dict.fromkeys(("loss", "wer", "general", "worse_at"))
        entry = self.tried.setdefault((step, alpha), {"step": step, "share": alpha, **unknown})
        entry.update(figures)
        return entry


def preferred_step(history: Sequence[dict[str, Any]], best: dict[str, Any], rate: str) -> int:
    """The step of the `best` scores, unless a later one has a lower loss and is worse only by chance."""
    low, high = row_interval(best, rate)
    limit = best[rate] + (high - low) / 4  # One standard error.
    rivals = [
        scores
        for scores in history
        if scores["step"] > best["step"] and scores[rate] <= limit and scores[rate] < history[0][rate]
    ]
    return min([best, *rivals], key=lambda scores: merit(scores, "loss"))["step"]


def preferred_alpha(loss_of: Callable[[float], float | None], start_loss: float | None) -> float:
    """The smallest alpha that costs the new speech little, since a larger one forgets more.

    It goes by the validation loss. That is far steadier than an error rate on a few clips, and it sees every
    capital, comma and digit.
    """
    chosen, least = 1.0, math.inf
    for alpha in ALPHAS:
        if start_loss is None or (loss := loss_of(alpha)) is None:
            break
        least = min(least, loss)
        gain = max(start_loss - least, 0.0)
        if loss - least > min(max(_MAX_RISE * least, _SMALL_RISE), _MAX_GAIN_SPENT * gain):
            break
        chosen = alpha
    return chosen


def has_learnt(scores: dict[str, Any], before: dict[str, Any], best: dict[str, Any], rate: str) -> bool:
    """Whether `scores` have most of the best step's gain, by `rate` and also with no normaliser."""

    def holds(name: str) -> bool:
        if scores[name] is None:  # No row could be decoded.
            return False
        return scores[name] <= best[name] + (1 - _MIN_GAIN) * max(before[name] - best[name], 0.0)

    return holds(rate) and holds("written_wer")


def learnt_blends(
    validate: Callable[[float], Candidate],
    alphas: Sequence[float],
    first: float,
    is_learnt: Callable[[Candidate], bool],
) -> Iterator[Candidate]:
    """`first` and ever smaller alphas while they have learnt, or else the next larger one that has."""
    smaller = map(validate, (alpha for alpha in alphas if alpha <= first))
    learnt = itertools.takewhile(is_learnt, smaller)
    if (candidate := next(learnt, None)) is not None:
        yield candidate
        yield from learnt
    else:
        larger = map(validate, (alpha for alpha in reversed(alphas) if alpha > first))
        yield from itertools.islice(filter(is_learnt, larger), 1)
