"""Tells a window of music, applause or noise, for which a model would invent words.

The detector alone cannot: it misses short words, whispers and song. So the model must agree. Whisper wants to
open such a window with a caption, as in "[Music]", and writes "Thank you" only since brackets are suppressed.
"""

import numpy as np
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector, runs_of
from nemo_like.inference.decode import Searcher
from nemo_like.inference.encode import Encoded, cross_cache, encode
from nemo_like.inference.hypothesis import Draft, num_copied_words, rescored
from nemo_like.model import Model
from nemo_like.text.words import is_spoken, split_words

# The detector takes the odd note or clap for speech: up to a second, or this share of a long or short window.
_STRAY_SECONDS, _STRAY_SHARE, _SHORT_STRAY_SHARE = 1.0, 0.1, 0.4
_DETECTOR_BLOCK = 64 * VAD_FRAME
# In the detector's frames: the shortest word, and the soft edges that it misses.
_WORD_FRAMES, _MARGIN = 4, 10
# For a caption or the no-speech token, and for the sum of the two.
_LIKELY, _BOTH_LIKELY = 0.4, 1.1
# A shorter window may be one word, which the detector misses and for which the no-speech token is likely.
_LONG_SECONDS = 3.0
# A text is a guess below this mean log-probability. Surer inventions are short stock phrases.
_GUESSED, _MIN_SUNG_WORDS = -1.0, 8


def _stray_speech(window: Window) -> np.ndarray | None:
    """Which frames are detected, or None if too many to be stray, as the first seconds usually show."""
    most = max(min(_STRAY_SECONDS, _SHORT_STRAY_SHARE * window.seconds), _STRAY_SHARE * window.seconds)
    detector, is_speech = VoiceActivityDetector(), np.zeros(0, dtype=bool)
    for start in range(0, len(window.samples), _DETECTOR_BLOCK):
        probabilities = detector.levelled_probabilities(window.samples[start : start + _DETECTOR_BLOCK])
        is_speech = np.concatenate([is_speech, probabilities >= 0.5])
        if is_speech.sum() * VAD_FRAME > most * SAMPLE_RATE:
            return None
    return is_speech


def _opening_odds(model: Model, encoded: Encoded, language: str) -> tuple[float, float]:
    """The probabilities of opening with a suppressed token, and of no speech in place of a language."""
    decoder = model.network.decoder
    prompt = model.prompt.encode({"source_lang": language, "target_lang": language})
    hidden = decoder(torch.tensor([prompt], device=model.device), cross_cache(model, [encoded]))[0]
    first, last = decoder.logits(hidden[[0, -1]]).float().softmax(dim=-1)
    return float(last[list(model.suppressed_tokens)].sum()), float(first[model.prompt.no_speech_token])


def _written(searcher: Searcher, draft: Draft) -> tuple[int, bool]:
    """How many words the model writes, and whether they are a guess, as repeats are however likely."""
    model, [found] = searcher.model, searcher.search([draft], 1)
    if not is_spoken(text := model.tokenizer.decode(found.tokens)):
        return 0, True
    num_words = len(split_words(text))
    repeats = found.truncated or 2 * num_copied_words(model, found.tokens) > num_words
    return num_words, repeats or float(rescored(model, found).log_probs.mean()) < _GUESSED


def _caption_language(model: Model, draft: Draft) -> str:
    """The language of music is detected at random, and Whisper has learnt captions mostly in English."""
    is_long = draft.window.seconds >= _LONG_SECONDS
    return "en" if is_long and "en" in model.prompt.languages else draft.slots["source_lang"]


def _suggest_none(caption: float, no_speech: float) -> bool:
    return caption >= _LIKELY or caption + no_speech >= _BOTH_LIKELY


def _undetected_is_speechless(searcher: Searcher, draft: Draft) -> bool:
    odds = _opening_odds(searcher.model, draft.encoded, _caption_language(searcher.model, draft))
    if not (sum(odds) >= _LIKELY if draft.window.seconds >= _LONG_SECONDS else _suggest_none(*odds)):
        return False
    num_words, is_guess = _written(searcher, draft)
    return is_guess or num_words < _MIN_SUNG_WORDS


def _detected_is_speechless(searcher: Searcher, draft: Draft, excerpt: np.ndarray) -> bool:
    """A word amid long music gets a caption too, but not when an `excerpt` has it alone."""
    model, language = searcher.model, _caption_language(searcher.model, draft)
    if not _suggest_none(*_opening_odds(model, draft.encoded, language)):
        return False
    num_words, is_guess = _written(searcher, draft)
    if not num_words or not is_guess:
        return is_guess
    [encoded] = encode(model, [excerpt], searcher.options.window)
    return sum(_opening_odds(model, encoded, language)) >= _BOTH_LIKELY


def is_speechless(searcher: Searcher, draft: Draft) -> bool:
    """For a draft that is yet to be searched."""
    if not searcher.options.vad or searcher.model.prompt.no_speech_token is None:
        return False
    if (is_speech := _stray_speech(draft.window)) is None:
        return False
    first, last = max(runs_of(is_speech), key=lambda run: run[1] - run[0], default=(0, 0))
    if last - first < _WORD_FRAMES:
        return _undetected_is_speechless(searcher, draft)
    excerpt = draft.window.samples[max(first - _MARGIN, 0) * VAD_FRAME : (last + _MARGIN) * VAD_FRAME]
    return _detected_is_speechless(searcher, draft, excerpt)
