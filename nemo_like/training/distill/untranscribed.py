"""`teacher.pretrained`: another model gives text to the rows of data.train and data.val that have none.

The rest of the run sees only rows with text. Each that the teacher wrote says so in its own fields (see
`text_origin`), so it is still known for a label after it has been through a manifest and the viewer.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nemo_like.data.cache import digest_of
from nemo_like.data.corpus import main_language, require_few_skipped
from nemo_like.data.cuts import TEACHER_TEXT, Row, audio_sources, is_tokenized, slots_of, text_of
from nemo_like.data.index import RowIndex, SourceIndex
from nemo_like.data.overlap import digest_audio, recording_digest
from nemo_like.devices import free_memory
from nemo_like.errors import InputError, Problem
from nemo_like.files import text_or_file, to_json, write_lines
from nemo_like.formats.load import load_model
from nemo_like.formats.weights import reading
from nemo_like.inference.language import detect_languages
from nemo_like.inference.options import take_options
from nemo_like.inference.prepare import prepare
from nemo_like.logging import Progress, clock, counted, notice
from nemo_like.model import Model
from nemo_like.text.languages import language_code
from nemo_like.text.prompt import Slots
from nemo_like.training.config import Settings
from nemo_like.training.distill.label_rows import describe_dropped, labelled_row, why_dropped
from nemo_like.training.distill.labels import read_label_file
from nemo_like.training.distill.shared_work import SharedWork
from nemo_like.training.distill.speech import clips_of
from nemo_like.training.distill.transcriber import Label, Stretch, Transcriber, sampled_speech
from nemo_like.training.placement import model_on

FORMAT_VERSION = 1
# Raise it when a teacher would label the same speech in another way. A run keeps the labels that it has.
_REVISION = 1
# The longest row that is labelled whole. Every released model can train on that.
_MAX_ROW_SECONDS = 30
# A task is what a rank takes at once, and the most that a kill loses.
_TASK_SECONDS, _USUAL_TASK_ROWS, _MAX_TASK_ROWS = 300, 32, 64

# A stretch's setting and row number.
_Place = tuple[str, int]


def hotwords_of(settings: Settings) -> list[str | Path]:
    """`teacher.hotwords` as terms and files."""
    given = settings.teacher.hotwords
    return [text_or_file(str(item)) for item in (given if isinstance(given, list) else [given]) if item]


class Teacher:
    """Labels the rows of `indexes` that have no text. Making it checks them, and `label` does the work.

    `student` is None if its vocabulary will be learnt from the labels. `kept` is the file in which a run has
    its own copy of them, which comes first, since labels differ a little by processor.
    """

    def __init__(
        self,
        settings: Settings,
        indexes: Mapping[str, RowIndex],
        student: Model | None,
        device: torch.device,
        *,
        language: str | None,
        kept: Path,
        start_ranks: Callable[[], None] | None,
    ) -> None:
        self._settings, self._device, self._start_ranks = settings.teacher, device, start_ranks
        self._options = take_options({"hotwords": hotwords_of(settings), "beam": settings.teacher.beam})
        self._indexes = {name: indexes[name] for name in ("train", "val") if name in indexes}
        self._model = model = load_model(str(settings.teacher.pretrained))
        limits = [
            model.max_seconds,
            None if student is None else student.max_seconds,
            settings.data.max_duration,
        ]
        self._max_seconds = min([_MAX_ROW_SECONDS, *filter(None, limits)])
        for index in filter(None, map(indexes.get, ("train", "val", "test"))):
            self._require_mostly_usable(index)

        self._untranscribed = {name: untranscribed_rows(index) for name, index in self._indexes.items()}
        self._places: list[_Place] = []
        self._stretches: list[Stretch] = []
        for name in self._indexes:
            self._take_stretches(name)
        self._key = [model.digest(), self._options.hotwords, self._options.beam, self._max_seconds]
        sounds = [_described(one, recording_digest(one.cut)) for one in self._stretches]
        # All that the labels depend on, wherever the teacher and the audio lie.
        self.digest = digest_of([self._key, language, sounds])

        stored = read_label_file(kept, FORMAT_VERSION) if kept.is_file() else {}
        # For each stretch, its labels, or why it cannot be read.
        self._labels: list[list[Label] | str] | None = None
        # That of the rows which name none.
        self.language = language
        if stored.get("digest") == self.digest:
            with reading(kept):
                self.language, self._labels = stored["language"], [*map(_as_labels, stored["labels"])]
        elif language is None:
            self.language = self._detect_language(student)
        self._stretches = [
            one._replace(
                slots=self._checked_slots(place, one.slots, student),
                is_language_assumed=language is None and one.slots["source_lang"] is None,
            )
            for place, one in zip(self._places, self._stretches, strict=True)
        ]

    # Checking

    def _require_mostly_usable(self, index: RowIndex) -> None:
        """Screening will do the same, but only after the labelling."""
        durations = index.column("duration")
        rows = [index[int(number)] for number in np.flatnonzero(durations <= 0)]
        problems = [Problem(row.where, str(row.problem)) for row in rows]
        if index.setting == "data.test":
            bare = (index[number] for number in untranscribed_rows(index))
            reason = "it has no transcript, and the teacher does not label a test set."
            problems += [Problem(row.where, reason) for row in bare if text_of(row.cut) is None]
        # A long recording becomes many rows.
        num_rows = len(index) + int(durations[durations > self._max_seconds].sum() // 10)
        require_few_skipped(index.setting, problems, num_rows)

    def _take_stretches(self, name: str) -> None:
        index, numbers = self._indexes[name], self._untranscribed[name]
        durations = index.column("duration")
        if name == "val" and numbers and np.count_nonzero(durations) > len(numbers):
            notice(f"data.val: left out {counted(len(numbers), 'row')} with no text, since others have it.")
            return
        spans = clips_of(durations[numbers], _TASK_SECONDS, 3_600 * self._settings.max_hours, seed=0)
        if (taken := sum(span.duration for span in spans)) < (whole := durations[numbers].sum()) - 1:
            notice(f"{index.setting}: teacher.max_hours takes {clock(taken)} of {clock(whole)} with no text.")
        for span in spans:
            cut = index[numbers[span.row]].cut
            self._places.append((name, numbers[span.row]))
            self._stretches.append(Stretch(cut, span.offset, span.duration, slots_of(cut)))

    def _detect_language(self, student: Model | None) -> str | None:
        """By the teacher if it can. Otherwise it would take any speech for a language that it knows."""
        able = [model for model in (self._model, student) if model and model.prompt.language_probe]
        if not able:
            return None

        def detect(audio: list[np.ndarray]) -> list[str]:
            # Through the cache, so that the ranks agree.
            sounds = [digest_of(samples.tobytes().hex()) for samples in audio]
            [(_, found)] = SharedWork(["languages", able[0].digest()]).map(
                lambda _: detect_languages(prepare(model_on(self._device, able[0]), "auto"), audio), [sounds]
            )
            return found

        for name, index in self._indexes.items():
            own = zip(self._places, self._stretches, strict=True)
            unnamed = [one for place, one in own if place[0] == name and one.slots["source_lang"] is None]
            clips = sampled_speech(unnamed, self._max_seconds)
            if unnamed and (language := main_language(index, able[0], detect, clips)):
                return language
        return None

    def _checked_slots(self, place: _Place, given: Slots, student: Model | None) -> Slots:
        """The teacher's resolved slots for a row. Both models must have its languages."""
        index, prompt, name = self._indexes[place[0]], self._model.prompt, self._settings.pretrained
        slots = {**given, "source_lang": given["source_lang"] or self.language, "timestamp": False}
        # Whatever task the teacher was saved with, a row that names none is transcribed.
        slots["task"] = slots["task"] or (None if slots["target_lang"] else "transcribe")
        known, whose = {language_code(code) for code in prompt.trained_languages}, ""
        try:
            for code in filter(None, (slots["source_lang"], slots["target_lang"])):
                if language_code(code) not in known:
                    raise InputError(
                        f"its language is {code}, which the teacher {name} lacks. Choose a "
                        f"teacher.pretrained that has it. This one has: {' '.join(prompt.trained_languages)}."
                    )
            prompt.require_language(resolved := prompt.resolve(slots))
            whose = "For model.pretrained, "
            if student is not None:
                student.prompt.resolve({key: resolved[key] for key in ("source_lang", "target_lang")})
        except InputError as error:
            raise InputError(f"{index.setting}: {index[place[1]].where}: {whose}{error}") from None
        return resolved

    # Labelling

    def label(self) -> dict[str, RowIndex]:
        """The indexes with the labels in place of the rows that had no text. It also frees the teacher."""
        if self._labels is None:
            self._labels = self._transcribe()
        del self._model
        free_memory()
        by_row: dict[str, dict[int, list[Label | str]]] = {name: defaultdict(list) for name in self._indexes}
        for (name, number), found in zip(self._places, self._labels, strict=True):
            by_row[name][number] += [found] if isinstance(found, str) else found
        indexes = {name: self._with_labels(name, by_row[name]) for name in self._indexes}
        labels = [label for own in by_row.get("train", {}).values() for label in own]
        self.summary = self._summarize(labels)
        # Dropped labels count, since they too are rows.
        self.labelled_seconds = sum(one.duration for one in labels if isinstance(one, Label) and one.text)
        sources = indexes["train"].sources if "train" in indexes else []
        # The places among data.train's sources of those that have labels.
        self.places = [n for n, one in enumerate(sources) if one not in self._indexes["train"].sources]
        return indexes

    def _transcribe(self) -> list[list[Label] | str]:
        """A task is known by its audio, so one more recording does not have the others labelled again."""
        model, cuts = self._model, {_files(one): one.cut for one in self._stretches}
        contents = {files: digest_audio([cut]) for files, cut in cuts.items()}
        names = [
            digest_of([_described(one, contents[_files(one)]), model.prompt.encode(one.slots)])
            for one in self._stretches
        ]
        stretches, found = dict(zip(names, self._stretches, strict=True)), dict[str, Any]()
        transcriber = cache(
            lambda: Transcriber(model_on(self._device, model), self._options, self._max_seconds)
        )

        def work(task: list[str]) -> list[Any]:
            results = transcriber().label([stretches[name] for name in task])
            return [own if isinstance(own, str) else [*map(list, own)] for own in results]

        decoding = [model.window, model.suppressed_tokens, model.suppressed_first_tokens]
        shared = SharedWork(["transcripts", _REVISION, self._key, decoding], self._start_ranks)
        tasks = list(_tasks(stretches))
        # They take no time, and would spoil the estimate of the time left.
        cached = {name for task in tasks if shared.is_done(task) for name in task}
        with Progress("The teacher is labelling", len(stretches), done=len(cached)) as progress:
            for task, results in shared.map(work, tasks):
                found |= dict(zip(task, map(_as_labels, results), strict=True))
                progress.advance(len(set(task) - cached))
        return [found[name] for name in names]

    def _with_labels(self, name: str, by_row: Mapping[int, Sequence[Label | str]]) -> RowIndex:
        index, untranscribed = self._indexes[name], set(self._untranscribed[name])

        def rows(source: SourceIndex, first: int) -> Iterator[Row]:
            every = (row for span in source.spans() for row in source.rows(*span))
            for number, row in enumerate(every, start=first):
                if number in untranscribed:
                    yield from self._rows_of(row, by_row.get(number, []))
                else:
                    yield row

        sources, changed = [], {index.source_of(number) for number in untranscribed}
        change = digest_of([self.digest, self._labels, self._settings.min_confidence])
        for place, source in enumerate(index.sources):
            own = range(*index.starts[place : place + 2])
            if place not in changed:
                sources.append(source)
            elif self._keeps_some(index, own, by_row, untranscribed):
                sources.append(source.with_rows(rows(source, own.start), change))
            elif any(number in own for number in by_row):
                found = [label for number in own for label in by_row.get(number, ())]
                raise InputError(
                    f"{index.setting}: the teacher {self._settings.pretrained} gave no usable label for "
                    f"{source.name} ({describe_dropped(self._dropped(found)) or found[0]}). Check its audio "
                    "and data.language, choose a better teacher, or lower teacher.min_confidence."
                )
        return RowIndex(index.setting, sources)

    def _keeps_some(
        self, index: RowIndex, numbers: range, by_row: Mapping[int, Sequence[Label | str]], bare: set[int]
    ) -> bool:
        """Whether any of these rows has text of its own, or a label that is not dropped."""
        durations = index.column("duration")
        return any(
            bool(self._kept(by_row.get(number, ()))) if number in bare else durations[number] > 0
            for number in numbers
        )

    def _rows_of(self, row: Row, labels: Sequence[Label | str]) -> Iterator[Row]:
        for label in labels:
            if isinstance(label, str):
                yield row.with_problem(InputError(label))
            elif label.text:
                yield labelled_row(row, label, why_dropped(label, self._settings.min_confidence))
            elif row.cut is not None and text_of(row.cut) == "" and row.cut.duration <= self._max_seconds:
                yield row  # The teacher agrees with its empty text.

    def _kept(self, labels: Sequence[Label | str]) -> list[Label]:
        least = self._settings.min_confidence
        return [one for one in labels if isinstance(one, Label) and not why_dropped(one, least)]

    def _dropped(self, labels: Sequence[Label | str]) -> dict[str, int]:
        least = self._settings.min_confidence
        reasons = (why_dropped(one, least) for one in labels if isinstance(one, Label))
        return dict(Counter(filter(None, reasons)).most_common())

    def _summarize(self, labels: Sequence[Label | str]) -> dict[str, Any]:
        """What report.json says of the labels of data.train."""
        kept = self._kept(labels)
        return {
            "pretrained": self._settings.pretrained,
            "num_labels": len(kept),
            "seconds": round(sum(label.duration for label in kept), 1),
            "dropped": self._dropped(labels),
        }

    def keep(self, path: Path) -> None:
        """Writes the run's own copy of the labels."""
        content = {"digest": self.digest, "language": self.language, "labels": self._labels}
        write_lines(path, [to_json({"format_version": FORMAT_VERSION, **content})])


def untranscribed_rows(index: RowIndex) -> list[int]:
    """The numbers of the readable rows whose text is missing or empty. A label that was erased is not one."""
    wordless = np.flatnonzero((index.column("sentence") == 0) & (index.column("duration") > 0)).tolist()
    # A stream has text, and skips the few rows that lack it.
    cuts = ((n, index[n].cut) for n in wordless if not index.sources[index.source_of(n)].is_streamed)
    return [n for n, cut in cuts if not (text_of(cut) or is_tokenized(cut) or TEACHER_TEXT in slots_of(cut))]


def _files(stretch: Stretch) -> tuple[Any, ...]:
    return tuple(source.source for source in audio_sources(stretch.cut))


def _described(stretch: Stretch, sound: str) -> list[object]:
    """A stretch in plain values, with no path. `sound` is a digest of its files."""
    cut, slots = stretch.cut, stretch.slots
    times = [round(seconds, 3) for seconds in (cut.start, cut.duration, stretch.offset, stretch.duration)]
    asked = [slots["source_lang"], slots["target_lang"], slots["task"]]
    asked += ["assumed"] * stretch.is_language_assumed
    return [sound, getattr(cut, "channel", None), times, asked, text_of(cut)]


def _tasks(stretches: Mapping[str, Stretch]) -> Iterator[list[str]]:
    """Runs of the stretches' digests. Some digests always end one, so a change moves few tasks' edges."""
    task, seconds = list[str](), 0.0
    for name, stretch in stretches.items():
        task.append(name)
        seconds += stretch.duration
        if (
            seconds >= _TASK_SECONDS / 2
            or len(task) == _MAX_TASK_ROWS
            or not int(name, 16) % _USUAL_TASK_ROWS
        ):
            yield task
            task, seconds = [], 0.0
    if task:
        yield task


def _as_labels(stored: str | Sequence[Sequence[Any]]) -> list[Label] | str:
    return stored if isinstance(stored, str) else [Label(*fields) for fields in stored]
