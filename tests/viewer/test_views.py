import html
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_like.data.augment import Augmentation
from nemo_like.data.sources import read_rows
from nemo_like.logging import printable
from nemo_like.viewer import pictures, row_view, training_view
from nemo_like.viewer.markup import tag
from tests.helpers import sound, write_rows, write_wav


@given(st.text("<>&\"' =/ab\u202e\x00"))
def test_any_text_stays_text(text):
    match = re.fullmatch(r'<p title="([^"<>]*)">([^<>]*)</p>', tag("p", [text], title=text))
    assert [html.unescape(part) for part in match.groups()] == [printable(text)] * 2


def test_a_segment_keeps_its_rate_and_channels_unless_it_is_long(tmp_path, monkeypatch):
    stereo = np.stack([sound(2, 1, 44_100), sound(2, 2, 44_100)])
    write_wav(tmp_path / "a.wav", stereo.T, 44_100)
    manifest = write_rows(tmp_path / "a.jsonl", [{"audio_filepath": "a.wav", "offset": 0.5, "duration": 1}])
    [row] = read_rows(manifest, with_text=False)
    samples, rate = row_view.heard(row.cut)
    assert rate == 44_100
    np.testing.assert_array_equal(samples, stereo[:, 22_050:66_150])
    monkeypatch.setattr(row_view, "_MAX_NATIVE_SAMPLES", 1_000)
    samples, rate = row_view.heard(row.cut)
    assert (samples.shape, rate) == ((1, 16_000), 16_000)


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100])
def test_a_tone_is_drawn_at_its_height_and_time(rate):
    tone = np.sin(2 * np.pi * 2_000 * np.arange(rate) / rate) * (np.arange(rate) > rate // 2)
    lightness = np.asarray(pictures.spectrogram_image(tone, rate).convert("L"))
    assert lightness[:, 450].argmax() / (len(lightness) - 1) == 0.75
    assert lightness[:, :280].max() == lightness.min()


def test_silence_and_a_single_sample_can_be_drawn():
    assert "peak −∞ dBFS" in pictures.waveform(np.zeros((1, 1), np.float32), 16_000)
    assert np.ptp(np.asarray(pictures.spectrogram_image(np.zeros(1), 16_000).convert("L"))) == 0


def test_the_augmentation_is_the_one_asked_for_or_else_the_runs_own(tmp_path):
    assert training_view.choose_augmentation(None, [tmp_path]) is training_view.EXAMPLE
    (tmp_path / "config.yaml").write_text("data: {speed_change: 0.2, noise: null, train: a.jsonl}")
    assert training_view.choose_augmentation(None, [tmp_path]) == Augmentation(speed_change=0.2)
    assert training_view.choose_augmentation({"data.gain_db": "3"}, [tmp_path]) == Augmentation(gain_db=3)


def test_a_fault_in_one_section_is_a_plain_message_there(caplog):
    assert "That failed (division by zero)" in row_view.section("Sum", lambda: 1 / 0)
    assert "Traceback" in caplog.text
