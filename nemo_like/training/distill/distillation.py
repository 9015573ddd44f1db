"""The speech that a data module has the starting model label: the replay, and a student's training clips.

Labelling is slow, so the speech is opened and checked first, and labelled only when it is asked for.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import reduce

from lhotse import CutSet
from lhotse.cut import Cut

from nemo_like.data.config import DataSettings
from nemo_like.data.cuts import Row, with_fields
from nemo_like.data.index import RowIndex
from nemo_like.errors import InputError, Problem
from nemo_like.logging import is_first_process, notice, warn
from nemo_like.training.config import TeacherSettings
from nemo_like.training.distill.dataset import EXAMPLE_FIELD
from nemo_like.training.distill.examples import Plan, crop_requests, whole_clip_requests
from nemo_like.training.distill.labels import Example, LabelStore, PseudoLabels
from nemo_like.training.distill.replay import SHIPPED, Replay, is_users_own, own_replay, shipped_replay
from nemo_like.training.distill.speech import Span, UnlabelledSpeech
from nemo_like.training.distill.teacher import pseudo_label

_NUM_WARNINGS = 10


class Distillation:
    """Holds the speech of `data.replay`, `data.general` and a student's `data.train` and `data.val`.

    `open_index` reads the sources of a setting, by its name. With `adds_languages`, `data.language` is new
    to the teacher, so general speech is not taken to be in it. `problems` has the skipped rows, by setting.
    """

    def __init__(
        self,
        settings: DataSettings,
        teacher: TeacherSettings,
        store: LabelStore,
        open_index: Callable[..., RowIndex | None],
        *,
        adds_languages: bool,
        seed: int,
    ) -> None:
        self.store, self._settings, self._max_hours, self._seed = store, settings, teacher.max_hours, seed
        self.problems: dict[str, list[Problem]] = {}
        model = store.model
        if teacher.labels_train and (model.window != "full" or "full" not in model.network.encoder.windows):
            raise InputError(
                "recipe=short_window needs a Whisper that decodes with the full window. "
                f"{model.origin} already works on the clip alone, so use it as it is."
            )

        def opened(name: str, language: str | None) -> UnlabelledSpeech | None:
            if (index := open_index(name, needs_text=False)) is None:
                return None
            speech = UnlabelledSpeech(index, model, language, max_hours=teacher.max_hours, seed=seed)
            self.count(speech.setting, speech.problems)
            return speech

        # General speech need not be in the language of the user's own, so a model that can detects it.
        assumed = None if model.prompt.language_probe or adds_languages else settings.language
        self._replay = self._train = self._val = None
        if is_users_own(settings.replay):
            if assumed is not None:
                notice(f"data.replay: rows that name no language are taken to be in {assumed}.")
            self._replay = opened("replay", assumed)
        self._general = opened("general", assumed)
        if teacher.labels_train:
            self._train, self._val = opened("train", settings.language), opened("val", settings.language)
        if self._replay is not None:
            self._replay.hold_some_out(seed)
        if self._train is not None:
            if self._val is None:
                self._train.hold_some_out(seed)
            self.refuse_overlap(self._validation_rows(), "the validation data")
        if self._general is not None:
            self.refuse_overlap(self.general_rows(), "data.general")

    def refuse_overlap(self, rows: Iterable[Row], setting: str) -> None:
        """The rows of `setting` are scored, so the replay must not have their audio."""
        if self._replay is not None:
            self._replay.refuse_overlap(rows, setting, "Give data.replay other recordings.")

    def count(self, setting: str, problems: Iterable[Problem]) -> None:
        known = self.problems.setdefault(setting, [])
        for problem in (problem for problem in problems if problem not in known[:_NUM_WARNINGS]):
            known.append(problem)
            if len(known) <= _NUM_WARNINGS and is_first_process():
                warn(f"skipped {problem}")

    def label_replay(self, train_seconds: float) -> Replay | None:
        """The shipped replay is the stronger, the fewer seconds there are to train on."""
        ratio = self._settings.replay_ratio
        if self._replay is not None:
            replay = own_replay(self.store, self._replay, ratio, self._seed)
            self.count("data.replay", (Problem(*pair) for pair in replay.labels.problems.items()))
            return replay
        if self._settings.replay == SHIPPED:
            return shipped_replay(self.store, train_seconds, ratio, self._seed, self._max_hours)
        return None

    def label_for_student(self) -> tuple[CutSet, CutSet, PseudoLabels]:
        """The cuts to train and to validate on, with the teacher's text, and the labels of the first."""
        speech, (val_speech, val_clips) = self._train, self._validation_clips()
        assert speech is not None
        try:
            references = self._label(val_speech, val_clips, whole_clip_requests, is_exact=True)
        except InputError as error:
            hint = " Those were the clips held out to validate on, so data.val may mend it."
            raise InputError(f"{error}{hint if val_speech is speech else ''}") from None
        labels = self._label(speech, speech.clips, crop_requests)
        val = CutSet([self._cut_of(val_speech, example) for example in references])
        return CutSet(list(self._training_cuts(speech, labels))), val, labels

    def _label(
        self, speech: UnlabelledSpeech, clips: list[Span], plan: Plan, *, is_exact: bool = False
    ) -> PseudoLabels:
        labels = pseudo_label(self.store, speech, clips, plan, seed=self._seed, is_exact=is_exact)
        self.count(speech.setting, (Problem(*pair) for pair in labels.problems.items()))
        return labels

    def _training_cuts(self, speech: UnlabelledSpeech, labels: PseudoLabels) -> Iterator[Cut]:
        for number, example in enumerate(labels):
            cuts = [speech.sound(span) for span in example.spans]
            # Lhotse joins only mono cuts of one rate.
            if len(cuts) == 1 or {(c.sampling_rate, c.num_channels) for c in cuts} == {
                (cuts[0].sampling_rate, 1)
            }:
                tokens, start = list(example.tokens), example.prompt_length
                fields = {"input_ids": tokens, "context_ids": tokens[:start], "answer_ids": tokens[start:-1]}
                yield with_fields(self._cut_of(speech, example), **fields, **{EXAMPLE_FIELD: number})

    def _cut_of(self, speech: UnlabelledSpeech, example: Example) -> Cut:
        """The example's audio, with the teacher's text as its own."""
        cut = reduce(lambda left, right: left.append(right), map(speech.sound, example.spans))
        text = self.store.model.tokenizer.decode(example.tokens[example.prompt_length :])
        cut = cut.fill_supervision(add_empty=True).map_supervisions(
            lambda s: dataclasses.replace(s, text=text)
        )
        return with_fields(cut, **speech.fields(example.spans[0]) | {"source_lang": example.language})

    def _validation_clips(self) -> tuple[UnlabelledSpeech, list[Span]]:
        """A student's."""
        assert self._train is not None
        return (self._train, self._train.held_out) if self._val is None else (self._val, self._val.clips)

    def _validation_rows(self) -> list[Row]:
        speech, clips = self._validation_clips()
        return speech.rows(clips)

    def held_out_rows(self) -> list[Row]:
        """The part of `data.replay` that is only scored."""
        return [] if self._replay is None else self._replay.rows(self._replay.held_out)

    def general_rows(self) -> list[Row]:
        """The general speech that the report compares the models on, if there is any."""
        if self._general is not None:
            return self._general.rows(self._general.clips)
        return self.held_out_rows() or (self._validation_rows() if self._train is not None else [])

    @property
    def general_setting(self) -> str:
        """The setting that `general_rows` come from."""
        return next(s.setting for s in (self._general, self._replay, self._val, self._train) if s is not None)

    def indexes(self) -> list[RowIndex]:
        return [s.index for s in (self._replay, self._general, self._train, self._val) if s is not None]

    def prompts(self) -> dict[str, str]:
        """A digest of what the rows of each setting ask of the teacher."""
        return {s.setting: s.prompts() for s in (self._replay, self._train, self._val) if s is not None}

    def student_seconds(self) -> float | None:
        """The length of the speech that a student learns from, before it is cropped or joined."""
        return None if self._train is None else self._train.seconds
