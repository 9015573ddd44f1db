"""A run's folder: where each file lies, the record in run.json, and the lock that keeps a second run out."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import psutil
from filelock import SoftFileLease, Timeout
from omegaconf import OmegaConf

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
from nemo_like.formats import native, peft
from nemo_like.formats.weights import reading
from nemo_like.logging import notice
from nemo_like.overwriting import Outputs
from nemo_like.training.compose import flatten, read_config_file
from nemo_like.training.config import KEPT_KEYS, Settings, on_resume
from nemo_like.training.corpora import Corpora
from nemo_like.training.distill.label_rows import MANIFEST_NAME
from nemo_like.training.distill.labels import LABEL_FILES

FORMAT_VERSION = 4
_OLDEST_VERSION = 3
# How report.html begins. Earlier releases wrote none, so a file of that name may be the user's own.
PAGE_START = '<!doctype html><html lang="en"><head><meta name="generator" content="nemo_like">'

_LOCK_FILE = ".lock"
_HEARTBEAT_SECONDS = 3.0
# A holder on another host cannot be looked up, so it counts as dead after this many missed heartbeats.
# filelock refuses a lease of another length, so neither number may change between releases.
_NUM_MISSED_BEATS = 10
# A lock this old is dead without waiting. It is far more than two hosts' clocks differ by.
_CLEARLY_OLD_SECONDS = 600
_NUM_READS = 5


class RunFolder:
    """The folder that `out` names. It knows which files a run writes there, and touches no others."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = RunLock(path)
        self.model = path / native.RUN_MODEL_FOLDER
        self.adapter = path / "adapter"
        self.average = path / "average"
        self.labels = path / "labels"
        self.teacher_labels = self.labels / "teacher.json"
        self.label_manifest = path / MANIFEST_NAME
        self.speech = path / "speech"
        self.last_checkpoint = path / "checkpoints" / "last.ckpt"
        self.previous_checkpoint = path / "checkpoints" / "previous.ckpt"
        self.best_models = path / "checkpoints" / "best"
        self.report = path / "report.json"
        self.page = path / "report.html"
        self.metrics = path / "metrics.csv"
        self.wandb_run = path / "wandb.json"
        self.splits = {name: path / "split" / f"{name}.jsonl" for name in ("train", "val", "test")}
        self._record = path / "run.json"
        self._config = path / "config.yaml"
        self._models = (self.model, self.adapter, self.average)
        # A run deletes from these as it goes.
        self._subfolders = (*self._models, self.labels, self.best_models.parent, path / "split")
        self._was_run = self._holds_run()

    def has_checkpoint(self) -> bool:
        return self.last_checkpoint.exists() or self.previous_checkpoint.exists()

    def has_state(self) -> bool:
        """Whether there is a run to continue, or a finished one to report."""
        return self.has_checkpoint() or self.report.exists()

    def has_own_page(self) -> bool:
        with suppress(OSError), self.page.open("rb") as file:
            return file.read(len(PAGE_START)) == PAGE_START.encode()
        return False

    def _holds_run(self) -> bool:
        with suppress(InputError):  # Other programs write a run.json too, so its keys must be ours.
            return self._record.is_file() and read_json(self._record).keys() >= {"format_version", "contents"}
        return self.has_checkpoint()  # The record is damaged, which `read_record` reports.

    def read_record(self) -> dict[str, Any] | None:
        """The content of run.json, in the newest format.

        None if nothing has been trained here yet, so that a failed start can be retried with any settings.
        """
        has_state = self.has_state()
        if not self._holds_run() or not (has_state or any(map(Path.exists, self._models))):
            return None
        record = read_json(self._record)
        require_version(record, FORMAT_VERSION, self._record)
        if record.get("contents", {}) is None:  # As `mark_as_run` leaves it.
            return None
        with reading(self._record):
            record = _migrate(record, self._config)
        # The starting model is saved before the first checkpoint, so a model alone proves nothing.
        return record if has_state or record["has_trained"] else None

    def require_ours(self, *, overwrite: bool) -> None:
        """Refuses a folder with other things in it. With `overwrite`, a run may go beside them."""
        names = {
            child.name
            for child in self.path.glob("*")
            if not child.name.startswith(_LOCK_FILE) and not is_staging(child)
        }
        # The record is the first thing written, and is looked for last: another rank may be writing it now.
        if (not names and not self.path.is_file()) or self._holds_run():
            return
        taken = [folder.name for folder in self._subfolders if folder.name in names]
        if taken or self.path.is_file() or not overwrite:
            other = f" It has a {taken[0]} of its own." if taken else " Or add --overwrite." * bool(names)
            raise InputError(
                f"{self.path} holds something other than a training run. Set out to a new folder.{other}"
            )

    def require_writable(self) -> None:
        require_writable(self.path)

    def require_no_input(self, inputs: Iterable[PathLike]) -> None:
        """Refuses a fresh start that would replace a file which the run reads."""
        outputs = Outputs("train", inputs, overwrite=True)
        for path in self._own_files():
            if not self._was_run:
                outputs.claim_file(path)
            elif path != self._config:  # An earlier run's config.yaml may be read, and is then written again.
                outputs.require_no_input(path)
                outputs.require_no_input(path.parent)

    def _own_files(self) -> list[Path]:
        """The files now here that have the name of one that a run writes."""
        files = [self.report, self.last_checkpoint, self.previous_checkpoint, self.metrics]
        files += [*self._written_if_named(), *self.splits.values(), self.teacher_labels]
        files += [self._config, self._record, *[self.page] * self.has_own_page()]
        if self._was_run:
            files.append(self.wandb_run)
        for folder in (*self._models, *self.best_models.glob("step-*")):
            files += [path for name in (*native.FILES, *peft.FILES) for path in folder.glob(name)]
        files += [path for name in LABEL_FILES for path in self.labels.glob(f"*/{name}")]
        return [path for path in files if path.is_file()]

    def _written_if_named(self) -> list[Path]:
        """Only some runs write these, so in another run's folder they may be the user's own."""
        files = [self.label_manifest] if self.teacher_labels.exists() else []
        with suppress(InputError):
            if self._record.is_file() and read_json(self._record).get("kept", {}).get("data.text"):
                files += self.speech.glob("*")
        return files

    def require_free(self, path: Path) -> None:
        """Refuses to put `label_manifest` or `speech` in the place of something that no run wrote."""
        found = [*path.glob("*")] if path.is_dir() else [path] * path.exists()
        if set(found) - set(self._written_if_named()):
            raise InputError(f"{path} is not a run's, and this run would replace it. Move it, or change out.")

    def clear(self) -> None:
        """Removes what an earlier run left, and no other file."""
        for path in self._own_files():
            if path != self._record:  # `start` replaces it, so that the folder stays a run's.
                path.unlink()
        for folder in (*self._models, self.speech, *self.best_models.glob("step-*"), *self.labels.glob("*")):
            with suppress(OSError):
                folder.rmdir()

    def mark_as_run(self) -> None:
        """Call it before a logger or a callback writes here, so that a failed start leaves a run's folder."""
        if not self._holds_run():
            record = {"format_version": FORMAT_VERSION, "contents": None, "has_trained": False}
            write_json(self._record, record)

    def start(self, record: dict[str, Any], settings: Settings) -> None:
        """Writes run.json and config.yaml, and removes any file that a killed run left half written."""
        for folder in (self.path, self.best_models, *self._subfolders):
            for left in folder.glob(".*.partial"):
                shutil.rmtree(left) if left.is_dir() else left.unlink()
        # First, so that an extended run which is killed now does not pass for finished.
        self.report.unlink(missing_ok=True)
        if self.has_own_page():
            self.page.unlink()
        write_json(self._record, {"format_version": FORMAT_VERSION, **record})
        write_lines(self._config, OmegaConf.to_yaml(asdict(settings)).splitlines())

    def note_trained(self) -> None:
        """From its first checkpoint on, a run holds a model that another run must not replace."""
        if not (record := read_json(self._record))["has_trained"]:
            write_json(self._record, record | {"has_trained": True})

    def save_split(self, corpora: Corpora) -> None:
        """Writes data.train as a manifest for each of its parts, if any rows were held out."""
        for name, subset in ({"train": corpora.train} | corpora.held_out).items() if corpora.held_out else ():
            write_lines(self.splits[name], subset.corpus.manifest_lines(subset.rows))


def _migrate(record: dict[str, Any], config: Path) -> dict[str, Any]:
    """Brings an earlier release's record up to the newest format. `config` is the run's config.yaml."""
    if (version := record["format_version"]) < _OLDEST_VERSION:
        raise InputError(
            f"{config.parent} is a run of format {version}, which no release wrote, so it cannot continue. "
            "Give it as model.pretrained, with another out."
        )
    return _from_format_3(record, config) if version == 3 else record


def _from_format_3(record: dict[str, Any], config: Path) -> dict[str, Any]:
    """Such a run has its text as written, screens and joins nothing, and replays only what it names."""
    stored = dict(flatten(read_config_file(config))) if config.exists() else {}
    kept = {key: stored[key] for key in KEPT_KEYS if key in stored}
    if record["contents"]["data.replay"] is None:
        kept["data.replay"] = "none"
    ignored = (
        *("num_sanity_val_steps", "min_steps", "min_epochs", "profiler", "enable_model_summary"),
        *("limit_test_batches", "limit_predict_batches", "use_distributed_sampler"),
    )
    settings = {key: value for key, value in record["settings"].items() if on_resume(key) == "fixed"}
    for name in ignored:  # Its release accepted these, and they had no effect.
        settings.pop(f"trainer.{name}", None)
    settings |= {
        "data.style": "as_written",
        "data.join_share": 0.0,
        "validation.guard": False,
        "data.screen": False,
        "model.label_smoothing": 0.0,
        "model.dropout": None,
        "optim._target_": "torch.optim.AdamW",
        "scheduler.name": "linear",
        "data.test_share": 0.0,
        # Of no effect, since it has no teacher.pretrained.
        "teacher.beam": 4,
        "teacher.min_confidence": 0.37,
    }
    added = {"kept": kept, "teacher_prompts": {}, "has_trained": True, "is_unsifted": True}
    return record | added | {"format_version": 4, "settings": settings}


class RunLock:
    """Keeps two runs out of one folder, even on mounts that have neither locks nor links.

    It is a filelock lease: a file that names its holder, who keeps touching it. filelock replaces a dead
    holder's file only where the file system can swap two names, which NFS cannot, so this class does that.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / _LOCK_FILE
        self._lease = SoftFileLease(
            self._path,
            lease_duration=_NUM_MISSED_BEATS * _HEARTBEAT_SECONDS,
            heartbeat_interval=_HEARTBEAT_SECONDS,
            blocking=False,
        )

    def __enter__(self) -> Self:
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self._try_acquire():
                self._take_over()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._lease.release()

    def require_held(self) -> None:
        """Call it before each write: a holder that slept for long may have lost the folder to another run."""
        for _ in range(_NUM_READS):
            with suppress(OSError):
                if (token := self._lease.token) and token.encode() in self._path.read_bytes():
                    if self._lease.compromise:  # filelock stops its heartbeat once a mount has been away.
                        os.utime(self._path)
                    return
            time.sleep(_HEARTBEAT_SECONDS / _NUM_READS)  # A mount can be away for a moment.
        raise InputError(
            f"Another run has taken over {self._folder}, so this one stops. Let that one finish."
        )

    def _try_acquire(self) -> bool:
        with suppress(Timeout):
            self._lease.acquire()
        return self._lease.is_locked

    def _take_over(self) -> None:
        if not self._is_holder_alive():
            self._lease.force_break()
            if self._try_acquire():
                time.sleep(0.2)  # Of two runs that found the holder dead together, the later one wins.
                self.require_held()
                return
        owner = self._lease.owner
        who = f" (process {owner.pid} on {owner.hostname.partition('?')[0]})" if owner else ""
        raise InputError(
            f"Another run is writing to {self._folder}{who}. Stop it, or set out to a new folder."
        )

    def _is_holder_alive(self) -> bool:
        owner = self._lease.owner  # None for the lock of an earlier release, which has a heartbeat too.
        if owner is not None and owner.hostname == _this_host():
            with suppress(psutil.AccessDenied):
                return _has_open(owner.pid, self._path)
        with suppress(FileNotFoundError):
            if time.time() - (last_beat := self._last_heartbeat()) < _CLEARLY_OLD_SECONDS:
                notice(f"{self._folder} was in use a moment ago. Waiting to see whether it still is.")
                for _ in range(_NUM_MISSED_BEATS):
                    time.sleep(_HEARTBEAT_SECONDS)
                    if self._last_heartbeat() != last_beat:
                        return True
        return False

    def _last_heartbeat(self) -> float:
        with self._path.open("rb") as file:  # NFS refreshes a file's times only when it is opened.
            return os.fstat(file.fileno()).st_mtime


def _this_host() -> str:
    """This host's name as a lease has it, which tells apart containers that share a name."""
    with tempfile.TemporaryDirectory() as folder, SoftFileLease(Path(folder, _LOCK_FILE)) as lease:
        assert lease.owner is not None
        return lease.owner.hostname


def _has_open(pid: int, path: Path) -> bool:
    """A holder keeps its lock open. A zombie does not, nor does a process that was given its id later."""
    try:
        return any(Path(file.path) == path.resolve() for file in psutil.Process(pid).open_files())
    except psutil.NoSuchProcess:
        return False
