"""One input to transcribe, and the reading of it as windows."""

import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window, cut_windows
from nemo_like.audio.vad import is_tonal
from nemo_like.data.screening import require_decodable
from nemo_like.devices import free_memory, is_out_of_memory
from nemo_like.errors import InputError, Problem
from nemo_like.inference.decode import Searcher
from nemo_like.inference.encode import Encoded, decoding, detect_languages, encode, evaluating, languages_of
from nemo_like.inference.hypothesis import Draft
from nemo_like.inference.language import by_language
from nemo_like.inference.nonspeech import is_speechless
from nemo_like.inference.options import DecodeOptions, context_slots, require_window
from nemo_like.inference.prepare import PreparedModel, prepare, source_of
from nemo_like.inference.results import Passage, Transcript, passage_of, transcript_of
from nemo_like.inference.statistics import Statistics
from nemo_like.logging import Progress, clock
from nemo_like.model import Model
from nemo_like.parallel import chunked, prefetch
from nemo_like.text.prompt import Slots

# A first window that is shorter, such as a cough or a greeting, does not decide a recording's language alone.
_SECONDS_TO_DETECT_LANGUAGE = 10.0


@dataclass(frozen=True)
class Clip:
    """Audio is loaded only when its batch is near, so memory does not grow with the number of clips."""

    where: str
    # 0 for a pipe, which has no known length and can be read only once.
    duration: float
    load: Callable[[], np.ndarray]
    slots: Slots
    # Gives the audio in blocks, in place of `load`. It is passed a function to tell of damage that it skips.
    blocks: Callable[[Callable[[str], None]], Iterable[np.ndarray]] | None = None
    # Where the clip starts in its file.
    offset: float = 0.0


class Reading:
    """Raises InputError, at once or while it gives its windows."""

    def __init__(
        self,
        model: Model,
        clip: Clip,
        options: DecodeOptions,
        context: Slots,
        turn: AbstractContextManager[Any] | None = None,
    ) -> None:
        """`turn` is held while the network detects the language."""
        self._turn = turn or nullcontext()
        self._model, self._clip, self._vad = model, clip, options.vad
        self._given = require_decodable(model, {**clip.slots, **context})
        # As given, or as detected from the first windows before they are handed out.
        self._opening_language: str | None = self._given["source_lang"]
        # At the end of each window with speech, by its start, so that a batch can be tried again.
        self._languages: dict[int, str] = {}
        self.warning: str | None = None

    def language_before(self, start: float = math.inf) -> str | None:
        earlier = (language for at, language in reversed(self._languages.items()) if at < start)
        return next(earlier, self._opening_language)

    def resume(self, passages: Mapping[int, Sequence[Passage]]) -> None:
        """Those of the windows that a killed job finished."""
        self._languages = {start: parts[-1].language for start, parts in sorted(passages.items()) if parts}

    def drafts(self, searcher: Searcher, window: Window, encoded: Encoded, guess: str | None) -> list[Draft]:
        """What to search of the next window: a draft for each language in it, and none if no one speaks.

        `guess` is its likeliest language, which is needed if there is none before it.
        """
        language = self.language_before(window.start) or guess
        whole = Draft(
            window, self._model.prompt.resolve({**self._given, "source_lang": language}), encoded, []
        )
        if is_speechless(searcher, whole):
            return []
        drafts = [whole] if self._given["source_lang"] else by_language(searcher, whole, self._given)
        self._languages[window.start] = drafts[-1].slots["source_lang"]
        return drafts

    def _note_damage(self, reason: str) -> None:
        self.warning = self.warning or reason

    def _cut(self, vad: bool) -> Iterator[Window]:
        clip = self._clip
        blocks = [clip.load()] if clip.blocks is None else clip.blocks(self._note_damage)
        return cut_windows(blocks, self._model.prompt.chunk_seconds, vad=vad, seconds=clip.duration)

    def windows(self) -> Iterator[Window]:
        windows, first = self._cut(self._vad), []
        needs_language = self._opening_language is None
        for window in windows:
            first.append(window)
            if not needs_language or sum(window.seconds for window in first) >= _SECONDS_TO_DETECT_LANGUAGE:
                break
        if len(first) > 1:
            with self._turn:
                audio = np.concatenate([window.samples for window in first])
                [self._opening_language] = detect_languages(self._model, [audio])
        if not first and self._clip.duration > self._model.prompt.chunk_seconds[1]:
            # A detector that finds nothing in a whole recording may be deaf to it, as it can be to song.
            windows = (window for window in self._cut(vad=False) if is_tonal(window.samples))
        return itertools.chain(first, windows)


def language_of_silence(model: Model) -> str:
    """A transcript always has a language, so one with no speech gets the model's own guess."""
    return detect_languages(model, [np.zeros(SAMPLE_RATE, dtype=np.float32)])[0]


_OUT_OF_MEMORY = (
    "it does not fit into memory, even alone. Use a smaller --beam or --precision, or more memory."
)
# The default token budget lets a full batch search this many beams to the token limit.
_BEAMS_IN_BUDGET = 4


@dataclass
class Step:
    """What one batch added. Both are keyed by the clip's index."""

    finished: dict[int, Transcript | Problem] = field(default_factory=dict)
    # For clips that go on: the passages of each new window, by the sample at which it starts.
    passages: dict[int, dict[int, list[Passage]]] = field(default_factory=dict)


@dataclass(eq=False)
class _Job:
    index: int
    clip: Clip
    passages: dict[int, list[Passage]]
    reading: Reading = field(init=False)
    num_waiting: int = 0
    is_read: bool = False
    has_failed: bool = False
    seconds_done: float = 0.0


def default_batch_size(model: Model) -> int:
    # A large model's cross-attention keys take half a gigabyte for each full window.
    if source_of(model).num_parameters >= 500_000_000:
        return 8
    # With int8 they take half the memory, and more of a step's cost is the same for any batch.
    return 32 if isinstance(model, PreparedModel) and model.precision == "int8" else 16


class _Batcher:
    def __init__(self, model: Model, options: DecodeOptions, statistics: Statistics) -> None:
        self.model, self.options, self.statistics = model, options, statistics
        require_window(model, options)
        self.searcher, self.context = Searcher(model, options, statistics), context_slots(model, options)
        self.size = statistics.final_batch_size = options.batch_size or default_batch_size(model)
        self.budget = options.batch_tokens or self.size * _BEAMS_IN_BUDGET * model.max_tokens
        self.waiting: list[tuple[_Job, Window]] = []
        self.step = Step()
        # The reading thread must not run the network while a batch has all the memory.
        self.turn = threading.Lock()
        self.silent_language = cache(partial(language_of_silence, model))

    def run(
        self, clips: Sequence[Clip], earlier: Mapping[int, dict[int, list[Passage]]]
    ) -> Generator[Step, None, None]:
        # Longest first, so that a lack of memory shows at once.
        order = sorted(range(len(clips)), key=lambda index: -clips[index].duration)
        jobs = (_Job(index, clips[index], dict(earlier.get(index, {}))) for index in order)
        events = ((job, event) for job in jobs for event in self._read(job))
        # Nothing could interrupt a thread that waits for a pipe.
        is_ahead = _pays_to_prefetch(self.model.device) and all(clip.duration for clip in clips)
        with closing(prefetch(events, self.size) if is_ahead else events) as arrivals:
            for job, event in arrivals:
                if not job.has_failed:
                    self._take(job, event)
                # One window ahead, so that a batch knows which clips it finishes.
                while len(self.waiting) > self.size or (self.step.finished and not self.waiting):
                    yield self._next_step()
        while self.waiting:
            yield self._next_step()

    def _read(self, job: _Job) -> Iterator[Window | str | None]:
        """The clip's windows, and then None or why it failed. This may run in another thread."""
        reason = None
        try:
            job.reading = Reading(self.model, job.clip, self.options, self.context, self.turn)
            job.reading.resume(job.passages)
            for window in job.reading.windows():
                yield window
                if job.has_failed:
                    return
        except Exception as error:
            if not isinstance(error, InputError) and not is_out_of_memory(error):
                raise
            reason = str(error) if isinstance(error, InputError) else _OUT_OF_MEMORY
        yield reason

    def _take(self, job: _Job, event: Window | str | None) -> None:
        if isinstance(event, str):
            self._fail(job, event)
        elif event is None:
            job.is_read = True
            self._finish_if_done(job)
        elif event.start in job.passages:
            job.seconds_done = event.span[1]
        else:
            job.num_waiting += 1
            self.waiting.append((job, event))

    def _fail(self, job: _Job, reason: str) -> None:
        job.has_failed = True
        self.waiting = [(other, window) for other, window in self.waiting if other is not job]
        self.step.finished[job.index] = Problem(job.clip.where, reason)

    def _advance(self, job: _Job, seconds: float) -> None:
        self.statistics.audio_seconds += max(seconds - job.seconds_done, 0.0)
        job.seconds_done = max(seconds, job.seconds_done)

    def _finish_if_done(self, job: _Job) -> None:
        if job.is_read and not job.num_waiting:
            passages = [passage for _, parts in sorted(job.passages.items()) for passage in parts]
            language = job.reading.language_before() or self.silent_language()
            offset = job.clip.offset if self.options.timestamps else None
            transcript = transcript_of(passages, language, offset=offset)
            self.step.finished[job.index] = dataclasses.replace(transcript, warning=job.reading.warning)
            self.step.passages.pop(job.index, None)
            self._advance(job, job.clip.duration)

    def _num_that_fit(self) -> int:
        longest = 0
        for count, (_, window) in enumerate(self.waiting[: self.size]):
            positions = self.model.max_new_tokens(len(window.samples), 0, self.options.beam)
            longest = max(longest, min(positions, self.model.max_tokens))
            if count and (count + 1) * self.options.rows_per_window * longest > self.budget:
                return count
        return min(self.size, len(self.waiting))

    def _decode(self, batch: Sequence[tuple[_Job, Window]]) -> list[list[Passage]]:
        with decoding(self.model, self.options.precision):
            encoded = encode(self.model, [window.samples for _, window in batch], self.options.window)
            unknown = {
                i: encoded[i] for i, (job, w) in enumerate(batch) if not job.reading.language_before(w.start)
            }
            found = languages_of(self.model, [*unknown.values()]) if unknown else []
            guesses = dict(zip(unknown, found, strict=True))
            # A clip's windows come in order, so each follows the last, whatever the batch size.
            drafts = [
                (index, draft)
                for index, (job, window) in enumerate(batch)
                for draft in job.reading.drafts(self.searcher, window, encoded[index], guesses.get(index))
            ]
            passages: list[list[Passage]] = [[] for _ in batch]
            for group in chunked(drafts, self.size):
                for (index, _), parts in zip(group, self.searcher.solve([d for _, d in group]), strict=True):
                    passages[index] += [passage_of(self.searcher, part) for part in parts]
            return passages

    def _decode_what_fits(self) -> list[list[Passage]]:
        while self.waiting:
            count, num_tokens = self._num_that_fit(), self.statistics.num_generated_tokens
            try:
                return self._decode(self.waiting[:count])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only here, past the handler, has the traceback let go of the attempt's tensors.
            if isinstance(self.model, PreparedModel) and self.model.static_decoder is not None:
                self.model.static_decoder.release()
            free_memory()
            self.statistics.num_generated_tokens = num_tokens
            if count == 1:
                self._fail(self.waiting[0][0], _OUT_OF_MEMORY)
            else:
                self.size = self.statistics.final_batch_size = count // 2
                self.statistics.num_out_of_memory_retries += 1
        return []

    def _next_step(self) -> Step:
        with self.turn:
            decoded = self._decode_what_fits()
        batch, self.waiting = self.waiting[: len(decoded)], self.waiting[len(decoded) :]
        for (job, window), parts in zip(batch, decoded, strict=True):
            job.passages[window.start] = self.step.passages.setdefault(job.index, {})[window.start] = parts
            job.num_waiting -= 1
            self._advance(job, window.span[1])
            self._finish_if_done(job)
        if batch:
            lengths = torch.tensor([len(window.samples) for _, window in batch])
            padded = self.model.network.encoder.padded_samples(
                lengths, self.options.window or self.model.window
            )
            self.statistics.num_batches += 1
            self.statistics.real_input_seconds += int(lengths.sum()) / SAMPLE_RATE
            self.statistics.padded_input_seconds += len(batch) * int(padded.max()) / SAMPLE_RATE
        step, self.step = self.step, Step()
        return step


def transcribe_clips(
    model: Model,
    clips: Sequence[Clip],
    options: DecodeOptions,
    *,
    stage: str | None = None,
    statistics: Statistics | None = None,
    earlier: Mapping[int, dict[int, list[Passage]]] | None = None,
    on_step: Callable[[Step], None] | None = None,
) -> list[Transcript | Problem]:
    """A result for each clip, in order. `stage` names a progress bar. `earlier` is from a killed job."""
    figures, started = statistics or Statistics(), time.perf_counter()
    results: dict[int, Transcript | Problem] = {}
    total_seconds = sum(clip.duration for clip in clips)

    def report() -> tuple[float, str]:
        elapsed, tokens = time.perf_counter() - started, figures.num_generated_tokens
        share = min(figures.audio_seconds / total_seconds, 1.0) if total_seconds else 0.0
        left = clock(elapsed / share - elapsed) if share else "?"
        return share * len(clips), (
            f"{len(results)}/{len(clips)} rows  {tokens:,} tokens  "
            f"{tokens / max(elapsed, 1e-3):.0f} tokens/s  "
            f"{clock(elapsed)} elapsed  {left} left"
        )

    # The mode is set once, so that no thread restores it under another.
    with Progress(stage or "", len(clips), enabled=bool(stage), report=report), evaluating(model):
        batcher = _Batcher(prepare(model, options.precision, options.compile), options, figures)
        with closing(batcher.run(clips, earlier or {})) as steps:
            for step in steps:
                results |= step.finished
                if on_step is not None:
                    on_step(step)
    figures.elapsed_seconds = time.perf_counter() - started
    return [results[index] for index in range(len(clips))]


def _pays_to_prefetch(device: torch.device) -> bool:
    # With fewer threads, reading is a small share of the time, and one more only holds up the network's.
    return device.type != "cpu" or torch.get_num_threads() >= 4
