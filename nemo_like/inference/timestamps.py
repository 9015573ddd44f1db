"""The best monotonic path through a table of scores: for attention, and for CTC."""

import dataclasses
import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import regex
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector, runs_of
from nemo_like.formats.aligner import aligner_of
from nemo_like.inference.decode import Searcher
from nemo_like.inference.hypothesis import Draft, rescored
from nemo_like.inference.prepare import source_of
from nemo_like.model import Model
from nemo_like.text.alignment import matching_pairs
from nemo_like.text.normalizers import basic
from nemo_like.text.segments import Word
from nemo_like.text.tokenizer import IncrementalDecoder
from nemo_like.text.words import cut_into_words, is_spoken


def attention_boundaries(attention: np.ndarray) -> np.ndarray:
    """(rows, frames) -> each row's first frame, chosen so that together they catch the most attention."""
    num_rows, num_frames = attention.shape
    # Rows that look at several places still claim the frames that no other row wants.
    caught = np.pad(np.sqrt(attention, dtype=np.float64).cumsum(axis=1), ((0, 0), (1, 0)))
    places, best = np.arange(num_frames + 1), caught[0]
    starts = np.zeros((num_rows, num_frames + 1), dtype=np.int64)
    for row in range(1, num_rows):
        before = best - caught[row]
        peak = np.maximum.accumulate(before)
        starts[row] = np.maximum.accumulate(np.where(before == peak, places, 0))
        best = peak + caught[row]
    boundaries = [num_frames]
    for row in reversed(range(num_rows)):
        boundaries.append(starts[row, boundaries[-1]])
    return np.array(boundaries[:0:-1])


def ctc_spans(log_probs: np.ndarray, tokens: Sequence[int]) -> list[tuple[int, int]] | None:
    """Each token's first frame and the one after its last, or None if they cannot fit. Blank is last."""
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


# Below this share of the words, a model is taken not to have learnt its time tokens.
_MIN_TIMED_SHARE = 0.6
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

Span = tuple[float, float]


def _within_speech(span: Span, speech: Sequence[Span]) -> Span:
    """Attention gives each pause to some word. This keeps the word's longest stretch of speech."""
    parts = [(max(span[0], start), min(span[1], end)) for start, end in speech]
    start, end = max(parts, key=lambda part: part[1] - part[0], default=span)
    return (start, end) if start < end else span


def _whole_shorthand(found: Span, attended: Span, limit: float, speech: Sequence[Span]) -> Span:
    """Grows `found` back through the span `attended`, and on through the speech before `limit`.

    Attention leaves "$13.60" before "cents" is said, and the pauses inside it are not its ends.
    """
    start, end = found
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


def _spoken_spans(words: Sequence[str], attended: Sequence[Span], speech: Sequence[Span]) -> list[Span]:
    spans = [_within_speech(span, speech) for span in attended]
    has_case = not "".join(words).isupper()
    # From the last, since each is limited by where the next one starts.
    for index in reversed(range(len(words))):
        core = _EDGE_MARKS.sub("", words[index])
        if _SHORTHAND.search(core) or (has_case and _ACRONYM.search(core)):
            # A last word may be followed by speech that the text leaves out.
            longest = max(attended[index][1], spans[index][0] + _SECONDS_A_CHARACTER * len(core))
            limit = min([longest, *(start for start, _ in spans[index + 1 : index + 2])])
            spans[index] = _whole_shorthand(spans[index], attended[index], limit, speech)
    return spans


def _speech_in(samples: np.ndarray) -> list[Span]:
    mask = VoiceActivityDetector().speech(samples)
    for start, end in runs_of(~mask):
        mask[start:end] = end - start < _MIN_PAUSE_FRAMES
    return [
        (max(start - 1, 0) * VAD_FRAME / SAMPLE_RATE, end * VAD_FRAME / SAMPLE_RATE)
        for start, end in runs_of(mask)
    ]


def _placed(word: Word, span: Span, draft: Draft) -> Word:
    start, end = (draft.window.span[0] + min(time, draft.window.seconds) for time in span)
    return dataclasses.replace(word, start=start, end=end)


def attended_words(model: Model, draft: Draft) -> list[Word]:
    """Timed by cross-attention, from the start of the clip."""
    decoder = IncrementalDecoder(model.tokenizer)
    pieces = [decoder.push(token) for token in draft.tokens]
    pieces[-1:] = ["".join(pieces[-1:]) + decoder.flush()]
    if not (text := "".join(pieces)):
        return []
    scores = rescored(model, draft)
    times = attention_boundaries(scores.attention.numpy()) * draft.encoded.frame_seconds
    # Tokens and words do not nest, so each character gets a share of the tokens that completed it.
    characters, first = [], 0
    for last, piece in enumerate(pieces, start=1):
        if piece:
            num_spaces = len(piece) - len(piece.lstrip())
            edges = [times[first]] * num_spaces
            edges += list(np.linspace(times[first], times[last], len(piece) - num_spaces + 1))
            log_prob = float(scores.log_probs[first:last].mean())
            characters += [(float(edges[i]), float(edges[i + 1]), log_prob) for i in range(len(piece))]
            first = last
    words, place, attended, confidences = cut_into_words(text), 0, [], []
    for word in words:
        own = characters[place : place + len(word)]
        own = [
            times for times, c in zip(own, word, strict=True) if is_spoken(c) or _SHORTHAND.match(c)
        ] or own
        attended.append((own[0][0], own[-1][1]))
        confidences.append(round(math.exp(fmean(log_prob for _, _, log_prob in own)), 3))
        place += len(word)
    spans = _spoken_spans(words, attended, _speech_in(draft.window.samples))
    return [
        _placed(Word(0, 0, word, confidence), span, draft)
        for word, confidence, span in zip(words, confidences, spans, strict=True)
    ]


def _aligner_spans(model: Model, draft: Draft, words: Sequence[Word]) -> dict[int, Span]:
    if (aligner := aligner_of(source_of(model))) is None:
        return {}
    tokens = [aligner.encode(word.word) for word in words]
    if not any(tokens):
        return {}
    log_probs = aligner.log_probs(torch.tensor(draft.window.samples, device=model.device)).cpu().numpy()
    frames = iter(ctc_spans(log_probs, [token for ids in tokens for token in ids]) or [])
    # Punctuation has no sound, so the aligner puts it anywhere in the pause.
    own = {
        index: [span for token, span in zip(ids, frames, strict=False) if not aligner.is_punctuation(token)]
        for index, ids in enumerate(tokens)
    }
    step = aligner.frame_seconds
    return {index: (spans[0][0] * step, spans[-1][1] * step) for index, spans in own.items() if spans}


def _time_token_spans(searcher: Searcher, draft: Draft, words: Sequence[Word]) -> dict[int, Span]:
    """Asking for time tokens can change the words, so it is a second search, which only lends its times."""
    model = searcher.model
    if not model.prompt.has_word_times:
        return {}
    if not draft.slots["timestamp"]:
        [draft] = searcher.search([dataclasses.replace(draft, slots={**draft.slots, "timestamp": True})], 1)
    timed = model.prompt.word_times(draft.tokens)
    pairs = matching_pairs([basic(w.word).strip() for w in words], [basic(t).strip() for _, _, t in timed])
    return {i: timed[j][:2] for i, j in pairs}


def timed_words(searcher: Searcher, draft: Draft, attended: Sequence[Word]) -> list[Word]:
    """`attended`, with the times of the model's aligner or time tokens where it has them."""
    if not attended or draft.slots["source_lang"] != draft.slots["target_lang"]:
        return list(attended)
    spans = _aligner_spans(searcher.model, draft, attended) or _time_token_spans(searcher, draft, attended)
    if len(spans) < _MIN_TIMED_SHARE * len(attended):
        return list(attended)
    # Words that got no time share the gap between their neighbours.
    for first, last in runs_of(np.array([index not in spans for index in range(len(attended))])):
        start, end = spans[first - 1][1] if first else 0.0, spans.get(last, (draft.window.seconds,))[0]
        edges = np.linspace(start, max(start, end), last - first + 1).tolist()
        spans |= {first + i: (edges[i], edges[i + 1]) for i in range(last - first)}
    return [_placed(word, spans[index], draft) for index, word in enumerate(attended)]
