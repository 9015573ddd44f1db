"""The starting model as a teacher: it decodes each example, and gives a soft target for each token."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_like.audio.vad import is_silent
from nemo_like.data.dataset import collate
from nemo_like.data.loading import load_audio
from nemo_like.decoding.filters import suppress, timestamp_rules
from nemo_like.decoding.search import Hypothesis, search
from nemo_like.devices import has_fast_bf16
from nemo_like.errors import InputError
from nemo_like.inference.batch_size import default_batch_size, fitting_batch_size
from nemo_like.inference.encode import decoding
from nemo_like.inference.hypothesis import num_copied_words, outruns_audio
from nemo_like.inference.language import likeliest_languages
from nemo_like.inference.prepare import choose_precision, prepare
from nemo_like.logging import Progress, counted, notice, warn
from nemo_like.model import Model
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.loss import SoftTargets, soft_targets_of, summed_divergence
from nemo_like.nn.sparse_window import SAMPLED, cheapest_like
from nemo_like.parallel import chunked
from nemo_like.text.prompt import TIMED_SLOT, PromptFormat, Slots
from nemo_like.training.distill.examples import (
    LabelRequest,
    LoadedClip,
    Plan,
    crop_requests,
    replay_requests,
    whole_clip_requests,
)
from nemo_like.training.distill.labels import (
    Example,
    LabelledExample,
    LabelStore,
    PseudoLabels,
    Writer,
    collate_tokens,
    write_labels,
)
from nemo_like.training.distill.shared_work import SharedWork
from nemo_like.training.distill.speech import Span, UnlabelledSpeech
from nemo_like.training.placement import within_memory

# What each plan is called in the keys of stored labels.
_PLAN_KEYS: dict[Plan, str] = {
    whole_clip_requests: "whole_clips",
    replay_requests: "replay",
    crop_requests: "crops",
}
_CLIPS_IN_MEMORY = 288
# A batch's longest clip is at most this many times its shortest, and it holds up to this many usual batches.
_MAX_SPREAD, _MAX_BATCHES = 1.6, 4
# A prompt's previous text is that of this many examples.
_NUM_CONTEXT_EXAMPLES = 4
_LOOPED_WORDS = 10
# The mean log-probability below which Whisper's own runtimes distrust a text.
_MIN_LOG_PROB = -1.0
# The sampled window is used if it moves the predictions for a few clips by less than this many nats a token.
_MAX_SAMPLING_ERROR, _NUM_CLIPS_COMPARED = 0.05, 4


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
    """The labels of the examples that `plan` makes of `clips`: from the store, or else from its model.

    `is_exact` takes no short cut in the window or the precision. Without `may_fail`, it is an error if no
    clip can be labelled.
    """

    def label(model: Model, work: SharedWork) -> Writer:
        teacher = _Teacher(model, speech, work, is_exact=is_exact)
        labelled = teacher.label(clips, plan, seed)
        if not any(example.spans for example, _ in labelled):
            if not may_fail:
                causes = (f"{where}: {reason}" for where, reason in teacher.problems.items())
                cause = next(causes, "it looped or wrote nothing")
                raise InputError(
                    f"The starting model could label no clip of {speech.setting} "
                    f"({cause}). Give speech in a language that it knows."
                )
            labelled = []
        notice(
            f"{speech.setting}: the starting model labelled {counted(len(labelled), 'example')}. "
            f"{teacher.num_dropped:,} more were silent, empty, doubtful or looped, and are left out."
        )
        return lambda folder: write_labels(folder, labelled, teacher.problems, teacher.num_dropped)

    def details() -> list[object]:
        return [speech.prompts(), speech.audio_digest(), clips, is_exact]

    return PseudoLabels(store.folder([speech.digest(), _PLAN_KEYS[plan], seed], details, label))


class _Teacher:
    """Labels some speech. `problems` has the clips that it could not read, and the reasons."""

    def __init__(self, model: Model, speech: UnlabelledSpeech, work: SharedWork, *, is_exact: bool) -> None:
        # Not int8, whose errors a student would learn. A run that has bf16 trains in it too.
        precision = choose_precision(model, "auto")
        if precision == "int8" or (is_exact and model.device.type == "cpu"):
            precision = "bf16" if has_fast_bf16(model.device) and not is_exact else "fp32"
        self._model, self._speech, self._window = prepare(model, precision), speech, model.window
        self._may_sample = not is_exact and cheapest_like(model.network.encoder, model.window) == SAMPLED
        self._work = work
        self.problems: dict[str, str] = {}
        self.num_dropped = 0

    def label(self, clips: Sequence[Span], plan: Plan, seed: int) -> list[LabelledExample]:
        labelled, generator = [], np.random.default_rng(seed)
        stage = f"Labelling {self._speech.setting}"
        with decoding(self._model, "auto"), Progress(stage, len(clips)) as progress:
            for some in chunked(clips, _CLIPS_IN_MEMORY):
                planned = list(plan(list(self._load(some)), self._model, generator))
                # Whatever a model writes for a silent clip is made up.
                requests = [one for one in planned if not one.example.spans or not is_silent(one.audio)]
                if self._may_sample and requests:
                    self._try_sampled_window(requests[:_NUM_CLIPS_COMPARED])
                labels, num_shown = {}, 0
                for index, label in self._label_requests(requests):
                    labels[index] = label
                    progress.advance((num_done := len(some) * len(labels) // len(requests)) - num_shown)
                    num_shown = num_done
                kept = [label for _, label in sorted(labels.items()) if label is not None]
                labelled += kept
                self.num_dropped += len(planned) - len(kept)
        return labelled

    def _load(self, clips: Sequence[Span]) -> Iterator[LoadedClip]:
        for clip in clips:
            try:
                audio = load_audio(self._speech.sound(clip))[: self._model.network.encoder.max_samples]
                yield LoadedClip(clip, audio, self._speech.slots(clip.row)["source_lang"])
            except InputError as error:
                self.problems[self._speech.where(clip)] = str(error)

    def _try_sampled_window(self, requests: Sequence[LabelRequest]) -> None:
        """It is several times as fast as the full window, but has been compared with it on few models."""

        def measure(_: str) -> tuple[float, int]:
            error, num_targets = 0.0, 0
            labels = within_memory(lambda some: self._label_batch(some, [()] * len(some)), requests)
            for request, label in zip(requests, labels, strict=True):
                if label is not None:
                    logits = self._logits([label.example], self._encode([request], SAMPLED)).cpu()
                    error += float(summed_divergence(logits, label.targets))
                    num_targets += len(logits)
            return error, num_targets

        self._may_sample = False
        [(_, (error, num_targets))] = self._work.map(measure, ["sampled window"])
        if error < _MAX_SAMPLING_ERROR * num_targets:
            self._window = SAMPLED
        elif num_targets:
            warn("the sampled window is far from this model's full one. Prefer model.window=full to it.")

    def _label_requests(
        self, requests: Sequence[LabelRequest]
    ) -> Iterator[tuple[int, LabelledExample | None]]:
        """Each request's index and label. Those with context come last, since it is the others' text."""
        texts: dict[int, Sequence[int]] = {}

        def context(index: int) -> list[int]:
            earlier = range(index - _NUM_CONTEXT_EXAMPLES, index)
            tokens = [token for other in earlier for token in texts.get(other, ())]
            return tokens[-(self._model.max_tokens // 2 - 1) :]

        def described(index: int) -> dict[str, Any]:
            """A rank that could not read a clip has other requests, and must not take these for its own."""
            request = requests[index]
            how = {name: value for name, value in vars(request).items() if name != "audio"}
            return how | {"index": index, "context": context(index) if request.has_context else []}

        def labels_of(batch: Sequence[dict[str, Any]]) -> list[Any]:
            labels = self._label_batch(
                [requests[one["index"]] for one in batch], [one["context"] for one in batch]
            )
            return [label and label.plain() for label in labels]

        def carry_out(batch: Sequence[dict[str, Any]]) -> list[Any]:
            parts = chunked(batch, self._fitting_size(batch[0]["example"].seconds) or len(batch))
            return [label for part in parts for label in within_memory(labels_of, part)]

        for has_context in (False, True):
            seconds = {
                i: one.example.seconds for i, one in enumerate(requests) if one.has_context == has_context
            }
            tasks = [[*map(described, batch)] for batch in self._batches(seconds)]
            for batch, stored in self._work.map(carry_out, tasks):
                for one, plain in zip(batch, stored, strict=True):
                    index, label = one["index"], plain and LabelledExample.of(*plain)
                    if label and label.example.spans and not has_context and one["translation"] is None:
                        texts[index] = label.example.tokens[label.example.prompt_length : -1]
                    yield index, label

    def _batches(self, seconds: dict[int, float]) -> Iterator[list[int]]:
        """Indices, grouped by length. A search's step costs little more for many short clips than for few."""
        batch = list[int]()
        for index in sorted(seconds, key=lambda index: -seconds[index]):
            if not batch:
                longest, most = seconds[index], self._batch_size(seconds[index])
            elif len(batch) >= most or longest > _MAX_SPREAD * seconds[index] + 1:
                yield batch
                batch, longest, most = [], seconds[index], self._batch_size(seconds[index])
            batch.append(index)
        if batch:
            yield batch

    def _batch_size(self, seconds: float) -> float:
        """It takes no account of the memory, so that every rank has the same tasks."""
        factor = 1 if self._window == "full" else min(self._model.max_seconds / (seconds + 3), _MAX_BATCHES)
        return default_batch_size(self._model) * max(factor, 1)

    def _fitting_size(self, seconds: float) -> int | None:
        """How many of a batch a card has room for."""
        if self._model.device.type != "cuda":
            return None
        # A sampled window has under 3 s of silence. Half the room is for the search's copy of the keys.
        window = "full" if self._window == "full" else "fit"
        return max(fitting_batch_size(self._model, seconds=seconds + 3, window=window) // 2, 1)

    def _label_batch(
        self, requests: Sequence[LabelRequest], contexts: Sequence[Sequence[int]]
    ) -> list[LabelledExample | None]:
        """Decodes the requests, then takes soft targets from one pass over the text. A bad one gets None."""
        model, cross = self._model, self._encode(requests, self._window)
        languages: list[str | None] = [None] * len(requests)
        if model.prompt.language_probe is not None:
            languages = [*likeliest_languages(model, cross)]
        prompted = list(map(self._with_prompt, requests, languages, contexts))
        hypotheses = self._search(requests, prompted, cross)
        examples = [
            dataclasses.replace(
                one, tokens=[*one.tokens, *found.tokens, model.tokenizer.eos_id][: model.max_tokens]
            )
            for one, found in zip(prompted, hypotheses, strict=True)
        ]
        counts = [example.num_targets for example in examples]
        ids, log_probs = (
            tensor.cpu().split(counts) for tensor in soft_targets_of(self._logits(examples, cross))
        )
        labels = map(LabelledExample, examples, map(SoftTargets, ids, log_probs))
        return [
            label if self._is_usable(request, found, label.targets) else None
            for request, found, label in zip(requests, hypotheses, labels, strict=True)
        ]

    def _encode(self, requests: Sequence[LabelRequest], window: str) -> CrossCache:
        audio, lengths = collate([request.audio for request in requests], 0.0, torch.float32)
        is_blank = torch.tensor([request.example.is_blank_padded for request in requests])
        audio, lengths, is_blank = (tensor.to(self._model.device) for tensor in (audio, lengths, is_blank))
        return self._model.network.encode(audio, lengths, window, is_blank_padded=is_blank)

    def _logits(self, examples: Sequence[Example], cross: CrossCache) -> Tensor:
        """(targets, vocabulary), for all the examples' targets in turn."""
        tokens, is_target = (tensor.to(self._model.device) for tensor in collate_tokens(examples))
        return self._model.network.target_logits(cross, tokens, is_target)

    def _with_prompt(self, request: LabelRequest, detected: str | None, context: Sequence[int]) -> Example:
        """The request's example, with the prompt as its tokens. `detected` is for a row with no language."""
        prompt, example = self._model.prompt, request.example
        given = self._speech.slots(example.spans[0].row) if example.spans else {}
        slots = prompt.resolve({**given, "source_lang": prompt.resolve(given)["source_lang"] or detected})
        if slots["target_lang"] == slots["source_lang"] and request.translation is not None:
            slots = _translation_slots(prompt, slots, request.translation)
        before = [self._model.tokenizer.token_id("<|startofprev|>"), *context] if context else []
        tokens = before + prompt.encode({**slots, **request.switches, TIMED_SLOT: request.is_timed})
        # What Whisper predicts in its prompt is how it detects a language, and silence.
        first_target = len(before) + 1 if prompt.predicts_prompt else len(tokens)
        return dataclasses.replace(
            example,
            language=slots["source_lang"],
            tokens=tokens,
            prompt_length=len(tokens),
            first_target=first_target,
        )

    def _search(
        self, requests: Sequence[LabelRequest], prompted: Sequence[Example], cross: CrossCache
    ) -> list[Hypothesis]:
        model, eos_id = self._model, self._model.tokenizer.eos_id
        biases = []
        if any(request.is_timed for request in requests):
            rules = timestamp_rules(model.prompt.time_token(0), eos_id)
            biases = [rules if request.is_timed else lambda *_: None for request in requests]
        return search(
            model.network.decoder,
            # A search uses its cache up.
            CrossCache([k.clone() for k in cross.keys], [v.clone() for v in cross.values], cross.mask),
            [example.tokens for example in prompted],
            eos_id=eos_id,
            pad_id=model.tokenizer.pad_id,
            max_new_tokens=[
                model.max_new_tokens(len(request.audio), example.prompt_length, 1)
                for request, example in zip(requests, prompted, strict=True)
            ],
            filters=[
                suppress(model.suppressed_tokens, model.device),
                suppress(model.suppressed_first_tokens, model.device, only_first=True),
            ],
            biases=biases,
            should_stop=lambda row, tokens: outruns_audio(model, tokens, prompted[row].seconds),
        )

    def _is_usable(self, request: LabelRequest, found: Hypothesis, targets: SoftTargets) -> bool:
        """A label must not loop. One of speech must also have words, and a crop's must be confident."""
        if found.truncated or num_copied_words(self._model, found.tokens) >= _LOOPED_WORDS:
            return False
        if not request.example.spans:
            return True
        mean_log_prob = float(targets.log_probs[-len(found.tokens) - 1 :, 0].float().mean())
        has_words = any(map(str.isalnum, self._model.tokenizer.decode(found.tokens)))
        return has_words and (mean_log_prob > _MIN_LOG_PROB or not request.needs_confidence)


def _translation_slots(prompt: PromptFormat, slots: Slots, draw: float) -> Slots:
    """Into English, or from English into the language that `draw` picks, if the model can do that."""
    others = [code for code in prompt.trained_languages if code != "en"]
    target = others[int(draw * len(others))] if others and slots["source_lang"] == "en" else "en"
    try:
        return prompt.resolve({**slots, "target_lang": target, "task": None})
    except InputError:
        return slots
