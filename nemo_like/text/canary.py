"""Canary's two prompts, `canary` and `canary2`, token for token as NeMo builds them."""

import re
from collections.abc import Sequence
from typing import ClassVar

from nemo_like.errors import InputError
from nemo_like.text.languages import resolve_language
from nemo_like.text.prompt import TIME_TOKEN, TIMED_SLOT, PromptFormat, Slots
from nemo_like.text.sentencepiece import SPACE, SentencePieceTokenizer

_SECONDS_PER_TIME_TOKEN = 0.08
_TIMED_WORD = re.compile(r"<\|(\d+)\|>([^<]+)<\|(\d+)\|>")
_EMOTIONS = ("undefined", "neutral", "happy", "sad", "angry")
_COMMON_TOKENS = ("<|nospeech|>", "<|startoftranscript|>", "<|pnc|>", "<|nopnc|>")
# canary-1b-v2 has tokens for about 180 languages, and writes nonsense for all but these. Neither its config
# nor its vocabulary says so, and it is recognised by a few of its pieces, which fine-tuning leaves in place.
_V2_LANGUAGES = "bg cs da de el en es et fi fr hr hu it lt lv mt nl pl pt ro ru sk sl sv uk"
_V2_PIECES = {8_000: "atter", 10_000: "▁inizi", 12_000: "▁κου", 16_000: "hone"}


def _read_switch(name: str, value: object) -> bool:
    word = str(value).strip().strip("<|>").lower()
    if word in ("yes", "true", "on", "1", name):
        return True
    if word in ("no", "false", "off", "0", f"no{name}"):
        return False
    raise InputError(f"{name} is {str(value)[:40]!r}. Use yes or no.")


class CanaryPrompt(PromptFormat):
    """The first Canary's prompt: start, source language, task, target language, and whether to punctuate."""

    # NeMo's name for the format, which is ours too.
    name: ClassVar[str] = "canary"
    special_tokens: ClassVar[tuple[str, ...]] = (*_COMMON_TOKENS, "<|transcribe|>", "<|translate|>")
    slots: ClassVar[tuple[str, ...]] = ("task", "pnc")
    # The slots that are yes or no, with their defaults, in the order of their tokens.
    switches: ClassVar[dict[str, bool]] = {"pnc": True}
    tokenizer: SentencePieceTokenizer

    def resolve(self, slots: Slots) -> Slots:
        switches = {
            name: default if slots.get(name) is None else _read_switch(name, slots[name])
            for name, default in self.switches.items()
        }
        return {**super().resolve(slots), **switches}

    def _ids(self, *names: str) -> list[int]:
        return [self.tokenizer.token_id(f"<|{name}|>") for name in names]

    def _switch_ids(self, slots: Slots) -> list[int]:
        return self._ids(*(name if slots[name] else f"no{name}" for name in self.switches))

    def _opening(self) -> list[int]:
        # NeMo encodes a unified prompt as one string, to which SentencePiece adds a leading space.
        return [self.tokenizer.token_id(SPACE)] if self.tokenizer.is_unified else []

    def encode(self, slots: Slots) -> list[int]:
        source, target = slots["source_lang"], slots["target_lang"]
        task = slots["task"] or ("transcribe" if source == target else "translate")
        return (
            self._opening() + self._ids("startoftranscript", source, task, target) + self._switch_ids(slots)
        )

    def encode_text(self, text: str, language: str | None, slots: Slots) -> list[int]:
        code = resolve_language(language, self.languages, "a supervision's language")
        if not slots.get("timestamp") or "timestamp" not in self.switches:
            return self.tokenizer.encode(text, code)
        ids = []
        for part in TIME_TOKEN.split(text):
            ids += (
                [self.tokenizer.token_id(part)]
                if TIME_TOKEN.fullmatch(part)
                else self.tokenizer.encode(part, code)
            )
        return ids


class Canary2Prompt(CanaryPrompt):
    """The later Canaries' prompt, which adds context, an emotion and more switches, and has no task token."""

    name = "canary2"
    special_tokens = (
        *_COMMON_TOKENS,
        "<|startofcontext|>",
        *(f"<|{no}{name}|>" for name in ("itn", "timestamp", "diarize") for no in ("", "no")),
        *(f"<|emo:{name}|>" for name in _EMOTIONS),
    )
    slots = ("task", "pnc", "itn", "timestamp", "diarize", "emotion", "decodercontext")
    context_slot = "decodercontext"
    switches: ClassVar[dict[str, bool]] = {"pnc": True, "itn": False, "timestamp": False, "diarize": False}

    def resolve(self, slots: Slots) -> Slots:
        emotion = str(slots.get("emotion") or "undefined").strip().strip("<|>").lower().removeprefix("emo:")
        if emotion not in _EMOTIONS:
            raise InputError(f"emotion is {emotion[:40]!r}. Use one of: {' '.join(_EMOTIONS)}.")
        timed = {"timestamp": True} if slots.get(TIMED_SLOT) else {}
        return {**super().resolve(slots), "emotion": emotion, **timed}

    @property
    def trained_languages(self) -> Sequence[str]:
        pieces = self.tokenizer.pieces
        is_v2 = all(index < len(pieces) and pieces[index].piece == text for index, text in _V2_PIECES.items())
        return [code for code in self.languages if code in _V2_LANGUAGES.split() or not is_v2]

    @property
    def has_word_times(self) -> bool:
        return self.tokenizer.has_token("<|0|>")

    def word_times(self, tokens: Sequence[int]) -> list[tuple[float, float, str]]:
        found = _TIMED_WORD.findall(self.tokenizer.decode(tokens, keep_special=True))
        return [
            (int(start) * _SECONDS_PER_TIME_TOKEN, int(end) * _SECONDS_PER_TIME_TOKEN, text)
            for start, text, end in found
            if text.strip()
        ]

    def time_token(self, seconds: float) -> int:
        return self.tokenizer.token_id(f"<|{round(seconds / _SECONDS_PER_TIME_TOKEN)}|>")

    def encode(self, slots: Slots) -> list[int]:
        source, target = slots["source_lang"], slots["target_lang"]
        text = str(slots.get("decodercontext") or "")
        context = self.tokenizer.encode(text, target, leading_space=not self.tokenizer.is_unified)
        request = self._ids("startoftranscript", f"emo:{slots['emotion']}", source, target)
        return self._opening() + self._ids("startofcontext") + context + request + self._switch_ids(slots)

    def plain_text(self, text: str, slots: Slots) -> str:
        return " ".join(TIME_TOKEN.sub(" ", text).split()) if slots["timestamp"] else text
