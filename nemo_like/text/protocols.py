"""What the rest of the library needs from a model family's tokenizer and prompt format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

# A row's prompt fields. After `PromptFormat.resolve`, `source_lang` and `target_lang` are the model's
# own codes, or None where they wait on language detection.
Slots = Mapping[str, Any]


class Tokenizer(Protocol):
    name: str
    eos_id: int
    pad_id: int

    def encode(self, text: str, language: str | None = None) -> list[int]:
        """Ids for `text` as it stands in a transcript. Text that looks like a special token stays text."""

    def decode(self, ids: Sequence[int]) -> str:
        """Text without special tokens."""

    def token_id(self, token: str) -> int: ...

    def files(self) -> dict[str, bytes]:
        """What a saved model needs to rebuild this tokenizer."""


@dataclass(frozen=True)
class LanguageProbe:
    """The language is the one whose token best follows `prefix`."""

    prefix: list[int]
    tokens: dict[str, int]


class PromptFormat(Protocol):
    name: str
    languages: tuple[str, ...]
    # The smallest and largest chunk of long audio. The largest is also the most that the model hears at once.
    chunk_seconds: tuple[int, int]
    language_probe: LanguageProbe | None

    def resolve(self, slots: Slots) -> Slots:
        """Checks the slots and fills in what follows from them. Raises InputError."""

    def encode(self, slots: Slots) -> list[int]:
        """The prompt for resolved slots. Raises InputError if they lack a language."""

    def settings(self) -> dict[str, Any]:
        """The keyword arguments that rebuild this format beside its tokenizer."""
