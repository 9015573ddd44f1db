"""The one seeded, endless stream of batches. It depends on nothing but the rows' lengths and the seed."""

import numpy as np

# Rows are shuffled among batches only with rows this near in length, which bounds the padding.
_BUCKET_RATIO = 1.15


class BatchStream:
    """`stream[i]` is the row numbers of batch i. Each pass holds every row once, in equally many batches."""

    def __init__(self, padded_seconds: np.ndarray, batch_duration: float, seed: int) -> None:
        self._seed = seed
        self._buckets: list[tuple[np.ndarray, int]] = []
        rows = np.argsort(padded_seconds, kind="stable")
        lengths = padded_seconds[rows]
        end = len(rows)
        while end:
            longest = lengths[end - 1]
            batch_size = max(1, int(batch_duration // longest))
            num_near = end - int(np.searchsorted(lengths[:end], longest / _BUCKET_RATIO))
            # Whole batches only, so that just the last bucket can have a short one.
            start = max(0, end - max(1, num_near // batch_size) * batch_size)
            self._buckets.append((rows[start:end], batch_size))
            end = start
        self.batches_per_pass = sum(-(-len(rows) // size) for rows, size in self._buckets)
        self._current: tuple[int, list[np.ndarray]] = (-1, [])

    def _shuffle(self, number: int) -> list[np.ndarray]:
        generator = np.random.default_rng([self._seed, number])
        batches = []
        for rows, size in self._buckets:
            shuffled = generator.permutation(rows)
            batches += [shuffled[start : start + size] for start in range(0, len(rows), size)]
        return [batches[index] for index in generator.permutation(len(batches))]

    def __getitem__(self, index: int) -> list[int]:
        number, place = divmod(index, self.batches_per_pass)
        if self._current[0] != number:
            self._current = (number, self._shuffle(number))
        return self._current[1][place].tolist()

    def seed_of(self, index: int) -> int:
        """Seeds all that is random about batch `index`, whichever rank or worker gets it."""
        return int(np.random.SeedSequence([self._seed, index, 1]).generate_state(1)[0])
