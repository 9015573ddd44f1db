"""`make check-slurm`: the SLURM example, and other ways to start a job, under a real SLURM with CPU ranks."""

import json
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import nemo_like
from tests.helpers import ROOT, make_rows, read_jsonl, read_metrics, same_weights, write_rows
from tests.slurm_cluster import running, wait_for
from tests.training.jobs import Job
from tests.training.runs import last

EXAMPLE = ["--nodes=1", "--ntasks-per-node=2", "--gres=none", "--cpus-per-task=1"]
EXAMPLE.append(ROOT / "examples/cluster/slurm.sh")
SLOW_START = """
import os, time, lightning

class SlowStart(lightning.Callback):
    def on_train_batch_end(self, *_):
        time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else 2)
"""


@pytest.fixture(scope="module")
def cluster():
    # The first process of a namespace gets only the signals that it handles.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    # Not pytest's folder, whose path may be too long for a socket.
    with tempfile.TemporaryDirectory() as folder, running(Path(folder)) as cluster:
        (cluster.folder / "slow_start.py").write_text(SLOW_START)
        cluster.environment["PATH"] = f"{Path(sys.executable).parent}:{cluster.environment['PATH']}"
        cluster.environment["PYTHONPATH"] = f"{ROOT}:{folder}"
        yield cluster


@pytest.fixture
def settings(tiny, manifest):
    return [
        *(f"model.pretrained={tiny}", f"data.train={manifest}", f"data.val={manifest}", "recipe=plain"),
        *("data.batch_duration=2", "optim.lr=1e-3", "trainer.accelerator=cpu", "trainer.precision=32"),
        *("trainer.max_steps=50", "trainer.val_check_interval=1000", "model.decode_window=fit"),
    ]


def start_example(cluster, settings, run):
    """Returns once it is training, slowly."""
    job = cluster.submit(*EXAMPLE, *settings, "callbacks.slow._target_=slow_start.SlowStart", f"out={run}")
    metrics = run / "metrics.csv"
    wait_for(lambda: job.is_over or (metrics.exists() and "train_loss" in metrics.read_text()))
    assert not job.is_over, job.log
    return job


def test_the_example_is_warned_requeues_and_ends_as_an_unbroken_run(cluster, settings, tmp_path):
    job = start_example(cluster, [*settings, "data.num_workers=1"], tmp_path / "run")
    # This leaves it under five minutes, so SLURM sends its own warning.
    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    wait_for(lambda: job.is_over or job["Restarts"] != "0")
    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert (job.wait(), job["Restarts"]) == ("COMPLETED", "1"), job.log
    print(job.log)
    assert job.log.count("with a checkpoint") == job.log.count("Continuing from step") == 1
    assert job.log.count("on 2 cpu ranks") == 2
    assert json.loads((tmp_path / "run/report.json").read_text())["steps"] == 50
    Job(2, [*settings, "trainer=ddp", f"out={tmp_path / 'unbroken'}"], tmp_path / "trace").finish()
    assert same_weights(last(tmp_path / "run"), last(tmp_path / "unbroken"))


def test_the_example_saves_and_stays_away_when_it_is_cancelled(cluster, settings, tmp_path):
    job = start_example(cluster, settings, tmp_path / "run")
    cluster.run("scancel", job.id)
    assert (job.wait(), job["Restarts"]) == ("CANCELLED", "0"), job.log
    assert "with a checkpoint" in job.log and (tmp_path / "run/checkpoints/last.ckpt").exists()


def test_a_signal_to_the_ranks_alone_also_requeues(cluster, settings, tmp_path):
    job = start_example(cluster, settings, tmp_path / "run")
    cluster.run("scancel", "--signal=USR1", job.id)
    wait_for(lambda: job.is_over or job["Restarts"] != "0")
    assert job["Restarts"] == "1" and "with a checkpoint" in job.log, job.log
    cluster.run("scancel", job.id)
    job.wait()


@pytest.mark.parametrize("tasks", ["--ntasks=1", "--ntasks-per-node=2", "--ntasks=4"])
def test_a_batch_script_without_srun_starts_its_own_ranks(cluster, settings, tmp_path, tasks):
    words = ["nemo-like", "train", *settings, "trainer=ddp", "trainer.devices=2", "trainer.max_steps=2"]
    job = cluster.submit(tasks, "--wrap", shlex.join([*words, f"out={tmp_path / 'run'}"]))
    assert job.wait() == "COMPLETED" and job.log.count("on 2 cpu ranks") == 1, job.log
    assert read_metrics(tmp_path / "run")[-1]["batches"] == "4"


def test_srun_inside_salloc_starts_the_ranks(cluster, settings, tmp_path):
    words = [
        "nemo-like",
        "train",
        *settings,
        "trainer=fsdp",
        "trainer.max_steps=2",
        f"out={tmp_path / 'run'}",
    ]
    assert cluster.run("salloc", "--ntasks=2", "srun", *words).stderr.count("on 2 cpu ranks") == 1
    assert read_metrics(tmp_path / "run")[-1]["batches"] == "4"


def test_only_what_srun_starts_on_every_task_is_a_rank(cluster, tmp_path):
    asking = tmp_path / "ask.py"
    asking.write_text("from nemo_like.launcher import srun_task\nprint('is_rank', srun_task() is not None)")
    ask = f"{sys.executable} {asking}"

    def in_terminal(command):
        return cluster.run("script", "-qec", command, "/dev/null").stdout

    assert "is_rank True" in in_terminal(f"srun --ntasks=2 --pty {ask}")
    assert "is_rank False" in in_terminal(f"srun --ntasks=2 --pty bash --norc -ic '{ask}; true'")
    # A job that a task submits inherits the variables of that task's step.
    log = tmp_path / "log"
    submit = f"[ $SLURM_PROCID != 0 ] || sbatch --ntasks=2 --output={log} --wrap='{ask}'"
    cluster.run("srun", "--ntasks=2", "sh", "-c", submit)
    assert wait_for(lambda: log.exists() and log.read_text().strip()) == "is_rank False"


def test_tasks_share_one_transcription_but_keep_their_own_apart(cluster, taught, tmp_path):
    manifests = [
        write_rows(tmp_path / f"{n}/rows.jsonl", make_rows(tmp_path / str(n), 6 + n)) for n in (0, 1)
    ]
    expected = [
        [row["pred_text"] for row in nemo_like.transcribe(taught, one, vad=False)] for one in manifests
    ]
    command = f"nemo-like transcribe {taught} --no-vad"

    def texts(path):
        return [row["pred_text"] for row in read_jsonl(path)]

    shared = cluster.run("srun", "-n2", *command.split(), manifests[0], "--output", tmp_path / "shared.jsonl")
    assert shared.stderr.count("Wrote 6 transcripts") == 1 and texts(tmp_path / "shared.jsonl") == expected[0]
    own = f"exec {command} {tmp_path}/$SLURM_PROCID/rows.jsonl --output {tmp_path}/own$SLURM_PROCID.jsonl"
    cluster.run("srun", "-n2", "sh", "-c", own)
    assert [texts(tmp_path / f"own{n}.jsonl") for n in (0, 1)] == expected
