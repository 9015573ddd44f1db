"""A run's folder: what is in it, and whether it belongs to this run."""

import csv
import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf

from nemo_like.data.rows import Row
from nemo_like.errors import InputError
from nemo_like.files import (
    is_vacant,
    read_json,
    require_version,
    require_writable,
    to_json,
    write_json,
    write_lines,
)
from nemo_like.formats.native import RUN_MODEL_FOLDER
from nemo_like.model import Model
from nemo_like.training.settings import Settings

FORMAT_VERSION = 1

# These change where or how fast a run goes, and not what it learns. Paths are compared by content.
_FREE_SETTINGS = {
    "out",
    "model.pretrained",
    "model.tokenizer",
    "data.train",
    "data.val",
    "data.test",
    "data.num_workers",
} | {
    "checkpoint.every_n_steps",
    "trainer.accelerator",
    "trainer.enable_progress_bar",
    "trainer.log_every_n_steps",
}


def model_digest(model: Model) -> str:
    """Of a slice of every tensor, which any training changes, so that a large model is not read twice."""
    digest = hashlib.sha256()
    for tensor in model.network.state_dict().values():
        digest.update(tensor.flatten()[:1024].float().cpu().numpy().tobytes())
    return digest.hexdigest()


def identity(settings: Settings, contents: dict[str, str | None]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for section, value in asdict(settings).items():
        flat |= (
            {f"{section}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {section: value}
        )
    return {"settings": {k: v for k, v in flat.items() if k not in _FREE_SETTINGS}, "contents": contents}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / RUN_MODEL_FOLDER
        self.checkpoint = path / "checkpoints" / "last.ckpt"
        self.report = path / "report.json"
        self.val_split = path / "split" / "val.jsonl"
        self._train_split = path / "split" / "train.jsonl"
        self._metrics = path / "metrics.csv"
        self._record = path / "run.json"
        if not is_vacant(path) and not self._record.is_file():
            raise InputError(f"{path} holds something other than a training run. Set out to a new folder.")
        require_writable(path)

    def require_same_run(self, this: dict[str, Any]) -> None:
        """A folder with nothing trained in it yet is free, so a failed start can be retried another way."""
        if not self.checkpoint.exists() and not self.report.exists():
            return
        stored = read_json(self._record)
        require_version(stored, FORMAT_VERSION, self._record)
        differences = [
            f"{key} has other content"
            for key, now in this["contents"].items()
            if stored["contents"].get(key) != now
        ]
        before, now = stored["settings"], this["settings"]
        # A key that the stored run lacks is newer than it, except in trainer, where it was just not set.
        for key in sorted(before.keys() | {key for key in now if key.startswith("trainer.")}):
            if before.get(key) != now.get(key):
                differences.append(f"{key} was {to_json(before.get(key))} and is now {to_json(now.get(key))}")
        if differences:
            raise InputError(
                f"{self.path} holds another run: {'; '.join(differences)}. "
                "Set out to a new folder, or repeat that run's command to continue it."
            )

    def start(self, this: dict[str, Any], settings: Settings) -> None:
        write_json(self._record, {"format_version": FORMAT_VERSION, **this})
        write_lines(self.path / "config.yaml", OmegaConf.to_yaml(asdict(settings)).splitlines())

    def save_split(self, train: Sequence[Row], val: Sequence[Row]) -> None:
        for path, rows in ((self._train_split, train), (self.val_split, val)):
            write_lines(path, (to_json(row.portable) for row in rows))

    def metrics_logger(self, resumed_step: int | None) -> CSVLogger:
        """Lightning's logger deletes the file that it finds, so rows up to the checkpoint are logged anew."""
        logger = _MetricsLogger(self.path, name="", version="")
        if resumed_step is not None and self._metrics.exists():
            with self._metrics.open(newline="", encoding="utf-8") as file:
                # A kill can leave the last row short.
                rows = [row for row in csv.DictReader(file) if None not in row.values() and row["step"]]
            for row in rows:
                if (step := int(row.pop("step"))) <= resumed_step:
                    logger.log_metrics({key: float(value) for key, value in row.items() if value}, step)
            logger.save()
        return logger


class _MetricsLogger(CSVLogger):
    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """config.yaml holds the settings, so no hparams.yaml is written."""
