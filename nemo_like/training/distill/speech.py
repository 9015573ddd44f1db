"""Cuts speech that needs no text into a bounded number of clips, each of which fits the model's window."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from lhotse.cut import Cut

from nemo_like.data.cache import digest_of
from nemo_like.data.cuts import TOKEN_FIELDS, WHERE_FIELD, Row, slots_of, text_of, with_fields, without_text
from nemo_like.data.index import RowIndex
from nemo_like.data.overlap import AudioIndex, digest_audio, recording_digest
from nemo_like.data.screening import require_decodable
from nemo_like.data.split import hold_out
from nemo_like.errors import InputError, Problem
from nemo_like.logging import clock, notice
from nemo_like.model import Model
from nemo_like.text.prompt import Slots


class Span(NamedTuple):
    """A stretch of a row, in seconds from the row's start."""

    row: int
    offset: float
    duration: float


def clips_of(durations: np.ndarray, max_seconds: float, budget: float, seed: int) -> list[Span]:
    """The rows in order, with long ones in equal parts. If they exceed `budget` seconds, a random sample."""
    counts = np.ceil(durations / max_seconds).astype(int)
    rows = np.repeat(np.arange(len(durations)), counts)
    lengths, firsts = durations[rows] / counts[rows], (np.cumsum(counts) - counts)[rows]
    shuffled = np.random.default_rng(seed).permutation(len(rows))
    num_taken = max(2, int(np.searchsorted(np.cumsum(lengths[shuffled]), budget, "right")))
    return [
        Span(int(rows[i]), float((i - firsts[i]) * lengths[i]), float(lengths[i]))
        for i in np.sort(shuffled[:num_taken])
    ]


class UnlabelledSpeech:
    """The rows of one data setting as `clips` for the teacher to label, and any that are `held_out` to score.

    `language` is for rows that name none. Without it, the model detects each clip's.
    """

    def __init__(
        self, index: RowIndex, model: Model, language: str | None, *, max_hours: float, seed: int
    ) -> None:
        self.index, self.setting, self.language = index, index.setting, language
        self._prompt = model.prompt
        durations = np.asarray(index.column("duration"))
        self.problems = [
            Problem(row.where, row.problem or "it has no sound. Remove it.")
            for row in (index[int(number)] for number in np.flatnonzero(durations <= 0))
        ]
        self.clips = clips_of(durations, model.max_seconds, 3_600 * max_hours, seed)
        if not self.clips:
            raise InputError(f"{self.setting} has no usable row. The first is {self.problems[0]}")
        if (taken := sum(clip.duration for clip in self.clips)) < durations.sum() - 1:
            notice(f"{self.setting}: teacher.max_hours takes {clock(taken)} of {clock(durations.sum())}.")
        for number in dict.fromkeys(clip.row for clip in self.clips):
            try:
                require_decodable(model, self.slots(number))
            except InputError as error:
                own = f"A source can name its own, as in '{self.setting}={{path:FOLDER,language:en}}'."
                raise InputError(f"{self.setting}: {index[number].where}: {error} {own}") from None
        self.held_out: list[Span] = []

    @property
    def seconds(self) -> float:
        """The length of the clips, less those held out."""
        return round(sum(clip.duration for clip in self.clips), 1)

    def hold_some_out(self, seed: int) -> None:
        """Moves some clips to `held_out`, by speaker or by recording where it can."""
        if len(self.clips) < 2:
            raise InputError(f"{self.setting} has one clip, so none can be held out. Add more speech.")
        rows = [clip.row for clip in self.clips]
        speakers, recordings = (self.index.column(name)[rows] for name in ("speaker", "recording"))
        held = set(hold_out(speakers, recordings, seed)[0].tolist())
        self.held_out = [clip for place, clip in enumerate(self.clips) if place in held]
        self.clips = [clip for place, clip in enumerate(self.clips) if place not in held]

    def _whole(self, number: int) -> Cut:
        cut = self.index[number].cut
        assert cut is not None
        return cut

    def slots(self, number: int) -> Slots:
        """The prompt slots of the row with this number."""
        slots = slots_of(self._whole(number))
        return {**slots, "source_lang": slots["source_lang"] or self.language}

    def where(self, span: Span) -> str:
        row = self.index[span.row]
        is_whole = math.isclose(span.duration, self._whole(span.row).duration)
        return row.where if is_whole else f"{row.where} at {span.offset:.2f} s"

    def sound(self, span: Span) -> Cut:
        """The span as a cut with no text."""
        cut = without_text(self._whole(span.row))
        if math.isclose(span.duration, cut.duration):
            return cut
        return cut.truncate(offset=span.offset, duration=span.duration, preserve_id=True)

    def fields(self, span: Span) -> dict[str, Any]:
        """The row's prompt fields, and none of its text."""
        return {**self.slots(span.row), **dict.fromkeys(TOKEN_FIELDS), WHERE_FIELD: self.where(span)}

    def rows(self, clips: Sequence[Span]) -> list[Row]:
        """What to score: their whole rows with text, if those are most of them, or else each clip."""
        seconds: dict[int, float] = defaultdict(float)
        for clip in clips:
            seconds[clip.row] += clip.duration
        cuts = {number: self._whole(number) for number in seconds}
        with_text = [n for n, cut in cuts.items() if text_of(cut) and math.isclose(seconds[n], cut.duration)]
        if 2 * sum(seconds[number] for number in with_text) <= sum(seconds.values()):
            return [Row(self.where(c), {}, with_fields(self.sound(c), **self.fields(c))) for c in clips]
        return [
            Row(self.index[n].where, {}, with_fields(cuts[n], source_lang=self.slots(n)["source_lang"]))
            for n in with_text
        ]

    @cached_property
    def _contents(self) -> dict[int, tuple[str, float]]:
        """For each row in use, a digest of its recording, and its start in that."""
        rows = dict.fromkeys(clip.row for clip in (*self.clips, *self.held_out))
        return {number: (recording_digest(self._whole(number)), self._whole(number).start) for number in rows}

    def digest(self) -> str:
        """Identifies the clips by their sound and their languages, wherever the files lie."""

        def described(clip: Span) -> list[object]:
            slots = self.slots(clip.row)
            times = [round(seconds, 2) for seconds in (*clip[1:], self._contents[clip.row][1])]
            return [clip.row, times, self._contents[clip.row][0], slots["source_lang"], slots["target_lang"]]

        return digest_of([list(map(described, clips)) for clips in (self.clips, self.held_out)])

    def prompts(self) -> str:
        """A digest of all that its rows ask of the model, such as `pnc` or `task`."""
        asked = (self._prompt.resolve(self.slots(number)) for number in self._contents)
        names = ("source_lang", "target_lang", *self._prompt.slots)
        return digest_of([[slots.get(name) for name in names] for slots in asked])

    def audio_digest(self) -> str:
        """A digest of every byte of the audio, for the cache that all runs share."""
        return digest_audio(map(self._whole, self._contents))

    def refuse_overlap(self, others: Iterable[Row], setting: str, remedy: str) -> None:
        """Refuses speech that has the audio of `others`, even as a copy or as another segment of it."""
        index = AudioIndex(others)
        for clip in (*self.clips, *self.held_out):
            if where := index.find(self.sound(clip)):
                raise InputError(
                    f"{self.setting} overlaps {setting}, which would flatter the model: "
                    f"{self.where(clip)} has the audio of {where}. {remedy}"
                )
