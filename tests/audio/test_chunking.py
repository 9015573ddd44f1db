import itertools
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.audio import chunking, vad
from nemo_like.audio.chunking import OVERLAP, plan_chunks
from nemo_like.audio.io import read_audio
from nemo_like.audio.samples import from_array
from nemo_like.audio.vad import VAD_FRAME
from tests.helpers import DEMO, RATE, sound

SPEECH = from_array(*read_audio(DEMO / "audio/test-00-john.opus"))


def noise(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def cut(audio, vad=True, block=10_007, limits=(20, 30)):
    blocks = (audio[start : start + block] for start in range(0, len(audio), block))
    return list(chunking.cut_windows(blocks, limits, vad=vad, seconds=len(audio) / RATE))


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


LIMITS = st.sampled_from([(20, 30), (30, 40)])
NEAR_WHOLE_SECONDS = st.builds(lambda s, d: s * RATE + d, st.integers(1, 400), st.integers(-1, 1))
LENGTHS = st.integers(1, 4 * 3600 * RATE) | NEAR_WHOLE_SECONDS


@given(LENGTHS, LIMITS)
def test_every_sample_is_covered_overlaps_are_exact_and_no_chunk_passes_the_limit(length, limits):
    chunks = plan_chunks(length, limits)
    assert chunks[0][0] == 0 and chunks[-1][1] == length
    assert all(earlier[1] - later[0] == RATE and later[1] > earlier[1] for earlier, later in pairwise(chunks))
    assert all(0 < end - start <= limits[1] * RATE for start, end in chunks)
    assert len({end - start for start, end in chunks[:-1]}) <= 1
    assert (len(chunks) == 1) == (length <= limits[1] * RATE)


@given(LENGTHS.filter(lambda length: length > 40 * RATE), LIMITS)
def test_the_size_leaves_the_longest_last_chunk_and_is_the_smallest_on_a_tie(length, limits):
    def last_chunk(seconds):
        left = length
        while left > seconds * RATE:
            left -= (seconds - 1) * RATE
        return left

    lasts = {seconds: last_chunk(seconds) for seconds in range(limits[0], limits[1] + 1)}
    expected = min(seconds for seconds, last in lasts.items() if last == max(lasts.values()))
    assert plan_chunks(length, limits)[0] == (0, expected * RATE)


@pytest.mark.parametrize(
    ("seconds", "expected"), [(30, [(0, 30)]), (31, [(0, 20), (19, 31)]), (59, [(0, 30), (29, 59)])]
)
def test_worked_examples(seconds, expected):
    assert plan_chunks(seconds * RATE, (20, 30)) == [(a * RATE, b * RATE) for a, b in expected]
