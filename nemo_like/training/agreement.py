"""Scores against a teacher's labels, which are agreement and must never be called error rates.

Inside a run they are worked out as error rates are, so that one code ranks models either way. They are
renamed wherever they leave it: for the loggers, the terminal and report.json.
"""

from collections.abc import Mapping
from typing import Any

AGREEMENT = "agreement"
NAMES = {
    "wer": AGREEMENT,
    "cer": "character_agreement",
    "raw_wer": "raw_agreement",
    "written_wer": "written_agreement",
}


def agreement_of(error_rate: float | None) -> float | None:
    """In percent. A text that loops can have more errors than the label has words."""
    return None if error_rate is None else round(max(100 - error_rate, 0.0), 4)


def as_agreement(scores: Any) -> Any:
    """The same figures, at any depth, with each error rate as an agreement."""
    if isinstance(scores, list):
        return [*map(as_agreement, scores)]
    if not isinstance(scores, Mapping):
        return scores
    renamed = {}
    for key, value in scores.items():
        rate = next((name for name in NAMES if key == name or key.startswith(f"{name}_")), None)
        if rate is None:
            # A source's name is the user's own, and may be any word.
            is_named = key == "sources"
            renamed[key] = (
                {n: as_agreement(own) for n, own in value.items()} if is_named else as_agreement(value)
            )
        elif isinstance(value, Mapping):
            renamed[key.replace(rate, NAMES[rate])] = {name: agreement_of(own) for name, own in value.items()}
        elif isinstance(value, list | tuple):
            renamed[key.replace(rate, NAMES[rate])] = [*map(agreement_of, reversed(value))]
        else:
            renamed[key.replace(rate, NAMES[rate])] = agreement_of(value)
    return renamed


def changes_as_agreement(changes: Mapping[str, Any]) -> dict[str, Any]:
    """The result of `compare`, where a difference is then better the higher it is."""
    if changes["difference"] is None:
        return {**changes, "rate": NAMES[changes["rate"]]}
    low, high = changes["difference_interval"]
    return {
        **changes,
        "rate": NAMES[changes["rate"]],
        "before": agreement_of(changes["before"]),
        "after": agreement_of(changes["after"]),
        "difference": 0 - changes["difference"],
        "difference_interval": [0 - high, 0 - low],
    }


def describe_rate(scores: Mapping[str, Any], measure: str) -> str:
    """A validation's main figure, as a part of a sentence."""
    if measure == AGREEMENT:
        return f"{agreement_of(scores['wer']):.2f}% agreement with the teacher"
    return f"validation WER {scores['wer']:.2f}%"
