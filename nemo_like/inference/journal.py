"""Saves each batch beside the output, so that the same command continues a job that was killed."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from nemo_like.data.cuts import Row
from nemo_like.errors import InputError
from nemo_like.files import read_json, require_version, write_json, writing
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.passages import Passage, Transcript
from nemo_like.inference.ranks import Ranks
from nemo_like.inference.transcriber import Step
from nemo_like.model import Model
from nemo_like.text.prompt import Slots

FORMAT_VERSION = 1
_JOB_FILE = "job.json"
# These change only how the work is done, and must be free to lower after a job ran out of memory.
_FREE_TO_CHANGE = ("batch_size", "batch_tokens", "compile")


def _plain(content: object) -> str:
    return json.dumps(content, default=str)


def _model_key(model: Model) -> str:
    rules = [model.window, model.suppressed_tokens, model.suppressed_first_tokens, model.prompt.settings()]
    digest = hashlib.sha256(_plain(rules).encode() + b"".join(model.tokenizer.files().values()))
    for tensor in model.network.state_dict().values():
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def row_key(row: Row, slots: Slots) -> str:
    """It changes with the row, its prompt or its audio, so that nothing gets a stale result."""
    facts: list[Any] = [row.where, row.fields, slots, row.cut and (row.cut.start, row.cut.duration)]
    if row.audio_path is None:
        facts.append(getattr(row.cut, "recording_id", None))  # Audio in memory is named by its content.
    with suppress(OSError):
        status = Path(row.audio_path).stat() if row.audio_path else None
        facts.append(status and (status.st_size, status.st_mtime_ns))
    return hashlib.sha256(_plain(facts).encode()).hexdigest()[:24]


class Journal:
    """A line for each batch, so a batch is saved whole or not at all. Failed rows are tried again."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self._path = folder, folder / f"rank{rank}.jsonl"
        self.finished: dict[str, Transcript] = {}
        self.passages: dict[str, dict[int, list[Passage]]] = {}
        for path in sorted(folder.glob("rank*.jsonl")):
            with path.open(encoding="ascii", errors="replace") as lines:
                for line in lines:
                    # A kill can tear the last line, whose batch is then simply done again.
                    with suppress(ValueError, KeyError, TypeError, AttributeError):
                        self._restore(json.loads(line))

    def _restore(self, batch: dict[str, Any]) -> None:
        for key, windows in batch["passages"].items():
            restored = {int(start): [*map(Passage.from_dict, parts)] for start, parts in windows.items()}
            self.passages.setdefault(key, {}).update(restored)
        for key, stored in batch["finished"].items():
            self.finished[key] = Transcript.from_dict(stored)
            self.passages.pop(key, None)

    def save(self, step: Step, keys: Sequence[str]) -> None:
        finished = {
            keys[index]: done for index, done in step.finished.items() if isinstance(done, Transcript)
        }
        passages = {keys[index]: windows for index, windows in step.passages.items()}
        if finished or passages:
            # The line break comes first, to end a line that a kill tore.
            line = "\n" + json.dumps({"finished": finished, "passages": passages}, default=asdict)
            with writing(self._path), self._path.open("a", encoding="ascii") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())


def _has_work(folder: Path) -> bool:
    return any(path.stat().st_size for path in folder.glob("rank*.jsonl"))


def _require_same_job(folder: Path, job: dict[str, Any]) -> None:
    stored = read_json(folder / _JOB_FILE)
    require_version(stored, FORMAT_VERSION, folder / _JOB_FILE)
    if changed := [name for name in stored | job if stored.get(name) != job.get(name)]:
        name = changed[0]
        other = (
            "another model" if name == "model" else f"other options ({name} was {str(stored.get(name))[:60]})"
        )
        raise InputError(
            f"{folder} holds an unfinished job with {other}. Run that command again to finish it, "
            "or delete that folder to start afresh."
        )


def _remove(folder: Path) -> None:
    # Only our own files, and the description last, so that a kill leaves a job that still opens.
    for path in [*folder.glob("rank*.jsonl"), *folder.glob("rank*.lock"), folder / _JOB_FILE]:
        path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def open_journal(
    output: Path | None, model: Model, options: DecodeOptions, overrides: Slots, ranks: Ranks
) -> Iterator[Journal | None]:
    """Write the output inside the block: the journal is removed if the block ends well."""
    if output is None or (output.exists() and not output.is_file() and not output.is_dir()):
        yield None
        return
    output = output.resolve()
    folder = output / "transcripts.partial" if output.is_dir() else output.with_name(f"{output.name}.partial")
    if folder.is_file():
        raise InputError(f"{folder} is in the way: the job keeps its progress under that name. Move it.")
    settings = {name: value for name, value in asdict(options).items() if name not in _FREE_TO_CHANGE}
    job = json.loads(
        _plain({"format_version": FORMAT_VERSION, "model": _model_key(model), **settings, **overrides})
    )
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / f"rank{ranks.rank}.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another job is writing {output}. Wait for it, or choose another output.") from None
    is_done = False
    try:
        with lock:
            if _has_work(folder):
                _require_same_job(folder, job)
            else:
                write_json(folder / _JOB_FILE, job)
            ranks.gather(None)
            yield Journal(folder, ranks.rank)
            ranks.gather(None)
            is_done = True
    finally:
        if is_done or (ranks.size == 1 and not _has_work(folder)):
            _remove(folder)
