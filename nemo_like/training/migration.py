"""Brings the record of a run that an earlier release began up to today's format."""

from pathlib import Path
from typing import Any

from nemo_like.errors import InputError
from nemo_like.training.compose import KEPT_KEYS, flatten, read_config_file

_OLDEST_VERSION = 3
_IGNORED = [
    f"trainer.{name}"
    for name in (
        *("num_sanity_val_steps", "min_steps", "min_epochs", "profiler", "enable_model_summary"),
        *("limit_test_batches", "limit_predict_batches", "use_distributed_sampler"),
    )
]


def _from_format_3(record: dict[str, Any], config: Path) -> dict[str, Any]:
    """Such a run has its text as written, screens and joins nothing, and replays only what it names."""
    stored = dict(flatten(read_config_file(config))) if config.exists() else {}
    kept = {key: stored[key] for key in KEPT_KEYS if key in stored}
    if record["contents"]["data.replay"] is None:
        kept["data.replay"] = "none"
    began_with: dict[str, Any] = {
        "data.style": "as_written",
        "data.join_share": 0.0,
        "validation.guard": False,
    }
    began_with |= {"data.screen": False, "model.label_smoothing": 0.0, "model.dropout": None}
    began_with |= {"optim._target_": "torch.optim.AdamW", "scheduler.name": "linear"}
    # It accepted these, and ignored them.
    settings = {key: value for key, value in record["settings"].items() if key not in _IGNORED}
    added = {"kept": kept, "teacher_prompts": {}, "has_trained": True, "is_unsifted": True}
    return record | added | {"format_version": 4, "settings": settings | began_with}


def migrated(record: dict[str, Any], config: Path) -> dict[str, Any]:
    """`config` is the run's config.yaml."""
    if (version := record["format_version"]) < _OLDEST_VERSION:
        raise InputError(
            f"{config.parent} is a run of format {version}, which no release wrote, so it cannot continue. "
            "Give it as model.pretrained, with another out."
        )
    return _from_format_3(record, config) if version == 3 else record
