"""Everything said on standard error: notices, warnings and progress."""

import logging
import os
import re
import sys
import time
from types import TracebackType
from typing import Self

_SECONDS_BETWEEN_LINES = 10.0
# Control codes, line separators, text-direction overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that a terminal shows instead of obeying."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_first_process() -> bool:
    """Whether this process speaks for the job. torchrun, SLURM and Lightning each set one of these."""
    ranks = (os.environ[name] for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID") if name in os.environ)
    return next(ranks, "0") == "0"


def notice(message: str) -> None:
    if is_first_process():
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

    def __init__(self, stage: str, total: int, *, done: int = 0, enabled: bool = True) -> None:
        self._stage, self._total, self._done, self._done_at_start = stage, total, done, done
        self._enabled = enabled and is_first_process()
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
            self._task = self._bar.add_task(f"{done}/{total}", total=total, completed=done)
            self._bar.start()

    def advance(self, count: int = 1, detail: str = "", *, always: bool = False) -> None:
        """`always` writes the plain line even if the last one was a moment ago."""
        self._done += count
        if not self._enabled or self._done == self._done_at_start:
            return
        now = time.monotonic()
        left = (now - self._started) / (self._done - self._done_at_start) * max(self._total - self._done, 0)
        status = "  ".join(filter(None, [f"{self._done}/{self._total}", detail, f"{clock(left)} left"]))
        if self._bar is not None:
            self._bar.update(self._task, completed=self._done, description=status)
        elif always or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            notice(f"{self._stage} {status}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
