"""Gets predictions, from a model or from a results file, and scores them with `evaluate`'s own code."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from cachetools import LRUCache

from nemo_like.api import SpeechModel, load
from nemo_like.data.cuts import Row, with_fields
from nemo_like.data.screening import require_reference
from nemo_like.data.sources import Source
from nemo_like.data.sources.reading import all_records
from nemo_like.errors import InputError, Problem
from nemo_like.files import PathLike, stamp
from nemo_like.inference.bulk import RowResult, transcribe_rows
from nemo_like.inference.evaluate import failed_if_partial, saved_result, utterance_of, why_other_data
from nemo_like.inference.inputs import clip_of
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.results import Transcript
from nemo_like.inference.results_file import (
    ResultsFile,
    SavedResult,
    as_result,
    described_cut,
    is_known_match,
    is_results_file,
    own_fields,
)
from nemo_like.text.alignment import AlignedSpan
from nemo_like.text.metrics import ScoredUtterance, Utterance, score_utterance
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.reading import RowEntry

_MAX_REMEMBERED = 200_000
# So many of a source's first rows tell whether a results file was made from it.
_NUM_SAMPLED = 100
_NO_RESULT = "The file has no result for this row."


@dataclass(frozen=True, slots=True)
class Prediction:
    """The text that a model gave for one row, or the problem that keeps `evaluate` from scoring it."""

    text: str = ""
    # The language spoken.
    language: str | None = None
    truncated: bool = False
    problem: str | None = None
    # What is scored. None if the row has no text.
    utterance: Utterance | None = None
    # The row's text, with any correction, when that was made.
    reference: str | None = None


class Predictor:
    """Something that has a prediction for each row. The page compares up to two."""

    def __init__(self, name: str, language: str | None) -> None:
        """`language` is what --language says is spoken."""
        self.name, self._language = name, language
        self._known: LRUCache[Hashable, Prediction] = LRUCache(_MAX_REMEMBERED)
        self._cache_lock = threading.Lock()

    def known(self, dataset: EditableDataset, entry: RowEntry) -> Prediction | None:
        """None if `prepare` must first be given the entry."""
        raise NotImplementedError

    def prepare(self, dataset: EditableDataset, entries: Sequence[RowEntry]) -> None:
        """Does what is too slow for `known`."""

    def doubt(self, dataset: EditableDataset) -> str | None:
        """Why its predictions may not be for that data set."""
        return None

    def _recalled(self, dataset: EditableDataset, entry: RowEntry) -> Prediction | None:
        with self._cache_lock:
            return self._known.get(self._key(dataset, entry))

    def _key(self, dataset: EditableDataset, entry: RowEntry) -> Hashable:
        return dataset.label, dataset.generation, entry.stamp, entry.number

    def _remember(
        self,
        dataset: EditableDataset,
        entry: RowEntry,
        result: RowResult,
        *,
        model: SpeechModel | None = None,
        saved: SavedResult | None = None,
    ) -> Prediction:
        row, outcome, text = result.row, result.outcome, dataset.text_of(entry)
        if isinstance(outcome, Problem):
            prediction = Prediction(problem=outcome.reason, reference=text)
        else:
            prediction = Prediction(outcome.text, outcome.language or None, outcome.truncated, reference=text)
            correction = None if text is None or text == entry.text else entry.joined(text)
            if self._language and row.cut is not None:
                # The source was opened with that language in place of the row's own, which its text is in.
                row = replace(row, cut=with_fields(row.cut, source_lang=own_fields(row).get("source_lang")))
            if _has_reference(row, correction):
                utterance = utterance_of(
                    replace(result, row=row),
                    model=model,
                    saved=saved,
                    reference=correction,
                    overrides={"source_lang": self._language},
                )
                prediction = replace(prediction, utterance=utterance)
        with self._cache_lock:
            self._known[self._key(dataset, entry)] = prediction
        return prediction


def _has_reference(row: Row, correction: str | None) -> bool:
    try:
        require_reference(described_cut(row))
    except InputError as error:
        return correction is not None and error.kind != "past_end"
    return True


class ModelPredictor(Predictor):
    """Transcribes rows with a model as they are shown, and remembers the results."""

    def __init__(self, name: str, model: SpeechModel, options: DecodeOptions, language: str | None) -> None:
        super().__init__(name, language)
        self.model, self.options = model, options
        self._model_lock = threading.Lock()

    def _key(self, dataset: EditableDataset, entry: RowEntry) -> Hashable:
        """A row that has only moved is not transcribed again. One whose audio was replaced is."""
        path = entry.audio_path
        return dataset.label, entry.hashes.content, entry.duration, path, path and stamp(path)

    def known(self, dataset: EditableDataset, entry: RowEntry) -> Prediction | None:
        if entry.problem is not None:
            return Prediction(problem=entry.problem)
        known = self._recalled(dataset, entry)
        if known is None or known.problem is not None or known.reference == dataset.text_of(entry):
            return known
        row, transcript = dataset.row(entry), Transcript(known.text, known.language or "", known.truncated)
        clip = None if row.cut is None else clip_of(row, self.options, None)
        return self._remember(dataset, entry, RowResult(row, clip, transcript), model=self.model)

    def prepare(self, dataset: EditableDataset, entries: Sequence[RowEntry]) -> None:
        with self._model_lock:
            if new := [entry for entry in entries if self.known(dataset, entry) is None]:
                results = transcribe_rows(self.model, [*map(dataset.row, new)], self.options, stage="")
                for entry, result in zip(new, results, strict=True):
                    self._remember(dataset, entry, failed_if_partial(result), model=self.model)


class SavedPredictor(Predictor):
    """Gives each row the result that `evaluate` would pair it with."""

    def __init__(self, name: str, path: Path, language: str | None) -> None:
        super().__init__(name, language)
        self._path = path
        self._pairings: dict[str, _Pairing] = {}

    @cached_property
    def file(self) -> ResultsFile:
        return ResultsFile(self._path)

    def is_source(self, source: Source) -> bool:
        """Whether the file is itself the data. Each row then has its own result, and `file` is not needed."""
        return source.path.resolve() == self._path.resolve()

    def known(self, dataset: EditableDataset, entry: RowEntry) -> Prediction:
        known = self._recalled(dataset, entry)
        if known is not None and known.reference == dataset.text_of(entry):
            return known
        if self.is_source(dataset.source):
            row = Row(entry.where, entry.fields)
            saved = as_result(row, self._path.absolute().parent)
        else:
            saved = self._pairing(dataset).result_of(row := dataset.row(entry))
        lacking = RowResult(row, None, Problem(row.where, _NO_RESULT))
        return self._remember(dataset, entry, saved_result(row, saved) if saved else lacking, saved=saved)

    def doubt(self, dataset: EditableDataset) -> str | None:
        doubt = None if self.is_source(dataset.source) else self._pairing(dataset).doubt
        return doubt and f"{self.name} {doubt}"

    def _pairing(self, dataset: EditableDataset) -> "_Pairing":
        pairing = self._pairings.get(dataset.label)
        if pairing is None or pairing.generation != dataset.generation:
            pairing = self._pairings[dataset.label] = _Pairing(self.file, dataset)
        return pairing


class _Pairing:
    """Pairs a results file with a data set one row at a time, where `evaluate` has all the rows at once."""

    def __init__(self, file: ResultsFile, dataset: EditableDataset) -> None:
        self._file, self._dataset, self.generation = file, dataset, dataset.generation
        rows: list[Row] = []
        self._is_whole = False
        with suppress(Exception):  # The source's listing says what is wrong with it.
            for _, record in itertools.islice(dataset.records(), _NUM_SAMPLED + 1):
                rows.append(dataset.source.resolve(record))
            self._is_whole = len(rows) <= _NUM_SAMPLED
        matches = [(row, saved) for row, saved in zip(rows, file.pair(rows), strict=True) if saved]
        self._sign, self._has_sampled_match = why_other_data(matches), bool(matches)
        self._has_match = False
        self._is_by_name = not all(itertools.starmap(is_known_match, matches))

    @property
    def doubt(self) -> str | None:
        if self._sign and (self._has_sampled_match or self._is_whole):
            return f"holds results for other data: {self._sign}."
        if self._sign and not self._has_match:
            return "has no result for the first rows, so it may hold results for other data."
        return (
            "is paired with the rows by name: their audio cannot be compared." if self._is_by_name else None
        )

    def result_of(self, row: Row) -> SavedResult | None:
        saved = self._file.find(row)
        if saved is not None and saved.row.audio_path != row.audio_path and saved.stretch.digest is None:
            if self._sign and self._has_sampled_match:
                return None
            self._is_by_name, name = True, saved.stretch.written
            if name and row.fields.get("audio_filepath") != saved.row.fields.get("audio_filepath"):
                # It names only the end of the row's path, which another recording may have too.
                rivals = (
                    Row(row.where, row.fields | {"audio_filepath": path}, audio_path=path)
                    for path in self._absolute_paths.get(Path(name).name, ())
                    if path != row.fields.get("audio_filepath")
                )
                saved = self._file.pair([row, *rivals])[0]
        self._has_match |= saved is not None
        return saved

    @cached_property
    def _absolute_paths(self) -> dict[str, set[str]]:
        """Those in the whole source, by their file names, if a result has that name. It opens no audio."""
        names = {Path(saved.stretch.written or "").name for saved in self._file.results}
        paths = defaultdict(set)
        for _, record in self._dataset.records():
            with suppress(InputError):
                path = Path(written := str(self._dataset.source.fields_of(record).get("audio_filepath")))
                if path.name in names and path.is_absolute():
                    paths[path.name].add(written)
        return paths


def open_predictors(
    given: Sequence[SpeechModel | PathLike],
    options: DecodeOptions,
    device: str | None,
    *,
    language: str | None = None,
    sources: Sequence[Source] = (),
) -> list[Predictor]:
    """One for each model, model's name or results file. With none, one for a source that holds results."""
    if len(given) > 2:
        raise InputError(f"The viewer compares two models or results files, and {len(given)} are given.")
    predictors: list[Predictor] = []
    for item, name in zip(given := given or _results_among(sources), _names(given), strict=True):
        if isinstance(item, SpeechModel):
            predictors.append(ModelPredictor(name, item.to(device) if device else item, options, language))
        elif is_results_file(item):
            predictors.append(saved := SavedPredictor(name, Path(item).expanduser(), language))
            if not (sources and all(map(saved.is_source, sources)) and _results_among(sources)):
                _ = saved.file  # One that cannot be read is refused now.
        else:
            predictors.append(ModelPredictor(name, load(item, device=device or "auto"), options, language))
    return predictors


def _names(given: Sequence[SpeechModel | PathLike]) -> list[str]:
    """The last two parts of each path, or as many as tell the two apart."""
    paths = [Path(item).expanduser() for item in given if not isinstance(item, SpeechModel)]
    length = 2
    if len(paths) == 2 and paths[0].parts[-2:] == paths[1].parts[-2:]:
        paths = [path.absolute() for path in paths]
        lengths = range(2, max(len(path.parts) for path in paths) + 1)
        length = next((n for n in lengths if paths[0].parts[-n:] != paths[1].parts[-n:]), length)
    ends = (Path(*path.parts[-length:]).as_posix() for path in paths)
    return [
        ("model" + f" {number}" * (len(given) > 1)) if isinstance(item, SpeechModel) else next(ends)
        for number, item in enumerate(given, start=1)
    ]


def _results_among(sources: Sequence[Source]) -> list[Path]:
    """The path of the one source, if it is itself a results file."""
    if len(sources) != 1 or not (path := sources[0].path).is_file() or not is_results_file(path):
        return []
    first = itertools.islice(all_records(sources[0]), 20)
    return [path] if any(isinstance(record.fields.get("pred_text"), str) for record in first) else []


# Scoring


@dataclass(frozen=True)
class ScoredPrediction:
    """A prediction, with its `score` unless the row has no text or the prediction has a problem."""

    prediction: Prediction
    score: ScoredUtterance | None = None

    @property
    def runs(self) -> list[AlignedSpan] | None:
        return None if self.score is None else self.score.runs

    @property
    def num_errors(self) -> int:
        return self.score.num_errors if self.score else 0

    @property
    def num_words(self) -> int:
        return self.score.num_words if self.score else 0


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

    def doubts(self, dataset: EditableDataset) -> list[str]:
        return [doubt for predictor in self.predictors if (doubt := predictor.doubt(dataset))]

    def scores(self, dataset: EditableDataset, entry: RowEntry) -> list[ScoredPrediction | None]:
        """One for each predictor. None for a model that has not yet transcribed the row."""
        known = (predictor.known(dataset, entry) for predictor in self.predictors)
        return [None if one is None else self._scored(one) for one in known]

    def _scored(self, prediction: Prediction) -> ScoredPrediction:
        if prediction.utterance is None:
            return ScoredPrediction(prediction)
        return ScoredPrediction(prediction, _score(prediction.utterance, self.normalizer))

    def comparable_scores(self, dataset: EditableDataset, entry: RowEntry) -> list[ScoredUtterance] | None:
        """None unless every predictor can be scored on the row, so that their figures can be compared."""
        scores = [one.score for one in self.scores(dataset, entry) if one and one.score]
        return scores if len(scores) == len(self.predictors) else None


_score = lru_cache(maxsize=2_048)(score_utterance)
