"""Rows as a table that can be clicked, with each prediction as a word diff."""

from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup

from nemo_like.logging import clock, counted
from nemo_like.text.words import join_words, with_leading_space
from nemo_like.viewer.corpus import Corpus
from nemo_like.viewer.edits import Edit
from nemo_like.viewer.entries import Entry
from nemo_like.viewer.markup import Content, join, note, problem, shortened, speech, tag
from nemo_like.viewer.mistakes import Verdict
from nemo_like.viewer.session import Tab, Workspace

_MAX_CHARS = 400


def seconds_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 100 else clock(seconds)


def letter(index: int, workspace: Workspace) -> Markup | None:
    return tag("span.letter", "AB"[index]) if len(workspace.judge.predictors) == 2 else None


def diff(verdict: Verdict, limit: int) -> Markup:
    parts: list[Content] = []
    for run in verdict.runs or ():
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


def prediction_cell(verdict: Verdict | None, label: Content, limit: int = _MAX_CHARS) -> Markup:
    if verdict is None:
        return tag("div.prediction", tag("div.meta", label, "Transcribing…"))
    prediction = verdict.prediction
    if prediction.problem is not None:
        return tag("div.prediction", tag("div.meta", label, "No prediction"), note(prediction.problem))
    if verdict.runs is None:
        score, words = "No text to compare with", join(shortened(prediction.text, limit))
    else:
        errors = counted(verdict.num_errors, "error") if verdict.num_errors else "No errors"
        score, words = f"{errors} in {counted(verdict.num_words, 'word')}", diff(verdict, limit)
    cut_off = " · cut off at the token limit" * prediction.truncated
    return tag(
        "div.prediction",
        tag("div.meta", label, score, cut_off),
        speech("div.diff", words, prediction.language),
    )


def text_cell(text: str | None, language: str | None, limit: int = _MAX_CHARS) -> Markup:
    if not text:
        return tag("div.note", "No text" if text is None else "Empty text")
    return speech("div.text", shortened(text, limit), language)


def audio_name(entry: Entry) -> str:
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


def _badges(corpus: Corpus, entry: Entry) -> list[Markup]:
    marks = edit_badges(corpus.edit_of(entry))
    for finding in corpus.findings.known(entry):
        marks.append(
            tag(f"span.badge.{finding.severity}", finding.kind.replace("_", " "), title=finding.message)
        )
    return marks


def clickable(key: str, *cells: Content, is_excluded: bool = False) -> Markup:
    return tag("tr" + ".excluded" * is_excluded, cells, data_row=key, tabindex=0)


def _row(workspace: Workspace, corpus: Corpus, entry: Entry) -> Markup:
    text = corpus.text_of(entry)
    content = [
        text_cell(text and entry.joined(text), entry.language) if text or not entry.problem else None,
        tag("div.meta", tag("bdi.name", audio_name(entry)), _badges(corpus, entry)),
    ]
    if entry.problem is not None:
        content.append(problem(entry.problem))
    verdicts = workspace.judge.verdicts(corpus, entry)
    # A results file can have a prediction for a row whose audio has since gone.
    if any(entry.problem is None or (verdict and not verdict.prediction.problem) for verdict in verdicts):
        cells = [prediction_cell(verdict, letter(index, workspace)) for index, verdict in enumerate(verdicts)]
        content.append(tag("div.columns", cells))
    return clickable(
        workspace.key(corpus, entry.number),
        tag("td.number", f"{entry.number:,}"),
        tag("td.wide", content),
        tag("td.number", "" if entry.duration is None else seconds_text(entry.duration)),
        tag("td", shortened(entry.language or "", 20)),
        is_excluded=corpus.edit_of(entry).excluded,
    )


def row_table(workspace: Workspace, tab: Tab, corpus: Corpus, entries: Sequence[Entry]) -> Markup:
    workspace.remember(tab, corpus, entries)
    head = tag(
        "tr", tag("th.number", "Row"), tag("th", "Text"), tag("th.number", "Duration"), tag("th", "Lang")
    )
    body = (_row(workspace, corpus, entry) for entry in entries)
    return tag("table.rows", tag("thead", head), tag("tbody", body)) if entries else Markup()


def legend(workspace: Workspace) -> Markup:
    names = (
        tag("span", letter(index, workspace), tag("bdi", predictor.name))
        for index, predictor in enumerate(workspace.judge.predictors)
    )
    marks = tag("span.diff", tag("del", "missed"), " ", tag("ins", "written instead"))
    return tag("div.legend", names, marks) if workspace.judge.predictors else Markup()
