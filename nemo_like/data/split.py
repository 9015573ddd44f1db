"""Holds out validation rows that share as little as they can with the rest."""

import random

import numpy as np

_VAL_FRACTION = 0.05
_MAX_VAL_ROWS = 500
_MIN_SPEAKERS = 20
# Whole groups fit the fraction if they come within this much of it, either way.
_TOLERANCE = 0.25


def hold_out(speakers: np.ndarray, recordings: np.ndarray, seed: int) -> tuple[np.ndarray, str]:
    """The indices to validate on, and whether they are whole speakers, whole recordings or just rows.

    A score on voices that were trained on flatters the model, so the widest unit that fits is used. Rows of
    no one speaker have 0, and form one group, which is held out only if it is small.
    """
    count = len(speakers)
    target = min(max(1, round(count * _VAL_FRACTION)), _MAX_VAL_ROWS)
    units = {
        "speaker": (speakers, _num_distinct(speakers) - (not speakers.all()) >= _MIN_SPEAKERS),
        "recording": (recordings, _num_distinct(recordings) < count),
    }
    for unit, (keys, is_possible) in units.items():
        if is_possible and (held := _whole_groups(keys, target, seed)) is not None:
            return held, unit
    return np.sort(random.Random(seed).sample(range(count), target)), "row"


def _num_distinct(keys: np.ndarray) -> int:
    ordered = np.sort(keys)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))


def _whole_groups(keys: np.ndarray, target: int, seed: int) -> np.ndarray | None:
    """About `target` rows, as whole groups with one key each. None if no groups come near it."""
    distinct, firsts, sizes = np.unique(keys, return_index=True, return_counts=True)
    groups = np.argsort(firsts)
    most = min(target * (1 + _TOLERANCE), _MAX_VAL_ROWS)
    chosen, num_held = [], 0
    for place in random.Random(seed).sample(range(len(groups)), len(groups)):
        if num_held >= target:
            break
        if num_held + sizes[groups[place]] <= most:
            chosen.append(groups[place])
            num_held += sizes[groups[place]]
    return np.flatnonzero(np.isin(keys, distinct[chosen])) if num_held >= target * (1 - _TOLERANCE) else None
