"""Ranks divide the labelling among them, and a killed one keeps what it finished."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from nemo_like.training.distill import teacher
from nemo_like.training.distill.shared_work import SharedWork
from tests.helpers import read_data


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "cache"))


def test_ranks_work_side_by_side_and_each_task_is_done_once():
    done, all_at_work = [], threading.Barrier(3)

    def work(task):
        done.append(task)
        if task < 3:
            all_at_work.wait(60)
        return {"square": torch.tensor(task * task)}

    def rank(_):
        return {task: int(result["square"]) for task, result in SharedWork("job").map(work, range(10))}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rank, range(3))) == [{task: task * task for task in range(10)}] * 3
    assert sorted(done) == list(range(10))


def test_ranks_are_started_only_for_work_that_can_be_divided():
    started = []
    work = SharedWork("job", lambda: started.append(True))
    for tasks, num_starts in (([1], 0), ([1, 2], 0), ([1, 2, 3, 4], 1), ([1, 2, 3, 4], 1)):
        assert dict(work.map(str, tasks)) == {task: str(task) for task in tasks}
        assert len(started) == num_starts
    assert dict(SharedWork("another job").map(float, [1])) == {1: 1.0}


def test_labelling_that_was_killed_goes_on_to_the_same_labels(model, manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher._Teacher, "_is_usable", lambda *_: True)
    monkeypatch.setattr(teacher._Teacher, "_batch_size", lambda *_: 2)
    label_batch, calls, fatal = teacher._Teacher._label_batch, [], []

    def counted(self, requests, contexts):
        calls.append(len(requests))
        if len(calls) in fatal:
            raise KeyboardInterrupt
        return label_batch(self, requests, contexts)

    def labels():
        calls.clear()
        return read_data(model, manifest, manifest, style="as_written").replay.labels

    monkeypatch.setattr(teacher._Teacher, "_label_batch", counted)
    whole, num_batches = labels(), len(calls)
    monkeypatch.setenv("NEMO_LIKE_CACHE", str(tmp_path / "another"))
    fatal.append(num_batches - 1)
    with pytest.raises(KeyboardInterrupt):
        labels()
    fatal.clear()
    resumed, numbers = labels(), range(len(whole))
    assert len(calls) == 2 < num_batches
    assert list(resumed) == list(whole)
    assert all(map(torch.equal, resumed.targets(numbers), whole.targets(numbers)))
