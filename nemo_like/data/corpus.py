"""The rows of data.train, data.val or data.test as one model sees them.

A `Corpus` cuts its rows into the model's windows, gives a language to those that name none, and screens them
all in one pass. That pass also gathers what else a run needs of every row, and is cached for a large corpus.
"""

import hashlib
import itertools
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from lhotse.cut import Cut

from nemo_like.data.cache import cached_folder
from nemo_like.data.config import DataSettings
from nemo_like.data.cuts import (
    DETECTED_FIELD,
    Row,
    audio_sources,
    is_tokenized,
    slots_of,
    text_of,
    text_origin,
    where_is,
    with_fields,
    with_slots,
)
from nemo_like.data.dataset import Tokens
from nemo_like.data.index import RowIndex, portable_line
from nemo_like.data.loading import load_audio
from nemo_like.data.overlap import AudioIndex, find_shared, sample_file
from nemo_like.data.screening import NO_TRANSCRIPT, excluding_filter, require_usable, screen
from nemo_like.errors import InputError, Problem
from nemo_like.files import read_json, to_json, write_json
from nemo_like.logging import Progress, counted, is_first_process, notice, warn
from nemo_like.model import Model
from nemo_like.parallel import map_in_processes
from nemo_like.text.normalizers import has_case_or_punctuation
from nemo_like.text.prompt import PromptFormat

_MAX_UNUSABLE_FRACTION = 0.1
_NUM_WARNINGS = 10
_NUM_CLIPS_DETECTED = 12
_NUM_CLIPS_TRIED = 200
_MIN_AGREEMENT = 2 / 3
# A larger corpus has its audio checked as its batches are loaded, since its run may read only some of it.
_MAX_SECONDS_DECODED_AHEAD = 20 * 3_600
# `num_tokens` is 0 for a row that is not used. `copy` is a hash of its audio, under any file name.
_COLUMNS = np.dtype([("num_tokens", "i4"), ("num_targets", "i4"), ("copy", "u8"), ("origin", "i1")])
_ORIGINS = ("own", "label", "mended")
# Among the filters, this one leaves out a teacher's labels that were dropped and have not been corrected.
_DROPPED_LABELS = "dropped_labels"
_FILTERS = ("min_duration", "max_duration", "min_tokens_per_second", "max_tokens_per_second")
_DIGESTS = ("all", "text", "audio")

# Gives the language of each clip. It needs decoding, which is above this package, so the caller hands it in.
LanguageDetector = Callable[[list[np.ndarray]], list[str]]


@dataclass
class CorpusStats:
    """What screening counted over a corpus. The keys are text, so that it can be stored as JSON."""

    # The reason why each unusable row is so, by the row's place.
    problems: dict[str, str] = field(default_factory=dict)
    # Rows that were left out, by the filter or the scored set that did it.
    filtered: Counter[str] = field(default_factory=Counter)
    # The ids of the tokens that are trained on, and of those that answers start with.
    answer_tokens: Counter[str] = field(default_factory=Counter)
    first_tokens: Counter[str] = field(default_factory=Counter)
    # Each prompt's slots that differ from the defaults, as JSON.
    prompts: Counter[str] = field(default_factory=Counter)
    unknown_characters: Counter[str] = field(default_factory=Counter)
    # Rows whose pnc, which is `given` or a `default`, and `on` or `off`, contradicts their text.
    contradictions: Counter[str] = field(default_factory=Counter)
    # The first row with `unknown` characters, and with each contradiction.
    first_rows: dict[str, str] = field(default_factory=dict)

    def merge(self, later: Mapping[str, Mapping[str, object]]) -> None:
        """Adds the counts of the rows that follow, given by field."""
        first_rows = dict(self.first_rows)
        for name, values in later.items():
            getattr(self, name).update(values)
        self.first_rows |= first_rows

    def count(self, model: Model, cut: Cut, tokens: Tokens) -> None:
        """Adds one usable row."""
        answer = [str(token) for token in tokens.prompted_transcript[len(tokens.prompt) :]]
        self.answer_tokens.update(answer)
        self.first_tokens.update(answer[:1])
        prompt, given = model.prompt, slots_of(cut)
        slots = prompt.resolve(given)
        default = {**prompt.resolve({"source_lang": slots["source_lang"]}), "source_lang": None}
        others = (name for name in prompt.slots if name not in ("task", "decodercontext"))
        names = ("source_lang", "target_lang", *others)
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


class _Screened(NamedTuple):
    columns: np.ndarray
    stats: CorpusStats
    digests: dict[str, str]


class Corpus:
    """The rows of one setting, screened for one model. It also counts the rows that fail later on.

    With `training`, the rows are trained on. Its filters then apply, and its `screen` leaves out the rows
    that `check` calls errors, and those with any audio of `scored`, the other settings by name. Without it,
    the rows are only scored, and may be of any length.

    `language` is for rows that name none, and is detected if it is None. `is_detected` says that the one
    given was itself detected.
    """

    def __init__(
        self,
        index: RowIndex,
        model: Model,
        language: str | None,
        training: DataSettings | None = None,
        *,
        detect_languages: LanguageDetector,
        scored: Mapping[str, AudioIndex] | None = None,
        is_detected: bool = False,
    ) -> None:
        self.setting, self._model, self._training = index.setting, model, training
        is_screened = training is not None and training.screen
        self._scored = scored if scored and is_screened else {}
        is_small = index.column("duration").sum() <= _MAX_SECONDS_DECODED_AHEAD
        self.is_streamed = any(source.is_streamed for source in index.sources)
        self._screens_ahead = is_screened and is_small and not self.is_streamed
        self.screens_on_loading = is_screened and not self._screens_ahead

        # The rows as their sources have them, before they were cut or packed into windows.
        self.original = index
        if training is not None:
            index = index.windowed(self.window_seconds)
            if any(indexed.source.spec.pipeline == "timestamped" for indexed in index.sources):
                _require_time_tokens(model, self.window_seconds)
        self.is_detected = is_detected or not language
        self.language = language or main_language(index, model, detect_languages)
        self.in_language = _DefaultLanguage(model.prompt, self.language, self.is_detected)
        self.index = index.map(self.in_language)

        # `digests` are of the usable rows' `text`, their `audio`, and `all`: lengths, file sizes and tokens.
        self._columns, self.stats, self.digests = self._screen_all() if index.key is None else self._cached()
        # Of each row, with its prompt and without.
        self.num_tokens, self.num_targets = self._columns["num_tokens"], self._columns["num_targets"]
        # The numbers of the rows that passed.
        self.usable = np.flatnonzero(self.num_tokens).astype(np.int32)

        self.num_read = len(index)
        self.skipped: dict[str, Problem] = {}
        self.skipped_elsewhere: dict[str, Problem] = {}
        self._filtered_from_stream: dict[str, str] = {}
        self._report_left_out()

    def __getitem__(self, number: int) -> Row:
        return self.index[number]

    @property
    def window_seconds(self) -> float:
        """The longest that a training row may be."""
        assert self._training is not None
        return min(self._model.max_seconds, self._training.max_duration or np.inf)

    def counts(self, numbers: np.ndarray) -> list[int]:
        """How many of these sorted rows each source has."""
        return np.diff(np.searchsorted(numbers, self.index.starts)).tolist()

    def with_origin(self, numbers: np.ndarray, *origins: str) -> np.ndarray:
        """Those of the usable rows `numbers` whose `text_origin` is one of `origins`."""
        return numbers[np.isin(self._columns["origin"][numbers], [*map(_ORIGINS.index, origins)])]

    def screen(self, row: Row) -> Tokens | str:
        """The row's tokens, or the setting that leaves it out. Raises InputError if it is unusable."""
        if row.cut is None:
            raise InputError(row.problem)
        if text_origin(row.cut) == "dropped":
            return _DROPPED_LABELS
        if setting := excluding_filter(self._training, "duration", row.cut.duration):
            return setting
        tokens = screen(row.cut, self._model, for_training=self._training is not None)
        tokens_per_second = len(tokens.transcript) / row.cut.duration
        if setting := excluding_filter(self._training, "tokens_per_second", tokens_per_second):
            return setting
        if self._screens_ahead:
            require_usable(row)
        return next((setting for setting, audio in self._scored.items() if audio.find(row.cut)), tokens)

    def _screen_span(self, span: tuple[int, int]) -> tuple[np.ndarray, CorpusStats, dict[str, bytearray]]:
        """These rows' columns and counts, and what they add to each digest."""
        columns, stats = np.zeros(span[1] - span[0], _COLUMNS), CorpusStats()
        digested, sample = {name: bytearray() for name in _DIGESTS}, lru_cache(64)(sample_file)
        for place, row in enumerate(self.index.rows(*span)):
            try:
                tokens = self.screen(row)
            except InputError as error:
                stats.problems[row.where] = str(error)
                continue
            if isinstance(tokens, str):
                stats.filtered[tokens] += 1
                continue
            cut: Cut = row.cut
            stats.count(self._model, cut, tokens)
            # A run's identity is made from these digests, so a change to them stops stored runs resuming.
            sources, sequence = audio_sources(cut), tokens.prompted_transcript
            files = list(filter(None, (sample(source.source) for source in sources if source.type == "file")))
            audio = hashlib.sha256(repr((round(cut.start, 2), round(cut.duration, 2), files)).encode())
            for held in (source.source for source in sources if source.type == "memory"):
                audio.update(held)
            digested["all"] += repr((round(cut.duration, 2), [size for size, _ in files], sequence)).encode()
            digested["text"] += repr(sequence).encode()
            digested["audio"] += audio.digest()
            copy = int.from_bytes(audio.digest()[:8])
            origin = _ORIGINS.index(text_origin(cut))
            columns[place] = (len(sequence), len(sequence) - len(tokens.prompt), copy, origin)
        return columns, stats, digested

    def _screen_all(self) -> _Screened:
        columns, stats, start = np.empty(len(self.index), _COLUMNS), CorpusStats(), 0
        digests = {name: hashlib.sha256() for name in _DIGESTS}
        with Progress(f"Screening {self.setting}", len(columns)) as progress:
            for own_columns, own_stats, digested in map_in_processes(self._screen_span, self.index.spans()):
                columns[start : start + len(own_columns)] = own_columns
                start += len(own_columns)
                stats.merge(vars(own_stats))
                for name, content in digested.items():
                    digests[name].update(content)
                progress.advance(len(own_columns))
        return _Screened(columns, stats, {name: digest.hexdigest() for name, digest in digests.items()})

    def _cached(self) -> _Screened:
        """The result of `_screen_all`, which is run only if the rows, the model or the rules are new."""

        def save(folder: Path) -> None:
            columns, stats, digests = self._screen_all()
            np.save(folder / "columns.npy", columns)
            write_json(folder / "screening.json", {"stats": vars(stats), "digests": digests})

        def load(folder: Path) -> _Screened:
            stored, stats = read_json(folder / "screening.json"), CorpusStats()
            stats.merge(stored["stats"])
            return _Screened(np.load(folder / "columns.npy", mmap_mode="r"), stats, stored["digests"])

        model = self._model
        tokenizer = hashlib.sha256(b"".join(model.tokenizer.files().values())).hexdigest()
        limits = [model.max_seconds, model.max_tokens, model.network.decoder.config.vocab_size]
        prompt = [type(model.prompt).__name__, model.prompt.settings()]
        filters = self._training and [getattr(self._training, name) for name in _FILTERS]
        rules = [filters, self._screens_ahead, {name: one.key for name, one in self._scored.items()}]
        key = ["screening", _COLUMNS.names, self.index.key, tokenizer, limits, prompt, self.language, rules]
        return load(cached_folder(key, save, lambda folder: len(load(folder).columns) == len(self.index)))

    def _report_left_out(self) -> None:
        problems = [Problem(*pair) for pair in self.stats.problems.items()]
        if is_first_process():
            for problem in problems[:_NUM_WARNINGS]:
                warn(f"skipped {problem}")
        if len(problems) > _NUM_WARNINGS:
            notice(f"{self.setting}: {counted(len(problems) - _NUM_WARNINGS, 'more row')} skipped.")
        for setting, count in self.stats.filtered.items():
            rows, why = counted(count, "row"), " whose audio it has too" * (setting in self._scored)
            if setting == _DROPPED_LABELS:
                notice(f"{self.setting}: left out {rows} with a label that is dropped until it is corrected.")
            else:
                notice(f"{self.setting}: {setting} leaves out {rows}{why}.")
        self.count_skipped(problems)
        shared = " and ".join(setting for setting in self._scored if setting in self.stats.filtered)
        for source, count in zip(self.index.sources, self.counts(self.usable), strict=True):
            if not count and shared:
                raise InputError(
                    f"{self.setting}: the source {source.name} has no row left without the audio that is "
                    f"also in {shared}. A score on training speech says nothing, so give {shared} other "
                    "recordings, or leave it out."
                )
            if not count:
                raise InputError(
                    f"{self.setting}: the source {source.name} has no usable row. "
                    "Mend the rows named above, loosen the filters, or remove the source."
                )

    def count_skipped(self, problems: Iterable[Problem], *, num_read: int = 0) -> None:
        """Raises InputError once too many rows have failed. A row that fails in every epoch counts once.

        `num_read` is how many more rows of a stream were read to meet these problems.
        """
        self.num_read += num_read
        self.skipped |= {problem.where: problem for problem in problems}
        require_few_skipped(self.setting, self.skipped.values(), self.num_read)

    def note_skipped_elsewhere(self, problems: Iterable[Problem]) -> None:
        """Keeps for the report the streamed rows that another rank or an earlier start skipped."""
        self.skipped_elsewhere = {problem.where: problem for problem in problems}

    def count_filtered(self, row: Row, setting: str) -> None:
        """Counts a row of a stream that `setting` left out. Screening saw only the stream's start."""
        self._filtered_from_stream[row.where] = setting

    @property
    def filtered(self) -> dict[str, int]:
        """How many rows each setting has left out."""
        return dict(self.stats.filtered | Counter(self._filtered_from_stream.values()))

    def overlap_column(self, kind: str) -> np.ndarray:
        """Each row's key of a kind that `find_shared` compares."""
        return self._columns[kind] if kind == "copy" else self.index.column(kind)

    def manifest_lines(self, numbers: np.ndarray) -> Iterator[str]:
        """These sorted rows as a manifest's lines. Each names its language, or `evaluate` would detect it."""
        lacks_language = self.index.column("lacks_language")
        ending = f', "source_lang": {to_json(self.language)}}}'
        for start, stop in self.index.spans():
            first, last = np.searchsorted(numbers, np.array([start, stop], numbers.dtype))
            lines = self.index.portable_lines(start, stop) if last > first else []
            for number in numbers[first:last].tolist():
                line = lines[number - start]
                if self.language is None or not lacks_language[number]:
                    yield line
                elif '"supervisions"' in line or '_lang"' in line:
                    yield portable_line(self[number])
                else:  # The common case, a hundred times as fast.
                    yield line[:-1] + ending


def require_few_skipped(setting: str, skipped: Collection[Problem], num_read: int) -> None:
    if len(skipped) > _MAX_UNUSABLE_FRACTION * num_read:
        first = next(iter(skipped))
        may_be_labelled = setting == "data.train" and first.reason == NO_TRANSCRIPT
        hint = " Or set teacher.pretrained=MODEL, and that model writes the text." * may_be_labelled
        raise InputError(
            f"{len(skipped):,} of the {counted(num_read, 'row')} in {setting} cannot be used, which is over "
            f"{_MAX_UNUSABLE_FRACTION:.0%}. Mend or remove them. The first is {first}{hint}"
        )


def _require_time_tokens(model: Model, seconds: float) -> None:
    with suppress(InputError):
        if model.prompt.time_token(seconds) < model.network.decoder.config.vocab_size:
            return
    raise InputError(f"This model has no time tokens up to {seconds:g} s. Remove pipeline: timestamped.")


def _lacks_language(row: Row, prompt: PromptFormat) -> bool:
    with suppress(InputError):  # `screen` reports an unknown language.
        return row.cut is not None and prompt.given_language(slots_of(row.cut)) is None
    return False


@dataclass(frozen=True)
class _DefaultLanguage:
    """Gives `language` to a row that names none. It goes to loader workers, so it holds no network."""

    prompt: PromptFormat
    language: str | None
    is_detected: bool

    def __call__(self, row: Row) -> Row:
        if self.language is None or not _lacks_language(row, self.prompt):
            return row
        row = with_slots(row, {"source_lang": self.language})
        return replace(row, cut=with_fields(row.cut, **{DETECTED_FIELD: True})) if self.is_detected else row


def _sampled_starts(index: RowIndex, lacking: np.ndarray, model: Model) -> Iterator[np.ndarray]:
    """The first window of some of the rows `lacking`."""
    for place in random.Random(0).sample(range(len(lacking)), min(len(lacking), _NUM_CLIPS_TRIED)):
        row = index[int(lacking[place])]
        if _lacks_language(row, model.prompt) and not is_tokenized(row.cut):
            with suppress(InputError):  # Reported when the row is used.
                yield load_audio(row.cut)[: model.network.encoder.max_samples].copy()


def main_language(
    index: RowIndex,
    model: Model,
    detect_languages: LanguageDetector,
    clips: Iterable[np.ndarray] | None = None,
) -> str | None:
    """The language of the rows that name none: the model's own, or what most of a sample of them speak.

    The sample is the first of `clips`, or else the starts of some rows.
    """
    if model.prompt.language_probe is None:
        return None
    lacking = np.flatnonzero(index.column("lacks_language"))
    rows = counted(len(lacking), "row")
    if len(lacking) and (saved := model.prompt.default_language):
        notice(
            f"{index.setting}: the model was saved with the language {saved}, which is used for the "
            f"{rows} with no language. Set data.language if that is wrong."
        )
        return saved
    clips = _sampled_starts(index, lacking, model) if clips is None else clips
    if not (audio := list(itertools.islice(clips, _NUM_CLIPS_DETECTED))):
        return None
    votes = Counter(detect_languages(audio)).most_common()
    language, count = votes[0]
    if count < _MIN_AGREEMENT * len(audio):
        tally = ", ".join(f"{code} in {count}" for code, count in votes)
        raise InputError(
            f"{index.setting} has {rows} with no language, and the model is unsure (it heard {tally}). "
            'Set data.language, or give each row a "lang" field.'
        )
    notice(
        f"{index.setting}: {language} was detected in {count} of {counted(len(audio), 'clip')}, and is "
        f"used for the {rows} with no language. Set data.language if that is wrong."
    )
    return language


def warn_of_overlap(
    train: Corpus, train_rows: np.ndarray, scored: Corpus, scored_rows: np.ndarray, setting: str
) -> None:
    """Says what the scored rows share with the training rows. `scored` is `train` if rows were held out."""

    def trained_on(kind: str) -> np.ndarray:
        # A window hides its clips and sentences, so look at the rows that it was made from.
        if kind != "copy" and scored is not train and len(train.original) != len(train.index):
            return train.original.column(kind)
        return train.overlap_column(kind)[train_rows]

    firsts = find_shared(lambda kind: scored.overlap_column(kind)[scored_rows], trained_on)
    shared = {kind: first >= 0 for kind, first in firsts.items()}
    shared = {"audio": shared.pop("clip") | shared.pop("copy")} | shared
    found = [
        f"{is_shared.sum():,} their {kind} (first {scored[int(scored_rows[is_shared.argmax()])].where})"
        for kind, is_shared in shared.items()
        if is_shared.any()
    ]
    if found and is_first_process():
        noun = "test" if setting == "data.test" else "validation"
        warn(
            f"some of the {counted(len(scored_rows), f'{noun} row')} are like training rows, which flatters "
            f"the model. They share: {'; '.join(found)}. For figures that hold for new speech, give a "
            f"{setting} of other recordings and speakers."
        )


def warn_of_validating_on(scored: Mapping[str, AudioIndex], val: Corpus) -> None:
    """Says which validation rows are in `scored`: the audio of data.test and the general speech."""
    for setting, audio in scored.items() if is_first_process() else ():
        rows = (val[number] for number in val.usable.tolist())
        if shared := [row.where for row in rows if audio.find(row.cut)]:
            warn(
                f"{setting} has the audio of {counted(len(shared), 'validation row')}, first {shared[0]}. "
                f"The model is chosen on those, which flatters it. Give a {setting} of other recordings."
            )
