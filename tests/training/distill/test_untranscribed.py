"""teacher.pretrained: another model labels the rows that have no text."""

import gc
import json
import re
import shlex
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from lhotse import CutSet, Recording

import nemo_like
from nemo_like.data.cuts import text_of, text_origin
from nemo_like.data.index import RowIndex
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.errors import InputError
from nemo_like.inference.decode import WindowDecoder
from nemo_like.training.distill import untranscribed
from nemo_like.training.distill.transcriber import Stretch, Transcriber, sampled_speech
from nemo_like.viewer.mend import mended_path, write_mended
from tests.data.sequential import SequentialSource, write_sequential
from tests.helpers import (
    DEMO,
    OLD_TEXTS,
    RATE,
    SMALL_CANARY,
    make_rows,
    read_jsonl,
    read_metrics,
    sound,
    write_rows,
    write_wav,
)
from tests.training.runs import assert_same_run, compose_settings, crash
from tests.viewer.corpora import dataset_of, entries_of


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def recordings(tmp_path):
    """A bare folder of the sounds that the small teachers know. A file's number tells which it has."""
    make_rows(tmp_path / "recordings", 20)
    return tmp_path / "recordings"


@pytest.fixture
def student(train, taught, recordings):
    common = [f"teacher.pretrained={taught}", f"data.train={recordings}", "data.language=en"]
    return lambda *overrides, **keywords: train(*common, "trainer.max_steps=2", *overrides, **keywords)


@pytest.fixture
def labelled(monkeypatch):
    """The files of each task that a teacher is given. A task after an added None is killed."""
    tasks, label = [], Transcriber.label

    def noted(self, stretches):
        if tasks and tasks[0] is None and len(tasks) == 3:
            raise KeyboardInterrupt
        tasks.append([stretch.cut.recording_id for stretch in stretches])
        return label(self, stretches)

    monkeypatch.setattr(Transcriber, "label", noted)
    monkeypatch.setattr(untranscribed, "_MAX_TASK_ROWS", 4)
    return tasks


def make_teacher(name, data, *overrides, language="en"):
    settings = compose_settings(
        {"model.pretrained": name, "teacher.pretrained": name, "data.train": "given", "out": "run"}, overrides
    )
    index = RowIndex.open("data.train", data, None, is_for_teacher=True)
    return untranscribed.Teacher(
        settings,
        {"train": index},
        None,
        torch.device("cpu"),
        language=language,
        kept=DEMO / "nothing",
        start_ranks=None,
    )


def rows_by(*arguments, **keywords):
    return list(make_teacher(*arguments, **keywords).label()["train"])


def number_of(row):
    return int(re.search(r"(\d+)\.wav", row["audio_filepath"])[1])


def keys_in(value):
    if isinstance(value, dict):
        return {*value, *(key for item in value.values() for key in keys_in(item))}
    return {key for item in value for key in keys_in(item)} if isinstance(value, list) else set()


def test_labels_are_trained_on_mended_and_never_called_true(
    student, recordings, tmp_path, capsys, cli, monkeypatch
):
    write_wav(recordings / "98.wav", np.zeros(RATE))
    judged = Transcriber._judged

    def doubting(self, label, parts):
        label = judged(self, label, parts)
        return label._replace(confidence=label.duration / 2) if label.duration < 0.42 else label

    monkeypatch.setattr(Transcriber, "_judged", doubting)
    run, report = tmp_path / "my run", student("model.blend=auto", "validation.guard=true", out="my run")
    out, err = capsys.readouterr()
    rows = read_jsonl(run / "labels.jsonl")
    assert [row["text"] for row in rows] == [OLD_TEXTS[number_of(row) % 4] for row in rows]
    assert [row["confidence"] for row in rows] == sorted(row["confidence"] for row in rows)
    assert [row.get("dropped") for row in rows] == ["doubtful"] * 3 + [None] * 17
    assert report["teacher"]["dropped"] == {"doubtful": 3, "no_speech": 1} and "3 doubtful" in out
    used = read_jsonl(run / "split/train.jsonl") + read_jsonl(run / "split/val.jsonl")
    assert sorted(map(number_of, used)) == sorted(map(number_of, rows[3:]))

    assert report["blend"]["tried"][0]["share"] == 0.85
    against_labels = {name: report[name] for name in ("validation", "history", "blend", "joined", "changes")}
    assert not [key for key in keys_in(against_labels) if re.search("wer|cer", key)]
    assert report["metric"] == report["validation"]["measure"] == "agreement"
    assert "val_agreement" in (columns := read_metrics(run)[0]) and not re.search(
        "wer|cer", " ".join(columns)
    )
    assert not re.search("(?i)validation (WER|CER)", out + err + (run / "report.html").read_text("utf-8"))
    assert re.search(r"Agreement.*\nValidation", out) and "agreement with the teacher" in err

    view, again = (
        shlex.split(line)[1:] for line in out.splitlines() if re.match(" +nemo-like (view|train)", line)
    )
    assert view == ["view", str(run / "labels.jsonl"), "--output", str(run)]
    dataset = dataset_of(run / "labels.jsonl", tmp_path / "edits.jsonl")
    entries = entries_of(dataset)
    assert [dataset.text_of(entry) for entry in entries] == [row["text"] for row in rows]
    dataset.correct(entries[0], "sun")
    dataset.exclude(entries[5])
    list(write_mended(dataset, mended_path(dataset, run)))
    code, out, _ = cli(*again)
    assert code == 0 and "Agreement" in out
    trained = {
        number_of(row): row["text"] for row in read_jsonl(tmp_path / "my run-mended/split/train.jsonl")
    }
    assert trained[number_of(rows[0])] == "sun" and len(trained) == 16
    assert not trained.keys() & {number_of(rows[place]) for place in (1, 2, 5)}


def test_rows_with_text_keep_it_and_are_the_ones_scored(student, recordings, tmp_path, capsys):
    own = {"text": "MINE"}
    rows = [{"audio_filepath": f"{n}.wav"} | (own if n % 2 else {"text": None}) for n in range(18)]
    mixed = write_rows(recordings / "mixed.jsonl", rows)
    whole = write_rows(recordings / "whole.jsonl", [{"audio_filepath": f"{n}.wav"} | own for n in (18, 19)])
    report = student(
        f"data.train=[{{path:{mixed},weight:3}},{{path:{whole},weight:1}}]", "data.test_share=0.1"
    )
    assert report["validation"]["measure"] == report["test"]["measure"] == report["metric"] == "wer"
    split = {name: read_jsonl(tmp_path / f"run/split/{name}.jsonl") for name in ("train", "val", "test")}
    assert {row["text"] for row in split["val"] + split["test"]} == {"MINE"}
    for row in split["train"]:
        number = number_of(row)
        assert row["text"] == ("MINE" if number % 2 or number > 17 else OLD_TEXTS[number % 4])
    listed = read_jsonl(tmp_path / "run/labels.jsonl")
    assert ["teacher_text" in row for row in listed] == [True] * 9 + [False] * 9
    [command] = (line for line in capsys.readouterr().out.splitlines() if "nemo-like train" in line)
    settings = compose_settings(["model.pretrained=any", *shlex.split(command)[4:]])
    assert [source["weight"] for source in settings.data.train] == [3, 1]
    assert settings.data.train[1]["path"] == str(whole)


@pytest.mark.parametrize(("num_with_text", "num_epochs"), [(8, 2), (12, 10)])
def test_a_run_is_shorter_only_if_most_of_its_text_is_the_teachers(
    student, recordings, tmp_path, at_step, monkeypatch, num_with_text, num_epochs
):
    monkeypatch.setattr("nemo_like.training.run._TAUGHT_LENGTH", (1, 2, 10))
    for number in range(num_with_text):
        (recordings / f"{number}.txt").write_text("mine")
    at_step(1, crash)
    with pytest.raises(ZeroDivisionError):
        student("trainer.max_steps=-1")
    assert f"max_epochs: {num_epochs}\n" in (tmp_path / "run/config.yaml").read_text()


def untranscribed_in(data):
    return untranscribed.untranscribed_rows(RowIndex.open("data.train", data, None, is_for_teacher=True))


def test_every_way_of_lacking_text_is_labelled_and_no_text_is_passed_over(tmp_path, capsys):
    make_rows(tmp_path, 3)
    (tmp_path / "0.txt").write_text("mine")
    (tmp_path / "1.txt").write_text("\n")
    assert untranscribed_in(tmp_path) == [1, 2]
    (table := tmp_path / "clips.csv").write_text("file_name,text\n0.wav,\n1.wav,mine\n2.wav\n")
    assert untranscribed_in(table) == [0, 2]
    table.write_text("file_name,what was said\n0.wav,mine\n")
    assert untranscribed_in(table) == [0] and "no column of text among" in capsys.readouterr().err
    table.write_text("0.wav,mine or,this one\n")
    with pytest.raises(InputError, match="could each be the text"):
        untranscribed_in(table)


def test_a_sequential_source_is_streamed_whole_unless_it_needs_labels(tmp_path, monkeypatch):
    shards = write_sequential(tmp_path)
    assert RowIndex.open("data.train", shards, None, is_for_teacher=True).sources[0].is_streamed
    monkeypatch.setattr(SequentialSource, "rows", lambda *_: [{"audio": shards.read_bytes()}])
    assert untranscribed_in(shutil.copy(shards, tmp_path / "bare.sequential")) == [0, 1, 2, 3]


def test_a_validation_set_is_labelled_only_if_it_has_no_text(student, tmp_path):
    rows = make_rows(tmp_path / "val", 4, seconds=0.41)
    assert student(f"data.val={tmp_path / 'val'}")["validation"]["measure"] == "agreement"
    rows[:3] = [{"audio_filepath": row["audio_filepath"]} for row in rows[:3]]
    report = student(f"data.val={write_rows(tmp_path / 'val/some.jsonl', rows)}", out="other")
    assert (report["validation"]["measure"], report["num_val_rows"]) == ("wer", 1)


def test_either_family_teaches_the_other(student, canary_run, tmp_path):
    student(f"teacher.pretrained={canary_run[0]}")
    texts = {row["text"] for row in read_jsonl(tmp_path / "run/labels.jsonl")}
    assert texts == {"Yes, we can.", "No.", "Go on, then.", "One half?"}
    # A new model learns even its vocabulary from the labels.
    student("model.window=own", model=SMALL_CANARY, out="canary")
    assert not nemo_like.load(tmp_path / "canary").tokenizer.unknown_characters(" ".join(OLD_TEXTS), "en")


def test_a_resumed_run_has_its_own_labels_and_no_teacher_in_memory(
    student, canary_run, tmp_path, at_step, labelled, monkeypatch
):
    networks, load = [], untranscribed.load_model
    monkeypatch.setattr(
        untranscribed, "load_model", lambda name: networks.append(weakref.ref((m := load(name)).network)) or m
    )
    alive, longer = [], ["trainer.max_steps=4", "checkpoint.every_n_steps=2"]
    at_step(1, lambda *_: alive.extend(network() for network in networks))
    gc.disable()
    try:
        student(*longer, out="unbroken")
    finally:
        gc.enable()
    assert alive == [None]
    at_step(3, crash)
    with pytest.raises(ZeroDivisionError):
        student(*longer)
    shutil.rmtree(tmp_path / "cache")
    labelled.clear()
    with pytest.raises(InputError, match="holds another run: the teacher"):
        student(*longer, f"teacher.pretrained={canary_run[0]}")
    nemo_like.train("trainer.precision=32", out=tmp_path / "run")
    assert not labelled
    assert_same_run(tmp_path)


def test_no_clip_is_labelled_twice_by_ranks_after_a_kill_or_beside_a_new_one(taught, recordings, labelled):
    labelled.append(None)
    with pytest.raises(KeyboardInterrupt):
        rows_by(taught, recordings)
    del labelled[0]
    ranks = [make_teacher(taught, recordings) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: [row.portable for row in rank.label()["train"]], ranks)
    assert first == second and len(first) == 20
    assert sorted(name for task in labelled for name in task) == sorted(map(str, recordings.iterdir()))
    labelled.clear()
    write_wav(recordings / "99.wav", sound(0.45, 3))
    assert len(rows_by(taught, recordings)) == 21 and len(labelled) == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.language=fr", "its language is fr, which the teacher .* lacks. Choose a teacher.pretrained"),
        ("teacher.pretrained=./nowhere", "nowhere"),
        ("teacher.hotwords=terms.txt", "terms.txt"),
        ("data.test={recordings}", "data.test cannot be used.* no transcript"),
        ("teacher.pretrained=null", "no transcript.* Or set teacher.pretrained"),
        ("recipe=short_window", "Remove teacher.pretrained"),
        ("model.freeze=[nothing]", "nothing"),
    ],
)
def test_bad_input_is_named_before_any_labelling(student, recordings, labelled, tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        student(setting.format(recordings=recordings))
    assert not labelled and not (tmp_path / "run").exists()


@pytest.mark.parametrize(("fault", "name"), [({"looped": True}, "looped"), ({}, "cut off")])
def test_a_teacher_that_never_ends_its_text_is_refused(taught, recordings, monkeypatch, fault, name):
    def decode(self, hyps):
        return [[type(hyp)(**vars(hyp) | {"truncated": True} | fault)] for hyp in self.search(hyps)]

    monkeypatch.setattr(WindowDecoder, "decode", decode)
    with pytest.raises(InputError, match=rf"no usable label for recordings \(20 {name}\)"):
        rows_by(taught, recordings)


def test_cuts_keep_their_labels_through_a_manifest(taught, recordings, tmp_path):
    cuts = [Recording.from_file(recordings / f"{number}.wav").to_cut() for number in range(4)]
    CutSet([*cuts[:2], *(cut.pad(0.55) for cut in cuts[2:])]).to_file(tmp_path / "cuts.jsonl")
    index = make_teacher(taught, tmp_path / "cuts.jsonl").label()["train"]
    again = read_rows(write_rows(tmp_path / "again.jsonl", index.portable_lines(0, 4)), with_text=True)
    assert [(text_of(row.cut), text_origin(row.cut)) for row in again] == [(t, "label") for t in OLD_TEXTS]


def test_a_long_recording_is_cut_at_its_pauses_and_hotwords_steer(tmp_path, monkeypatch):
    spoken = read_rows(DEMO / "test.jsonl", with_text=True)[:4]
    audio = np.concatenate([np.pad(load_audio(row.cut), (0, 9 * RATE)) for row in spoken])
    write_wav(tmp_path / "long/talk.wav", audio)
    rows = [{"audio_filepath": "talk.wav", "offset": 0.05, "speaker": "a"}]
    rows += [{"audio_filepath": "talk.wav", "offset": 4, "duration": 3, "text": ""}]
    rows += [{"audio_filepath": "talk.wav", "offset": 0, "duration": 4, "text": ""}]
    monkeypatch.setattr(untranscribed, "_TASK_SECONDS", 25)
    data, hotwords = write_rows(tmp_path / "long/rows.jsonl", rows), "teacher.hotwords=apixaban,ticagrelor"
    *pieces, silence, blank = rows_by("openai/whisper-tiny", data, hotwords, language=None)
    assert text_of(silence.cut) == "" and "daughter" in text_of(blank.cut)
    assert ["daughter" in text_of(row.cut) for row in pieces] == [True, True, False, False]
    assert ["ticagrelor" in text_of(row.cut).lower() for row in pieces] == [False, False, True, True]
    assert {text_origin(row.cut) for row in pieces} == {"label"}
    assert all(first.cut.end <= second.cut.start for first, second in pairwise(pieces))
    lines = [json.dumps(row.portable) for row in pieces]
    for row, again in zip(
        pieces, read_rows(write_rows(tmp_path / "a.jsonl", lines), with_text=True), strict=True
    ):
        assert np.array_equal(load_audio(row.cut), load_audio(again.cut)) and again.fields["speaker"] == "a"


def test_speech_in_another_language_is_dropped_and_not_translated(test_data, tmp_path):
    english = [load_audio(row.cut) for row in read_rows(DEMO / "test.jsonl", with_text=True)[:3]]
    for number, audio in enumerate(english):
        write_wav(tmp_path / f"pile/{number}.wav", audio)
    rows = read_rows(test_data / "speech/multilingual/transcribe.jsonl", with_text=True)
    german = max((row.cut for row in rows if row.fields["lang"] == "de"), key=lambda cut: cut.duration)
    write_wav(tmp_path / "pile/3.wav", load_audio(german))
    labelled = rows_by("openai/whisper-tiny", tmp_path / "pile", "teacher.beam=1", language=None)
    assert [row.portable.get("dropped") for row in labelled] == [None, None, None, "other_language"]


def test_the_language_is_judged_on_speech_from_anywhere_in_a_recording(tmp_path):
    [row, *_] = read_rows(DEMO / "test.jsonl", with_text=True)
    write_wav(tmp_path / "talk.wav", np.concatenate([np.zeros(90 * RATE), load_audio(row.cut)]))
    cut = Recording.from_file(tmp_path / "talk.wav").to_cut()
    [clip] = sampled_speech([Stretch(cut, 0, 40, {}), Stretch(cut, 40, cut.duration - 40, {})], 30)
    assert len(clip) <= 30 * RATE and clip[-RATE:].any()
