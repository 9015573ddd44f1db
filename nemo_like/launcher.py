"""What torchrun or SLURM has told this process, through the environment, of its place in a job."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

import psutil


class SrunTask(NamedTuple):
    """One of several processes that one call of srun started, and where they can meet."""

    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    num_nodes: int
    # None if the nodes have different numbers of them.
    tasks_per_node: int | None
    address: str
    port: int


def is_launched() -> bool:
    """Whether torchrun, or a program that sets the same variables, started this process as one of several."""
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.environ.get("WORLD_SIZE", "1") != "1"


def is_under_torchrun() -> bool:
    """It outranks SLURM, in whose jobs it is often run."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def srun_task() -> SrunTask | None:
    """None unless srun started this process and others like it.

    Only the step's variables tell. SLURM_NTASKS and SLURM_PROCID are also set in a batch script, which is
    one process whatever the job asked for.
    """
    variables = os.environ
    size = int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1 or is_under_torchrun() or _is_typed() or _is_batch_script():
        return None
    num_nodes = int(variables.get("SLURM_STEP_NUM_NODES", 1))
    # As in 4(x2),3.
    counts = {int(part.partition("(")[0]) for part in _step("TASKS_PER_NODE", size // num_nodes).split(",")}
    # As in gpu[03-04,07],cpu1.
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", _step("NODELIST", "127.0.0.1")).partition(",")[0]
    # Steps can share a node, so each has a pair of ports, below those that the system hands out.
    number = 61 * int(variables.get("SLURM_JOB_ID", 0)) + int(_step("ID", 0))
    return SrunTask(
        rank=int(variables["SLURM_PROCID"]),
        local_rank=int(variables["SLURM_LOCALID"]),
        node_rank=int(variables["SLURM_NODEID"]),
        world_size=size,
        num_nodes=num_nodes,
        tasks_per_node=counts.pop() if len(counts) == 1 else None,
        address=variables.get("MASTER_ADDR", "127.0.0.1" if num_nodes == 1 else first_node),
        port=int(variables.get("MASTER_PORT", 15_000 + 2 * (number % 7_000))),
    )


def _step(name: str, default: object) -> str:
    return os.environ.get(f"SLURM_STEP_{name}", str(default))


def _is_typed() -> bool:
    """Whether the shell of `srun --pty bash` started it, which the other tasks then know nothing of.

    A shell that is typed at gives each command a process group of its own.
    """
    return (
        "SLURM_PTY_PORT" in os.environ and bool(psutil.Process().terminal()) and os.getpgrp() != os.getsid(0)
    )


def _is_batch_script() -> bool:
    """A job that was submitted from a step inherits its variables. The title of SLURM's process is true."""
    with suppress(KeyError, psutil.Error):
        starter = psutil.Process(psutil.Process(int(os.environ["SLURM_TASK_PID"])).ppid())
        return ".batch]" in " ".join(starter.cmdline())
    return False
