import shlex

import numpy as np
import pytest
import soundfile
from lhotse import Recording, RecordingSet, SupervisionSegment, SupervisionSet

from nemo_like import InputError
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import open_source
from nemo_like.data.sources.kaldi import DecodedFile, decoded_file
from tests.data.corpora import (
    CLIPS,
    EXPECTED,
    assert_keeps_the_contract,
    assert_reads_the_clips,
    read,
    rows_of,
    write_clip,
    write_clips,
)
from tests.helpers import RATE, sound

SRT = "1\n00:00:00,500 --> 00:00:01,000\nGrüß\ndich\n\n2\n00:00:01,250 --> 00:00:02,000\n42\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_text_beside_audio(tmp_path, encoding):
    write_clips(tmp_path / "set")
    for name, (_, _, text) in zip(("a.txt", "B.TXT", "c.wav.txt"), CLIPS, strict=True):
        (tmp_path / "set" / name).write_text(text, encoding)
    assert_reads_the_clips(tmp_path / "set", tmp_path)


def test_a_fingerprint_follows_the_text(tmp_path):
    write_clips(tmp_path)
    source = open_source(tmp_path, with_text=True)
    before = source.fingerprint()
    (tmp_path / "a.txt").write_text("new")
    assert source.fingerprint() != before


@pytest.mark.parametrize("name", ["talk.srt", "talk.SRT", "talk.de.srt"])
def test_subtitles_become_the_supervisions_of_one_cut(tmp_path, name):
    write_clip(tmp_path / "set" / "talk.wav", 3)
    (tmp_path / "set" / name).write_text(SRT, "cp1252")
    for data in (tmp_path / "set", tmp_path / "set" / "talk.wav", tmp_path / "set" / name):
        [row] = assert_keeps_the_contract(data, tmp_path)
        cues = [(cue.start, cue.end, cue.text) for cue in row.cut.supervisions]
        assert (row.cut.duration, cues) == (3, [(0.5, 1, "Grüß dich"), (1.25, 2, "42")])


def test_training_prefers_subtitles_to_plain_text_for_a_long_recording(tmp_path):
    write_clip(tmp_path / "talk.wav", 31)
    (tmp_path / "talk.srt").write_text(SRT, "utf-8")
    (tmp_path / "talk.txt").write_text("plain")
    assert (read(tmp_path), read(tmp_path, for_training=True)) == ([(31, "plain")], [(31, "Grüß dich 42")])


def test_subtitles_that_are_ambiguous_or_too_long(tmp_path):
    write_clip(tmp_path / "talk.wav", 0.5)
    for name in ("talk.de.srt", "talk.en.srt"):
        (tmp_path / name).write_text(SRT, "utf-8")
    assert "talk.de.srt and talk.en.srt could each be" in read(tmp_path)[0]
    assert "talk.de.srt asks for audio up to 2 s" in read({"path": tmp_path, "language": "de"})[0]


def test_librispeech(tmp_path, capsys):
    for split, speaker in (("dev-clean", "84"), ("train-clean-100", "19")):
        chapter = tmp_path / split / speaker / "7"
        write_clip(chapter / f"{speaker}-7-0000.flac", 1)
        (chapter / f"{speaker}-7.trans.txt").write_text(f"{speaker}-7-0000 GO ON\n")
    assert (
        read({"path": tmp_path, "split": "all"})
        == read(tmp_path, for_training=True) * 2
        == [(1, "GO ON")] * 2
    )
    assert "without 1 in dev-clean" in capsys.readouterr().err
    [row] = rows_of({"path": tmp_path, "split": "train-clean-100"})
    assert row.cut.supervisions[0].speaker == "19"


def write_kaldi(folder, files, encoding="utf-8", newline="\n"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (folder / name).write_bytes("".join(line + newline for line in lines).encode(encoding))
    return folder


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n\r\n"), ("cp1252", " \n")]
)
def test_kaldi_with_paths_pipes_and_archives(tmp_path, encoding, newline):
    *_, last = write_clips(tmp_path / "my audio")
    (tmp_path / "wav.ark").write_bytes(b"c " + last.read_bytes() + b"d more")
    files = {
        "wav.scp": ["a my audio\\a.wav", "b\tsox 'my audio/b.wav' -t wav -r 16000 - |", "c wav.ark:2"],
        "text": [f"{name} {text}" for name, _, text in CLIPS],
        "utt2spk": ["a ann", "b bob", "c ann"],
    }
    rows = assert_reads_the_clips(
        write_kaldi(tmp_path / "data" / "train", files, encoding, newline), tmp_path
    )
    assert [row.cut.supervisions[0].speaker for row in rows] == ["ann", "bob", "ann"]


def test_kaldi_segments_of_the_two_sides_of_a_call(tmp_path):
    sides = np.stack([sound(2, 1), sound(2, 2)], axis=1)
    soundfile.write(tmp_path / "call.sph", sides, RATE, format="NIST")
    files = {
        "wav.scp": [
            f"{side} /opt/sph2pipe -f wav -p -c {index + 1} call.sph |" for index, side in enumerate("AB")
        ],
        "segments": ["u A 0.5 1", "v B 1,250 -1"],
        "text": ["u one", "v two"],
    }
    first, second = assert_keeps_the_contract(write_kaldi(tmp_path / "data", files), tmp_path)
    np.testing.assert_allclose(load_audio(first.cut), sides[8_000:16_000, 0], atol=1e-4)
    np.testing.assert_allclose(load_audio(second.cut), sides[20_000:, 1], atol=1e-4)
    by_column = files | {"wav.scp": ["B call.sph"], "segments": ["v B 1.25 2 1"], "text": ["v two"]}
    [row] = rows_of(write_kaldi(tmp_path / "data", by_column))
    np.testing.assert_allclose(load_audio(row.cut), sides[20_000:, 1], atol=1e-4)
    files |= {"segments": ["u A 1 0.5", "v C 0 1", "w A 1"], "text": ["x lost"]}
    reasons = ["ends at 0.5 s", "no audio for the recording C", "not a segment", "does not list x"]
    for reason, problem in zip(reasons, read(write_kaldi(tmp_path / "data", files)), strict=True):
        assert reason in problem


@pytest.mark.parametrize(
    ("command", "is_read"),
    [
        ("flac -c -d -s a.flac ", True),
        ("/usr/bin/flac -cds a.flac", True),
        ("flac --decode --stdout --silent a.flac", True),
        ("sox -t flac a.flac -r 16000 -b 16 -c 1 -e signed-integer -t wav -", True),
        ("sph2pipe -f wav a.flac", True),
        ("ffmpeg -v 8 -i a.flac -f wav -acodec pcm_s16le -", True),
        ("flac -c -d --skip=100 a.flac", False),
        ("flac -c a.flac", False),
        ("sox a.flac -t wav - speed 0.9", False),
        ("sox -r 8000 a.flac -t wav -", False),
        ("sox a.flac b.flac -t wav -", False),
        ("sph2pipe -f wav -t 1:2 a.flac", False),
        ("flac -cd a.flac | sox - -t wav - vol 2", False),
        ("cat $HOME/a.flac", False),
        ("cat a.flac;ls", False),
    ],
)
def test_only_a_command_that_just_decodes_is_read_in_place(tmp_path, command, is_read):
    assert decoded_file(command, [tmp_path]) == (DecodedFile(str(tmp_path / "a.flac")) if is_read else None)


def test_any_other_pipe_runs_only_when_allowed_and_only_once(tmp_path):
    log, audio = (shlex.quote(str(path)) for path in (tmp_path / "ran", write_clip(tmp_path / "a.wav", 1)))
    files = {
        "wav.scp": [f"a echo >> {log} && cat {audio} |", "b echo oops >&2; false |"],
        "segments": ["u a 0 0.5", "v a 0.5 1", "w b 0 1"],
    }
    folder = write_kaldi(tmp_path / "data", files)
    assert all("--allow-commands" in problem for problem in read(folder))
    assert not (tmp_path / "ran").exists()
    *good, bad = read({"path": folder, "allow_commands": True})
    assert good == [(0.5, None)] * 2 and "exit code 1: oops" in bad
    assert (tmp_path / "ran").read_text() == "\n"


def test_lhotse_recordings_with_supervisions(tmp_path):
    recordings = RecordingSet.from_recordings(map(Recording.from_file, write_clips(tmp_path / "audio")))
    whole = [SupervisionSegment(name, name, 0, seconds, text=text) for name, seconds, text in CLIPS]
    others = [
        SupervisionSegment("x", "b", 0.5, 0.25, text="x"),
        SupervisionSegment("y", "b", 1, 9),
        SupervisionSegment("z", "gone", 0, 1),
    ]
    folder = tmp_path / "manifests"
    folder.mkdir()
    for split, supervisions in (("test", whole), ("train", others)):
        recordings.to_file(folder / f"set_recordings_{split}.jsonl.gz")
        SupervisionSet.from_segments(supervisions).to_file(folder / f"set_supervisions_{split}.jsonl.gz")
    assert_reads_the_clips(folder, tmp_path)
    assert (
        read(folder / "set_recordings_test.jsonl.gz")
        == read(folder / "set_supervisions_test.jsonl.gz")
        == EXPECTED
    )
    part, late, lost = rows_of(folder, for_training=True)
    assert (part.cut.start, part.cut.duration) == (0.5, 0.25)
    assert "ends at 1.50 s" in late.problem and "has no recording gone" in lost.problem
    (folder / "set_recordings_test.jsonl.gz").unlink()
    with pytest.raises(InputError, match="recordings are not beside it"):
        read(folder / "set_supervisions_test.jsonl.gz")


@pytest.mark.parametrize(("start", "end", "is_read"), [(30, 33, True), (30, 40, False), (32, 33, False)])
def test_the_last_caption_of_a_long_recording_may_outlast_it(tmp_path, start, end, is_read):
    write_clip(tmp_path / "talk.wav", 31)
    (tmp_path / "talk.srt").write_text(f"1\n00:00:{start},000 --> 00:00:{end},000\nBye\n")
    [row] = read(tmp_path)
    assert row == (31, "Bye") if is_read else "asks for audio up to" in row
