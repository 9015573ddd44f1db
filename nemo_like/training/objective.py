"""What a batch costs: its own text or a teacher's, and any replay beside it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.batch import PromptedAudioToTextMiniBatch
from nemo_like.data.screening import why_too_long
from nemo_like.errors import InputError, require_choice
from nemo_like.inference.listening import decoding
from nemo_like.model import Model
from nemo_like.nn.distillation import SoftTargets
from nemo_like.nn.layers import length_mask
from nemo_like.nn.sampled_window import SAMPLED, can_sample, windows_of
from nemo_like.nn.spec_augment import SpecAugment
from nemo_like.training.teaching.batches import LessonBatch
from nemo_like.training.validation import choosing_precision

# Of the clips in a sampled window: those padded as faster-whisper pads them.
_BLANK_PADDED_SHARE = 0.3

# A loss summed over its targets, and their number.
Summed = tuple[Tensor, Tensor]


def require_share(setting: str, value: float) -> None:
    if not 0 <= value < 1:
        raise InputError(f"{setting} cannot be {value}. Give a share from 0 to below 1.")


def _spec_augment(settings: Mapping[str, float]) -> SpecAugment:
    values: dict[str, Any] = dict(settings)
    for name, value in settings.items():
        require_choice("A key of spec_augment", name, vars(SpecAugment()))
        is_count = name.endswith("masks")
        if not (0 <= value <= 100 and value == int(value) if is_count else 0 <= value <= 1):
            allowed = "a whole number from 0 to 100" if is_count else "a share from 0 to 1"
            raise InputError(f"model.spec_augment.{name} cannot be {value}. Give {allowed}.")
        values[name] = int(value) if is_count else value
    return SpecAugment(**values)


def _training_window(model: Model, window: str, decode_window: str) -> str:
    encoder = model.network.encoder
    require_choice("model.window", window, (*windows_of(encoder), "own"))
    if window != "own":
        return window
    return "fit" if "fit" in (model.window, decode_window) else SAMPLED if can_sample(encoder) else "full"


def why_rows_are_too_long(model: Model, batch: PromptedAudioToTextMiniBatch) -> list[str | None]:
    if batch.chunk_cut_index is not None:
        raise InputError("A chunk has no transcript of its own to train on. Set enable_chunking=False.")
    lengths = zip(batch.audio_lens.tolist(), batch.prompted_transcript_lens.tolist(), strict=True)
    return [why_too_long(model, samples / SAMPLE_RATE, tokens) for samples, tokens in lengths]


def _lesson_loss(network: nn.Module, batch: LessonBatch, window: str, augment: SpecAugment | None) -> Summed:
    audio, audio_lens, tokens, is_target, is_blank, *targets = batch
    loss = network(
        audio, audio_lens, tokens, is_target, window, augment, 0.0, is_blank, SoftTargets(*targets)
    )
    return loss, is_target[:, 1:].sum()


class Objective:
    """The arguments are the `model.*` settings of the same names."""

    def __init__(
        self,
        model: Model,
        window: str,
        decode_window: str,
        spec_augment: Mapping[str, float],
        token_dropout: float,
        loss_on_prompt: bool,
        label_smoothing: float,
    ) -> None:
        require_share("model.token_dropout", token_dropout)
        require_share("model.label_smoothing", label_smoothing)
        self._label_smoothing = label_smoothing
        self.window, self.augment = (
            _training_window(model, window, decode_window),
            _spec_augment(spec_augment),
        )
        self._model, self._token_dropout, self._loss_on_prompt = model, token_dropout, loss_on_prompt

    def is_target(self, batch: PromptedAudioToTextMiniBatch) -> Tensor:
        """Which tokens of `prompted_transcript` (rows, time) are trained on."""
        tokens = batch.prompted_transcript
        is_target = length_mask(batch.prompted_transcript_lens, tokens.shape[1])
        if self._loss_on_prompt:
            return is_target
        is_taught = torch.isin(tokens, tokens.new_tensor(self._model.prompt.taught_tokens))
        return is_target & (~length_mask(batch.prompt_lens, tokens.shape[1]) | is_taught)

    def _blank_padded(self, audio: Tensor) -> Tensor | None:
        is_sampled = self.window == SAMPLED
        return torch.rand(len(audio), device=audio.device) < _BLANK_PADDED_SHARE if is_sampled else None

    def logits(self, network: nn.Module, batch: PromptedAudioToTextMiniBatch) -> Tensor:
        inputs = (batch.audio, batch.audio_lens, batch.prompted_transcript, None)
        if not network.training:
            return network(*inputs, self._model.window)
        return network(*inputs, self.window, self.augment, is_blank_padded=self._blank_padded(batch.audio))

    def text_loss(
        self,
        network: nn.Module,
        batch: PromptedAudioToTextMiniBatch,
        rows: list[int],
        window: str | None = None,
    ) -> Summed:
        """With a `window` to validate in, nothing is augmented."""
        audio_lens, token_lens = batch.audio_lens[rows], batch.prompted_transcript_lens[rows]
        audio, width = batch.audio[rows, : int(audio_lens.max())], int(token_lens.max())
        tokens, is_target = batch.prompted_transcript[rows, :width], self.is_target(batch)[rows, :width]
        if window is not None:
            return network(audio, audio_lens, tokens, is_target, window), is_target[:, 1:].sum()
        varied = (self.window, self.augment, self._token_dropout, self._blank_padded(audio))
        loss = network(audio, audio_lens, tokens, is_target, *varied, smoothing=self._label_smoothing)
        return loss, is_target[:, 1:].sum()

    def validation_loss(
        self, model: Model, batch: PromptedAudioToTextMiniBatch, window: str
    ) -> tuple[float, int]:
        """Of a model that decodes with `window`, on the rows that are short enough to have one."""
        if not (
            rows := [row for row, reason in enumerate(why_rows_are_too_long(model, batch)) if reason is None]
        ):
            return 0.0, 0
        window = SAMPLED if (window, self.window) == ("full", SAMPLED) else window
        with decoding(model, choosing_precision(model)):
            loss, num_targets = self.text_loss(model.network, batch, rows, window)
        return float(loss), int(num_targets)

    def training_loss(self, network: nn.Module, batch: PromptedAudioToTextMiniBatch) -> Tensor:
        """The mean over the batch's own targets."""
        if (distilled := getattr(batch, "distilled", None)) is not None:
            loss, num_targets = _lesson_loss(network, distilled, self.window, self.augment)
        else:
            loss, num_targets = self.text_loss(network, batch, list(range(len(batch.audio))))
        return loss / num_targets

    def with_replay(self, network: nn.Module, batch: PromptedAudioToTextMiniBatch, mean: Tensor) -> Summed:
        """The whole batch's loss, from the `mean` over its own targets."""
        distilled = getattr(batch, "distilled", None)
        num_targets = (self.is_target(batch) if distilled is None else distilled.is_target)[:, 1:].sum()
        if (replayed := getattr(batch, "replayed", None)) is None:
            return mean * num_targets, num_targets
        # Other runtimes decode with the full window, so it stays in use whichever the run trains on.
        is_sampled = (
            self.window == "fit" and can_sample(self._model.network.encoder) and (batch.seed or 0) % 2
        )
        loss, num_replayed = _lesson_loss(network, replayed, SAMPLED if is_sampled else self.window, None)
        return mean * num_targets + getattr(batch, "replay_weight", 1.0) * loss, num_targets + num_replayed
