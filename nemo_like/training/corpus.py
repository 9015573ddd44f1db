"""One of data.train, data.val and data.test as a model sees it, with the rows that cannot be used counted."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from nemo_like.data.caching import cached_folder
from nemo_like.data.checks import require_usable
from nemo_like.data.collection import Collection
from nemo_like.data.cuts import is_tokenized, slots_of, with_fields
from nemo_like.data.dataset import Tokens
from nemo_like.data.loading import load_audio
from nemo_like.data.overlap import AudioIndex
from nemo_like.data.rows import Row
from nemo_like.data.screening import screen
from nemo_like.data.sources import with_slots
from nemo_like.data.table import portable_line
from nemo_like.errors import InputError, Problem
from nemo_like.files import to_json
from nemo_like.inference.evaluation import DETECTED_FIELD
from nemo_like.inference.listening import detect_languages
from nemo_like.logging import Progress, counted, is_first_process, notice, warn
from nemo_like.model import Model
from nemo_like.parallel import map_in_order
from nemo_like.text.protocols import PromptFormat
from nemo_like.training.survey import Filters, Piece, Survey, join_pieces, survey_rows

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
                return join_pieces(map_in_order(piece, collection.spans()), len(collection), progress.advance)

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
