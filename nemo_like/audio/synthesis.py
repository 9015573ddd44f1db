"""What `data.text` needs from a speech synthesiser. piper.py has the one that comes with the package."""

import random
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import regex
from babel.core import get_global

# The writing systems that CLDR names as a whole, in the scripts that Unicode has for them.
_SCRIPTS = {"Hans": "Hani", "Hant": "Hani", "Jpan": "Hani Hira Kana", "Kore": "Hang Hani"}


class Synthesizer:
    """Speaks text in several voices. A subclass needs only `speak`, and `register_synthesizer` names it.

    `voices` are those of `data.voices`. If that is empty, a subclass may choose some that suit `language`,
    and raises `InputError` if it has none. The last voice is kept for the test.
    """

    def __init__(self, language: str, voices: Sequence[str]) -> None:
        self.language, self.voices = language, list(voices) or ["default"]

    @classmethod
    def require_installed(cls) -> None:
        """Raises InputError if a package is missing. It is called before the model is loaded."""

    def speak(self, texts: Sequence[str], voice: str, seed: int) -> Iterable[tuple[np.ndarray, int]]:
        """The mono samples of each text, with their rate. `seed` is for whatever is left to chance."""
        raise NotImplementedError

    def language_of(self, voice: str) -> str:
        """The language that the voice was made for. By default, the text's."""
        return self.language

    def can_speak(self, text: str) -> bool:
        """By default, if it has a letter or a digit, and its letters are Latin or the language's own."""
        return bool(regex.search(r"[\p{L}\p{N}]", text)) and not _foreign_letters(self.language).search(text)

    def phonemes(self, text: str) -> str:
        """Its sounds, a character for each, to tell which words sound alike. By default, its letters."""
        return text.casefold()

    def other_reading(self, term: str, generator: random.Random) -> str:
        """A text for `speak` that says the term as someone else might. By default, the term itself."""
        return term


@cache
def _foreign_letters(language: str) -> regex.Pattern[str]:
    """A Greek letter by itself, as in "TNF-α", is not foreign: it is read by its name."""
    system = get_global("likely_subtags").get(language, "und_Latn").split("_")[1]
    own = "".join(rf"\p{{Script={name}}}" for name in f"Latn Zyyy {_SCRIPTS.get(system, system)}".split())
    return regex.compile(rf"(?![{own}]|\p{{Greek}}(?!\p{{Greek}}))\p{{L}}")
