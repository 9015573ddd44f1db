"""Holds predictions against the references, row by row and in sum, as `evaluate` scores them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from nemo_like.errors import InputError
from nemo_like.inference.evaluate import reference_language
from nemo_like.text.alignment import AlignedSpan, align_words
from nemo_like.text.metrics import Utterance, percent, words_of
from nemo_like.text.words import join_words
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.entries import Entry
from nemo_like.viewer.predictions import Prediction, Predictor

# The reference's words, and what was written in their place.
Confusion = tuple[str, str]

_MAX_CONFUSIONS = 100_000


@dataclass(frozen=True)
class Verdict:
    prediction: Prediction
    # Right and wrong runs in turn. None if there is no reference, or no prediction.
    runs: tuple[AlignedSpan, ...] | None = None
    num_errors: int = 0
    num_words: int = 0

    @property
    def confusions(self) -> Counter[Confusion]:
        wrong = (run for run in self.runs or () if not run.is_correct)
        return Counter((join_words(run.reference), join_words(run.prediction)) for run in wrong)

    @property
    def missed(self) -> set[int]:
        """The places of the reference's words that it did not get."""
        words = (run.is_correct for run in self.runs or () for _ in run.reference)
        return {place for place, is_correct in enumerate(words) if not is_correct}

    @property
    def reference(self) -> list[str]:
        return [word for run in self.runs or () for word in run.reference]


@lru_cache(maxsize=2_048)
def _verdict(reference: str, prediction: Prediction, language: str | None, normalizer: str) -> Verdict:
    words, written = words_of(Utterance("", reference, prediction.text, language), normalizer)
    stretches = align_words(words, written)
    num_errors = sum(len(part.reference or part.prediction) for part in stretches if not part.is_correct)
    runs = []
    # One misheard word often comes out as several, and that is one confusion.
    for _, group in itertools.groupby(stretches, key=lambda stretch: stretch.is_correct):
        parts = list(group)
        runs.append(
            AlignedSpan([w for p in parts for w in p.reference], [w for p in parts for w in p.prediction])
        )
    return Verdict(prediction, tuple(runs), num_errors, len(words))


@dataclass(frozen=True)
class Judge:
    predictors: Sequence[Predictor] = ()
    normalizer: str = "auto"

    def prepare(self, corpus: Corpus, entries: Sequence[Entry]) -> None:
        for predictor in self.predictors:
            predictor.prepare(corpus, entries)

    def is_prepared(self, corpus: Corpus, entry: Entry) -> bool:
        return all(predictor.known(corpus, entry) is not None for predictor in self.predictors)

    def verdicts(self, corpus: Corpus, entry: Entry) -> list[Verdict | None]:
        """Against the mended text. None for a model that has not yet heard the row."""
        text = corpus.text_of(entry)
        try:
            language = reference_language(entry.slots)
        except InputError:  # Its task is unknown, and a results file may still have a text for it.
            language = entry.language
        verdicts: list[Verdict | None] = []
        for predictor in self.predictors:
            prediction = predictor.known(corpus, entry)
            if prediction is None or prediction.problem is not None or text is None:
                verdicts.append(None if prediction is None else Verdict(prediction))
            else:
                reference = predictor.as_scored(entry, entry.joined(text), prediction)
                verdicts.append(_verdict(reference, prediction, language, self.normalizer))
        return verdicts

    def scored(self, corpus: Corpus, entry: Entry) -> list[Verdict] | None:
        """None unless every predictor can be scored on the row, so that their figures can be compared."""
        verdicts = [one for one in self.verdicts(corpus, entry) if one is not None and one.runs is not None]
        return verdicts if len(verdicts) == len(self.predictors) else None


def _count(counter: Counter, more: Counter) -> None:
    counter.update(more)
    if len(counter) > _MAX_CONFUSIONS:
        for rare, _ in counter.most_common()[_MAX_CONFUSIONS // 2 :]:
            del counter[rare]


@dataclass
class Tally:
    """One predictor's mistakes."""

    num_errors: int = 0
    num_words: int = 0
    confusions: Counter[Confusion] = field(default_factory=Counter)

    @property
    def wer(self) -> float:
        return percent(self.num_errors, self.num_words)

    def add(self, verdict: Verdict) -> None:
        self.num_errors += verdict.num_errors
        self.num_words += verdict.num_words
        _count(self.confusions, verdict.confusions)


def _words_at(reference: list[str], places: set[int]) -> list[str]:
    """A script with no spaces is scored by character, and its neighbouring characters are joined again."""
    runs = itertools.groupby(enumerate(reference), key=lambda placed: placed[0] in places)
    return [word for is_in, run in runs if is_in for word in join_words([word for _, word in run]).split()]


@dataclass
class Change:
    """What one predictor gets right that the other does not."""

    num_rows: int = 0
    words: Counter[str] = field(default_factory=Counter)

    def add(self, worse: Verdict, better: Verdict) -> None:
        self.num_rows += better.num_errors < worse.num_errors
        # They differ only if one model takes time tokens out of the text.
        if (reference := worse.reference) == better.reference:
            _count(self.words, Counter(_words_at(reference, worse.missed - better.missed)))
