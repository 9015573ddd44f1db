"""Detects the language that is spoken, and follows a recording from one language into another.

Every detection, also for training data and for a teacher's labels, is a call of `language_probs`.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window
from nemo_like.audio.vad import VAD_FRAME, runs_of
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.encode import EncoderOutput, cross_cache, decoding, encode
from nemo_like.inference.hypothesis import WindowHypothesis, num_copied_words, rescored
from nemo_like.model import Model
from nemo_like.nn.cache import CrossCache
from nemo_like.parallel import chunked
from nemo_like.text.prompt import Slots

LanguageProbs = dict[str, float]


def language_probs(model: Model, cross: CrossCache) -> list[LanguageProbs]:
    """For each row of encoded audio, the probability of each of the model's languages."""
    probe, decoder = model.prompt.language_probe, model.network.decoder
    assert probe is not None, "a format that cannot detect a language resolves one or refuses the row"
    prefix = torch.tensor(probe.prefix, device=model.device).expand(cross.num_clips, -1)
    logits = decoder.logits(decoder(prefix, cross)[:, -1])
    rows = logits[:, list(probe.tokens.values())].float().softmax(dim=-1).tolist()
    return [dict(zip(probe.tokens, row, strict=True)) for row in rows]


def likeliest_languages(model: Model, cross: CrossCache) -> list[str]:
    """The language of each row of encoded audio."""
    return [_likeliest(probs) for probs in language_probs(model, cross)]


def detect_languages(model: Model, audio: Sequence[np.ndarray]) -> list[str]:
    """The language at the start of each clip of 16 kHz samples."""
    languages = []
    with decoding(model, "auto"):
        for samples in audio:
            encoded = encode(model, [samples[: model.network.encoder.max_samples]], None)
            languages += likeliest_languages(model, cross_cache(model, encoded))
    return languages


def _likeliest(probs: LanguageProbs) -> str:
    return max(probs, key=probs.__getitem__)


# A change of language
#
# Told the wrong language, Whisper translates or invents. But its guess for accented or noisy speech wanders,
# so the language stays as it is unless the evidence against it is clear. Slices of the encoder's output are a
# cheap hint of a change within a window. Only parts that were encoded by themselves are believed.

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


def split_by_language(
    decoder: WindowDecoder, whole: WindowHypothesis, given: Slots
) -> list[WindowHypothesis]:
    """A hypothesis to search for each language in a window.

    `whole` is prompted with the language so far. `given` is the clip's own slots, which name no language.
    """
    model, window, present = decoder.model, whole.window, whole.slots["source_lang"]
    if window.seconds < _MIN_SPEECH_SECONDS:
        return [whole]
    edges = np.linspace(0, window.seconds, round(window.seconds / _SLICE_SECONDS) + 1).tolist()
    slices = _probs_of_slices(decoder, whole.encoded, edges)
    if all(own[present] >= _DOUBTED for own in slices):
        return [whole]

    [probs] = language_probs(model, cross_cache(model, [whole.encoded]))
    main, cuts = _likeliest(probs), []
    others = [own for own in slices if own[main] < _DOUBTED]
    # A model is sure of no slice of a language that it lacks.
    if others and max(max(own.values()) for own in slices) >= _SURE:
        other = _likeliest({code: sum(own[code] for own in others) for code in probs})
        cuts = _change_points(decoder, whole, main, other)
    if not cuts:
        return [_switch_if_clear(decoder, whole, probs, given)]

    parts: list[WindowHypothesis] = []
    for part in window.divided(cuts):
        [encoded] = encode(model, [part.samples], decoder.options.window)
        [probs] = language_probs(model, cross_cache(model, [encoded]))
        hyp = WindowHypothesis(part, (parts or [whole])[-1].slots, encoded)
        parts.append(_switch_if_clear(decoder, hyp, probs, given))
    is_mixed = any(part.slots != parts[0].slots for part in parts)
    return parts if is_mixed else [replace(whole, slots=parts[0].slots)]


def _probs_of_slices(
    decoder: WindowDecoder, encoded: EncoderOutput, edges: Sequence[float]
) -> list[LanguageProbs]:
    """`edges` are in seconds."""
    spans = itertools.pairwise(round(edge / encoded.frame_seconds) for edge in edges)
    slices = [EncoderOutput(encoded.frames[start:end], encoded.frame_seconds) for start, end in spans]
    # No more at once than the batch that memory has room for.
    batches = chunked(slices, decoder.statistics.final_batch_size or len(slices))
    model = decoder.model
    return [probs for batch in batches for probs in language_probs(model, cross_cache(model, batch))]


def _change_points(decoder: WindowDecoder, hyp: WindowHypothesis, main: str, other: str) -> list[int]:
    """The samples at which one language gives way to the other, and back. There may be none."""
    is_speech = _is_speech(hyp.window)
    edges = _phrase_edges(is_speech)
    seconds = [min(edge / _FRAMES_A_SECOND, hyp.window.seconds) for edge in edges]
    phrases = _probs_of_slices(decoder, hyp.encoded, seconds)
    evidence_for_other = [
        np.clip(math.log((probs[other] + 1e-9) / (probs[main] + 1e-9)), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        * is_speech[start:end].sum()
        for probs, (start, end) in zip(phrases, itertools.pairwise(edges), strict=True)
    ]
    # The run of phrases whose evidence differs most from that of all the others.
    before = np.concatenate([[0.0], np.cumsum(evidence_for_other)])
    spans = itertools.combinations(range(len(edges)), 2)
    first, last = max(spans, key=lambda span: abs(2 * (before[span[1]] - before[span[0]]) - before[-1]))
    start, end = edges[first], edges[last]
    if not _has_enough(is_speech[start:end]):
        return []
    sides = ((start, is_speech[:start]), (end, is_speech[end:]))
    return [cut * VAD_FRAME for cut, beyond in sides if _has_enough(beyond)]


def _phrase_edges(is_speech: np.ndarray) -> list[int]:
    """The frames amid pauses, and both ends. Where pauses lie close together, the longest is taken."""
    edges, least = [0, len(is_speech)], _MIN_PHRASE_SECONDS * _FRAMES_A_SECOND
    for start, end in sorted(runs_of(~is_speech), key=lambda run: run[0] - run[1]):
        middle = (start + end) // 2
        is_pause = end - start >= _MIN_PAUSE_FRAMES and start > 0 and end < len(is_speech)
        if is_pause and all(abs(middle - edge) >= least for edge in edges):
            edges.append(middle)
    return sorted(edges)


def _switch_if_clear(
    decoder: WindowDecoder, hyp: WindowHypothesis, probs: LanguageProbs, given: Slots
) -> WindowHypothesis:
    """`hyp`, prompted with its likeliest language if that is a clear change from the one that it has."""
    present, best = probs[hyp.slots["source_lang"]], _likeliest(probs)
    if present >= _DOUBTED or probs[best] < _LIKELY or not _has_enough(_is_speech(hyp.window)):
        return hyp
    switched = replace(hyp, slots=decoder.model.prompt.resolve({**given, "source_lang": best}))
    if probs[best] >= _OVERWHELMING_RATIO * present:
        return switched
    fluency = _fluency(decoder, switched)
    return switched if fluency > _FLUENT and fluency + _FLUENCY_SLACK > _fluency(decoder, hyp) else hyp


def _fluency(decoder: WindowDecoder, hyp: WindowHypothesis) -> float:
    """The mean log-probability of its text. That of a loop would be high, and means nothing."""
    [hyp] = decoder.search([hyp])
    if not hyp.tokens or hyp.looped or num_copied_words(decoder.model, hyp.tokens) > _MAX_COPIED_WORDS:
        return -math.inf
    return float(rescored(decoder.model, hyp).log_probs.mean())


def _is_speech(window: Window) -> np.ndarray:
    return window.speech_probabilities >= 0.5


def _has_enough(is_speech: np.ndarray) -> bool:
    return bool(is_speech.sum() >= _MIN_SPEECH_SECONDS * _FRAMES_A_SECOND)
