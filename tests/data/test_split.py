import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.data.split import hold_out, hold_out_test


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


@pytest.mark.parametrize(
    ("num_speakers", "unit", "size"), [(40, "speaker", 24), (6, "speaker", 40), (4, "row", 24)]
)
def test_a_test_set_is_whole_speakers_if_they_come_near_its_size(num_speakers, unit, size):
    held, chosen = hold_out_test(1 + np.arange(240) % num_speakers, np.arange(240), 0, 24)
    assert (chosen, len(held)) == (unit, size)


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(1, 30)), min_size=2), st.floats(0.01, 0.5))
def test_a_test_set_leaves_rows_and_shares_none_of_its_unit_with_them(keys, share):
    (speakers, recordings), size = np.array(keys).T, max(1, round(len(keys) * share))
    held, unit = hold_out_test(speakers, recordings, 0, size)
    assert size / 2 <= len(held) <= 2 * size and len(held) < len(keys)
    column = {"speaker": speakers, "recording": recordings, "row": np.arange(len(keys))}[unit]
    assert not {*column[held]} & {*np.delete(column, held)}
