"""Measures each step over all ranks, for metrics.csv, the progress line and the loader's profile."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import psutil
import torch
from lightning import Callback, LightningModule, Trainer

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.loader import SampledBatch
from nemo_like.logging import Progress
from nemo_like.training import ranks, validation
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.module import SpeechModule

STAGES = ("read", "decode", "resample", "augment", "tokenise", "collate")


def _peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


class Meters(Callback):
    """`log` is given a row for each step and each validation, on the first rank."""

    def __init__(
        self,
        module: SpeechModule,
        data: SpeechDataModule,
        log: Callable[[Mapping[str, Any]], None],
        *,
        shows: bool,
    ) -> None:
        self._module, self._data, self._log, self._shows = module, data, log, shows
        self._sources = [f"share/{part.name}" for part in data.train_corpus.collection.parts]
        self._names = ["audio", "padded", "waited", "seconds", *STAGES, *self._sources]
        # This rank's in this step; all ranks' since the last row; and all ranks' since the start.
        self._own: dict[str, float] = dict.fromkeys(self._names, 0.0)
        self._unlogged: Counter[str] = Counter()
        self._total: Counter[str] = Counter()
        self._training: Progress | None = None
        self._validating: Progress | None = None
        self._loss = math.nan

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._module.progress is not None
        step, total = self._module.progress()
        self._training = Progress("Training", int(total), done=int(step), enabled=self._shows)
        self._mark, self._since = self._data.sampler_state, time.monotonic()

    def _lap(self) -> float:
        earlier, self._since = self._since, time.monotonic()
        self._own["seconds"] += self._since - earlier
        return self._since - earlier

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._own["waited"] += self._lap()

    def resume_clock(self) -> None:
        """After a pause that is neither training nor waiting for data."""
        self._since = time.monotonic()

    def _row(self, trainer: Trainer) -> dict[str, Any]:
        sums, step, ranks_seconds = self._unlogged, self._module.last_step, self._unlogged["seconds"]
        seconds, num_rows = ranks_seconds / trainer.world_size, sum(sums[name] for name in self._sources)
        measured = {
            "audio_seconds_per_second": sums["audio"] / seconds,
            "tokens_per_second": sums["tokens"] / seconds,
            "padding_share": 1 - sums["audio"] / sums["padded"] if sums["padded"] else 0.0,
            "data_wait_seconds": sums["waited"] / trainer.world_size,
            "peak_memory_gb": ranks.reduce(trainer, [_peak_memory_gb(self._module.device)], "max")[0],
            **{name: sums[name] / max(num_rows, 1) for name in self._sources},
        }
        row = {
            "step": trainer.global_step,
            "epoch": self._mark.epoch,
            "batches": self._data.sampler_state.position,
        }
        trained = {} if step.loss is None else {"train_loss": step.loss, "grad_norm": step.grad_norm}
        counted = {"lr": step.lr, "tokens": sums["tokens"]}
        return row | trained | counted | {name: float(f"{value:.4g}") for name, value in measured.items()}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: SampledBatch, batch_idx: int
    ) -> None:
        own, lengths = self._own, batch.audio_lens
        if len(lengths):
            longest = self._module.model.network.encoder.padded_samples(lengths, self._module.window).max()
            own["audio"] += int(lengths.sum()) / SAMPLE_RATE
            own["padded"] += len(lengths) * int(longest) / SAMPLE_RATE
        for name, amount in [*batch.seconds.items(), *((self._sources[index], 1) for index in batch.sources)]:
            own[name] += amount
        self._lap()
        if batch.sampler_state is None or batch.sampler_state.position == self._mark.position:
            return
        sums = dict(zip(own, ranks.reduce(trainer, list(own.values()), "sum"), strict=True))
        self._own = dict.fromkeys(self._names, 0.0)
        for counter in (self._unlogged, self._total):
            counter.update(sums | {"tokens": self._module.last_step.num_targets})
        if trainer.global_step % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            row, self._unlogged = self._row(trainer), Counter()
            if trainer.is_global_zero:
                self._log(row)
        self._show(int(batch.sampler_state.step) - int(self._mark.step), trainer.world_size)
        self._mark = batch.sampler_state

    def _show(self, num_steps: int, num_ranks: int) -> None:
        assert self._training is not None and self._module.progress is not None
        is_first, (step, total) = math.isnan(self._loss), self._module.progress()
        if (loss := self._module.last_step.loss) is not None:
            self._loss = loss if is_first else 0.8 * self._loss + 0.2 * loss
        rate = self._total["audio"] / self._total["seconds"] * num_ranks
        detail = f"loss {self._loss:.3f}  {rate:.0f} s of audio/s"
        self._training.advance(num_steps, detail, always=is_first or step >= total)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._validating = Progress("Validating", int(sum(counts)), enabled=self._shows)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        assert self._validating is not None
        self._validating.advance()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._validating is not None and self._module.last_validation is not None
        self._validating.close()
        if trainer.is_global_zero:
            mark = self._data.sampler_state
            epoch = mark.epoch - (mark.epoch > 0 and not mark.epoch_step)  # That of the step before.
            row = {"step": trainer.global_step, "epoch": epoch, "batches": mark.position}
            self._log(row | validation.logged_figures(self._module.last_validation.scores))

    def close(self) -> None:
        for progress in filter(None, (self._validating, self._training)):
            progress.close()

    def profile(self) -> dict[str, float]:
        """Seconds, summed over the ranks: in each stage of loading, waiting for data, and in all."""
        names = {stage: stage for stage in STAGES} | {"waited": "waited", "training": "seconds"}
        return {name: round(self._total[key], 6) for name, key in names.items()}
