"""The normalisers that look at one text alone. `auto`, which compares two, is in readings.py."""

import itertools
import unicodedata
from collections.abc import Callable
from functools import cache

import regex

from nemo_like.text.words import split_words

NORMALIZERS = ("auto", "english", "basic", "none")

# Signs that are spoken (C#, 5%, R&D) stay, and so does an apostrophe inside a word.
_PUNCTUATION = regex.compile(r"(?![#%&@])(?!(?<=[\p{L}\p{M}])'\p{L})\p{P}")
_INVISIBLE = regex.compile(r"\p{Cf}")
_OTHER_SCRIPT = regex.compile(r"(?![\p{Latin}\p{Common}])\p{L}")
_BRACKETS = regex.compile(r"[()\[\]<>]")
# Whisper's normaliser leaves the last dot of an ellipsis, which would count as a word.
_STRAY_DOT = regex.compile(r"\.(?!\d)")


def _fold(text: str) -> str:
    text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
    # Python lowers the Turkish dotted capital to i plus a combining dot, which no one types.
    return text.replace("’", "'").replace("İ", "i").lower()


def basic(text: str) -> str:
    """Lower case and no punctuation. Marks stay: in Devanagari or Thai they tell words apart."""
    return _PUNCTUATION.sub(" ", _fold(text))


@cache
def _whisper_english() -> Callable[[str], str]:
    from whisper_normalizer.english import EnglishTextNormalizer

    return EnglishTextNormalizer()


def english(text: str) -> str:
    """Whisper's English normaliser, kept from deleting words in brackets and the marks of other scripts."""
    words = _BRACKETS.sub(" ", _fold(text)).split()
    runs = []
    for is_foreign, group in itertools.groupby(words, key=lambda word: bool(_OTHER_SCRIPT.search(word))):
        run = " ".join(group)
        try:
            runs.append(basic(run) if is_foreign else _whisper_english()(run))
        except (ValueError, AssertionError):
            # Its number parser gives up on some strings of digits, such as a looping model writes.
            runs.append(basic(run))
    return _STRAY_DOT.sub(" ", " ".join(runs))


def normalized_words(text: str, normalizer: str) -> list[str]:
    normalize = {"english": english, "basic": basic, "none": lambda text: unicodedata.normalize("NFC", text)}
    return split_words(normalize[normalizer](text))


def has_case_or_punctuation(text: str) -> bool:
    return text != text.lower() or _PUNCTUATION.search(_fold(text)) is not None
