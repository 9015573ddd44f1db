import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.data.overlap import hold_out
from nemo_like.data.sampler import BucketedBatches, batch_seed


def one_pass(stream, number=0):
    return [stream[number * stream.batches_per_pass + place] for place in range(stream.batches_per_pass)]


@given(
    st.lists(st.floats(0.1, 30), min_size=1, max_size=200),
    st.floats(1, 200),
    st.integers(0, 9),
    st.sampled_from([50, 1000]),
)
def test_each_pass_has_every_row_once_within_the_budget(seconds, budget, seed, window):
    seconds = np.array(seconds)
    stream = BucketedBatches(seconds, budget, seed, shuffle_window=window)
    for number in (2, 0):
        batches = one_pass(stream, number)
        assert sorted(row for batch in batches for row in batch) == list(range(len(seconds)))
        assert all(len(batch) == 1 or len(batch) * seconds[batch].max() <= budget + 1e-9 for batch in batches)
    assert batches == one_pass(BucketedBatches(seconds, budget, seed, shuffle_window=window))


def test_the_order_is_the_one_that_stored_runs_continue_in():
    assert one_pass(BucketedBatches(np.arange(1.0, 9.0) / 100 + 1, 3.3, seed=0), 1) == [
        [2, 4, 7],
        [3, 6, 5],
        [1, 0],
    ]


def test_passes_and_seeds_differ_and_padding_is_small():
    seconds = np.random.default_rng(0).uniform(1, 30, 2000)
    stream = BucketedBatches(seconds, 120, seed=0)
    first = one_pass(stream)
    assert len({frozenset(batch) for batch in first} & {frozenset(b) for b in one_pass(stream, 1)}) < 10
    assert first != one_pass(BucketedBatches(seconds, 120, seed=1))
    assert sum(len(batch) * seconds[batch].max() for batch in first) < 1.1 * seconds.sum()
    assert len({batch_seed(0, index) for index in range(100)}) == 100


@pytest.mark.parametrize("small", [(1, 15), (20, 21)], ids=["like lengths", "other lengths"])
def test_ten_rows_and_a_thousand_at_equal_weights_are_drawn_equally_throughout(small):
    generator = np.random.default_rng(0)
    seconds = np.concatenate([generator.uniform(*small, 10), generator.uniform(1, 15, 1000)])
    stream = BucketedBatches(seconds, 60, seed=0, mixture=[(10, 0.5), (1000, 0.5)])
    rows = [row for number in range(10) for batch in one_pass(stream, number) for row in batch]
    assert abs(np.mean(np.array(rows) < 10) - 0.5) < 0.02
    assert max(len(list(run)) for _, run in itertools.groupby(rows, lambda row: row < 10)) < 100
    counts = Counter(rows)
    assert {counts[row] for row in range(10, 1010)} <= {5, 6}
    assert (
        len({tuple(row for batch in one_pass(stream, n) for row in batch if row < 10) for n in (0, 1)}) == 2
    )


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 1)), min_size=2, max_size=4), st.floats(5, 100))
def test_any_mixture_keeps_its_shares_and_the_budget(sources, budget):
    counts, weights = (np.array(values) for values in zip(*sources, strict=True))
    shares, seconds = weights / weights.sum(), np.random.default_rng(0).uniform(1, 5, counts.sum())
    stream = BucketedBatches(seconds, budget, 0, mixture=list(zip(counts, shares, strict=True)))
    batches = [batch for number in range(8) for batch in one_pass(stream, number)]
    assert all(len(batch) * seconds[batch].max(initial=0) <= budget + 1e-9 for batch in batches)
    drawn = np.histogram([row for batch in batches for row in batch], [0, *np.cumsum(counts)])[0]
    assert np.abs(drawn - 8 * counts.sum() * shares).max() <= len(stream.buckets)
    assert stream.sums(np.ones(len(seconds), int), 7).tolist() == [len(b) for b in one_pass(stream, 7)]


def test_a_large_corpus_is_read_a_few_blocks_at_a_time():
    seconds = np.random.default_rng(0).uniform(1, 15, 64_000)

    def blocks_touched(window):
        batches = one_pass(BucketedBatches(seconds, 60, 0, shuffle_window=window))
        return {row // 64 for batch in batches[: len(batches) // 20] for row in batch}

    near = blocks_touched(6_400)
    assert len(near) < 300 < 900 < len(blocks_touched(64_000)) and max(near) - min(near) > 900


@pytest.mark.parametrize(
    ("count", "speaker", "recording", "unit", "size"),
    [
        (400, lambda i: 1 + i % 40, lambda i: i, "speaker", 20),
        (380, lambda i: 1 + i % 19, lambda i: i, "row", 19),
        (400, lambda i: 10 + i if i < 5 else 1 + i % 4, lambda i: i // 10, "recording", 20),
        (2000, lambda i: 2 + i if i < 30 else 1, lambda i: i, "row", 100),
        (400, lambda i: 0, lambda i: i % 2, "row", 20),
        (20_000, lambda i: 0, lambda i: i, "row", 500),
        (2, lambda i: 0, lambda i: i, "row", 1),
    ],
)
def test_the_widest_unit_that_fits_is_held_out(count, speaker, recording, unit, size):
    columns = [np.array([key(index) for index in range(count)]) for key in (speaker, recording)]
    held, chosen = hold_out(*columns, seed=0)
    assert (chosen, len(held)) == (unit, size)
    key = {"speaker": speaker, "recording": recording, "row": lambda i: i}[unit]
    assert not {key(i) for i in held} & {key(i) for i in set(range(count)) - set(held)}
    assert (hold_out(*columns, seed=0)[0] == held).all()
