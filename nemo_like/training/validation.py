"""Decodes validation batches, scores them, and chooses the window to decode with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import slots_of, text_of, where_is
from nemo_like.data.dataset import PromptedAudioToTextMiniBatch
from nemo_like.errors import InputError, Problem
from nemo_like.inference.evaluate import as_utterance
from nemo_like.inference.inputs import Clip
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.results import Transcript
from nemo_like.inference.transcribe import transcribe_clips
from nemo_like.model import Model
from nemo_like.text.metrics import Utterance, score

METRICS = ("wer", "cer", "raw_wer", "loss")


@dataclass
class Tally:
    """One rank's share of a validation, in one window."""

    utterances: list[Utterance] = field(default_factory=list)
    # The number of each one's source.
    sources: list[int] = field(default_factory=list)
    summed_loss: float = 0.0
    num_targets: int = 0


@dataclass(frozen=True)
class Validation:
    # The figures in the chosen window, with `step`, `window`, `loss`, `wer_by_window` and any `sources`.
    scores: dict[str, Any]
    utterances: list[Utterance]


def choosing_precision(model: Model) -> str:
    """For figures that pick a model. A processor's own precision would make the choice depend on it."""
    return "fp32" if model.device.type == "cpu" else "auto"


def transcribe_batch(
    model: Model, batch: PromptedAudioToTextMiniBatch, window: str
) -> tuple[list[Clip], list[Transcript]]:
    if batch.cuts is None:
        raise InputError("Decoding needs the batch's cuts, for their references and languages.")
    clips = []
    for index, cut in enumerate(batch.cuts):
        audio = batch.audio[index, : batch.audio_lens[index]].float().cpu().numpy()
        clips.append(Clip(where_is(cut), len(audio) / SAMPLE_RATE, audio.copy, slots_of(cut)))
    transcripts, options = [], DecodeOptions(window=window, precision=choosing_precision(model))
    for outcome in transcribe_clips(model, clips, options):
        if isinstance(outcome, Problem):
            raise InputError(str(outcome))
        transcripts.append(outcome)
    return clips, transcripts


def decode_batch(model: Model, batch: PromptedAudioToTextMiniBatch, window: str) -> list[Utterance]:
    utterances, (clips, transcripts) = [], transcribe_batch(model, batch, window)
    for index, cut in enumerate(batch.cuts or ()):
        if (text := text_of(cut)) is None:
            text = model.tokenizer.decode(batch.transcript[index, : batch.transcript_lens[index]].tolist())
        utterances.append(as_utterance(model, clips[index], text, transcripts[index]))
    return utterances


def choose_window(scores: dict[str, dict[str, Any]], metric: str) -> str:
    """`fit` is several times faster, so it wins unless it falls outside the interval of `full`."""
    if len(scores) == 1:
        return next(iter(scores))
    rate = "wer" if metric == "loss" else metric
    return "fit" if scores["fit"][rate] <= scores["full"][f"{rate}_interval"][1] else "full"


def by_source(
    utterances: Sequence[Utterance], sources: Sequence[int], names: Sequence[str], normalizer: str
) -> dict[str, Any]:
    """`sources`, with the figures of each, if there are several."""
    figures = {}
    for index, name in enumerate(names if len(names) > 1 else []):
        if own := [u for u, source in zip(utterances, sources, strict=True) if source == index]:
            scores = score(own, normalizer)
            figures[name] = {key: scores[key] for key in ("wer", "wer_interval", "cer", "num_utterances")}
    return {"sources": figures} if figures else {}


def logged_figures(scores: dict[str, Any], stage: str = "val") -> dict[str, float]:
    figures = {f"{stage}_{name}": scores[name] for name in METRICS if scores.get(name) is not None}
    for source, own in scores.get("sources", {}).items():
        figures |= {f"{stage}_{name}/{source}": own[name] for name in ("wer", "cer")}
    return figures


def merit(scores: dict[str, Any], metric: str) -> float:
    """Lower is better. A loss that overflowed is None, and the worst."""
    return math.inf if scores[metric] is None else scores[metric]


def conclude(
    ranks: Sequence[dict[str, Tally]], names: Sequence[str], *, step: int, metric: str, normalizer: str
) -> Validation:
    utterances = {window: [u for rank in ranks for u in rank[window].utterances] for window in ranks[0]}
    if not all(utterances.values()):
        raise InputError("No validation row could be loaded. Mend the rows named above, or set data.val.")
    scores = {
        window: score(spoken, normalizer, always_raw=metric == "raw_wer")
        for window, spoken in utterances.items()
    }
    window = choose_window(scores, metric)
    num_targets = sum(rank[window].num_targets for rank in ranks)
    if metric == "loss" and not num_targets:
        raise InputError("Every validation row is too long to have a loss. Set validation.metric=wer.")
    loss = sum(rank[window].summed_loss for rank in ranks) / num_targets if num_targets else math.nan
    sources = [source for rank in ranks for source in rank[window].sources]
    summary = {
        "step": step,
        "window": window,
        "loss": loss if math.isfinite(loss) else None,
        "wer_by_window": {name: figures["wer"] for name, figures in scores.items()},
        **by_source(utterances[window], sources, names, normalizer),
    }
    return Validation(summary | scores[window], utterances[window])
