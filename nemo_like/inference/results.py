"""What transcription gives: each window's result, the transcript that they merge into, and a job's figures.

The field names are stored in the journal of an unfinished job and in `--stats`, so they must stay.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from nemo_like.errors import Problem
from nemo_like.text.segments import Segment, Word, find_seam, in_order, joined, segments_of
from nemo_like.text.words import cut_into_words, with_leading_space

# The fields that a result adds to its row, and those that `evaluate` adds to those.
TRANSCRIPT_FIELDS = ("pred_text", "language", "truncated", "looped", "warning", "segments", "error")
SCORED_AS = "scored_as"
SCORE_FIELDS = ("errors", "substitutions", "deletions", "insertions", "num_words", SCORED_AS)

_STATISTICS_VERSION = 1
_NUM_ROWS_NAMED = 10


@dataclass(frozen=True)
class Transcript:
    """The text of one clip, with its language, any times, and whether something is missing from it."""

    text: str
    # The language spoken, as given or as detected. Of several, it is the one that is spoken longest.
    language: str
    # Whether some window had speech left after its text, even when it was tried again.
    truncated: bool
    # Whether that was because it looped. The text keeps the likeliest number of the repeats.
    looped: bool = False
    # Only if times, or each channel, were asked for.
    segments: tuple[Segment, ...] | None = None
    # What was wrong with a file that could be read only in part.
    warning: str | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        segments = None if stored["segments"] is None else tuple(map(Segment.from_dict, stored["segments"]))
        return replace(cls(**stored), segments=segments)


@dataclass(frozen=True)
class WindowResult:
    """What is kept of a decoded window, or of a part of one, once its audio and tensors are freed."""

    # In seconds from the start of the clip.
    span: tuple[float, float]
    language: str
    text: str
    truncated: bool = False
    looped: bool = False
    # All the words with their times, if times were asked for.
    words: list[Word] = field(default_factory=list)
    # The first and last words where windows overlap. They are always timed by attention, so that asking for
    # times does not change how windows merge.
    opening: list[Word] = field(default_factory=list)
    closing: list[Word] = field(default_factory=list)
    with_special_tokens: str | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        lists: dict[str, Any] = {
            name: [Word(**word) for word in stored[name]] for name in ("words", "opening", "closing")
        }
        return replace(cls(**stored), span=tuple(stored["span"]), **lists)


# The results of a clip's windows, by the channel (None for the mix) and the sample at which each starts.
# A window that was split has several.
WindowResults = dict[tuple[int | None, int], list[WindowResult]]


def merge_windows(
    results: Sequence[WindowResult], language: str, *, offset: float | None, warning: str | None = None
) -> Transcript:
    """Joins a clip's windows, in order, into its transcript.

    `language` is used if there are none. `offset` is added to all times: without one, there are no segments.
    """
    words, languages = _merged_words(results)
    segments = None if offset is None else tuple(_segments(words, languages, offset))
    return _transcript(results, joined(words), language, segments, warning)


def _transcript(
    results: Sequence[WindowResult],
    text: str,
    language: str,
    segments: tuple[Segment, ...] | None,
    warning: str | None,
) -> Transcript:
    seconds: dict[str, float] = defaultdict(float)
    for result in results:
        seconds[result.language] += result.span[1] - result.span[0]
    return Transcript(
        text=_with_special_tokens(results) or text,
        language=max(seconds, key=seconds.__getitem__, default=language),
        truncated=any(result.truncated for result in results),
        looped=any(result.looped for result in results),
        segments=segments,
        warning=warning,
    )


def _with_special_tokens(results: Sequence[WindowResult]) -> str:
    return "".join(result.with_special_tokens or "" for result in results)


def _merged_words(results: Sequence[WindowResult]) -> tuple[list[Word], list[str]]:
    """The words of consecutive windows, and the language of each."""
    words: list[Word] = []
    languages: list[str] = []
    latest: list[Word] = []
    for previous, result in zip([None, *results], results, strict=False):
        kept, latest = merge_overlap(latest, previous, result)
        words += kept
        languages[len(words) :] = [result.language] * len(latest)
    return words + latest, languages


def settled_text(results: Sequence[WindowResult]) -> str:
    """The start of a clip's text, from its windows so far. No later window changes it."""
    words, _ = _merged_words(results)
    num_held = len(results[-1].closing) if results else 0
    return joined(words[: max(len(words) - num_held, 0)])


def merge_overlap(
    earlier: Sequence[Word], previous: WindowResult | None, result: WindowResult
) -> tuple[list[Word], list[Word]]:
    """Drops the words that two windows both have. `earlier` is the last words of `previous`.

    Returns what stays of those, and of `result`'s words, the first of which gets its space.
    """
    words = list(result.words) or [Word(0, 0, word, 0) for word in cut_into_words(result.text)]
    first = None
    if previous is not None and earlier and _share_words(previous, result):
        overlap = (result.span[0], previous.span[1])
        seam = find_seam(previous.closing[-len(earlier) :], result.opening, overlap)
        earlier, words = earlier[: len(earlier) - seam.num_closing], words[seam.num_opening :]
        first = seam.shared_word
    if words:
        first = first or (words[0].word if words[0].word[0].isspace() else with_leading_space(words[0].word))
        words[0] = replace(words[0], word=first)
    return list(earlier), words


def _share_words(previous: WindowResult, result: WindowResult) -> bool:
    return bool(previous.closing) and result.span[0] < previous.span[1]


def _segments(words: Sequence[Word], languages: Sequence[str], offset: float) -> Iterator[Segment]:
    """`languages` has each word's. No segment spans two."""
    moved = in_order([replace(word, start=word.start + offset, end=word.end + offset) for word in words])
    for language, run in itertools.groupby(zip(languages, moved, strict=True), lambda pair: pair[0]):
        for segment in segments_of([word for _, word in run]):
            yield replace(segment, language=language)


# Several channels. Each has its windows in order, with the times of their words.


def merge_channels(
    channels: Sequence[Sequence[WindowResult]], language: str, *, offset: float | None, warning: str | None
) -> Transcript:
    """As `merge_windows`, with the segments of all channels in the order in which they start."""
    segments = _in_time_order([_chains(own) for own in channels], offset or 0.0)
    results = sorted(itertools.chain(*channels), key=lambda result: result.span[0])
    return _transcript(
        results, _text_of(segments).lstrip(), language, None if offset is None else segments, warning
    )


def settled_turns(
    channels: Sequence[Sequence[WindowResult]], since: float, reached: float
) -> tuple[str, float]:
    """The text from the second `since` on that no later window changes, and the second at which it stops.

    Every window that starts before `reached` has been decoded.
    """
    each = [[chain for chain in _chains(own) if round(chain[-1].span[1], 3) >= since] for own in channels]
    unfinished = [chains[-1][0].span[0] for chains in each if chains and chains[-1][-1].closing]
    until = round(min([reached, *unfinished]), 3)
    return _text_of(segment for segment in _in_time_order(each, 0.0) if since <= segment.start < until), until


def _chains(results: Sequence[WindowResult]) -> list[list[WindowResult]]:
    """Runs of windows that overlap. No segment spans two runs, so a later window changes only the last."""
    chains: list[list[WindowResult]] = []
    for result in results:
        if not chains or not _share_words(chains[-1][-1], result):
            chains.append([])
        chains[-1].append(result)
    return chains


def _in_time_order(
    channels: Sequence[Sequence[Sequence[WindowResult]]], offset: float
) -> tuple[Segment, ...]:
    segments = (
        replace(segment, channel=channel)
        for channel, chains in enumerate(channels)
        for chain in chains
        for segment in _segments(*_merged_words(chain), offset)
    )
    return tuple(sorted(segments, key=lambda segment: segment.start))


def _text_of(segments: Iterable[Segment]) -> str:
    return "".join(with_leading_space(segment.text) for segment in segments)


@dataclass
class Statistics:
    """The counters of a job, which `--stats` writes. Only those of rows include an earlier run's work."""

    num_rows: int = 0
    num_failed: int = 0
    num_resumed: int = 0
    num_ended_naturally: int = 0
    num_at_token_limit: int = 0
    num_looped: int = 0
    first_at_token_limit: list[str] = field(default_factory=list)
    num_batches: int = 0
    num_out_of_memory_retries: int = 0
    num_window_retries: int = 0
    # The times that the model ended its text while speech was left, which was then decoded.
    num_early_ends: int = 0
    final_batch_size: int = 0
    num_generated_tokens: int = 0
    # Of the inputs, of their windows, and of those with the padding that the encoder worked on.
    audio_seconds: float = 0.0
    real_input_seconds: float = 0.0
    padded_input_seconds: float = 0.0
    elapsed_seconds: float = 0.0

    def pool(self, ranks: Sequence["Statistics"]) -> None:
        """Becomes the work of all ranks together. Their rows are counted afterwards."""
        for name in (item.name for item in fields(self) if item.name != "first_at_token_limit"):
            combine: Any = {"final_batch_size": min, "elapsed_seconds": max}.get(name, sum)
            setattr(self, name, combine([getattr(rank, name) for rank in ranks]))

    def count_row(self, where: str, transcript: Transcript | Problem) -> None:
        self.num_rows += 1
        if isinstance(transcript, Problem):
            self.num_failed += 1
            return
        self.num_ended_naturally += not transcript.truncated
        self.num_at_token_limit += transcript.truncated
        self.num_looped += transcript.looped
        if transcript.truncated and len(self.first_at_token_limit) < _NUM_ROWS_NAMED:
            self.first_at_token_limit.append(where)

    def to_dict(self) -> dict[str, Any]:
        figures = {name: round(v, 2) if isinstance(v, float) else v for name, v in asdict(self).items()}
        has_speed = self.audio_seconds and self.elapsed_seconds
        return {
            "format_version": _STATISTICS_VERSION,
            **figures,
            "real_time_factor": round(self.elapsed_seconds / self.audio_seconds, 5) if has_speed else None,
            "rtfx": round(self.audio_seconds / self.elapsed_seconds, 2) if has_speed else None,
        }
