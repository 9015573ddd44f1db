import os
from pathlib import Path

import pytest
from hypothesis import settings

import nemo_like
from nemo_like.cli import main
from nemo_like.cli.allocator import keep_freed_memory
from tests.helpers import make_rows, make_whisper, write_rows

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
keep_freed_memory()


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
