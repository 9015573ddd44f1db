"""Trains from a list of terms alone, and counts those terms in recorded speech that the run never heard.

    python -m benchmarks.from_text TERMS RUN [MANIFEST] [--start MODEL] [--every N] [--ways NAME...]

Unless RUN exists, it is trained with the defaults and an empty cache, and timed. MANIFEST is then scored in
each way: every row that holds a term, and every Nth of the others. keeps.py says what RUN has kept.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nemo_like
from benchmarks.keeps import Clip, faster_whisper_texts, read
from benchmarks.machine import processor_name
from nemo_like.audio import SAMPLE_RATE
from nemo_like.cli.allocator import keep_freed_memory
from nemo_like.text.glossary import read_glossary
from nemo_like.text.metrics import Utterance, score, score_terms

WAYS = ("stock", "hotwords", "trained", "faster-whisper")


def train(start: str, terms: Path, run: Path) -> None:
    settings = [f"model.pretrained={start}", f"data.text={terms}", f"out={run}"]
    with tempfile.TemporaryDirectory() as cache:
        environment, started = os.environ | {"NEMO_LIKE_CACHE": cache}, time.monotonic()
        subprocess.run([sys.executable, "-m", "nemo_like", "train", *settings], env=environment, check=True)
    print(f"Trained in {time.monotonic() - started:.0f} s on {os.cpu_count()} cores of {processor_name()}")


def texts_of(way: str, clips: list[Clip], terms: list[str], arguments: argparse.Namespace) -> list[str]:
    model = nemo_like.load(arguments.start if way in ("stock", "hotwords") else arguments.run, device="cpu")
    if way == "faster-whisper":
        return faster_whisper_texts(model, clips)
    options = {"language": clips[0].language, "hotwords": terms if way == "hotwords" else []}
    return [one.text for one in model.transcribe([clip.audio for clip in clips], SAMPLE_RATE, **options)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("terms", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("manifest", nargs="?")
    parser.add_argument("--start", default="openai/whisper-tiny")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    arguments = parser.parse_args()
    if not arguments.run.exists():
        train(arguments.start, arguments.terms, arguments.run)
    if arguments.manifest is None:
        return
    keep_freed_memory()
    terms = [term.written for term in read_glossary(arguments.terms).terms]
    holding, others = [], []
    for clip in read(arguments.manifest):
        is_holding = score_terms([Utterance("", clip.text, "", clip.language)], terms)["num_occurrences"]
        (holding if is_holding else others).append(clip)
    clips = holding + others[:: arguments.every]
    print(f"{len(holding)} rows with a term, and {len(clips) - len(holding)} with none")
    for way in arguments.ways:
        pairs = zip(clips, texts_of(way, clips, terms, arguments), strict=True)
        utterances = [Utterance("", clip.text, text, clip.language) for clip, text in pairs]
        found = score_terms(utterances, terms)
        print(
            f"{way}: {found['num_occurrences'] - found['num_missed']} of {found['num_occurrences']} terms, "
            f"{found['num_false_alarms']} false alarms, WER {score(utterances, 'auto')['wer']:.2f}. Missed: "
            + ", ".join(f"{one['term']} {one['num_missed']}" for one in found["missed"]),
            flush=True,
        )


if __name__ == "__main__":
    main()
