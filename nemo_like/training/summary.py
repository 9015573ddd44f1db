"""Puts report.json into tables and sentences, which the terminal and report.html both show."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nemo_like.logging import counted
from nemo_like.text.comparison import conclusion
from nemo_like.training.agreement import AGREEMENT, NAMES
from nemo_like.training.distill.label_rows import describe_teacher, mending_commands
from nemo_like.training.retention import list_regressions
from nemo_like.training.table import Table, aligned
from nemo_like.training.term_report import term_table

# Even a model as good as the starting one writes a few words in a hundred differently.
_WORRYING_DRIFT = 5.0
_FLAGS = {"source_lang": "--language", "target_lang": "--target-language"}
_RATE_NAMES = {"wer": "WER", "cer": "CER", "raw_wer": "raw WER"}

# A row of a table: the name of the data, that of the model, and the scores.
_Row = tuple[str, str, dict[str, Any]]


def describe(report: dict[str, Any], out: Path) -> Iterator[str]:
    """The lines that end a run in the terminal. `out` is the run's folder."""
    yield ""
    yield from aligned(tables(report, out))
    source = "teacher" if (report.get("changes") or {}).get("measure") == AGREEMENT else "reference"
    for example in report["examples"]:
        yield ""
        names = {"reference": source, "before": "before", "after": "after"}
        yield from (f"  {name + ':':11}{example[key]}" for key, name in names.items())
    yield ""
    yield from remarks(report, out)
    if report.get("loading"):
        yield from _loading(report["loading"])
    if report.get("teacher"):
        yield from mending_commands(report["teacher"], out)
    yield f"The best model is in {out / 'model'}, and the report in {out / 'report.html'}. Next:"
    yield f"  {_next_command(report, out)}"


# Tables


def tables(report: dict[str, Any], out: Path) -> list[Table]:
    """Figures against a teacher's labels have a table of their own, apart from the error rates."""
    learnt, kept = _learnt_rows(report), _kept_rows(report)
    agreed = [row for row in learnt + kept if row[2].get(AGREEMENT) is not None]
    learnt, kept = ([row for row in rows if row[2].get("wer") is not None] for rows in (learnt, kept))
    has_written = any("written_wer" in scores for _, _, scores in learnt + kept)
    rates = ["wer", "cer", *["written_wer"] * has_written]
    header = ["", "", ">WER", "95% interval", ">CER", *[">As written"] * has_written]
    found = [
        Table(
            "Agreement with the teacher",
            ["", "", ">Agreement", "95% interval", ">By character"],
            [*_cells(agreed, [AGREEMENT, NAMES["cer"]])],
            ["The teacher's labels have mistakes too. Only true text, as data.test, shows the gain."][
                : not learnt
            ],
        ),
        Table("Before and after", header, [*_cells(learnt, rates)]),
        Table("What was kept", header, [*_cells(kept, rates)]),
    ]
    found = [table for table in found if table.rows]
    for table in found[-1:]:
        table.notes.extend(_notes(report))
    if report.get("terms"):
        found.append(term_table(report["terms"], out / "speech"))
    return found


def _learnt_rows(report: dict[str, Any]) -> list[_Row]:
    validation, is_student = report["validation"], report["verdict"] == "taught"
    rows = [] if is_student else [("Validation", "before", validation["before"])]
    if report["best_step"]:
        rows.append(
            ("Drift" if is_student else "", f"after (step {report['best_step']})", validation["after"])
        )
    if report["best_step"] != report["steps"]:
        rows.append(("", f"last step ({report['steps']})", validation["last"]))
    if validation.get("average"):
        rows.append(("", f"average of {len(validation['average']['steps'])}", validation["average"]))
    return rows + _compared("Test", report["test"])


def _kept_rows(report: dict[str, Any]) -> list[_Row]:
    rows, general = _compared("Joined clips", report.get("joined")), _own_general(report)
    # A student's drift on its own clips is in the first table already.
    if general and (
        general["measure"] == "wer" or report["verdict"] != "taught" or report.get("replay_seconds")
    ):
        rows += _compared("General", general)
    rows += _compared("Synthetic general", report.get("synthetic"))
    return rows + _compared("Other languages", report.get("other_languages"))


def _cells(rows: list[_Row], rates: list[str]) -> Iterator[list[str]]:
    """`rates` are the keys of the figures. The first has its interval after it."""
    for data, model, scores in rows:
        sources = (("", f"  {name}", own) for name, own in scores.get("sources", {}).items())
        for *names, own in ((data, model, scores), *sources):
            first, *others = ("" if own.get(rate) is None else f"{own[rate]:.2f}%" for rate in rates)
            # One utterance shows nothing of the spread.
            interval = "{:.1f} to {:.1f}".format(*own[f"{rates[0]}_interval"]) * (own["num_utterances"] > 1)
            yield [*names, first, interval, *others]


def _notes(report: dict[str, Any]) -> Iterator[str]:
    validation, test, general = report["validation"]["after"], report["test"], _own_general(report)
    is_student = report["verdict"] == "taught"
    sizes = [counted(validation["num_utterances"], "validation utterance")]
    if test is not None:
        sizes.append(counted(test["after"]["num_utterances"], "test utterance"))
    if general is not None and not is_student:
        sizes.append(f"{general['after']['num_utterances']:,} of general speech")
    yield f"From {' and '.join(sizes)}. Normaliser: {validation['normalizer']}."
    if report.get("terms"):
        yield "Validation speaks data.text in a synthetic voice, which is easier than real speech."
    if report.get("other_languages"):
        yield "The other languages are synthetic too, in robotic voices: only a large change means anything."
    if report.get("is_restyled"):
        yield "As written ignores case and punctuation where your text has none."
    if is_student or (general is not None and general["measure"] == "drift"):
        yield "Drift is the error rate against the starting model's own text."


def _compared(name: str, entry: dict[str, Any] | None) -> list[tuple[str, str, dict[str, Any]]]:
    if entry is None:
        return []
    if entry.get("measure") == "drift":
        return [(name, "drift", entry["after"])]
    return [(name, "before", entry["before"]), ("", "after", entry["after"])]


def _own_general(report: dict[str, Any]) -> dict[str, Any] | None:
    """The figures on general speech, unless they are only a copy of the synthetic ones."""
    general = report.get("general")
    return None if general is None or general.get("is_synthetic") else general


# Sentences


def remarks(report: dict[str, Any], out: Path) -> Iterator[str]:
    """The verdict, and then all else that a user should know."""
    if (changes := report.get("changes")) and changes["measure"] != "drift":
        yield conclusion(changes, compared_rate(changes))
        if changes["data"] == "validation" and changes["measure"] == "wer" and report["best_step"]:
            yield "Validation chose the model, and so flatters it. Give data.test for a fair figure."
    if not report["best_step"]:
        yield "No trained step did better on validation, so the model kept is the starting one."
        yield "Check that the texts match their audio, or try a lower optim.lr or more data."
    if report.get("teacher"):
        yield describe_teacher(report["teacher"])
    for setting, problems in report["skipped"].items():
        if problems:
            yield f"Skipped {counted(len(problems), 'row')} of {setting}. report.json names each."
    yield from _on_regressions(report)
    yield from _on_recipes(report, out)
    if average := report["validation"].get("average"):
        yield f"The average of steps {', '.join(map(str, average['steps']))} is in {out / 'average'}."


def compared_rate(changes: Mapping[str, Any]) -> str:
    """What the verdict rests on, such as "test WER"."""
    data = "synthetic " * changes.get("is_synthetic", False) + changes["data"]
    return f"{data} {_RATE_NAMES.get(changes['rate'], 'agreement with the teacher')}"


def _on_regressions(report: dict[str, Any]) -> Iterator[str]:
    if report["verdict"] == "taught":
        remedy = "More speech in data.train, in every language that you need, brings the student closer."
    elif report.get("replay_seconds"):
        remedy = "A larger data.replay_ratio, real speech as data.replay, or a shorter run keeps more."
    else:
        remedy = "A new run with replay keeps more: leave out recipe=plain and data.replay=none."
    if worse_at := report.get("worse_at"):
        listed = list_regressions(worse_at)
        yield f"Warning: the model is clearly worse than the starting one at {listed}. {remedy}"
    if "joined" in (worse_at or ()) and (num_ends := report["joined"]["after"]["num_early_ends"]):
        yield (
            f"On joined clips it ended its text early {counted(num_ends, 'time')}. nemo_like then decodes "
            "the rest, but other runtimes lose it."
        )
    general = _own_general(report)
    if (
        general is not None
        and general["measure"] == "drift"
        and (general["after"]["wer"] or 0) > _WORRYING_DRIFT
    ):
        yield (
            f"Warning: {general['after']['wer']:.1f}% of the words in general speech changed, so it may "
            f"have got worse. A data.general with text would tell. {remedy}"
        )
    elif general is None and report["pretrained"] and not report.get("synthetic"):
        yield "General speech was not measured. Set data.general to speech in the model's languages."


def _on_recipes(report: dict[str, Any], out: Path) -> Iterator[str]:
    blend, speed = report.get("blend"), report.get("speed")
    if blend is not None and blend["share"] < 1:
        yield f"The model is a blend of the starting weights and {blend['share']:.0%} of the trained ones."
    if speed is not None:
        yield f"It transcribes the held-out clips {speed['ratio']:.1f} times as fast as the starting model."
    if report.get("has_adapter"):
        share = report["num_trained_parameters"] / report["num_parameters"]
        yield f"The adapter, {share:.1%} of the parameters, is in {out / 'adapter'}."


def _loading(seconds: dict[str, float]) -> Iterator[str]:
    stages = {name: value for name, value in seconds.items() if name not in ("waited", "training")}
    total = sum(stages.values())
    shares = ", ".join(f"{name} {value / (total or 1):.0%}" for name, value in stages.items())
    yield f"Loading took {total:.1f} s: {shares}."
    yield f"The trainer waited for data for {seconds['waited']:.1f} s of its {seconds['training']:.1f} s."


def _next_command(report: dict[str, Any], out: Path) -> str:
    flags: list[str] = []
    for name, value in report["main_prompt"].items():
        flags += [_FLAGS[name], value] if name in _FLAGS else ["--slot", f"{name}={value}"]
    folder = f"./{out}" if str(out).startswith("-") else str(out)
    return shlex.join(["nemo-like", "transcribe", folder, "YOUR_AUDIO", *flags])
