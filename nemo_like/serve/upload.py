"""Makes a clip of an upload, which nobody vouches for: a small file can hold days of sound, or be damaged.

Decoders get only its bytes. They never see its name, and may open nothing that it names.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from nemo_like.audio.containers import name_of, sound_delay
from nemo_like.audio.io import OnDamage, estimate_audio, probe_audio, read_blocks
from nemo_like.audio.joins import FileSlice
from nemo_like.audio.samples import Downmix, model_blocks
from nemo_like.errors import InputError
from nemo_like.inference.inputs import Clip, chosen_channels
from nemo_like.inference.options import DecodeOptions
from nemo_like.logging import clock
from nemo_like.serve.limits import ApiError
from nemo_like.text.prompt import Slots

# Beyond these, silence that compresses to nothing would take minutes to read.
_MAX_SAMPLE_RATE, _MAX_CHANNELS = 192_000, 8
# A codec's padding must not put a recording of just the limit over it.
_SLACK_SECONDS = 0.25


class Upload:
    """A request's audio file. `check` is called as it is read, and may raise to end that."""

    def __init__(
        self, file: BinaryIO, *, max_seconds: float, allows_damage: bool, check: Callable[[], None]
    ) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        self._max_seconds, self._allows_damage, self._check = max_seconds, allows_damage, check
        # How much sound has been decoded, which in the end is the true duration.
        self.seconds = 0.0

    def clip(self, options: DecodeOptions, slots: Slots) -> Clip:
        """Raises ApiError for a file that is not audio or is past a limit, and so does reading the clip."""
        with self._opened() as file:
            info = estimate_audio(file, options.audio_track, self._max_seconds + _SLACK_SECONDS)
            self._require_within_limits(info.duration, info.sample_rate, info.num_channels)
            # With no VAD, where the chunks are cut depends on the exact length.
            duration = info.duration if options.vad else probe_audio(file).duration
            offset = max(sound_delay(file, options.audio_track), 0.0) if options.timestamps else 0.0

        def blocks(on_damage: OnDamage, downmix: Downmix = model_blocks) -> Iterator[np.ndarray]:
            with self._opened() as file:
                yield from read_blocks(
                    file,
                    on_damage if self._allows_damage else _refuse_damage,
                    track=options.audio_track,
                    channels=chosen_channels(options),
                    downmix=lambda blocks, rate: downmix(self._counted(blocks, rate), rate),
                )

        def load() -> np.ndarray:
            return np.concatenate([*blocks(lambda _: None)])

        # A duration of 0 would stand for a pipe.
        return Clip("the upload", max(duration, 0.001), load, slots, blocks, offset)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        """With a position of its own, since a call's channels are read side by side."""
        file = io.BufferedReader(FileSlice(self._file, 0, self._size))
        try:
            yield file
        except InputError as error:
            message = str(error).replace(name_of(file), "the file")
            raise ApiError(400, message[0].upper() + message[1:], "invalid_audio", "file") from None

    def _counted(self, blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
        """A header can understate all three."""
        num_samples = 0
        for block in blocks:
            self._check()
            num_samples += block.shape[1]
            self.seconds = max(self.seconds, num_samples / rate)
            self._require_within_limits(self.seconds, rate, len(block))
            yield block

    def _require_within_limits(self, seconds: float, rate: int, num_channels: int) -> None:
        if seconds > self._max_seconds + _SLACK_SECONDS:
            message = (
                f"The audio lasts over {clock(self._max_seconds)}, this server's limit. Send it in parts."
            )
            raise ApiError(413, message, "audio_too_long", "file")
        if rate > _MAX_SAMPLE_RATE or num_channels > _MAX_CHANNELS:
            message = (
                f"The audio may have up to {_MAX_CHANNELS} channels at {_MAX_SAMPLE_RATE:,} Hz. Convert it."
            )
            raise ApiError(400, message, "invalid_audio", "file")


def _refuse_damage(reason: str) -> None:
    """OpenAI's clients would not show a warning, so words would go missing in silence."""
    message = f"{reason[0].upper()}{reason[1:]} For the text that it has, send allow_damage=true."
    raise ApiError(400, message, "invalid_audio", "file")
