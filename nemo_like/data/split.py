"""Holds out validation and test rows that share as little as they can with the rest."""

import random
from collections.abc import Sequence

import numpy as np

_VAL_FRACTION = 0.05
_MAX_VAL_ROWS = 500
_MIN_SPEAKERS = 20
# Whole groups fit a size if they come within this much of it, either way.
_TOLERANCE = 0.25


def num_val_rows(num_rows: int) -> int:
    return min(max(1, round(num_rows * _VAL_FRACTION)), _MAX_VAL_ROWS)


def hold_out(
    speakers: np.ndarray, recordings: np.ndarray, seed: int, size: int | None = None
) -> tuple[np.ndarray, str]:
    """The indices to validate on, and whether they are whole speakers, whole recordings or just rows.

    A score on voices that were trained on flatters the model, so the widest unit that fits is used. Rows of
    no one speaker have 0, and form one group, which is held out only if it is small.
    """
    size = size or num_val_rows(len(speakers))
    bounds = (size * (1 - _TOLERANCE), min(size * (1 + _TOLERANCE), _MAX_VAL_ROWS))
    return _widest(speakers, recordings, seed, size, [bounds], _MIN_SPEAKERS)


def hold_out_test(
    speakers: np.ndarray, recordings: np.ndarray, seed: int, size: int
) -> tuple[np.ndarray, str]:
    """The same for a test set. New voices matter more to it than its size, which may halve or double."""
    most = len(speakers) * 2 / 3
    bounds = [(size * (1 - _TOLERANCE), size * (1 + _TOLERANCE)), (size / 2, min(size * 2, most))]
    return _widest(speakers, recordings, seed, size, bounds, 2)


def _widest(
    speakers: np.ndarray,
    recordings: np.ndarray,
    seed: int,
    size: int,
    bounds: Sequence[tuple[float, float]],
    min_speakers: int,
) -> tuple[np.ndarray, str]:
    """`bounds` are the fewest and most rows that whole groups may have, in order of preference."""
    count = len(speakers)
    units = {
        "speaker": (speakers, _num_distinct(speakers) - (not speakers.all()) >= min_speakers),
        "recording": (recordings, _num_distinct(recordings) < count),
    }
    for unit, (keys, is_possible) in units.items():
        for fewest, most in bounds if is_possible else ():
            if len(held := _whole_groups(keys, size, most, seed)) >= fewest:
                return held, unit
    return np.sort(random.Random(seed).sample(range(count), size)), "row"


def _num_distinct(keys: np.ndarray) -> int:
    ordered = np.sort(keys)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))


def _whole_groups(keys: np.ndarray, size: int, most: float, seed: int) -> np.ndarray:
    """Random groups with one key each, until they have `size` rows, and never over `most`."""
    distinct, firsts, sizes = np.unique(keys, return_index=True, return_counts=True)
    groups = np.argsort(firsts)
    chosen, num_held = [], 0
    for place in random.Random(seed).sample(range(len(groups)), len(groups)):
        if num_held >= size:
            break
        if num_held + sizes[groups[place]] <= most:
            chosen.append(groups[place])
            num_held += sizes[groups[place]]
    return np.flatnonzero(np.isin(keys, distinct[chosen]))
