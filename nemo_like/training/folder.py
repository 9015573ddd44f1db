"""A run's folder, and what lies in it."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from nemo_like.errors import InputError
from nemo_like.files import read_json, require_version, require_writable, write_json, write_lines
from nemo_like.formats.native import RUN_MODEL_FOLDER
from nemo_like.formats.weights import reading
from nemo_like.training.checkpoints import Checkpoints
from nemo_like.training.corpus import Corpus
from nemo_like.training.lock import LOCK_FILE
from nemo_like.training.metrics_file import MetricsFile
from nemo_like.training.migration import migrated
from nemo_like.training.settings import Settings

FORMAT_VERSION = 4


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.average = path / RUN_MODEL_FOLDER, path / "average"
        self.adapter, self.labels = path / "adapter", path / "labels"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.runners_up = path / "checkpoints" / "best"
        self.report = path / "report.json"
        self.val_split = path / "split" / "val.jsonl"
        self.metrics = MetricsFile(path / "metrics.csv")
        self._record = path / "run.json"
        if path.exists() and not self._is_ours():
            raise InputError(f"{path} holds something other than a training run. Set out to a new folder.")

    def _is_ours(self) -> bool:
        if not self.path.is_dir():
            return False
        # The record is the first thing written, and is looked for last: another rank may be writing it now.
        names = [child.name for child in self.path.iterdir()]
        return all(name == LOCK_FILE or name.endswith(".partial") for name in names) or self._record.is_file()

    def read_record(self) -> dict[str, Any] | None:
        """None if nothing has been trained here yet, so a failed start can be retried another way."""
        if not self.checkpoints.exist() and not self.report.exists():
            return None
        record = read_json(self._record)
        require_version(record, FORMAT_VERSION, self._record)
        with reading(self._record):
            return migrated(record, self.path / "config.yaml")

    def require_writable(self) -> None:
        require_writable(self.path)

    def start(self, record: dict[str, Any], settings: Settings) -> None:
        for folder in (
            self.path,
            self.model,
            self.adapter,
            self.labels,
            self.checkpoints.last.parent,
            self.runners_up,
            self.val_split.parent,
        ):
            for left in folder.glob(".*.partial"):  # By a kill in mid-write.
                shutil.rmtree(left) if left.is_dir() else left.unlink()
        # First, so that an extended run which is killed now does not pass for finished.
        self.report.unlink(missing_ok=True)
        write_json(self._record, {"format_version": FORMAT_VERSION, **record})
        write_lines(self.path / "config.yaml", OmegaConf.to_yaml(asdict(settings)).splitlines())

    def save_split(self, corpus: Corpus, train: np.ndarray, val: np.ndarray) -> None:
        for path, rows in ((self.val_split.with_name("train.jsonl"), train), (self.val_split, val)):
            write_lines(path, corpus.manifest_lines(rows))
