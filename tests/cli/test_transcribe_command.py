import contextlib
import io
import json
import os
import sys
import threading

import numpy as np
import pytest
import soundfile
from PIL import Image

from nemo_like.data.sources import read_media
from tests.audio.helpers import encode
from tests.helpers import RATE, sound, write_rows, write_wav
from tests.video_files import write_video


@pytest.fixture
def pipe(monkeypatch):
    """Makes standard input a real pipe, which cannot seek."""

    def fill(content):
        reader, writer = os.pipe()

        def write():
            with os.fdopen(writer, "wb") as file:
                file.write(content)

        threading.Thread(target=write, daemon=True).start()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(os.fdopen(reader, "rb")))

    return fill


@pytest.mark.parametrize("suffix", ["flac", "mp3", "m4a"])
def test_standard_input_and_streaming_give_the_files_text(cli, canary_run, tmp_path, pipe, suffix):
    path, command = (
        encode(tmp_path / f"a.{suffix}", sound(0.5, rate=48_000)),
        ["transcribe", canary_run[0], "--language=en"],
    )
    expected = (0, cli(*command, path)[1])
    assert expected[1].strip() and cli(*command, path, "--stream")[:2] == expected
    for flags in ([], ["--stream"]):
        pipe(path.read_bytes())
        assert cli(*command, "-", *flags)[:2] == expected
        pipe(b"")
        code, _, err = cli(*command, "-", *flags)
        assert code == 1 and "standard input" in err


def test_special_tokens_are_shown_on_request(cli, canary_run, tmp_path):
    command = ["transcribe", canary_run[0], write_wav(tmp_path / "a.wav", sound(0.5)), "--language=en"]
    text = cli(*command, "--keep-special-tokens")[1]
    assert "<|en|>" in text and text.endswith("can.<|endoftext|>\n")
    assert cli(*command, "--keep-special-tokens", "--stream")[1] == text


def test_bad_files_fail_alone_and_by_name_and_a_cut_off_one_gives_its_text(cli, tiny, tmp_path):
    (tmp_path / "cut.wav").write_bytes(write_wav(tmp_path / "good.wav", sound(2)).read_bytes()[:70_000])
    (tmp_path / "empty.mp3").touch()
    (tmp_path / "junk.m4a").write_bytes(b"junk" * 500)
    write_video(tmp_path / "mute.mkv", [0, 1])
    write_wav(tmp_path / "nan.wav", np.concatenate([sound(40), [np.nan]]))
    code, out, err = cli(
        "transcribe", tiny, tmp_path, "--format=jsonl", "--quiet", "--no-vad", "--batch-size=1"
    )
    cut, empty, good, junk, mute, nan = map(json.loads, out.splitlines())
    assert code == 1 and cut["pred_text"] and "cut off at 1.1 s" in cut["warning"] and "warning" not in good
    for result, reason in ((empty, "is empty"), (junk, "damaged"), (mute, "no audio track"), (nan, "NaN")):
        assert reason in result["error"] and result["audio_filepath"] in err
    assert "cut.wav: the file is cut off" in err and "real-time factor" not in err
    code, out, _ = cli("transcribe", tiny, tmp_path / "empty.mp3", tmp_path / "good.wav", "--stream")
    assert code == 1 and out.splitlines()[1].startswith(f"{tmp_path / 'good.wav'}\t")


def test_a_row_that_runs_past_a_cut_off_file_gives_the_text_that_it_has(cli, tiny, tmp_path):
    whole = write_wav(tmp_path / "a.wav", sound(6)).read_bytes()
    cuts = [row.cut.truncate(duration=5).to_dict() for row in read_media([tmp_path / "a.wav"])]
    (tmp_path / "a.wav").write_bytes(whole[: len(whole) // 4])
    times = [{"duration": 6}, {"offset": 0, "duration": 4}, {"offset": 3, "duration": 1}]
    manifest = write_rows(tmp_path / "m.jsonl", [{"audio_filepath": "a.wav", "text": "x"} | t for t in times])
    inputs = [tmp_path / "a.wav", write_rows(tmp_path / "cuts.jsonl", cuts), manifest]
    code, out, err = cli("transcribe", tiny, *inputs, "--format=jsonl", "--quiet")
    named, cut, *rows, beyond = map(json.loads, out.splitlines())
    assert [result["pred_text"] for result in (cut, *rows)] == [named["pred_text"]] * 3
    assert "cut off at 1.5 s" in cut["warning"] and all("ends at 1.50 s" in row["warning"] for row in rows)
    assert code == 1 and "ends at 1.50 s" in beyond["error"] and "row 1: it asks for audio up to 6 s" in err
    assert "row 1: it asks for audio up to 6 s" in cli("transcribe", tiny, manifest, "--stream")[2]


def test_inputs_of_one_name_get_a_subtitle_file_each(cli, canary_run, tmp_path):
    names = ["in/a/talk.wav", "in/b/talk.wav", "in/b/TALK.flac", "in/other.wav"]
    for seed, name in enumerate(names):
        write_wav(tmp_path / "x.wav", sound(0.5, seed))
        os.renames(tmp_path / "x.wav", tmp_path / name)
    command = ["transcribe", canary_run[0], "--language=en"]
    assert cli(*command, tmp_path / "in", "--format=srt", "--output", tmp_path / "out")[0] == 0
    found = {path.name: path.read_text().splitlines()[2] for path in (tmp_path / "out").iterdir()}
    assert found == {
        "a-talk.srt": "Yes, we can.",
        "b-TALK.srt": "Go on, then.",
        "b-talk-2.srt": "No.",
        "other.srt": "One half?",
    }
    cli(*command, tmp_path / names[0], "--output", tmp_path / "one.vtt")
    assert (tmp_path / "one.vtt").read_text().startswith("WEBVTT\n\n00:00:00.")
    assert cli(*command, tmp_path / names[0], "--timestamps=word")[1].splitlines()[2].endswith("] can.")
    for flags in (
        ["--format=srt"],
        ["--output", tmp_path / "all.srt"],
        ["--stream", "--beam=2"],
        ["--hotwords=gone.txt"],
    ):
        code, out, err = cli(*command, tmp_path / "in", *flags)
        assert (code, out, err.count("\n")) == (2, "", 1)


def test_a_videos_track_and_channel_can_be_chosen_and_its_frames_saved(cli, canary_run, tmp_path):
    tracks = [sound(0.5)[None], np.stack([sound(0.5, 1), sound(0.5, 2)])]
    command = [
        "transcribe",
        canary_run[0],
        write_video(tmp_path / "a.mkv", [0, 0.2, 0.4], tracks),
        "--language=en",
    ]
    assert [cli(*command, "--audio-track=1", "--channel", n)[1] for n in (0, 1)] == [
        "No.\n",
        "Go on, then.\n",
    ]
    assert "has 2 audio tracks" in cli(*command, "--audio-track=2")[2]
    code, out, err = cli(*command, write_wav(tmp_path / "b.wav", sound(0.5)), "--frames", tmp_path / "frames")
    [video], [sound_only] = (json.loads(line)["segments"] for line in out.splitlines())
    assert code == 0 and list(video) == ["start", "end", "text", "confidence", "language", "sheet"]
    assert video["sheet"] == str(tmp_path / "frames/a-0001.jpg") and Image.open(video["sheet"]).size == (
        64,
        48,
    )
    assert "sheet" not in sound_only and "b.wav: no frames were saved" in err


def test_text_comes_while_the_pipe_is_still_open(model, monkeypatch):
    content = io.BytesIO()
    soundfile.write(content, sound(75), RATE, format="WAV")
    # As a recorder writes it, with sizes that it cannot know.
    endless = bytearray(content.getvalue())
    endless[4:8] = endless[40:44] = b"\xff" * 4
    reader, writer = os.pipe()
    has_text, closed_early = threading.Event(), []

    def record():
        with contextlib.suppress(BrokenPipeError), os.fdopen(writer, "wb") as file:
            file.write(endless)
            closed_early.append(not has_text.wait(30))

    threading.Thread(target=record, daemon=True).start()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(os.fdopen(reader, "rb")))
    stream = model.stream("-", language="en", vad=False)
    assert next(stream) and not any(closed_early)
    has_text.set()
    assert "".join(stream)


def test_no_output_replaces_another_or_a_file_behind_an_input(cli, tiny, tmp_path):
    write_wav(tmp_path / "a.wav", sound(0.5))
    (tmp_path / "metadata.csv").write_text(table := "file_name,text\na.wav,Yes.\n")
    for flags, message in (
        (["--output", tmp_path / "metadata.csv"], "is also an input"),
        (["--stats", tmp_path / "metadata.csv"], "is also an input"),
        (["--stats", tmp_path.parent], "is a folder"),
        (["--output", tmp_path / "out.json", "--stats", tmp_path / "out.json"], "a file of its own"),
    ):
        code, _, err = cli("transcribe", tiny, tmp_path, *flags)
        assert code == 2 and message in err
    assert (tmp_path / "metadata.csv").read_text() == table


@pytest.mark.parametrize("flag", ["--prompt", "--hotwords"])
def test_steering_text_in_another_encoding_is_refused(cli, tiny, tmp_path, flag):
    code, _, err = cli("transcribe", tiny, write_wav(tmp_path / "a.wav", sound(0.5)), flag, "caf\udce9")
    assert code == 2 and "not valid UTF-8" in err


def test_a_cut_off_file_is_not_scored_against_its_whole_reference(cli, tiny, tmp_path):
    soundfile.write(whole := tmp_path / "whole.flac", sound(3), RATE)
    (tmp_path / "cut.flac").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    rows = [{"audio_filepath": name, "text": "Yes."} for name in ("whole.flac", "cut.flac")]
    code, out, err = cli("evaluate", tiny, write_rows(tmp_path / "m.jsonl", rows), "--json")
    assert (code, json.loads(out)["num_utterances"]) == (1, 1) and "row 2 is not scored" in err
