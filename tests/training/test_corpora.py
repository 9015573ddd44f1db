"""Which rows a run trains, validates and tests on."""

import pytest
import soundfile

import nemo_like
from nemo_like.errors import InputError
from tests.helpers import RATE, make_rows, plain_data, read_data, read_jsonl, sound, write_rows, write_wav
from tests.training.runs import assert_same_run, crash


@pytest.fixture
def rows(tmp_path):
    """Forty different clips by eight speakers."""
    for number in range(40):
        write_wav(tmp_path / f"own{number}.wav", sound(0.4, seed=number))
    return [
        {"audio_filepath": f"own{number}.wav", "text": "yes", "lang": "en", "speaker": f"s{number % 8}"}
        for number in range(40)
    ]


def test_a_test_share_is_other_speakers_and_stays_the_same_on_resuming(train, rows, tmp_path, at_step):
    data = write_rows(tmp_path / "own.jsonl", rows)
    settings = [
        f"data.train={data}",
        "data.test_share=0.1",
        "trainer.max_steps=2",
        "checkpoint.every_n_steps=1",
    ]
    report = train(*settings, out="unbroken")
    at_step(2, crash)
    with pytest.raises(ZeroDivisionError):
        train(*settings)
    with pytest.raises(InputError, match=r"data\.test_share was 0\.1"):
        train(*settings, "data.test_share=0.3")
    resumed = nemo_like.train("trainer.precision=32", out=tmp_path / "run")
    assert_same_run(tmp_path)
    assert resumed["test"]["after"]["wer"] == report["test"]["after"]["wer"]
    assert (report["test"]["held_out_by"], report["test"]["after"]["num_utterances"]) == ("speaker", 5)

    split = {name: read_jsonl(tmp_path / f"run/split/{name}.jsonl") for name in ("train", "val", "test")}
    assert split["test"] == read_jsonl(tmp_path / "unbroken/split/test.jsonl")
    files = [row["audio_filepath"] for own in split.values() for row in own]
    assert len(files) == len(set(files)) == 40
    [speaker] = {row["speaker"] for row in split["test"]}
    assert speaker not in {row["speaker"] for row in split["train"] + split["val"]}
    assert (
        nemo_like.evaluate(tmp_path / "run", tmp_path / "run/split/test.jsonl")["wer"]
        == report["test"]["after"]["wer"]
    )


def test_a_copy_of_a_test_row_is_neither_trained_nor_validated_on(model, rows, tmp_path):
    twice = [{key: row[key] for key in ("audio_filepath", "text", "lang")} for row in rows]
    for row in list(twice):
        copy = tmp_path / f"copy-{row['audio_filepath']}"
        copy.write_bytes((tmp_path / row["audio_filepath"]).read_bytes())
        twice.append(row | {"audio_filepath": copy.name})
    data = plain_data(model, write_rows(tmp_path / "twice.jsonl", twice), test_share=0.1)
    test = data.corpora.test.rows
    assert len(test) == 8 and not {*test % 40} & {*data.train_rows % 40, *data.val_rows % 40}
    assert data.train_corpus.filtered["data.test_share"] == 80 - 8 - len(data.train_rows) - len(data.val_rows)
    assert sum(len(batch.audio) for batch in data.test_dataloader()) == 8


@pytest.mark.parametrize("name", ["val", "test"])
def test_a_teachers_labels_of_held_out_audio_are_not_trained_on(model, tmp_path, name):
    write_wav(tmp_path / "call.wav", sound(20, seed=1))
    segment = {"audio_filepath": "call.wav", "duration": 0.5, "text": "yes", "lang": "en"}
    own = [segment | {"offset": start} for start in range(19)]
    labels = [segment | {"offset": start + 0.2, "teacher_text": "yes"} for start in range(19)]
    manifest = write_rows(tmp_path / "call.jsonl", own + labels)
    data = plain_data(model, manifest, test_share=0.1 * (name == "test"))
    held = data.corpora.held_out[name].rows
    assert held.max() < 19 and not {*held + 19} & {*data.train_rows}
    assert len(data.train_rows) == 38 - 2 * sum(len(one.rows) for one in data.corpora.held_out.values())


def test_a_label_of_test_audio_in_another_format_is_not_trained_on(model, rows, tmp_path):
    for name in ("own3.wav", "test.flac"):
        soundfile.write(tmp_path / name, (sound(0.4, seed=3) * 9_000).astype("int16"), RATE)
    test = write_rows(tmp_path / "test.jsonl", [rows[3] | {"audio_filepath": "test.flac", "text": "no"}])
    labels = write_rows(tmp_path / "labels.jsonl", [row | {"teacher_text": "yes"} for row in rows[:6]])
    assert plain_data(model, labels, labels, test=test).train_rows.tolist() == [0, 1, 2, 4, 5]


def test_there_is_one_test_set(model, manifest):
    with pytest.raises(InputError, match="each give a test set"):
        plain_data(model, manifest, test=manifest, test_share=0.1, screen=False)


def test_a_dropped_label_is_not_packed_into_a_window_with_others(whisper_tiny, tmp_path):
    rows = [row | {"teacher_text": row["text"]} for row in make_rows(tmp_path, 5, "abcde")]
    rows[2]["dropped"] = rows[4]["dropped"] = "doubtful"
    rows[4]["text"] = "mended"
    source = {"path": write_rows(tmp_path / "labels.jsonl", rows), "pipeline": "timestamped"}
    data = plain_data(whisper_tiny, source, source["path"])
    texts = [cue.text for row in data.corpora.train for cue in row.cut.supervisions]
    assert texts == ["a", "b", "d", "mended"]
    assert (data.val_rows.tolist(), data.corpora.val.measure) == ([4], "wer")


def test_bare_text_is_restyled_among_a_teachers_labels(model, tmp_path):
    rows = make_rows(tmp_path, 12, ["GO ON", "Go on."])
    rows[1::2] = [row | {"teacher_text": row["text"]} for row in rows[1::2]]
    manifest = write_rows(tmp_path / "mixed.jsonl", rows)
    texts = read_data(model, manifest, manifest, replay=None).train_style.texts(range(12))
    assert [text is not None for text in texts] == [True, False] * 6
