"""How long a set's rows are, and how much of its batches would be padding."""

import itertools
from typing import Any

import numpy as np

from nemo_like.data.sampler import BucketedBatches, default_batch_duration

_EDGES = (0, 1, 2, 3, 5, 7, 10, 15, 20, 25, 30, 40, 60, 300, np.inf)


def histogram(seconds: np.ndarray) -> list[dict[str, Any]]:
    """From the shortest row's bin to the longest's. A bin holds its upper edge, and the last has none."""
    counts = np.bincount(np.searchsorted(_EDGES[1:], seconds), minlength=len(_EDGES) - 1)
    bins = [
        {"from": low, "to": None if high == np.inf else high, "num_rows": int(count)}
        for (low, high), count in zip(itertools.pairwise(_EDGES), counts, strict=True)
    ]
    filled = np.flatnonzero(counts)
    return bins[filled[0] : filled[-1] + 1] if len(filled) else []


def padding_percent(seconds: np.ndarray) -> float | None:
    """In one pass of the batches that training would make by default."""
    if not len(seconds):
        return None
    stream = BucketedBatches(seconds, default_batch_duration(seconds), seed=0)
    batches = (seconds[stream[index]] for index in range(stream.batches_per_pass))
    padded = sum(len(batch) * float(batch.max()) for batch in batches if len(batch))
    return max(0.0, 100 * (1 - float(seconds.sum()) / padded))
