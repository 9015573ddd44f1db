"""Changes to a training clip's sound, as pure functions of the clip and a seeded generator."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import soxr
from lhotse.cut import Cut

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.errors import InputError
from nemo_like.files import PathLike
from nemo_like.logging import warn

_NOISE_SNR_DB = (5, 25)
_REVERB_SECONDS = (0.15, 0.8)
_DIRECT_TO_REVERB_DB = (0, 12)
_TELEPHONE_HERTZ = (300, 3_400)
_MU = 255


def _level(samples: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(samples, dtype=np.float64))))


def _fft_size(length: int) -> int:
    return 1 << length.bit_length()


def _reverberate(samples: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A room is modelled as the direct sound, then noise that dies away by 60 dB."""
    length = round(generator.uniform(*_REVERB_SECONDS) * SAMPLE_RATE)
    response = generator.standard_normal(length) * np.logspace(0, -3, length)
    response *= 10 ** (-generator.uniform(*_DIRECT_TO_REVERB_DB) / 20) / np.linalg.norm(response)
    response[0] = 1.0
    size = _fft_size(len(samples) + length)
    wet = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size))[: len(samples)]
    return wet / np.linalg.norm(response)


def _through_telephone(samples: np.ndarray) -> np.ndarray:
    """G.711: eight-bit mu-law samples, and its narrow band."""
    compressed = np.log1p(_MU * np.abs(samples).clip(max=1)) / np.log1p(_MU)
    coarse = np.sign(samples) * np.expm1(np.round(compressed * 127) / 127 * np.log1p(_MU)) / _MU
    size, (low, high) = _fft_size(len(samples)), _TELEPHONE_HERTZ
    band = np.interp(np.fft.rfftfreq(size, 1 / SAMPLE_RATE), [low / 2, low, high, high + 400], [0, 1, 1, 0])
    return np.fft.irfft(np.fft.rfft(coarse, size) * band)[: len(samples)]


@dataclass(frozen=True)
class Augmentation:
    """The fields are the `data.*` settings of the same names."""

    speed_change: float = 0.0
    gain_db: float = 0.0
    noise: PathLike | None = None
    noise_share: float = 0.5
    reverb_share: float = 0.0
    telephone_share: float = 0.0

    def __post_init__(self) -> None:
        limits = {
            "speed_change": 0.5,
            "gain_db": 40,
            "noise_share": 1,
            "reverb_share": 1,
            "telephone_share": 1,
        }
        for name, most in limits.items():
            if not 0 <= (value := getattr(self, name)) <= most:
                unit = "decibels" if name == "gain_db" else "a share"
                raise InputError(f"data.{name} cannot be {value}. Give {unit} from 0 to {most}.")

    @cached_property
    def noise_cuts(self) -> list[Cut]:
        if self.noise is None:
            return []
        if not Path(self.noise).expanduser().exists():
            raise InputError(f"data.noise is {self.noise}, which does not exist. Give a folder of noise.")
        rows = read_rows(self.noise, with_text=False)
        for row in rows:
            if row.cut is None:
                warn(f"skipped the noise {row.where}: {row.problem}")
        if not (cuts := [row.cut for row in rows if row.cut is not None]):
            raise InputError(f"No file in data.noise ({self.noise}) can be read. Mend those named above.")
        return cuts

    def _add_noise(self, samples: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        cut = self.noise_cuts[generator.integers(len(self.noise_cuts))]
        spare = cut.duration - len(samples) / SAMPLE_RATE
        share, ratio_db = generator.random(), generator.uniform(*_NOISE_SNR_DB)
        if spare > 0.1:
            cut = cut.truncate(offset=share * spare, duration=cut.duration - spare, preserve_id=True)
        try:
            noise = np.resize(load_audio(cut), len(samples))
        except InputError as error:
            warn(f"skipped the noise {cut.id}: {error}")
            return samples
        return samples + noise * (_level(samples) / max(_level(noise), 1e-8) * 10 ** (-ratio_db / 20))

    def apply(
        self,
        samples: np.ndarray,
        generator: np.random.Generator,
        max_samples: int,
        *,
        keep_times: bool = False,
    ) -> np.ndarray:
        """In the order that sound travels: the speaker, the room, the microphone and the line."""

        def happens(share: float) -> bool:
            return share > 0 and generator.random() < share

        if self.speed_change and not keep_times:
            speed = generator.uniform(1 - self.speed_change, 1 + self.speed_change)
            changed = soxr.resample(samples, round(SAMPLE_RATE * speed, -2), SAMPLE_RATE)
            # Cutting a slowed clip to fit would lose words that its transcript has.
            samples = changed if 0 < len(changed) <= max_samples else samples
        if happens(self.reverb_share):
            samples = _reverberate(samples, generator)
        if self.noise is not None and happens(self.noise_share):
            samples = self._add_noise(samples, generator)
        if self.gain_db:
            samples = samples * 10 ** (generator.uniform(-self.gain_db, self.gain_db) / 20)
        if happens(self.telephone_share):
            samples = _through_telephone(samples)
        return samples.astype(np.float32, copy=False)
