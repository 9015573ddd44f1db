"""Measures and loads the audio of Lhotse's cuts, through our own audio reader.

Measurements are remembered in the cache, and not beside the corpus, which may be read-only.
"""

import hashlib
import io
import os
import re
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from lhotse import AudioSource, Recording
from lhotse.audio import backend
from lhotse.cut import Cut, MonoCut
from lhotse.cut.data import DataCut

from nemo_like.audio.io import AudioInfo, probe_audio, read_audio
from nemo_like.audio.joins import FileSlice
from nemo_like.audio.samples import to_model_audio
from nemo_like.data.codec_rows import is_token_audio, read_token_audio
from nemo_like.data.cuts import audio_sources, file_of, split_source
from nemo_like.errors import InputError, first_line
from nemo_like.files import cache_folder, stamp
from nemo_like.logging import is_profiling, notice
from nemo_like.parallel import on_cores

NO_RECORDING = "the cut has no recording. Stored features cannot be used, so attach its audio."
# Long recordings are read in blocks, so that only their 16 kHz mono form is ever whole in memory.
_BLOCK_SECONDS = 300
# Shorter clips, and the formats that PyAV decodes, spend their time in Python, where threads only queue.
_SECONDS_FOR_A_THREAD, _SUFFIXES_FOR_A_THREAD = 2.0, (".flac", ".ogg", ".opus", ".wav")
# The number is the format's version.
_CACHE_NAME = "durations-2.sqlite"
_SCHEMA = "CREATE TABLE IF NOT EXISTS audio (key BLOB PRIMARY KEY, rate, channels, samples) WITHOUT ROWID"
# Their headers state their length, and are read as quickly as the cache.
_QUICK_SUFFIXES = (".wav", ".flac")


def load_audio(cut: Cut) -> np.ndarray:
    """The cut's samples as models take them: mono float32 at 16 kHz. Any failure is an InputError."""
    require_audio(cut)
    return to_model_audio(audio_blocks(cut), cut.sampling_rate)


def load_channels(cut: Cut) -> np.ndarray:
    """The cut's float32 samples (channels, samples), at its own rate."""
    return np.concatenate(list(audio_blocks(cut)), axis=1)


def load_each(cuts: Sequence[Cut]) -> list[np.ndarray | InputError]:
    """Each cut's samples, or why it did not load.

    Long clips of plain files are decoded side by side, unless their stages are being timed.
    """
    is_long = sum(cut.duration for cut in cuts) >= _SECONDS_FOR_A_THREAD * len(cuts)
    if is_long and not is_profiling() and all(map(_suits_a_thread, cuts)):
        return on_cores(_audio_or_error, cuts)
    return [_audio_or_error(cut) for cut in cuts]


def _audio_or_error(cut: Cut) -> np.ndarray | InputError:
    try:
        return load_audio(cut)
    except InputError as error:
        return error


def _suits_a_thread(cut: Cut) -> bool:
    return _is_plain(cut) and str(cut.recording.sources[0].source).lower().endswith(_SUFFIXES_FOR_A_THREAD)


def audio_blocks(cut: Cut) -> Iterator[np.ndarray]:
    """Consecutive float32 blocks (channels, samples) at the cut's own rate. Any failure is an InputError."""
    require_audio(cut)
    # Set here rather than on import, so that it also holds in workers.
    if not isinstance(backend.CURRENT_AUDIO_BACKEND, NemoLikeBackend):
        backend.set_current_audio_backend(NemoLikeBackend())
    try:
        yield from _read_blocks(cut)
    except MemoryError:
        raise
    except Exception as error:
        raise _explained(error) from error


def require_audio(cut: Cut) -> None:
    if not cut.has_recording:
        raise InputError(NO_RECORDING, kind="missing_audio")
    for source in audio_sources(cut):
        refuse_unless_stored(source.type)


def refuse_unless_stored(kind: object) -> None:
    """Lhotse runs a `command` source in a shell, and also a `url` source that starts with `pipe:`."""
    if kind in ("command", "url"):
        raise InputError(
            f"its audio comes from a {kind}, and nemo_like neither runs nor fetches what data names. "
            "Save the audio to a file and point the cut at that.",
            kind="command" if kind == "command" else None,
        )


def _read_blocks(cut: Cut) -> Iterator[np.ndarray]:
    if not isinstance(cut, DataCut) or cut.duration <= _BLOCK_SECONDS:
        yield _read_whole(cut)
        return
    count = int(cut.duration // _BLOCK_SECONDS)
    for index in range(count):
        start = index * _BLOCK_SECONDS
        duration = _BLOCK_SECONDS if index < count - 1 else cut.duration - start
        yield cut.recording.load_audio(cut.channel, cut.start + start, duration)


def _read_whole(cut: Cut) -> np.ndarray:
    if _is_plain(cut):
        samples, rate = NemoLikeBackend().read_audio(cut.recording.sources[0].source, cut.start, cut.duration)
        # Lhotse mends or refuses any other length.
        if (*samples.shape, rate) == (1, cut.num_samples, cut.sampling_rate):
            return samples
    return cut.load_audio()


def _is_plain(cut: Cut) -> bool:
    """The usual cut is a stretch of one mono file, for which Lhotse's layers only add time."""
    if type(cut) is not MonoCut or not cut.has_recording or cut.recording.transforms:
        return False
    kinds = [(source.type, source.channels, source.has_video) for source in cut.recording.sources]
    return kinds == [("file", [cut.channel], False)] and cut.recording.channel_ids == [cut.channel]


def _explained(error: BaseException) -> InputError:
    # Lhotse raises each error again at every level, with the whole cut appended to its message.
    while "[extra info]" in str(error) and error.__context__ is not None:
        error = error.__context__
    if isinstance(error, InputError):
        return InputError(error, error.kind)
    if isinstance(error, ImportError | OSError) and ("torchaudio" in str(error) or "libc10" in str(error)):
        return InputError(
            f"Lhotse needs torchaudio for this cut, and it does not load ({first_line(error)}). "
            "Install the build that matches your torch, or run `pip uninstall torchaudio`."
        )
    return InputError(
        f"its audio did not load ({first_line(error).split(' (offset')[0]}). "
        "Check that the file is whole, and that the row's duration, rate and channels are true."
    )


class NemoLikeBackend(backend.LibsndfileBackend):
    """Has Lhotse read audio with our reader. Its own backends call a system ffmpeg for m4a and video."""

    def is_applicable(self, path_or_fd: Any) -> bool:
        return True

    def read_audio(
        self,
        path_or_fd: Any,
        offset: float = 0.0,
        duration: float | None = None,
        force_opus_sampling_rate: int | None = None,
    ) -> tuple[np.ndarray, int]:
        with _opened(path_or_fd) as source:
            if isinstance(source, io.BytesIO | io.BufferedReader) and is_token_audio(source):
                return read_token_audio(source, offset, duration)
            return read_audio(source, offset, duration)

    def info(self, path_or_fd: Any, force_opus_sampling_rate: int | None = None) -> Any:
        with _opened(path_or_fd) as source:
            info = probe_audio(source)
        return backend.LibsndfileCompatibleAudioInfo(
            info.num_channels, info.num_samples, info.sample_rate, info.duration
        )


def _opened(path_or_file: Any) -> AbstractContextManager[Any]:
    return open_audio(path_or_file) if isinstance(path_or_file, str) else nullcontext(path_or_file)


@contextmanager
def open_audio(source: str) -> Iterator[Path | BinaryIO]:
    """What the audio reader takes for a source: a plain file's path, or a member as an open file."""
    path, span = split_source(source)
    if span is None:
        yield path
        return
    try:
        file = io.FileIO(path)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Correct the path.", kind="missing_audio") from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}). Check its rights.", kind="unreadable_audio"
        ) from None
    with file, io.BufferedReader(FileSlice(file, *span)) as member:
        if file.seek(0, io.SEEK_END) < sum(span):
            raise InputError(
                f"the shard {path} is cut off before this audio ends. Copy it again.", kind="cut_off_audio"
            )
        try:
            yield member
        except InputError as error:
            raise InputError(_renamed(str(error), f"its audio in {path}"), error.kind) from None


def _renamed(message: str, name: str) -> str:
    """Puts `name` in the audio reader's message, which has none for an open file."""
    return re.sub(r"^(audio held in memory|<_io\.[^<>]*>)", lambda _: name, message)


def recording_of(audio: str | bytes, *, has_duration: bool = False) -> Recording:
    """A Lhotse recording of a file, or of a file's bytes."""
    if isinstance(audio, str):
        kind, name, info = "file", os.path.normpath(audio), probe_source(audio, has_duration=has_duration)
    else:
        kind, (name, info) = "memory", _measure_bytes(audio)
    source = AudioSource(type=kind, channels=list(range(info.num_channels)), source=audio)
    return Recording(name, [source], info.sample_rate, info.num_samples, info.duration)


def probe_source(source: str, *, has_duration: bool = False) -> AudioInfo:
    """The rate, channels and length of the audio at an absolute path, or of a member of the file there.

    `has_duration` says that the row states its own, so a quick header is not worth caching.
    """
    if (current := stamp(file_of(source))) is None:
        return _measure(source)  # It explains the failure.
    is_cached = not (has_duration and source.lower().endswith(_QUICK_SUFFIXES))
    return _measure_once(source, current, is_cached)


def _measure(source: str) -> AudioInfo:
    with open_audio(source) as opened:
        return probe_audio(opened)


# Many rows can be segments of one recording.
@lru_cache(maxsize=4_096)
def _measure_once(source: str, version: object, is_cached: bool) -> AudioInfo:
    if not is_cached:
        return _measure(source)
    key = hashlib.blake2b(os.fsencode(f"{source} {version}"), digest_size=16).digest()
    if stored := _durations.run("SELECT rate, channels, samples FROM audio WHERE key = ?", key):
        return AudioInfo(*stored)
    info = _measure(source)
    values = (key, info.sample_rate, info.num_channels, info.num_samples)
    _durations.run("INSERT OR REPLACE INTO audio VALUES (?, ?, ?, ?)", *values)
    return info


@lru_cache(maxsize=2)
def _measure_bytes(audio: bytes) -> tuple[str, AudioInfo]:
    """Audio in memory is known by its content."""
    try:
        return f"memory-{hashlib.blake2b(audio, digest_size=12).hexdigest()}", probe_audio(io.BytesIO(audio))
    except InputError as error:
        raise InputError(_renamed(str(error), "its audio"), kind=error.kind) from None


class _DurationCache:
    """The lengths of audio files, in SQLite, which locks among processes. If it fails, nothing is kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._folder, self._is_broken = "", False
        if hasattr(os, "register_at_fork"):  # A connection must not cross a fork.
            release = self._lock.release
            os.register_at_fork(before=self._before_fork, after_in_parent=release, after_in_child=release)

    def _before_fork(self) -> None:
        self._lock.acquire()
        self._close()

    def _close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            cache_folder().mkdir(parents=True, exist_ok=True)
            path = cache_folder() / _CACHE_NAME
            connection = sqlite3.connect(path, timeout=2, isolation_level=None, check_same_thread=False)
            # Not the write-ahead log, which does not work on network file systems.
            connection.executescript(f"PRAGMA synchronous=OFF; PRAGMA journal_mode=PERSIST; {_SCHEMA}")
            self._connection = connection
        return self._connection

    def run(self, statement: str, *values: Any) -> Any:
        with self._lock:
            if (folder := str(cache_folder())) != self._folder:
                self._close()
                self._folder, self._is_broken = folder, False
            try:
                return None if self._is_broken else self._connect().execute(statement, values).fetchone()
            except (sqlite3.Error, OSError) as error:
                if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY:
                    self._is_broken = True
                    notice(
                        f"Durations are not cached, as {folder}/{_CACHE_NAME} cannot be used "
                        f"({first_line(error)}). Delete it, or set NEMO_LIKE_CACHE to a writable folder."
                    )
                return None


_durations = _DurationCache()
