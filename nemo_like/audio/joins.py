"""Finds sound that decoders would miss without a word: in files joined end to end, or behind a false header.

`cat` and recorders of streams leave such files. This is the one place that reads media headers by hand, since
neither libsndfile nor FFmpeg reports where a second file begins, or that samples go on past a WAV's end. An
Ogg states no size, so it is searched. Any other file is searched only if its header does not account for its
size.
"""

import io
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from nemo_like.errors import InputError
from nemo_like.logging import timed

_SIZE_BYTES, _HEAD_BYTES, _SEARCH_BYTES = 28, 128, 1 << 20
# No part is shorter, and no signature longer.
_MIN_PART_BYTES = 64
# Less than this after a WAV's samples is a writer's sloppy padding or tag.
_MIN_APPENDED_BYTES = 4096
_MAX_CHUNKS, _MAX_PARTS = 256, 20_000
# Writers that cannot seek back put a huge size in the header.
_UNKNOWN_SIZE = 0x7F000000
_CHUNK_NAME = re.compile(rb"[A-Za-z_][\w ]{3}")
_WAV = re.compile(rb"R(?:IFF|IFX|F64)....WAVE", re.DOTALL)
_AIFF = re.compile(rb"FORM....AIF[FC]", re.DOTALL)
_FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_OGG = re.compile(rb"OggS\0\x02\0{8}")
_MATROSKA = re.compile(rb"\x1a\x45\xdf\xa3.{1,40}\x42\x82.{1,8}(?:webm|matroska)", re.DOTALL)
_OGG_HEADER_BYTES, _OPUS_RATE = 27, 48_000
_MAX_OGG_PAGE_BYTES = _OGG_HEADER_BYTES + 255 + 255 * 255
# The samples in a frame, for each of the 32 configurations of an Opus packet (RFC 6716, section 3.1).
_OPUS_FRAMES = [480, 960, 1920, 2880] * 3 + [480, 960] * 2 + [120, 240, 480, 960] * 4

_Answer = TypeVar("_Answer")


class FileSlice(io.RawIOBase):
    """Presents a range of a file's bytes as a file of its own, without copying them."""

    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._position = file, offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, position + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        with timed("read"):
            content = self._file.read(min(len(buffer), max(0, self._size - self._position)))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


@lru_cache(maxsize=1_024)
def _answer_for(question: Callable[[BinaryIO], object], path: str, *identity: int) -> object:
    with Path(path).open("rb") as file:
        return question(file)


def cached_by_file(question: Callable[[BinaryIO], _Answer], file: BinaryIO) -> _Answer:
    """`question(file)`. Many rows can be segments of one long file, which is then read through only once."""
    if isinstance(path := getattr(file, "name", None), str) and isinstance(
        getattr(file, "raw", None), io.FileIO
    ):
        status = os.fstat(file.fileno())
        if status.st_size > _SEARCH_BYTES and Path(path).is_file():
            identity = (status.st_ino, status.st_size, status.st_ctime_ns)
            return cast(_Answer, _answer_for(question, path, *identity))
    return question(file)


def _read_at(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)


# Joined files


def parts_of(file: BinaryIO) -> list[BinaryIO]:
    """The files that were joined to make this one. An ordinary file is its only part."""
    if len(starts := _part_starts(file)) == 1:
        return [file]
    if len(starts) > _MAX_PARTS:
        raise InputError(
            f"the audio is over {_MAX_PARTS:,} files joined end to end. Export it again as one.",
            "unreadable_audio",
        )
    spans = itertools.pairwise([*starts, file.seek(0, io.SEEK_END)])
    return [io.BufferedReader(FileSlice(file, start, end - start)) for start, end in spans]


def _part_starts(file: BinaryIO) -> list[int]:
    head, size = _read_at(file, 0, _HEAD_BYTES), file.seek(0, io.SEEK_END)
    if head[4:8] == b"ftyp":
        return cached_by_file(_mp4_starts, file)
    if (stated := _stated_size(head)) is not None:
        is_one = abs(size - stated) < _MIN_PART_BYTES
    elif _FLAC.match(head):
        is_one = _is_one_flac(file, head, size)
    elif _MATROSKA.match(head):
        is_one = _is_one_matroska(head, size)
    else:
        is_one = not _OGG.match(head)
    return [0] if is_one else cached_by_file(_searched_starts, file)


def _stated_size(head: bytes) -> int | None:
    """The size of the WAV or AIFF file that starts with these bytes. None for any other kind."""
    if not (_WAV.match(head) or _AIFF.match(head)):
        return None
    field = head[20:28] if head.startswith(b"RF64") else head[4:8]
    return 8 + int.from_bytes(field, "big" if head.startswith((b"RIFX", b"FORM")) else "little")


def _is_one_flac(file: BinaryIO, head: bytes, size: int) -> bool:
    """Whether it ends in the frame that its header foretells, and is no larger than those frames can be."""
    block, largest = int.from_bytes(head[10:12]), int.from_bytes(head[15:18])
    num_frames = math.ceil(int.from_bytes(head[21:26]) % 2**36 / max(block, 1))
    position, is_last = 4, False
    while not is_last and len(metadata := _read_at(file, position, 4)) == 4:
        position, is_last = position + 4 + int.from_bytes(metadata[1:]), metadata[0] >= 0x80
    if not 0 < num_frames <= 0x110000 or size - position > num_frames * largest:
        return False
    # A frame's number is coded as a character is in UTF-8.
    number = chr(num_frames - 1).encode("utf-8", "surrogatepass")
    tail = _read_at(file, max(size - largest, 0), largest)
    return any(tail.startswith(number, sync.end() + 2) for sync in re.finditer(rb"\xff\xf8", tail))


def _is_one_matroska(head: bytes, size: int) -> bool:
    """Whether its first segment reaches its end. The first byte of a size says how many bytes it has."""
    if not 0 < (start := head.find(b"\x18\x53\x80\x67") + 4) < len(head):
        return False
    width = 9 - head[start].bit_length()
    return start + width + int.from_bytes(head[start : start + width]) % 2 ** (7 * width) == size


def _mp4_starts(file: BinaryIO) -> list[int]:
    starts, position, size = [], 0, file.seek(0, io.SEEK_END)
    while position < size:
        box = _read_at(file, position, 16)
        starts += [position] if box[4:8] == b"ftyp" else []
        length = int.from_bytes(box[8:16] if box[:4] == b"\0\0\0\1" else box[:4])
        position += length if length >= 8 else size
    return starts


def _ogg_page(file: BinaryIO, position: int) -> tuple[bytes, bytes, bytes] | None:
    """Its header, the sizes of its segments, and its body, if it is whole."""
    header = _read_at(file, position, _OGG_HEADER_BYTES)
    if len(header) < _OGG_HEADER_BYTES or not header.startswith(b"OggS"):
        return None
    sizes = file.read(header[-1])
    body = file.read(sum(sizes))
    return (header, sizes, body) if len(body) == sum(sizes) else None


def ends_inside_ogg_page(file: BinaryIO) -> bool:
    """FFmpeg does not say, and libsndfile's log may be full of tags before it does."""
    if _read_at(file, 0, 4) != b"OggS":
        return False
    start = max(0, file.seek(0, os.SEEK_END) - _MAX_OGG_PAGE_BYTES)
    last = _read_at(file, start, _MAX_OGG_PAGE_BYTES).rfind(b"OggS\0")
    return last >= 0 and _ogg_page(file, start + last) is None


def _searched_starts(file: BinaryIO) -> list[int]:
    head, size = _read_at(file, 0, _HEAD_BYTES), file.seek(0, io.SEEK_END)
    signature = next(kind for kind in (_WAV, _AIFF, _FLAC, _OGG, _MATROSKA) if kind.match(head))
    starts = {
        position + found.start()
        for position in range(0, size, _SEARCH_BYTES)
        for found in signature.finditer(_read_at(file, position, _SEARCH_BYTES + _MIN_PART_BYTES))
    }
    if signature is _OGG:
        # The first pages of streams that play together, such as a video's, follow one another.
        starts -= {start + sum(map(len, _ogg_page(file, start) or ())) for start in starts}
    return sorted(starts | {0})


# Joined files in a pipe


class _Piped(io.RawIOBase):
    """The next bytes of a pipe, of which `head` was read already."""

    def __init__(self, pipe: BinaryIO, head: bytes, size: float) -> None:
        self._pipe, self._head, self._num_left = pipe, head, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = int(min(len(buffer), self._num_left))
        content, self._head = self._head[:count] or self._pipe.read(count), self._head[count:]
        buffer[: len(content)] = content
        self._num_left -= len(content)
        return len(content)


def piped_parts(pipe: BinaryIO) -> Iterator[BinaryIO]:
    """The WAV or AIFF files in a pipe, each to be read before the next. FFmpeg follows other chains."""
    head = pipe.read(_SIZE_BYTES)
    while True:
        size = _stated_size(head) or 0
        part = _Piped(pipe, head, size if _MIN_PART_BYTES < size < _UNKNOWN_SIZE else math.inf)
        yield cast(BinaryIO, part)
        while part.read(_SEARCH_BYTES):
            pass
        # A part of odd size may be followed by a byte of padding.
        if _stated_size(head := pipe.read(_SIZE_BYTES + 1).removeprefix(b"\0")) is None:
            return


# Single files that libsndfile would read wrongly


def outlasts_header(file: BinaryIO) -> bool:
    """Whether a WAV's samples go on past their stated size, as when a recorder died or more were appended."""
    head, size = _read_at(file, 0, 12), file.seek(0, io.SEEK_END)
    if not (head.startswith(b"RIFF") and _WAV.match(head)):
        return False
    position, name = 12, b""
    for _ in range(_MAX_CHUNKS):
        if name == b"data" or size - position < _MIN_APPENDED_BYTES:
            break
        chunk = _read_at(file, position, 8)
        name, length = chunk[:4], int.from_bytes(chunk[4:], "little")
        position += 8 + length + length % 2
    if name != b"data" or size - position < _MIN_APPENDED_BYTES:
        return False
    # Some writers leave out the byte that pads a chunk to an even size.
    return not any(
        chunk.startswith(b"ID3")
        or (_CHUNK_NAME.match(chunk) and int.from_bytes(chunk[4:], "little") <= size - position)
        for chunk in (_read_at(file, position - pad, 8) for pad in {0, length % 2})
    )


def _opus_samples(packet: bytes) -> int:
    num_frames = (1, 2, 2, packet[-1] % 64)[packet[0] % 4]
    return num_frames * _OPUS_FRAMES[packet[0] >> 3]


def ogg_skips_time(file: BinaryIO) -> bool:
    """Whether some page of Opus or Vorbis moves the clock on further than its packets can last.

    FFmpeg's packet times tell this too, but to open it would add a tenth to the reading of every short clip.
    """
    if (page := _ogg_page(file, 0)) is None:
        return False
    is_opus, setup = page[2].startswith(b"OpusHead"), page[2]
    if not is_opus and not (setup.startswith(b"\x01vorbis") and len(setup) > 28):
        return False
    position, reached, most, is_new = 0, 0, 0, True
    while (page := _ogg_page(file, position)) is not None:
        (header, sizes, body), start = page, 0
        for size in sizes:
            if is_new and size:
                most += _opus_samples(body[start : start + 2]) if is_opus else 2 ** (setup[28] >> 4) // 2
            start, is_new = start + size, size < 255
        granule = int.from_bytes(header[6:14], "little", signed=True)
        # A recording of a stream starts at any time. The allowance is for a packet that spans two pages.
        if reached > 0 and granule - reached > most + _OPUS_RATE // 8:
            return True
        if granule >= 0:
            reached, most = granule, 0
        position += sum(map(len, page))
    return False
