"""Decodes the windows of all requests in shared batches, in one thread, with short recordings first.

The windows of short recordings share one kind of batch, and those of long ones, which take turns, another.
A short batch interrupts a long one between two of its tokens.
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
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.reader import OpenClip, ReadWindow, key_of
from nemo_like.inference.results import Transcript, WindowResults
from nemo_like.inference.transcribe import BatchDecoder
from nemo_like.model import Model
from nemo_like.serve.limits import ApiError

# Their encoding cannot be interrupted, and on a CPU it takes time in proportion to their number.
_LONG_WINDOWS_ON_A_CPU = 4
# A batch waits for more while short requests keep coming within the first, and at most for the second.
_GAP_SECONDS, _MAX_GATHERING_SECONDS = 0.015, 0.3
# As fractions of the time that a short batch took: how long the next waits for its clients to ask again,
# and how long a long batch then runs before it can be interrupted, so that it is never starved.
_PATIENCE, _LONG_SHARE = 0.15, 0.25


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

    def __init__(self, model: Model, options: DecodeOptions) -> None:
        # Each request's decoder must be made from this one, by `with_options`.
        self.decoder = decoder = WindowDecoder(model, options, on_token=self._between_tokens)
        self._batches = BatchDecoder(decoder)
        if decoder.model.prompt.language_probe is not None:
            # It is kept, so that no request's thread has to run the network for it.
            self._batches.language_of_silence()
        self._model, self._is_stopped = decoder.model, False
        # In the order of their turns.
        self._jobs: list[Job] = []
        self._changed = threading.Condition()
        # The batch that is being decoded, after any that it has interrupted.
        self._running: list[_Batch] = []
        # How many short windows the next batch can hope for, and until when.
        self._num_expected, self._expected_until = 0, 0.0
        self._last_arrival = self._uninterrupted_until = 0.0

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
        """Its windows are decoded no further, and its `transcribe` raises `error`, or CancelledError."""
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
            with self._changed:
                # With no timeout, Windows would not deliver Ctrl-C.
                self._changed.wait_for(lambda: self._is_stopped or self._short() or self._long(), timeout=1)
            self._decode_short()
            with self._changed:
                batch = self._long()
                self._jobs.sort(key={job for job, _ in batch}.__contains__)
            self._decode(batch)

    def _short(self) -> _Batch:
        """The waiting windows of short recordings, in the order in which they came."""
        with self._changed:
            return [
                (job, read) for job in self._jobs if job.is_short and not job.error for read in job.waiting
            ]

    def _long(self) -> _Batch:
        """A batch of the others', with one of each recording before a second of any."""
        jobs, size = [job for job in self._jobs if not job.is_short and not job.error], self._num_long_windows
        return [(job, job.waiting[at]) for at in range(size) for job in jobs if at < len(job.waiting)][:size]

    def _between_tokens(self) -> None:
        jobs = [job for job, _ in self._running[-1]]
        if all(job.error for job in jobs):
            raise CancelledError
        # On a card a batch is brief, and has taken the memory and the graph's stream that another would need.
        may_interrupt = self._model.device.type == "cpu" and not jobs[0].is_short
        if may_interrupt and time.monotonic() >= self._uninterrupted_until:
            self._decode_short()

    def _decode_short(self) -> None:
        if not (batch := self._gathered()):
            return
        started = time.monotonic()
        self._decode(batch)
        ended = time.monotonic()
        # Clients that ask again at once would otherwise stay in two groups, each with half a batch.
        self._num_expected = len(self._short()) + len(batch)
        self._expected_until = ended + _PATIENCE * (ended - started)
        self._uninterrupted_until = ended + _LONG_SHARE * (ended - started)

    def _gathered(self) -> _Batch:
        """A batch of short windows, after a moment's wait for more."""
        latest = time.monotonic() + _MAX_GATHERING_SECONDS
        with self._changed:
            while 0 < (count := len(self._short())) < self._batches.size:
                until = self._last_arrival + _GAP_SECONDS
                until = max(until, self._expected_until) if count < self._num_expected else until
                if (seconds := min(until, latest) - time.monotonic()) <= 0:
                    break
                self._changed.wait(seconds)
            return self._short()[: self._batches.size]

    def _decode(self, batch: _Batch) -> None:
        """Windows that memory had no room for stay waiting."""
        if not (batch := [(job, read) for job, read in batch if job.error is None]):
            return
        self._running.append(batch)
        try:
            decoded = self._batches.decode([read for _, read in batch])
        except CancelledError:
            return
        except Exception as error:
            failure, decoded = failure_of(error) if len(batch) == 1 else None, []
        else:
            failure = None if decoded else ApiError(503, "The server is out of memory.", "out_of_memory")
        finally:
            self._running.pop()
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
