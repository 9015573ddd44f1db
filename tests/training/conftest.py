import os

import pytest
from filelock import FileLock

import nemo_like
from nemo_like import SpeechModule
from tests.helpers import make_rows, make_whisper, sound, write_rows, write_wav
from tests.training.runs import OLD_TEXTS


@pytest.fixture
def train(tiny, manifest, tmp_path):
    def run(*overrides, out="run", model=(f"model.pretrained={tiny}", "model.decode_window=fit")):
        common = [f"data.train={manifest}", "data.batch_duration=4", "trainer=cpu", "trainer.precision=32"]
        return nemo_like.train(
            "recipe=plain",
            model,
            common,
            "trainer.max_steps=8",
            "optim.lr=1e-3",
            *overrides,
            out=tmp_path / out,
        )

    return run


@pytest.fixture
def at_step(monkeypatch):
    """Calls `action(module, batch)` once, before the batch of that step."""
    step = SpeechModule.training_step

    def arrange(number, action):
        def hooked(self, batch, index):
            if self.global_step + 1 == number:
                monkeypatch.setattr(SpeechModule, "training_step", step)
                action(self, batch)
            return step(self, batch, index)

        monkeypatch.setattr(SpeechModule, "training_step", hooked)

    return arrange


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
def general(tmp_path):
    """A bare folder of the old sounds."""
    for index in range(24):
        write_wav(tmp_path / "general" / f"{index:02}.wav", sound(0.413 + 0.005 * index, seed=index % 4))
    return tmp_path / "general"
