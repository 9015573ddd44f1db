"""Each language's rules for case and for the forms of a letter, and the language that a text is in."""

import itertools
import unicodedata
from collections.abc import Iterator

import regex

_DOTTED_I = ("tr", "az")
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

# The first that a text has. Japanese also uses Chinese characters.
_SIGNS_OF_LANGUAGE = {
    "ja": r"\p{Hiragana}\p{Katakana}",
    "ko": r"\p{Hangul}",
    "zh": r"\p{Han}",
    "th": r"\p{Thai}",
    "el": r"\p{Greek}",
    "he": r"\p{Hebrew}",
    "hi": r"\p{Devanagari}",
    "uk": "іїєґІЇЄҐ",
    "ru": r"\p{Cyrillic}",
    "ur": "ٹڈڑںے",
    "fa": "پچژگکی",
    "ar": r"\p{Arabic}",
    "tr": "ıİğĞ",
    "ro": "ăĂșțȘȚţŢ",
}
_COMMON_WORDS = {
    code: set(words.split())
    for code, words in {
        "en": "the of and to a in is it that was he she you we they i for with on at this have not are be as "
        "do no so an me my his her will by from or but all had one",
        "de": "der das und ist nicht ich sie wir ein eine zu mit auf für den dem von es um im sind uhr in "
        "die er ihr du hat haben wird werden auch noch nur aber oder wie kann sich bei nach aus so was an",
        "fr": "le la les et est une des du je il nous vous pas que qui dans pour de à en un ce a",
        "es": "el la los las y es una que de en por con para del se un no a",
        "it": "il la di che è non una per con sono gli della un e in a",
        "pt": "os as uma não que de é em para com do da um e a eu",
        "nl": "het een van en ik niet dat zijn op te met voor de is in",
    }.items()
}
_LETTERS = regex.compile(r"\p{L}+")
_NOT_LATIN = regex.compile(r"(?![\p{Latin}µμΩ])\p{L}")
_ACCENTED = regex.compile(r"(?![a-zA-Z])\p{Latin}")
_LANGUAGE_SAMPLE_CHARS = 2_000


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
    text = text.replace("I", "ı") if language in _DOTTED_I else text
    return text.replace("İ", "i").lower().replace("ς", "σ")


def letter_variants(word: str, language: str | None) -> Iterator[str]:
    """Other spellings of a word from `plain_letters`, which its capitals or optional marks leave open."""
    yield _NUKTA.sub("", word.translate(_UNMARKED))
    if language == "tr":
        yield word.translate(str.maketrans("âîû", "aiu"))
    if (under := _UNDER_CAPITAL.get(language or "")) and not word.islower():
        choices = [(part, *under.get(part, "")) for part in regex.findall("SS|.", word)]
        yield from map("".join, itertools.islice(itertools.product(*choices), _MAX_VARIANTS))


def guess_language(text: str) -> str | None:
    """The language whose rules suit a text that names none. Plain ASCII with no other sign is English."""
    text = text[:_LANGUAGE_SAMPLE_CHARS]
    words = _LETTERS.findall(text.lower())
    votes = {code: sum(word in common for word in words) for code, common in _COMMON_WORDS.items()}
    best = max(votes, key=votes.__getitem__)
    if text.isascii():
        # Spelt letters are not the short words of other languages.
        return best if any(len(word) > 1 and word in _COMMON_WORDS[best] for word in words) else "en"
    num_foreign = len(_NOT_LATIN.findall(text))
    if 4 * num_foreign > sum(map(len, words)):
        signs = _SIGNS_OF_LANGUAGE.items()
    else:  # A foreign name in an English sentence does not decide it.
        signs = {code: _SIGNS_OF_LANGUAGE[code] for code in ("tr", "ro") if votes["en"] < 2}.items()
    if found := next((code for code, sign in signs if regex.search(f"[{sign}]", text)), None):
        return found
    if votes[best]:
        return best
    return None if num_foreign or _ACCENTED.search(text) else "en"
