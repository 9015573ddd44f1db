"""The general speech that comes with the package. scripts/replay has its sentences, and speaks them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lhotse import CutSet

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import WHERE_FIELD, Row, slots_of, with_fields, with_slots
from nemo_like.data.index import RowIndex
from nemo_like.data.sampler import BucketedBatches
from nemo_like.data.sources import read_rows
from nemo_like.errors import InputError
from nemo_like.logging import quietly, warn
from nemo_like.model import Model
from nemo_like.nn.encoder import Encoder
from nemo_like.training import defaults
from nemo_like.training.distill.labels import LabelStore, PseudoLabels
from nemo_like.training.distill.speech import UnlabelledSpeech
from nemo_like.training.distill.teacher import pseudo_label, replay_requests

SHIPPED_FOLDER = Path(__file__).parents[2] / "replay"


def _shipped_rows(manifest: str, model: Model, *, with_text: bool) -> list[Row]:
    """Those in the languages that the model was trained on."""
    known = set(model.prompt.languages) - set(model.new_languages)
    with quietly():
        rows = read_rows(SHIPPED_FOLDER / manifest, with_text=with_text)
    for row in rows:
        if row.cut is None:
            raise InputError(f"{row.where}: {row.problem} It is a part of nemo_like, so install that again.")
    if model.prompt.default_task is not None:  # Their text is what is spoken.
        rows = [with_slots(row, {"task": "transcribe"}) for row in rows]
    return [row for row in rows if slots_of(row.cut)["source_lang"] in known]


def _shipped_cuts(model: Model) -> CutSet:
    rows = _shipped_rows("train.jsonl", model, with_text=False)
    return CutSet([with_fields(row.cut, **{WHERE_FIELD: row.where}) for row in rows])


def shipped_test_rows(model: Model) -> list[Row]:
    """They have text, and are never trained on."""
    return _shipped_rows("scored.jsonl", model, with_text=True)


SHIPPED, NONE = "auto", "none"
# A teacher takes many of the shipped voices for English. Its view alone would let a model that learns an
# accent take the accent's own language for English too.
_TRUE_LANGUAGE_SHARE = 0.4


def is_users_own(setting: Any) -> bool:
    """Whether `data.replay` names recordings."""
    return setting is not None and not (isinstance(setting, str) and setting in (SHIPPED, NONE))


@dataclass(frozen=True)
class Replay:
    speech: UnlabelledSpeech
    labels: PseudoLabels
    # The padded seconds of replay beside each one of a batch.
    ratio: float
    seed: int
    weight: float = defaults.REPLAY_WEIGHT

    def stream(self, encoder: Encoder, window: str, batch_duration: float) -> BucketedBatches:
        """Bounded in padded seconds and in tokens, as the run's own batches are."""
        lengths = torch.tensor([round(lesson.seconds * SAMPLE_RATE) for lesson in self.labels])
        seconds = encoder.padded_samples(lengths, window).numpy() / SAMPLE_RATE
        tokens = np.array([len(lesson.tokens) for lesson in self.labels]) / defaults.batch_tokens(1)
        return BucketedBatches(np.maximum(seconds, tokens), batch_duration * self.ratio, self.seed)

    def shapes(self, encoder: Encoder, window: str, batch_duration: float) -> Iterator[tuple[int, int, int]]:
        """The rows, samples and tokens of each bucket's largest batch."""
        for bucket in self.stream(encoder, window, batch_duration).buckets:
            lessons = [self.labels[row] for row in bucket.rows]
            seconds, num_tokens = max(one.seconds for one in lessons), max(len(one.tokens) for one in lessons)
            yield min(bucket.batch_size, len(lessons)), int(seconds * SAMPLE_RATE), num_tokens


def own_replay(store: LabelStore, speech: UnlabelledSpeech, ratio: float | None, seed: int) -> Replay:
    lessons = pseudo_label(store, speech, speech.clips, replay_requests, seed=seed)
    return Replay(speech, lessons, ratio or 1.0, seed)


def shipped_replay(
    store: LabelStore, train_seconds: float, ratio: float | None, seed: int, max_hours: float
) -> Replay | None:
    """None if the model can transcribe none of it. Its labels ignore the seed, so runs share them."""
    if cuts := _shipped_cuts(store.model):
        index = RowIndex.open("data.replay", cuts, None, needs_text=False)
        speech = UnlabelledSpeech(index, store.model, None, max_hours=max_hours, seed=0)
        if lessons := pseudo_label(store, speech, speech.clips, replay_requests, seed=0, may_fail=True):
            if (probe := store.model.prompt.language_probe) is not None:
                lessons.lean_towards_languages(set(probe.tokens.values()), _TRUE_LANGUAGE_SHARE)
            usual_ratio, weight = defaults.replay_strength(train_seconds)
            return Replay(speech, lessons, ratio or usual_ratio, seed, weight)
    warn(
        "the starting model can transcribe none of the speech that comes with nemo_like, so nothing is "
        "replayed. To keep what it knows, set data.replay to recordings in its languages."
    )
    return None
