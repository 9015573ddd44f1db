"""Whisper's prompt: start, language, task, and no timestamps."""

from collections.abc import Sequence
from typing import Any

from nemo_like.errors import InputError
from nemo_like.text.languages import resolve_language
from nemo_like.text.protocols import LanguageProbe, Slots, Tokenizer

_TRANSLATION_TASKS = ("translate", "translation", "ast", "s2t_translation")


class WhisperPrompt:
    name = "whisper"

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        languages: Sequence[str],
        multilingual: bool = True,
        max_seconds: int = 30,
    ) -> None:
        self.languages = tuple(languages)
        self.multilingual = multilingual
        self.chunk_seconds = (max(2, max_seconds * 2 // 3), max_seconds)
        self._tokenizer = tokenizer
        self._start = tokenizer.token_id("<|startoftranscript|>")
        self._no_timestamps = tokenizer.token_id("<|notimestamps|>")
        self.language_probe: LanguageProbe | None = None
        if multilingual:
            tokens = {code: tokenizer.token_id(f"<|{code}|>") for code in languages}
            self.language_probe = LanguageProbe([self._start], tokens)

    def settings(self) -> dict[str, Any]:
        return {
            "languages": list(self.languages),
            "multilingual": self.multilingual,
            "max_seconds": self.chunk_seconds[1],
        }

    def resolve(self, slots: Slots) -> Slots:
        source, target = (
            resolve_language(slots[slot], self.languages, label) if slots.get(slot) is not None else None
            for slot, label in (("source_lang", "the language"), ("target_lang", "the target language"))
        )
        if target is None and str(slots.get("task")).lower() in _TRANSLATION_TASKS:
            target = "en"
        if source is None and not self.multilingual:
            source = "en"
        if target not in (None, "en"):
            # Whisper translates only into English, so any other target is also what is spoken.
            source = source or target
            if source != target:
                raise InputError(
                    f"Whisper cannot translate {source} into {target}. "
                    "Set the target language to en, or leave it out."
                )
        return {"source_lang": source, "target_lang": target or source}

    def encode(self, slots: Slots) -> list[int]:
        if not self.multilingual:
            return [self._start, self._no_timestamps]
        source = slots["source_lang"]
        if source is None:
            raise InputError('it has no language. Give it one, such as "lang": "en".')
        task = "transcribe" if slots["target_lang"] == source else "translate"
        language_and_task = [self._tokenizer.token_id(f"<|{name}|>") for name in (source, task)]
        return [self._start, *language_and_task, self._no_timestamps]
