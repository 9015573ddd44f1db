"""Transcribes rows, and shapes the results as JSON Lines or plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from nemo_like.data.cuts import slots_of
from nemo_like.data.loading import load_audio
from nemo_like.data.rows import Row
from nemo_like.errors import Problem
from nemo_like.files import to_json
from nemo_like.inference.transcriber import Clip, DecodeOptions, Transcript, transcribe_clips
from nemo_like.model import Model
from nemo_like.progress import printable, warn
from nemo_like.text.protocols import Slots

FORMATS = ("txt", "jsonl")
# An input row can be an earlier result.
_RESULT_FIELDS = ("pred_text", "truncated", "error")


@dataclass(frozen=True)
class Result:
    row: Row
    clip: Clip | None
    outcome: Transcript | Problem

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in self.row.fields.items() if name not in _RESULT_FIELDS}
        if isinstance(self.outcome, Problem):
            return fields | {"error": str(self.outcome)}
        text, language, truncated = self.outcome.text, self.outcome.language, self.outcome.truncated
        return fields | {"pred_text": text, "language": language, "truncated": truncated}


def transcribe_rows(
    model: Model,
    rows: Sequence[Row],
    options: DecodeOptions,
    *,
    overrides: Slots | None = None,
    stage: str = "Transcribing",
) -> list[Result]:
    """Names each row that fails or is cut off in a warning, and carries on."""
    clips = {
        index: Clip(row.where, row.cut.duration, partial(load_audio, row.cut), slots_of(row.cut, overrides))
        for index, row in enumerate(rows)
        if row.cut is not None and row.problem is None
    }
    outcomes = dict(
        zip(clips, transcribe_clips(model, list(clips.values()), options, stage=stage), strict=True)
    )
    results = []
    for index, row in enumerate(rows):
        outcome = outcomes.get(index) or Problem(row.where, str(row.problem))
        if isinstance(outcome, Problem):
            warn(str(outcome))
        elif outcome.truncated:
            warn(
                f"{row.where}: the text stops at the model's token limit, which usually means that it looped."
            )
        results.append(Result(row, clips.get(index), outcome))
    return results


def format_lines(results: Sequence[dict[str, Any]], format: str) -> list[str]:
    """Text has a line for each input that succeeded: its name and a tab first, if there are several."""
    if format == "jsonl":
        return [to_json(result) for result in results]
    lines = []
    for result in results:
        if "pred_text" in result:
            name = printable(str(result.get("audio_filepath", result.get("id", ""))))
            text = printable(" ".join(result["pred_text"].split()))
            lines.append(text if len(results) == 1 else f"{name}\t{text}")
    return lines
