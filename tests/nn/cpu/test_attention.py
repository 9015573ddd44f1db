"""The stand-ins for torch's fused attention give its results."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from nemo_like.nn.cpu.attention import Int8CrossCache, attend_by_heads
from tests.helpers import assert_close
from tests.nn.networks import LENGTHS, MASKS, attention_inputs, make_network


@settings(max_examples=25)
@given(LENGTHS, st.integers(1, 20), MASKS)
def test_a_head_at_a_time_equals_the_fused_kernel(lengths, num_queries, kind):
    heads, mask = attention_inputs(lengths, num_queries, kind)
    plain = F.scaled_dot_product_attention(*heads, mask)
    assert_close(attend_by_heads(*heads, mask), plain, 1e-5)
    assert_close(attend_by_heads(*(x.bfloat16() for x in heads), mask).float(), plain, 0.03)


@settings(max_examples=40)
@given(LENGTHS, st.integers(-300, 300), MASKS)
def test_scores_too_large_or_small_for_their_powers_give_the_same(lengths, offset, kind):
    (queries, keys, values), mask = attention_inputs(lengths, 3, kind)
    keys[..., 0] = 8**0.5
    plain = F.scaled_dot_product_attention(queries, keys, values, mask)
    queries[:, 0, 1, 0] += offset  # Moves all of one query's scores, which changes no weight.
    assert_close(attend_by_heads(queries, keys, values, mask), plain, 1e-3)


def test_queries_past_one_block_equal_the_fused_kernel():
    heads, mask = attention_inputs([20, 7], 1_203, "allowed")
    assert_close(attend_by_heads(*heads, mask), F.scaled_dot_product_attention(*heads, mask), 1e-5)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 100), min_size=2, max_size=4), st.integers(1, 12), st.data())
@torch.no_grad()
def test_keys_in_one_byte_agree_also_after_clips_leave(lengths, num_queries, data):
    network = make_network("whisper")
    frames, queries = [torch.randn(n, 16) for n in lengths], torch.randn(len(lengths), 2, num_queries, 8)
    small = Int8CrossCache(network.decoder, frames)
    plain = network.decoder.cross_cache(
        nn.utils.rnn.pad_sequence(frames, batch_first=True), torch.tensor(lengths)
    )
    while lengths:
        assert small.num_clips == plain.num_clips == len(lengths)
        assert_close(small.attend(0, queries), plain.attend(0, queries), 0.01)
        assert_close(*(cache.clip_keys(0, 0)[:, : lengths[0]] for cache in (small, plain)), 0.01)
        order = data.draw(st.permutations(range(len(lengths))))[1:]
        lengths, queries = [lengths[place] for place in order], queries[order]
        for cache in (small, plain):
            cache.select(torch.tensor(order, dtype=torch.long))
