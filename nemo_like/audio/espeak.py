"""Turns text into IPA phonemes with the espeak-ng library, which has rules for words that no lexicon has.

Piper's voices were trained on these phonemes. The library is under the GPL, and only the `synthesis` extra
installs it.
"""

import ctypes
import os
import unicodedata
from collections.abc import Iterator
from functools import cache

import regex

from nemo_like.errors import InputError

# From speak_lib.h.
_AUDIO_OUTPUT_SYNCHRONOUS, _INITIALIZE_DONT_EXIT, _CHARS_UTF8, _PHONEMES_IPA = 2, 0x8000, 1, 2
# The library drops these marks, and a voice needs them for its pauses and its tune.
_MARKS = dict(zip(",.;:?!，。；：？！、।؟،", ",.;:?!,.;:?!,.?,", strict=True))
_TITLE = r"(?<!\b(?:Mr|Mrs|Ms|Dr|St|Prof|\p{Lu}))"
_PIECE = regex.compile(
    rf"\[\[(?P<ipa>.*?)\]\]|(?P<mark>(?:[,;:?!]|{_TITLE}\.)(?=[\p{{Pf}}\p{{Pe}}\"']*(?:\s|$))|[，。；：？！、।؟،])"
)
# Such as "(en)", around a word that is read by another language's rules.
_LANGUAGE_SWITCH = regex.compile(r"\([a-z-]+\)")
_ACCENTED_WORD = regex.compile(r"\[\[.*?\]\](*SKIP)(*FAIL)|\b[A-Za-z]*+\p{Latin}+")


@cache
def _library() -> ctypes.CDLL:
    import espeakng_loader

    library, data = ctypes.CDLL(espeakng_loader.get_library_path()), espeakng_loader.get_data_path()
    if library.espeak_Initialize(_AUDIO_OUTPUT_SYNCHRONOUS, 0, os.fsencode(data), _INITIALIZE_DONT_EXIT) <= 0:
        raise InputError(f"espeak-ng cannot read its data in {data}. Install it again, under a short path.")
    library.espeak_TextToPhonemes.restype = ctypes.c_char_p
    return library


class Phonemizer:
    """Reads text by the rules of one of espeak-ng's languages, such as `en-us`."""

    # The library has one language for the whole process, and is slow to change it.
    _selected: str | None = None

    def __init__(self, language: str) -> None:
        self._language = language
        self._select()

    def _select(self) -> None:
        if Phonemizer._selected != self._language:
            if _library().espeak_SetVoiceByName(self._language.encode()):
                raise InputError(f"espeak-ng has no rules for {self._language}")
            Phonemizer._selected = self._language

    def __call__(self, text: str) -> str:
        """The phonemes, with the text's pauses. What stands in [[double brackets]] is phonemes already."""
        self._select()
        text, pieces, start = _ACCENTED_WORD.sub(_readable, text), [], 0
        for match in _PIECE.finditer(text):
            pieces += [*_clauses(text[start : match.start()]), match["ipa"] or _MARKS.get(match["mark"], "")]
            start = match.end()
        joined = " ".join(filter(None, [*pieces, *_clauses(text[start:])]))
        return unicodedata.normalize("NFD", regex.sub(r" (?=[,.;:?!])", "", joined))


def _readable(word: regex.Match[str]) -> str:
    """Without its accents, if the library would spell it out because of them, as English does "Nguyễn"."""
    plain = regex.sub(r"\p{M}", "", unicodedata.normalize("NFD", word[0]))
    own, other = (len("".join(_clauses(text))) for text in (word[0], plain))
    return plain if own > 2 * other else word[0]


def _clauses(text: str) -> Iterator[str]:
    encoded = text.encode()
    rest = ctypes.c_char_p(encoded)  # The library moves it past each clause.
    while rest.value:
        phonemes = _library().espeak_TextToPhonemes(ctypes.byref(rest), _CHARS_UTF8, _PHONEMES_IPA)
        yield _LANGUAGE_SWITCH.sub("", (phonemes or b"").decode(errors="ignore")).strip()
