"""What the library needs from a tokenizer, and the two tools that work with any: streaming, and BPE dropout.

The tokenizers themselves are in whisper.py and sentencepiece.py.
"""

import codecs
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nemo_like.errors import InputError


@dataclass(frozen=True)
class NewLanguage:
    """A language to add to a model: one entry of `model.add_languages`."""

    code: str
    # A language whose token the new one starts from.
    like: str | None = None
    # A language whose token the new one takes over.
    replace: str | None = None


@dataclass(frozen=True)
class ExtendedVocabulary:
    """A tokenizer that has gained a language, and what the prompt and the network must do to match it."""

    tokenizer: "Tokenizer"
    prompt_settings: dict[str, Any]
    # For each token, the old tokens whose mean its embedding starts as. None if no token was added.
    origins: list[list[int]] | None = None
    new_tokens: frozenset[int] = frozenset()


class Tokenizer:
    """Turns text into token ids and back. Each model family subclasses it, or borrows another's."""

    eos_id: int
    pad_id: int
    # False if it may have a language's token and yet lack the pieces to write that language in.
    covers_its_languages: bool = True

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        """Rebuilds the tokenizer from what `files` gave."""
        raise NotImplementedError

    def files(self) -> dict[str, bytes]:
        """The names and contents of the files that a saved model keeps it in."""
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        # For loader workers. The libraries' own objects lose settings when they are pickled.
        return type(self).from_files, (self.files(),)

    def encode(self, text: str, language: str | None = None) -> list[int]:
        """Ids for `text` as it stands in a transcript. Text that looks like a special token stays text."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """The text, without special tokens."""
        raise NotImplementedError

    def bytes_of(self, token: int, *, keep_special: bool = False) -> bytes:
        """The token's UTF-8, which may be part of a character. An id with no piece has none."""
        raise NotImplementedError

    def token_id(self, token: str) -> int:
        """The id of a special token, such as `<|en|>`. Raises InputError if there is no such token."""
        raise NotImplementedError

    def unknown_characters(self, text: str, language: str | None = None) -> list[str]:
        """Those of `text` that would be encoded as the unknown token."""
        return []

    def merges(self) -> Iterator[tuple[int, int, int]]:
        """Each token with two that spell it. A token's likeliest pair comes first."""
        yield from ()

    def add_language(
        self,
        language: NewLanguage,
        prompt_settings: dict[str, Any],
        *,
        vocab_size: int,
        sample: Sequence[str],
        max_new_pieces: int,
    ) -> ExtendedVocabulary:
        """Leaves this tokenizer as it is. `vocab_size` is the network's, and `sample` is training text."""
        raise InputError("This model's tokenizer cannot be given a language. Remove model.add_languages.")


def _flattened(ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, int):
        return [ids]
    if not isinstance(ids, Iterable) or isinstance(ids, str):
        raise InputError(
            f"A {type(ids).__name__} is not a token id. Give integers, or lists or tensors of them."
        )
    items = list(ids)
    if len(items) > 1 and any(isinstance(item, list | tuple) for item in items):
        raise InputError("These ids are a batch of several texts. Give each its own IncrementalDecoder.")
    return [token for item in items for token in _flattened(item)]


class IncrementalDecoder:
    """Turns token ids into text as they come, and never gives out part of a character.

    What it returns joins to `tokenizer.decode` of all the ids. It keeps only the bytes of an unfinished
    character and any trailing spaces, so each token costs the same.
    """

    def __init__(self, tokenizer: Tokenizer, *, keep_special_tokens: bool = False) -> None:
        self._tokenizer, self._keep_special = tokenizer, keep_special_tokens
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._spaces: list[str] = []
        self._has_begun = False

    def _stripped(self, text: str) -> str:
        text = text if self._has_begun else text.lstrip()
        piece = text.rstrip()
        spaces = text[len(piece) :]
        if piece:
            piece, self._spaces, self._has_begun = "".join(self._spaces) + piece, [], True
        if spaces:
            self._spaces.append(spaces)
        return piece

    def push(self, ids: Any) -> str:
        """The text that an id, or a list, array or tensor of ids, adds. It may be empty."""
        tokens = _flattened(ids)
        if min(tokens, default=0) < 0:
            raise InputError(f"{min(tokens)} is not a token id. Remove padding such as -100 first.")
        content = b"".join(self._tokenizer.bytes_of(t, keep_special=self._keep_special) for t in tokens)
        return self._stripped(self._utf8.decode(content))

    def flush(self) -> str:
        """Ends the text, and makes ready for another. A character that was left unfinished is U+FFFD."""
        piece = self._stripped(self._utf8.decode(b"", final=True))
        self._spaces, self._has_begun = [], False
        return piece

    def decode(self, chunks: Iterable[Any]) -> Iterator[str]:
        """Pushes each id or chunk of ids as it comes, then flushes. Yields the pieces that are not empty."""
        yield from filter(None, map(self.push, chunks))
        if rest := self.flush():
            yield rest


class BpeDropout:
    """Spells tokens with smaller ones at random, each with probability `p` (Provilkov et al., 2020).

    A small corpus in a new language meets most of its tokens once or never, but meets their parts often.
    """

    def __init__(self, tokenizer: Tokenizer, p: float, suppressed: Collection[int]) -> None:
        self._p = p
        self._halves: dict[int, tuple[int, int]] = {}
        for token, left, right in tokenizer.merges():
            # The model would learn a spelling that decoding forbids.
            if left not in suppressed and right not in suppressed:
                self._halves.setdefault(token, (left, right))

    def split(self, tokens: Iterable[int], generator: np.random.Generator) -> list[int]:
        spelt = []
        for token in tokens:
            is_split = token in self._halves and generator.random() < self._p
            spelt += self.split(self._halves[token], generator) if is_split else [token]
        return spelt
