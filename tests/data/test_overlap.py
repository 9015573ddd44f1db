import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.data.cuts import Row
from nemo_like.data.overlap import KINDS_SHARED, AudioIndex, find_shared
from nemo_like.data.sources import read_rows
from tests.helpers import RATE, sound, write_wav


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    folder = tmp_path_factory.mktemp("call")
    write_wav(folder / "call.wav", np.stack([sound(10, 1), sound(10, 2)], axis=1))
    return read_rows(folder / "call.wav", with_text=False)[0]


stretches = st.tuples(st.integers(0, 1), st.integers(0, 6), st.integers(1, 4))


@given(stretches, stretches)
def test_stretches_of_a_recording_overlap_only_on_one_channel_and_at_one_time(call, first, second):
    one, other = (
        call.cut.with_channels(channel).truncate(offset=start, duration=length)
        for channel, start, length in (first, second)
    )
    seconds = [set(range(start, start + length)) for _, start, length in (first, second)]
    is_found = AudioIndex([Row("there", cut=one)]).find(other) == "there"
    assert is_found == (first[0] == second[0] and bool(seconds[0] & seconds[1]))


def test_clips_that_were_padded_with_silence_are_not_taken_for_copies(tmp_path):
    for seed in (1, 2):
        write_wav(tmp_path / f"{seed}.wav", np.pad(sound(1, seed), (0, 9 * RATE)))
    one, other = read_rows(tmp_path, with_text=False)
    assert AudioIndex([one]).find(other.cut) is None


# Few values, so that many are shared, and some that need all 64 bits.
keys = st.lists(
    st.tuples(*[st.sampled_from([0, 1, 2, 2**64 - 2, 2**64 - 1])] * len(KINDS_SHARED)), max_size=6
)


@given(keys, keys)
def test_a_row_is_matched_with_the_first_that_shares_each_key_and_its_audio_only_once(rows, others):
    def columns(table):
        return lambda kind: np.array([row[KINDS_SHARED.index(kind)] for row in table], np.uint64)

    found = find_shared(columns(rows), columns(others))
    for number, row in enumerate(rows):
        expected = [
            next((place for place, other in enumerate(others) if key and other[column] == key), -1)
            for column, key in enumerate(row)
        ]
        closest = next((column for column in range(3) if expected[column] >= 0), 2)
        expected[closest + 1 : 3] = [-1] * (2 - closest)
        assert [found[kind][number] for kind in KINDS_SHARED] == expected
