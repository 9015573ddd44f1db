import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lhotse import MonoCut, Recording, SupervisionSegment

import nemo_like
from nemo_like import InputError, PromptedAudioToTextLhotseDataset
from nemo_like.data.cuts import Row, slots_of, text_of, with_fields
from nemo_like.data.packing import concatenate_clips, into_windows
from nemo_like.data.sources import read_rows
from nemo_like.text.prompt import TIMED_SLOT
from tests.helpers import (
    DEMO,
    RATE,
    SMALL_CANARY,
    make_rows,
    plain_data,
    read_jsonl,
    sound,
    write_rows,
    write_wav,
)


@given(st.lists(st.tuples(st.floats(-1, 5), st.floats(0.3, 12)), min_size=2, max_size=40), st.booleans())
def test_windows_hold_every_cue_whole_once_and_in_order(gaps_and_lengths, is_timed):
    cues, start, end = [], 0.0, 1.0
    for number, (gap, length) in enumerate(gaps_and_lengths):
        start = max(start + 0.1, end + gap)
        cues.append(SupervisionSegment(str(number), "r", start, length, text=f"w{number}"))
        end = max(end, start + length)
    seconds = round(end + 31)
    cut = MonoCut("c", 0, seconds, 0, cues, recording=Recording("r", [], RATE, seconds * RATE, seconds))
    windows = [row.cut for row in into_windows([Row("a.srt", {}, cut)], 30, is_timed)]
    assert " ".join(map(text_of, windows)) == text_of(cut)
    for window in windows:
        inside = window.supervisions
        assert all(cue.start > -1e-3 and cue.end < window.duration + 1e-3 for cue in inside)
        # Only cues that overlap each other can make one too long.
        ends = np.maximum.accumulate([cue.end for cue in inside])
        assert window.duration <= 30.001 or all(
            cue.start < e for cue, e in zip(inside[1:], ends, strict=False)
        )


def test_a_chapter_with_subtitles_trains_in_windows_of_its_own_sound(whisper_tiny, test_data):
    data = plain_data(whisper_tiny, test_data / "speech/long", DEMO / "test.jsonl", language="en")
    rows = [data.train_corpus[int(number)] for number in data.train_rows]
    assert len(rows) >= 10 and not data.train_corpus.skipped and sum(row.cut.duration for row in rows) > 270
    batch = nemo_like.PromptedAudioToTextLhotseDataset(whisper_tiny.tokenizer, whisper_tiny.prompt)[
        [rows[3].cut]
    ]
    said = whisper_tiny.transcribe(batch.audio[0], RATE, language="en").text.lower()
    words = text_of(rows[3].cut).lower().split()
    assert np.mean([word in said for word in words]) > 0.8


def test_a_long_recording_with_untimed_text_points_to_align(model, tmp_path):
    write_wav(tmp_path / "a.wav", sound(31))
    with pytest.raises(InputError, match="nemo-like align"):
        plain_data(
            model, write_rows(tmp_path / "m.jsonl", [{"audio_filepath": "a.wav", "text": "a", "lang": "en"}])
        )


def test_timestamped_packs_neighbours_between_true_times(whisper_tiny, tmp_path):
    write_wav(tmp_path / "a.wav", first := sound(20, 1)), write_wav(tmp_path / "b.wav", second := sound(2, 2))
    rows = [
        {"audio_filepath": "a.wav", "offset": 1, "duration": 2, "text": "One."},
        {"audio_filepath": "a.wav", "offset": 3.5, "duration": 1, "text": "Two."},
        {"audio_filepath": "a.wav", "offset": 15, "duration": 1, "text": "Three."},
        {"audio_filepath": "b.wav", "text": "Four."},
        {"audio_filepath": "b.wav", "text": "Fünf.", "lang": "de"},
    ]
    path = write_rows(tmp_path / "m.jsonl", rows)
    source = {"path": path, "pipeline": "timestamped"}
    [batch] = plain_data(whisper_tiny, source, path, language="en", speed_change=0.3).train_dataloader()
    order = batch.audio_lens.argsort(descending=True).tolist()
    decode = whisper_tiny.tokenizer._bpe.decode
    lines = [
        decode(batch.prompted_transcript[i, : batch.prompted_transcript_lens[i]].tolist(), False)
        for i in order
    ]
    assert lines == [
        "<|startoftranscript|><|en|><|transcribe|><|0.00|> One.<|2.00|><|2.50|> Two.<|3.50|>"
        "<|3.50|> Three.<|4.50|><|4.50|> Four.<|6.50|><|endoftext|>",
        "<|startoftranscript|><|de|><|transcribe|><|0.00|> Fünf.<|2.00|><|endoftext|>",
    ]
    expected = np.concatenate([first[RATE : 9 * RATE // 2], first[15 * RATE : 16 * RATE], second])
    np.testing.assert_allclose(batch.audio[order[0]], expected, atol=1e-6)


def test_a_new_canary_trains_on_timestamped_windows_and_saves_their_split(tmp_path):
    source = {"path": write_rows(tmp_path / "m.jsonl", make_rows(tmp_path, 20)), "pipeline": "timestamped"}
    report = nemo_like.train(
        SMALL_CANARY,
        {"data.train": [source], "data.max_duration": 2},
        "trainer.max_steps=1",
        out=tmp_path / "run",
    )
    model, split = nemo_like.load(tmp_path / "run"), tmp_path / "run/split/val.jsonl"
    assert nemo_like.evaluate(model, split)["num_words"] == report["validation"]["after"]["num_words"] > 2
    batch = next(iter(plain_data(model, source, split, max_duration=2).train_dataloader()))
    line = model.tokenizer.decode(batch.prompted_transcript[0].tolist(), keep_special=True)
    times = [int(frame) for frame in re.findall(r"<\|(\d+)\|>", line)]
    assert (
        "<|timestamp|>" in line
        and times == sorted(times)
        and len(times) == 2 * len(batch.cuts[0].supervisions)
    )
    assert times[-1] == round(batch.cuts[0].duration / 0.08)


def test_packed_clips_do_not_hide_from_validation(whisper_tiny, model, manifest, tmp_path, caplog):
    timed = {"path": manifest, "pipeline": "timestamped"}
    with pytest.raises(InputError, match=r"trained on through the other\. Set data\.val"):
        plain_data(whisper_tiny, [timed, manifest])
    plain_data(whisper_tiny, timed, write_rows(tmp_path / "val.jsonl", read_jsonl(manifest)[5:8]))
    assert "3 their audio" in caplog.text and "3 their sentence" in caplog.text
    with pytest.raises(InputError, match="no time tokens up to 30 s"):
        plain_data(model, timed)


@pytest.fixture
def cuts(manifest):
    return [row.cut for row in read_rows(manifest, with_text=True)]


def sounding(batch):
    """The samples that are not pauses or padding."""
    return np.sort(batch.audio[batch.audio != 0].numpy())


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(["en", "de"]), min_size=2, max_size=20), st.integers(1, 8), st.integers(12, 48)
)
def test_joining_keeps_every_clip_with_its_words_and_stays_within_the_limits(
    model, cuts, languages, seconds, max_tokens
):
    own = [with_fields(cut, source_lang=code) for cut, code in zip(cuts, languages, strict=False)]
    batch = PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt)[own]
    joined = concatenate_clips(
        batch, model.prompt, seconds * RATE, max_tokens, np.random.default_rng(len(own))
    )
    assert np.array_equal(sounding(joined), sounding(batch))
    assert joined.audio.shape[1] <= seconds * RATE and joined.prompted_transcript.shape[1] <= max_tokens
    assert sum(len(cut.supervisions) for cut in joined.cuts) == len(own)
    for row, cut in enumerate(joined.cuts):
        prompt = model.prompt.encode(model.prompt.resolve(slots_of(cut)))
        expected = [*prompt, *model.tokenizer.encode(text_of(cut)), model.tokenizer.eos_id]
        assert joined.prompted_transcript[row, : joined.prompted_transcript_lens[row]].tolist() == expected
        assert cut.duration == pytest.approx(int(joined.audio_lens[row]) / RATE, abs=1e-3)
        assert len({slots_of(track.cut)["source_lang"] for track in getattr(cut, "tracks", [])}) <= 1


def test_groups_of_many_sizes_come_up_and_timed_rows_stay_alone(model, cuts):
    dataset = PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt)

    def counts(cuts):
        generators = map(np.random.default_rng, range(30))
        return {
            len(concatenate_clips(dataset[cuts], model.prompt, 30 * RATE, 448, own).audio)
            for own in generators
        }

    assert counts(cuts[:12]) == {1, 2, 3, 4, 6}
    assert counts([with_fields(cut, **{TIMED_SLOT: True}) for cut in cuts[:3]]) == {3}
