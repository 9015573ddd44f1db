"""Scores a model's exports, each in its own runtime with the call that `export` prints, beside our fp32.

python benchmarks/exports.py MODEL MANIFEST... --to whisper.cpp whisper.cpp:q8_0 openai --work FOLDER

The clips must fit one window. Exports and texts are kept in FOLDER, so a run that was stopped goes on from
there. Remove an export's folder to measure it again. Exits 1 if an export is over 1 point from ours.
"""

import argparse
import hashlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from machine import processor_name

import nemo_like
from nemo_like.cli.allocator import keep_freed_memory
from nemo_like.data.loading import load_audio
from nemo_like.data.screening import require_reference
from nemo_like.data.sources import read_rows
from nemo_like.export.run import runtime_of
from nemo_like.text.metrics import Utterance, score

MAX_GAP = 1.0


def kept_results(folder: Path, recipe: str, rows: list, transcribe: Callable) -> list[dict]:
    """Each row's text and processor time. `recipe` is all that decides them, but for the weights."""
    path = folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:12]}.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    results = {result["where"]: result for result in map(json.loads, lines)}
    for row in (row for row in rows if row.where not in results):
        audio, started = load_audio(row.cut), time.process_time()
        text = transcribe(audio)
        results[row.where] = {"where": row.where, "text": text, "seconds": time.process_time() - started}
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(results[row.where]), file=file)
    return [results[row.where] for row in rows]


def word_error_rate(rows: list, results: list[dict], language: str) -> float:
    pairs = zip(rows, results, strict=True)
    return score([Utterance(r.where, require_reference(r.cut), one["text"], language) for r, one in pairs])[
        "wer"
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("manifests", nargs="+", type=Path)
    parser.add_argument("--to", nargs="*", default=[], metavar="TARGET[:QUANTIZE]")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--language", default="en")
    parser.add_argument("--every", type=int, default=1, help="take one clip in this many")
    parser.add_argument(
        "--full-window", action="store_true", help="do not let the runtime shorten its window"
    )
    arguments = parser.parse_args()
    keep_freed_memory()

    model, language = nemo_like.load(arguments.model, device="cpu"), arguments.language
    work, slots = (
        arguments.work.resolve() / model.digest()[:12],
        model.prompt.resolve({"source_lang": language}),
    )
    data = {
        path: [*read_rows(path.resolve(), with_text=True)][:: arguments.every] for path in arguments.manifests
    }

    def our_text(audio) -> str:
        return model.transcribe(audio, 16_000, language=language, precision="fp32").text

    print(f"{arguments.model}, {model.window} window, on {processor_name()}")
    print("| Data | Clips | Runtime | MB | WER | Gap | Same text | Processor s |\n" + "| --- " * 8 + "|")
    ours = {path: kept_results(work / "ours", language, rows, our_text) for path, rows in data.items()}

    def show(path: Path, title: str, size: str, results: list[dict]) -> float:
        wer, our_wer = (word_error_rate(data[path], side, language) for side in (results, ours[path]))
        num_same = sum(one["text"] == own["text"] for one, own in zip(results, ours[path], strict=True))
        print(
            f"| {path.parent.name}/{path.stem} | {len(results)} | {title} | {size} | {wer:.2f} "
            f"| {wer - our_wer:+.2f} | {num_same} | {sum(one['seconds'] for one in results):.0f} |",
            flush=True,
        )
        return abs(wer - our_wer)

    gaps = [show(path, "nemo_like, fp32", "", results) for path, results in ours.items()]
    for choice in arguments.to:
        to, quantize = choice.partition(":")[0], choice.partition(":")[2] or None
        runtime, folder = runtime_of(model, to, quantize), work / choice.replace(":", "-")
        if not (out := folder / "export").exists():
            nemo_like.export(model, out, to=to, quantize=quantize, check=False, quiet=True)
        runtime.load(str(out / (runtime.file_name or "")), "cpu")
        call = (arguments.full_window and runtime.full_window_call(slots)) or runtime.clip_call(slots)
        megabytes = sum(file.stat().st_size for file in out.iterdir()) / 1e6
        for path, rows in data.items():
            results = kept_results(folder, runtime.setup("", "cpu") + call, rows, partial(runtime.run, call))
            title = f"{runtime.title()}, {quantize or runtime.precision}"
            gaps.append(show(path, title, f"{megabytes:.0f}", results))
    return int(max(gaps) > MAX_GAP)


if __name__ == "__main__":
    sys.exit(main())
