"""Opens media files: with libsndfile where it can, and otherwise with PyAV's bundled FFmpeg."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import av
import soundfile
from av.container import InputContainer

from nemo_like.errors import InputError, first_line
from nemo_like.progress import counted
from nemo_like.stopwatch import timed_file

_UNKNOWN_LENGTH = 2**62
_PLAYLISTS = (b"#EXTM3U", b"ffconcat", b"[playlist]")

Source = Path | BinaryIO


def name_of(source: Source) -> str:
    if isinstance(source, Path):
        return str(source)
    return "audio held in memory" if source.seekable() else "the piped audio"


@contextmanager
def _opened(source: Source) -> Iterator[BinaryIO]:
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
    head = file.read(3)
    file.seek(0)
    # libsndfile guesses the length of an MP3 that has no length header, and stops reading at its guess.
    if head == b"ID3" or head[:1] == b"\xff":
        return None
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
    if file.seekable():
        file.seek(0, io.SEEK_SET)
    # With no protocol allowed, a playlist cannot make FFmpeg open other files or URLs.
    return av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore")


@contextmanager
def open_container(source: Source) -> Iterator[InputContainer]:
    with _opened(source) as file, _with_ffmpeg(file) as container:
        yield container


@contextmanager
def open_audio(source: Source, track: int = 0) -> Iterator[soundfile.SoundFile | av.AudioStream]:
    with _opened(source) as file:
        if track == 0 and file.seekable() and (sound := _with_libsndfile(file)) is not None:
            with sound:
                yield sound
            return
        with _with_ffmpeg(file) as container:
            if not (tracks := container.streams.audio):
                raise InputError(
                    f"{name_of(source)} has no audio track. Give a file with sound.", kind="missing_audio"
                )
            if track >= len(tracks):
                raise InputError(
                    f"{name_of(source)} has {counted(len(tracks), 'audio track')}, so no track {track}. "
                    "They count from 0."
                )
            yield tracks[track]


def pictures_of(container: InputContainer) -> av.VideoStream | None:
    """The video, as opposed to an audio file's cover."""
    cover = av.stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover), None)


def origin_of(container: InputContainer, video: av.VideoStream) -> float:
    """The presentation time that a player shows as 0:00. A codec's short run-up before it does not count."""
    first = (container.start_time or 0) / av.time_base
    picture = float((video.start_time or 0) * (video.time_base or 0))
    return picture if picture - first < 0.1 else first


def sound_delay(source: Source, track: int) -> float:
    """How long after the start of a video its sound begins. It is 0 for other files."""
    with open_audio(source, track) as opened:
        if isinstance(opened, soundfile.SoundFile):
            return 0.0
        container = opened.container
        assert isinstance(container, InputContainer)
        if (video := pictures_of(container)) is None:
            return 0.0
        frame = next(container.decode(opened), None)
        return 0.0 if frame is None or frame.time is None else frame.time - origin_of(container, video)
