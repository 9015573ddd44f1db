"""Chooses the clips and the long recordings on which an export is compared with ours."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import Row
from nemo_like.data.screening import require_decodable, require_reference
from nemo_like.errors import InputError, Problem
from nemo_like.inference.clips import Clip
from nemo_like.inference.inputs import as_clip, clip_of
from nemo_like.inference.options import DecodeOptions
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.text.protocols import Slots
from nemo_like.text.scripts import with_leading_space

# One of the demo's synthetic clips.
BUNDLED_CLIP = Path(__file__).with_name("check_clip.opus")
MAX_CLIPS, MAX_RECORDINGS = 200, 10
_JOINED_SECONDS, _PAUSE_SECONDS = 120.0, 0.5
# The slots that every runtime takes. The others keep their defaults on both sides.
_SHARED_SLOTS = ("source_lang", "target_lang", "pnc")


@dataclass(frozen=True)
class Case:
    clip: Clip
    reference: str | None = None


@dataclass(frozen=True)
class CheckAudio:
    clips: list[Case]
    recordings: list[Case]
    # Where the clips and the recordings are from, in words that hold no path.
    clips_from: str
    recordings_from: str = ""


def bundled_audio(slots: Slots) -> CheckAudio:
    clip = as_clip(BUNDLED_CLIP, None, DecodeOptions(), slots, "")
    return CheckAudio([Case(replace(clip, where="the bundled clip"))], [], "bundled")


def _case(model: Model, row: Row, overrides: Slots, lost: Collection[str]) -> Case | Problem:
    if row.cut is None or row.problem:
        return Problem(row.where, str(row.problem))
    try:
        clip = clip_of(row, DecodeOptions(), overrides)
        slots = require_decodable(model, clip.slots)
    except InputError as error:
        return Problem(row.where, str(error))
    if slots["source_lang"] in lost:
        return Problem(
            row.where, f"this export has lent the code {slots['source_lang']} to another language."
        )
    # An unknown language stays unset, and so does the target that would follow it.
    clip = replace(clip, slots={name: slots[name] for name in _SHARED_SLOTS if name in slots})
    try:
        return Case(clip, model.prompt.plain_text(require_reference(row.cut), slots))
    except InputError:
        return Case(clip)


def _first_samples(clip: Clip, seconds: float) -> np.ndarray:
    wanted, blocks = round(seconds * SAMPLE_RATE), [np.zeros(0, dtype=np.float32)]
    for block in [clip.load()] if clip.blocks is None else clip.blocks(lambda _: None):
        blocks.append(block[:wanted])
        if (wanted := wanted - len(block)) <= 0:
            break
    return np.concatenate(blocks)


def _start_of(case: Case, seconds: float) -> Case:
    return Case(Clip(case.clip.where, seconds, partial(_first_samples, case.clip, seconds), case.clip.slots))


def _within(cases: Sequence[Case], seconds: float) -> list[Case]:
    totals = itertools.accumulate(case.clip.duration for case in cases)
    return [case for case, total in zip(cases, totals, strict=True) if total <= seconds]


def _joined(model: Model, clips: Sequence[Case]) -> list[Case]:
    """One recording of clips that share a prompt. Most data is short clips, and most use is not."""
    parts = _within([case for case in clips if case.clip.slots == clips[0].clip.slots], _JOINED_SECONDS)
    seconds = sum(case.clip.duration + _PAUSE_SECONDS for case in parts)
    if seconds <= model.max_seconds:
        return []

    def load() -> np.ndarray:
        pause = round(_PAUSE_SECONDS * SAMPLE_RATE)
        return np.concatenate([np.pad(case.clip.load(), (0, pause)) for case in parts])

    texts = [with_leading_space(case.reference) for case in parts if case.reference is not None]
    reference = "".join(texts).strip() if len(texts) == len(parts) else None
    return [Case(Clip("the joined clips", seconds, load, clips[0].clip.slots), reference)]


def choose_audio(
    model: Model, rows: Sequence[Row], overrides: Slots, long_seconds: float, lost: Collection[str]
) -> CheckAudio:
    """Clips spread over the rows, and up to `long_seconds` of the shortest long recordings.

    `lost` is the languages that the export does not have.
    """
    found = [_case(model, row, overrides, lost) for row in rows]
    cases, problems = [c for c in found if isinstance(c, Case)], [c for c in found if isinstance(c, Problem)]
    if not cases:
        raise InputError(
            f"The data to check with has no usable row. {problems[0] if problems else ''}".strip()
        )
    for problem in problems:
        warn(str(problem))
    short = [case for case in cases if case.clip.duration <= model.max_seconds]
    long = sorted((c for c in cases if c.clip.duration > model.max_seconds), key=lambda c: c.clip.duration)
    places = np.linspace(0, len(short) - 1, min(len(short), MAX_CLIPS)).round().astype(int)
    clips, clips_from = [short[place] for place in places], "rows"
    if not short:
        clips, clips_from = [_start_of(case, model.max_seconds) for case in long[:MAX_RECORDINGS]], "starts"
    if whole := _within(long[:MAX_RECORDINGS], long_seconds):
        return CheckAudio(clips, whole, clips_from, "rows")
    if long:
        return CheckAudio(clips, [_start_of(long[0], long_seconds)], clips_from, "starts")
    return CheckAudio(clips, _joined(model, short), clips_from, "joined")
