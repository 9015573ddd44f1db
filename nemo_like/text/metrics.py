"""Scores predictions: WER and CER with their intervals, BLEU and chrF, and errors on listed terms."""

import heapq
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rapidfuzz.distance import Levenshtein

from nemo_like.errors import InputError
from nemo_like.files import read_text
from nemo_like.text.alignment import AlignedSpan, align_words, independent_slices, word_diff
from nemo_like.text.closest_reading import closest_reading
from nemo_like.text.intervals import percent, pooled_rate, rate_interval
from nemo_like.text.languages import guess_language, language_code
from nemo_like.text.normalizers import has_case_or_punctuation, lower, normalized_words, plain_letters
from nemo_like.text.readings import WordLattice
from nemo_like.text.words import join_words

EDITS = ("substitutions", "deletions", "insertions")
_NUM_WORST = 5
# sacreBLEU's default splits at spaces. Its Japanese tokenizer needs MeCab, so characters stand in.
_BLEU_TOKENIZERS = {"zh": "zh", "yue": "zh"} | dict.fromkeys(("ja", "th", "lo", "km", "my", "bo"), "char")

# The reference's words, and what was written in their place.
Confusion = tuple[str, str]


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
    speaker: str | None = None


@dataclass(frozen=True)
class ScoredUtterance:
    """An utterance with its normalised words, from which its errors are worked out when they are needed."""

    utterance: Utterance
    reference: list[str]
    prediction: list[str]

    @cached_property
    def spans(self) -> list[AlignedSpan]:
        return align_words(self.reference, self.prediction)

    @cached_property
    def edits(self) -> dict[str, int]:
        edits = dict.fromkeys(EDITS, 0)
        for span in (span for span in self.spans if not span.is_correct):
            kind = "insertions" if not span.reference else "substitutions" if span.prediction else "deletions"
            edits[kind] += len(span.reference or span.prediction)
        return edits

    @property
    def num_errors(self) -> int:
        return sum(self.edits.values())

    @property
    def num_words(self) -> int:
        return len(self.reference)

    def counts(self, rate: str) -> tuple[int, int]:
        """The errors and the reference's length, for `wer`, `cer` or `raw_wer`."""
        if rate == "raw_wer":
            return count_errors(*words_of(self.utterance, "none"))
        if rate == "cer":
            return _count_character_errors(self.reference, self.prediction)
        return self.num_errors, self.num_words

    @property
    def runs(self) -> list[AlignedSpan]:
        """Right and wrong stretches in turn. One misheard word often comes out as several, in one run."""
        groups = (list(group) for _, group in itertools.groupby(self.spans, lambda span: span.is_correct))
        return [
            AlignedSpan([w for s in spans for w in s.reference], [w for s in spans for w in s.prediction])
            for spans in groups
        ]

    @property
    def confusions(self) -> Counter[Confusion]:
        wrong = (run for run in self.runs if not run.is_correct)
        return Counter((join_words(run.reference), join_words(run.prediction)) for run in wrong)

    @property
    def missed(self) -> set[int]:
        """The places of the reference's words that the prediction lacks."""
        are_correct = (is_correct for s in self.spans for is_correct in [s.is_correct] * len(s.reference))
        return {place for place, is_correct in enumerate(are_correct) if not is_correct}

    def words_mended(self, other: "ScoredUtterance") -> list[str]:
        """The words that `other` missed and this has. Neighbours in an unspaced script are joined again."""
        places = other.missed - self.missed if other.reference == self.reference else set()
        runs = itertools.groupby(enumerate(self.reference), lambda placed: placed[0] in places)
        return [word for is_in, run in runs if is_in for word in join_words([w for _, w in run]).split()]


def score_utterance(utterance: Utterance, normalizer: str) -> ScoredUtterance:
    return ScoredUtterance(utterance, *words_of(utterance, normalizer))


def score(
    utterances: Sequence[Utterance], normalizer: str = "auto", *, always_raw: bool = False
) -> dict[str, Any]:
    """The figures of `evaluate`. Rates are percentages, and None when there is nothing to score."""
    scored = [score_utterance(utterance, normalizer) for utterance in utterances]
    return pooled_scores(scored, normalizer, always_raw=always_raw)


def pooled_scores(
    scored: Sequence[ScoredUtterance], normalizer: str, *, always_raw: bool = False
) -> dict[str, Any]:
    """`score`, for utterances that `normalizer` has been applied to."""
    utterances = [one.utterance for one in scored]
    speakers = [utterance.speaker for utterance in utterances]
    has_raw = always_raw or any(has_case_or_punctuation(utterance.reference) for utterance in utterances)
    scores: dict[str, Any] = {}
    for rate in ("wer", "cer", "raw_wer") if has_raw else ("wer", "cer"):
        counts = [one.counts(rate) for one in scored]
        scores[rate] = pooled_rate(counts) if counts else None
        scores[f"{rate}_interval"] = rate_interval(counts, speakers) if counts else None
        if any(speakers):
            scores[f"{rate}_row_interval"] = rate_interval(counts)
    return {
        **scores,
        **score_translations(utterances),
        **{kind: sum(one.edits[kind] for one in scored) for kind in EDITS},
        "num_words": sum(one.num_words for one in scored),
        "num_utterances": len(utterances),
        "num_speakers": len(set(filter(None, speakers))),
        "normalizer": normalizer,
        "worst": [
            {
                "where": one.utterance.where,
                "errors": one.num_errors,
                "reference": one.utterance.reference,
                "prediction": one.utterance.prediction,
                "diff": word_diff(one.spans),
            }
            for one in heapq.nlargest(_NUM_WORST, scored, key=lambda one: one.num_errors)
            if one.num_errors
        ],
    }


def row_interval(scores: Mapping[str, Any], rate: str) -> list[float]:
    """A rate's interval for more speech of the same speakers, which suits a choice among models."""
    return scores.get(f"{rate}_row_interval") or scores[f"{rate}_interval"]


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


def score_translations(utterances: Iterable[Utterance]) -> dict[str, Any]:
    """BLEU and chrF by sacreBLEU, on the text as written of those that are translations, if any are."""
    if not (
        triples := [(u.reference, u.prediction, _language_of(u)) for u in utterances if u.is_translation]
    ):
        return {}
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


def read_terms(path: Path) -> list[str]:
    if not (terms := _by_words(split_terms(read_text(path)), None)):
        raise InputError(f"{path} lists no terms. Write one word or phrase on each line.")
    return list(terms.values())


def split_terms(text: str) -> list[str]:
    terms = (" ".join(written.strip().strip('"').split()) for written in _TERM_SEPARATOR.split(text))
    return [term for term in terms if term]


def score_terms(utterances: Sequence[Utterance], terms: Sequence[str]) -> dict[str, Any]:
    """A term in a reference is missed unless the prediction has all its words, in place and unbroken."""
    by_language: dict[str | None, tuple[Terms, set[int]]] = {}
    spoken, written, correct = Counter[str](), Counter[str](), Counter[str]()
    for utterance in utterances:
        if (language := _language_of(utterance)) not in by_language:
            own = _by_words(terms, language)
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
