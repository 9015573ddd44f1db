"""Replay: the general speech that `data.replay` names, mixed into training with the teacher's labels.

It is the user's own recordings, or the speech that ships with the package, which scripts/replay makes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse import CutSet

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import WHERE_FIELD, Row, slots_of, with_fields, with_slots
from nemo_like.data.index import RowIndex
from nemo_like.data.sampler import TOKENS_PER_SECOND, BucketedBatches
from nemo_like.data.sources import read_rows
from nemo_like.errors import InputError
from nemo_like.logging import quietly, warn
from nemo_like.model import Model
from nemo_like.nn.encoder import Encoder
from nemo_like.training.distill.examples import replay_requests
from nemo_like.training.distill.labels import LabelStore, PseudoLabels
from nemo_like.training.distill.speech import UnlabelledSpeech
from nemo_like.training.distill.teacher import pseudo_label

# The values of `data.replay` that name no recordings.
SHIPPED, NONE = "auto", "none"
SHIPPED_FOLDER = Path(__file__).parents[2] / "replay"

# A replayed token counts as this many of the user's, since a small corpus pulls harder than it should.
_WEIGHT = 2.0
# A teacher takes many of the shipped voices for English. Its view alone would let a model that learns an
# accent take the accent's own language for English too. So the true language gets this much of the target.
_TRUE_LANGUAGE_ALPHA = 0.4


class BatchShape(NamedTuple):
    """The size of a batch, for the memory probe. A teacher labelled each row's last `num_soft_targets`."""

    num_rows: int
    num_samples: int
    num_tokens: int
    num_soft_targets: int = 0


@dataclass(frozen=True)
class Replay:
    """Labelled general speech, and how much of it goes beside each training batch."""

    speech: UnlabelledSpeech
    labels: PseudoLabels
    # The padded seconds of replay for each second of a batch.
    ratio: float
    seed: int
    # What a replayed token counts for in the loss.
    weight: float = _WEIGHT

    def stream(self, encoder: Encoder, window: str, batch_duration: float) -> BucketedBatches:
        """Batches of examples' numbers, bounded in padded seconds and in tokens as the run's own are."""
        lengths = torch.tensor([round(example.seconds * SAMPLE_RATE) for example in self.labels])
        seconds = encoder.padded_samples(lengths, window).numpy() / SAMPLE_RATE
        tokens = np.array([len(example.tokens) for example in self.labels]) / TOKENS_PER_SECOND
        return BucketedBatches(np.maximum(seconds, tokens), batch_duration * self.ratio, self.seed)

    def shapes(self, encoder: Encoder, window: str, batch_duration: float) -> Iterator[BatchShape]:
        """Each bucket's largest batch."""
        for bucket in self.stream(encoder, window, batch_duration).buckets:
            examples = [self.labels[row] for row in bucket.rows]
            num_samples = int(max(example.seconds for example in examples) * SAMPLE_RATE)
            num_tokens = max(len(example.tokens) for example in examples)
            num_targets = max(example.num_targets for example in examples)
            yield BatchShape(min(bucket.batch_size, len(examples)), num_samples, num_tokens, num_targets)


def is_users_own(setting: Any) -> bool:
    """Whether a value of `data.replay` names recordings."""
    return setting is not None and not (isinstance(setting, str) and setting in (SHIPPED, NONE))


def own_replay(store: LabelStore, speech: UnlabelledSpeech, ratio: float | None, seed: int) -> Replay:
    """Labels the user's recordings."""
    labels = pseudo_label(store, speech, speech.clips, replay_requests, seed=seed)
    return Replay(speech, labels, ratio or 1.0, seed)


def shipped_replay(
    store: LabelStore, train_seconds: float, ratio: float | None, seed: int, max_hours: float
) -> Replay | None:
    """Labels the shipped speech. None, with a warning, if the model can transcribe none of it."""
    if rows := _shipped_rows("train.jsonl", store.model, with_text=False):
        cuts = CutSet([with_fields(row.cut, **{WHERE_FIELD: row.where}) for row in rows])
        index = RowIndex.open("data.replay", cuts, None, needs_text=False)
        # The labels ignore the run's seed, so that runs share them.
        speech = UnlabelledSpeech(index, store.model, None, max_hours=max_hours, seed=0)
        if labels := pseudo_label(store, speech, speech.clips, replay_requests, seed=0, may_fail=True):
            if (probe := store.model.prompt.language_probe) is not None:
                labels.mix_in_true_language(set(probe.tokens.values()), _TRUE_LANGUAGE_ALPHA)
            usual_ratio, weight = _shipped_strength(train_seconds)
            return Replay(speech, labels, ratio or usual_ratio, seed, weight)
    warn(
        "the starting model can transcribe none of the speech that comes with nemo_like, so nothing is "
        "replayed. To keep what it knows, set data.replay to recordings in its languages."
    )
    return None


def _shipped_strength(train_seconds: float) -> tuple[float, float]:
    """The ratio and the weight of the shipped replay.

    A small corpus is learnt by heart, which takes more replay to offset. A larger one gains nothing by more.
    """
    smallness = min(max((900 - train_seconds) / 300, 0.0), 1.0)
    return round(0.4 + 0.6 * smallness, 2), round(_WEIGHT * (1 + smallness), 2)


def shipped_test_rows(model: Model) -> list[Row]:
    """The shipped clips that have text, and are only ever scored."""
    return _shipped_rows("scored.jsonl", model, with_text=True)


def _shipped_rows(manifest: str, model: Model, *, with_text: bool) -> list[Row]:
    """The manifest's rows in the languages that the model was trained on."""
    known = set(model.prompt.trained_languages) - set(model.new_languages)
    with quietly():
        rows = read_rows(SHIPPED_FOLDER / manifest, with_text=with_text)
    for row in rows:
        if row.cut is None:
            raise InputError(f"{row.where}: {row.problem} It is a part of nemo_like, so install that again.")
    if model.prompt.default_task is not None:  # Their text is what is spoken.
        rows = [with_slots(row, {"task": "transcribe"}) for row in rows]
    return [row for row in rows if slots_of(row.cut)["source_lang"] in known]
