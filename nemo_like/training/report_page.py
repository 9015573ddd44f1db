"""A run's report.html: one file with no script, drawn from report.json and metrics.csv."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from nemo_like.files import write_lines
from nemo_like.logging import clock, counted, warn
from nemo_like.markup import Content, figure, join, marked_words, note, shortened, speech, table, tag
from nemo_like.text.alignment import AlignedSpan
from nemo_like.text.comparison import amount
from nemo_like.text.metrics import Utterance, score_utterance
from nemo_like.training import summary
from nemo_like.training.agreement import AGREEMENT, NAMES
from nemo_like.training.chart import Curve, chart
from nemo_like.training.loggers import read_metrics
from nemo_like.training.retention import list_regressions
from nemo_like.training.run_folder import PAGE_START, RunFolder
from nemo_like.training.table import Table

_STYLE = Path(__file__).with_suffix(".css")
# Whatever the page came to hold, a browser would run nothing and fetch nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_NUM_ROWS_SHOWN = 5
_MAX_CHARS, _MAX_CONFUSION_CHARS = 400, 80
# Of a long stretch that is right, a diff shows this many words at each end.
_CONTEXT_WORDS = 12
# By what the references were: the main rate's name, and theirs.
_MEASURES = {
    "wer": ("WER", "Reference"),
    AGREEMENT: ("agreement", "Teacher"),
    "drift": ("drift", "Starting model"),
}
# Against a model's text, a change is not known to mend or break anything.
_MOVES = {"mended": "Came to agree", "broken": "Came to differ"}

_Report = Mapping[str, Any]


def write_page(report: dict[str, Any], folder: RunFolder) -> None:
    if folder.page.exists() and not folder.has_own_page():
        warn(f"{folder.page} is not a run's, so it was left. Move it and repeat the command to get the page.")
        return
    losses = [(float(row["step"]), _number(row.get("train_loss"))) for row in read_metrics(folder.metrics)]
    write_lines(folder.page, [page(report, losses, folder.path)])


def _number(cell: str | None) -> float | None:
    try:
        return float(cell or "")
    except ValueError:
        return None


def page(report: dict[str, Any], losses: Sequence[tuple[float, float | None]], out: Path) -> str:
    """`losses` has each step's training loss, and `out` is the run's folder."""
    name, changes = out.resolve().name, report.get("changes")
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{name}: training report"),
        tag("style", Markup(_STYLE.read_text(encoding="utf-8"))),
    ]
    body: list[Content] = [
        tag("header", tag("h1", "Training report: ", tag("bdi", name)), note(_origin(report))),
        _verdict(report, out),
        map(_section, summary.tables(report, out)),
        tag("section.curves", tag("h2", "Curves"), tag("div.columns", _charts(report, losses))),
        _on_changes(changes, report) if changes and changes["num_utterances"] else None,
    ]
    return f"{PAGE_START}{join(head)}</head>{tag('body', tag('main', body))}</html>"


def _origin(report: _Report) -> str:
    start = f"From {report['pretrained']}" if report["pretrained"] else "From scratch"
    rows, seconds = report.get("num_train_rows"), report.get("train_seconds")
    sizes = [counted(rows, "row") if rows else None, f"{clock(seconds)} of audio" if seconds else None]
    return " · ".join(filter(None, [start, counted(report["steps"], "step"), *sizes]))


def _verdict(report: dict[str, Any], out: Path) -> Markup:
    sentences = [
        tag("p.warning" if sentence.startswith("Warning") else "p", sentence)
        for sentence in summary.remarks(report, out)
    ]
    return tag(
        "section",
        tag(f"div.verdict.{report['verdict']}", sentences) if sentences else None,
        tag("div.figures", _headlines(report)),
    )


def _headlines(report: _Report) -> Iterator[Markup]:
    if (changes := report.get("changes")) and changes["num_utterances"] and changes["measure"] != "drift":
        rates = f"{changes['before']:.1f}% → {changes['after']:.1f}%"
        yield figure(rates, summary.compared_rate(changes) + ", not kept" * (not report["best_step"]))
        for kind in ("mended", "broken") if changes["measure"] == "wer" else ():
            yield figure(f"{changes[kind]['num_rows']:,} of {changes['num_utterances']:,}", f"rows {kind}")
    if worse_at := report.get("worse_at"):
        yield figure("Worse", f"at {list_regressions(worse_at)}")
    elif (general := report.get("general")) and general["measure"] == "wer":
        rates = " → ".join(f"{general[side]['wer']:.1f}%" for side in ("before", "after"))
        yield figure(rates, f"WER on {'synthetic ' * general.get('is_synthetic', False)}general speech")


def _section(shown: Table) -> Markup:
    cells = tag("div.scrolls", table("table.scores", shown.header, shown.rows), tabindex=0)
    return tag("section", tag("h2", shown.title), cells, map(note, shown.notes))


def _charts(report: _Report, losses: Sequence[tuple[float, float | None]]) -> list[Markup]:
    history, validation = report["history"], report["validation"]
    measure = validation.get("measure", "drift" if report["verdict"] == "taught" else "wer")
    rate, by_character = (AGREEMENT, NAMES["cer"]) if measure == AGREEMENT else ("wer", "cer")
    name = _MEASURES[measure][0]

    def curve(label: str, kind: str, key: str, scored: Sequence[_Report] = history) -> Curve:
        return Curve(label, kind, [(scores["step"], scores.get(key)) for scores in scored])

    rates = [
        curve("By word" if measure != "wer" else "WER", "first", rate),
        curve("By character" if measure != "wer" else "CER", "second", by_character),
        # A blend's figure is on neither curve.
        curve("The model kept", "kept", rate, [validation["after"]]),
    ]
    return [
        chart(
            "Loss by step",
            [Curve("Training", "second", losses, is_dotted=False), curve("Validation", "first", "loss")],
        ),
        # A model that loops has thousands of errors, which would flatten the rest.
        chart(f"Validation {name} by step", rates, unit="%", ceiling=100),
    ]


# What changed


def _on_changes(changes: _Report, report: _Report) -> Iterator[Markup]:
    source = _MEASURES[changes["measure"]][1]
    basis = f"On {counted(changes['num_utterances'], changes['data'] + ' row')}, after normalising."
    if changes["measure"] != "wer":
        basis += f" An error here is a word that differs from the {source.lower()}'s, which may be wrong too."
    if not report["best_step"]:
        basis += " “After” is the best trained model, which was not kept."
    sides, lists = ["before", "after"], [("Best changes", "mended"), ("Worst changes", "broken")]
    if changes["measure"] == "drift":  # The starting model's text is the reference, so nothing can be mended.
        sides, lists = sides[1:], lists[1:]
    tables = (_confusions(side, changes["confusions"][side], source) for side in sides)
    yield tag(
        "section.confusions", tag("h2", "Commonest confusions"), note(basis), tag("div.columns", tables)
    )
    for title, kind in lists:
        changed = changes[kind]
        words = [join(tag("li", _counted_word(word)), " ") for word in changed["words"]]
        rows = [_changed_row(row, sides, changes) for row in changed["rows"][:_NUM_ROWS_SHOWN]]
        legend = [" Marks: ", tag("del", "missed"), " ", tag("ins", "written instead")] if rows else None
        yield tag(
            f"section.{kind}",
            tag("h2", title),
            note(
                f"{kind.title() if changes['measure'] == 'wer' else _MOVES[kind]}: {amount(changed)}.", legend
            ),
            tag("ul.words", words) if words else None,
            rows,
        )


def _counted_word(word: _Report) -> Content:
    return tag("bdi", shortened(word["word"], _MAX_CONFUSION_CHARS)), tag("small", f"{word['count']:,}")


def _confusions(side: str, confusions: Sequence[_Report], source: str) -> Markup:
    def words(text: str) -> Markup:
        return tag("bdi", shortened(text, _MAX_CONFUSION_CHARS)) if text else tag("i.note", "nothing")

    rows = [(words(one["reference"]), words(one["prediction"]), f"{one['count']:,}") for one in confusions]
    listed = table("table", [source, "Written", ">Times"], rows) if rows else note("No errors.")
    return tag("div", tag("h3", side.title()), listed)


def _changed_row(row: _Report, sides: Sequence[str], changes: _Report) -> Markup:
    source, normalizer = _MEASURES[changes["measure"]][1], changes["normalizer"]
    reference, language = row["reference"], row["language"]
    lines = [tag("dt", source), speech("dd", shortened(reference, _MAX_CHARS), language)]
    for side in sides:
        # Aligned again, since a text may itself have the brackets of report.json's diffs.
        runs = score_utterance(Utterance(row["where"], reference, row[side], language), normalizer).runs
        diff = marked_words(map(_with_less_context, runs), _MAX_CHARS)
        lines += [tag("dt", side.title()), speech(f"dd.{side}", diff, language)]
    errors = f"{counted(row['errors_before'], 'error')} to {row['errors_after']:,}"
    return tag("article", note(tag("bdi", row["where"]), f": {errors}"), tag("dl", lines))


def _with_less_context(run: AlignedSpan) -> AlignedSpan:
    if not run.is_correct or len(run.reference) <= 3 * _CONTEXT_WORDS:
        return run
    words = [*run.reference[:_CONTEXT_WORDS], "…", *run.reference[-_CONTEXT_WORDS:]]
    return AlignedSpan(words, words)
