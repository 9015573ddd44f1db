"""Has any model transcribe speech that has no text, and judges each label that it writes.

It decodes as `transcribe` does. But a long recording's windows stay apart, each as a label of its own, so
that a label is always the text of exactly the audio that is trained on.
"""

import math
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from lhotse.cut import Cut

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window, cut_windows
from nemo_like.audio.vad import quietest_point
from nemo_like.data.cuts import slots_of, text_of, without_text
from nemo_like.data.loading import load_audio
from nemo_like.data.screening import has_speech
from nemo_like.errors import InputError
from nemo_like.inference.batch_size import fitting_batch_size
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.encode import decoding, encode
from nemo_like.inference.hypothesis import WindowHypothesis, num_copied_words, rescored
from nemo_like.inference.language import split_by_language
from nemo_like.inference.nonspeech import is_nonspeech
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.prepare import prepare
from nemo_like.model import Model
from nemo_like.nn.sparse_window import cheapest_like
from nemo_like.parallel import chunked
from nemo_like.text.prompt import Slots
from nemo_like.text.tokenizer import IncrementalDecoder
from nemo_like.text.words import is_spoken, with_leading_space
from nemo_like.training.distill.speech import clips_of
from nemo_like.training.placement import within_memory

# The longest piece of a long recording. Its text fits a model's tokens in any script, and is quick to mend.
_PIECE_SECONDS = 20
# Where a recording is divided into stretches, the cut moves up to this far, to lie between words.
_REACH_SECONDS = 2.0
_LOOPED_WORDS = 10
_NUM_CLIPS_TRIED = 100


class Stretch(NamedTuple):
    """A row's audio, or some minutes of it, with the teacher's prompt slots. Times are in seconds."""

    cut: Cut
    offset: float
    duration: float
    slots: Slots
    # Whether its language is only that of most of the corpus. Told the wrong one, a teacher translates.
    is_language_assumed: bool = False


class Label(NamedTuple):
    """The teacher's text for a piece of a row. The order of the fields is stored."""

    # In seconds, from the row's start.
    offset: float
    duration: float
    # Empty if no one speaks.
    text: str = ""
    # The geometric mean of its tokens' probabilities, or 0 with a fault.
    confidence: float = 0.0
    # `looped`, `cut_off` or `other_language`.
    fault: str | None = None


class Transcriber:
    """Labels stretches with `model`, in pieces of at most `max_seconds`."""

    def __init__(self, model: Model, options: DecodeOptions, max_seconds: float) -> None:
        self._model, self._max_seconds = prepare(model, options.precision), max_seconds
        window = cheapest_like(model.network.encoder, model.window)
        self._decoder = WindowDecoder(self._model, options).with_options(window=window)

    def label(self, stretches: Sequence[Stretch]) -> list[list[Label] | str]:
        """The labels of each stretch, or why it cannot be read. One with no speech has one empty label."""
        found: dict[int, list[Label] | str] = {}
        pieces: list[tuple[int, float, Window]] = []
        for place, stretch in enumerate(stretches):
            try:
                pieces += [(place, *piece) for piece in self._pieces(stretch)]
            except InputError as error:
                found[place] = str(error)
        pieces.sort(key=lambda piece: -piece[2].seconds)
        asked = [(offset, window, stretches[place]) for place, offset, window in pieces]
        size = fitting_batch_size(self._model, rows=self._decoder.options.beam)
        with decoding(self._model, "auto"):
            labels = [label for batch in chunked(asked, size) for label in within_memory(self._decode, batch)]
        own: list[list[Label]] = [[] for _ in stretches]
        for (place, _, _), label in zip(pieces, labels, strict=True):
            own[place].append(label)
        return [
            found.get(place) or sorted(own[place]) or [Label(stretch.offset, stretch.duration)]
            for place, stretch in enumerate(stretches)
        ]

    def _pieces(self, stretch: Stretch) -> Iterator[tuple[float, Window]]:
        """Each window that may hold speech, after its offset in the row."""
        cut, start = stretch.cut, _between_words(stretch.cut, stretch.offset)
        audio = _load(cut, start, _between_words(cut, stretch.offset + stretch.duration))
        # An empty text says that the sound is not speech, unless someone clearly speaks.
        if text_of(cut) == "" and not has_speech(audio):
            return
        longest = math.ceil(self._max_seconds)
        if cut.duration > self._max_seconds:
            longest = min(_PIECE_SECONDS, int(self._max_seconds))
        for window in cut_windows([audio], (max(longest // 2, 2), longest), vad=True, seconds=None):
            yield start + window.span[0], Window(0, window.samples)

    def _decode(self, batch: Sequence[tuple[float, Window, Stretch]]) -> list[Label]:
        decoder, labels = self._decoder, [Label(offset, window.seconds) for offset, window, _ in batch]
        encoded = encode(self._model, [window.samples for _, window, _ in batch], decoder.options.window)
        hyps: list[tuple[int, WindowHypothesis]] = []
        for place, (_, window, stretch) in enumerate(batch):
            if is_nonspeech(decoder, whole := WindowHypothesis(window, stretch.slots, encoded[place])):
                continue
            parts = [whole]
            if stretch.is_language_assumed and self._model.prompt.language_probe is not None:
                parts = split_by_language(decoder, whole, {**slots_of(stretch.cut), "timestamp": False})
            # It is not trained in that language, since a strong accent can pass for one.
            if any(part.slots["source_lang"] != stretch.slots["source_lang"] for part in parts):
                labels[place] = labels[place]._replace(fault="other_language")
            hyps += [(place, part) for part in parts]
        decoded: list[list[WindowHypothesis]] = [[] for _ in batch]
        for (place, _), parts in zip(hyps, decoder.decode([hyp for _, hyp in hyps]), strict=True):
            decoded[place] += parts
        return [*map(self._judged, labels, decoded)]

    def _judged(self, label: Label, parts: Sequence[WindowHypothesis]) -> Label:
        """`parts` are those that decoding had to split the label's window into."""
        model = self._model
        texts = (with_leading_space(model.tokenizer.decode(part.tokens).strip()) for part in parts)
        if not is_spoken(text := "".join(texts).strip()):
            return label._replace(fault=None)
        if label.fault:
            return label._replace(text=text)
        tokens = [token for part in parts for token in part.tokens]
        if any(part.looped for part in parts) or num_copied_words(model, tokens) >= _LOOPED_WORDS:
            return label._replace(text=text, fault="looped")
        # Parts that were split at the token limit overlap, so their texts repeat some words.
        if any(part.truncated or part.tokens_at_limit for part in parts):
            return label._replace(text=text, fault="cut_off")
        log_probs = [log_prob for part in parts for log_prob in self._log_probs(part)]
        return label._replace(text=text, confidence=round(math.exp(np.mean(log_probs)), 4))

    def _log_probs(self, hyp: WindowHypothesis) -> Iterator[float]:
        """Of the text's tokens and its end, but for hotwords, which are given because it doubts them."""
        scores, detokenizer = rescored(self._model, hyp), IncrementalDecoder(self._model.tokenizer)
        pieces = [detokenizer.push(token) for token in hyp.tokens]
        text, is_steered = "".join(pieces), np.zeros(sum(map(len, pieces)) + 1, bool)
        for word in self._decoder.options.hotwords:
            for match in re.finditer(re.escape(word), text, re.IGNORECASE):
                is_steered[match.start() : match.end()] = True
        ends = accumulate(map(len, pieces))
        for piece, end, log_prob in zip(pieces, ends, scores.log_probs.tolist(), strict=True):
            # A token that completes no character belongs to the next one.
            if not is_steered[end - 1 if piece else end]:
                yield log_prob
        yield float(scores.end_log_probs[-1])


def sampled_speech(stretches: Sequence[Stretch], max_seconds: float) -> Iterator[np.ndarray]:
    """Clips from anywhere in the stretches, since a recording may open with music or silence.

    Those with no clear speech come only if none has any, as when each is one short word.
    """
    spans = clips_of(np.array([one.duration for one in stretches]), max_seconds, math.inf, seed=0)
    wordless, has_found_speech = [], False
    for span in random.Random(0).sample(spans, min(len(spans), _NUM_CLIPS_TRIED)):
        start = (stretch := stretches[span.row]).offset + span.offset
        with suppress(InputError):  # Reported when it is labelled.
            if has_speech(samples := _load(stretch.cut, start, start + span.duration)):
                has_found_speech = True
                yield samples
            elif not has_found_speech:
                wordless.append(samples)
    if not has_found_speech:
        yield from wordless


def _load(cut: Cut, start: float, end: float) -> np.ndarray:
    if end - start < cut.duration:
        cut = without_text(cut).truncate(offset=start, duration=end - start)
    return load_audio(cut)


def _between_words(cut: Cut, time: float) -> float:
    """The quietest moment near `time`, unless that is an end of the cut. Neighbours agree on it."""
    if time < 1e-3 or time > cut.duration - 1e-3:
        return 0.0 if time < 1e-3 else cut.duration
    start = round(time) - 2 * _REACH_SECONDS  # It looks at the middle half.
    return start + quietest_point(_load(cut, start, start + 4 * _REACH_SECONDS)) / SAMPLE_RATE
