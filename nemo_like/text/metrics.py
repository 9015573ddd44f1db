"""Word and character error rates over a set of utterances, with their uncertainty."""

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
from nemo_like.text.alignment import align, pieces, word_diff
from nemo_like.text.languages import language_code
from nemo_like.text.letters import guess_language, lower, plain_letters
from nemo_like.text.normalizers import has_case_or_punctuation, normalized_words
from nemo_like.text.readings import Text, closest_reading
from nemo_like.text.words import join_words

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


# sacreBLEU's default splits at spaces. Its Japanese tokenizer needs MeCab, so characters stand in.
_TOKENIZERS = {"zh": "zh", "yue": "zh"} | dict.fromkeys(("ja", "th", "lo", "km", "my", "bo"), "char")


def score_translations(triples: Sequence[tuple[str, str, str | None]]) -> dict[str, Any]:
    """From each utterance's reference, prediction and language."""
    from sacrebleu.metrics import BLEU, CHRF

    names = [_TOKENIZERS.get(str(language).split("-")[0], "13a") for _, _, language in triples]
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


_MINUS = re.compile(r"(?<![\w-])-(?=\d)")
# A comma between digits belongs to the number.
_SEPARATOR = re.compile(r"[\n\t;、，]|(?<!\d),|,(?!\d)")

Terms = dict[tuple[str, ...], str]


def split_terms(text: str) -> list[str]:
    terms = (" ".join(written.strip().strip('"').split()) for written in _SEPARATOR.split(text))
    return [term for term in terms if term]


def _words(text: str, language: str | None) -> list[str]:
    """Not `auto`'s: a term is listed for its spelling, so no other way to write it will do."""
    return normalized_words(_MINUS.sub("−", lower(plain_letters(text, language), language)), "basic")


def _by_words(listed: Iterable[str], language: str | None) -> Terms:
    terms: Terms = {}
    for written in listed:
        if words := tuple(_words(written, language)):
            terms.setdefault(words, written)
    return terms


def read_terms(path: Path) -> Terms:
    """Each term's normalised words, and the term as the user wrote it."""
    if not (terms := _by_words(split_terms(read_text(path)), None)):
        raise InputError(f"{path} lists no terms. Write one word or phrase on each line.")
    return terms


def _occurrences(words: list[str], terms: Terms, lengths: set[int]) -> Iterator[str]:
    for length in lengths:
        for start in range(len(words) - length + 1):
            if (term := terms.get(tuple(words[start : start + length]))) is not None:
                yield term


def score_terms(utterances: Sequence[Utterance], terms: Terms) -> dict[str, Any]:
    """A term in a reference is missed unless the prediction has all its words, in place and unbroken."""
    by_language: dict[str | None, tuple[Terms, set[int]]] = {}
    spoken, written, correct = Counter[str](), Counter[str](), Counter[str]()
    for utterance in utterances:
        if (language := language_of(utterance)) not in by_language:
            own = _by_words(terms.values(), language)
            by_language[language] = own, {len(words) for words in own}
        own, lengths = by_language[language]
        reference, prediction = _words(utterance.reference, language), _words(utterance.prediction, language)
        spoken.update(_occurrences(reference, own, lengths))
        written.update(_occurrences(prediction, own, lengths))
        for stretch in align(reference, prediction):
            if stretch.is_correct:
                correct.update(_occurrences(stretch.reference, own, lengths))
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
