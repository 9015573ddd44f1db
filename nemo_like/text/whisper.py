"""Whisper's tokenizer and prompt."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import tokenizers

from nemo_like.errors import InputError
from nemo_like.text.prompt import TIMED_SLOT, LanguageProbe, PromptFormat, Slots
from nemo_like.text.tokenizer import ExtendedVocabulary, NewLanguage, Tokenizer
from nemo_like.text.words import with_leading_space

_FILE = "tokenizer.json"
_SECONDS_PER_TIME_TOKEN = 0.02
# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(b for b in range(0x100) if b not in _PRINTABLE)
}


class WhisperTokenizer(Tokenizer):
    """Whisper's byte-level BPE. Special tokens are found by name, since their ids differ between models."""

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

    def token_id(self, token: str) -> int:
        if token not in self.special_ids:
            raise InputError(f"the tokenizer has no {token} token. Use the tokenizer of a Whisper model.")
        return self.special_ids[token]

    def encode(self, text: str, language: str | None = None) -> list[int]:
        # Whisper learnt transcripts that begin with a space. Without it, the first word has other ids.
        return self._bpe.encode(with_leading_space(" ".join(text.split())), add_special_tokens=False).ids

    def bytes_of(self, token: int, *, keep_special: bool = False) -> bytes:
        if token in self._special and not keep_special:
            return b""
        piece = self._bpe.id_to_token(token) or ""
        return bytes(map(_BYTES.__getitem__, piece)) if set(piece) <= _BYTES.keys() else piece.encode()

    def decode(self, ids: Sequence[int]) -> str:
        return self._bpe.decode([int(token) for token in ids], skip_special_tokens=True).strip()

    def merges(self) -> Iterator[tuple[int, int, int]]:
        model = json.loads(self.definition)["model"]
        for merge in model["merges"]:
            left, right = merge.split(" ") if isinstance(merge, str) else merge
            yield model["vocab"][left + right], model["vocab"][left], model["vocab"][right]

    def add_language(
        self,
        language: NewLanguage,
        prompt_settings: dict[str, Any],
        *,
        vocab_size: int,
        sample: Sequence[str],
        max_new_pieces: int,
    ) -> ExtendedVocabulary:
        """Bytes spell any language, so all that it needs is a token: a new one, or another language's."""
        if (probe := WhisperPrompt(self, **prompt_settings).language_probe) is None:
            raise InputError("An English-only Whisper has no language tokens. Start from a multilingual one.")
        code, added = language.code, dict(prompt_settings["added"])
        languages = [*(known for known in probe.tokens if known != language.replace), code]
        added[code] = code if language.replace is None else added.pop(language.replace, language.replace)
        settings = prompt_settings | {"languages": languages, "added": added}
        if language.replace is not None:
            return ExtendedVocabulary(self, settings)
        if f"<|{code}|>" in self.special_ids:
            raise InputError(
                f"Another language has taken over the token of {code}. Start from a stock model."
            )
        # Beside the other languages: runtimes read every id after <|notimestamps|> as a time.
        place = max(probe.tokens.values()) + 1
        origins = [[token] for token in range(vocab_size)]
        origins.insert(place, [probe.tokens[language.like]] if language.like else list(probe.tokens.values()))
        return ExtendedVocabulary(
            self.with_token(f"<|{code}|>", place), settings, origins, frozenset([place])
        )

    def with_token(self, token: str, place: int) -> Self:
        """A copy with one more special token, before the one that has the id `place`."""
        definition = self._renumbered(lambda token_id: token_id + (token_id >= place))
        added = definition["added_tokens"]
        neighbour = next(entry for entry in added if entry["id"] == place - 1)
        added.insert(added.index(neighbour) + 1, neighbour | {"id": place, "content": token})
        return type(self)(json.dumps(definition, ensure_ascii=False))

    def without_tokens(self, ids: Collection[int]) -> Self:
        """A copy in which the later tokens have closed the gaps that these special ones leave."""
        gone = {token for token, token_id in self.special_ids.items() if token_id in ids}
        definition = self._renumbered(lambda token_id: token_id - sum(other < token_id for other in ids))
        definition["added_tokens"] = [one for one in definition["added_tokens"] if one["content"] not in gone]
        return type(self)(json.dumps(definition, ensure_ascii=False))

    def _renumbered(self, new_id: Callable[[int], int]) -> dict[str, Any]:
        definition = json.loads(self.definition)
        for entry in definition["added_tokens"]:
            entry["id"] = new_id(entry["id"])
        for entry in ((definition.get("post_processor") or {}).get("special_tokens") or {}).values():
            entry["ids"] = [*map(new_id, entry["ids"])]
        return definition


class WhisperPrompt(PromptFormat):
    """Whisper's prompt: any context, then the tokens for start, language, task and no timestamps."""

    special_tokens = ("<|startoftranscript|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>")
    context_slot = "nemo_like_context"
    decodes_sequentially = predicts_prompt = True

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
        self.added_languages = tuple(self.added)
        self._start = tokenizer.token_id("<|startoftranscript|>")
        self._no_timestamps = tokenizer.token_id("<|notimestamps|>")
        # By place, since tokenizers name it in two ways.
        self.no_speech_token = self._no_timestamps - 1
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
