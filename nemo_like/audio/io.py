"""Measures the sound of a file, and reads a stretch of it."""

import itertools
import math
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

from nemo_like.audio import ffmpeg
from nemo_like.audio.containers import Part, Source, name_of, open_parts
from nemo_like.audio.joins import piped_parts
from nemo_like.audio.samples import model_blocks, require_rate
from nemo_like.errors import InputError
from nemo_like.logging import counted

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
        if ffmpeg.is_countable(opened) and (counted := ffmpeg.count_samples(opened)) is not None:
            return AudioInfo(*counted)
    info = None
    with part.open() as opened:
        assert not isinstance(opened, soundfile.SoundFile)
        for position, samples, rate in ffmpeg.decode(opened, on_damage=lambda: None):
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


def probe_audio(source: Source) -> AudioInfo:
    """A file that is damaged in part is measured too: `read` refuses it, and transcribing passes over it."""
    with open_parts(source) as parts:
        return _laid_out(parts)[0]


def decoded_pieces(
    part: Part,
    stream: av.AudioStream,
    offset: float,
    duration: float | None,
    on_damage: ffmpeg.OnDamage | None = None,
) -> Iterator[tuple[np.ndarray, int, float]]:
    """The samples within a stretch, their rate, and the second that was reached. The first may be empty."""
    sought = offset if offset and part.can_seek(stream) else 0.0
    for position, samples, rate in ffmpeg.decode(stream, sought, on_damage):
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


def _strict_pieces(part: Part, offset: float, duration: float | None, _start: float = 0.0) -> Pieces:
    with part.open() as opened:
        if isinstance(opened, soundfile.SoundFile):
            rate = opened.samplerate
            if offset:  # A seek in FLAC decodes a frame, even to the start.
                opened.seek(min(round(offset * rate), opened.frames))
            count = -1 if duration is None else round(duration * rate)
            yield opened.read(count, dtype="float32", always_2d=True).T, rate
        else:
            yield from (piece[:2] for piece in decoded_pieces(part, opened, offset, duration))


def read_audio(source: Source, offset: float = 0.0, duration: float | None = None) -> tuple[np.ndarray, int]:
    """float32 samples (channels, time) and their rate. It is shorter than asked if the file ends early."""
    with open_parts(source) as parts:
        if len(parts) == 1:
            pieces = list(_strict_pieces(parts[0], offset, duration))
        else:
            pieces = list(joined_pieces(parts, offset, duration, _strict_pieces))
    if not pieces:
        raise InputError(f"{source} has no sound after {offset:g} s. Check that the file is whole.")
    samples = pieces[0][0] if len(pieces) == 1 else np.concatenate([piece[0] for piece in pieces], axis=1)
    return samples, pieces[0][1]


# Short, because libsndfile loses the whole of a read that meets the end of a cut-off file.
_BLOCK_SECONDS = 0.25
_SHORTFALL_SECONDS = 0.3
# A row's times are rounded, and may come from another decoder.
_STRETCH_SHORTFALL_SECONDS = 1.0
# libsndfile mends a header that promises too much, and says so only in its log.
_PROMISED_BYTES = re.compile(r"^\s*(?:data|SSND)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
# Programs that write to a pipe cannot know the size, and put about 2 or 4 GB.
_PLACEHOLDER_SIZES = (range(0x7F00_0000, 0x8000_1000), range(0xFFFF_0000, 0x1_0000_0000))

OnDamage = Callable[[str], None]
# Takes one of the messages below, and the second of its part that it tells of.
_Tell = Callable[[str, float], None]

_CUT_OFF = "the file is cut off at {:.1f} s, so its text ends there. Copy it again if you can."
_DAMAGED = "the file is damaged at {:.1f} s, and words may be missing. Copy it again if you can."


def _falls_short(reached: float, asked: float) -> bool:
    return reached < asked - _STRETCH_SHORTFALL_SECONDS


def _promises_more(sound: soundfile.SoundFile) -> bool:
    if (sizes := _PROMISED_BYTES.search(sound.extra_info)) is None:
        return "lacks an end-of-stream" in sound.extra_info
    return int(sizes[1]) > int(sizes[2]) + 1 and not any(int(sizes[1]) in s for s in _PLACEHOLDER_SIZES)


def _from_libsndfile(
    sound: soundfile.SoundFile, offset: float, duration: float | None, tell: _Tell
) -> Pieces:
    rate = sound.samplerate
    position = start = min(round(offset * rate), sound.frames)
    end = sound.frames if duration is None else min(start + round(duration * rate), sound.frames)
    if start:
        sound.seek(start)
    while position < end:
        try:
            block = sound.read(
                min(round(_BLOCK_SECONDS * rate) + 1, end - position), "float32", always_2d=True
            )
        except soundfile.SoundFileError:
            if position == start:
                raise
            break
        if not len(block):
            break
        yield block.T, rate
        position += len(block)
    is_short = _promises_more(sound) if duration is None else _falls_short(position / rate, offset + duration)
    if is_short or end - position > _SHORTFALL_SECONDS * rate:
        tell(_CUT_OFF, position / rate)


def _stated_seconds(stream: av.AudioStream) -> float:
    """0 where the container only guesses, as it does from the bit rate of an MP3 with no length header."""
    kind = stream.container.format.name.split(",")[0]
    if kind in ("mov", "flac") or (kind == "mp3" and stream.start_time):
        return float((stream.duration or 0) * (stream.time_base or 0))
    if ends := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        start = float((stream.start_time or 0) * (stream.time_base or 0))
        return 3600 * int(ends[1]) + 60 * int(ends[2]) + float(ends[3]) - start
    return 0.0


def _from_ffmpeg(
    part: Part, stream: av.AudioStream, offset: float, duration: float | None, tell: _Tell
) -> Pieces:
    reached = 0.0
    damaged: list[float] = []

    def note_damage() -> None:
        damaged.append(reached)

    for samples, rate, end in decoded_pieces(part, stream, offset, duration, note_damage):
        yield samples, rate
        reached = end
    if duration is None:
        is_short = reached < _stated_seconds(stream) - _SHORTFALL_SECONDS
    else:
        is_short = _falls_short(reached, offset + duration)
    if is_short or (damaged and damaged[0] > reached - _SHORTFALL_SECONDS):
        tell(_CUT_OFF, reached)
    elif damaged:
        tell(_DAMAGED, damaged[0])


def _pieces(parts: Sequence[Part], offset: float, duration: float | None, on_damage: OnDamage) -> Pieces:
    def read_part(part: Part, offset: float, duration: float | None, start: float) -> Pieces:
        def tell(message: str, seconds: float) -> None:
            on_damage((message if part is parts[-1] else _DAMAGED).format(start + seconds))

        try:
            with part.open() as opened:
                if isinstance(opened, soundfile.SoundFile):
                    yield from _from_libsndfile(opened, offset, duration, tell)
                else:
                    yield from _from_ffmpeg(part, opened, offset, duration, tell)
        except (av.FFmpegError, soundfile.SoundFileError, InputError):
            if part is parts[0]:
                raise
            tell(_CUT_OFF, offset)

    if len(parts) == 1:
        return read_part(parts[0], offset, duration, 0.0)
    return joined_pieces(parts, offset, duration, read_part)


def _blocks(
    source: Source,
    on_damage: OnDamage,
    offset: float,
    duration: float | None,
    track: int,
    channels: Sequence[int] | None,
) -> Iterator[np.ndarray]:
    with open_parts(source, track) as parts, closing(_pieces(parts, offset, duration, on_damage)) as pieces:
        if (first := next(pieces, None)) is None:
            raise InputError(
                f"{name_of(source)} has no samples. Record or export it again.", kind="empty_audio"
            )
        if channels is not None and max(channels) >= len(first[0]):
            raise InputError(
                f"{name_of(source)} has {counted(len(first[0]), 'channel')}, so no channel {max(channels)}. "
                "They count from 0."
            )
        chosen = slice(None) if channels is None else list(channels)
        yield from model_blocks(
            (samples[chosen] for samples, _ in itertools.chain([first], pieces)), first[1]
        )


def read_blocks(
    source: Source,
    on_damage: OnDamage,
    *,
    offset: float = 0.0,
    duration: float | None = None,
    track: int = 0,
    channels: Sequence[int] | None = None,
) -> Iterator[np.ndarray]:
    """Mono float32 at 16 kHz: the mix of `channels`, or of all."""
    if isinstance(source, Path) or source.seekable():
        yield from _blocks(source, on_damage, offset, duration, track, channels)
    else:
        for part in piped_parts(source):
            yield from _blocks(part, on_damage, offset, duration, track, channels)
