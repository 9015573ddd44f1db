"""Validation by decoding: transcribes batches, scores them over all ranks, and chooses the window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning import Trainer

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import slots_of, text_of, where_is
from nemo_like.data.dataset import PromptedAudioToTextMiniBatch
from nemo_like.errors import InputError, Problem, require_choice
from nemo_like.inference.evaluate import as_utterance
from nemo_like.inference.inputs import Clip, speaker_of
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.results import Transcript
from nemo_like.inference.transcribe import transcribe_clips
from nemo_like.model import Model
from nemo_like.text.metrics import Utterance, row_interval, score
from nemo_like.training import ranks
from nemo_like.training.agreement import AGREEMENT, NAMES, as_agreement
from nemo_like.training.config import METRICS, ModelSettings, ValidationSettings
from nemo_like.training.corpora import Subset
from nemo_like.training.objective import Objective, choosing_precision


@dataclass(frozen=True)
class Validation:
    """The result of one validation, in the window that it chose."""

    # The error rates, with `step`, `window`, `loss`, `wer_by_window` and any `sources`. There is a `measure`
    # only if the references are a teacher's labels.
    scores: dict[str, Any]
    utterances: list[Utterance]


@dataclass
class _Tally:
    """One rank's part of a validation, in one window."""

    utterances: list[Utterance] = field(default_factory=list)
    # The number of each utterance's source.
    sources: list[int] = field(default_factory=list)
    summed_loss: float = 0.0
    num_targets: int = 0


class Validator:
    """Scores a model on validation or test batches, in one window or several.

    Each rank counts alone and all meet once at the end, since they may have unequal batches.
    """

    def __init__(self, objective: Objective, settings: ValidationSettings) -> None:
        self._objective, self._settings = objective, settings
        self._tallies: dict[str, _Tally] = {}

    def start(self, windows: Sequence[str]) -> None:
        self._tallies = {window: _Tally() for window in windows}

    def add(self, model: Model, batch: PromptedAudioToTextMiniBatch) -> None:
        for window, tally in self._tallies.items():
            loss, num_targets = self._objective.validation_loss(model, batch, window)
            tally.summed_loss += loss
            tally.num_targets += num_targets
            tally.utterances += self._decode(model, batch, window)
            tally.sources += getattr(batch, "sources", [0] * len(batch.audio))

    def _decode(self, model: Model, batch: PromptedAudioToTextMiniBatch, window: str) -> list[Utterance]:
        utterances, transcribed = [], transcribe_batch(model, batch, window)
        for index, cut in enumerate(batch.cuts or ()):
            if (text := text_of(cut)) is None:
                tokens = batch.transcript[index, : batch.transcript_lens[index]]
                text = model.tokenizer.decode(tokens.tolist())
            clip, transcript = transcribed[index]
            utterances.append(as_utterance(model, clip, text, transcript))
        return utterances

    def finish(self, trainer: Trainer, subset: Subset | None) -> Validation:
        """Every rank must call it, and gets the same result. `subset` has the batches' rows."""
        metric, normalizer = self._settings.metric, self._settings.normalizer
        gathered = ranks.gather(trainer, self._tallies)
        totals = {window: _joined([rank[window] for rank in gathered]) for window in self._tallies}
        if not all(total.utterances for total in totals.values()):
            raise InputError("No validation row could be loaded. Mend the rows named above, or set data.val.")
        scores = {
            window: score(total.utterances, normalizer, always_raw=metric == "raw_wer")
            for window, total in totals.items()
        }
        total = totals[window := choose_window(scores, metric)]
        if metric == "loss" and not total.num_targets:
            raise InputError("Every validation row is too long to have a loss. Set validation.metric=wer.")
        loss = total.summed_loss / total.num_targets if total.num_targets else math.nan
        names = [] if subset is None else [source.name for source in subset.corpus.index.sources]
        summary = {
            "step": trainer.global_step,
            "window": window,
            "loss": loss if math.isfinite(loss) else None,
            "wer_by_window": {name: figures["wer"] for name, figures in scores.items()},
            **by_source(total.utterances, total.sources, names, normalizer),
        }
        if subset is not None and subset.measure == AGREEMENT:
            summary["measure"] = AGREEMENT
        return Validation(summary | scores[window], total.utterances)


def _joined(tallies: Sequence[_Tally]) -> _Tally:
    return _Tally(
        [utterance for tally in tallies for utterance in tally.utterances],
        [source for tally in tallies for source in tally.sources],
        sum(tally.summed_loss for tally in tallies),
        sum(tally.num_targets for tally in tallies),
    )


def transcribe_batch(
    model: Model, batch: PromptedAudioToTextMiniBatch, window: str
) -> list[tuple[Clip, Transcript]]:
    """Decodes the batch greedily, by the same code as `evaluate`."""
    if batch.cuts is None:
        raise InputError("Decoding needs the batch's cuts, for their references and languages.")
    clips = []
    for index, cut in enumerate(batch.cuts):
        audio = batch.audio[index, : batch.audio_lens[index]].float().cpu().numpy()
        clips.append(
            Clip(where_is(cut), len(audio) / SAMPLE_RATE, audio.copy, slots_of(cut), speaker=speaker_of(cut))
        )
    transcripts, options = [], DecodeOptions(window=window, precision=choosing_precision(model))
    for outcome in transcribe_clips(model, clips, options):
        if isinstance(outcome, Problem):
            raise InputError(str(outcome))
        transcripts.append(outcome)
    return list(zip(clips, transcripts, strict=True))


def candidate_windows(model: Model, settings: ModelSettings) -> Sequence[str]:
    """The windows that the trained model may decode with. Validation chooses among them."""
    windows = model.network.encoder.windows
    require_choice("model.decode_window", settings.decode_window, ("auto", *windows))
    if settings.decode_window != "auto":
        return [settings.decode_window]
    if settings.window == "own":
        return [model.window]
    return windows if settings.window == "fit" else ["full"]


def choose_window(scores: dict[str, dict[str, Any]], metric: str) -> str:
    """`fit` is several times faster, so it wins unless it falls outside the interval of `full`."""
    if len(scores) == 1:
        return next(iter(scores))
    rate = "wer" if metric == "loss" else metric
    return "fit" if scores["fit"][rate] <= row_interval(scores["full"], rate)[1] else "full"


def by_source(
    utterances: Sequence[Utterance], sources: Sequence[int], names: Sequence[str], normalizer: str
) -> dict[str, Any]:
    """The `sources` entry of a set of scores, which has the figures of each if there are several."""
    figures = {}
    for index, name in enumerate(names if len(names) > 1 else []):
        if own := [u for u, source in zip(utterances, sources, strict=True) if source == index]:
            scores = score(own, normalizer)
            figures[name] = {key: scores[key] for key in ("wer", "wer_interval", "cer", "num_utterances")}
    return {"sources": figures} if figures else {}


def logged_figures(scores: dict[str, Any], stage: str = "val") -> dict[str, float]:
    """The scores under the names that loggers get, such as `val_wer` and `val_wer/calls`."""
    names = list(METRICS)
    if scores.get("measure") == AGREEMENT:
        scores, names = as_agreement(scores), [NAMES.get(name, name) for name in names]
    figures = {f"{stage}_{name}": scores[name] for name in names if scores.get(name) is not None}
    for source, own in scores.get("sources", {}).items():
        figures |= {f"{stage}_{name}/{source}": own[name] for name in names if name in own}
    return figures


def merit(scores: dict[str, Any], metric: str) -> float:
    """The figure that ranks models, where lower is better. A loss that overflowed is None, and the worst."""
    return math.inf if scores[metric] is None else scores[metric]
