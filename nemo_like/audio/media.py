"""Measures the sound of a file, and reads a stretch of it."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

import av
import numpy as np
import soundfile
import soxr

from nemo_like.audio import packets
from nemo_like.audio.containers import Part, Source, open_parts
from nemo_like.audio.samples import require_rate
from nemo_like.errors import InputError

MEDIA_SUFFIXES = frozenset(
    ".3gp .aac .aif .aiff .amr .au .avi .caf .flac .flv .m4a .m4b .m4v .mka .mkv .mov .mp2 .mp3 .mp4 .mpeg "  # noqa: SIM905
    ".m2ts .mpg .mts .mxf .oga .ogg .ogv .opus .sph .ts .vob .w64 .wav .webm .wma .wmv".split()
)

# Consecutive samples (channels, time), each with their rate.
Pieces = Generator[tuple[np.ndarray, int], None, None]


@dataclass(frozen=True)
class AudioInfo:
    sample_rate: int
    num_channels: int
    num_samples: int

    @property
    def duration(self) -> float:
        return self.num_samples / self.sample_rate


def _measured(part: Part) -> AudioInfo | None:
    # A container's stated length is often an estimate, and sometimes missing, so count.
    with part.open() as opened:
        if isinstance(opened, soundfile.SoundFile):
            return AudioInfo(opened.samplerate, opened.channels, opened.frames)
        if packets.is_countable(opened) and (counted := packets.count_samples(opened)) is not None:
            return AudioInfo(*counted)
    info = None
    with part.open() as opened:
        assert not isinstance(opened, soundfile.SoundFile)
        for position, samples, rate in packets.decode(opened, on_damage=lambda: None):
            info = AudioInfo(rate, len(samples), position + samples.shape[1])
    return info


def _laid_out(parts: Sequence[Part]) -> tuple[AudioInfo, list[int]]:
    """The whole, at the highest rate and channel count of its parts, and the sample at which each ends."""
    infos: list[AudioInfo | None] = []
    for part in parts:
        try:
            infos.append(_measured(part))
        except (av.FFmpegError, InputError):
            if not infos:
                raise
            infos.append(None)  # It is told of when it is read.
    if not (found := [info for info in infos if info is not None]):
        raise InputError(f"{parts[0].name} has no samples. Record or export it again.", kind="empty_audio")
    rate, num_channels = max(i.sample_rate for i in found), max(i.num_channels for i in found)
    ends = list(itertools.accumulate(round(info.duration * rate) if info else 0 for info in infos))
    return AudioInfo(rate, num_channels, ends[-1]), ends


def probe(source: Source) -> AudioInfo:
    """A file that is damaged in part is measured too: `read` refuses it, and transcribing passes over it."""
    with open_parts(source) as parts:
        return _laid_out(parts)[0]


def decoded_pieces(
    part: Part,
    stream: av.AudioStream,
    offset: float,
    duration: float | None,
    on_damage: packets.OnDamage | None = None,
) -> Iterator[tuple[np.ndarray, int, float]]:
    """The samples within a stretch, their rate, and the second that was reached. The first may be empty."""
    sought = offset if offset and part.can_seek(stream) else 0.0
    for position, samples, rate in packets.decode(stream, sought, on_damage):
        start = round(offset * rate) - position
        end = samples.shape[1] if duration is None else start + round(duration * rate)
        if end <= 0:
            break
        yield samples[:, max(start, 0) : end], rate, (position + samples.shape[1]) / rate


def _conformed(pieces: Pieces, whole: AudioInfo) -> Iterator[np.ndarray]:
    resampler = None
    for samples, rate in pieces:
        samples = samples[np.arange(whole.num_channels) % len(samples)]
        if rate != whole.sample_rate:
            require_rate(rate)
            resampler = resampler or soxr.ResampleStream(rate, whole.sample_rate, whole.num_channels)
            samples = resampler.resample_chunk(np.ascontiguousarray(samples.T)).T
        yield samples
    if resampler is not None:
        yield resampler.resample_chunk(np.empty((0, whole.num_channels), np.float32), last=True).T


def joined_pieces(
    parts: Sequence[Part],
    offset: float,
    duration: float | None,
    read_part: Callable[[Part, float, float | None, float], Pieces],
) -> Pieces:
    """A stretch of several parts. `read_part` gets an offset, a duration, and the second at which it lies."""
    whole, ends = _laid_out(parts)
    rate = whole.sample_rate
    first = round(offset * rate)
    last = math.inf if duration is None else first + round(duration * rate)
    for part, start, end in zip(parts, [0, *ends], ends, strict=False):
        if start < last and (first < end or first <= start):
            skipped = max(first - start, 0)
            count = int(min(last, end)) - start - skipped
            pieces = read_part(part, skipped / rate, count / rate if last < end else None, start / rate)
            for samples in _conformed(pieces, whole):
                yield samples[:, :count], rate
                count = max(count - samples.shape[1], 0)
            # A change of rate can round the other way.
            yield np.zeros((whole.num_channels, count), np.float32), rate


def _pieces(part: Part, offset: float, duration: float | None, _start: float = 0.0) -> Pieces:
    with part.open() as opened:
        if isinstance(opened, soundfile.SoundFile):
            rate = opened.samplerate
            if offset:  # A seek in FLAC decodes a frame, even to the start.
                opened.seek(min(round(offset * rate), opened.frames))
            count = -1 if duration is None else round(duration * rate)
            yield opened.read(count, dtype="float32", always_2d=True).T, rate
        else:
            yield from (piece[:2] for piece in decoded_pieces(part, opened, offset, duration))


def read(source: Source, offset: float = 0.0, duration: float | None = None) -> tuple[np.ndarray, int]:
    """float32 samples (channels, time) and their rate. It is shorter than asked if the file ends early."""
    with open_parts(source) as parts:
        if len(parts) == 1:
            pieces = list(_pieces(parts[0], offset, duration))
        else:
            pieces = list(joined_pieces(parts, offset, duration, _pieces))
    if not pieces:
        raise InputError(f"{source} has no sound after {offset:g} s. Check that the file is whole.")
    samples = pieces[0][0] if len(pieces) == 1 else np.concatenate([piece[0] for piece in pieces], axis=1)
    return samples, pieces[0][1]
