"""`train`: from settings to a better model, with the figures that show it."""

import dataclasses
import itertools
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import Logger

from nemo_like.data.sampler import Feed
from nemo_like.errors import InputError
from nemo_like.files import read_json, require_version, write_json
from nemo_like.logging import clock, counted, is_first_process, notice, printable
from nemo_like.training import defaults, ranks
from nemo_like.training import report as reporting
from nemo_like.training.callbacks import Schedule, Steering, epoch_limit, length_of, seconds_of
from nemo_like.training.checkpoint import AtomicCheckpointIO, BestModelCheckpoint
from nemo_like.training.compose import (
    Command,
    Overrides,
    Paths,
    as_paths,
    config_layers,
    make_callbacks,
    make_loggers,
)
from nemo_like.training.config import Settings
from nemo_like.training.identity import LENGTH_SETTINGS, differences, inherited_settings, is_same_run
from nemo_like.training.loggers import RunLoggers, ThroughputMonitor, require_logger
from nemo_like.training.memory import MemoryProbe
from nemo_like.training.preparation import Prepared, prepare
from nemo_like.training.report import finish_run
from nemo_like.training.retention import FinalEvaluator
from nemo_like.training.run_folder import RunFolder
from nemo_like.training.trainer import build_trainer, fill_defaults, lightning_session


class _Plan(NamedTuple):
    prepared: Prepared
    # The Trainer's, and a Trainer that only shows what they mean.
    options: dict[str, Any]
    trial: Trainer
    callbacks: list[Callback]
    loggers: list[Logger]


def train(
    *overrides: Overrides,
    config: Paths = None,
    config_dir: Paths = None,
    overwrite: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Runs `nemo-like train`, and returns what it writes to report.json.

    Settings are `"key=value"` strings, mappings with dotted or nested keys, or keywords. They outrank those
    in the YAML file or files `config`. The same call again continues the run, or returns its report if it
    finished. A run that continues keeps the settings that it learns with, where the call leaves them out.
    With `overwrite`, a run that differs from the one in `out` starts afresh in its place. `config_dir` has
    config groups of your own.
    """
    with lightning_session(), ExitStack() as stack:
        command = Command(*config_layers(config), *overrides, settings, config_dir=config_dir)
        if command.is_quick_trial:
            out = stack.enter_context(tempfile.TemporaryDirectory(prefix="nemo_like-"))
        else:
            out = str(command.out or command.settings().out)
        folder = RunFolder(Path(out).expanduser())
        folder.require_ours(overwrite=overwrite)
        run = _open_run(command, folder, overwrite=overwrite)
        if run.record is None:
            folder.require_no_input(itertools.chain(as_paths(config), run.prepared.files()))
        report = run.carry_out()
    if command.is_quick_trial:
        notice("trainer.fast_dev_run: training and validation work. Nothing was saved.")
    elif is_first_process():
        print("\n".join(map(printable, reporting.describe(report, folder.path))), flush=True)
    return report


def _open_run(command: Command, folder: RunFolder, *, overwrite: bool) -> "_Run":
    """The run in `folder`, or a new one if there is none, or if it differs and may be replaced."""
    if (record := folder.read_record()) is None:
        folder.require_writable()

    def plan(earlier: dict[str, Any] | None) -> _Plan:
        settings, options, trial = _settle(command, earlier)
        require_logger(settings.logger.name)
        added = make_callbacks(settings.callbacks), make_loggers(settings.logger.options, folder.path)
        labels, is_unsifted = (folder.labels, earlier["is_unsifted"]) if earlier else (None, False)
        prepared = prepare(settings, trial.strategy.root_device, labels, is_unsifted=is_unsifted)
        return _Plan(prepared, options, trial, *added)

    if record is None or not overwrite:
        return _Run(plan(record), folder, record, is_resumed=record is not None)
    # A run that may be replaced passes nothing on, unless it began with the defaults of another release.
    for earlier in [record, None] if record["is_unsifted"] else [None]:
        planned = plan(earlier)
        if is_resumed := folder.has_state() and is_same_run(record, planned.prepared.identity):
            break
    return _Run(planned, folder, record, is_resumed=is_resumed)


def _settle(command: Command, record: dict[str, Any] | None) -> tuple[Settings, dict[str, Any], Trainer]:
    """The settings, and what `fill_defaults` makes of the trainer's."""
    settings = command.settings(None if record is None else inherited_settings(record, command))
    options, trial = fill_defaults(settings.trainer)
    # Accumulation stands in for ranks, so it holds only for as many as the run began with.
    key = "accumulate_grad_batches"
    if record and record["pace"]["num_ranks"] == trial.world_size and not command.sets(f"trainer.{key}"):
        settings.trainer[key] = record["pace"]["accumulation"]
        options, trial = fill_defaults(settings.trainer)
    return settings, options, trial


class _Run:
    def __init__(
        self, plan: _Plan, folder: RunFolder, found: dict[str, Any] | None, *, is_resumed: bool
    ) -> None:
        """`found` is the record of the run in `folder`, which is either resumed or replaced."""
        prepared, self.options, self.trial, self.callbacks, self.loggers = plan
        self.prepared, self.folder, self.found = prepared, folder, found
        self.record = record = found if is_resumed else None
        self.settings, self.module, self.data = prepared.settings, prepared.module, prepared.data
        if record is not None and (changes := differences(record, prepared.identity)):
            raise self._another_run(changes)
        self.pace = self._first_pace()
        self.lock, self.checkpoint_io = folder.lock, AtomicCheckpointIO(folder)
        self.keeper = BestModelCheckpoint(folder, self.settings)
        shows = self.options.get("enable_progress_bar", True)
        self.meters = ThroughputMonitor(self.module, self.data, shows_progress=shows)
        self.run_loggers = RunLoggers(
            self.settings.logger, folder, self.module, self.data, is_resumed=is_resumed
        )
        self.steering = Steering(self.settings, self.data, self.keeper, self._save)
        self.feed = self._plan()

    def _another_run(self, found: list[str]) -> InputError:
        return InputError(
            f"{self.folder.path} holds another run: {'; '.join(found)}. "
            "Set out to a new folder, repeat that run's command to continue it, or add --overwrite."
        )

    def _first_pace(self) -> dict[str, Any]:
        """The ranks, accumulation and batch size that the run began with, in which its steps are counted."""
        if self.record is not None:
            return self.record["pace"]
        num_ranks, accumulation = self.trial.world_size, self.trial.accumulate_grad_batches
        duration = self.data.batching.usual_duration(self.module.window)
        return {"num_ranks": num_ranks, "accumulation": accumulation, "batch_duration": duration}

    def _plan(self) -> Feed:
        pace, options = self.pace, dict(self.options)
        for name in options.keys() & {"limit_train_batches", "val_check_interval"}:
            if isinstance(options[name], float):  # To Lightning 3.0 is a count, and 1.0 a share.
                options[name] = getattr(self.trial, name)
        feed = self.data.plan(
            self.module.window,
            pace["batch_duration"],
            pace["num_ranks"] * pace["accumulation"],
            limit=lambda num_batches: epoch_limit(options, pace["num_ranks"], num_batches),
        )
        self.max_epochs, total = length_of(self.settings, options, feed)
        feed.last_step = total
        self.steering.schedule = Schedule.of(options, feed, total, pace["accumulation"])
        self.module.progress = lambda: (self.data.sampler_state.step, total)
        return feed

    def _finished_report(self) -> dict[str, Any] | None:
        """None if the run has yet to finish, or is being extended."""
        if self.record is None:
            return None
        stored = {key.removeprefix("trainer."): self.record["settings"].get(key) for key in LENGTH_SETTINGS}
        before, now = length_of(self.settings, stored, self.feed)[1], self.feed.last_step
        if now < before:
            raise self._another_run(
                [f"it has {before:,} steps, and max_steps or max_epochs now gives {now:,}"]
            )
        if now > before and self.module.has_fixed_length:
            raise InputError(
                f"The scheduler of the run in {self.folder.path} was made for {before:,} steps, so it cannot "
                f"be extended. Start a new one from its model: set model.pretrained={self.folder.path}."
            )
        if now > before or not self.folder.report.exists():
            return None
        report = read_json(self.folder.report)
        require_version(report, reporting.FORMAT_VERSION, self.folder.report)
        has_more_time = seconds_of(self.options.get("max_time")) > seconds_of(self.record.get("max_time"))
        return None if report.get("stopped_by") == "max_time" and has_more_time else report

    def _announce(self, trainer: Trainer) -> None:
        data, model, batching = self.data, self.module.model, self.data.batching
        if self.settings.model.pretrained is None:
            vocabulary = model.network.decoder.config.vocab_size
            notice(f"A new model of {model.num_parameters:,} parameters and {vocabulary:,} tokens.")
        size = f"{counted(len(data.train_rows), 'row')} ({clock(batching.durations.sum())} of audio)"
        origin = f" held out by {data.held_out_by} ({self.folder.val_split})" if data.held_out_by else ""
        size = "a stream" if batching.is_sequential else size
        notice(f"Training on {size}, validating on {len(data.val_rows):,}{origin}.")
        if len(parts := data.train_corpus.index.sources) > 1:
            shares = (f"{part.name} {share:.1%}" for part, share in zip(parts, batching.shares, strict=True))
            notice(f"Shares of the rows drawn: {', '.join(shares)}.")
        if data.replay is not None:
            seconds = sum(example.seconds for example in data.replay.labels)
            notice(f"Replaying {counted(len(data.replay.labels), 'example')} ({clock(seconds)}) beside them.")
        trained = self.module.num_trained_parameters
        if trained != model.num_parameters:
            notice(f"Training {trained:,} parameters, {trained / model.num_parameters:.1%} of the model's.")
        window = f"with the {self.module.window} window, " if len(model.network.encoder.windows) > 1 else ""
        device = trainer.strategy.root_device
        devices = device if trainer.world_size == 1 else f"{trainer.world_size} {device.type} ranks"
        notice(
            f"{counted(int(self.feed.last_step), 'step')} of up to {self.pace['batch_duration']:g} s "
            f"a batch, at a peak rate of {self.module.lr:g}, {window}on {devices} in {trainer.precision}."
        )

    def _fit_memory(self, trainer: Trainer) -> None:
        has_own_memory, data = defaults.has_own_memory(trainer.strategy.root_device), self.settings.data
        is_auto = data.batch_duration == "auto" and self.record is None
        if is_auto and has_own_memory:
            probe = MemoryProbe(trainer, self.module, self.data)
            self.pace["batch_duration"] = probe.largest_fit(self.pace["batch_duration"], self.feed.step_size)
            self.feed = self._plan()
        elif is_auto:
            notice("data.batch_duration=auto measures only a GPU, so the default is used.")
        elif has_own_memory if data.probe_memory is None else data.probe_memory:
            probe = MemoryProbe(trainer, self.module, self.data)
            probe.require_fit(self.pace["batch_duration"], is_resumed=self.record is not None)

    def _begin(self, trainer: Trainer, _: object) -> None:
        """The model is on its device by now, and the ranks can agree on a batch size."""
        if len(steps := set(ranks.gather(trainer, self.resumed_step))) > 1:
            raise InputError(
                f"The ranks read different checkpoints in {self.folder.path} (steps {sorted(steps)}). "
                "Check that every node sees that folder, and repeat the command."
            )
        self._fit_memory(trainer)
        settings, data, history = self.settings, self.data, self.keeper.history
        if trainer.is_global_zero:
            resolved = dataclasses.replace(
                settings,
                data=dataclasses.replace(
                    settings.data, batch_duration=self.pace["batch_duration"], language=data.language
                ),
                optim=dataclasses.replace(settings.optim, lr=self.module.lr),
                trainer=self.options | {"max_epochs": self.max_epochs},
            )
            kept: dict[str, Any] = {"pace": self.pace, "max_time": self.options.get("max_time")}
            kept["has_trained"] = self.record is not None
            if self.record is None:
                self.folder.clear()
            self.folder.start(self.prepared.identity | kept, resolved)
            self.prepared.course.store.keep(self.folder.labels)
            last_validated = history[-1]["step"] if history else -1
            self.run_loggers.start(resolved, step=self.resumed_step, last_validated=last_validated)
            if data.held_out_by:
                self.folder.save_split(data.train_corpus, data.train_rows, data.val_rows)
        self._announce(trainer)
        if history:
            notice(f"Continuing from step {self.resumed_step}.")

    def _save(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            self.lock.require_held()
            self.run_loggers.sync()
        trainer.save_checkpoint(self.folder.last_checkpoint, weights_only=False)
        if trainer.is_global_zero:
            self.folder.note_trained()
            self.keeper.prune()
        self.meters.resume_clock()

    def _resume(self) -> int:
        """Readies the run for its newest checkpoint, and returns that one's step, or -1."""
        if self.record is None:
            return -1
        if (checkpoint := self.checkpoint_io.read_newest()) is None:
            raise InputError(
                f"The run in {self.folder.path} has no checkpoint left, so it cannot continue. "
                f"Start a new one from its model: set model.pretrained={self.folder.path}, and another out."
            )
        self.keeper.load_state_dict(checkpoint["callbacks"][self.keeper.state_key])
        self.data.load_state_dict(checkpoint[type(self.data).__qualname__])
        steering = self.steering
        steering.load_state_dict(checkpoint["callbacks"][steering.state_key])
        is_over = steering.schedule.is_over(self.data.sampler_state) or steering.stopped_by is not None
        # Lightning validates, and ends, only after a batch.
        self.data.leads_with_empty_step = is_over or steering.owes_validation
        if self.trial.is_global_zero:
            self.keeper.restore(self.module.model)
        return checkpoint["global_step"]

    def carry_out(self) -> dict[str, Any]:
        started, folder = time.monotonic(), self.folder
        if (report := self._finished_report()) is not None:
            limit = "max_time" if report.get("stopped_by") == "max_time" else "max_steps or max_epochs"
            notice(f"The run in {folder.path} has already finished. A larger {limit} extends it.")
            return report
        folder.require_writable()
        with ExitStack() as stack:
            if self.trial.is_global_zero:
                stack.enter_context(self.lock)
                stack.enter_context(self.run_loggers)
                if folder.read_record() != self.found:
                    raise InputError(f"Another run wrote to {folder.path} while this one started. Try again.")
                if self.callbacks or self.loggers:
                    folder.mark_as_run()
            self.resumed_step = self._resume()
            is_fresh = self.resumed_step < 0
            trainer = build_trainer(
                self.options,
                callbacks=[
                    LambdaCallback(on_fit_start=self._begin),
                    self.meters,
                    self.keeper,
                    *self.callbacks,
                    self.steering,
                ],
                logger=[*self.loggers, *self.run_loggers.all],
                plugins=[self.checkpoint_io],
                default_root_dir=folder.path,
                # The sanity check is the starting model's validation.
                num_sanity_val_steps=-1 if is_fresh else 0,
            )
            try:
                trainer.fit(self.module, self.data, ckpt_path=None if is_fresh else folder.last_checkpoint)
            finally:
                self.steering.signals.close()
            scores_more = trainer.is_global_zero and not self.options.get("fast_dev_run")
            course, starting_model = self.prepared.course, self.prepared.starting_model
            evaluator = FinalEvaluator(
                self.settings, self.module, self.data, course, starting_model, trainer.strategy.root_device
            )
            report = finish_run(evaluator, self.keeper, folder, evaluates=scores_more)
            report["stopped_by"] = self.steering.stopped_by
            report["loading"] = self.meters.profile() if self.data.profile else None
            report["seconds"] = round(time.monotonic() - started, 1)
            if trainer.is_global_zero:
                self.lock.require_held()
                write_json(folder.report, report)
                self.run_loggers.summarize(report)
        return report
