"""Divides a window whose text reached the token limit: the text stays, and the rest of the audio is left.

A stream has shown that text already, so this is what lets it go on just as `transcribe` does.
"""

import dataclasses
from collections.abc import Sequence
from statistics import median_low

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.chunking import Window
from nemo_like.inference.coverage import token_places
from nemo_like.inference.drafts import MAX_WORDS_A_SECOND, Draft
from nemo_like.model import Model
from nemo_like.text.incremental import IncrementalDecoder
from nemo_like.text.segments import cut_into_words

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
