"""A teacher's labels as rows: those that a run trains on, and the manifest in which a user mends them."""

import dataclasses
import math
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nemo_like.data.corpus import Corpus
from nemo_like.data.cuts import (
    CONFIDENCE,
    DROPPED,
    TEACHER_TEXT,
    WHERE_FIELD,
    Row,
    in_time_order,
    is_cut,
    slots_of,
    with_fields,
    without_text,
)
from nemo_like.data.index import portable_line
from nemo_like.data.sources import SourceSpec
from nemo_like.logging import clock, counted
from nemo_like.training.compose import literal
from nemo_like.training.distill.transcriber import Label

MANIFEST_NAME = "labels.jsonl"
# What the viewer calls the first manifest that it makes of that one.
_MENDED_NAME = "labels.mended.jsonl"
_REASONS = {
    "doubtful": "doubtful",
    "looped": "looped",
    "cut_off": "cut off",
    "no_speech": "with no speech",
    "other_language": "in another language",
}


def why_dropped(label: Label, min_confidence: float) -> str | None:
    if not label.text:
        return "no_speech"
    return label.fault or ("doubtful" if label.confidence < min_confidence else None)


def describe_dropped(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {_REASONS[reason]}" for reason, count in counts.items())


def labelled_row(row: Row, label: Label, dropped: str | None) -> Row:
    """The label's piece of the row, with its text. A dropped one is a row too, so that it can be mended."""
    whole, where = row.cut, row.where
    assert whole is not None
    cut, times = without_text(whole), {"duration": whole.duration}
    if not math.isclose(label.duration, whole.duration, abs_tol=1e-3):
        offset = round(label.offset, 3)
        cut = cut.truncate(offset=offset, duration=round(min(label.duration, whole.duration - offset), 3))
        where, times = f"{where} at {offset:.2f} s", {"offset": round(cut.start, 6), "duration": cut.duration}
    fields = {TEACHER_TEXT: label.text, CONFIDENCE: label.confidence} | (
        {DROPPED: dropped} if dropped else {}
    )
    cues = in_time_order(whole)
    speakers = {cue.speaker for cue in cues}
    cue = {
        "id": where,
        "text": label.text,
        "speaker": speakers.pop() if len(speakers) == 1 else None,
        "language": cues[0].language if cues else None,
        # Not on the cut, since Lhotse stores no field of a mixed one.
        "custom": ((cues and cues[0].custom) or {}) | fields,
    }
    cut = cut.fill_supervision(add_empty=True).map_supervisions(lambda s: dataclasses.replace(s, **cue))
    cut = with_fields(cut, **{WHERE_FIELD: where})
    cut.id = where
    is_flat = row.portable and not is_cut(row.portable)
    portable = row.portable | times | {"text": label.text} | fields if is_flat else {}
    return Row(where, portable or {"id": where}, cut, None, portable, row.audio_path)


def manifest_lines(corpus: Corpus, places: list[int]) -> list[str]:
    """The rows of the corpus's sources at `places`: the labels, most doubtful first, and then the others."""
    ranked = []
    for source in (corpus.original.sources[place] for place in places):
        for row in (corpus.in_language(row) for span in source.spans() for row in source.rows(*span)):
            if row.cut is not None:
                slots = slots_of(row.cut)
                ranked.append(
                    (slots.get(CONFIDENCE, 1) if TEACHER_TEXT in slots else math.inf, portable_line(row))
                )
    return [line for _, line in sorted(ranked, key=lambda pair: pair[0])]


def sources_after_mending(labelled: list[SourceSpec], others: list[SourceSpec]) -> list[dict[str, Any]]:
    """The next run's data.train. The first stands for the `labelled` sources, and lacks its path."""
    plain = SourceSpec("", is_for_teacher=True)
    weight = sum(spec.weight or 0 for spec in labelled) or None
    mended = dataclasses.replace(plain, weight=weight, codec=labelled[0].codec)
    return [
        {
            key: str(value) if key == "path" else value
            for key, value in vars(spec).items()
            if value != getattr(plain, key)
        }
        for spec in (mended, *others)
    ]


def describe_teacher(teacher: Mapping[str, Any]) -> str:
    """`teacher` is that entry of report.json."""
    kept = f"{counted(teacher['num_labels'], 'label')} ({clock(teacher['seconds'])} of audio)"
    dropped = f" Dropped: {describe_dropped(teacher['dropped'])}." if teacher["dropped"] else ""
    if "other_language" in teacher["dropped"]:
        dropped += " To train on other languages too, name each source's or row's language."
    return f"The teacher, {teacher['pretrained']}, gave {kept}.{dropped}"


def mending_commands(teacher: Mapping[str, Any], out: Path) -> Iterator[str]:
    """The lines that say how to correct the labels of the run in `out`, and train on the result."""
    out = out.resolve() if out.name in ("", "..") or str(out).startswith("-") else out
    first, *others = teacher["next_train"]
    mended = str(out / _MENDED_NAME)
    sources = literal([{"path": mended, **first}, *others]) if first or others else mended
    yield "To do better, correct the first labels (the most doubtful), write the manifest, and train on it:"
    yield f"  {shlex.join(['nemo-like', 'view', str(out / MANIFEST_NAME), '--output', str(out)])}"
    settings = ["--config", str(out / "config.yaml"), f"data.train={sources}", f"out={out}-mended"]
    yield f"  {shlex.join(['nemo-like', 'train', *settings])}"
