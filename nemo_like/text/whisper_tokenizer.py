"""Whisper's byte-level BPE. Special tokens are found by name, since their ids differ between layouts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import tokenizers

from nemo_like.errors import InputError
from nemo_like.text.scripts import with_leading_space

_FILE = "tokenizer.json"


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

    def decode(self, ids: Sequence[int]) -> str:
        return self._bpe.decode([int(token) for token in ids], skip_special_tokens=True).strip()
