"""The general speech that is mixed into training, as `data.replay` names it, with the teacher's labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.index import Collection
from nemo_like.data.sampler import BucketedBatches
from nemo_like.logging import warn
from nemo_like.nn.encoder import Encoder
from nemo_like.training import defaults
from nemo_like.training.teaching import plans, shipped
from nemo_like.training.teaching.lessons import Lessons
from nemo_like.training.teaching.speech import Speech
from nemo_like.training.teaching.store import LabelStore
from nemo_like.training.teaching.teacher import lessons_for

SHIPPED, NONE = "auto", "none"
# A teacher takes many of the shipped voices for English. Its view alone would let a model that learns an
# accent take the accent's own language for English too.
_TRUE_LANGUAGE_SHARE = 0.4


def is_users_own(setting: Any) -> bool:
    """Whether `data.replay` names recordings."""
    return setting is not None and not (isinstance(setting, str) and setting in (SHIPPED, NONE))


@dataclass(frozen=True)
class Replay:
    speech: Speech
    lessons: Lessons
    # The padded seconds of replay beside each one of a batch.
    ratio: float
    seed: int
    weight: float = defaults.REPLAY_WEIGHT

    def stream(self, encoder: Encoder, window: str, batch_duration: float) -> BucketedBatches:
        """Bounded in padded seconds and in tokens, as the run's own batches are."""
        lengths = torch.tensor([round(lesson.seconds * SAMPLE_RATE) for lesson in self.lessons])
        seconds = encoder.padded_samples(lengths, window).numpy() / SAMPLE_RATE
        tokens = np.array([len(lesson.tokens) for lesson in self.lessons]) / defaults.batch_tokens(1)
        return BucketedBatches(np.maximum(seconds, tokens), batch_duration * self.ratio, self.seed)

    def shapes(self, encoder: Encoder, window: str, batch_duration: float) -> Iterator[tuple[int, int, int]]:
        """The rows, samples and tokens of each bucket's largest batch."""
        for bucket in self.stream(encoder, window, batch_duration).buckets:
            lessons = [self.lessons[row] for row in bucket.rows]
            seconds, num_tokens = max(one.seconds for one in lessons), max(len(one.tokens) for one in lessons)
            yield min(bucket.batch_size, len(lessons)), int(seconds * SAMPLE_RATE), num_tokens


def own_replay(store: LabelStore, speech: Speech, ratio: float | None, seed: int) -> Replay:
    lessons = lessons_for(store, speech, speech.clips, plans.replay, seed=seed)
    return Replay(speech, lessons, ratio or 1.0, seed)


def shipped_replay(
    store: LabelStore, train_seconds: float, ratio: float | None, seed: int, max_hours: float
) -> Replay | None:
    """None if the model can transcribe none of it. Its labels ignore the seed, so runs share them."""
    if cuts := shipped.replay_cuts(store.model):
        collection = Collection.open("data.replay", cuts, None, needs_text=False)
        speech = Speech(collection, store.model, None, max_hours=max_hours, seed=0)
        if lessons := lessons_for(store, speech, speech.clips, plans.replay, seed=0, may_fail=True):
            if (probe := store.model.prompt.language_probe) is not None:
                lessons.lean_towards_languages(set(probe.tokens.values()), _TRUE_LANGUAGE_SHARE)
            usual_ratio, weight = defaults.replay_strength(train_seconds)
            return Replay(speech, lessons, ratio or usual_ratio, seed, weight)
    warn(
        "the starting model can transcribe none of the speech that comes with nemo_like, so nothing is "
        "replayed. To keep what it knows, set data.replay to recordings in its languages."
    )
    return None
