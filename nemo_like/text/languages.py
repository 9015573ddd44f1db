"""Maps the ways that people write a language onto a model's own code."""

import re
from collections.abc import Collection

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


def _spellings(written: object) -> list[str]:
    whole = str(written).strip().removeprefix("<|").removesuffix("|>").lower().replace("_", "-")
    head = re.split(r"[- ]", whole)[0]
    return [whole, head, _ALIASES.get(head, head)]


def language_code(written: object) -> str | None:
    """The code that a new model gives a language, if `written` can be one."""
    _, head, named = _spellings(written)
    code = head if len(head) <= 3 else named
    return code if written is not None and re.fullmatch("[a-z]{2,3}", code) else None


def resolve_language(written: object, known: Collection[str], field: str) -> str:
    """`en`, `EN`, `en-US`, `English` and `<|en|>` all give `en`."""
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
