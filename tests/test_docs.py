"""The commands and programs in the docs run, and their links lead somewhere."""

import base64
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import lhotse
import pytest
import soundfile
from PIL import Image

import nemo_like
from nemo_like.audio import piper
from nemo_like.training import script
from tests.export.stock_layouts import random_stock_whisper
from tests.helpers import DEMO, ROOT, make_rows, read_jsonl, sound, write_rows, write_wav
from tests.video_files import write_video

README, WALKTHROUGH = ROOT / "README.md", ROOT / "docs/walkthrough.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), flags=re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], path


def test_the_readme_and_the_walkthrough_with_the_real_model(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    rows = read_jsonl(DEMO / "train.jsonl")[::48]
    rows = [row | {"audio_filepath": str(DEMO / row["audio_filepath"])} for row in rows]
    write_rows(tmp_path / "train.jsonl", rows)
    # In this process, whose runs label only a part of the shipped speech, and so take half the time.
    recipe = subprocess.check_output(["make", "-nsf", ROOT / "Makefile", "-o", "install", "demo"], text=True)
    program, *arguments = shlex.split(recipe.replace("\\\n", " "))
    code, table, err = cli(*arguments)
    assert Path(program).name == "nemo-like" and code == 0, err
    before, after = re.search(r"Test +before +([\d.]+)%.*\n +after +([\d.]+)%", table).groups()
    assert float(after) < float(before) / 3 and "reference:" in table

    outputs = {}
    for program, name, *arguments in commands(README) + commands(WALKTHROUGH):
        if "out=runs/demo" in arguments:
            assert "already finished" in cli(name, *arguments)[2]
        elif program == "nemo-like" and name not in ("view", "serve"):
            code, out, err = cli(name, *arguments, *(["trainer.max_steps=2"] if name == "train" else []))
            assert code == 0, err
            outputs[name] = outputs.get(name, "") + out + err
    assert "140/80" in outputs["transcribe"] and " --> " in Path("talk.srt").read_text()
    assert f"{before}%" in outputs["evaluate"] and f"{after}%" in outputs["evaluate"]
    assert "faster_whisper" in outputs["export"]
    [program] = blocks(README, "python")
    assert "140/80" in subprocess.check_output([sys.executable, "-c", program], text=True)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The working folder, with a small file under each name that the pages use."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    rows = make_rows(tmp_path, 12)
    write_rows(tmp_path / "train.jsonl", rows)
    write_rows(tmp_path / "all.jsonl", rows)
    shutil.copytree(tmp_path, "recordings", ignore=lambda _, names: {n for n in names if n[-4:] != ".wav"})
    write_rows(tmp_path / "twi.jsonl", [row | {"lang": "tw"} for row in rows])
    for name, seconds in (("test", 0.41), ("general", 0.42), ("podcasts", 0.423)):
        rows = make_rows(tmp_path / name, 4, seconds=seconds)
        rows = [row | {"audio_filepath": f"{name}/{row['audio_filepath']}"} for row in rows]
        rows = [row | {"speaker": name} for row in rows]
        write_rows(tmp_path / f"{name}.jsonl", rows)
    Path("calls.csv").write_text("Datei;Satz\n0.wav;yes\n")
    Path("terms.txt").write_text("go on\n")
    # A few clips of it will do, in two voices, and in lists, since the small model takes few tokens.
    monkeypatch.setattr(script, "CARRIERS_FOLDER", tmp_path)
    monkeypatch.setattr(script, "_TERM_REPEATS", dict.fromkeys(script.PARTS, (4, 4, 4)))
    monkeypatch.setattr(piper, "_NUM_VOICES", 2)
    write_wav(tmp_path / "noise/hum.wav", sound(1, seed=9))
    spoken = read_jsonl(DEMO / "test.jsonl")[0]
    samples, rate = soundfile.read(DEMO / spoken["audio_filepath"])
    soundfile.write("talk.mp3", samples, rate)
    for name in ("a.wav", "b.wav", "call.wav", "lectures/one.wav"):
        write_wav(tmp_path / name, samples, rate)
    Path("lectures/one.txt").write_text(spoken["text"])
    write_video(tmp_path / "talk.mp4", [0, 0.5], [sound(1)[None]])
    return tmp_path


def manual_commands():
    """Those of the other pages. A viewer or a server would run for ever, and each has tests of its own."""
    for page in PAGES:
        for program, name, *arguments in commands(page) if page not in (README, WALKTHROUGH) else []:
            if program == "nemo-like" and name not in ("view", "serve"):
                yield pytest.param(name, arguments, id=f"{page.stem}-{name}")


def train_briefly(model, *settings):
    nemo_like.train(f"model.pretrained={model}", "trainer.max_steps=1", *settings, out="run")


@pytest.mark.parametrize(("name", "arguments"), list(manual_commands()))
def test_a_command_of_the_manual(name, arguments, cli, users_folder, tiny, taught, request):
    """Training starts from a tiny model, and takes two steps."""
    source = tiny if name == "export" else taught  # Other runtimes need a window of 30 s.
    if "canary.nemo" in " ".join(arguments) or "nemo" in arguments:
        source = request.getfixturevalue("canary_run")[0]
        nemo_like.export(source, "canary.nemo", to="nemo", check=False)
    if {"whisper.cpp", "openai"} & set(arguments):  # These take only the released vocabularies.
        random_stock_whisper("random.pt").save("run")
    elif "run/split/test.jsonl" in arguments:
        train_briefly(taught, "data.train=all.jsonl", "data.test_share=0.1")
        arguments = [argument.replace("OTHER_MODEL", str(taught)) for argument in arguments]
    elif "run/config.yaml" in arguments:  # It trains again on a teacher's labels, once they are mended.
        train_briefly(taught, "data.train=recordings", f"teacher.pretrained={taught}")
        shutil.copyfile("run/labels.jsonl", "run/labels.mended.jsonl")
    elif name != "train":
        shutil.copytree(source, "run")
        if name == "evaluate":
            arguments = [argument.replace("openai/whisper-tiny", str(taught)) for argument in arguments]
            for results in {"stock.jsonl", "tuned.jsonl"} & set(arguments):
                nemo_like.evaluate("run", "test.jsonl", output=results)
    elif "--cfg" not in arguments:
        arguments = [re.sub(r"openai/whisper-[\w-]+", str(taught), argument) for argument in arguments]
        arguments += ["trainer.max_steps=2"]
        if arguments[0] == "out=run":  # It continues a run.
            train_briefly(taught, "data.train=train.jsonl")
    if "trainer=ddp" in arguments:  # Lightning starts the other ranks with this process's own command.
        subprocess.run([sys.executable, "-m", "nemo_like", name, *arguments], check=True)
        assert Path("run/report.json").exists()
    else:
        code, _, err = cli(name, *arguments)
        assert code == 0, err


def test_the_programs_of_the_manual(users_folder, taught):
    image = Image.new("RGB", (8, 8))
    image.save("image.png")
    png = Path("image.png").read_bytes()
    cut = lhotse.Recording.from_file("a.wav").to_cut()
    cut.supervisions = [lhotse.SupervisionSegment("a", "a", 0, cut.duration, text="yes", language="en")]
    names = {"samples": sound(1, rate=44_100), "cuts": lhotse.CutSet([cut]), "image": image, "png_bytes": png}
    names["base64_text"] = base64.b64encode(png).decode()
    for page in ("python.md", "video.md"):
        for program in blocks(ROOT / "docs" / page, "python"):
            exec(program.replace("openai/whisper-tiny", str(taught)), names)
    assert Path("run/report.json").exists() and names["trainer"].current_epoch == 3
    assert len(names["batch"].cuts) == 1 and names["sheet"].width > image.width
