import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.decoding.filters import timestamp_rules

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
