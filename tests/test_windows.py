"""What Windows forbids or lacks, made to fail here."""

import os
import shutil
import signal
import sys

import pytest
from safetensors.torch import load_file

import nemo_like
from nemo_like.data import index
from nemo_like.files import WriteError, write_lines
from tests.helpers import read_jsonl, same_weights
from tests.windows import files_as_on_windows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def windows(monkeypatch):
    for name in ("fork", "pread", "sched_getaffinity", "killpg", "setsid", "getpgrp"):
        monkeypatch.delattr(os, name)
    for name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGKILL", "sigwaitinfo", "pthread_sigmask"):
        monkeypatch.delattr(signal, name)
    for module in ("parallel", "formats.weights"):
        monkeypatch.setattr(f"nemo_like.{module}.sys", type("sys", (), {"platform": "win32"}))
    with files_as_on_windows() as refusals:
        yield
    assert not refusals


def test_the_stand_in_refuses_a_file_that_is_mapped_or_open(tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    with files_as_on_windows() as refusals:
        mapped = load_file(path)
        with pytest.raises(WriteError, match="being used"):
            write_lines(path, [])
        del mapped
        with path.open("rb"), pytest.raises(PermissionError):
            shutil.rmtree(path.parent)
        path.unlink()
    assert len(refusals) == 2


@pytest.mark.parametrize("recipe", ["plain", pytest.param("[adapt,lora]", marks=pytest.mark.slow)])
def test_a_run_is_extended_and_replaced_while_its_models_are_loaded(
    taught, manifest, tmp_path, monkeypatch, windows, recipe
):
    monkeypatch.setattr(index, "MAX_ROWS_IN_MEMORY", 4)
    run = tmp_path / "run"
    settings = [f"model.pretrained={taught}", f"data.train={manifest}", f"data.val={manifest}", f"out={run}"]
    settings += [f"recipe={recipe}", "trainer=cpu", "trainer.precision=32", "data.batch_duration=12"]
    settings += ["optim.lr=3e-3", "validation.metric=loss", "trainer.val_check_interval=1", "model.blend=0.5"]
    settings += ["checkpoint.keep_best=2", "checkpoint.average=true", "data.style=as_written"]
    nemo_like.train(settings, "trainer.max_steps=2")
    models = [run, *run.glob("adapter"), *run.glob("checkpoints/best/*"), run / "checkpoints/last.ckpt"]
    loaded = [nemo_like.load(path, device="cpu") for path in models]
    assert nemo_like.train(settings, "trainer.max_steps=4")["steps"] == 4
    assert nemo_like.train(settings, "trainer.max_steps=1", "seed=5", overwrite=True)["steps"] == 1
    assert not same_weights(loaded[-1], nemo_like.load(models[-1], device="cpu"))


def test_outputs_are_replaced_while_they_are_loaded(model, manifest, tmp_path, windows):
    loaded = []
    for _ in range(2):
        model.save(tmp_path / "saved")
        nemo_like.export(tmp_path / "saved", tmp_path / "exported", to="transformers", check=False)
        loaded += [nemo_like.load(tmp_path / name, device="cpu") for name in ("saved", "exported")]
        nemo_like.shard(manifest, tmp_path / "shar")
        nemo_like.transcribe(model, tmp_path / "0.wav", output=tmp_path / "out.jsonl")
    assert (
        all(same_weights(model, other) for other in loaded) and len(read_jsonl(tmp_path / "out.jsonl")) == 1
    )
