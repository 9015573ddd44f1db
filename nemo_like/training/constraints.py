"""The rules that hold between settings. Each setting's own limits are declared with it, in `config.py`."""

from dataclasses import fields

from nemo_like.errors import InputError, suggest
from nemo_like.schema import info_of
from nemo_like.training.config import (
    REFUSED_TRAINER_KEYS,
    TRAINER_KEYS,
    OptionalTrainerSettings,
    Settings,
    TrainerSettings,
)
from nemo_like.training.corpora import TWO_TEST_SETS


def finalize(settings: Settings) -> None:
    """Refuses settings that cannot go together, and changes those that others make pointless."""
    _apply_fast_dev_run(settings)
    _check_required(settings)
    _check_model(settings)
    _check_data(settings)
    _check_trainer(settings)
    _turn_off_retention(settings)
    if settings.scheduler.options and not settings.scheduler._target_:
        key = next(iter(settings.scheduler.options))
        raise InputError(
            f"scheduler.{key} is not a setting, unless scheduler._target_ names a class that takes it."
        )


def _apply_fast_dev_run(settings: Settings) -> None:
    """It is a few steps and validation batches, with no labelling and no logger."""
    if not (count := settings.trainer.get("fast_dev_run")):
        return
    if not isinstance(count, int) or count < 0:
        raise InputError(f"trainer.fast_dev_run cannot be {count}. Give true, or a number of steps.")
    settings.trainer |= {"max_steps": int(count), "max_epochs": None, "limit_val_batches": int(count)}
    settings.data.replay, settings.data.style = "none", "as_written"
    settings.logger.name, settings.logger.options = "csv", {}


def _check_required(settings: Settings) -> None:
    required = {
        "model.pretrained=openai/whisper-tiny": settings.model.pretrained or settings.model.encoder,
        "data.train=train.jsonl": settings.data.train or settings.data.text,
        "out=run": settings.out or settings.trainer.get("fast_dev_run") or None,
    }
    if missing := [example for example, value in required.items() if value in (None, "", [])]:
        names = " and ".join(example.split("=")[0] for example in missing)
        raise InputError(f"{names} must be set. Add, for example: {' '.join(missing)}")


def _check_model(settings: Settings) -> None:
    model, data, is_distilled = settings.model, settings.data, settings.teacher.labels_train
    if model.pretrained and model.tokenizer:
        raise InputError(
            "A pretrained model keeps its tokenizer. Remove model.tokenizer, or use model.add_languages."
        )
    needs_pretrained = {
        "data.replay": data.replay not in (None, "auto", "none"),
        "data.style=model": data.style == "model",
        "model.blend": model.blend not in (1, "auto"),
        "model.lora.rank (recipe=lora)": model.lora.rank is not None,
        "teacher.labels_train (recipe=short_window)": is_distilled,
    }
    if model.pretrained is None and (asked := [name for name, is_set in needs_pretrained.items() if is_set]):
        raise InputError(f"{asked[0]} needs a trained model to start from. Set model.pretrained.")
    if is_distilled and (model.decode_window != "fit" or model.window not in ("fit", "own")):
        raise InputError(
            "recipe=short_window makes a fit model. Remove model.window and model.decode_window."
        )
    if is_distilled and model.add_languages:
        raise InputError("The teacher cannot label a language that it lacks. Remove model.add_languages.")


def _check_data(settings: Settings) -> None:
    data, teacher = settings.data, settings.teacher
    if teacher.hotwords and not teacher.pretrained:
        raise InputError("teacher.hotwords steers a teacher. Set teacher.pretrained, or remove it.")
    given = {
        "teacher.pretrained": teacher.pretrained,
        "data.text": data.text,
        "data.test_share": data.test_share,
    }
    if teacher.labels_train and (names := [name for name, value in given.items() if value]):
        raise InputError(
            f"recipe=short_window learns from the starting model's text for each clip. Remove {names[0]}."
        )
    if data.test and data.test_share:
        raise InputError(TWO_TEST_SETS)
    needs_audio = {"data.test_share": data.test_share, "model.add_languages": settings.model.add_languages}
    if not data.train and (names := [name for name, value in needs_audio.items() if value]):
        raise InputError(f"{names[0]} needs recordings. Set data.train, or remove it.")


def _check_trainer(settings: Settings) -> None:
    trainer = settings.trainer
    for key in sorted(trainer.keys() - TRAINER_KEYS):
        raise InputError(f"trainer.{key} is not a setting.{suggest(key, TRAINER_KEYS)}")
    for key in sorted(trainer.keys() & REFUSED_TRAINER_KEYS):
        raise InputError(f"trainer.{key} does not apply to a run. {REFUSED_TRAINER_KEYS[key]}")
    for section in (TrainerSettings, OptionalTrainerSettings):
        given = [entry for entry in fields(section) if entry.name in trainer]
        section(**{entry.name: trainer[entry.name] for entry in given})  # Making it checks the values.
        for entry in given:
            if info_of(entry).is_whole and trainer[entry.name] is not None:
                trainer[entry.name] = int(trainer[entry.name])  # Hydra reads 1e3 as a float.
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


def _turn_off_retention(settings: Settings) -> None:
    """A new model has nothing to keep, and a student learns all from its teacher."""
    data = settings.data
    data.replay = "none" if data.replay is None else data.replay
    if settings.validation.metric == "raw_wer" and data.style == "auto":
        data.style = "as_written"  # That metric asks for the text as it is written.
    if settings.model.pretrained is None or settings.teacher.labels_train:
        data.replay = "none" if data.replay == "auto" else data.replay
        data.style, data.join_share = "as_written", 0.0
        settings.model.blend, settings.validation.guard = 1.0, False
