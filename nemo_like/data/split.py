"""Holds out validation rows when the user gives none."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence

from lhotse.cut import Cut

from nemo_like.data.cuts import leaves

_SHARE = 0.05
_MAX_ROWS = 500
_MIN_SPEAKERS = 20
# Whole groups fit the share if they come within this much of it, either way.
_TOLERANCE = 0.25


def _speaker(cut: Cut) -> Hashable | None:
    """None unless the cut has exactly one."""
    speakers = {supervision.speaker for supervision in cut.supervisions}
    return speakers.pop() if len(speakers) == 1 else None


def _recording(cut: Cut) -> Hashable:
    return next((leaf.recording_id for leaf in leaves(cut) if hasattr(leaf, "recording")), cut.id)


def _whole_groups(keys: Sequence[Hashable], target: int, seed: int) -> set[int] | None:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    most = min(target * (1 + _TOLERANCE), _MAX_ROWS)
    held: set[int] = set()
    for group in random.Random(seed).sample(list(groups.values()), len(groups)):
        if len(held) < target and len(held) + len(group) <= most:
            held.update(group)
    return held if len(held) >= target * (1 - _TOLERANCE) else None


def hold_out(cuts: Sequence[Cut], seed: int) -> tuple[set[int], str]:
    """The indices to validate on, and whether they are whole speakers, whole recordings or just rows.

    A score on voices that were trained on flatters the model, so the widest unit that fits is used.
    """
    target = min(max(1, round(len(cuts) * _SHARE)), _MAX_ROWS)
    speakers = [_speaker(cut) for cut in cuts]
    recordings = [_recording(cut) for cut in cuts]
    units: dict[str, Sequence[Hashable]] = {}
    if len(set(speakers) - {None}) >= _MIN_SPEAKERS:
        # Rows of no one speaker form one group, which is held out only if it is small.
        units["speaker"] = speakers
    if len(set(recordings)) < len(cuts):
        units["recording"] = recordings
    for unit, keys in units.items():
        if (held := _whole_groups(keys, target, seed)) is not None:
            return held, unit
    return set(random.Random(seed).sample(range(len(cuts)), target)), "row"
