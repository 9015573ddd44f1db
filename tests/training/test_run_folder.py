"""A run's folder, and the lock that keeps a second run out of it."""

import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
import torch

import nemo_like
from nemo_like import InputError
from nemo_like.training import run_folder
from nemo_like.training.run_folder import RunFolder, RunLock
from tests.helpers import (
    same_weights,
)


def test_a_run_without_its_checkpoints_is_not_started_again_over_its_model(train, tmp_path):
    report, best = train("trainer.max_steps=1"), nemo_like.load(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(InputError, match="no checkpoint left"):
        train("trainer.max_steps=9")
    assert train("trainer.max_steps=1") == report and same_weights(best, nemo_like.load(tmp_path / "run"))


HOLDER = """
import sys
from filelock import SoftFileLease

with SoftFileLease(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def holder(tmp_path):
    """Another process on this host, which holds the lock of `tmp_path`."""
    command = [sys.executable, "-c", HOLDER, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.fixture
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(run_folder, "_HEARTBEAT_SECONDS", 0.02)


@pytest.fixture(params=["local", "nfs"])
def mount(request, monkeypatch):
    """NFS cannot swap two names, which is how filelock replaces a dead holder's lock."""
    if request.param == "nfs":
        monkeypatch.setattr("filelock._soft._exclusive._recovery.exchange_names", lambda *_: False)


@pytest.mark.parametrize("is_reaped", [True, False], ids=["gone", "zombie"])
def test_a_holder_on_this_host_is_refused_and_replaced_with_no_wait(
    mount, holder, tmp_path, capsys, is_reaped
):
    with pytest.raises(InputError, match=rf"Another run is writing .*\(process {holder.pid} on "):
        RunLock(tmp_path).__enter__()
    holder.kill()
    os.waitid(os.P_PID, holder.pid, os.WEXITED | (0 if is_reaped else os.WNOWAIT))
    with RunLock(tmp_path) as lock:
        lock.require_held()
    assert "Waiting" not in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_a_lock_from_another_host_holds_only_while_it_beats(mount, quick_heartbeat, tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_NUM_MISSED_BEATS", 2_000)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "far")
        far = RunLock(tmp_path).__enter__()
    with pytest.raises(InputError, match=r"process \d+ on far\)"):
        RunLock(tmp_path).__enter__()
    near = RunLock(tmp_path)
    monkeypatch.setattr(run_folder, "_NUM_MISSED_BEATS", 3)
    monkeypatch.setattr(os, "utime", lambda *_, **__: None)  # As if its machine had gone to sleep.
    with near:
        with pytest.raises(InputError, match="taken over"):
            far.require_held()
        far.__exit__()
        near.require_held()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("age", [0, 3_600])
@pytest.mark.parametrize("content", ["", '{"token": "a1", "place": ["here", "", "/run"], "pid": 7}'])
def test_the_lock_of_a_killed_earlier_release_is_taken_over(quick_heartbeat, tmp_path, capsys, content, age):
    (tmp_path / ".lock").write_text(content)
    os.utime(tmp_path / ".lock", (time.time() - age,) * 2)
    RunFolder(tmp_path).require_ours(overwrite=False)
    with RunLock(tmp_path) as lock:
        lock.require_held()
    assert ("Waiting" in capsys.readouterr().err) == (age == 0)


def test_the_lock_of_a_running_earlier_release_holds(quick_heartbeat, tmp_path, monkeypatch):
    (path := tmp_path / ".lock").write_text('{"token": "a1"}')
    monkeypatch.setattr(run_folder.time, "sleep", lambda _: os.utime(path, (path.stat().st_mtime + 3,) * 2))
    with pytest.raises(InputError, match="Another run is writing"):
        RunLock(tmp_path).__enter__()
    assert path.read_text() == '{"token": "a1"}'


def test_a_run_that_has_lost_its_lock_stops_before_it_saves(quick_heartbeat, train, at_step, tmp_path):
    at_step(2, lambda *_: (tmp_path / "run/.lock").unlink())
    with pytest.raises(InputError, match="taken over"):
        train("checkpoint.every_n_steps=1")
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == 1


def test_a_holder_shows_life_again_after_its_mount_was_away(quick_heartbeat, tmp_path):
    with RunLock(tmp_path) as lock:
        content = (path := tmp_path / ".lock").read_bytes()
        path.unlink()
        while not lock._lease.compromise:
            time.sleep(0.01)
        path.write_bytes(content)
        os.utime(path, (0, 0))
        lock.require_held()
        assert path.stat().st_mtime > 0
