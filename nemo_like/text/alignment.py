"""Aligns the words of two texts: a prediction with its reference, or a transcript with a model's timed words.

Long texts are first cut where they clearly agree, so that hours of speech align quickly.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

# rapidfuzz aligns in linear memory, which matters when one reference is hours of speech.
from rapidfuzz.distance import Levenshtein, MatchingBlock

from nemo_like.text.normalizers import normalized_words
from nemo_like.text.segments import Word, joined
from nemo_like.text.words import cut_into_words, join_words, with_leading_space

_CONTEXT_WORDS = 6
# A long text is cut amid this many equal words, if that fraction of the words before them are equal.
_ANCHOR_WORDS, _LEAD_WORDS, _MIN_EQUAL_FRACTION = 8, 300, 0.4
# The window that is searched for such a place doubles from the first size. Past the second, it does so only
# if that fraction of its phrases turn up somewhere on the other side.
_FIRST_WINDOW, _WIDE_WINDOW, _MIN_KNOWN_FRACTION = 1_000, 4_000, 0.05
_Place = tuple[int, int]


@dataclass(frozen=True)
class AlignedSpan:
    """Reference words, and the predicted words in their place. A substitution has as many of each."""

    reference: list[str]
    prediction: list[str]

    @property
    def is_correct(self) -> bool:
        return self.reference == self.prediction


def align_words(reference: list[str], prediction: list[str]) -> list[AlignedSpan]:
    steps = edit_steps(reference, prediction)
    return [AlignedSpan(reference[rows], prediction[columns]) for _, rows, columns in steps]


def matching_pairs(first: list[str], second: list[str]) -> list[tuple[int, int]]:
    """The places, in each, of the words that the two have in common."""
    return [
        (i, i - rows.start + columns.start)
        for tag, rows, columns in edit_steps(first, second)
        if tag == "equal"
        for i in range(rows.start, rows.stop)
    ]


def edit_steps(
    reference: Sequence[Hashable], prediction: Sequence[Hashable]
) -> list[tuple[str, slice, slice]]:
    """Each run of `equal`, `replace`, `delete` or `insert`, with its place in each."""
    steps: list[tuple[str, slice, slice]] = []
    for rows, columns in independent_slices(reference, prediction):
        for step in Levenshtein.opcodes(*_numbered(reference[rows], prediction[columns])):
            i, j = rows.start + step.src_start, columns.start + step.dest_start
            if steps and steps[-1][0] == step.tag:
                _, above, before = steps.pop()
                i, j = above.start, before.start
            steps.append(
                (step.tag, slice(i, rows.start + step.src_end), slice(j, columns.start + step.dest_end))
            )
    return steps


def word_diff(spans: list[AlignedSpan]) -> str:
    """The alignment in git's notation: `[-missed-]` from the reference, `{+written+}` by the model."""
    parts: list[str] = []
    missed: list[str] = []
    written: list[str] = []
    for span in [*spans, AlignedSpan([], [])]:
        if not span.is_correct:
            missed += span.reference
            written += span.prediction
            continue
        parts.append(
            (f"[-{_shorten(missed)}-]" if missed else "") + (f"{{+{_shorten(written)}+}}" if written else "")
        )
        parts.append(_shorten(span.reference))
        missed, written = [], []
    return " ".join(filter(None, parts))


def _shorten(words: list[str]) -> str:
    if len(words) <= 3 * _CONTEXT_WORDS:
        return join_words(words)
    head, tail = join_words(words[:_CONTEXT_WORDS]), join_words(words[-_CONTEXT_WORDS:])
    return f"{head} ({len(words) - 2 * _CONTEXT_WORDS} more) {tail}"


# Cutting long texts


def independent_slices(
    reference: Sequence[Hashable], prediction: Sequence[Hashable]
) -> Iterator[tuple[slice, slice]]:
    """Parts of each text that can be aligned apart, since aligning costs the product of the two lengths."""
    if min(len(reference), len(prediction)) <= 2 * _FIRST_WINDOW:
        yield slice(0, len(reference)), slice(0, len(prediction))
        return
    cutter, start = _Cutter(*_numbered(reference, prediction)), (0, 0)
    while start != (len(reference), len(prediction)):
        end = cutter.after(start)
        yield slice(start[0], end[0]), slice(start[1], end[1])
        start = end


class _Cutter:
    """Finds places at which two long texts can be cut without changing their best alignment."""

    def __init__(self, reference: list[int], prediction: list[int]) -> None:
        self._reference, self._prediction = reference, prediction

    @cached_property
    def _shared_phrases(self) -> set[int]:
        return _phrases(self._reference) & _phrases(self._prediction)

    def after(self, start: _Place) -> _Place:
        """A place some way after `start` that the best alignment passes through, or the end of both."""
        (i, j), size = start, _FIRST_WINDOW
        left = (len(self._reference) - i, len(self._prediction) - j)
        while min(left) > 2 * size:
            # One side may lack a whole passage, which only a window that holds what follows it can show.
            is_wide = size >= _WIDE_WINDOW
            height, width = (size + min(length - min(left), length if is_wide else size) for length in left)
            window = self._reference[i : i + height], self._prediction[j : j + width]
            runs = Levenshtein.opcodes(*window).as_matching_blocks()
            # A window's end bends the path near it.
            runs = [run for run in runs if min(run.a, run.b) < 0.75 * size]
            if run := next((run for run in reversed(runs) if _is_anchor(run, runs)), None):
                return i + run.a + run.size // 2, j + run.b + run.size // 2
            if is_wide:
                num_known = max(len(_phrases(words[:size]) & self._shared_phrases) for words in window)
                if num_known < _MIN_KNOWN_FRACTION * size:
                    late = [run for run in runs if min(run.a, run.b) >= size // 2]
                    run = max(late, key=lambda run: run.size, default=MatchingBlock(size // 2, size // 2, 0))
                    return i + run.a + run.size // 2, j + run.b + run.size // 2
            size *= 2
        return len(self._reference), len(self._prediction)


def _is_anchor(run: MatchingBlock, runs: list[MatchingBlock]) -> bool:
    """A run alone is not enough: a sentence may be said again elsewhere."""
    if run.size < _ANCHOR_WORDS:
        return False
    lead = (r.size for r in runs if 0 <= run.a - r.a <= _LEAD_WORDS and run.b - r.b <= _LEAD_WORDS)
    return sum(lead) >= _MIN_EQUAL_FRACTION * _LEAD_WORDS


def _phrases(words: list[int]) -> set[int]:
    return set(map(hash, zip(*(words[k:] for k in range(_ANCHOR_WORDS)), strict=False)))


def _numbered(*texts: Sequence[Hashable]) -> list[list[int]]:
    # rapidfuzz compares hashes, and small integers are their own.
    ids: dict[Hashable, int] = {}
    return [[ids.setdefault(word, len(ids)) for word in words] for words in texts]


# Timing a transcript


# These sizes are all in letters. A shorter run of equal words, such as "of the", also turns up in
# unrelated sentences.
_MIN_ANCHOR_LETTERS = 7
# A model mishears words, but seldom adds or loses more than a short one.
_MAX_ONE_SIDED, _MAX_SURPLUS, _SURPLUS_FRACTION = 4, 6, 0.1
_MAX_EDITS, _MAX_EDIT_FRACTION = 9, 0.55


@dataclass(frozen=True)
class TranscriptMatch:
    """Some of a transcript, the words that a model recognised in its place, and whether the two agree."""

    text: str
    recognized: list[Word]
    agrees: bool


def match_words(text: str, recognized: Sequence[Word], language: str) -> list[TranscriptMatch]:
    """Gives an untimed transcript the times of the `recognized` words, and finds where the two disagree.

    The matches' texts join to `text`. Each that agrees has both text and recognised words.
    """
    words, found, reached = cut_into_words(text), [], (0, 0)
    anchors = _anchors([_letters(word) for word in words], [_letters(word.word) for word in recognized])
    for i, j in [*anchors, (len(words), len(recognized))]:
        if (i, j) != reached:
            found.append(_between_anchors(words[reached[0] : i], recognized[reached[1] : j], language))
        if i < len(words):
            found.append(TranscriptMatch(words[i], [recognized[j]], True))
        reached = (i + 1, j + 1)

    def is_one_sided(match: TranscriptMatch) -> bool:
        return not match.text or not match.recognized

    # A small word that only one side has could belong to either neighbour, so it binds the two together.
    matches: list[TranscriptMatch] = []
    for before, match in zip([None, *found], found, strict=False):
        if before and before.agrees and match.agrees and (is_one_sided(before) or is_one_sided(match)):
            match = TranscriptMatch(
                matches[-1].text + match.text, matches.pop().recognized + match.recognized, True
            )
        matches.append(match)
    return [TranscriptMatch(m.text, m.recognized, m.agrees and not is_one_sided(m)) for m in matches]


def _anchors(written: list[str], recognized: list[str]) -> Iterator[tuple[int, int]]:
    run: list[tuple[int, int]] = []
    for i, j in [*matching_pairs(written, recognized), (-1, -1)]:
        if run and run[-1] != (i - 1, j - 1):
            yield from (
                run if len(run) > 1 and sum(len(written[k]) for k, _ in run) >= _MIN_ANCHOR_LETTERS else []
            )
            run = []
        run.append((i, j))


def _between_anchors(words: Sequence[str], recognized: Sequence[Word], language: str) -> TranscriptMatch:
    text, normalizers = "".join(words), ["basic", "english"] if language == "en" else ["basic"]
    # The English normaliser knows that 21 is twenty-one.
    agrees = any(_is_near(_letters(text, name), _letters(joined(recognized), name)) for name in normalizers)
    return TranscriptMatch(text, list(recognized), agrees)


def _is_near(written: str, recognized: str) -> bool:
    shorter, longer = sorted(map(len, (written, recognized)))
    if longer - shorter > (_MAX_SURPLUS + _SURPLUS_FRACTION * shorter if shorter else _MAX_ONE_SIDED):
        return False
    allowed = int(max(_MAX_EDITS, _MAX_EDIT_FRACTION * longer))
    return Levenshtein.distance(written, recognized, score_cutoff=allowed) <= allowed


def _letters(text: str, normalizer: str = "basic") -> str:
    # A character of an unspaced script says about as much as a syllable of three letters.
    words = normalized_words(text, normalizer)
    return "".join(word * 3 if with_leading_space(word) == word else word for word in words)
