"""The normalisers that look at one text alone, and each language's rules for case and the forms of a letter.

The default normaliser, `auto`, compares two texts and is in readings.py. It builds on these rules.
"""

import itertools
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache

import regex

from nemo_like.text.languages import DOTTED_I_LANGUAGES
from nemo_like.text.words import split_words

NORMALIZERS = ("auto", "english", "basic", "none")

# Signs that are spoken (C#, 5%, R&D) stay, and so does an apostrophe inside a word.
_PUNCTUATION = regex.compile(r"(?![#%&@])(?!(?<=[\p{L}\p{M}])'\p{L})\p{P}")
_INVISIBLE = regex.compile(r"\p{Cf}")
_OTHER_SCRIPT = regex.compile(r"(?![\p{Latin}\p{Common}])\p{L}")
_BRACKETS = regex.compile(r"[()\[\]<>]")
# Whisper's normaliser leaves the last dot of an ellipsis, which would count as a word.
_STRAY_DOT = regex.compile(r"\.(?!\d)")

# Older Malayalam and Bengali text spells these letters as a consonant, a virama and a joiner.
_JOINED_LETTERS = {
    **{f"{consonant}\u0d4d\u200d": chillu for consonant, chillu in zip("ണനരലളക", "ൺൻർൽൾൿ", strict=True)},
    "ত\u09cd\u200d": "ৎ",
    "ൻ\u0d4dറ": "ന\u0d4dറ",
}
# NFKC would turn 1½ into 11⁄2, and 10² into 102.
_FRACTION = regex.compile(r"[¼-¾⅐-⅞]")
_EXPONENT = regex.compile(r"(?<=\d)[⁺⁻]?[⁰¹²³⁴-⁹]+")
_HALF_SPACE = regex.compile(r"(?<=\p{Arabic}\p{M}*)\u200c(?=\p{Arabic})")
# Invisible characters, Arabic's stretching stroke, and the vowel and stress marks that writers may leave out.
_OPTIONAL = regex.compile(
    r"[\p{Cf}\p{Variation_Selector}\u0640\u064b-\u0652\u0670\u06d6-\u06ed՛՜՞]"
    r"|(?=\p{M})\p{Hebrew}|(?<=\p{Cyrillic})[\u0300\u0301]"
)
# Vietnamese writes both "hoà" and "hòa".
_LATE_TONE = regex.compile(r"(?i)(?<=(?<!q)[ou])([aey])([\u0300\u0301\u0303\u0309\u0323])(?![\p{L}\p{M}])")
_DIGIT = regex.compile(r"(?![0-9])\p{Nd}")
_COMMON_FORMS = {**dict.fromkeys("’‘ʼʻ`׳", "'"), **dict.fromkeys("‐‑‒–", "-")}
_COMMON_FORMS |= {"٫": ".", "٬": "", "٪": "%", "⁄": "/", "ك": "ک"}
# Pashto and Uyghur tell the two forms of yeh apart, and Arabic tells yeh from alef maksura.
_PERSIAN_FORMS = {"ي": "ی", "ى": "ی", "ۀ": "ه"}
_OWN_FORMS = {
    "ps": {},
    "ug": {},
    "fa": _PERSIAN_FORMS,
    "ur": _PERSIAN_FORMS | {"ه": "ہ"},
    "ru": {"ё": "е", "Ё": "Е"},
    "ro": dict(zip("şţŞŢ", "șțȘȚ", strict=True)),
    "fr": {"œ": "oe", "Œ": "OE"},
}
_FORMS = {code: str.maketrans(_COMMON_FORMS | own) for code, own in [*_OWN_FORMS.items(), (None, {"ي": "ی"})]}
# A word may be written without these marks, but one of them in place of another makes another word.
_UNMARKED = str.maketrans({"أ": "ا", "إ": "ا", "آ": "ا", "ँ": "ं"})
_NUKTA = regex.compile("(?<=[कखगजफ])\u093c")
# What a capital may stand for, where capitals are written without their accents.
_UNDER_CAPITAL = {
    "fr": {"E": "éèê", "A": "àâ", "C": "ç", "I": "î", "O": "ô"},
    "el": dict(zip("ΑΕΗΙΟΥΩ", "άέήίόύώ", strict=True)),
    "de": {"SS": "ß"},
}
_MAX_VARIANTS = 256


def normalized_words(text: str, normalizer: str) -> list[str]:
    """The words of `text` under any normaliser but `auto`."""
    normalize = {"english": _english, "basic": basic, "none": lambda text: unicodedata.normalize("NFC", text)}
    return split_words(normalize[normalizer](text))


def basic(text: str) -> str:
    """Lower case and no punctuation. Marks stay: in Devanagari or Thai they tell words apart."""
    return _PUNCTUATION.sub(" ", _fold(text))


def _english(text: str) -> str:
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


@cache
def _whisper_english() -> Callable[[str], str]:
    from whisper_normalizer.english import EnglishTextNormalizer

    return EnglishTextNormalizer()


def _fold(text: str) -> str:
    text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
    # Python lowers the Turkish dotted capital to i plus a combining dot, which no one types.
    return text.replace("’", "'").replace("İ", "i").lower()


def has_case_or_punctuation(text: str) -> bool:
    return text != text.lower() or _PUNCTUATION.search(_fold(text)) is not None


# Letters


def plain_letters(text: str, language: str | None) -> str:
    """`text` with one form for each letter and digit. Its case is kept."""
    if not text.isascii():
        for spelt, letter in _JOINED_LETTERS.items():
            text = text.replace(spelt, letter)
        text = _EXPONENT.sub(r"^\g<0>", _FRACTION.sub(r" \g<0>", text.replace("™", "")))
        text = unicodedata.normalize("NFKC", _HALF_SPACE.sub("-", text))
        text = unicodedata.normalize("NFC", _OPTIONAL.sub("", text))
        text = _DIGIT.sub(lambda match: str(unicodedata.digit(match[0], 0)), text)
        if language == "vi":
            text = unicodedata.normalize("NFC", _LATE_TONE.sub(r"\2\1", unicodedata.normalize("NFD", text)))
    return text.translate(_FORMS.get(language, _FORMS[None]))


def lower(text: str, language: str | None) -> str:
    # Python lowers the dotted capital to i plus a combining dot, which no one types.
    text = text.replace("I", "ı") if language in DOTTED_I_LANGUAGES else text
    return text.replace("İ", "i").lower().replace("ς", "σ")


def letter_variants(word: str, language: str | None) -> Iterator[str]:
    """Other spellings of a word from `plain_letters`, which its capitals or optional marks leave open."""
    yield _NUKTA.sub("", word.translate(_UNMARKED))
    if language == "tr":
        yield word.translate(str.maketrans("âîû", "aiu"))
    if (under := _UNDER_CAPITAL.get(language or "")) and not word.islower():
        choices = [(part, *under.get(part, "")) for part in regex.findall("SS|.", word)]
        yield from map("".join, itertools.islice(itertools.product(*choices), _MAX_VARIANTS))
