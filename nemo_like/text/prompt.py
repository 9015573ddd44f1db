"""A prompt format turns a row's fields, such as its languages and task, into the decoder's first tokens.

This is the base class. Whisper's format is in whisper.py, and Canary's two are in canary.py.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from nemo_like.errors import InputError
from nemo_like.text.languages import resolve_language
from nemo_like.text.tokenizer import Tokenizer

# A row's prompt fields. After `PromptFormat.resolve`, `source_lang` and `target_lang` are the model's
# own codes, or None where they are not known yet.
Slots = Mapping[str, Any]

# The slot of a row whose supervisions are each trained between two time tokens.
TIMED_SLOT = "nemo_like_timed"
# A time that is written in a transcript, as NeMo's manifests have them: `<|12|> yes <|15|>`.
TIME_TOKEN = re.compile(r"(<\|\d+\|>)")

_IS_TRANSLATION = dict.fromkeys(("asr", "transcribe", "transcription"), False) | dict.fromkeys(
    ("ast", "translate", "translation", "s2t_translation"), True
)


def asks_translation(task: object) -> bool | None:
    """Whether `task`, in any of its spellings, is translation. None if no task is given."""
    if task is None:
        return None
    if (name := str(task).strip().strip("<|>").lower()) not in _IS_TRANSLATION:
        raise InputError(f"task is {name[:40]!r}. Use transcribe or translate.")
    return _IS_TRANSLATION[name]


@dataclass(frozen=True)
class LanguageProbe:
    """How to detect a language: it is the one whose token is likeliest after `prefix`."""

    prefix: list[int]
    tokens: dict[str, int]


class PromptFormat:
    """Builds a model's prompts, and tells the rest of the library what the model can be asked.

    To make your own, subclass it with `encode`, and list the tokens and the row fields that it uses.
    """

    # A tokenizer that is built for a new model gets these, and a `<|code|>` for each language.
    special_tokens: ClassVar[tuple[str, ...]] = ()
    # The fields besides the languages that a flag or keyword may set.
    slots: ClassVar[tuple[str, ...]] = ("task",)
    # The slot whose text the model reads as what came before the audio, if it has one.
    context_slot: ClassVar[str | None] = None
    # Whether other runtimes decode long audio with it window after window, by time tokens and the text
    # before. Replay then keeps those skills up.
    decodes_sequentially: ClassVar[bool] = False
    # Whether the model predicts its own prompt after the first token, to detect the language and silence.
    predicts_prompt: ClassVar[bool] = False
    # The token that it predicts there in place of a language when it hears no speech.
    no_speech_token: int | None = None
    language_probe: LanguageProbe | None = None
    # The languages that training gave the model, if the format keeps a record of them.
    added_languages: tuple[str, ...] = ()
    # Prompt tokens that are trained as targets, such as that of a language which detection must learn.
    taught_tokens: tuple[int, ...] = ()
    # What the model was saved with, for slots that do not say. A task of None is to transcribe.
    default_language: str | None = None
    default_task: str | None = None

    def __init__(self, tokenizer: Tokenizer, *, languages: Sequence[str], max_seconds: int = 40) -> None:
        self.tokenizer = tokenizer
        self.languages = tuple(languages)
        # The smallest and largest chunk of long audio.
        self.chunk_seconds = (max(2, max_seconds - 10), max_seconds)

    @property
    def trained_languages(self) -> Sequence[str]:
        """Those of `languages` that the model is taken to know. It may have tokens for others."""
        return self.languages

    def settings(self) -> dict[str, Any]:
        """The keywords that rebuild this format beside its tokenizer."""
        return {"languages": list(self.languages), "max_seconds": self.chunk_seconds[1]}

    def resolve(self, slots: Slots) -> Slots:
        """Checks the slots and fills in what follows from them. Raises InputError."""
        source, target = (
            None if slots.get(slot) is None else resolve_language(slots[slot], self.languages, label)
            for slot, label in (("source_lang", "lang (source_lang)"), ("target_lang", "target_lang"))
        )
        if source is None and len(self.languages) == 1:
            source = self.languages[0]
        translates = asks_translation(slots.get("task"))
        if translates and target is None:
            target = resolve_language("en", self.languages, "With task=translate, target_lang")
        task = None if translates is None else "translate" if translates else "transcribe"
        return {**slots, "source_lang": source, "target_lang": target or source, "task": task}

    def given_language(self, slots: Slots) -> str | None:
        """The spoken language that follows from the slots themselves, without `default_language`."""
        return self.resolve(slots)["source_lang"]

    def follow_training(self, prompts: Iterable[Slots]) -> None:
        """Changes the defaults that training on these slots makes untrue."""
        trained = [self.resolve(slots) for slots in prompts]
        if self.default_language is not None and (languages := {slots["source_lang"] for slots in trained}):
            self.default_language = languages.pop() if len(languages) == 1 else None
        if trained and not any(
            s["task"] == "translate" or s["target_lang"] != s["source_lang"] for s in trained
        ):
            self.default_task = None

    def require_language(self, slots: Slots) -> None:
        """Raises InputError unless the resolved `slots` name the spoken language."""
        if slots["source_lang"] is None:
            raise InputError(
                "it has no language. Give the row a lang or source_lang field, or set --language "
                f"(data.language in training), to one of: {' '.join(sorted(self.trained_languages))}.",
                kind="no_language",
            )

    def encode(self, slots: Slots) -> list[int]:
        """The prompt, for resolved slots that have their languages."""
        raise NotImplementedError

    def encode_text(self, text: str, language: str | None, slots: Slots) -> list[int]:
        """The tokens that the model should write after the prompt for `slots`."""
        return self.tokenizer.encode(text, language)

    def is_timed(self, slots: Slots) -> bool:
        """Whether the text of a row with these slots has times in it."""
        return bool(slots.get(TIMED_SLOT)) or self.resolve(slots).get("timestamp") is True

    def time_token(self, seconds: float) -> int:
        """The id of the token that stands for a time in the window."""
        raise InputError("this model's prompt format has no time tokens. Use the plain pipeline.")

    @property
    def has_word_times(self) -> bool:
        """Whether the slot `timestamp` makes the model write each word between two times."""
        return False

    def word_times(self, tokens: Sequence[int]) -> list[tuple[float, float, str]]:
        """The start, end and text of each word that `tokens` give times for."""
        return []

    def plain_text(self, text: str, slots: Slots) -> str:
        """A reference as it is scored: without any marks that `encode_text` turns into special tokens."""
        return text
