"""What a run may have cost: general speech, the user's own clips joined, and the way that text is written."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import Row, slots_of, text_of
from nemo_like.data.loading import load_audio
from nemo_like.inference.clips import Clip
from nemo_like.model import Model
from nemo_like.text.scoring import Utterance
from nemo_like.text.scripts import with_leading_space
from nemo_like.training.comparing import Comparison, Outcome, clear_loss, word_errors, written_errors
from nemo_like.training.teaching import shipped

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
        scored = [] if start.origin is None else shipped.scored_rows(start)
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
