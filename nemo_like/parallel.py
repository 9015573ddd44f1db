"""Every way of working in parallel: ordered maps over threads, processes or torch's cores, and prefetching.

Unlike `Executor.map`, those that give an iterator hold only a few items at once, so the input may be larger
than memory. torch is imported late, since reading data does not need it.
"""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MAX_THREADS, _MAX_PROCESSES = 8, 16
# Fewer items than this are done sooner than a pool of processes starts.
_MIN_ITEMS_TO_FORK = 3


def chunked(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    """Lists of `size` items, and a shorter last one."""
    items = iter(items)
    return iter(lambda: list(itertools.islice(items, size)), [])


def _map_in_pool(
    pool: Executor, function: Callable[[_Item], _Result], items: Iterable[_Item], depth: int
) -> Generator[_Result, None, None]:
    """Keeps `depth` items in the pool beyond the one that the caller has, and shuts the pool down after."""
    pending: deque[Future[_Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], *, chunk_size: int = 8
) -> Iterator[_Result]:
    """`map`, for work that waits on the disk or releases the GIL, as opening and decoding audio do."""
    count = min(_MAX_THREADS, os.cpu_count() or 1)
    chunks = (map(function, chunk) for chunk in chunked(items, chunk_size))
    for results in _map_in_pool(ThreadPoolExecutor(count), list, chunks, 2 * count):
        yield from results


def prefetch(items: Iterator[_Item], depth: int) -> Generator[_Item, None, None]:
    """The same items and errors, made in another thread up to `depth` items before they are taken."""
    context = copy_context()

    def take(_: None) -> list[_Item]:
        return context.run(list, itertools.islice(items, 1))

    taken = _map_in_pool(ThreadPoolExecutor(1, "prefetch"), take, itertools.repeat(None), depth)
    try:
        while next_item := next(taken):
            yield next_item.pop()
    finally:
        taken.close()


def read_ahead(read: Callable[[], _Item]) -> Generator[_Item, None, None]:
    """The results of `read` without end, each made in another thread while the one before is in use.

    It is for the network, where a read can stall. So unlike `prefetch`, neither closing it nor the end of the
    process waits for one, and an executor will not do.
    """
    wanted: SimpleQueue[bool] = SimpleQueue()
    made: SimpleQueue[_Item | Exception] = SimpleQueue()

    def serve() -> None:
        while wanted.get():
            try:
                made.put(read())
            except Exception as error:
                made.put(error)

    threading.Thread(target=serve, daemon=True).start()
    wanted.put(True)
    try:
        while not isinstance(item := made.get(), Exception):
            wanted.put(True)
            yield item
        raise item
    finally:
        wanted.put(False)


def map_in_processes(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map`, for work in Python itself. The processes are forked, so `function` need not pickle."""
    items = iter(items)
    head = list(itertools.islice(items, _MIN_ITEMS_TO_FORK))
    items = itertools.chain(head, items)
    # Elsewhere a fork is unsafe or impossible, and a fresh process would spend its time importing torch.
    count = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES) if sys.platform == "linux" else 1
    if count == 1 or len(head) < _MIN_ITEMS_TO_FORK or multiprocessing.current_process().daemon:
        yield from map(function, items)
    else:
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (function,))
        yield from _map_in_pool(pool, _call_in_worker, items, 2 * count)


_worker_function: Callable[[Any], Any]


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports Ctrl-C, once.
    if (torch := sys.modules.get("torch")) is not None:
        torch.set_num_threads(1)  # A fork has none of its parent's threads, and would wait for them.
    end_with_parent()


def _call_in_worker(item: Any) -> Any:
    return _worker_function(item)


def end_with_parent() -> None:
    """Has Linux kill this process when its parent dies, where it would otherwise wait for it forever."""
    if sys.platform == "linux":
        import ctypes

        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


# An item for each of torch's cores, which is faster than having them all share each operation


def num_cores() -> int:
    """torch's threads. Only OpenMP lets each thread have a count of its own."""
    import torch

    return torch.get_num_threads() if torch.backends.openmp.is_available() else 1


def _keep_to_one_core(everyone: threading.Barrier) -> None:
    import torch

    # A thread takes the process's count when it first asks, which would undo one that was set before.
    torch.get_num_threads()
    torch.set_num_threads(1)
    everyone.wait()


@cache
def _core_pool(size: int, process: int) -> ThreadPoolExecutor:
    """For each process, since a fork has none of the threads.

    They are all set up before it returns, so that no later fork or thread meets one half-way.
    """
    import torch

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
    import torch

    if min(size := num_cores(), len(items)) < 2:
        return [function(item) for item in items]
    has_gradients, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def call(item: _Item) -> _Result:
        with torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients):
            return function(item)

    futures: list[Future[_Result]] = []
    try:
        for item in items:
            try:
                futures.append(_core_pool(size, os.getpid()).submit(call, item))
            except RuntimeError as error:
                # Once the main thread has returned, pools take no more work from those that go on.
                if "shutdown" not in str(error):
                    raise
                break
        return [future.result() for future in futures] + [function(item) for item in items[len(futures) :]]
    finally:
        # A caller that ran out of memory tries again at once, so nothing may still be running.
        wait([future for future in futures if not future.cancel()])
