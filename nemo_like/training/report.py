"""The end of a run: saves the chosen model, gathers report.json, and words the table that is printed."""

import dataclasses
import heapq
import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nemo_like.logging import counted
from nemo_like.text.metrics import Utterance, count_errors, words_of
from nemo_like.training.blend import Candidate, ModelSelector
from nemo_like.training.candidates import AdaptedCandidates
from nemo_like.training.checkpoint import BestModelCheckpoint
from nemo_like.training.retention import (
    FinalEvaluator,
    Retention,
    RetentionSuite,
    list_regressions,
    without_warnings,
)
from nemo_like.training.run_folder import RunFolder
from nemo_like.training.validation import merit

FORMAT_VERSION = 1

_HISTORY_KEYS = ("step", "window", "wer", "cer", "loss", "wer_by_window", "sources")
_NUM_EXAMPLES = 3
_MAX_EXAMPLE_CHARS = 300
_FEW_WORDS = 200
# Even a model as good as the starting one writes a few words in a hundred differently.
_WORRYING_DRIFT = 5.0
_FLAGS = {"source_lang": "--language", "target_lang": "--target-language"}
_METRIC_NAMES = {"wer": "WER", "cer": "CER", "raw_wer": "raw WER", "loss": "loss"}


def finish_run(
    evaluator: FinalEvaluator, saved: BestModelCheckpoint, folder: RunFolder, *, evaluates: bool
) -> dict[str, Any]:
    """Chooses, saves and tests the run's model, and returns the content of report.json.

    Without `evaluates`, as on every rank but the first, nothing is decoded or saved, and the report has only
    what training itself measured.
    """
    assert saved.first is not None and saved.best is not None
    settings, module, data, history = evaluator.settings, evaluator.module, evaluator.data, saved.history
    validation = {
        "before": saved.first.scores,
        "after": saved.best.scores,
        "last": history[-1],
        "average": None,
    }
    tested: dict[str, Any] = dict.fromkeys(
        ("test", "joined", "general", "synthetic", "other_languages", "blend", "speed")
    )
    tested |= {"worse_at": [], "examples": []}
    if evaluates:
        if settings.checkpoint.average:
            validation["average"] = _save_average(evaluator, saved.kept_steps(), folder)
        start, chosen, figures = _choose_and_test(evaluator, saved, folder)
        validation |= {"before": start.validation.scores, "after": chosen.validation.scores}
        tested |= figures
    kept = validation["after"]
    assert kept is not None
    seconds = None if data.is_sequential else round(float(data.train_durations.sum()), 1)
    return {
        "format_version": FORMAT_VERSION,
        "pretrained": settings.model.pretrained,
        "language": data.language,
        "main_prompt": json.loads(data.train_corpus.stats.prompts.most_common(1)[0][0]),
        "metric": module.metric,
        "verdict": "taught" if settings.teacher.labels_train else _verdict(history, module.metric),
        "steps": history[-1]["step"],
        "best_step": kept["step"],
        "window": kept["window"],
        "num_train_rows": None if data.is_sequential else len(data.train_rows),
        "num_val_rows": len(data.val_rows),
        "held_out_by": data.held_out_by,
        "validation": validation,
        **tested,
        "is_restyled": evaluator.is_restyled,
        "num_parameters": module.model.num_parameters,
        "num_trained_parameters": module.num_trained_parameters,
        "train_seconds": data.distillation.student_seconds() or seconds,
        "replay_seconds": data.replay and data.replay.speech.seconds,
        "has_adapter": module.lora is not None and bool(kept["step"]),
        "history": [{key: scores[key] for key in _HISTORY_KEYS if key in scores} for scores in history],
        "filtered": data.train_corpus.filtered,
        "skipped": _skipped_rows(evaluator),
    }


def _save_average(evaluator: FinalEvaluator, steps: list[int], folder: RunFolder) -> dict[str, Any] | None:
    """Saves the mean of the steps' models, and returns its validation's scores."""
    if not steps:
        return None
    evaluator.candidates.save(folder.average, *steps)
    validation = evaluator.validate(evaluator.candidates.model(*steps), "Validating the average")
    return validation.scores | {"steps": sorted(steps)}


def _choose_and_test(
    evaluator: FinalEvaluator, saved: BestModelCheckpoint, folder: RunFolder
) -> tuple[Candidate, Candidate, dict[str, Any]]:
    """The starting model, the chosen one, and the report's figures on speech other than validation's."""
    assert saved.first is not None
    settings, suite = evaluator.settings, RetentionSuite(evaluator, saved.first)
    # The starting model does all its work first, since the others take its place.
    if (test := evaluator.data.test_corpus) is not None:
        with without_warnings():
            old = evaluator.evaluate(evaluator.start, test, test.usable, "Testing the starting model")
    selector = ModelSelector(evaluator, suite, saved)
    chosen, retention = selector.choose()
    model = evaluator.candidates.model(chosen.step, alpha=chosen.alpha)
    _save_chosen(evaluator, saved, folder, chosen)
    figures = _retention_figures(retention, suite.measure_general(model))
    if settings.model.pretrained is None:  # It had nothing to lose.
        figures["worse_at"] = []
    if settings.model.blend != 1 and chosen.step:
        figures["blend"] = {"share": chosen.alpha, "tried": list(selector.tried.values())}

    before, after = selector.start.validation.utterances, chosen.validation.utterances
    if test is not None:
        new = evaluator.evaluate(model, test, test.usable, "Testing the best model")
        test.skipped.update({problem.where: problem for problem in new.problems})
        figures["test"] = {"before": old.scores, "after": new.scores}
        before, after = old.utterances, new.utterances
    figures["examples"] = _corrected_examples(before, after, evaluator.normalizer)
    return selector.start, chosen, figures


def _save_chosen(
    evaluator: FinalEvaluator, saved: BestModelCheckpoint, folder: RunFolder, chosen: Candidate
) -> None:
    """Saves the model, unless training has left that very one, and any adapter."""
    assert saved.best is not None
    candidates = evaluator.candidates
    if (chosen.step, chosen.alpha) != (saved.best.scores["step"], 1):
        candidates.save(folder.model, chosen.step, alpha=chosen.alpha)
    if isinstance(candidates, AdaptedCandidates) and chosen.step:
        candidates.save_adapter(folder.adapter, chosen.step, chosen.alpha)


def _retention_figures(retention: Retention, on_general: Retention) -> dict[str, Any]:
    entries = retention.entries | on_general.entries
    figures: dict[str, Any] = {name: entries.get(name) for name in ("synthetic", "other_languages", "joined")}
    figures["worse_at"] = [*retention.regressions, *on_general.regressions]
    # The report's `general` is the best general speech that there is.
    if name := next((name for name in ("general", "held_out_replay", "synthetic") if name in entries), None):
        general = figures["general"] = entries[name] | {"is_synthetic": name == "synthetic"}
        if "rtfx" in general["after"]:
            before, after = general["before"]["rtfx"], general["after"]["rtfx"]
            figures["speed"] = {"ratio": round(after / before, 2), "before": before, "after": after}
    return figures


def _skipped_rows(evaluator: FinalEvaluator) -> dict[str, list[dict[str, str]]]:
    data = evaluator.data
    skipped = {setting: list(problems) for setting, problems in data.distillation.problems.items()}
    for corpus in dict.fromkeys(filter(None, (data.train_corpus, data.val_corpus, data.test_corpus))):
        skipped.setdefault(corpus.setting, []).extend((corpus.skipped_elsewhere | corpus.skipped).values())
    return {setting: [*map(dataclasses.asdict, problems)] for setting, problems in skipped.items()}


def _verdict(history: Sequence[dict[str, Any]], metric: str) -> str:
    """How the best trained model compares with the starting one on validation."""
    start, trained = merit(history[0], metric), min(merit(scores, metric) for scores in history[1:])
    return "better" if trained < start else "worse" if trained > start else "same"


def _corrected_examples(
    before: Sequence[Utterance], after: Sequence[Utterance], normalizer: str
) -> list[dict[str, str]]:
    """Short sentences that training improved, each once: those now right, then by errors removed."""
    earlier = {utterance.where: utterance for utterance in before}
    ranked: dict[str, tuple[tuple[bool, int], dict[str, str]]] = {}
    for new in after:
        old = earlier.get(new.where)
        if old is not None and max(len(old.prediction), len(new.reference)) <= _MAX_EXAMPLE_CHARS:
            old_errors, new_errors = (count_errors(*words_of(u, normalizer))[0] for u in (old, new))
            if new_errors < old_errors:
                example = {"reference": new.reference, "before": old.prediction, "after": new.prediction}
                ranked.setdefault(new.reference, ((new_errors == 0, old_errors - new_errors), example))
    return [
        example for _, example in heapq.nlargest(_NUM_EXAMPLES, ranked.values(), key=lambda item: item[0])
    ]


def describe(report: dict[str, Any], out: Path) -> Iterator[str]:
    """The lines that end a run in the terminal. `out` is the run's folder."""
    yield ""
    yield from _table(report)
    for example in report["examples"]:
        yield ""
        yield from (f"  {name + ':':11}{example[name]}" for name in ("reference", "before", "after"))
    yield ""
    yield from _cautions(report)
    yield from _on_regressions(report)
    yield from _on_recipes(report, out)
    if report.get("loading"):
        yield from _loading(report["loading"])
    if average := report["validation"].get("average"):
        yield f"The average of steps {', '.join(map(str, average['steps']))} is in {out / 'average'}."
    yield f"The best model is in {out / 'model'}, and the figures in {out / 'report.json'}. Next:"
    yield f"  {_next_command(report, out)}"


def _table(report: dict[str, Any]) -> Iterator[str]:
    rows = [row for row in _rows(report) if row[2]["wer"] is not None]
    has_written = any("written_wer" in scores for _, _, scores in rows)
    yield f"{'':35}{'WER':>8}  {'95% interval':16}{'CER':>7}" + (f"{'As written':>12}" if has_written else "")
    for data, label, scores in rows:
        yield _line(f"{data:18}{label}", scores)
        yield from (_line(f"{'':20}{name}", own) for name, own in scores.get("sources", {}).items())
    validation, test, general = report["validation"]["after"], report["test"], _own_general(report)
    is_student = report["verdict"] == "taught"
    sizes = [f"{counted(validation['num_utterances'], 'validation utterance')}"]
    sizes += [] if test is None else [counted(test["after"]["num_utterances"], "test utterance")]
    sizes += (
        [] if general is None or is_student else [f"{general['after']['num_utterances']:,} of general speech"]
    )
    yield f"From {' and '.join(sizes)}. Normaliser: {validation['normalizer']}."
    if report.get("other_languages"):
        yield "The other languages are synthetic too, in robotic voices: only a large change means anything."
    if report.get("is_restyled"):
        yield "As written ignores case and punctuation where your text has none."
    if is_student or (general is not None and general["measure"] == "drift"):
        yield "Drift is the error rate against the starting model's own text."


def _rows(report: dict[str, Any]) -> list[tuple[str, str, dict[str, Any]]]:
    """Each row of the table: the name of the data, that of the model, and the scores."""
    validation, general, is_student = (
        report["validation"],
        _own_general(report),
        report["verdict"] == "taught",
    )
    rows = [] if is_student else [("Validation", "before", validation["before"])]
    if report["best_step"]:
        rows.append(
            ("Drift" if is_student else "", f"after (step {report['best_step']})", validation["after"])
        )
    if report["best_step"] != report["steps"]:
        rows.append(("", f"last step ({report['steps']})", validation["last"]))
    if validation.get("average"):
        rows.append(("", f"average of {len(validation['average']['steps'])}", validation["average"]))
    rows += _compared("Test", report["test"]) + _compared("Joined clips", report.get("joined"))
    # A student's drift on its own clips is in the table already.
    if general is not None and (
        general["measure"] == "wer" or not is_student or report.get("replay_seconds")
    ):
        rows += _compared("General", general)
    rows += _compared("Synthetic general", report.get("synthetic"))
    return rows + _compared("Other languages", report.get("other_languages"))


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


def _line(label: str, scores: dict[str, Any]) -> str:
    # One utterance shows nothing of the spread.
    interval = "{:.1f} to {:.1f}".format(*scores["wer_interval"]) * (scores["num_utterances"] > 1)
    raw = f"{scores['written_wer']:11.2f}%" if "written_wer" in scores else ""
    return f"{label:35}{scores['wer']:7.2f}%  {interval:15} {scores['cer']:6.2f}%{raw}"


def _cautions(report: dict[str, Any]) -> Iterator[str]:
    metric, test = _METRIC_NAMES[report["metric"]], report["test"]
    if report["verdict"] == "worse":
        yield f"Training made the validation {metric} worse, so the model kept is the starting one."
        yield "Check that the texts match their audio, or try a lower optim.lr or more data."
    elif report["verdict"] == "same":
        yield f"Training did not change the validation {metric}."
    if test is not None and (test["after"]["wer"] or 0) > (test["before"]["wer"] or 0):
        yield "Training made the test WER worse."
    if (num_words := report["validation"]["after"]["num_words"]) < _FEW_WORDS:
        yield f"Validation has only {counted(num_words, 'word')}, so its figures are rough."
    for setting, problems in report["skipped"].items():
        if problems:
            yield f"Skipped {counted(len(problems), 'row')} of {setting}. report.json names each."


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
