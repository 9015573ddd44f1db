"""Keeps two runs out of one folder, on mounts that have neither locks nor links."""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from nemo_like.errors import InputError
from nemo_like.files import writing
from nemo_like.logging import notice

LOCK_FILE = ".lock"
_BEAT_SECONDS = 3.0
# A holder on another host cannot be looked up, so it is taken for dead if it misses these many beats.
_NUM_MISSED_BEATS = 10
_NUM_TRIES = 5
# Far more than clocks differ by.
_CLEARLY_OLD_SECONDS = 600


def _place(folder: Path) -> list[str]:
    """Where a process id means the same. Containers can share a host's name."""
    namespace = Path("/proc/self/ns/pid")
    return [
        socket.gethostname(),
        str(namespace.readlink()) if namespace.exists() else "",
        str(folder.resolve()),
    ]


def _is_running(holder: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(holder["pid"])
        # Ids are used again, so the start must agree too.
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - holder["started"]) < 2
    except psutil.NoSuchProcess:
        return False


class RunLock:
    """A file that names its holder, who keeps rewriting it. The holder checks it before each write."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / LOCK_FILE
        self._holder = {
            "token": uuid.uuid4().hex,
            "place": _place(folder),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
        }
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._writing = threading.Lock()

    def _read(self) -> dict[str, Any]:
        """Empty for a file that is missing, or was caught half written."""
        try:
            holder = json.loads(self._path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        return holder if isinstance(holder, dict) and holder.keys() >= self._holder.keys() else {}

    def _write(self, mode: str) -> None:
        with self._writing, self._path.open(mode) as file:
            file.write(json.dumps(self._holder | {"beat": f"{time.time():018.3f}"}))
            file.truncate()

    def _is_alive(self, holder: dict[str, Any]) -> bool:
        if holder.get("place") == self._holder["place"]:
            return _is_running(holder)
        with suppress(FileNotFoundError):
            if time.time() - self._path.stat().st_mtime > _CLEARLY_OLD_SECONDS:
                return False
        if holder:
            notice(f"{self._folder} was in use on {holder['place'][0]}. Waiting to see whether it still is.")
        for _ in range(_NUM_MISSED_BEATS if holder else 1):
            time.sleep(_BEAT_SECONDS)
            if (now := self._read()) and now != holder:
                return True
            if not self._path.exists():
                break
        return False

    def _take(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._write("x")
        except FileExistsError:
            if self._is_alive(holder := self._read()):
                who = f" (process {holder['pid']} on {holder['place'][0]})" if holder else ""
                raise InputError(
                    f"Another run is writing to {self._folder}{who}. Stop it, or set out to a new folder."
                ) from None
            self._write("w")
            time.sleep(0.2)  # Of two that found it dead together, the later writer wins.
            self.require_held()

    def __enter__(self) -> Self:
        with writing(self._folder):
            self._take()
        self._beating.start()
        return self

    def _is_taken(self) -> bool:
        """A file that has gone was another holder's, who has since finished."""
        for _ in range(_NUM_TRIES):
            with self._writing:
                if holder := self._read():
                    return holder["token"] != self._holder["token"]
            time.sleep(_BEAT_SECONDS / _NUM_TRIES)  # A mount can be away for a moment.
        return True

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                if not self._is_taken():
                    self._write("r+")

    def require_held(self) -> None:
        if self._is_taken():
            raise InputError(
                f"Another run has taken over {self._folder}, so this one stops. Let that one finish."
            )

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._beating.join()
        with suppress(OSError):
            if not self._is_taken():
                self._path.unlink()
