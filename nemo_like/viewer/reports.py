"""The Summary and Mistakes views."""

from collections import Counter

from markupsafe import Markup

from nemo_like.logging import counted
from nemo_like.viewer.listing import MOST_BROKEN, MOST_MENDED
from nemo_like.viewer.markup import (
    Content,
    action,
    figure,
    join,
    note,
    problem,
    shortened,
    speech,
    table,
    tag,
)
from nemo_like.viewer.mistakes import Tally
from nemo_like.viewer.row_table import legend, letter, row_table
from nemo_like.viewer.session import Tab, Workspace
from nemo_like.viewer.surveys import BIN_STARTS, MistakeSurvey, Summary, Survey

_NUM_LISTED = 10
_NUM_LANGUAGES = 30


def _basis(survey: Survey, *remarks: str) -> Markup:
    rows = counted(survey.num_surveyed, "row")
    basis = f"Rests on all {rows}." if survey.has_ended else f"Rests on the first {rows}."
    line = tag("p.basis", " ".join(filter(None, [basis, *remarks, "Reading on…" * survey.is_running])))
    if survey.is_running:
        button = action("Stop", "stop")
    else:
        button = (
            Markup() if survey.has_ended else action("Retry" if survey.error else "Read all rows", "resume")
        )
    return join(tag("div.line", line, button), survey.error and problem(f"The stream failed: {survey.error}"))


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:,.{2 if seconds >= 360 else 4}f}"


def _histogram(counts: list[int]) -> Markup:
    filled = [index for index, count in enumerate(counts) if count]
    bars = []
    for index in range(filled[0], filled[-1] + 1):
        start = BIN_STARTS[index]
        label = (
            f"{start:g}–{BIN_STARTS[index + 1]:g} s" if index + 1 < len(counts) else f"{start:g} s or more"
        )
        bar = tag("span.bar", style=f"width: {85 * counts[index] / max(counts):.1f}%")
        bars.append(tag("div", tag("span.label", label), tag("span.track", bar, f"{counts[index]:,}")))
    return tag("div.histogram", bars)


def summary_report(workspace: Workspace, tab: Tab, summary: Summary) -> Markup:
    unusable = f"{counted(summary.num_unusable, 'row')} with no usable audio." * bool(summary.num_unusable)
    if not summary.rows:
        return _basis(summary, unusable)
    total, count = sum(summary.seconds.values()), summary.rows.total()
    longest = sorted(summary.seconds.items(), key=lambda item: -item[1])
    languages = (
        [
            shortened(code or "not given", 20),
            f"{summary.rows[code]:,}",
            _hours(seconds),
            f"{seconds / total:.0%}",
        ]
        for code, seconds in longest[:_NUM_LANGUAGES]
    )
    figures = [
        figure(_hours(total), "hours"),
        figure(f"{count:,}", "rows with audio"),
        figure(f"{total / count:.1f} s", "on average"),
    ]
    return join(
        _basis(summary, unusable),
        tag("div.figures", figures),
        tag("h3", "Languages"),
        table("table.languages", ["Language", ">Rows", ">Hours", ">Share"], languages),
        note(f"And {len(longest) - _NUM_LANGUAGES:,} more.") if len(longest) > _NUM_LANGUAGES else None,
        tag("h3", "Rows by duration"),
        _histogram(summary.histogram),
    )


def _words(words: str) -> Markup:
    return speech("span", shortened(words, 60), None) if words else tag("span.note", "(nothing)")


def _confusions(tally: Tally, label: Content) -> Markup:
    pairs = tally.confusions.most_common(_NUM_LISTED)
    rows = [[_words(missed), _words(written), f"{count:,}"] for (missed, written), count in pairs]
    listed = table("table.confusions", ["Text", "Written", ">Times"], rows) if rows else note("None.")
    return tag("div", tag("h3", label, "Most frequent confusions"), listed)


def _changed_words(kind: str, meaning: str, words: Counter[str]) -> Markup:
    rows = [[_words(word), f"{count:,}"] for word, count in words.most_common(_NUM_LISTED)]
    listed = table(f"table.{kind}", [meaning, ">Times"], rows) if rows else note("None.")
    return tag("div", tag("h3", f"Words {kind}"), listed)


def mistakes_report(workspace: Workspace, tab: Tab, survey: MistakeSurvey) -> Markup:
    num_unscored = survey.num_surveyed - survey.num_scored - survey.num_excluded
    left_out = [f"{survey.num_excluded:,} excluded"] * bool(survey.num_excluded)
    left_out += [f"{num_unscored:,} with no text or no prediction"] * bool(num_unscored)
    basis = _basis(survey, f"Left out: {', and '.join(left_out)}." * bool(left_out))
    if not survey.num_scored:
        return basis
    letters = [letter(index, workspace) for index in range(len(survey.tallies))]
    figures = [
        figure(
            f"{tally.wer:.2f}%", [label, f"WER: {tally.num_errors:,} in {counted(tally.num_words, 'word')}"]
        )
        for tally, label in zip(survey.tallies, letters, strict=True)
    ]
    sections = [tag("div.columns", map(_confusions, survey.tallies, letters))]
    titles = {"Most errors": "Rows with the most errors"}
    if len(survey.tallies) == 2:
        figures.append(figure(f"{survey.mended.num_rows:,}", "rows better in B"))
        figures.append(figure(f"{survey.broken.num_rows:,}", "rows worse in B"))
        mended = _changed_words("mended", "Wrong in A, right in B", survey.mended.words)
        broken = _changed_words("broken", "Right in A, wrong in B", survey.broken.words)
        sections.insert(0, tag("div.columns", mended, broken))
        titles = {MOST_MENDED: "Rows most mended", MOST_BROKEN: "Rows most broken"}
    for name, title in titles.items():
        if entries := survey.leaders[name].in_order():
            sections.append(tag("h3", title))
            sections.append(row_table(workspace, tab, survey.corpus, entries))
            sections.append(note(f"For the rest, choose the order “{name}” under Browse."))
    return join(basis, legend(workspace), tag("div.figures", figures), sections)
