import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.data.dataset import collate
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.nn import sparse_window
from nemo_like.nn.loss import soft_targets_of, summed_divergence
from nemo_like.nn.sparse_window import PERIOD, sample_positions
from tests.helpers import DEMO, assert_close, sound


@given(st.integers(26, 1500), st.integers(0, PERIOD - 1))
def test_the_positions_kept_stand_for_the_whole_window(num_heard, phase):
    positions, log_weights = sample_positions(num_heard, 1500, PERIOD, phase)
    assert positions.diff().min() > 0 and positions[-1] == 1499
    assert positions[:num_heard].tolist() == list(range(num_heard)) and not log_weights[:num_heard].any()
    assert float(log_weights.exp().sum()) == pytest.approx(1500, rel=1e-4)
    assert len(positions) <= num_heard + PERIOD + 16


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


def test_stock_whisper_hardly_notices_it_though_it_does_the_fitted_window(whisper_tiny):
    model, audio = whisper_tiny, [load_audio(read_rows(DEMO / "test.jsonl", with_text=True)[0].cut)]
    prompt = model.prompt.encode(model.prompt.resolve({"source_lang": "en"}))
    tokens = prompt + model.tokenizer.encode(model.transcribe(audio[0], 16_000, language="en").text)
    full, sampled, fit = (logits_of(model, audio, tokens, w)[0, 3:] for w in ("full", "sampled", "fit"))
    near, far = (
        float(summed_divergence(logits, soft_targets_of(full))) / len(full) for logits in (sampled, fit)
    )
    assert near < 0.02 and far > 5 * near


@given(st.integers(0, 1_000), st.floats(0.1, 8))
def test_the_divergence_is_zero_at_the_teacher_and_bounded_by_the_true_one(seed, spread):
    teacher, student = spread * torch.randn(2, 6, 200, generator=torch.Generator().manual_seed(seed))
    true = (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum()
    assert abs(summed_divergence(teacher, soft_targets_of(teacher))) < 0.02
    assert -0.02 < summed_divergence(student, soft_targets_of(teacher)) <= true * 1.01 + 0.02
