import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.nn.cache import CrossCache, SelfCache


@settings(max_examples=25)
@given(st.integers(1, 8), st.lists(st.integers(1, 5), min_size=1, max_size=8))
def test_the_text_cache_keeps_all_that_was_written_as_it_grows(capacity, sizes):
    audio = [torch.zeros(2, 3, 1, 4)]
    cache = SelfCache(CrossCache(audio, audio, None), [0, 0], capacity)
    written = torch.randn(2, 2, 3, sum(sizes), 4)
    for new in written.split(sizes, dim=3):
        held = torch.stack(cache.write(0, *new))
        cache.advance(new.shape[3])
        assert torch.equal(held, written[:, :, :, : cache.length])
