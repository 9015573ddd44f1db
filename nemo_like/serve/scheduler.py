"""Decodes the windows of all requests in shared batches, in one thread, with short recordings first.

A batch cannot be interrupted, so a short request waits for the one that is running. That is why long
recordings, which take turns, get only a few places in each.
"""

import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field

from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.reader import OpenClip, ReadWindow, key_of
from nemo_like.inference.results import Transcript, WindowResults
from nemo_like.inference.transcribe import BatchDecoder
from nemo_like.serve.limits import ApiError

# On a CPU a batch takes time in proportion to its windows. On a GPU, a full one takes little longer than one.
_LONG_WINDOWS_ON_A_CPU = 4
# A batch waits for more while short requests keep coming within the first, and at most for the second.
_GAP_SECONDS, _MAX_GATHERING_SECONDS = 0.015, 0.15


@dataclass(eq=False)
class Job:
    """One request's place in the scheduler. Only the scheduler changes it."""

    is_short: bool = True
    # Its windows that have been read and have no result yet, in order.
    waiting: deque[ReadWindow] = field(default_factory=deque)
    # The results that its own thread has yet to take.
    decoded: WindowResults = field(default_factory=dict)
    # Why it was ended early.
    error: Exception | None = None

    def raise_if_ended(self) -> None:
        if self.error is not None:
            raise self.error


_Batch = list[tuple[Job, ReadWindow]]


class Scheduler:
    """`run` is the only user of the network. Each request's thread calls `transcribe`."""

    def __init__(self, decoder: WindowDecoder) -> None:
        self._batches = BatchDecoder(decoder)
        if decoder.model.prompt.language_probe is not None:
            # It is kept, so that no request's thread has to run the network for it.
            self._batches.language_of_silence()
        self._model, self._is_stopped = decoder.model, False
        # In the order of their turns.
        self._jobs: list[Job] = []
        self._changed = threading.Condition()
        self._last_arrival = 0.0

    @property
    def _num_long_windows(self) -> int:
        size = self._batches.size
        return min(size, _LONG_WINDOWS_ON_A_CPU) if self._model.device.type == "cpu" else size

    def transcribe(self, job: Job, opened: OpenClip, on_text: Callable[[str], None] | None) -> Transcript:
        """Reads the clip a little ahead of its decoding, and waits for its text.

        `on_text` gets that in pieces, as batches end. They join to the transcript's text.
        """

        def collect(most_waiting: int) -> None:
            while True:
                with self._changed:
                    self._changed.wait_for(
                        lambda: job.error or job.decoded or len(job.waiting) <= most_waiting
                    )
                    job.raise_if_ended()
                    decoded, job.decoded = job.decoded, {}
                if not decoded:
                    return
                opened.results |= decoded
                if on_text is not None and (text := opened.new_text()):
                    on_text(text)

        if on_text is not None:
            opened.look_for_channels()
        with self._changed:
            job.is_short = opened.clip.duration <= self._model.prompt.chunk_seconds[1]
            self._jobs.insert(len(self._jobs) if job.is_short else 0, job)
        try:
            for read in opened.windows():
                with self._changed:
                    job.waiting.append(read)
                    self._last_arrival = time.monotonic() if job.is_short else self._last_arrival
                    self._changed.notify_all()
                    # Together, the long recordings are read as far as the batch after the one that runs.
                    num_sharing = 1 if job.is_short else sum(not other.is_short for other in self._jobs)
                collect(max((2 * self._num_long_windows - 1) // num_sharing, 1))
            collect(0)
        finally:
            with self._changed:
                self._jobs.remove(job)
        transcript = opened.transcript(self._batches.language_of_silence)
        if on_text is not None and (text := opened.new_text(transcript)):
            on_text(text)
        return transcript

    def end(self, job: Job, error: Exception | None = None) -> None:
        """No further batch has its windows, and its `transcribe` raises `error`, or CancelledError."""
        with self._changed:
            job.error = job.error or error or CancelledError()
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def run(self) -> None:
        """Decodes until `stop`."""
        while not self._is_stopped:
            self._decode(self._next_batch())

    def _next_batch(self) -> _Batch:
        with self._changed:
            # With no timeout, Windows would not deliver Ctrl-C.
            self._changed.wait_for(lambda: self._is_stopped or self._choose(), timeout=1)
            # Clients that were answered by the last batch are likely to ask again together.
            now = started = time.monotonic()
            while 0 < len(self._choose()) < self._batches.size:
                until = min(self._last_arrival + _GAP_SECONDS, started + _MAX_GATHERING_SECONDS)
                if now >= until:
                    break
                self._changed.wait(until - now)
                now = time.monotonic()
            batch = self._choose()
            served = {job for job, _ in batch if not job.is_short}
            self._jobs.sort(key=served.__contains__)
            return batch

    def _choose(self) -> _Batch:
        """The short requests in the order in which they came, and then the long ones in turn."""
        jobs = [job for job in self._jobs if job.error is None]
        short = [(job, read) for job in jobs if job.is_short for read in job.waiting]
        long = [
            (job, job.waiting[place])
            for place in range(self._num_long_windows)
            for job in jobs
            if not job.is_short and place < len(job.waiting)
        ]
        if not short:
            return long[: self._num_long_windows]
        # One place keeps the long recordings moving, however many short ones come.
        return [*short[: max(self._batches.size - bool(long), 1)], *long[:1]]

    def _decode(self, batch: _Batch) -> None:
        """Windows that memory had no room for stay waiting."""
        if not (batch := [(job, read) for job, read in batch if job.error is None]):
            return
        try:
            decoded = self._batches.decode([read for _, read in batch])
        except Exception as error:
            failure, decoded = failure_of(error) if len(batch) == 1 else None, []
        else:
            failure = None if decoded else ApiError(503, "The server is out of memory.", "out_of_memory")
        with self._changed:
            for (job, _), results in zip(batch, decoded, strict=False):
                job.decoded[key_of(job.waiting.popleft())] = results
            self._changed.notify_all()
        if failure is not None:
            self.end(batch[0][0], failure)
        elif not decoded:
            # Each alone, so that a window which breaks the model costs no other request.
            for one in batch:
                self._decode([one])


def failure_of(error: Exception) -> ApiError:
    """Logs where a fault of the server's own arose, but not its message, which could quote a transcript."""
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("nemo_like").error(
        "error: a request failed with %s at:\n%s", type(error).__name__, where
    )
    return ApiError(500, "The server failed on this request. Its log says where.")
