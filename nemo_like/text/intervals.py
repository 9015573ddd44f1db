"""The 95% intervals of an error rate, and of the difference between two models' rates on the same rows.

Both are percentile bootstraps. One speaker's rows err alike, so speakers are resampled whole.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

# A bootstrap finds too little spread in fewer speakers, or fewer changed rows, than this.
ENOUGH_TO_RESAMPLE = 10
_NUM_RESAMPLES = 1_000
_MAX_DRAWN_AT_ONCE = 1_000_000
# Standard errors on each side of a 95% interval.
_Z = 1.96
# Errors come in bursts, of up to about this many words.
_BURST = 3
# A model can get a whole sentence right or wrong at once, so this many words or characters of a row are only
# one piece of evidence.
_SENTENCE = 100

# For each row, its errors or the change in them, and the length of its reference.
Counts = Sequence[tuple[int, int]]
Speakers = Sequence[str | None]


def percent(errors: float, total: float) -> float:
    """An error rate. With nothing in the references, each insertion counts as 100%."""
    return round(100 * float(errors) / max(float(total), 1), 4)


def pooled_rate(counts: Counts) -> float:
    return percent(sum(errors for errors, _ in counts), sum(length for _, length in counts))


def rate_interval(counts: Counts, speakers: Speakers = ()) -> list[float]:
    # Resampling finds no spread in one utterance, or in several with the same rate.
    return _widest(_resampled(counts, speakers), _wilson_interval(*map(sum, zip(*counts, strict=True))))


def difference_interval(rises: Counts, speakers: Speakers = ()) -> list[float]:
    """In points, from the errors that each row gained. Both models get the same draws, so it is paired."""
    total, length = map(sum, zip(*rises, strict=True))
    if total < 0:  # So that swapping the models gives exactly the opposite interval.
        low, high = difference_interval([(-rise, size) for rise, size in rises], speakers)
        return [0.0 - high, 0.0 - low]
    interval = _resampled(rises, speakers)
    if sum(rise != 0 for rise, _ in rises) >= ENOUGH_TO_RESAMPLE:
        if interval[0] < interval[1]:
            return interval
        if total:  # Resampling finds no spread in rows that all changed alike.
            return _widest(interval, _wilson_interval(total, length))
    by_sentence = 2 * math.sqrt(sum(rise**2 / max(size / _SENTENCE, 1) for rise, size in rises))
    margin = max(by_sentence, chance_margin(rise for rise, _ in rises))
    return _widest(interval, [percent(total - margin, length), percent(total + margin, length)])


def chance_margin(rises: Iterable[int]) -> float:
    """How far from 0 their sum could well be, if each burst of errors were as likely to go as to come."""
    return 2 * math.sqrt(sum(abs(rise) * min(abs(rise), _BURST) for rise in rises))


def _resampled(counts: Counts, speakers: Speakers) -> list[float]:
    """By speaker, where a row with none stands alone. With few of them, it is no narrower than by row."""
    if not any(speakers):
        return _bootstrap(counts)
    totals: dict[str | int, tuple[int, int]] = {}
    for index, ((errors, length), speaker) in enumerate(zip(counts, speakers, strict=True)):
        so_far = totals.get(speaker or index, (0, 0))
        totals[speaker or index] = (so_far[0] + errors, so_far[1] + length)
    interval = _bootstrap(list(totals.values()))
    is_enough = len(set(filter(None, speakers))) >= ENOUGH_TO_RESAMPLE
    return interval if is_enough else _widest(interval, _bootstrap(counts))


def _bootstrap(counts: Counts) -> list[float]:
    # Sorted, so that the interval does not depend on the order in which rows were decoded.
    errors, lengths = np.array(sorted(counts)).T
    generator, rates = np.random.default_rng(0), []
    step = max(_MAX_DRAWN_AT_ONCE // len(counts), 1)
    for done in range(0, _NUM_RESAMPLES, step):
        draws = generator.integers(len(counts), size=(min(step, _NUM_RESAMPLES - done), len(counts)))
        rates.append(100 * errors[draws].sum(axis=1) / np.maximum(lengths[draws].sum(axis=1), 1))
    return [round(float(bound), 4) for bound in np.percentile(np.concatenate(rates).round(4), [2.5, 97.5])]


def _wilson_interval(errors: int, total: int) -> list[float]:
    """In percent, if each word erred on its own. Errors beyond the references' length count as words too."""
    trials = max(errors, total, 1)
    middle, spread = errors + _Z**2 / 2, _Z * math.sqrt(errors * (1 - errors / trials) + _Z**2 / 4)
    scale = trials / (trials + _Z**2)
    return [percent((middle - spread) * scale, total), percent((middle + spread) * scale, total)]


def _widest(first: list[float], second: list[float]) -> list[float]:
    return [min(first[0], second[0]), max(first[1], second[1])]
