import itertools
import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nemo_like.parallel import map_in_processes, map_in_threads, on_cores, prefetch, read_ahead


@pytest.mark.parametrize("mapped", [map_in_threads, map_in_processes])
def test_a_map_keeps_the_order_and_raises_the_error(mapped):
    assert list(mapped(lambda number: number * 2, range(50))) == list(range(0, 100, 2))
    with pytest.raises(ZeroDivisionError):
        list(mapped(lambda number: 1 / (number - 30), range(50)))


@pytest.mark.parametrize("mapped", [map_in_threads, map_in_processes])
def test_a_map_takes_only_some_of_an_endless_input(mapped):
    numbers = itertools.count()
    assert list(itertools.islice(mapped(abs, numbers), 5)) == [0, 1, 2, 3, 4] and next(numbers) < 200


def test_prefetch_runs_only_so_far_ahead_and_raises_an_error_in_its_place():
    made, is_ahead = [], threading.Event()

    def items():
        for item in range(9):
            made.append(item)
            if item == 3:
                is_ahead.set()
            yield item
        raise KeyError

    reader = prefetch(items(), 3)
    assert next(reader) == 0 and is_ahead.wait(60) and made == [0, 1, 2, 3]
    assert [next(reader) for _ in range(8)] == [*range(1, 9)]
    with pytest.raises(KeyError):
        next(reader)


def test_reading_ahead_passes_on_an_error_and_does_not_wait_for_a_stalled_read():
    values = iter([1, 2, 0])
    failing = read_ahead(lambda: 2 // next(values))
    assert [next(failing), next(failing)] == [2, 1]
    with pytest.raises(ZeroDivisionError):
        next(failing)

    arrived, finished = threading.Semaphore(1), []
    stalling = read_ahead(lambda: finished.append(arrived.acquire(timeout=60)))
    next(stalling)
    stalling.close()
    assert finished == [True]
    arrived.release()


def test_items_run_at_once_on_a_core_each_and_no_other_thread_loses_its_cores(three_cores):
    together = threading.Barrier(3, timeout=60)

    def meet(item):
        together.wait()
        return item, torch.get_num_threads()

    assert on_cores(meet, range(6)) == [(item, 1) for item in range(6)]
    with ThreadPoolExecutor() as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3


def test_a_thread_that_is_slow_to_start_takes_no_cores_from_later_ones(three_cores, monkeypatch):
    set_num_threads, delays = torch.set_num_threads, [0.5, 0, 0]

    def dawdle(count):
        set_num_threads(count)
        time.sleep(delays.pop() if count == 1 and delays else 0)

    monkeypatch.setattr(torch, "set_num_threads", dawdle)
    on_cores(time.sleep, [0.05] * 3)
    with ThreadPoolExecutor() as later:
        assert later.submit(torch.get_num_threads).result() == 3


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_gradient_mode_carries_over(three_cores, mode):
    def modes(_):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    with mode():
        assert on_cores(modes, "ab") == [modes("")] * 2


def test_nothing_is_still_running_when_an_error_comes_back(three_cores):
    started, ended, is_busy = [], [], threading.Event()

    def work(item):
        if not item:
            is_busy.wait(60)
            raise MemoryError
        started.append(item)
        is_busy.set()
        time.sleep(0.1)
        ended.append(item)

    with pytest.raises(MemoryError):
        on_cores(work, range(1_000))
    assert sorted(started) == sorted(ended) and 0 < len(ended) < 999


def test_it_can_be_nested_and_used_in_a_fork(three_cores):
    def nested():
        assert on_cores(lambda pair: on_cores(abs, pair), [(-1, 2)] * 4) == [[1, 2]] * 4

    nested()
    child = multiprocessing.get_context("fork").Process(target=nested, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_thread_that_outlives_the_main_one_still_gets_its_results():
    script = """
import threading, torch
from nemo_like.parallel import on_cores
torch.set_num_threads(2)
threading.Thread(target=lambda: (threading.main_thread().join(), print(on_cores(abs, [-1, -2])))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "[1, 2]\n"
