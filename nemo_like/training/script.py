"""Writes what the voices say for `data.text`: each term in carrier sentences, and the text's own sentences.

A model that only ever hears a term in a carrier's slot learns to write it for anything like it. So the slots
also get *near misses*: words of the model's vocabulary that sound a little different. It would still write a
term for any rare word that starts as the term does, so they get invented words of that kind too.
"""

import dataclasses
import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import regex
from rapidfuzz import fuzz, process
from rapidfuzz.distance import Levenshtein

from nemo_like.audio.synthesis import Synthesizer
from nemo_like.model import Model
from nemo_like.text import glossary as glossary_module
from nemo_like.text.glossary import SLOT, Entry, Glossary

CARRIERS_FOLDER = Path(glossary_module.__file__).parent / "carriers"
PARTS = ("train", "val", "test")

# How often a term or a sentence is said: the total to aim for, and the fewest and most times for each.
_TERM_REPEATS = {"train": (720, 24, 60), "val": (36, 1, 8), "test": (72, 3, 8)}
_SENTENCE_REPEATS = (400, 1, 12)
_MAX_VAL_TERMS = 100
# Of every ten carriers, one is kept for validation and one for the test.
_CARRIER_PARTS = (*["train"] * 8, "val", "test")
# With no carriers in its language, a term is said in a list.
_LISTS = ["{}, {}.", "{}, {}, {}.", "{}."]
_NEAR_MISSES_PER_TERM, _INVENTED_PER_TERM = 0.25, 0.25
# An invented word has up to this many of a term's first letters, and this share of the term's sounds differ.
_MAX_SHARED_LETTERS, _MIN_DIFFERENT_SHARE, _NUM_INVENTING_TRIES = 3, 0.4, 50
_OTHER_READING_SHARE = 0.5
_NUM_SHORTLISTED, _NUM_NEAR_MISSES = 60, 10
# In phonemes. Speakers differ by one, so a word that is nearer than this is the term's homophone.
_MIN_DISTANCE = 2
_NUM_RARE_WORDS, _RARE_TOKENS = 40, 3
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]{2,29}")


class Line(NamedTuple):
    """One clip: the text that is trained on, and the text that the voice is given."""

    written: str
    spoken: str


class Script(NamedTuple):
    """The lines of each of `PARTS`, and the terms that the report counts."""

    lines: dict[str, list[Line]]
    terms: list[str]


def shipped_carriers(language: str) -> list[str]:
    path = CARRIERS_FOLDER / f"{language}.txt"
    return path.read_text(encoding="utf-8").splitlines() if path.is_file() else []


def vocabulary_words(model: Model) -> list[str]:
    """The tokens that start a word and have only letters. They are the words that the model knows best."""
    pieces = map(model.tokenizer.bytes_of, range(model.network.decoder.config.vocab_size))
    texts = (piece[1:].decode(errors="replace") for piece in pieces if piece.startswith(b" "))
    return [text for text in texts if len(text) > 3 and text.isalpha()]


def with_headings_as_sentences(glossary: Glossary, count_tokens: Callable[[str], int]) -> Glossary:
    """A heading stays a term only if the model lacks a word of it. A page's number is left out."""
    terms, sentences = [], list(glossary.sentences)
    for term in glossary.terms:
        words = _WORD.findall(term.written)
        is_known = all(min(count_tokens(word), count_tokens(word.lower())) == 1 for word in words)
        if term.written not in glossary.headings or not is_known:
            terms.append(term)
        elif regex.search(r"\p{L}", term.written):
            sentences.append(term)
    return dataclasses.replace(glossary, terms=terms, sentences=sentences)


def write_script(
    glossary: Glossary,
    synthesizer: Synthesizer,
    vocabulary: Sequence[str],
    count_tokens: Callable[[str], int],
    seed: int,
) -> Script:
    """Every sentence is trained on. With no term listed, the sentences' rare words are what is tested."""
    generator = random.Random(seed)
    terms = glossary.terms
    if not glossary.has_list:
        listed = {term.written for term in terms}
        rare = _rare_words(glossary.sentences, count_tokens, generator)
        terms = [*terms, *(word for word in rare if word.written not in listed)]
    sounds = _SoundAlikes(synthesizer, vocabulary, terms)
    carriers = _deal([*shipped_carriers(synthesizer.language), *glossary.carriers])
    chosen = {
        "train": glossary.terms,
        "val": generator.sample(terms, min(len(terms), _MAX_VAL_TERMS)),
        "test": terms,
    }
    lines: dict[str, list[Line]] = {}
    for part, own in chosen.items():
        mentions = own * _repeats(len(own), *_TERM_REPEATS[part])
        # The test says a term in the usual way, so that a miss is the model's and not the voice's.
        share = 0.0 if part == "test" else _OTHER_READING_SHARE
        fillers = [sounds.reading(term, share, generator) for term in mentions]
        near = generator.sample(mentions, round(len(mentions) * _NEAR_MISSES_PER_TERM))
        fillers += filter(None, (sounds.near_miss(term, generator) for term in near))
        if part == "train":  # No one could know how they are spelt, so they are not scored.
            like = generator.sample(mentions, round(len(mentions) * _INVENTED_PER_TERM))
            fillers += filter(None, (sounds.invented(term, generator) for term in like))
        lines[part] = list(_fill(carriers[part], fillers, generator))
    sentences = [Line(entry.written, entry.spoken) for entry in glossary.sentences]
    # Voices take the lines in turn, so a sentence's repeats go to different ones.
    repeats = _repeats(len(sentences), *_SENTENCE_REPEATS)
    lines["train"] += [line for line in sentences for _ in range(repeats)]
    return Script(lines, [term.written for term in terms])


def _repeats(count: int, total: int, fewest: int, most: int) -> int:
    return min(max(math.ceil(total / max(count, 1)), fewest), most)


def _deal(carriers: Sequence[str]) -> dict[str, list[str]]:
    dealt: dict[str, list[str]] = {part: [] for part in PARTS}
    for carrier, part in zip(carriers, itertools.cycle(_CARRIER_PARTS)):
        dealt[part].append(carrier)
    # A few carriers alone would be learnt by heart.
    return dealt if dealt["test"] else {part: own + _LISTS for part, own in dealt.items()}


def _fill(carriers: Sequence[str], fillers: list[Line], generator: random.Random) -> Iterator[Line]:
    """Puts each filler in a slot. Every carrier is used before any is used again."""
    waiting, unused = generator.sample(fillers, len(fillers)), list[str]()
    while waiting:
        unused = unused or generator.sample(carriers, len(carriers))
        # A term is never changed, so one with no capital does not start a sentence, if that can be helped.
        is_lower = waiting[-1].written[0].islower()
        carrier = next((one for one in unused if not (is_lower and one.startswith(SLOT))), unused[0])
        unused.remove(carrier)
        between = carrier.split(SLOT)
        own = [waiting.pop() if waiting else generator.choice(fillers) for _ in between[1:]]
        yield Line(*(_interleave(between, texts) for texts in zip(*own, strict=True)))


def _interleave(between: Sequence[str], texts: Iterable[str]) -> str:
    filled = between[0]
    for text, after in zip(texts, between[1:], strict=True):
        filled += text + (after.removeprefix(".") if text.endswith((".", "!")) else after)
    return filled


def _rare_words(
    sentences: Sequence[Entry], count_tokens: Callable[[str], int], generator: random.Random
) -> list[Entry]:
    """A sample of the words that the model spells in many pieces, or else of those that it has most for."""
    found = {word: entry.where for entry in sentences for word in _WORD.findall(entry.written)}
    counts = {word: count_tokens(word) for word in found}
    least = min(_RARE_TOKENS, max(counts.values(), default=0))
    rare = [Entry(word, word, where) for word, where in found.items() if counts[word] >= least]
    rare = rare or list(sentences)
    return generator.sample(rare, min(len(rare), _NUM_RARE_WORDS))


class _SoundAlikes:
    """Finds the words of a vocabulary that sound like a term, and readings of it that sound like none."""

    def __init__(self, synthesizer: Synthesizer, vocabulary: Sequence[str], terms: Sequence[Entry]) -> None:
        self._synthesizer, self._phonemes = synthesizer, cache(synthesizer.phonemes)
        listed = {word.casefold() for term in terms for word in _WORD.findall(term.written)}
        self._words = [word for word in vocabulary if word.casefold() not in listed]
        self._folded = [word.casefold() for word in self._words]
        self._term_sounds = [self._phonemes(term.spoken) for term in terms]
        self._spelt_like, self._near = cache(self._find_spelt_like), cache(self._find_near)

    def _find_spelt_like(self, text: str) -> list[str]:
        found = process.extract(text.casefold(), self._folded, scorer=fuzz.ratio, limit=_NUM_SHORTLISTED)
        return [self._words[place] for *_, place in found if self._synthesizer.can_speak(self._words[place])]

    def _distance(self, text: str, other: str) -> int:
        return Levenshtein.distance(self._phonemes(text), self._phonemes(other))

    def _sounds_unlike(self, text: str, others: Iterable[str], share: float = 0.0) -> bool:
        """Whether it is no homophone of any of these sounds, and differs in `share` of each."""
        sounds = self._phonemes(text)
        return all(
            Levenshtein.distance(sounds, one) >= max(_MIN_DISTANCE, share * len(one)) for one in others
        )

    def _find_near(self, word: str) -> list[str]:
        distinct = [other for other in self._spelt_like(word) if self._distance(word, other) >= _MIN_DISTANCE]
        return sorted(distinct, key=lambda other: self._distance(word, other))[:_NUM_NEAR_MISSES]

    def near_miss(self, term: Entry, generator: random.Random) -> Line | None:
        """The term with one of its words changed, unless that then sounds like some term."""
        if not (words := _WORD.findall(term.written)):
            return None
        if not (near := self._near(word := generator.choice(words))):
            return None
        text = term.written.replace(word, generator.choice(near), 1)
        is_distinct = self._sounds_unlike(text, self._term_sounds)
        return Line(text, text) if is_distinct and self._synthesizer.can_speak(text) else None

    def invented(self, term: Entry, generator: random.Random) -> Line | None:
        """The start of a word of the term, joined at a shared letter to the end of some other word."""
        if not (words := _WORD.findall(term.written)) or not self._words:
            return None
        start = (word := generator.choice(words))[: generator.randint(1, _MAX_SHARED_LETTERS)].lower()
        for other in generator.choices(self._folded, k=_NUM_INVENTING_TRIES):
            end = other.partition(start[-1])[2]
            text = (start + end).capitalize() if generator.random() < 0.5 else start + end
            if len(end) < 3 or not self._synthesizer.can_speak(text):
                continue
            if self._sounds_unlike(text, [self._phonemes(word), *self._term_sounds], _MIN_DIFFERENT_SHARE):
                return Line(text, text)
        return None

    def reading(self, term: Entry, share: float, generator: random.Random) -> Line:
        """With the chance `share`, a term that has no respelling is read in another way."""
        if term.spoken == term.written and generator.random() < share:
            other = self._synthesizer.other_reading(term.spoken, generator)
            sounds = self._phonemes(other)
            # It must not become an ordinary word, as "Dinah" would "dinner", or another term.
            rivals = [*map(self._phonemes, self._spelt_like(term.written)), *self._term_sounds]
            if sounds == self._phonemes(term.spoken) or sounds not in rivals:
                return Line(term.written, other)
        return Line(term.written, term.spoken)
