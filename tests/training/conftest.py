import pytest

import nemo_like
from nemo_like import SpeechModule
from nemo_like.training.distill import teacher
from tests.helpers import sound, write_rows, write_wav


@pytest.fixture
def train(tiny, manifest, tmp_path):
    def run(*overrides, out="run", model=(f"model.pretrained={tiny}", "model.decode_window=fit"), **keywords):
        common = [f"data.train={manifest}", "data.batch_duration=4", "trainer=cpu", "trainer.precision=32"]
        return nemo_like.train(
            "recipe=plain",
            model,
            common,
            "trainer.max_steps=8",
            "optim.lr=1e-3",
            *overrides,
            out=tmp_path / out,
            **keywords,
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


@pytest.fixture
def general(tmp_path):
    """A bare folder of the old sounds."""
    for index in range(24):
        write_wav(tmp_path / "general" / f"{index:02}.wav", sound(0.413 + 0.005 * index, seed=index % 4))
    return tmp_path / "general"


@pytest.fixture
def adapt(train, taught, tmp_path, general):
    """Trains the small teacher on two new sounds, with only the protection that a test asks for."""
    rows = []
    for index in range(12):
        write_wav(tmp_path / f"new{index}.wav", sound(0.4 + 0.01 * index, seed=5 + index % 2))
        rows.append({"audio_filepath": f"new{index}.wav", "text": ["on", "sun"][index % 2], "lang": "en"})
    new = write_rows(tmp_path / "new.jsonl", rows)
    common = [f"data.train={new}", f"data.val={new}", "optim.lr=3e-3", "validation.normalizer=none"]
    common += ["data.replay=none", "data.style=as_written", "data.join_share=0"]
    return lambda *overrides, **keywords: train(
        *common, *overrides, model=[f"model.pretrained={taught}", "recipe=adapt"], **keywords
    )


@pytest.fixture
def default_run(train, taught, monkeypatch, tmp_path):
    """The default recipe. The small teacher writes nonsense for real speech, which will do as labels."""
    monkeypatch.setattr(teacher._Teacher, "_is_usable", lambda *_: True)
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))

    def run(*overrides, out="run", model=taught):
        common = {"model.pretrained": model, "data.train": tmp_path / "train.jsonl", "trainer.precision": 32}
        common["data.val"] = common["data.train"]
        length = ["trainer.max_steps=8", "data.batch_duration=4", "optim.lr=1e-3", "validation.metric=loss"]
        return nemo_like.train(common, length, *overrides, out=tmp_path / out)

    return run
