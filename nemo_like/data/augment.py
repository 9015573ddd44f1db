"""Augments a training clip's sound. The result depends only on the clip and a seeded generator."""

from functools import cached_property
from pathlib import Path

import numpy as np
import soxr
from lhotse.cut import Cut

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.config import DataSettings
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.errors import InputError
from nemo_like.logging import warn

AUGMENTATION_SETTINGS = ("speed_change", "gain_db", "noise", "noise_share", "reverb_share", "telephone_share")
_NOISE_SNR_DB = (5, 25)
_REVERB_SECONDS = (0.15, 0.8)
_DIRECT_TO_REVERB_DB = (0, 12)
_TELEPHONE_HERTZ = (300, 3_400)
_MU = 255


class Augmentation:
    """Changes the sound of training clips as the `data.*` settings ask. It is false if they ask nothing."""

    def __init__(self, settings: DataSettings) -> None:
        given = {name: getattr(settings, name) for name in AUGMENTATION_SETTINGS}
        # A speed_change of 0 is as good as none.
        self.changed = {
            name: value for name, value in given.items() if (value or 0) != (getattr(DataSettings, name) or 0)
        }
        # Without the sources, which may be large, since this goes to the loader's workers.
        self.settings = DataSettings(**self.changed)

    def __bool__(self) -> bool:
        return bool(self.changed)

    def require_noise_folder(self) -> None:
        if (folder := self.settings.noise) is not None and not Path(folder).expanduser().exists():
            raise InputError(f"data.noise is {folder}, which does not exist. Give a folder of noise.")

    @cached_property
    def noise_cuts(self) -> list[Cut]:
        """The recordings in data.noise, which are listed when they are first asked for."""
        if (folder := self.settings.noise) is None:
            return []
        self.require_noise_folder()
        rows = read_rows(folder, with_text=False)
        for row in rows:
            if row.cut is None:
                warn(f"skipped the noise {row.where}: {row.problem}")
        if not (cuts := [row.cut for row in rows if row.cut is not None]):
            raise InputError(f"No file in data.noise ({folder}) can be read. Mend those named above.")
        return cuts

    def apply(
        self,
        samples: np.ndarray,
        generator: np.random.Generator,
        max_samples: int,
        *,
        keep_times: bool = False,
    ) -> np.ndarray:
        """Changes mono samples, in the order that sound travels: the speaker, the room and the line.

        `keep_times` leaves the speed alone, for a clip whose text has times.
        """

        def happens(probability: float) -> bool:
            return probability > 0 and generator.random() < probability

        settings = self.settings
        if settings.speed_change and not keep_times:
            speed = generator.uniform(1 - settings.speed_change, 1 + settings.speed_change)
            changed = soxr.resample(samples, round(SAMPLE_RATE * speed, -2), SAMPLE_RATE)
            # Cutting a slowed clip to fit would lose words that its transcript has.
            samples = changed if 0 < len(changed) <= max_samples else samples
        if happens(settings.reverb_share):
            samples = _reverberate(samples, generator)
        if settings.noise is not None and happens(settings.noise_share):
            samples = self._add_noise(samples, generator)
        if settings.gain_db:
            samples = samples * 10 ** (generator.uniform(-settings.gain_db, settings.gain_db) / 20)
        if happens(settings.telephone_share):
            samples = _through_telephone(samples)
        return samples.astype(np.float32, copy=False)

    def _add_noise(self, samples: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        cut = self.noise_cuts[generator.integers(len(self.noise_cuts))]
        spare = cut.duration - len(samples) / SAMPLE_RATE
        place, ratio_db = generator.random(), generator.uniform(*_NOISE_SNR_DB)
        if spare > 0.1:
            cut = cut.truncate(offset=place * spare, duration=cut.duration - spare, preserve_id=True)
        try:
            noise = np.resize(load_audio(cut), len(samples))
        except InputError as error:
            warn(f"skipped the noise {cut.id}: {error}")
            return samples
        return samples + noise * (_rms(samples) / max(_rms(noise), 1e-8) * 10 ** (-ratio_db / 20))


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


def _rms(samples: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(samples, dtype=np.float64))))


def _fft_size(length: int) -> int:
    return 1 << length.bit_length()
