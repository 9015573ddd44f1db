"""Tells whether a CUDA card trains and decodes correctly, how much memory it needs, and how fast it is.

It downloads nothing: the models have random weights of the real shapes, and the audio is the demo's. With no
card, it takes the same steps at a toy size on the CPU. docs/gpu.md says what each step shows.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import math
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import librosa.filters  # noqa: F401
import torch

import nemo_like.training.run  # noqa: F401 (this and librosa are imported once, for all the steps)
from benchmarks.check_gpu import decoding, speed, training
from benchmarks.check_gpu.bench import REAL, TOY, Bench, Figure, Skipped
from benchmarks.machine import processor_name

Step = Callable[[Bench, Path], Iterator[Figure]]
STEPS: dict[str, Step] = {
    "bf16": partial(training.train_and_resume, precision="bf16"),
    "fp16": partial(training.train_and_resume, precision="fp16"),
    "canary": training.train_canary,
    "greedy": decoding.greedy,
    "beam": decoding.beam,
    "timed": decoding.timed,
    "compiled": decoding.compiled,
    "memory-lora": training.lora_within_8_gb,
    "memory-full": training.whole_within_14_gb,
    "training-speed": speed.training_speed,
    "decoding-speed": speed.decoding_speed,
}
_NUM_LOG_LINES = 30


def _in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """An error on a card spoils all that its process does afterwards, and so would a cap on its memory."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def _machine(bench: Bench) -> dict[str, Any]:
    machine = {"card": None, "processor": processor_name(), "threads": torch.get_num_threads()}
    if bench.has_card:
        try:
            card = torch.cuda.get_device_properties(bench.device)
            machine["card"] = f"{card.name}, {card.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"
        except RuntimeError as error:
            machine["card"] = f"A card that torch cannot use: {error}"
    for package in ("torch", *speed.PEERS):
        with suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    return machine


def _take(step: Step, bench: Bench, out: Path, log: Path) -> dict[str, Any]:
    """This is the step's own process. A figure that came before an error is kept."""
    os.environ["NEMO_LIKE_CACHE"] = str(bench.folder / "cache")
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    result: dict[str, Any] = {"status": "ok", "figures": []}
    try:
        for figure in step(bench, out):
            value = float(f"{figure.value:.4g}") if math.isfinite(figure.value) else None
            result["figures"].append(dataclasses.asdict(figure) | {"value": value, "verdict": figure.verdict})
            if figure.verdict == "FAILED":
                result["status"] = "FAILED"
    except Skipped as reason:
        result |= {"status": "skipped", "reason": str(reason)}
    except Exception as error:
        traceback.print_exc()
        result |= {"status": "FAILED", "reason": f"{type(error).__name__}: {error}".splitlines()[0]}
    sys.stdout.flush()
    return result


def take_step(name: str, bench: Bench) -> dict[str, Any]:
    out, log, started = bench.folder / f"step-{name}", bench.folder / f"{name}.log", time.monotonic()
    try:
        result = _in_a_process(_take, STEPS[name], bench, out, log)
    except BrokenProcessPool:
        result = {
            "status": "FAILED",
            "figures": [],
            "reason": "Its process died. Did the host's memory run out?",
        }
    shutil.rmtree(out, ignore_errors=True)
    if result["status"] == "FAILED":
        result["log"] = log.read_text(errors="replace").splitlines()[-_NUM_LOG_LINES:]
    return result | {"seconds": round(time.monotonic() - started, 1)}


def _table_rows(name: str, result: dict[str, Any]) -> Iterator[str]:
    yield f"{name} ({result['seconds']:.0f} s)".ljust(81) + result["status"]
    for figure in result["figures"]:
        signs = ((">=", figure["at_least"]), ("<=", figure["at_most"]))
        bounds = " ".join(f"{sign} {bound:g}" for sign, bound in signs if bound is not None)
        value = "none" if figure["value"] is None else f"{figure['value']:.3g}"
        yield f"  {figure['name']:<52}{value:>8}  {bounds:<17}{figure['verdict']}".rstrip()
    if "reason" in result:
        yield f"  {result['reason']}"
    yield from (f"    | {line}" for line in result.get("log", ()))


def _summary(bench: Bench, results: dict[str, dict[str, Any]]) -> str:
    parts = []
    for status in ("FAILED", "skipped"):
        if names := [name for name, result in results.items() if result["status"] == status]:
            parts.append(f"{status.capitalize()}: {', '.join(names)}.")
    if missed := [
        n for n, result in results.items() if any(f["verdict"] == "missed" for f in result["figures"])
    ]:
        parts.append(f"Correct, but short of the target: {', '.join(missed)}.")
    num_passed = sum(result["status"] == "ok" for result in results.values())
    seconds = sum(result["seconds"] for result in results.values())
    where = "on this card" if bench.has_card else "at a toy size on the CPU, which says nothing of a card"
    return " ".join([f"{num_passed} of {len(results)} steps passed in {seconds:.0f} s {where}.", *parts])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)} (default: all)")
    parser.add_argument(
        "--json",
        type=Path,
        default=Path("runs/check-gpu.json"),
        metavar="FILE",
        help="is written after each step (default: %(default)s)",
    )
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.steps if name not in STEPS]:
        parser.error(f"there is no step {unknown[0]}. Choose among {', '.join(STEPS)}.")
    if arguments.json.exists() and not arguments.json.read_bytes().startswith(b'{\n "check": "gpu"'):
        parser.error(f"{arguments.json} was not written by this check. Give --json another name.")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)

    has_card = torch.cuda.is_available()
    with tempfile.TemporaryDirectory(prefix="nemo_like-check-gpu-") as folder:
        bench = Bench(torch.device("cuda" if has_card else "cpu"), REAL if has_card else TOY, Path(folder))
        machine, results = _in_a_process(_machine, bench), {}
        print(machine["card"] or f"torch {torch.__version__} finds no CUDA card.", flush=True)
        for name in dict.fromkeys(arguments.steps or STEPS):
            results[name] = take_step(name, bench)
            print("\n".join(_table_rows(name, results[name])), flush=True)
            content = {"check": "gpu", "machine": machine, "steps": results}
            arguments.json.write_text(json.dumps(content, indent=1) + "\n")
    print(f"{_summary(bench, results)} The figures are in {arguments.json}.")
    return int(any(result["status"] == "FAILED" for result in results.values()))
