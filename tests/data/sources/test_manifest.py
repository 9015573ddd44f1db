import gzip
import itertools
import json
import tracemalloc

import numpy as np
import pytest
from lhotse import CutSet, Recording, SupervisionSegment

from nemo_like import InputError
from nemo_like.data.cuts import slots_of, text_of
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import iter_rows, open_source, read_rows
from nemo_like.data.sources import manifest as manifests
from nemo_like.data.sources.manifest import json_rows
from tests.data.corpora import (
    rows_of,
    write_clips,
    write_manifest,
)
from tests.helpers import RATE, sound, write_rows, write_wav

ROWS = [
    {"audio_filepath": "clips/a é.wav", "text": "grüß dich", "lang": "de", "duration": 3.0},
    {"audio_filepath": "clips/a é.wav", "text": "x\u2028y", "lang": "en", "offset": 1.5, "duration": 1.0},
]


CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def folder(tmp_path):
    write_wav(tmp_path / "clips" / "a é.wav", sound(3))
    return tmp_path


def summary(path):
    cuts = [row.cut for row in read_rows(path, with_text=True)]
    return [(cut.start, cut.duration, text_of(cut), slots_of(cut)["source_lang"]) for cut in cuts]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        ("\n \n" + CLEAN.replace("\n", "\n\t\n")).encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.replace("\n", ",\n").encode(),
        CLEAN.replace('"text"', '"Text"').replace('"audio_filepath"', '"AUDIO_FILEPATH "').encode(),
        CLEAN.replace("clips/", "clips\\\\").encode(),
        CLEAN.replace("1.5", '"1,5"').replace("3.0", '"3"').encode(),
        CLEAN.replace("3.0", "NaN").encode(),
        gzip.compress(CLEAN.encode()),
        json.dumps(ROWS, indent=2).encode(),
    ],
    ids=range(15),
)
def test_a_manifest_as_people_save_it_reads_like_a_clean_one(folder, content):
    (folder / "m.jsonl").write_bytes(content)
    assert summary(folder / "m.jsonl") == [(0, 3, "grüß dich", "de"), (1.5, 1, "x\u2028y", "en")]


@pytest.mark.parametrize(
    ("fields", "start", "end"),
    [
        ({}, 0, 3),
        ({"duration": 1.25}, 0, 1.25),
        ({"duration": 2.9}, 0, 3),
        ({"duration": 3.4}, 0, 3),
        ({"duration": 2.9, "offset": 0}, 0, 2.9),
        ({"offset": 2}, 2, 3),
        ({"offset": 2, "duration": 1.1}, 2, 3),
    ],
)
def test_offset_and_duration_select_the_audio(folder, fields, start, end):
    [row] = read_rows(
        write_rows(folder / "m.jsonl", [{"audio_filepath": "clips/a é.wav"} | fields]), with_text=False
    )
    np.testing.assert_array_equal(load_audio(row.cut), sound(3)[round(start * RATE) : round(end * RATE)])


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ('{"audio_filepath": "a', "not valid JSON"),
        ("[1, 2]", "not a JSON object"),
        ('{"a": ' * 100 + "1" + "}" * 100, "nests over"),
        ('{"a": ' * 100_000, "not valid JSON"),
        ({"clip": "a.wav"}, "names no audio file"),
        ({"audio_filepath": "gone.wav"}, "gone.wav does not exist"),
        ({"audio_filepath": "clips"}, "cannot be read"),
        ({"audio_filepath": "x" * 5000}, "cannot be read"),
        (ROWS[0] | {"duration": -1}, "duration is '-1'"),
        (ROWS[0] | {"duration": "1,500"}, "duration is '1,500'"),
        (ROWS[0] | {"duration": True}, "duration is 'True'"),
        (ROWS[0] | {"duration": 3000}, "ends at 3.00 s"),
        (ROWS[0] | {"offset": 5}, "ends at 3.00 s"),
        (ROWS[0] | {"text": ["a"]}, "one string"),
        ('{"audio_filepath": "\\ud83d.wav"}', "surrogate"),
        ({"type": "MonoCut", "id": "x"}, "not a valid Lhotse cut"),
    ],
    ids=range(16),
)
def test_a_broken_row_is_named_by_its_line_and_spoils_only_itself(folder, bad, reason):
    path = write_rows(folder / "m.jsonl", [ROWS[0], "", bad, ROWS[1]])
    first, broken, last = read_rows(path, with_text=True)
    assert first.cut is not None and last.cut is not None and broken.cut is None
    assert broken.where == f"{path} row 3" and reason in broken.problem


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("m.jsonl", None, "does not exist"),
        ("m.jsonl", b"\n", "has no rows"),
        ("m.jsonl", b"path,text\na.wav,hi\n", "No row of"),
        ("m.jsonl", b"\xef\xbb\xbf" + CLEAN.splitlines()[0].encode("cp1252"), "UTF-8 but for some bytes"),
        ("m.jsonl", b"x" * 16_000_001, "characters long"),
        ("m.jsonl.gz", gzip.compress(CLEAN.encode())[:40], "cannot be read"),
    ],
    ids=range(6),
)
def test_a_source_that_is_unusable_as_a_whole(folder, name, content, reason):
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=reason) as caught:
        read_rows(folder / name, with_text=True)
    assert name in str(caught.value)


def lhotse_cut(folder):
    cut = Recording.from_file(folder / "clips" / "a é.wav").to_cut()
    cut.supervisions = [SupervisionSegment("s", cut.recording_id, 0, 3, text="hallo", language="German")]
    return cut


def test_lhotse_cuts_with_paths_from_where_their_recipe_ran(folder):
    cut = lhotse_cut(folder)
    cut.recording.sources[0].source = "clips/a é.wav"
    (folder / "manifests").mkdir()
    CutSet.from_cuts([cut, cut.pad(4)]).to_file(folder / "manifests" / "cuts.jsonl.gz")
    rows = read_rows(folder / "manifests" / "cuts.jsonl.gz", with_text=True)
    assert [(len(load_audio(row.cut)), row.fields["text"]) for row in rows] == [
        (48_000, "hallo"),
        (64_000, "hallo"),
    ]


@pytest.mark.parametrize(("kind", "prefix"), [("command", ""), ("url", "pipe:")])
def test_a_command_in_a_cut_is_never_run(folder, kind, prefix):
    cut = lhotse_cut(folder)
    cut.recording.sources[0].type = kind
    cut.recording.sources[0].source = f"{prefix}touch {folder / 'ran'}"
    [row] = read_rows(write_rows(folder / "cuts.jsonl", [cut.pad(4).to_dict()]), with_text=True)
    assert "neither runs nor fetches" in row.problem
    with pytest.raises(InputError, match="neither runs"):
        load_audio(cut.pad(4))
    assert not (folder / "ran").exists()


def test_public_lhotse_manifests(test_data):
    fixtures = test_data / "formats/manifests/lhotse/test/fixtures"
    for name in ("libri/cuts.json", "ljspeech/cuts.json", "mix_cut_test/overlayed_audio_cut_manifest.json"):
        for row in read_rows(fixtures / name, with_text=True):
            assert len(load_audio(row.cut)) == pytest.approx(row.cut.duration * RATE, abs=1)
    [row] = read_rows(fixtures / "libri/cuts_no_recording.json", with_text=True)
    assert "has no recording" in row.problem


def test_a_cut_whose_file_is_missing_is_found_at_once(folder):
    path = write_rows(folder / "cuts.jsonl", [lhotse_cut(folder).to_dict()])
    (folder / "clips" / "a é.wav").unlink()
    assert "does not exist" in read_rows(path, with_text=True)[0].problem


def test_rows_marked_to_skip_are_left_out(folder):
    path = write_rows(folder / "m.jsonl", [ROWS[0] | {"_skipme": "too noisy"}, ROWS[1] | {"_skipme": ""}])
    assert [row.where for row in read_rows(path, with_text=True)] == [f"{path} row 2"]


def test_usual_names_in_json_leave_nemos_rows_as_they_are(tmp_path):
    write_clips(tmp_path)
    rows = [
        {"Path": "a.wav", "sentence": "one", "speaker_id": 7},
        {
            "audio_filepath": "b.wav",
            "path": "x",
            "text": "two",
            "sentence": "y",
            "speaker_id": 7,
            "start": 1,
            "end": 9,
        },
        {"path": "c.wav", "text": "x", "sentence": "y"},
    ]
    first, second, third = rows_of(write_rows(tmp_path / "m.jsonl", rows))
    assert [(row.cut.duration, row.cut.supervisions[0].speaker) for row in (first, second)] == [
        (1, "7"),
        (1.5, None),
    ]
    assert "--columns text=sentence" in third.problem


def test_a_pattern_of_manifests_in_several_folders(tmp_path):
    for number in (9, 10):
        write_manifest(tmp_path / f"part{number}")
    rows = rows_of(tmp_path / "part{9..10}" / "clips.jsonl")
    assert [row.audio_path for row in rows[::3]] == [str(tmp_path / f"part{n}" / "a.wav") for n in (9, 10)]


@pytest.mark.parametrize("is_array", [False, True])
def test_a_manifest_is_read_lazily(tmp_path, is_array):
    write_clips(tmp_path)
    lines = [json.dumps({"audio_filepath": "a.wav", "text": "word " * 20})] * 30_000
    content = f"[{', '.join(lines)}]" if is_array else "\n".join(lines)
    (tmp_path / "m.json.gz").write_bytes(gzip.compress(content.encode(), 1))
    source = open_source(tmp_path / "m.json.gz", with_text=True)
    tracemalloc.start()
    count = sum(1 for _ in source.records(0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == len(lines) and peak < len(content) / 5
    assert len(list(itertools.islice(iter_rows(tmp_path / "m.json.gz", with_text=True), 3))) == 3


@pytest.mark.parametrize("block", [7, 64, 1_000])
def test_an_array_reads_the_same_wherever_its_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(manifests, "_BLOCK_CHARS", block)
    rows = [{"text": '], "' * number, "list": [[number]]} for number in range(20)]
    path = tmp_path / "m.json"
    path.write_text(json.dumps(rows, indent=1))
    assert [row.fields for row in json_rows(path)] == rows
    path.write_text(json.dumps(rows)[:-9])
    with pytest.raises(InputError, match="row 20: it is not valid JSON"):
        list(json_rows(path))


def test_the_other_fields_of_a_nemo_row_select_nothing_and_keep_their_names(tmp_path):
    write_clips(tmp_path)
    fields = {"audio_filepath": "b.wav", "start_seconds": 0.5, "end_seconds": 1, "transcript": "x"}
    [row] = iter_rows(write_rows(tmp_path / "m.jsonl", [fields]), with_text=False)
    assert (row.cut.start, row.cut.duration, row.fields) == (0, 1.5, fields)
