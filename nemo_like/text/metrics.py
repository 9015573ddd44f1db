"""Scores predictions: WER and CER with their intervals, BLEU and chrF, and errors on listed terms."""

import heapq
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from nemo_like.errors import InputError
from nemo_like.files import read_text
from nemo_like.text.alignment import align_words, independent_slices, word_diff
from nemo_like.text.closest_reading import closest_reading
from nemo_like.text.languages import guess_language, language_code
from nemo_like.text.normalizers import has_case_or_punctuation, lower, normalized_words, plain_letters
from nemo_like.text.readings import WordLattice
from nemo_like.text.words import join_words

_NUM_RESAMPLES = 1_000
_NUM_WORST = 5
# Standard errors on each side of a 95% interval.
_Z = 1.96
# sacreBLEU's default splits at spaces. Its Japanese tokenizer needs MeCab, so characters stand in.
_BLEU_TOKENIZERS = {"zh": "zh", "yue": "zh"} | dict.fromkeys(("ja", "th", "lo", "km", "my", "bo"), "char")


@dataclass(frozen=True)
class Utterance:
    """A reference and the prediction for it, to be scored. `where` names the row.

    `language` is the one that the data gives the reference, and never one that a model detected.
    """

    where: str
    reference: str
    prediction: str
    language: str | None = None
    is_translation: bool = False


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

    if translations := [(u.reference, u.prediction, _language_of(u)) for u in utterances if u.is_translation]:
        scores |= _score_translations(translations)

    edits = {"substitutions": 0, "deletions": 0, "insertions": 0}
    for span in (span for pair in pairs for span in align_words(*pair) if not span.is_correct):
        kind = "insertions" if not span.reference else "substitutions" if span.prediction else "deletions"
        edits[kind] += len(span.reference or span.prediction)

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
                "diff": word_diff(align_words(*pairs[index])),
            }
            for index in worst
            if word_counts[index][0]
        ],
    }


def words_of(utterance: Utterance, normalizer: str) -> tuple[list[str], list[str]]:
    """The reference's words, which no prediction can change, and the prediction's."""
    texts = (utterance.reference, utterance.prediction)
    if normalizer != "auto":
        return normalized_words(texts[0], normalizer), normalized_words(texts[1], normalizer)
    language = _language_of(utterance)
    reference, prediction = (WordLattice(text, language) for text in texts)
    return reference.words, closest_reading(reference, prediction)


def _language_of(utterance: Utterance) -> str | None:
    return language_code(utterance.language) or guess_language(utterance.reference)


def count_errors(reference: Sequence[str], prediction: Sequence[str]) -> tuple[int, int]:
    """The edit distance and the reference's length, in words."""
    parts = independent_slices(reference, prediction)
    return sum(Levenshtein.distance(reference[i], prediction[j]) for i, j in parts), len(reference)


def _count_character_errors(reference: list[str], prediction: list[str]) -> tuple[int, int]:
    parts = (
        (join_words(reference[i]), join_words(prediction[j]))
        for i, j in independent_slices(reference, prediction)
    )
    return sum(Levenshtein.distance(*part) for part in parts), len(join_words(reference))


def percent(errors: float, total: float) -> float:
    """An error rate. With nothing in the references, each insertion counts as 100%."""
    return round(100 * float(errors) / max(float(total), 1), 4)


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


def _wilson_interval(errors: int, total: int) -> tuple[float, float]:
    """In percent, if each word erred on its own. Errors beyond the references' length count as words too."""
    trials = max(errors, total, 1)
    middle, spread = errors + _Z**2 / 2, _Z * math.sqrt(errors * (1 - errors / trials) + _Z**2 / 4)
    scale = trials / (trials + _Z**2)
    return percent((middle - spread) * scale, total), percent((middle + spread) * scale, total)


def _score_translations(triples: Sequence[tuple[str, str, str | None]]) -> dict[str, Any]:
    """BLEU and chrF by sacreBLEU, from each reference, prediction and language, on the text as written."""
    from sacrebleu.metrics import BLEU, CHRF

    names = [_BLEU_TOKENIZERS.get(str(language).split("-")[0], "13a") for _, _, language in triples]
    tokenizers = {name: BLEU(tokenize=name).tokenizer for name in set(names)}
    references, predictions = ([triple[side] or "" for triple in triples] for side in (0, 1))

    def split(texts: list[str]) -> list[str]:
        return [tokenizers[name](text) for name, text in zip(names, texts, strict=True)]

    bleu = BLEU(tokenize="none", force=True).corpus_score(split(predictions), [split(references)])
    return {
        "bleu": round(bleu.score, 4),
        "chrf": round(CHRF().corpus_score(predictions, [references]).score, 4),
        "bleu_tokenizer": "+".join(sorted(tokenizers)),
        "num_translations": len(triples),
    }


# A user's own list of words and phrases


_MINUS = re.compile(r"(?<![\w-])-(?=\d)")
# A comma between digits belongs to the number.
_TERM_SEPARATOR = re.compile(r"[\n\t;、，]|(?<!\d),|,(?!\d)")
# Each term as the user wrote it, by its normalised words.
Terms = dict[tuple[str, ...], str]


def read_terms(path: Path) -> Terms:
    if not (terms := _by_words(split_terms(read_text(path)), None)):
        raise InputError(f"{path} lists no terms. Write one word or phrase on each line.")
    return terms


def split_terms(text: str) -> list[str]:
    terms = (" ".join(written.strip().strip('"').split()) for written in _TERM_SEPARATOR.split(text))
    return [term for term in terms if term]


def score_terms(utterances: Sequence[Utterance], terms: Terms) -> dict[str, Any]:
    """A term in a reference is missed unless the prediction has all its words, in place and unbroken."""
    by_language: dict[str | None, tuple[Terms, set[int]]] = {}
    spoken, written, correct = Counter[str](), Counter[str](), Counter[str]()
    for utterance in utterances:
        if (language := _language_of(utterance)) not in by_language:
            own = _by_words(terms.values(), language)
            by_language[language] = own, {len(words) for words in own}
        own, lengths = by_language[language]
        reference, prediction = (
            _term_words(utterance.reference, language),
            _term_words(utterance.prediction, language),
        )
        spoken.update(_occurrences(reference, own, lengths))
        written.update(_occurrences(prediction, own, lengths))
        for span in align_words(reference, prediction):
            if span.is_correct:
                correct.update(_occurrences(span.reference, own, lengths))
    missed = spoken - correct
    return {
        "error_rate": percent(missed.total(), spoken.total()) if spoken else None,
        "num_occurrences": spoken.total(),
        "num_missed": missed.total(),
        "num_false_alarms": (written - correct).total(),
        "missed": [
            {"term": term, "num_missed": count, "num_occurrences": spoken[term]}
            for term, count in missed.most_common()
        ],
    }


def _by_words(listed: Iterable[str], language: str | None) -> Terms:
    terms: Terms = {}
    for written in listed:
        if words := tuple(_term_words(written, language)):
            terms.setdefault(words, written)
    return terms


def _term_words(text: str, language: str | None) -> list[str]:
    """Not by the `auto` normaliser: a term is listed for its spelling, so no other will do."""
    return normalized_words(_MINUS.sub("−", lower(plain_letters(text, language), language)), "basic")


def _occurrences(words: list[str], terms: Terms, lengths: set[int]) -> Iterator[str]:
    for length in lengths:
        for start in range(len(words) - length + 1):
            if (term := terms.get(tuple(words[start : start + length]))) is not None:
                yield term
