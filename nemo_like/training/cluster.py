"""Fits a run's devices and nodes to the processes that torchrun or SLURM has started.

Lightning's own SLURM plugin takes any job with --ntasks for one whose ranks srun started, and any job named
`bash` or `interactive` for one whose ranks it did not. It also refuses --ntasks without --ntasks-per-node.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

from nemo_like.errors import InputError
from nemo_like.launcher import SrunTask, is_under_torchrun, srun_task
from nemo_like.logging import counted, warn


class SrunEnvironment(LightningEnvironment):
    """Tells Lightning that the ranks are srun's tasks, and which of them this is."""

    def __init__(self, task: SrunTask) -> None:
        super().__init__()
        self._task = task

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return self._task.address

    @property
    def main_port(self) -> int:
        return self._task.port

    def set_global_rank(self, rank: int) -> None:
        super().set_global_rank(self._task.rank)  # Lightning would count node by node, and srun need not.

    def local_rank(self) -> int:
        return self._task.local_rank

    def node_rank(self) -> int:
        return self._task.node_rank


def launch_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer's `devices`, `num_nodes` and `plugins`, where the launcher decides them."""
    if is_under_torchrun():
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return _shape(options, int(os.environ["WORLD_SIZE"]) // per_node, per_node, "torchrun")
    if (task := srun_task()) is not None:
        return _srun_options(options, task)
    # With NODE_RANK, the user starts a process on each node, as Lightning allows.
    if "NODE_RANK" not in os.environ:
        _require_one_node(options)
    # In a job, but not one of srun's ranks: it starts its own, as on any machine.
    return {"plugins": [LightningEnvironment()]} if "SLURM_NTASKS" in os.environ else {}


def _shape(options: Mapping[str, Any], num_nodes: int, per_node: int, launcher: str) -> dict[str, Any]:
    """Refuses settings that give other ranks than were started, since these would wait for them."""
    devices = options.get("devices", 1)
    devices = per_node if devices in (1, -1, "auto") else devices
    listed = str(devices).strip("[],").split(",")
    count = len(listed) if isinstance(devices, list) or "," in str(devices) else devices
    for name, value, started in (
        ("devices", count, per_node),
        ("num_nodes", options.get("num_nodes", num_nodes), num_nodes),
    ):
        if str(value) != str(started):
            raise InputError(
                f"trainer.{name} is {options[name]}, but {launcher} started {counted(per_node, 'rank')} a "
                f"node on {counted(num_nodes, 'node')}. Leave it out, or start a rank for each device."
            )
    return {"devices": devices, "num_nodes": num_nodes}


def _srun_options(options: Mapping[str, Any], task: SrunTask) -> dict[str, Any]:
    num_gpus = 0 if options.get("accelerator") == "cpu" else torch.cuda.device_count()
    if task.tasks_per_node is None or (num_gpus == 1 and task.tasks_per_node > 1):
        # Lightning wants nodes that are alike, and tasks that see all their node's cards, which they do not
        # with --gpus-per-task. So it is told that each task is a node.
        alone = task._replace(local_rank=0, node_rank=task.rank)
        devices = [task.local_rank] if num_gpus > 1 else 1
        return {"devices": devices, "num_nodes": task.world_size, "plugins": [SrunEnvironment(alone)]}
    if num_gpus > task.tasks_per_node and options.get("devices") == "auto" and task.rank == 0:
        warn(
            f"srun started {counted(task.tasks_per_node, 'task')} on each node, so its other GPUs are idle. "
            f"To use them, give it --ntasks-per-node={num_gpus}."
        )
    return _shape(options, task.num_nodes, task.tasks_per_node, "srun") | {"plugins": [SrunEnvironment(task)]}


def _require_one_node(options: Mapping[str, Any]) -> None:
    """One process can start ranks only on its own node."""
    wants_all = options.get("strategy") in ("ddp", "fsdp")
    num_nodes = options.get("num_nodes", int(os.environ.get("SLURM_NNODES", 1)) if wants_all else 1)
    if num_nodes > 1:
        raise InputError(
            f"The job has {num_nodes} nodes, but this command was started on only one. Start it with srun or "
            "torchrun, as a task for each device. To use this node alone, set trainer.num_nodes=1."
        )
    if "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" not in os.environ:
        warn("salloc runs this on the machine where it was called. For the job's nodes, put srun before it.")
