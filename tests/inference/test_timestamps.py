import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nemo_like
from nemo_like.audio.io import read_audio
from nemo_like.audio.samples import from_array
from nemo_like.inference.timestamps import align_attention, align_ctc, snap_to_speech
from tests.helpers import DEMO, RATE, read_jsonl, sound, write_rows, write_wav
from tests.video_files import write_video


def words_of(transcript):
    return [word for segment in transcript.segments for word in segment.words]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=8))
def test_the_attention_path_finds_plain_blocks(lengths):
    attention = np.repeat(np.eye(len(lengths)), lengths, axis=1)
    assert align_attention(attention).tolist() == [0, *np.cumsum(lengths)[:-1]]


@given(st.lists(st.integers(0, 1), min_size=1, max_size=3), st.integers(1, 5), st.integers(0, 99))
def test_the_ctc_path_is_the_likeliest_of_all(tokens, num_frames, seed):
    log_probs = np.random.default_rng(seed).normal(size=(num_frames, 3))
    paths = itertools.product(range(3), repeat=num_frames)
    valid = [
        path for path in paths if [label for label, _ in itertools.groupby(path) if label != 2] == tokens
    ]
    spans, found = align_ctc(log_probs, tokens), [2] * num_frames
    assert (spans is None) == (not valid)
    if valid:
        for token, (start, end) in zip(tokens, spans, strict=True):
            found[start:end] = [token] * (end - start)
        assert tuple(found) == max(valid, key=lambda path: log_probs[range(num_frames), path].sum())


@pytest.mark.parametrize("family", ["model", "canary"])
def test_times_never_go_backwards_or_change_the_text(request, family):
    model, clips = request.getfixturevalue(family), [sound(0.01), sound(0.5), sound(45, 2)]
    plain, timed = (model.transcribe(clips, RATE, language="en", timestamps=t) for t in (None, "word"))
    assert [t.text for t in timed] == [t.text for t in plain] and plain[2].text and plain[2].segments is None
    for clip, transcript in zip(clips, timed, strict=True):
        times = [
            0,
            *(time for word in words_of(transcript) for time in (word.start, word.end)),
            len(clip) / RATE,
        ]
        assert times == sorted(times) and all(0 <= word.confidence <= 1 for word in words_of(transcript))
        assert "".join("".join(w.word for w in words_of(transcript)).split()) == "".join(
            transcript.text.split()
        )


@pytest.mark.parametrize("name", ["flash", "v2"])
def test_time_tokens_and_the_bundled_aligner_give_nemos_times(test_data, name, tmp_path):
    folder = test_data / "canary" / name
    nemo_like.load(folder / "model.nemo").save(tmp_path)
    model, reference = (
        nemo_like.load(tmp_path, device="cpu"),
        json.loads((folder / "reference.json").read_text()),
    )
    rows = read_jsonl(folder / "manifest.jsonl") + read_jsonl(folder / "extra_manifest.jsonl")
    cases = zip(rows, reference["clips"] + reference["extra_cases"], strict=True)
    cases = [
        (row, case)
        for row, case in cases
        if "transcribe_words" in case and row["source_lang"] == row["target_lang"]
    ]
    assert cases
    for row, case in cases:
        path = folder / row["audio_filepath"]
        found = model.transcribe(path, language=row["source_lang"], pnc=row["pnc"], timestamps="word")
        expected = [(w["word"], w["start"], min(w["end"], row["duration"])) for w in case["transcribe_words"]]
        assert [word.word for word in words_of(found)] == [word for word, _, _ in expected]
        np.testing.assert_allclose(
            [(w.start, w.end) for w in words_of(found)], [e[1:] for e in expected], atol=0.002
        )


def test_times_count_from_the_start_of_the_file(model, tmp_path):
    def first_start(source):
        return nemo_like.transcribe(model, source, timestamps="segment")[0]["segments"][0]["start"]

    alone = first_start(write_wav(tmp_path / "a.wav", sound(1)))
    write_wav(tmp_path / "b.wav", np.concatenate([sound(2, 1), sound(1)]))
    row = {"audio_filepath": "b.wav", "offset": 2}
    assert first_start(write_rows(tmp_path / "m.jsonl", [row])) == pytest.approx(alone + 2)
    late = write_video(tmp_path / "a.mkv", [0, 1, 2], [sound(1)[None]], delay=0.75)
    assert first_start(late) == pytest.approx(alone + 0.75)


@pytest.mark.parametrize("has_heads", [True, False])
def test_sentences_in_minutes_of_noise_come_back_at_their_times(whisper_tiny, monkeypatch, has_heads):
    if not has_heads:
        monkeypatch.setattr(whisper_tiny, "extras", {})
    row = next(row for row in read_jsonl(DEMO / "train.jsonl") if "go home" in row["text"])
    speech, audio = from_array(*read_audio(DEMO / row["audio_filepath"])), np.zeros(130 * RATE)
    audio += np.random.default_rng(0).normal(0, 0.002, len(audio))
    starts = [70, 70 + row["duration"] + 2]
    for start in starts:
        audio[round(start * RATE) :][: len(speech)] += speech
    segments = whisper_tiny.transcribe(audio, RATE, language="en", timestamps="word").segments
    assert all(
        segment.text.endswith("transport arrives.") and segment.confidence > 0.5 for segment in segments
    )
    expected = [(start, start + row["duration"]) for start in starts]
    np.testing.assert_allclose([(segment.start, segment.end) for segment in segments], expected, atol=0.4)


def test_a_written_amount_lasts_until_it_has_been_spoken(test_data, whisper_tiny):
    transcript = whisper_tiny.transcribe(test_data / "cases/media/amount.flac", timestamps="word")
    amount, percentage = (word for word in words_of(transcript) if set(word.word) & set("$%"))
    assert (amount.start, amount.end) == pytest.approx((2.65, 5.1), abs=0.2)
    assert transcript.segments[0].end == amount.end
    assert percentage.end == pytest.approx(10.5, abs=0.2)


@pytest.mark.parametrize(
    ("word", "expected"),
    [(" 1,250", (1.0, 3.5)), (" FBI,", (1.0, 3.5)), (" km/h.", (1.0, 3.5)), (" well,", (1.7, 2.6))],
)
def test_only_shorthand_spans_the_pauses_inside_it(word, expected):
    speech = [(0.0, 0.7), (1.0, 1.5), (1.7, 3.0), (3.2, 3.5), (3.9, 4.5)]
    spans = snap_to_speech(["So", word, " yes"], [(0.0, 0.6), (0.6, 2.6), (4.0, 4.5)], speech)
    assert spans == [(0.0, 0.6), expected, (4.0, 4.5)]
