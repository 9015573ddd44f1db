"""One attempt at a window's text, and what can be wrong with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from nemo_like.audio.chunking import Window
from nemo_like.decoding.loops import Repeat, closing_repeat, longest_repeat
from nemo_like.decoding.rescoring import Gaze, Rescored, read_back, rescore
from nemo_like.inference.listening import Encoded, cross_cache
from nemo_like.model import Model
from nemo_like.text.prompt import Slots
from nemo_like.text.words import split_words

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


def gaze_for(model: Model, draft: Draft, *, with_padding: bool) -> Gaze:
    config, encoded = model.network.decoder.config, draft.encoded
    # A distilled model can carry its teacher's list, which names layers that it lacks.
    heads = model.extras.get("alignment_heads") or []
    is_own = all(layer < config.num_layers and head < config.num_heads for layer, head in heads)
    num_frames = min(len(encoded.frames), math.ceil(draft.window.seconds / encoded.frame_seconds))
    return Gaze(num_frames, heads if is_own else [], with_padding=with_padding)


def _read_back(model: Model, draft: Draft, gaze: Gaze) -> Tensor:
    cross, prompt = cross_cache(model, [draft.encoded]), model.prompt.encode(draft.slots)
    return read_back(model.network.decoder, cross, prompt, draft.tokens, gaze)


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
