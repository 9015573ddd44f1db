"""Word and character error rates over a set of utterances, with their uncertainty."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from nemo_like.text.alignment import align, word_diff
from nemo_like.text.normalizers import choose_normalizer, has_case_or_punctuation, normalized_words
from nemo_like.text.scripts import join_words
from nemo_like.text.translation import score_translations

_NUM_RESAMPLES = 1_000
_NUM_WORST = 5


@dataclass(frozen=True)
class Utterance:
    """`language` is that of the text, and picks the normaliser."""

    where: str
    reference: str
    prediction: str
    language: str | None = None
    is_translation: bool = False


def percent(errors: float, total: float) -> float:
    """With nothing in the references, each insertion counts as 100%."""
    return round(100 * float(errors) / max(float(total), 1), 4)


def _rate_and_interval(counts: list[tuple[int, int]]) -> tuple[float, list[float]]:
    """From each utterance's errors and length: the pooled rate, and its 95% bootstrap interval."""
    # Sorted, so that the interval does not depend on the order in which rows were decoded.
    errors, lengths = np.array(sorted(counts)).T
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(counts), size=len(counts)) for _ in range(_NUM_RESAMPLES))
    rates = [percent(errors[draw].sum(), lengths[draw].sum()) for draw in draws]
    interval = [round(float(bound), 4) for bound in np.percentile(rates, [2.5, 97.5])]
    return percent(errors.sum(), lengths.sum()), interval


def words_of(utterance: Utterance, normalizer: str) -> tuple[list[str], list[str]]:
    name = choose_normalizer(normalizer, utterance.language)
    return normalized_words(utterance.reference, name), normalized_words(utterance.prediction, name)


def count_errors(reference: Sequence[str], prediction: Sequence[str]) -> tuple[int, int]:
    """The edit distance and the reference's length, in words for lists and in characters for strings."""
    return Levenshtein.distance(reference, prediction), len(reference)


def score(
    utterances: Sequence[Utterance], normalizer: str = "auto", *, always_raw: bool = False
) -> dict[str, Any]:
    """The figures of `evaluate`. Rates are percentages, and None when there is nothing to score."""
    pairs = [words_of(utterance, normalizer) for utterance in utterances]
    word_counts = [count_errors(*pair) for pair in pairs]
    counts = {
        "wer": word_counts,
        "cer": [count_errors(*map(join_words, pair)) for pair in pairs],
    }
    if always_raw or any(has_case_or_punctuation(utterance.reference) for utterance in utterances):
        counts["raw_wer"] = [count_errors(*words_of(utterance, "none")) for utterance in utterances]
    scores: dict[str, Any] = {}
    for name, values in counts.items():
        scores[name], scores[f"{name}_interval"] = _rate_and_interval(values) if values else (None, None)

    if translations := [(u.reference, u.prediction, u.language) for u in utterances if u.is_translation]:
        scores |= score_translations(translations)

    edits = {"substitutions": 0, "deletions": 0, "insertions": 0}
    for stretch in (stretch for pair in pairs for stretch in align(*pair) if not stretch.is_correct):
        kind = (
            "insertions" if not stretch.reference else "substitutions" if stretch.prediction else "deletions"
        )
        edits[kind] += len(stretch.reference or stretch.prediction)

    worst = heapq.nlargest(_NUM_WORST, range(len(pairs)), key=lambda index: word_counts[index][0])
    used = {choose_normalizer(normalizer, utterance.language) for utterance in utterances}
    return {
        **scores,
        **edits,
        "num_words": sum(length for _, length in word_counts),
        "num_utterances": len(utterances),
        "normalizer": "+".join(sorted(used)) or normalizer,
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
