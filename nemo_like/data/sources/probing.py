"""Measures audio files, and remembers the measurements outside the corpus, which may be read-only."""

import hashlib
import io
import os
import sqlite3
import threading
from functools import lru_cache
from typing import Any

from lhotse import AudioSource, Recording

from nemo_like.audio.io import AudioInfo, probe_audio
from nemo_like.data.cuts import file_of
from nemo_like.data.loading import open_audio, renamed
from nemo_like.errors import InputError, first_line
from nemo_like.files import cache_folder, stamp
from nemo_like.logging import notice

# The number is the format's version.
_CACHE_NAME = "durations-2.sqlite"
_SCHEMA = "CREATE TABLE IF NOT EXISTS audio (key BLOB PRIMARY KEY, rate, channels, samples) WITHOUT ROWID"
# Their headers state their length, and are read as quickly as the cache.
_QUICK_SUFFIXES = (".wav", ".flac")


class _Cache:
    """SQLite locks the file among processes. If anything fails, files are just measured again."""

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


_cache = _Cache()


def _measure(source: str) -> AudioInfo:
    with open_audio(source) as opened:
        return probe_audio(opened)


# Many rows can be segments of one recording.
@lru_cache(maxsize=4_096)
def _measure_once(source: str, version: object, is_cached: bool) -> AudioInfo:
    if not is_cached:
        return _measure(source)
    key = hashlib.blake2b(os.fsencode(f"{source} {version}"), digest_size=16).digest()
    if stored := _cache.run("SELECT rate, channels, samples FROM audio WHERE key = ?", key):
        return AudioInfo(*stored)
    info = _measure(source)
    values = (key, info.sample_rate, info.num_channels, info.num_samples)
    _cache.run("INSERT OR REPLACE INTO audio VALUES (?, ?, ?, ?)", *values)
    return info


def probe(source: str, *, has_duration: bool = False) -> AudioInfo:
    """`source` is an absolute path, or a member of the file there."""
    if (current := stamp(file_of(source))) is None:
        return _measure(source)  # It explains the failure.
    is_cached = not (has_duration and source.lower().endswith(_QUICK_SUFFIXES))
    return _measure_once(source, current, is_cached)


@lru_cache(maxsize=2)
def _measure_bytes(audio: bytes) -> tuple[str, AudioInfo]:
    """Audio in memory is known by its content."""
    try:
        return f"memory-{hashlib.blake2b(audio, digest_size=12).hexdigest()}", probe_audio(io.BytesIO(audio))
    except InputError as error:
        raise InputError(renamed(str(error), "its audio"), kind=error.kind) from None


def recording_of(audio: str | bytes, *, has_duration: bool = False) -> Recording:
    """Of a file, or of a file's bytes."""
    if isinstance(audio, str):
        kind, name, info = "file", os.path.normpath(audio), probe(audio, has_duration=has_duration)
    else:
        kind, (name, info) = "memory", _measure_bytes(audio)
    source = AudioSource(type=kind, channels=list(range(info.num_channels)), source=audio)
    return Recording(name, [source], info.sample_rate, info.num_samples, info.duration)
