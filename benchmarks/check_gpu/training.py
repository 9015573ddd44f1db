"""The steps that train: in each precision with a resume, Canary in fp16, and within a cap on the memory."""

import csv
import gc
import importlib.util
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer

from benchmarks.check_gpu.bench import Bench, Figure, Skipped, command

_LIGHTNING_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed"}
# In percent. A card's kernels add in no fixed order, so the same steps do not give quite the same loss.
_MAX_RESUME_GAP = 0.3
_MIN_FALL_IN_LOSS = 0.1


class Crashed(Exception):
    """Ends a run as a power cut would, with no last checkpoint."""


class Crash(Callback):
    """Raises `Crashed` once so many steps are done."""

    def __init__(self, step: int) -> None:
        self._step = step

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self._step:
            raise Crashed


def train(bench: Bench, out: Path, model: Path, *settings: str) -> dict[str, Any]:
    """Runs `nemo-like train`, and returns its report.

    It validates on training clips, and by the loss, since a random model learns no words in a few steps.
    """
    size = bench.size
    command(
        "train",
        *(f"model.pretrained={model}", f"out={out}", f"trainer.accelerator={bench.device.type}"),
        *(f"data.train={bench.clips()}", f"data.val={bench.few_clips()}", "validation.metric=loss"),
        *(f"trainer.max_steps={size.num_steps}", f"trainer.val_check_interval={size.num_steps}"),
        f"teacher.max_hours={size.replay_hours}",
        *settings,
    )
    return json.loads((out / "report.json").read_text())


def by_step(run: Path, column: str) -> dict[int, float]:
    """A column of metrics.csv. A step that was skipped has no loss."""
    with (run / "metrics.csv").open() as file:
        return {int(row["step"]): float(row[column]) for row in csv.DictReader(file) if row.get(column)}


def _learning(bench: Bench, run: Path, report: dict[str, Any], what: str) -> Iterator[Figure]:
    # fp16 skips some steps, while it finds the scale of its loss.
    num_taken = len(by_step(run, "train_loss"))
    yield Figure(f"{what}: steps not skipped", num_taken, at_least=bench.size.num_steps // 2)
    first, last = (report["history"][index]["loss"] or math.nan for index in (0, -1))
    yield Figure(f"{what}: fall in validation loss, %", 100 * (1 - last / first), at_least=_MIN_FALL_IN_LOSS)


def train_and_resume(bench: Bench, out: Path, precision: str) -> Iterator[Figure]:
    """The run crashes some steps after a checkpoint. Continued, it must take those steps as it did before."""
    if precision not in bench.half_precisions:
        raise Skipped(f"This card has no {precision}.")
    saved, crashed = bench.size.num_steps // 2, bench.size.num_steps - 1
    model = bench.whisper("turbo")
    settings = ["recipe=lora", f"trainer.precision={_LIGHTNING_PRECISIONS[precision]}"]
    settings += [f"checkpoint.every_n_steps={saved}", "model.blend=0.7", f"optim.lr={bench.size.lr}"]
    with suppress(Crashed):
        crash = f"callbacks.crash._target_={__name__}.Crash", f"callbacks.crash.step={crashed}"
        train(bench, out, model, *settings, *crash)
    gc.collect()
    before = {step: loss for step, loss in by_step(out, "train_loss").items() if step > saved}
    # A run that began afresh would have the same losses, but other timings in its first rows.
    first_rows = {step: s for step, s in by_step(out, "data_wait_seconds").items() if step <= saved}
    report = train(bench, out, model, *settings)
    after = by_step(out, "train_loss")
    has_continued = first_rows.items() <= by_step(out, "data_wait_seconds").items()
    gaps = [100 * abs(after.get(step, math.inf) / loss - 1) for step, loss in before.items()]
    yield from _learning(bench, out, report, "turbo, LoRA")
    yield Figure("replayed audio, s", report["replay_seconds"], at_least=1)
    yield Figure("adapters written", int(report["has_adapter"]), at_least=1)
    yield Figure("steps taken again from the checkpoint", len(gaps) * has_continued, at_least=1)
    yield Figure("their largest change in loss, %", max(gaps, default=math.nan), at_most=_MAX_RESUME_GAP)


def train_canary(bench: Bench, out: Path) -> Iterator[Figure]:
    report = train(bench, out, bench.canary(), "recipe=[lora,plain]", "trainer.precision=16-mixed")
    yield from _learning(bench, out, report, "Canary-1B, LoRA, fp16")


def _within(bench: Bench, out: Path, name: str, gigabytes: int, *settings: str) -> Iterator[Figure]:
    """Batches grow with the free memory. So the card is capped, and a stage that needs more fails."""
    if bench.has_card:
        total = torch.cuda.get_device_properties(bench.device).total_memory
        if total < gigabytes * 1e9:
            raise Skipped(f"This card has less than {gigabytes} GB.")
        torch.cuda.set_per_process_memory_fraction(gigabytes * 1e9 / total)
    report = train(bench, out, bench.whisper(name), *settings)
    yield from _learning(bench, out, report, name)
    for stage, peak in report["peak_memory_gb"].items():
        yield Figure(f"peak of {stage}, GB", peak, at_most=gigabytes if bench.has_card else None)


def lora_within_8_gb(bench: Bench, out: Path) -> Iterator[Figure]:
    return _within(bench, out, "large-v3", 8, "recipe=lora", f"optim.lr={bench.size.lr}")


def whole_within_14_gb(bench: Bench, out: Path) -> Iterator[Figure]:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise Skipped("The 8-bit optimiser needs `pip install bitsandbytes`.")
    return _within(bench, out, "turbo", 14, "optim=adamw8bit", f"optim.lr={bench.size.lr / 10}")
