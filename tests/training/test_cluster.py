"""SLURM's variables, as its release 22.05 sets them. `make check-slurm` runs the real thing."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only

from nemo_like import InputError
from nemo_like.inference import bulk
from nemo_like.launcher import srun_task
from nemo_like.training.cluster import launch_options
from nemo_like.training.trainer import TrainerBuilder
from tests.helpers import ROOT
from tests.training.jobs import free_port

DDP = {"accelerator": "cpu", "strategy": "ddp", "devices": "auto"}
BATCH = {"JOB_ID": 7, "JOB_NAME": "job", "NNODES": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}


def step(layout, rank, local_rank, node_rank):
    """`layout` has the number of tasks on each node."""
    place = {"PROCID": rank, "LOCALID": local_rank, "NODEID": node_rank, "STEP_NODELIST": "gpu[08-09,12],a"}
    counts = {"NTASKS": sum(layout), "STEP_NUM_TASKS": sum(layout)}
    counts |= {"NNODES": len(layout), "STEP_NUM_NODES": len(layout)}
    per_node = f"{layout[0]}(x{len(layout)})" if len(set(layout)) == 1 else ",".join(map(str, layout))
    return BATCH | place | counts | {"STEP_TASKS_PER_NODE": per_node}


@pytest.fixture
def slurm(monkeypatch):
    # Making a Trainer sets this for the whole process.
    monkeypatch.setattr(rank_zero_only, "rank", 0)

    def set_variables(variables):
        monkeypatch.setenv("SLURMD_NODENAME", "gpu08")
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


def ranks_of(options):
    """The rank, their number, and whether they have been started already."""
    trainer = TrainerBuilder(options).build(callbacks=[])
    is_started = trainer.world_size > 1 and trainer.strategy.cluster_environment.creates_processes_externally
    return trainer.global_rank, trainer.world_size, is_started


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"NTASKS": 1},
        {"NTASKS": 4},
        {"NTASKS": 2, "NTASKS_PER_NODE": 2},
        {"NTASKS": 4, "NTASKS_PER_NODE": 4},
        {"NTASKS": 4, "JOB_NAME": "interactive", "STEP_NUM_TASKS": 1},  # The shell of salloc.
    ],
)
def test_without_srun_the_command_starts_its_own_ranks(slurm, job):
    slurm(BATCH | job)
    for strategy in ("ddp", "fsdp"):
        assert ranks_of(DDP | {"strategy": strategy, "devices": 4}) == (0, 4, False)
    assert ranks_of({"accelerator": "cpu", "devices": 1}) == (0, 1, False)


def test_several_nodes_need_a_launcher(slurm):
    with pytest.raises(InputError, match="2 nodes, but this command was started on only one"):
        TrainerBuilder(DDP | {"num_nodes": 2})
    slurm(BATCH | {"NNODES": 3, "NTASKS": 12})
    with pytest.raises(InputError, match=r"3 nodes.*srun.*trainer.num_nodes=1"):
        TrainerBuilder(DDP)
    assert ranks_of(DDP | {"num_nodes": 1, "devices": 2}) == (0, 2, False)
    assert ranks_of({"accelerator": "cpu"}) == (0, 1, False)


def test_a_command_that_salloc_leaves_on_the_login_node_is_warned(slurm, monkeypatch, caplog):
    slurm({"JOB_ID": 7, "NTASKS": 4, "NNODES": 1})
    monkeypatch.delenv("SLURMD_NODENAME")
    assert ranks_of(DDP | {"devices": 2}) == (0, 2, False) and "put srun before it" in caplog.text


@pytest.mark.parametrize("name", ["job", "bash", "interactive"])
@pytest.mark.parametrize(
    ("layout", "place"),
    [([4], (3, 3, 0)), ([2, 2], (2, 0, 1)), ([2, 2], (1, 0, 1)), ([2, 1], (2, 0, 1)), ([1, 1], (1, 0, 1))],
)
def test_the_tasks_of_srun_are_the_ranks_however_they_lie(slurm, name, layout, place):
    slurm(step(layout, *place) | {"JOB_NAME": name, "NTASKS_PER_NODE": 8})
    assert ranks_of(DDP) == (place[0], sum(layout), True)
    assert srun_task().address == ("gpu08" if len(layout) > 1 else "127.0.0.1")


def test_steps_side_by_side_meet_at_different_ports(slurm):
    ports = set()
    for job in range(7, 12):
        for number in range(5):
            slurm(step([2], 0, 0, 0) | {"JOB_ID": job, "STEP_ID": number})
            ports |= {srun_task().port, srun_task().port + 1}
    assert len(ports) == 50


@pytest.mark.parametrize(
    ("num_gpus", "layout", "devices", "local_rank", "is_warned"),
    [(2, [2, 2], 2, 1, False), (1, [2, 2], 1, 0, False), (2, [2, 1], [1], 0, False), (4, [2, 2], 2, 1, True)],
)
def test_each_task_gets_a_card(slurm, monkeypatch, caplog, num_gpus, layout, devices, local_rank, is_warned):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_gpus)
    for rank in (0, 1):
        slurm(step(layout, rank, rank, 0))
        options = launch_options({"strategy": "ddp", "devices": "auto"})
    assert (options["devices"], options["plugins"][0].local_rank()) == (devices, local_rank)
    assert caplog.text.count("--ntasks-per-node=4") == is_warned


@pytest.mark.parametrize(
    "setting", [{"devices": 4}, {"devices": [0, 1, 2]}, {"devices": "x"}, {"num_nodes": 2}]
)
def test_settings_that_would_wait_for_more_ranks_are_refused(slurm, setting):
    slurm(step([2], 0, 0, 0))
    with pytest.raises(InputError, match="srun started 2 ranks a node on 1 node"):
        TrainerBuilder(DDP | setting)


def test_torchrun_outranks_the_job_that_it_runs_in(slurm, monkeypatch):
    slurm(step([1, 1], 1, 0, 1))
    variables = {"TORCHELASTIC_RUN_ID": 0, "WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": 3}
    for name, value in (variables | {"RANK": 4, "LOCAL_RANK": 1, "GROUP_RANK": 1}).items():
        monkeypatch.setenv(name, str(value))
    assert ranks_of(DDP) == (4, 6, True)


def test_a_sweep_under_srun_is_refused(slurm, cli):
    slurm(step([2], 0, 0, 0))
    code, _, err = cli("train", "--multirun", "seed=1,2")
    assert code == 2 and "without torchrun or srun" in err


def test_a_task_that_nobody_comes_to_meet_transcribes_alone(slurm, monkeypatch, cli, tiny, manifest):
    slurm(step([2], 0, 0, 0) | {"TASK_PID": os.getpid()})
    monkeypatch.setenv("MASTER_PORT", str(free_port() - 1))
    monkeypatch.setattr(bulk, "_MEETING_TIMEOUT", timedelta(seconds=0.1))
    code, out, err = cli("transcribe", tiny, manifest.with_name("0.wav"), "--no-vad")
    assert code == 0 and out.strip() and "works alone" in err


# It waits first, as a real warning does, until the script has noted its process.
WARNED = "trap 'kill $!; exit {}' USR1; sleep 3; sleep 60 & kill -USR1 $PPID; wait"


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
@pytest.mark.parametrize(
    ("srun", "variables", "code", "requeued"),
    [
        *((f"exit {code}", {}, code, None) for code in (0, 2, 143)),
        ("exit 138", {}, 138, "7"),
        (WARNED.format(143), {}, 143, "7"),
        (WARNED.format(0), {}, 0, None),
        (f"kill -TERM $PPID; {WARNED.format(138)}", {}, 138, None),
        ("exit 138", {"SLURM_RESTART_COUNT": "100"}, 138, None),
        ("exit 138", {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}, 138, "7_3"),
    ],
)
def test_the_example_requeues_itself_only_after_the_warning(tmp_path, srun, variables, code, requeued):
    bodies = {"srun": f'echo "$@"; {srun}', "scontrol": 'echo "$@"', "sleep": 'exec /bin/sleep "$1"e-1'}
    for name, body in bodies.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"} | variables
    done = subprocess.run(
        [ROOT / "examples/cluster/slurm.sh", "out=run"], env=environment, capture_output=True, text=True
    )
    started, *rest = done.stdout.splitlines()
    assert started.endswith("nemo-like train trainer=ddp out=run")
    assert (done.returncode, rest) == (code, [f"requeue {requeued}"] if requeued else [])
