import subprocess
import sys

import numpy as np
import soundfile
import torch

from nemo_like.audio.io import read_audio
from nemo_like.audio.samples import from_array
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector, is_silent
from tests.helpers import DEMO, read_jsonl

SPEECH = from_array(*read_audio(DEMO / "audio/test-00-john.opus"))


def test_the_detector_is_sileros_and_leaves_the_thread_count_alone(tmp_path):
    np.save(tmp_path / "in.npy", SPEECH)
    theirs = (
        "import sys, numpy, torch, silero_vad; audio = torch.from_numpy(numpy.load(sys.argv[1]));"
        "numpy.save(sys.argv[1], silero_vad.load_silero_vad().audio_forward(audio, 16000)[0].numpy())"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", theirs, tmp_path / "in.npy"], check=True)
    detector, state = VoiceActivityDetector(), torch.get_rng_state()
    ours = np.concatenate([detector.probabilities(part) for part in np.split(SPEECH, [20 * VAD_FRAME])])
    np.testing.assert_allclose(ours, np.load(tmp_path / "in.npy"), atol=1e-4)
    assert "silero_vad" not in sys.modules and torch.equal(state, torch.get_rng_state())


def test_no_spoken_digit_is_blanked_even_when_quiet(test_data):
    folder = test_data / "speech/fsdd"
    clips = [
        from_array(*soundfile.read(folder / r["audio_filepath"])) for r in read_jsonl(folder / "test.jsonl")
    ]
    assert not any(is_silent(gain * clip) for clip in clips for gain in (1, 0.1))
