"""Spreads work on many rows over the processor's cores."""

import itertools
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

ROWS_PER_CHUNK = 1_024
_MAX_PROCESSES = 16

_function: Callable[[Any], Any]


def _adopt(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent reports Ctrl-C, once.
    torch.set_num_threads(1)  # A fork has none of its parent's threads, and would wait for them.
    end_with_parent()


def _call(item: Any) -> Any:
    return _function(item)


def end_with_parent() -> None:
    """Has Linux kill this process when its parent dies, where it would otherwise wait for it forever."""
    if sys.platform == "linux":
        import ctypes

        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Only a few items are held at once. Processes are forked, so `function` need not pickle."""
    items = iter(items)
    head = list(itertools.islice(items, 3))
    # Elsewhere a fork is unsafe or impossible, and a fresh process would spend its time importing torch.
    count = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES) if sys.platform == "linux" else 1
    if count == 1 or len(head) < 3 or multiprocessing.current_process().daemon:
        yield from map(function, itertools.chain(head, items))
        return
    pending: deque[Future[Result]] = deque()
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _adopt, (function,)) as pool:
        for item in itertools.chain(head, items):
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def chunked(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    items = iter(items)
    return iter(lambda: list(itertools.islice(items, size)), [])
