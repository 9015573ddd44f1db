"""Canary's tokenizers: one SentencePiece model for all (unified), or one for each language (aggregate)."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from nemo_like.errors import InputError
from nemo_like.text import pieces as sp
from nemo_like.text.languages import resolve_language
from nemo_like.text.pieces import SPACE
from nemo_like.text.prompt import TIMED_SLOT, PromptFormat, Slots

UNIFIED, SPECIALS = "unified", "spl_tokens"
_FILE = re.compile(r"tokenizer\.(\d+)\.([\w-]+)\.model")
_LANGUAGE_TOKEN = re.compile(r"<\|(?!pnc|itn)([a-z]{2,3}(?:-[A-Z]{2})?)\|>")


def is_tokenizer_file(name: str) -> bool:
    return _FILE.fullmatch(name) is not None


class CanaryTokenizer:
    def __init__(self, parts: Mapping[str, sp.Pieces]) -> None:
        """`parts` is `{UNIFIED: model}`, or the special tokens' and each language's model in id order."""
        self.parts = dict(parts)
        self.is_unified = UNIFIED in parts
        self.offsets: dict[str, int] = {}
        self.pieces: list[Any] = []
        for name, part in parts.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise InputError(f"a tokenizer is named {name!r}. Use a language code.")
            self.offsets[name] = len(self.pieces)
            self.pieces += part.pieces
        home = UNIFIED if self.is_unified else SPECIALS
        if home not in parts:
            raise InputError(f"the tokenizer has no {SPECIALS} part. Use a Canary model's.")
        self._ids = {piece.piece: self.offsets[home] + i for i, piece in enumerate(parts[home].pieces)}
        self._processors: dict[tuple[str, bool], Any] = {}
        self.eos_id, self.pad_id = self.token_id("<|endoftext|>"), self.token_id("<pad>")

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        found = sorted((int(match[1]), match[2], name) for name in files if (match := _FILE.fullmatch(name)))
        return cls({part: sp.parse(files[name]) for _, part, name in found})

    def files(self) -> dict[str, bytes]:
        parts = enumerate(self.parts.items())
        return {f"tokenizer.{index}.{name}.model": part.SerializeToString() for index, (name, part) in parts}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_files, (self.files(),)

    def has_token(self, token: str) -> bool:
        return token in self._ids

    def token_id(self, token: str) -> int:
        if token not in self._ids:
            raise InputError(f"this model's tokenizer has no {token} token, so it cannot be asked for that.")
        return self._ids[token]

    def part_for(self, language: str | None) -> str | None:
        """`en` and `en-US` stand in for each other."""
        if self.is_unified or language in self.parts:
            return UNIFIED if self.is_unified else language
        stem = str(language).split("-")[0]
        return next((name for name in self.parts if name.split("-")[0] == stem), None)

    def languages(self) -> list[str]:
        """Those with a token, and pieces to write them in."""
        matches = (_LANGUAGE_TOKEN.fullmatch(token) for token in self._ids)
        return [match[1] for match in matches if match and self.part_for(match[1])]

    def _processor(self, language: str | None, leading_space: bool = True) -> tuple[Any, int]:
        if (name := self.part_for(language)) is None:
            raise InputError(f"this model cannot write {language}. Use one of: {' '.join(self.languages())}.")
        if (name, leading_space) not in self._processors:
            self._processors[name, leading_space] = sp.text_processor(
                self.parts[name], leading_space=leading_space
            )
        return self._processors[name, leading_space], self.offsets[name]

    def encode(self, text: str, language: str | None = None, *, leading_space: bool = True) -> list[int]:
        processor, offset = self._processor(language, leading_space)
        return [offset + token for token in processor.encode(" ".join(text.split()))]

    def unknown_characters(self, text: str, language: str | None = None) -> list[str]:
        processor, _ = self._processor(language)
        text = " ".join(text.split())
        pairs = zip(processor.encode(text), processor.encode(text, out_type=str), strict=True)
        return [character for token, piece in pairs if token == processor.unk_id() for character in piece]

    def bytes_of(self, token: int, *, keep_special: bool = False) -> bytes:
        # The network's vocabulary is rounded up, and its last rows have no piece.
        if token >= len(self.pieces):
            return b""
        piece = self.pieces[token]
        if piece.type == sp.BYTE:
            return bytes([int(piece.piece[1:-1], 16)])
        return (
            piece.piece.replace(sp.SPACE, " ").encode() if keep_special or not sp.is_special(piece) else b""
        )

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        content = b"".join(self.bytes_of(int(token), keep_special=keep_special) for token in ids)
        return content.decode(errors="replace").strip()


TIME_TOKEN = re.compile(r"(<\|\d+\|>)")
SECONDS_PER_TIME_TOKEN = 0.08
_EMOTIONS = ("undefined", "neutral", "happy", "sad", "angry")
_COMMON_TOKENS = ("<|nospeech|>", "<|startoftranscript|>", "<|pnc|>", "<|nopnc|>")


def read_switch(name: str, value: object) -> bool:
    word = str(value).strip().strip("<|>").lower()
    if word in ("yes", "true", "on", "1", name):
        return True
    if word in ("no", "false", "off", "0", f"no{name}"):
        return False
    raise InputError(f"{name} is {str(value)[:40]!r}. Use yes or no.")


class CanaryPrompt(PromptFormat):
    special_tokens: ClassVar[tuple[str, ...]] = (*_COMMON_TOKENS, "<|transcribe|>", "<|translate|>")
    slots: ClassVar[tuple[str, ...]] = ("task", "pnc")
    switches: ClassVar[dict[str, bool]] = {"pnc": True}
    tokenizer: CanaryTokenizer

    def resolve(self, slots: Slots) -> Slots:
        switches = {
            name: default if slots.get(name) is None else read_switch(name, slots[name])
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

    def time_token(self, seconds: float) -> int:
        return self.tokenizer.token_id(f"<|{round(seconds / SECONDS_PER_TIME_TOKEN)}|>")

    def encode(self, slots: Slots) -> list[int]:
        source, target = slots["source_lang"], slots["target_lang"]
        text = str(slots.get("decodercontext") or "")
        context = self.tokenizer.encode(text, target, leading_space=not self.tokenizer.is_unified)
        request = self._ids("startoftranscript", f"emo:{slots['emotion']}", source, target)
        return self._opening() + self._ids("startofcontext") + context + request + self._switch_ids(slots)

    def plain_text(self, text: str, slots: Slots) -> str:
        return " ".join(TIME_TOKEN.sub(" ", text).split()) if slots["timestamp"] else text
