"""The error rate on a user's own list of words and phrases."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nemo_like.errors import InputError
from nemo_like.files import read_text
from nemo_like.text.alignment import align
from nemo_like.text.letters import lower, plain_letters
from nemo_like.text.normalizers import normalized_words
from nemo_like.text.scoring import Utterance, language_of, percent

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
