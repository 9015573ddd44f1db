"""Fits speech to a model's window: divides long recordings, and puts short clips together.

`into_windows` works on rows, once, before they are numbered. `concatenate_clips` works on a batch's tensors,
anew for each batch, as an augmentation.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from lhotse import CutSet, SupervisionSegment
from lhotse.cut import Cut, MixedCut
from lhotse.cut.data import DataCut
from lhotse.cut.mixed import MixTrack

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import (
    WHERE_FIELD,
    Row,
    in_time_order,
    is_tokenized,
    slots_of,
    text_of,
    text_origin,
    where_is,
    with_fields,
)
from nemo_like.data.dataset import PromptedAudioToTextMiniBatch, collate
from nemo_like.text.prompt import TIMED_SLOT, PromptFormat

# A longer gap may hold speech that has no text, such as a song or a cue that was removed.
_MAX_GAP_SECONDS = 2.0
# Subtitles are timed loosely, so a window takes this much of the pause on each side.
_MARGIN_SECONDS = 0.2
# A token takes a byte at least, so a window's text and times fit Whisper's 448 tokens in any script.
_MAX_TEXT_BYTES = 420
_TIMES_PER_UTTERANCE = 3
_PROMPT_FIELDS = ("source_lang", "target_lang", "task", "pnc", "itn", "diarize", "emotion", "decodercontext")
# No more than the silence that pads each clip of a batch, so a joined batch is no larger.
MAX_PAUSE = SAMPLE_RATE // 2
# The most that groups of unequal size may pad a batch.
_MAX_GROWTH = 1.15

Batch = TypeVar("Batch", bound=PromptedAudioToTextMiniBatch)


def into_windows(rows: Iterable[Row], max_seconds: float, is_timed: bool) -> Iterator[Row]:
    """Divides each row of over `max_seconds` at its supervisions.

    With `is_timed`, neighbouring rows are then packed into windows whose text has times.
    """
    divided = (window for row in rows for window in _divide(row, max_seconds))
    return _pack(divided, max_seconds) if is_timed else divided


def _divide(row: Row, max_seconds: float) -> Iterator[Row]:
    cut = row.cut
    if cut is None or cut.duration <= max_seconds or len(cut.supervisions) < 2 or is_tokenized(cut):
        yield row
        return
    groups = list(_supervision_groups(cut, max_seconds))
    spans = [(group[0].start, max(cue.end for cue in group)) for group in groups]
    # Lhotse's truncate goes through every supervision, which would take time by the square of their number.
    bare = with_fields(cut).drop_supervisions() if isinstance(cut, DataCut) else cut
    for index, (group, (start, end)) in enumerate(zip(groups, spans, strict=True)):
        where = f"{row.where} at {start:.2f} s"
        if start >= cut.duration or end <= max(start, 0):
            problem = f"its cue lies outside the {cut.duration:.2f} s of audio. Correct its times."
            yield Row(where, problem=problem, problem_kind="past_end")
            continue
        margin = min(_MARGIN_SECONDS, max(0.0, max_seconds - (end - start) - 0.01) / 2)
        before = (spans[index - 1][1] + start) / 2 if index else 0.0
        after = (end + spans[index + 1][0]) / 2 if index + 1 < len(spans) else cut.duration
        start, end = (
            max(start - margin, min(before, start), 0),
            min(end + margin, max(after, end), cut.duration),
        )
        window = bare.truncate(offset=start, duration=end - start, keep_excessive_supervisions=False)
        if isinstance(window, DataCut):
            window.supervisions = [cue.with_offset(-start) for cue in group]
        yield _window_row(window, where)


def _supervision_groups(cut: Cut, max_seconds: float) -> Iterator[list[SupervisionSegment]]:
    """The cues of each window. Those that overlap stay together, as each has some of the other's words."""
    runs: list[list[SupervisionSegment]] = []
    end = -float("inf")
    for cue in in_time_order(cut):
        if cue.start >= end - _MARGIN_SECONDS:
            runs.append([])
        runs[-1].append(cue)
        end = max(end, cue.end)
    group: list[SupervisionSegment] = []
    for run in runs:
        is_apart = bool(group) and (
            max(cue.end for cue in run) - group[0].start > max_seconds
            or run[0].start - max(cue.end for cue in group) > _MAX_GAP_SECONDS
            or _text_size(group + run) > _MAX_TEXT_BYTES
            or (run[0].language, run[0].text is None) != (group[0].language, group[0].text is None)
        )
        if is_apart:
            yield group
            group = []
        group += run
    yield group


def _text_size(supervisions: Iterable[SupervisionSegment]) -> int:
    """The most tokens that these supervisions and their times could take."""
    return sum(len((s.text or "").encode(errors="replace")) + _TIMES_PER_UTTERANCE for s in supervisions)


def _window_row(cut: Cut, where: str) -> Row:
    cut = with_fields(cut, **{WHERE_FIELD: where})
    cut.id = where
    return Row(where, {"id": where}, cut)


def _pack(rows: Iterable[Row], max_seconds: float) -> Iterator[Row]:
    waiting: list[Row] = []
    for row in rows:
        if row.cut is None:
            yield row
            continue
        if waiting and not _can_pack([waiter.cut for waiter in waiting], row.cut, max_seconds):
            yield _timed_row(waiting)
            waiting = []
        waiting.append(row)
    if waiting:
        yield _timed_row(waiting)


def _can_pack(cuts: list[Cut], new: Cut, max_seconds: float) -> bool:
    if any(not isinstance(cut, DataCut) or is_tokenized(cut) or not text_of(cut) for cut in (cuts[-1], new)):
        return False
    old_slots, new_slots = slots_of(cuts[-1]), slots_of(new)
    seconds = sum(
        cut.duration + (_gap(cut, after) or 0) for cut, after in zip(cuts, [*cuts[1:], new], strict=True)
    )
    return (
        all(old_slots.get(name) == new_slots.get(name) for name in _PROMPT_FIELDS)
        and text_origin(cuts[-1]) == text_origin(new)
        and cuts[-1].sampling_rate == new.sampling_rate
        and cuts[-1].num_channels == new.num_channels
        and seconds + new.duration <= max_seconds - 0.01
        and _text_size(s for cut in (*cuts, new) for s in cut.supervisions) <= _MAX_TEXT_BYTES
    )


def _gap(left: Cut, right: Cut) -> float | None:
    """The seconds between two segments of one recording, if the second closely follows the first."""
    if not (isinstance(left, DataCut) and isinstance(right, DataCut)):
        return None
    if (left.recording_id, left.channel) != (right.recording_id, right.channel):
        return None
    return right.start - left.end if -0.01 <= right.start - left.end <= _MAX_GAP_SECONDS else None


def _timed_row(rows: list[Row]) -> Row:
    where = rows[0].where + (f" and the {len(rows) - 1} after it" if len(rows) > 1 else "")
    # On each track, since Lhotse stores no field of a mixed cut itself.
    cuts = [with_fields(row.cut, **{TIMED_SLOT: True, WHERE_FIELD: where}) for row in rows]
    cuts[0].id = where
    return Row(where, {"id": where}, _packed_cut(cuts))


def _packed_cut(cuts: list[Cut]) -> Cut:
    """Close segments of a recording keep the sound between them. Other clips are put end to end."""
    pieces = [cuts[0]]
    for cut in cuts[1:]:
        last = pieces[-1]
        if _gap(last, cut) is None:
            pieces.append(cut)
        else:
            moved = [supervision.with_offset(cut.start - last.start) for supervision in cut.supervisions]
            pieces[-1] = dataclasses.replace(
                last, duration=cut.end - last.start, supervisions=[*last.supervisions, *moved]
            )
    if len(pieces) == 1:
        return pieces[0]
    tracks, offset = [], 0.0
    for piece in pieces:
        tracks.append(MixTrack(piece, offset=offset))
        offset += piece.duration
    return MixedCut(cuts[0].id, tracks)


def concatenate_clips(
    batch: Batch, prompt: PromptFormat, max_samples: int, max_tokens: int, generator: np.random.Generator
) -> Batch:
    """The same clips in fewer rows: those with the same prompt, end to end with short pauses.

    A model that trains on single sentences alone learns to stop after the first.
    """
    all_cuts, eos_id = list(batch.cuts or ()), prompt.tokenizer.eos_id
    audio, cuts = [], []
    tokens: dict[str, list[list[int]]] = {"prompt": [], "transcript": [], "prompted_transcript": []}
    for rows in _clip_groups(batch, prompt, (max_samples, max_tokens), generator):
        pauses = [*generator.integers(MAX_PAUSE + 1, size=len(rows) - 1), 0]
        clips = [
            np.pad(_unpadded(batch, "audio", row), (0, pause))
            for row, pause in zip(rows, pauses, strict=True)
        ]
        audio.append(np.concatenate(clips))
        cuts.append(_concatenated_cut([all_cuts[row] for row in rows], clips))
        own = {name: _unpadded(batch, name, rows[0]).tolist() for name in tokens}
        if len(rows) > 1:
            own["transcript"] = np.concatenate([_unpadded(batch, "transcript", row) for row in rows]).tolist()
            own["prompted_transcript"] = [*own["prompt"], *own["transcript"], eos_id]
        for name, values in own.items():
            tokens[name].append(values)
    tensors: dict[str, Any] = {}
    tensors["audio"], tensors["audio_lens"] = collate(audio, 0.0, torch.float32)
    for name, lists in tokens.items():
        tensors[name], tensors[f"{name}_lens"] = collate(lists, prompt.tokenizer.pad_id, torch.long)
    return dataclasses.replace(batch, cuts=CutSet(cuts), **tensors)


def _clip_groups(
    batch: PromptedAudioToTextMiniBatch,
    prompt: PromptFormat,
    limits: tuple[int, int],
    generator: np.random.Generator,
) -> list[list[int]]:
    """The rows of the batch that go into each new row. `limits` is the most samples and tokens."""
    alike: dict[object, list[int]] = defaultdict(list)
    for row, cut in enumerate(batch.cuts or ()):
        # Times would be untrue in a joined clip, and ready-made tokens may hold anything.
        stays_alone = is_tokenized(cut) or prompt.is_timed(slots_of(cut))
        alike[row if stays_alone else tuple(_unpadded(batch, "prompt", row))].append(row)
    groups, (max_samples, max_tokens) = [], limits
    for rows in alike.values():
        most = min(
            (max_samples + MAX_PAUSE) // (int(batch.audio_lens[rows].max()) + MAX_PAUSE),
            (max_tokens - int(batch.prompt_lens[rows[0]]) - 1)
            // max(int(batch.transcript_lens[rows].max()), 1),
        )
        groups += [some.tolist() for some in np.array_split(rows, _num_groups(len(rows), most, generator))]
    return groups


def _num_groups(num_clips: int, most: int, generator: np.random.Generator) -> int:
    """Every size of group up to `most` is about as likely, so windows of all lengths come up."""
    counts = [math.ceil(num_clips / size) for size in range(2, min(most, num_clips) + 1)]
    even = [count for count in counts if count * math.ceil(num_clips / count) <= _MAX_GROWTH * num_clips]
    return int(generator.choice(even)) if even else num_clips


def _concatenated_cut(cuts: Sequence[Cut], clips: Sequence[np.ndarray]) -> Cut:
    if len(cuts) == 1:
        return cuts[0]
    starts = np.cumsum([0, *map(len, clips)]) / SAMPLE_RATE
    tracks = [MixTrack(cut, offset=float(start)) for cut, start in zip(cuts, starts, strict=False)]
    return with_fields(MixedCut(cuts[0].id, tracks), **{WHERE_FIELD: ", ".join(map(where_is, cuts))})


def _unpadded(batch: PromptedAudioToTextMiniBatch, name: str, row: int) -> np.ndarray:
    """One row of the batch's tensor of that name, without its padding."""
    return getattr(batch, name)[row, : getattr(batch, f"{name}_lens")[row]].numpy()
