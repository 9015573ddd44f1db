"""The end of a run: saves the chosen model, and gathers report.json. `summary.py` puts that into words."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from nemo_like.text.comparison import compare
from nemo_like.text.metrics import Utterance
from nemo_like.training.agreement import AGREEMENT, NAMES, as_agreement, changes_as_agreement
from nemo_like.training.blend import Candidate, ModelSelector
from nemo_like.training.candidates import AdaptedCandidates
from nemo_like.training.checkpoint import BestModelCheckpoint
from nemo_like.training.retention import FinalEvaluator, Retention, RetentionSuite, without_warnings
from nemo_like.training.run_folder import RunFolder
from nemo_like.training.sources import RunSources
from nemo_like.training.spoken_text import real_only
from nemo_like.training.term_report import TermTest

FORMAT_VERSION = 1

_HISTORY_KEYS = ("step", "window", "wer", "cer", "loss", "wer_by_window", "sources")
_NUM_EXAMPLES = 3
_MAX_EXAMPLE_CHARS = 300

# The starting model's utterances and a trained one's.
_Both = tuple[Sequence[Utterance], Sequence[Utterance]]


def finish_run(
    evaluator: FinalEvaluator,
    saved: BestModelCheckpoint,
    folder: RunFolder,
    sources: RunSources,
    *,
    evaluates: bool,
) -> dict[str, Any]:
    """Chooses, saves and tests the run's model, and returns the content of report.json.

    Without `evaluates`, as on every rank but the first, nothing is decoded or saved, and the report has only
    what training itself measured.
    """
    assert saved.first is not None and saved.best is not None
    settings, module, data, history = evaluator.settings, evaluator.module, evaluator.data, saved.history
    validation: dict[str, Any] = {
        "measure": "drift" if data.is_student else data.corpora.val.measure,
        "before": saved.first.scores,
        "after": saved.best.scores,
        "last": history[-1],
        "average": None,
    }
    tested: dict[str, Any] = dict.fromkeys(
        ("test", "joined", "general", "synthetic", "other_languages", "blend", "speed", "terms")
    )
    tested["worse_at"] = []
    if evaluates:
        if settings.checkpoint.average:
            validation["average"] = _save_average(evaluator, saved.kept_steps(), folder)
        start, chosen, figures = _choose_and_test(evaluator, saved, folder, sources)
        validation |= {"before": start.validation.scores, "after": chosen.validation.scores}
        tested |= figures
    else:
        tested["changes"] = _changes(evaluator, "validation", (saved.first.utterances, saved.best.utterances))
    kept, changes = validation["after"], tested["changes"]
    seconds = None if data.is_sequential else round(float(data.train_durations.sum()), 1)
    report = {
        "format_version": FORMAT_VERSION,
        "pretrained": settings.model.pretrained,
        "language": data.language,
        "main_prompt": json.loads(data.train_corpus.stats.prompts.most_common(1)[0][0]),
        "metric": module.metric,
        "verdict": "taught" if data.is_student else changes["verdict"],
        "steps": history[-1]["step"],
        "best_step": kept["step"],
        "window": kept["window"],
        "num_train_rows": None if data.is_sequential else len(data.train_rows),
        "num_val_rows": len(data.val_rows),
        "held_out_by": data.held_out_by,
        "validation": validation,
        **tested,
        "examples": _examples(changes) if kept["step"] else [],
        "teacher": sources.teacher_entry(),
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
    return report | _agreements(report)


def _agreements(report: dict[str, Any]) -> dict[str, Any]:
    """The entries that were scored against a teacher's labels, under the names that say so."""
    entries = {}
    if report["validation"]["measure"] == AGREEMENT:
        entries = {name: as_agreement(report[name]) for name in ("validation", "history", "blend")}
        entries["joined"] = report["joined"] and as_agreement(report["joined"]) | {"measure": AGREEMENT}
        entries["metric"] = NAMES.get(report["metric"], report["metric"])
    if report["test"] and report["test"]["measure"] == AGREEMENT:
        entries["test"] = as_agreement(report["test"])
    return entries


def _save_average(evaluator: FinalEvaluator, steps: list[int], folder: RunFolder) -> dict[str, Any] | None:
    """Saves the mean of the steps' models, and returns its validation's scores."""
    if not steps:
        return None
    evaluator.candidates.save(folder.average, *steps)
    validation = evaluator.validate(evaluator.candidates.model(*steps), "Validating the average")
    return validation.scores | {"steps": sorted(steps)}


def _choose_and_test(
    evaluator: FinalEvaluator, saved: BestModelCheckpoint, folder: RunFolder, sources: RunSources
) -> tuple[Candidate, Candidate, dict[str, Any]]:
    """The starting model, the chosen one, and the report's figures on speech other than validation's."""
    assert saved.first is not None
    settings, suite = evaluator.settings, RetentionSuite(evaluator, saved.first)
    val, test = evaluator.data.corpora.val, evaluator.data.corpora.test
    # The starting model does all its work first, since the others take its place.
    if test is not None:
        with without_warnings():
            old = evaluator.evaluate(evaluator.start, test.corpus, test.rows, "Testing the starting model")
    terms = None if sources.spoken is None else TermTest(sources.spoken, evaluator.start)
    selector = ModelSelector(evaluator, suite, saved)
    chosen, retention = selector.choose()
    model = evaluator.candidates.model(chosen.step, alpha=chosen.alpha)
    _save_chosen(evaluator, saved, folder, chosen)
    figures = _retention_figures(retention, suite.measure_general(model))
    if settings.model.pretrained is None:  # It had nothing to lose.
        figures["worse_at"] = []
    if settings.model.blend != 1 and chosen.step:
        figures["blend"] = {"share": chosen.alpha, "tried": list(selector.tried.values())}

    validated: _Both = (selector.start.validation.utterances, chosen.validation.utterances)
    with_true_text = {"data.val": validated} if val.measure != AGREEMENT else {}
    if test is not None:
        new = evaluator.evaluate(model, test.corpus, test.rows, "Testing the best model")
        test.corpus.skipped.update({problem.where: problem for problem in new.problems})
        figures["test"] = {"measure": test.measure, "held_out_by": test.held_out_by}
        figures["test"] |= {"before": old.scores, "after": new.scores}
        if test.measure != AGREEMENT:
            with_true_text["data.test"] = (old.utterances, new.utterances)
    if terms is not None:
        figures["terms"] = terms.measure(model, with_true_text)
    # Validation chose the model, and so flatters it.
    if test is not None and chosen.step:
        figures["changes"] = _changes(evaluator, "test", (old.utterances, new.utterances))
    else:
        figures["changes"] = _changes(evaluator, "validation", _paired(evaluator, saved, chosen, validated))
    return selector.start, chosen, figures


def _paired(evaluator: FinalEvaluator, saved: BestModelCheckpoint, chosen: Candidate, known: _Both) -> _Both:
    """The validations that the verdict rests on. If the starting model was kept, the best trained one's."""

    def validated(step: int, alpha: float = 1.0) -> list[Utterance]:
        return evaluator.validate(evaluator.candidates.model(step, alpha=alpha), "Comparing").utterances

    (before, after), step = known, chosen.step or next(iter(saved.kept_steps()), 0)
    if step != chosen.step:
        after = validated(step)
    # A resumed run's stored rows have other names if its data has moved.
    if {one.where for one in before}.isdisjoint(one.where for one in after):
        return validated(0), validated(step, chosen.alpha)
    return before, after


def _changes(evaluator: FinalEvaluator, data: str, both: _Both) -> dict[str, Any]:
    """The paired test on `data`, which is validation or test."""
    corpora, rate = evaluator.data.corpora, evaluator.module.metric.replace("loss", "wer")
    if data == "validation" and evaluator.data.is_student:  # Its references are the starting model's text.
        start = [dataclasses.replace(one, prediction=one.reference) for one in both[1]]
        drift = {"data": data, "measure": "drift", "verdict": "taught"}
        return compare(start, both[1], evaluator.normalizer, rate) | drift
    measure = corpora.test.measure if data == "test" and corpora.test is not None else corpora.val.measure
    # A gain on the spoken data.text must not hide a loss on real speech.
    before, after = map(real_only, both)
    changes = compare(*((before, after) if after else both), evaluator.normalizer, rate)
    changes |= {"data": data, "measure": measure, "is_synthetic": bool(both[1]) and not after}
    return changes_as_agreement(changes) if measure == AGREEMENT else changes


def _examples(changes: dict[str, Any]) -> list[dict[str, str]]:
    """Short sentences that training improved, those that it got right first."""
    texts = (
        {name: row[name] for name in ("reference", "before", "after")}
        for row in sorted(changes["mended"]["rows"], key=lambda row: row["errors_after"] > 0)
    )
    return [own for own in texts if max(map(len, own.values())) <= _MAX_EXAMPLE_CHARS][:_NUM_EXAMPLES]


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
    for corpus in data.corpora.distinct:
        skipped.setdefault(corpus.setting, []).extend((corpus.skipped_elsewhere | corpus.skipped).values())
    return {setting: [*map(dataclasses.asdict, problems)] for setting, problems in skipped.items()}
