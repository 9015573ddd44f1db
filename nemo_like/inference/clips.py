"""One input to transcribe, and the reading of it as windows."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window, cut_windows
from nemo_like.audio.vad import is_tonal
from nemo_like.data.screening import require_decodable
from nemo_like.inference.drafts import Draft
from nemo_like.inference.listening import Encoded, detect_languages
from nemo_like.inference.nonspeech import is_speechless
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.passages import Passage
from nemo_like.inference.searching import Searcher
from nemo_like.inference.switching import by_language
from nemo_like.model import Model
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
