"""Which rows go into which batch, and which rank gets it."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.data.sampler import (
    BucketedBatches,
    GlobalBatchSize,
    RankLayout,
    TrainingLimits,
    TrainingSampler,
)
from tests.helpers import plain_data


def one_pass(bucketed, number=0):
    return [
        bucketed[number * bucketed.batches_per_pass + place] for place in range(bucketed.batches_per_pass)
    ]


@given(
    st.lists(st.floats(0.1, 30), min_size=1, max_size=200),
    st.floats(1, 200),
    st.integers(0, 9),
    st.sampled_from([50, 1000]),
)
def test_each_pass_has_every_row_once_within_the_budget(seconds, budget, seed, buffer):
    seconds = np.array(seconds)
    bucketed = BucketedBatches(seconds, budget, seed, shuffle_buffer=buffer)
    for number in (2, 0):
        batches = one_pass(bucketed, number)
        assert sorted(row for batch in batches for row in batch) == list(range(len(seconds)))
        assert all(len(batch) == 1 or len(batch) * seconds[batch].max() <= budget + 1e-9 for batch in batches)
    assert batches == one_pass(BucketedBatches(seconds, budget, seed, shuffle_buffer=buffer))


def test_the_order_is_the_one_that_stored_runs_continue_in():
    assert one_pass(BucketedBatches(np.arange(1.0, 9.0) / 100 + 1, 3.3, seed=0), 1) == [
        [2, 4, 7],
        [3, 6, 5],
        [1, 0],
    ]


def test_passes_and_seeds_differ_and_padding_is_small():
    seconds = np.random.default_rng(0).uniform(1, 30, 2000)
    bucketed = BucketedBatches(seconds, 120, seed=0)
    first = one_pass(bucketed)
    assert len({frozenset(batch) for batch in first} & {frozenset(b) for b in one_pass(bucketed, 1)}) < 10
    assert first != one_pass(BucketedBatches(seconds, 120, seed=1))
    assert sum(len(batch) * seconds[batch].max() for batch in first) < 1.1 * seconds.sum()


@pytest.mark.parametrize("small", [(1, 15), (20, 21)], ids=["like lengths", "other lengths"])
def test_ten_rows_and_a_thousand_at_equal_weights_are_drawn_equally_throughout(small):
    generator = np.random.default_rng(0)
    seconds = np.concatenate([generator.uniform(*small, 10), generator.uniform(1, 15, 1000)])
    bucketed = BucketedBatches(seconds, 60, seed=0, mixture=[(10, 0.5), (1000, 0.5)])
    rows = [row for number in range(10) for batch in one_pass(bucketed, number) for row in batch]
    assert abs(np.mean(np.array(rows) < 10) - 0.5) < 0.02
    assert max(len(list(run)) for _, run in itertools.groupby(rows, lambda row: row < 10)) < 100
    counts = Counter(rows)
    assert {counts[row] for row in range(10, 1010)} <= {5, 6}
    assert (
        len({tuple(row for batch in one_pass(bucketed, n) for row in batch if row < 10) for n in (0, 1)}) == 2
    )


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 1)), min_size=2, max_size=4), st.floats(5, 100))
def test_any_mixture_keeps_its_shares_and_the_budget(sources, budget):
    counts, weights = (np.array(values) for values in zip(*sources, strict=True))
    shares, seconds = weights / weights.sum(), np.random.default_rng(0).uniform(1, 5, counts.sum())
    bucketed = BucketedBatches(seconds, budget, 0, mixture=list(zip(counts, shares, strict=True)))
    batches = [batch for number in range(8) for batch in one_pass(bucketed, number)]
    assert all(len(batch) * seconds[batch].max(initial=0) <= budget + 1e-9 for batch in batches)
    drawn = np.histogram([row for batch in batches for row in batch], [0, *np.cumsum(counts)])[0]
    assert np.abs(drawn - 8 * counts.sum() * shares).max() <= len(bucketed.buckets)
    assert bucketed.sums(np.ones(len(seconds), int), 7).tolist() == [len(b) for b in one_pass(bucketed, 7)]


def test_a_large_corpus_is_read_a_few_blocks_at_a_time():
    seconds = np.random.default_rng(0).uniform(1, 15, 64_000)

    def blocks_touched(buffer):
        batches = one_pass(BucketedBatches(seconds, 60, 0, shuffle_buffer=buffer))
        return {row // 64 for batch in batches[: len(batches) // 20] for row in batch}

    near = blocks_touched(6_400)
    assert len(near) < 300 < 900 < len(blocks_touched(64_000)) and max(near) - min(near) > 900


def test_padding_is_under_a_tenth_on_librispeech(whisper_tiny, test_data):
    data = plain_data(whisper_tiny, test_data / "speech/librispeech/train.jsonl", screen=False)
    seconds = data.train_durations
    assert (
        sum(len(rows) * seconds[rows].max() for rows in one_pass(data.sampler.batches)) < 1.1 * seconds.sum()
    )


def samplers(model, data, num_ranks, accumulation, limits=None):
    """One for each rank, of a run that began with two batches in a step."""
    size, encoder = GlobalBatchSize(2, 1, 4.0), model.network.encoder
    return [
        TrainingSampler(
            *(data.train_corpus, data.train_rows, data.settings),
            **{"encoder": encoder, "window": "fit", "size": size, "seed": 0, "limits": limits},
            layout=RankLayout(rank, num_ranks, accumulation),
        )
        for rank in range(num_ranks)
    ]


def one_epoch(ranks):
    """The batches of all ranks that are not fillers, in their order."""
    dealt = [indices for step in zip(*ranks, strict=True) for indices in step]
    for sampler in ranks:
        sampler.advance_to(dealt[-1].sampler_state)
    return [indices for indices in dealt if indices.rows]


@pytest.mark.parametrize("layout", [(1, 1), (3, 1), (2, 2)])
def test_an_epoch_is_a_budget_of_tokens_over_all_ranks_and_the_batches_carry_on(model, manifest, layout):
    data = plain_data(model, manifest, manifest, tokens_per_epoch=70)
    ranks, targets, seen = samplers(model, data, *layout), data.train_corpus.num_targets, []
    for epoch in range(4):
        batches = one_epoch(ranks)
        tokens = [targets[indices.rows].sum() for indices in batches]
        assert sum(tokens[:-1]) < 70 <= sum(tokens) and ranks[0].state.epoch == epoch + 1
        seen += batches
    assert [indices.rows for indices in seen] == [ranks[0].batches[index] for index in range(len(seen))]
    assert len({indices.seed for indices in seen}) == len(seen)


@pytest.mark.parametrize("layout", [(1, 1), (2, 1), (3, 1), (2, 2)])
def test_limits_end_training_after_the_same_batches_on_any_ranks(model, manifest, layout):
    limits = TrainingLimits(None, 4, limit_train_batches=3, target_steps=600, passes=(2, 10))
    ranks = samplers(model, plain_data(model, manifest, manifest), *layout, limits)
    assert [[indices.index for indices in one_epoch(ranks)] for _ in range(2)] == [[0, 1, 2, 3, 4, 5], [6, 7]]
    assert ranks[0].state.step == ranks[0].total_steps == 4 and not list(ranks[0])


@pytest.mark.parametrize(("steps_per_epoch", "num_epochs"), [(5, 10), (100, 6), (1_000, 2)])
def test_the_default_length_is_whole_epochs_that_reach_the_target(steps_per_epoch, num_epochs):
    assert TrainingLimits(None, None, None, 600, (2, 10)).num_epochs(steps_per_epoch) == num_epochs
