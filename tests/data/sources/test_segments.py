"""Segments of one recording, as tables, JSON and label files list them."""

import datetime
import json
import os
import unicodedata
from pathlib import Path

import openpyxl
import pytest

from nemo_like.errors import InputError
from tests.data.corpora import assert_keeps_the_contract, read, rows_of, write_clip
from tests.helpers import write_rows

SEGMENTS = [(0, 1.25, "good morning"), (1.25, 2.5, "how are you today"), (2.5, 4, "42")]


@pytest.fixture
def folder(tmp_path):
    write_clip(tmp_path / "talk.wav", 4)
    return tmp_path


def spans(data):
    found = []
    for row in rows_of(data):
        assert row.problem is None
        found += [(row.cut.start + s.start, row.cut.start + s.end, s.text) for s in row.cut.supervisions]
    return found


def ms(seconds):
    return round(seconds * 1000)


def clock(seconds):
    return f"00:00:{seconds:06.3f}"


def save(folder, name, lines, separator="\t"):
    (folder / name).write_text("".join(separator.join(map(str, line)) + "\n" for line in lines), "utf-8")
    return folder / name


def save_segments(folder, suffix, start, end, write, audio="path"):
    rows = [{audio: "talk.wav", start: write(a), end: write(b), "text": text} for a, b, text in SEGMENTS]
    if suffix == ".jsonl":
        return write_rows(folder / "t.jsonl", rows)
    if suffix == ".parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(arrow.Table.from_pylist(rows), folder / "t.parquet")
        return folder / "t.parquet"
    return save(folder, "t.tsv", [rows[0], *(row.values() for row in rows)])


@pytest.mark.parametrize("suffix", [".tsv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    ("start", "end", "write"),
    [
        ("onset", "offset", float),
        ("Onset (ms)", "Offset (ms)", ms),
        ("from", "to", float),
        ("In", "Out", clock),
        ("startMs", "endMs", ms),
        ("start_ms", "end_ms", lambda seconds: f"{ms(seconds):E}"),
        ("tmin", "tmax", float),
        ("start", "stop", lambda seconds: f"{ms(seconds)} ms"),
        ("Begin Time - msec", "End Time - msec", ms),
        ("Begin Time - ss.msec", "End Time - ss.msec", float),
    ],
)
def test_the_usual_names_and_units(folder, suffix, start, end, write):
    path = save_segments(folder, suffix, start, end, write)
    assert spans(path) == SEGMENTS
    assert_keeps_the_contract(path, folder)


@pytest.mark.parametrize("mark", ",.")
def test_milliseconds_with_their_thousands_marked(folder, mark):
    path = save_segments(folder, ".tsv", "start_ms", "end_ms", lambda s: f"{ms(s):,}".replace(",", mark))
    assert spans(path) == SEGMENTS


@pytest.mark.parametrize("suffix", [".tsv", ".jsonl", ".parquet"])
def test_times_that_are_not_understood_are_refused_with_a_setting_that_works(folder, suffix):
    path = save_segments(folder, suffix, "Anfang", "Ende", lambda seconds: round(seconds * 16_000))
    with pytest.raises(InputError, match=r"talk.wav 3 times.*--columns offset=Anfang,end=Ende.*--time-unit"):
        read(path)
    settings = {"path": path, "columns": {"offset": "Anfang", "end": "Ende"}, "time_unit": 16_000}
    assert spans(settings) == SEGMENTS
    assert [seconds for seconds, _ in read({"path": path, "columns": {"offset": None}})] == [4] * 3


def test_other_forms_of_unread_times(folder):
    nemo = save_segments(folder, ".jsonl", "start", "end", float, audio="audio_filepath")
    ranges = save(
        folder, "r.tsv", [("path", "when", "text"), *(("talk.wav", f"{a}-{b}", t) for a, b, t in SEGMENTS)]
    )
    bare = save(folder, "b.tsv", [("talk.wav", *segment) for segment in SEGMENTS])
    for path, setting in ((nemo, "offset=start,end=end"), (ranges, "offset=when"), (bare, "offset=2,end=3")):
        with pytest.raises(InputError, match=setting):
            read(path)


def test_numbers_that_are_not_times(folder):
    calls = save(folder, "c.tsv", [("path", "from", "to", "text"), ("talk.wav", "+4930123", "0301234", "hi")])
    assert read(calls) == [(4, "hi")]
    rows = [("talk.wav", 1, 12.5, "good morning all"), ("talk.wav", 2, 31.0, "Good morning, all.")]
    assert len(read(save(folder, "a.tsv", [("audio", "annotator", "lead_time", "text"), *rows]))) == 2
    nemo = {"audio_filepath": "talk.wav", "onset": 0.3, "offset": 1, "duration": 2, "text": "x"}
    assert spans(write_rows(folder / "m.jsonl", [nemo])) == [(1, 3, "x")]


def elan_times(start, end):
    return [form(time) for time in (start, end, end - start) for form in (clock, float, ms)]


ELAN_HEADER = [
    f"{name} - {unit}"
    for name in ("Begin Time", "End Time", "Duration")
    for unit in ("hh:mm:ss.ms", "ss.msec", "msec")
]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("talk.txt", [(f"{a:.6f}", f"{b:.6f}", text) for a, b, text in SEGMENTS]),
        ("talk.txt", [(f"{a:.6f} {b:.6f} {text}".replace(".", ","),) for a, b, text in SEGMENTS]),
        ("talk.txt", [SEGMENTS[0], ("\\", 100.0, 900.0), (1.0, 1.0, ""), *SEGMENTS[1:]]),
        ("talk.txt", [("words", "Ann", *elan_times(a, b), text) for a, b, text in SEGMENTS]),
        ("talk.txt", [("words", "", ms(a), ms(b), text) for a, b, text in SEGMENTS]),
        ("talk.txt", [(*ELAN_HEADER, "words"), *((*elan_times(a, b), text) for a, b, text in SEGMENTS)]),
        ("talk.tsv", [(*ELAN_HEADER, "words"), *((*elan_times(a, b), text) for a, b, text in SEGMENTS)]),
        (
            "all.txt",
            [(*ELAN_HEADER, "words", "File"), *((*elan_times(a, b), t, "talk.eaf") for a, b, t in SEGMENTS)],
        ),
    ],
)
def test_the_exports_of_audacity_and_elan(folder, name, lines):
    assert spans(save(folder, name, lines)) == SEGMENTS


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize("quote", ["", '"'])
def test_labels_that_a_spreadsheet_saved_again(folder, separator, quote):
    lines = [[f"{quote}{cell}{quote}" for cell in ("words", float(a), float(b), t)] for a, b, t in SEGMENTS]
    assert spans(save(folder, "talk.txt", lines, separator)) == SEGMENTS


def test_a_segment_with_no_start(folder):
    lines = [("path", "start", "end", "text"), ("talk.wav", "", 2, "x"), ("talk.wav", "n/a", 3, "y")]
    assert all("has no start" in problem for problem in read(save(folder, "t.tsv", lines)))


@pytest.mark.parametrize("text", ["1,2,3 go", "it was 1.5, 2.5, or 3", "at 10:30;11:45 or so"])
def test_numbers_in_speech_are_not_labels(folder, text):
    assert read(save(folder, "talk.txt", [(text,)])) == [(4, text)]


def test_a_transcript_with_tabs_and_numbers_is_not_labels(folder):
    assert read(save(folder, "talk.txt", [("dial", 5), ("10 20 and", "go")])) == [(4, "dial 5 10 20 and go")]


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([(1.5, 1.5, "here")], "line 1: the label does not end"),
        ([("said", 0.5, 1.5, "hallo"), ("gloss", 0.5, 1.5, "hello")], "line 2 gives more than one text"),
    ],
)
def test_labels_that_cannot_be_a_transcript(folder, lines, reason):
    assert reason in read(save(folder, "talk.txt", lines))[0]


def vtt(texts):
    cues = (f"{clock(a)} --> {clock(b)}\n{text}\n\n" for (a, b, _), text in zip(SEGMENTS, texts, strict=True))
    return "WEBVTT\n\n" + "".join(cues)


@pytest.mark.parametrize(
    ("audio", "name"),
    [("R.wav", "R.transcript.vtt"), ("R_1920x1080.wav", "R.transcript.vtt"), ("R.wav", "R.vtt")],
)
def test_zooms_speakers_are_not_speech(tmp_path, audio, name):
    write_clip(tmp_path / audio, 4)
    speakers = ["Dr. Ann Lee", "Bo (he/him)", "Dr. Ann Lee"]
    (tmp_path / name).write_text(vtt(f"{who}: {s[2]}" for who, s in zip(speakers, SEGMENTS, strict=True)))
    assert spans(tmp_path) == SEGMENTS
    assert [cue.speaker for cue in rows_of(tmp_path)[0].cut.supervisions] == speakers


def test_a_colon_in_speech_stays(folder):
    texts = ["Remember: be early", "and she said: no", "at 10:30 then"]
    (folder / "talk.vtt").write_text(vtt(texts))
    assert [text for _, _, text in spans(folder)] == texts


def test_a_nested_audio_object(folder):
    rows = [
        {"audio": {"path": "talk.wav", "start_ms": ms(a), "end_ms": ms(b)}, "text": t} for a, b, t in SEGMENTS
    ]
    assert spans(write_rows(folder / "m.jsonl", rows)) == SEGMENTS
    assert "names no file" in read(write_rows(folder / "m.jsonl", [{"audio": {"id": 1}, "text": "x"}]))[0]


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_lists_in_cells(folder, write):
    regions = [{"start": a, "end": b, "labels": ["Speech"]} for a, b, _ in SEGMENTS]
    texts = [text for _, _, text in SEGMENTS]
    row = {"audio": "talk.wav", "labels": regions, "transcription": texts}
    assert spans(write_rows(folder / "m.jsonl", [row])) == SEGMENTS
    assert spans(save(folder, "t.tsv", [row, ("talk.wav", write(regions), write(texts))])) == SEGMENTS
    cells = [write(texts), write(texts[:1]), "[noise]"]
    several, one, tag = read(
        save(folder, "t.tsv", [("audio", "text"), *(("talk.wav", cell) for cell in cells)])
    )
    assert "its text is JSON" in several and [one, tag] == [(4, texts[0]), (4, "[noise]")]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"answer": "hi"}, "hi"),
        ({"answer": "na"}, None),
        ({"answer": "other", "text": "hi"}, "hi"),
        ({"answer": "hi", "text": "hallo", "source_lang": "de", "target_lang": "en"}, "hi"),
    ],
)
def test_nemos_answer(folder, fields, text):
    assert read(write_rows(folder / "m.jsonl", [{"audio_filepath": "talk.wav"} | fields])) == [(4, text)]


def test_a_workbook(folder):
    book = openpyxl.Workbook()
    book.active.append(["Notes about the corpus"])
    sheet = book.create_sheet("Clips")
    for row in (
        ["My corpus"],
        [],
        ["File", "Start", "End", "Text"],
        ["talk.wav", 0, datetime.time(0, 0, 1, 250_000), "good\nmorning"],
        ["talk.wav", 1.25, datetime.timedelta(seconds=2.5), "how are you today"],
        ["talk.wav", "2,5", 4.0, 42],
    ):
        sheet.append(row)
    book.save(path := folder / "t.xlsx")
    assert spans(path) == SEGMENTS and rows_of(path)[0].where.endswith("row 4")
    book.create_sheet("More").append(["talk.wav", '"So", she said'])
    book.save(path)
    with pytest.raises(InputError, match=r"Clips, More.*--subset"):
        read(path)
    assert read({"path": path, "subset": "More"}) == [(4, '"So", she said')]
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="cannot be read"):
        read(path)


@pytest.mark.parametrize(("stored", "written"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_names_in_another_unicode_form(tmp_path, stored, written):
    write_clip(tmp_path / "Köln" / unicodedata.normalize(stored, "café.wav"), 1)
    name = unicodedata.normalize(written, "Köln/café")
    (tmp_path / "Köln" / unicodedata.normalize(written, "café.txt")).write_text("x")
    manifest = write_rows(tmp_path / "m.jsonl", [{"audio_filepath": f"{name}.wav", "text": "x"}])
    table = save(tmp_path, "t.tsv", [("path", "text"), (name, "x")])
    assert read(manifest) == read(table) == read(tmp_path / "Köln") == [(1, "x")]


@pytest.mark.parametrize("content", ["", " \r\n", "\ufeff\n", "0.5\t1.5\t\n"])
def test_a_blank_file_is_no_transcript(folder, content):
    (folder / "talk.txt").write_text(content, "utf-8")
    [row] = rows_of(folder)
    assert row.problem_kind == "missing_text" and "talk.txt" in row.problem
    (folder / "talk.vtt").write_text(vtt(text for _, _, text in SEGMENTS))
    assert spans(folder) == SEGMENTS


@pytest.mark.skipif("NEMO_LIKE_TEST_DATA" not in os.environ, reason="NEMO_LIKE_TEST_DATA is not set")
def test_the_shared_cases():
    cases = Path(os.environ["NEMO_LIKE_TEST_DATA"], "cases")
    tables = ("onset-offset.csv", "from-to.csv", "milliseconds.csv", "nested-audio.json", "json-in-cells.csv")
    for name in ("labels/audacity", "labels/zoom", *(f"tables/{name}" for name in tables)):
        found = [
            (round(start, 3), round(end, 3), text.split()[0]) for start, end, text in spans(cases / name)
        ]
        assert found == [(0, 3.275, "stuff"), (3.275, 5.955, "hello"), (5.955, 11.17, "number")]
    assert read(cases / "tables/cp1251.csv")[0][1] == "Мы хотим пять яблок и две груши."
    assert [row.problem_kind for row in rows_of(cases / "labels/untranscribed")].count("missing_text") == 7
