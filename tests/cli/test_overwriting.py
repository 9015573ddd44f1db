"""The rule for what a command may replace, tried through the commands."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import nemo_like
from nemo_like.files import is_staging
from tests.helpers import ROOT, make_rows, read_jsonl, sound, write_rows, write_wav
from tests.video_files import write_video

TRAIN = ["recipe=plain", "trainer.max_steps=1", "trainer.precision=32", "model.decode_window=fit"]


def contents(*paths):
    files = (file for path in paths for file in [Path(path), *Path(path).rglob("*")])
    return {file: file.read_bytes() for file in files if file.is_file()}


@pytest.fixture
def work(tmp_path, tmp_path_factory, monkeypatch, tiny):
    """One of each kind of input, in the working folder."""
    # A full disk would put the other tests' cache out of use.
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny, "model")
    write_rows(Path("rows.jsonl"), make_rows(tmp_path, 3))
    for number, suffix in enumerate((".txt", ".srt")):
        clip = write_wav(Path(f"corpus/{number}.wav"), sound(1, 5 + number))
        clip.with_suffix(suffix).write_text("1\n00:00:00,000 --> 00:00:01,000\nmine\n" if number else "mine")
    for name in ("hotwords.txt", "terms.txt", "prompt.txt"):
        Path(name).write_text("yes")
    return tmp_path


STEERED = ["--hotwords", "hotwords.txt", "--prompt", "prompt.txt"]
# Each output of each command, and the files that it reads beside the model and the data.
OUTPUTS = {
    "transcribe --output": (["transcribe", "{model}", "{data}", *STEERED, "--output"], STEERED[1::2]),
    "transcribe --stats": (["transcribe", "{model}", "{data}", *STEERED, "--stats"], STEERED[1::2]),
    "transcribe --frames": (["transcribe", "{model}", "{data}", *STEERED, "--frames"], STEERED[1::2]),
    "subtitles": (["transcribe", "{model}", "{data}", "--format", "srt", "--output"], []),
    "evaluate": (
        ["evaluate", "{model}", "{data}", *STEERED, "--terms", "terms.txt", "--output"],
        [*STEERED[1::2], "terms.txt"],
    ),
    "align": (["align", "{model}", "{data}", *STEERED], STEERED[1::2]),
    "check": (
        ["check", "{data}", "--model", "{model}", "--against", "other.jsonl", "--output"],
        ["other.jsonl"],
    ),
    "shard": (["shard", "{data}"], []),
    "export": (["export", "{model}", "--to", "transformers", "--check", "{data}"], []),
    "export --to nemo": (["export", "{model}", "--to", "nemo", "--check", "{data}"], []),
    "train": (["train", "model.pretrained={model}", "data.train={data}", *TRAIN], []),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_no_output_of_any_command_changes_any_input_even_with_overwrite(name, work, cli):
    command, others = OUTPUTS[name]
    shutil.copy("rows.jsonl", "other.jsonl")
    shutil.copytree(ROOT / "tests/stored/3/plain_run", "run")
    shutil.copy(next((ROOT / "tests/stored/3").rglob("last.ckpt")), "own.ckpt")
    Path("table.csv").write_text("path,text\n0.wav,yes\n1.wav,no\n")
    nemo_like.shard("rows.jsonl", "shar")
    Path("link.jsonl").symlink_to("rows.jsonl")
    os.link("rows.jsonl", "hard.jsonl")
    before = contents(".")
    models = {
        "model": ["model", "model/model.safetensors", "model/config.json"],
        "run": ["run", "run/report.json", "run/model", "run/model/nemo_like.json"],
        "own.ckpt": ["own.ckpt"],
    }
    sources = {
        "rows.jsonl": ["rows.jsonl", "link.jsonl", "hard.jsonl", "corpus/../rows.jsonl", "0.wav", *others],
        "table.csv": ["table.csv", "1.wav"],
        "corpus": ["corpus", "corpus/0.wav", "corpus/0.txt", "corpus/1.srt"],
        "shar": ["shar", "shar/cuts.000000.jsonl.gz", "shar/recording.000000.tar"],
    }
    tries = [("model", data, target) for data, targets in sources.items() for target in targets]
    if name != "shard":
        tries += [(model, "rows.jsonl", target) for model, targets in models.items() for target in targets]
    for model, data, target in tries:
        arguments = [word.format(model=model, data=data) for word in command]
        code, _, _ = cli(*arguments, f"out={target}" if name == "train" else target, "--overwrite")
        assert code == 2 or Path(target).is_dir(), (model, data, target)
        after = contents(".")
        assert {path: after.get(path) for path in before} == before, (model, data, target)
        for path in after.keys() - before.keys():
            path.unlink()


@pytest.mark.parametrize("name", ["transcribe --output", "transcribe --stats", "evaluate", "check"])
def test_a_command_replaces_its_own_output_only_while_that_is_unchanged(name, work, cli):
    shutil.copy("rows.jsonl", "other.jsonl")
    command = [*(word.format(model="model", data="rows.jsonl") for word in OUTPUTS[name][0]), "out.jsonl"]
    assert [cli(*command)[0] for _ in range(2)] == [0, 0]
    Path("out.jsonl").write_text(edited := Path("out.jsonl").read_text() + "\n")
    code, _, messages = cli(*command)
    assert (code, Path("out.jsonl").read_text()) == (2, edited) and "--overwrite" in messages
    assert cli(*command, "--overwrite")[0] == 0 and Path("out.jsonl").read_text() != edited
    assert cli("align", "model", "corpus", "out.jsonl")[0] == 2  # It is another command's.


def test_subtitles_beside_a_corpus_are_replaced_only_if_they_are_ours(work, cli):
    command = ["transcribe", "model", "corpus", "--format", "srt", "--output", "corpus/"]
    code, _, messages = cli(*command)
    assert code == 2 and "corpus/1.srt belongs to the input corpus" in messages
    Path("corpus/1.srt").unlink()
    assert [cli(*command)[0] for _ in range(2)] == [0, 0]


def test_a_glob_that_makes_a_recording_the_output_is_refused(work, cli):
    before = contents(".")
    assert cli("transcribe", "model", "--overwrite", "--output", "0.wav", "1.wav", "2.wav")[0] == 2
    assert contents(".") == before


def test_a_picture_of_the_users_is_not_taken_for_a_sheet(work, cli):
    write_video(Path("talk.mkv"), [0, 0.5], [sound(1)[None]])
    Path("frames").mkdir()
    Path("frames/talk-0001.jpg").write_text("mine")
    assert cli("transcribe", "model", "talk.mkv", "--frames", "frames")[0] == 2
    assert Path("frames/talk-0001.jpg").read_text() == "mine"


@pytest.mark.parametrize("name", ["transcribe --output", "evaluate", "check"])
def test_a_rerun_in_which_every_row_fails_keeps_the_earlier_output(name, work, cli):
    shutil.copy("rows.jsonl", "other.jsonl")
    command = [*(word.format(model="model", data="rows.jsonl") for word in OUTPUTS[name][0]), "out.jsonl"]
    assert cli(*command)[0] == 0
    earlier = Path("out.jsonl").read_text()
    for clip in Path().glob("*.wav"):
        clip.unlink()
    assert cli(*command)[0] == 1
    assert Path("out.jsonl").read_text() == earlier


def test_a_folder_loses_our_outdated_files_and_keeps_all_others(work, cli):
    assert cli("shard", "rows.jsonl", "shar", "--shard-size", 1)[0] == 0
    assert cli("shard", "rows.jsonl", "shar", "--shard-size", 2)[0] == 0
    assert nemo_like.check("shar")["num_rows"] == 3
    Path("shar/notes.txt").write_text("mine")
    assert cli("shard", "rows.jsonl", "shar")[0] == 0
    assert sorted(path.name for path in Path("shar").iterdir()) == [
        "cuts.000000.jsonl.gz",
        "notes.txt",
        "recording.000000.tar",
    ]
    Path("shar/recording.000007.tar").write_text("of another set")
    code, _, messages = cli("shard", "rows.jsonl", "shar", "--overwrite")
    assert code == 2 and "shard of another set" in messages


def test_a_saved_model_follows_the_rule(work, model):
    model.save("saved")
    model.save("saved")
    shutil.copytree("saved", "copied")
    with pytest.raises(nemo_like.InputError, match="overwrite=True"):
        model.save("copied")
    model.save("copied", overwrite=True)
    with pytest.raises(nemo_like.InputError, match="also an input"):
        nemo_like.load("model").save("model", overwrite=True)


@pytest.mark.parametrize(
    "command", [["shard", "rows.jsonl"], ["export", "model", "--to=transformers", "--no-check"]]
)
@pytest.mark.parametrize("is_there", [True, False])
def test_what_a_killed_command_left_is_cleared_by_the_next(command, is_there, work, cli, monkeypatch):
    def die(path):
        if is_staging(path.parent):  # The output's files, and not the cache's.
            raise KeyboardInterrupt

    if is_there:
        Path("out").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("nemo_like.files._sync", die)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        assert cli(*command, "out")[0] == 130
    assert list(Path().rglob(".*"))
    assert cli(*command, "out")[0] == 0
    assert not list(Path().rglob(".*"))


@contextmanager
def full_disk(num_bytes):
    """No file can grow past this size."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("num_bytes", [100, 5_000])
@pytest.mark.parametrize("to", ["transformers", "ctranslate2", "nemo"])
def test_a_full_disk_is_told_with_the_exports_path(to, num_bytes, work, canary_run, cli):
    with full_disk(num_bytes):
        code, _, messages = cli("export", canary_run[0] if to == "nemo" else "model", "full", "--to", to)
    assert code == 2 and "full could not be written" in messages
    assert not list(Path().glob("*full*")) and not list(Path().rglob(".*"))


@pytest.mark.parametrize("name", ["transcribe --output", "check", "shard", "train"])
def test_a_full_disk_is_told_with_a_path(name, work, cli):
    shutil.copy("rows.jsonl", "other.jsonl")
    command = [word.format(model="model", data="rows.jsonl") for word in OUTPUTS[name][0]]
    with full_disk(100):
        code, _, messages = cli(*command, "out=full" if name == "train" else "full")
    assert code == 2 and "could not be written" in messages and "full" in messages


def test_a_full_disk_does_not_cost_the_scores(work, cli):
    with full_disk(100):
        code, printed, messages = cli("evaluate", "model", "rows.jsonl", "--json", "--output", "full.jsonl")
    assert code == 2 and "full.jsonl could not be written" in messages
    assert json.loads(printed)["num_utterances"] == 3


@pytest.fixture
def train(work, cli):
    return lambda *more: cli(
        "train", "model.pretrained=model", "data.train=rows.jsonl", *TRAIN, "out=run", *more
    )


def test_train_does_not_take_over_another_programs_folder(train):
    Path("run").mkdir()
    Path("run/run.json").write_text('{"experiment": 7}')
    Path("run/notes.txt").write_text("mine")
    before = contents("run")
    assert train()[0] == 2 and contents("run") == before
    assert train("--overwrite")[0] == 0 and Path("run/notes.txt").read_text() == "mine"


def test_train_does_not_write_in_another_programs_subfolders_even_with_overwrite(train):
    Path("run/adapter").mkdir(parents=True)
    Path("run/adapter/adapter_config.json").write_text("mine")
    assert train("--overwrite")[0] == 2 and Path("run/adapter/adapter_config.json").read_text() == "mine"


def test_a_failed_start_among_other_files_can_be_tried_again(train):
    Path("run").mkdir()
    Path("run/report.json").write_text("{}")
    added = ["--overwrite", "callbacks.a._target_=lightning.Callback"]
    assert [train(*added, "optim.betas=[2,2]")[0], train(*added)[0]] == [2, 0]


def test_train_does_not_take_over_a_model_whose_checkpoints_were_deleted(train):
    assert train()[0] == 0
    shutil.rmtree("run/checkpoints")
    Path("run/report.json").unlink()
    before = contents("run")
    assert [train()[0], train("seed=1")[0]] == [2, 2] and contents("run") == before


def test_overwrite_replaces_a_run_that_differs_and_continues_one_that_does_not(train):
    assert train("model.lora.rank=2", "validation.metric=loss", "optim.lr=1e-2")[0] == 0
    Path("run/model/notes.txt").write_text("mine")
    assert Path("run/adapter").exists() and train("seed=1")[0] == 2
    assert train("seed=1", "--overwrite")[0] == 0
    assert not Path("run/adapter").exists() and Path("run/model/notes.txt").read_text() == "mine"
    assert "has already finished" in train("seed=1", "--overwrite")[2]


def test_a_flag_that_is_given_twice_is_combined_or_refused(work, cli, train, capsys):
    with pytest.raises(SystemExit):
        cli("transcribe", "model", "0.wav", "--channel", 0, "--channel", 1)
    assert "--channel is given twice" in capsys.readouterr().err
    assert cli("transcribe", "model", "0.wav", "--channel", 0, "--channel", 0)[0] == 0
    assert "sets task twice" in cli("transcribe", "model", "0.wav", "--slot=task=asr", "--slot=task=ast")[2]
    assert "twice" in cli("check", "rows.jsonl", "--columns", "text=a", "--columns", "text=b")[2]
    Path("a.yaml").write_text("seed: 3\noptim: {lr: 0.1}")
    Path("b.yaml").write_text("optim: {lr: 0.002}")
    assert "'recipe=[plain,adapt]'" in train("recipe=adapt", "data.language=nowhere")[2]
    assert train("--config", "a.yaml", "--config", "b.yaml")[0] == 0
    settings = json.loads(Path("run/run.json").read_text())["settings"]
    assert (settings["seed"], settings["optim.lr"]) == (3, 0.002)


def test_a_prompt_that_names_a_file_is_that_files_text(work, cli):
    def prompted(prompt):
        command = ["transcribe", "model", "0.wav", "--keep-special-tokens", "--output", "out.jsonl"]
        return cli(*command, "--prompt", prompt)[0], read_jsonl(Path("out.jsonl"))

    assert prompted("prompt.txt") == prompted("yes") != prompted("no")
    assert prompted("missing.txt")[0] == 2
