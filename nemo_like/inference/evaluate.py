"""Scores a model, or the results that one saved, against the references of some rows."""

import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nemo_like.data.cuts import DETECTED_FIELD, Row, slots_of, text_of, text_origin
from nemo_like.data.screening import require_reference
from nemo_like.errors import InputError, Problem
from nemo_like.inference.bulk import ALONE, Ranks, RowResult, transcribe_rows
from nemo_like.inference.inputs import Clip, clip_of, speaker_of
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.results import SCORED_AS, Transcript
from nemo_like.inference.results_file import (
    ResultsFile,
    SavedResult,
    audio_digest,
    described_cut,
    is_known_match,
    stated_duration,
    translation_target,
)
from nemo_like.logging import counted, notice, warn
from nemo_like.model import Model
from nemo_like.text.intervals import pooled_rate
from nemo_like.text.languages import language_code
from nemo_like.text.metrics import (
    ScoredUtterance,
    Utterance,
    pooled_scores,
    score_utterance,
)
from nemo_like.text.prompt import TIME_TOKEN, Slots, asks_translation

FORMAT_VERSION = 1
# In percent of the words. Mending a data set does not change this much of its text.
_UNRELATED_TEXTS = 50


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on some rows, with each row's result, and by its place each one that was scored."""

    scores: dict[str, Any]
    results: list[RowResult]
    scored: dict[int, ScoredUtterance]

    @property
    def utterances(self) -> list[Utterance]:
        return [one.utterance for one in self.scored.values()]

    @property
    def problems(self) -> list[Problem]:
        return [result.outcome for result in self.results if isinstance(result.outcome, Problem)]

    def result_rows(self) -> Iterator[dict[str, Any]]:
        """What `--output` writes: enough to score each row again, with neither the model nor the data."""
        for index, result in enumerate(self.results):
            row, fields = result.row, result.to_dict()
            if (one := self.scored.get(index)) is None:
                yield fields
                continue
            text, seconds = text_of(described_cut(row)), stated_duration(row)
            known = {"text": text, "duration": seconds or None, "speaker": one.utterance.speaker}
            fields |= {name: v for name, v in known.items() if v is not None and fields.get(name) is None}
            noted = {"normalizer": self.scores["normalizer"], "language": one.utterance.language}
            noted["is_translation"] = one.utterance.is_translation
            if row.cut is not None:
                noted |= {"audio": audio_digest(row), "offset": round(row.cut.start, 3)}
            elif isinstance(earlier := row.fields.get(SCORED_AS), dict):
                noted = earlier | noted
            yield fields | {
                "errors": one.num_errors,
                **one.edits,
                "num_words": one.num_words,
                SCORED_AS: noted,
            }


def evaluate_rows(
    model: Model,
    rows: Sequence[Row],
    options: DecodeOptions,
    *,
    normalizer: str = "auto",
    overrides: Slots | None = None,
    stage: str = "Evaluating",
    ranks: Ranks = ALONE,
) -> Evaluation:
    """A row that fails is counted in `num_failed`, and left out of the rates."""
    rows = [dataclasses.replace(row, problem=row.problem or _why_no_reference(row)) for row in rows]
    started = time.perf_counter()
    results = transcribe_rows(model, rows, options, overrides=overrides, stage=stage, ranks=ranks)
    elapsed = time.perf_counter() - started
    results = [*map(failed_if_partial, results)]
    utterances = {
        index: utterance_of(result, model=model, overrides=overrides)
        for index, result in enumerate(results)
        if isinstance(result.outcome, Transcript)
    }
    return _evaluation(results, utterances, normalizer, elapsed)


def _evaluation(
    results: list[RowResult], utterances: Mapping[int, Utterance], normalizer: str, elapsed: float | None
) -> Evaluation:
    scored = {index: score_utterance(utterance, normalizer) for index, utterance in utterances.items()}
    cuts = [described_cut(results[index].row) for index in scored]
    seconds = sum(cut.duration for cut in cuts)
    scores = {
        "format_version": FORMAT_VERSION,
        **pooled_scores(list(scored.values()), normalizer),
        "num_failed": len(results) - len(scored),
        "num_truncated": sum(getattr(result.outcome, "truncated", False) for result in results),
        "num_teacher_labels": sum(text_origin(cut) in ("label", "dropped") for cut in cuts),
        "audio_seconds": round(seconds, 2),
        "rtfx": None if elapsed is None else round(seconds / elapsed, 2),
    }
    return Evaluation(scores, results, scored)


def _why_no_reference(row: Row) -> str | None:
    try:
        require_reference(described_cut(row))
    except InputError as error:
        return str(error)
    return None


def failed_if_partial(result: RowResult) -> RowResult:
    """The reference has words that a cut-off file lacks, so a row that could not be trained on fails."""
    if result.clip is not None and isinstance(result.outcome, Transcript) and result.outcome.warning:
        try:
            result.clip.load()
        except InputError as error:
            warn(f"{result.row.where} is not scored.")
            return dataclasses.replace(result, outcome=Problem(result.row.where, str(error)))
    return result


def utterance_of(
    result: RowResult,
    *,
    model: Model | None = None,
    saved: SavedResult | None = None,
    reference: str | None = None,
    overrides: Slots | None = None,
) -> Utterance:
    """What is scored of a row that `model` transcribed, or that has a `saved` result.

    `reference` stands in for the row's own text.
    """
    row, transcript, cut = result.row, result.outcome, described_cut(result.row)
    assert isinstance(transcript, Transcript)
    text = (text_of(cut) or "") if reference is None else reference
    slots = slots_of(cut, overrides)
    # --language steers the model. A row that names its own still has its text in that one.
    own_slots = slots_of(cut, {**(overrides or {}), "source_lang": None})
    language = reference_language(own_slots) or reference_language(slots)
    if model is not None and result.clip is not None:
        return dataclasses.replace(as_utterance(model, result.clip, text, transcript), language=language)
    target = translation_target(slots)
    is_translation = target not in (None, language_code(transcript.language))
    noted = {} if saved is None else saved.scored_as
    if noted.get("is_translation") or language is None:  # A flag may have said so.
        language, is_translation = language_code(noted.get("language")), bool(noted.get("is_translation"))
    plain = " ".join(TIME_TOKEN.sub(" ", text).split()) if TIME_TOKEN.search(text) else text
    return Utterance(row.where, plain, transcript.text, language, is_translation, speaker_of(cut))


def as_utterance(model: Model, clip: Clip, reference: str, transcript: Transcript) -> Utterance:
    """A reference and its transcript, as the scorer takes them."""
    slots = model.prompt.resolve({**clip.slots, "source_lang": transcript.language})
    plain = model.prompt.plain_text(reference, slots)
    is_translation = slots["target_lang"] != transcript.language
    language = reference_language(clip.slots)
    return Utterance(clip.where, plain, transcript.text, language, is_translation, clip.speaker)


def reference_language(slots: Slots) -> str | None:
    """The language of a row's text, if the data gives it. What a model detected or assumes does not count."""
    spoken = None if slots.get(DETECTED_FIELD) else slots.get("source_lang")
    language = slots.get("target_lang") or ("en" if asks_translation(slots.get("task")) else spoken)
    return language and str(language)


# Saved results


def evaluate_saved(
    file: ResultsFile, rows: Sequence[Row], *, normalizer: str, overrides: Slots, are_its_own: bool
) -> Evaluation:
    """Scores the file's predictions against the texts of `rows`. A row that has none counts as failed."""
    if are_its_own and all(text_of(described_cut(row)) is None for row in rows):
        raise InputError(f"{file.path} has no text to score its predictions against. Give DATA that has it.")
    found: Sequence[SavedResult | None] = file.results if are_its_own else file.pair(rows)
    matches = [(row, saved) for row, saved in zip(rows, found, strict=True) if saved is not None]
    mismatches = {} if are_its_own else _check_matches(file, rows, matches)
    results, utterances = [], {}
    for index, (row, saved) in enumerate(zip(rows, found, strict=True)):
        if saved is None:
            results.append(RowResult(row, None, Problem(row.where, f"{file.path} has no result for it.")))
            continue
        result = saved_result(row, saved)
        try:
            if isinstance(result.outcome, Transcript):
                require_reference(described_cut(row))
                utterances[index] = utterance_of(result, saved=saved, overrides=overrides)
        except InputError as error:
            result = dataclasses.replace(result, outcome=Problem(row.where, str(error)))
        if isinstance(result.outcome, Problem):
            warn(str(result.outcome))
        elif result.outcome.warning:
            warn(f"{row.where}: {result.outcome.warning}")
        results.append(result)
    used = {str(saved.scored_as.get("normalizer", normalizer)) for _, saved in matches}
    if others := sorted(used - {normalizer}):
        warn(f"{file.path} was scored with the normaliser {others[0]}, and is scored here with {normalizer}.")
    evaluation = _evaluation(results, utterances, normalizer, None)
    num_failed = evaluation.scores["num_failed"] + file.num_unreadable * are_its_own
    return dataclasses.replace(evaluation, scores=evaluation.scores | mismatches | {"num_failed": num_failed})


def saved_result(row: Row, saved: SavedResult) -> RowResult:
    """The row with the outcome that was saved for it. Its audio need not be there any more."""
    if row.problem is not None and row.problem_kind != "missing_audio":
        return RowResult(row, None, Problem(row.where, row.problem))
    if isinstance(saved.outcome, Problem):
        return RowResult(row, None, Problem(row.where, saved.outcome.reason))
    clip = None if row.cut is None else clip_of(row, DecodeOptions(), None)
    return failed_if_partial(RowResult(row, clip, saved.outcome))


def why_other_data(matches: Sequence[tuple[Row, SavedResult]]) -> str | None:
    """What shows that a file's results are for other data, if anything does. `matches` are all its pairs."""
    if not matches:
        return "no row has the audio of any"
    by_name = itertools.filterfalse(lambda match: is_known_match(*match), matches)
    texts = filter(None, itertools.starmap(_both_references, by_name))
    edits = [score_utterance(Utterance("", ours, theirs), "basic").counts("wer") for ours, theirs in texts]
    return "its rows have the same names, but other texts" if pooled_rate(edits) > _UNRELATED_TEXTS else None


def _check_matches(
    file: ResultsFile, rows: Sequence[Row], matches: Sequence[tuple[Row, SavedResult]]
) -> dict[str, int]:
    """Refuses results for other data. Otherwise it warns of what does not fit, and counts that."""
    if sign := why_other_data(matches):
        raise InputError(
            f"{file.path} holds results for other data: {sign}. Compare {file.results[0].row.where} with "
            f"{rows[0].where}. Give the data that the results were made from, or evaluate the model again."
        )
    if not all(itertools.starmap(is_known_match, matches)):
        notice(
            f"The results in {file.path} are paired with the rows by name: their audio cannot be compared."
        )
    if lacking := len(rows) - len(matches):
        paired = {id(row) for row, _ in matches}
        first = next(row.where for row in rows if id(row) not in paired)
        warn(f"{file.path} has no result for {counted(lacking, 'row')}, such as {first}.")
    used = {saved for _, saved in matches}
    if unused := [saved.row.where for saved in file.results if saved not in used]:
        warn(f"{file.path} has {counted(len(unused), 'result')} for none of the rows, such as {unused[0]}.")
    if changed := [row.where for row, saved in matches if len(set(_both_references(row, saved))) > 1]:
        warn(
            f"{file.path} has another reference for {counted(len(changed), 'row')}. "
            f"The one that is scored against is the row's, as in {changed[0]}."
        )
    return {"num_missing": lacking, "num_unused": len(unused), "num_other_references": len(changed)}


def _both_references(row: Row, saved: SavedResult) -> tuple[str, ...]:
    """The text that a result was saved with, and its row's. Neither, unless both have one."""
    old, new = (text_of(described_cut(one)) for one in (saved.row, row))
    return () if old is None or new is None else (old, new)
