"""The long-form loop: cuts clips into windows, decodes them in shared batches, and merges their texts.

Validation, `evaluate`, `transcribe` and the viewer all call `transcribe_clips`, so they agree on every word.
A window goes through `encode`, `ClipReader.hypotheses`, `WindowDecoder.decode` and `window_result`.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window, cut_windows
from nemo_like.audio.vad import is_tonal
from nemo_like.data.screening import require_decodable
from nemo_like.decoding.hotwords import NUM_TRIALS
from nemo_like.devices import free_memory, is_out_of_memory
from nemo_like.errors import InputError, Problem
from nemo_like.inference.batch_size import fitting_batch_size
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.encode import EncoderOutput, cross_cache, decoding, encode, evaluating
from nemo_like.inference.hypothesis import WindowHypothesis
from nemo_like.inference.inputs import Clip
from nemo_like.inference.language import detect_languages, likeliest_languages, split_by_language
from nemo_like.inference.nonspeech import is_nonspeech
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.prepare import prepare
from nemo_like.inference.results import Statistics, Transcript, WindowResult, WindowResults, merge_windows
from nemo_like.inference.timestamps import window_result
from nemo_like.logging import Progress, clock
from nemo_like.model import Model
from nemo_like.parallel import chunked, prefetch

# A first window that is shorter, such as a cough or a greeting, does not decide a recording's language alone.
_SECONDS_TO_DETECT_LANGUAGE = 10.0
# The default token budget lets a full batch search this many beams to the token limit.
_BEAMS_IN_BUDGET = 4
_OUT_OF_MEMORY = (
    "it does not fit into memory, even alone. Use a smaller --beam or --precision, or more memory."
)


@dataclass
class BatchResult:
    """What one batch added to a job, by the index of each clip."""

    finished: dict[int, Transcript | Problem] = field(default_factory=dict)
    # The new windows of clips that go on.
    unfinished: dict[int, WindowResults] = field(default_factory=dict)


def transcribe_clips(
    model: Model,
    clips: Sequence[Clip],
    options: DecodeOptions,
    *,
    stage: str | None = None,
    statistics: Statistics | None = None,
    resumed: Mapping[int, WindowResults] | None = None,
    on_batch: Callable[[BatchResult], None] | None = None,
) -> list[Transcript | Problem]:
    """A transcript for each clip, in order, or why it has none.

    `stage` names a progress bar. `resumed` has the windows that a killed job finished, by the clip's index.
    """
    counters, started = statistics or Statistics(), time.perf_counter()
    outcomes: dict[int, Transcript | Problem] = {}
    total_seconds = sum(clip.duration for clip in clips)

    def report() -> tuple[float, str]:
        elapsed, tokens = time.perf_counter() - started, counters.num_generated_tokens
        done = min(counters.audio_seconds / total_seconds, 1.0) if total_seconds else 0.0
        left = clock(elapsed / done - elapsed) if done else "?"
        return done * len(clips), (
            f"{len(outcomes)}/{len(clips)} rows  {tokens:,} tokens  "
            f"{tokens / max(elapsed, 1e-3):.0f} tokens/s  {clock(elapsed)} elapsed  {left} left"
        )

    # Eval mode is set once for the whole job, so that no thread restores training mode under another.
    with Progress(stage or "", len(clips), enabled=bool(stage), report=report), evaluating(model):
        decoder = WindowDecoder(prepare(model, options.precision, options.compile), options, counters)
        # A pipe's duration is 0.
        longest = max((clip.duration or math.inf for clip in clips), default=math.inf)
        with closing(_Batcher(decoder, longest).run(clips, resumed or {})) as batches:
            for batch in batches:
                outcomes |= batch.finished
                if on_batch is not None:
                    on_batch(batch)
    counters.elapsed_seconds = time.perf_counter() - started
    return [outcomes[index] for index in range(len(clips))]


class ClipReader:
    """Reads one clip as windows, and keeps track of the language that each is to be prompted with.

    It raises InputError for a clip that cannot be decoded, when it is made or while it gives windows.
    """

    def __init__(
        self,
        decoder: WindowDecoder,
        clip: Clip,
        resumed: WindowResults | None = None,
        network_lock: AbstractContextManager[Any] | None = None,
    ) -> None:
        self.clip, self._decoder, self._model = clip, decoder, decoder.model
        self._network_lock = network_lock or nullcontext()
        self._given = require_decodable(self._model, {**clip.slots, **decoder.context_slots})
        # As given, or as detected from the first windows before they are handed out.
        self._first_language: str | None = self._given["source_lang"]
        # The language at the end of each window with speech, by its start, so that a batch can be retried.
        self._languages = {
            start: parts[-1].language for start, parts in sorted((resumed or {}).items()) if parts
        }
        # The first damage that reading had to skip.
        self.warning: str | None = None

    def windows(self) -> Iterator[Window]:
        windows, first = self._cut(vad=self._decoder.options.vad), []
        for window in windows:
            first.append(window)
            if self._first_language or sum(one.seconds for one in first) >= _SECONDS_TO_DETECT_LANGUAGE:
                break
        if len(first) > 1:
            with self._network_lock:
                audio = np.concatenate([window.samples for window in first])
                [self._first_language] = detect_languages(self._model, [audio])
        if not first and self.clip.duration > self._model.prompt.chunk_seconds[1]:
            # A VAD that finds nothing in a whole recording may be deaf to it, as it can be to song.
            windows = (window for window in self._cut(vad=False) if is_tonal(window.samples))
        return itertools.chain(first, windows)

    def language_before(self, start: float = math.inf) -> str | None:
        """The language that was last spoken before the sample `start`, if one is known yet."""
        earlier = (language for at, language in reversed(self._languages.items()) if at < start)
        return next(earlier, self._first_language)

    def hypotheses(
        self, window: Window, encoded: EncoderOutput, detected: str | None = None
    ) -> list[WindowHypothesis]:
        """What to search of the next window: one for each language in it, and none if no one speaks.

        `detected` is the window's likeliest language, if the caller has worked that out.
        """
        model, language = self._model, self.language_before(window.start) or detected
        if language is None:
            [language] = likeliest_languages(model, cross_cache(model, [encoded]))
        whole = WindowHypothesis(
            window, model.prompt.resolve({**self._given, "source_lang": language}), encoded
        )
        if is_nonspeech(self._decoder, whole):
            return []
        hyps = [whole] if self._given["source_lang"] else split_by_language(self._decoder, whole, self._given)
        self._languages[window.start] = hyps[-1].slots["source_lang"]
        return hyps

    def _cut(self, *, vad: bool) -> Iterator[Window]:
        def on_damage(reason: str) -> None:
            self.warning = self.warning or reason

        blocks = [self.clip.load()] if self.clip.blocks is None else self.clip.blocks(on_damage)
        return cut_windows(blocks, self._model.prompt.chunk_seconds, vad=vad, seconds=self.clip.duration)


@dataclass(eq=False)
class _OpenClip:
    """A clip that has been begun, and how far it has come."""

    index: int
    reader: ClipReader
    results: WindowResults
    num_waiting: int = 0
    is_read: bool = False
    seconds_done: float = 0.0


class _Failure(NamedTuple):
    clip_index: int
    problem: Problem


# What reading gives: a clip's next window, None at its end, or why it cannot go on.
_Event = tuple[_OpenClip, Window | None] | _Failure


class _Batcher:
    """Fills batches from a queue of windows, and halves the batch size whenever memory runs out."""

    def __init__(self, decoder: WindowDecoder, longest_seconds: float) -> None:
        self._decoder, self._statistics = decoder, decoder.statistics
        self._model, self._options = model, options = decoder.model, decoder.options
        self._rows_per_window = options.beam + (NUM_TRIALS if options.hotwords else 0)
        self._batch_size = self._statistics.final_batch_size = options.batch_size or fitting_batch_size(
            model, seconds=longest_seconds, window=options.window, rows=self._rows_per_window
        )
        self._token_budget = options.batch_tokens or self._batch_size * _BEAMS_IN_BUDGET * model.max_tokens
        self._waiting: list[tuple[_OpenClip, Window]] = []
        self._failed: set[int] = set()
        self._unreported = BatchResult()
        # The reading thread must not run the network while a batch has all the memory.
        self._network_lock = threading.Lock()

    def run(
        self, clips: Sequence[Clip], resumed: Mapping[int, WindowResults]
    ) -> Generator[BatchResult, None, None]:
        # Longest first, so that a lack of memory shows at once.
        order = sorted(range(len(clips)), key=lambda index: -clips[index].duration)
        events = (event for i in order for event in self._read(i, clips[i], resumed.get(i, {})))
        # Nothing could interrupt a thread that waits for a pipe, whose duration is 0.
        if _pays_to_prefetch(self._model.device) and all(clip.duration for clip in clips):
            events = prefetch(events, self._batch_size)
        with closing(events):
            for event in events:
                self._enqueue(event)
                # One window ahead, so that a batch knows which clips it finishes.
                while len(self._waiting) > self._batch_size or (
                    self._unreported.finished and not self._waiting
                ):
                    yield self._next_batch()
        while self._waiting:
            yield self._next_batch()

    def _read(self, index: int, clip: Clip, resumed: WindowResults) -> Iterator[_Event]:
        """This may run in another thread."""
        try:
            opened = _OpenClip(
                index, ClipReader(self._decoder, clip, resumed, self._network_lock), dict(resumed)
            )
            for window in opened.reader.windows():
                yield opened, window
                if index in self._failed:
                    return
            last: _Event = opened, None
        except Exception as error:
            if not isinstance(error, InputError) and not is_out_of_memory(error):
                raise
            reason = str(error) if isinstance(error, InputError) else _OUT_OF_MEMORY
            last = _Failure(index, Problem(clip.where, reason))
        yield last

    def _enqueue(self, event: _Event) -> None:
        if isinstance(event, _Failure):
            self._fail(*event)
            return
        opened, window = event
        if opened.index in self._failed:
            return
        if window is None:
            opened.is_read = True
            self._finish_if_done(opened)
        elif window.start in opened.results:
            opened.seconds_done = window.span[1]
        else:
            opened.num_waiting += 1
            self._waiting.append((opened, window))

    def _next_batch(self) -> BatchResult:
        with self._network_lock:
            decoded = self._decode_within_memory()
        batch, self._waiting = self._waiting[: len(decoded)], self._waiting[len(decoded) :]
        for (opened, window), results in zip(batch, decoded, strict=True):
            opened.results[window.start] = results
            self._unreported.unfinished.setdefault(opened.index, {})[window.start] = results
            opened.num_waiting -= 1
            self._count_audio(opened, window.span[1])
            self._finish_if_done(opened)
        if batch:
            self._count_batch([window for _, window in batch])
        result, self._unreported = self._unreported, BatchResult()
        return result

    def _decode_within_memory(self) -> list[list[WindowResult]]:
        """The results of as many of the waiting windows as the batch size, token budget and memory allow."""
        while self._waiting:
            count, num_tokens = self._num_within_budget(), self._statistics.num_generated_tokens
            try:
                return self._decode([(opened.reader, window) for opened, window in self._waiting[:count]])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only here, past the handler, has the traceback let go of the attempt's tensors.
            free_memory()
            self._statistics.num_generated_tokens = num_tokens
            if count == 1:
                opened, _ = self._waiting[0]
                self._fail(opened.index, Problem(opened.reader.clip.where, _OUT_OF_MEMORY))
            else:
                self._batch_size = self._statistics.final_batch_size = count // 2
                self._statistics.num_out_of_memory_retries += 1
        return []

    def _num_within_budget(self) -> int:
        model, options, longest = self._model, self._options, 0
        for count, (_, window) in enumerate(self._waiting[: self._batch_size]):
            positions = model.max_new_tokens(len(window.samples), 0, options.beam)
            longest = max(longest, min(positions, model.max_tokens))
            if count and (count + 1) * self._rows_per_window * longest > self._token_budget:
                return count
        return min(self._batch_size, len(self._waiting))

    def _decode(self, batch: Sequence[tuple[ClipReader, Window]]) -> list[list[WindowResult]]:
        with decoding(self._model, self._options.precision):
            encoded = encode(self._model, [window.samples for _, window in batch], self._options.window)
            detected = self._detect_first_languages(batch, encoded)
            # A clip's windows come in order, so each follows the language of the last at any batch size.
            hyps = [
                (index, hyp)
                for index, (reader, window) in enumerate(batch)
                for hyp in reader.hypotheses(window, encoded[index], detected.get(index))
            ]
            results: list[list[WindowResult]] = [[] for _ in batch]
            for group in chunked(hyps, self._batch_size):
                decoded = self._decoder.decode([hyp for _, hyp in group])
                for (index, _), parts in zip(group, decoded, strict=True):
                    results[index] += [window_result(self._decoder, part) for part in parts]
            return results

    def _detect_first_languages(
        self, batch: Sequence[tuple[ClipReader, Window]], encoded: Sequence[EncoderOutput]
    ) -> dict[int, str]:
        """In one pass, for each clip that has no language yet: that of its first window, by its place."""
        firsts: dict[ClipReader, int] = {}
        for index, (reader, window) in enumerate(batch):
            if not reader.language_before(window.start):
                firsts.setdefault(reader, index)
        if not firsts:
            return {}
        cross = cross_cache(self._model, [encoded[index] for index in firsts.values()])
        return dict(zip(firsts.values(), likeliest_languages(self._model, cross), strict=True))

    def _finish_if_done(self, opened: _OpenClip) -> None:
        if not opened.is_read or opened.num_waiting:
            return
        reader, clip = opened.reader, opened.reader.clip
        results = [result for _, parts in sorted(opened.results.items()) for result in parts]
        language = reader.language_before() or self._language_of_silence
        transcript = merge_windows(
            results, language, offset=clip.offset if self._options.timestamps else None
        )
        self._unreported.finished[opened.index] = replace(transcript, warning=reader.warning)
        self._unreported.unfinished.pop(opened.index, None)
        self._count_audio(opened, clip.duration)

    def _fail(self, index: int, problem: Problem) -> None:
        if index not in self._failed:
            self._failed.add(index)
            self._waiting = [(opened, window) for opened, window in self._waiting if opened.index != index]
            self._unreported.finished[index] = problem

    @cached_property
    def _language_of_silence(self) -> str:
        """A transcript always has a language, so one with no speech gets the model's own guess."""
        return detect_languages(self._model, [np.zeros(SAMPLE_RATE, dtype=np.float32)])[0]

    def _count_audio(self, opened: _OpenClip, seconds_reached: float) -> None:
        self._statistics.audio_seconds += max(seconds_reached - opened.seconds_done, 0.0)
        opened.seconds_done = max(seconds_reached, opened.seconds_done)

    def _count_batch(self, windows: Sequence[Window]) -> None:
        lengths = torch.tensor([len(window.samples) for window in windows])
        padded = self._model.network.encoder.padded_samples(
            lengths, self._options.window or self._model.window
        )
        self._statistics.num_batches += 1
        self._statistics.real_input_seconds += int(lengths.sum()) / SAMPLE_RATE
        self._statistics.padded_input_seconds += len(windows) * int(padded.max()) / SAMPLE_RATE


def _pays_to_prefetch(device: torch.device) -> bool:
    # With fewer threads, reading takes little of the time, and one more only holds up the network's.
    return device.type != "cpu" or torch.get_num_threads() >= 4
