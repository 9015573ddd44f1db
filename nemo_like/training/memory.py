"""Tries the largest batches first, since under DDP a step that runs out of memory cannot be retried."""

import math
from collections.abc import Iterator

import torch
from lightning import Trainer

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.packing import MAX_PAUSE
from nemo_like.devices import is_out_of_memory
from nemo_like.errors import InputError
from nemo_like.training import ranks
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.module import SpeechModule
from nemo_like.training.parallelize import set_activation_checkpointing

# For the allocator's fragments, and DDP's buckets.
_SPARE_SHARE = 0.1
# `auto` leaves an epoch these many steps, since a larger batch would only mean fewer updates.
_MIN_STEPS_PER_EPOCH = 50
_MAX_AUTO_SECONDS = 2_400
_LAST_RESORTS = (
    "Train only adapters with recipe=lora, set a lower data.max_duration, share the model among cards with "
    "trainer=fsdp, or take a smaller one."
)


class MemoryProbe:
    def __init__(self, trainer: Trainer, module: SpeechModule, data: SpeechDataModule) -> None:
        self._trainer, self._module, self._data = trainer, module, data
        self._durations, self._num_tokens = data.batching.durations, data.batching.num_tokens
        self._longest = float(data.batching.padded_seconds(self._durations, module.window).max())

    def _shapes(self, batch_duration: float) -> Iterator[tuple[int, int, int]]:
        """The rows, samples and tokens of each bucket's largest batch, after augmentation and joining."""
        model, data = self._module.model, self._data
        stretch = SAMPLE_RATE / (1 - (data.augmentation.settings.speed_change or 0))
        max_samples = model.network.encoder.max_samples
        for bucket in data.batching.stream(self._module.window, batch_duration).buckets:
            is_full = bool(bucket.draws) or data.batching.is_sequential
            num_rows = bucket.batch_size if is_full else min(bucket.batch_size, len(bucket.rows))
            num_samples = min(math.ceil(self._durations[bucket.rows].max() * stretch), max_samples)
            num_tokens = math.ceil(self._num_tokens[bucket.rows].max() * (1 + 2 * data.token_splitting))
            yield num_rows, num_samples, min(num_tokens, model.max_tokens)
            # Attention grows faster than the length, so the longest joined rows need the most.
            size = min(num_rows, (max_samples + MAX_PAUSE) // (num_samples + MAX_PAUSE))
            if data.join_share and size > 1:
                num_joined = size * (num_samples + MAX_PAUSE) - MAX_PAUSE
                yield math.ceil(num_rows / size), num_joined, min(size * num_tokens, model.max_tokens)

    def _try(self, batch_duration: float) -> None:
        module = self._module
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        # AdamW makes its two moments only at the first step.
        moments = [torch.empty_like(parameter) for parameter in trained * 2]
        shapes = list(self._shapes(batch_duration))
        replay, encoder = self._data.replay, module.model.network.encoder
        beside = [] if replay is None else list(replay.shapes(encoder, module.window, batch_duration))
        # The first again, now that gradients take room too.
        for index in [*range(max(len(shapes), len(beside))), 0]:
            with self._trainer.precision_plugin.forward_context():
                losses = [module.made_up_loss(*some[index % len(some)]) for some in (shapes, beside) if some]
            torch.stack(losses).sum().backward()
        del moments

    def fits(self, batch_duration: float) -> bool:
        """On every rank."""
        fits = True
        try:
            self._try(batch_duration)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            fits = False
        self._module.zero_grad(set_to_none=True)
        torch.cuda.empty_cache()
        return bool(ranks.reduce(self._trainer, [fits], "min")[0])

    def _divisor_that_fits(self, batch_duration: float) -> int | None:
        divisor = 1
        while not self.fits(batch_duration / divisor):
            if batch_duration / divisor <= self._longest / 2:  # Long clips are alone in their batches by now.
                return None
            divisor *= 2
        return divisor

    def require_fit(self, batch_duration: float, *, is_resumed: bool = False) -> None:
        """Or else says which overrides were tried and fit."""
        if self._module.device_mesh is not None:
            # FSDP cannot carry on after an error, and other ranks would wait for this one's shards.
            self._try(batch_duration)
            self._module.zero_grad(set_to_none=True)
            return
        if (divisor := self._divisor_that_fits(batch_duration)) == 1:
            return
        module, accumulation = self._module, self._trainer.accumulate_grad_batches

        def smaller(by: int) -> str:
            seconds, batches = batch_duration / by, accumulation * by
            return f"data.batch_duration={seconds:g} trainer.accumulate_grad_batches={batches}"

        remedies = [smaller(divisor)] if divisor else []
        if not module.activation_checkpointing:
            set_activation_checkpointing(module.network, True)
            if divisor := self._divisor_that_fits(batch_duration):
                remedies.append(
                    "model.activation_checkpointing=true" + f" {smaller(divisor)}" * (divisor > 1)
                )
        advice = f"This fits: {'. So does this: '.join(remedies)}."
        if remedies and module.lora is None and not is_resumed:
            advice += " recipe=lora also needs less."
        if not remedies:
            advice = f"Not even one clip fits. {_LAST_RESORTS}"
        elif is_resumed:
            advice += (
                " Another batch size is another run: give it a new out, and this one as model.pretrained."
            )
        raise InputError(
            f"A batch of {batch_duration:g} s does not fit in the memory of {module.device}. {advice}"
        )

    def largest_fit(self, usual: float, step_size: int) -> float:
        """For `data.batch_duration=auto`."""
        seconds = self._data.batching.padded_seconds(self._durations, self._module.window).sum()
        useful = (
            math.inf if self._data.batching.is_sequential else seconds / (_MIN_STEPS_PER_EPOCH * step_size)
        )
        too_large = float(max(usual, min(useful, _MAX_AUTO_SECONDS))) / (1 - _SPARE_SHARE)
        if (divisor := self._divisor_that_fits(too_large)) is None:
            self.require_fit(self._longest / 2)
        fitting = too_large / (divisor or 1)
        for share in (1 / 2, 1 / 4, 1 / 8) if divisor != 1 else ():
            step = too_large / (divisor or 1) * share
            fitting += step * self.fits(fitting + step)
        return float(max(1, round(fitting * (1 - _SPARE_SHARE))))
