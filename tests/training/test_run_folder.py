"""A run's folder: its lock, and the record that tells one run from another."""

import shutil
import socket

import pytest

import nemo_like
from nemo_like import InputError
from nemo_like.training import run_folder
from tests.helpers import (
    read_jsonl,
    same_weights,
    sound,
    write_rows,
    write_wav,
)


def test_changed_data_is_refused_with_what_differs(train, manifest, tmp_path):
    train("trainer.max_steps=1")
    rows = read_jsonl(manifest)
    for changed, message in (
        (rows[1:], r"it had 20 usable rows \(0:10\) and has 19"),
        ([rows[0] | {"text": "maybe"}, *rows[1:]], r"\(its text, prompts or order changed\)"),
    ):
        with pytest.raises(InputError, match=f"data.train has other content.*{message}"):
            train(f"data.train={write_rows(tmp_path / 'other.jsonl', changed)}")
    train("trainer.max_steps=1", f"data.train={write_rows(tmp_path / 'other.jsonl', rows * 3)}", out="voices")
    voices = write_rows(
        tmp_path / "other.jsonl", [row | {"speaker": n // 3} for n, row in enumerate(rows * 3)]
    )
    with pytest.raises(InputError, match="its held-out rows"):
        train(f"data.train={voices}", out="voices")
    write_wav(tmp_path / "0.wav", sound(0.4) / 2)
    with pytest.raises(InputError, match=r"\(its audio changed\)"):
        train()


def test_a_run_without_its_checkpoints_is_not_started_again_over_its_model(train, tmp_path):
    report, best = train(), nemo_like.load(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(InputError, match="no checkpoint left"):
        train("trainer.max_steps=9")
    assert train() == report and same_weights(best, nemo_like.load(tmp_path / "run"))


def test_a_lock_from_another_host_holds_only_while_it_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_BEAT_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "far")
        far = run_folder.RunLock(tmp_path / "run")
    with far:
        with monkeypatch.context() as patch, pytest.raises(InputError, match=r"process .* on far"):
            patch.setattr(run_folder, "_NUM_MISSED_BEATS", 2_000)
            run_folder.RunLock(tmp_path / "run").__enter__()
        far._released.set()  # As if its machine had gone to sleep.
        far._beating.join()
        with run_folder.RunLock(tmp_path / "run"), pytest.raises(InputError, match="taken over"):
            far.require_held()
        with pytest.raises(InputError, match="taken over"):
            far.require_held()
    assert not any((tmp_path / "run").iterdir())
