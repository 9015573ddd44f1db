"""What counts as a word in scripts that put no spaces between words."""

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
_STARTS_UNSPACED = regex.compile(rf"[{_UNSPACED}「『（《]")
_SPACE_BESIDE_UNSPACED = regex.compile(rf"(?<=[{_UNSPACED}]) | (?=[{_UNSPACED}])")


def split_words(text: str) -> list[str]:
    """Words between spaces. In an unspaced script, each character with its marks is a word."""
    return _WORD.findall(text)


def word_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _WORD.finditer(text)]


def join_words(words: list[str]) -> str:
    return _SPACE_BESIDE_UNSPACED.sub("", " ".join(words))


def with_leading_space(text: str) -> str:
    """`text` as it would follow other text."""
    return text if not text or _STARTS_UNSPACED.match(text) else f" {text}"
