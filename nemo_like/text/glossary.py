"""Reads `data.text`: terms with their respellings, sentences, and running text."""

import random
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import regex

from nemo_like.errors import InputError
from nemo_like.files import read_text
from nemo_like.logging import warn
from nemo_like.text.metrics import split_terms
from nemo_like.text.words import (
    Break,
    breaks_between,
    cut_into_words,
    is_spoken,
    split_words,
    with_leading_space,
)

MAX_TERMS, MAX_SENTENCES = 1_000, 3_000
# In a carrier sentence, the place of a term.
SLOT = "{}"

_MAX_TERM_WORDS, _MAX_TERM_CHARS = 6, 80
# Spoken slowly, a longer sentence would not fit a model's window.
_MAX_SENTENCE_WORDS = 40
# The shortest line that is taken for wrapped. A capital on the next one is more often a new entry.
_MIN_WRAPPED_CHARS, _MIN_WRAPPED_BEFORE_CAPITAL = 25, 55
_CONTEXT_CHARS = 60

_NOT_PLAIN = regex.compile(r"\.(docx?|html?|jsonl?|odt|pdf|rtf|srt|vtt|xlsx?|xml)")
# Code, and the rows of a table.
_MARKDOWN_BLOCK = regex.compile(r"^ *```(?s:.*?)(^ *```|\Z)|^ *\|.*", regex.MULTILINE)
# All of an image, and what stands around a link's text, emphasis, code or a quotation.
_MARKDOWN_MARK = regex.compile(
    r"!\[[^]\n]{0,200}\]\([^)\n]{0,500}\)|\]\([^)\n]{0,500}\)|[][`]|\*++(?! )|(?<=\S)\*+|\b_+|_+\b|^> ?",
    regex.MULTILINE,
)
_COMMENT_OR_RULE = regex.compile(r"#+(\s|$)|```|([-=*_~] ?){3,}$")
_BULLET = regex.compile(r"^([-*•‣–]|\d{1,3}[.)](?= \P{Ll}|.{,30}$))\s+")
# A terminal's colours, controls, soft hyphens, zero-width spaces and byte-order marks. Joiners are spelling.
_INVISIBLE = regex.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f\xad\u200b\u200e\u200f\ufeff]")
_MARK = r"\p{Sentence_Terminal}++[\p{Pe}\p{Pf}\"'“]*+"
_SENTENCE_END = regex.compile(rf"{_MARK}(\s+|$|(?<![.!?\"')\]]))")
_ENDS_WITH_MARK = regex.compile(rf"(?r){_MARK}$")
# "Istio: a service mesh", with a dash for the colon, or with brackets. "Star Wars: Andor" is all term.
_DEFINITION = regex.compile(
    r"(?P<term>[^\s=]{1,40}( [^\s=]{1,40}){0,3}?)"
    r"((:| [-–—]) (?P<definition>(\p{Ll}|\S+ \S+ ).*)| \((?P<definition>\p{Ll}[^()]*)\))"
)
_ACRONYM = regex.compile(r" \((\p{Lu}[\p{Lu}\d]+)\)$")
_ENDS_WITH_SUFFIX = regex.compile(r"^[^,]+, (Inc|Ltd|LLC|Jr|Sr)\.?$")
_STRESSED_SYLLABLE = regex.compile(r"(?<=-)\p{Lu}{2,}|\p{Lu}{2,}(?=-)")


class Entry(NamedTuple):
    """A term or a sentence: how it is written, what a voice is given to say, and its file and line."""

    written: str
    spoken: str
    where: str


@dataclass(frozen=True)
class Glossary:
    """What a text file holds. `carriers` are the user's own sentences with a `SLOT` for a term.

    `headings` are those of `terms` that stand alone among sentences, and so may be no terms at all.
    """

    terms: list[Entry]
    sentences: list[Entry]
    carriers: list[str]
    headings: frozenset[str] = frozenset()

    @property
    def has_list(self) -> bool:
        return any(term.written not in self.headings for term in self.terms)


def read_glossary(path: Path, seed: int = 0) -> Glossary:
    """Each term and sentence once, in the file's order. Above the limits, `seed` draws an even sample."""
    text = _plain_text(path)
    terms: dict[str, Entry] = {}
    sentences: dict[str, str] = {}
    carriers: list[str] = []
    # The terms of each line, and those whose line leaves no doubt that they are terms.
    by_line: dict[int, list[Entry]] = {}
    certain: set[str] = set()
    for number, paragraph, definition in _without_definitions([*_paragraphs(text)]):
        where = f"{path} line {number}"
        if listed := _terms_of(paragraph, where):
            by_line[number] = listed
            if len(listed) > 1 or listed[0].written != paragraph or definition:
                certain.update(term.written for term in listed)
        for term in listed:
            if term.written not in terms or term.spoken != term.written:
                terms[term.written] = term
        # A definition may be a respelling in brackets, which is nothing to train on.
        prose = definition * (" " in definition) if listed else f"{paragraph} {definition}"
        for sentence in filter(is_spoken, split_sentences(" ".join(prose.split()))):
            if SLOT in sentence:
                carriers.append(sentence)
            else:
                sentences.setdefault(sentence, where)
    if not terms and not sentences:
        raise InputError(f"{path} has no terms or sentences. Write one on each line.")
    certain.update(own[0].written for at, own in by_line.items() if at - 1 in by_line or at + 1 in by_line)
    respellings = {term.written: term.spoken for term in terms.values() if term.spoken != term.written}
    kept = _sample(list(sentences), MAX_SENTENCES, "sentences", path, seed)
    return Glossary(
        [terms[written] for written in _sample(list(terms), MAX_TERMS, "terms", path, seed)],
        [*map(Entry, kept, _respelt(kept, respellings), map(sentences.__getitem__, kept))],
        list(dict.fromkeys(carriers)),
        frozenset(terms.keys() - certain if sentences else ()),
    )


def _plain_text(path: Path) -> str:
    """A model would learn to write any markup, so Markdown's is taken out, and other kinds are refused."""
    suffix = path.suffix.lower()
    if _NOT_PLAIN.fullmatch(suffix) or "\0" in (text := read_text(path)):
        raise InputError(f"{path} is not plain text. Save its terms or sentences as a .txt file.")
    if suffix in (".md", ".markdown"):
        text = _MARKDOWN_BLOCK.sub(lambda block: "\n" * block[0].count("\n"), text)
        text = _MARKDOWN_MARK.sub("", text)
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text))


def _sample(items: list[str], most: int, noun: str, path: Path, seed: int) -> list[str]:
    if len(items) <= most:
        return items
    warn(
        f"{path} has {len(items):,} {noun}, and the limit is {most:,}. That many are drawn at random from "
        "the whole file. To choose them yourself, shorten it."
    )
    return [items[place] for place in sorted(random.Random(seed).sample(range(len(items)), most))]


def _respelt(sentences: list[str], respellings: dict[str, str]) -> list[str]:
    if not respellings:
        return sentences
    # A sentence may start with a capital that the term lacks.
    spoken = {written[0].upper() + written[1:]: own for written, own in respellings.items()} | respellings
    pattern = regex.compile(r"(?<![\p{LC}\d])\L<terms>(?![\p{LC}\d])", terms=list(spoken))
    return [pattern.sub(lambda match: spoken[match[0]], sentence) for sentence in sentences]


# Lines


def _paragraphs(text: str) -> Iterator[tuple[int, str]]:
    """Each line with its number, and with the lines that it was wrapped onto."""
    lines = [line.strip() for line in text.split("\n")]
    lines = ["" if _COMMENT_OR_RULE.match(line) else line for line in lines]
    # From the end, since only text that goes on to end a sentence is running text, and not a list.
    is_wrapped = [False] * len(lines)
    for place in reversed(range(len(lines) - 1)):
        if _may_run_on(lines[place - 1] if place else "", lines[place], following := lines[place + 1]):
            is_wrapped[place] = is_wrapped[place + 1] or _SENTENCE_END.search(following) is not None
    words = set(regex.findall(r"\p{L}+", text)) if "-\n" in text else set()
    first = 0
    for last in (place for place, goes_on in enumerate(is_wrapped) if not goes_on):
        if lines[first]:
            yield first + 1, _BULLET.sub("", "".join(_unwrapped(lines[first : last + 1], words)))
        first = last + 1


def _may_run_on(previous: str, line: str, following: str) -> bool:
    shortest = _MIN_WRAPPED_BEFORE_CAPITAL if following[:1].isupper() else _MIN_WRAPPED_CHARS
    if len(line) < shortest or not following or _BULLET.match(following) or _respelling(line):
        return False
    # What could be a term is running text only beside a line that could not.
    if _is_short(line) and all(_is_short(other) or SLOT in other for other in (previous, following)):
        return False
    return not _ENDS_WITH_MARK.search(line) or _break_between(line, following) is Break.BOUND


def _unwrapped(lines: list[str], words: set[str]) -> Iterator[str]:
    """A hyphen at the end of a line is dropped if the whole word is among `words`."""
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        head, tail = regex.search(r"(?r)(\p{L}+)-$", line), regex.match(r"\p{L}+", following)
        if head and tail:
            yield line[:-1] if head[1] + tail[0] in words else line
        else:
            yield line + " " * with_leading_space(following).startswith(" ")


# Terms


def _without_definitions(paragraphs: list[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    """Adds each one's definition, which it then loses. "Note: it hurts." has one only among its like."""
    found = [_DEFINITION.fullmatch(paragraph) for _, paragraph in paragraphs]
    is_glossary = 2 * sum(map(bool, found)) > len(found) > 1
    for (number, paragraph), match in zip(paragraphs, found, strict=True):
        if match and SLOT not in paragraph and (is_glossary or not _ENDS_WITH_MARK.search(paragraph)):
            yield number, match["term"], match["definition"]
        else:
            yield number, paragraph, ""


def _respelling(line: str) -> tuple[str, str] | None:
    """The two sides of "Siobhan = shiv-awn". What only says what a term stands for is no way to say it."""
    written, sign, spoken = (" ".join(part.split()) for part in line.partition("="))
    is_sentence = len(line.split()) > _MAX_TERM_WORDS and _ENDS_WITH_MARK.search(line)
    if not sign or not written or not _is_short(written) or is_sentence:
        return None
    words = regex.findall(r"\p{L}{4,}", spoken)
    is_expansion = len(words) > 1 and "".join(word[0] for word in words).upper() == written
    return written, "" if is_expansion or len(spoken) > 4 * len(written) + 16 else spoken


def _terms_of(line: str, where: str) -> list[Entry]:
    """The terms of a line, which are separated as those of `--hotwords` are. A sentence has none."""
    if SLOT in line:
        return []
    if sides := _respelling(line):
        written, spoken = sides
        # A voice would spell out the capitals of "shiv-AWN".
        spoken = spoken if spoken.isupper() else _STRESSED_SYLLABLE.sub(lambda m: m[0].lower(), spoken)
        return [Entry(written, spoken or written, where)]
    if line.endswith(":") or _is_sentence(line):
        return []
    listed = [line] if _ENDS_WITH_SUFFIX.search(line) else split_terms(_ACRONYM.sub(r", \1", line))
    most = _MAX_TERM_WORDS if len(listed) == 1 else _MAX_TERM_WORDS // 2
    return [Entry(term, term, where) for term in listed] if all(_is_short(t, most) for t in listed) else []


def _is_short(text: str, most: int = _MAX_TERM_WORDS) -> bool:
    # A word of a script without spaces is about two characters.
    return len(text) <= _MAX_TERM_CHARS and len(text.split()) <= most and len(split_words(text)) <= 2 * most


def _is_sentence(line: str) -> bool:
    """Whether it ends as one does. "Acme Inc." and "Yahoo!" do not."""
    if not _ENDS_WITH_MARK.search(line) or not is_spoken(line) or regex.fullmatch(r"\p{LC}+!", line):
        return False
    words = line.split()
    is_name = len(words) <= _MAX_TERM_WORDS and sum(word.islower() for word in words) < 2
    return not is_name or _break_between(line, "Next") is Break.SENTENCE


# Sentences


def split_sentences(text: str) -> Iterator[str]:
    """The sentences of a paragraph. One that is too long for a clip is cut, at a comma if it has one."""
    start = 0
    for end in (match.end() for match in _SENTENCE_END.finditer(text)):
        before, after = text[max(start, end - _CONTEXT_CHARS) : end], text[end : end + _CONTEXT_CHARS]
        if after and _break_between(before, after) is Break.SENTENCE:
            yield from _clipped(text[start:end].strip())
            start = end
    yield from _clipped(text[start:].strip())


def _break_between(before: str, after: str) -> Break:
    if not before.rstrip().endswith("."):
        return Break.CLAUSE if after[:1].islower() else Break.SENTENCE
    left, right = _spaced(before[-_CONTEXT_CHARS:].split()), _spaced(after[:_CONTEXT_CHARS].split())
    return breaks_between([*left[-3:], *right[:3]])[len(left[-3:]) - 1]


def _spaced(words: Iterable[str]) -> list[str]:
    return [f" {word}" for word in words]


def _clipped(sentence: str) -> Iterator[str]:
    if len(split_words(sentence)) <= _MAX_SENTENCE_WORDS:
        yield sentence
        return
    words, start = cut_into_words(sentence), 0
    while len(words) - start > _MAX_SENTENCE_WORDS:
        breaks = breaks_between(words[start : start + _MAX_SENTENCE_WORDS])
        places = range(_MAX_SENTENCE_WORDS // 4, _MAX_SENTENCE_WORDS - 5)
        end = start + 1 + max(places, key=lambda place: (breaks[place].value, place))
        yield "".join(words[start:end]).strip()
        start = end
    yield "".join(words[start:]).strip()
