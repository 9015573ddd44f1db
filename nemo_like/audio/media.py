"""Measures the sound of a file, and reads a stretch of it."""

from dataclasses import dataclass

import numpy as np
import soundfile

from nemo_like.audio import packets
from nemo_like.audio.containers import Source, open_audio
from nemo_like.errors import InputError

MEDIA_SUFFIXES = frozenset(
    ".3gp .aac .aif .aiff .amr .au .avi .caf .flac .flv .m4a .m4b .m4v .mka .mkv .mov .mp2 .mp3 .mp4 .mpeg "  # noqa: SIM905
    ".m2ts .mpg .mts .mxf .oga .ogg .ogv .opus .sph .ts .vob .w64 .wav .webm .wma .wmv".split()
)


@dataclass(frozen=True)
class AudioInfo:
    sample_rate: int
    num_channels: int
    num_samples: int

    @property
    def duration(self) -> float:
        return self.num_samples / self.sample_rate


def probe(source: Source) -> AudioInfo:
    """A file that is damaged in part is measured too: `read` refuses it, and transcribing passes over it."""
    # A container's stated length is often an estimate, and sometimes missing, so count.
    with open_audio(source) as opened:
        if isinstance(opened, soundfile.SoundFile):
            return AudioInfo(opened.samplerate, opened.channels, opened.frames)
        if packets.is_countable(opened) and (counted := packets.count_samples(opened)) is not None:
            return AudioInfo(*counted)
    info = None
    with open_audio(source) as opened:
        assert not isinstance(opened, soundfile.SoundFile)
        for position, samples, rate in packets.decode(opened, on_damage=lambda: None):
            info = AudioInfo(rate, len(samples), position + samples.shape[1])
    if info is None:
        raise InputError(f"{source} has no samples. Record or export it again.", kind="empty_audio")
    return info


def read(source: Source, offset: float = 0.0, duration: float | None = None) -> tuple[np.ndarray, int]:
    """float32 samples (channels, time) and their rate. It is shorter than asked if the file ends early."""
    with open_audio(source) as opened:
        if isinstance(opened, soundfile.SoundFile):
            rate = opened.samplerate
            if offset:  # A seek in FLAC decodes a frame, even to the start.
                opened.seek(min(round(offset * rate), opened.frames))
            count = -1 if duration is None else round(duration * rate)
            return opened.read(count, dtype="float32", always_2d=True).T, rate
        pieces = []
        for position, samples, rate in packets.decode(opened, offset):
            start = round(offset * rate) - position
            end = samples.shape[1] if duration is None else start + round(duration * rate)
            if end <= 0:
                break
            pieces.append(samples[:, max(start, 0) : end])
    if not pieces:
        raise InputError(f"{source} has no sound after {offset:g} s. Check that the file is whole.")
    return np.concatenate(pieces, axis=1), rate
