"""The sampled window of training, and the thinned one of decoding, beside the full window."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nemo_like
from nemo_like.data.dataset import collate
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.errors import InputError
from nemo_like.inference.encode import STRIDES, cross_cache, decoding, encode, encode_thinned
from nemo_like.inference.prepare import prepare
from nemo_like.nn import sparse_window
from nemo_like.nn.loss import soft_targets_of, summed_divergence
from nemo_like.nn.sparse_window import PERIOD, sample_positions, thin_positions
from tests.helpers import DEMO, RATE, ROOT, assert_close, needs_int8, sound


@given(st.integers(26, 1500), st.integers(0, PERIOD - 1))
def test_the_sampled_positions_stand_for_the_whole_window(clip_size, phase):
    positions, log_weights = sample_positions(clip_size, 1500, phase)
    assert positions.diff().min() > 0 and positions[-1] == 1499
    assert positions[:clip_size].tolist() == list(range(clip_size)) and not log_weights[:clip_size].any()
    assert float(log_weights.exp().sum()) == pytest.approx(1500, rel=1e-4)
    assert len(positions) <= clip_size + PERIOD + 16


@torch.no_grad()
def logits_of(model, audio, tokens, window, is_blank=None):
    cross = model.network.encode(*collate(audio, 0.0, torch.float32), window, is_blank_padded=is_blank)
    return model.network.decoder.logits(model.network.decoder(torch.tensor([tokens] * len(audio)), cross))


@pytest.mark.parametrize("is_blank", [None, torch.tensor([True, False])])
def test_with_nothing_left_out_it_is_the_full_window(model, monkeypatch, is_blank):
    monkeypatch.setattr(sparse_window, "PERIOD", 2_000)
    audio = [sound(0.7), sound(1.3, seed=1)]
    sampled, full = (logits_of(model, audio, [257, 5, 9], window, is_blank) for window in ("sampled", "full"))
    assert_close(sampled, full)


def test_stock_whisper_hardly_notices_sampling_though_it_does_the_fitted_window(whisper_tiny):
    model, audio = whisper_tiny, [load_audio(read_rows(DEMO / "test.jsonl", with_text=True)[0].cut)]
    prompt = model.prompt.encode(model.prompt.resolve({"source_lang": "en"}))
    tokens = prompt + model.tokenizer.encode(model.transcribe(audio[0], 16_000, language="en").text)
    full, sampled, fit = (logits_of(model, audio, tokens, w)[0, 3:] for w in ("full", "sampled", "fit"))
    near, far = (
        float(summed_divergence(logits, soft_targets_of(full))) / len(full) for logits in (sampled, fit)
    )
    assert near < 0.02 and far > 5 * near


@given(st.integers(1, 1500), st.integers(1, 1500), st.integers(1, 5))
def test_the_thinned_positions_stand_for_the_whole_window(clip_size, size, stride):
    clip_size = min(clip_size, size)
    positions, log_weights = thin_positions(clip_size, size, stride)
    assert positions[:clip_size].tolist() == list(range(clip_size)) and not log_weights[:clip_size].any()
    assert positions[-1] == size - 1 and all(0 < gap <= stride for gap in positions.diff().tolist())
    assert float(log_weights.exp().sum()) == pytest.approx(size, rel=1e-4)
    assert len(positions) <= clip_size + (size - clip_size) / stride + 52


@torch.no_grad()
def log_probs(model, encoded, tokens):
    decoder = model.network.decoder
    hidden = decoder(torch.tensor([tokens] * len(encoded)), cross_cache(model, encoded))
    return decoder.logits(hidden).log_softmax(dim=-1)


@settings(max_examples=4)
@given(st.integers(1, 30 * RATE), st.just(1))
@example(30 * RATE - 4000, 4)
@example(RATE - 1600, 1)
@example(30 * RATE - 1000, 1)
@torch.no_grad()
def test_with_nothing_thinned_it_is_the_full_window(tiny, length, stride):
    model, audio = nemo_like.load(tiny, device="cpu"), [sound(length / RATE)]
    assert_close(encode_thinned(model, audio, stride)[0].frames, encode(model, audio, "full")[0].frames)


@torch.no_grad()
def test_the_first_layer_is_exact_where_it_is_computed(model):
    encoder, clips = model.network.encoder, [torch.from_numpy(sound(2))]
    del encoder.layers[1:]
    [(whole, _)], [(thinned, _)] = (encoder.forward_thinned(clips, stride) for stride in (1, 4))
    assert len(thinned) < 500
    assert_close(thinned, whole[thin_positions(125, 1500, 4)[0]])


@torch.no_grad()
def test_the_decoder_weighs_each_clips_own_silence(model):
    clips, tokens = [sound(0.7), sound(30, seed=1), sound(11, seed=2)], [257, 5, 9]
    alone = [log_probs(model, encode(model, [clip], "sampled"), tokens) for clip in clips]
    assert_close(log_probs(model, encode(model, clips, "sampled"), tokens), torch.cat(alone))


@torch.no_grad()
def test_stock_whisper_hardly_notices_thinning(whisper_tiny):
    """int8's rounding alone costs 1e-3 or more."""
    model, audio = whisper_tiny, [load_audio(read_rows(DEMO / "test.jsonl", with_text=True)[0].cut)]
    prompt = model.prompt.encode(model.prompt.resolve({"source_lang": "en"}))
    text = model.transcribe(audio[0], RATE, language="en", precision="fp32").text
    tokens = prompt + model.tokenizer.encode(text)
    exact = log_probs(model, encode(model, audio, "full"), tokens)
    for window, limit in (("full", 1e-4), ("sampled", 5e-4)):
        ours = log_probs(model, encode_thinned(model, audio, STRIDES[window]), tokens)
        assert 0 < (exact.exp() * (exact - ours)).sum(dim=-1)[0, len(prompt) - 1 :].mean() < limit


@pytest.mark.parametrize(
    ("precision", "window", "count"),
    [
        ("fp32", "full", 1500),
        ("fp16", "full", 1500),
        ("bf16", "full", 806),
        pytest.param("int8", "full", 806, marks=needs_int8),
        ("fp32", "sampled", 459),
        pytest.param("int8", "sampled", 459, marks=needs_int8),
    ],
)
def test_a_processor_halves_the_silence_only_in_its_fast_precisions(model, precision, window, count):
    with decoding(prepared := prepare(model, precision), precision):
        assert len(encode(prepared, [sound(1)], window)[0].frames) == count


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_the_sampled_window_keeps_the_times_and_gives_the_same_text_in_any_batch(whisper_tiny, precision):
    path = DEMO / "audio/test-02-cori.opus"
    options = {"language": "en", "timestamps": "word", "precision": precision}
    full = whisper_tiny.transcribe(path, **options)
    sampled = whisper_tiny.transcribe(path, window="sampled", **options)
    ends = [[word.end for segment in one.segments for word in segment.words] for one in (full, sampled)]
    # The first letter's case is a near-tie, which int8's rounding can turn.
    assert precision == "auto" or sampled.text.split()[:2] == full.text.split()[:2]
    assert sampled.text.lower().split()[:2] == full.text.lower().split()[:2]
    assert abs(ends[0][-1] - ends[1][-1]) < 0.2
    assert abs(len(ends[0]) - len(ends[1])) <= 2 and ends[1][:2] == pytest.approx(ends[0][:2], abs=0.1)
    longer = DEMO / "audio/train-52-cori.opus"
    assert whisper_tiny.transcribe([longer, path], window="sampled", **options)[1].text == sampled.text


def test_a_model_without_the_sampled_window_refuses_it():
    canary = nemo_like.load(ROOT / "tests/stored/3/base", device="cpu")
    with pytest.raises(InputError, match=r"window cannot be 'sampled'\. Choose from: fit"):
        canary.transcribe(sound(1), 16_000, language="en", window="sampled")
