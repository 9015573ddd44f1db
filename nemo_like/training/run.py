"""`train`: one run, from its settings to a better model and the report that shows it.

A run builds the model, the module and the data module, and checks everything before it writes anything.
It then takes its folder, fits with Lightning from the start or from a checkpoint, and scores the result.
"""

import dataclasses
import itertools
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from nemo_like.data.sampler import GlobalBatchSize, TrainingLimits
from nemo_like.errors import InputError
from nemo_like.files import WriteError, read_json, require_version, write_json
from nemo_like.logging import is_first_process, notice, printable, warn
from nemo_like.model import Model
from nemo_like.training import ranks, summary
from nemo_like.training import report as reporting
from nemo_like.training.announcement import announce
from nemo_like.training.build_model import build_module, warn_of_text_faults
from nemo_like.training.callbacks import Checkpointing, Stopping, ValidationSchedule, seconds_of
from nemo_like.training.candidates import AdaptedCandidates, Candidates, WholeCandidates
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
from nemo_like.training.datamodule import RunContext, SpeechDataModule
from nemo_like.training.identity import differences, identify, inherited_settings, is_same_run
from nemo_like.training.loggers import RunLoggers, ThroughputMonitor, require_logger
from nemo_like.training.memory import MemoryFit, MemoryRelease, require_room
from nemo_like.training.optim import require_optimizer
from nemo_like.training.peaks import StagePeaks
from nemo_like.training.report_page import write_page
from nemo_like.training.resume import ResumeOnAnyRanks
from nemo_like.training.retention import FinalEvaluator, without_warnings
from nemo_like.training.run_folder import RunFolder
from nemo_like.training.sources import RunSources, source_defaults
from nemo_like.training.trainer import TrainerBuilder, lightning_session

# The default length: the steps to aim for, and the fewest and most passes over the data that may give them.
# A small corpus needs more passes to get enough steps, and overfits after too many.
_FINE_TUNING_LENGTH = (600, 2, 10)
# A teacher's mistakes are learnt by heart too, so a run on its labels is shorter than one on true text.
_TAUGHT_LENGTH = (120, 2, 10)
_NEW_MODEL_LENGTH = (3_000, 10, 100)
_NEW_MODEL_SPEED_CHANGE = 0.15

# The content of run.json.
_Record = dict[str, Any]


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
        if run.resumed is None:
            folder.require_no_input(
                itertools.chain(as_paths(config), run.sources.input_files(), run.data.input_files())
            )
        report = run.finished_report() or run.fit_and_report()
    if command.is_quick_trial:
        notice("trainer.fast_dev_run: training and validation work. Nothing was saved.")
    elif is_first_process():
        print("\n".join(map(printable, summary.describe(report, folder.path))), flush=True)
    return report


def _open_run(command: Command, folder: RunFolder, *, overwrite: bool) -> "_Run":
    """The run in `folder`, or a new one if there is none, or if it differs and may be replaced."""
    if (found := folder.read_record()) is None:
        folder.require_writable()
    # A run that may be replaced passes nothing on, unless it began with the defaults of another release.
    if found is not None and (found["is_unsifted"] or not overwrite):
        run = _Run(command, folder, found, inherits=True, overwrite=overwrite)
        if run.resumed is not None:
            return run
    return _Run(command, folder, found, inherits=False, overwrite=overwrite)


class _Run:
    """One command's work on a run. Making it reads and checks everything, and writes only to the cache.

    `found` is the record in `folder`. With `inherits`, it gives the settings that the command leaves out.
    `resumed` is that record if its run is continued, and None if this one starts afresh.
    """

    def __init__(
        self, command: Command, folder: RunFolder, found: _Record | None, *, inherits: bool, overwrite: bool
    ) -> None:
        self.folder, self.found = folder, found
        earlier = found if inherits else None
        self.settings, self.builder = _settle_settings(command, earlier)
        self.device = self.builder.preview.strategy.root_device
        if self.device.type == "cuda":  # Lightning does so later. Until then every rank would use card 0.
            torch.cuda.set_device(self.device)
        is_sharded = self.builder.options.get("strategy") == "fsdp"
        require_logger(self.settings.logger.name)
        require_optimizer(self.settings.optim._target_, self.device, is_sharded=is_sharded)
        self.own_callbacks = make_callbacks(self.settings.callbacks)
        self.own_loggers = make_loggers(self.settings.logger.options, folder.path)
        if self.settings.model.pretrained and (self.settings.model.encoder or self.settings.model.decoder):
            warn("model.pretrained has its own sizes, so model.encoder and model.decoder are not used.")

        # Ranks that continue a run have its labels, so nothing is gained by starting them early.
        self._start_ranks = self.builder.start_ranks if earlier is None else None
        self.peaks = StagePeaks(self.device, "labelling")
        self.sources = RunSources(
            self.settings,
            folder,
            self.device,
            earlier,
            may_differ=overwrite,
            refuse=self._another_run,
            start_ranks=self._start_ranks,
        )
        model = self.sources.starting_model()
        self.module = build_module(model, self.settings)
        if self.module.lora is not None:
            self.module.lora.merges = False  # A run merges only into files.
        if earlier is None and not is_sharded and self.settings.data.probe_memory is not False:
            num_ranks, precision = self.builder.preview.world_size, str(self.builder.options["precision"])
            require_room(self.module, self.device, num_ranks, precision)
        self.sources.complete(model)
        self.data = self._read_data(model, labels=None if earlier is None else folder.labels)

        teacher = None if self.sources.teacher is None else self.sources.teacher.digest
        self.identity = identify(self.settings, model, self.data, teacher)
        self.identity["is_unsifted"] = self.sources.is_unsifted
        self.resumed = found
        if found is not None and overwrite:
            self.resumed = found if folder.has_state() and is_same_run(found, self.identity) else None
        elif found is not None and (changes := differences(found, self.identity)):
            raise self._another_run(changes)

        self.memory = MemoryFit(
            self.module,
            self.data,
            is_resumed=self.resumed is not None,
            may_checkpoint=not command.sets("model.activation_checkpointing"),
        )
        self.checkpoint_io = AtomicCheckpointIO(folder)
        self.best = BestModelCheckpoint(folder, self.settings)
        shows_progress = self.builder.options.get("enable_progress_bar", True)
        self.monitor = ThroughputMonitor(self.module, self.data, self.peaks, shows_progress=shows_progress)
        self.loggers = RunLoggers(
            self.settings.logger, folder, self.module, self.data, is_resumed=self.resumed is not None
        )

    def _read_data(self, model: Model, labels: Path | None) -> SpeechDataModule:
        settings, is_new = self.settings, self.settings.model.pretrained is None
        sources = self.sources
        keywords = vars(settings.data) | sources.indexes | {"language": sources.language}
        if is_new and settings.data.speed_change is None:
            keywords["speed_change"] = _NEW_MODEL_SPEED_CHANGE
        context = RunContext(
            teacher=settings.teacher,
            device=self.device,
            labels=labels,
            switched_off=None if self.module.lora is None else self.module.lora.switched_off,
            adds_languages=bool(settings.model.add_languages),
            start_ranks=self._start_ranks,
            synthetic=sources.synthetic,
            is_language_detected=sources.is_detected,
            is_unsifted=sources.is_unsifted,
            limits=self._limits(
                self.builder.options.get("max_epochs"), self.builder.options.get("max_steps")
            ),
            choose_size=self._choose_batch_size,
        )
        data = SpeechDataModule(model, **keywords, seed=settings.seed, context=context)
        # Lightning would call it too, but a fault must show before anything is written.
        data.setup()
        warn_of_text_faults(data.train_corpus.stats, is_new_model=is_new, is_restyled=bool(data.train_style))
        return data

    def _limits(self, max_epochs: int | None, max_steps: int | None) -> TrainingLimits:
        optim, is_new = self.settings.optim, self.settings.model.pretrained is None
        usual = _TAUGHT_LENGTH if self.sources.is_mostly_labelled else _FINE_TUNING_LENGTH
        target_steps, fewest, most = _NEW_MODEL_LENGTH if is_new else usual
        return TrainingLimits(
            max_epochs=None if max_epochs == -1 else max_epochs,
            max_steps=None if max_steps == -1 else max_steps,
            limit_train_batches=self.builder.count_or_share("limit_train_batches"),
            target_steps=optim.target_steps or target_steps,
            passes=(fewest, optim.max_passes or most),
        )

    def _choose_batch_size(self, default: GlobalBatchSize) -> GlobalBatchSize:
        """A run counts its steps in the size that it began with, whatever its ranks are now."""
        if self.resumed is not None:
            return GlobalBatchSize(**self.resumed["pace"])
        return self.memory.choose_size(default)

    def _another_run(self, changes: list[str]) -> InputError:
        return InputError(
            f"{self.folder.path} holds another run: {'; '.join(changes)}. "
            "Set out to a new folder, repeat that run's command to continue it, or add --overwrite."
        )

    def finished_report(self) -> dict[str, Any] | None:
        """The report in the folder, unless the run has yet to finish, or is given more steps or time."""
        folder, record = self.folder, self.resumed
        if record is None or self._is_extended(record) or not folder.report.exists():
            return None
        report = read_json(folder.report)
        require_version(report, reporting.FORMAT_VERSION, folder.report)
        ran_out_of_time = report.get("stopped_by") == "max_time"
        if ran_out_of_time and seconds_of(self.builder.options.get("max_time")) > seconds_of(
            record.get("max_time")
        ):
            return None
        limit = "max_time" if ran_out_of_time else "max_steps or max_epochs"
        notice(f"The run in {folder.path} has already finished. A larger {limit} extends it.")
        if is_first_process() and not folder.page.exists():
            with suppress(WriteError):  # A finished run may well be read-only.
                write_page(report, folder)
        return report

    def _is_extended(self, record: _Record) -> bool:
        """Whether the command gives the run more steps. Fewer are refused."""
        names = ("max_epochs", "max_steps")
        old = self._limits(*(record["settings"].get(f"trainer.{name}") for name in names))
        new = self._limits(*(self.builder.options.get(name) for name in names))
        if old == new:
            return False
        window, size = self.module.window, GlobalBatchSize(**record["pace"])
        before, now = (int(self.data.make_sampler(window, size, limits).total_steps) for limits in (old, new))
        if now < before:
            raise self._another_run(
                [f"it has {before:,} steps, and max_steps or max_epochs now gives {now:,}"]
            )
        if now > before and self.module.has_fixed_length:
            raise InputError(
                f"The scheduler of the run in {self.folder.path} was made for {before:,} steps, so it cannot "
                f"be extended. Start a new one from its model: set model.pretrained={self.folder.path}."
            )
        return now > before

    def fit_and_report(self) -> dict[str, Any]:
        started, folder, is_first = time.monotonic(), self.folder, self.builder.preview.is_global_zero
        folder.require_writable()
        with ExitStack() as stack:
            if is_first:
                stack.enter_context(folder.lock)
                stack.enter_context(self.loggers)
                if folder.read_record() != self.found:
                    raise InputError(f"Another run wrote to {folder.path} while this one started. Try again.")
                if self.own_callbacks or self.own_loggers:
                    folder.mark_as_run()
            self.peaks.begin("probe")
            stopped_by = self._fit()
            self.data.release_teacher()
            self.peaks.begin("closing")
            evaluator = FinalEvaluator(self.settings, self.module, self.data, self._candidates())
            # Only the first rank decodes again, to choose the model and to test it.
            evaluates = is_first and not self.builder.options.get("fast_dev_run")
            report = reporting.finish_run(evaluator, self.best, folder, self.sources, evaluates=evaluates)
            report["stopped_by"] = stopped_by
            report["loading"] = self.monitor.profile() if self.settings.data.profile else None
            report["peak_memory_gb"] = self.peaks.by_stage()
            report["seconds"] = round(time.monotonic() - started, 1)
            if is_first:
                folder.lock.require_held()
                write_json(folder.report, report)
                write_page(report, folder)
                self.loggers.summarize(report)
        return report

    def _candidates(self) -> Candidates:
        if self.module.lora is not None:
            return AdaptedCandidates(self.best, self.device, self.module.lora)
        load_start = without_warnings()(self.sources.starting_model)  # They came when the run began.
        return WholeCandidates(self.best, self.device, self.module.model, load_start)

    def _fit(self) -> str | None:
        """Trains to the end, and returns what stopped it early, if anything did."""
        settings, options, data = self.settings, self.builder.options, self.data
        step = None if self.resumed is None else self._read_checkpoint()
        validation = ValidationSchedule(
            data, self.builder.count_or_share("val_check_interval"), options.get("check_val_every_n_epoch")
        )
        stopping = Stopping(
            data,
            validation,
            self.best,
            max_time=options.get("max_time"),
            patience=settings.validation.patience,
        )
        trainer = self.builder.build(
            callbacks=[
                ResumeOnAnyRanks(),
                self.peaks,
                self.memory,
                LambdaCallback(on_fit_start=lambda trainer, _: self._begin(trainer, step)),
                self.monitor,
                self.best,
                *self.own_callbacks,
                MemoryRelease(),
                validation,
                stopping,
                Checkpointing(settings.checkpoint, validation, self._save_checkpoint),
            ],
            # The user's come first, so that `trainer.logger` is theirs.
            logger=[*self.own_loggers, self.loggers.csv],
            plugins=[self.checkpoint_io],
            default_root_dir=self.folder.path,
            # The sanity check is the starting model's validation.
            num_sanity_val_steps=-1 if step is None else 0,
        )
        trainer.fit(self.module, data, ckpt_path=None if step is None else self.folder.last_checkpoint)
        return stopping.stopped_by

    def _read_checkpoint(self) -> int:
        """Takes the best models back to what the newest whole checkpoint knows of, and returns its step."""
        if (checkpoint := self.checkpoint_io.read_newest()) is None:
            raise InputError(
                f"The run in {self.folder.path} has no checkpoint left, so it cannot continue. "
                f"Start a new one from its model: set model.pretrained={self.folder.path}, and another out."
            )
        self.best.load_state_dict(checkpoint["callbacks"][self.best.state_key])
        if self.builder.preview.is_global_zero:
            self.best.restore(self.module.model)
        # The run keeps the rate that it began with, though the default may have changed since.
        if self.settings.optim.lr is None and not self.settings.scheduler._target_:
            for scheduler in checkpoint["lr_schedulers"][:1]:
                self.module.lr = scheduler.get("base_lrs", [self.module.lr])[0]
        return checkpoint["global_step"]

    def _begin(self, trainer: Trainer, step: int | None) -> None:
        """Once the ranks have met and the batches are known to fit. `step` is the checkpoint's."""
        if len(steps := set(ranks.gather(trainer, step or 0))) > 1:
            raise InputError(
                f"The ranks read different checkpoints in {self.folder.path} (steps {sorted(steps)}). "
                "Check that every node sees that folder, and repeat the command."
            )
        # On every rank, since a sampler that is made now may have all of them probe their memory.
        size, max_epochs = self.data.sampler.size, self.data.sampler.num_epochs or -1
        self.loggers.attach(trainer)
        if trainer.is_global_zero:
            self._start_folder(size, max_epochs, step)
        announce(self.module, self.data, trainer, self.folder)
        if step is not None:
            notice(f"Continuing from step {step}.")

    def _start_folder(self, size: GlobalBatchSize, max_epochs: int, step: int | None) -> None:
        """Writes the record, the settings with their defaults worked out, the labels and the split."""
        folder, settings, data, options = self.folder, self.settings, self.data, self.builder.options
        accumulation = self.module.trainer.accumulate_grad_batches
        resolved = dataclasses.replace(
            settings,
            data=dataclasses.replace(
                settings.data, batch_duration=size.batch_duration, language=data.language
            ),
            model=dataclasses.replace(
                settings.model, activation_checkpointing=self.module.activation_checkpointing
            ),
            optim=dataclasses.replace(settings.optim, lr=self.module.lr),
            trainer=options | {"max_epochs": max_epochs, "accumulate_grad_batches": accumulation},
        )
        kept = {"pace": size._asdict(), "max_time": options.get("max_time"), "has_trained": step is not None}
        kept["batch_split"] = (self.resumed or {}).get("batch_split", self.memory.split)
        if step is None:
            folder.clear()
        folder.start(self.identity | kept, resolved)
        data.distillation.store.keep(folder.labels)
        self.sources.keep(data.train_corpus)
        if step is None:
            self.loggers.start(resolved, step=-1, last_validated=-1)
        else:
            self.loggers.start(resolved, step=step, last_validated=self.best.history[-1]["step"])
        folder.save_split(data.corpora)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            self.folder.lock.require_held()
            self.loggers.sync()
        trainer.save_checkpoint(self.folder.last_checkpoint, weights_only=False)
        if trainer.is_global_zero:
            self.folder.note_trained()
            self.best.prune()
        self.monitor.resume_clock()


def _settle_settings(command: Command, earlier: _Record | None) -> tuple[Settings, TrainerBuilder]:
    """The command's settings, over those that it inherits from an `earlier` one."""
    inherited = {} if earlier is None else inherited_settings(earlier, command)
    settings = command.settings(inherited)
    if earlier is None and (defaults := source_defaults(settings)):
        settings = command.settings(defaults)
    builder = TrainerBuilder(settings.trainer)
    if earlier is None:
        return settings, builder
    # To fit its memory, the run may have split each batch, and multiplied the accumulation asked for.
    size, split = GlobalBatchSize(**earlier["pace"]), earlier.get("batch_split", 1)
    multiplied = builder.preview.accumulate_grad_batches * split
    if command.sets("trainer.accumulate_grad_batches") and multiplied != size.accumulation:
        return settings, builder
    # Accumulation stands in for ranks, so it holds only for as many as the run began with.
    is_as_begun = size.num_ranks == builder.preview.world_size
    settings.trainer["accumulate_grad_batches"] = size.accumulation if is_as_begun else multiplied
    return settings, TrainerBuilder(settings.trainer)
