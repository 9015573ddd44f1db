"""Whisper's byte-level BPE. Special tokens are found by name, since their ids differ between layouts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import tokenizers

from nemo_like.errors import InputError
from nemo_like.text.prompt import TIMED_SLOT, LanguageProbe, PromptFormat, Slots, Tokenizer
from nemo_like.text.words import with_leading_space

_FILE = "tokenizer.json"
# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(b for b in range(0x100) if b not in _PRINTABLE)
}


class WhisperTokenizer:
    def __init__(self, definition: str) -> None:
        """`definition` is the content of a tokenizer.json."""
        self.definition = definition
        parsed = json.loads(definition) | {"padding": None, "truncation": None}
        self.special_ids: dict[str, int] = {}
        for token in parsed["added_tokens"]:
            # Time tokens are not marked special, so a transcript that spells one out would encode as it.
            if token["content"].startswith("<|") and token["content"].endswith("|>"):
                token["special"] = True
                self.special_ids[token["content"]] = token["id"]
        self._special = {token["id"] for token in parsed["added_tokens"] if token["special"]}
        self._bpe = tokenizers.Tokenizer.from_str(json.dumps(parsed))
        self._bpe.encode_special_tokens = True
        self.eos_id = self.pad_id = self.token_id("<|endoftext|>")

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        return cls(files[_FILE].decode())

    def files(self) -> dict[str, bytes]:
        return {_FILE: self.definition.encode()}

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling the inner tokenizer for a worker would lose `encode_special_tokens`.
        return type(self), (self.definition,)

    def token_id(self, token: str) -> int:
        if token not in self.special_ids:
            raise InputError(f"the tokenizer has no {token} token. Use the tokenizer of a Whisper model.")
        return self.special_ids[token]

    def encode(self, text: str, language: str | None = None) -> list[int]:
        # Whisper learnt transcripts that begin with a space. Without it, the first word has other ids.
        return self._bpe.encode(with_leading_space(" ".join(text.split())), add_special_tokens=False).ids

    def unknown_characters(self, text: str, language: str | None = None) -> list[str]:
        return []  # Its pieces are bytes.

    def bytes_of(self, token: int, *, keep_special: bool = False) -> bytes:
        if token in self._special and not keep_special:
            return b""
        piece = self._bpe.id_to_token(token) or ""
        return bytes(map(_BYTES.__getitem__, piece)) if set(piece) <= _BYTES.keys() else piece.encode()

    def decode(self, ids: Sequence[int]) -> str:
        return self._bpe.decode([int(token) for token in ids], skip_special_tokens=True).strip()


_SECONDS_PER_TIME_TOKEN = 0.02


class WhisperPrompt(PromptFormat):
    special_tokens = ("<|startoftranscript|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>")
    context_slot = "nemo_like_context"

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        languages: Sequence[str],
        multilingual: bool = True,
        max_seconds: int = 30,
        added: Mapping[str, str] | None = None,
        default_language: str | None = None,
        default_task: str | None = None,
    ) -> None:
        """`added` maps each language added by training to the code in its token: its own, or another's."""
        super().__init__(tokenizer, languages=languages, max_seconds=max_seconds)
        self.multilingual, self.added = multilingual, dict(added or {})
        self._start = tokenizer.token_id("<|startoftranscript|>")
        self._no_timestamps = tokenizer.token_id("<|notimestamps|>")
        if multilingual:
            tokens = {code: tokenizer.token_id(f"<|{self.added.get(code, code)}|>") for code in languages}
            self.language_probe = LanguageProbe([self._start], tokens)
            self.taught_tokens = tuple(tokens[code] for code in self.added)
            # Training may have given the language's token to another.
            self.default_language = default_language if default_language in languages else None
            self.default_task = default_task

    def settings(self) -> dict[str, Any]:
        defaults = {"default_language": self.default_language, "default_task": self.default_task}
        own = {"multilingual": self.multilingual, "added": self.added}
        return super().settings() | own | {name: value for name, value in defaults.items() if value}

    def resolve(self, slots: Slots) -> Slots:
        if self.default_task and slots.get("task") is None and slots.get("target_lang") is None:
            slots = {**slots, "task": self.default_task}
        resolved = self._resolve_given(slots)
        if resolved["source_lang"] is None and self.default_language:
            return self._resolve_given({**slots, "source_lang": self.default_language})
        return resolved

    def given_language(self, slots: Slots) -> str | None:
        return self._resolve_given(slots)["source_lang"]

    def _resolve_given(self, slots: Slots) -> Slots:
        resolved = dict(super().resolve(slots))
        source, target = resolved["source_lang"], resolved["target_lang"]
        if target not in (None, "en"):
            # Whisper translates only into English, so any other target is also what is spoken.
            if source not in (None, target):
                raise InputError(
                    f"Whisper cannot translate {source} into {target}. "
                    "Set the target language to en, or leave it out.",
                    kind="unknown_language",
                )
            resolved["source_lang"] = target
        return resolved

    def encode(self, slots: Slots) -> list[int]:
        if not (context := slots.get(self.context_slot)):
            return self._request(slots)
        previous = self.tokenizer.encode(str(context), slots["target_lang"])
        return [self.tokenizer.token_id("<|startofprev|>"), *previous, *self._request(slots)]

    def _request(self, slots: Slots) -> list[int]:
        untimed = [] if slots.get(TIMED_SLOT) else [self._no_timestamps]
        if self.language_probe is None:
            return [self._start, *untimed]
        # Some fine-tunes that translate were trained with English as their language.
        is_saved = self.default_task is not None and slots.get("task") == self.default_task
        task = (
            "<|translate|>" if is_saved or slots["target_lang"] != slots["source_lang"] else "<|transcribe|>"
        )
        language = self.language_probe.tokens[slots["source_lang"]]
        return [self._start, language, self.tokenizer.token_id(task), *untimed]

    def time_token(self, seconds: float) -> int:
        # By place, as every runtime finds them: older tokenizers do not name them.
        return self._no_timestamps + 1 + round(seconds / _SECONDS_PER_TIME_TOKEN)
