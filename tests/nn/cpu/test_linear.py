import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.nn.cpu.linear import OneDnnProducts
from tests.helpers import assert_close

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a torch with oneDNN")


@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 5), max_size=3),
    st.booleans(),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float64]),
)
@torch.no_grad()
def test_a_product_is_torchs_own_in_any_shape_and_layout(shape, has_bias, is_strided, dtype):
    x, weight, bias = (torch.randn(*size, 2, dtype=dtype)[..., 0] for size in ([*shape, 9], [7, 9], [7]))
    if not is_strided:
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
    with OneDnnProducts():
        ours, empty = (F.linear(rows, weight, bias=bias if has_bias else None) for rows in (x, x[None][:0]))
    assert_close(ours, F.linear(x, weight, bias if has_bias else None), 1e-5)
    assert empty.shape == (0, *shape, 7)


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"scale": 0.0}, {"attn_mask": torch.randn(1, 510)}]
)
@torch.no_grad()
def test_long_attention_is_torchs_own(options):
    heads = torch.randn(3, 2, 2, 510, 8)
    with OneDnnProducts():
        ours = F.scaled_dot_product_attention(*heads, **options)
    assert_close(ours, F.scaled_dot_product_attention(*heads, **options), 1e-5)
