"""Compares two models' predictions for the same rows: which is better, how surely, and what changed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nemo_like.logging import counted
from nemo_like.text.alignment import word_diff
from nemo_like.text.intervals import ENOUGH_TO_RESAMPLE, chance_margin, difference_interval, pooled_rate
from nemo_like.text.metrics import Confusion, ScoredUtterance, Utterance, score_utterance

_NUM_LISTED = 10
_RATE_NAMES = {"wer": "WER", "cer": "CER", "raw_wer": "raw WER"}

# One row, as the earlier model has it and as the later one does.
Pair = tuple[ScoredUtterance, ScoredUtterance]
# Each utterance's word errors and reference words, by its `where`.
ErrorCounts = dict[str, tuple[int, int]]


def compare(
    before: Sequence[Utterance], after: Sequence[Utterance], normalizer: str, rate: str = "wer"
) -> dict[str, Any]:
    """`paired_test` and `changes`, on the utterances whose `where` is in both."""
    earlier = {utterance.where: utterance for utterance in before}
    pairs = [
        (score_utterance(earlier[new.where], normalizer), score_utterance(new, normalizer))
        for new in after
        if new.where in earlier
    ]
    return {"rate": rate, "normalizer": normalizer, **paired_test(pairs, rate), **changes(pairs)}


def paired_test(pairs: Sequence[Pair], rate: str = "wer") -> dict[str, Any]:
    """Both rates, the later one minus the earlier with its interval, and the verdict that follows."""
    speakers = [new.utterance.speaker for _, new in pairs]
    sizes = {"num_utterances": len(pairs), "num_speakers": len(set(filter(None, speakers)))}
    if not pairs:
        return dict.fromkeys(("before", "after", "difference", "difference_interval")) | {
            "verdict": "unclear",
            **sizes,
        }
    before, after = ([pair[side].counts(rate) for pair in pairs] for side in (0, 1))
    rises = [(new - old, length) for (old, _), (new, length) in zip(before, after, strict=True)]
    low, high = difference_interval(rises, speakers)
    undecided = "unclear" if any(rise for rise, _ in rises) else "same"
    return {
        "before": pooled_rate(before),
        "after": pooled_rate(after),
        "difference": pooled_rate(rises),
        "difference_interval": [low, high],
        "verdict": "better" if high < 0 else "worse" if low > 0 else undecided,
        **sizes,
    }


def clear_rise(before: ErrorCounts, after: ErrorCounts, allowance: float) -> float:
    """The points by which the WER rose, if that is over `allowance` and more than chance, or else 0.

    It asks less than `paired_test`: one clip that breaks is reason enough for a run to try another model.
    """
    # A loop can write any number of words, so an utterance's errors count only up to its length.
    common = [where for where in before if where in after]
    rises = [min(after[where]) - min(before[where]) for where in common]
    points = pooled_rate([(rise, before[where][1]) for rise, where in zip(rises, common, strict=True)])
    return points if points > allowance and sum(rises) > chance_margin(rises) else 0.0


def changes(pairs: Sequence[Pair]) -> dict[str, Any]:
    """The rows and words that were mended and broken, and each model's commonest confusions."""
    return {
        "mended": _gains(pairs, winner=1),
        "broken": _gains(pairs, winner=0),
        "confusions": {
            name: _commonest_confusions(pair[side] for pair in pairs)
            for side, name in enumerate(("before", "after"))
        },
    }


def _gains(pairs: Sequence[Pair], winner: int) -> dict[str, Any]:
    """What one side of the pairs has right and the other has not."""

    def lead(pair: Pair) -> int:
        return pair[1 - winner].num_errors - pair[winner].num_errors

    won = [pair for pair in pairs if lead(pair) > 0]
    # Several voices may read one sentence, which is listed once.
    listed: dict[str, Pair] = {}
    for pair in sorted(won, key=lambda pair: (-lead(pair), pair[winner].num_errors)):
        if len(listed) < _NUM_LISTED:
            listed.setdefault(pair[1].utterance.reference, pair)
    words = Counter(word for pair in pairs for word in pair[winner].words_mended(pair[1 - winner]))
    return {
        "num_rows": len(won),
        "num_words": sum(len(pair[1 - winner].missed - pair[winner].missed) for pair in pairs),
        "words": [{"word": word, "count": count} for word, count in words.most_common(_NUM_LISTED)],
        "rows": [_changed_row(*pair) for pair in listed.values()],
    }


def _changed_row(old: ScoredUtterance, new: ScoredUtterance) -> dict[str, Any]:
    row: dict[str, Any] = {name: getattr(new.utterance, name) for name in ("where", "reference", "language")}
    for name, scored in (("before", old), ("after", new)):
        row[name] = scored.utterance.prediction
        row |= {f"errors_{name}": scored.num_errors, f"diff_{name}": word_diff(scored.spans)}
    return row


def _commonest_confusions(scored: Iterable[ScoredUtterance]) -> list[dict[str, Any]]:
    counts = Counter[Confusion]()
    for one in scored:
        counts.update(one.confusions)
    return [
        {"reference": reference, "prediction": prediction, "count": count}
        for (reference, prediction), count in counts.most_common(_NUM_LISTED)
    ]


def conclusion(found: Mapping[str, Any], rate_name: str | None = None) -> str:
    """What `paired_test` found, in a sentence or two."""
    if not found["num_utterances"]:
        return "Too little data to tell: no row was finished by both models."
    name, rows = rate_name or _RATE_NAMES[found.get("rate", "wer")], counted(found["num_utterances"], "row")
    if found["verdict"] == "same":
        doubt = " That is too little data to tell them apart." * (
            found["num_utterances"] < ENOUGH_TO_RESAMPLE
        )
        return f"No difference: the two models' {name} is the same, row by row, on {rows}.{doubt}"
    lead = {"better": "Better", "worse": "Worse", "unclear": "Too little data to tell"}[found["verdict"]]
    (low, high), speakers = found["difference_interval"], counted(found["num_speakers"], "speaker")
    sentence = (
        f"{lead}: {name} goes from {found['before']:.2f}% to {found['after']:.2f}%, a difference of "
        f"{found['difference']:+.2f} points (95% interval {low:+.2f} to {high:+.2f}), on {rows}"
    )
    if 0 < found["num_speakers"] < ENOUGH_TO_RESAMPLE:
        return f"{sentence}. With only {speakers}, that says little about other voices."
    return f"{sentence} by {speakers}." if found["num_speakers"] else f"{sentence}."


def amount(changed: Mapping[str, Any]) -> str:
    """How much `changes` found to be mended, or broken."""
    return f"{counted(changed['num_rows'], 'row')} and {counted(changed['num_words'], 'word')}"
