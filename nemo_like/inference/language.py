"""Follows a recording from one language into another, when none was given.

Told the wrong language, Whisper translates or invents. But its guess for accented or noisy speech wanders, so
the language stays as it is unless the evidence against it is clear. Slices of a window's encoded frames are a
cheap hint of a change within it. Only parts that were encoded by themselves are believed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector, runs_of
from nemo_like.inference.decode import Searcher
from nemo_like.inference.encode import Encoded, Odds, encode, language_odds, likeliest
from nemo_like.inference.hypothesis import Draft, num_copied_words, rescored
from nemo_like.parallel import chunked
from nemo_like.text.prompt import Slots

_FRAMES_A_SECOND = SAMPLE_RATE / VAD_FRAME
_SLICE_SECONDS, _MIN_PHRASE_SECONDS, _MIN_PAUSE_FRAMES = 4.5, 1.0, 3
# Less speech than this says too little of its language.
_MIN_SPEECH_SECONDS = 2.5
# A language is in doubt below the first, the likeliest by far above the second, and sure above the third.
_DOUBTED, _LIKELY, _SURE = 0.1, 0.5, 0.8
# An accent can make its speaker's first language 200 times as likely as the one that is spoken. Short of
# this ratio, the text must also read well in the new language, which accented speech does not.
_OVERWHELMING_RATIO = 300.0
_FLUENT, _FLUENCY_SLACK, _MAX_COPIED_WORDS = -0.85, 0.1, 3
# No phrase counts for more than these odds, in nats.
_MAX_LOG_ODDS = 4.0


def _is_speech(window: Window) -> np.ndarray:
    return VoiceActivityDetector().levelled_probabilities(window.samples) >= 0.5


def _has_enough(is_speech: np.ndarray) -> bool:
    return bool(is_speech.sum() >= _MIN_SPEECH_SECONDS * _FRAMES_A_SECOND)


def _slice_odds(searcher: Searcher, encoded: Encoded, edges: Sequence[float]) -> list[Odds]:
    """`edges` are in seconds."""
    places = [round(edge / encoded.frame_seconds) for edge in edges]
    slices = [Encoded(encoded.frames[a:b], encoded.frame_seconds) for a, b in itertools.pairwise(places)]
    # No more at once than the batch that fits into memory.
    batches = chunked(slices, searcher.statistics.final_batch_size or len(slices))
    return [odds for batch in batches for odds in language_odds(searcher.model, batch)]


def _phrase_edges(is_speech: np.ndarray) -> list[int]:
    """The frames amid pauses, and both ends. Where pauses lie close together, the longest is taken."""
    edges, least = [0, len(is_speech)], _MIN_PHRASE_SECONDS * _FRAMES_A_SECOND
    for start, end in sorted(runs_of(~is_speech), key=lambda run: run[0] - run[1]):
        middle = (start + end) // 2
        is_pause = end - start >= _MIN_PAUSE_FRAMES and start > 0 and end < len(is_speech)
        if is_pause and all(abs(middle - edge) >= least for edge in edges):
            edges.append(middle)
    return sorted(edges)


def _cuts(searcher: Searcher, window: Window, encoded: Encoded, main: str, other: str) -> list[int]:
    """The samples at which one language gives way to the other, and back. There may be none."""
    edges = _phrase_edges(is_speech := _is_speech(window))
    phrases = _slice_odds(searcher, encoded, [min(edge / _FRAMES_A_SECOND, window.seconds) for edge in edges])
    leanings = [
        np.clip(math.log((odds[other] + 1e-9) / (odds[main] + 1e-9)), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        * is_speech[start:end].sum()
        for odds, (start, end) in zip(phrases, itertools.pairwise(edges), strict=True)
    ]
    before = np.concatenate([[0.0], np.cumsum(leanings)])
    spans = itertools.combinations(range(len(edges)), 2)
    first, last = max(spans, key=lambda span: abs(2 * (before[span[1]] - before[span[0]]) - before[-1]))
    start, end = edges[first], edges[last]
    if not _has_enough(is_speech[start:end]):
        return []
    sides = ((start, is_speech[:start]), (end, is_speech[end:]))
    return [cut * VAD_FRAME for cut, beyond in sides if _has_enough(beyond)]


def _fluency(searcher: Searcher, draft: Draft) -> float:
    """The mean log-probability of its text. That of a loop would be high, and means nothing."""
    [found] = searcher.search([draft], 1)
    if not found.tokens or found.looped or num_copied_words(searcher.model, found.tokens) > _MAX_COPIED_WORDS:
        return -math.inf
    return float(rescored(searcher.model, found).log_probs.mean())


def _followed(searcher: Searcher, draft: Draft, odds: Odds, given: Slots) -> Draft:
    """The draft, in its likeliest language if that is a clear change from the one that it has."""
    present, best = odds[draft.slots["source_lang"]], likeliest(odds)
    if present >= _DOUBTED or odds[best] < _LIKELY or not _has_enough(_is_speech(draft.window)):
        return draft
    changed = replace(draft, slots=searcher.model.prompt.resolve({**given, "source_lang": best}))
    if odds[best] >= _OVERWHELMING_RATIO * present:
        return changed
    fluency = _fluency(searcher, changed)
    return changed if fluency > _FLUENT and fluency + _FLUENCY_SLACK > _fluency(searcher, draft) else draft


def by_language(searcher: Searcher, whole: Draft, given: Slots) -> list[Draft]:
    """A draft for each language in a window. `whole` has the language so far, and `given` has none."""
    model, window, present = searcher.model, whole.window, whole.slots["source_lang"]
    if window.seconds < _MIN_SPEECH_SECONDS:
        return [whole]
    edges = np.linspace(0, window.seconds, round(window.seconds / _SLICE_SECONDS) + 1).tolist()
    slices = _slice_odds(searcher, whole.encoded, edges)
    if all(own[present] >= _DOUBTED for own in slices):
        return [whole]
    [odds] = language_odds(model, [whole.encoded])
    main, cuts = likeliest(odds), []
    others = [own for own in slices if own[main] < _DOUBTED]
    # A model is sure of no slice of a language that it lacks.
    if others and max(max(own.values()) for own in slices) >= _SURE:
        other = likeliest({code: sum(own[code] for own in others) for code in odds})
        cuts = _cuts(searcher, window, whole.encoded, main, other)
    if not cuts:
        return [_followed(searcher, whole, odds, given)]
    parts: list[Draft] = []
    for part in window.divided(cuts):
        [encoded] = encode(model, [part.samples], searcher.options.window)
        draft = Draft(part, (parts or [whole])[-1].slots, encoded, [])
        parts.append(_followed(searcher, draft, language_odds(model, [encoded])[0], given))
    is_mixed = any(part.slots != parts[0].slots for part in parts)
    return parts if is_mixed else [replace(whole, slots=parts[0].slots)]
