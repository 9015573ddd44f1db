"""The report's part on `data.text`: the terms that are found and the false alarms, before and after."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nemo_like.data.sources import read_rows
from nemo_like.inference.evaluate import evaluate_rows
from nemo_like.inference.options import DecodeOptions
from nemo_like.logging import counted, quietly
from nemo_like.model import Model
from nemo_like.text.metrics import Utterance, score_terms
from nemo_like.training.retention import without_warnings
from nemo_like.training.spoken_text import SpokenText, real_only
from nemo_like.training.table import Table

_NUM_NAMED = 20

# The starting model's utterances, and the trained one's.
BeforeAndAfter = tuple[Sequence[Utterance], Sequence[Utterance]]


class TermTest:
    """Counts the terms in the synthetic test speech. Making it decodes that with the starting model."""

    def __init__(self, spoken: SpokenText, start: Model) -> None:
        self._description = spoken.description
        with quietly():
            self._rows = read_rows(spoken.manifest("test"), with_text=True)
        self._before = self._decode(start, "Testing the starting model on the terms")

    def _decode(self, model: Model, stage: str) -> list[Utterance]:
        with without_warnings():
            return evaluate_rows(model, self._rows, DecodeOptions(), stage=stage).utterances

    def measure(self, model: Model, scored: Mapping[str, BeforeAndAfter]) -> dict[str, Any]:
        """report.json's `terms`. `scored` has the run's other decoded speech, by its setting."""
        sets = {"synthetic": (self._before, self._decode(model, "Testing the best model on the terms"))}
        for setting, pair in scored.items():
            before, after = map(real_only, pair)
            if after:
                sets[setting] = before, after
        return {
            "num_terms": len(terms := self._description["terms"]),
            "are_listed": self._description["are_terms_listed"],
            "test_voice": self._description["test_voice"],
            "is_voice_held_out": self._description["test_voice"] not in self._description["voices"],
            **compare_terms(terms, sets),
        }


def compare_terms(terms: Sequence[str], sets: Mapping[str, BeforeAndAfter]) -> dict[str, Any]:
    """The figures on each set, and the terms that the trained model finds at most half of the time.

    A term is judged on the last of the sets in which it is spoken, so real speech comes after synthetic.
    """
    figures, is_learnt = {}, dict[str, bool]()
    for name, (before, after) in sets.items():
        old, new = score_terms(before, terms), score_terms(after, terms)
        figures[name] = {"before": _with_found(old), "after": _with_found(new)}
        # Silence misses every term that is spoken.
        silence = [Utterance(one.where, one.reference, "", one.language) for one in after]
        is_learnt |= {entry["term"]: True for entry in score_terms(silence, terms)["missed"]}
        is_learnt |= {one["term"]: 2 * one["num_missed"] < one["num_occurrences"] for one in new["missed"]}
    return {"sets": figures, "not_learnt": [term for term in terms if not is_learnt.get(term, True)]}


def _with_found(scores: dict[str, Any]) -> dict[str, Any]:
    return {"num_found": scores["num_occurrences"] - scores["num_missed"], **scores}


def term_table(terms: Mapping[str, Any], speech: Path) -> Table:
    """The table for report.json's `terms`. `speech` is the run's folder of spoken text."""
    rows = [
        [label, stage, f"{own['num_found']:,} of {own['num_occurrences']:,}", f"{own['num_false_alarms']:,}"]
        for name, entry in terms["sets"].items()
        for label, (stage, own) in zip(
            (name.replace("synthetic", "Synthetic"), ""), entry.items(), strict=True
        )
    ]
    count = counted(terms["num_terms"], "term" if terms["are_listed"] else "rare word")
    return Table(
        "The terms of data.text", [count, "", ">Found", ">False alarms"], rows, [*_notes(terms, speech)]
    )


def _notes(terms: Mapping[str, Any], speech: Path) -> Iterator[str]:
    if terms["is_voice_held_out"]:
        held_out = f"Its sentences and its voice, {terms['test_voice']}, were not trained on."
    else:
        held_out = "Its sentences are new, but its only voice was trained on: name more in data.voices."
    yield f"The speech of data.text is synthetic, and easier than real speech. {held_out}"
    if not any(own["after"]["num_occurrences"] for name, own in terms["sets"].items() if name != "synthetic"):
        yield "No real speech with the terms was scored. Give some as data.test."
    if not_learnt := terms["not_learnt"]:
        more = f", and {len(not_learnt) - _NUM_NAMED:,} more in report.json" * (len(not_learnt) > _NUM_NAMED)
        yield f"Not learnt: {', '.join(not_learnt[:_NUM_NAMED])}{more}."
        yield "Give each a line of its own, and respell any that is said wrongly: 'Siobhan = shivawn'."
    manifest = speech / "train.jsonl"
    path = f"./{manifest}" if str(manifest).startswith("-") else str(manifest)
    yield f"To hear the speech: {shlex.join(['nemo-like', 'view', path])}"
