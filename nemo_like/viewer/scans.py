"""Passes over a corpus that go a little at a time, so the page can show them, stop them and retry them."""

import logging
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from nemo_like.data.cuts import Row
from nemo_like.errors import InputError, first_line

if TYPE_CHECKING:
    from nemo_like.viewer.corpus import Corpus

_STEP_SECONDS = 0.5


def explain(error: Exception) -> str:
    """A plain message for the page. The traceback of anything unforeseen goes to the terminal."""
    if isinstance(error, InputError):
        return str(error)
    logging.getLogger("nemo_like").error("The viewer met an error.", exc_info=error)
    return f"That failed ({first_line(error)}). The terminal has the details."


class Scan:
    def __init__(self, corpus: "Corpus") -> None:
        self.corpus = corpus
        self.num_read = 0
        self.has_ended = False
        self.is_stopped = False
        self.error: str | None = None
        # Held while the scan changes, and by whoever reads its state.
        self.lock = threading.RLock()
        self._records: Iterator[tuple[int, Row]] | None = None

    def take(self, number: int, record: Row) -> None:
        """If this raises, a retry offers the same record again."""
        raise NotImplementedError

    def settle(self) -> None:
        """Finishes any work that `take` has put off."""

    @property
    def has_enough(self) -> bool:
        return False

    @property
    def is_running(self) -> bool:
        return not (self.has_ended or self.has_enough or self.is_stopped or self.error)

    def resume(self) -> None:
        self.is_stopped, self.error = False, None

    def rewind(self) -> None:
        self.num_read, self.has_ended, self._records = 0, False, None

    def _advance(self) -> None:
        if self._records is None:
            self._records = self.corpus.records(self.num_read + 1)
        if (numbered := next(self._records, None)) is None:
            self.settle()
            self.has_ended = True
        else:
            self.take(*numbered)
            self.num_read = numbered[0]

    def step(self) -> None:
        with self.lock:
            deadline = time.monotonic() + _STEP_SECONDS
            try:
                while self.is_running and time.monotonic() < deadline:
                    self._advance()
                if not self.is_running:
                    self.settle()
            except Exception as error:  # A stream passes on those of its network and archive libraries.
                self.error, self._records = explain(error), None

    def steps(self) -> Iterator[None]:
        """Yields whenever there is something new to show, and at least once."""
        is_last = False
        while not is_last:
            self.step()
            is_last = not self.is_running
            yield
