"""Which rows are trained on: none that `check` calls an error, and none that is also scored."""

import json
import shutil

import numpy as np
import pytest

import nemo_like
from nemo_like.data.loading import load_audio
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
    report = train(
        f"data.train={manifest}", f"{setting}=['{scored}','{tmp_path / 'shar'}']", "trainer.max_steps=1"
    )
    assert report["filtered"] == {setting: 3} and report["num_train_rows"] + report["num_val_rows"] == 9
    assert "leaves out 3 rows whose audio it has too" in capsys.readouterr().err


def test_a_test_set_that_is_the_training_data_is_refused(train, manifest, tmp_path):
    with pytest.raises(
        nemo_like.InputError, match=r"no row left without the audio that is also in data\.test"
    ):
        train(f"data.test={manifest}")
    assert not (tmp_path / "run").exists()


def test_what_else_a_test_set_shares_is_warned_of(distinct, model, tmp_path, caplog):
    rows = [one | {"speaker": "Ada"} for one in distinct[1]]
    own, test = (write_rows(tmp_path / f"{n}.jsonl", some) for n, some in enumerate((rows[:9], rows[9:])))
    plain_data(model, own, test, test)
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
    began = train(
        f"data.train={whole}",
        f"data.test={whole}",
        "data.language=en",
        "data.screen=false",
        "trainer.max_steps=1",
    )
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    del record["settings"]["data.screen"]
    path.write_text(json.dumps(record | {"format_version": 3}))
    folders = [f"data.{name}={tmp_path / 'corpus'}" for name in ("train", "test")]
    for steps in (2, 3):
        report = train(*folders, f"trainer.max_steps={steps}")
        assert (report["steps"], report["num_train_rows"]) == (steps, began["num_train_rows"]) == (steps, 4)


def test_the_viewer_shows_a_whole_folder_and_align_takes_only_its_training_part(tiny, tmp_path):
    for name in ("train/a", "test/b", "test/c"):
        write_wav(tmp_path / f"corpus/{name}.wav", sound(1)).with_suffix(".txt").write_text("yes")
    [corpus] = make_datasets(open_sources([tmp_path / "corpus"], None), tmp_path / "edits.jsonl")
    assert len(list(corpus.records())) == 3
    assert nemo_like.align(tiny, tmp_path / "corpus", tmp_path / "out.jsonl")["num_recordings"] == 1
