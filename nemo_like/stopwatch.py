"""Says where loading time goes. It costs nothing unless a caller is inside `recording`."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, BinaryIO, cast

# Seconds by stage, and the stages that are open.
_current: ContextVar[tuple[dict[str, float], list[str]] | None] = ContextVar("stopwatch", default=None)


@contextmanager
def recording() -> Iterator[dict[str, float]]:
    seconds: dict[str, float] = defaultdict(float)
    token = _current.set((seconds, []))
    try:
        yield seconds
    finally:
        _current.reset(token)


def is_recording() -> bool:
    return _current.get() is not None


@contextmanager
def timed(stage: str) -> Iterator[None]:
    """Time in a stage that is opened inside this one counts for that one alone."""
    if (current := _current.get()) is None:
        yield
        return
    seconds, stages = current
    stages.append(stage)
    started = time.perf_counter()
    try:
        yield
    finally:
        elapsed = time.perf_counter() - started
        seconds[stages.pop()] += elapsed
        if stages:
            seconds[stages[-1]] -= elapsed


class _TimedFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._file, name)
        return timed("read")(member) if name in ("read", "readinto", "seek") else member


def timed_file(file: BinaryIO) -> BinaryIO:
    """Decoders read as they go, so only the file can tell reading from decoding."""
    return cast(BinaryIO, _TimedFile(file)) if is_recording() else file
