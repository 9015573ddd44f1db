import itertools
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.audio import chunking, vad
from nemo_like.audio.chunking import OVERLAP, plan_chunks
from nemo_like.audio.io import read_audio
from nemo_like.audio.samples import from_array
from nemo_like.audio.vad import VAD_FRAME, VoiceActivityDetector, is_silent
from tests.helpers import DEMO, RATE, read_jsonl, sound

SPEECH = from_array(*read_audio(DEMO / "audio/test-00-john.opus"))


def noise(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def cut(audio, vad=True, block=10_007, limits=(20, 30)):
    blocks = (audio[start : start + block] for start in range(0, len(audio), block))
    return list(chunking.cut_windows(blocks, limits, vad=vad, seconds=len(audio) / RATE))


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


@pytest.mark.parametrize("seconds", [0.5, 5, 70])
@pytest.mark.parametrize("level", [0, 0.0003, 0.02])
def test_silence_and_faint_noise_have_no_windows(seconds, level):
    assert cut(noise(seconds, level)) == []


@pytest.mark.parametrize(
    "audio",
    [sound(0.01), sound(3), SPEECH[RATE:][:3000], 0.002 * SPEECH, np.concatenate([noise(20, 0.001), SPEECH])],
    ids=["scrap", "tone", "syllable", "quiet", "late"],
)
def test_an_input_that_fits_is_one_untrimmed_window(audio):
    [window] = cut(audio)
    assert window.start == 0 and np.array_equal(window.samples, audio)


def test_no_spoken_digit_is_blanked_even_when_quiet(test_data):
    folder = test_data / "speech/fsdd"
    clips = [
        from_array(*soundfile.read(folder / r["audio_filepath"])) for r in read_jsonl(folder / "test.jsonl")
    ]
    assert not any(is_silent(gain * clip) for clip in clips for gain in (1, 0.1))


@pytest.mark.parametrize("gain", [1, 0.005])
def test_sentences_in_a_long_silence_get_a_window_each(gain):
    audio = noise(100, 0.002)
    for start in (0, 41, 96):
        audio[start * RATE :][: len(SPEECH)] += SPEECH
    spans = [window.span for window in cut(gain * audio)]
    np.testing.assert_allclose(
        spans, [(start, start + len(SPEECH) / RATE) for start in (0, 41, 96)], atol=0.6
    )


class Loudness:
    def speech(self, samples):
        return np.pad(samples, (0, -len(samples) % VAD_FRAME)).reshape(-1, VAD_FRAME).any(axis=1)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.integers(4, 500), st.sampled_from([0, 1, 5, 20, 90, 95, 200])), min_size=2, max_size=6
    )
)
def test_all_speech_is_heard_and_cut_only_at_pauses_or_with_an_overlap(stretches):
    audio = np.repeat(np.tile(np.float32([1, 0]), len(stretches)), VAD_FRAME * np.ravel(stretches))[:-7]
    audio[::2] *= -1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "VoiceActivityDetector", Loudness)
        patch.setattr(vad, "VoiceActivityDetector", Loudness)
        found = cut(audio, limits=(4, 6))
        assert [w.span for w in cut(audio, block=len(audio), limits=(4, 6))] == [w.span for w in found]
    heard = np.zeros(len(audio), dtype=bool)
    for window in found:
        assert 0 < window.seconds <= 6 and np.array_equal(
            window.samples, audio[window.start :][: len(window.samples)]
        )
        heard[window.start :][: len(window.samples)] = True
    assert heard[audio != 0].all() and not found[-1].overlaps_next
    for before, after in itertools.pairwise(found):
        end = before.start + len(before.samples)
        assert before.overlaps_next == after.overlaps_previous
        assert end - after.start >= OVERLAP if before.overlaps_next else end <= after.start and not audio[end]


@pytest.mark.parametrize("seconds", [30.01, 59, 61.5, 200])
def test_without_detection_the_windows_are_the_datasets_chunks(seconds):
    audio = noise(seconds, 0)
    assert [(w.start, w.start + len(w.samples)) for w in cut(audio, vad=False)] == plan_chunks(
        len(audio), (20, 30)
    )


def test_an_endless_recording_is_read_only_a_little_ahead():
    num_read = itertools.count()
    blocks = (SPEECH for _ in num_read)
    *_, last = itertools.islice(chunking.cut_windows(blocks, (20, 30), vad=True, seconds=None), 4)
    assert next(num_read) * len(SPEECH) / RATE < last.span[0] + 45
