"""The long-form loop: cuts clips into windows, decodes them in shared batches, and merges their texts.

Validation, `evaluate`, `transcribe` and the viewer all call `transcribe_clips`, so they decode alike.
The server has a queue of its own, in front of the same `BatchDecoder`.
A window goes through `encode`, `WindowReader.hypotheses`, `WindowDecoder.decode` and `window_result`.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window
from nemo_like.decoding.hotwords import NUM_TRIALS
from nemo_like.devices import free_memory, is_out_of_memory
from nemo_like.errors import InputError, Problem
from nemo_like.inference.batch_size import fitting_batch_size
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.encode import EncoderOutput, cross_cache, decoding, encode, evaluating
from nemo_like.inference.hypothesis import WindowHypothesis
from nemo_like.inference.inputs import Clip
from nemo_like.inference.language import detect_languages, likeliest_languages
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.prepare import prepare
from nemo_like.inference.reader import OpenClip, ReadWindow, WindowReader, key_of
from nemo_like.inference.results import Statistics, Transcript, WindowResult, WindowResults
from nemo_like.inference.timestamps import window_result
from nemo_like.logging import Progress, clock
from nemo_like.model import Model
from nemo_like.parallel import chunked, prefetch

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
        with closing(_Job(decoder, longest).run(clips, resumed or {})) as batches:
            for batch in batches:
                outcomes |= batch.finished
                if on_batch is not None:
                    on_batch(batch)
    counters.elapsed_seconds = time.perf_counter() - started
    return [outcomes[index] for index in range(len(clips))]


class BatchDecoder:
    """Decodes the windows of any clips together, and halves its batch `size` whenever memory runs out.

    Their readers may differ from `decoder` in the prompt, the hotwords and the times that they ask for.
    """

    def __init__(self, decoder: WindowDecoder, longest_seconds: float = math.inf) -> None:
        self._statistics = decoder.statistics
        self._model, self._options = model, options = decoder.model, decoder.options
        self._rows_per_window = options.beam + (NUM_TRIALS if options.hotwords else 0)
        self.size = self._statistics.final_batch_size = options.batch_size or fitting_batch_size(
            model, seconds=longest_seconds, window=options.window, rows=self._rows_per_window
        )
        self._token_budget = options.batch_tokens or self.size * _BEAMS_IN_BUDGET * model.max_tokens
        self._language_of_silence: str | None = None

    def decode(self, waiting: Sequence[ReadWindow]) -> list[list[WindowResult]]:
        """The results of as many of the first windows as the batch size, token budget and memory allow.

        There are none if the first does not fit even alone. A reader's windows must come in their order.
        """
        while True:
            count, num_tokens = self._num_within_budget(waiting), self._statistics.num_generated_tokens
            try:
                results = self._decode(waiting[:count])
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            else:
                self._count_batch([window for _, window in waiting[:count]])
                return results
            # Only here, past the handler, has the traceback let go of the attempt's tensors.
            free_memory()
            self._statistics.num_generated_tokens = num_tokens
            if count == 1:
                return []
            self.size = self._statistics.final_batch_size = count // 2
            self._statistics.num_out_of_memory_retries += 1

    def language_of_silence(self) -> str:
        """A transcript always has a language, so one with no speech gets the model's own guess."""
        if self._language_of_silence is None:
            [self._language_of_silence] = detect_languages(self._model, [np.zeros(SAMPLE_RATE, np.float32)])
        return self._language_of_silence

    def _num_within_budget(self, waiting: Sequence[ReadWindow]) -> int:
        model, options, longest = self._model, self._options, 0
        for count, (_, window) in enumerate(waiting[: self.size]):
            positions = model.max_new_tokens(len(window.samples), 0, options.beam)
            longest = max(longest, min(positions, model.max_tokens))
            if count and (count + 1) * self._rows_per_window * longest > self._token_budget:
                return count
        return min(self.size, len(waiting))

    def _decode(self, batch: Sequence[ReadWindow]) -> list[list[WindowResult]]:
        with decoding(self._model, self._options.precision):
            encoded = encode(self._model, [window.samples for _, window in batch], self._options.window)
            detected = self._detect_first_languages(batch, encoded)
            # One search has one list of hotwords.
            searches: dict[tuple[str, ...], list[tuple[int, WindowHypothesis]]] = defaultdict(list)
            # A clip's windows come in order, so each follows the language of the last at any batch size.
            for index, (reader, window) in enumerate(batch):
                hyps = reader.hypotheses(window, encoded[index], detected.get(index))
                searches[reader.decoder.options.hotwords] += [(index, hyp) for hyp in hyps]
            decoders = [reader.decoder for reader, _ in batch]
            results: list[list[WindowResult]] = [[] for _ in batch]
            for group in (group for search in searches.values() for group in chunked(search, self.size)):
                decoded = decoders[group[0][0]].decode([hyp for _, hyp in group])
                for (index, _), parts in zip(group, decoded, strict=True):
                    results[index] += [window_result(decoders[index], part) for part in parts]
            return results

    def _detect_first_languages(
        self, batch: Sequence[ReadWindow], encoded: Sequence[EncoderOutput]
    ) -> dict[int, str]:
        """In one pass, for each clip that has no language yet: that of its first window, by its place."""
        firsts: dict[WindowReader, int] = {}
        for index, (reader, window) in enumerate(batch):
            if not reader.language_before(window.start):
                firsts.setdefault(reader, index)
        if not firsts:
            return {}
        cross = cross_cache(self._model, [encoded[index] for index in firsts.values()])
        return dict(zip(firsts.values(), likeliest_languages(self._model, cross), strict=True))

    def _count_batch(self, windows: Sequence[Window]) -> None:
        lengths = torch.tensor([len(window.samples) for window in windows])
        padded = self._model.network.encoder.padded_samples(
            lengths, self._options.window or self._model.window
        )
        self._statistics.num_batches += 1
        self._statistics.real_input_seconds += int(lengths.sum()) / SAMPLE_RATE
        self._statistics.padded_input_seconds += len(windows) * int(padded.max()) / SAMPLE_RATE


@dataclass(eq=False)
class _Begun:
    """A clip of the job that has been begun, and how far it has come."""

    index: int
    opened: OpenClip
    num_waiting: int = 0
    is_read: bool = False
    seconds_done: float = 0.0


class _Failure(NamedTuple):
    clip_index: int
    problem: Problem


# What reading gives: a clip's next window, None at its end, or why it cannot go on.
_Event = tuple[_Begun, ReadWindow | None] | _Failure


class _Job:
    """Reads a list of clips one after another, and fills batches from the queue of their windows."""

    def __init__(self, decoder: WindowDecoder, longest_seconds: float) -> None:
        self._decoder, self._statistics = decoder, decoder.statistics
        self._batches = BatchDecoder(decoder, longest_seconds)
        self._waiting: list[tuple[_Begun, ReadWindow]] = []
        self._failed: set[int] = set()
        self._unreported = BatchResult()

    def run(
        self, clips: Sequence[Clip], resumed: Mapping[int, WindowResults]
    ) -> Generator[BatchResult, None, None]:
        # Longest first, so that a lack of memory shows at once.
        order = sorted(range(len(clips)), key=lambda index: -clips[index].duration)
        events = (event for i in order for event in self._read(i, clips[i], resumed.get(i, {})))
        # Nothing could interrupt a thread that waits for a pipe, whose duration is 0.
        if _pays_to_prefetch(self._decoder.model.device) and all(clip.duration for clip in clips):
            events = prefetch(events, self._batches.size)
        with closing(events):
            for event in events:
                self._enqueue(event)
                # One window ahead, so that a batch knows which clips it finishes.
                while len(self._waiting) > self._batches.size or (
                    self._unreported.finished and not self._waiting
                ):
                    yield self._next_batch()
        while self._waiting:
            yield self._next_batch()

    def _read(self, index: int, clip: Clip, resumed: WindowResults) -> Iterator[_Event]:
        """This may run in another thread."""
        try:
            begun = _Begun(index, OpenClip(self._decoder, clip, resumed))
            for window in begun.opened.windows():
                yield begun, window
                if index in self._failed:
                    return
            last: _Event = begun, None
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
        begun, read = event
        if begun.index in self._failed:
            return
        if read is None:
            begun.is_read = True
            self._finish_if_done(begun)
        elif key_of(read) in begun.opened.results:
            begun.seconds_done = max(begun.seconds_done, read[1].span[1])
        else:
            begun.num_waiting += 1
            self._waiting.append((begun, read))

    def _next_batch(self) -> BatchResult:
        decoded: list[list[WindowResult]] = []
        while self._waiting and not (decoded := self._batches.decode([read for _, read in self._waiting])):
            begun, _ = self._waiting[0]
            self._fail(begun.index, Problem(begun.opened.clip.where, _OUT_OF_MEMORY))
        batch, self._waiting = self._waiting[: len(decoded)], self._waiting[len(decoded) :]
        for (begun, read), results in zip(batch, decoded, strict=True):
            begun.opened.results[key_of(read)] = results
            self._unreported.unfinished.setdefault(begun.index, {})[key_of(read)] = results
            begun.num_waiting -= 1
            self._count_audio(begun, read[1].span[1])
            self._finish_if_done(begun)
        result, self._unreported = self._unreported, BatchResult()
        return result

    def _finish_if_done(self, begun: _Begun) -> None:
        if begun.is_read and not begun.num_waiting:
            self._unreported.finished[begun.index] = begun.opened.transcript(
                self._batches.language_of_silence
            )
            self._unreported.unfinished.pop(begun.index, None)
            self._count_audio(begun, begun.opened.clip.duration)

    def _fail(self, index: int, problem: Problem) -> None:
        if index not in self._failed:
            self._failed.add(index)
            self._waiting = [(begun, read) for begun, read in self._waiting if begun.index != index]
            self._unreported.finished[index] = problem

    def _count_audio(self, begun: _Begun, seconds_reached: float) -> None:
        self._statistics.audio_seconds += max(seconds_reached - begun.seconds_done, 0.0)
        begun.seconds_done = max(seconds_reached, begun.seconds_done)


def _pays_to_prefetch(device: torch.device) -> bool:
    # With fewer threads, reading takes little of the time, and one more only holds up the network's.
    return device.type != "cpu" or torch.get_num_threads() >= 4
