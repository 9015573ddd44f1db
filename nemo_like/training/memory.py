"""Keeps a run within its memory.

On a GPU the largest batches are tried first, since under DDP a step that runs out of memory cannot be
retried. On a processor the heap is kept from creeping up.
"""

import ctypes
import math
import platform
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from lightning import Callback, LightningModule, Trainer

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.packing import MAX_PAUSE
from nemo_like.data.sampler import GlobalBatchSize, padded_seconds
from nemo_like.devices import is_out_of_memory
from nemo_like.errors import InputError
from nemo_like.logging import notice
from nemo_like.training import ranks
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.module import SpeechModule
from nemo_like.training.parallelize import set_activation_checkpointing

# For the allocator's fragments, and DDP's buckets.
_SPARE_SHARE = 0.1
# `auto` leaves an epoch these many steps, since a larger batch would only mean fewer updates.
_MIN_STEPS_PER_EPOCH = 50
_MAX_AUTO_SECONDS = 2_400
# The heap is trimmed when it has grown by this factor from its size a few steps after the last trim.
_GROWTH = 1.15
_STEPS_TO_SETTLE = 3
_LAST_RESORTS = (
    "Train only adapters with recipe=lora, set a lower data.max_duration, share the model among cards with "
    "trainer=fsdp, or take a smaller one."
)


def has_own_memory(device: torch.device) -> bool:
    """Whether running out of memory raises an error. On a host it swaps, or the process is killed."""
    return device.type == "cuda"


class MemoryCheck(Callback):
    """Stops a run whose largest batches do not fit before its first step, and names settings that do fit."""

    def __init__(self, module: SpeechModule, data: SpeechDataModule, *, is_resumed: bool) -> None:
        self._module, self._data, self._is_resumed = module, data, is_resumed

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        settings = self._data.settings
        if settings.batch_duration == "auto" and not self._is_resumed:
            return  # `largest_batch_size` has tried it.
        is_wanted = settings.probe_memory
        if has_own_memory(trainer.strategy.root_device) if is_wanted is None else is_wanted:
            size = self._data.sampler.size
            _MemoryProbe(self._module, self._data, size).require_fit(size.batch_duration, self._is_resumed)


def largest_batch_size(
    module: SpeechModule, data: SpeechDataModule, default: GlobalBatchSize
) -> GlobalBatchSize:
    """For `data.batch_duration=auto`. Every rank must call it, with `module` on its Trainer's device."""
    if not has_own_memory(module.trainer.strategy.root_device):
        notice("data.batch_duration=auto measures only a GPU, so the default is used.")
        return default
    return default._replace(batch_duration=_MemoryProbe(module, data, default).largest_duration())


class _MemoryProbe:
    """Runs made-up batches forward and backward, with `size` at other durations. It leaves no trace."""

    def __init__(self, module: SpeechModule, data: SpeechDataModule, size: GlobalBatchSize) -> None:
        self._trainer, self._module, self._data, self._size = module.trainer, module, data, size
        self._durations, self._num_tokens = (
            data.train_durations,
            data.train_corpus.num_tokens[data.train_rows],
        )
        padded = padded_seconds(self._durations, module.model.network.encoder, module.window)
        self._longest, self._total_seconds = float(padded.max()), float(padded.sum())

    def require_fit(self, batch_duration: float, is_resumed: bool) -> None:
        module = self._module
        if module.device_mesh is not None:
            # FSDP cannot carry on after an error, and other ranks would wait for this one's shards.
            self._try(batch_duration)
            module.zero_grad(set_to_none=True)
            return
        if (divisor := self._divisor_that_fits(batch_duration)) == 1:
            return

        def smaller(by: int) -> str:
            seconds, batches = batch_duration / by, self._trainer.accumulate_grad_batches * by
            return f"data.batch_duration={seconds:g} trainer.accumulate_grad_batches={batches}"

        remedies = [smaller(divisor)] if divisor else []
        if not module.activation_checkpointing:
            set_activation_checkpointing(module.network, True)
            if divisor := self._divisor_that_fits(batch_duration):
                remedies.append(
                    "model.activation_checkpointing=true" + f" {smaller(divisor)}" * (divisor > 1)
                )
        advice = f"This fits: {'. So does this: '.join(remedies)}."
        if not remedies:
            advice = f"Not even one clip fits. {_LAST_RESORTS}"
        elif is_resumed:
            advice += (
                " Another batch size is another run: give it a new out, and this one as model.pretrained."
            )
        elif module.lora is None:
            advice += " recipe=lora also needs less."
        raise InputError(
            f"A batch of {batch_duration:g} s does not fit in the memory of {module.device}. {advice}"
        )

    def largest_duration(self) -> float:
        """Halves a batch that is as large as is useful until it fits, and then bisects three times."""
        useful = self._total_seconds / (_MIN_STEPS_PER_EPOCH * self._size.num_batches)
        useful = _MAX_AUTO_SECONDS if self._data.is_sequential else min(useful, _MAX_AUTO_SECONDS)
        largest = max(self._size.batch_duration, useful) / (1 - _SPARE_SHARE)
        if (divisor := self._divisor_that_fits(largest)) is None:
            self.require_fit(self._longest / 2, is_resumed=False)
        fitting = first_fit = largest / (divisor or 1)
        for step in (first_fit / 2, first_fit / 4, first_fit / 8) if divisor != 1 else ():
            fitting += step * self._fits(fitting + step)
        return float(max(1, round(fitting * (1 - _SPARE_SHARE))))

    def _divisor_that_fits(self, batch_duration: float) -> int | None:
        divisor = 1
        while not self._fits(batch_duration / divisor):
            if batch_duration / divisor <= self._longest / 2:  # Long clips are alone in their batches by now.
                return None
            divisor *= 2
        return divisor

    def _fits(self, batch_duration: float) -> bool:
        """Whether it does on every rank."""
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

    def _shapes(self, batch_duration: float) -> Iterator[tuple[int, int, int]]:
        """The rows, samples and tokens of each bucket's largest batch, after augmentation and joining."""
        model, data, settings = self._module.model, self._data, self._data.settings
        stretch = SAMPLE_RATE / (1 - (settings.speed_change or 0))
        max_samples = model.network.encoder.max_samples
        sampler = data.make_sampler(self._module.window, self._size._replace(batch_duration=batch_duration))
        for bucket in sampler.batches.buckets:
            is_full = bool(bucket.draws) or data.is_sequential
            num_rows = bucket.batch_size if is_full else min(bucket.batch_size, len(bucket.rows))
            num_samples = min(math.ceil(self._durations[bucket.rows].max() * stretch), max_samples)
            num_tokens = math.ceil(self._num_tokens[bucket.rows].max() * (1 + 2 * settings.token_splitting))
            yield num_rows, num_samples, min(num_tokens, model.max_tokens)
            # Attention grows faster than the length, so the longest joined rows need the most.
            size = min(num_rows, (max_samples + MAX_PAUSE) // (num_samples + MAX_PAUSE))
            if settings.join_share and size > 1:
                num_joined = size * (num_samples + MAX_PAUSE) - MAX_PAUSE
                yield math.ceil(num_rows / size), num_joined, min(size * num_tokens, model.max_tokens)


class MemoryRelease(Callback):
    """Frees what only training needs, before Lightning moves it all to the host, which may have no room."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, SpeechModule)
        pl_module.zero_grad(set_to_none=True)
        for optimizer in trainer.optimizers:
            optimizer.state.clear()
        if pl_module.lora is not None:
            pl_module.lora.place_frozen(torch.device("cpu"), torch.float32)


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _trim() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class HeapTrimmer(Callback):
    """Hands the heap's holes back to the kernel, once memory has grown.

    The command has glibc keep freed memory. An aligned tensor does not fit the hole that one of its own size
    left, so a step can leave behind one the size of the vocabulary's table. A trim makes the next step fault
    its pages in again, so it is not done for every step.
    """

    def __init__(self) -> None:
        self._limit, self._num_steps = math.inf, 0

    def on_train_batch_end(self, *_: Any) -> None:
        self._num_steps += 1
        if self._num_steps == _STEPS_TO_SETTLE:
            self._limit = _GROWTH * _resident_bytes()
        elif _resident_bytes() > self._limit:
            _trim()
            self._limit, self._num_steps = math.inf, 0
