"""Everything said on standard error: notices, warnings and progress. Also a profiler of data loading."""

import logging
import os
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import TYPE_CHECKING, Any, BinaryIO, Self, cast

if TYPE_CHECKING:
    import rich.progress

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
    """Prints a line, on the first rank only, and not inside `quietly`."""
    if is_first_process() and not _IS_QUIET.get():
        print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Logs a warning to the `nemo_like` logger, on any rank."""
    logging.getLogger("nemo_like").warning("warning: %s", printable(message))


@lru_cache(maxsize=64)
def notice_once(message: str) -> None:
    notice(message)


@lru_cache(maxsize=64)
def warn_once(message: str) -> None:
    warn(message)


def clock(seconds: float) -> str:
    """A duration, as 2:05 or 1:02:05."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def counted(number: int, noun: str) -> str:
    """A number with its noun, as in "1 row" and "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Progress:
    """Shows how far a long job is: as rich's bar on a terminal, and as a line every few seconds in a log.

    Call `advance` as work is done. For a job whose steps are long, give `report` instead, which returns the
    amount done and a status, and is polled from a thread.
    """

    def __init__(
        self,
        stage: str,
        total: int | None,
        *,
        done: int = 0,
        enabled: bool = True,
        report: Callable[[], tuple[float, str]] | None = None,
    ) -> None:
        self._stage, self._total, self._done, self._done_at_start = stage, total, done, done
        self._enabled = enabled and is_first_process() and not _IS_QUIET.get()
        self._started = self._last_line = time.monotonic()
        self._closed, self._cleanup = threading.Event(), ExitStack()
        self._bar = None
        if self._enabled and sys.stderr.isatty():
            self._bar = self._cleanup.enter_context(_rich_bar(stage))
            self._task = self._bar.add_task(self._count(), total=total, completed=done)
        if self._enabled and report is not None:
            poller = threading.Thread(target=self._poll, args=[report], daemon=True)
            poller.start()
            self._cleanup.callback(poller.join)

    def advance(self, count: int = 1, detail: str = "", *, always: bool = False) -> None:
        """`always` writes the plain line even if the last one was a moment ago."""
        self._done += count
        if not self._enabled or self._done == self._done_at_start:
            return
        now = time.monotonic()
        if self._bar is None and not always and now - self._last_line < _SECONDS_BETWEEN_LINES:
            return
        self._last_line = now
        speed = (self._done - self._done_at_start) / max(now - self._started, 1e-6)
        if self._total is None:
            outlook = f"{speed:,.0f}/s"
        else:
            outlook = f"{clock(max(self._total - self._done, 0) / speed)} left"
        self._show(self._done, "  ".join(filter(None, [self._count(), detail, outlook])))

    def close(self) -> None:
        self._closed.set()
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _count(self) -> str:
        return f"{self._done}" if self._total is None else f"{self._done}/{self._total}"

    def _poll(self, report: Callable[[], tuple[float, str]]) -> None:
        seconds = _SECONDS_BETWEEN_REPORTS if self._bar is None else _SECONDS_BETWEEN_REDRAWS
        while not self._closed.wait(seconds):
            self._show(*report())

    def _show(self, done: float, status: str) -> None:
        if self._bar is None:
            notice(f"{self._stage} {status}")
        else:
            self._bar.update(self._task, completed=done, description=printable(status))


def _rich_bar(stage: str) -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    # A stage can hold a file's name, whose brackets and braces must not be taken for markup or fields.
    return progress.Progress(
        progress.TextColumn(printable(stage).replace("{", "{{").replace("}", "}}"), markup=False),
        progress.BarColumn(bar_width=20),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
    )


# The seconds spent in each stage of loading, and the stages that are open.
_profile: ContextVar[tuple[dict[str, float], list[str]] | None] = ContextVar("profile", default=None)


@contextmanager
def profile_stages() -> Iterator[dict[str, float]]:
    """Yields the seconds that are spent in each `timed` stage. Outside it, `timed` costs nothing."""
    seconds: dict[str, float] = defaultdict(float)
    token = _profile.set((seconds, []))
    try:
        yield seconds
    finally:
        _profile.reset(token)


def is_profiling() -> bool:
    return _profile.get() is not None


@contextmanager
def timed(stage: str) -> Iterator[None]:
    """Time in a stage that is opened inside this one counts for that one alone."""
    if (current := _profile.get()) is None:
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
    """A file whose reads and seeks count for the stage "read"."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._file, name)
        return timed("read")(member) if name in ("read", "readinto", "seek") else member


def timed_file(file: BinaryIO) -> BinaryIO:
    """Decoders read as they go, so only the file can tell reading from decoding."""
    return cast(BinaryIO, _TimedFile(file)) if is_profiling() else file
