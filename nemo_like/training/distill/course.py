"""What a run's settings ask of the teacher: checked first, and only then labelled."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from pathlib import Path

import torch
from lhotse import CutSet
from lhotse.cut import Cut

from nemo_like.data.cuts import Row, with_fields
from nemo_like.data.index import RowIndex
from nemo_like.errors import InputError, Problem
from nemo_like.logging import is_first_process, notice, warn
from nemo_like.model import Model
from nemo_like.training.config import Settings
from nemo_like.training.distill.dataset import EXAMPLE_FIELD
from nemo_like.training.distill.examples import Plan, crop_requests, whole_clip_requests
from nemo_like.training.distill.labels import Example, LabelStore, PseudoLabels
from nemo_like.training.distill.replay import SHIPPED, Replay, is_users_own, own_replay, shipped_replay
from nemo_like.training.distill.speech import Span, UnlabelledSpeech
from nemo_like.training.distill.teacher import pseudo_label

_NUM_WARNINGS = 10


def _as_cut(model: Model, speech: UnlabelledSpeech, lesson: Example) -> Cut:
    """With the teacher's text as its own."""
    cut = reduce(lambda left, right: left.append(right), map(speech.sound, lesson.spans))
    text = model.tokenizer.decode(lesson.tokens[lesson.prompt_length :])
    cut = cut.fill_supervision(add_empty=True).map_supervisions(lambda s: dataclasses.replace(s, text=text))
    return with_fields(cut, **speech.fields(lesson.spans[0]) | {"source_lang": lesson.language})


def _can_join(speech: UnlabelledSpeech, lesson: Example) -> bool:
    cuts = [speech.sound(span) for span in lesson.spans]
    return len(cuts) == 1 or {(cut.sampling_rate, cut.num_channels) for cut in cuts} == {
        (cuts[0].sampling_rate, 1)
    }


class Distillation:
    def __init__(
        self,
        settings: Settings,
        model: Model,
        device: torch.device,
        labels: Path | None,
        open_sources: Callable[..., RowIndex | None],
    ) -> None:
        self._settings, self._model, self.store = settings, model, LabelStore(model, device, labels)
        self._open_sources = open_sources
        self.problems: dict[str, list[Problem]] = {}
        data, is_distilled = settings.data, settings.teacher.labels_train
        if is_distilled and (model.window != "full" or "full" not in model.network.encoder.windows):
            raise InputError(
                "recipe=short_window needs a Whisper that decodes with the full window. "
                f"{settings.model.pretrained} already works on the clip alone, so use it as it is."
            )
        # General speech need not be in the language of the user's own.
        assumed = None if model.prompt.language_probe or settings.model.add_languages else data.language
        if assumed is not None and is_users_own(data.replay):
            notice(f"data.replay: rows that name no language are taken to be in {assumed}.")
        self._replay = self._open("replay", assumed) if is_users_own(data.replay) else None
        self._general = self._open("general", assumed)
        self._train, self._val = (
            self._open(name, data.language) if is_distilled else None for name in ("train", "val")
        )
        if self._replay is not None:
            self._replay.hold_some_out(settings.seed)
        if self._train is not None and self._val is None:
            self._train.hold_some_out(settings.seed)
        if self._train is not None:
            self.refuse_overlap(self._validation_rows(), "the validation data")
        if self._general is not None:
            self.refuse_overlap(self.general_rows(), "data.general")

    def _open(self, name: str, language: str | None) -> UnlabelledSpeech | None:
        settings = self._settings
        if (index := self._open_sources(name, needs_text=False)) is None:
            return None
        speech = UnlabelledSpeech(
            index, self._model, language, max_hours=settings.teacher.max_hours, seed=settings.seed
        )
        self.count(speech.setting, speech.problems)
        return speech

    def count(self, setting: str, problems: Iterable[Problem]) -> None:
        known = self.problems.setdefault(setting, [])
        for problem in (problem for problem in problems if problem not in known[:_NUM_WARNINGS]):
            known.append(problem)
            if len(known) <= _NUM_WARNINGS and is_first_process():
                warn(f"skipped {problem}")

    def _label(
        self, speech: UnlabelledSpeech, clips: list[Span], plan: Plan, *, is_exact: bool = False
    ) -> PseudoLabels:
        lessons = pseudo_label(self.store, speech, clips, plan, seed=self._settings.seed, is_exact=is_exact)
        self.count(speech.setting, (Problem(*pair) for pair in lessons.problems.items()))
        return lessons

    @property
    def _validation(self) -> tuple[UnlabelledSpeech, list[Span]]:
        assert self._train is not None
        return (self._train, self._train.held_out) if self._val is None else (self._val, self._val.clips)

    def _validation_rows(self) -> list[Row]:
        """Of a run whose data.train the teacher labels."""
        speech, clips = self._validation
        return speech.rows(clips)

    def held_out_rows(self) -> list[Row]:
        """Of data.replay."""
        return [] if self._replay is None else self._replay.rows(self._replay.held_out)

    @property
    def general_setting(self) -> str:
        return next(s.setting for s in (self._general, self._replay, self._val, self._train) if s is not None)

    def general_rows(self) -> list[Row]:
        """The speech that the report compares the models on, if there is any."""
        if self._general is not None:
            return self._general.rows(self._general.clips)
        return self.held_out_rows() or (self._validation_rows() if self._train is not None else [])

    def refuse_overlap(self, rows: Iterable[Row], setting: str) -> None:
        if self._replay is not None:
            self._replay.refuse_overlap(rows, setting, "Give data.replay other recordings.")

    def distilled(self) -> tuple[CutSet, CutSet, PseudoLabels]:
        """The training and validation cuts of a student, and the lessons that the first stand for."""
        speech, model = self._train, self._model
        assert speech is not None
        held, clips = self._validation
        try:
            references = self._label(held, clips, whole_clip_requests, is_exact=True)
        except InputError as error:
            hint = " Those were the clips held out to validate on, so data.val may mend it." * (
                held is speech
            )
            raise InputError(f"{error}{hint}") from None
        lessons = self._label(speech, speech.clips, crop_requests)

        def taught() -> Iterator[Cut]:
            for number, lesson in enumerate(lessons):
                tokens, start = list(lesson.tokens), lesson.prompt_length
                fields = {"input_ids": tokens, "context_ids": tokens[:start], "answer_ids": tokens[start:-1]}
                if _can_join(speech, lesson):
                    yield with_fields(_as_cut(model, speech, lesson), **fields, **{EXAMPLE_FIELD: number})

        return CutSet(list(taught())), CutSet([_as_cut(model, held, one) for one in references]), lessons

    def replay(self, train_seconds: float) -> Replay | None:
        settings, ratio = self._settings, self._settings.data.replay_ratio
        if self._replay is not None:
            replay = own_replay(self.store, self._replay, ratio, settings.seed)
            self.count("data.replay", (Problem(*pair) for pair in replay.labels.problems.items()))
            return replay
        if settings.data.replay == SHIPPED:
            return shipped_replay(self.store, train_seconds, ratio, settings.seed, settings.teacher.max_hours)
        return None

    def collections(self) -> list[RowIndex]:
        return [s.index for s in (self._replay, self._general, self._train, self._val) if s is not None]

    def prompts(self) -> dict[str, str]:
        """A digest of what the rows of each setting ask of the teacher."""
        return {s.setting: s.prompts() for s in (self._replay, self._train, self._val) if s is not None}

    def student_seconds(self) -> float | None:
        """Of the speech that a student learns from, before it is cropped or joined."""
        return None if self._train is None else self._train.seconds
