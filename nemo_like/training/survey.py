"""One pass over a corpus with a model's tokenizer: which rows are usable, and all else that a run needs."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from lhotse.cut import Cut

from nemo_like.data.cuts import audio_sources, is_tokenized, slots_of, text_of, where_is
from nemo_like.data.dataset import Tokens
from nemo_like.data.overlap import sample_file
from nemo_like.errors import InputError, require_at_least
from nemo_like.files import to_json, write_json
from nemo_like.model import Model
from nemo_like.text.normalizers import has_case_or_punctuation

# `num_tokens` is 0 for a row that is not used. `sound` is a hash of a row's audio.
COLUMNS = np.dtype([("num_tokens", "i4"), ("num_targets", "i4"), ("sound", "u8")])


@dataclass(frozen=True)
class Filters:
    """The fields are the `data.*` settings of the same names."""

    min_duration: float | None = None
    max_duration: float | None = None
    min_tokens_per_second: float | None = None
    max_tokens_per_second: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_at_least(f"data.{name}", value, 0)

    def excluding(self, measure: str, value: float) -> str | None:
        """The setting that leaves out a row with this duration or rate of tokens."""
        least, most = getattr(self, f"min_{measure}"), getattr(self, f"max_{measure}")
        if least is not None and value < least:
            return f"data.min_{measure}"
        return f"data.max_{measure}" if most is not None and value > most else None


@dataclass
class Facts:
    """Those of two stretches of rows add up. The keys are text, so that they can be stored as JSON."""

    # Each unusable row's place, and the reason.
    problems: dict[str, str] = field(default_factory=dict)
    # By the filter, or the scored set, that leaves them out.
    filtered: Counter[str] = field(default_factory=Counter)
    answer_tokens: Counter[str] = field(default_factory=Counter)
    first_tokens: Counter[str] = field(default_factory=Counter)
    # Each prompt's slots that differ from the defaults, as JSON.
    prompts: Counter[str] = field(default_factory=Counter)
    unknown_characters: Counter[str] = field(default_factory=Counter)
    # Rows whose pnc, which is `given` or a `default`, and `on` or `off`, contradicts their text.
    contradictions: Counter[str] = field(default_factory=Counter)
    # The first row with `unknown` characters, and with each contradiction.
    first_rows: dict[str, str] = field(default_factory=dict)

    def add(self, later: "Facts") -> None:
        first_rows = later.first_rows | self.first_rows
        for name, values in vars(later).items():
            getattr(self, name).update(values)
        self.first_rows = first_rows

    def note(self, model: Model, cut: Cut, tokens: Tokens) -> None:
        answer = [str(token) for token in tokens.prompted_transcript[len(tokens.prompt) :]]
        self.answer_tokens.update(answer)
        self.first_tokens.update(answer[:1])
        prompt, given = model.prompt, slots_of(cut)
        slots = prompt.resolve(given)
        default = {**prompt.resolve({"source_lang": slots["source_lang"]}), "source_lang": None}
        names = (
            "source_lang",
            "target_lang",
            *(n for n in prompt.slots if n not in ("task", "decodercontext")),
        )
        self.prompts[to_json({n: str(slots[n]) for n in names if slots.get(n) != default.get(n)})] += 1
        if is_tokenized(cut):
            return
        text = prompt.plain_text(text_of(cut) or "", slots)
        if characters := model.tokenizer.unknown_characters(text, slots["target_lang"]):
            self.unknown_characters.update(characters)
            self.first_rows.setdefault("unknown", where_is(cut))
        if "pnc" in prompt.slots and text and slots["pnc"] != has_case_or_punctuation(text):
            kind = f"{'given' if 'pnc' in given else 'default'} {'on' if slots['pnc'] else 'off'}"
            self.contradictions[kind] += 1
            self.first_rows.setdefault(kind, where_is(cut))


@dataclass
class Survey:
    columns: np.ndarray
    facts: Facts
    # Of the usable rows' `text`, their `audio`, and `all` of their durations, file sizes and tokens.
    digests: dict[str, str]

    def save(self, folder: Path) -> None:
        np.save(folder / "columns.npy", self.columns)
        write_json(folder / "survey.json", {"facts": vars(self.facts), "digests": self.digests})

    @classmethod
    def load(cls, folder: Path) -> "Survey":
        stored, facts = json.loads((folder / "survey.json").read_bytes()), Facts()
        for entry in fields(Facts):
            getattr(facts, entry.name).update(stored["facts"][entry.name])
        return cls(np.load(folder / "columns.npy", mmap_mode="r"), facts, stored["digests"])


def _sampled_files(cut: Cut, sample: Callable[[str], Any]) -> list[tuple[int, bytes]]:
    return list(filter(None, (sample(s.source) for s in audio_sources(cut) if s.type == "file")))


def _sound(cut: Cut, files: list[tuple[int, bytes]]) -> bytes:
    sound = hashlib.sha256(repr((round(cut.start, 2), round(cut.duration, 2), files)).encode())
    for source in (source for source in audio_sources(cut) if source.type == "memory"):
        sound.update(source.source)
    return sound.digest()


def content_of(cut: Cut) -> str:
    """Stands for the cut's recording, under any name."""
    digest = hashlib.sha256()
    for source in audio_sources(cut):
        digest.update(
            source.source
            if source.type == "memory"
            else repr(sample_file(source.source) or source.source).encode()
        )
    return digest.hexdigest()


# A stretch's columns and facts, and what goes into each digest.
Piece = tuple[np.ndarray, Facts, dict[str, bytes]]


def survey_rows(model: Model, rows: Iterable[Any], screen: Callable[[Any], Tokens | str]) -> Piece:
    """`screen` gives a row's tokens or the filter that leaves it out, or raises InputError."""
    columns, facts = [], Facts()
    digested = {name: bytearray() for name in ("all", "text", "audio")}
    sample = lru_cache(64)(sample_file)
    for row in rows:
        columns.append((0, 0, 0))
        try:
            tokens = screen(row)
        except InputError as error:
            facts.problems[row.where] = str(error)
            continue
        if isinstance(tokens, str):
            facts.filtered[tokens] += 1
            continue
        cut, sequence = row.cut, tokens.prompted_transcript
        facts.note(model, cut, tokens)
        files = _sampled_files(cut, sample)
        sound = _sound(cut, files)
        columns[-1] = (len(sequence), len(sequence) - len(tokens.prompt), int.from_bytes(sound[:8]))
        digested["all"] += repr((round(cut.duration, 2), [size for size, _ in files], sequence)).encode()
        digested["text"] += repr(sequence).encode()
        digested["audio"] += sound
    return np.array(columns, COLUMNS), facts, {name: bytes(content) for name, content in digested.items()}


def join_pieces(pieces: Iterable[Piece], num_rows: int, advance: Callable[[int], None]) -> Survey:
    columns, facts, start = np.empty(num_rows, COLUMNS), Facts(), 0
    digests = {name: hashlib.sha256() for name in ("all", "text", "audio")}
    for own_columns, own_facts, digested in pieces:
        columns[start : start + len(own_columns)] = own_columns
        start += len(own_columns)
        facts.add(own_facts)
        for name, content in digested.items():
            digests[name].update(content)
        advance(len(own_columns))
    return Survey(columns, facts, {name: digest.hexdigest() for name, digest in digests.items()})
