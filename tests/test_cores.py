import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nemo_like.cores import in_rounds, on_cores

pytestmark = pytest.mark.usefixtures("three_cores")


def test_items_run_at_once_on_a_core_each_and_no_other_thread_loses_its_cores():
    together = threading.Barrier(3, timeout=60)

    def meet(item):
        together.wait()
        return item, torch.get_num_threads()

    assert on_cores(meet, range(6)) == [(item, 1) for item in range(6)]
    with ThreadPoolExecutor() as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3


def test_a_thread_that_is_slow_to_start_takes_no_cores_from_later_ones(monkeypatch):
    set_num_threads, delays = torch.set_num_threads, [0.5, 0, 0]

    def dawdle(count):
        set_num_threads(count)
        time.sleep(delays.pop() if count == 1 and delays else 0)

    monkeypatch.setattr(torch, "set_num_threads", dawdle)
    on_cores(time.sleep, [0.05] * 3)
    with ThreadPoolExecutor() as later:
        assert later.submit(torch.get_num_threads).result() == 3


@pytest.mark.parametrize(("count", "expected"), [(0, []), (2, [3, 3]), (3, [1, 1, 1]), (4, [1, 1, 1, 3])])
def test_what_does_not_fill_a_round_gets_all_the_cores(count, expected):
    assert in_rounds(lambda _: torch.get_num_threads(), range(count)) == expected


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_gradient_mode_carries_over(mode):
    def modes(_):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    with mode():
        assert on_cores(modes, "ab") == [modes("")] * 2


def test_nothing_is_still_running_when_an_error_comes_back():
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


def test_it_can_be_nested_and_used_in_a_fork():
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
from nemo_like.cores import on_cores
torch.set_num_threads(2)
threading.Thread(target=lambda: (threading.main_thread().join(), print(on_cores(abs, [-1, -2])))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "[1, 2]\n"
