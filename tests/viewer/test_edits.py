import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lhotse import CutSet, Recording, SupervisionSegment

from nemo_like.data.cuts import custom_fields, in_time_order, text_of
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.errors import InputError
from nemo_like.viewer.edits import Edit, EditConflict
from nemo_like.viewer.reading import digest_of
from tests.helpers import ROOT, make_rows, read_jsonl, sound, write_rows, write_wav
from tests.viewer.corpora import dataset_of, entries_of, texts, write_out

# Edits files as the first release saved them.
RELEASED = ROOT / "tests" / "viewer" / "edits_1"


def test_edits_follow_their_rows_when_the_manifest_changes_and_spare_a_copy(tmp_path):
    a, b, c, d = make_rows(tmp_path, 4, "abcd")
    dataset = dataset_of(manifest := write_rows(tmp_path / "data.jsonl", [a, b, a, c]))
    _, second, copy, last = entries_of(dataset)
    dataset.correct(second, "B")
    dataset.exclude(copy)
    dataset.correct(last, "C")
    assert texts(dataset_of(manifest)) == ["a", "B", None, "C"]

    dataset = dataset_of(write_rows(manifest, [d, a, b, a]))
    assert sorted(texts(dataset), key=str) == ["B", None, "a", "d"]
    written = write_out(dataset, tmp_path)
    assert (written.num_rows, written.num_corrected, written.num_unused_edits) == (3, 1, 1)
    assert [edit.text for edit in dataset.edits.lapsed] == ["C"]
    dataset.correct(entries_of(dataset)[2], "b")
    assert texts(dataset_of(write_rows(manifest, [b, c]))) == ["b", "C"]


def test_a_folders_edits_do_not_depend_on_how_it_is_named(tmp_path, monkeypatch):
    write_wav(tmp_path / "clips" / "a.wav", sound(0.2))
    dataset = dataset_of(tmp_path / "clips")
    dataset.correct(entries_of(dataset)[0], "first\nwords")
    monkeypatch.chdir(tmp_path / "clips")
    assert texts(dataset_of(".")) == texts(dataset_of("../clips")) == ["first words"]


def test_two_viewers_keep_each_others_edits(manifest):
    one, other = dataset_of(manifest), dataset_of(manifest)
    one.correct(entries_of(one)[0], "one")
    other.correct(entries_of(other)[1], "")
    assert texts(dataset_of(manifest))[:3] == ["one", "", "go on"]
    assert [row["text"] for row in read_jsonl(write_out(one, manifest.parent).path)][:2] == ["one", ""]


def test_viewers_that_save_at_the_same_moment_lose_nothing(tmp_path):
    manifest = write_rows(tmp_path / "data.jsonl", make_rows(tmp_path, 24, seconds=0.05))

    def correct_every_third(first):
        dataset = dataset_of(manifest)
        for entry in entries_of(dataset)[first::3]:
            dataset.correct(entry, str(entry.number))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(correct_every_third, range(3)))
    assert texts(dataset_of(manifest)) == [str(number) for number in range(1, 25)]


def test_a_correction_that_was_not_seen_is_not_replaced_or_undone(manifest):
    one, other = dataset_of(manifest), dataset_of(manifest)
    entry = entries_of(other)[0]
    one.correct(entry, " first  try\n", seen="yes")
    one.correct(entry, "first", seen=" first  try\n")
    for text in ("second", "yes"):
        with pytest.raises(EditConflict):
            other.correct(entry, text, seen="yes")
    other.correct(entry, "first", seen="yes")
    other.exclude(entry)
    assert other.text_of(entry) == "first"
    other.correct(entry, "second \ud83d", seen="first")
    one.refresh()
    assert (one.text_of(entry), one.edit_of(entry).excluded) == ("second \ud83d", True)


def test_an_edit_that_cannot_be_saved_says_so_and_is_not_shown(manifest, tmp_path):
    dataset = dataset_of(manifest, tmp_path / "blocked" / "edits.jsonl")
    (tmp_path / "blocked").touch()
    with pytest.raises(InputError, match="The edit was not saved"):
        dataset.correct(entries_of(dataset)[0], "lost")
    assert texts(dataset)[0] == "yes"


def test_a_stored_edits_file_opens_and_a_newer_or_damaged_one_is_refused(tmp_path):
    manifest = write_rows(tmp_path / "data.jsonl", make_rows(tmp_path, 2))
    path = shutil.copy(RELEASED / "manifest.jsonl", tmp_path / "edits.jsonl")
    assert texts(dataset_of(manifest, path)) == ["ja", None]
    # What the earlier release reads of each line is as it was.
    stored = read_jsonl(RELEASED / "manifest.jsonl")
    assert [{name: line[name] for name in stored[0]} for line in read_jsonl(path)] == stored
    line = vars(Edit(1, "0", None)) | {"format_version": 1}
    for change, message in (({"format_version": 2}, "Upgrade"), ({"row": "one"}, "row 1 is not an edit")):
        with pytest.raises(InputError, match=message):
            dataset_of(manifest, write_rows(path, [line | change]))


@pytest.mark.parametrize("seconds", [0, 1], ids=["large", "small"])
@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("abab", ["ja", None, "yes", "no"]),
        ("cba", ["go on", None, "ja"]),
        ("cabb", ["go on", "ja", "no", "no"]),
    ],
)
def test_an_earlier_releases_edits_follow_rows_that_have_no_copy(
    tmp_path, monkeypatch, seconds, order, expected
):
    monkeypatch.setattr("nemo_like.viewer.outline._BRIEF_SECONDS", seconds)
    rows = dict(zip("abc", make_rows(tmp_path, 3), strict=True))
    path = shutil.copy(RELEASED / "manifest.jsonl", tmp_path / "edits.jsonl")
    dataset = dataset_of(write_rows(tmp_path / "data.jsonl", [rows[name] for name in order]), path)
    assert texts(dataset) == expected
    assert (write_out(dataset, tmp_path).num_unused_edits, len(read_jsonl(path))) == (None not in expected, 2)


@pytest.mark.parametrize(("kind", "name"), [("folder", "f"), ("table", "a.csv")])
def test_an_earlier_releases_edits_open_on_other_kinds_of_source(tmp_path, kind, name):
    for number in range(3):
        path = write_wav(tmp_path / "f" / f"{number}.wav", sound(0.05, number))
        path.with_suffix(".txt").write_text(f"w {number}")
    write_rows(tmp_path / "a.csv", ["Path,Sentence,speaker", *(f"f/{n}.wav,w {n},s" for n in range(3))])
    path = shutil.copy(RELEASED / f"{kind}.jsonl", tmp_path / "edits.jsonl")
    for _ in range(2):  # The first opening adds to the file.
        assert texts(dataset_of(tmp_path / name, path)) == ["fix", "w 1", None]


@pytest.mark.parametrize("is_mended", [True, False])
def test_an_earlier_releases_exclusion_spares_the_copy_in_a_mended_manifest(tmp_path, is_mended):
    a, b, c = (
        row | {"audio_filepath": str(tmp_path / row["audio_filepath"])} for row in make_rows(tmp_path, 3)
    )
    old = [Edit(1, digest_of(a), "yes", "ja"), Edit(4, digest_of(b), "no", excluded=True)]
    path = write_rows(tmp_path / "edits.jsonl", [vars(edit) | {"format_version": 1} for edit in old])
    dataset = dataset_of(
        write_rows(tmp_path / "a.jsonl", [a | {"text": "ja"} if is_mended else a, b, c]), path
    )
    assert texts(dataset) == ["ja", "no" if is_mended else None, "go on"]
    assert any(edit.excluded for edit in dataset.edits.lapsed) == is_mended


def test_the_new_manifest_keeps_broken_rows_and_replaces_no_file(tmp_path):
    rows = make_rows(tmp_path, 2)
    rows[0] |= {"input_ids": [1], "speaker": "ann"}
    dataset = dataset_of(
        write_rows(tmp_path / "data.jsonl", [*rows, {"audio_filepath": "gone.wav"}, "{oops"])
    )
    for entry in entries_of(dataset)[:3:2]:
        dataset.correct(entry, "new")
    first, second = write_out(dataset, tmp_path / "out"), write_out(dataset, tmp_path / "out")
    assert (first.path.name, second.path.name) == ("data.mended.jsonl", "data.mended-2.jsonl")
    assert read_jsonl(first.path) == [
        {"audio_filepath": str(tmp_path / "0.wav"), "text": "new", "lang": "en", "speaker": "ann"},
        {"audio_filepath": str(tmp_path / "1.wav"), "text": "no", "lang": "en"},
        {"audio_filepath": str(tmp_path / "gone.wav"), "text": "new"},
    ]
    assert (first.num_broken, first.num_lost) == (1, 1)
    assert "row 4: it is not valid JSON" in first.first_loss


def cut_with_cues(folder, name, cues):
    cut = Recording.from_file(write_wav(folder / f"{name}.wav", sound(3))).to_cut()
    cut.supervisions = [
        SupervisionSegment(f"{name}{start}", name, start, 1, text=text) for start, text in cues
    ]
    return cut


def test_cues_are_mended_line_by_line_and_keep_their_times(tmp_path):
    timed = cut_with_cues(tmp_path, "a", [(2, "late"), (0, "early")])
    timed.custom = {"input_ids": [1], "topic": "x"}
    mixed = cut_with_cues(tmp_path, "b", [(0, "one")]).append(cut_with_cues(tmp_path, "c", [(0, "two")]))
    cuts = [timed, mixed, cut_with_cues(tmp_path, "d", [])]
    dataset = dataset_of(write_rows(tmp_path / "cuts.jsonl", [json.dumps(cut.to_dict()) for cut in cuts]))
    entries = entries_of(dataset)
    assert [entry.text for entry in entries] == ["early\nlate", "one\ntwo", None]
    with pytest.raises(InputError, match="one line for each cue"):
        dataset.correct(entries[0], "all in one")
    for entry, text in zip(entries, ["early\nlater\n", "one\nthree", "now said"], strict=True):
        dataset.correct(entry, text)
    cuts = [row.cut for row in read_rows(write_out(dataset, tmp_path / "out").path, with_text=True)]
    assert [[(cue.start, cue.text) for cue in in_time_order(cut)] for cut in cuts] == [
        [(0, "early"), (2, "later")],
        [(0, "one"), (3, "three")],
        [(0, "now said")],
    ]
    assert "input_ids" not in custom_fields(cuts[0])
    assert custom_fields(cuts[0])["topic"] == "x"


def test_a_cut_whose_audio_is_missing_can_still_be_mended(tmp_path):
    cut = cut_with_cues(tmp_path, "a", [(0, "one"), (2, "two")])
    (tmp_path / "a.wav").unlink()
    dataset = dataset_of(write_rows(tmp_path / "cuts.jsonl", [cut.to_dict()]))
    assert texts(dataset) == ["one\ntwo"]
    dataset.correct(entries_of(dataset)[0], "one\nthree")
    [row] = read_jsonl(write_out(dataset, tmp_path).path)
    assert [cue["text"] for cue in row["supervisions"]] == ["one", "three"]


def test_audio_that_has_no_file_is_saved_beside_the_new_manifest(tmp_path):
    cut = cut_with_cues(tmp_path, "a", [(0, "old")]).move_to_memory(audio_format="wav")
    cut.supervisions[0].language = "de"
    dataset = dataset_of(CutSet([cut]))
    dataset.correct(entries_of(dataset)[0], "neu")
    [row] = read_rows(write_out(dataset, tmp_path / "out").path, with_text=True)
    assert (text_of(row.cut), row.cut.supervisions[0].language) == ("neu", "de")
    np.testing.assert_allclose(load_audio(row.cut), sound(3), atol=1e-4)
