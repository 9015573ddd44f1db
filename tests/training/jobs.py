"""Runs `train` as real processes, as torchrun or srun starts them. A fork server saves their imports."""

import json
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import lightning
import torch

from nemo_like.cli import main
from nemo_like.data import loading
from nemo_like.data.cuts import custom_fields
from nemo_like.training.module import SpeechModule

PATIENCE_SECONDS = 240
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.training.jobs", "nemo_like.training.run", "torch._dynamo"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def _name(cut):
    return custom_fields(cut).get("clip")


def _rank(rank, arguments, environment, trace, stop):
    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    log = os.open(f"{trace}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    load, step = loading.load_audio, SpeechModule.training_step

    stops = [stop] if stop else []

    def note(**event):
        with trace.open("a") as file:
            file.write(json.dumps({"rank": rank, **event}) + "\n")

    def traced_load(cut):
        note(loaded=_name(cut))
        return load(cut)

    def traced_step(self, batch, index):
        note(seed=batch.seed, rows=[_name(cut) for cut in batch.cuts], step=self.global_step + 1)
        if stops and stop[:2] == (rank, self.global_step + 1):
            os.killpg(0, stops.pop()[2])  # The workers get it too, as from a terminal or a scheduler.
        return step(self, batch, index)

    loading.load_audio, SpeechModule.training_step = traced_load, traced_step
    sys.exit(main(["train", *map(str, arguments)]))


class SmallSecondCard(lightning.Callback):
    """The second rank runs out of memory on more than 8 s of audio."""

    def setup(self, trainer, module, stage):
        def limit(_, inputs):
            if trainer.global_rank == 1 and torch.is_grad_enabled() and inputs[0].numel() > 128_000:
                raise torch.OutOfMemoryError

        module.network.register_forward_pre_hook(limit)


class Job:
    """Rows must have a `clip` field. `stop` is a rank, a step, and the signal that it gets then."""

    def __init__(self, num_ranks, arguments, trace: Path, stop=None, *, slurm=False):
        self.trace, self.processes, port = trace, [], free_port()
        trace.touch()
        for rank in range(num_ranks):
            if slurm:  # One task on each node.
                own = {"SLURM_NTASKS": num_ranks, "SLURM_NNODES": num_ranks, "SLURM_NTASKS_PER_NODE": 1}
                own |= {"SLURM_STEP_NUM_TASKS": num_ranks, "SLURM_STEP_NUM_NODES": num_ranks}
                own |= {"SLURM_PROCID": rank, "SLURM_NODEID": rank, "SLURM_LOCALID": 0, "SLURM_JOB_ID": 7}
            else:
                own = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": num_ranks, "LOCAL_WORLD_SIZE": num_ranks}
                own |= {"GROUP_RANK": 0, "RANK": rank, "LOCAL_RANK": rank}
            own |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            own = {name: str(value) for name, value in own.items()}
            process = _CONTEXT.Process(
                target=_rank, args=(rank, arguments, dict(os.environ) | own, trace, stop)
            )
            process.start()
            self.processes.append(process)

    def kill(self, ranks=None):
        for rank, process in enumerate(self.processes):
            if ranks is None or rank in ranks:
                process.kill()

    def wait(self):
        """The exit codes."""
        try:
            wait_for(lambda: not any(process.is_alive() for process in self.processes))
        finally:
            self.kill()
        return [process.exitcode for process in self.processes]

    def finish(self):
        assert set(self.wait()) == {0}, self.log
        return self

    @property
    def log(self):
        return Path(f"{self.trace}.log").read_text()

    def events(self, kind):
        lines = self.trace.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if kind in event]
