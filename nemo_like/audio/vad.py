"""Voice activity detection (VAD) with Silero's network, and the tests of loudness that back it up.

Also boosts a speaker who is far quieter than the rest, whom the detector and the models would pass over.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.torch import load_file
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.errors import InputError

# The detector gives a probability for each 32 ms.
VAD_FRAME = 512
_CONTEXT = 64
# Speech starts above the first and lasts until the second. Both are low: lost speech is the worse error.
_ONSET, _OFFSET = 0.4, 0.2
# The detector misses very quiet speech, so it is given the recording raised towards this peak.
_PEAK, _MAX_GAIN, _PEAK_HALF_LIFE_SECONDS = 0.3, 100.0, 10.0

_INAUDIBLE, _FAINT = 10 ** (-90 / 20), 10 ** (-30 / 20)
_STEADY_RATIO = 1.5
_SECONDS_TO_TRUST_DETECTOR = 2.0
# The spectrum of noise has a flatness of about 0.5.
_TONAL_FLATNESS = 0.1


@cache
def _weights() -> dict[str, Tensor]:
    # Importing the package would set torch to one thread, and its models take one frame for each call.
    package = find_spec("silero_vad")
    path = (
        Path(package.origin if package and package.origin else "").parent / "data/silero_vad_16k.safetensors"
    )
    if not path.is_file():
        raise InputError("Finding speech needs the detector's weights. Run `pip install -U silero-vad`.")
    return load_file(path)


class VoiceActivityDetector:
    """Finds the frames of a recording that hold speech.

    It keeps state, so it takes one recording, in consecutive blocks. All but the last must be whole frames.
    """

    def __init__(self) -> None:
        self._context = torch.zeros(_CONTEXT, device="cpu", dtype=torch.float32)
        self._state = [self._context.new_zeros(1, 1, 128)] * 2
        self._peak, self._is_speech = 0.0, False

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def probabilities(self, samples: np.ndarray) -> np.ndarray:
        """(samples,) -> the probability of speech in each frame."""
        weights = _weights()
        audio = torch.cat([self._context, F.pad(torch.tensor(samples), (0, -len(samples) % VAD_FRAME))])
        self._context = audio[-_CONTEXT:]
        x = F.pad(audio.unfold(0, _CONTEXT + VAD_FRAME, VAD_FRAME)[:, None], (0, _CONTEXT), mode="reflect")
        x = torch.hypot(*F.conv1d(x, weights["stft_conv.weight"], stride=128).chunk(2, dim=1))
        for layer, stride in enumerate((1, 2, 2, 1), start=1):
            x = F.conv1d(x, weights[f"conv{layer}.weight"], weights[f"conv{layer}.bias"], stride, 1).relu()
        lstm = [weights[f"lstm_cell.{name}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        x, *self._state = torch.lstm(x.mT, self._state, lstm, True, 1, 0.0, False, False, False)
        logits = F.conv1d(x.mT.relu(), weights["final_conv.weight"], weights["final_conv.bias"])
        return logits.sigmoid().flatten().numpy()

    def levelled_probabilities(self, samples: np.ndarray) -> np.ndarray:
        """The same, after quiet audio has been raised to a level at which the network works."""
        decay = 0.5 ** (len(samples) / SAMPLE_RATE / _PEAK_HALF_LIFE_SECONDS)
        self._peak = max(self._peak * decay, float(np.abs(samples).max()), _PEAK / _MAX_GAIN)
        # Samples beyond full scale are brought down, as floats that were saved on an integer scale need.
        gain = max(_PEAK / self._peak, min(1.0, 1.0 / self._peak))
        return self.probabilities(samples * np.float32(gain))

    def speech(self, samples: np.ndarray) -> np.ndarray:
        """Whether each frame is speech."""
        return self.decide(self.levelled_probabilities(samples))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Whether each frame is speech, from its probability and those before it."""
        frames = []
        for probability in probabilities.tolist():
            self._is_speech = probability >= (_OFFSET if self._is_speech else _ONSET)
            frames.append(self._is_speech)
        return np.array(frames)


def frame_levels(samples: np.ndarray) -> np.ndarray:
    """The loudness of each whole frame, without any constant offset."""
    size = min(VAD_FRAME, len(samples))
    return samples[: len(samples) // size * size].reshape(-1, size).std(axis=1)


def runs_of(mask: np.ndarray) -> list[tuple[int, int]]:
    """The start and end of each stretch that is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def is_silent(samples: np.ndarray) -> bool:
    """True only on strong evidence. The detector alone is not that: it misses short words, and whispers."""
    loudest = frame_levels(samples).max()
    if loudest < _INAUDIBLE or loudest > _FAINT or len(samples) < 4 * VAD_FRAME:
        return bool(loudest < _INAUDIBLE)
    # Differences, because the level of rumble swings from frame to frame even when it is steady.
    whitened = frame_levels(np.diff(samples))
    is_long = len(samples) >= _SECONDS_TO_TRUST_DETECTOR * SAMPLE_RATE
    is_steady = whitened.max() <= _STEADY_RATIO * whitened.min()
    return bool(is_long or is_steady) and not VoiceActivityDetector().speech(samples).any()


def is_tonal(samples: np.ndarray) -> bool:
    """Whether most of it is loud and pitched, as song is, and as noise and the odd knock are not."""
    if len(samples) <= VAD_FRAME or np.median(frame_levels(samples)) <= _FAINT:
        return False

    def flatness(signal: np.ndarray) -> float:
        frames = signal[: len(signal) // VAD_FRAME * VAD_FRAME].reshape(-1, VAD_FRAME) * np.hanning(VAD_FRAME)
        power = np.abs(np.fft.rfft(frames)) ** 2 + 1e-20
        return float(np.median(np.exp(np.log(power).mean(axis=1)) / power.mean(axis=1)))

    return max(flatness(samples), flatness(np.diff(samples))) < _TONAL_FLATNESS


def quietest_point(samples: np.ndarray) -> int:
    """Where to halve a window: the sample amid the longest quiet of its middle half."""
    power = np.convolve(frame_levels(samples) ** 2, np.hanning(9), "same")
    quarter = len(power) // 4
    return (quarter + int(power[quarter : len(power) - quarter].argmin())) * VAD_FRAME + VAD_FRAME // 2


# Boosting a quiet speaker

# All counts are of the detector's frames. A level must last this long to be more than a click.
_HELD_FRAMES = 6
# A quiet stretch stays 20 dB below the loud level for at least a second. A speaker's own soft words, which
# the models hear well as they are, are shorter than that, or are not 26 dB below it.
_QUIET, _MIN_QUIET_FRAMES, _FAR_BELOW = 0.1, 32, 0.05
# The loud speech dies away over the ends of the stretch.
_EDGE_FRAMES = 4
# Speech swings between its syllables, and the noise of a room does not.
_MIN_SWING = 2.5
_MAX_BOOST = 1_000.0
# Strict, since a breath that is raised could become a word.
_SURE_SPEECH, _MIN_SPEECH_FRAMES = 0.8, 8


def loud_level(samples: np.ndarray) -> float:
    """The level of the loudest frames, leaving out a click."""
    return float(np.sort(frame_levels(samples))[-_HELD_FRAMES:][0])


def _gains(stretch: np.ndarray, loud: float) -> np.ndarray | None:
    """The gain for each of these frame levels, up to the level `loud`. None if they cannot be speech."""
    floor, own = np.percentile(stretch[_EDGE_FRAMES:-_EDGE_FRAMES], [10, 90])
    if not max(_MIN_SWING * floor, _INAUDIBLE) <= own < _FAR_BELOW * loud:
        return None
    nearby = sliding_window_view(np.pad(stretch, 2, constant_values=loud), 5).max(axis=1)
    return np.minimum(loud / np.maximum(nearby, 1.5 * own), _MAX_BOOST)


def boost_quiet_speech(samples: np.ndarray, loud: float = 0.0) -> np.ndarray:
    """A copy with any very quiet speaker raised, or else `samples`. `loud` is the `loud_level` before it."""
    if len(samples) < _MIN_QUIET_FRAMES * VAD_FRAME:
        return samples
    loudness, loud, result = frame_levels(samples), max(loud, loud_level(samples)), samples
    for first, last in runs_of(loudness < _QUIET * loud):
        if last - first < _MIN_QUIET_FRAMES or (gains := _gains(loudness[first:last], loud)) is None:
            continue
        stretch = samples[first * VAD_FRAME : last * VAD_FRAME]
        ramp = np.interp(np.arange(len(stretch)) / VAD_FRAME - 0.5, np.arange(len(gains)), gains)
        raised = ((stretch - stretch.mean()) * ramp + stretch.mean()).astype(np.float32)
        if (
            VoiceActivityDetector().levelled_probabilities(raised) >= _SURE_SPEECH
        ).sum() >= _MIN_SPEECH_FRAMES:
            result = samples.copy() if result is samples else result
            result[first * VAD_FRAME : last * VAD_FRAME] = raised
    return result
