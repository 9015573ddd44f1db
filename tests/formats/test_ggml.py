import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nemo_like.formats.ggml import NUMBER_FORMATS

WEIGHTS = arrays(np.float32, (2, 64), elements=st.floats(-8, 8, width=32))
# fp16's smallest step, times the largest level.
UNDERFLOW = 2.0**-24 * 127


def largest_in_block(weights):
    return np.abs(weights.reshape(-1, 32)).max(axis=1, keepdims=True)


@given(WEIGHTS)
def test_q8_0_is_within_half_a_step(weights):
    blocks = np.frombuffer(NUMBER_FORMATS["q8_0"].encode(weights).tobytes(), "<f2, (32,)i1")
    restored = blocks["f0"].astype(float)[:, None] * blocks["f1"]
    assert (np.abs(restored - weights.reshape(-1, 32)) <= largest_in_block(weights) / 250 + UNDERFLOW).all()


@given(WEIGHTS)
def test_q5_0_is_within_a_step_and_keeps_the_largest_weight(weights):
    blocks = np.frombuffer(NUMBER_FORMATS["q5_0"].encode(weights).tobytes(), "<f2, <u4, (16,)u1")
    top_bits = blocks["f1"][:, None] >> np.arange(32) & 1
    levels = np.hstack([blocks["f2"] % 16, blocks["f2"] // 16]) + 16 * top_bits - 16
    restored, largest = blocks["f0"].astype(float)[:, None] * levels, largest_in_block(weights)
    assert (np.abs(restored - weights.reshape(-1, 32)) <= largest / 15.8 + UNDERFLOW).all()
    assert np.allclose(largest_in_block(restored), largest, rtol=1e-3, atol=UNDERFLOW)
