"""Decides whether a model can score a cut or train on it, without decoding its audio.

The faults that only the audio shows are in faults.py.
"""

from lhotse.cut import Cut

from nemo_like.data.config import DataSettings
from nemo_like.data.cuts import is_tokenized, slots_of, text_of
from nemo_like.data.dataset import Tokens, tokenize
from nemo_like.data.loading import require_audio
from nemo_like.errors import InputError
from nemo_like.files import NOT_UNICODE, is_unicode
from nemo_like.model import Model
from nemo_like.text.prompt import Slots

_OVERHANG_SECONDS = 0.5
# No token is this long, so a longer text can be refused without the cost of tokenising it.
_MAX_CHARS_PER_TOKEN = 64


def screen(cut: Cut, model: Model, *, for_training: bool) -> Tokens:
    """The cut's tokens. Raises InputError if it is unusable. A row that is only scored may be any length."""
    require_audio(cut)
    text = "" if is_tokenized(cut) else require_reference(cut)
    if for_training and (reason := why_too_long(model, cut.duration, len(text) // _MAX_CHARS_PER_TOKEN)):
        raise InputError(reason, "too_long")
    require_decodable(model, slots_of(cut))  # Any training row may be held out for validation.
    tokens = tokenize(cut, model.tokenizer, model.prompt)
    sequence = tokens.prompted_transcript
    if for_training and (reason := why_too_long(model, cut.duration, len(sequence))):
        raise InputError(reason, "too_long")
    vocab_size = model.network.decoder.config.vocab_size
    if len(sequence) <= max(len(tokens.prompt), 1) or not all(0 <= token < vocab_size for token in sequence):
        raise InputError("its token ids do not fit this model. Tokenise it with the model's own tokenizer.")
    return tokens


def require_reference(cut: Cut) -> str:
    """The cut's transcript. Raises InputError if it has none that its audio can be compared with."""
    text = text_of(cut)
    if text is None:
        raise InputError(
            'it has no transcript. Give the row a "text" field, or put a .txt file beside its audio file.',
            "missing_text",
        )
    if not is_unicode(text):
        raise InputError(NOT_UNICODE)
    for supervision in cut.supervisions:
        if max(-supervision.start, supervision.end - cut.duration) > _OVERHANG_SECONDS and supervision.text:
            raise InputError(
                f"supervision {supervision.id} runs past the cut's edge, so some of its words are not in "
                "the audio. Cut at the supervisions' boundaries.",
                "past_end",
            )
    return text


def require_decodable(model: Model, given: Slots) -> Slots:
    """The prompt's resolved slots. Only a model that can detect the language may be given none."""
    slots = model.prompt.resolve(given)
    if model.prompt.language_probe is None:
        model.prompt.require_language(slots)
        if len(model.prompt.encode(slots)) >= model.max_tokens:
            raise InputError(f"its prompt fills the model's {model.max_tokens} tokens. Shorten its context.")
    return slots


def why_too_long(model: Model, seconds: float, num_tokens: int) -> str | None:
    if seconds > model.max_seconds:
        return (
            f"the audio lasts {seconds:.2f} s, and the model trains on at most {model.max_seconds:g} s. "
            "Cut it into rows with `nemo-like align MODEL DATA OUT`, or give its text as subtitles."
        )
    if num_tokens > model.max_tokens:
        return (
            f"the text is too long: with the prompt, it is over the model's {model.max_tokens} tokens. "
            "Split the row into shorter ones."
        )
    return None


def excluding_filter(settings: DataSettings | None, measure: str, value: float) -> str | None:
    """The setting that leaves out a row with this `duration` or `tokens_per_second`, if one does."""
    if settings is None:
        return None
    least, most = getattr(settings, f"min_{measure}"), getattr(settings, f"max_{measure}")
    if least is not None and value < least:
        return f"data.min_{measure}"
    return f"data.max_{measure}" if most is not None and value > most else None
