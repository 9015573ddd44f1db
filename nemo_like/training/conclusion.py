"""Gathers the content of a finished run's report."""

import dataclasses
import json
from typing import Any

import torch

from nemo_like.training import report as reporting
from nemo_like.training.best import KeepBest
from nemo_like.training.finishing import finish
from nemo_like.training.folder import RunFolder
from nemo_like.training.preparation import Prepared

_MEASURED = ("test", "joined", "general", "synthetic", "other_languages", "blend", "speed")


def conclude(
    run: Prepared, keeper: KeepBest, folder: RunFolder, device: torch.device | None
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
        "format_version": reporting.FORMAT_VERSION,
        "pretrained": run.settings.model.pretrained,
        "language": data.language,
        "main_prompt": json.loads(data.train_corpus.survey.facts.prompts.most_common(1)[0][0]),
        "metric": metric,
        "verdict": "taught" if is_taught else reporting.verdict(history, metric),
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
        "history": [
            {key: scores[key] for key in reporting.HISTORY_KEYS if key in scores} for scores in history
        ],
        "examples": found.get("examples", []),
        "filtered": data.train_corpus.filtered,
        "skipped": {setting: [*map(dataclasses.asdict, problems)] for setting, problems in skipped.items()},
    }
