"""Keeps two runs out of one folder, on mounts that have neither locks nor links."""

import json
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
from omegaconf import OmegaConf

from nemo_like.data.corpus import Corpus
from nemo_like.errors import InputError
from nemo_like.files import (
    PathLike,
    is_staging,
    read_json,
    require_version,
    require_writable,
    write_json,
    write_lines,
    writing,
)
from nemo_like.formats.native import RUN_MODEL_FOLDER
from nemo_like.formats.weights import reading
from nemo_like.logging import notice
from nemo_like.overwriting import Outputs
from nemo_like.training.checkpoint import AtomicCheckpointIO
from nemo_like.training.config import Settings
from nemo_like.training.identity import migrated
from nemo_like.training.loggers import MetricsFile

LOCK_FILE = ".lock"
_BEAT_SECONDS = 3.0
# A holder on another host cannot be looked up, so it is taken for dead if it misses these many beats.
_NUM_MISSED_BEATS = 10
_NUM_TRIES = 5
# Far more than clocks differ by.
_CLEARLY_OLD_SECONDS = 600


def _place(folder: Path) -> list[str]:
    """Where a process id means the same. Containers can share a host's name."""
    namespace = Path("/proc/self/ns/pid")
    return [
        socket.gethostname(),
        str(namespace.readlink()) if namespace.exists() else "",
        str(folder.resolve()),
    ]


def _is_running(holder: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(holder["pid"])
        # Ids are used again, so the start must agree too.
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - holder["started"]) < 2
    except psutil.NoSuchProcess:
        return False


class RunLock:
    """A file that names its holder, who keeps rewriting it. The holder checks it before each write."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / LOCK_FILE
        self._holder = {
            "token": uuid.uuid4().hex,
            "place": _place(folder),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
        }
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._writing = threading.Lock()

    def _read(self) -> dict[str, Any]:
        """Empty for a file that is missing, or was caught half written."""
        try:
            holder = json.loads(self._path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        return holder if isinstance(holder, dict) and holder.keys() >= self._holder.keys() else {}

    def _write(self, mode: str) -> None:
        with self._writing, self._path.open(mode) as file:
            file.write(json.dumps(self._holder | {"beat": f"{time.time():018.3f}"}))
            file.truncate()

    def _is_alive(self, holder: dict[str, Any]) -> bool:
        if holder.get("place") == self._holder["place"]:
            return _is_running(holder)
        with suppress(FileNotFoundError):
            if time.time() - self._path.stat().st_mtime > _CLEARLY_OLD_SECONDS:
                return False
        if holder:
            notice(f"{self._folder} was in use on {holder['place'][0]}. Waiting to see whether it still is.")
        for _ in range(_NUM_MISSED_BEATS if holder else 1):
            time.sleep(_BEAT_SECONDS)
            if (now := self._read()) and now != holder:
                return True
            if not self._path.exists():
                break
        return False

    def _take(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._write("x")
        except FileExistsError:
            if self._is_alive(holder := self._read()):
                who = f" (process {holder['pid']} on {holder['place'][0]})" if holder else ""
                raise InputError(
                    f"Another run is writing to {self._folder}{who}. Stop it, or set out to a new folder."
                ) from None
            self._write("w")
            time.sleep(0.2)  # Of two that found it dead together, the later writer wins.
            self.require_held()

    def __enter__(self) -> Self:
        with writing(self._folder):
            self._take()
        self._beating.start()
        return self

    def _is_taken(self) -> bool:
        """A file that has gone was another holder's, who has since finished."""
        for _ in range(_NUM_TRIES):
            with self._writing:
                if holder := self._read():
                    return holder["token"] != self._holder["token"]
            time.sleep(_BEAT_SECONDS / _NUM_TRIES)  # A mount can be away for a moment.
        return True

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                if not self._is_taken():
                    self._write("r+")

    def require_held(self) -> None:
        if self._is_taken():
            raise InputError(
                f"Another run has taken over {self._folder}, so this one stops. Let that one finish."
            )

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._beating.join()
        with suppress(OSError):
            if not self._is_taken():
                self._path.unlink()


FORMAT_VERSION = 4
_MODEL_FILES = (
    *("nemo_like.json", "model.safetensors", "tokenizer.json", "tokenizer.[0-9]*.model", "attachment.*.bin"),
    *("nemo_like_adapter.json", "adapter_config.json", "adapter_model.safetensors", "vocabulary.safetensors"),
)
_LABEL_FILES = ("lessons.json", "styles.json", "targets.safetensors")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.average = path / RUN_MODEL_FOLDER, path / "average"
        self.adapter, self.labels = path / "adapter", path / "labels"
        self.checkpoints = AtomicCheckpointIO(path / "checkpoints")
        self.runners_up = path / "checkpoints" / "best"
        self.report = path / "report.json"
        self.val_split = path / "split" / "val.jsonl"
        self.metrics = MetricsFile(path / "metrics.csv")
        self._record, self._config = path / "run.json", path / "config.yaml"
        self._train_split = path / "split" / "train.jsonl"
        self._is_run = self._holds_run()

    def _holds_run(self) -> bool:
        """Other programs write a run.json too."""
        with suppress(InputError):
            return self._record.is_file() and read_json(self._record).keys() >= {"format_version", "contents"}
        return self.checkpoints.exist()  # Damage to the record is told when it is read.

    def require_ours(self, *, overwrite: bool) -> None:
        names = {
            child.name for child in self.path.glob("*") if child.name != LOCK_FILE and not is_staging(child)
        }
        # The record is the first thing written, and is looked for last: another rank may be writing it now.
        if (not names and not self.path.is_file()) or self._holds_run():
            return
        # A run deletes from these folders as it goes.
        own = (*self._models, self.labels, self.runners_up.parent, self.val_split.parent)
        taken = [folder.name for folder in own if folder.name in names]
        if taken or self.path.is_file() or not overwrite:
            other = f" It has a {taken[0]} of its own." if taken else " Or add --overwrite." * bool(names)
            raise InputError(
                f"{self.path} holds something other than a training run. Set out to a new folder.{other}"
            )

    def has_state(self) -> bool:
        return self.checkpoints.exist() or self.report.exists()

    def read_record(self) -> dict[str, Any] | None:
        """None if nothing has been trained here yet, so a failed start can be retried another way."""
        has_state = self.has_state()
        if not self._holds_run() or not (has_state or any(map(Path.exists, self._models))):
            return None
        record = read_json(self._record)
        require_version(record, FORMAT_VERSION, self._record)
        if record.get("contents", {}) is None:  # As `mark_as_run` leaves it.
            return None
        with reading(self._record):
            record = migrated(record, self._config)
        # The starting model is saved before the first checkpoint.
        return record if has_state or record["has_trained"] else None

    @property
    def _models(self) -> tuple[Path, ...]:
        return self.model, self.adapter, self.average

    def _own_files(self) -> list[Path]:
        """All that a run writes and that is there now."""
        files = [self.report, self.checkpoints.last, self.checkpoints.previous, self.metrics.path]
        files += [self._train_split, self.val_split, self._config, self._record]
        files += [self.path / "wandb.json"] * self._is_run
        folders = (*self._models, *self.runners_up.glob("step-*"))
        files += [path for folder in folders for name in _MODEL_FILES for path in folder.glob(name)]
        files += [path for name in _LABEL_FILES for path in self.labels.glob(f"*/{name}")]
        return [path for path in files if path.is_file()]

    def require_no_input(self, inputs: Iterable[PathLike]) -> None:
        """Before a run starts afresh. An earlier run's config.yaml may be read, and is then written again."""
        outputs = Outputs("train", inputs, overwrite=True)
        for path in self._own_files():
            if not self._is_run:
                outputs.claim_file(path)
            elif path != self._config:
                outputs.require_no_input(path)
                outputs.require_no_input(path.parent)

    def clear(self) -> None:
        """Removes what an earlier run left, and no other file."""
        for path in self._own_files():
            if path != self._record:  # It is replaced, so that the folder stays a run's.
                path.unlink()
        for folder in (*self._models, *self.runners_up.glob("step-*"), *self.labels.glob("*")):
            with suppress(OSError):
                folder.rmdir()

    def mark_as_run(self) -> None:
        """Before a logger or a callback writes here, so that a start that fails leaves a run's folder."""
        if not self._holds_run():
            write_json(
                self._record, {"format_version": FORMAT_VERSION, "contents": None, "has_trained": False}
            )

    def note_trained(self) -> None:
        """From its first checkpoint on, a run holds a model that another must not take the place of."""
        if not (record := read_json(self._record))["has_trained"]:
            write_json(self._record, record | {"has_trained": True})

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
        write_lines(self._config, OmegaConf.to_yaml(asdict(settings)).splitlines())

    def save_split(self, corpus: Corpus, train: np.ndarray, val: np.ndarray) -> None:
        for path, rows in ((self._train_split, train), (self.val_split, val)):
            write_lines(path, corpus.manifest_lines(rows))
