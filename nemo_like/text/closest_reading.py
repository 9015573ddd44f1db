"""Searches the readings of a prediction for the one that comes closest to its reference."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nemo_like.text.alignment import edit_steps
from nemo_like.text.readings import Alternative, WordLattice, Words

# The texts are searched in parts, which end amid this many equal words or else at this length.
_EQUAL_WORDS, _MAX_WORDS = 6, 200
# An error outweighs any number of rewritings, which cost 1 each so that a tie keeps what was written.
_ERROR = 1 << 16

# The words of the prediction from one place to another, and what may stand for them.
_Arc = tuple[int, int, Words]


def _search_ranges(reference: list[str], prediction: list[str]) -> Iterator[tuple[range, range]]:
    i = j = 0
    for tag, rows, columns in edit_steps(reference, prediction):
        height, width = rows.stop - rows.start, columns.stop - columns.start
        if tag == "equal" and height >= _EQUAL_WORDS:
            offsets = [_EQUAL_WORDS // 2, height - _EQUAL_WORDS // 2]
        elif max(rows.stop - i, columns.stop - j) > _MAX_WORDS:
            offsets = [*range(_MAX_WORDS // 2, max(height, width), _MAX_WORDS // 2)] or [height // 2]
        else:
            continue
        for offset in offsets:
            end = (rows.start + min(offset, height), columns.start + min(offset, width))
            yield range(i, end[0]), range(j, end[1])
            i, j = end
    yield range(i, len(reference)), range(j, len(prediction))


def _within(alternatives: list[Alternative], part: range) -> Iterator[Alternative]:
    first, last = (bisect_left(alternatives, end, key=lambda c: c.start) for end in (part.start, part.stop))
    return (alternative for alternative in alternatives[first:last] if alternative.stop <= part.stop)


def _arcs_to_reference(
    reference: WordLattice, alternatives: Iterator[Alternative], words: list[str]
) -> Iterator[_Arc]:
    """Where the prediction spells out what the reference writes in short."""
    places = defaultdict(list)
    for place, word in enumerate(words):
        places[word].append(place)
    for alternative in alternatives:
        own = tuple(reference.words[alternative.start : alternative.stop])
        for reading in reference.readings(alternative):
            starts = {place - k for k, word in enumerate(reading[:2]) for place in places.get(word, ())}
            for start in sorted(start for start in starts if 0 <= start <= len(words) - len(reading)):
                found = words[start : start + len(reading)]
                num_wrong = sum(a != b for a, b in zip(found, reading, strict=True))
                if not num_wrong:
                    yield start, start + len(reading), own
                elif num_wrong == 1 and len(own) == 1:  # "twenty six" for "25" is one error, not two.
                    yield start, start + len(reading), (" ".join(found),)


def _best_path(reference: list[str], words: list[str], arcs: list[_Arc]) -> list[str]:
    """Levenshtein's table with a row for each place in `words`, which any arc that ends there may fill."""
    incoming: list[list[tuple[int, Words, int]]] = [[(place, (word,), 0)] for place, word in enumerate(words)]
    for start, stop, said in dict.fromkeys(arcs):
        incoming[stop - 1].append((start, said, 1))
    # A cell holds its cost times `size`, plus the column in which its arc began.
    size = len(reference) + 1
    columns, error, expected = np.arange(size), _ERROR * size, np.array(reference, dtype=object)
    costs, sources, deletions = [columns * _ERROR], [], columns * error
    for options in incoming:
        rows = []
        for start, said, penalty in options:
            row = (costs[start] + penalty) * size + columns
            for word in said:
                diagonal, row = row[:-1] + error * (expected != word), row + error
                row[1:] = np.minimum(row[1:], diagonal)
                row = np.minimum.accumulate(row - deletions) + deletions
            rows.append(row)
        cost, origin = np.divmod(np.min(rows, axis=0), size)
        costs.append(cost)
        sources.append((np.argmin(rows, axis=0), origin))
    path: list[str] = []
    place, column = len(words), size - 1
    while place:
        chosen, origin = sources[place - 1]
        (place, said, _), column = incoming[place - 1][chosen[column]], origin[column]
        path += reversed(said)
    return path[::-1]


def closest_reading(reference: WordLattice, prediction: WordLattice) -> list[str]:
    """The prediction's words, in the reference's form wherever the two say the same.

    One side's other readings are held only against what the other side wrote, never against its other
    readings: "20 5" and "25" can be said alike, but are different numbers.
    """
    if not (reference.alternatives or prediction.alternatives):
        return prediction.words
    theirs, ours = (sorted(text.alternatives, key=lambda c: c.start) for text in (reference, prediction))
    closest: list[str] = []
    for rows, columns in _search_ranges(reference.words, prediction.words):
        expected = reference.words[rows.start : rows.stop]
        words, arcs = prediction.words[columns.start : columns.stop], []
        if expected != words and expected and words:
            arcs, wanted = [*_arcs_to_reference(reference, _within(theirs, rows), words)], set(expected)
            arcs += [
                (alternative.start - columns.start, alternative.stop - columns.start, reading)
                for alternative in _within(ours, columns)
                for reading in prediction.readings(alternative)
                if not wanted.isdisjoint(reading)
            ]
        closest += _best_path(expected, words, arcs) if arcs else words
    return closest
