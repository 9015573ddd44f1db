import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nemo_like
from nemo_like.data.dataset import collate
from nemo_like.decoding.filters import suppress
from nemo_like.decoding.fixed_slots import FixedSlots
from nemo_like.decoding.search import Hypothesis, search
from tests.helpers import make_whisper, sound

EOS = 256
POSITIONS = 14


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    make_whisper(folder, max_target_positions=POSITIONS, init_std=0.4)
    return nemo_like.load(folder, device="cpu").network.requires_grad_(False)


def listen(network, seeds):
    return network.listen(*collate([sound(0.3 + s / 10, s) for s in seeds], 0.0, torch.float32), "fit")


def favour_the_end(logits, step):
    """Makes a random model stop at varied lengths."""
    logits[:, EOS] += 1.2 * step


def plain_search(network, seed, prompt, width, per_token):
    """The same rules with no cache, batch or tensors of beams."""
    cross = listen(network, [seed])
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
    cross, filters = listen(network, seeds), [favour_the_end]
    found = search(
        network.decoder, cross, prompts, eos_id=EOS, beam=width, per_token=per_token, filters=filters
    )
    assert found == [plain_search(network, seed, prompts[seed], width, per_token) for seed in seeds]


@pytest.mark.parametrize("width", [1, 3])
def test_finished_rows_leave_and_only_the_last_position_is_projected(network, monkeypatch, width):
    shapes, project = [], network.decoder.logits
    monkeypatch.setattr(network.decoder, "logits", lambda x: shapes.append(tuple(x.shape)) or project(x))
    cross = listen(network, [0, 1])
    never_end = suppress([EOS], torch.device("cpu"))
    found = search(network.decoder, cross, [[1] * 12, [1] * 10], eos_id=EOS, beam=width, filters=[never_end])
    assert shapes == [(2 * width, 32)] * 2 + [(width, 32)] * 2
    assert [(len(h.tokens), h.truncated) for h in found] == [(2, True), (4, True)]


def test_a_beam_wider_than_the_tokens_allowed_returns_a_real_one(network):
    cpu = torch.device("cpu")
    others = suppress([t for t in range(network.decoder.config.vocab_size) if t not in (7, EOS)], cpu)
    filters = [others, suppress([EOS], cpu, only_first=True)]
    [found] = search(network.decoder, listen(network, [0]), [[1]], eos_id=EOS, beam=5, filters=filters)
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
        listen(network, [0]),
        [[1]],
        eos_id=EOS,
        beam=2,
        per_token=per_token,
        filters=[end_at_once_or_loop],
        should_stop=lambda clip, tokens: tokens == [7] * 4,
    )
    assert (found, len(steps)) == ([Hypothesis([], truncated=False)], num_steps)


@pytest.fixture(scope="module")
def slots(network):
    """Shared, so that each batch finds what the last one left."""
    return FixedSlots(network.decoder)


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.integers(0, 255), min_size=1, max_size=POSITIONS - 1), min_size=1, max_size=6),
    st.integers(1, POSITIONS),
    st.booleans(),
)
def test_fixed_slots_give_the_same_tokens_and_stop_at_the_same_ones(network, slots, prompts, limit, may_end):
    def run(slots):
        seen = []
        found = search(
            network.decoder,
            listen(network, range(len(prompts))),
            prompts,
            eos_id=EOS,
            max_new_tokens=[limit + clip for clip in range(len(prompts))],
            filters=[favour_the_end] * may_end,
            should_stop=lambda clip, tokens: seen.append((clip, *tokens)) or tokens[-1] % 9 == 0,
            slots=slots,
        )
        return found, sorted(seen)

    assert run(slots) == run(None)
