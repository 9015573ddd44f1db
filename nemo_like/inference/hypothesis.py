"""One attempt at a window's text, and what can be wrong with it."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median_low

import numpy as np
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector, frame_levels, runs_of
from nemo_like.decoding.repetition import Repeat, closing_repeat, longest_repeat
from nemo_like.decoding.rescoring import AttentionRecorder, Rescored, rescore, teacher_force
from nemo_like.inference.encode import Encoded, cross_cache, encode
from nemo_like.model import Model
from nemo_like.text.prompt import Slots
from nemo_like.text.tokenizer import IncrementalDecoder
from nemo_like.text.words import cut_into_words, is_spoken, split_words

# No one repeats words faster than this. The allowance covers a short clip's "1000000" or "hahaha".
MAX_WORDS_A_SECOND, _WORDS_ALLOWED = 8, 6
# The copies of a phrase that, at the token limit, show a loop rather than a long text.
_COPIES_AT_LIMIT, _TOKENS_AT_LIMIT = 3, 12


@dataclass(frozen=True)
class Draft:
    window: Window
    slots: Slots
    encoded: Encoded
    tokens: list[int]
    # No end token came, or speech is left that no search would put into words.
    truncated: bool = False
    looped: bool = False
    # Whether a loop may be tried again with a beam, which costs as much as several searches.
    may_use_beam: bool = True
    # If the window was divided at the token limit: all the tokens, of which `tokens` are the whole words.
    written: list[int] = field(default_factory=list)
    # How many times its window was divided before this rest of it was left.
    num_divisions: int = 0
    # How many times it was cut out of a window whose text had skipped speech.
    num_skips: int = 0
    # What `attention_of` would work out, if the search could tell it at no cost.
    attention: Tensor | None = None


def _words_in(model: Model, tokens: Sequence[int], repeat: Repeat) -> int:
    unit = model.tokenizer.decode(tokens[repeat.start : repeat.start + repeat.period])
    return max(1, len(split_words(unit)))


def outruns_audio(model: Model, tokens: Sequence[int], seconds: float) -> bool:
    """Whether the text ends in more repeats than anyone could say in the time. The search then stops."""
    repeat = closing_repeat(tokens)
    if repeat is None or repeat.count < _COPIES_AT_LIMIT:
        return False
    return repeat.count * _words_in(model, tokens, repeat) > MAX_WORDS_A_SECOND * seconds + _WORDS_ALLOWED


def ends_in_loop(tokens: Sequence[int]) -> bool:
    """For a text that never ended."""
    repeat = closing_repeat(tokens)
    return bool(repeat and repeat.count >= _COPIES_AT_LIMIT and repeat.end - repeat.start >= _TOKENS_AT_LIMIT)


def num_copied_words(model: Model, tokens: Sequence[int]) -> int:
    repeat = longest_repeat(tokens)
    return 0 if repeat is None else (repeat.count - 1) * _words_in(model, tokens, repeat)


def gaze_for(model: Model, draft: Draft, *, with_padding: bool) -> AttentionRecorder:
    config, encoded = model.network.decoder.config, draft.encoded
    # A distilled model can carry its teacher's list, which names layers that it lacks.
    heads = model.extras.get("alignment_heads") or []
    is_own = all(layer < config.num_layers and head < config.num_heads for layer, head in heads)
    num_frames = min(len(encoded.frames), math.ceil(draft.window.seconds / encoded.frame_seconds))
    return AttentionRecorder(num_frames, heads if is_own else [], with_padding=with_padding)


def _read_back(model: Model, draft: Draft, gaze: AttentionRecorder) -> Tensor:
    cross, prompt = cross_cache(model, [draft.encoded]), model.prompt.encode(draft.slots)
    return teacher_force(model.network.decoder, cross, prompt, draft.tokens, gaze)


def attention_of(model: Model, draft: Draft) -> Tensor:
    """(tokens + 1, frames): where the decoder looked as it wrote each token, and after the last."""
    if draft.attention is not None and len(draft.attention) > len(draft.tokens):
        return draft.attention[: len(draft.tokens) + 1]
    _read_back(model, draft, gaze := gaze_for(model, draft, with_padding=True))
    return gaze.attention()


def rescored(model: Model, draft: Draft) -> Rescored:
    hidden = _read_back(model, draft, gaze := gaze_for(model, draft, with_padding=False))
    return rescore(model.network.decoder, draft.tokens, model.tokenizer.eos_id, hidden, gaze.attention())


def before_loop(model: Model, draft: Draft) -> list[int]:
    """The tokens up to where the model came nearest to ending, with at least one copy of what it repeats."""
    repeat = closing_repeat(draft.tokens)
    assert repeat is not None
    scores, shortest = rescored(model, draft), repeat.start + repeat.period
    whole = scores.log_probs.cumsum(0) + scores.end_log_probs[1:]
    return draft.tokens[: shortest + int(whole[shortest - 1 :].argmax())]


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
        self._samples, detector = samples, VoiceActivityDetector()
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
        loudness = frame_levels(self._samples)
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


_MIN_SECONDS, _MIN_REST_SECONDS = 2.0, 1.5
# The two parts overlap by this much on each side of where the text ends, and join at a seam as chunks do.
_MARGIN_SECONDS = 0.8
_MIN_LOOSE_TOKENS, _NUM_TOKENS_TIMED = 24, 5


def num_firm_tokens(limit: int) -> int:
    """The tokens that stay whatever follows. A stream holds back those after them."""
    return max(limit - max(limit // 4, _MIN_LOOSE_TOKENS), limit // 2)


def num_loose_words(model: Model, draft: Draft) -> int:
    """Those at the end of a divided window's text that its seam may drop."""
    firm = IncrementalDecoder(model.tokenizer).push(draft.written[: num_firm_tokens(len(draft.written))])
    count, place = 0, 0
    for word in cut_into_words(model.tokenizer.decode(draft.tokens)):
        count, place = count + (place >= len(firm)), place + len(word)
    return count


def _whole_words(model: Model, tokens: Sequence[int]) -> list[int]:
    """The last word may have been cut short."""
    text = "".join(cut_into_words(model.tokenizer.decode(tokens))[:-1])
    lengths = reversed(range(num_firm_tokens(len(tokens)), len(tokens)))
    return list(
        tokens[: next((n for n in lengths if text.startswith(model.tokenizer.decode(tokens[:n]))), 0)]
    )


def divided(model: Model, draft: Draft) -> tuple[Draft, Window] | None:
    """Its whole words with their audio, and the rest. None if no speaker could have said them."""
    window, tokens = draft.window, _whole_words(model, draft.tokens)
    head = dataclasses.replace(draft, tokens=tokens, truncated=False, written=draft.tokens)
    least = len(cut_into_words(model.tokenizer.decode(tokens))) / MAX_WORDS_A_SECOND
    if window.seconds < max(least, _MIN_SECONDS) or not num_loose_words(model, head):
        return None
    # Not the words' times: their path must cover all the audio, and can stretch the last ones over the rest.
    places, order = token_places(model, head)
    last = [places[index] for index in order[-_NUM_TOKENS_TIMED:]]
    reached = max(median_low(last or [0.0]), least, 2 * _MARGIN_SECONDS)
    start = round(min(reached - _MARGIN_SECONDS, window.seconds - _MIN_REST_SECONDS) * SAMPLE_RATE)
    end = round((reached + _MARGIN_SECONDS) * SAMPLE_RATE)
    heard = Window(window.start, window.samples[:end], window.overlaps_previous, overlaps_next=True)
    rest = Window(window.start + start, window.samples[start:], True, window.overlaps_next)
    return dataclasses.replace(head, window=heard), rest
