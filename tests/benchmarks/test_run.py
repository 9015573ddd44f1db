import dataclasses
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks import table
from benchmarks.comparison import Comparison, Contender, Row, Turn
from benchmarks.run import parse, run
from benchmarks.worker import ContenderError, Worker
from nemo_like.errors import InputError


def scripted(name, diary, seconds, text="a b c d", megabytes=0, amount=None):
    print("What a library prints does not reach the driver.")
    ballast, remaining = b"x" * (megabytes * 10**6), iter(seconds)

    def take_turn():
        with Path(diary).open("a") as file:
            file.write(name)
        return Turn(next(remaining), [text], note=f"{len(ballast)} bytes" if ballast else "", amount=amount)

    return take_turn


def comparison(name, folder, **contenders):
    sides = {
        side: Contender(scripted, {"name": side, "diary": folder / "diary", **arguments})
        for side, arguments in contenders.items()
    }
    rows = [Row(name, "a", list(sides)[1:], target=2.5, fp32="b")]
    return Comparison(name, sides, rows, references=lambda: ["a b c d"], language=None)


def bench(folder, comparisons, *words):
    places = ["--work", folder, "--results", folder / "results.json", "--page", folder / "page.md"]
    return run(comparisons, parse([*map(str, places), *words]))


def rows_of(folder):
    lines = (folder / "page.md").read_text().splitlines()
    return [line[2:-2].split(" | ") for line in lines if line.startswith("|")][2:]


def test_contenders_take_turns_and_the_fastest_accurate_peer_is_the_one_shown(tmp_path):
    peers = {
        "b": {"seconds": [9, 9, 9], "text": "a b c"},
        "c": {"seconds": [4, 3, 20], "megabytes": 100},
        "d": {"seconds": [1, 1, 1], "text": "a b c"},
    }
    assert bench(tmp_path, [comparison("work", tmp_path, a={"seconds": [1, 2, 4]}, **peers)]) == 0
    assert (tmp_path / "diary").read_text() == "abcd" * 3
    [[*cells, memory]] = rows_of(tmp_path)
    assert cells == [
        "work",
        "c (100000000 bytes)",
        "2.00x (1.50–5.00)",
        "2.5x, **missed**",
        "2.00 (1.00–4.00)",
        "4.00 (3.00–20.0)",
        "0.00 / 0.00 / 25.00",
    ]
    ours, theirs = map(int, memory.split(" / "))
    assert 90 < theirs - ours < 110


def test_a_peer_that_did_part_of_the_work_is_scaled_up_and_marked(tmp_path):
    work = comparison("work", tmp_path, a={"seconds": [10], "amount": 40}, b={"seconds": [2, 4], "amount": 4})
    work.contenders["a"] = dataclasses.replace(work.contenders["a"], max_turns=1)
    assert bench(tmp_path, [work], "--repeats=2") == 0
    assert rows_of(tmp_path)[0][1:3] == ["b (extrapolated from 4 of 40 clips)", "3.00x (2.00–4.00)"]


def test_a_contender_that_is_killed_as_it_waits_is_an_error_that_names_its_log(tmp_path):
    contender = Contender(scripted, {"name": "a", "diary": tmp_path / "diary", "seconds": [1]})
    with closing(Worker(contender, 1, tmp_path / "a.log")) as worker:
        worker.ask("prepare")
        worker._process.kill()
        worker._process.wait()
        with pytest.raises(ContenderError, match=r"exit code -9.*a\.log"):
            worker.ask("turn")


def test_a_partial_or_failed_run_keeps_the_other_results_and_the_page(tmp_path, capsys):
    def pair(name, theirs):
        return comparison(name, tmp_path, a={"seconds": [1]}, b={"seconds": theirs})

    (tmp_path / "page.md").write_text(f"Above\n\n{table.START}\nold\n{table.END}\n\nBelow\n")
    assert bench(tmp_path, [pair("one", [3]), pair("two", [4])], "--repeats=1", "--only=two") == 0
    assert bench(tmp_path, [pair("two", []), pair("one", [5])], "--repeats=1", "--threads=99") == 1
    assert "StopIteration" in capsys.readouterr().err
    assert bench(tmp_path, [pair("one", [6])], "--repeats=1", "--trial") == 0
    assert "6.00x" in capsys.readouterr().out
    assert [row[:4] for row in rows_of(tmp_path)] == [
        ["two [1]", "b", "4.00x", "2.5x"],
        ["one [2]", "b", "5.00x", "2.5x"],
    ]
    page = (tmp_path / "page.md").read_text()
    assert page.startswith(f"Above\n\n{table.START}\n| Work") and page.endswith(f"{table.END}\n\nBelow\n")
    with pytest.raises(InputError, match="There are: one"):
        bench(tmp_path, [pair("one", [6])], "--only=three")
