"""Tells a file that was cut off by what its header promises. Decoders read such a file without a word."""

import io
import re
from typing import BinaryIO

import av

from nemo_like.audio.io import probe_audio
from nemo_like.audio.joins import parts_of
from nemo_like.errors import InputError

# Writers that cannot seek back put a huge size in the header.
_UNKNOWN_SIZE = 0x7F000000
# Some writers count a header or padding wrongly.
_SLACK_BYTES = 512
_MAX_CHUNKS = 256
_MAX_OGG_PAGE = 27 + 255 + 255 * 255


def _chunked(file: BinaryIO, head: bytes) -> int | None:
    """Where the samples of a WAV or AIFF file should end."""
    position, long_size = 12, None
    for _ in range(_MAX_CHUNKS):
        file.seek(position)
        if len(chunk := file.read(24)) < 8:
            break
        size = int.from_bytes(chunk[4:8], "big" if head[:4] in (b"RIFX", b"FORM") else "little")
        if chunk[:4] == b"ds64":
            long_size = int.from_bytes(chunk[16:24], "little")
        if chunk[:4] in (b"data", b"SSND"):
            return position + 8 + (long_size or (size if size < _UNKNOWN_SIZE else 0))
        position += 8 + size + size % 2
    return None


def _sphere(head: bytes) -> int | None:
    fields = dict(re.findall(rb"(sample_count|sample_n_bytes|channel_count) -i (\d{1,12})", head))
    if len(fields) < 3 or b"shorten" in head:
        return None
    return 1024 + int(fields[b"sample_count"]) * int(fields[b"sample_n_bytes"]) * int(
        fields[b"channel_count"]
    )


def _ogg(file: BinaryIO, size: int) -> int | None:
    """Where the last page should end."""
    start = file.seek(max(0, size - _MAX_OGG_PAGE))
    tail = file.read()
    if (page := tail.rfind(b"OggS\0")) < 0:
        return None
    count = tail[page + 26] if page + 26 < len(tail) else 0
    return start + page + 27 + count + sum(tail[page + 27 : page + 27 + count])


def _mp3(file: BinaryIO, head: bytes) -> int | None:
    """The size that its Xing header states, if it has one."""
    tag = 10 + sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1])) if head[:3] == b"ID3" else 0
    file.seek(tag)
    stated = re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", file.read(64), re.DOTALL)
    # Tools that trim an MP3 can leave a few frames more in the count.
    return None if stated is None else tag + int(0.97 * int.from_bytes(stated[1]))


def _stated_seconds(file: BinaryIO) -> float | None:
    file.seek(0)
    try:
        with av.open(
            file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore"
        ) as container:
            stream = container.streams.audio[0]
            if stream.duration and stream.time_base:
                return float(stream.duration * stream.time_base)
            # A video's sound may end before its picture does.
            return (
                container.duration / av.time_base
                if container.duration and len(container.streams) == 1
                else None
            )
    except (av.FFmpegError, IndexError):
        return None


def _why_cut_off(file: BinaryIO, decoded_seconds: float) -> str | None:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head, slack = file.read(1024), _SLACK_BYTES
    if head[:4] in (b"RIFF", b"RIFX", b"RF64", b"FORM") and head[8:12] != b"AVI ":
        expected = _chunked(file, head)
    elif head.startswith(b"NIST_1A"):
        expected = _sphere(head)
    elif head.startswith(b"OggS"):
        expected, slack = _ogg(file, size), 0
    elif head.startswith((b"ID3", b"\xff")):
        expected = _mp3(file, head)
    elif head[4:8] == b"ftyp" or head.startswith(b"\x1a\x45\xdf\xa3"):
        stated = _stated_seconds(file) or 0.0
        is_short = decoded_seconds < 0.98 * stated - 0.3
        return f"it should last {stated:.2f} s, and has {decoded_seconds:.2f} s" if is_short else None
    else:
        return None  # A FLAC file that was cut off fails as it is decoded.
    if expected is None or expected <= size + slack:
        return None
    return f"it should have at least {expected:,} bytes, and has {size:,}"


def why_cut_off(file: BinaryIO, decoded_seconds: float) -> str | None:
    if len(parts := parts_of(file)) == 1:
        return _why_cut_off(file, decoded_seconds)
    for number, part in enumerate(parts, start=1):
        try:
            seconds = probe_audio(part).duration
        except InputError:
            seconds = 0.0
        if why := _why_cut_off(part, seconds):
            return f"in part {number} of the {len(parts)} that were joined, {why}"
    return None
