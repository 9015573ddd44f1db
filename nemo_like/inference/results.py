"""Transcribes rows: shares them among ranks, saves and resumes their batches, and warns of faults."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from nemo_like.data.cuts import Row
from nemo_like.errors import Problem
from nemo_like.inference.clips import Clip
from nemo_like.inference.inputs import clip_of
from nemo_like.inference.journal import Journal, row_key
from nemo_like.inference.options import DecodeOptions
from nemo_like.inference.outputs import format_lines
from nemo_like.inference.passages import Transcript
from nemo_like.inference.ranks import ALONE, Ranks
from nemo_like.inference.statistics import Statistics
from nemo_like.inference.transcriber import Step, transcribe_clips
from nemo_like.logging import counted, notice, warn
from nemo_like.model import Model
from nemo_like.text.prompt import Slots

__all__ = ["Result", "format_lines", "transcribe_rows"]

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
