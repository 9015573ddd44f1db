"""Tells a window of music, applause or noise, for which a model would invent words.

The VAD alone cannot: it misses short words, whispers and song. So the model must agree. Whisper wants to open
such a window with a caption, as in "[Music]", and writes "Thank you" only since brackets are suppressed.
"""

import numpy as np
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector, runs_of
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.encode import EncoderOutput, cross_cache, encode
from nemo_like.inference.hypothesis import GUESSED_LOG_PROB, WindowHypothesis, num_copied_words, rescored
from nemo_like.model import Model
from nemo_like.text.words import is_spoken, split_words

# The VAD takes the odd note or clap for speech: up to a second, or this fraction of a long or short window.
_STRAY_SECONDS, _STRAY_FRACTION, _SHORT_STRAY_FRACTION = 1.0, 0.1, 0.4
_VAD_BLOCK = 64 * VAD_FRAME
# In the VAD's frames: the shortest word, and the soft edges that it misses.
_WORD_FRAMES, _MARGIN_FRAMES = 4, 10
# For the probability of a caption or of the no-speech token, and for the sum of the two.
_LIKELY, _BOTH_LIKELY = 0.4, 1.1
# A shorter window may be one word, which the VAD misses and for which the no-speech token is likely.
_LONG_SECONDS = 3.0
# The inventions that a model is sure of are stock phrases, which are shorter than this.
_MIN_SUNG_WORDS = 8


def is_nonspeech(decoder: WindowDecoder, hyp: WindowHypothesis) -> bool:
    """Whether a window that is yet to be searched should get no text."""
    if not decoder.options.vad or decoder.model.prompt.no_speech_token is None:
        return False
    if (is_speech := _stray_speech(hyp.window)) is None:
        return False
    first, last = max(runs_of(is_speech), key=lambda run: run[1] - run[0], default=(0, 0))
    if last - first < _WORD_FRAMES:
        return _model_agrees(decoder, hyp)
    start, end = max(first - _MARGIN_FRAMES, 0) * VAD_FRAME, (last + _MARGIN_FRAMES) * VAD_FRAME
    return _model_overrules(decoder, hyp, hyp.window.samples[start:end])


def _stray_speech(window: Window) -> np.ndarray | None:
    """Which frames the VAD takes for speech, or None as soon as they are too many to be stray."""
    seconds = window.seconds
    most = max(min(_STRAY_SECONDS, _SHORT_STRAY_FRACTION * seconds), _STRAY_FRACTION * seconds)
    vad, is_speech = VoiceActivityDetector(), np.zeros(0, dtype=bool)
    for start in range(0, len(window.samples), _VAD_BLOCK):
        probabilities = vad.levelled_probabilities(window.samples[start : start + _VAD_BLOCK])
        is_speech = np.concatenate([is_speech, probabilities >= 0.5])
        if is_speech.sum() * VAD_FRAME > most * SAMPLE_RATE:
            return None
    return is_speech


def _model_agrees(decoder: WindowDecoder, hyp: WindowHypothesis) -> bool:
    """The VAD found no word. Whether the model finds neither speech nor song."""
    probs = _nonspeech_probs(decoder.model, hyp, hyp.encoded)
    if not (sum(probs) >= _LIKELY if hyp.window.seconds >= _LONG_SECONDS else _points_to_nonspeech(*probs)):
        return False
    num_words, is_guess = _trial_search(decoder, hyp)
    return is_guess or num_words < _MIN_SUNG_WORDS


def _model_overrules(decoder: WindowDecoder, hyp: WindowHypothesis, word: np.ndarray) -> bool:
    """The VAD found the samples of one `word`. Whether the model is sure that they are none."""
    model = decoder.model
    if not _points_to_nonspeech(*_nonspeech_probs(model, hyp, hyp.encoded)):
        return False
    num_words, is_guess = _trial_search(decoder, hyp)
    if not num_words or not is_guess:
        return is_guess
    # A real word amid long music gets a caption too, but not when it is encoded alone.
    [alone] = encode(model, [word], decoder.options.window)
    return sum(_nonspeech_probs(model, hyp, alone)) >= _BOTH_LIKELY


def _nonspeech_probs(model: Model, hyp: WindowHypothesis, encoded: EncoderOutput) -> tuple[float, float]:
    """The probabilities of opening with a suppressed token, and of no speech in place of a language."""
    # The language of music is detected at random, and Whisper has learnt captions mostly in English.
    is_long = hyp.window.seconds >= _LONG_SECONDS
    language = "en" if is_long and "en" in model.prompt.languages else hyp.slots["source_lang"]
    prompt = model.prompt.encode({"source_lang": language, "target_lang": language})
    decoder = model.network.decoder
    hidden = decoder(torch.tensor([prompt], device=model.device), cross_cache(model, [encoded]))[0]
    first, last = decoder.logits(hidden[[0, -1]]).float().softmax(dim=-1)
    return float(last[list(model.suppressed_tokens)].sum()), float(first[model.prompt.no_speech_token])


def _points_to_nonspeech(caption: float, no_speech: float) -> bool:
    return caption >= _LIKELY or caption + no_speech >= _BOTH_LIKELY


def _trial_search(decoder: WindowDecoder, hyp: WindowHypothesis) -> tuple[int, bool]:
    """How many words the model writes, and whether they are a guess, as repeats are however likely."""
    model, [hyp] = decoder.model, decoder.search([hyp])
    if not is_spoken(text := model.tokenizer.decode(hyp.tokens)):
        return 0, True
    num_words = len(split_words(text))
    repeats = hyp.truncated or 2 * num_copied_words(model, hyp.tokens) > num_words
    return num_words, repeats or float(rescored(model, hyp).log_probs.mean()) < GUESSED_LOG_PROB
