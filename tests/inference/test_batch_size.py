import pytest

import nemo_like
from nemo_like.inference import batch_size
from nemo_like.inference.batch_size import MAX_BATCH_SIZE, window_bytes
from tests.cards import played_graphs
from tests.helpers import RATE, sound, write_wav


@pytest.mark.parametrize(("room", "expected"), [(0, 1), (7, 5), (1_000, MAX_BATCH_SIZE)])
def test_a_batch_on_a_card_follows_its_free_memory(model, tmp_path, monkeypatch, room, expected):
    monkeypatch.setattr(
        batch_size, "free_bytes", lambda _: room * window_bytes(model, seconds=1, window="fit")
    )
    results = nemo_like.transcribe(model, [write_wav(tmp_path / "a.wav", sound(1))], window="fit")
    assert results.statistics["final_batch_size"] == expected


def test_a_window_needs_more_when_it_is_longer_or_has_more_beams(whisper_tiny):
    short = window_bytes(whisper_tiny, seconds=1, window="fit")
    assert short < window_bytes(whisper_tiny, seconds=1, window="fit", rows=8)
    assert short < window_bytes(whisper_tiny, seconds=1) == window_bytes(whisper_tiny)


def test_a_card_replays_graphs_with_no_option_and_gives_the_same_text(model):
    clips, options = [sound(0.4 + 0.3 * seed, seed) for seed in range(2)], {"window": "fit", "vad": False}
    expected = [transcript.text for transcript in model.transcribe(clips, RATE, **options)]
    with played_graphs() as graphs:
        assert [transcript.text for transcript in model.transcribe(clips, RATE, **options)] == expected
    assert graphs[0].num_replays
