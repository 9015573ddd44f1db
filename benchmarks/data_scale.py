"""How loading grows with the corpus: indexing, memory, the first batch, epochs, resuming and many ranks.

    python benchmarks/data_scale.py index epochs resume ranks

The corpus is synthetic: segments of 1 to 15 s from a few hundred files. The model is a tiny new Canary.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import numpy as np
import psutil
import soundfile
import torch
from machine import processor_name

import nemo_like
from nemo_like.data.sampler import BucketedBatches
from nemo_like.training.module import SpeechModule

WORDS = "the quick brown fox jumps over a lazy dog while seven wizards box".split()  # noqa: SIM905
TINY = [
    *("model=canary_tiny", "model.encoder.subsampling_channels=8", "trainer=cpu"),
    *(
        f"model.{side}.{size}"
        for side in ("encoder", "decoder")
        for size in ("width=16", "inner_width=16", "num_layers=1")
    ),
]


def write_manifest(folder: Path, num_rows: int) -> Path:
    path, generator = folder / f"{num_rows}.jsonl", np.random.default_rng(0)
    if not (folder / "0.wav").exists():
        for number in range(200):
            soundfile.write(folder / f"{number}.wav", generator.normal(0, 0.1, 20 * 16_000), 16_000)
    with path.open("w") as file:
        for number, seconds in enumerate(generator.uniform(1, 15, num_rows).round(2).tolist()):
            text = " ".join(WORDS[(number + 5 * place) % len(WORDS)] for place in range(int(2.5 * seconds)))
            row = {"audio_filepath": f"{number % 200}.wav", "offset": number % 5, "duration": seconds}
            print(json.dumps(row | {"text": text, "lang": "en", "speaker": number // 300}), file=file)
    return path


def apart(function, *arguments):
    """In a fresh process, so that nothing is left over from an earlier measurement."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def first_batch(model_folder: Path, manifest: Path) -> tuple[float, int, int]:
    """The seconds to it, and the most bytes added: the process's own, and with the mapped files."""
    model, process = nemo_like.load(model_folder, device="cpu"), psutil.Process()
    make, done = nemo_like.SpeechDataModule, threading.Event()

    def usage() -> np.ndarray:
        memory = process.memory_info()
        return np.array([memory.rss - getattr(memory, "shared", 0), memory.rss])

    def watch() -> None:
        while not done.wait(0.002):
            np.maximum(peak, usage(), out=peak)

    before, peak = usage(), usage()
    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    data = make(model, manifest, replay=None, style="as_written", join_share=0)
    next(iter(data.train_dataloader()))
    done.set()
    return time.perf_counter() - started, *(np.maximum(peak, usage()) - before).tolist()


def index(folder: Path, sizes: list[int]) -> None:
    measured = []
    for num_rows in sizes:
        manifest = write_manifest(folder, num_rows)
        cold, warm = (apart(first_batch, folder / "model", manifest) for _ in range(2))
        measured.append([*cold[1:], *warm[1:]])
        print(
            f"{num_rows:,} rows: indexed in {cold[0]:.0f} s ({1e6 * cold[0] / num_rows:.0f} µs a row); "
            f"then a first batch in {warm[0]:.1f} s, with {warm[2] / 1e6:.0f} MB more at the peak"
        )
    per_row = np.subtract(measured[-1], measured[0]) / (sizes[-1] - sizes[0])
    print(f"Each further row adds {per_row[0]:.0f} bytes to the peak while indexing")
    print(f"Once indexed, it adds {per_row[2]:.0f}, or {per_row[3]:.0f} with the mapped index")
    usage = sum(path.stat().st_size for path in (folder / "cache").rglob("*") if path.is_file())
    print(f"The index takes {usage / sum(sizes):.0f} bytes a row on disk")


def epochs(folder: Path) -> None:
    """Over an indexed corpus, workers included. The clips are short, to be quick."""
    manifest, model = folder / "short.jsonl", nemo_like.load(folder / "model", device="cpu")
    rows = map(json.loads, write_manifest(folder, 2_100).read_text().splitlines())
    manifest.write_text("".join(json.dumps(row | {"duration": 0.3, "text": "fox"}) + "\n" for row in rows))
    loader = nemo_like.SpeechDataModule(
        model, manifest, replay=None, style="as_written", join_share=0, num_workers=2
    ).train_dataloader()
    for epoch in range(1, 51):
        sum(len(batch.audio) for batch in loader)
        if epoch in (2, 10, 25, 50):
            family = [psutil.Process(), *psutil.Process().children()]
            memory = sum(process.memory_full_info().pss for process in family) / 1e6
            print(f"Epoch {epoch}: {memory:.0f} MB and {sum(p.num_fds() for p in family)} open files")


def until_first_step(overrides: list[str]) -> float:
    """Trains one step, stops as a signal would, and returns the seconds from the call to that step's end."""
    train, step, ended = nemo_like.train, SpeechModule.on_before_optimizer_step, []

    def stop(module, optimizer):
        step(module, optimizer)
        ended.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGTERM)

    SpeechModule.on_before_optimizer_step = stop
    started = time.perf_counter()
    with suppress(SystemExit), Path(os.devnull).open("w") as quiet, redirect_stderr(quiet):
        train(overrides)
    return ended[0] - started


def resume(folder: Path, num_rows: int) -> None:
    """The checkpoint of a real first step is moved on to step 10,000, which saves training that far."""
    out = folder / "resumed"
    overrides = [
        *TINY,
        f"data.train={write_manifest(folder, num_rows)}",
        f"out={out}",
        "trainer.max_steps=20000",
    ]
    overrides.append(f"data.val={write_manifest(folder, 8)}")
    apart(until_first_step, overrides)  # Builds the index.
    shutil.rmtree(out)
    fresh = apart(until_first_step, overrides)
    checkpoint = torch.load(path := out / "checkpoints/last.ckpt")
    checkpoint["global_step"] = 10_000
    checkpoint["SpeechDataModule"]["mark"] |= {"position": 10_000, "step": 10_000.0, "epoch_step": 10_000.0}
    torch.save(checkpoint, path)
    resumed = apart(until_first_step, overrides)
    assert torch.load(path)["SpeechDataModule"]["mark"]["position"] == 10_001
    print(f"{num_rows:,} rows, first step done: {fresh:.1f} s fresh, {resumed:.1f} s from step 10,000")
    print(f"Resuming takes {resumed / fresh:.2f} times as long")


def ranks() -> None:
    """Every rank shuffles the whole pass, and then takes one batch in 512."""
    for num_rows in (1_000_000, 10_000_000):
        seconds = np.random.default_rng(0).uniform(1, 15, num_rows)
        started = time.perf_counter()
        batches = BucketedBatches(seconds, 600, 0)
        built = time.perf_counter()
        num_steps = len([batches[index] for index in range(7, batches.batches_per_pass, 512)])
        dealt = time.perf_counter() - built
        print(
            f"{num_rows:,} rows, 600 s batches, one rank of 512: {built - started:.1f} s to start, "
            f"then {dealt:.2f} s for an epoch of {num_steps} steps, {1e3 * dealt / num_steps:.1f} ms each"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=("index", "epochs", "resume", "ranks"))
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000], help="for index")
    arguments = parser.parse_args()
    print(processor_name())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["NEMO_LIKE_CACHE"] = str(folder / "cache")
        with Path(os.devnull).open("w") as quiet, redirect_stdout(quiet), redirect_stderr(quiet):
            nemo_like.train(
                TINY, f"data.train={write_manifest(folder, 40)}", "trainer.max_steps=1", out=folder / "model"
            )
        parts = {
            "index": lambda: index(folder, arguments.rows),
            "epochs": lambda: epochs(folder),
            "resume": lambda: resume(folder, 200_000),
            "ranks": ranks,
        }
        for part in arguments.parts:
            parts[part]()


if __name__ == "__main__":
    main()
