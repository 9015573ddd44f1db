"""report.json, and the before-and-after table that ends a run."""

import dataclasses
import heapq
import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from nemo_like.formats import peft
from nemo_like.formats.load import load_model
from nemo_like.logging import counted
from nemo_like.model import Model
from nemo_like.text.metrics import Utterance, count_errors, words_of
from nemo_like.training.blend import Candidate, Choice, Examiner, without_warnings
from nemo_like.training.checkpoint import BestModelCheckpoint, save_model
from nemo_like.training.preparation import Prepared
from nemo_like.training.retention import Kept, is_clearly_worse, listed_losses
from nemo_like.training.run_folder import RunFolder
from nemo_like.training.validation import merit

FORMAT_VERSION = 1
HISTORY_KEYS = ("step", "window", "wer", "cer", "loss", "wer_by_window", "sources")

_NUM_EXAMPLES = 3
_MAX_EXAMPLE_CHARS = 300
_FEW_WORDS = 200
# Even a model as good as the starting one writes a few words in a hundred differently.
_WORRYING_DRIFT = 5.0
_FLAGS = {"source_lang": "--language", "target_lang": "--target-language"}
_LABELS = {"wer": "WER", "cer": "CER", "raw_wer": "raw WER", "loss": "loss"}


def corrected_examples(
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


def verdict(history: Sequence[dict[str, Any]], metric: str) -> str:
    """How the best trained model compares with the starting one on validation."""
    start, trained = merit(history[0], metric), min(merit(scores, metric) for scores in history[1:])
    return "better" if trained < start else "worse" if trained > start else "same"


def _line(label: str, scores: dict[str, Any]) -> str:
    # One utterance shows nothing of the spread.
    interval = "{:.1f} to {:.1f}".format(*scores["wer_interval"]) * (scores["num_utterances"] > 1)
    raw = f"{scores['written_wer']:11.2f}%" if "written_wer" in scores else ""
    return f"{label:35}{scores['wer']:7.2f}%  {interval:15} {scores['cer']:6.2f}%{raw}"


def _loading(seconds: dict[str, float]) -> Iterator[str]:
    stages = {name: value for name, value in seconds.items() if name not in ("waited", "training")}
    total = sum(stages.values())
    shares = ", ".join(f"{name} {value / (total or 1):.0%}" for name, value in stages.items())
    yield f"Loading took {total:.1f} s: {shares}."
    yield f"The trainer waited for data for {seconds['waited']:.1f} s of its {seconds['training']:.1f} s."


def _compared(name: str, entry: dict[str, Any] | None) -> list[tuple[str, str, dict[str, Any]]]:
    if entry is None:
        return []
    if entry.get("measure") == "drift":
        return [(name, "drift", entry["after"])]
    return [(name, "before", entry["before"]), ("", "after", entry["after"])]


def _own_general(report: dict[str, Any]) -> dict[str, Any] | None:
    general = report.get("general")
    return None if general is None or general.get("is_synthetic") else general


def _rows(report: dict[str, Any]) -> list[tuple[str, str, dict[str, Any]]]:
    validation, general, is_taught = report["validation"], _own_general(report), report["verdict"] == "taught"
    rows = [] if is_taught else [("Validation", "before", validation["before"])]
    if report["best_step"]:
        rows.append(
            ("Drift" if is_taught else "", f"after (step {report['best_step']})", validation["after"])
        )
    if report["best_step"] != report["steps"]:
        rows.append(("", f"last step ({report['steps']})", validation["last"]))
    if validation.get("average"):
        rows.append(("", f"average of {len(validation['average']['steps'])}", validation["average"]))
    rows += _compared("Test", report["test"]) + _compared("Joined clips", report.get("joined"))
    # A student's drift on its own clips is in the table already.
    if general is not None and (general["measure"] == "wer" or not is_taught or report.get("replay_seconds")):
        rows += _compared("General", general)
    rows += _compared("Synthetic general", report.get("synthetic"))
    return rows + _compared("Other languages", report.get("other_languages"))


def _table(report: dict[str, Any]) -> Iterator[str]:
    rows = [row for row in _rows(report) if row[2]["wer"] is not None]
    has_written = any("written_wer" in scores for _, _, scores in rows)
    yield f"{'':35}{'WER':>8}  {'95% interval':16}{'CER':>7}" + (f"{'As written':>12}" if has_written else "")
    for data, label, scores in rows:
        yield _line(f"{data:18}{label}", scores)
        yield from (_line(f"{'':20}{name}", own) for name, own in scores.get("sources", {}).items())
    validation, test, general = report["validation"]["after"], report["test"], _own_general(report)
    is_taught = report["verdict"] == "taught"
    sizes = [f"{counted(validation['num_utterances'], 'validation utterance')}"]
    sizes += [] if test is None else [counted(test["after"]["num_utterances"], "test utterance")]
    sizes += (
        [] if general is None or is_taught else [f"{general['after']['num_utterances']:,} of general speech"]
    )
    yield f"From {' and '.join(sizes)}. Normaliser: {validation['normalizer']}."
    if report.get("other_languages"):
        yield "The other languages are synthetic too, in robotic voices: only a large change means anything."
    if report.get("is_restyled"):
        yield "As written ignores case and punctuation where your text has none."
    if is_taught or (general is not None and general["measure"] == "drift"):
        yield "Drift is the error rate against the starting model's own text."


def _on_recipes(report: dict[str, Any], out: Path) -> Iterator[str]:
    blend, speed = report.get("blend"), report.get("speed")
    if blend is not None and blend["share"] < 1:
        yield f"The model is a blend of the starting weights and {blend['share']:.0%} of the trained ones."
    if speed is not None:
        yield f"It transcribes the held-out clips {speed['ratio']:.1f} times as fast as the starting model."
    if report.get("has_adapter"):
        share = report["num_trained_parameters"] / report["num_parameters"]
        yield f"The adapter, {share:.1%} of the parameters, is in {out / 'adapter'}."


def _on_losses(report: dict[str, Any]) -> Iterator[str]:
    if report["verdict"] == "taught":
        remedy = "More speech in data.train, in every language that you need, brings the student closer."
    elif report.get("replay_seconds"):
        remedy = "A larger data.replay_ratio, real speech as data.replay, or a shorter run keeps more."
    else:
        remedy = "A new run with replay keeps more: leave out recipe=plain and data.replay=none."
    if worse_at := report.get("worse_at"):
        losses = listed_losses(worse_at)
        yield f"Warning: the model is clearly worse than the starting one at {losses}. {remedy}"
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


def _cautions(report: dict[str, Any]) -> Iterator[str]:
    metric, test = _LABELS[report["metric"]], report["test"]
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


def describe(report: dict[str, Any], out: Path) -> Iterator[str]:
    yield ""
    yield from _table(report)
    for example in report["examples"]:
        yield ""
        yield from (f"  {name + ':':11}{example[name]}" for name in ("reference", "before", "after"))
    yield ""
    yield from _cautions(report)
    yield from _on_losses(report)
    yield from _on_recipes(report, out)
    if report.get("loading"):
        yield from _loading(report["loading"])
    if average := report["validation"].get("average"):
        yield f"The average of steps {', '.join(map(str, average['steps']))} is in {out / 'average'}."
    yield f"The best model is in {out / 'model'}, and the figures in {out / 'report.json'}. Next:"
    yield f"  {next_command(report, out)}"


def next_command(report: dict[str, Any], out: Path) -> str:
    flags: list[str] = []
    for name, value in report["main_prompt"].items():
        flags += [_FLAGS[name], value] if name in _FLAGS else ["--slot", f"{name}={value}"]
    folder = f"./{out}" if str(out).startswith("-") else str(out)
    return shlex.join(["nemo-like", "transcribe", folder, "YOUR_AUDIO", *flags])


def _save(
    run: Prepared, keeper: BestModelCheckpoint, folder: RunFolder, chosen: Candidate, model: Model
) -> Model:
    """Returns the model as it now lies in the folder."""
    assert keeper.best is not None
    if (chosen.step, chosen.share) != (keeper.best.scores["step"], 1):
        save_model(model, folder.model)
        model = load_model(folder.model)
    if run.module.lora is not None and chosen.step:
        adapter = peft.read_adapter(keeper.path(chosen.step), model)[0].blended(chosen.share, model)
        save_model(model, folder.adapter, dataclasses.replace(adapter, base=str(run.module.model.origin)))
    return model


def _general(examiner: Examiner, model: Model, kept: Kept, normalizer: str) -> dict[str, Any]:
    """The report's figures for speech that was not trained on. `general` is the user's, if there is any."""
    entries = {name: kept.entries.get(name) for name in ("synthetic", "other_languages", "joined")}
    general, worse_at = kept.entries.get("held_out_replay"), list(kept.losses)
    if (given := examiner.general()) is not None:
        after = given.after(model)
        general = given.entry(after)
        if given.measure == "wer" and is_clearly_worse(given.before.utterances, after.utterances, normalizer):
            worse_at.append("general")
    own, synthetic = general and general | {"is_synthetic": False}, entries["synthetic"]
    return entries | {
        "general": own or (synthetic and synthetic | {"is_synthetic": True}),
        "worse_at": worse_at,
    }


def finish(
    run: Prepared, keeper: BestModelCheckpoint, folder: RunFolder, device: torch.device
) -> dict[str, Any]:
    """Finishes the model, and returns the parts of the report that need it to be decoded again."""
    settings, examiner = run.settings, Examiner(run, device)
    found: dict[str, Any] = {}
    if settings.checkpoint.average:
        average, steps = keeper.save_average(run.module.model)
        found["average"] = examiner.validate(average, "Validating the average").scores | {"steps": steps}
    with without_warnings():
        choice = Choice(run, examiner, keeper, folder)
    chosen, kept = choice.make()
    model = examiner.placed(_save(run, keeper, folder, chosen, choice.model(chosen.step, chosen.share)))
    found |= {"before": choice.first.validation, "after": chosen.validation}
    if settings.model.blend != 1 and chosen.step:
        found["blend"] = {"share": chosen.share, "tried": list(choice.tried.values())}
    found |= _general(examiner, model, kept, settings.validation.normalizer)
    if settings.model.pretrained is None:  # It had nothing to lose.
        found["worse_at"] = []
    if "rtfx" in (found["general"] or {}).get("after", {}):
        rates = {moment: found["general"][moment]["rtfx"] for moment in ("before", "after")}
        found["speed"] = {"ratio": round(rates["after"] / rates["before"], 2), **rates}
    compared = (choice.first.utterances, chosen.utterances)
    if run.test is not None:
        with without_warnings():
            old = examiner.score(examiner.start, run.test, run.test.usable, "Testing the starting model")
        new = examiner.score(model, run.test, run.test.usable, "Testing the best model")
        found["test"], compared = (
            {"before": old.scores, "after": new.scores},
            (old.utterances, new.utterances),
        )
        run.test.skipped |= {problem.where: problem for problem in new.problems}
    return found | {"examples": corrected_examples(*compared, settings.validation.normalizer)}


_MEASURED = ("test", "joined", "general", "synthetic", "other_languages", "blend", "speed")


def conclude(
    run: Prepared, keeper: BestModelCheckpoint, folder: RunFolder, device: torch.device | None
) -> dict[str, Any]:
    """With no `device` nothing more is scored: that is for the first rank alone."""
    first, best, history, data = keeper.first, keeper.best, keeper.history, run.data
    assert first is not None and best is not None
    found = {} if device is None else finish(run, keeper, folder, device)
    metric, is_taught = run.module.metric, run.settings.teacher.labels_train
    kept = found.get("after", best.scores)
    skipped = {setting: list(problems) for setting, problems in run.course.problems.items()}
    for corpus in dict.fromkeys(filter(None, (data.train_corpus, data.val_corpus, run.test))):
        skipped.setdefault(corpus.setting, []).extend((corpus.skipped_elsewhere | corpus.skipped).values())
    seconds = None if data.batching.is_sequential else round(float(data.batching.durations.sum()), 1)
    return {
        "format_version": FORMAT_VERSION,
        "pretrained": run.settings.model.pretrained,
        "language": data.language,
        "main_prompt": json.loads(data.train_corpus.stats.prompts.most_common(1)[0][0]),
        "metric": metric,
        "verdict": "taught" if is_taught else verdict(history, metric),
        "steps": history[-1]["step"],
        "best_step": kept["step"],
        "window": kept["window"],
        "num_train_rows": None if data.batching.is_sequential else len(data.train_rows),
        "num_val_rows": len(data.val_rows),
        "held_out_by": data.held_out_by,
        "validation": {
            "before": found.get("before", first.scores),
            "after": kept,
            "last": history[-1],
            "average": found.get("average"),
        },
        **{key: found.get(key) for key in _MEASURED},
        "worse_at": found.get("worse_at", []),
        "is_restyled": bool(data.train_style),
        "num_parameters": run.module.model.num_parameters,
        "num_trained_parameters": run.module.num_trained_parameters,
        "train_seconds": run.course.student_seconds() or seconds,
        "replay_seconds": data.replay and data.replay.speech.seconds,
        "has_adapter": run.module.lora is not None and bool(kept["step"]),
        "history": [{key: scores[key] for key in HISTORY_KEYS if key in scores} for scores in history],
        "examples": found.get("examples", []),
        "filtered": data.train_corpus.filtered,
        "skipped": {setting: [*map(dataclasses.asdict, problems)] for setting, problems in skipped.items()},
    }
