"""The types and allowed values of a run's settings. Their defaults are in conf/."""

import inspect
from dataclasses import dataclass
from typing import Any

from lightning import Trainer

from nemo_like.errors import InputError, require_at_least, require_choice, suggest

# Lightning's arguments that a run cannot honour, and what to do instead.
_REFUSED = {
    "logger": "Use logger=NAME, or logger.NAME._target_.",
    "callbacks": "Use callbacks.NAME._target_.",
    "default_root_dir": "Set out.",
    "enable_checkpointing": "Use checkpoint.*.",
    "num_sanity_val_steps": "A run always validates its starting model in full.",
    "use_distributed_sampler": "A run deals its batches to the ranks itself.",
    **dict.fromkeys(("min_steps", "min_epochs"), "Only validation.patience ends a run early, so raise that."),
    **dict.fromkeys(("limit_test_batches", "limit_predict_batches"), "Give a smaller data.test."),
    **dict.fromkeys(
        ("plugins", "barebones", "overfit_batches", "model_registry"), "Use a Trainer of your own."
    ),
}
TRAINER_KEYS = frozenset(inspect.signature(Trainer.__init__).parameters) - {"self"}


@dataclass
class LoraSettings:
    rank: int | None
    alpha: float | None
    dropout: float
    layers: list[str]


@dataclass
class ModelSettings:
    pretrained: str | None
    add_languages: list[Any]
    encoder: dict[str, Any] | None
    decoder: dict[str, Any] | None
    prompt: str
    tokenizer: str | None
    vocab_size: int
    loss_on_prompt: bool
    activation_checkpointing: bool
    compile: bool
    label_smoothing: float
    dropout: float | None
    token_dropout: float
    window: str
    decode_window: str
    spec_augment: dict[str, float]
    freeze: list[str]
    lora: LoraSettings
    blend: Any


@dataclass
class DataSettings:
    train: Any
    val: Any
    test: Any
    replay: Any
    replay_ratio: float | None
    style: str
    join_share: float
    screen: bool
    general: Any
    language: str | None
    codec: str | None
    batch_duration: Any
    batch_tokens: int | None
    temperature: float
    tokens_per_epoch: int | None
    shuffle_buffer: int | None
    min_duration: float | None
    max_duration: float | None
    min_tokens_per_second: float | None
    max_tokens_per_second: float | None
    speed_change: float | None
    gain_db: float
    noise: str | None
    noise_share: float
    reverb_share: float
    telephone_share: float
    token_splitting: float
    num_workers: int | None
    pin_memory: bool | None
    prefetch_factor: int
    profile: bool
    probe_memory: bool | None


@dataclass
class OptimSettings:
    _target_: str
    lr: float | None
    lr_scale: float
    target_steps: int | None
    max_passes: int | None
    warmup_steps: int | None
    weight_decay: float
    # Here and below, the section's keys that are not fields.
    options: dict[str, Any]


@dataclass
class SchedulerSettings:
    name: str
    _target_: str | None
    options: dict[str, Any]


@dataclass
class ValidationSettings:
    metric: str
    normalizer: str
    patience: int | None
    guard: bool


@dataclass
class CheckpointSettings:
    every_n_steps: int | None
    every_minutes: float | None
    keep_best: int
    average: bool


@dataclass
class TeacherSettings:
    labels_train: bool
    max_hours: float


@dataclass
class LoggerSettings:
    name: str
    project: str | None
    entity: str | None
    run_name: str | None
    offline: bool
    num_samples: int
    options: dict[str, Any]


@dataclass
class Settings:
    model: ModelSettings
    data: DataSettings
    optim: OptimSettings
    scheduler: SchedulerSettings
    module: dict[str, Any]
    callbacks: dict[str, Any]
    validation: ValidationSettings
    checkpoint: CheckpointSettings
    teacher: TeacherSettings
    logger: LoggerSettings
    trainer: dict[str, Any]
    seed: int
    out: str | None


def _check_recipes(settings: Settings) -> None:
    model, data, is_distilled = settings.model, settings.data, settings.teacher.labels_train
    if model.blend != "auto" and not (type(model.blend) in (int, float) and 0 < model.blend <= 1):
        raise InputError(f"model.blend cannot be {model.blend}. Give auto, or a share above 0 and up to 1.")
    require_choice("data.style", data.style, ("auto", "as_written", "model"))
    require_at_least("data.replay_ratio", data.replay_ratio, 0.01)
    require_at_least("teacher.max_hours", settings.teacher.max_hours, 0.001)
    needs_start = {
        "data.replay": data.replay not in (None, "auto", "none"),
        "data.style=model": data.style == "model",
        "model.blend": model.blend not in (1, "auto"),
        "model.lora.rank (recipe=lora)": model.lora.rank is not None,
        "teacher.labels_train (recipe=short_window)": is_distilled,
    }
    if model.pretrained is None and (asked := [name for name, is_set in needs_start.items() if is_set]):
        raise InputError(f"{asked[0]} needs a trained model to start from. Set model.pretrained.")
    if is_distilled and (model.decode_window != "fit" or model.window not in ("fit", "own")):
        raise InputError(
            "recipe=short_window makes a fit model. Remove model.window and model.decode_window."
        )
    if is_distilled and model.add_languages:
        raise InputError("The teacher cannot label a language that it lacks. Remove model.add_languages.")


def _settle_what_is_kept(settings: Settings) -> None:
    """A new model has nothing to keep, and a student learns all from its teacher."""
    data = settings.data
    data.replay = "none" if data.replay is None else data.replay
    if settings.validation.metric == "raw_wer" and data.style == "auto":
        data.style = "as_written"  # That metric asks for the text as it is written.
    if settings.model.pretrained is None or settings.teacher.labels_train:
        data.replay = "none" if data.replay == "auto" else data.replay
        data.style, data.join_share = "as_written", 0.0
        settings.model.blend, settings.validation.guard = 1.0, False


def _settle_quick_trial(settings: Settings) -> None:
    """`trainer.fast_dev_run` is a few steps and validation batches, with no labelling and no logger."""
    if not (count := settings.trainer.get("fast_dev_run")):
        return
    if not isinstance(count, int) or count < 0:
        raise InputError(f"trainer.fast_dev_run cannot be {count}. Give true, or a number of steps.")
    settings.trainer |= {"max_steps": int(count), "max_epochs": None, "limit_val_batches": int(count)}
    settings.data.replay, settings.data.style = "none", "as_written"
    settings.logger.name, settings.logger.options = "csv", {}


def check(settings: Settings) -> None:
    """The settings that only a run has. The Lightning modules check their own arguments."""
    _settle_quick_trial(settings)
    required = {
        "model.pretrained=openai/whisper-tiny": settings.model.pretrained or settings.model.encoder,
        "data.train=train.jsonl": settings.data.train,
        "out=run": settings.out or settings.trainer.get("fast_dev_run") or None,
    }
    if missing := [example for example, value in required.items() if value in (None, "", [])]:
        names = " and ".join(example.split("=")[0] for example in missing)
        raise InputError(f"{names} must be set. Add, for example: {' '.join(missing)}")
    for name in ("target_steps", "max_passes"):
        require_at_least(f"optim.{name}", getattr(settings.optim, name), 1)
    require_at_least("optim.lr_scale", settings.optim.lr_scale, 0)
    require_at_least("model.vocab_size", settings.model.vocab_size, 1)
    if settings.model.pretrained and settings.model.tokenizer:
        raise InputError(
            "A pretrained model keeps its tokenizer. Remove model.tokenizer, or use model.add_languages."
        )
    _check_recipes(settings)
    _settle_what_is_kept(settings)
    require_choice("logger.name", settings.logger.name, ["csv", "wandb"])
    require_at_least("logger.num_samples", settings.logger.num_samples, 0)
    require_at_least("checkpoint.every_n_steps", settings.checkpoint.every_n_steps, 1)
    require_at_least("checkpoint.every_minutes", settings.checkpoint.every_minutes, 0.001)
    require_at_least("checkpoint.keep_best", settings.checkpoint.keep_best, 1)
    require_at_least("validation.patience", settings.validation.patience, 1)

    if settings.scheduler.options and not settings.scheduler._target_:
        key = next(iter(settings.scheduler.options))
        raise InputError(
            f"scheduler.{key} is not a setting, unless scheduler._target_ names a class that takes it."
        )

    trainer = settings.trainer
    for key in sorted(trainer.keys() - TRAINER_KEYS):
        raise InputError(f"trainer.{key} is not a setting.{suggest(key, TRAINER_KEYS)}")
    for key in sorted(trainer.keys() & _REFUSED):
        raise InputError(f"trainer.{key} does not apply to a run. {_REFUSED[key]}")
    require_choice("trainer.strategy", trainer.get("strategy", "auto"), ["auto", "ddp", "fsdp"])
    for key in ("max_epochs", "max_steps", "accumulate_grad_batches", "log_every_n_steps"):
        value = trainer.get(key)
        is_unset = key.startswith("max_") and value in (None, -1)
        if key in trainer and not is_unset and not (type(value) is int and value >= 1):
            raise InputError(f"trainer.{key} cannot be {value}. Give a whole number of 1 or more.")
    for key in ("limit_val_batches", "limit_train_batches", "val_check_interval"):
        if trainer.get(key) == 0:
            raise InputError(f"trainer.{key} cannot be 0: a run trains, then validates to pick its model.")
    if settings.data.tokens_per_epoch and trainer.get("limit_train_batches") is not None:
        raise InputError(
            "data.tokens_per_epoch and trainer.limit_train_batches both end an epoch. Remove one."
        )
    if settings.data.batch_duration == "auto" and trainer.get("strategy") == "fsdp":
        raise InputError(
            "FSDP cannot carry on after running out of memory. Give data.batch_duration in seconds."
        )
