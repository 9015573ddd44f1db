"""Raises a speaker who is far quieter than the rest, whom the detector and the models would pass over."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nemo_like.audio.activity import FRAME, SpeechDetector, levels, runs_of

# All counts are of the detector's frames. A level must last this long to be more than a click.
_HELD_FRAMES = 6
# A quiet stretch stays 20 dB below the loud level for at least a second. A speaker's own soft words, which
# the models hear well as they are, are shorter than that, or are not 26 dB below it.
_QUIET, _MIN_QUIET_FRAMES, _FAINT = 0.1, 32, 0.05
# The loud speech dies away over the ends of the stretch.
_EDGE_FRAMES = 4
# Speech swings between its syllables, and the noise of a room does not.
_MIN_SWING = 2.5
_INAUDIBLE, _MAX_GAIN = 10 ** (-90 / 20), 1_000.0
# Strict, since a breath that is raised could become a word.
_SURE_SPEECH, _MIN_SPEECH_FRAMES = 0.8, 8


def loud_level(samples: np.ndarray) -> float:
    return float(np.sort(levels(samples))[-_HELD_FRAMES:][0])


def _gains(stretch: np.ndarray, loud: float) -> np.ndarray | None:
    """For each frame of a stretch of levels, if it could be speech. None of them is raised above `loud`."""
    floor, own = np.percentile(stretch[_EDGE_FRAMES:-_EDGE_FRAMES], [10, 90])
    if not max(_MIN_SWING * floor, _INAUDIBLE) <= own < _FAINT * loud:
        return None
    nearby = sliding_window_view(np.pad(stretch, 2, constant_values=loud), 5).max(axis=1)
    return np.minimum(loud / np.maximum(nearby, 1.5 * own), _MAX_GAIN)


def levelled(samples: np.ndarray, loud: float = 0.0) -> np.ndarray:
    """`samples` itself unless it has such speech. `loud` is the level of any louder sound before it."""
    if len(samples) < _MIN_QUIET_FRAMES * FRAME:
        return samples
    loudness, loud, result = levels(samples), max(loud, loud_level(samples)), samples
    for first, last in runs_of(loudness < _QUIET * loud):
        if last - first < _MIN_QUIET_FRAMES or (gains := _gains(loudness[first:last], loud)) is None:
            continue
        stretch = samples[first * FRAME : last * FRAME]
        ramp = np.interp(np.arange(len(stretch)) / FRAME - 0.5, np.arange(len(gains)), gains)
        raised = ((stretch - stretch.mean()) * ramp + stretch.mean()).astype(np.float32)
        if (SpeechDetector().levelled_probabilities(raised) >= _SURE_SPEECH).sum() >= _MIN_SPEECH_FRAMES:
            result = samples.copy() if result is samples else result
            result[first * FRAME : last * FRAME] = raised
    return result
