"""Which examples the teacher is asked about, made from a run of neighbouring clips."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress as suppress_errors
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.vad import VAD_FRAME, frame_levels, is_silent
from nemo_like.data.dataset import collate
from nemo_like.data.loading import load_audio
from nemo_like.decoding.filters import suppress, timestamp_rules
from nemo_like.decoding.search import Hypothesis, search
from nemo_like.devices import has_fast_bf16
from nemo_like.errors import InputError
from nemo_like.inference.encode import decoding
from nemo_like.inference.hypothesis import num_copied_words, outruns_audio
from nemo_like.inference.language import likeliest_languages
from nemo_like.inference.prepare import choose_precision, prepare
from nemo_like.inference.transcribe import default_batch_size
from nemo_like.logging import Progress, counted, notice, warn
from nemo_like.model import Model
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.loss import SoftTargets, soft_targets_of, summed_divergence
from nemo_like.nn.sparse_window import SAMPLED, cheapest_like
from nemo_like.parallel import chunked
from nemo_like.text.prompt import TIMED_SLOT, PromptFormat, Slots
from nemo_like.training.distill.labels import Example, LabelStore, PseudoLabels, target_mask, write_lessons
from nemo_like.training.distill.speech import Span, UnlabelledSpeech

# Of the replay clips: with time tokens, with the previous text, and padded with zero features.
_TIMED_SHARE, _CONTEXT_SHARE, _BLANK_SHARE = 0.45, 0.3, 0.3
# Of the replay clips: translated, and for Canary, with each of its other switches.
_TRANSLATED_SHARE, _SWITCHED_SHARE = 0.12, 0.1
_TIMED_WINDOW_SHARE = 0.6
_CLIPS_PER_LONG_WINDOW, _CLIPS_PER_SILENCE = 16, 32
_SECONDS_PER_CROP, _MIN_CROP_SECONDS = 4.0, 0.4
# A crop's edge moves up to this far to the quietest frame, which usually lies between words.
_REACH = round(0.15 * SAMPLE_RATE / VAD_FRAME)


class LoadedClip(NamedTuple):
    span: Span
    audio: np.ndarray
    # As its row names it.
    language: str | None = None


@dataclass(frozen=True)
class LabelRequest:
    lesson: Example
    audio: np.ndarray
    is_timed: bool = False
    has_context: bool = False
    # A crop may hold half a word, for which the teacher makes something up.
    must_be_sure: bool = False
    # If a translation is asked for: a number below one, which picks its language.
    translation: float | None = None
    # Prompt slots, over the clip's own.
    switches: Slots = field(default_factory=dict)


Plan = Callable[[Sequence[LoadedClip], Model, np.random.Generator], Iterator[LabelRequest]]


def _part(clip: LoadedClip, start: int, end: int) -> LoadedClip:
    span = Span(clip.span.row, clip.span.offset + start / SAMPLE_RATE, (end - start) / SAMPLE_RATE)
    return LoadedClip(span, clip.audio[start:end], clip.language)


def _question(clips: Sequence[LoadedClip], *, is_blank_padded: bool = False, **how: Any) -> LabelRequest:
    audio, spans = np.concatenate([clip.audio for clip in clips]), [clip.span for clip in clips]
    return LabelRequest(
        Example(spans, len(audio) / SAMPLE_RATE, is_blank_padded=is_blank_padded), audio, **how
    )


def _joined(clips: Sequence[LoadedClip], room: int, *, cuts_last: bool) -> list[LoadedClip]:
    joined: list[LoadedClip] = []
    for clip in itertools.takewhile(lambda clip: clip.language == clips[0].language, clips):
        if len(clip.audio) > room:
            return joined + [_part(clip, 0, room)] * (cuts_last and room > SAMPLE_RATE // 10)
        joined.append(clip)
        room -= len(clip.audio)
    return joined


def _room(model: Model) -> int:
    # Resampling can make a piece a sample longer when it is read again.
    return model.network.encoder.max_samples - SAMPLE_RATE // 100


def whole_clip_requests(
    clips: Sequence[LoadedClip], model: Model, generator: np.random.Generator
) -> Iterator[LabelRequest]:
    return (_question([clip]) for clip in clips)


def _switches(model: Model) -> Iterator[Slots]:
    if "pnc" in model.prompt.slots:
        yield {"pnc": False}
    if model.prompt.has_word_times:
        yield {"timestamp": True}


def replay_requests(
    clips: Sequence[LoadedClip], model: Model, generator: np.random.Generator
) -> Iterator[LabelRequest]:
    """Whatever a user may ask later: of long windows, in translation, and as other runtimes ask Whisper."""

    def happens(share: float) -> bool:
        return bool(generator.random() < share)

    for place, clip in enumerate(clips):
        how: dict[str, Any] = {"translation": generator.random() if happens(_TRANSLATED_SHARE) else None}
        if model.prompt.decodes_sequentially:
            shares = {
                "is_blank_padded": _BLANK_SHARE,
                "is_timed": _TIMED_SHARE,
                "has_context": _CONTEXT_SHARE,
            }
            how |= {name: happens(share) for name, share in shares.items()}
        elif switches := [own for own in _switches(model) if happens(_SWITCHED_SHARE)]:
            how["switches"] = switches[0]
        yield _question([clip], **how)
        if place % _CLIPS_PER_LONG_WINDOW == 1:
            # Other runtimes cut a window anywhere and ask for times. Ours end at pauses, and have none.
            is_timed = model.prompt.decodes_sequentially and happens(_TIMED_WINDOW_SHARE)
            if len(long := _joined(clips[place:], _room(model), cuts_last=is_timed)) > 1:
                yield _question(long, is_timed=is_timed, has_context=is_timed and happens(0.75))
        if not model.prompt.decodes_sequentially:
            continue
        if place % _CLIPS_PER_SILENCE == 0:
            seconds, level = round(generator.uniform(1, 6), 2), happens(0.7) * 10 ** generator.uniform(-4, -2)
            silence = Example([], min(seconds, model.max_seconds), float(level), happens(_BLANK_SHARE))
            yield LabelRequest(silence, silence.noise(), is_timed=happens(0.5), has_context=happens(0.3))


def _crop(clip: LoadedClip, generator: np.random.Generator) -> LoadedClip:
    loudness = frame_levels(clip.audio)
    seconds = np.exp(generator.uniform(np.log(_MIN_CROP_SECONDS), np.log(clip.span.duration)))
    length = min(round(seconds * SAMPLE_RATE / VAD_FRAME), len(loudness))
    start = int(generator.integers(len(loudness) - length + 1))

    def quietest(first: int, last: int) -> int:
        first = max(first, 0)
        return first + int(loudness[first : last + 1].argmin())

    reach = min(_REACH, length // 3)
    start, end = (
        quietest(start - _REACH, start + reach),
        quietest(start + length - reach - 1, start + length + _REACH),
    )
    return _part(clip, start * VAD_FRAME, min((end + 1) * VAD_FRAME, len(clip.audio)))


def crop_requests(
    clips: Sequence[LoadedClip], model: Model, generator: np.random.Generator
) -> Iterator[LabelRequest]:
    """Every length that the student will meet: from a word, through each clip, to several joined."""
    for place, clip in enumerate(clips):
        yield _question([clip])
        if clip.span.duration > 2 * _MIN_CROP_SECONDS:
            for _ in range(int(clip.span.duration / _SECONDS_PER_CROP + generator.random())):
                yield _question([_crop(clip, generator)], must_be_sure=True)
        if (
            place % _CLIPS_PER_LONG_WINDOW == 1
            and len(long := _joined(clips[place:], _room(model), cuts_last=False)) > 1
        ):
            yield _question(long)


_CLIPS_AT_ONCE = 288
# A batch's longest clip is at most this many times its shortest, and it holds up to this many usual batches.
_MAX_SPREAD, _MAX_BATCHES = 1.6, 4
_LOOPED_WORDS = 10
# The mean log-probability below which Whisper's own runtimes distrust a text.
_SURE = -1.0
# The sampled window is used if it moves the predictions for a few clips by less than this many nats a token.
_MAX_SAMPLING_ERROR, _NUM_CLIPS_COMPARED = 0.05, 4

Taught = tuple[Example, SoftTargets]
# What each plan is called in the keys of stored labels.
_PLAN_KEYS = {whole_clip_requests: "whole_clips", replay_requests: "replay", crop_requests: "crops"}


def _translating(prompt: PromptFormat, slots: Slots, draw: float) -> Slots:
    """Into English, or from English into the language that `draw` picks, if the model can do that."""
    others = [code for code in prompt.languages if code != "en"]
    target = others[int(draw * len(others))] if others and slots["source_lang"] == "en" else "en"
    with suppress_errors(InputError):
        return prompt.resolve({**slots, "target_lang": target, "task": None})
    return slots


class _Teacher:
    def __init__(self, model: Model, speech: UnlabelledSpeech) -> None:
        self.model, self.speech, self.window = model, speech, model.window

    def _listen(self, questions: Sequence[LabelRequest], window: str) -> CrossCache:
        audio, lengths = collate([question.audio for question in questions], 0.0, torch.float32)
        is_blank = torch.tensor([question.lesson.is_blank_padded for question in questions])
        audio, lengths, is_blank = (tensor.to(self.model.device) for tensor in (audio, lengths, is_blank))
        return self.model.network.encode(audio, lengths, window, is_blank_padded=is_blank)

    def _logits(self, lessons: Sequence[Example], cross: CrossCache) -> Tensor:
        tokens, is_target = (tensor.to(self.model.device) for tensor in target_mask(lessons))
        return self.model.network.target_logits(cross, tokens, is_target)

    def _prompted(self, question: LabelRequest, detected: str | None, context: Sequence[int]) -> Example:
        prompt, lesson = self.model.prompt, question.lesson
        given = self.speech.slots(lesson.spans[0].row) if lesson.spans else {}
        slots = prompt.resolve({**given, "source_lang": prompt.resolve(given)["source_lang"] or detected})
        if slots["target_lang"] == slots["source_lang"] and question.translation is not None:
            slots = _translating(prompt, slots, question.translation)
        slots = {**slots, **question.switches}
        request = prompt.encode({**slots, TIMED_SLOT: question.is_timed})
        before = [self.model.tokenizer.token_id("<|startofprev|>"), *context] if context else []
        # What Whisper predicts in its prompt is how it detects a language, and silence.
        first_target = len(before) + 1 if prompt.predicts_prompt else len(request)
        return dataclasses.replace(
            lesson,
            language=slots["source_lang"],
            tokens=before + request,
            prompt_length=len(before + request),
            first_target=first_target,
        )

    def _search(
        self, questions: Sequence[LabelRequest], asked: list[Example], cross: CrossCache
    ) -> list[Hypothesis]:
        model, eos_id = self.model, self.model.tokenizer.eos_id
        timed = any(q.is_timed for q in questions) and timestamp_rules(model.prompt.time_token(0), eos_id)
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

    def _is_sound(self, question: LabelRequest, found: Hypothesis, targets: SoftTargets) -> bool:
        if found.truncated or num_copied_words(self.model, found.tokens) >= _LOOPED_WORDS:
            return False
        is_sure = targets.log_probs[-len(found.tokens) - 1 :, 0].float().mean() > _SURE
        has_text = any(map(str.isalnum, self.model.tokenizer.decode(found.tokens)))
        return not question.lesson.spans or (has_text and bool(is_sure or not question.must_be_sure))

    def _answer(
        self, questions: Sequence[LabelRequest], contexts: Sequence[Sequence[int]]
    ) -> list[Taught | None]:
        model, cross, probe = (
            self.model,
            self._listen(questions, self.window),
            self.model.prompt.language_probe,
        )
        detected: list[str | None] = [None] * len(questions)
        if probe is not None:
            detected = [*likeliest_languages(model, cross)]
        asked = list(map(self._prompted, questions, detected, contexts))
        found = self._search(questions, asked, cross)
        lessons = [
            dataclasses.replace(
                one, tokens=[*one.tokens, *h.tokens, model.tokenizer.eos_id][: model.max_tokens]
            )
            for one, h in zip(asked, found, strict=True)
        ]
        counts = [len(lesson.tokens) - lesson.first_target for lesson in lessons]
        parts = (tensor.cpu().split(counts) for tensor in soft_targets_of(self._logits(lessons, cross)))
        targets = [SoftTargets(*pair) for pair in zip(*parts, strict=True)]
        return [
            (lesson, own) if self._is_sound(question, hypothesis, own) else None
            for question, hypothesis, lesson, own in zip(questions, found, lessons, targets, strict=True)
        ]

    def try_sampled_window(self, questions: Sequence[LabelRequest]) -> None:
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

    def answers(self, questions: Sequence[LabelRequest]) -> Iterator[tuple[int, Taught | None]]:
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
    speech: UnlabelledSpeech, clips: Sequence[Span], max_samples: int, problems: dict[str, str]
) -> Iterator[LoadedClip]:
    for clip in clips:
        try:
            yield LoadedClip(
                clip, load_audio(speech.sound(clip))[:max_samples], speech.slots(clip.row)["source_lang"]
            )
        except InputError as error:
            problems[speech.where(clip)] = str(error)


def _label(
    folder: Path,
    model: Model,
    speech: UnlabelledSpeech,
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


def pseudo_label(
    store: LabelStore,
    speech: UnlabelledSpeech,
    clips: Sequence[Span],
    plan: Plan,
    *,
    seed: int,
    is_exact: bool = False,
    may_fail: bool = False,
) -> PseudoLabels:
    """`is_exact` keeps to the model's own window. With `may_fail`, there may be no lessons."""

    def label(folder: Path) -> None:
        _label(folder, store.model, speech, clips, plan, seed, is_exact=is_exact, may_fail=may_fail)

    def details() -> list[object]:
        return [speech.prompts(), speech.audio_digest(), clips, is_exact]

    return PseudoLabels(store.folder([speech.digest(), _PLAN_KEYS[plan], seed], details, label))
