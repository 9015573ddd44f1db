"""Edits stay on their own rows, or are reported, whatever happens to the source."""

import dataclasses
import io
import itertools
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from hypothesis import event, given, settings
from hypothesis import strategies as st

from nemo_like.errors import InputError
from nemo_like.viewer import outline
from nemo_like.viewer.mend import mended_path, write_mended
from tests.helpers import RATE, make_rows, read_jsonl, sound, write_rows, write_wav
from tests.viewer.corpora import dataset_of, entries_of, texts, write_out

# Clips share texts, and some share their names too.
CLIPS = [
    {"audio_filepath": f"{folder}/{number}.wav", "text": ("yes", "no")[number % 2]}
    for folder in ("clean", "noisy")
    for number in range(4)
]
NEW_CLIPS = [{"audio_filepath": f"new/n{number}.wav", "text": f"new {number}"} for number in range(3)]
PLACES = st.integers(0, 50)


@dataclasses.dataclass(eq=False)
class Line:
    """A row, with what was done to it. Identical rows are different lines, which only the test can tell."""

    fields: dict
    edit: tuple = (None, False)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for seed, clip in enumerate(CLIPS + NEW_CLIPS):
        write_wav(folder / clip["audio_filepath"], sound(0.05, seed))
    return (folder / f"{count}.jsonl" for count in itertools.count())


def save(manifest, lines):
    return write_rows(manifest, [line.fields for line in lines])


def edit_some(data, dataset, lines, names):
    entries = entries_of(dataset)
    for index in data.draw(st.sets(st.integers(0, len(lines) - 1), min_size=1, max_size=3)):
        text, excluded = lines[index].edit
        if data.draw(st.booleans()):
            dataset.correct(entries[index], text := f"fix {next(names)}")
        else:
            dataset.exclude(entries[index], excluded := True)
        lines[index].edit = (text, excluded)


def change(data, lines, inserted):
    lines = list(lines)
    for move in data.draw(st.lists(st.sampled_from(["insert", "delete", "move"]), min_size=1, max_size=4)):
        is_new = move == "insert" or len(lines) == 1
        line = Line(data.draw(inserted)) if is_new else lines.pop(data.draw(PLACES) % len(lines))
        if is_new or move == "move":
            lines.insert(data.draw(PLACES) % (len(lines) + 1), line)
    return lines


def edits_on(dataset):
    return [(edit.text, edit.excluded) for edit in map(dataset.edit_of, entries_of(dataset))]


def mended(lines, edits):
    kept = ((line, text) for line, (text, excluded) in zip(lines, edits, strict=True) if not excluded)
    return [
        (line.fields["audio_filepath"].split("/")[-2:], text or line.fields["text"]) for line, text in kept
    ]


def written_rows(written):
    return [(row["audio_filepath"].split("/")[-2:], row["text"]) for row in read_jsonl(written.path)]


def again(data, dataset, manifest):
    """After Reset, or in a new viewer."""
    if data.draw(st.booleans()):
        return dataset_of(manifest)
    dataset.reread()
    return dataset


@settings(max_examples=120)
@given(st.lists(st.sampled_from(CLIPS), min_size=2, max_size=8), st.data())
def test_an_edit_lands_on_its_own_row_or_is_reported_and_never_on_another(corpus, rows, data):
    before, manifest = [Line(row) for row in rows], next(corpus)
    dataset = dataset_of(save(manifest, before))
    edit_some(data, dataset, before, itertools.count())
    after = change(data, before, st.sampled_from(CLIPS + NEW_CLIPS))
    dataset = again(data, dataset, save(manifest, after))

    def copies(lines, line):
        return [other for other in lines if other.fields == line.fields]

    def surroundings(lines, line):
        names = [None, *(one.fields["audio_filepath"].split("/")[1] for one in lines), None]
        return names[lines.index(line)], line.fields["text"], names[lines.index(line) + 2]

    def could_be(old, line):
        """Whether another change, in which `line` is `old`, would have left the same file."""
        if line.fields == old.fields:
            return len(copies(before, old)) == len(copies(after, old)) and (
                copies(before, old).index(old) == copies(after, old).index(line)
            )
        # That change is a correction of its path.
        is_swap = not copies(after, old) and not copies(before, line)
        return is_swap and surroundings(before, old) == surroundings(after, line)

    edited, landed = [line for line in before if line.edit != (None, False)], edits_on(dataset)
    for line, edit in zip(after, landed, strict=True):
        if edit not in ((None, False), line.edit):
            event("on a row that no file could tell from its own")
            assert any(old.edit == edit and could_be(old, line) for old in edited)
        if line in edited and len(copies(before, line)) == len(copies(after, line)) == 1:
            assert edit == line.edit
    reported = [(edit.text, edit.excluded) for edit in dataset.edits.lapsed]
    everywhere = [edit for edit in landed if edit != (None, False)] + reported
    assert Counter(everywhere) == Counter(line.edit for line in edited)
    written = write_out(dataset, manifest.parent)
    assert (written_rows(written), written.num_unused_edits) == (mended(after, landed), len(reported))

    # With the source as it was, each is back on its row. One that followed a copy may now be reported.
    dataset = dataset_of(save(manifest, before))
    for line, edit in zip(before, edits_on(dataset), strict=True):
        may_lapse = len(copies(before, line)) > 1 and line.edit in landed
        assert edit == line.edit or (may_lapse and edit == (None, False))
    assert len(dataset.edits.in_order()) + len(dataset.edits.lapsed) == len(edited)


@settings(max_examples=30)
@given(st.lists(st.sampled_from(CLIPS[:5]), min_size=2, max_size=8), st.data())
def test_with_no_moves_and_only_new_rows_added_even_identical_rows_are_never_confused(corpus, rows, data):
    lines, manifest, names = [Line(row) for row in rows], next(corpus), itertools.count()
    dataset = dataset_of(save(manifest, lines))
    for new in NEW_CLIPS:
        edit_some(data, dataset, lines, names)
        lines.insert(data.draw(PLACES) % (len(lines) + 1), Line(new))
        for _ in range(data.draw(st.integers(0, min(2, len(lines) - 1)))):
            del lines[data.draw(PLACES) % len(lines)]
        dataset = again(data, dataset, save(manifest, lines))
        for line, (text, excluded) in zip(lines, edits_on(dataset), strict=True):
            assert text in (None, line.edit[0])
            assert excluded in (False, line.edit[1])


@settings(max_examples=30)
@given(st.lists(st.sampled_from(CLIPS[:5]), min_size=8, max_size=10), st.data())
def test_a_manifest_put_in_the_sources_place_is_not_mended_twice(corpus, rows, data):
    lines, manifest, names = [Line(row) for row in rows], next(corpus), itertools.count()
    if data.draw(st.booleans()):  # The written rows are then the very same.
        for line in lines:
            line.fields = line.fields | {
                "audio_filepath": str(manifest.parent / line.fields["audio_filepath"])
            }
    dataset = dataset_of(save(manifest, lines))
    for _ in range(2):
        edit_some(data, dataset, lines, names)
        written = write_out(dataset, manifest.parent)
        assert written_rows(written) == mended(lines, [line.edit for line in lines])
        lines = [Line(row) for row in read_jsonl(written.path.replace(manifest))]
        dataset = again(data, dataset, manifest)
        assert (set(edits_on(dataset)), dataset.edits.lapsed) == ({(None, False)}, [])
    lines = change(data, lines, st.sampled_from(NEW_CLIPS))
    dataset = again(data, dataset, save(manifest, lines))
    assert written_rows(write_out(dataset, manifest.parent)) == mended(lines, [line.edit for line in lines])


def test_edits_that_the_source_took_in_and_lost_again_are_applied_or_reported(tmp_path):
    rows = make_rows(tmp_path, 5, "abcde")
    dataset = dataset_of(manifest := write_rows(tmp_path / "data.jsonl", rows))
    dataset.correct(entries_of(dataset)[1], "B")
    dataset.exclude(entries_of(dataset)[3])
    write_out(dataset, tmp_path).path.replace(manifest)
    dataset.refresh()
    assert (texts(dataset), len(dataset.edits.taken_in)) == (["a", "B", "c", "e"], 2)
    dataset = dataset_of(write_rows(manifest, rows[1:]))
    assert (texts(dataset), dataset.edits.taken_in) == (["b", "c", None, "e"], [])
    assert [edit.text for edit in dataset.edits.lapsed] == ["B"]


def test_an_exclusion_does_not_pass_to_a_new_recording_of_its_text(tmp_path):
    a, b, c, again = make_rows(tmp_path, 4, "abcb")
    dataset = dataset_of(manifest := write_rows(tmp_path / "data.jsonl", [a, b, c]))
    dataset.exclude(entries_of(dataset)[1])
    dataset = dataset_of(write_rows(manifest, [a, again, c]))
    assert (texts(dataset), len(dataset.edits.lapsed)) == (["a", "b", "c"], 1)


def test_unsaved_typing_is_not_saved_by_the_return_of_its_row(tmp_path):
    a, b = make_rows(tmp_path, 2, "ab")
    dataset = dataset_of(manifest := write_rows(tmp_path / "data.jsonl", [a, b]))
    key = dataset.key(entries_of(dataset)[1])
    dataset_of(write_rows(manifest, [a])).keep_unplaced(key, "half a", "b")
    dataset = dataset_of(write_rows(manifest, [b, a]))
    assert texts(dataset) == ["b", "a"]
    [typing] = dataset.edits.lapsed
    dataset.place(typing, dataset.find(dataset.key_of_edit(*dataset.edits.outline.suggestions(typing))))
    assert (typing.original, texts(dataset_of(manifest))) == ("b", ["half a", "a"])


def test_an_edit_made_after_the_manifest_was_written_follows_its_row_into_it(tmp_path):
    dataset = dataset_of(manifest := write_rows(tmp_path / "data.jsonl", make_rows(tmp_path, 4, "aaaa")))
    dataset.exclude(entries_of(dataset)[0])
    written = write_out(dataset, tmp_path)
    dataset.correct(entries_of(dataset)[2], "late")
    written.path.replace(manifest)
    dataset.refresh()
    assert (texts(dataset), len(dataset.edits.taken_in)) == (["a", "late", "a"], 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"audio_filepath": "typo.wav"}, {}),
        ({"audio_filepath": "0.wav"}, {}),
        ({}, {"audio_filepath": "copies/other.wav"}),
        ({}, {"speaker": "ann", "duration": 0.3}),
    ],
    ids=["missing", "wrong", "renamed", "fields"],
)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_a_correction_outlasts_one_of_its_rows_other_fields(tmp_path, old, new, suffix):
    def save_with(rows):
        if suffix == ".jsonl":
            return write_rows(tmp_path / "data.jsonl", rows)
        cells = ([str(row.get(name, "")) for name in ("audio_filepath", "text", "speaker")] for row in rows)
        return write_rows(tmp_path / "data.csv", ["path,sentence,speaker", *map(",".join, cells)])

    rows = make_rows(tmp_path, 5, ["same", "other", "same", "same", "same"])
    (tmp_path / "copies").mkdir()
    shutil.copy(tmp_path / "3.wav", tmp_path / "copies" / "other.wav")
    dataset = dataset_of(save_with([rows[1], rows[2], rows[3] | old, rows[4]]))
    dataset.correct(entries_of(dataset)[2], "mended")
    assert texts(dataset_of(save_with([rows[2], rows[3] | new, rows[4]]))) == ["same", "mended", "same"]


def test_a_new_path_among_other_changes_to_rows_of_the_same_text_is_left_to_the_user(tmp_path):
    rows = make_rows(tmp_path, 4, ["same"])
    manifest = write_rows(
        tmp_path / "data.jsonl", [*rows[:2], rows[2] | {"audio_filepath": "typo.wav"}, rows[3]]
    )
    dataset = dataset_of(manifest)
    dataset.correct(entries_of(dataset)[2], "mended")
    dataset = dataset_of(write_rows(manifest, rows[1:]))
    assert texts(dataset) == ["same"] * 3
    assert dataset.edits.outline.suggestions(*dataset.edits.lapsed)[0].row == 2


def test_edits_outlast_a_change_of_every_path_and_spare_another_recording(tmp_path):
    def rows(root):
        return [clip | {"audio_filepath": f"{root}/{clip['audio_filepath']}"} for clip in CLIPS]

    for seed, row in enumerate(rows("old")):
        write_wav(tmp_path / row["audio_filepath"], sound(0.05, seed))
    dataset = dataset_of(manifest := write_rows(tmp_path / "data.jsonl", rows("old")))
    dataset.correct(entries_of(dataset)[1], "clean one")
    (tmp_path / "old").rename(tmp_path / "new")
    assert texts(dataset_of(write_rows(manifest, rows("new")[1::4][::-1]))) == ["no", "clean one"]

    write_wav(tmp_path / "again" / "1.wav", sound(0.05, 99))
    dataset = dataset_of(
        write_rows(manifest, [{"audio_filepath": "again/1.wav", "text": "no"}, rows("new")[5]])
    )
    assert texts(dataset) == ["no", "no"]
    [lapsed] = dataset.edits.lapsed
    [chosen] = (edit for edit in dataset.edits.outline.suggestions(lapsed) if edit.row == 1)
    dataset.place(lapsed, dataset.find(dataset.key_of_edit(chosen)))
    assert (texts(dataset), dataset.edits.lapsed) == (["clean one", "no"], [])


def test_in_a_folder_an_edit_follows_a_renamed_file_and_yields_to_a_newer_text(tmp_path):
    for seed, name in enumerate("abc"):
        write_wav(tmp_path / "clips" / f"{name}.wav", sound(0.05, seed))
        (tmp_path / "clips" / f"{name}.txt").write_text("same")
    dataset = dataset_of(tmp_path / "clips")
    for entry, text in zip(entries_of(dataset), "AB", strict=False):
        dataset.correct(entry, text)
    for suffix in (".wav", ".txt"):
        (tmp_path / "clips" / f"a{suffix}").rename(tmp_path / "clips" / f"z{suffix}")
    (tmp_path / "clips" / "b.txt").write_text("by hand")
    dataset.reread()
    assert (texts(dataset), [edit.text for edit in dataset.edits.lapsed]) == (["by hand", "same", "A"], ["B"])


def test_rows_that_differ_only_in_the_audio_that_they_hold_are_told_apart(tmp_path, monkeypatch):
    def save_with(seeds):
        files = [io.BytesIO() for _ in seeds]
        for file, seed in zip(files, seeds, strict=True):
            soundfile.write(file, sound(0.05, seed), RATE, format="WAV")
        rows = [{"audio": {"bytes": file.getvalue(), "path": None}, "text": "same"} for file in files]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data.parquet")
        return dataset_of(tmp_path / "data.parquet")

    dataset = save_with([0, 1, 2])
    dataset.exclude(entries_of(dataset)[1])
    monkeypatch.chdir(tmp_path)  # Such rows are named by way of their file, as that was typed.
    assert texts(dataset_of("data.parquet")) == ["same", None, "same"]
    assert texts(save_with([1, 2, 0])) == [None, "same", "same"]
    assert texts(save_with([2, 0])) == ["same", "same"]


def test_a_row_that_is_still_on_a_page_is_followed_or_refused(tmp_path):
    a, b, c = make_rows(tmp_path, 3, "abc")
    dataset = dataset_of(manifest := write_rows(tmp_path / "data.jsonl", [a, b, c, b]))
    _, _, third, copy = entries_of(dataset)
    dataset.row(third)
    write_rows(manifest, [b, c])
    dataset.correct(third, "C")
    with pytest.raises(InputError, match="row 4 is gone or cannot be told from another"):
        dataset.exclude(copy)
    dataset.keep_unplaced(dataset.key(copy), "typed", "b")
    restarted = dataset_of(manifest)
    assert (texts(restarted), [edit.text for edit in restarted.edits.lapsed]) == (["b", "C"], ["typed"])
    assert restarted.find(dataset.key(third)).number == 2


def test_a_large_source_is_read_after_the_save_and_not_again_while_it_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(outline, "_BRIEF_SECONDS", 0)
    a, b = make_rows(tmp_path, 2, "ab")
    dataset = dataset_of(manifest := write_rows(tmp_path / "data.jsonl", [a, b, a]))
    dataset.exclude(entries_of(dataset)[2])
    dataset.edits._anchoring.join()
    for rows, expected in (([b, a, b, a], ["b", "a", "b", None]), ([a, b], ["a", "b"])):
        assert texts(dataset_of(write_rows(manifest, rows))) == expected
        assert (texts(restarted := dataset_of(manifest)), len(restarted.edits.outline)) == (expected, 0)


def test_no_manifest_is_written_from_a_source_that_changes_meanwhile(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_like.viewer.mend._SECONDS_BETWEEN_REPORTS", -1)
    dataset = dataset_of(manifest)
    next(steps := write_mended(dataset, path := mended_path(dataset, tmp_path)))
    write_rows(manifest, read_jsonl(manifest)[1:])
    with pytest.raises(InputError, match="has changed since it was read"):
        list(steps)
    assert not path.exists()
