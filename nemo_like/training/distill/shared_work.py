"""Divides labelling among the ranks, through the cache, since it comes before they have met.

Every rank goes through the same tasks. It does those that no other has taken, and then reads the rest. A
finished task stays in the cache, so a process that was killed goes on from where it was.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import torch
from filelock import FileLock, Timeout

from nemo_like.data.cache import cached_folder, digest_of
from nemo_like.files import staged_file
from nemo_like.formats.weights import reading

Task = TypeVar("Task")
Result = TypeVar("Result")


class SharedWork:
    """The tasks of one job. `key` is all that their results depend on, but for the tasks themselves.

    `start_ranks` is called when there is work to divide, for a launcher that has not started them yet.
    """

    def __init__(self, key: object, start_ranks: Callable[[], None] | None = None) -> None:
        self._folder, self._start_ranks = cached_folder(["tasks", key], lambda _: None), start_ranks

    def is_done(self, task: object) -> bool:
        return self._path(task).exists()

    def _path(self, task: object) -> Path:
        return self._folder / f"{digest_of(task)}.pt"

    def map(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[tuple[Task, Result]]:
        """Each task with its result, in any order. Both are plain values, and a result may hold tensors."""
        left = [(task, self._path(task)) for task in tasks]
        if self._start_ranks is not None and sum(not path.exists() for _, path in left) > 1:
            self._start_ranks()
        for waits in (False, True):
            tried, left = left, []
            for task, path in tried:
                if path.exists() or _finish(work, task, path, waits=waits):
                    with reading(path):
                        result = torch.load(path, weights_only=True)
                    yield task, result
                else:
                    left.append((task, path))


def _finish(work: Callable[[Task], object], task: Task, path: Path, *, waits: bool) -> bool:
    """Sees that `path` has the task's result. Unless it `waits`, false if another process is at it."""
    with ExitStack() as stack:
        # Where there are no locks, two ranks may do one task, which is safe.
        with suppress(OSError, NotImplementedError):
            try:
                stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=-1 if waits else 0))
            except Timeout:
                return False
        if not path.exists():
            result = work(task)
            with staged_file(path) as staging:
                torch.save(result, staging)
    return True
