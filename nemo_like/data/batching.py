"""How a corpus is mixed and cut into batches: from the data settings to a feed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.corpus import Corpus
from nemo_like.data.sampler import SHUFFLE_WINDOW, BucketedBatches, Feed, IndexedFeed, default_batch_duration
from nemo_like.data.streaming import Buffering, SequentialFeed
from nemo_like.errors import InputError, require_at_least
from nemo_like.nn.encoder import Encoder
from nemo_like.training import defaults

_ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class BatchingOptions:
    """The fields are the `data.*` settings of the same names, and the run's seed."""

    batch_duration: float | str | None
    batch_tokens: int | None
    temperature: float
    tokens_per_epoch: int | None
    shuffle_buffer: int | None
    seed: int

    def __post_init__(self) -> None:
        if isinstance(self.batch_duration, int | float | None) and not isinstance(self.batch_duration, bool):
            require_at_least("data.batch_duration", self.batch_duration, 0.1)
        elif self.batch_duration != "auto":
            raise InputError(f"data.batch_duration cannot be {self.batch_duration}. Give seconds, or auto.")
        for name in ("batch_tokens", "tokens_per_epoch", "shuffle_buffer"):
            require_at_least(f"data.{name}", getattr(self, name), 1)
        require_at_least("data.temperature", self.temperature, 0.1)
        require_at_least("seed", self.seed, 0)


class Batching:
    def __init__(self, corpus: Corpus, rows: np.ndarray, encoder: Encoder, options: BatchingOptions) -> None:
        self._corpus, self._rows, self._encoder, self.options = corpus, rows, encoder, options
        parts = corpus.index.sources
        self.counts = corpus.counts(rows)
        self.is_sequential = any(part.is_streamed for part in parts)
        weights = [part.source.spec.weight for part in parts]
        if any(weights) and options.temperature != 1:
            raise InputError("data.train has weights, so data.temperature cannot apply. Remove one of them.")
        for part, count in zip(parts, self.counts, strict=True):
            if not count:
                raise InputError(f"data.train: all of the source {part.name} was held out. Set data.val.")
        # The size of a sequential source is not known.
        by_weight = any(weights) or self.is_sequential
        sizes = (
            [w or 1.0 for w in weights]
            if by_weight
            else [n ** (1 / options.temperature) for n in self.counts]
        )
        self.shares = [size / sum(sizes) for size in sizes]
        self.is_mixed = len(parts) > 1 and (by_weight or options.temperature != 1)

    @property
    def durations(self) -> np.ndarray:
        return self._corpus.index.column("duration")[self._rows]

    @property
    def seconds(self) -> float:
        """Of the training audio. That of a sequential source is not known, and counts as endless."""
        return math.inf if self.is_sequential else float(self.durations.sum())

    @property
    def num_tokens(self) -> np.ndarray:
        return self._corpus.num_tokens[self._rows]

    def padded_seconds(self, durations: np.ndarray, window: str) -> np.ndarray:
        seconds = np.empty(len(durations))
        for start in range(0, len(durations), _ROWS_AT_ONCE):
            lengths = torch.from_numpy(np.rint(durations[start : start + _ROWS_AT_ONCE] * SAMPLE_RATE)).long()
            padded = self._encoder.padded_samples(lengths, window)
            seconds[start : start + len(lengths)] = padded.numpy() / SAMPLE_RATE
        return seconds

    def usual_duration(self, window: str) -> float:
        """`data.batch_duration` as it was given, or else its default."""
        if isinstance(self.options.batch_duration, int | float):
            return float(self.options.batch_duration)
        return default_batch_duration(self.padded_seconds(self.durations, window))

    def _measure(self, window: str, batch_duration: float) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """A row counts as its seconds or its tokens, whichever is more of a batch, so both bounds hold."""
        seconds_per_token = batch_duration / (
            self.options.batch_tokens or defaults.batch_tokens(batch_duration)
        )

        def measure(durations: np.ndarray, num_tokens: np.ndarray) -> np.ndarray:
            seconds = self.padded_seconds(durations, window)
            return np.maximum(seconds, num_tokens * seconds_per_token, out=seconds)

        return measure

    def stream(self, window: str, batch_duration: float) -> BucketedBatches:
        """For sequential sources, it is of their first rows."""
        return BucketedBatches(
            self._measure(window, batch_duration)(self.durations, self.num_tokens),
            batch_duration,
            self.options.seed,
            mixture=list(zip(self.counts, self.shares, strict=True)) if self.is_mixed else (),
            shuffle_window=self.options.shuffle_buffer or SHUFFLE_WINDOW,
        )

    def feed(
        self,
        window: str,
        batch_duration: float,
        step_size: int,
        sum_over_ranks: Callable[[int], int],
        limit: Callable[[int], int] = lambda num_batches: num_batches,
    ) -> Feed:
        """`limit` shortens an epoch, from the batches of one pass."""
        options, stream = self.options, self.stream(window, batch_duration)
        budget = None
        if options.tokens_per_epoch is not None:
            budget = (options.tokens_per_epoch, self._corpus.num_targets[self._rows])
        if not self.is_sequential:
            length = limit(stream.batches_per_pass)
            return IndexedFeed(
                stream, self._rows, options.seed, step_size, batches_per_epoch=length, budget=budget
            )
        size = options.shuffle_buffer or defaults.SHUFFLE_BUFFER
        return SequentialFeed(
            self._corpus,
            Buffering(size, self.shares, batch_duration, self._measure(window, batch_duration)),
            options.seed,
            step_size,
            tokens_per_epoch=options.tokens_per_epoch,
            tokens_per_batch=math.nan if budget is None else stream.sums(budget[1], 0).mean(),
            sum_over_ranks=sum_over_ranks,
        )
