import json
import unicodedata
from collections import defaultdict

import av
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

import nemo_like
from nemo_like.data.screening import KINDS
from tests.data.corpora import EXPECTED, read, rows_of, write_clip, write_manifest
from tests.helpers import DEMO, RATE, read_jsonl, sound, write_rows, write_wav

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]


def kinds_by_row(report):
    kinds = defaultdict(set)
    for found in report["findings"]:
        assert found["severity"] == KINDS[found["kind"]] and found["message"]
        kinds[found["row"]].add(found["kind"])
    return dict(kinds)


def clean_rows(folder):
    for seed, word in enumerate(WORDS):
        write_clip(folder / f"{word}.wav", 1, seed)
    return [{"audio_filepath": f"{w}.wav", "text": w, "lang": "en", "speaker": w[0]} for w in WORDS]


def test_each_planted_fault_is_named_and_nothing_else(tmp_path, cli):
    rows = clean_rows(tmp_path)
    (tmp_path / "empty.wav").touch()
    (tmp_path / "page.wav").write_text("<html>Not found</html>")
    write_wav(tmp_path / "header.wav", np.zeros(0))
    write_wav(tmp_path / "silent.wav", np.full(RATE, 0.01))
    write_wav(tmp_path / "opposed.wav", np.stack([sound(1), -sound(1)], axis=1))
    write_wav(tmp_path / "nan.wav", np.append(sound(1), np.nan))
    write_wav(tmp_path / "loud.wav", (5 * sound(1)).clip(-1, 1))
    write_wav(tmp_path / "turned down.wav", (5 * sound(1)).clip(-1, 1) / 2)
    soundfile.write(tmp_path / "copy.flac", soundfile.read(tmp_path / "one.wav", dtype="int16")[0], RATE)
    write_clip(tmp_path / "long.wav", 41)
    planted = [
        ("missing_audio", {"audio_filepath": "gone.wav"}),
        ("empty_audio", {"audio_filepath": "empty.wav"}),
        ("empty_audio", {"audio_filepath": "header.wav"}),
        ("unreadable_audio", {"audio_filepath": "page.wav"}),
        ("unreadable_audio", {"audio_filepath": "nan.wav"}),
        ("silent_audio", {"audio_filepath": "silent.wav"}),
        (None, {"audio_filepath": "opposed.wav"}),
        ("past_end", {"duration": 3}),
        ("past_end", {"duration": 1.9}),
        ("past_end", {"offset": 2}),
        ("bad_row", {"duration": "soon"}),
        ("missing_text", {"text": None}),
        ("missing_text", {"text": " ", "audio_filepath": str(DEMO / "audio/test-00-john.opus")}),
        ("too_much_text", {"text": "one two three " * 4}),
        ("too_much_text", {"text": "今天天气很好" * 4, "lang": "zh"}),
        ("short_duration", {"duration": 0.5}),
        ("long_duration", {"duration": 1.3}),
        ("clipping", {"audio_filepath": "loud.wav"}),
        ("clipping", {"audio_filepath": "turned down.wav"}),
        ("empty_text", {"text": "", "audio_filepath": "silent.wav"}),
        ("untimed_text", {"audio_filepath": "long.wav"}),
        ("duplicate", rows[1]),
        ("duplicate", {"audio_filepath": "copy.flac"}),
        ("mixed_casing", {"text": "SEVEN"}),
        ("unicode_form", {"text": unicodedata.normalize("NFD", "café"), "lang": "fr"}),
        ("rare_character", {"text": "оne"}),
        ("rare_character", {"text": "one\u200b"}),
        (None, {"offset": 0, "duration": 0.5}),
        (None, rows[0] | {"target_lang": "de", "text": "Eins."}),
    ]
    expected = {}
    for kind, fields in planted:
        name = write_clip(tmp_path / f"{len(rows)}.wav", 1, seed=len(rows)).name
        rows.append({"audio_filepath": name, "text": "one", "lang": "en"} | fields)
        expected |= {len(rows): {kind}} if kind else {}
    manifest, good = write_rows(tmp_path / "m.jsonl", rows), tmp_path / "out" / "good.jsonl"
    code, out, _ = cli("check", manifest, "--json", "--output", good)
    report = json.loads(out)
    assert code == 1 and kinds_by_row(report) == expected | {1: {"no_style"}}
    assert [found["audio_filepath"] for found in report["findings"][:2]] == ["one.wav", "gone.wav"]
    again = nemo_like.check(good)
    assert again["num_errors"] == 0 and again["num_rows"] == report["num_good_rows"] == len(rows) - 14


def encode(path, codec, seconds):
    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".m4a" else {}) as file:
        stream = file.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound(seconds)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize("suffix", ["wav", "aiff", "rf64", "nist", "flac", "ogg", "mp3", "m4a", "webm"])
def test_a_file_that_was_cut_off_is_found_with_no_duration_to_go_by(tmp_path, suffix):
    whole, cut = tmp_path / f"whole.{suffix}", tmp_path / f"cut.{suffix}"
    if codec := {"m4a": "aac", "webm": "libopus"}.get(suffix):
        encode(whole, codec, 8)
    else:
        soundfile.write(whole, sound(8), RATE)
    cut.write_bytes(whole.read_bytes()[: whole.stat().st_size * 2 // 3])
    rows = [{"audio_filepath": path.name, "text": "x"} for path in (whole, cut)]
    [(row, kinds)] = kinds_by_row(nemo_like.check(write_rows(tmp_path / "m.jsonl", rows))).items()
    assert row == 2 and kinds == {"cut_off_audio"}


def test_a_lhotse_cut_that_runs_past_its_file(tmp_path):
    cut = rows_of(write_manifest(tmp_path))[1].cut.to_dict()
    write_clip(tmp_path / "b.wav", 0.5)
    assert kinds_by_row(nemo_like.check(write_rows(tmp_path / "cuts.jsonl", [cut]))) == {1: {"past_end"}}


def test_kaldi_segments_that_run_past_their_file(tmp_path):
    write_clip(tmp_path / "a.wav", 3)
    files = {"wav.scp": "r a.wav", "segments": "u r 0 3.1\nv r 1 3.5\nw r 2 3.9", "text": "u x\nv y\nw z"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert kinds_by_row(nemo_like.check(tmp_path)) == {2: {"long_duration"}, 3: {"past_end"}}


def test_what_a_clean_set_holds(tmp_path, cli):
    manifest = write_manifest(tmp_path)
    report = nemo_like.check(manifest)
    assert report["languages"] == {"de": {"num_rows": 3, "hours": pytest.approx(3 / 3600)}}
    assert list(report["speakers"]) == ["b", "a", "c"]
    assert report["durations"] == [{"from": 0, "to": 1, "num_rows": 2}, {"from": 1, "to": 2, "num_rows": 1}]
    assert report["padding"] == pytest.approx(100 / 3)
    code, out, _ = cli("check", manifest)
    assert code == 0 and "3 rows, 0:03 of audio: 0 errors" in out and "Expected padding: 33.3%" in out


def test_what_is_shared_with_another_set(tmp_path):
    rows = clean_rows(tmp_path)
    (tmp_path / "renamed.wav").write_bytes((tmp_path / "two.wav").read_bytes())
    write_clip(tmp_path / "new.wav", 1, seed=99)
    others = [
        {"audio_filepath": "one.wav", "text": "x"},
        {"audio_filepath": "renamed.wav", "text": "y"},
        {"audio_filepath": "new.wav", "text": "Three!", "speaker": "f"},
    ]
    report = nemo_like.check(
        write_rows(tmp_path / "a.jsonl", rows), against=write_rows(tmp_path / "b.jsonl", others)
    )
    shared = ["shared_audio", "shared_audio", "shared_sentence", "shared_speaker"]
    assert kinds_by_row(report) == {
        row: {kind, "no_style"} if row == 1 else {kind} for row, kind in enumerate(shared, start=1)
    }
    messages = [found["message"] for found in report["findings"] if found["kind"] != "no_style"]
    assert "b.jsonl row 2" in messages[1] and "2 rows" in messages[3]


def test_what_a_model_cannot_train_on(tmp_path, model):
    write_clip(tmp_path / "long.wav", 31)
    rows = clean_rows(tmp_path)[:1]
    rows += [
        {"audio_filepath": "two.wav", "text": "two", "lang": "tw"},
        {"audio_filepath": "long.wav", "text": "long", "lang": "en"},
        {"audio_filepath": "long.wav", "offset": 0, "duration": 9, "text": "word " * 20},
    ]
    report = nemo_like.check(write_rows(tmp_path / "m.jsonl", rows), model)
    errors = [found for found in report["findings"] if found["severity"] == "error"]
    assert [(found["row"], found["kind"]) for found in errors] == [
        (2, "unknown_language"),
        (3, "too_long"),
        (4, "too_long"),
    ]
    assert "align" in errors[1]["message"]
    (tmp_path / "long.srt").write_text("00:00:00,000 --> 00:00:09,000\na\n\n00:00:20,000 --> 00:00:31,000\nb")
    assert nemo_like.check(tmp_path / "long.wav", model)["num_errors"] == 0


def test_swapped_transcripts_rank_first(tmp_path, whisper_tiny):
    rows = [
        row | {"audio_filepath": str(DEMO / row["audio_filepath"])}
        for row in read_jsonl(DEMO / "test.jsonl")[:12:2]
    ]
    rows[1]["text"], rows[4]["text"] = rows[4]["text"], rows[1]["text"]
    report = nemo_like.check(write_rows(tmp_path / "m.jsonl", rows), whisper_tiny)
    assert {entry["row"] for entry in report["least_fitting"][:2]} == {2, 5}
    assert {found["row"] for found in report["findings"] if found["kind"] == "poor_fit"} == {2, 5}


def test_the_good_rows_of_audio_that_has_no_file(tmp_path):
    rows = [
        {"audio": (tmp_path / row["audio_filepath"]).read_bytes(), "text": row["text"]}
        for row in read_jsonl(write_manifest(tmp_path))
    ]
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([*rows, {"audio": b"", "text": "x"}]), tmp_path / "t.parquet"
    )
    assert kinds_by_row(nemo_like.check(tmp_path / "t.parquet", output=tmp_path / "good.jsonl"))[4] == {
        "empty_audio"
    }
    assert read(tmp_path / "good.jsonl") == EXPECTED


@pytest.mark.parametrize("name", ["clips.jsonl", "b.wav"])
def test_the_output_cannot_replace_an_input(tmp_path, cli, name):
    manifest = write_manifest(tmp_path)
    before = (tmp_path / name).read_bytes()
    code, _, said = cli("check", manifest, "--output", tmp_path / name)
    assert code == 2 and "also an input" in said and (tmp_path / name).read_bytes() == before


def test_reading_flags_and_text_that_a_terminal_would_obey(tmp_path, cli):
    write_clip(tmp_path / "a.wav", 1)
    (tmp_path / "t.csv").write_bytes("Файл;Текст;Кто\na.wav;да;\x1b[2J".encode("cp1251"))
    flags = ["--encoding", "cp1251", "--columns", "audio=Файл,text=Текст", "--columns", "speaker=Кто"]
    code, out, _ = cli("check", tmp_path / "t.csv", *flags, "--against", tmp_path / "t.csv")
    assert code == 0 and "shared_audio" in out and "\\x1b[2J" in out and "\x1b" not in out
