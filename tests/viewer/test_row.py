import numpy as np

from nemo_like.data.sources import read_rows
from nemo_like.viewer.row import playable_audio
from nemo_like.viewer.training_view import EXAMPLE_AUGMENTATION, choose_augmentation
from tests.helpers import sound, write_rows, write_wav


def test_a_segment_keeps_its_rate_and_channels_unless_it_is_long(tmp_path, monkeypatch):
    stereo = np.stack([sound(2, 1, 44_100), sound(2, 2, 44_100)])
    write_wav(tmp_path / "a.wav", stereo.T, 44_100)
    manifest = write_rows(tmp_path / "a.jsonl", [{"audio_filepath": "a.wav", "offset": 0.5, "duration": 1}])
    [row] = read_rows(manifest, with_text=False)
    samples, rate = playable_audio(row.cut)
    assert rate == 44_100
    np.testing.assert_array_equal(samples, stereo[:, 22_050:66_150])
    monkeypatch.setattr("nemo_like.viewer.row._MAX_NATIVE_SAMPLES", 1_000)
    samples, rate = playable_audio(row.cut)
    assert (samples.shape, rate) == ((1, 16_000), 16_000)


def test_the_augmentation_is_the_one_asked_for_or_else_the_runs_own(tmp_path):
    assert choose_augmentation(None, [tmp_path]) is EXAMPLE_AUGMENTATION
    (tmp_path / "config.yaml").write_text("data: {speed_change: 0.2, noise: null, train: a.jsonl}")
    assert choose_augmentation(None, [tmp_path]).changed == {"speed_change": 0.2}
    assert choose_augmentation({"data.gain_db": "3"}, [tmp_path]).changed == {"gain_db": 3}
