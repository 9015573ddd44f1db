"""Reads a clip as windows: those of its channels' average, or for a call those of each channel in time order.

Ordinary stereo is read once. It is listened to on the way, and read again only if it turns out to be a call.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NoReturn

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.channels import is_call, own_sound, watched_mix
from nemo_like.audio.chunking import Window, cut_windows
from nemo_like.audio.samples import Downmix, model_blocks
from nemo_like.audio.vad import is_tonal
from nemo_like.data.screening import require_decodable
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.encode import EncoderOutput, cross_cache
from nemo_like.inference.hypothesis import WindowHypothesis
from nemo_like.inference.inputs import Clip
from nemo_like.inference.language import detect_languages, likeliest_languages, split_by_language
from nemo_like.inference.nonspeech import is_nonspeech
from nemo_like.inference.options import EACH
from nemo_like.inference.results import (
    Transcript,
    WindowResult,
    WindowResults,
    merge_channels,
    merge_windows,
    settled_text,
    settled_turns,
)

# A first window that is shorter, such as a cough or a greeting, does not decide a recording's language alone.
_SECONDS_TO_DETECT_LANGUAGE = 10.0


class WindowReader:
    """Reads a clip's mix, or one `channel`, and keeps track of the language to prompt each window with.

    Only `windows` may run in another thread than the network's. It raises InputError for a clip that cannot
    be decoded, and so does making one.
    """

    def __init__(
        self,
        decoder: WindowDecoder,
        clip: Clip,
        downmix: Downmix,
        channel: int | None,
        resumed: WindowResults,
    ) -> None:
        self.decoder, self.channel = decoder, channel
        self._clip, self._downmix, self._model = clip, downmix, decoder.model
        self._given = require_decodable(self._model, {**clip.slots, **decoder.context_slots})
        self._first_language: str | None = self._given["source_lang"]
        # The first windows, if the language is to be detected from several, until that is done.
        self._opening: list[Window] = []
        # The language at the end of each window with speech, by its start, so that a batch can be retried.
        self._languages = {start: parts[-1].language for start, parts in _of(channel, resumed) if parts}
        # The first damage that reading had to skip.
        self.warning: str | None = None

    def windows(self) -> Iterator[Window]:
        windows, first = self._cut(vad=self.decoder.options.vad), []
        for window in windows:
            first.append(window)
            if self._first_language or sum(one.seconds for one in first) >= _SECONDS_TO_DETECT_LANGUAGE:
                break
        if len(first) > 1:
            self._opening = first
        if not first and self._clip.duration > self._model.prompt.chunk_seconds[1]:
            # A VAD that finds nothing in a whole recording may be deaf to it, as it can be to song.
            windows = (window for window in self._cut(vad=False) if is_tonal(window.samples))
        yield from itertools.chain(first, windows)

    def language_before(self, start: float = math.inf) -> str | None:
        """The language that was last spoken before the sample `start`, if one is known yet."""
        for at, language in reversed(self._languages.items()):
            if at < start:
                return language
        if self._opening:
            audio = np.concatenate([window.samples for window in self._opening])
            [self._first_language], self._opening = detect_languages(self._model, [audio]), []
        return self._first_language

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
        if is_nonspeech(self.decoder, whole):
            return []
        hyps = [whole] if self._given["source_lang"] else split_by_language(self.decoder, whole, self._given)
        self._languages[window.start] = hyps[-1].slots["source_lang"]
        return hyps

    def _cut(self, *, vad: bool) -> Iterator[Window]:
        def on_damage(reason: str) -> None:
            self.warning = self.warning or reason

        blocks = self._clip.read(on_damage, self._downmix)
        return cut_windows(blocks, self._model.prompt.chunk_seconds, vad=vad, seconds=self._clip.duration)


# A window to decode, with the reader that it came from.
ReadWindow = tuple[WindowReader, Window]


def key_of(read: ReadWindow) -> tuple[int | None, int]:
    """Its key in `WindowResults`."""
    return read[0].channel, read[1].start


class _SeparateChannels(Exception):
    """Ends the reading of a mix, so that each channel is read in its place."""

    def __init__(self, count: int) -> None:
        self.count = count


class OpenClip:
    """A clip that is being transcribed: it gives windows, is given their `results`, and merges those."""

    def __init__(self, decoder: WindowDecoder, clip: Clip, resumed: WindowResults | None = None) -> None:
        self.clip, self._decoder, self._resumed = clip, decoder, resumed or {}
        self.results = dict(self._resumed)
        downmixes: dict[object, Downmix] = {None: partial(watched_mix, on_call=_end_call), EACH: _end_at_once}
        downmix = downmixes.get(decoder.options.channel, model_blocks)
        self.mix = WindowReader(decoder, clip, downmix, None, self._resumed)
        self._channels: list[WindowReader] = []
        # What `new_text` has given, and for channels the second up to which it goes.
        self._text_given, self._given_until = "", 0.0

    def windows(self) -> Iterator[ReadWindow]:
        """Those of the mix may be followed by those of the channels, which replace them."""
        if not self._channels:
            try:
                yield from ((self.mix, window) for window in self.mix.windows())
            except _SeparateChannels as found:
                self._open_channels(found.count)
        each = (zip(itertools.repeat(reader), reader.windows()) for reader in self._channels)
        yield from heapq.merge(*each, key=lambda pair: pair[1].start)

    def look_for_channels(self) -> bool:
        """Whether the channels are read apart. A stream must know that before it gives any text."""
        probes: dict[object, Downmix] = {None: _end_if_call, EACH: _end_at_once}
        probe = probes.get(self._decoder.options.channel)
        try:
            # A pipe can be read only once.
            if probe is not None and self.clip.duration and self.clip.blocks is not None:
                list(self.clip.blocks(lambda _: None, probe))
        except _SeparateChannels as found:
            self._open_channels(found.count)
        return bool(self._channels)

    def _open_channels(self, count: int) -> None:
        options = self._decoder.options
        # Times put the channels' text in order.
        decoder = self._decoder.with_options(timestamps=options.timestamps or "segment")

        def reader(channel: int) -> WindowReader:
            def downmix(blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
                return model_blocks(
                    own_sound(blocks, rate, channel, shares_once=options.channel != EACH), rate
                )

            return WindowReader(decoder, self.clip, downmix, channel, self._resumed)

        self._channels = [reader(channel) for channel in range(count)]

    @property
    def language(self) -> str | None:
        """The language that was last spoken, on the first channel that has one."""
        return next(filter(None, (reader.language_before() for reader in self._readers)), None)

    @property
    def warning(self) -> str | None:
        return next(filter(None, (reader.warning for reader in self._readers)), None)

    def transcript(self, language_of_silence: Callable[[], str]) -> Transcript:
        """Once every window has its results."""
        options, language = self._decoder.options, self.language or language_of_silence()
        is_timed = options.timestamps or options.channel == EACH
        offset, each = self.clip.offset if is_timed else None, self._results_of_readers()
        if self._channels:
            return merge_channels(each, language, offset=offset, warning=self.warning)
        return merge_windows(each[0], language, offset=offset, warning=self.warning)

    def new_text(self, whole: Transcript | None = None) -> str:
        """The text since the last call that no later window can change, or else the rest of the `whole`."""
        if whole is not None:
            text = whole.text
        elif self._decoder.options.keep_special_tokens:
            text = ""
        elif self._channels:
            reached = max((start for _, start in self.results), default=0) / SAMPLE_RATE
            turns, self._given_until = settled_turns(self._results_of_readers(), self._given_until, reached)
            text = (self._text_given + turns).lstrip()
        else:
            text = settled_text(self._results_of_readers()[0])
        new = text[len(self._text_given) :]
        self._text_given += new
        return new

    @property
    def _readers(self) -> list[WindowReader]:
        return self._channels or [self.mix]

    def _results_of_readers(self) -> list[list[WindowResult]]:
        return [
            [result for _, parts in _of(reader.channel, self.results) for result in parts]
            for reader in self._readers
        ]


def _of(channel: int | None, results: WindowResults) -> list[tuple[int, list[WindowResult]]]:
    """One reader's results, by their start."""
    return sorted((start, parts) for (own, start), parts in results.items() if own == channel)


def _end_call() -> NoReturn:
    raise _SeparateChannels(2)


def _end_if_call(blocks: Iterable[np.ndarray], sample_rate: int) -> Iterator[np.ndarray]:
    return _end_call() if is_call(blocks, sample_rate) else iter(())


def _end_at_once(blocks: Iterable[np.ndarray], sample_rate: int) -> NoReturn:
    raise _SeparateChannels(len(next(iter(blocks))))
