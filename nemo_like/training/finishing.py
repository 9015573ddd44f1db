"""What follows the last step: the choice of the model, the average, the adapter, and the last scores."""

import dataclasses
from typing import Any

import torch

from nemo_like.formats import peft
from nemo_like.formats.models import load_model
from nemo_like.model import Model
from nemo_like.training import report as reporting
from nemo_like.training.best import KeepBest, save
from nemo_like.training.choosing import Candidate, Choice
from nemo_like.training.examining import Examiner, without_warnings
from nemo_like.training.folder import RunFolder
from nemo_like.training.keeping import Kept, is_clearly_worse
from nemo_like.training.preparation import Prepared


def _save(run: Prepared, keeper: KeepBest, folder: RunFolder, chosen: Candidate, model: Model) -> Model:
    """Returns the model as it now lies in the folder."""
    assert keeper.best is not None
    if (chosen.step, chosen.share) != (keeper.best.scores["step"], 1):
        save(model, folder.model)
        model = load_model(folder.model)
    if run.module.lora is not None and chosen.step:
        adapter = peft.read_adapter(keeper.path(chosen.step), model)[0].blended(chosen.share, model)
        save(model, folder.adapter, dataclasses.replace(adapter, base=str(run.module.model.origin)))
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


def finish(run: Prepared, keeper: KeepBest, folder: RunFolder, device: torch.device) -> dict[str, Any]:
    """Finishes the model, and returns the parts of the report that need it to be decoded again."""
    settings, examiner = run.settings, Examiner(run, device)
    found: dict[str, Any] = {}
    if settings.checkpoint.average:
        average, steps = keeper.average(run.module.model)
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
    return found | {"examples": reporting.corrected_examples(*compared, settings.validation.normalizer)}
