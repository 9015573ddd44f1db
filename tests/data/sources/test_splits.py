"""Whichever way a set is divided, its test part is not trained on, and its training part is not scored."""

import pytest
from lhotse import Recording, RecordingSet, SupervisionSegment, SupervisionSet

from nemo_like.data.cuts import text_of
from nemo_like.data.sources import all_records, open_source, read_rows
from nemo_like.errors import InputError
from tests.data.corpora import rows_of, write_clip
from tests.helpers import write_rows


def texts(data, split=None, **purpose):
    source = open_source({"path": data, "split": split}, with_text=True, **purpose)
    return sorted(text_of(source.resolve(record).cut) for record in all_records(source))


def media(root, splits, below=""):
    for split in splits:
        write_clip(root / below / split / "a.wav", 0.2).with_suffix(".txt").write_text(split)
    return root


def table(path, header, rows, separator=","):
    path.write_text("".join(separator.join(row) + "\n" for row in [header, *rows]))
    return path


def one_metadata_file(root, splits):
    for split in splits:
        write_clip(root / split / "a.wav", 0.2)
    return table(root / "metadata.csv", ("file_name", "text"), [(f"{s}/a.wav", s) for s in splits]).parent


def metadata_files(root, splits):
    for split in splits:
        table(
            write_clip(root / split / "a.wav", 0.2).with_name("metadata.csv"),
            ("file", "text"),
            [("a.wav", split)],
        )
    return root


def listed(root, splits):
    return [{"path": str(write_clip(root / f"a{s}.wav", 0.2)), "text": s, "split": s} for s in splits]


def column(root, splits):
    return table(root / "t.csv", ("path", "text", "Split"), [row.values() for row in listed(root, splits)])


def spontaneous(root, splits):
    rows = [("1", write_clip(root / "en/audios" / f"{s}.wav", 0.2).name, "200", s, s) for s in splits]
    table(
        root / "en/ss-corpus-en.tsv",
        ("client_id", "audio_file", "duration_ms", "transcription", "split"),
        rows,
        "\t",
    )
    return root


def parquet(root, splits, name):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = listed(root, splits)
    for file in {name.format(split) for split in splits}:
        (path := root / "set" / file).parent.mkdir(parents=True, exist_ok=True)
        own = [row for row in rows if name.format(row["split"]) == file]
        writer.write_table(arrow.Table.from_pylist(own), path)
    return root / "set"


def lhotse(root, splits):
    for row in listed(root, splits):
        recording, split = Recording.from_file(row["path"]), row["split"]
        RecordingSet([recording]).to_file(root / f"recordings_{split}.jsonl")
        said = SupervisionSegment(split, recording.id, 0, 0.2, text=split)
        SupervisionSet([said]).to_file(root / f"supervisions_{split}.jsonl")
    return root


IN_FILES = {
    "media": media,
    "media, deeper": lambda root, splits: media(root, splits, "wav"),
    "one metadata file": one_metadata_file,
    "metadata files": metadata_files,
    "parquet files": lambda root, splits: parquet(root, splits, "{}-00000-of-00001.parquet"),
    "parquet folders": lambda root, splits: parquet(root, splits, "{}/part/a.parquet"),
    "lhotse": lhotse,
}
LAYOUTS = IN_FILES | {
    "table": column,
    "manifest": lambda root, splits: write_rows(root / "m.jsonl", listed(root, splits)),
    "spontaneous speech": spontaneous,
    "parquet column": lambda root, splits: parquet(root, splits, "train-00000-of-00001.parquet"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_purpose_gets_its_own_split(tmp_path, layout):
    data = LAYOUTS[layout](tmp_path, ["train", "dev", "test"])
    assert texts(data, for_training=True) == ["train"]
    assert texts(data, for_validation=True) == texts(data, "dev") == ["dev"]
    assert texts(data) == ["test"]
    assert texts(data, "all", for_training=True) == ["dev", "test", "train"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_set_with_no_test_split_is_not_scored_whole(tmp_path, layout):
    with pytest.raises(InputError, match=r"none is named for testing.*--split"):
        texts(LAYOUTS[layout](tmp_path, ["train", "val"]))


@pytest.mark.parametrize("layout", IN_FILES)
@pytest.mark.parametrize(("only", "purpose"), [("train", {}), ("test", {"for_training": True})])
def test_the_only_split_is_not_put_to_the_opposite_use(tmp_path, layout, only, purpose):
    data = IN_FILES[layout](tmp_path, [only])
    with pytest.raises(InputError, match="none is named for"):
        texts(data, **purpose)
    assert texts(data, only, **purpose) == texts(data, "all", **purpose) == [only]


def test_a_file_of_training_rows_is_scored_with_a_warning(tmp_path, caplog):
    assert texts(column(tmp_path, ["train"])) == ["train"]
    assert "is in the split train" in caplog.text


def test_a_folder_trains_on_all_that_is_not_held_out_and_is_transcribed_whole(tmp_path):
    media(tmp_path, ["train-a", "train-b", "calls", "Test", "contest"])
    assert texts(tmp_path, for_training=True) == ["calls", "contest", "train-a", "train-b"]
    assert texts(tmp_path / "Test", for_training=True) == ["Test"]
    assert len(read_rows(tmp_path, with_text=False)) == 5


def test_rows_in_no_split_are_counted_and_saved_rows_have_none(tmp_path, capsys):
    [row] = rows_of(column(tmp_path, ["train", "", "test"]), for_training=True)
    assert "without 1 in no split, 1 in test" in capsys.readouterr().err
    assert row.fields["Split"] == "train" and "Split" not in row.portable


@pytest.mark.parametrize("num_other", [1, 3])
def test_common_voices_unused_clips_are_counted(tmp_path, capsys, num_other):
    write_clip(tmp_path / "clips" / "a.wav", 0.2)
    for name, count in (("validated", 2), ("other", num_other)):
        table(tmp_path / f"{name}.tsv", ("path", "sentence"), [("a.wav", "x")] * count, "\t")
    assert len(texts(tmp_path, for_training=True)) == 2
    assert ("other.tsv has 3" in capsys.readouterr().err) == (num_other == 3)


@pytest.mark.parametrize(
    ("listing", "content", "late"),
    [
        ("t.csv", "path,text\na.wav,x\n", "set/clips/a.wav"),
        ("t.csv", "path,text\nann/a.wav,x\n", "set/audios/ann/a.wav"),
        ("t.csv", "path,text\na,x\n", "set/a.flac"),
        ("wav.scp", "a download/ann/a.wav\n", "download/ann/a.wav"),
    ],
)
def test_audio_that_arrives_late_changes_the_fingerprint(tmp_path, listing, content, late):
    (tmp_path / "set").mkdir()
    (path := tmp_path / "set" / listing).write_text(content)
    before = open_source(path, with_text=True).fingerprint()
    (tmp_path / "set" / "results.jsonl").touch()
    assert open_source(path, with_text=True).fingerprint() == before
    write_clip(tmp_path / late, 0.2)
    assert open_source(path, with_text=True).fingerprint() != before
    assert rows_of(path)[0].problem is None


def test_a_missing_file_is_named_where_its_neighbours_are(tmp_path):
    (tmp_path / "clips" / "ann").mkdir(parents=True)
    [row] = rows_of(table(tmp_path / "t.csv", ("path", "text"), [("ann/a.wav", "x")]))
    assert row.audio_path == str(tmp_path / "clips" / "ann" / "a.wav")
