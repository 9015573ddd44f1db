"""Measures each step over all ranks, for metrics.csv, the progress line and the loader's profile."""

import csv
import io
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
import torch
from lightning import Callback, LightningModule, Trainer

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import where_is
from nemo_like.data.loader import SampledBatch
from nemo_like.data.loading import load_audio
from nemo_like.errors import InputError, first_line
from nemo_like.files import read_json, require_version, write_json, write_lines, writing
from nemo_like.logging import Progress
from nemo_like.training import ranks, validation
from nemo_like.training.config import LoggerSettings, Settings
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


class ThroughputMonitor(Callback):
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
        self._sources = [f"share/{part.name}" for part in data.train_corpus.index.sources]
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


def _line(cells: Iterable[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(cells)
    return text.getvalue()


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: list[str] = []

    def _read(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        # A kill can leave the last line short.
        lines = self.path.read_text(encoding="utf-8-sig", errors="replace").split("\n")[:-1]
        rows = (row for row in csv.DictReader(lines) if (row.get("step") or "").isdigit())
        return [{name: value for name, value in row.items() if name and value} for row in rows]

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        lines = (_line(row.get(name) for name in self._columns) for row in rows)
        write_lines(self.path, [_line(self._columns), *lines])

    def rewind(self, step: int, last_validated: int) -> None:
        """Drops what a run logged after its checkpoint, since it will be logged again."""
        limits = {False: step, True: last_validated}
        self._rewrite([row for row in self._read() if int(row["step"]) <= limits["val_wer" in row]])

    def append(self, row: Mapping[str, Any]) -> None:
        if not row.keys() <= set(self._columns):
            self._rewrite([*self._read(), dict(row)])
            return
        with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
            file.write(_line(row.get(name) for name in self._columns) + "\n")

    def sync(self) -> None:
        """Before a checkpoint, which must not outlive the rows that lead up to it."""
        with writing(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())


FORMAT_VERSION = 1
_ADDRESS_FILE = "wandb.json"


def require_logger(name: str) -> None:
    if name == "wandb" and find_spec("wandb") is None:
        raise InputError("logger=wandb needs its package. Run: pip install 'nemo_like[wandb]'")


class Tracker:
    """Only the first rank starts it. Until then, and with any other logger, it does nothing."""

    def __init__(
        self, options: LoggerSettings, module: SpeechModule, data: SpeechDataModule, folder: Path
    ) -> None:
        self._options, self._module, self._data, self._folder = options, module, data, folder
        self._run: Any = None
        self._first_step = 0

    def _earlier_address(self) -> dict[str, Any]:
        """The W&B run to continue, unless the settings now name another project or team."""
        if not (path := self._folder / _ADDRESS_FILE).exists():
            return {}
        stored = read_json(path)
        require_version(stored, FORMAT_VERSION, path)
        address = {key: stored.get(key) for key in ("id", "project", "entity")}
        asked = {"project": self._options.project, "entity": self._options.entity}
        has_moved = any(value and address[key] not in (None, value) for key, value in asked.items())
        return {} if has_moved else {key: value for key, value in address.items() if value}

    def start(self, settings: Settings, *, is_resumed: bool) -> None:
        if self._options.name != "wandb":
            return
        import wandb

        options, earlier = self._options, self._earlier_address() if is_resumed else {}
        address: dict[str, Any] = {"project": options.project, "entity": options.entity} | earlier
        try:
            # What is None here is left to W&B's own variables, such as WANDB_PROJECT and WANDB_MODE.
            self._run = wandb.init(
                **address,
                resume="allow" if earlier else None,
                name=options.run_name,
                mode="offline" if options.offline else None,
                dir=str(self._folder),
                config=asdict(settings),
                allow_val_change=True,
                # A run of the caller's own stays open, and the terminal stays with the progress bar.
                reinit="create_new",
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise InputError(
                f"W&B did not start ({first_line(error)}). Run `wandb login`, or set logger.offline=true."
            ) from error
        self._first_step = self._run.step
        address = {key: getattr(self._run, key) or None for key in ("id", "project", "entity")}
        write_json(self._folder / _ADDRESS_FILE, {"format_version": FORMAT_VERSION, **address})

    @cached_property
    def _samples(self) -> dict[str, np.ndarray]:
        """The same rows at each validation, spread over the data. A long recording is heard only at first."""
        rows, samples = self._data.val_rows, {}
        places = np.linspace(0, len(rows) - 1, min(self._options.num_samples, len(rows))).round().astype(int)
        for number in rows[places].tolist():
            if (cut := self._data.val_corpus[number].cut) is not None:
                with suppress(InputError):  # Validation has named the row already.
                    audio = load_audio(cut)[: self._module.model.network.encoder.max_samples]
                    samples[where_is(cut)] = audio.copy()
        return samples

    def _table(self) -> Any:
        import wandb

        assert self._module.last_validation is not None
        rows = [
            [wandb.Audio(self._samples[u.where], sample_rate=SAMPLE_RATE), u.reference, u.prediction]
            for u in self._module.last_validation.utterances
            if u.where in self._samples
        ]
        return wandb.Table(columns=["audio", "reference", "prediction"], data=rows)

    def log(self, row: Mapping[str, Any]) -> None:
        """Takes a row of metrics.csv."""
        # W&B cannot rewind. It already has the steps that a resumed run repeats.
        if self._run is None or row["step"] < self._first_step:
            return
        figures = {name: value for name, value in row.items() if name != "step"}
        is_validation = "val_wer" in row
        if is_validation and self._samples:
            figures["val_samples"] = self._table()
        # A step stays open for its validation, if it has one.
        self._run.log(figures, step=row["step"], commit=is_validation)

    def summarize(self, report: Mapping[str, Any]) -> None:
        """W&B would show only the last step's figures, and the model that is kept is the best one."""
        if self._run is None:
            return
        self._run.summary["best_step"] = report["best_step"]
        for data in ("validation", "test", "joined", "general"):
            usual = "drift" if data == "validation" and report["verdict"] == "taught" else "wer"
            measure = (report.get(data) or {}).get("measure", usual)
            for moment in ("before", "after"):
                if (wer := ((report.get(data) or {}).get(moment) or {}).get("wer")) is not None:
                    self._run.summary[f"{data}_{measure}_{moment}"] = wer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._run is not None:
            self._run.finish(exit_code=int(kind is not None))
            self._run = None
