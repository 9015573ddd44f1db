"""Opens media files: with libsndfile where it can, and otherwise with PyAV's bundled FFmpeg."""

import codecs
import io
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import av
import soundfile
from av.container import InputContainer

from nemo_like.audio import joins
from nemo_like.audio.ffmpeg import MAX_JUMP_SECONDS
from nemo_like.errors import InputError, first_line
from nemo_like.logging import counted, timed_file

_UNKNOWN_LENGTH = 2**62
_PLAYLISTS = (b"#EXTM3U", b"ffconcat", b"[playlist]")

# libsndfile's log holds 2,048 characters.
_FULL_LOG_CHARS = 2_000
# Programs that write to a pipe cannot know the size, and put about 2 or 4 GB.
_PLACEHOLDER_SIZES = (range(0x7F00_0000, 0x8000_1000), range(0xFFFF_0000, 0x1_0000_0000))

MediaFile = Path | BinaryIO


@dataclass(frozen=True)
class FilePart:
    """A media file that one decoder can read through: a whole one, or one of several joined end to end."""

    file: BinaryIO
    name: str
    track: int

    @contextmanager
    def open(self) -> Iterator[soundfile.SoundFile | av.AudioStream]:
        """Its audio track, from the start."""
        if self.track == 0 and self.file.seekable() and (sound := _with_libsndfile(self.file)) is not None:
            with sound:
                yield sound
            return
        with _with_ffmpeg(self.file) as container:
            if not (tracks := container.streams.audio):
                raise InputError(
                    f"{self.name} has no audio track. Give a file with sound.", kind="missing_audio"
                )
            if self.track >= len(tracks):
                raise InputError(
                    f"{self.name} has {counted(len(tracks), 'audio track')}, so no track {self.track}. "
                    "They count from 0."
                )
            yield tracks[self.track]

    def can_seek(self, stream: av.AudioStream) -> bool:
        """Broadcast streams are joined with no header between them, and then a time names several places."""
        if stream.container.format.name not in ("mpeg", "mpegts"):
            return True
        position = self.file.tell()
        has_new_clock = joins.cached_by_file(_has_new_clock, self.file)
        self.file.seek(position)
        return not has_new_clock


@contextmanager
def open_parts(source: MediaFile, track: int = 0) -> Iterator[list[FilePart]]:
    """Almost every file has one part. A decoder's error inside the block becomes an `InputError`."""
    with _open_file(source) as file:
        files = joins.parts_of(file) if file.seekable() else [file]
        yield [FilePart(part, name_of(source), track) for part in files]


@contextmanager
def open_container(source: MediaFile) -> Iterator[InputContainer]:
    """The file as FFmpeg sees it, with all its streams."""
    with _open_file(source) as file, _with_ffmpeg(file) as container:
        yield container


def name_of(source: MediaFile) -> str:
    """What a message calls it."""
    if isinstance(source, Path):
        return str(source)
    return "audio held in memory" if source.seekable() else "the piped audio"


@contextmanager
def _open_file(source: MediaFile) -> Iterator[BinaryIO]:
    """Also turns the errors of whatever reads the file into ours."""
    name = name_of(source)
    try:
        with ExitStack() as stack:
            file = stack.enter_context(source.open("rb")) if isinstance(source, Path) else source
            if file.seekable():
                file.seek(0)
                if not (head := file.read(16)):
                    raise InputError(f"{name} is empty. Record or copy it again.", kind="empty_audio")
                if head.removeprefix(codecs.BOM_UTF8).startswith(_PLAYLISTS):
                    raise InputError(
                        f"{name} is a playlist, which is not followed. Give the files that it names."
                    )
                file.seek(0)
            yield timed_file(file)
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Correct the path.", kind="missing_audio") from None
    except (av.FFmpegError, soundfile.SoundFileError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(
            f"{name} is damaged or is not audio ({cause}). Export it again, as WAV or FLAC for example.",
            kind="unreadable_audio",
        ) from None
    except OSError as error:
        raise InputError(
            f"{name} cannot be read ({error.strerror}). Check the path and its rights.",
            kind="unreadable_audio",
        ) from None


def _with_libsndfile(file: BinaryIO) -> soundfile.SoundFile | None:
    """None if libsndfile cannot read the file, or would read it wrongly. It is much the faster to open."""
    file.seek(0)
    head = file.read(3)
    # libsndfile guesses the length of an MP3 that has no length header, and stops reading at its guess.
    if head == b"ID3" or head[:1] == b"\xff":
        return None
    # It also stops where a WAV's header says, and closes up the jumps in an Ogg's times.
    if joins.outlasts_header(file) or (head == b"Ogg" and joins.cached_by_file(joins.ogg_skips_time, file)):
        return None
    file.seek(0)
    # Given a descriptor, which it closes, libsndfile reads without calling back into Python.
    raw = getattr(file, "raw", None)
    is_plain = os.name == "posix" and isinstance(raw, io.FileIO) and isinstance(raw.name, str)
    try:
        sound = soundfile.SoundFile(os.open(file.name, os.O_RDONLY) if is_plain else file)
    except (soundfile.SoundFileError, TypeError):
        return None
    # A file that was written to a pipe does not know its length.
    if 0 < sound.frames < _UNKNOWN_LENGTH and sound.seekable():
        return sound
    sound.close()
    return None


def _with_ffmpeg(file: BinaryIO) -> InputContainer:
    # With no protocol allowed, a playlist cannot make FFmpeg open other files or URLs.
    options = {"protocol_whitelist": "none"}
    if file.seekable():
        options |= {"ignore_length": "1"} if joins.outlasts_header(file) else {}
        file.seek(0, io.SEEK_SET)
    return av.open(file, "r", options=options, metadata_errors="ignore")


def _has_new_clock(file: BinaryIO) -> bool:
    """Whether the packets' times start again somewhere."""
    with _with_ffmpeg(file) as container:
        packets = container.demux(container.streams.audio[0])
        times = (packet.pts * packet.time_base for packet in packets if packet.pts is not None)
        return any(not 0 <= b - a < MAX_JUMP_SECONDS for a, b in itertools.pairwise(times))


# What libsndfile's log says of a cut-off file. It mends the header, and tells of that nowhere else.


def missing_bytes(sound: soundfile.SoundFile) -> int:
    """How many fewer bytes of samples a WAV, RF64, Wave64, AIFF or AU file has than its header states."""
    log = sound.extra_info
    # Long tags fill the log before it comes to the samples. The size of the whole file is at its top.
    chunks = "data|SSND|Data Size|Riff size|riff" + ("|RIFF|FORM" if len(log) > _FULL_LOG_CHARS else "")
    sizes = re.search(rf"^\s*(?:{chunks})\s*: (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    if sizes is None or any(int(sizes[1]) in placeholders for placeholders in _PLACEHOLDER_SIZES):
        return 0
    return max(int(sizes[1]) - int(sizes[2]), 0)


def lacks_last_page(sound: soundfile.SoundFile) -> bool:
    """Whether it is an Ogg that stops before the page that marks its end."""
    return "lacks an end-of-stream" in sound.extra_info


# Lining a video's sound up with its pictures


def video_stream(container: InputContainer) -> av.VideoStream | None:
    """The video, as opposed to an audio file's cover."""
    cover = av.stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover), None)


def start_time_of(container: InputContainer, video: av.VideoStream) -> float:
    """The presentation time that a player shows as 0:00. A codec's short run-up before it does not count."""
    first = (container.start_time or 0) / av.time_base
    picture = float((video.start_time or 0) * (video.time_base or 0))
    return picture if picture - first < 0.1 else first


def sound_delay(source: MediaFile, track: int) -> float:
    """How long after the start of a video its sound begins. It is 0 for other files."""
    with open_parts(source, track) as parts, parts[0].open() as opened:
        if isinstance(opened, soundfile.SoundFile):
            return 0.0
        container = opened.container
        assert isinstance(container, InputContainer)
        if (video := video_stream(container)) is None:
            return 0.0
        frame = next(container.decode(opened), None)
        return 0.0 if frame is None or frame.time is None else frame.time - start_time_of(container, video)
