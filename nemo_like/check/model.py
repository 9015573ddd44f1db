"""The checks that need a model: whether it can train on a row, and the quality of the row's label."""

import heapq
from array import array
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from lhotse.cut import Cut
from rapidfuzz.distance import Levenshtein

from nemo_like.check.dataset import RowFault
from nemo_like.data.cuts import Row, slots_of, text_of, with_fields
from nemo_like.data.loading import load_audio
from nemo_like.data.screening import audio_name, screen
from nemo_like.errors import InputError, Problem
from nemo_like.inference.evaluate import as_utterance
from nemo_like.inference.inputs import Clip
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.transcribe import transcribe_clips
from nemo_like.model import Model
from nemo_like.text.metrics import Utterance, words_of

_NUM_RANKED = 50
_ROWS_AT_ONCE = 64
# Added to a text's length, so that one wrong word does not outrank a whole wrong sentence.
_SHORT_TEXT_CHARS = 8
# A label is poor if its mismatch is over the first, and this much above the set's median.
_POOR, _ABOVE_USUAL = 0.45, 0.25
_SHOWN_CHARS = 300


def model_faults(model: Model, cut: Cut, windows: list[Cut]) -> Iterator[tuple[str, str]]:
    """The kind and message of each reason not to train on a cut. `windows` are the pieces it is cut into."""
    given = slots_of(cut)
    try:
        slots = model.prompt.resolve(given)
    except InputError as error:
        yield error.kind or "bad_row", str(error)
        return
    if slots["source_lang"] is None and model.prompt.language_probe is None:
        yield "no_language", "it has no language, and this model cannot detect one. Set --language."
    # Any language gives about as many tokens.
    language = slots["source_lang"] or model.prompt.languages[0]
    for window in windows:
        try:
            screen(with_fields(window, source_lang=language), model, for_training=True)
        except InputError as error:
            yield error.kind or "bad_row", str(error)
            return
    text = model.prompt.plain_text(text_of(cut) or "", slots)
    if unknown := sorted(set(model.tokenizer.unknown_characters(text, slots["target_lang"] or language))):
        shown = ", ".join(map(repr, unknown[:8]))
        yield "unknown_character", f"the tokenizer lacks {shown}, which would train as <unk>. Replace them."


class LabelRanking:
    """Transcribes rows as they are added, and keeps those whose label differs most from the model's text."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._waiting: list[tuple[int, Row]] = []
        self._mismatches = array("f")
        # A heap of the worst rows, and of all that may be poor: the mismatch, minus the index, and the entry.
        self._worst: list[tuple[float, int, dict[str, Any]]] = []

    def add(self, index: int, row: Row) -> None:
        self._waiting.append((index, row))
        if len(self._waiting) == _ROWS_AT_ONCE:
            self._transcribe_waiting()

    def finish(self) -> tuple[list[tuple[int, dict[str, Any]]], list[RowFault]]:
        """The index and report entry of each of the worst rows, in order, and the faults of the poor ones."""
        self._transcribe_waiting()
        ranked = [(-negated, entry) for _, negated, entry in sorted(self._worst, reverse=True)]
        poor = max(_POOR, float(np.median(self._mismatches)) + _ABOVE_USUAL) if self._mismatches else 1.0
        message = "its text fits its audio poorly: the model hears {!r}. Listen to it."
        faults = [(i, "poor_fit", message.format(e["pred_text"])) for i, e in ranked if e["misfit"] > poor]
        return ranked[:_NUM_RANKED], faults

    def _transcribe_waiting(self) -> None:
        cuts: list[Any] = [row.cut for _, row in self._waiting]
        clips = [Clip(cut.id, cut.duration, partial(load_audio, cut), slots_of(cut)) for cut in cuts]
        outcomes = transcribe_clips(self._model, clips, DecodeOptions())
        for (index, row), clip, outcome in zip(self._waiting, clips, outcomes, strict=True):
            if isinstance(outcome, Problem):
                continue  # Its cause is a finding already.
            utterance = as_utterance(self._model, clip, text_of(row.cut) or "", outcome)
            mismatch = _mismatch(Utterance("", utterance.reference, outcome.text, utterance.language))
            self._mismatches.append(mismatch)
            entry = {"where": row.where, "audio_filepath": audio_name(row), "misfit": mismatch}
            entry |= {"text": utterance.reference[:_SHOWN_CHARS], "pred_text": outcome.text[:_SHOWN_CHARS]}
            heapq.heappush(self._worst, (mismatch, -index, entry))
            if len(self._worst) > _NUM_RANKED and self._worst[0][0] <= _POOR:
                heapq.heappop(self._worst)
        self._waiting = []


def _mismatch(utterance: Utterance) -> float:
    """The fraction of characters that differ, from 0 to nearly 1, ignoring case, spaces and punctuation."""
    label, predicted = map("".join, words_of(utterance, "auto"))
    longest = max(len(label), len(predicted))
    return Levenshtein.distance(label, predicted, score_hint=longest // 8) / (longest + _SHORT_TEXT_CHARS)
