"""How a loader's worker processes start, and which signals they outlive.

A worker that is not forked is a fresh Python. Left to itself, it would run the user's script again, and still
not find the classes of a notebook or a plugin's file. Ours run no script, and get those classes by value.
"""

import gc
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from contextlib import ExitStack
from multiprocessing.context import BaseContext, SpawnContext, SpawnProcess
from types import ModuleType, NoneType
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import Dataset

from nemo_like.data.sources import Source
from nemo_like.errors import InputError, first_line

# Those on which a run saves and stops. SIGUSR1 is the usual choice for SLURM's warning.
STOP_SIGNALS = frozenset(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)
)


def for_workers(dataset: Dataset) -> tuple[Dataset, BaseContext]:
    """What to give a DataLoader as its `dataset` and its `multiprocessing_context`."""
    # A fork shares the rows' memory, and starts at once. So Linux does that, unless the program has chosen.
    method = multiprocessing.get_start_method(allow_none=True)
    if method == "fork" or (method is None and sys.platform == "linux"):
        return dataset, multiprocessing.get_context("fork")
    # Also in place of a fork server, which a signal to the whole job would end, and its workers with it.
    return _PickledDataset(dataset), _ScriptlessContext()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Workers get rows that are read already, and a source may hold a connection or a whole corpus.
        return (NoneType, ()) if isinstance(value, Source) else super().reducer_override(value)


class _PickledDataset(Dataset):
    """Stands for a dataset, and becomes a copy of it in each worker."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, file = dataset, io.BytesIO()
        try:
            _Pickler(file).dump(dataset)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"The loader's workers cannot be sent a class of your own ({first_line(error)}). Define it "
                "in a module that you import, and let its objects hold only what pickles. "
                "Or set data.num_workers=0."
            ) from error
        # torch shares a tensor's memory. Bytes would fill a pipe, and each worker would hold up the next.
        self._pickle = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._pickle,)


def _unpickle(content: Tensor) -> Dataset:
    return pickle.loads(content.numpy().data)


class _ScriptlessProcess(SpawnProcess):
    def start(self) -> None:
        with ExitStack() as stack:
            # multiprocessing looks here for the script that the new process is to run.
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = ModuleType("__main__")
            if hasattr(signal, "sigwaitinfo"):
                # The mask is inherited, so it also covers the worker's imports, and the threads they start.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            super().start()


class _ScriptlessContext(SpawnContext):
    Process = _ScriptlessProcess


def start_worker(_: int) -> None:
    """A DataLoader's `worker_init_fn`."""
    # A full collection writes to every object, which would copy all that a forked worker shares.
    gc.freeze()
    # A terminal or a scheduler signals every process, but the step before the save needs its batches.
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_end_when_parent_says, daemon=True).start()
    else:  # macOS and Windows do not say who sent a signal, and the parent ends a worker with SIGTERM.
        for number in STOP_SIGNALS - {signal.SIGTERM}:
            signal.signal(number, signal.SIG_IGN)


def _end_when_parent_says() -> None:
    while True:
        sent = signal.sigwaitinfo(STOP_SIGNALS)
        if sent.si_signo == signal.SIGTERM and sent.si_pid == os.getppid():
            os._exit(0)
