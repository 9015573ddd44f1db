"""Builds the page's HTML: first the general pieces, and then the table of rows that several tabs show.

Every string is escaped unless it is `Markup` that came from here, so users' text always stays text.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from markupsafe import Markup, escape

from nemo_like.logging import clock, counted, printable
from nemo_like.text.words import join_words, with_leading_space
from nemo_like.viewer.dataset import EditableDataset, RowEntry
from nemo_like.viewer.edits import Edit
from nemo_like.viewer.predictions import RowScorer, ScoredPrediction
from nemo_like.viewer.scan import explain

Content: TypeAlias = str | Iterable["Content"] | None
_MAX_CHARS = 400


def join(*contents: Content) -> Markup:
    """The contents as one piece of HTML. None is left out."""
    parts = []
    for content in contents:
        if isinstance(content, Markup):
            parts.append(content)
        elif isinstance(content, str):
            # Control codes are spelt out: they would be invisible, or turn the text after them round.
            parts.append(escape("\n".join(map(printable, content.split("\n")))))
        elif content is not None:
            parts.append(join(*content))
    return Markup().join(parts)


def tag(selector: str, *contents: Content, **attributes: object) -> Markup:
    """`tag("td.number", "1", data_row=2)`. An attribute that is None is left out."""
    name, *classes = selector.split(".")
    given = {"class": " ".join(filter(None, classes)) or None} | attributes
    written = "".join(
        f' {key.replace("_", "-")}="{join(str(value))}"' for key, value in given.items() if value is not None
    )
    return Markup(f"<{name}{written}>" + ("" if name == "img" else f"{join(*contents)!s}</{name}>"))


def action(label: str, name: str, *, is_enabled: bool = True) -> Markup:
    """A button. A click sends its `name` to the server, as `PageEvent.clicked`."""
    return tag("button", label, data_action=name, disabled=None if is_enabled else "")


def note(*contents: Content) -> Markup:
    return tag("p.note", *contents)


def problem(message: str) -> Markup:
    return tag("p.problem", message[:1].upper() + message[1:] if message.startswith("it") else message)


def section(title: Content, build: Callable[[], Content]) -> Markup:
    """What goes wrong in one section shows in its place, and leaves the others."""
    try:
        content = build()
    except Exception as error:
        content = problem(explain(error))
    return tag("section", tag("h3", title) if title else None, content) if content else Markup()


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text) - limit:,} more characters)"


def speech(selector: str, content: Content, language: str | None) -> Markup:
    """A transcript. The language picks the right forms of characters that Japanese and Chinese share."""
    return tag(f"{selector}.speech", content, dir="auto", lang=language and language[:20])


def table(selector: str, headings: Sequence[str], rows: Iterable[Sequence[Content]]) -> Markup:
    """A heading that starts with > has a column of numbers."""
    kinds = [".number" * heading.startswith(">") for heading in headings]
    head = tag("tr", (tag(f"th{kind}", text.lstrip(">")) for kind, text in zip(kinds, headings, strict=True)))
    body = (
        tag("tr", (tag(f"td{kind}", cell) for kind, cell in zip(kinds, row, strict=True))) for row in rows
    )
    return tag(selector, tag("thead", head), tag("tbody", body))


def figure(value: str, label: Content) -> Markup:
    """A large number with its label."""
    return tag("div.figure", tag("b", value), tag("span", label))


def seconds_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 100 else clock(seconds)


# Rows


def row_table(scorer: RowScorer, dataset: EditableDataset, entries: Sequence[RowEntry]) -> Markup:
    """Rows that can be clicked, with each prediction as a word diff."""
    head = tag(
        "tr", tag("th.number", "Row"), tag("th", "Text"), tag("th.number", "Duration"), tag("th", "Lang")
    )
    body = (_row(scorer, dataset, entry) for entry in entries)
    return tag("table.rows", tag("thead", head), tag("tbody", body)) if entries else Markup()


def _row(scorer: RowScorer, dataset: EditableDataset, entry: RowEntry) -> Markup:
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
    return clickable(
        dataset.key(entry),
        tag("td.number", f"{entry.number:,}"),
        tag("td.wide", content),
        tag("td.number", "" if entry.duration is None else seconds_text(entry.duration)),
        tag("td", shortened(entry.language or "", 20)),
        is_excluded=dataset.edit_of(entry).excluded,
    )


def clickable(key: str, *cells: Content, is_excluded: bool = False) -> Markup:
    """A table row whose selection shows the row `key` in the panel."""
    return tag("tr" + ".excluded" * is_excluded, cells, data_row=key, tabindex=0)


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


def edit_badges(edit: Edit) -> list[Markup]:
    names = ["corrected"] * (edit.text is not None) + ["excluded"] * edit.excluded
    return [tag("span.badge.edit", name) for name in names]


def _badges(dataset: EditableDataset, entry: RowEntry) -> list[Markup]:
    marks = edit_badges(dataset.edit_of(entry))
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
        score, words = f"{errors} in {counted(scored.num_words, 'word')}", _diff(scored, limit)
    cut_off = " · cut off at the token limit" * prediction.truncated
    return tag(
        "div.prediction",
        tag("div.meta", label, score, cut_off),
        speech("div.diff", words, prediction.language),
    )


def _diff(scored: ScoredPrediction, limit: int) -> Markup:
    parts: list[Content] = []
    for run in scored.runs or ():
        if limit <= 0:
            return join(parts, " …")
        missed, written = join_words(run.reference), join_words(run.prediction)
        if parts and with_leading_space(missed or written).startswith(" "):
            parts.append(" ")
        if run.is_correct:
            parts.append(shortened(missed, limit))
        else:
            pairs = (("del", missed), ("ins", written))
            parts += [tag(name, shortened(words, limit)) for name, words in pairs if words]
        limit -= max(len(missed), len(written))
    return join(parts)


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
