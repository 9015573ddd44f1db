"""A hypothesis for one window's text, and the three ways in which it can be wrong.

It can loop, pass over speech, or reach the token limit before the speech ends. This file only tells which,
and where. What to try next is decided in `decode`.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window
from nemo_like.audio.vad import VAD_FRAME, frame_levels, runs_of
from nemo_like.decoding.filters import Repeat, closing_repeat, longest_repeat
from nemo_like.decoding.rescoring import AttentionRecorder, Rescored, rescore, teacher_force
from nemo_like.inference.encode import EncoderOutput, cross_cache, encode
from nemo_like.model import Model
from nemo_like.text.prompt import Slots
from nemo_like.text.tokenizer import IncrementalDecoder
from nemo_like.text.words import cut_into_words, is_spoken, split_words

# No one speaks faster than this.
_MAX_WORDS_A_SECOND = 8
# A text whose tokens have a lower mean log-probability is a guess.
GUESSED_LOG_PROB = -1.0


@dataclass(frozen=True)
class WindowHypothesis:
    """One attempt at a window's text, with all that a retry needs. It has no tokens until it is searched."""

    window: Window
    slots: Slots
    encoded: EncoderOutput
    tokens: list[int] = field(default_factory=list)
    # No end token came, or speech is left that no search would put into words.
    truncated: bool = False
    looped: bool = False
    # If the window was split at the token limit: all that was generated, of which `tokens` are whole words.
    tokens_at_limit: list[int] = field(default_factory=list)
    # (tokens + 1, frames): the cross-attention, if the search could record it at no cost.
    attention: Tensor | None = None

    # These three bound the retries. A beam costs as much as several greedy searches.
    may_use_beam: bool = True
    # How many times decoding has gone on with the rest of a window, to arrive at this one.
    num_continuations: int = 0
    # How many times it was cut out of a window whose text had skipped speech.
    num_skips: int = 0

    @property
    def is_translation(self) -> bool:
        return bool(self.slots["source_lang"] != self.slots["target_lang"])


def attention_recorder(model: Model, hyp: WindowHypothesis, *, with_padding: bool) -> AttentionRecorder:
    """Collects the cross-attention of the model's alignment heads while the decoder runs."""
    config, encoded = model.network.decoder.config, hyp.encoded
    # A distilled model can carry its teacher's list, which names layers that it lacks.
    heads = model.extras.get("alignment_heads") or []
    is_own = all(layer < config.num_layers and head < config.num_heads for layer, head in heads)
    num_frames = min(len(encoded.frames), math.ceil(hyp.window.seconds / encoded.frame_seconds))
    return AttentionRecorder(num_frames, heads if is_own else [], with_padding=with_padding)


def _force_tokens(model: Model, hyp: WindowHypothesis, *, with_padding: bool) -> tuple[Tensor, Tensor]:
    """The decoder's output (tokens + 1, width) and cross-attention (tokens + 1, frames) for a given text."""
    recorder = attention_recorder(model, hyp, with_padding=with_padding)
    cross, prompt = cross_cache(model, [hyp.encoded]), model.prompt.encode(hyp.slots)
    return teacher_force(model.network.decoder, cross, prompt, hyp.tokens, recorder), recorder.attention()


def attention_of(model: Model, hyp: WindowHypothesis) -> Tensor:
    """(tokens + 1, frames): where the decoder looked as it wrote each token, and after the last."""
    if hyp.attention is not None and len(hyp.attention) > len(hyp.tokens):
        return hyp.attention[: len(hyp.tokens) + 1]
    return _force_tokens(model, hyp, with_padding=True)[1]


def rescored(model: Model, hyp: WindowHypothesis) -> Rescored:
    """The log-probability and the cross-attention of each token, from one more pass of the decoder."""
    hidden, attention = _force_tokens(model, hyp, with_padding=False)
    return rescore(model.network.decoder, hyp.tokens, model.tokenizer.eos_id, hidden, attention)


# Loops

# Words allowed beyond the fastest speech, for a short clip's "1000000" or "hahaha".
_SPARE_WORDS = 6
# The copies of a phrase, and the tokens that they fill, that show a loop rather than a long text.
_MIN_LOOP_COPIES, _MIN_LOOP_TOKENS = 3, 12


def _words_in(model: Model, tokens: Sequence[int], repeat: Repeat) -> int:
    unit = model.tokenizer.decode(tokens[repeat.start : repeat.start + repeat.period])
    return max(1, len(split_words(unit)))


def outruns_audio(model: Model, tokens: Sequence[int], seconds: float) -> bool:
    """Whether the text ends in more repeats than anyone could say in the time. The search then stops."""
    repeat = closing_repeat(tokens)
    if repeat is None or repeat.count < _MIN_LOOP_COPIES:
        return False
    return repeat.count * _words_in(model, tokens, repeat) > _MAX_WORDS_A_SECOND * seconds + _SPARE_WORDS


def ends_in_loop(tokens: Sequence[int]) -> bool:
    """Whether a text that reached the token limit did so by repeating itself."""
    repeat = closing_repeat(tokens)
    return bool(repeat and repeat.count >= _MIN_LOOP_COPIES and repeat.end - repeat.start >= _MIN_LOOP_TOKENS)


def num_copied_words(model: Model, tokens: Sequence[int]) -> int:
    """The words of the text's longest repetition, not counting its first copy."""
    repeat = longest_repeat(tokens)
    return 0 if repeat is None else (repeat.count - 1) * _words_in(model, tokens, repeat)


def trim_loop(model: Model, hyp: WindowHypothesis) -> WindowHypothesis:
    """Cuts the text where the model came nearest to ending, with at least one copy of what it repeats."""
    repeat = closing_repeat(hyp.tokens)
    assert repeat is not None
    scores, shortest = rescored(model, hyp), repeat.start + repeat.period
    if_ended_here = scores.log_probs.cumsum(0) + scores.end_log_probs[1:]
    return replace(hyp, tokens=hyp.tokens[: shortest + int(if_ended_here[shortest - 1 :].argmax())])


# Speech that is passed over
#
# A model that was trained on single sentences ends after the first, and any model can skip a phrase.
# Cross-attention is a cheap hint of that, but is often wrong in a fine-tuned model. So a text is taken to end
# at a pause only if its last words are as likely without the audio after that pause.

_FRAMES_A_SECOND = SAMPLE_RATE / VAD_FRAME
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


@dataclass(frozen=True)
class Gaps:
    """Where a window has speech that its text lacks. Each field is the sample at which to cut, or None."""

    # Where speech goes on after the last word.
    rest: int | None = None
    # Beside speech that was skipped before or between words.
    skipped: int | None = None


class _SpeechTimes:
    """Where a window has speech and pauses, in seconds from its start."""

    def __init__(self, window: Window) -> None:
        self._samples = window.samples
        self._is_speech = window.speech_probabilities >= _SURE_SPEECH
        self._before = np.concatenate([[0], self._is_speech.cumsum()]) / _FRAMES_A_SECOND

    def _frame(self, time: float) -> int:
        return int(min(time * _FRAMES_A_SECOND, len(self._is_speech)))

    def between(self, start: float, end: float = np.inf) -> float:
        """The seconds of speech."""
        return float(self._before[self._frame(end)] - self._before[self._frame(start)])

    def pauses_after(self, time: float) -> list[float]:
        """A point in each pause that has speech on both sides, not long before the speech goes on."""
        runs = [run for run in runs_of(~self._is_speech) if np.ptp(run) >= _MIN_PAUSE_FRAMES]
        pauses = [np.divide(run, _FRAMES_A_SECOND) for run in runs]
        points = [float(max((start + end) / 2, end - 0.4)) for start, end in pauses if start and end > time]
        return [point for point in points if self.between(point) >= _REST_SECONDS]

    def end_of_word(self, time: float) -> float:
        """The pause that closely follows `time`, or else the quietest point just after it."""
        for pause in self.pauses_after(time):
            if self.between(time, pause) <= 2 * _TOKEN_SECONDS:
                return pause
        levels = frame_levels(self._samples)
        first = min(self._frame(time + 0.1), len(levels) - 1)
        last = max(self._frame(time + 0.5), first)
        return (first + int(levels[first : last + 1].argmin()) + 0.5) / _FRAMES_A_SECOND


def has_speech(window: Window) -> bool:
    """Whether it has so much that an empty text cannot be right."""
    return _SpeechTimes(window).between(0) >= _RUN_ON_SECONDS


def find_gaps(model: Model, hyp: WindowHypothesis, window_mode: str | None) -> Gaps:
    """For a text that has words and came to its end token. `window_mode` is what it was encoded with."""
    times = _token_times(model, hyp)
    if not times or _plainly_covers(hyp.window, times):
        return Gaps()
    speech = _SpeechTimes(hyp.window)
    times = _without_strays(times, speech)
    if (rest := _early_end(model, hyp, window_mode, speech, times[-1])) is not None:
        return Gaps(rest=round(rest * SAMPLE_RATE))
    skipped = None if hyp.is_translation else _skip(times, speech)
    return Gaps(skipped=None if skipped is None else round(skipped * SAMPLE_RATE))


def _token_times(model: Model, hyp: WindowHypothesis) -> list[float]:
    """The second that each spoken token looked at, leaving out those that do not follow the audio."""
    attention, frame_seconds = attention_of(model, hyp), hyp.encoded.frame_seconds
    # A head with nothing to look for rests on a frame that all tokens share, most often at an edge.
    attention = attention - attention.median(dim=0).values
    edge = math.ceil(_EDGE_SECONDS / frame_seconds)
    attention[:, :edge] = attention[:, -edge:] = 0.0
    peaks = attention.argmax(dim=-1) * frame_seconds
    times = peaks[_spoken_indices(model, hyp.tokens)].tolist()
    if hyp.is_translation:
        times.sort()  # A translation has an order of its own.
    # A piece of a word often looks elsewhere. The slope forgives a slight step back.
    return [times[i] for i in longest_non_decreasing([time + 0.01 * i for i, time in enumerate(times)])]


def longest_non_decreasing(values: Sequence[float]) -> list[int]:
    """The indices of the longest subsequence that never goes down."""
    ends: list[float] = []
    lasts: list[int] = []
    before: list[int | None] = []
    for index, value in enumerate(values):
        length = bisect.bisect_right(ends, value)
        before.append(lasts[length - 1] if length else None)
        ends[length : length + 1], lasts[length : length + 1] = [value], [index]
    chain = lasts[-1:]
    while chain and (earlier := before[chain[-1]]) is not None:
        chain.append(earlier)
    return chain[::-1]


def _spoken_indices(model: Model, tokens: Sequence[int]) -> list[int]:
    """The indices of the tokens that are not just punctuation."""
    pieces = map(model.tokenizer.bytes_of, tokens)
    return [index for index, piece in enumerate(pieces) if not piece.isascii() or is_spoken(piece.decode())]


def _plainly_covers(window: Window, times: Sequence[float]) -> bool:
    """Whether the tokens reach from end to end. Most texts do, which spares a pass of the VAD."""
    if np.diff([0.0, *times]).max() >= _RUN_ON_SECONDS:
        return False
    if window.seconds - times[-1] < 2 * _REST_SECONDS:
        return True
    start = max(times[-1] - 1.0, 0.0)  # The VAD needs a second to settle.
    _, tail = window.halves(round(start * SAMPLE_RATE))
    return _SpeechTimes(tail).between(times[-1] - start) < _REST_SECONDS


def _without_strays(times: list[float], speech: _SpeechTimes) -> list[float]:
    for count in range(1, min(_MAX_STRAY_TOKENS, len(times) - 1) + 1):
        if speech.between(times[-count - 1], times[-count]) > _RUN_ON_SECONDS:
            return times[:-count]
    return times


def _last_word_indices(model: Model, tokens: Sequence[int]) -> list[int]:
    """The indices of the spoken tokens of the last few words."""
    spoken = _spoken_indices(model, tokens)
    for count in range(_NUM_LAST_TOKENS, len(spoken)):
        if len(split_words(model.tokenizer.decode(tokens[spoken[-count - 1] :]))) > _NUM_LAST_WORDS:
            return spoken[-count:]
    return spoken


def _early_end(
    model: Model, hyp: WindowHypothesis, window_mode: str | None, speech: _SpeechTimes, last_time: float
) -> float | None:
    """The first pause that the text does not reach, if attention puts its last token before any pause."""
    cuts, near = speech.pauses_after(0.0), speech.end_of_word(last_time)
    if near not in cuts and speech.between(near) >= _RUN_ON_SECONDS:
        bisect.insort(cuts, near)
    text = model.tokenizer.decode(hyp.tokens)
    num_words, num_letters = len(split_words(text)), sum(map(str.isalpha, text))
    time_to_say = max(num_words / _MAX_WORDS_A_SECOND, num_letters / _MAX_LETTERS_A_SECOND)
    cuts = [cut for cut in cuts if speech.between(0, cut) >= time_to_say]
    if (guess := bisect.bisect_left(cuts, last_time - _TOKEN_SECONDS / 2)) == len(cuts):
        return None
    last = (_spoken_indices if hyp.is_translation else _last_word_indices)(model, hyp.tokens)
    with_all_audio = float(rescored(model, hyp).log_probs[last].sum())
    # A guess loses little without its audio, so more speech must be left.
    if with_all_audio < GUESSED_LOG_PROB * len(last):
        cuts = [cut for cut in cuts if speech.between(cut) >= _SKIPPED_SECONDS]
        if guess >= len(cuts):
            return None

    def ends_before(cut: float) -> bool:
        head, _ = hyp.window.halves(round(cut * SAMPLE_RATE))
        shortened = replace(hyp, window=head, encoded=encode(model, [head.samples], window_mode)[0])
        return float(rescored(model, shortened).log_probs[last].sum()) >= with_all_audio - _MAX_LOSS

    # The guess is too late if the model looked at a later copy of its words.
    low, high = (0, guess) if ends_before(cuts[guess]) else (guess + 1, len(cuts))
    index = bisect.bisect_left(cuts, True, low, high, key=ends_before)
    return cuts[index] if index < len(cuts) else None


def _skip(times: Sequence[float], speech: _SpeechTimes) -> float | None:
    """A pause that borders the first long stretch of speech at which no token looked."""
    for start, end in itertools.pairwise([0.0, *times, np.inf]):
        if speech.between(start, end) >= _SKIPPED_SECONDS:
            pauses = [p for p in speech.pauses_after(0.0) if start - 0.2 < p < end + _TOKEN_SECONDS]
            if pauses := [pause for pause in pauses if speech.between(0, pause) >= _REST_SECONDS]:
                return pauses[0 if start else -1]
    return None


# The token limit
#
# The text stays, and decoding goes on with the rest of the audio. A stream has shown that text already, so
# this lets it give the same result as `transcribe`.

_MIN_SECONDS_TO_SPLIT, _MIN_REST_SECONDS = 2.0, 1.5
# The two parts overlap by this much on each side of where the text ends, and are merged as any windows are.
_MARGIN_SECONDS = 0.8
_MIN_LOOSE_TOKENS, _NUM_TOKENS_TIMED = 24, 5


def num_firm_tokens(limit: int) -> int:
    """How many of `limit` tokens stay whatever follows. A stream holds back the others, which are loose."""
    return max(limit - max(limit // 4, _MIN_LOOSE_TOKENS), limit // 2)


def num_loose_words(model: Model, hyp: WindowHypothesis) -> int:
    """The words at the end of a text that was split at the limit, which merging with the rest may drop."""
    generated = hyp.tokens_at_limit
    firm_text = IncrementalDecoder(model.tokenizer).push(generated[: num_firm_tokens(len(generated))])
    words = cut_into_words(model.tokenizer.decode(hyp.tokens))
    starts = [*itertools.accumulate(map(len, words), initial=0)][:-1]
    return sum(start >= len(firm_text) for start in starts)


def split_at_token_limit(model: Model, hyp: WindowHypothesis) -> tuple[WindowHypothesis, Window] | None:
    """The whole words with their audio, and the rest of the window. None if no one could have said them."""
    window, tokens = hyp.window, _without_last_word(model, hyp.tokens)
    head = replace(hyp, tokens=tokens, truncated=False, tokens_at_limit=hyp.tokens)
    time_to_say = len(cut_into_words(model.tokenizer.decode(tokens))) / _MAX_WORDS_A_SECOND
    if window.seconds < max(time_to_say, _MIN_SECONDS_TO_SPLIT) or not num_loose_words(model, head):
        return None
    # Not the words' timestamps: their path must cover all the audio, and can stretch the last ones over it.
    last_times = _token_times(model, head)[-_NUM_TOKENS_TIMED:]
    reached = max(median_low(last_times or [0.0]), time_to_say, 2 * _MARGIN_SECONDS)
    start = round(min(reached - _MARGIN_SECONDS, window.seconds - _MIN_REST_SECONDS) * SAMPLE_RATE)
    end = round((reached + _MARGIN_SECONDS) * SAMPLE_RATE)
    first = Window(window.start, window.samples[:end], window.overlaps_previous, overlaps_next=True)
    rest = Window(window.start + start, window.samples[start:], True, window.overlaps_next)
    return replace(head, window=first), rest


def _without_last_word(model: Model, tokens: Sequence[int]) -> list[int]:
    """The limit may have cut that word short."""
    text = "".join(cut_into_words(model.tokenizer.decode(tokens))[:-1])
    lengths = reversed(range(num_firm_tokens(len(tokens)), len(tokens)))
    length = next((n for n in lengths if text.startswith(model.tokenizer.decode(tokens[:n]))), 0)
    return list(tokens[:length])
