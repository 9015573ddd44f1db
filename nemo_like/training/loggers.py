"""A run's figures: the callback that measures each step, and the loggers for metrics.csv and W&B."""

import csv
import io
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only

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
from nemo_like.training.peaks import StagePeaks
from nemo_like.training.run_folder import RunFolder

_LOADING_STAGES = ("read", "decode", "resample", "augment", "tokenise", "collate")
_WANDB_FORMAT_VERSION = 1
# What identifies a run on W&B.
_WANDB_ADDRESS = ("id", "project", "entity")


class ThroughputMonitor(Callback):
    """Measures each step over all ranks, shows the progress, and gives every logger a row for it.

    A validation gets a row too. The rows also hold the module's loss and scores, because Lightning would
    pass those on in single precision, only after the step's checkpoint, and never for the starting model.
    So this callback must come before the one that saves checkpoints.
    """

    # SpeechModule looks for this, so that no logger gets a figure twice.
    logs_module_figures = True

    def __init__(
        self, module: SpeechModule, data: SpeechDataModule, peaks: StagePeaks, *, shows_progress: bool
    ) -> None:
        self._module, self._data, self._peaks, self._shows_progress = module, data, peaks, shows_progress
        self._sources = [f"share/{source.name}" for source in data.train_corpus.index.sources]
        self._names = ["audio", "padded", "waited", "seconds", *_LOADING_STAGES, *self._sources]
        # Sums by those names: this rank's in this step, then all ranks' since the last row and in all.
        self._in_step: dict[str, float] = dict.fromkeys(self._names, 0.0)
        self._since_row: Counter[str] = Counter()
        self._since_start: Counter[str] = Counter()
        self._training_bar: Progress | None = None
        self._validation_bar: Progress | None = None
        self._smoothed_loss = math.nan

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step, total = self._data.sampler.state.step, self._data.sampler.total_steps
        self._training_bar = Progress("Training", int(total), done=int(step), enabled=self._shows_progress)
        self._step_start = self._data.sampler.state
        self.resume_clock()

    def resume_clock(self) -> None:
        """Call it after a pause that is neither training nor waiting for data."""
        self._lap_start = time.monotonic()

    def _lap(self) -> float:
        earlier, self._lap_start = self._lap_start, time.monotonic()
        self._in_step["seconds"] += self._lap_start - earlier
        return self._lap_start - earlier

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._in_step["waited"] += self._lap()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: SampledBatch, batch_idx: int
    ) -> None:
        self._count_batch(batch)
        self._lap()
        step_end = batch.sampler_state  # Only a step's last batch has one.
        if step_end is None:
            return
        totals = ranks.reduce(trainer, list(self._in_step.values()), "sum")
        sums = dict(zip(self._names, totals, strict=True)) | {"tokens": self._module.last_step.num_targets}
        self._in_step = dict.fromkeys(self._names, 0.0)
        self._since_row.update(sums)
        self._since_start.update(sums)
        if trainer.global_step % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self._log(trainer, self._step_start.epoch, self._step_figures(trainer))
            self._since_row.clear()
        self._show(int(step_end.step) - int(self._step_start.step), trainer.world_size)
        self._step_start = step_end

    def _count_batch(self, batch: SampledBatch) -> None:
        sums, lengths = self._in_step, batch.audio_lens
        if len(lengths):
            longest = self._module.model.network.encoder.padded_samples(lengths, self._module.window).max()
            sums["audio"] += int(lengths.sum()) / SAMPLE_RATE
            sums["padded"] += len(lengths) * int(longest) / SAMPLE_RATE
        for stage, seconds in batch.seconds.items():
            sums[stage] += seconds
        for source in batch.sources:
            sums[self._sources[source]] += 1

    def _step_figures(self, trainer: Trainer) -> dict[str, Any]:
        sums, step = self._since_row, self._module.last_step
        seconds, num_rows = sums["seconds"] / trainer.world_size, sum(sums[name] for name in self._sources)
        measured = {
            "audio_seconds_per_second": sums["audio"] / seconds,
            "tokens_per_second": sums["tokens"] / seconds,
            "padding_share": 1 - sums["audio"] / sums["padded"] if sums["padded"] else 0.0,
            "data_wait_seconds": sums["waited"] / trainer.world_size,
            "peak_memory_gb": ranks.reduce(trainer, [self._peaks.highest()], "max")[0],
            **{name: sums[name] / max(num_rows, 1) for name in self._sources},
        }
        trained = {} if step.loss is None else {"train_loss": step.loss, "grad_norm": step.grad_norm}
        rounded = {name: float(f"{value:.4g}") for name, value in measured.items()}
        return trained | {"lr": step.lr, "tokens": sums["tokens"]} | rounded

    def _log(self, trainer: Trainer, epoch: int, figures: dict[str, Any]) -> None:
        row = {"epoch": epoch, "batches": self._data.sampler.state.position, **figures}
        for logger in trainer.loggers:
            logger.log_metrics(dict(row), step=trainer.global_step)
            logger.save()

    def _show(self, num_steps: int, num_ranks: int) -> None:
        assert self._training_bar is not None
        is_first, sampler = math.isnan(self._smoothed_loss), self._data.sampler
        if (loss := self._module.last_step.loss) is not None:
            self._smoothed_loss = loss if is_first else 0.8 * self._smoothed_loss + 0.2 * loss
        speed = self._since_start["audio"] / self._since_start["seconds"] * num_ranks
        detail = f"loss {self._smoothed_loss:.3f}  {speed:.1f} s of audio/s"
        self._training_bar.advance(
            num_steps, detail, always=is_first or sampler.state.step >= sampler.total_steps
        )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        counts = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._validation_bar = Progress("Validating", int(sum(counts)), enabled=self._shows_progress)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        assert self._validation_bar is not None
        self._validation_bar.advance()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._validation_bar is not None and self._module.last_validation is not None
        self._validation_bar.close()
        state = self._data.sampler.state
        has_just_ended_epoch = state.epoch > 0 and not state.epoch_step
        figures = validation.logged_figures(self._module.last_validation.scores)
        self._log(trainer, state.epoch - has_just_ended_epoch, figures)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for bar in filter(None, (self._validation_bar, self._training_bar)):
            bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)

    def profile(self) -> dict[str, float]:
        """Seconds, summed over the ranks: in each stage of loading, waiting for data, and in all."""
        names = {stage: stage for stage in _LOADING_STAGES} | {"waited": "waited", "training": "seconds"}
        return {name: round(self._since_start[key], 6) for name, key in names.items()}


def _is_validation(row: Mapping[str, Any]) -> bool:
    return "val_wer" in row or "val_agreement" in row


class ResumableCSVLogger(CSVLogger):
    """Writes a run's metrics.csv, and continues it when the run resumes.

    Lightning's writer deletes the file that it finds, and can lose it to a kill while it adds a column. So
    this logger writes the rows itself, each as it comes.
    """

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder.path, name="", version="")
        self._path, self._lock = folder.metrics, folder.lock
        self._columns: list[str] = []

    @property
    def experiment(self) -> Any:
        return self

    def log_hyperparams(self, params: Any = None) -> None:
        """The run's config.yaml has them."""

    def save(self) -> None:
        """No row is held back."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not metrics:
            return
        self._lock.require_held()
        row = {name: v.item() if isinstance(v, torch.Tensor) else v for name, v in metrics.items()}
        row["step"] = step
        if row.keys() <= set(self._columns):
            with writing(self._path), self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(_csv_line(map(row.get, self._columns)) + "\n")
        else:
            self._rewrite([*read_metrics(self._path), row])

    def rewind(self, step: int, last_validated: int) -> None:
        """Drops the rows after a checkpoint's `step` and its last validation, since they will come again."""
        rows = read_metrics(self._path)
        self._rewrite([r for r in rows if int(r["step"]) <= (last_validated if _is_validation(r) else step)])

    def sync(self) -> None:
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        lines = (_csv_line(map(row.get, self._columns)) for row in rows)
        write_lines(self._path, [_csv_line(self._columns), *lines])


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The rows of a metrics.csv, without their empty cells."""
    if not path.exists():
        return []
    # A kill can leave the last line short.
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")[:-1]
    rows = (row for row in csv.DictReader(lines) if (row.get("step") or "").isdigit())
    return [{name: value for name, value in row.items() if name and value} for row in rows]


def _csv_line(cells: Iterable[Any]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(cells)
    return text.getvalue()


class ResumableWandbLogger(WandbLogger):
    """Logs to the W&B run that wandb.json names, and adds a table of samples to each validation.

    W&B's step is the run's own step, where Lightning's logger would count its calls.
    """

    def __init__(
        self,
        options: LoggerSettings,
        folder: RunFolder,
        module: SpeechModule,
        data: SpeechDataModule,
        *,
        is_resumed: bool,
    ) -> None:
        super().__init__(name=options.run_name, save_dir=folder.path, project=options.project)
        self._options, self._folder, self._is_resumed = options, folder, is_resumed
        self._module, self._data = module, data
        self._run: Any = None
        # The first step that W&B lacked at the start, and the earliest that it still takes figures for.
        self._first_step = self._open_step = 0

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """The W&B run. Lightning's own way to start one would take over a run that the caller has open."""
        if self._run is None:
            self._run = self._start_run()
            self._first_step = self._open_step = self._run.step
        return self._run

    def _start_run(self) -> Any:
        import wandb

        options, earlier = self._options, self._earlier_address()
        address: dict[str, Any] = {"project": options.project, "entity": options.entity} | earlier
        self._folder.mark_as_run()
        try:
            # What is None here is left to W&B's own variables, such as WANDB_PROJECT and WANDB_MODE.
            return wandb.init(
                **address,
                resume="allow" if earlier else None,
                name=options.run_name,
                mode="offline" if options.offline else None,
                dir=self.save_dir,
                reinit="create_new",
                settings=wandb.Settings(console="off"),  # The terminal stays with the progress bar.
            )
        except wandb.Error as error:
            raise InputError(
                f"W&B did not start ({first_line(error)}). Run `wandb login`, or set logger.offline=true."
            ) from error

    def _earlier_address(self) -> dict[str, Any]:
        """The W&B run to continue, unless the settings now name another project or entity."""
        if not self._is_resumed or not (path := self._folder.wandb_run).exists():
            return {}
        stored = read_json(path)
        require_version(stored, _WANDB_FORMAT_VERSION, path)
        address = {key: stored[key] for key in _WANDB_ADDRESS if stored.get(key)}
        asked = {"project": self._options.project, "entity": self._options.entity}
        has_moved = any(value and address.get(key, value) != value for key, value in asked.items())
        return {} if has_moved else address

    def log_settings(self, settings: Settings) -> None:
        """Sends the run's settings, and writes wandb.json."""
        self.experiment.config.update(asdict(settings), allow_val_change=True)
        address = {key: getattr(self.experiment, key) or None for key in _WANDB_ADDRESS}
        write_json(self._folder.wandb_run, {"format_version": _WANDB_FORMAT_VERSION, **address})

    def log_hyperparams(self, params: Any) -> None:
        """The settings have the module's arguments, and some of their names would clash."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        step = self._module.global_step  # A callback may count its steps in another way.
        # W&B cannot rewind. It already has the steps that a resumed run repeats.
        if not metrics or step < self._first_step:
            return
        if (is_validation := _is_validation(metrics)) and self._samples:
            metrics = {**metrics, "val_samples": self._sample_table()}
        # A step stays open for its validation, if it has one. What comes later joins the next step.
        step = max(step, self._open_step)
        self.experiment.log(dict(metrics), step=step, commit=is_validation)
        self._open_step = step + is_validation

    @cached_property
    def _samples(self) -> dict[str, np.ndarray]:
        """The audio of some validation rows, spread over the data. A long one is cut to the first window."""
        rows, samples = self._data.val_rows, {}
        places = np.linspace(0, len(rows) - 1, min(self._options.num_samples, len(rows))).round().astype(int)
        for number in rows[places].tolist():
            if (cut := self._data.val_corpus[number].cut) is not None:
                with suppress(InputError):  # Validation has named the row already.
                    audio = load_audio(cut)[: self._module.model.network.encoder.max_samples]
                    samples[where_is(cut)] = audio.copy()
        return samples

    def _sample_table(self) -> Any:
        import wandb

        assert self._module.last_validation is not None
        rows = [
            [wandb.Audio(self._samples[u.where], sample_rate=SAMPLE_RATE), u.reference, u.prediction]
            for u in self._module.last_validation.utterances
            if u.where in self._samples
        ]
        return wandb.Table(columns=["audio", "reference", "prediction"], data=rows)

    def summarize(self, report: Mapping[str, Any]) -> None:
        """Puts the kept model's figures in the summary, where W&B would show only the last step's."""
        summary = self.experiment.summary
        summary["best_step"] = report["best_step"]
        for name in ("validation", "test", "joined", "general"):
            entry = report.get(name) or {}
            is_against_teacher = name == "validation" and report["verdict"] == "taught"
            measure = "drift" if is_against_teacher else entry.get("measure", "wer")
            for moment in ("before", "after"):
                scores = entry.get(moment) or {}
                if (rate := scores.get(measure, scores.get("wer"))) is not None:
                    summary[f"{name}_{measure}_{moment}"] = rate

    def close(self, *, has_failed: bool) -> None:
        if self._run is not None:
            self._run.finish(exit_code=int(has_failed))


def require_logger(name: str) -> None:
    if name == "wandb" and find_spec("wandb") is None:
        raise InputError("logger=wandb needs its package. Run: pip install 'nemo_like[wandb]'")


class RunLoggers:
    """The loggers that a run brings to its Trainer, and what it must tell them beyond Lightning's calls.

    Use it as a context, which ends the W&B run. Every rank calls `attach`, and only the first the others.
    """

    def __init__(
        self,
        options: LoggerSettings,
        folder: RunFolder,
        module: SpeechModule,
        data: SpeechDataModule,
        *,
        is_resumed: bool,
    ) -> None:
        self.csv, self._wandb = ResumableCSVLogger(folder), None
        if options.name == "wandb":
            self._wandb = ResumableWandbLogger(options, folder, module, data, is_resumed=is_resumed)

    def attach(self, trainer: Trainer) -> None:
        """Starts W&B, and adds it before `csv`. The Trainer would start it before the memory probe."""
        if self._wandb is not None:
            _ = self._wandb.experiment
            trainer.loggers.insert(trainer.loggers.index(self.csv), self._wandb)

    def start(self, settings: Settings, *, step: int, last_validated: int) -> None:
        """Readies them to go on from the checkpoint of `step`. Both steps are -1 for a new run."""
        self.csv.rewind(step, last_validated)
        if self._wandb is not None:
            self._wandb.log_settings(settings)

    def sync(self) -> None:
        """Call it before a checkpoint, which must not outlive the rows that lead up to it."""
        self.csv.sync()

    def summarize(self, report: Mapping[str, Any]) -> None:
        if self._wandb is not None:
            self._wandb.summarize(report)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._wandb is not None:
            self._wandb.close(has_failed=kind is not None)
