"""Fine-tunes a large released model on the demo with LoRA, exports it, and checks that both worked.

python -m benchmarks.large_models MODEL OUT [KEY=VALUE...]

MODEL is `canary` or `turbo`, or `tiny` to try this script. KEY=VALUE are further settings for `train`.
The runs are cut down to suit a processor. LibriSpeech is read from the folder that NEMO_LIKE_TEST_DATA names
(see docs/development.md). The same command again continues in OUT, and repeats no finished stage.
It exits with 1 if a condition is not met.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.machine import processor_name

DEMO = Path(__file__).parents[1] / "examples/demo"
NUM_GENERAL_CLIPS = 20
# In points of WER: what LibriSpeech may lose.
ALLOWANCE = 1.0

Row = dict[str, Any]


class Trial(NamedTuple):
    """A model, and how much of each kind of work its run does."""

    pretrained: str
    # Of the two in which the demo has each sentence.
    num_voices: int
    num_val_clips: int
    num_export_clips: int
    settings: Sequence[str]


# Small batches give a short run more steps, in less memory. `teacher.max_hours` cuts the replay down,
# and data.general too, so it must not be less than the LibriSpeech clips last.
_SHORT_RUN = ("data.batch_duration=16", "data.replay_ratio=0.5")
_WHISPER = (*_SHORT_RUN, "trainer.max_epochs=1", "trainer.val_check_interval=1.0", "teacher.max_hours=0.06")
_CANARY = (*_SHORT_RUN, "trainer.max_epochs=1", "trainer.val_check_interval=0.5", "teacher.max_hours=0.1")
TRIALS = {
    "canary": Trial("nvidia/canary-1b-v2", 2, 12, 12, _CANARY),
    "turbo": Trial("openai/whisper-large-v3-turbo", 1, 8, 3, _WHISPER),
    "tiny": Trial("openai/whisper-tiny", 1, 5, 3, _WHISPER),
}


def read_rows(manifest: Path) -> list[Row]:
    rows = map(json.loads, manifest.read_text().splitlines())
    return [row | {"audio_filepath": str(manifest.resolve().parent / row["audio_filepath"])} for row in rows]


def spread(items: Sequence[Any], count: int) -> list[Any]:
    return [items[place * len(items) // count] for place in range(count)]


def write_manifests(trial: Trial, librispeech: Path, out: Path) -> dict[str, Path]:
    """Validation has one clip of each of its sentences, and training has none of those."""
    sentences: dict[str, list[Row]] = {}
    for row in read_rows(DEMO / "train.jsonl"):
        sentences.setdefault(row["text"], []).append(row)
    val = [sentences.pop(text)[0] for text in spread(list(sentences), trial.num_val_clips)]
    test = read_rows(DEMO / "test.jsonl")
    sets = {
        "train": [row for rows in sentences.values() for row in rows[: trial.num_voices]],
        "val": val,
        "test": test,
        "general": spread(read_rows(librispeech), NUM_GENERAL_CLIPS),
        "export": spread(test, trial.num_export_clips),
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, rows in sets.items():
        (out / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {name: out / f"{name}.jsonl" for name in sets}


def run_stage(record: Path, *arguments: object) -> dict[str, Any]:
    """Runs a command of nemo-like, unless `record` already has what it printed and what it cost."""
    words = [*map(str, arguments)]
    if record.exists() and (stage := json.loads(record.read_text()))["arguments"] == words:
        return stage
    print(shlex.join(["nemo-like", *words]), flush=True)
    process = subprocess.Popen([sys.executable, "-m", "nemo_like", *words], stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    print(output := process.stdout.read(), flush=True)
    _, status, usage = os.wait4(process.pid, 0)
    if code := os.waitstatus_to_exitcode(status):
        sys.exit(f"nemo-like {words[0]} failed, with the exit code {code}.")
    stage = {
        "arguments": words,
        "output": output,
        "processor_minutes": (usage.ru_utime + usage.ru_stime) / 60,
        "peak_gb": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
    }
    record.write_text(json.dumps(stage, indent=2))
    return stage


def conditions(report: dict[str, Any], export_output: str, num_clips: int) -> Iterator[tuple[bool, str]]:
    """Whether each is met, and its figures."""
    before, after = (report["test"][when]["wer"] for when in ("before", "after"))
    yield after < before, f"The test WER falls: {before:.2f}% to {after:.2f}%"
    before, after = (report["general"][when]["wer"] for when in ("before", "after"))
    count = report["general"]["after"]["num_utterances"]
    is_kept = count == NUM_GENERAL_CLIPS and after <= before + ALLOWANCE
    yield is_kept, f"LibriSpeech stays within a point: {before:.2f}% to {after:.2f}% on {count} clips"
    yield not report["worse_at"], f"The run finds nothing clearly worse: {report['worse_at']}"
    found = re.search(r"the same greedy text for (\d+) of", export_output)
    num_same = int(found[1]) if found else 0
    yield num_same == num_clips, f"transformers gives our text: {num_same} of {num_clips} clips"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=TRIALS)
    parser.add_argument("out", type=Path)
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    trial, out = TRIALS[arguments.model], arguments.out
    shared = Path(os.environ.get("NEMO_LIKE_TEST_DATA", DEMO.parents[2] / "shared"))
    if not (librispeech := shared / "speech/librispeech/dev.jsonl").exists():
        parser.error(f"{librispeech} is missing. Set NEMO_LIKE_TEST_DATA as docs/development.md says.")
    data = write_manifests(trial, librispeech, out / "data")

    training = run_stage(
        out / "train.json",
        *(
            "train",
            f"model.pretrained={trial.pretrained}",
            "recipe=lora",
            "trainer=cpu",
            f"out={out / 'run'}",
        ),
        *(f"data.{name}={data[name]}" for name in ("train", "val", "test", "general")),
        *trial.settings,
        *arguments.settings,
    )
    export = run_stage(
        out / "export.json",
        *("export", out / "run", out / "transformers", "--to", "transformers", "--check", data["export"]),
    )

    print(f"{trial.pretrained} on {processor_name()}")
    for stage in (training, export):
        cost = f"{stage['processor_minutes']:.1f} processor minutes, {stage['peak_gb']:.1f} GB at the peak"
        print(f"  {stage['arguments'][0]:8}{cost}")
    report = json.loads((out / "run/report.json").read_text())
    results = list(conditions(report, export["output"], trial.num_export_clips))
    for is_met, line in results:
        print(f"  {'met' if is_met else 'MISSED':8}{line}")
    sys.exit(not all(is_met for is_met, _ in results))


if __name__ == "__main__":
    main()
