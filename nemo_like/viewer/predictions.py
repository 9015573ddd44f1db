"""Where predictions come from: a model that is run as rows are shown, or a file that `evaluate` wrote."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from nemo_like.api import SpeechModel
from nemo_like.data.sources.json_rows import json_rows
from nemo_like.errors import InputError, Problem
from nemo_like.inference.bulk import transcribe_rows
from nemo_like.inference.options import DecodeOptions
from nemo_like.logging import counted, warn
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.entries import Entry, digest_of, light_fields

_MAX_REMEMBERED = 200_000
_RESULT_FIELDS = {"pred_text", "language", "truncated", "looped", "warning", "error", "segments"}


@dataclass(frozen=True, slots=True)
class Prediction:
    text: str = ""
    # The language spoken.
    language: str | None = None
    truncated: bool = False
    problem: str | None = None


class Predictor(Protocol):
    name: str

    def known(self, corpus: Corpus, entry: Entry) -> Prediction | None:
        """None until `prepare` has been given the entry."""

    def prepare(self, corpus: Corpus, entries: Sequence[Entry]) -> None: ...

    def as_scored(self, entry: Entry, reference: str, prediction: Prediction) -> str:
        """The reference as `evaluate` scores it."""


class ModelPredictor:
    def __init__(self, name: str, model: SpeechModel, options: DecodeOptions) -> None:
        self.name, self.model, self.options = name, model, options
        self._known: dict[tuple[str, int, str], Prediction] = {}
        self._lock = threading.Lock()

    def known(self, corpus: Corpus, entry: Entry) -> Prediction | None:
        if entry.problem is not None:
            return Prediction(problem=entry.problem)
        return self._known.get((corpus.label, entry.number, entry.digest))

    def prepare(self, corpus: Corpus, entries: Sequence[Entry]) -> None:
        with self._lock:
            if not (new := [entry for entry in entries if self.known(corpus, entry) is None]):
                return
            results = transcribe_rows(
                self.model, [corpus.row(entry) for entry in new], self.options, stage=""
            )
            if len(self._known) > _MAX_REMEMBERED:
                self._known = dict(list(self._known.items())[_MAX_REMEMBERED // 2 :])
            for entry, result in zip(new, results, strict=True):
                outcome = result.outcome
                self._known[corpus.label, entry.number, entry.digest] = (
                    Prediction(problem=outcome.reason)
                    if isinstance(outcome, Problem)
                    else Prediction(outcome.text, outcome.language, outcome.truncated)
                )

    def as_scored(self, entry: Entry, reference: str, prediction: Prediction) -> str:
        slots = self.model.prompt.resolve(entry.slots | {"source_lang": prediction.language})
        return self.model.prompt.plain_text(reference, slots)


def _keys(fields: Mapping[str, Any], paths: Sequence[str]) -> Iterator[str]:
    """Ways to tell that a result is a row's, surest first. The later ones outlast a mended manifest."""
    yield digest_of(
        {name: value for name, value in light_fields(fields).items() if name not in _RESULT_FIELDS}
    )
    stretch = [str(fields.get(name) or "") for name in ("offset", "start", "duration", "target_lang", "task")]
    for path in paths:
        yield digest_of([os.path.abspath(path), stretch])  # noqa: PTH100
    if name := Path(str(fields.get("audio_filepath") or fields.get("id") or "")).name:
        yield digest_of([name, stretch, fields.get("text")])
        if fields.get("duration"):
            yield digest_of([fields.get("audio_filepath") or name, stretch, "as written"])


class ResultsFile:
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        # None stands for a key that results with different texts share.
        self._by_key: dict[str, Prediction | None] = {}
        num_unusable = 0
        for row in json_rows(path):
            fields, written = row.fields, row.fields.get("audio_filepath")
            if isinstance(fields.get("pred_text"), str):
                language = str(fields["language"]) if fields.get("language") else None
                prediction = Prediction(fields["pred_text"], language, bool(fields.get("truncated")))
            elif "error" in fields:
                prediction = Prediction(problem=str(fields["error"]))
            else:
                num_unusable += 1
                continue
            paths = [written, str(path.parent / written)] if isinstance(written, str) else []
            for rank, key in enumerate(_keys(fields, paths)):
                if self._by_key.setdefault(key, prediction) != prediction and rank:
                    self._by_key[key] = None
        if not self._by_key:
            raise InputError(
                f"{path} has no row with pred_text. Give a file written by `nemo-like evaluate --output`."
            )
        if num_unusable:
            warn(f"{path}: passed over {counted(num_unusable, 'row')} with no readable pred_text.")

    def known(self, corpus: Corpus, entry: Entry) -> Prediction:
        keys = _keys(entry.fields, [entry.audio_path] if entry.audio_path else [])
        found = next(filter(None, map(self._by_key.get, keys)), None)
        return found or Prediction(problem="The file has no result for this row.")

    def prepare(self, corpus: Corpus, entries: Sequence[Entry]) -> None:
        pass

    def as_scored(self, entry: Entry, reference: str, prediction: Prediction) -> str:
        return reference
