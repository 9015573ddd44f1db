import json
from pathlib import Path

import pytest
import torch

import nemo_like
from nemo_like import InputError
from nemo_like.formats import native
from tests.helpers import RATE, same_weights, sound


def test_a_saved_model_comes_back_whole(model, tmp_path):
    model.window, model.suppressed_tokens = "fit", [5, 6]
    model.save(tmp_path / "a" / "b")
    again = nemo_like.load(tmp_path / "a" / "b")
    assert same_weights(again, model)
    assert (again.window, again.suppressed_tokens, again.extras) == ("fit", [5, 6], model.extras)
    assert again.transcribe(sound(1), RATE) == model.transcribe(sound(1), RATE)


def test_saving_over_a_model_keeps_other_files_and_the_model_loaded_from_it(model, tmp_path):
    model.save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    loaded = nemo_like.load(tmp_path)
    loaded.network.decoder.embedding.data += 1
    loaded.save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert same_weights(nemo_like.load(tmp_path), loaded) and not same_weights(loaded, model)


def test_a_folder_with_something_else_is_never_written_to(model, tiny):
    before = {path: path.read_bytes() for path in tiny.iterdir()}
    with pytest.raises(InputError, match="also an input"):
        model.save(tiny)
    with pytest.raises(InputError, match="also an input"):
        nemo_like.export(model, tiny, to="transformers")
    assert {path: path.read_bytes() for path in tiny.iterdir()} == before


def test_a_failed_save_leaves_nothing(model, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(native, "write_json", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade nemo_like"),
        ({"prompt": {"name": "os.system"}}, "Choose from: whisper"),
        ({"suppressed_tokens": ["print(1)"]}, "invalid literal"),
    ],
)
def test_a_description_that_this_release_cannot_follow(model, tmp_path, change, message):
    model.save(tmp_path)
    path = tmp_path / "nemo_like.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        nemo_like.load(tmp_path)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    torch.save({"nemo_like": Touches(tmp_path / "ran")}, tmp_path / "a.ckpt")
    with pytest.raises(InputError, match=r"a\.ckpt"):
        nemo_like.load(tmp_path / "a.ckpt")
    assert not (tmp_path / "ran").exists()


def test_the_cached_mel_filters_may_be_missing_damaged_or_unwritable(tiny, model, tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path))
    assert all(same_weights(nemo_like.load(tiny), model) for _ in range(2))
    [cached] = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:999])
    assert same_weights(nemo_like.load(tiny), model)
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(cached / "under a file"))
    assert same_weights(nemo_like.load(tiny), model)
