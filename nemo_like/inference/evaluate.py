"""Transcribes rows that have references, and scores the transcripts against them."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_like.data.cuts import DETECTED_FIELD, Row, slots_of
from nemo_like.data.screening import require_reference
from nemo_like.errors import InputError, Problem
from nemo_like.inference.bulk import ALONE, Ranks, RowResult, transcribe_rows
from nemo_like.inference.inputs import Clip
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.results import Transcript
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.text.metrics import Utterance, score
from nemo_like.text.prompt import Slots, asks_translation

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on some rows, with each row's result and the pairs of texts that were scored."""

    scores: dict[str, Any]
    results: list[RowResult]
    utterances: list[Utterance]

    @property
    def problems(self) -> list[Problem]:
        return [result.outcome for result in self.results if isinstance(result.outcome, Problem)]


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
    rows, references = list(rows), {}
    for index, row in enumerate(rows):
        try:
            if row.cut is not None:
                references[index] = require_reference(row.cut)
        except InputError as error:
            rows[index] = dataclasses.replace(row, problem=str(error))

    started = time.perf_counter()
    results = transcribe_rows(model, rows, options, overrides=overrides, stage=stage, ranks=ranks)
    elapsed = time.perf_counter() - started
    results = [*map(_failed_if_partial, results)]

    utterances, seconds, num_truncated = [], 0.0, 0
    for index, result in enumerate(results):
        if result.clip is not None and isinstance(result.outcome, Transcript):
            utterance = as_utterance(model, result.clip, references[index], result.outcome)
            # --language steers the model. A row that names its own still has its text in that one.
            steering = {**(overrides or {}), "source_lang": None}
            language = reference_language(slots_of(result.row.cut, steering)) or utterance.language
            utterances.append(dataclasses.replace(utterance, language=language))
            seconds += result.clip.duration
            num_truncated += result.outcome.truncated
    scores = {
        "format_version": FORMAT_VERSION,
        **score(utterances, normalizer),
        "num_failed": len(rows) - len(utterances),
        "num_truncated": num_truncated,
        "audio_seconds": round(seconds, 2),
        "rtfx": round(seconds / elapsed, 2),
    }
    return Evaluation(scores, results, utterances)


def _failed_if_partial(result: RowResult) -> RowResult:
    """The reference has words that a cut-off file lacks, so a row that could not be trained on fails."""
    if result.clip is not None and isinstance(result.outcome, Transcript) and result.outcome.warning:
        try:
            result.clip.load()
        except InputError as error:
            warn(f"{result.row.where} is not scored.")
            return dataclasses.replace(result, outcome=Problem(result.row.where, str(error)))
    return result


def as_utterance(model: Model, clip: Clip, reference: str, transcript: Transcript) -> Utterance:
    """A reference and its transcript, as the scorer takes them."""
    slots = model.prompt.resolve({**clip.slots, "source_lang": transcript.language})
    plain = model.prompt.plain_text(reference, slots)
    is_translation = slots["target_lang"] != transcript.language
    return Utterance(clip.where, plain, transcript.text, reference_language(clip.slots), is_translation)


def reference_language(slots: Slots) -> str | None:
    """The language of a row's text, if the data gives it. What a model detected or assumes does not count."""
    spoken = None if slots.get(DETECTED_FIELD) else slots.get("source_lang")
    language = slots.get("target_lang") or ("en" if asks_translation(slots.get("task")) else spoken)
    return language and str(language)
