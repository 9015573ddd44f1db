"""Transcribes the rows of a large job: deals them to torchrun's ranks, and keeps a journal to resume from."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from nemo_like.data.cuts import Row
from nemo_like.errors import InputError, Problem
from nemo_like.files import read_json, require_version, write_json, writing
from nemo_like.inference.inputs import Clip, clip_of
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.results import (
    SCORE_FIELDS,
    SCORED_AS,
    Statistics,
    Transcript,
    WindowResult,
    WindowResults,
)
from nemo_like.inference.transcribe import BatchResult, transcribe_clips
from nemo_like.launcher import is_launched, srun_task
from nemo_like.logging import counted, notice, warn
from nemo_like.model import Model
from nemo_like.text.prompt import Slots

# An input row can be an earlier result, and then has these already.
_RESULT_FIELDS = ("pred_text", "truncated", "looped", "error")
# The ranks meet only at the end, which one of them can reach hours before another.
_RANK_TIMEOUT = timedelta(days=7)
_MEETING_TIMEOUT = timedelta(minutes=3)


@dataclass(frozen=True)
class RowResult:
    """A row with its transcript, or with why it has none."""

    row: Row
    # None if the row has no audio to decode.
    clip: Clip | None
    outcome: Transcript | Problem

    def to_dict(self, *, with_words: bool = True) -> dict[str, Any]:
        """The result row that is written as JSON Lines: the row's own fields, and the outcome's."""
        stale = (*_RESULT_FIELDS, *(("segments", "warning") if "pred_text" in self.row.fields else ()))
        stale += SCORE_FIELDS if SCORED_AS in self.row.fields else ()
        fields = {name: value for name, value in self.row.fields.items() if name not in stale}
        if isinstance(outcome := self.outcome, Problem):
            return fields | {"error": str(outcome)}
        fields |= {"pred_text": outcome.text, "language": outcome.language, "truncated": outcome.truncated}
        fields |= {name: value for name in ("looped", "warning") if (value := getattr(outcome, name))}
        if outcome.segments is not None:
            fields["segments"] = [asdict(segment) for segment in outcome.segments]
            for segment in fields["segments"]:
                words, channel = segment.pop("words"), segment.pop("channel")
                segment |= {} if channel is None else {"channel": channel}
                segment |= {"words": list(words)} if with_words else {}
        return fields


@dataclass(frozen=True)
class Ranks:
    """The processes that torchrun started for one job, and which of them this is."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. It waits for them all."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def device(self, asked: str | None) -> str | None:
        """This rank's own GPU, unless one device was asked for."""
        if self.size == 1 or asked not in (None, "auto", "cuda") or not torch.cuda.is_available():
            return asked
        return f"cuda:{int(os.environ.get('LOCAL_RANK', self.rank)) % torch.cuda.device_count()}"


ALONE = Ranks()


def share_among_srun_tasks() -> None:
    """Makes srun's tasks the ranks of one job, as torchrun's are, if they all have the same command line.

    Tasks may also be given files of their own, and then each works alone. So does a command that a task's
    script runs, since the other tasks might never come to meet it.
    """
    task = srun_task()
    if task is None or is_launched() or os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        return
    place = f"tcp://{task.address}:{task.port + 1}"
    try:
        dist.init_process_group("gloo", place, _MEETING_TIMEOUT, task.world_size, task.rank)
    except dist.DistError:
        warn("not all of srun's tasks have started this command, so this one works alone.")
        return
    commands = Ranks(task.rank, task.world_size).gather((Path.cwd(), *sys.argv))
    dist.destroy_process_group()
    if len(set(commands)) == 1:
        os.environ.update(
            RANK=str(task.rank), LOCAL_RANK=str(task.local_rank), WORLD_SIZE=str(task.world_size)
        )
        os.environ.update(MASTER_ADDR=task.address, MASTER_PORT=str(task.port))


@contextmanager
def joined_ranks(distributed: bool) -> Iterator[Ranks]:
    """Joins the other ranks, if `distributed` and there are any. A caller's process group is not used."""
    if not distributed or not (is_launched() or dist.is_initialized()):
        yield ALONE
        return
    group = None
    if dist.is_initialized():
        group = dist.new_group(backend="gloo", timeout=_RANK_TIMEOUT)
    else:
        dist.init_process_group("gloo", timeout=_RANK_TIMEOUT)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)


def transcribe_rows(
    model: Model,
    rows: Sequence[Row],
    options: DecodeOptions,
    *,
    overrides: Slots | None = None,
    stage: str = "Transcribing",
    statistics: Statistics | None = None,
    journal: "Journal | None" = None,
    ranks: Ranks = ALONE,
    on_batch: Callable[[dict[int, RowResult]], None] | None = None,
) -> list[RowResult]:
    """A result for each row, on every rank. A row that fails or is cut short is named in a warning.

    `overrides` are prompt slots that win over a row's own. `on_batch` gets each row as it is finished.
    """
    statistics = statistics or Statistics()
    clips = {i: clip_of(row, options, overrides) for i, row in enumerate(rows) if row.cut and not row.problem}
    # Dealt by length, so that the ranks get about as much audio each.
    to_do = sorted(sorted(clips, key=lambda index: -clips[index].duration)[ranks.rank :: ranks.size])
    outcomes: dict[int, Transcript | Problem] = {}

    def finish(done: dict[int, Transcript | Problem]) -> None:
        outcomes.update(done)
        results = {index: RowResult(rows[index], clips.get(index), done[index]) for index in sorted(done)}
        for result in results.values():
            _warn_of_faults(result)
        if results and on_batch is not None:
            on_batch(results)

    if ranks.rank == 0:
        finish({i: Problem(row.where, str(row.problem)) for i, row in enumerate(rows) if i not in clips})
    keys, resumed = [], {}
    if journal is not None:
        key_of = {index: _row_key(rows[index], clips[index].slots) for index in to_do}
        finish({index: journal.finished[key] for index, key in key_of.items() if key in journal.finished})
        to_do = [index for index in to_do if index not in outcomes]
        keys, statistics.num_resumed = [key_of[index] for index in to_do], len(key_of) - len(to_do)
        resumed = {i: journal.unfinished[key] for i, key in enumerate(keys) if key in journal.unfinished}
        if statistics.num_resumed or resumed:
            notice(f"Continuing from {journal.folder}: {counted(statistics.num_resumed, 'row')} done before.")

    def save_and_finish(batch: BatchResult) -> None:
        if journal is not None:
            journal.save(batch, keys)
        finish({to_do[index]: outcome for index, outcome in batch.finished.items()})

    transcribe_clips(
        model,
        [clips[index] for index in to_do],
        options,
        stage=f"{stage} (rank 0 of {ranks.size})" if stage and ranks.size > 1 else stage,
        statistics=statistics,
        resumed=resumed,
        on_batch=save_and_finish,
    )

    gathered = ranks.gather((outcomes, statistics))
    outcomes = {index: outcome for done, _ in gathered for index, outcome in done.items()}
    statistics.pool([own for _, own in gathered])
    for index, row in enumerate(rows):
        statistics.count_row(row.where, outcomes[index])
    return [RowResult(row, clips.get(index), outcomes[index]) for index, row in enumerate(rows)]


def _warn_of_faults(result: RowResult) -> None:
    where, outcome = result.row.where, result.outcome
    if isinstance(outcome, Problem):
        warn(str(outcome))
        return
    if outcome.truncated:
        why = "it looped, also when tried again" if outcome.looped else "words may be missing"
        warn(f"{where}: the text stops before the speech does: {why}.")
    if outcome.warning:
        warn(f"{where}: {outcome.warning}")


# The journal

_JOURNAL_VERSION = 1
_JOB_FILE = "job.json"
# These change only how the work is done, and must be free to lower after a job ran out of memory.
_FREE_TO_CHANGE = ("batch_size", "batch_tokens", "compile")


class Journal:
    """The work of an unfinished job, from which the same command continues it after a kill.

    Each rank appends a line for each batch, so a batch is saved whole or not at all. Failed rows are redone.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self._path = folder, folder / f"rank{rank}.jsonl"
        # What any rank of an earlier run did, by the key of each row.
        self.finished: dict[str, Transcript] = {}
        self.unfinished: dict[str, WindowResults] = {}
        for path in sorted(folder.glob("rank*.jsonl")):
            with path.open(encoding="ascii", errors="replace") as lines:
                for line in lines:
                    # A kill can tear the last line, whose batch is then simply done again.
                    with suppress(ValueError, KeyError, TypeError, AttributeError):
                        self._restore(json.loads(line))

    def _restore(self, batch: dict[str, Any]) -> None:
        for key, windows in batch["passages"].items():
            restored: WindowResults = {}
            for name, parts in windows.items():
                start, _, channel = name.partition("/")
                restored[int(channel) if channel else None, int(start)] = [
                    *map(WindowResult.from_dict, parts)
                ]
            self.unfinished.setdefault(key, {}).update(restored)
        for key, stored in batch["finished"].items():
            self.finished[key] = Transcript.from_dict(stored)
            self.unfinished.pop(key, None)

    def save(self, batch: BatchResult, keys: Sequence[str]) -> None:
        """`keys` has the key of each clip that `batch` can name."""
        finished = {keys[i]: done for i, done in batch.finished.items() if isinstance(done, Transcript)}
        unfinished = {
            keys[i]: {
                f"{start}" if own is None else f"{start}/{own}": parts
                for (own, start), parts in windows.items()
            }
            for i, windows in batch.unfinished.items()
        }
        if finished or unfinished:
            # The line break comes first, to end a line that a kill tore.
            line = "\n" + json.dumps({"finished": finished, "passages": unfinished}, default=asdict)
            with writing(self._path), self._path.open("a", encoding="ascii") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())


@contextmanager
def open_journal(
    output: Path | None, model: Model, options: DecodeOptions, overrides: Slots, ranks: Ranks
) -> Iterator[Journal | None]:
    """The journal beside `output`, or None if that is no file or folder.

    Write the output inside the block: the journal is removed if the block ends well.
    """
    if output is None or (output.exists() and not output.is_file() and not output.is_dir()):
        yield None
        return
    output = output.resolve()
    folder = output / "transcripts.partial" if output.is_dir() else output.with_name(f"{output.name}.partial")
    if folder.is_file():
        raise InputError(f"{folder} is in the way: the job keeps its progress under that name. Move it.")
    settings = {name: value for name, value in asdict(options).items() if name not in _FREE_TO_CHANGE}
    job = {"format_version": _JOURNAL_VERSION, "model": _model_key(model), **settings, **overrides}
    job = json.loads(_as_json(job))  # As it will be read back.
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / f"rank{ranks.rank}.lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another job is writing {output}. Wait for it, or choose another output.") from None
    # One rank of each node, since each may have the output on a disk of its own.
    is_done, keeps_folder = False, ranks.size == 1 or int(os.environ.get("LOCAL_RANK", ranks.rank)) == 0
    try:
        with lock:
            if _has_work(folder):
                _require_same_job(folder, job)
            elif keeps_folder:
                write_json(folder / _JOB_FILE, job)
            ranks.gather(None)
            yield Journal(folder, ranks.rank)
        # After the lock, since Windows deletes no file that another rank has open.
        ranks.gather(None)
        is_done = True
    finally:
        if (is_done and keeps_folder) or (ranks.size == 1 and not _has_work(folder)):
            _remove_journal(folder)


def _as_json(content: object) -> str:
    return json.dumps(content, default=str)


def _model_key(model: Model) -> str:
    rules = [model.window, model.suppressed_tokens, model.suppressed_first_tokens, model.prompt.settings()]
    digest = hashlib.sha256(_as_json(rules).encode() + b"".join(model.tokenizer.files().values()))
    for tensor in model.network.state_dict().values():
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _row_key(row: Row, slots: Slots) -> str:
    """It changes with the row, its prompt or its audio, so that nothing gets a stale result."""
    facts: list[Any] = [row.where, row.fields, slots, row.cut and (row.cut.start, row.cut.duration)]
    if row.audio_path is None:
        facts.append(getattr(row.cut, "recording_id", None))  # Audio in memory is named by its content.
    with suppress(OSError):
        status = Path(row.audio_path).stat() if row.audio_path else None
        facts.append(status and (status.st_size, status.st_mtime_ns))
    return hashlib.sha256(_as_json(facts).encode()).hexdigest()[:24]


def _has_work(folder: Path) -> bool:
    return any(path.stat().st_size for path in folder.glob("rank*.jsonl"))


def _require_same_job(folder: Path, job: dict[str, Any]) -> None:
    stored = read_json(folder / _JOB_FILE)
    require_version(stored, _JOURNAL_VERSION, folder / _JOB_FILE)
    if changed := [name for name in stored | job if stored.get(name) != job.get(name)]:
        name, before = changed[0], str(stored.get(changed[0]))[:60]
        other = "another model" if name == "model" else f"other options ({name} was {before})"
        raise InputError(
            f"{folder} holds an unfinished job with {other}. Run that command again to finish it, "
            "or delete that folder to start afresh."
        )


def _remove_journal(folder: Path) -> None:
    # Only our own files, and the description last, so that a kill leaves a job that still opens.
    for path in [*folder.glob("rank*.jsonl"), *folder.glob("rank*.lock"), folder / _JOB_FILE]:
        path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
