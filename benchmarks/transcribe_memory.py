"""Measures the peak memory of `nemo-like transcribe` on one recording, repeated to each length.

python benchmarks/transcribe_memory.py AUDIO [--minutes 10 180] [--model MODEL] [FLAGS OF TRANSCRIBE]

The default model is a tiny random one, which is quick, and whose small weights hide no growth.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import soundfile

from nemo_like.audio.io import read_audio

TINY = Path(__file__).parents[1] / "tests/stored/3/whisper"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path)
    parser.add_argument("--minutes", type=float, nargs="+", default=[10, 180])
    parser.add_argument("--model", default=TINY)
    arguments, flags = parser.parse_known_args()
    samples, rate = read_audio(arguments.audio)
    for minutes in arguments.minutes:
        with tempfile.TemporaryDirectory() as folder:
            path, total = Path(folder, "long.flac"), round(minutes * 60 * rate)
            with soundfile.SoundFile(path, "w", rate, len(samples)) as file:
                for start in range(0, total, samples.shape[1]):
                    file.write(samples[:, : total - start].T)
            command = [sys.executable, "-m", "nemo_like", "transcribe", arguments.model, path, "--quiet"]
            process = subprocess.Popen([*command, "--output", Path(folder, "out.jsonl"), *flags])
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("The command failed.")
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        print(f"{minutes:g} minutes: peak of {megabytes:.0f} MB, {usage.ru_utime:.0f} s of processor time")


if __name__ == "__main__":
    main()
