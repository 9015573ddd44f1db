"""What is kept of a decoded window, and how a clip's windows join into its transcript."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from nemo_like.inference.decode import Searcher
from nemo_like.inference.hypothesis import Draft, num_loose_words
from nemo_like.inference.timestamps import attended_words, timed_words
from nemo_like.model import Model
from nemo_like.text.merging import SEAM_WORDS, find_seam
from nemo_like.text.segments import Segment, Word, in_order, joined, segments_of
from nemo_like.text.tokenizer import IncrementalDecoder
from nemo_like.text.words import cut_into_words, with_leading_space


@dataclass(frozen=True)
class Transcript:
    text: str
    # The language spoken, as given or as detected. Of several, it is the one that is spoken longest.
    language: str
    # Whether some window had speech left after its text, even when it was tried again.
    truncated: bool
    # Whether that was because it looped. The text keeps the likeliest number of the repeats.
    looped: bool = False
    # Only if times were asked for.
    segments: tuple[Segment, ...] | None = None
    # What was wrong with a file that could be read only in part.
    warning: str | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        segments = None if stored["segments"] is None else tuple(map(Segment.from_dict, stored["segments"]))
        return dataclasses.replace(cls(**stored), segments=segments)


@dataclass(frozen=True)
class Passage:
    span: tuple[float, float]
    language: str
    text: str
    truncated: bool = False
    looped: bool = False
    # All the words if times were asked for, and those beside each overlap, timed the same way regardless.
    words: list[Word] = field(default_factory=list)
    opening: list[Word] = field(default_factory=list)
    closing: list[Word] = field(default_factory=list)
    with_special_tokens: str | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        lists: dict[str, Any] = {
            name: [Word(**word) for word in stored[name]] for name in ("words", "opening", "closing")
        }
        return dataclasses.replace(cls(**stored), span=tuple(stored["span"]), **lists)


def opening_words(model: Model, draft: Draft) -> list[Word]:
    """Timed from the first tokens alone, so that a stream need not wait for the rest of the window."""
    decoder, text, length = IncrementalDecoder(model.tokenizer), "", 0
    while length < len(draft.tokens) and not has_whole_opening(text):
        text += decoder.push(draft.tokens[length])
        length += 1
    return attended_words(model, dataclasses.replace(draft, tokens=draft.tokens[:length]))[:SEAM_WORDS]


def has_whole_opening(text: str) -> bool:
    return len(cut_into_words(text)) > SEAM_WORDS + 1


def passage_of(searcher: Searcher, draft: Draft) -> Passage:
    model, options, window = searcher.model, searcher.options, draft.window
    attended = attended_words(model, draft) if options.timestamps or window.overlaps_next else []
    num_closing = min(num_loose_words(model, draft), SEAM_WORDS) if draft.written else SEAM_WORDS
    special = None
    if options.keep_special_tokens:
        ending = [] if draft.truncated or draft.written else [model.tokenizer.eos_id]
        ids = [*model.prompt.encode(draft.slots), *(draft.written or draft.tokens), *ending]
        special = "".join(IncrementalDecoder(model.tokenizer, keep_special_tokens=True).decode([ids]))
    return Passage(
        window.span,
        draft.slots["source_lang"],
        model.tokenizer.decode(draft.tokens),
        draft.truncated,
        draft.looped,
        words=timed_words(searcher, draft, attended) if options.timestamps else [],
        opening=opening_words(model, draft) if window.overlaps_previous else [],
        closing=attended[-num_closing:] if window.overlaps_next else [],
        with_special_tokens=special,
    )


def continued(
    held: Sequence[Word], previous: Passage | None, passage: Passage
) -> tuple[list[Word], list[Word]]:
    """What stays of the previous passage's words `held`, and of this one's, which get a space first."""
    words = list(passage.words) or [Word(0, 0, word, 0) for word in cut_into_words(passage.text)]
    first = None
    if previous is not None and held and previous.closing and passage.span[0] < previous.span[1]:
        seam = find_seam(previous.closing[-len(held) :], passage.opening, (passage.span[0], previous.span[1]))
        held, words, first = held[: len(held) - seam.num_closing], words[seam.num_opening :], seam.shared_word
    if words:
        first = first or (words[0].word if words[0].word[0].isspace() else with_leading_space(words[0].word))
        words[0] = dataclasses.replace(words[0], word=first)
    return list(held), words


def _segments(words: Sequence[Word], languages: Sequence[str], offset: float) -> Iterator[Segment]:
    """`languages` has each word's. No segment spans two."""
    moved = [dataclasses.replace(word, start=word.start + offset, end=word.end + offset) for word in words]
    for language, run in itertools.groupby(
        zip(languages, in_order(moved), strict=True), lambda pair: pair[0]
    ):
        for segment in segments_of([word for _, word in run]):
            yield dataclasses.replace(segment, language=language)


def transcript_of(passages: Sequence[Passage], language: str, *, offset: float | None) -> Transcript:
    """`offset` is added to all times. Without one, there are no segments. `language` is for no passages."""
    seconds: dict[str, float] = defaultdict(float)
    for passage in passages:
        seconds[passage.language] += passage.span[1] - passage.span[0]
    words: list[Word] = []
    languages: list[str] = []
    held: list[Word] = []
    for previous, passage in zip([None, *passages], passages, strict=False):
        kept, held = continued(held, previous, passage)
        words += kept
        languages[len(words) :] = [passage.language] * len(held)
    words += held
    segments = None if offset is None else tuple(_segments(words, languages, offset))
    return Transcript(
        "".join(passage.with_special_tokens or "" for passage in passages) or joined(words),
        max(seconds, key=seconds.__getitem__, default=language),
        any(passage.truncated for passage in passages),
        any(passage.looped for passage in passages),
        segments,
    )
