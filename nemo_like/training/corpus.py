"""Reads one of data.train, data.val and data.test, and keeps count of the rows that cannot be used."""

import dataclasses
import hashlib
import os
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from lhotse import CutSet
from lhotse.cut import Cut

from nemo_like.data.cuts import audio_sources, is_tokenized, slots_of, with_fields
from nemo_like.data.loading import load_audio
from nemo_like.data.rows import Row
from nemo_like.data.screening import screen
from nemo_like.data.sources import Data, read_rows
from nemo_like.errors import InputError, Problem
from nemo_like.inference.transcriber import detect_languages
from nemo_like.model import Model
from nemo_like.progress import counted, is_first_process, notice, warn

Source: TypeAlias = Data | Mapping[str, Any] | Row
Sources: TypeAlias = Source | Sequence[Source]

_MAX_UNUSABLE_SHARE = 0.1
_NUM_WARNINGS = 10
_NUM_CLIPS_DETECTED = 12
_MIN_AGREEMENT = 2 / 3


def _read_source(source: Source, setting: str) -> list[Row]:
    if isinstance(source, Row):
        return [source]
    entry: dict[str, Any] = dict(source) if isinstance(source, Mapping) else {"path": source}
    if unknown := sorted(entry.keys() - {"path", "language"}):
        raise InputError(f"{setting} has a source with {unknown[0]}. A source takes only path and language.")
    if not isinstance(entry.get("path"), str | os.PathLike | CutSet):
        raise InputError(f"{setting} has a source with no path: {source}. Give a path, or a list of paths.")
    rows = read_rows(entry["path"], with_text=True)
    if entry.get("language") is None:
        return rows
    return [_in_language(row, entry["language"]) for row in rows]


def read_sources(setting: str, sources: Sources) -> list[Row]:
    listed = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    if not (rows := [row for source in listed for row in _read_source(source, setting)]):
        raise InputError(f"{setting} has no rows. Give a manifest or a folder of audio.")
    return rows


def _in_language(row: Row, language: str) -> Row:
    if row.cut is None:
        return row
    slots = slots_of(row.cut, {"source_lang": language})
    fields = {"source_lang": language, "target_lang": slots["target_lang"] or ""}
    # A saved split must name the language too, or `evaluate` would detect one.
    if "audio_filepath" in row.portable:
        portable = row.portable | fields
    else:
        portable = row.portable if "tracks" in row.portable else _with_custom(row.portable, fields)
    return dataclasses.replace(row, cut=with_fields(row.cut, **fields), portable=portable)


def _with_custom(raw_cut: dict[str, Any], fields: dict[str, str]) -> dict[str, Any]:
    return raw_cut | {"custom": (raw_cut.get("custom") or {}) | fields}


def _file_sizes(cut: Cut) -> list[int]:
    """They tell most re-encoded or cleaned copies apart, without reading the audio."""
    paths = (Path(source.source) for source in audio_sources(cut) if source.type == "file")
    return [path.stat().st_size for path in paths if path.is_file()]


class Corpus:
    def __init__(self, setting: str, sources: Sources, model: Model) -> None:
        self.setting = setting
        self._model = model
        self.rows = read_sources(setting, sources)
        self.num_read = len(self.rows)
        self.skipped: dict[str, Problem] = {}
        self.digest = ""

    def _lacks_language(self, cut: Cut | None) -> bool:
        with suppress(InputError):  # `screen` reports an unknown language.
            return cut is not None and self._model.prompt.resolve(slots_of(cut))["source_lang"] is None
        return False

    def _detect_language(self, cuts: list[Cut]) -> str | None:
        audio = []
        for cut in random.Random(0).sample(cuts, len(cuts)):
            with suppress(InputError):  # Reported when the row is used.
                audio.append(load_audio(cut)[: self._model.network.encoder.max_samples].copy())
            if len(audio) == _NUM_CLIPS_DETECTED:
                break
        if not audio:
            return None
        votes = Counter(detect_languages(self._model, audio)).most_common()
        language, count = votes[0]
        if count < _MIN_AGREEMENT * len(audio):
            heard = ", ".join(f"{code} in {count}" for code, count in votes)
            raise InputError(
                f"{self.setting} has {counted(len(cuts), 'row')} with no language, and the model is unsure "
                f'(it heard {heard}). Set data.language, or give each row a "lang" field.'
            )
        notice(
            f"{self.setting}: {language} was detected in {count} of {counted(len(audio), 'clip')}, and is "
            f"used for the {counted(len(cuts), 'row')} with no language. Set data.language if that is wrong."
        )
        return language

    def fill_language(self, language: str | None) -> str | None:
        """Gives `language`, or else a detected one, to the rows that have none. Returns the one used."""
        lacking = {index: row.cut for index, row in enumerate(self.rows) if self._lacks_language(row.cut)}
        if language is None and self._model.prompt.language_probe is not None:
            language = self._detect_language([cut for cut in lacking.values() if not is_tokenized(cut)])
        if language is not None:
            for index in lacking:
                self.rows[index] = _in_language(self.rows[index], language)
        return language

    def drop_unusable(self, *, for_training: bool) -> None:
        usable, problems, digest = [], [], hashlib.sha256()
        for row in self.rows:
            try:
                if row.cut is None:
                    raise InputError(row.problem)
                tokens = screen(row.cut, self._model, for_training=for_training)
            except InputError as error:
                problems.append(Problem(row.where, str(error)))
                continue
            usable.append(row)
            content = (round(row.cut.duration, 2), _file_sizes(row.cut), tokens.prompted_transcript)
            digest.update(repr(content).encode())
        self.rows, self.digest = usable, digest.hexdigest()
        if is_first_process():
            for problem in problems[:_NUM_WARNINGS]:
                warn(f"skipped {problem}")
        if len(problems) > _NUM_WARNINGS:
            notice(f"{self.setting}: {counted(len(problems) - _NUM_WARNINGS, 'more row')} skipped.")
        self.count_skipped(problems)

    def count_skipped(self, problems: Iterable[Problem]) -> None:
        """A row that fails in every epoch counts once."""
        self.skipped |= {problem.where: problem for problem in problems}
        if len(self.skipped) > _MAX_UNUSABLE_SHARE * self.num_read:
            raise InputError(
                f"{len(self.skipped):,} of the {counted(self.num_read, 'row')} in {self.setting} cannot be "
                f"used, which is over {_MAX_UNUSABLE_SHARE:.0%}. Mend or remove them. "
                f"The first is {next(iter(self.skipped.values()))}"
            )
