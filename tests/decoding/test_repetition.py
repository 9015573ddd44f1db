from hypothesis import given
from hypothesis import strategies as st

from nemo_like.decoding.repetition import closing_repeat, longest_repeat


@given(st.lists(st.integers(0, 2), max_size=14))
def test_repeats_are_those_that_trying_every_stretch_finds(tokens):
    stretches = [
        (end, end - start - period)
        for end in range(len(tokens) + 1)
        for start in range(end)
        for period in range(1, (end - start) // 2 + 1)
        if tokens[start : end - period] == tokens[start + period : end]
    ]
    longest, closing = longest_repeat(tokens), closing_repeat(tokens)
    assert (longest and longest.num_copied) == max((n for _, n in stretches), default=None)
    assert (closing and closing.num_copied) == max(
        (n for end, n in stretches if end == len(tokens)), default=None
    )
