"""Which rows are trained on: none that `check` calls an error, and none that is also scored."""

import json
import os
import shutil

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet

import nemo_like
from nemo_like.data.cuts import Row
from nemo_like.data.index import RowIndex
from nemo_like.data.loading import load_audio
from nemo_like.data.overlap import AudioIndex
from nemo_like.data.sources import read_rows
from nemo_like.viewer.dataset import make_datasets, open_sources
from tests.helpers import DEMO, RATE, make_rows, plain_data, read_jsonl, sound, write_rows, write_wav


def row(name, text="yes", **fields):
    return {"audio_filepath": name, "text": text, "lang": "en", **fields}


@pytest.fixture
def dictation(tmp_path):
    """Three sentences in one file: their texts, and where each ends."""
    rows = read_jsonl(DEMO / "test.jsonl")[:3]
    clips = [load_audio(r.cut) for r in read_rows(DEMO / "test.jsonl", with_text=True)[:3]]
    clips = [np.pad(clip, (0, RATE // 2)) for clip in clips]
    write_wav(tmp_path / "talk.wav", np.concatenate(clips))
    return [r["text"] for r in rows], (np.cumsum([len(clip) for clip in clips]) / RATE - 0.1).tolist()


def kinds(manifest):
    return [f["kind"] for f in nemo_like.check(manifest)["findings"] if f["severity"] == "error"]


def test_a_duration_that_cuts_off_speech_is_an_error_only_if_the_text_covers_it(dictation, tmp_path):
    texts, ends = dictation

    def errors(num_sentences, duration):
        cut_short = row("talk.wav", " ".join(texts[:num_sentences]), duration=duration)
        return kinds(write_rows(tmp_path / "one.jsonl", [cut_short]))

    assert errors(1, ends[0]) == errors(2, ends[1]) == errors(3, ends[2] - 0.3) == []
    assert errors(3, ends[1]) == errors(3, ends[2] - 1.5) == ["cut_off_speech"]


@pytest.mark.parametrize("is_large", [False, True])
def test_training_skips_the_rows_that_check_calls_errors(is_large, dictation, train, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr("nemo_like.data.corpus._MAX_SECONDS_DECODED_AHEAD", 0)
    write_wav(tmp_path / "silent.wav", np.zeros(RATE))
    (tmp_path / "cut.wav").write_bytes(write_wav(tmp_path / "cut.wav", sound(2)).read_bytes()[:60_000])
    bad = [row("silent.wav"), row("0.wav", "abcdefghij" * 3), row("talk.wav", ""), row("cut.wav")]
    good = [row("silent.wav", ""), *make_rows(tmp_path, 45)]
    manifest = write_rows(tmp_path / "mixed.jsonl", bad + good)
    found = [f["where"] for f in nemo_like.check(manifest)["findings"] if f["severity"] == "error"]
    val = write_rows(tmp_path / "val.jsonl", good[1:3])
    report = train(
        f"data.train={manifest}", f"data.val={val}", "trainer.max_steps=-1", "trainer.max_epochs=1"
    )
    assert sorted(p["where"] for p in report["skipped"]["data.train"]) == found
    assert found == [f"{manifest} row {number}" for number in (1, 2, 3, 4)]


@pytest.mark.parametrize("name", ["labels/untranscribed", "tables/short-duration.jsonl"])
def test_the_shared_cases_are_unusable_and_named(name, test_data, whisper_tiny):
    with pytest.raises(nemo_like.InputError, match=r"cannot be used.*The first is .*(\.flac|row 1)"):
        plain_data(whisper_tiny, test_data / "cases" / name, language="en")


@pytest.fixture
def distinct(tmp_path):
    """Clips that share no samples."""
    rows = [row(write_wav(tmp_path / f"own{n}.wav", sound(0.5, n)).name) for n in range(12)]
    return write_rows(tmp_path / "distinct.jsonl", rows), rows


@pytest.mark.parametrize("setting", ["data.test", "data.general"])
def test_rows_that_are_also_scored_leave_training(setting, distinct, train, tmp_path, capsys):
    manifest, rows = distinct
    shutil.copy(tmp_path / "own1.wav", tmp_path / "copy.wav")
    nemo_like.shard(write_rows(tmp_path / "two.jsonl", rows[2:3]), tmp_path / "shar")
    scored = write_rows(
        tmp_path / "scored.jsonl", [row("own0.wav", offset=0.1, duration=0.3), row("copy.wav")]
    )
    report = train(f"data.train={manifest}", f"{setting}=['{scored}','{tmp_path / 'shar'}']")
    assert report["filtered"] == {setting: 3} and report["num_train_rows"] + report["num_val_rows"] == 9
    assert "leaves out 3 rows whose audio it has too" in capsys.readouterr().err


def test_a_test_set_that_is_the_training_data_is_refused(train, manifest, tmp_path):
    with pytest.raises(
        nemo_like.InputError, match=r"no row left without the audio that is also in data\.test"
    ):
        train(f"data.test={manifest}")
    assert not (tmp_path / "run").exists()


def test_what_else_a_test_set_shares_is_warned_of(distinct, train, tmp_path, caplog):
    rows = [one | {"speaker": "Ada"} for one in distinct[1]]
    own, test = (write_rows(tmp_path / f"{n}.jsonl", some) for n, some in enumerate((rows[:9], rows[9:])))
    train(f"data.train={own}", f"data.val={test}", f"data.test={test}")
    warnings = "\n".join(caplog.messages)
    assert "3 test rows are like training rows" in warnings and "3 their speaker" in warnings
    assert "data.test has the audio of 3 validation rows" in warnings


def test_a_run_of_format_3_keeps_the_rows_that_it_began_with(train, tmp_path):
    """It began with a silent row, an empty transcript, and the very rows that it tests on."""
    texts = {"train/a": "yes", "train/b": "", "train/silent": "no", "test/c": "up", "test/d": "go"}
    for seed, (name, text) in enumerate(texts.items()):
        clip = write_wav(tmp_path / f"corpus/{name}.wav", sound(0.5, seed) * ("silent" not in name))
        clip.with_suffix(".txt").write_text(text)
    listed = [row(f"corpus/{name}.wav", text) for name, text in sorted(texts.items())]
    whole = write_rows(tmp_path / "whole.jsonl", listed)
    began = train(f"data.train={whole}", f"data.test={whole}", "data.language=en", "data.screen=false")
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    del record["settings"]["data.screen"]
    path.write_text(json.dumps(record | {"format_version": 3}))
    folders = [f"data.{name}={tmp_path / 'corpus'}" for name in ("train", "test")]
    for steps in (9, 10):
        report = train(*folders, f"trainer.max_steps={steps}")
        assert (report["steps"], report["num_train_rows"]) == (steps, began["num_train_rows"]) == (steps, 4)


@pytest.fixture(scope="module")
def call(tmp_path_factory):
    folder = tmp_path_factory.mktemp("call")
    write_wav(folder / "call.wav", np.stack([sound(10, 1), sound(10, 2)], axis=1))
    return read_rows(folder / "call.wav", with_text=False)[0]


stretches = st.tuples(st.integers(0, 1), st.integers(0, 6), st.integers(1, 4))


@given(stretches, stretches)
def test_stretches_of_a_recording_overlap_only_on_one_channel_and_at_one_time(call, first, second):
    one, other = (
        call.cut.with_channels(channel).truncate(offset=start, duration=length)
        for channel, start, length in (first, second)
    )
    seconds = [set(range(start, start + length)) for _, start, length in (first, second)]
    is_found = AudioIndex([Row("there", cut=one)]).find(other) == "there"
    assert is_found == (first[0] == second[0] and bool(seconds[0] & seconds[1]))


def test_clips_that_were_padded_with_silence_are_not_taken_for_copies(tmp_path):
    for seed in (1, 2):
        write_wav(tmp_path / f"{seed}.wav", np.pad(sound(1, seed), (0, 9 * RATE)))
    one, other = read_rows(tmp_path, with_text=False)
    assert AudioIndex([one]).find(other.cut) is None


def test_an_index_sees_any_file_that_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_like.data.index.MAX_ROWS_IN_MEMORY", 0)
    manifest = write_rows(tmp_path / "train.jsonl", make_rows(tmp_path, 5))

    def durations():
        return RowIndex.open("data.train", manifest, None).column("duration").tolist()

    before, status = durations(), (tmp_path / "3.wav").stat()
    # Of the same size, and with the same date, as `cp -p` may leave it.
    write_wav(tmp_path / "3.wav", soundfile.read(tmp_path / "3.wav")[0], RATE // 2)
    os.utime(tmp_path / "3.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert durations() == [*before[:3], 2 * before[3], before[4]]


def test_an_endless_cut_set_is_refused_at_once(manifest, model):
    cuts = CutSet([one.cut for one in read_rows(manifest, with_text=True)])
    endless = [cuts.repeat(), cuts.repeat().shuffle().filter(bool), CutSet.mux(cuts, cuts.repeat())]
    for source in (*endless, CutSet.infinite_mux(cuts, cuts), cuts.repeat(2) + cuts.repeat()):
        with pytest.raises(nemo_like.InputError, match="never ends"):
            plain_data(model, source)
    assert nemo_like.check(cuts.repeat(2))["num_rows"] == 40
    assert nemo_like.check(CutSet.mux(cuts, cuts.repeat(), stop_early=True))["num_rows"] >= 20


def test_the_viewer_shows_a_whole_folder_and_align_takes_only_its_training_part(tiny, tmp_path):
    for name in ("train/a", "test/b", "test/c"):
        write_wav(tmp_path / f"corpus/{name}.wav", sound(1)).with_suffix(".txt").write_text("yes")
    [corpus] = make_datasets(open_sources([tmp_path / "corpus"], None), tmp_path / "edits.jsonl")
    assert len(list(corpus.records())) == 3
    assert nemo_like.align(tiny, tmp_path / "corpus", tmp_path / "out.jsonl")["num_recordings"] == 1
