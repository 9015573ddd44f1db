"""`train`: from settings to a better model, with the figures that show it."""

import dataclasses
import time
from pathlib import Path
from typing import Any

from lightning import Trainer

from nemo_like.data.rows import Row
from nemo_like.files import PathLike, read_json, require_version, write_json
from nemo_like.formats.models import load_model
from nemo_like.formats.weights import read_tensors, reading
from nemo_like.inference.evaluation import Evaluation, evaluate_rows
from nemo_like.inference.transcriber import DecodeOptions
from nemo_like.model import Model
from nemo_like.progress import clock, counted, is_first_process, notice, printable, warn
from nemo_like.training import defaults
from nemo_like.training import report as reporting
from nemo_like.training.callbacks import AtomicCheckpointIO, KeepBest, KeepLast, ShowProgress
from nemo_like.training.config import Overrides, compose_settings, read_config_file
from nemo_like.training.corpus import Corpus, read_sources
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.folder import RunFolder, identity, model_digest
from nemo_like.training.module import SpeechModule
from nemo_like.training.new_languages import add_languages, only_code
from nemo_like.training.scratch import new_model
from nemo_like.training.settings import Settings
from nemo_like.training.texts import texts_by_language, warn_of_text_faults
from nemo_like.training.trainer import build_trainer, fill_defaults, lightning_session


def train(*overrides: Overrides, config: PathLike | None = None, **settings: Any) -> dict[str, Any]:
    """Runs `nemo-like train`, and returns what it writes to report.json.

    Settings are `"key=value"` strings, mappings with dotted or nested keys, or keywords. They outrank those
    in the YAML file `config`. The same call again continues the run, or returns its report if it finished.
    """
    from_file = {} if config is None else read_config_file(Path(config).expanduser())
    with lightning_session():
        run = _Run(compose_settings(from_file, *overrides, settings))
        if run.folder.report.exists():
            report = read_json(run.folder.report)
            require_version(report, reporting.FORMAT_VERSION, run.folder.report)
            notice(f"The run in {run.folder.path} has already finished.")
        else:
            report = run.carry_out()
    if is_first_process():
        print("\n".join(map(printable, reporting.describe(report, run.folder.path))), flush=True)
    return report


def _default_language(settings: Settings) -> str | None:
    return settings.data.language or only_code(settings.model.add_languages)


def _starting_model(settings: Settings, rows: list[Row]) -> Model:
    """The same model each time that it is called, so a resumed run and the test's `before` agree with it."""
    options, language = settings.model, _default_language(settings)
    if options.pretrained is None:
        return new_model(options, rows, language, settings.seed)
    model = load_model(options.pretrained)
    if options.add_languages:
        add_languages(model, options.add_languages, texts_by_language(rows, language), options.vocab_size)
    return model


def _build_module(model: Model, settings: Settings) -> SpeechModule:
    optim = settings.optim
    by_size = defaults.learning_rate if settings.model.pretrained else defaults.new_model_rate
    return SpeechModule(
        model,
        lr=float(f"{optim.lr_scale * by_size(model.num_parameters):.3g}") if optim.lr is None else optim.lr,
        warmup_steps=optim.warmup_steps,
        weight_decay=optim.weight_decay,
        window=settings.model.window,
        decode_window=settings.model.decode_window,
        spec_augment=settings.model.spec_augment,
        token_dropout=settings.model.token_dropout,
        loss_on_prompt=settings.model.loss_on_prompt,
        **dataclasses.asdict(settings.validation),
    )


class _Run:
    """Everything is read and checked on construction, before anything is written."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.folder = RunFolder(Path(str(settings.out)).expanduser())
        self.is_new = settings.model.pretrained is None
        if not self.is_new and (settings.model.encoder or settings.model.decoder):
            warn("model.pretrained has its own sizes, so model.encoder and model.decoder are not used.")
        self.rows = read_sources("data.train", settings.data.train)
        self.model = _starting_model(settings, self.rows)
        self.module = _build_module(self.model, settings)
        data: dict[str, Any] = dataclasses.asdict(settings.data) | {
            "train": self.rows,
            "language": _default_language(settings),
        }
        test = data.pop("test")
        if self.is_new and data["speed_change"] is None:
            data["speed_change"] = defaults.NEW_MODEL_SPEED_CHANGE
        self.data = SpeechDataModule(self.model, **data, seed=settings.seed)
        warn_of_text_faults(self.model, self.data.train_cuts, is_new_model=self.is_new)
        self.test = None if test is None else Corpus("data.test", test, self.model)
        if self.test is not None:
            self.test.fill_language(self.data.language)
            self.test.drop_unusable(for_training=False)
        contents = {
            # Random weights differ between processors, and the settings already fix them.
            "model.pretrained": None if self.is_new else model_digest(self.model),
            "data.train": self.data.train_corpus.digest,
            "data.val": None if self.data.held_out_by else self.data.val_corpus.digest,
            "data.test": self.test.digest if self.test else None,
        }
        self.identity = identity(settings, contents)
        self.folder.require_same_run(self.identity)
        self.keeper = KeepBest(self.folder.model)

    def _resumed_step(self) -> int | None:
        if not self.folder.checkpoint.exists():
            return None
        with reading(self.folder.checkpoint):
            return read_tensors(self.folder.checkpoint)["global_step"]

    def _announce(self, resolved: Settings, total_steps: int, trainer: Trainer) -> None:
        data = self.data
        seconds = sum(cut.duration for cut in data.train_cuts)
        origin = f" held out by {data.held_out_by} ({self.folder.val_split})" if data.held_out_by else ""
        has_choice = len(self.model.network.encoder.windows) > 1
        window = f"with the {self.module.window} window, " if has_choice else ""
        if self.is_new:
            vocabulary = self.model.network.decoder.config.vocab_size
            notice(f"A new model of {self.model.num_parameters:,} parameters and {vocabulary:,} tokens.")
        notice(
            f"Training on {counted(len(data.train_rows), 'row')} ({clock(seconds)} of audio), "
            f"validating on {len(data.val_rows):,}{origin}."
        )
        notice(
            f"{counted(total_steps, 'step')} of up to {resolved.data.batch_duration:g} s a batch, "
            f"at a peak rate of {resolved.optim.lr:g}, {window}"
            f"on {trainer.strategy.root_device} in {trainer.precision}."
        )

    def carry_out(self) -> dict[str, Any]:
        started, settings, folder = time.monotonic(), self.settings, self.folder
        stream, batch_duration = self.data.plan(self.module.window)
        optim = settings.optim
        options, total_steps = fill_defaults(
            settings.trainer,
            stream.batches_per_pass,
            lambda steps: defaults.max_epochs(
                steps, optim.target_steps, optim.max_passes, is_new=self.is_new
            ),
        )
        if self.is_new and optim.warmup_steps is None:
            self.module.warmup_steps = defaults.warmup_steps(total_steps, most=5_000)
        resolved = dataclasses.replace(
            settings,
            data=dataclasses.replace(
                settings.data, batch_duration=batch_duration, language=self.data.language
            ),
            optim=dataclasses.replace(settings.optim, lr=self.module.lr),
            trainer=options,
        )
        resumed_step = self._resumed_step()
        if is_first_process():
            folder.start(self.identity, resolved)
            if self.data.held_out_by:
                folder.save_split(self.data.train_rows, self.data.val_rows)
        progress = [ShowProgress()] if options.get("enable_progress_bar", True) else []
        trainer = build_trainer(
            options,
            logger=folder.metrics_logger(resumed_step),
            callbacks=[
                self.keeper,
                KeepLast(folder.checkpoint, settings.checkpoint.every_n_steps),
                *progress,
            ],
            plugins=[AtomicCheckpointIO()],
            default_root_dir=folder.path,
        )
        self._announce(resolved, total_steps, trainer)

        if resumed_step is None:
            trainer.validate(self.module, self.data, verbose=False)
            trainer.fit(self.module, self.data)
        else:
            notice(f"Continuing from step {resumed_step}.")
            trainer.fit(self.module, self.data, ckpt_path=folder.checkpoint, weights_only=True)
        if self.keeper.history[-1]["step"] != trainer.global_step:
            trainer.validate(self.module, self.data, verbose=False)

        report = self._report(trainer) | {"seconds": round(time.monotonic() - started, 1)}
        if trainer.is_global_zero:
            write_json(folder.report, report)
        return report

    def _score_test(self, model: Model, trainer: Trainer, stage: str) -> Evaluation:
        assert self.test is not None
        model.network.to(trainer.strategy.root_device)
        normalizer = self.settings.validation.normalizer
        return evaluate_rows(model, self.test.rows, DecodeOptions(), normalizer=normalizer, stage=stage)

    def _report(self, trainer: Trainer) -> dict[str, Any]:
        first, best, history = self.keeper.first, self.keeper.best, self.keeper.history
        assert first is not None and best is not None
        test, compared = None, (first.utterances, best.utterances)
        corpora = [self.data.train_corpus, self.data.val_corpus]
        if self.test is not None and trainer.is_global_zero:
            before = self._score_test(
                _starting_model(self.settings, self.rows), trainer, "Testing the starting model"
            )
            after = self._score_test(load_model(self.folder.model), trainer, "Testing the best model")
            test = {"before": before.scores, "after": after.scores}
            compared = (before.utterances, after.utterances)
            self.test.skipped |= {problem.where: problem for problem in after.problems}
            corpora.append(self.test)
        return {
            "format_version": reporting.FORMAT_VERSION,
            "pretrained": self.settings.model.pretrained,
            "language": self.data.language,
            "main_prompt": reporting.main_prompt(self.model.prompt, self.data.train_cuts),
            "metric": self.module.metric,
            "verdict": reporting.verdict(history, self.module.metric),
            "steps": trainer.global_step,
            "best_step": best.scores["step"],
            "window": best.scores["window"],
            "num_train_rows": len(self.data.train_rows),
            "num_val_rows": len(self.data.val_rows),
            "held_out_by": self.data.held_out_by,
            "validation": {"before": first.scores, "after": best.scores, "last": history[-1]},
            "test": test,
            "history": [{key: scores[key] for key in reporting.HISTORY_KEYS} for scores in history],
            "examples": reporting.corrected_examples(*compared, self.settings.validation.normalizer),
            "skipped": {
                corpus.setting: [dataclasses.asdict(problem) for problem in corpus.skipped.values()]
                for corpus in corpora
            },
        }
