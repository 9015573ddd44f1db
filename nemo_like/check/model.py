"""What a model says of rows: whether it can train on them, and how well their text fits their audio."""

import heapq
from array import array
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from lhotse.cut import Cut
from rapidfuzz.distance import Levenshtein

from nemo_like.data.cuts import Row, slots_of, text_of, with_fields
from nemo_like.data.faults import audio_name
from nemo_like.data.loading import load_audio
from nemo_like.data.screening import screen
from nemo_like.errors import InputError, Problem
from nemo_like.inference.evaluate import reference_language
from nemo_like.inference.inputs import Clip
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.transcribe import transcribe_clips
from nemo_like.model import Model
from nemo_like.text.metrics import Utterance, words_of

NUM_RANKED = 50
_ROWS_AT_ONCE = 64
# Added to a text's length, so that one misheard word does not outrank a whole wrong sentence.
_SHORT_TEXT_CHARS = 8
# A row is named if its misfit is over the first, and this much above the set's median.
_POOR, _ABOVE_USUAL = 0.45, 0.25
_SHOWN_CHARS = 300


def model_faults(model: Model, cut: Cut, windows: list[Cut]) -> Iterator[tuple[str, str]]:
    """The kind and message of each. `windows` are the pieces that training cuts it into."""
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


def misfit(text: str, heard: str, language: str | None) -> float:
    """The share of characters that differ, from 0 to nearly 1. Case, spaces and punctuation do not count."""
    written, said = map("".join, words_of(Utterance("", text, heard, language), "auto"))
    longest = max(len(written), len(said))
    return Levenshtein.distance(written, said, score_hint=longest // 8) / (longest + _SHORT_TEXT_CHARS)


class Ranking:
    """Transcribes rows as they come, and keeps those whose text differs most from what the model hears."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._waiting: list[tuple[int, Row]] = []
        self._misfits = array("f")
        self._kept: list[tuple[float, int, dict[str, Any]]] = []

    def add(self, index: int, row: Row) -> None:
        self._waiting.append((index, row))
        if len(self._waiting) == _ROWS_AT_ONCE:
            self._transcribe()

    def _transcribe(self) -> None:
        cuts: list[Any] = [row.cut for _, row in self._waiting]
        clips = [Clip(cut.id, cut.duration, partial(load_audio, cut), slots_of(cut)) for cut in cuts]
        outcomes = transcribe_clips(self._model, clips, DecodeOptions())
        for (index, row), clip, outcome in zip(self._waiting, clips, outcomes, strict=True):
            if isinstance(outcome, Problem):
                continue  # Its cause is a finding already.
            slots = self._model.prompt.resolve({**clip.slots, "source_lang": outcome.language})
            text = self._model.prompt.plain_text(text_of(row.cut) or "", slots)
            score = misfit(text, outcome.text, reference_language(clip.slots))
            self._misfits.append(score)
            entry = {"where": row.where, "audio_filepath": audio_name(row), "misfit": score}
            entry |= {"text": text[:_SHOWN_CHARS], "pred_text": outcome.text[:_SHOWN_CHARS]}
            heapq.heappush(self._kept, (score, -index, entry))
            if len(self._kept) > NUM_RANKED and self._kept[0][0] <= _POOR:
                heapq.heappop(self._kept)
        self._waiting = []

    def finish(self) -> list[tuple[int, dict[str, Any], bool]]:
        """The worst first: each row's index, its entry, and whether it stands out."""
        self._transcribe()
        poor = max(_POOR, float(np.median(self._misfits)) + _ABOVE_USUAL) if self._misfits else 1.0
        return [(-index, entry, score > poor) for score, index, entry in sorted(self._kept, reverse=True)]
