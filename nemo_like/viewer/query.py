"""The search and the filters."""

import math
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from nemo_like.data.cuts import Row
from nemo_like.data.sources.utterances import seconds_in
from nemo_like.errors import InputError
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.entries import Entry


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _seconds(text: str, name: str) -> float | None:
    try:
        return seconds_in({name: text.strip()}, name)
    except InputError:
        raise InputError(f"{name} is {text.strip()[:40]!r}. Give a number of seconds, such as 2.5.") from None


@dataclass(frozen=True)
class Query:
    search: str = ""
    min_seconds: float | None = None
    max_seconds: float | None = None
    languages: tuple[str, ...] = ()
    # A key of findings.FINDING_FILTERS.
    finding: str | None = None

    @classmethod
    def parse(cls, search: str, shortest: str, longest: str, languages: str, finding: str | None) -> "Query":
        low, high = _seconds(shortest, "The shortest duration"), _seconds(longest, "The longest duration")
        if low is not None and high is not None and low > high:
            raise InputError(f"No row lasts from {low:g} s to {high:g} s. Swap the two durations.")
        codes = tuple(_folded(languages).replace(",", " ").replace("_", "-").split())
        return cls(_folded(search), low, high, codes, finding or None)

    @cached_property
    def is_everything(self) -> bool:
        return self == Query()

    def _cannot_hold_text(self, corpus: Corpus, number: int, record: Row) -> bool:
        """Spares a search the opening of each row's audio."""
        text = None if corpus.source.spec.columns else record.fields.get("text")
        if text is None and record.problem is None:
            with suppress(InputError):
                text = corpus.source.locate(record).fields.get("text")
        if not isinstance(text, str) or self.search in _folded(text):
            return False
        return not (corpus.edits and corpus.edits.get(number, corpus.digest(record)))

    def _fits_duration(self, seconds: float | None) -> bool:
        if self.min_seconds is None and self.max_seconds is None:
            return True
        high = math.inf if self.max_seconds is None else self.max_seconds
        # As the table shows it, since a file's length is seldom a round number.
        return seconds is not None and (self.min_seconds or 0) <= round(seconds, 2) <= high

    def _fits_language(self, language: str | None) -> bool:
        code = _folded(language or "none").replace("_", "-")
        return not self.languages or code in self.languages or code.partition("-")[0] in self.languages

    def match(self, corpus: Corpus, number: int, record: Row) -> Entry | None:
        if self.search and self._cannot_hold_text(corpus, number, record):
            return None
        entry = corpus.entry(number, record)
        texts = (entry.joined(text or "") for text in (entry.text, corpus.text_of(entry)))
        fits = (
            (not self.search or any(self.search in _folded(text) for text in texts))
            and self._fits_duration(entry.duration)
            and self._fits_language(entry.language)
            and (self.finding is None or corpus.findings.passes(self.finding, entry))
        )
        return entry if fits else None
