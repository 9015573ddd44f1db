import numpy as np
import pytest

from nemo_like.data.split import hold_out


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
