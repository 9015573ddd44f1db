"""What a caller can ask of decoding, checked before any audio is read.

The public functions take the fields of `DecodeOptions` as keywords, and any other keyword as a prompt slot.
"""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from nemo_like.devices import PRECISIONS
from nemo_like.errors import InputError, require_at_least, require_choice
from nemo_like.files import PathLike, is_unicode, read_text
from nemo_like.model import Model
from nemo_like.text.metrics import read_terms, split_terms
from nemo_like.text.prompt import Slots

EACH, MIX = "each", "mix"
_MAX_BEAM = 64
_MAX_HOTWORDS, _MAX_HOTWORD_CHARS, _MAX_PROMPT_CHARS = 5_000, 100, 20_000


@dataclass(frozen=True)
class DecodeOptions:
    """Every option of decoding, with its default. A command's flag of the same name sets it."""

    beam: int = 1
    # How many windows are decoded together. None chooses by a card's free memory, or by the model.
    batch_size: int | None = None
    precision: str = "auto"
    # How the encoder pads a window: `full`, `fit` or `sampled`. None is the model's own way.
    window: str | None = None
    # The most decoder positions that one batch may reserve.
    batch_tokens: int | None = None
    # Whether to cut long audio at its pauses, and leave out what is not speech.
    vad: bool = True
    # `segment` or `word`.
    timestamps: str | None = None
    # Text that is read as if it came before each window.
    prompt: str | None = None
    hotwords: tuple[str, ...] = ()
    keep_special_tokens: bool = False
    # Counts from 0.
    audio_track: int = 0
    # A number from 0, `each` or `mix`. None is `each` for a call, and `mix` for any other recording.
    channel: int | str | None = None
    compile: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.beam <= _MAX_BEAM:
            raise InputError(f"beam cannot be {self.beam}. Give a number from 1 to {_MAX_BEAM}.")
        require_at_least("The batch size", self.batch_size, 1)
        require_at_least("The token budget of a batch", self.batch_tokens, 1)
        require_at_least("The audio track", self.audio_track, 0)
        if isinstance(self.channel, str) and self.channel not in (EACH, MIX):
            raise InputError(f"The channel cannot be {self.channel[:40]!r}. Give a number, each or mix.")
        require_at_least("The channel", self.channel_number, 0)
        require_choice("precision", self.precision, PRECISIONS)
        if self.timestamps is not None:
            require_choice("timestamps", self.timestamps, ("segment", "word"))
        if len(self.prompt or "") > _MAX_PROMPT_CHARS:
            raise InputError(f"The prompt has over {_MAX_PROMPT_CHARS:,} characters. Give a few sentences.")
        if not all(map(is_unicode, [self.prompt or "", *self.hotwords])):
            raise InputError("The prompt or a hotword is not valid UTF-8. Set the terminal to UTF-8.")
        if len(self.hotwords) > _MAX_HOTWORDS or max(map(len, self.hotwords), default=0) > _MAX_HOTWORD_CHARS:
            raise InputError(
                f"Give at most {_MAX_HOTWORDS:,} hotwords of up to {_MAX_HOTWORD_CHARS} characters each, "
                "separated by commas or lines."
            )

    @property
    def channel_number(self) -> int | None:
        return None if isinstance(self.channel, str) else self.channel


def take_options(settings: dict[str, Any], **fixed: Any) -> DecodeOptions:
    """Removes the decoding options from a caller's keywords, which leaves the prompt slots.

    A prompt or hotwords that are given as a `Path` are read from that file. `fixed` wins over `settings`.
    """
    given = {item.name: settings.pop(item.name) for item in fields(DecodeOptions) if item.name in settings}
    given["hotwords"] = _read_hotwords(given.get("hotwords"))
    if isinstance(prompt := given.get("prompt"), os.PathLike):
        given["prompt"] = " ".join(read_text(Path(prompt).expanduser()).split())
    return DecodeOptions(**given | fixed)


def named_files(settings: dict[str, Any]) -> list[PathLike]:
    """The files that `take_options` will read, which no output may replace."""
    hotwords = settings.get("hotwords")
    items = [settings.get("prompt"), *(hotwords if isinstance(hotwords, list | tuple | set) else [hotwords])]
    return [item for item in items if isinstance(item, os.PathLike)]


def _read_hotwords(hotwords: Any) -> tuple[str, ...]:
    terms: list[str] = []
    for item in [hotwords] if isinstance(hotwords, str | os.PathLike) else hotwords or ():
        is_file = isinstance(item, os.PathLike)
        terms += read_terms(Path(item).expanduser()) if is_file else split_terms(str(item))
    return tuple(dict.fromkeys(terms))


def requested_slots(model: Model, language: str | None, target_language: str | None, slots: Slots) -> Slots:
    """The prompt slots that flags or keywords set for every clip. They are checked against the model."""
    prompt, requested = model.prompt, {"source_lang": language, "target_lang": target_language}
    for name, value in slots.items():
        name = "task" if name == "taskname" else name
        require_choice("A prompt slot of this model", name, ("source_lang", "target_lang", *prompt.slots))
        requested[name] = value
    implied = prompt.given_language(requested)
    is_detected = prompt.language_probe and requested["source_lang"] is None
    if is_detected and implied not in (None, prompt.default_language):
        raise InputError(
            f"This model cannot translate into {implied}. If that is spoken, set --language instead."
        )
    return requested


def context_slots(model: Model, options: DecodeOptions) -> Slots:
    """The slot that carries `options.prompt`, which may take half of the decoder's positions."""
    if not (options.prompt or "").strip():
        return {}
    if (slot := model.prompt.context_slot) is None:
        raise InputError("This model's prompt has no place for context. Use --hotwords in place of --prompt.")
    if (length := context_length(model, str(options.prompt))) >= model.max_tokens // 2:
        raise InputError(
            f"The prompt is {length} tokens long, and the limit is {model.max_tokens // 2 - 1}. Shorten it."
        )
    return {slot: options.prompt}


def context_length(model: Model, prompt: str) -> int:
    """In tokens, for the language that needs the fewest."""
    return min(len(model.tokenizer.encode(prompt, code)) for code in model.prompt.languages[:8])
