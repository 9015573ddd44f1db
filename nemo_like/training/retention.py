"""Compares trained models with the starting one, on speech that none of them was trained on."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import Row, slots_of, text_of
from nemo_like.data.loading import load_audio
from nemo_like.errors import Problem
from nemo_like.inference.evaluate import as_utterance
from nemo_like.inference.inputs import clip_of
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.results import Transcript
from nemo_like.inference.statistics import Statistics
from nemo_like.inference.transcribe import Clip, transcribe_clips
from nemo_like.model import Model
from nemo_like.nn.sparse_window import cheapest_like
from nemo_like.text.metrics import Utterance, count_errors, percent, score, words_of
from nemo_like.text.style import is_bare
from nemo_like.text.words import with_leading_space
from nemo_like.training.distill.replay import shipped_test_rows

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


_NUM_DICTATIONS = 4
_PAUSE = SAMPLE_RATE // 4
# In points: what a model may lose, and still not count as worse.
_ALLOWANCE, _WIDE_ALLOWANCE = 1.0, 3.0
# Stock models too end a window early now and then.
_EARLY_ENDS_ALLOWED = 2

# What a model can be worse at: its name in report.json, and in a sentence.
_LOSSES = {
    "general": "general speech",
    "held_out_replay": "speech held out of data.replay",
    "synthetic": "synthetic general speech",
    "other_languages": "other languages",
    "joined": "your clips joined",
    "as_written": "text as written",
}


def listed_losses(names: Iterable[str]) -> str:
    *others, last = (_LOSSES[name] for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def is_clearly_worse(before: Sequence[Utterance], after: Sequence[Utterance], normalizer: str) -> bool:
    return clear_loss(word_errors(before, normalizer), word_errors(after, normalizer), _ALLOWANCE) > 0


def _joined_text(texts: Sequence[str]) -> str:
    return "".join(map(with_leading_space, texts)).strip()


def _seconds(rows: Sequence[Row]) -> float:
    """Of their clips, each with a pause after it."""
    return sum(row.cut.duration + _PAUSE / SAMPLE_RATE for row in rows if row.cut is not None)


def _dictations(rows: Sequence[Row], model: Model) -> Iterator[list[Row]]:
    """Rows with one prompt, that fill a window between them, or two that are each over half of one."""
    waiting: dict[tuple[int, ...], list[Row]] = defaultdict(list)
    for row in rows:
        slots = model.prompt.resolve(slots_of(row.cut))
        if not text_of(row.cut) or _seconds([row]) > model.max_seconds or model.prompt.is_timed(slots):
            continue
        group = waiting[tuple(model.prompt.encode(slots))]
        if len(group) > 1 and _seconds([*group, row]) > model.max_seconds:
            yield list(group)
            group.clear()
        group.append(row)
    yield from (group for group in waiting.values() if len(group) > 1)


def _as_clip(rows: Sequence[Row]) -> Clip:
    def load() -> np.ndarray:
        return np.concatenate([np.pad(load_audio(row.cut), (0, _PAUSE)) for row in rows])

    return Clip(f"{rows[0].where} and {len(rows) - 1} more", _seconds(rows), load, slots_of(rows[0].cut))


@dataclass(frozen=True)
class Kept:
    """One model's figures, by the names that the report gives them."""

    entries: dict[str, dict[str, Any]]
    # What it is clearly worse at than the starting model, and by how many points.
    losses: dict[str, float]


class Keeping:
    """Measures models beside `start`, whose own validation gave the utterances `validated`."""

    def __init__(
        self,
        start: Model,
        validated: Sequence[Utterance],
        val_rows: Sequence[Row],
        held_out_replay: Sequence[Row],
        *,
        normalizer: str,
        precision: str,
        is_restyled: bool,
    ) -> None:
        self._validated, self._normalizer, self._is_restyled = validated, normalizer, is_restyled
        options: dict[str, Any] = {"normalizer": normalizer, "precision": precision}
        # A new model has nothing to keep.
        scored = [] if start.origin is None else shipped_test_rows(start)
        # Its voices for other languages are robotic, and their many errors would hide a loss in English.
        english = [row for row in scored if slots_of(row.cut)["source_lang"] == "en"] or scored
        others = [row for row in scored if row not in english]
        general = {"synthetic": english, "other_languages": others, "held_out_replay": held_out_replay}
        self.comparisons = {
            name: Comparison.of_rows(
                rows,
                start,
                stage="Testing on general speech",
                may_sample=name != "held_out_replay",
                **options,
            )
            for name, rows in general.items()
            if rows
        }
        readable = {utterance.where for utterance in validated}
        groups = _dictations([row for row in val_rows if row.where in readable], start)
        self._dictations = {_as_clip(rows).where: rows for rows in itertools.islice(groups, _NUM_DICTATIONS)}
        if self._dictations:
            self.comparisons["joined"] = Comparison(
                [*map(_as_clip, self._dictations.values())],
                [
                    _joined_text([text_of(row.cut) or "" for row in rows])
                    for rows in self._dictations.values()
                ],
                start,
                stage="Testing on joined clips",
                is_restyled=is_restyled,
                **options,
            )

    def _singly(self, joined: Sequence[Utterance], validated: Sequence[Utterance]) -> list[Utterance]:
        """The dictations again, with the texts that validation gave their clips one by one."""
        texts = {utterance.where: utterance.prediction for utterance in validated}
        return [
            dataclasses.replace(
                one,
                prediction=_joined_text([texts.get(row.where, "") for row in self._dictations[one.where]]),
            )
            for one in joined
        ]

    def _loss(self, before: Sequence[Utterance], after: Sequence[Utterance], allowance: float) -> float:
        return clear_loss(
            word_errors(before, self._normalizer), word_errors(after, self._normalizer), allowance
        )

    def _written_loss(self, before: Sequence[Utterance], after: Sequence[Utterance]) -> float:
        counts = (written_errors(some, is_restyled=self._is_restyled) for some in (before, after))
        return clear_loss(next(counts), next(counts), _WIDE_ALLOWANCE)

    def _joined_loss(self, after: Outcome, validated: Sequence[Utterance]) -> float:
        before = self.comparisons["joined"].before
        # Decoding mends an early end, but other runtimes do not.
        num_ends = after.scores["num_early_ends"] - before.scores["num_early_ends"]
        return max(
            self._loss(before.utterances, after.utterances, _WIDE_ALLOWANCE),
            self._loss(self._singly(after.utterances, validated), after.utterances, _WIDE_ALLOWANCE)
            - self._loss(self._singly(before.utterances, self._validated), before.utterances, 0.0),
            float(num_ends) * (num_ends > _EARLY_ENDS_ALLOWED),
        )

    def measure(self, model: Model | None, validated: Sequence[Utterance]) -> Kept:
        """`validated` is the model's own validation. None stands for the starting model."""
        outcomes = {
            name: c.before if model is None else c.after(model) for name, c in self.comparisons.items()
        }
        losses = {"as_written": self._written_loss(self._validated, validated)}
        for name, after in outcomes.items():
            comparison = self.comparisons[name]
            before = comparison.before.utterances
            if name == "joined":
                losses[name] = self._joined_loss(after, validated)
            elif comparison.measure == "wer":  # Drift cannot tell a change for the better from a loss.
                allowance = _WIDE_ALLOWANCE if name == "other_languages" else _ALLOWANCE
                losses[name] = self._loss(before, after.utterances, allowance)
            if name == "synthetic" and not losses[name]:
                losses["as_written"] += self._written_loss(before, after.utterances)
        entries = {
            name: self.comparisons[name].entry(one) for name, one in outcomes.items() if one.utterances
        }
        return Kept(entries, {name: points for name, points in losses.items() if points > 0})
