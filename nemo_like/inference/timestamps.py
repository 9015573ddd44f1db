"""Times the words of a decoded window, by forced alignment. Asking for times never changes a transcript.

Every model's words are timed by cross-attention, which is also what merges overlapping windows. A model that
has a CTC aligner, or can write time tokens, then has those times put in their place.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import regex
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector, runs_of
from nemo_like.formats.aligner import aligner_of
from nemo_like.inference.decode import WindowDecoder
from nemo_like.inference.hypothesis import WindowHypothesis, num_loose_words, rescored
from nemo_like.inference.prepare import source_of
from nemo_like.inference.results import WindowResult
from nemo_like.model import Model
from nemo_like.text.alignment import matching_pairs
from nemo_like.text.normalizers import basic
from nemo_like.text.segments import SEAM_WORDS, Word
from nemo_like.text.tokenizer import IncrementalDecoder
from nemo_like.text.words import cut_into_words, is_spoken

# In seconds from the start of the window.
Span = tuple[float, float]

# A model that times a smaller fraction of the words is taken not to have learnt its time tokens.
_MIN_TIMED_FRACTION = 0.6
_MIN_PAUSE_FRAMES = 5
# Written shorter than it is said: a numeral, a sign, letters with dots or no vowel, or "etc.".
_SHORTHAND = regex.compile(r"[\p{N}\p{Sc}%‰°&@#+=§]|\p{L}[./]\p{L}|\b(?i:[b-df-hj-np-tv-xz]{2,}|etc|usw)$")
_ACRONYM = regex.compile(r"\p{Lu}{2}")
_EDGE_MARKS = regex.compile(r"^[^\p{L}\p{N}\p{Sc}#+]+|(?![%‰#&@])\p{P}+$")
# Shorthand stands for several words: at most this much speech for each character, with pauses up to that.
_SECONDS_A_CHARACTER, _MAX_INNER_PAUSE_SECONDS = 0.8, 0.6
# Less of a stretch of speech than this is the edge of a neighbouring word.
_MIN_SHARED_SECONDS = 0.3
_MIN_SYLLABLE_SECONDS = 0.1


def window_result(decoder: WindowDecoder, hyp: WindowHypothesis) -> WindowResult:
    """What is kept of a finished hypothesis: its text, and the times that the caller or merging needs."""
    model, options, window = decoder.model, decoder.options, hyp.window
    words = _words_by_attention(model, hyp) if options.timestamps or window.overlaps_next else []
    num_closing = min(num_loose_words(model, hyp), SEAM_WORDS) if hyp.tokens_at_limit else SEAM_WORDS
    return WindowResult(
        span=window.span,
        language=hyp.slots["source_lang"],
        text=model.tokenizer.decode(hyp.tokens),
        truncated=hyp.truncated,
        looped=hyp.looped,
        words=_with_models_own_times(decoder, hyp, words) if options.timestamps else [],
        opening=opening_words(model, hyp) if window.overlaps_previous else [],
        closing=words[-num_closing:] if window.overlaps_next else [],
        with_special_tokens=_with_special_tokens(model, hyp) if options.keep_special_tokens else None,
    )


def opening_words(model: Model, hyp: WindowHypothesis) -> list[Word]:
    """The words that may repeat the previous window's. Only they are timed, so a stream need not wait."""
    detokenizer, text, length = IncrementalDecoder(model.tokenizer), "", 0
    while length < len(hyp.tokens) and not has_whole_opening(text):
        text += detokenizer.push(hyp.tokens[length])
        length += 1
    return _words_by_attention(model, replace(hyp, tokens=hyp.tokens[:length]))[:SEAM_WORDS]


def has_whole_opening(text: str) -> bool:
    return len(cut_into_words(text)) > SEAM_WORDS + 1


def _with_special_tokens(model: Model, hyp: WindowHypothesis) -> str:
    ending = [] if hyp.truncated or hyp.tokens_at_limit else [model.tokenizer.eos_id]
    ids = [*model.prompt.encode(hyp.slots), *(hyp.tokens_at_limit or hyp.tokens), *ending]
    return "".join(IncrementalDecoder(model.tokenizer, keep_special_tokens=True).decode([ids]))


def _in_clip(span: Span, window: Window) -> Span:
    """The same span, from the start of the clip."""
    start, end = (window.span[0] + min(time, window.seconds) for time in span)
    return start, end


# By cross-attention


def _words_by_attention(model: Model, hyp: WindowHypothesis) -> list[Word]:
    detokenizer = IncrementalDecoder(model.tokenizer)
    pieces = [detokenizer.push(token) for token in hyp.tokens]
    pieces[-1:] = ["".join(pieces[-1:]) + detokenizer.flush()]
    if not (text := "".join(pieces)):
        return []
    scores = rescored(model, hyp)
    times = align_attention(scores.attention.numpy()) * hyp.encoded.frame_seconds

    # Tokens and words do not nest, so each character gets a part of the tokens that completed it.
    characters, first = [], 0
    for last, piece in enumerate(pieces, start=1):
        if piece:
            num_spaces = len(piece) - len(piece.lstrip())
            edges = [times[first]] * num_spaces
            edges += list(np.linspace(times[first], times[last], len(piece) - num_spaces + 1))
            log_prob = float(scores.log_probs[first:last].mean())
            characters += [(float(edges[i]), float(edges[i + 1]), log_prob) for i in range(len(piece))]
            first = last

    words, position, attended, confidences = cut_into_words(text), 0, [], []
    for word in words:
        own = characters[position : position + len(word)]
        voiced = [timed for timed, c in zip(own, word, strict=True) if is_spoken(c) or _SHORTHAND.match(c)]
        starts, ends, log_probs = zip(*(voiced or own), strict=True)
        attended.append((starts[0], ends[-1]))
        confidences.append(round(math.exp(fmean(log_probs)), 3))
        position += len(word)
    spans = snap_to_speech(words, attended, _speech_spans(hyp.window))
    return [
        Word(*_in_clip(span, hyp.window), word, confidence)
        for word, confidence, span in zip(words, confidences, spans, strict=True)
    ]


def align_attention(attention: np.ndarray) -> np.ndarray:
    """(rows, frames) -> each row's first frame, on the monotonic path that catches the most attention."""
    num_rows, num_frames = attention.shape
    # With the root, rows that look at several places still claim the frames that no other row wants.
    caught = np.pad(np.sqrt(attention, dtype=np.float64).cumsum(axis=1), ((0, 0), (1, 0)))
    frames, best = np.arange(num_frames + 1), caught[0]
    starts = np.zeros((num_rows, num_frames + 1), dtype=np.int64)
    for row in range(1, num_rows):
        before = best - caught[row]
        peak = np.maximum.accumulate(before)
        starts[row] = np.maximum.accumulate(np.where(before == peak, frames, 0))
        best = peak + caught[row]
    boundaries = [num_frames]
    for row in reversed(range(num_rows)):
        boundaries.append(starts[row, boundaries[-1]])
    return np.array(boundaries[:0:-1])


def _speech_spans(window: Window) -> list[Span]:
    mask = VoiceActivityDetector().decide(window.speech_probabilities)
    for start, end in runs_of(~mask):
        mask[start:end] = end - start < _MIN_PAUSE_FRAMES
    return [
        (max(start - 1, 0) * VAD_FRAME / SAMPLE_RATE, end * VAD_FRAME / SAMPLE_RATE)
        for start, end in runs_of(mask)
    ]


def snap_to_speech(words: Sequence[str], attended: Sequence[Span], speech: Sequence[Span]) -> list[Span]:
    """Attention gives each pause to some word. This keeps of each word's span only where it is spoken."""
    spans = [_longest_overlap(span, speech) for span in attended]
    has_case = not "".join(words).isupper()
    # From the last, since each is limited by where the next one starts.
    for index in reversed(range(len(words))):
        core = _EDGE_MARKS.sub("", words[index])
        if _SHORTHAND.search(core) or (has_case and _ACRONYM.search(core)):
            # A last word may be followed by speech that the text leaves out.
            longest = max(attended[index][1], spans[index][0] + _SECONDS_A_CHARACTER * len(core))
            limit = min([longest, *(start for start, _ in spans[index + 1 : index + 2])])
            spans[index] = _grow_shorthand(spans[index], attended[index], limit, speech)
    return spans


def _longest_overlap(span: Span, speech: Sequence[Span]) -> Span:
    overlaps = [(max(span[0], start), min(span[1], end)) for start, end in speech]
    start, end = max(overlaps, key=lambda overlap: overlap[1] - overlap[0], default=span)
    return (start, end) if start < end else span


def _grow_shorthand(span: Span, attended: Span, limit: float, speech: Sequence[Span]) -> Span:
    """Grows `span` back through the span `attended`, and on through the speech before `limit`.

    Attention leaves "$13.60" before "cents" is said, and the pauses inside it are not its ends.
    """
    start, end = span
    for first, last in reversed(speech):
        shared = last - max(first, attended[0])
        is_own = shared >= (_MIN_SYLLABLE_SECONDS if first >= attended[0] else _MIN_SHARED_SECONDS)
        if is_own and start - _MAX_INNER_PAUSE_SECONDS <= last <= start:
            start = max(first, attended[0])
    for first, last in speech:
        is_own = first <= end or last <= limit or min(attended[1], limit) - first >= _MIN_SHARED_SECONDS
        if is_own and first <= end + _MAX_INNER_PAUSE_SECONDS:
            end = max(end, min(last, limit))
    return start, end


# By a CTC aligner or time tokens


def _with_models_own_times(decoder: WindowDecoder, hyp: WindowHypothesis, words: list[Word]) -> list[Word]:
    if not words or hyp.is_translation:
        return words
    spans = _aligner_spans(decoder.model, hyp.window, words) or _time_token_spans(decoder, hyp, words)
    if len(spans) < _MIN_TIMED_FRACTION * len(words):
        return words
    # Words that got no time divide the gap between their neighbours.
    for first, last in runs_of(np.array([index not in spans for index in range(len(words))])):
        start, end = spans[first - 1][1] if first else 0.0, spans.get(last, (hyp.window.seconds,))[0]
        edges = np.linspace(start, max(start, end), last - first + 1).tolist()
        spans |= {first + i: (edges[i], edges[i + 1]) for i in range(last - first)}
    return [Word(*_in_clip(spans[i], hyp.window), word.word, word.confidence) for i, word in enumerate(words)]


def _aligner_spans(model: Model, window: Window, words: Sequence[Word]) -> dict[int, Span]:
    """By the index of each word that got one."""
    if (aligner := aligner_of(source_of(model))) is None:
        return {}
    tokens = [aligner.encode(word.word) for word in words]
    if not any(tokens):
        return {}
    log_probs = aligner.log_probs(torch.tensor(window.samples, device=model.device)).cpu().numpy()
    frames = iter(align_ctc(log_probs, [token for ids in tokens for token in ids]) or [])
    # Punctuation has no sound, so the aligner puts it anywhere in the pause.
    own = {
        index: [span for token, span in zip(ids, frames, strict=False) if not aligner.is_punctuation(token)]
        for index, ids in enumerate(tokens)
    }
    step = aligner.frame_seconds
    return {index: (spans[0][0] * step, spans[-1][1] * step) for index, spans in own.items() if spans}


def align_ctc(log_probs: np.ndarray, tokens: Sequence[int]) -> list[tuple[int, int]] | None:
    """Viterbi over `log_probs` (frames, labels), whose last label is the blank.

    Returns each token's first frame and the one after its last, or None if there are too few frames.
    """
    labels = np.full(2 * len(tokens) + 1, log_probs.shape[1] - 1)
    labels[1::2] = tokens
    must_visit = np.concatenate([[True, True], labels[2:] == labels[:-2]])
    best = np.full(len(labels), -np.inf)
    best[0] = 0.0
    moves = []
    for frame in log_probs[:, labels]:
        shifted = np.concatenate([[-np.inf, -np.inf], best])
        choices = np.stack([best, shifted[1:-1], np.where(must_visit, -np.inf, shifted[:-2])])
        moves.append(choices.argmax(axis=0))
        best = choices.max(axis=0) + frame
    state = len(labels) - 1 - int(best[-2] > best[-1])
    if not np.isfinite(best[state]):
        return None
    states = []
    for move in reversed(moves):
        states.append(state)
        state -= move[state]
    wanted = np.arange(1, len(labels), 2)
    starts, ends = (np.searchsorted(states[::-1], wanted, side).tolist() for side in ("left", "right"))
    return list(zip(starts, ends, strict=True))


def _time_token_spans(
    decoder: WindowDecoder, hyp: WindowHypothesis, words: Sequence[Word]
) -> dict[int, Span]:
    """Asking for time tokens can change the words, so it is a second search, which only lends its times."""
    prompt = decoder.model.prompt
    if not prompt.has_word_times:
        return {}
    if not hyp.slots["timestamp"]:
        [hyp] = decoder.search([replace(hyp, slots={**hyp.slots, "timestamp": True})])
    timed = prompt.word_times(hyp.tokens)
    pairs = matching_pairs([basic(w.word).strip() for w in words], [basic(t).strip() for _, _, t in timed])
    return {i: timed[j][:2] for i, j in pairs}
