"""Gives each core an item of its own, which is faster than having them all share each operation."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

import torch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def _num_cores() -> int:
    """torch's threads. Only OpenMP lets each thread have a count of its own."""
    return torch.get_num_threads() if torch.backends.openmp.is_available() else 1


def _keep_to_one_core(everyone: threading.Barrier) -> None:
    # A thread takes the process's count when it first asks, which would undo one that was set before.
    torch.get_num_threads()
    torch.set_num_threads(1)
    everyone.wait()


@cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """For each process, since a fork has none of the threads.

    They are all set up before it returns, so that no later fork or thread meets one half-way.
    """
    pool, everyone = ThreadPoolExecutor(size, "core"), threading.Barrier(size)
    starting: list[Future[None]] = []
    try:
        for _ in range(size):
            starting.append(pool.submit(_keep_to_one_core, everyone))
        wait(starting)
    finally:
        # If one could not be started, the others would wait for it for ever.
        everyone.abort()
        wait(starting)
        # One core has also become the count for threads yet to start.
        torch.set_num_threads(size)
    return pool


def on_cores(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """The results in order, or the first error. torch's gradient modes carry over, and autocast does not.

    Ctrl-C waits for the items that are running, so each should be brief.
    """
    if min(size := _num_cores(), len(items)) < 2:
        return [function(item) for item in items]
    has_gradients, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def call(item: _Item) -> _Result:
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients):
            return function(item)

    futures: list[Future[_Result]] = []
    try:
        for item in items:
            try:
                futures.append(_pool(size, os.getpid()).submit(call, item))
            except RuntimeError as error:
                # Once the main thread has returned, pools take no more work from those that go on.
                if "shutdown" not in str(error):
                    raise
                break
        return [future.result() for future in futures] + [function(item) for item in items[len(futures) :]]
    finally:
        # A caller that ran out of memory tries again at once, so nothing may still be running.
        wait([future for future in futures if not future.cancel()])


def in_rounds(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """For work that torch can share out: what is too little to keep every core busy is done that way."""
    count = len(items) - len(items) % _num_cores()
    return on_cores(function, items[:count]) + [function(item) for item in items[count:]]
