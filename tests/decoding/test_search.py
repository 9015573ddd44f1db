import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nemo_like
from nemo_like.data.dataset import collate
from nemo_like.decoding import cuda_graph
from nemo_like.decoding.filters import suppress, timestamp_rules
from nemo_like.decoding.hotwords import Hotwords, Term
from nemo_like.decoding.search import Hypothesis, greedy_tokens, search
from nemo_like.nn.cache import CrossCache
from tests.cards import OnCard, played_graphs
from tests.helpers import make_whisper, sound

EOS = 256
POSITIONS = 14


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    make_whisper(folder, max_target_positions=POSITIONS, init_std=0.4)
    return nemo_like.load(folder, device="cpu").network.requires_grad_(False)


def encode(network, seeds):
    return network.encode(*collate([sound(0.3 + s / 10, s) for s in seeds], 0.0, torch.float32), "fit")


def favour_the_end(logits, step):
    """Makes a random model stop at varied lengths."""
    logits[:, EOS] += 1.2 * step


def plain_search(network, seed, prompt, width, per_token):
    """The same rules with no cache, batch or tensors of beams."""
    cross = encode(network, [seed])
    beams = [(0.0, [])]
    for step in range(POSITIONS - len(prompt)):
        candidates = [beam for beam in beams if EOS in beam[1]]
        for score, tokens in (beam for beam in beams if EOS not in beam[1]):
            logits = network.decoder.logits(network.decoder(torch.tensor([prompt + tokens]), cross)[:, -1])
            favour_the_end(logits, step)
            top = logits[0].log_softmax(-1).topk(width)
            candidates += [(score + float(p), [*tokens, int(t)]) for p, t in zip(*top, strict=True)]
        beams = sorted(candidates, reverse=True)[:width]
    beams = beams if per_token else beams[:1]
    _, best = max(beams, key=lambda beam: (EOS in beam[1], beam[0] / (len(beam[1]) + (EOS not in beam[1]))))
    return Hypothesis([token for token in best if token != EOS], truncated=EOS not in best)


@pytest.mark.parametrize(("width", "per_token"), [(1, True), (3, True), (3, False)])
@settings(max_examples=12)
@given(st.lists(st.lists(st.integers(0, 255), min_size=1, max_size=POSITIONS - 1), min_size=1, max_size=5))
def test_batched_search_equals_a_plain_one(network, width, per_token, prompts):
    seeds = range(len(prompts))
    cross, filters = encode(network, seeds), [favour_the_end]
    found = search(
        network.decoder, cross, prompts, eos_id=EOS, beam=width, per_token=per_token, filters=filters
    )
    assert found == [plain_search(network, seed, prompts[seed], width, per_token) for seed in seeds]


@pytest.mark.parametrize("width", [1, 3])
def test_finished_rows_leave_and_only_the_last_position_is_projected(network, monkeypatch, width):
    shapes, project = [], network.decoder.logits
    monkeypatch.setattr(network.decoder, "logits", lambda x: shapes.append(tuple(x.shape)) or project(x))
    cross = encode(network, [0, 1])
    never_end = suppress([EOS], torch.device("cpu"))
    found = search(network.decoder, cross, [[1] * 12, [1] * 10], eos_id=EOS, beam=width, filters=[never_end])
    assert shapes == [(2 * width, 32)] * 2 + [(width, 32)] * 2
    assert [(len(h.tokens), h.truncated) for h in found] == [(2, True), (4, True)]


def test_a_beam_wider_than_the_tokens_allowed_returns_a_real_one(network):
    cpu = torch.device("cpu")
    others = suppress([t for t in range(network.decoder.config.vocab_size) if t not in (7, EOS)], cpu)
    filters = [others, suppress([EOS], cpu, only_first=True)]
    [found] = search(network.decoder, encode(network, [0]), [[1]], eos_id=EOS, beam=5, filters=filters)
    assert set(found.tokens) == {7} and not found.truncated


@pytest.mark.parametrize(("per_token", "num_steps"), [(True, 4), (False, 1)])
def test_a_loop_behind_a_beam_that_has_ended_does_not_run_to_the_limit(network, per_token, num_steps):
    steps = []

    def end_at_once_or_loop(logits, step):
        steps.append(step)
        logits.fill_(-torch.inf)
        logits[:, 7], logits[:, EOS] = 0.0, -torch.inf if step else 1.0

    found = search(
        network.decoder,
        encode(network, [0]),
        [[1]],
        eos_id=EOS,
        beam=2,
        per_token=per_token,
        filters=[end_at_once_or_loop],
        should_stop=lambda clip, tokens: tokens == [7] * 4,
    )
    assert (found, len(steps)) == ([Hypothesis([], truncated=False)], num_steps)


def hotwords(*spellings, surprisal=30.0, is_boundary=lambda token: True):
    return Hotwords([Term((tuple(tokens),)) for tokens in spellings], lambda _: surprisal, is_boundary)


def steered(kind, num_clips):
    """The keywords of each kind of search."""
    terms = [hotwords(*torch.randint(256, (600, 2), generator=torch.Generator().manual_seed(0)).tolist())]
    return {
        "greedy": {},
        "beam": {"beam": 3},
        "timed": {"biases": [timestamp_rules(EOS + 11, EOS)] * num_clips},
        "hotwords": {"hotwords": terms * num_clips},
        "beam with hotwords": {"beam": 2, "hotwords": terms * num_clips},
    }[kind]


KINDS = ["greedy", "beam", "timed", "hotwords", "beam with hotwords"]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(
    st.lists(st.lists(st.integers(0, 255), min_size=1, max_size=POSITIONS - 1), min_size=1, max_size=6),
    st.integers(1, POSITIONS),
    st.booleans(),
)
def test_a_replayed_graph_gives_the_same_tokens_stops_and_attention(network, kind, prompts, limit, may_end):
    def run():
        seen, scores = [], {}
        found = search(
            network.decoder,
            encode(network, range(len(prompts))),
            prompts,
            eos_id=EOS,
            max_new_tokens=[limit + clip for clip in range(len(prompts))],
            filters=[favour_the_end] * may_end,
            should_stop=lambda clip, tokens: seen.append((clip, *tokens)) or sum(tokens[-1:]) % 9 == 1,
            on_attention=lambda clip, layer, queries, keys: scores.update({(clip, layer): queries @ keys.mT}),
            **steered(kind, len(prompts)),
        )
        return (found, sorted(seen)), scores

    expected, expected_scores = run()
    with played_graphs():
        outcome, scores = run()
    assert outcome == expected
    torch.testing.assert_close(scores, expected_scores, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_card_replays_one_graph_and_is_not_waited_for_more_often_with_more_rows(network, kind):
    def count(num_clips, num_tokens):
        cross = encode(network, [0] * num_clips)
        cross = CrossCache(
            *([t.as_subclass(OnCard) for t in own] for own in (cross.keys, cross.values)), None
        )
        OnCard.num_waits = 0
        with played_graphs() as graphs:
            search(
                network.decoder,
                cross,
                [[1]] * num_clips,
                eos_id=EOS,
                max_new_tokens=[num_tokens] * num_clips,
                filters=[suppress([EOS], "cpu")],
                should_stop=lambda clip, tokens: False,
                **steered(kind, num_clips),
            )
        assert [graph.num_replays for graph in graphs] == [num_tokens - 2]
        return OnCard.num_waits

    alone, shorter, together = count(1, 6), count(4, 3), count(4, 6)
    assert alone == together
    assert 1 <= (together - shorter) / 3 <= (1 if kind == "greedy" else 3)


def test_a_decoder_with_a_hook_is_not_recorded(network):
    with played_graphs():
        assert cuda_graph.can_record(network.decoder)
        with network.decoder.layers[0].feed_forward.up.register_forward_hook(lambda *_: None):
            assert not cuda_graph.can_record(network.decoder)


PROMPTS = st.lists(st.lists(st.integers(0, 255), min_size=1, max_size=6), min_size=1, max_size=3)


@pytest.mark.parametrize(("width", "per_token"), [(1, True), (3, True), (3, False)])
@settings(max_examples=8)
@given(PROMPTS, st.integers(0, 255))
def test_terms_that_are_begun_and_never_finished_change_nothing(network, width, per_token, prompts, second):
    def run(**more):
        cross, filters = encode(network, range(len(prompts))), [favour_the_end, suppress([0], "cpu")]
        options = {"eos_id": EOS, "beam": width, "per_token": per_token, "filters": filters}
        return search(network.decoder, cross, prompts, **options, **more)

    unfinishable = hotwords(*([first, second, 0] for first in range(256)))
    assert run(hotwords=[unfinishable] * len(prompts)) == run()


@settings(max_examples=12)
@given(PROMPTS, st.integers(0, 9))
def test_streamed_tokens_with_hotwords_are_those_of_a_batch(network, prompts, seed):
    spellings = torch.randint(256, (3000, 2), generator=torch.Generator().manual_seed(seed)).tolist()
    terms = hotwords(*spellings)
    options = {"eos_id": EOS, "pad_id": EOS, "filters": [favour_the_end], "should_stop": lambda *_: False}
    cross = encode(network, range(len(prompts)))
    found = search(network.decoder, cross, prompts, hotwords=[terms] * len(prompts), **options)
    for clip, (prompt, one) in enumerate(zip(prompts, found, strict=True)):
        cross = encode(network, [clip])
        tokens = greedy_tokens(
            network.decoder, cross, [prompt], hotwords=[terms], max_new_tokens=[99], **options
        )
        assert list(tokens) == one.tokens + [EOS] * (not one.truncated)


# The logits after each text. The model would write 1 2 9, and then end.
SCRIPT = {
    (): {1: 0, 5: -1},
    (1,): {2: 0, 3: -2},
    (1, 2): {9: 0},
    (1, 3): {9: 0},
    (5,): {6: 0, 8: -12},
    (5, 6): {7: 0},
    (5, 8): {9: 0},
}


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        (hotwords([1, 3]), [1, 3, 9]),
        (hotwords([5, 6]), [5, 6, 7]),
        (hotwords([5, 8]), [1, 2, 9]),  # Begun, and not what is spoken.
        (hotwords([5, 6], is_boundary=lambda token: token != 7), [1, 2, 9]),  # Only the start of a word.
        (hotwords([1, 3], surprisal=12), [1, 3, 9]),
        (hotwords([1, 3], *([4, n] for n in range(999)), surprisal=12), [1, 2, 9]),  # A common word of many.
        (hotwords([1, 3], *([4, n] for n in range(999))), [1, 3, 9]),
        (hotwords(), [1, 2, 9]),
    ],
)
def test_only_a_whole_term_is_favoured(network, width, terms, expected):
    def scripted(logits, tokens):
        logits.fill_(-torch.inf)
        for token, logit in SCRIPT.get(tuple(tokens), {EOS: 0}).items():
            logits[token] = logit

    cross = encode(network, [0])
    [found] = search(
        network.decoder, cross, [[1]], eos_id=EOS, beam=width, biases=[scripted], hotwords=[terms]
    )
    assert found == Hypothesis(expected, truncated=False)


def test_a_term_is_not_favoured_into_a_loop(network):
    def end_or_repeat(logits, tokens):
        logits.fill_(-torch.inf)
        logits[5], logits[EOS] = -0.5, 0.0

    cross, terms = encode(network, [0]), [hotwords([5])]
    [found] = search(network.decoder, cross, [[1]], eos_id=EOS, biases=[end_or_repeat], hotwords=terms)
    assert found == Hypothesis([5], truncated=False)
