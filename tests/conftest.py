import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import nemo_like
from nemo_like import parallel
from nemo_like.cli import main
from nemo_like.cli.allocator import keep_freed_memory
from nemo_like.training.distill import replay
from tests.helpers import (
    OLD_TEXTS,
    PLAIN_TRAINING,
    SHIPPED,
    SMALL_CANARY,
    make_rows,
    make_whisper,
    read_jsonl,
    write_rows,
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
keep_freed_memory()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEMO_LIKE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def little_shipped_speech(tmp_path_factory):
    """Every run decodes the speech that ships with the package, so the tests' runs get a few of its clips."""
    folder = tmp_path_factory.mktemp("shipped")
    for name, step in (("train.jsonl", 40), ("scored.jsonl", 18)):
        rows = read_jsonl(SHIPPED / name)[::step]
        write_rows(folder / name, [r | {"audio_filepath": str(SHIPPED / r["audio_filepath"])} for r in rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "SHIPPED_FOLDER", folder)
        yield


@pytest.fixture(scope="session")
def test_data():
    if "NEMO_LIKE_TEST_DATA" not in os.environ:
        pytest.skip("needs recorded speech: set NEMO_LIKE_TEST_DATA (see docs/development.md)")
    return Path(os.environ["NEMO_LIKE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model."""
    folder = tmp_path_factory.mktemp("tiny")
    make_whisper(folder)
    return folder


@pytest.fixture
def model(tiny):
    return nemo_like.load(tiny, device="cpu")


@pytest.fixture(scope="session")
def whisper_tiny():
    return nemo_like.load("openai/whisper-tiny", device="cpu")


@pytest.fixture
def manifest(tmp_path):
    return write_rows(tmp_path / "train.jsonl", make_rows(tmp_path, 20))


@pytest.fixture
def cli(capsys, caplog):
    """Runs the command in this process. Returns the exit code, standard output, and all other messages."""

    def run(*arguments):
        capsys.readouterr()
        caplog.clear()
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return code, out, err + "\n".join(caplog.messages)

    return run


@pytest.fixture(scope="session")
def canary_run(tmp_path_factory):
    """A small Canary trained from scratch to transcribe and translate four sounds, and its manifest."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "canary"
    with FileLock(folder.with_suffix(".lock")):  # One of the processes trains it for all.
        if not (folder / "run/report.json").exists():
            train_canary(folder)
    return folder / "run", folder / "train.jsonl"


def train_canary(folder):
    english = make_rows(folder, 16, ["Yes, we can.", "No.", "Go on, then.", "One half?"])
    texts = ["Ja, wir können.", "Nein.", "Mach schon weiter.", "Eine Hälfte?"]
    german = [row | {"text": texts[index % 4], "target_lang": "de"} for index, row in enumerate(english)]
    manifest = write_rows(folder / "train.jsonl", english + german)
    settings = {"data.train": manifest, "data.val": manifest, "trainer.max_steps": 250, "optim.lr": 6e-3}
    nemo_like.train(
        SMALL_CANARY, PLAIN_TRAINING, settings, "trainer.val_check_interval=250", out=folder / "run"
    )


@pytest.fixture(scope="session")
def taught(tmp_path_factory):
    """A teacher, since a random model never ends a text: a Whisper of 6 s that knows four sounds."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "taught"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "run/report.json").exists():
            make_whisper(folder / "random", max_source_positions=300, init_std=0.05)
            rows = write_rows(folder / "old.jsonl", make_rows(folder, 16, OLD_TEXTS))
            settings = {"model.pretrained": folder / "random", "data.train": rows, "data.val": rows}
            steps = ["trainer.max_steps=160", "trainer.val_check_interval=160", "data.batch_duration=24"]
            plain = ["model.window=full", "model.spec_augment.freq_masks=0", "model.loss_on_prompt=true"]
            nemo_like.train(
                settings,
                steps,
                plain,
                "recipe=plain",
                "optim.lr=5e-3",
                "trainer.precision=32",
                out=folder / "run",
            )
    return folder / "run"


@pytest.fixture
def canary(canary_run):
    return nemo_like.load(canary_run[0], device="cpu")


@pytest.fixture
def three_cores():
    """Whatever the machine has, and though the tests are run with one thread."""
    if not torch.backends.openmp.is_available():
        pytest.skip("needs a torch with OpenMP")
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    parallel._core_pool.cache_clear()
    yield
    torch.set_num_threads(before)
