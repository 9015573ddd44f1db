"""Transcribes rows: shares them among ranks, saves and resumes their batches, and warns of faults."""

import hashlib
import json
import os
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
from nemo_like.inference.inputs import clip_of
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.results import Passage, Transcript
from nemo_like.inference.statistics import Statistics
from nemo_like.inference.transcribe import Clip, Step, transcribe_clips
from nemo_like.logging import counted, notice, warn
from nemo_like.model import Model
from nemo_like.text.prompt import Slots

# The ranks meet only at the end, which one of them can reach hours before another.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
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
        if self.size == 1 or asked not in (None, "auto", "cuda") or not torch.cuda.is_available():
            return asked
        return f"cuda:{int(os.environ.get('LOCAL_RANK', self.rank)) % torch.cuda.device_count()}"


ALONE = Ranks()


def is_launched() -> bool:
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.environ.get("WORLD_SIZE", "1") != "1"


@contextmanager
def joined_ranks(distributed: bool) -> Iterator[Ranks]:
    if not distributed or not (is_launched() or dist.is_initialized()):
        yield ALONE
        return
    group = None
    if dist.is_initialized():
        group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    else:
        dist.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)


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


# An input row can be an earlier result.
_RESULT_FIELDS = ("pred_text", "truncated", "looped", "error")


@dataclass(frozen=True)
class Result:
    row: Row
    clip: Clip | None
    outcome: Transcript | Problem

    def to_dict(self, *, with_words: bool = True) -> dict[str, Any]:
        stale = (*_RESULT_FIELDS, *(("segments", "warning") if "pred_text" in self.row.fields else ()))
        fields = {name: value for name, value in self.row.fields.items() if name not in stale}
        if isinstance(outcome := self.outcome, Problem):
            return fields | {"error": str(outcome)}
        fields |= {"pred_text": outcome.text, "language": outcome.language, "truncated": outcome.truncated}
        fields |= {name: value for name in ("looped", "warning") if (value := getattr(outcome, name))}
        if outcome.segments is not None:
            fields["segments"] = [asdict(segment) for segment in outcome.segments]
            for segment in fields["segments"]:
                words = segment.pop("words")
                segment |= {"words": list(words)} if with_words else {}
        return fields


def _warn_about(where: str, outcome: Transcript | Problem) -> None:
    if isinstance(outcome, Problem):
        warn(str(outcome))
        return
    if outcome.truncated:
        why = "it looped, also when tried again" if outcome.looped else "words may be missing"
        warn(f"{where}: the text stops before the speech does: {why}.")
    if outcome.warning:
        warn(f"{where}: {outcome.warning}")


def transcribe_rows(
    model: Model,
    rows: Sequence[Row],
    options: DecodeOptions,
    *,
    overrides: Slots | None = None,
    stage: str = "Transcribing",
    statistics: Statistics | None = None,
    journal: Journal | None = None,
    ranks: Ranks = ALONE,
    on_batch: Callable[[dict[int, Result]], None] | None = None,
) -> list[Result]:
    """Names each row that fails or is cut off in a warning, and carries on. Every rank gets all results."""
    statistics = statistics or Statistics()
    clips = {i: clip_of(row, options, overrides) for i, row in enumerate(rows) if row.cut and not row.problem}
    # Dealt by length, so that the ranks get about as much audio each.
    share = sorted(sorted(clips, key=lambda index: -clips[index].duration)[ranks.rank :: ranks.size])
    outcomes: dict[int, Transcript | Problem] = {}

    def finish(done: dict[int, Transcript | Problem]) -> None:
        outcomes.update(done)
        for index in sorted(done):
            _warn_about(rows[index].where, done[index])
        if done and on_batch is not None:
            on_batch({index: Result(rows[index], clips.get(index), done[index]) for index in sorted(done)})

    def on_step(step: Step) -> None:
        if journal is not None:
            journal.save(step, keys)
        finish({share[place]: outcome for place, outcome in step.finished.items()})

    if ranks.rank == 0:
        finish({i: Problem(row.where, str(row.problem)) for i, row in enumerate(rows) if i not in clips})
    keys, earlier = [], {}
    if journal is not None:
        key_of = {index: row_key(rows[index], clips[index].slots) for index in share}
        finish({index: journal.finished[key] for index, key in key_of.items() if key in journal.finished})
        share = [index for index in share if index not in outcomes]
        keys, statistics.num_resumed = [key_of[index] for index in share], len(key_of) - len(share)
        earlier = {place: journal.passages[key] for place, key in enumerate(keys) if key in journal.passages}
        if statistics.num_resumed or earlier:
            notice(f"Continuing from {journal.folder}: {counted(statistics.num_resumed, 'row')} done before.")
    if stage and ranks.size > 1:
        stage = f"{stage} (rank 0 of {ranks.size})"
    own = [clips[index] for index in share]
    transcribe_clips(
        model, own, options, stage=stage, statistics=statistics, earlier=earlier, on_step=on_step
    )

    gathered = ranks.gather((outcomes, statistics))
    outcomes = {index: outcome for done, _ in gathered for index, outcome in done.items()}
    statistics.pool([figures for _, figures in gathered])
    for index, row in enumerate(rows):
        if isinstance(outcome := outcomes[index], Problem):
            statistics.count_row(row.where, failed=True)
        else:
            statistics.count_row(row.where, failed=False, truncated=outcome.truncated, looped=outcome.looped)
    return [Result(row, clips.get(index), outcomes[index]) for index, row in enumerate(rows)]
