"""Language codes: from the ways that people write a language, or from a text that is in it."""

import re
from collections.abc import Collection

import regex

from nemo_like.errors import InputError

# Lhotse's corpus recipes give names. Whisper's codes are ISO 639-1 where there is one, except `jw`.
_NAMES = """
    afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az bashkir:ba basque:eu
    belarusian:be bengali:bn bosnian:bs breton:br bulgarian:bg burmese:my cantonese:yue catalan:ca chinese:zh
    croatian:hr czech:cs danish:da dutch:nl english:en estonian:et faroese:fo filipino:tl finnish:fi french:fr
    galician:gl georgian:ka german:de greek:el gujarati:gu haitian:ht hausa:ha hawaiian:haw hebrew:he hindi:hi
    hungarian:hu icelandic:is indonesian:id italian:it japanese:ja javanese:jw kannada:kn kazakh:kk khmer:km
    korean:ko lao:lo latin:la latvian:lv lingala:ln lithuanian:lt luxembourgish:lb macedonian:mk malagasy:mg
    malay:ms malayalam:ml maltese:mt mandarin:zh maori:mi marathi:mr mongolian:mn myanmar:my nepali:ne
    norwegian:no nynorsk:nn occitan:oc pashto:ps persian:fa polish:pl portuguese:pt punjabi:pa romanian:ro
    russian:ru sanskrit:sa serbian:sr shona:sn sindhi:sd sinhala:si slovak:sk slovenian:sl somali:so
    spanish:es sundanese:su swahili:sw swedish:sv tagalog:tl tajik:tg tamil:ta tatar:tt telugu:te thai:th
    tibetan:bo turkish:tr turkmen:tk ukrainian:uk urdu:ur uzbek:uz vietnamese:vi welsh:cy yiddish:yi yoruba:yo
    castilian:es flemish:nl letzeburgesch:lb moldavian:ro moldovan:ro panjabi:pa pushto:ps sinhalese:si
    valencian:ca fil:tl iw:he jv:jw nb:no
"""
_ALIASES = dict(pair.split(":") for pair in _NAMES.split())
# The languages in which i and ı are two letters, each with a capital of its own.
DOTTED_I_LANGUAGES = ("tr", "az")

# Letters that give a language away. The first match wins, since Japanese also uses Chinese characters.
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


def _spellings(written: object) -> list[str]:
    whole = str(written).strip().removeprefix("<|").removesuffix("|>").lower().replace("_", "-")
    head = re.split(r"[- ]", whole)[0]
    return [whole, head, _ALIASES.get(head, head)]


def language_code(written: object) -> str | None:
    """The code that a new model gives a language, if `written` can be one."""
    _, head, named = _spellings(written)
    code = head if len(head) <= 3 else named
    return code if written is not None and re.fullmatch("[a-z]{2,3}", code) else None


def language_name(code: str) -> str:
    """Its name in English and in lower case, as Whisper has it, or else the code."""
    return next((name for name, own in _ALIASES.items() if own == code), code)


def resolve_language(written: object, known: Collection[str], field: str) -> str:
    """The one of `known` that `written` means: `en`, `EN`, `en-US`, `English` and `<|en|>` all give `en`.

    `field` is what the error calls the setting, if there is none.
    """
    if isinstance(written, str) and written in known:
        return written
    codes = {code.lower().split("-")[0]: code for code in known} | {code.lower(): code for code in known}
    for spelling in _spellings(written):
        if spelling in codes:
            return codes[spelling]
    raise InputError(
        f"{field} is {str(written)[:40]!r}, a language that this model lacks. "
        f"Use one of: {' '.join(sorted(known))}. Training can add one, with model.add_languages.",
        kind="unknown_language",
    )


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
