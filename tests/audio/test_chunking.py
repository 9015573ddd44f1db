from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.audio.chunking import plan_chunks
from tests.helpers import RATE

LIMITS = st.sampled_from([(20, 30), (30, 40)])
NEAR_WHOLE_SECONDS = st.builds(lambda s, d: s * RATE + d, st.integers(1, 400), st.integers(-1, 1))
LENGTHS = st.integers(1, 4 * 3600 * RATE) | NEAR_WHOLE_SECONDS


@given(LENGTHS, LIMITS)
def test_every_sample_is_covered_overlaps_are_exact_and_no_chunk_passes_the_limit(length, limits):
    chunks = plan_chunks(length, limits)
    assert chunks[0][0] == 0 and chunks[-1][1] == length
    assert all(earlier[1] - later[0] == RATE and later[1] > earlier[1] for earlier, later in pairwise(chunks))
    assert all(0 < end - start <= limits[1] * RATE for start, end in chunks)
    assert len({end - start for start, end in chunks[:-1]}) <= 1
    assert (len(chunks) == 1) == (length <= limits[1] * RATE)


@given(LENGTHS.filter(lambda length: length > 40 * RATE), LIMITS)
def test_the_size_leaves_the_longest_last_chunk_and_is_the_smallest_on_a_tie(length, limits):
    def last_chunk(seconds):
        left = length
        while left > seconds * RATE:
            left -= (seconds - 1) * RATE
        return left

    lasts = {seconds: last_chunk(seconds) for seconds in range(limits[0], limits[1] + 1)}
    expected = min(seconds for seconds, last in lasts.items() if last == max(lasts.values()))
    assert plan_chunks(length, limits)[0] == (0, expected * RATE)


@pytest.mark.parametrize(
    ("seconds", "expected"), [(30, [(0, 30)]), (31, [(0, 20), (19, 31)]), (59, [(0, 30), (29, 59)])]
)
def test_worked_examples(seconds, expected):
    assert plan_chunks(seconds * RATE, (20, 30)) == [(a * RATE, b * RATE) for a, b in expected]
