"""Recordings with music, a distant speaker or an odd container, as whisper-tiny hears them."""

import numpy as np
import pytest

from nemo_like.audio.vad import boost_quiet_speech
from nemo_like.text.metrics import Utterance, score
from tests.audio.helpers import load
from tests.helpers import RATE


def wer(truth, text):
    return score([Utterance("", truth, text, "en")])["wer"]


def test_music_and_applause_give_no_text(whisper_tiny, cases):
    music, applause = cases / "music.opus", cases / "applause.opus"
    results = whisper_tiny.transcribe([music, applause, (load(applause)[: 4 * RATE], RATE)])
    assert [(result.text, result.truncated) for result in results] == [("", False)] * 3
    assert "".join(whisper_tiny.stream(music)) == "" != whisper_tiny.transcribe(music, vad=False).text


def test_speech_over_music_and_applause_is_kept(whisper_tiny, cases, speech):
    [(audio, truth)] = speech("librispeech/dev.jsonl", slice(1))
    for name in ("music.opus", "applause.opus"):
        noise = np.resize(load(cases / name), len(audio))
        mixed = audio + 0.5 * noise * audio.std() / noise.std()
        assert wer(truth, whisper_tiny.transcribe((mixed, RATE)).text) < 50


@pytest.mark.parametrize("gains", [(1, 0.01), (0.01, 1), (1, 0.01, 0.01, 1, 0.01)])
def test_a_speaker_who_is_40_db_quieter_is_heard(whisper_tiny, speech, gains):
    clips = speech("librispeech/dev.jsonl", slice(0, 12 * len(gains), 12))
    truth, scaled = " ".join(text for _, text in clips), [g * c[0] for g, c in zip(gains, clips, strict=True)]
    assert wer(truth, whisper_tiny.transcribe((np.concatenate(scaled), RATE), language="en").text) < 15


def test_a_speakers_own_soft_words_are_not_raised(speech):
    assert all(
        boost_quiet_speech(audio) is audio for audio, _ in speech("librispeech/dev.jsonl", slice(None))
    )


def test_noise_and_music_between_sentences_are_not_raised(cases, speech):
    [(audio, _)] = speech("librispeech/dev.jsonl", slice(1))
    hiss = np.random.default_rng(0).normal(0, 0.05, 5 * RATE).astype(np.float32)
    for sound in (hiss, load(cases / "music.opus"), load(cases / "applause.opus")):
        quiet = 0.01 * sound[: 5 * RATE]
        between = boost_quiet_speech(np.concatenate([audio, quiet, audio]))[len(audio) :][: len(quiet)]
        np.testing.assert_array_equal(between, quiet)


@pytest.mark.parametrize("name", ["gap.mkv", "gap.mp4"])
def test_speech_after_a_jump_in_packet_times_has_its_true_time(whisper_tiny, cases, name):
    result = whisper_tiny.transcribe(cases / name, language="en", timestamps="segment")
    assert result.segments[-1].start == pytest.approx(10.9, abs=0.3) and result.warning is None


def test_chained_ogg_and_opposite_channels_are_heard(whisper_tiny, cases):
    chained, opposite = whisper_tiny.transcribe([cases / "chained.ogg", cases / "opposite-channels.flac"])
    assert "his belly" in chained.text.lower() and "husband" in chained.text and "husband" in opposite.text
