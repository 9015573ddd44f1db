"""Measures and reads the sound of a file, at its own rate or in blocks as the models take it.

There is one reader, `_read`, and two attitudes to damage. Training must not learn from audio with holes in
it, so `read_audio` raises. Transcribing should give what text it can, so `read_blocks` reports and goes on.
"""

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
import soundfile
import soxr

from nemo_like.audio import ffmpeg
from nemo_like.audio.containers import (
    FilePart,
    MediaFile,
    lacks_last_page,
    missing_bytes,
    name_of,
    open_container,
    open_parts,
)
from nemo_like.audio.joins import ends_inside_ogg_page, piped_parts
from nemo_like.audio.samples import Downmix, model_blocks, require_rate
from nemo_like.errors import InputError
from nemo_like.logging import counted

MEDIA_SUFFIXES = frozenset(
    ".3gp .aac .aif .aiff .amr .au .avi .caf .flac .flv .m4a .m4b .m4v .mka .mkv .mov .mp2 .mp3 .mp4 .mpeg "  # noqa: SIM905
    ".m2ts .mpg .mts .mxf .oga .ogg .ogv .opus .sph .ts .vob .w64 .wav .webm .wma .wmv".split()
)

# Short, because libsndfile loses the whole of a read that meets the end of a cut-off file.
_BLOCK_SECONDS = 0.25
# How much less than a file states it may hold, and not count as cut off. Writers miscount their padding.
_SLACK_SECONDS, _SLACK_BYTES = 0.3, 512
# The same for the end that a row asks for. Its times are rounded, and may come from another decoder.
_ROW_SLACK_SECONDS = 1.0

_CUT_OFF = "the file is cut off at {:.1f} s, so its text ends there. Copy it again if you can."
_DAMAGED = "the file is damaged at {:.1f} s, and words may be missing. Copy it again if you can."

# Takes a sentence for the user.
OnDamage = Callable[[str], None]
# Takes one of the two messages above, and the second at which it applies.
_Report = Callable[[str, float], None]
# Consecutive float32 samples (channels, time), each with their rate.
_Blocks = Generator[tuple[np.ndarray, int], None, None]


@dataclass(frozen=True)
class AudioInfo:
    """The format and the length of a file's sound, as reading it would find them."""

    sample_rate: int
    num_channels: int
    num_samples: int

    @property
    def duration(self) -> float:
        return self.num_samples / self.sample_rate


def probe_audio(source: MediaFile) -> AudioInfo:
    """Measures a file, even one that is damaged in part."""
    with open_parts(source) as parts:
        return _measure_joined(parts)[0]


def estimate_audio(source: MediaFile, track: int, max_seconds: float) -> AudioInfo:
    """Measures a file roughly, without decoding it. The count stops soon after `max_seconds`."""
    rate, num_channels, seconds = 1, 1, 0.0
    with open_parts(source, track) as parts:
        for part in parts:
            if seconds > max_seconds:
                break
            # A later part's fault is reported when it is read.
            with suppress(*() if part is parts[0] else (av.FFmpegError, InputError)), part.open() as opened:
                if isinstance(opened, soundfile.SoundFile):
                    own = opened.samplerate, opened.channels, opened.frames / opened.samplerate
                else:
                    own = ffmpeg.estimate(opened, max_seconds - seconds)
                rate, num_channels, seconds = max(rate, own[0]), max(num_channels, own[1]), seconds + own[2]
    return AudioInfo(rate, num_channels, round(seconds * rate))


def read_audio(
    source: MediaFile, offset: float = 0.0, duration: float | None = None
) -> tuple[np.ndarray, int]:
    """float32 samples (channels, time) and their rate. They are fewer than asked if the file ends early."""
    with open_parts(source) as parts:
        blocks = list(_read(parts, offset, duration, on_damage=None))
    if not blocks:
        raise InputError(f"{source} has no sound after {offset:g} s. Check that the file is whole.")
    samples, rate = blocks[0]
    return (samples if len(blocks) == 1 else np.concatenate([block for block, _ in blocks], axis=1)), rate


def read_blocks(
    source: MediaFile,
    on_damage: OnDamage,
    *,
    offset: float = 0.0,
    duration: float | None = None,
    track: int = 0,
    channels: Sequence[int] | None = None,
    downmix: Downmix = model_blocks,
) -> Iterator[np.ndarray]:
    """A recording of any length, or a pipe, as mono float32 at 16 kHz: `downmix` of `channels`, or of all."""
    chosen = slice(None) if channels is None else list(channels)
    for file in [source] if isinstance(source, Path) or source.seekable() else piped_parts(source):
        with open_parts(file, track) as parts, closing(_read(parts, offset, duration, on_damage)) as blocks:
            if (first := next(blocks, None)) is None:
                raise _no_samples(name_of(file))
            num_channels, rate = len(first[0]), first[1]
            if channels is not None and max(channels) >= num_channels:
                raise InputError(
                    f"{name_of(file)} has {counted(num_channels, 'channel')}, so no channel {max(channels)}. "
                    "They count from 0."
                )
            yield from downmix((block[chosen] for block, _ in itertools.chain([first], blocks)), rate)


def why_cut_off(file: BinaryIO, decoded_seconds: float) -> str | None:
    """How a file falls short of what its header states, if it does. Decoders read it without complaint."""
    with open_parts(file) as parts:
        if len(parts) == 1:
            return _shortfall(parts[0], decoded_seconds)
        for number, part in enumerate(parts, start=1):
            try:
                why = _shortfall(part, probe_audio(part.file).duration)
            except InputError:
                why = "there is no sound that can be decoded"
            if why:
                return f"in part {number} of the {len(parts)} that were joined, {why}"
    return None


def _no_samples(name: str) -> InputError:
    return InputError(f"{name} has no samples. Record or export it again.", kind="empty_audio")


# Measuring


def _measure(part: FilePart) -> AudioInfo | None:
    # The length that FFmpeg reports is often an estimate, and sometimes missing, so its samples are counted.
    with part.open() as opened:
        if isinstance(opened, soundfile.SoundFile):
            return AudioInfo(opened.samplerate, opened.channels, opened.frames)
        if (count := ffmpeg.count_samples(opened)) is not None:
            return AudioInfo(*count)
    info = None
    with part.open() as opened:
        assert not isinstance(opened, soundfile.SoundFile)
        for position, samples, rate in ffmpeg.decode(opened, on_damage=lambda: None):
            info = AudioInfo(rate, len(samples), position + samples.shape[1])
    return info


def _measure_joined(parts: Sequence[FilePart]) -> tuple[AudioInfo, list[int]]:
    """The whole, at the highest rate and channel count of its parts, and the sample at which each ends."""
    infos: list[AudioInfo | None] = []
    for part in parts:
        try:
            infos.append(_measure(part))
        except (av.FFmpegError, InputError):
            if not infos:
                raise
            infos.append(None)  # It is reported when it is read.
    if not (found := [info for info in infos if info is not None]):
        raise _no_samples(parts[0].name)
    rate, num_channels = max(i.sample_rate for i in found), max(i.num_channels for i in found)
    ends = list(itertools.accumulate(round(info.duration * rate) if info else 0 for info in infos))
    return AudioInfo(rate, num_channels, ends[-1]), ends


def _shortfall(part: FilePart, decoded_seconds: float) -> str | None:
    # A recording of a stream may stop after any page, but not inside one.
    if ends_inside_ogg_page(part.file):
        return "it ends in the middle of an Ogg page"
    part.file.seek(0)
    with part.open() as opened:
        if not isinstance(opened, soundfile.SoundFile):
            stated = ffmpeg.stated_seconds(opened)
            # Tools that trim compressed audio can leave some frames too many in the count.
            least = 0.98 * stated - _SLACK_SECONDS
        elif opened.format == "NIST":
            # libsndfile ignores the length in a SPHERE header, and FFmpeg does not.
            with open_container(part.file) as container:
                stated = ffmpeg.stated_seconds(container.streams.audio[0])
            least = stated - 0.02
        elif (count := missing_bytes(opened)) > _SLACK_BYTES:
            return f"it has {count:,} bytes fewer than its header states"
        else:
            return None
    if decoded_seconds < least:
        return f"it should last {stated:.2f} s, and has {decoded_seconds:.2f} s"
    return None


# Reading


def _read(
    parts: Sequence[FilePart], offset: float, duration: float | None, on_damage: OnDamage | None
) -> _Blocks:
    """`duration` seconds from `offset`, across all the parts. Without `on_damage`, damage raises."""

    def read_part(part: FilePart, offset: float, duration: float | None, part_start: float) -> _Blocks:
        def report(message: str, seconds: float) -> None:
            assert on_damage is not None
            # Only the last part's early end is the end of the text.
            on_damage((message if part is parts[-1] else _DAMAGED).format(part_start + seconds))

        try:
            with part.open() as opened:
                if isinstance(opened, soundfile.SoundFile):
                    yield from _read_libsndfile(opened, offset, duration, report if on_damage else None)
                else:
                    yield from _read_ffmpeg(part, opened, offset, duration, report if on_damage else None)
        except (av.FFmpegError, soundfile.SoundFileError, InputError):
            if on_damage is None or part is parts[0]:
                raise
            report(_CUT_OFF, offset)

    if len(parts) == 1:
        yield from read_part(parts[0], offset, duration, 0.0)
        return
    whole, ends = _measure_joined(parts)
    rate = whole.sample_rate
    first = round(offset * rate)
    last = math.inf if duration is None else first + round(duration * rate)
    for part, start, end in zip(parts, [0, *ends], ends, strict=False):
        if start < last and (first < end or first <= start):
            skipped = max(first - start, 0)
            count = int(min(last, end)) - start - skipped
            blocks = read_part(part, skipped / rate, count / rate if last < end else None, start / rate)
            for samples in _convert(blocks, whole):
                yield samples[:, :count], rate
                count = max(count - samples.shape[1], 0)
            # A change of rate can round the other way.
            yield np.zeros((whole.num_channels, count), np.float32), rate


def _read_libsndfile(
    sound: soundfile.SoundFile, offset: float, duration: float | None, report: _Report | None
) -> _Blocks:
    rate = sound.samplerate
    position = start = min(round(offset * rate), sound.frames)
    end = sound.frames if duration is None else min(start + round(duration * rate), sound.frames)
    if start:  # A seek in FLAC decodes a frame, even to the start.
        sound.seek(start)
    if report is None:
        yield sound.read(end - start, "float32", always_2d=True).T, rate
        return
    block_size = round(_BLOCK_SECONDS * rate) + 1
    while position < end:
        try:
            block = sound.read(min(block_size, end - position), "float32", always_2d=True)
        except soundfile.SoundFileError:
            if position == start:
                raise
            break
        if not len(block):
            break
        yield block.T, rate
        position += len(block)
    if duration is None:
        is_short = missing_bytes(sound) > 1 or lacks_last_page(sound)
    else:
        is_short = position / rate < offset + duration - _ROW_SLACK_SECONDS
    if is_short or end - position > _SLACK_SECONDS * rate:
        report(_CUT_OFF, position / rate)


def _read_ffmpeg(
    part: FilePart, stream: av.AudioStream, offset: float, duration: float | None, report: _Report | None
) -> _Blocks:
    """The blocks that lie before `offset` are empty."""
    reached = 0.0
    damaged_at: list[float] = []

    def note_damage() -> None:
        damaged_at.append(reached)

    seek_to = offset if offset and part.can_seek(stream) else 0.0
    for position, samples, rate in ffmpeg.decode(stream, seek_to, note_damage if report else None):
        start = round(offset * rate) - position
        end = samples.shape[1] if duration is None else start + round(duration * rate)
        if end <= 0:
            break
        yield samples[:, max(start, 0) : end], rate
        reached = (position + samples.shape[1]) / rate
    if report is None:
        return
    if duration is None:
        is_short = reached < ffmpeg.stated_seconds(stream) - _SLACK_SECONDS
    else:
        is_short = reached < offset + duration - _ROW_SLACK_SECONDS
    if is_short or (damaged_at and damaged_at[0] > reached - _SLACK_SECONDS):
        report(_CUT_OFF, reached)
    elif damaged_at:
        report(_DAMAGED, damaged_at[0])


def _convert(blocks: _Blocks, whole: AudioInfo) -> Iterator[np.ndarray]:
    """One part's samples, at the rate and channel count of the whole."""
    resampler = None
    for samples, rate in blocks:
        samples = samples[np.arange(whole.num_channels) % len(samples)]
        if rate != whole.sample_rate:
            require_rate(rate)
            resampler = resampler or soxr.ResampleStream(rate, whole.sample_rate, whole.num_channels)
            samples = resampler.resample_chunk(np.ascontiguousarray(samples.T)).T
        yield samples
    if resampler is not None:
        yield resampler.resample_chunk(np.empty((0, whole.num_channels), np.float32), last=True).T
