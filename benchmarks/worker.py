"""A contender's process. It loads once, and then takes a turn whenever it is asked."""

import importlib
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.comparison import Contender, Turn

ROOT = Path(__file__).parents[1]
# The modules whose versions are reported if a contender imports them, and their distributions.
_PACKAGES = {
    "torch": "torch",
    "transformers": "transformers",
    "ctranslate2": "ctranslate2",
    "faster_whisper": "faster-whisper",
    "pywhispercpp": "pywhispercpp",
    "sherpa_onnx": "sherpa-onnx",
    "nemo": "nemo_toolkit",
    "lhotse": "lhotse",
}


class ContenderError(RuntimeError):
    pass


class Worker:
    """The driver's end. What the contender prints goes to `log`."""

    def __init__(self, contender: Contender, num_threads: int, log: Path) -> None:
        self._log = log
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(num_threads))
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [contender.python or sys.executable, "-m", "benchmarks.worker", contender.order()],
                cwd=ROOT,
                env=os.environ | threads,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
            )

    def ask(self, what: str) -> dict[str, Any]:
        """`what` is "prepare" once, and then "turn"."""
        assert self._process.stdin is not None and self._process.stdout is not None
        with suppress(BrokenPipeError):  # It was killed as it waited, for its memory perhaps.
            os.write(self._process.stdin.fileno(), f"{what}\n".encode())
        if not (answer := self._process.stdout.readline()):
            code = self._process.wait()
            last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ContenderError(f"exit code {code}: {last_line} (see {self._log})")
        return json.loads(answer)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def _peak_megabytes() -> float:
    """Of this process or its largest child. Linux's own ru_maxrss would start at the driver's peak."""
    unit = 1 if sys.platform == "darwin" else 1024
    own, child = (
        resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    if (status := Path("/proc/self/status")).exists():
        own = int(status.read_text().partition("VmHWM:")[2].split()[0])
    return max(own, child) * unit / 1e6


def _versions() -> dict[str, str]:
    return {name: metadata.version(name) for module, name in _PACKAGES.items() if module in sys.modules}


def _serve(order: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module, function, arguments = json.loads(order)
    sys.stdin.readline()
    take_turn = getattr(importlib.import_module(module), function)(**arguments)
    print("{}", file=answers, flush=True)
    for _ in sys.stdin:
        started = time.perf_counter()
        turn = take_turn() or Turn()
        seconds = time.perf_counter() - started if turn.seconds is None else turn.seconds
        figures = {"seconds": seconds, "megabytes": _peak_megabytes(), "versions": _versions()}
        print(json.dumps(vars(turn) | figures), file=answers, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
