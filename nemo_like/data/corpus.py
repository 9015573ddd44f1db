"""One pass over a corpus with a model's tokenizer: which rows are usable, and all else that a run needs."""

import hashlib
import json
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from lhotse.cut import Cut

from nemo_like.data.cache import cached_folder
from nemo_like.data.checks import require_usable
from nemo_like.data.cuts import (
    DETECTED_FIELD,
    Row,
    audio_sources,
    is_tokenized,
    slots_of,
    text_of,
    where_is,
    with_fields,
)
from nemo_like.data.dataset import Tokens
from nemo_like.data.index import Collection, portable_line
from nemo_like.data.loading import load_audio
from nemo_like.data.overlap import AudioIndex, sample_file
from nemo_like.data.screening import screen
from nemo_like.data.sources import with_slots
from nemo_like.errors import InputError, Problem, require_at_least
from nemo_like.files import to_json, write_json
from nemo_like.inference.encode import detect_languages
from nemo_like.logging import Progress, counted, is_first_process, notice, warn
from nemo_like.model import Model
from nemo_like.parallel import map_in_processes
from nemo_like.text.normalizers import has_case_or_punctuation
from nemo_like.text.prompt import PromptFormat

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


_MAX_UNUSABLE_SHARE = 0.1
_NUM_WARNINGS = 10
_NUM_CLIPS_DETECTED = 12
_NUM_CLIPS_TRIED = 200
_MIN_AGREEMENT = 2 / 3
# A larger corpus is screened as its batches are loaded, since its run may read only a part of it.
_MAX_SECONDS_DECODED_AHEAD = 20 * 3_600


def _require_time_tokens(model: Model, seconds: float) -> None:
    with suppress(InputError):
        if model.prompt.time_token(seconds) < model.network.decoder.config.vocab_size:
            return
    raise InputError(f"This model has no time tokens up to {seconds:g} s. Remove pipeline: timestamped.")


class RowReader:
    """Rows by number, with `language` given to those that name none. Workers get this, without the model."""

    def __init__(
        self, collection: Collection, prompt: PromptFormat, language: str | None, is_detected: bool
    ) -> None:
        self.collection, self.prompt, self.language = collection, prompt, language
        # Whether the language came from the model. It then has no say in how the text is scored.
        self.is_detected = is_detected

    def _lacks_language(self, row: Row) -> bool:
        with suppress(InputError):  # `screen` reports an unknown language.
            return row.cut is not None and self.prompt.given_language(slots_of(row.cut)) is None
        return False

    def in_language(self, row: Row) -> Row:
        if self.language is None or not self._lacks_language(row):
            return row
        row = with_slots(row, {"source_lang": self.language})
        return replace(row, cut=with_fields(row.cut, **{DETECTED_FIELD: True})) if self.is_detected else row

    def __getitem__(self, number: int) -> Row:
        return self.in_language(self.collection[number])


class Corpus(RowReader):
    """`usable` is the numbers of the rows that passed. With no `filters`, the rows are only scored.

    `is_screened` leaves out the rows that `check` calls errors. So are those with audio that is in `scored`,
    which is by setting.
    """

    def __init__(
        self,
        collection: Collection,
        model: Model,
        language: str | None,
        filters: Filters | None = None,
        *,
        is_screened: bool = False,
        scored: Mapping[str, AudioIndex] | None = None,
        is_detected: bool = False,
    ) -> None:
        self.setting, self._model, self._filters = collection.setting, model, filters
        self._scored = scored or {}
        is_small = collection.column("duration").sum() <= _MAX_SECONDS_DECODED_AHEAD
        is_streamed = any(part.is_streamed for part in collection.parts)
        self._screens_ahead = is_screened and is_small and not is_streamed
        self.screens_on_loading = is_screened and not self._screens_ahead
        # Before the pipelines.
        self.original = collection
        collection = collection if filters is None else collection.windowed(self.window_seconds)
        super().__init__(collection, model.prompt, language, is_detected or not language)
        if filters is not None and any(p.source.spec.pipeline == "timestamped" for p in collection.parts):
            _require_time_tokens(model, self.window_seconds)
        self.num_read = len(self.collection)
        self.language = language or self._detect_language()
        self.survey = self._survey()
        self.usable = np.flatnonzero(self.survey.columns["num_tokens"]).astype(np.int32)
        self.skipped: dict[str, Problem] = {}
        # Streamed rows that another rank or an earlier start skipped. They count there, not here.
        self.skipped_elsewhere: dict[str, Problem] = {}
        self._streamed_and_filtered: dict[str, str] = {}
        self._report_left_out()

    @property
    def window_seconds(self) -> float:
        assert self._filters is not None
        return min(self._model.max_seconds, self._filters.max_duration or np.inf)

    def reader(self) -> RowReader:
        return RowReader(self.collection, self.prompt, self.language, self.is_detected)

    def _detect_language(self) -> str | None:
        if self._model.prompt.language_probe is None:
            return None
        lacking, audio = np.flatnonzero(self.collection.column("lacks_language")), []
        if len(lacking) and (saved := self._model.prompt.default_language):
            notice(
                f"{self.setting}: the model was saved with the language {saved}, which is used for the "
                f"{counted(len(lacking), 'row')} with no language. Set data.language if that is wrong."
            )
            return saved
        for place in random.Random(0).sample(range(len(lacking)), min(len(lacking), _NUM_CLIPS_TRIED)):
            row = self.collection[int(lacking[place])]
            if row.cut is not None and self._lacks_language(row) and not is_tokenized(row.cut):
                with suppress(InputError):  # Reported when the row is used.
                    audio.append(load_audio(row.cut)[: self._model.network.encoder.max_samples].copy())
            if len(audio) == _NUM_CLIPS_DETECTED:
                break
        if not audio:
            return None
        votes = Counter(detect_languages(self._model, audio)).most_common()
        language, count = votes[0]
        rows = counted(len(lacking), "row")
        if count < _MIN_AGREEMENT * len(audio):
            heard = ", ".join(f"{code} in {count}" for code, count in votes)
            raise InputError(
                f"{self.setting} has {rows} with no language, and the model is unsure (it heard {heard}). "
                'Set data.language, or give each row a "lang" field.'
            )
        notice(
            f"{self.setting}: {language} was detected in {count} of {counted(len(audio), 'clip')}, and is "
            f"used for the {rows} with no language. Set data.language if that is wrong."
        )
        return language

    def screen(self, row: Row) -> Tokens | str:
        """The row's tokens, or the setting that leaves it out. Raises InputError if it is unusable."""
        if row.cut is None:
            raise InputError(row.problem)
        filters = self._filters or Filters()
        if setting := filters.excluding("duration", row.cut.duration):
            return setting
        tokens = screen(row.cut, self._model, for_training=self._filters is not None)
        if setting := filters.excluding("tokens_per_second", len(tokens.transcript) / row.cut.duration):
            return setting
        if self._screens_ahead:
            require_usable(row)
        return next((setting for setting, index in self._scored.items() if index.find(row.cut)), tokens)

    def _survey(self) -> Survey:
        collection, model = self.collection, self._model

        def piece(span: tuple[int, int]) -> Piece:
            return survey_rows(model, map(self.in_language, collection.rows(*span)), self.screen)

        def take() -> Survey:
            with Progress(f"Screening {self.setting}", len(collection)) as progress:
                return join_pieces(
                    map_in_processes(piece, collection.spans()), len(collection), progress.advance
                )

        def is_whole(folder: Path) -> bool:
            return len(Survey.load(folder).columns) == len(collection)

        if collection.key is None:
            return take()
        tokenizer = hashlib.sha256(b"".join(model.tokenizer.files().values())).hexdigest()
        limits = [model.max_seconds, model.max_tokens, model.network.decoder.config.vocab_size]
        prompt = [type(model.prompt).__name__, model.prompt.settings()]
        rules = [self._filters, self._screens_ahead, {name: one.key for name, one in self._scored.items()}]
        key = ["survey", collection.key, tokenizer, limits, prompt, self.language, rules]
        return Survey.load(cached_folder(key, lambda folder: take().save(folder), is_whole))

    def _report_left_out(self) -> None:
        facts = self.survey.facts
        problems = [Problem(*pair) for pair in facts.problems.items()]
        if is_first_process():
            for problem in problems[:_NUM_WARNINGS]:
                warn(f"skipped {problem}")
        if len(problems) > _NUM_WARNINGS:
            notice(f"{self.setting}: {counted(len(problems) - _NUM_WARNINGS, 'more row')} skipped.")
        for setting, count in facts.filtered.items():
            why = " whose audio it has too" * (setting in self._scored)
            notice(f"{self.setting}: {setting} leaves out {counted(count, 'row')}{why}.")
        self.count_skipped(problems)
        shared = " and ".join(setting for setting in self._scored if setting in facts.filtered)
        for part, count in zip(self.collection.parts, self.counts(self.usable), strict=True):
            if not count and shared:
                raise InputError(
                    f"{self.setting}: the source {part.name} has no row left without the audio that is also "
                    f"in {shared}. A score on training speech says nothing, so give {shared} other "
                    "recordings, or leave it out."
                )
            if not count:
                raise InputError(
                    f"{self.setting}: the source {part.name} has no usable row. "
                    "Mend the rows named above, loosen the filters, or remove the source."
                )

    def counts(self, numbers: np.ndarray) -> list[int]:
        """How many of these sorted rows each source has."""
        return np.diff(np.searchsorted(numbers, self.collection.starts)).tolist()

    def count_skipped(self, problems: Iterable[Problem]) -> None:
        """A row that fails in every epoch counts once."""
        self.skipped |= {problem.where: problem for problem in problems}
        if len(self.skipped) > _MAX_UNUSABLE_SHARE * self.num_read:
            raise InputError(
                f"{len(self.skipped):,} of the {counted(self.num_read, 'row')} in {self.setting} cannot be "
                f"used, which is over {_MAX_UNUSABLE_SHARE:.0%}. Mend or remove them. "
                f"The first is {next(iter(self.skipped.values()))}"
            )

    def count_filtered(self, row: Row, setting: str) -> None:
        """Of a stream, which the survey saw only the start of."""
        self._streamed_and_filtered[row.where] = setting

    @property
    def filtered(self) -> dict[str, int]:
        """How many rows each setting has left out."""
        return dict(self.survey.facts.filtered | Counter(self._streamed_and_filtered.values()))

    def manifest_lines(self, numbers: np.ndarray) -> Iterator[str]:
        """Of these sorted rows. Each names its language, or `evaluate` would detect one."""
        lacks_language = self.collection.column("lacks_language")
        ending = f', "source_lang": {to_json(self.language)}}}'
        for start, stop in self.collection.spans():
            first, last = np.searchsorted(numbers, np.array([start, stop], numbers.dtype))
            lines = self.collection.portable_lines(start, stop) if last > first else []
            for number in numbers[first:last].tolist():
                line = lines[number - start]
                if self.language is None or not lacks_language[number]:
                    yield line
                elif '"supervisions"' in line or '_lang"' in line:
                    yield portable_line(self[number])
                else:  # The common case, a hundred times as fast.
                    yield line[:-1] + ending


def _is_among(wanted: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Sorts `known`, in place."""
    known.sort()
    return (known[np.searchsorted(known, wanted).clip(max=len(known) - 1)] == wanted) & (wanted != 0)


def warn_of_overlap(train: Corpus, train_rows: np.ndarray, scored: Corpus, scored_rows: np.ndarray) -> None:
    """`scored` is data.val or data.test, or `train` itself if rows were held out of it."""

    def shares(name: str) -> np.ndarray:
        # A window hides its clips and sentences, so look at the rows that it was made from.
        is_windowed = scored is not train and len(train.original) != len(train.collection)
        known = (
            np.array(train.original.column(name))
            if is_windowed
            else train.collection.column(name)[train_rows]
        )
        return _is_among(scored.collection.column(name)[scored_rows], known)

    sounds = scored.survey.columns["sound"][scored_rows], train.survey.columns["sound"][train_rows]
    same_audio = _is_among(*sounds) | shares("clip")
    kinds = {"audio": same_audio, "recording": shares("recording") & ~same_audio}
    kinds |= {"speaker": shares("speaker"), "sentence": shares("sentence")}
    found = [
        f"{is_shared.sum():,} their {kind} (first {scored[int(scored_rows[is_shared.argmax()])].where})"
        for kind, is_shared in kinds.items()
        if is_shared.any()
    ]
    if found and is_first_process():
        setting, noun = ("data.test", "test") if scored.setting == "data.test" else ("data.val", "validation")
        warn(
            f"some of the {counted(len(scored_rows), f'{noun} row')} are like training rows, which flatters "
            f"the model. They share: {'; '.join(found)}. For figures that hold for new speech, give a "
            f"{setting} of other recordings and speakers."
        )


def warn_of_validating_on(scored: dict[str, AudioIndex], val: Corpus) -> None:
    """`scored` is the audio of data.test and the general speech, by their settings."""
    for setting, index in scored.items() if is_first_process() else ():
        rows = (val[number] for number in val.usable.tolist())
        if shared := [row.where for row in rows if index.find(row.cut)]:
            warn(
                f"{setting} has the audio of {counted(len(shared), 'validation row')}, first {shared[0]}. "
                f"The model is chosen on those, which flatters it. Give a {setting} of other recordings."
            )
