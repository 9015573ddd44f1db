"""What each format version stored must still open. Never rewrite tests/stored: add the next version to it."""

import json
import shutil

import pytest
import torch

import nemo_like
from nemo_like.training import module, objective
from tests.helpers import RATE, ROOT, assert_close, make_rows, sound, write_rows, write_wav

VERSIONS = sorted((ROOT / "tests" / "stored").iterdir())


def lay_out(folder):
    """What the stored commands name."""
    write_rows(folder / "train.jsonl", make_rows(folder, 8))
    clips = [write_wav(folder / f"replay{seed}.wav", sound(0.5, seed)) for seed in (7, 8, 9)]
    write_rows(folder / "replay.jsonl", [{"audio_filepath": clip.name, "lang": "en"} for clip in clips])
    shutil.copytree(ROOT / "tests/stored/3/base", folder / "base")


@pytest.fixture(autouse=True)
def beside_their_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out(tmp_path)


@torch.no_grad()
def some_logits(model):
    cross = model.network.encode(torch.from_numpy(sound(1))[None], torch.tensor([RATE]), model.window)
    tokens = model.prompt.encode(model.prompt.resolve({"source_lang": "en"})) + model.tokenizer.encode(
        "no", "en"
    )
    return model.network.decoder.logits(model.network.decoder(torch.tensor([tokens]), cross))[0, -1, :16]


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_stored_models_compute_what_they_did(version):
    for name, logits in json.loads((version / "expected.json").read_text())["logits"].items():
        assert_close(some_logits(nemo_like.load(version / name, device="cpu")), torch.tensor(logits), 1e-3)


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_stored_run_is_recognised_and_continues_from_its_checkpoint(version, tmp_path, capsys):
    run = shutil.copytree(version / "run", tmp_path / "run")
    command = json.loads((version / "expected.json").read_text())["command"]
    stored = json.loads((run / "report.json").read_text())
    assert nemo_like.train(command) == nemo_like.train(command, overwrite=True) == stored
    (run / "report.json").unlink()
    assert nemo_like.train(command)["history"] == stored["history"]
    assert "Continuing from step 2" in capsys.readouterr().err
    assert nemo_like.train(command, "trainer.max_steps=3")["history"][:-1] == stored["history"]
    assert nemo_like.train(command, "trainer.max_steps=4")["steps"] == 4
    encoders = (
        nemo_like.load(folder / "checkpoints/last.ckpt").network.encoder for folder in (run, version / "run")
    )
    assert next(encoders).settings == next(encoders).settings


def test_a_format_3_run_goes_on_as_it_began_and_as_its_release_would_have(tmp_path, monkeypatch):
    """Today's defaults would replay, restyle, join and blend.

    The logits are from that release. Dropout is off on both sides, since its masks are not the same.
    """
    monkeypatch.setattr(module, "dropout_set_to", lambda network, _: objective.dropout_set_to(network, 0.0))
    run = shutil.copytree(VERSIONS[0] / "plain_run", tmp_path / "run")
    expected = json.loads((VERSIONS[0] / "expected.json").read_text())["plain_run"]
    report = nemo_like.train(expected["command"], "trainer.max_steps=6")
    assert (report["replay_seconds"], report["is_restyled"], report["blend"]) == (None, False, None)
    logits = some_logits(nemo_like.load(run / "checkpoints/last.ckpt"))
    released = json.loads((VERSIONS[0] / "plain_run_without_dropout.json").read_text())
    assert_close(logits, torch.tensor(released), 1e-2)
    assert json.loads((run / "run.json").read_text())["format_version"] == 4
    assert nemo_like.train("out=run") == report


def test_a_format_that_no_release_wrote_is_refused(tmp_path):
    record = shutil.copytree(VERSIONS[0] / "plain_run", tmp_path / "run") / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    with pytest.raises(nemo_like.InputError, match="format 2, which no release wrote"):
        nemo_like.train("out=run")


def test_a_format_3_run_that_had_a_time_limit_continues(tmp_path):
    """That release stored a `max_time` that was given as a mapping among the settings that are fixed."""
    path = shutil.copytree(VERSIONS[0] / "plain_run", tmp_path / "run") / "run.json"
    record = json.loads(path.read_text())
    record["settings"]["trainer.max_time.hours"] = 4
    path.write_text(json.dumps(record))
    command = json.loads((VERSIONS[0] / "expected.json").read_text())["plain_run"]["command"]
    assert nemo_like.train(command, "trainer.max_time={hours:4}", "trainer.max_steps=5")["steps"] == 5
