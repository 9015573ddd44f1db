"""How the ranks share a sequential source."""

import itertools

from nemo_like.data.sampler import GlobalBatchSize, RankLayout, SamplerState
from nemo_like.data.streaming import StreamingSampler
from tests.data.sequential import write_sequential
from tests.helpers import plain_data


def test_a_sequential_source_is_split_by_shard_shuffled_and_resumed_at_a_shard(model, manifest, tmp_path):
    data = plain_data(model, write_sequential(tmp_path), manifest, shuffle_buffer=5)

    def streamed(rank, num_ranks, num_steps, state=None):
        sampler = StreamingSampler(
            *(data.train_corpus, data.train_rows, data.settings),
            **{"encoder": model.network.encoder, "window": "fit", "seed": 0, "sum_over_ranks": None},
            size=GlobalBatchSize(num_ranks, 1, 5.0),
            layout=RankLayout(rank, num_ranks),
        )
        sampler.advance_to(state or SamplerState())
        taken = list(itertools.islice(sampler, num_steps))
        return [row.cut.supervisions[0].text for one in taken for _, row in one.rows], taken[-1].sampler_state

    first, second = (streamed(rank, 2, 3)[0] for rank in (0, 1))
    assert len(set(first + second)) == 30 and not {text[0] for text in first} & {text[0] for text in second}
    assert first[:5] != sorted(first[:5]) or second[:5] != sorted(second[:5])
    resumed, _ = streamed(0, 2, 1, streamed(0, 2, 4)[1])
    assert {text[0] for text in resumed} == {first[-1][0]} != {first[0][0]} and f"{first[-1][0]}0" in resumed
    # With more ranks than shards, they share each shard's rows.
    shares = [streamed(rank, 5, 1)[0] for rank in (0, 2)]
    assert {text[1] for text in shares[0]} == set("05") and {text[1] for text in shares[1]} == set("27")
