"""Times nemo_like beside its peers, and writes the table in docs/benchmarks.md.

    python -m benchmarks.run [DATA] [--only PATTERN ...] [--repeats 3] [--scale 1]

Without DATA it uses the recorded speech described in docs/development.md. Each contender has a process of its
own, and they take turns. A comparison's result is stored as soon as it ends, and the others are kept.
"""

import argparse
import dataclasses
import importlib
import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import psutil

from benchmarks import table
from benchmarks.comparison import Comparison, Contender, Setup
from benchmarks.machine import processor_name
from benchmarks.worker import ROOT, ContenderError, Worker
from nemo_like.errors import InputError
from nemo_like.text.metrics import Utterance, score

# The modules here with a function `comparisons(setup)`, in the order of the table.
SUITES = ("training", "transcription", "canary", "loader")


def _word_error_rate(comparison: Comparison, texts: Sequence[str] | None) -> float | None:
    if texts is None or comparison.references is None:
        return None
    pairs = zip(comparison.references(), texts, strict=True)
    return score([Utterance("", reference, text, comparison.language) for reference, text in pairs])["wer"]


def measure(comparison: Comparison, *, repeats: int, num_threads: int, logs: Path) -> dict[str, Any]:
    def start(name: str, contender: Contender) -> Worker:
        return Worker(
            contender, num_threads, logs / (re.sub(r"\W+", "-", f"{comparison.name} {name}") + ".log")
        )

    if comparison.before is not None:
        with closing(start("before", comparison.before)) as worker:
            worker.ask("prepare")
    workers: dict[str, Worker] = {}
    turns: dict[str, list[dict[str, Any]]] = {name: [] for name in comparison.contenders}
    with ExitStack() as stack:
        for name, contender in comparison.contenders.items():
            workers[name] = stack.enter_context(closing(start(name, contender)))
            workers[name].ask("prepare")
        for number in range(repeats):
            for name, worker in workers.items():
                if number >= (comparison.contenders[name].max_turns or repeats):
                    continue
                turns[name].append(turn := worker.ask("turn"))
                print(f"  {name}: {turn['seconds']:.2f} s, {turn['megabytes']:.0f} MB", file=sys.stderr)
    contenders = {
        name: {
            "seconds": [round(turn["seconds"], 4) for turn in taken],
            "wer": _word_error_rate(comparison, taken[-1]["texts"]),
            "megabytes": round(taken[-1]["megabytes"]),
            "note": taken[-1]["note"],
            "amount": taken[-1]["amount"],
        }
        for name, taken in turns.items()
    }
    return {
        "rows": [dataclasses.asdict(row) for row in comparison.rows],
        "contenders": contenders,
        "processor": processor_name(),
        "threads": num_threads,
        "versions": {k: v for taken in turns.values() for k, v in taken[-1]["versions"].items()},
    }


def run(comparisons: Sequence[Comparison], arguments: argparse.Namespace) -> int:
    names = [comparison.name for comparison in comparisons]
    for pattern in arguments.only or ():
        if not any(fnmatchcase(name, f"*{pattern}*") for name in names):
            raise InputError(f"No comparison matches {pattern}. There are: {', '.join(names)}.")
    chosen = [c for c in comparisons if any(fnmatchcase(c.name, f"*{p}*") for p in arguments.only or [""])]
    if arguments.list:
        print(*(comparison.name for comparison in chosen), sep="\n")
        return 0
    stored = {} if arguments.trial else table.read_results(arguments.results)
    (logs := arguments.work / "logs").mkdir(parents=True, exist_ok=True)
    measured: table.Results = {}
    for comparison in chosen:
        print(comparison.name, file=sys.stderr)
        try:
            result = measure(comparison, repeats=arguments.repeats, num_threads=arguments.threads, logs=logs)
        except ContenderError as error:
            print(f"  failed with {error}", file=sys.stderr)
            continue
        measured[comparison.name] = result
        if not arguments.trial:
            stored = table.read_results(arguments.results) | {comparison.name: result}
            stored = {name: stored[name] for name in [*names, *stored] if name in stored}
            table.write_results(arguments.results, stored)
            table.write_table(arguments.page, stored)
    print(*table.render(measured), sep="\n")
    return int(len(measured) < len(chosen))


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _model(name: str) -> str:
    return str(_path(name)) if _path(name).exists() else name


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", nargs="?", type=_path, help="clips of your own, with their text")
    add(
        "--only", nargs="+", metavar="PATTERN", help="the comparisons with this in their names; * is any text"
    )
    add("--list", action="store_true", help="print the comparisons' names, and run none")
    add("--models", nargs="+", type=_model, default=["openai/whisper-tiny", "openai/whisper-base"])
    add("--short-window", type=_model, metavar="MODEL", help="whisper-tiny after recipe=short_window")
    add("--all-settings", action="store_true", help="try every setting of the transcribing peers")
    add("--repeats", type=int, default=3, help="the turns of each contender")
    add("--scale", type=float, default=1.0, help="multiplies the clips, steps or tokens of a turn")
    add("--threads", type=int, default=psutil.cpu_count(logical=False) or 1)
    add("--nemo-python", type=_path, help="the interpreter of NeMo's environment, for the Canary rows")
    add("--trial", action="store_true", help="print the results, and store nothing")
    add("--work", type=_path, default=ROOT / "runs/bench", help="for logs and converted weights")
    add("--results", type=_path, default=ROOT / "benchmarks/results.json")
    add("--page", type=_path, default=ROOT / "docs/benchmarks.md")
    arguments = parser.parse_args(words)
    if min(arguments.repeats, arguments.scale, arguments.threads) <= 0:
        parser.error("--repeats, --scale and --threads must be above 0")
    return arguments


def _setup(arguments: argparse.Namespace) -> Setup:
    speech = _path(os.environ.get("NEMO_LIKE_TEST_DATA") or str(ROOT.parent / "shared")) / "speech"
    if arguments.data is None and not speech.is_dir():
        raise InputError(
            f"There is no {speech}. Give DATA, or set NEMO_LIKE_TEST_DATA (docs/development.md)."
        )
    for path in (arguments.data, arguments.nemo_python):
        if path is not None and not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    return Setup(
        speech=None if arguments.data else speech,
        data=arguments.data,
        models=arguments.models,
        work=arguments.work,
        scale=arguments.scale,
        short_window=arguments.short_window,
        all_settings=arguments.all_settings,
        nemo_python=arguments.nemo_python and str(arguments.nemo_python),
    )


def main() -> int:
    arguments = parse()
    try:
        setup = _setup(arguments)
        suites = (importlib.import_module(f"benchmarks.{name}") for name in SUITES)
        return run([comparison for suite in suites for comparison in suite.comparisons(setup)], arguments)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
