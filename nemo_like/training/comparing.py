"""Compares trained models with the starting one, on speech that none of them was trained on."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_like.data.cuts import Row, text_of
from nemo_like.errors import Problem
from nemo_like.inference.clips import Clip
from nemo_like.inference.evaluation import as_utterance
from nemo_like.inference.inputs import clip_of
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.passages import Transcript
from nemo_like.inference.statistics import Statistics
from nemo_like.inference.transcriber import transcribe_clips
from nemo_like.model import Model
from nemo_like.nn.sampled_window import cheapest_like
from nemo_like.text.scoring import Utterance, count_errors, percent, score, words_of
from nemo_like.text.style import is_bare

_KEPT_SCORES = ("wer", "wer_interval", "cer", "raw_wer", "written_wer", "num_utterances", "num_words")
# Errors come in bursts, of up to about this many words.
_BURST = 3
_STANDARD_ERRORS = 2.0

# Each utterance's errors and words, by its place.
Counts = dict[str, tuple[int, int]]


def word_errors(utterances: Sequence[Utterance], normalizer: str) -> Counts:
    return {u.where: count_errors(*words_of(u, normalizer)) for u in utterances}


def written_errors(utterances: Sequence[Utterance], *, is_restyled: bool) -> Counts:
    """A restyled run does not learn a bare text's case, but "7" for its "seven" is still an error."""
    bare = [u for u in utterances if is_restyled and is_bare(u.reference)]
    return word_errors(utterances, "none") | word_errors(bare, "basic")


def written_scores(utterances: Sequence[Utterance], *, is_restyled: bool) -> dict[str, float | None]:
    def rate(counts: Counts) -> float | None:
        return percent(*map(sum, zip(*counts.values(), strict=True))) if counts else None

    return {
        "raw_wer": rate(word_errors(utterances, "none")),
        "written_wer": rate(written_errors(utterances, is_restyled=is_restyled)),
    }


def clear_loss(before: Counts, after: Counts, allowance: float) -> float:
    """The points by which `after` is worse, if that is over `allowance` and more than chance, or else 0."""
    # A loop can write any number of words, and is still one utterance gone wrong.
    pairs = [(min(before[where]), min(after[where]), before[where][1]) for where in before if where in after]
    rises = [new - old for old, new, _ in pairs]
    points = percent(sum(rises), sum(length for _, _, length in pairs))
    chance = math.sqrt(sum(abs(rise) * min(abs(rise), _BURST) for rise in rises))
    return points if points > allowance and sum(rises) > _STANDARD_ERRORS * chance else 0.0


@dataclass(frozen=True)
class Outcome:
    scores: dict[str, Any]
    utterances: list[Utterance]


class Comparison:
    """Scores by the clips' text, or, if some have none, by drift from the starting model's.

    `before` is the starting model's outcome, and `problems` names the clips that could not be read.
    """

    def __init__(
        self,
        clips: Sequence[Clip],
        references: Sequence[str | None],
        start: Model,
        *,
        stage: str,
        normalizer: str,
        precision: str = "auto",
        may_sample: bool = False,
        is_restyled: bool = False,
        is_timed: bool = False,
    ) -> None:
        """`may_sample` saves most of a full window's time. With `is_timed`, the scores have the speed too."""
        self._clips, self._references, self._stage = clips, references, stage
        self._normalizer, self._options = normalizer, DecodeOptions(precision=precision)
        self._is_restyled, self._is_timed, self._may_sample = is_restyled, is_timed, may_sample
        self.measure = "drift" if None in references else "wer"
        outcomes, figures = self._transcribe(start)
        self.problems = [outcome for outcome in outcomes if isinstance(outcome, Problem)]
        if self.measure == "drift":
            self._references = [getattr(outcome, "text", None) for outcome in outcomes]
        self.before = self._score(start, outcomes, figures)

    @classmethod
    def of_rows(cls, rows: Sequence[Row], start: Model, **options: Any) -> "Comparison":
        clips = [clip_of(row, DecodeOptions(), None) for row in rows]
        return cls(clips, [text_of(row.cut) for row in rows], start, **options)

    def _transcribe(self, model: Model) -> tuple[list[Transcript | Problem], Statistics]:
        if self._is_timed:  # The first clip pays for getting the model ready, which is no part of its speed.
            transcribe_clips(model, [min(self._clips, key=lambda clip: clip.duration)], self._options)
        figures, options = Statistics(), self._options
        if self._may_sample:
            options = dataclasses.replace(options, window=cheapest_like(model.network.encoder, model.window))
        return transcribe_clips(model, self._clips, options, stage=self._stage, statistics=figures), figures

    def _score(self, model: Model, outcomes: list[Transcript | Problem], figures: Statistics) -> Outcome:
        utterances = [
            as_utterance(model, clip, reference, outcome)
            for clip, reference, outcome in zip(self._clips, self._references, outcomes, strict=True)
            if reference is not None and isinstance(outcome, Transcript)
        ]
        scores = score(utterances, self._normalizer) | written_scores(
            utterances, is_restyled=self._is_restyled
        )
        kept = {key: scores[key] for key in _KEPT_SCORES} | {"num_early_ends": figures.num_early_ends}
        return Outcome(kept | ({"rtfx": figures.to_dict()["rtfx"]} if self._is_timed else {}), utterances)

    def after(self, model: Model) -> Outcome:
        return self._score(model, *self._transcribe(model))

    def entry(self, after: Outcome) -> dict[str, Any]:
        """For the report."""
        return {"measure": self.measure, "before": self.before.scores, "after": after.scores}
