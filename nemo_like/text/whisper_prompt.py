"""Whisper's prompt: any context, then start, language, task, and no timestamps."""

from collections.abc import Mapping, Sequence
from typing import Any

from nemo_like.errors import InputError
from nemo_like.text.protocols import TIMED_SLOT, LanguageProbe, PromptFormat, Slots, Tokenizer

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

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"multilingual": self.multilingual, "added": self.added}

    def resolve(self, slots: Slots) -> Slots:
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
        task = "<|transcribe|>" if slots["target_lang"] == slots["source_lang"] else "<|translate|>"
        language = self.language_probe.tokens[slots["source_lang"]]
        return [self._start, language, self.tokenizer.token_id(task), *untimed]

    def time_token(self, seconds: float) -> int:
        # By place, as every runtime finds them: older tokenizers do not name them.
        return self._no_timestamps + 1 + round(seconds / _SECONDS_PER_TIME_TOKEN)
