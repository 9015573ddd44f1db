import shlex

import numpy as np
import pytest
import soundfile

from nemo_like.data.loading import load_audio
from nemo_like.data.sources.kaldi import DecodedFile, decoded_file
from tests.data.corpora import (
    CLIPS,
    assert_keeps_the_contract,
    assert_reads_the_clips,
    read,
    rows_of,
    write_clip,
    write_clips,
)
from tests.helpers import RATE, sound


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
