"""The checks of how a set is written: rows whose casing or characters differ from the rest."""

import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator

import regex

from nemo_like.text.style import has_case, is_bare, lacks_style

# A row's index, and the kind and message of what is wrong with it.
RowFault = tuple[int, str, str]

_STYLES = {"lower": "all in lower case", "upper": "all in capitals", "mixed": "in mixed case"}
# "OK" and "I" are in no style.
_MIN_CASED_LETTERS = 3
_MIN_ROWS = 5
# A character is rare in one row, or in one of this many.
_ROWS_PER_RARE = 2_000
_MOST_RARE_ROWS = 20
# In less text than this, even common letters and signs can occur only once.
_ENOUGH_CHARS = 20_000
_TOKEN = regex.compile(r"<\|[^|<>]{0,40}\|>")
# The joiners are part of Persian and Indic spelling.
_NEVER_MEANT = regex.compile(r"(?![\s\u200c\u200d])[\p{Cc}\p{Cf}\p{Co}\p{Cn}\ufffd]")
_USUAL_SIGNS = frozenset(".,?!'\"-:;’“”„«»–—…¿¡।、。，？！「」・")
_SCRIPT_ALIASES = dict.fromkeys(("HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "HANGUL"), "CJK")


class TextChecks:
    """Counts the casing and characters of one language's transcripts, to find the rows that stand out."""

    def __init__(self) -> None:
        self._rows_by_style: dict[str, array[int]] = defaultdict(lambda: array("i"))
        self._num_rows_with = Counter[str]()
        self._first_rows_with: dict[str, list[int]] = defaultdict(list)
        self._num_rows = self._num_chars = self._num_with_case = 0
        self._bare_rows = array("i")

    def add(self, index: int, text: str) -> None:
        text = _TOKEN.sub("", text)
        if (style := _style(text)) is not None:
            self._rows_by_style[style].append(index)
        self._num_with_case += has_case(text)
        if is_bare(text):
            self._bare_rows.append(index)
        self._num_rows, self._num_chars = self._num_rows + 1, self._num_chars + len(text)
        for character in set(text.replace("İ", "i").lower()) - set(" \t\r\n"):
            self._num_rows_with[character] += 1
            if self._num_rows_with[character] <= _MOST_RARE_ROWS or _NEVER_MEANT.match(character):
                self._first_rows_with[character].append(index)

    def faults(self) -> Iterator[RowFault]:
        yield from self._no_style()
        yield from self._odd_casing()
        yield from self._rare_characters()

    def _odd_casing(self) -> Iterator[RowFault]:
        styles = sorted(self._rows_by_style.items(), key=lambda item: -len(item[1]))
        for style, rows in styles[1:]:
            usual = (
                f"{len(styles[0][1]):,} of its language's {self._num_rows:,} rows are {_STYLES[styles[0][0]]}"
            )
            message = f"its text is {_STYLES[style]}, and {usual}. A model learns both, so write all one way."
            yield from ((index, "mixed_casing", message) for index in rows)

    def _no_style(self) -> Iterator[RowFault]:
        """Once for the whole language, on its first such row."""
        if lacks_style(len(self._bare_rows), self._num_with_case):
            message = (
                f"its text is in one case with no punctuation, as in {len(self._bare_rows):,} of its "
                f"language's {self._num_rows:,} rows. Fine-tuning adds the starting model's case and "
                "punctuation. To train on the text as it is, set data.style=as_written."
            )
            yield self._bare_rows[0], "no_style", message

    def _is_rare(self, character: str, main_script: str | None) -> bool:
        if _NEVER_MEANT.match(character):
            return True
        most = min(max(1, self._num_rows // _ROWS_PER_RARE), _MOST_RARE_ROWS)
        if self._num_rows < _MIN_ROWS or self._num_rows_with[character] > most:
            return False
        if (script := _script(character)) is None or script != main_script:
            return character not in _USUAL_SIGNS or self._num_chars >= _ENOUGH_CHARS
        # Most of the thousands of ideographs and syllables are rare.
        if script == "CJK" or character.isascii():
            return False
        counts = self._num_rows_with.items()
        num_accented = sum(count for other, count in counts if other.isalpha() and not other.isascii())
        is_only_accent = script == "LATIN" and num_accented <= 3 * most
        return is_only_accent or self._num_chars >= _ENOUGH_CHARS

    def _rare_characters(self) -> Iterator[RowFault]:
        scripts = Counter[str | None]()
        for character, count in self._num_rows_with.items():
            scripts[_script(character)] += count
        main_script = next((script for script, _ in scripts.most_common() if script is not None), None)
        by_row = defaultdict(list)
        for character, rows in sorted(self._first_rows_with.items()):
            for index in rows if self._is_rare(character, main_script) else ():
                by_row[index].append(f"{character!r} (U+{ord(character):04X})")
        for index, shown in by_row.items():
            message = f"its text has {', '.join(shown[:8])}, which is rare here or unprintable. Check it."
            yield index, "rare_character", message


def _script(character: str) -> str | None:
    if unicodedata.category(character)[0] not in "LM":
        return None
    name = unicodedata.name(character, "").split(" ")[0]
    return _SCRIPT_ALIASES.get(name, name)


def _style(text: str) -> str | None:
    num_upper, num_lower = sum(map(str.isupper, text)), sum(map(str.islower, text))
    if num_upper + num_lower < _MIN_CASED_LETTERS:
        return None
    return "mixed" if num_upper and num_lower else "upper" if num_upper else "lower"
