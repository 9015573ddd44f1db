"""Builds the page's HTML from `markup`: first the small pieces, and then the table of rows that tabs show."""

import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from nemo_like.logging import clock, counted, printable
from nemo_like.markup import Content, join, marked_words, note, shortened, speech, tag, writing_direction
from nemo_like.viewer.dataset import EditableDataset
from nemo_like.viewer.predictions import RowScorer, ScoredPrediction
from nemo_like.viewer.reading import RowEntry
from nemo_like.viewer.scan import explain

_MAX_CHARS = 400
# A table carries the state of rows with no more text than this, so that the editor can open them at once.
_MAX_CARRIED_CHARS = 2_000


def action(label: str, name: str, *, is_enabled: bool = True) -> Markup:
    """A button. A click sends its `name` to the server, as `PageEvent.clicked`."""
    return tag("button", label, data_action=name, disabled=None if is_enabled else "")


def problem(message: str) -> Markup:
    return tag("p.problem", message[:1].upper() + message[1:] if message.startswith("it") else message)


def section(title: Content, build: Callable[[], Content]) -> Markup:
    """What goes wrong in one section shows in its place, and leaves the others."""
    try:
        content = build()
    except Exception as error:
        content = problem(explain(error))
    return tag("section", tag("h3", title) if title else None, content) if content else Markup()


def seconds_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 100 else clock(seconds)


# Rows


def row_state(dataset: EditableDataset, entry: RowEntry) -> dict[str, Any]:
    """What the page's editor needs to know of a row, but for the times of its cues."""
    # Read first, so that the state is never older than its version says.
    version, edit = dataset.edits.version, dataset.edit_of(entry)
    text = (entry.text or "") if edit.text is None else edit.text
    length = "" if entry.duration is None else seconds_text(entry.duration)
    return {
        "key": dataset.key(entry),
        "number": entry.number,
        "about": printable(" · ".join(filter(None, [audio_name(entry), length]))),
        "language": (entry.language or "")[:20],
        "direction": writing_direction(text),
        "original": entry.text or "",
        "text": text,
        "isCorrected": edit.text is not None,
        "isExcluded": edit.excluded,
        "version": version,
    }


def row_table(
    scorer: RowScorer, dataset: EditableDataset, entries: Sequence[RowEntry], ranks: Sequence[object] = ()
) -> Markup:
    """Rows that can be clicked, with each prediction as a word diff. Browse gives each one's rank."""
    head = tag(
        "tr", tag("th.number", "Row"), tag("th", "Text"), tag("th.number", "Duration"), tag("th", "Lang")
    )
    body = (_row(scorer, dataset, entry, rank) for entry, rank in itertools.zip_longest(entries, ranks))
    return tag("table.rows", tag("thead", head), tag("tbody", body)) if entries else Markup()


def _row(scorer: RowScorer, dataset: EditableDataset, entry: RowEntry, rank: object) -> Markup:
    text = dataset.text_of(entry)
    content = [
        text_cell(text and entry.joined(text), entry.language) if text or not entry.problem else None,
        tag("div.meta", tag("bdi.name", audio_name(entry)), _badges(dataset, entry)),
    ]
    if entry.problem is not None:
        content.append(problem(entry.problem))
    scores = scorer.scores(dataset, entry)
    # A results file can have a prediction for a row whose audio has since gone.
    if any(entry.problem is None or (scored and not scored.prediction.problem) for scored in scores):
        cells = [prediction_cell(scored, letter(index, scorer)) for index, scored in enumerate(scores)]
        content.append(tag("div.columns", cells))
    is_carried = entry.num_cues <= 1 and len(text or "") + len(entry.text or "") <= _MAX_CARRIED_CHARS
    return clickable(
        dataset.key(entry),
        tag("td.number", f"{entry.number:,}"),
        tag("td.wide", content),
        tag("td.number", "" if entry.duration is None else seconds_text(entry.duration)),
        tag("td", shortened(entry.language or "", 20)),
        is_excluded=dataset.edit_of(entry).excluded,
        data_state=json.dumps(row_state(dataset, entry)) if is_carried else None,
        data_rank=json.dumps(rank) if rank else None,
    )


def clickable(key: str, *cells: Content, is_excluded: bool = False, **attributes: object) -> Markup:
    """A table row whose selection shows the row `key` in the panel."""
    return tag("tr" + ".excluded" * is_excluded, cells, data_row=key, tabindex=0, **attributes)


def text_cell(text: str | None, language: str | None, limit: int = _MAX_CHARS) -> Markup:
    if not text:
        return tag("div.note", "No text" if text is None else "Empty text")
    return speech("div.text", shortened(text, limit), language)


def audio_name(entry: RowEntry) -> str:
    """The file and offset of a row, or the start of its codes."""
    if entry.codes is not None:
        return entry.codes
    names = (entry.fields.get("audio_filepath"), entry.audio_path)
    # An archive's name says nothing of its member.
    files = (Path(name).name for name in names if isinstance(name, str) and ".tar" not in Path(name).name)
    name, offset = next(files, str(entry.fields.get("id") or "")), entry.fields.get("offset")
    return shortened(f"{name} from {offset} s" if str(offset or "").strip("0.") else name, 100)


def _badges(dataset: EditableDataset, entry: RowEntry) -> list[Markup]:
    edit = dataset.edit_of(entry)
    names = ["corrected"] * (edit.text is not None) + ["excluded"] * edit.excluded
    marks = [tag("span.badge.edit", name) for name in names]
    for finding in dataset.findings.known(entry.where):
        marks.append(
            tag(f"span.badge.{finding.severity}", finding.kind.replace("_", " "), title=finding.message)
        )
    return marks


def prediction_cell(scored: ScoredPrediction | None, label: Content, limit: int = _MAX_CHARS) -> Markup:
    if scored is None:
        return tag("div.prediction", tag("div.meta", label, "Transcribing…"))
    prediction = scored.prediction
    if prediction.problem is not None:
        return tag("div.prediction", tag("div.meta", label, "No prediction"), note(prediction.problem))
    if scored.runs is None:
        score, words = "No text to compare with", join(shortened(prediction.text, limit))
    else:
        errors = counted(scored.num_errors, "error") if scored.num_errors else "No errors"
        score, words = f"{errors} in {counted(scored.num_words, 'word')}", marked_words(scored.runs, limit)
    cut_off = " · cut off at the token limit" * prediction.truncated
    return tag(
        "div.prediction",
        tag("div.meta", label, score, cut_off),
        speech("div.diff", words, prediction.language),
    )


def letter(index: int, scorer: RowScorer) -> Markup | None:
    """A or B, if two predictors are compared."""
    return tag("span.letter", "AB"[index]) if len(scorer.predictors) == 2 else None


def legend(scorer: RowScorer) -> Markup:
    names = (
        tag("span", letter(index, scorer), tag("bdi", predictor.name))
        for index, predictor in enumerate(scorer.predictors)
    )
    marks = tag("span.diff", tag("del", "missed"), " ", tag("ins", "written instead"))
    return tag("div.legend", names, marks) if scorer.predictors else Markup()


def doubts(scorer: RowScorer, dataset: EditableDataset) -> Markup:
    """Says which results may be for other data."""
    return join(tag("p.problem", doubt) for doubt in scorer.doubts(dataset))
