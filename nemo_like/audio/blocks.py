"""Reads a recording of any length, or a pipe, in blocks as the models hear it. Damage is passed over."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import av
import numpy as np
import soundfile

from nemo_like.audio import packets
from nemo_like.audio.containers import Source, name_of, open_audio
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

_Pieces = Iterator[tuple[np.ndarray, int]]
OnDamage = Callable[[str], None]


def _cut_off(seconds: float) -> str:
    return f"the file is cut off at {seconds:.1f} s, so its text ends there. Copy it again if you can."


def _falls_short(reached: float, asked: float) -> bool:
    return reached < asked - _STRETCH_SHORTFALL_SECONDS


def _promises_more(sound: soundfile.SoundFile) -> bool:
    if (sizes := _PROMISED_BYTES.search(sound.extra_info)) is None:
        return "lacks an end-of-stream" in sound.extra_info
    return int(sizes[1]) > int(sizes[2]) + 1 and not any(int(sizes[1]) in s for s in _PLACEHOLDER_SIZES)


def _from_libsndfile(
    sound: soundfile.SoundFile, offset: float, duration: float | None, tell: OnDamage
) -> _Pieces:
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
        tell(_cut_off(position / rate))


def _stated_seconds(stream: av.AudioStream) -> float:
    """0 where the container only guesses, as it does from the bit rate of an MP3 with no length header."""
    kind = stream.container.format.name.split(",")[0]
    if kind in ("mov", "flac") or (kind == "mp3" and stream.start_time):
        return float((stream.duration or 0) * (stream.time_base or 0))
    if ends := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        start = float((stream.start_time or 0) * (stream.time_base or 0))
        return 3600 * int(ends[1]) + 60 * int(ends[2]) + float(ends[3]) - start
    return 0.0


def _from_ffmpeg(stream: av.AudioStream, offset: float, duration: float | None, tell: OnDamage) -> _Pieces:
    reached = 0.0
    damaged: list[float] = []

    def note_damage() -> None:
        damaged.append(reached)

    for position, samples, rate in packets.decode(stream, offset, note_damage):
        start = round(offset * rate) - position
        end = samples.shape[1] if duration is None else start + round(duration * rate)
        if end <= 0:
            break
        yield samples[:, max(start, 0) : end], rate
        reached = (position + samples.shape[1]) / rate
    if duration is None:
        is_short = reached < _stated_seconds(stream) - _SHORTFALL_SECONDS
    else:
        is_short = _falls_short(reached, offset + duration)
    if is_short or (damaged and damaged[0] > reached - _SHORTFALL_SECONDS):
        tell(_cut_off(reached))
    elif damaged:
        tell(
            f"the file is damaged at {damaged[0]:.1f} s, and words may be missing. Copy it again if you can."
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
    """Mono float32 at 16 kHz: the average of `channels`, or of all."""
    with open_audio(source, track) as opened:
        if isinstance(opened, soundfile.SoundFile):
            pieces = _from_libsndfile(opened, offset, duration, on_damage)
        else:
            pieces = _from_ffmpeg(opened, offset, duration, on_damage)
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
