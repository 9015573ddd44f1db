"""Reads the sound of a file: with libsndfile where it can, and otherwise with PyAV's bundled FFmpeg."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
import soundfile

from nemo_like.errors import InputError, first_line

MEDIA_SUFFIXES = frozenset(
    ".3gp .aac .aif .aiff .amr .au .avi .caf .flac .flv .m4a .m4b .m4v .mka .mkv .mov .mp2 .mp3 .mp4 .mpeg "  # noqa: SIM905
    ".mpg .oga .ogg .ogv .opus .sph .w64 .wav .webm .wma .wmv".split()
)
# Lossy decoders need some audio before a seek point to settle.
_PREROLL_SECONDS = 1.0
_UNKNOWN_LENGTH = 2**62

Source = Path | BinaryIO


@dataclass(frozen=True)
class AudioInfo:
    sample_rate: int
    num_channels: int
    num_samples: int

    @property
    def duration(self) -> float:
        return self.num_samples / self.sample_rate


def _open_with_libsndfile(file: BinaryIO) -> soundfile.SoundFile | None:
    head = file.read(3)
    file.seek(0)
    # libsndfile guesses the length of an MP3 that has no length header, and stops reading at its guess.
    if head == b"ID3" or head[:1] == b"\xff":
        return None
    try:
        sound = soundfile.SoundFile(file)
    except (soundfile.SoundFileError, TypeError):
        return None
    # A file that was written to a pipe does not know its length.
    if 0 < sound.frames < _UNKNOWN_LENGTH and sound.seekable():
        return sound
    sound.close()
    return None


@contextmanager
def _open(source: Source) -> Iterator[soundfile.SoundFile | av.AudioStream]:
    name = source if isinstance(source, Path) else "audio held in memory"
    try:
        with ExitStack() as stack:
            file = stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
            if file.seek(0, io.SEEK_END) == 0:
                raise InputError(f"{name} is empty. Record or copy it again.")
            file.seek(0)
            if (sound := _open_with_libsndfile(file)) is not None:
                yield stack.enter_context(sound)
                return
            file.seek(0)
            # With no protocol allowed, a playlist cannot make FFmpeg open other files or URLs.
            container = av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore")
            stack.enter_context(container)
            if not container.streams.audio:
                raise InputError(f"{name} has no audio track. Give a file with sound.")
            yield container.streams.audio[0]
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Correct the path.") from None
    except (av.FFmpegError, soundfile.SoundFileError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(
            f"{name} is damaged or is not audio ({cause}). Export it again, as WAV or FLAC for example."
        ) from None
    except OSError as error:
        raise InputError(
            f"{name} cannot be read ({error.strerror}). Check the path and its rights."
        ) from None


def _decode(stream: av.AudioStream, offset: float = 0.0) -> Iterator[tuple[int, np.ndarray, int]]:
    """Yields the first sample's index, samples (channels, time) and the rate, from before `offset` on."""
    container = stream.container
    assert isinstance(container, av.container.InputContainer)
    origin = stream.start_time or 0
    seeks = offset > _PREROLL_SECONDS
    if seeks and stream.time_base:
        container.seek(origin + int((offset - _PREROLL_SECONDS) / stream.time_base), stream=stream)
    resampler, last_kind, position = None, None, 0
    for frame in container.decode(stream):
        if resampler is None:
            rate, layout = frame.sample_rate, frame.layout
            if seeks and frame.pts is not None and stream.time_base:
                position = round((frame.pts - origin) * stream.time_base * rate)
        # Joined files can change rate or channels midway, and a resampler takes one kind of frame.
        kind = (frame.sample_rate, frame.layout.name, frame.format.name)
        if resampler is None or kind != last_kind:
            resampler, last_kind = av.AudioResampler(format="flt", layout=layout, rate=rate), kind
        for converted in resampler.resample(frame):
            # Interleaved, because PyAV mishandles planar frames of eight channels or more.
            yield position, converted.to_ndarray().reshape(converted.samples, -1).T, rate
            position += converted.samples


def probe(source: Source) -> AudioInfo:
    with _open(source) as opened:
        if isinstance(opened, soundfile.SoundFile):
            return AudioInfo(opened.samplerate, opened.channels, opened.frames)
        # A container's stated length is often an estimate, and sometimes missing, so count.
        info = None
        for position, samples, rate in _decode(opened):
            info = AudioInfo(rate, len(samples), position + samples.shape[1])
    if info is None:
        raise InputError(f"{source} has no samples. Record or export it again.")
    return info


def read(source: Source, offset: float = 0.0, duration: float | None = None) -> tuple[np.ndarray, int]:
    """float32 samples (channels, time) and their rate. It is shorter than asked if the file ends early."""
    with _open(source) as opened:
        if isinstance(opened, soundfile.SoundFile):
            rate = opened.samplerate
            opened.seek(min(round(offset * rate), opened.frames))
            count = -1 if duration is None else round(duration * rate)
            return opened.read(count, dtype="float32", always_2d=True).T, rate
        pieces = []
        for position, samples, rate in _decode(opened, offset):
            start = round(offset * rate) - position
            end = samples.shape[1] if duration is None else start + round(duration * rate)
            if end <= 0:
                break
            pieces.append(samples[:, max(start, 0) : end])
    if not pieces:
        raise InputError(f"{source} has no sound after {offset:g} s. Check that the file is whole.")
    return np.concatenate(pieces, axis=1), rate
