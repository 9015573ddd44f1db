"""Everything said on standard error: notices, warnings and progress."""

import logging
import os
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Any, BinaryIO, Self, cast

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_REPORTS, _SECONDS_BETWEEN_REDRAWS = 4.0, 0.2
_IS_QUIET = ContextVar("is_quiet", default=False)
# Control codes, line separators, text-direction overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that a terminal shows instead of obeying."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_first_process() -> bool:
    """Whether this process speaks for the job. torchrun, SLURM and Lightning each set one of these."""
    ranks = (os.environ[name] for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID") if name in os.environ)
    return next(ranks, "0") == "0"


@contextmanager
def quietly(quiet: bool = True) -> Iterator[None]:
    """Turns off progress and notices. Warnings still come."""
    token = _IS_QUIET.set(quiet or _IS_QUIET.get())
    try:
        yield
    finally:
        _IS_QUIET.reset(token)


def notice(message: str) -> None:
    if is_first_process() and not _IS_QUIET.get():
        print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    logging.getLogger("nemo_like").warning("warning: %s", printable(message))


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Progress:
    """A bar on a terminal, and a plain line every few seconds anywhere else."""

    def __init__(
        self,
        stage: str,
        total: int | None,
        *,
        done: int = 0,
        enabled: bool = True,
        report: Callable[[], tuple[float, str]] | None = None,
    ) -> None:
        """`report` gives the amount done and the status. A thread asks it, even during a long step."""
        self._stage, self._total, self._done, self._done_at_start = stage, total, done, done
        self._enabled = enabled and is_first_process() and not _IS_QUIET.get()
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if self._enabled and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            self._bar = progress.Progress(
                progress.TextColumn(stage, markup=False),
                progress.BarColumn(bar_width=20),
                progress.TextColumn("{task.description}", markup=False),
                console=Console(stderr=True, soft_wrap=True),
                transient=True,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(self._count(), total=total, completed=done)
            self._bar.start()
        self._closed, self._reporter = threading.Event(), None
        if self._enabled and report is not None:
            self._reporter = threading.Thread(target=self._keep_reporting, args=[report], daemon=True)
            self._reporter.start()

    def _count(self) -> str:
        return f"{self._done}" if self._total is None else f"{self._done}/{self._total}"

    def _keep_reporting(self, report: Callable[[], tuple[float, str]]) -> None:
        while not self._closed.wait(
            _SECONDS_BETWEEN_REPORTS if self._bar is None else _SECONDS_BETWEEN_REDRAWS
        ):
            done, status = report()
            if self._bar is None:
                notice(f"{self._stage} {status}")
            else:
                self._bar.update(self._task, completed=done, description=status)

    def advance(self, count: int = 1, detail: str = "", *, always: bool = False) -> None:
        """`always` writes the plain line even if the last one was a moment ago."""
        self._done += count
        if not self._enabled or self._done == self._done_at_start:
            return
        now = time.monotonic()
        pace = max(now - self._started, 1e-6) / (self._done - self._done_at_start)
        if self._total is None:
            outlook = f"{1 / pace:,.0f}/s"
        else:
            outlook = f"{clock(pace * max(self._total - self._done, 0))} left"
        status = "  ".join(filter(None, [self._count(), detail, outlook]))
        if self._bar is not None:
            self._bar.update(self._task, completed=self._done, description=status)
        elif always or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            notice(f"{self._stage} {status}")

    def close(self) -> None:
        self._closed.set()
        if self._reporter is not None:
            self._reporter.join()
        if self._bar is not None:
            self._bar.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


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
