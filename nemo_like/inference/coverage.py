"""Finds speech that a window's text passes over.

A model that was trained on single sentences ends after the first, and any model can skip a phrase. Where the
decoder looked as it wrote each token is a cheap hint of that, but is often wrong in a fine-tuned model. So a
text is taken to end at a pause only if its last words are as likely without the audio after that pause.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.vad import FRAME, SpeechDetector, levels, runs_of
from nemo_like.inference.drafts import MAX_WORDS_A_SECOND, Draft, attention_of, rescored
from nemo_like.inference.listening import encode
from nemo_like.model import Model
from nemo_like.text.segments import is_spoken
from nemo_like.text.words import split_words

_FRAMES_A_SECOND = SAMPLE_RATE / FRAME
# In seconds of speech, the least that is worth decoding: after a pause, after none, and between two words.
_REST_SECONDS, _RUN_ON_SECONDS, _SKIPPED_SECONDS = 0.3, 1.5, 2.0
# The speech that one token may stand for.
_TOKEN_SECONDS = 0.4
# So few tokens far ahead of the rest have looked at a like sound, or at nothing.
_MAX_STRAY_TOKENS = 2
# Stricter than for cutting windows, since a model makes up words for a sound that is not speech.
_SURE_SPEECH = 0.7
_MIN_PAUSE_FRAMES = 2
# Read speech has 10 to 15. A model that knows a sentence by heart can write it from its first half.
_MAX_LETTERS_A_SECOND = 22
_EDGE_SECONDS = 0.06
# The last words are at least this many tokens. Without their audio they lose more than this many nats.
_NUM_LAST_WORDS, _NUM_LAST_TOKENS, _MAX_LOSS = 2, 4, 2.5
# Tokens below this mean log-probability are a guess, and lose little without their audio. More must be left.
_GUESSED = -1.0


@dataclass(frozen=True)
class Gaps:
    """Each is the sample at which to divide the window, or None."""

    # Where speech goes on after the last word.
    rest: int | None = None
    # Beside speech that was skipped before or between words.
    skipped: int | None = None


def _in_order(places: Sequence[float]) -> list[int]:
    """The indices of the most places that do not go backwards. A piece of a word often looks elsewhere."""
    ends: list[float] = []
    lasts: list[int] = []
    before: list[int | None] = []
    for index, place in enumerate(places):
        length = bisect.bisect_right(ends, place)
        before.append(lasts[length - 1] if length else None)
        ends[length : length + 1], lasts[length : length + 1] = [place], [index]
    chain = lasts[-1:]
    while chain and (earlier := before[chain[-1]]) is not None:
        chain.append(earlier)
    return chain[::-1]


def _spoken(model: Model, tokens: Sequence[int]) -> list[int]:
    """The indices of the tokens that are not just punctuation."""
    pieces = map(model.tokenizer.bytes_of, tokens)
    return [index for index, piece in enumerate(pieces) if not piece.isascii() or is_spoken(piece.decode())]


def token_places(model: Model, draft: Draft) -> tuple[list[float], list[int]]:
    """The second that each spoken token looked at, and the indices of those that follow the audio."""
    attention, frame_seconds = attention_of(model, draft), draft.encoded.frame_seconds
    # A head with nothing to look for rests on a frame that all tokens share, most often at an edge.
    attention = attention - attention.median(dim=0).values
    edge = math.ceil(_EDGE_SECONDS / frame_seconds)
    attention[:, :edge] = attention[:, -edge:] = 0.0
    peaks = attention.argmax(dim=-1) * frame_seconds
    places = peaks[_spoken(model, draft.tokens)].tolist()
    if draft.slots["source_lang"] != draft.slots["target_lang"]:
        places.sort()  # A translation has an order of its own.
    return places, _in_order([place + 0.01 * index for index, place in enumerate(places)])


class _Speech:
    """A window's detected speech. Places are in seconds."""

    def __init__(self, samples: np.ndarray) -> None:
        self._samples, detector = samples, SpeechDetector()
        self._is_speech = detector.levelled_probabilities(samples) >= _SURE_SPEECH
        self._before = np.concatenate([[0], self._is_speech.cumsum()]) / _FRAMES_A_SECOND

    def _frame(self, place: float) -> int:
        return int(min(place * _FRAMES_A_SECOND, len(self._is_speech)))

    def between(self, start: float, end: float = np.inf) -> float:
        return float(self._before[self._frame(end)] - self._before[self._frame(start)])

    def pauses_after(self, place: float) -> list[float]:
        """A point in each pause that has speech on both sides, not long before the speech goes on."""
        runs = [
            np.divide(run, _FRAMES_A_SECOND)
            for run in runs_of(~self._is_speech)
            if np.ptp(run) >= _MIN_PAUSE_FRAMES
        ]
        points = [float(max((start + end) / 2, end - 0.4)) for start, end in runs if start and end > place]
        return [point for point in points if self.between(point) >= _REST_SECONDS]

    def quietest(self, start: float, end: float) -> float:
        loudness = levels(self._samples)
        first = min(self._frame(max(start, 0.0)), len(loudness) - 1)
        return (
            first + int(loudness[first : max(self._frame(end), first) + 1].argmin()) + 0.5
        ) / _FRAMES_A_SECOND

    def end_of_word(self, place: float) -> float:
        near = (
            pause for pause in self.pauses_after(place) if self.between(place, pause) <= 2 * _TOKEN_SECONDS
        )
        return next(near, None) or self.quietest(place + 0.1, place + 0.5)


def _without_strays(places: Sequence[float], order: list[int], speech: _Speech) -> list[int]:
    for count in range(1, min(_MAX_STRAY_TOKENS, len(order) - 1) + 1):
        if speech.between(places[order[-count - 1]], places[order[-count]]) > _RUN_ON_SECONDS:
            return order[:-count]
    return order


def _last_words(model: Model, tokens: Sequence[int]) -> list[int]:
    """The indices of their spoken tokens."""
    spoken = _spoken(model, tokens)
    for count in range(_NUM_LAST_TOKENS, len(spoken)):
        if len(split_words(model.tokenizer.decode(tokens[spoken[-count - 1] :]))) > _NUM_LAST_WORDS:
            return spoken[-count:]
    return spoken


def _rest(model: Model, draft: Draft, window: str | None, speech: _Speech, last_word: float) -> float | None:
    """The first cut that the text does not reach, if attention puts its `last_word` before any."""
    cuts, near = speech.pauses_after(0.0), speech.end_of_word(last_word)
    if near not in cuts and speech.between(near) >= _RUN_ON_SECONDS:
        bisect.insort(cuts, near)
    text = model.tokenizer.decode(draft.tokens)
    least = max(
        len(split_words(text)) / MAX_WORDS_A_SECOND, sum(map(str.isalpha, text)) / _MAX_LETTERS_A_SECOND
    )
    cuts = [cut for cut in cuts if speech.between(0, cut) >= least]
    if (guess := bisect.bisect_left(cuts, last_word - _TOKEN_SECONDS / 2)) == len(cuts):
        return None
    is_translation = draft.slots["source_lang"] != draft.slots["target_lang"]
    last = _spoken(model, draft.tokens) if is_translation else _last_words(model, draft.tokens)
    whole = float(rescored(model, draft).log_probs[last].sum())
    if whole < _GUESSED * len(last):
        cuts = [cut for cut in cuts if speech.between(cut) >= _SKIPPED_SECONDS]
        if guess >= len(cuts):
            return None

    def ends_before(cut: float) -> bool:
        heard, _ = draft.window.halves(round(cut * SAMPLE_RATE))
        head = dataclasses.replace(draft, window=heard, encoded=encode(model, [heard.samples], window)[0])
        return float(rescored(model, head).log_probs[last].sum()) >= whole - _MAX_LOSS

    # The guess is too late if the model looked at a later copy of its words.
    low, high = (0, guess) if ends_before(cuts[guess]) else (guess + 1, len(cuts))
    place = bisect.bisect_left(cuts, True, low, high, key=ends_before)
    return cuts[place] if place < len(cuts) else None


def _skipped(places: Sequence[float], order: list[int], speech: _Speech) -> float | None:
    """A pause that borders the first long stretch of speech at which no token looked."""
    edges = [0.0, *(places[index] for index in order), np.inf]
    for start, end in itertools.pairwise(edges):
        if speech.between(start, end) >= _SKIPPED_SECONDS:
            pauses = [p for p in speech.pauses_after(0.0) if start - 0.2 < p < end + _TOKEN_SECONDS]
            if pauses := [pause for pause in pauses if speech.between(0, pause) >= _REST_SECONDS]:
                return pauses[0 if start else -1]
    return None


def has_speech(draft: Draft) -> bool:
    """Enough that an empty text cannot be right."""
    return _Speech(draft.window.samples).between(0) >= _RUN_ON_SECONDS


def find_gaps(model: Model, draft: Draft, window: str | None) -> Gaps:
    """For a text that has words, and came to its end token. `window` is the one that it was encoded in."""
    places, order = token_places(model, draft)
    if not order:
        return Gaps()
    # Most texts reach from end to end, and so spare the detector's time.
    if np.diff([0.0, *(places[index] for index in order)]).max() < _RUN_ON_SECONDS:
        # The detector needs a second to settle.
        last, start = places[order[-1]], max(places[order[-1]] - 1.0, 0.0)
        if draft.window.seconds - last < 2 * _REST_SECONDS:
            return Gaps()
        if _Speech(draft.window.samples[round(start * SAMPLE_RATE) :]).between(last - start) < _REST_SECONDS:
            return Gaps()
    speech = _Speech(draft.window.samples)
    order = _without_strays(places, order, speech)
    is_translation = draft.slots["source_lang"] != draft.slots["target_lang"]
    if (rest := _rest(model, draft, window, speech, places[order[-1]])) is not None:
        return Gaps(rest=round(rest * SAMPLE_RATE))
    skipped = None if is_translation else _skipped(places, order, speech)
    return Gaps(skipped=None if skipped is None else round(skipped * SAMPLE_RATE))
