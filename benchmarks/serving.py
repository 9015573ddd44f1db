"""Loads `nemo-like serve` on loopback with OpenAI's client, beside `nemo-like transcribe` of the same clips.

    python -m benchmarks.serving MANIFEST [--model MODEL] [--clients 16] [--requests 500] [--long FILE]

The manifest's rows must be whole files. Each client sends its next clip as soon as it has an answer. `--long`
also times single clips while that recording is being transcribed. It exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

import openai
import psutil

from benchmarks.machine import processor_name

_COMMAND = [sys.executable, "-m", "nemo_like"]
_MIN_THROUGHPUT, _MAX_GROWTH = 0.8, 1.1


class Answer(NamedTuple):
    """What one request got, how long it waited, and the server's resident megabytes just after."""

    # None if it failed.
    text: str | None
    seconds: float
    megabytes: float


def transcribed(model: str, clips: list[Path]) -> tuple[list[str], float]:
    """The command's texts, and its seconds without starting up and loading the model."""
    with tempfile.TemporaryDirectory() as folder:
        manifest, stats = Path(folder, "clips.jsonl"), Path(folder, "stats.json")
        manifest.write_text("".join(json.dumps({"audio_filepath": str(clip)}) + "\n" for clip in clips))
        flags = ["--format", "jsonl", "--stats", stats, "--quiet"]
        lines = subprocess.check_output([*_COMMAND, "transcribe", model, manifest, *flags]).splitlines()
        seconds = json.loads(stats.read_text())["elapsed_seconds"]
    return [json.loads(line)["pred_text"] for line in lines], seconds


@contextmanager
def running_server(model: str) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    command = [*_COMMAND, "serve", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[3]
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield openai.OpenAI(base_url=url, api_key="none", max_retries=0), psutil.Process(process.pid)
        finally:
            process.terminate()


def ask(client: openai.OpenAI, server: psutil.Process, clip: Path) -> Answer:
    started = time.perf_counter()
    try:
        text = client.audio.transcriptions.create(model="whisper-1", file=clip).text
    except openai.APIError:
        text = None
    return Answer(text, time.perf_counter() - started, server.memory_info().rss / 2**20)


def time_beside_long(client: openai.OpenAI, server: psutil.Process, clips: list[Path], long: Path) -> None:
    alone = [ask(client, server, clip).seconds for clip in clips[:10]]
    with ThreadPoolExecutor(1) as pool:
        running, beside = pool.submit(ask, client, server, long), []
        for clip in itertools.takewhile(lambda _: not running.done(), itertools.cycle(clips[:10])):
            time.sleep(0.5)
            beside.append(ask(client, server, clip).seconds)
    print(
        f"One client: median {median(alone):.2f} s. Beside {long.name}, which took "
        f"{running.result().seconds:.1f} s: median {median(beside):.2f} s, longest {max(beside):.2f} s."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--long", type=Path)
    arguments = parser.parse_args()
    rows = map(json.loads, arguments.manifest.read_text(encoding="utf-8").splitlines())
    files = [(arguments.manifest.parent / row["audio_filepath"]).resolve() for row in rows]
    clips = list(itertools.islice(itertools.cycle(files), arguments.requests))

    print(f"{processor_name()}, {len(clips)} requests from {arguments.clients} clients")
    expected, their_seconds = transcribed(arguments.model, clips)
    with running_server(arguments.model) as (client, server), ThreadPoolExecutor(arguments.clients) as pool:
        started = time.perf_counter()
        answers = list(pool.map(lambda clip: ask(client, server, clip), clips))
        seconds = time.perf_counter() - started

        num_lost = sum(answer.text is None for answer in answers)
        others = [
            (a.text, own) for a, own in zip(answers, expected, strict=True) if a.text not in (None, own)
        ]
        num_mixed_up = sum(text in expected for text, _ in others)
        print(f"Lost: {num_lost}. Not the text of transcribe: {len(others)}. Another clip's: {num_mixed_up}.")
        for text, own in others:
            print(f"  served {text!r} for {own!r}")
        ratio, waits = their_seconds / seconds, [answer.seconds for answer in answers]
        print(f"{len(clips) / seconds:.1f} clips a second, {ratio:.0%} of transcribe's throughput.")
        print(f"Latency: median {median(waits):.2f} s, 95th percentile {quantiles(waits, n=20)[-1]:.2f} s.")
        size = -(-len(answers) // 5)
        memory = [max(a.megabytes for a in answers[i : i + size]) for i in range(0, len(answers), size)]
        print(f"Resident MB in each fifth of the requests: {', '.join(f'{one:.0f}' for one in memory)}.")
        if arguments.long:
            time_beside_long(client, server, clips, arguments.long)
    return int(num_lost + num_mixed_up > 0 or ratio < _MIN_THROUGHPUT or memory[-1] > _MAX_GROWTH * memory[0])


if __name__ == "__main__":
    sys.exit(main())
