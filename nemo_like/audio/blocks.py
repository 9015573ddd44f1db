"""Reads a recording of any length, or a pipe, in blocks as the models hear it. Damage is passed over."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import soundfile

from nemo_like.audio.containers import Part, Source, name_of, open_parts
from nemo_like.audio.joins import piped_parts
from nemo_like.audio.media import Pieces, decoded_pieces, joined_pieces
from nemo_like.audio.samples import model_blocks
from nemo_like.errors import InputError
from nemo_like.progress import counted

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
