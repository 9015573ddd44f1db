"""Checkpoints that survive damage, and the best models that a run keeps."""

import errno
import os

import pytest
import torch

import nemo_like
from nemo_like import InputError
from nemo_like.training import validation
from tests.helpers import (
    same_weights,
)
from tests.training.runs import assert_same_run, crash


def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, at_step, tmp_path, caplog, capsys):
    options = ["trainer.val_check_interval=2", "validation.metric=loss", "checkpoint.keep_best=1"]
    options.append("trainer.max_steps=6")
    train(options, out="unbroken")
    at_step(5, crash)
    with pytest.raises(ZeroDivisionError):
        train(options)
    path = tmp_path / "run/checkpoints/last.ckpt"
    flipped = bytearray(path.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    for content in (None, flipped[:1000], flipped):
        path.unlink() if content is None else path.write_bytes(content)
        caplog.clear()
        at_step(3, crash)
        with pytest.raises(ZeroDivisionError):
            train(options)
        assert "Continuing from step 2" in capsys.readouterr().err
        assert ("last.ckpt is damaged" in caplog.text) == (content is not None)
    # The best model is again the one that this checkpoint knows of.
    assert same_weights(
        *(nemo_like.load(tmp_path / "run" / name) for name in ("model", "checkpoints/previous.ckpt"))
    )
    train(options)
    assert_same_run(tmp_path)


def test_with_no_whole_checkpoint_nothing_is_overwritten(train, tmp_path):
    train("trainer.max_steps=1")
    (tmp_path / "run/checkpoints/last.ckpt").write_bytes(b"torn")
    with pytest.raises(InputError, match="no whole checkpoint"):
        train("trainer.max_steps=9")
    assert (tmp_path / "run/report.json").exists()


def test_a_full_disk_on_a_mount_without_links_leaves_the_last_checkpoint(
    train, at_step, tmp_path, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def fill_up(content, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    train("checkpoint.every_n_steps=2", out="unbroken")
    monkeypatch.setattr(os, "link", refuse), monkeypatch.setattr(os, "symlink", refuse)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"No space left.*Free some space"):
        at_step(5, lambda *_: patch.setattr(torch, "save", fill_up))
        train("checkpoint.every_n_steps=2")
    files = sorted((tmp_path / "run/checkpoints").iterdir())
    assert {path.name: torch.load(path)["global_step"] for path in files} == {
        "last.ckpt": 4,
        "previous.ckpt": 2,
    }
    train("checkpoint.every_n_steps=2")
    assert_same_run(tmp_path)


def test_early_stopping_the_best_few_and_their_average(train, at_step, tmp_path, monkeypatch, capsys):
    finish, rates = validation.Validator.finish, iter([90, 50, 20, 40, 30, 60, 10, 9, 8, 7])

    def scripted(*arguments, **options):
        result = finish(*arguments, **options)
        return validation.Validation(result.scores | {"wer": next(rates)}, result.utterances)

    monkeypatch.setattr(validation.Validator, "finish", scripted)
    options = ["trainer.val_check_interval=1", "validation.patience=3", "checkpoint.keep_best=2"]
    report = train(options, "checkpoint.average=true")
    assert (report["steps"], report["best_step"], report["stopped_by"]) == (5, 2, "patience")
    kept = sorted((tmp_path / "run/checkpoints/best").iterdir())
    assert [path.name for path in kept] == ["step-2", "step-4"] and report["validation"]["average"][
        "steps"
    ] == [2, 4]
    first, second, mean = (
        nemo_like.load(path).network.state_dict() for path in (*kept, tmp_path / "run/average")
    )
    torch.testing.assert_close(mean, {name: (first[name] + second[name]) / 2 for name in mean})
    assert "average of 2" in capsys.readouterr().out
    (tmp_path / "run/report.json").unlink()
    assert train(options)["steps"] == 5
    at_step(6, crash)
    with pytest.raises(ZeroDivisionError):
        train(options, "trainer.max_steps=9")
    assert train(options, "trainer.max_steps=9")["best_step"] == 9
