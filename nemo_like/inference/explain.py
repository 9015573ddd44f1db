"""Adds what `evaluate` is asked for beside its scores: terms, a comparison with another model, and groups."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from nemo_like.inference.breakdown import group_rows
from nemo_like.inference.evaluate import Evaluation
from nemo_like.text.comparison import Pair, changes, paired_test
from nemo_like.text.intervals import pooled_rate, rate_interval
from nemo_like.text.metrics import score_terms, score_translations, score_utterance


def explained_scores(
    own: Evaluation, other: Evaluation | None, column: str | None, terms: list[str] | None
) -> dict[str, Any]:
    """The object of `evaluate --json`. `other` is of the same rows as `own`."""
    scores, pairs = dict(own.scores), None
    if terms is not None:
        scores["terms"] = score_terms(own.utterances, terms)
    if other is not None:
        pairs = _paired_rows(own, other)
        scores["against"] = _against(own, other, list(pairs.values()))
        if terms is not None:
            scores["against"]["terms"] = score_terms([old.utterance for old, _ in pairs.values()], terms)
    if column is not None:
        groups = group_rows({index: own.results[index] for index in own.scored}, column)
        scores["by"] = {name: _group_scores(own, pairs, places) for name, places in groups.items()}
    return scores


def _paired_rows(own: Evaluation, other: Evaluation) -> dict[int, Pair]:
    """The rows that both finished. The other's predictions are scored against the very same references."""
    pairs = {}
    for index, new in own.scored.items():
        if (old := other.scored.get(index)) is not None:
            utterance = dataclasses.replace(new.utterance, prediction=old.utterance.prediction)
            is_alike = utterance == old.utterance
            pairs[index] = (old if is_alike else score_utterance(utterance, own.scores["normalizer"]), new)
    return pairs


def _against(own: Evaluation, other: Evaluation, pairs: Sequence[Pair]) -> dict[str, Any]:
    """The `against` of `evaluate --json`. Its rates are the other's, on the rows of `pairs`."""
    by_word, by_character = paired_test(pairs), paired_test(pairs, "cer")
    figures = {"wer": by_word["before"], **by_word, "cer": by_character["before"]}
    figures |= {f"cer_{key}": by_character[key] for key in ("difference", "difference_interval")}
    old, new = (score_translations(pair[side].utterance for pair in pairs) for side in (0, 1))
    for name in ("bleu", "chrf") if old else ():
        figures |= {name: old[name], f"{name}_difference": round(new[name] - old[name], 4)}
    figures["num_only_before"] = len(other.scored) - len(pairs)
    figures["num_only_after"] = len(own.scored) - len(pairs)
    mismatches = ("num_missing", "num_unused", "num_other_references")
    return figures | {key: other.scores[key] for key in mismatches if key in other.scores} | changes(pairs)


def _group_scores(own: Evaluation, pairs: Mapping[int, Pair] | None, places: Sequence[int]) -> dict[str, Any]:
    """One entry of the `by` of `evaluate --json`, for the rows at these places."""
    scored = [own.scored[index] for index in places]
    counts = [one.counts("wer") for one in scored]
    figures = {
        "wer": pooled_rate(counts),
        "wer_interval": rate_interval(counts, [one.utterance.speaker for one in scored]),
        "cer": pooled_rate([one.counts("cer") for one in scored]),
        **score_translations(one.utterance for one in scored),
        "errors": sum(one.num_errors for one in scored),
        "num_words": sum(one.num_words for one in scored),
        "num_utterances": len(scored),
    }
    if pairs is not None:
        found = paired_test([pairs[index] for index in places if index in pairs])
        figures["against"] = {"wer": found["before"], **found}
    return figures
