"""Turns token ids into text as they come."""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any

from nemo_like.errors import InputError
from nemo_like.text.prompt import Tokenizer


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
    """Its pieces join to `tokenizer.decode` of all the ids. None holds part of a character.

    Only the bytes of an unfinished character and trailing spaces are kept, so each token costs the same.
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
