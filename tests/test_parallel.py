import itertools
import threading

import pytest

from nemo_like.parallel import map_in_processes, map_in_threads, prefetch, read_ahead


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
