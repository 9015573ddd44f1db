import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lhotse import MonoCut, Recording, SupervisionSegment

from nemo_like.data.split import hold_out
from nemo_like.data.stream import BatchStream


def one_pass(stream, number=0):
    return [stream[number * stream.batches_per_pass + place] for place in range(stream.batches_per_pass)]


@given(st.lists(st.floats(0.1, 30), min_size=1, max_size=200), st.floats(1, 200), st.integers(0, 9))
def test_each_pass_has_every_row_once_within_the_budget(seconds, budget, seed):
    seconds = np.array(seconds)
    stream = BatchStream(seconds, budget, seed)
    for number in (2, 0):
        batches = one_pass(stream, number)
        assert sorted(row for batch in batches for row in batch) == list(range(len(seconds)))
        assert all(len(batch) == 1 or len(batch) * seconds[batch].max() <= budget + 1e-9 for batch in batches)
    assert batches == one_pass(BatchStream(seconds, budget, seed))


def test_passes_and_seeds_differ_and_padding_is_small():
    seconds = np.random.default_rng(0).uniform(1, 30, 2000)
    stream = BatchStream(seconds, 120, seed=0)
    first = one_pass(stream)
    assert len({frozenset(batch) for batch in first} & {frozenset(b) for b in one_pass(stream, 1)}) < 10
    assert first != one_pass(BatchStream(seconds, 120, seed=1))
    assert sum(len(batch) * seconds[batch].max() for batch in first) < 1.1 * seconds.sum()
    assert len({stream.seed_of(index) for index in range(100)}) == 100


def make_cuts(count, speaker, recording):
    cuts = []
    for index in range(count):
        name = f"recording{recording(index)}"
        supervision = SupervisionSegment(str(index), name, 0, 1, speaker=speaker(index))
        cuts.append(MonoCut(str(index), 0, 1, 0, [supervision], recording=Recording(name, [], 16_000, 1, 1)))
    return cuts


@pytest.mark.parametrize(
    ("count", "speaker", "recording", "unit", "size"),
    [
        (400, lambda i: f"s{i % 40}", lambda i: i, "speaker", 20),
        (380, lambda i: f"s{i % 19}", lambda i: i, "row", 19),
        (400, lambda i: f"s{i}" if i < 5 else f"big{i % 4}", lambda i: i // 10, "recording", 20),
        (2000, lambda i: f"s{i}" if i < 30 else "main", lambda i: i, "row", 100),
        (400, lambda i: None, lambda i: i % 2, "row", 20),
        (20_000, lambda i: None, lambda i: i, "row", 500),
        (2, lambda i: None, lambda i: i, "row", 1),
    ],
)
def test_the_widest_unit_that_fits_is_held_out(count, speaker, recording, unit, size):
    cuts = make_cuts(count, speaker, recording)
    held, chosen = hold_out(cuts, seed=0)
    assert (chosen, len(held)) == (unit, size)
    key = {"speaker": speaker, "recording": recording, "row": lambda i: i}[unit]
    assert not {key(i) for i in held} & {key(i) for i in range(count) if i not in held}
    assert hold_out(cuts, seed=0)[0] == held
