"""Moves trained weights back towards the starting model's (Wortsman et al., 2022), to keep what it knew."""

import copy
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch

from nemo_like.data.corpus import Corpus
from nemo_like.data.loader import SampledBatch
from nemo_like.formats.load import load_model
from nemo_like.inference.evaluate import Evaluation, evaluate_rows
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.results import Transcript
from nemo_like.logging import notice
from nemo_like.model import Model
from nemo_like.text.metrics import Utterance
from nemo_like.training.checkpoint import BestModelCheckpoint
from nemo_like.training.preparation import Prepared
from nemo_like.training.retention import Comparison, Keeping, Kept, listed_losses, written_scores
from nemo_like.training.run_folder import RunFolder
from nemo_like.training.validation import Validation, by_source, choosing_precision, merit


def blended(start: Model, trained: Model, share: float) -> Model:
    """It decodes as `trained` does."""
    first, tensors = start.network.state_dict(), trained.network.state_dict(keep_vars=True)
    network = copy.deepcopy(trained.network, {id(tensor): tensor for tensor in tensors.values()})
    weights = {
        name: first[name].to(tensor.device).lerp(tensor, share) if tensor.is_floating_point() else tensor
        for name, tensor in trained.network.state_dict().items()
    }
    network.load_state_dict(weights, assign=True)
    return dataclasses.replace(trained, network=network)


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
    sources = [corpus.index.source_of(n) for n, result in pairs if isinstance(result.outcome, Transcript)]
    names = [part.name for part in corpus.index.sources]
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


SHARES = (1.0, 0.85, 0.7, 0.55, 0.4)
# A blend's loss may be this much higher than the least, and may give up this much of the fall in loss.
_MAX_RISE, _MAX_GAIN_SPENT = 0.12, 0.15
# In nats a token. Beside a loss near zero, a rise this small is allowed whatever share of it that is.
_SMALL_RISE = 0.02
# A model has learnt the new speech if it has this much of what the best step gained.
_MIN_GAIN = 0.8


@dataclass(frozen=True)
class Candidate:
    step: int
    # Of the trained weights.
    share: float
    validation: dict[str, Any]
    utterances: list[Utterance]


def preferred_step(history: Sequence[dict[str, Any]], best: dict[str, Any], rate: str) -> int:
    """That of the `best` scores, unless a later one has a lower loss and is worse only by chance."""
    low, high = best[f"{rate}_interval"]
    limit = best[rate] + (high - low) / 4  # One standard error.
    rivals = [
        scores
        for scores in history
        if scores["step"] > best["step"] and scores[rate] <= limit and scores[rate] < history[0][rate]
    ]
    return min([best, *rivals], key=lambda scores: merit(scores, "loss"))["step"]


def preferred_share(loss_of: Callable[[float], float | None], start: float | None) -> float:
    """The smallest that costs the new speech little, since each step away from the start forgets something.

    It goes by the validation loss, which is `start` at a share of 0. That is far steadier than an error rate
    on a few clips, and it sees every capital, comma and digit.
    """
    chosen, least = 1.0, math.inf
    for share in SHARES:
        if start is None or (loss := loss_of(share)) is None:
            break
        least = min(least, loss)
        if loss - least > min(max(_MAX_RISE * least, _SMALL_RISE), _MAX_GAIN_SPENT * max(start - least, 0.0)):
            break
        chosen = share
    return chosen


def has_learnt(scores: dict[str, Any], before: dict[str, Any], best: dict[str, Any], rate: str) -> bool:
    """By the run's own rate, and as the user writes, which a normaliser hides."""

    def holds(name: str) -> bool:
        if scores[name] is None:  # No row could be decoded.
            return False
        return scores[name] <= best[name] + (1 - _MIN_GAIN) * max(before[name] - best[name], 0.0)

    return holds(rate) and holds("written_wer")


def learnt_blends(
    validate: Callable[[float], Candidate],
    shares: Sequence[float],
    first: float,
    is_learnt: Callable[[Candidate], bool],
) -> Iterator[Candidate]:
    """`first` and ever smaller shares, or if `first` has not learnt, the next larger that has."""
    smaller = map(validate, (share for share in shares if share <= first))
    learnt = itertools.takewhile(is_learnt, smaller)
    if (candidate := next(learnt, None)) is not None:
        yield candidate
        yield from learnt
    else:
        larger = map(validate, (share for share in reversed(shares) if share > first))
        yield from itertools.islice(filter(is_learnt, larger), 1)


def least_harmful(
    candidates: Iterable[Candidate], measure: Callable[[Candidate], Kept]
) -> tuple[Candidate, Kept]:
    """The first that is clearly worse at nothing, or else the one that lost the fewest points."""
    tried: list[tuple[Candidate, Kept]] = []
    for candidate in candidates:
        tried.append((candidate, measure(candidate)))
        if not tried[-1][1].losses:
            break
    return min(tried, key=lambda pair: sum(pair[1].losses.values()))


class Choice:
    """The model that a run ends with."""

    def __init__(
        self, run: Prepared, examiner: Examiner, keeper: BestModelCheckpoint, folder: RunFolder
    ) -> None:
        assert keeper.first is not None and keeper.best is not None
        self._run, self._examiner, self._keeper, self._folder = run, examiner, keeper, folder
        self.first, self._best = (self._as_validated(one) for one in (keeper.first, keeper.best))
        self._keeping = examiner.keeping(keeper.first)
        self._trained = lru_cache(1)(self._load)
        # What is known of each step and share that was looked at.
        self.tried: dict[tuple[int, float], dict[str, Any]] = {}

    def _as_validated(self, result: Validation) -> Candidate:
        scores = result.scores | self._examiner.written(result.utterances)
        return Candidate(scores["step"], 1.0, scores, result.utterances)

    def _load(self, step: int) -> Model:
        if step == self._best.step:
            return self._examiner.placed(load_model(self._folder.model))
        return self._examiner.placed(self._keeper.load(step, self._run.module.model))

    def model(self, step: int, share: float) -> Model:
        return (
            self._trained(step) if share == 1 else blended(self._examiner.start, self._trained(step), share)
        )

    def _note(self, step: int, share: float, **figures: Any) -> dict[str, Any]:
        unknown = dict.fromkeys(("loss", "wer", "general", "worse_at"))
        entry = self.tried.setdefault((step, share), {"step": step, "share": share, **unknown})
        entry.update(figures)
        return entry

    def _loss(self, step: int, share: float) -> float | None:
        return self._note(step, share, loss=self._examiner.loss(self.model(step, share)))["loss"]

    def _validate(self, step: int, share: float) -> Candidate:
        candidate = self._best
        if (step, share) != (candidate.step, 1):
            model = self.model(step, share)
            found = self._examiner.validate(model, "Validating a blend")
            own = {"step": step, "window": model.window, "loss": self._note(step, share)["loss"]}
            own["wer_by_window"] = {model.window: found.scores["wer"]}
            candidate = Candidate(step, share, self._best.validation | found.scores | own, found.utterances)
        self._note(step, share, wer=candidate.validation["wer"])
        return candidate

    def _measure(self, candidate: Candidate) -> Kept:
        step, share = candidate.step, candidate.share
        with without_warnings():
            kept = self._keeping.measure(self.model(step, share) if step else None, candidate.utterances)
        general = kept.entries.get("held_out_replay") or kept.entries.get("synthetic")
        self._note(step, share, general=general and general["after"]["wer"], worse_at=list(kept.losses))
        if step and self._run.settings.validation.guard and candidate.utterances:
            worse = f"worse at {listed_losses(kept.losses)}" if kept.losses else "nothing lost"
            notice(f"Step {step} at {share:.0%}: validation WER {candidate.validation['wer']:.2f}%, {worse}.")
        return kept

    def _steps(self, rate: str) -> list[int]:
        """Those that may be chosen, in the order of preference."""
        keeper, validation = self._keeper, self._run.settings.validation
        if not validation.guard:
            return [self._best.step]
        kept, merits = keeper.kept_steps(), {s["step"]: merit(s, validation.metric) for s in keeper.history}
        steps = [self._best.step, *(step for step in kept if merits[step] < merits[0])]
        if validation.metric != "loss":
            history = [scores for scores in keeper.history if scores["step"] in (0, *steps)]
            steps.insert(0, preferred_step(history, self._best.validation, rate))
        return list(dict.fromkeys(steps))

    def _candidates(self) -> Iterator[Candidate]:
        """Those that learnt the new speech. The best step as it is always has."""
        settings, best = self._run.settings, self._best
        blend, rate = settings.model.blend, settings.validation.metric.replace("loss", "wer")

        def is_learnt(candidate: Candidate) -> bool:
            is_as_asked = (candidate.step, candidate.share) == (best.step, blend)
            return is_as_asked or has_learnt(
                candidate.validation, self.first.validation, best.validation, rate
            )

        if not best.step:
            yield best
            return
        start_loss = self._examiner.loss(self._examiner.start) if blend == "auto" else None
        for step in self._steps(rate):
            share = preferred_share(partial(self._loss, step), start_loss) if blend == "auto" else blend
            shares = SHARES if blend == "auto" else [blend]
            yield from learnt_blends(partial(self._validate, step), shares, share, is_learnt)

    def make(self) -> tuple[Candidate, Kept]:
        candidates = self._candidates()
        return least_harmful(
            candidates if self._run.settings.validation.guard else [next(candidates)], self._measure
        )
