import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.decoding.filters import closing_repeat, longest_repeat, timestamp_rules

END, FIRST_TIME, SIZE = 40, 45, 145


@given(st.integers(0, 10_000))
def test_any_logits_give_text_between_times_that_never_go_back(seed):
    rule, generator, tokens = timestamp_rules(FIRST_TIME, END), torch.Generator().manual_seed(seed), []
    while len(tokens) < 30 and END not in tokens:
        logits = 4 * torch.randn(SIZE, generator=generator)
        rule(logits, tokens)
        assert logits.isfinite().any()
        tokens.append(int(logits.argmax()))
    times = [token for token in tokens if token >= FIRST_TIME]
    assert FIRST_TIME <= tokens[0] <= FIRST_TIME + 50 and times == sorted(times)
    assert not any(END < token < FIRST_TIME for token in tokens)
    runs = [
        len(list(run)) for is_time, run in itertools.groupby(tokens, lambda t: t >= FIRST_TIME) if is_time
    ]
    assert runs[0] == 1 and set(runs[1:-1]) <= {2}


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
