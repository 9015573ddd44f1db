"""A text's style, which is its case and punctuation. A text that has neither is called *bare*."""

from collections.abc import Iterable

import regex

from nemo_like.text.languages import DOTTED_I_LANGUAGES

# A corpus may have a few rows such as "mr. smith" and still have no style.
_MIN_BARE_FRACTION = 0.9
# Fewer rows than this show no convention.
_MIN_ROWS = 5
_TAG = regex.compile(r"<[^<>]{0,40}>|\[[^\[\]]{0,40}\]")
_LETTER = regex.compile(r"\p{L}")
# Unicode gives Georgian capitals, but its sentences and names do not use them.
_CASED = regex.compile(r"(?!\p{Georgian})[\p{Lu}\p{Ll}]")
# Inside a word, as in "3.5" or "o'clock", a mark is spelling.
_CLOSING_MARKS = regex.compile(r"[\p{Terminal_Punctuation}…]+(?=[\p{Pe}\p{Pf}\"']*(\s|$))")


def has_case(text: str) -> bool:
    """Whether it is mostly in a script that has capitals."""
    text = _TAG.sub("", text)
    return 2 * len(_CASED.findall(text)) > len(_LETTER.findall(text))


def is_bare(text: str) -> bool:
    """Whether it is all in capitals or all in lower case, with no punctuation."""
    text = _TAG.sub("", text)
    # German in capitals may keep its ß.
    is_one_case = text.islower() or text.replace("ß", "").isupper()
    return has_case(text) and is_one_case and not _CLOSING_MARKS.search(text)


def lacks_style(num_bare: int, num_with_case: int) -> bool:
    """Whether a corpus in one language is written bare, from the counts of its bare and its cased rows."""
    return num_bare >= max(_MIN_ROWS, _MIN_BARE_FRACTION * num_with_case)


def is_bare_corpus(texts: Iterable[str]) -> bool:
    cased = [text for text in texts if has_case(text)]
    return lacks_style(sum(map(is_bare, cased)), len(cased))


def bare_words(text: str) -> list[str]:
    """The words of `text`, without the marks that end its sentences and clauses."""
    return _CLOSING_MARKS.sub("", text).split()


def _lower(word: str, language: str | None) -> str:
    return (word.replace("I", "ı") if language in DOTTED_I_LANGUAGES else word).replace("İ", "i").lower()


def _upper(word: str, language: str | None) -> str:
    return (word.replace("i", "İ") if language in DOTTED_I_LANGUAGES else word).upper()


def casings(word: str, language: str | None) -> list[str]:
    """The ways to write a word: in lower case, then with a capital, then all in capitals."""
    if _TAG.search(word) or not has_case(word):
        return [word]
    lower = _lower(word, language)
    capital = _CASED.sub(lambda match: _upper(match[0], language), lower, count=1)
    # Capitals must spell the same word, which "SS" for "ß" does not.
    forms = (lower, capital, _upper(lower, language))
    return list(dict.fromkeys(form for form in forms if _lower(form, language) == lower))
