import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.training.objective import total_norm


@given(
    st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=4),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_total_norm_is_that_of_all_the_elements(shapes, dtype):
    torch.manual_seed(0)
    gradients = [torch.randn(shape, dtype=dtype).transpose(0, -1) for shape in shapes]
    elements = [element for gradient in gradients for element in gradient.flatten().tolist()]
    assert total_norm(gradients) == pytest.approx(math.hypot(*elements), rel=1e-5)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_bad_element_shows_in_the_total_norm(bad):
    assert not math.isfinite(total_norm([torch.ones(3), torch.tensor([[0.0, bad]])]))
