"""Gets predictions, from a model or from a file that `evaluate` wrote, and scores them as `evaluate` does."""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from nemo_like.api import SpeechModel, load
from nemo_like.data.sources import Source
from nemo_like.data.sources.manifest import MANIFEST_SUFFIXES, json_rows, looks_like_json
from nemo_like.data.sources.reading import all_records
from nemo_like.errors import InputError, Problem
from nemo_like.files import PathLike
from nemo_like.inference.bulk import transcribe_rows
from nemo_like.inference.evaluate import reference_language
from nemo_like.inference.options import DecodeOptions
from nemo_like.logging import counted, warn
from nemo_like.text.alignment import AlignedSpan, align_words
from nemo_like.text.metrics import Utterance, words_of
from nemo_like.text.words import join_words
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.reading import RowEntry, digest_of, fields_without_audio

_MAX_REMEMBERED = 200_000
_RESULT_FIELDS = {"pred_text", "language", "truncated", "looped", "warning", "error", "segments"}
# The reference's words, and what was written in their place.
Confusion = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Prediction:
    """The text that a model gave for one row, or the problem that kept it from giving one."""

    text: str = ""
    # The language spoken.
    language: str | None = None
    truncated: bool = False
    problem: str | None = None


class Predictor(Protocol):
    """Something that has a prediction for each row. The page compares up to two."""

    name: str

    def known(self, dataset: EditableDataset, entry: RowEntry) -> Prediction | None:
        """None until `prepare` has been given the entry."""

    def prepare(self, dataset: EditableDataset, entries: Sequence[RowEntry]) -> None: ...

    def as_scored(self, entry: RowEntry, reference: str, prediction: Prediction) -> str:
        """The reference as `evaluate` scores it."""


class ModelPredictor:
    """Transcribes rows with a model as they are shown, and remembers the results."""

    def __init__(self, name: str, model: SpeechModel, options: DecodeOptions) -> None:
        self.name, self.model, self.options = name, model, options
        self._known: dict[tuple[str, int, str], Prediction] = {}
        self._lock = threading.Lock()

    def known(self, dataset: EditableDataset, entry: RowEntry) -> Prediction | None:
        if entry.problem is not None:
            return Prediction(problem=entry.problem)
        return self._known.get((dataset.label, entry.number, entry.digest))

    def prepare(self, dataset: EditableDataset, entries: Sequence[RowEntry]) -> None:
        with self._lock:
            if not (new := [entry for entry in entries if self.known(dataset, entry) is None]):
                return
            results = transcribe_rows(
                self.model, [dataset.row(entry) for entry in new], self.options, stage=""
            )
            if len(self._known) > _MAX_REMEMBERED:
                self._known = dict(list(self._known.items())[_MAX_REMEMBERED // 2 :])
            for entry, result in zip(new, results, strict=True):
                outcome = result.outcome
                self._known[dataset.label, entry.number, entry.digest] = (
                    Prediction(problem=outcome.reason)
                    if isinstance(outcome, Problem)
                    else Prediction(outcome.text, outcome.language, outcome.truncated)
                )

    def as_scored(self, entry: RowEntry, reference: str, prediction: Prediction) -> str:
        slots = self.model.prompt.resolve(entry.slots | {"source_lang": prediction.language})
        return self.model.prompt.plain_text(reference, slots)


class ResultsFile:
    """Looks predictions up in a results file, by each row's fields and not by its place."""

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

    def known(self, dataset: EditableDataset, entry: RowEntry) -> Prediction:
        keys = _keys(entry.fields, [entry.audio_path] if entry.audio_path else [])
        found = next(filter(None, map(self._by_key.get, keys)), None)
        return found or Prediction(problem="The file has no result for this row.")

    def prepare(self, dataset: EditableDataset, entries: Sequence[RowEntry]) -> None:
        pass

    def as_scored(self, entry: RowEntry, reference: str, prediction: Prediction) -> str:
        return reference


def _keys(fields: Mapping[str, Any], paths: Sequence[str]) -> Iterator[str]:
    """Ways to tell that a result is a row's, surest first. The later ones outlast a mended manifest."""
    yield digest_of(
        {name: value for name, value in fields_without_audio(fields).items() if name not in _RESULT_FIELDS}
    )
    stretch = [str(fields.get(name) or "") for name in ("offset", "start", "duration", "target_lang", "task")]
    for path in paths:
        yield digest_of([os.path.abspath(path), stretch])  # noqa: PTH100
    if name := Path(str(fields.get("audio_filepath") or fields.get("id") or "")).name:
        yield digest_of([name, stretch, fields.get("text")])
        if fields.get("duration"):
            yield digest_of([fields.get("audio_filepath") or name, stretch, "as written"])


def open_predictors(
    given: Sequence[SpeechModel | PathLike], options: DecodeOptions, device: str | None
) -> list[Predictor]:
    """One for each model, model's name or results file."""
    if len(given) > 2:
        raise InputError(f"The viewer compares two models or results files, and {len(given)} are given.")
    predictors: list[Predictor] = []
    for item in given:
        if isinstance(item, SpeechModel):
            name = f"model {len(predictors) + 1}" if len(given) > 1 else "model"
            predictors.append(ModelPredictor(name, item if device is None else item.to(device), options))
            continue
        path = Path(item).expanduser()
        name = "/".join(path.parts[-2:]) or str(item)
        if _is_results_file(path):
            predictors.append(ResultsFile(name, path))
        else:
            predictors.append(ModelPredictor(name, load(item, device=device or "auto"), options))
    return predictors


def results_among(sources: Sequence[Source]) -> list[Path]:
    """The path of the one source, if it is itself a results file."""
    path = sources[0].path
    if len(sources) > 1 or not path.is_file() or not _is_results_file(path):
        return []
    first = itertools.islice(all_records(sources[0]), 20)
    return [path] if any(isinstance(record.fields.get("pred_text"), str) for record in first) else []


def _is_results_file(path: Path) -> bool:
    return path.suffix.lower() in MANIFEST_SUFFIXES or (path.is_file() and looks_like_json(path))


# Scoring


@dataclass(frozen=True)
class ScoredPrediction:
    """A prediction with its word alignment against the row's text."""

    prediction: Prediction
    # Right and wrong runs in turn. None if there is no reference, or no prediction.
    runs: tuple[AlignedSpan, ...] | None = None
    num_errors: int = 0
    num_words: int = 0

    @property
    def confusions(self) -> Counter[Confusion]:
        wrong = (run for run in self.runs or () if not run.is_correct)
        return Counter((join_words(run.reference), join_words(run.prediction)) for run in wrong)

    @property
    def missed(self) -> set[int]:
        """The places of the reference's words that it did not get."""
        words = (run.is_correct for run in self.runs or () for _ in run.reference)
        return {place for place, is_correct in enumerate(words) if not is_correct}

    @property
    def reference(self) -> list[str]:
        return [word for run in self.runs or () for word in run.reference]


@dataclass(frozen=True)
class RowScorer:
    """Scores every predictor on a row, against the row's corrected text."""

    predictors: Sequence[Predictor] = ()
    normalizer: str = "auto"

    @property
    def models(self) -> list[ModelPredictor]:
        return [predictor for predictor in self.predictors if isinstance(predictor, ModelPredictor)]

    def prepare(self, dataset: EditableDataset, entries: Sequence[RowEntry]) -> None:
        """Has the models transcribe those of the rows that they have not yet."""
        for predictor in self.predictors:
            predictor.prepare(dataset, entries)

    def is_prepared(self, dataset: EditableDataset, entry: RowEntry) -> bool:
        return all(predictor.known(dataset, entry) is not None for predictor in self.predictors)

    def scores(self, dataset: EditableDataset, entry: RowEntry) -> list[ScoredPrediction | None]:
        """One for each predictor. None for a model that has not yet transcribed the row."""
        text = dataset.text_of(entry)
        try:
            language = reference_language(entry.slots)
        except InputError:  # Its task is unknown, and a results file may still have a text for it.
            language = entry.language
        scores: list[ScoredPrediction | None] = []
        for predictor in self.predictors:
            prediction = predictor.known(dataset, entry)
            if prediction is None or prediction.problem is not None or text is None:
                scores.append(None if prediction is None else ScoredPrediction(prediction))
            else:
                reference = predictor.as_scored(entry, entry.joined(text), prediction)
                scores.append(_score(reference, prediction, language, self.normalizer))
        return scores

    def comparable_scores(self, dataset: EditableDataset, entry: RowEntry) -> list[ScoredPrediction] | None:
        """None unless every predictor can be scored on the row, so that their figures can be compared."""
        scores = [one for one in self.scores(dataset, entry) if one is not None and one.runs is not None]
        return scores if len(scores) == len(self.predictors) else None


@lru_cache(maxsize=2_048)
def _score(reference: str, prediction: Prediction, language: str | None, normalizer: str) -> ScoredPrediction:
    words, written = words_of(Utterance("", reference, prediction.text, language), normalizer)
    spans = align_words(words, written)
    num_errors = sum(len(part.reference or part.prediction) for part in spans if not part.is_correct)
    runs = []
    # One misheard word often comes out as several, and that is one confusion.
    for _, group in itertools.groupby(spans, key=lambda span: span.is_correct):
        parts = list(group)
        runs.append(
            AlignedSpan([w for p in parts for w in p.reference], [w for p in parts for w in p.prediction])
        )
    return ScoredPrediction(prediction, tuple(runs), num_errors, len(words))
