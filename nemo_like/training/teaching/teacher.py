"""Has the starting model label speech, and keeps its labels for every later run."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress as suppress_errors
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nemo_like.audio.vad import is_silent
from nemo_like.data.dataset import collate
from nemo_like.data.loading import load_audio
from nemo_like.decoding.filters import suppress
from nemo_like.decoding.search import Hypothesis, likeliest_next, search
from nemo_like.decoding.time_rules import time_rules
from nemo_like.errors import InputError
from nemo_like.inference.devices import choose_precision, has_fast_bf16
from nemo_like.inference.drafts import num_copied_words, outruns_audio
from nemo_like.inference.listening import decoding
from nemo_like.inference.preparing import prepare
from nemo_like.inference.transcriber import default_batch_size
from nemo_like.logging import Progress, counted, notice, warn
from nemo_like.model import Model
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.distillation import SoftTargets, soften, summed_divergence
from nemo_like.nn.sampled_window import SAMPLED, cheapest_like
from nemo_like.parallel import chunked
from nemo_like.text.protocols import TIMED_SLOT, PromptFormat, Slots
from nemo_like.text.whisper_prompt import WhisperPrompt
from nemo_like.training.teaching.lessons import Lesson, Lessons, target_mask, write_lessons
from nemo_like.training.teaching.plans import Heard, Plan, Question
from nemo_like.training.teaching.speech import Span, Speech
from nemo_like.training.teaching.store import LabelStore

_CLIPS_AT_ONCE = 288
# A batch's longest clip is at most this many times its shortest, and it holds up to this many usual batches.
_MAX_SPREAD, _MAX_BATCHES = 1.6, 4
_LOOPED_WORDS = 10
# The mean log-probability below which Whisper's own runtimes distrust a text.
_SURE = -1.0
# The sampled window is used if it moves the predictions for a few clips by less than this many nats a token.
_MAX_SAMPLING_ERROR, _NUM_CLIPS_COMPARED = 0.05, 4

Taught = tuple[Lesson, SoftTargets]


def _translating(prompt: PromptFormat, slots: Slots, draw: float) -> Slots:
    """Into English, or from English into the language that `draw` picks, if the model can do that."""
    others = [code for code in prompt.languages if code != "en"]
    target = others[int(draw * len(others))] if others and slots["source_lang"] == "en" else "en"
    with suppress_errors(InputError):
        return prompt.resolve({**slots, "target_lang": target, "task": None})
    return slots


class _Teacher:
    def __init__(self, model: Model, speech: Speech) -> None:
        self.model, self.speech, self.window = model, speech, model.window

    def _listen(self, questions: Sequence[Question], window: str) -> CrossCache:
        audio, lengths = collate([question.audio for question in questions], 0.0, torch.float32)
        is_blank = torch.tensor([question.lesson.is_blank_padded for question in questions])
        audio, lengths, is_blank = (tensor.to(self.model.device) for tensor in (audio, lengths, is_blank))
        return self.model.network.listen(audio, lengths, window, is_blank_padded=is_blank)

    def _logits(self, lessons: Sequence[Lesson], cross: CrossCache) -> Tensor:
        tokens, is_target = (tensor.to(self.model.device) for tensor in target_mask(lessons))
        return self.model.network.target_logits(cross, tokens, is_target)

    def _prompted(self, question: Question, detected: str | None, context: Sequence[int]) -> Lesson:
        prompt, lesson = self.model.prompt, question.lesson
        given = self.speech.slots(lesson.spans[0].row) if lesson.spans else {}
        slots = prompt.resolve({**given, "source_lang": prompt.resolve(given)["source_lang"] or detected})
        if slots["target_lang"] == slots["source_lang"] and question.translation is not None:
            slots = _translating(prompt, slots, question.translation)
        slots = {**slots, **question.switches}
        request = prompt.encode({**slots, TIMED_SLOT: question.is_timed})
        before = [self.model.tokenizer.token_id("<|startofprev|>"), *context] if context else []
        # What Whisper predicts in its prompt is how it detects a language, and silence.
        first_target = len(before) + 1 if isinstance(prompt, WhisperPrompt) else len(request)
        return dataclasses.replace(
            lesson,
            language=slots["source_lang"],
            tokens=before + request,
            prompt_length=len(before + request),
            first_target=first_target,
        )

    def _search(
        self, questions: Sequence[Question], asked: list[Lesson], cross: CrossCache
    ) -> list[Hypothesis]:
        model, eos_id = self.model, self.model.tokenizer.eos_id
        timed = any(q.is_timed for q in questions) and time_rules(model.prompt.time_token(0), eos_id)
        return search(
            model.network.decoder,
            # A search uses its cache up.
            CrossCache([k.clone() for k in cross.keys], [v.clone() for v in cross.values], cross.mask),
            [lesson.tokens for lesson in asked],
            eos_id=eos_id,
            pad_id=model.tokenizer.pad_id,
            max_new_tokens=[
                model.max_new_tokens(len(q.audio), lesson.prompt_length, 1)
                for q, lesson in zip(questions, asked, strict=True)
            ],
            filters=[
                suppress(model.suppressed_tokens, model.device),
                suppress(model.suppressed_first_tokens, model.device, only_first=True),
            ],
            biases=[timed if q.is_timed else lambda *_: None for q in questions] if timed else [],
            should_stop=lambda row, tokens: outruns_audio(model, tokens, asked[row].seconds),
        )

    def _is_sound(self, question: Question, found: Hypothesis, targets: SoftTargets) -> bool:
        if found.truncated or num_copied_words(self.model, found.tokens) >= _LOOPED_WORDS:
            return False
        is_sure = targets.log_probs[-len(found.tokens) - 1 :, 0].float().mean() > _SURE
        has_text = any(map(str.isalnum, self.model.tokenizer.decode(found.tokens)))
        return not question.lesson.spans or (has_text and bool(is_sure or not question.must_be_sure))

    def _answer(
        self, questions: Sequence[Question], contexts: Sequence[Sequence[int]]
    ) -> list[Taught | None]:
        model, cross, probe = (
            self.model,
            self._listen(questions, self.window),
            self.model.prompt.language_probe,
        )
        detected: list[str | None] = [None] * len(questions)
        if probe is not None:
            choices = likeliest_next(model.network.decoder, cross, probe.prefix, [*probe.tokens.values()])
            detected = [list(probe.tokens)[choice] for choice in choices]
        asked = list(map(self._prompted, questions, detected, contexts))
        found = self._search(questions, asked, cross)
        lessons = [
            dataclasses.replace(
                one, tokens=[*one.tokens, *h.tokens, model.tokenizer.eos_id][: model.max_tokens]
            )
            for one, h in zip(asked, found, strict=True)
        ]
        counts = [len(lesson.tokens) - lesson.first_target for lesson in lessons]
        parts = (tensor.cpu().split(counts) for tensor in soften(self._logits(lessons, cross)))
        targets = [SoftTargets(*pair) for pair in zip(*parts, strict=True)]
        return [
            (lesson, own) if self._is_sound(question, hypothesis, own) else None
            for question, hypothesis, lesson, own in zip(questions, found, lessons, targets, strict=True)
        ]

    def try_sampled_window(self, questions: Sequence[Question]) -> None:
        """It is several times as fast as the full one, but has been compared with it on few models."""
        answers = self._answer(questions, [()] * len(questions))
        error, num_targets = 0.0, 0
        for question, (lesson, targets) in ((q, a) for q, a in zip(questions, answers, strict=True) if a):
            logits = self._logits([lesson], self._listen([question], SAMPLED)).cpu()
            error, num_targets = error + float(summed_divergence(logits, targets)), num_targets + len(logits)
        if error < _MAX_SAMPLING_ERROR * num_targets:
            self.window = SAMPLED
        elif num_targets:
            warn("the sampled window is far from this model's full one. Prefer model.window=full to it.")

    def _batches(self, seconds: dict[int, float]) -> Iterator[list[int]]:
        """Of places. A search's step costs little more for many short clips than for a few."""
        usual, batch = default_batch_size(self.model), list[int]()
        for place in sorted(seconds, key=lambda place: -seconds[place]):
            longest = seconds[batch[0]] if batch else seconds[place]
            factor = 1 if self.window == "full" else min(self.model.max_seconds / (longest + 3), _MAX_BATCHES)
            if len(batch) >= usual * max(factor, 1) or longest > _MAX_SPREAD * seconds[place] + 1:
                yield batch
                batch = []
            batch.append(place)
        yield from filter(None, [batch])

    def answers(self, questions: Sequence[Question]) -> Iterator[tuple[int, Taught | None]]:
        """By each question's place. Those with context come last, since it is the answers before them."""
        texts: dict[int, Sequence[int]] = {}

        def context(place: int) -> list[int]:
            earlier = [token for other in range(place - 4, place) for token in texts.get(other, ())]
            return earlier[-(self.model.max_tokens // 2 - 1) :] if questions[place].has_context else []

        for has_context in (False, True):
            places = [
                place for place, question in enumerate(questions) if question.has_context == has_context
            ]
            for batch in self._batches({place: questions[place].lesson.seconds for place in places}):
                answers = self._answer([questions[place] for place in batch], [*map(context, batch)])
                for place, answer in zip(batch, answers, strict=True):
                    if (
                        answer
                        and answer[0].spans
                        and not has_context
                        and questions[place].translation is None
                    ):
                        texts[place] = answer[0].tokens[answer[0].prompt_length : -1]
                    yield place, answer


def _read(
    speech: Speech, clips: Sequence[Span], max_samples: int, problems: dict[str, str]
) -> Iterator[Heard]:
    for clip in clips:
        try:
            yield Heard(
                clip, load_audio(speech.sound(clip))[:max_samples], speech.slots(clip.row)["source_lang"]
            )
        except InputError as error:
            problems[speech.where(clip)] = str(error)


def _label(
    folder: Path,
    model: Model,
    speech: Speech,
    clips: Sequence[Span],
    plan: Plan,
    seed: int,
    *,
    is_exact: bool,
    may_fail: bool,
) -> None:
    # Not int8, whose errors a student would learn. A run that has bf16 trains in it too.
    precision = choose_precision(model, "auto")
    if precision == "int8" or (is_exact and model.device.type == "cpu"):
        precision = "bf16" if has_fast_bf16(model.device) and not is_exact else "fp32"
    model = prepare(model, precision)
    teacher, generator = _Teacher(model, speech), np.random.default_rng(seed)
    taught: list[Taught] = []
    problems: dict[str, str] = {}
    num_dropped, may_sample = (
        0,
        cheapest_like(model.network.encoder, model.window) == SAMPLED and not is_exact,
    )
    with decoding(model, "auto"), Progress(f"Labelling {speech.setting}", len(clips)) as progress:
        for some in chunked(clips, _CLIPS_AT_ONCE):
            heard = list(_read(speech, some, model.network.encoder.max_samples, problems))
            asked = list(plan(heard, model, generator))
            # Whatever a model writes for a silent clip is made up.
            questions = [q for q in asked if not q.lesson.spans or not is_silent(q.audio)]
            if may_sample and questions:
                teacher.try_sampled_window(questions[:_NUM_CLIPS_COMPARED])
                may_sample = False
            answers, num_shown = {}, 0
            for place, answer in teacher.answers(questions):
                answers[place] = answer
                progress.advance((num_done := len(some) * len(answers) // len(questions)) - num_shown)
                num_shown = num_done
            kept = [answer for _, answer in sorted(answers.items()) if answer is not None]
            taught, num_dropped = taught + kept, num_dropped + len(asked) - len(kept)
    if not any(lesson.spans for lesson, _ in taught):
        cause = "; ".join(f"{where}: {reason}" for where, reason in list(problems.items())[:1])
        if not may_fail:
            raise InputError(
                f"The starting model could label no clip of {speech.setting} "
                f"({cause or 'it looped or wrote nothing'}). Give speech in a language that it knows."
            )
        taught = []
    write_lessons(folder, taught, problems, num_dropped)
    notice(
        f"{speech.setting}: the starting model labelled {counted(len(taught), 'example')}. "
        f"{num_dropped:,} more were silent, empty, doubtful or looped, and are left out."
    )


def lessons_for(
    store: LabelStore,
    speech: Speech,
    clips: Sequence[Span],
    plan: Plan,
    *,
    seed: int,
    is_exact: bool = False,
    may_fail: bool = False,
) -> Lessons:
    """`is_exact` keeps to the model's own window. With `may_fail`, there may be no lessons."""

    def label(folder: Path) -> None:
        _label(folder, store.model, speech, clips, plan, seed, is_exact=is_exact, may_fail=may_fail)

    def details() -> list[object]:
        return [speech.prompts(), speech.audio_digest(), clips, is_exact]

    return Lessons(store.folder([speech.digest(), plan.__name__, seed], details, label))
