"""Word and character error rates over a set of utterances, with their uncertainty."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from nemo_like.text.alignment import align, pieces, word_diff
from nemo_like.text.languages import language_code
from nemo_like.text.lattice import closest_reading
from nemo_like.text.letters import guess_language
from nemo_like.text.normalizers import has_case_or_punctuation, normalized_words
from nemo_like.text.readings import Text
from nemo_like.text.scripts import join_words
from nemo_like.text.translation import score_translations

_NUM_RESAMPLES = 1_000
_NUM_WORST = 5
# Standard errors on each side of a 95% interval.
_Z = 1.96


@dataclass(frozen=True)
class Utterance:
    """`language` is the one that the data gives the reference, and never one that a model detected."""

    where: str
    reference: str
    prediction: str
    language: str | None = None
    is_translation: bool = False


def percent(errors: float, total: float) -> float:
    """With nothing in the references, each insertion counts as 100%."""
    return round(100 * float(errors) / max(float(total), 1), 4)


def _wilson_interval(errors: int, total: int) -> tuple[float, float]:
    """In percent, if each word erred on its own. Errors beyond the references' length count as words too."""
    trials = max(errors, total, 1)
    middle, spread = errors + _Z**2 / 2, _Z * math.sqrt(errors * (1 - errors / trials) + _Z**2 / 4)
    scale = trials / (trials + _Z**2)
    return percent((middle - spread) * scale, total), percent((middle + spread) * scale, total)


def _rate_and_interval(counts: list[tuple[int, int]]) -> tuple[float, list[float]]:
    """From each utterance's errors and length: the pooled rate, and its 95% bootstrap interval."""
    # Sorted, so that the interval does not depend on the order in which rows were decoded.
    errors, lengths = np.array(sorted(counts)).T
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(counts), size=len(counts)) for _ in range(_NUM_RESAMPLES))
    rates = [percent(errors[draw].sum(), lengths[draw].sum()) for draw in draws]
    low, high = (round(float(bound), 4) for bound in np.percentile(rates, [2.5, 97.5]))
    # Resampling finds no spread in one utterance, or in several with the same rate.
    least_low, least_high = _wilson_interval(int(errors.sum()), int(lengths.sum()))
    return percent(errors.sum(), lengths.sum()), [min(low, least_low), max(high, least_high)]


def language_of(utterance: Utterance) -> str | None:
    return language_code(utterance.language) or guess_language(utterance.reference)


def words_of(utterance: Utterance, normalizer: str) -> tuple[list[str], list[str]]:
    """The reference's words, which no prediction can change, and the prediction's."""
    texts = (utterance.reference, utterance.prediction)
    if normalizer != "auto":
        return normalized_words(texts[0], normalizer), normalized_words(texts[1], normalizer)
    language = language_of(utterance)
    reference, prediction = (Text(text, language) for text in texts)
    return reference.words, closest_reading(reference, prediction)


def count_errors(reference: Sequence[str], prediction: Sequence[str]) -> tuple[int, int]:
    """The edit distance and the reference's length, in words."""
    parts = pieces(reference, prediction)
    return sum(Levenshtein.distance(reference[i], prediction[j]) for i, j in parts), len(reference)


def _count_character_errors(reference: list[str], prediction: list[str]) -> tuple[int, int]:
    parts = ((join_words(reference[i]), join_words(prediction[j])) for i, j in pieces(reference, prediction))
    return sum(Levenshtein.distance(*part) for part in parts), len(join_words(reference))


def score(
    utterances: Sequence[Utterance], normalizer: str = "auto", *, always_raw: bool = False
) -> dict[str, Any]:
    """The figures of `evaluate`. Rates are percentages, and None when there is nothing to score."""
    pairs = [words_of(utterance, normalizer) for utterance in utterances]
    word_counts = [count_errors(*pair) for pair in pairs]
    counts = {
        "wer": word_counts,
        "cer": [_count_character_errors(*pair) for pair in pairs],
    }
    if always_raw or any(has_case_or_punctuation(utterance.reference) for utterance in utterances):
        counts["raw_wer"] = [count_errors(*words_of(utterance, "none")) for utterance in utterances]
    scores: dict[str, Any] = {}
    for name, values in counts.items():
        scores[name], scores[f"{name}_interval"] = _rate_and_interval(values) if values else (None, None)

    if translations := [(u.reference, u.prediction, language_of(u)) for u in utterances if u.is_translation]:
        scores |= score_translations(translations)

    edits = {"substitutions": 0, "deletions": 0, "insertions": 0}
    for stretch in (stretch for pair in pairs for stretch in align(*pair) if not stretch.is_correct):
        kind = (
            "insertions" if not stretch.reference else "substitutions" if stretch.prediction else "deletions"
        )
        edits[kind] += len(stretch.reference or stretch.prediction)

    worst = heapq.nlargest(_NUM_WORST, range(len(pairs)), key=lambda index: word_counts[index][0])
    return {
        **scores,
        **edits,
        "num_words": sum(length for _, length in word_counts),
        "num_utterances": len(utterances),
        "normalizer": normalizer,
        "worst": [
            {
                "where": utterances[index].where,
                "errors": word_counts[index][0],
                "reference": utterances[index].reference,
                "prediction": utterances[index].prediction,
                "diff": word_diff(align(*pairs[index])),
            }
            for index in worst
            if word_counts[index][0]
        ],
    }
