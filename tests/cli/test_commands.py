import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from nemo_like.inference.outputs import format_lines
from tests.helpers import make_rows, read_jsonl, sound, write_rows, write_wav

COMMAND = [sys.executable, "-m", "nemo_like"]


@pytest.fixture
def faulty(tmp_path):
    rows = make_rows(tmp_path, 2)
    bad = [rows[0] | {"audio_filepath": "gone.wav", "pred_text": "stale"}, "{", rows[0] | {"lang": "xx"}]
    return write_rows(tmp_path / "m.jsonl", [rows[0] | {"topic": "é"}, *bad, rows[1] | {"error": "stale"}])


def test_one_file_prints_its_text_and_several_print_their_names(cli, tiny, tmp_path):
    paths = [write_wav(tmp_path / name, sound(1)) for name in ("a.wav", "more/b.wav")]
    code, text, _ = cli("transcribe", tiny, paths[0])
    assert code == 0 and text.count("\n") == 1
    expected = "".join(f"{path}\t{text}" for path in paths)
    assert cli("transcribe", tiny, paths[0], "--beam", 1, paths[1].parent)[1] == expected


def test_transcribe_reports_bad_rows_and_finishes_the_others(cli, tiny, faulty):
    code, out, err = cli("transcribe", tiny, faulty, "--format", "jsonl")
    results = [json.loads(line) for line in out.splitlines()]
    assert code == 1 and "3 of 5 inputs failed" in err
    assert [("pred_text" in r, "error" in r) for r in results] == [
        (True, False),
        *[(False, True)] * 3,
        (True, False),
    ]
    assert [name for name in results[0] if name != "looped"] == [
        "audio_filepath",
        "text",
        "lang",
        "topic",
        "pred_text",
        "language",
        "truncated",
    ]
    assert all(f"{faulty} row {number}:" in err for number in (2, 3, 4))


def test_evaluate_prints_one_object_and_writes_each_row(cli, tiny, faulty, tmp_path):
    (tmp_path / "terms.txt").write_text("yes\n")
    options = ["--output", tmp_path / "new/out.jsonl", "--terms", tmp_path / "terms.txt"]
    code, out, _ = cli("evaluate", tiny, faulty, "--json", *options)
    scores = json.loads(out)
    assert code == 1 and (scores["num_utterances"], scores["num_failed"]) == (2, 3)
    assert scores["wer_interval"][0] <= scores["wer"] <= scores["wer_interval"][1] and scores["rtfx"] > 0
    assert scores["terms"]["error_rate"] == 100 and len(read_jsonl(tmp_path / "new/out.jsonl")) == 5
    text = cli("evaluate", tiny, faulty, *options)[1]
    assert all(part in text for part in (f"{scores['wer']:.2f}%", "Normaliser: auto", "[-yes-]", "yes 1/1"))


def test_evaluate_with_nothing_to_score_gives_no_rate(cli, tiny, tmp_path):
    write_wav(tmp_path / "a.wav", sound(1))
    code, out, err = cli("evaluate", tiny, tmp_path, "--json")
    assert code == 1 and json.loads(out)["wer"] is None and "no transcript" in err
    assert "Nothing was scored" in cli("evaluate", tiny, tmp_path)[1]


def test_requests_that_cannot_be_carried_out_exit_2_in_one_line(cli, tiny, manifest, tmp_path):
    before = manifest.read_bytes(), (tmp_path / "0.wav").read_bytes()
    for arguments, message in (
        (["transcribe", tmp_path, manifest], "is not a model"),
        (["transcribe", tiny, tmp_path / "gone.jsonl"], "does not exist"),
        (["transcribe", tiny, manifest, "--language", "xx"], "Use one of: de en hi ja"),
        (["transcribe", tiny, manifest, "--device", "cuda:99"], "cannot be used"),
        (["transcribe", tiny, manifest, "--output", tmp_path / "0.wav"], "is also an input"),
        (["transcribe", tiny, manifest, "--output", manifest / "a.txt"], "cannot be written"),
        (["evaluate", tiny, manifest, "--output", manifest], "is also an input"),
        (["evaluate", tiny, manifest, "--terms", tmp_path / "gone.txt"], "does not exist"),
        (["export", tiny, tmp_path, "--to", "transformers"], "is not empty"),
        (["train", "out=x"], "model.pretrained and data.train must be set"),
    ):
        code, out, err = cli(*arguments)
        assert (code, out) == (2, "") and message in err and err.count("\n") == 1
    assert (manifest.read_bytes(), (tmp_path / "0.wav").read_bytes()) == before


def test_users_text_cannot_drive_the_terminal(cli, tiny, tmp_path):
    rows = make_rows(tmp_path, 1, texts=["a \x1b[2J \x9b [bold]b"])
    path = write_rows(tmp_path / "m.jsonl", [*rows, {"audio_filepath": "\x1b[2J.wav", "text": ""}])
    _, out, err = cli("evaluate", tiny, path, "--normalizer", "none")
    assert "[bold]b" in out and not set(out + err) & set("\x1b\x9b")
    result = {"pred_text": "a\n\x1b[2J\x9b"}
    assert format_lines([result], "txt") == ["a \\x1b[2J\\x9b"]
    assert json.loads(line := format_lines([result], "jsonl")[0]) == result and line.isascii()


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_help_loads_nothing_heavy_and_transcribing_no_lightning(tiny, manifest):
    loaded = modules_after("from nemo_like.cli import main; main(['train', '--help'])")
    assert "nemo_like.cli.train" in loaded and not loaded & {"torch", "numpy", "lhotse", "hydra", "rich"}
    loaded = modules_after(f"import nemo_like; nemo_like.evaluate({str(tiny)!r}, {str(manifest)!r})")
    assert "torch" in loaded and not loaded & {"lightning", "hydra", "transformers"}


@pytest.fixture
def train_command(tiny, manifest, tmp_path):
    return [
        *COMMAND,
        "train",
        f"model.pretrained={tiny}",
        f"data.train={manifest}",
        f"out={tmp_path / 'run'}",
    ]


def test_a_torchaudio_that_does_not_load_does_no_harm(train_command, tmp_path):
    (tmp_path / "broken/torchaudio").mkdir(parents=True)
    (tmp_path / "broken/torchaudio/__init__.py").write_text("raise OSError('libc10_cuda.so: not found')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "broken")}
    done = subprocess.run(
        [*train_command, "trainer.max_steps=2"], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    assert "Training 2/2  loss" in done.stderr and "s of audio/s" in done.stderr and "\x1b" not in done.stderr


def test_a_terminal_gets_a_bar(train_command):
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [*train_command, "trainer.max_steps=3"], stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # How Linux ends a terminal's output.
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "3/3", "loss", "s of audio/s", "left"))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_stopped_run_does_not_look_like_success(train_command, number, code):
    with subprocess.Popen(
        [*train_command, "trainer.max_steps=100000"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stderr if line.startswith("Training 1/"))
        process.send_signal(number)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == code
