"""Keeps a run within its memory.

On a GPU the largest batches and a validation are tried first, since under DDP a step that runs out of memory
cannot be retried. The end of a run needs less than a validation: it has the same weights, and no optimiser.
On a processor the heap is kept from creeping up.
"""

import ctypes
import math
import platform
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.packing import MAX_PAUSE
from nemo_like.data.sampler import GlobalBatchSize, padded_seconds
from nemo_like.devices import free_bytes, free_memory, is_out_of_memory
from nemo_like.errors import InputError
from nemo_like.inference.encode import cross_cache, decoding, encode
from nemo_like.inference.prepare import prepare
from nemo_like.logging import notice
from nemo_like.nn.cache import SelfCache
from nemo_like.training import ranks
from nemo_like.training.datamodule import SpeechDataModule
from nemo_like.training.distill.replay import BatchShape
from nemo_like.training.module import SpeechModule
from nemo_like.training.objective import choosing_precision
from nemo_like.training.placement import matrix_names

# What a run leaves free of a card when it chooses its own settings, for the allocator's fragments.
_RESERVED_SHARE = 0.05
# `auto` also stays this much below the largest batch that fits.
_SPARE_SHARE = 0.1
# `auto` leaves an epoch these many steps, since a larger batch would only mean fewer updates.
_MIN_STEPS_PER_EPOCH = 50
_MAX_AUTO_SECONDS = 2_400
# A window that loops is decoded again with this many beams.
_RETRY_BEAM = 4
# Another way to train is advised if its weights and state leave this share of the card to work in.
_WORKING_SHARE = 0.3
# The heap is trimmed when it has grown by this factor from its size a few steps after the last trim.
_GROWTH = 1.15
_STEPS_TO_SETTLE = 3

Found = TypeVar("Found")


def has_own_memory(device: torch.device) -> bool:
    """Whether running out of memory raises an error. On a host it swaps, or the process is killed."""
    return device.type == "cuda"


def _room(device: torch.device) -> int | None:
    """The bytes that this process has on a card, used or not."""
    return None if (free := free_bytes(device)) is None else free + torch.cuda.memory_allocated(device)


def require_room(module: SpeechModule, device: torch.device, num_ranks: int, precision: str) -> None:
    """Refuses weights that cannot be trained whatever the batch, before time is spent on labelling."""
    if (room := _room(device)) is None:
        return
    if module.lora is not None:
        what, needed = "The frozen weights", _frozen_bytes(module)
    else:
        what = "The weights, their gradients and the optimiser's state"
        needed = _trained_bytes(module, module.optimization.memory(device).state, num_ranks)
        needed /= 2 if "16-true" in precision else 1
    if needed > room:
        raise InputError(
            f"{what} take {needed / 1e9:.1f} GB, and {device} has {room / 1e9:.1f} GB for them. "
            + _what_would_fit(module, device, num_ranks)
        )


def _frozen_bytes(module: SpeechModule) -> float:
    """The weights beside adapters, whose matrices are in half precision."""
    network = module.model.network
    matrices = matrix_names(network)
    return sum(p.numel() * (2 if name in matrices else 4) for name, p in network.named_parameters())


def _trained_bytes(module: SpeechModule, state_bytes: float, num_ranks: int) -> float:
    gradient_bytes = 4 if num_ranks == 1 else 8  # DDP has its own copy.
    return 4 * module.model.num_parameters + module.num_trained_parameters * (gradient_bytes + state_bytes)


def _what_would_fit(module: SpeechModule, device: torch.device, num_ranks: int) -> str:
    """Advice for a run that no batch size helps."""
    room = (1 - _WORKING_SHARE) * (_room(device) or math.inf)
    lora_fits = module.lora is None and module.model.origin is not None and _frozen_bytes(module) < room
    is_heavy = module.lora is None and module.optimization.memory(device).state > 3
    if is_heavy and _trained_bytes(module, 2, num_ranks) < room < math.inf:
        return f"It would fit with optim=adamw8bit{', or with recipe=lora' * lora_fits}."
    if lora_fits:
        return "Only adapters would fit: add recipe=lora."
    return (
        "Set a lower data.max_duration, share the model among cards with trainer=fsdp, or take a smaller one."
    )


class MemoryFit(Callback):
    """Sees that a run fits its device before the first step. Every rank comes to the same settings.

    A `data.batch_duration` in seconds is kept, and refused if it does not fit. Any other is divided, with as
    many times the accumulation. If that is not enough and `may_checkpoint`, checkpointing is turned on.
    """

    def __init__(
        self, module: SpeechModule, data: SpeechDataModule, *, is_resumed: bool, may_checkpoint: bool
    ) -> None:
        self._module, self._data, self._is_resumed = module, data, is_resumed
        self._duration = data.settings.batch_duration
        self._may_checkpoint = may_checkpoint and self._duration in (None, "auto")
        self._is_chosen = False
        # The number of batches that each of the default size was divided into.
        self.split = 1

    @property
    def _device(self) -> torch.device:
        return self._module.trainer.strategy.root_device

    @property
    def _probes(self) -> bool:
        is_wanted = None if self._duration == "auto" else self._data.settings.probe_memory
        return has_own_memory(self._device) if is_wanted is None else is_wanted

    def choose_size(self, default: GlobalBatchSize) -> GlobalBatchSize:
        """For a new run. Every rank must call it, with the module on its Trainer's device."""
        module = self._module
        if self._duration == "auto":
            if not has_own_memory(self._device):
                notice("data.batch_duration=auto measures only a GPU, so the default is used.")
                return default
            probe = _MemoryProbe(module, self._data, default, _RESERVED_SHARE)
            duration, changes = self._search(probe.largest_duration)
            if changes:
                notice(f"One clip needs more memory than {self._device} has, so the run takes {changes[0]}.")
            return default._replace(batch_duration=duration)
        # FSDP cannot carry on after an error, since other ranks would wait for this one's shards.
        if self._duration is not None or not self._probes or module.device_mesh is not None:
            return default
        probe = _MemoryProbe(module, self._data, default, _RESERVED_SHARE)
        self.split, changes = self._search(partial(self._find_split, probe, default.batch_duration))
        size = _divided(default, self.split)
        module.trainer.accumulate_grad_batches = size.accumulation
        if changes := [_as_settings(size)] * (self.split > 1) + changes:
            notice(
                f"The default batch of {default.batch_duration:g} s does not fit in the memory of "
                f"{self._device}, so the run takes {' '.join(changes)}."
            )
        return size

    def _find_split(self, probe: "_MemoryProbe", batch_duration: float) -> int | None:
        """None also if checkpointing is still to be tried, and would keep the replay in proportion."""
        split, replay = probe.divisor_that_fits(batch_duration), self._data.replay
        if split is None or split == 1 or replay is None or not self._can_checkpoint:
            return split
        # However small a batch is, it has a whole example beside it.
        example_seconds = np.mean([example.seconds for example in replay.labels])
        return split if batch_duration / split * replay.ratio >= example_seconds else None

    @property
    def _can_checkpoint(self) -> bool:
        return self._may_checkpoint and not self._module.activation_checkpointing

    def _search(self, find: Callable[[], Found | None]) -> tuple[Found, list[str]]:
        """What `find` gives, and the setting for checkpointing if it took that."""
        found, changes = find(), []
        if found is None and self._turn_on_checkpointing():
            found, changes = find(), ["model.activation_checkpointing=true"]
        if found is None and not self._module.activation_checkpointing:
            raise InputError(
                f"Not even one clip fits in the memory of {self._device}. "
                "Leave out model.activation_checkpointing=false."
            )
        if found is None:
            raise self._nothing_fits("Not even one clip fits")
        self._is_chosen = True
        return found, changes

    def _turn_on_checkpointing(self) -> bool:
        if is_possible := self._can_checkpoint:
            self._module.set_activation_checkpointing(True)
        return is_possible

    def _nothing_fits(self, what: str) -> InputError:
        advice = _what_would_fit(self._module, self._device, self._module.trainer.world_size)
        return InputError(f"{what} in the memory of {self._device}. {advice}")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._probes:
            return
        size = self._data.sampler.size
        probe = _MemoryProbe(self._module, self._data, size)
        if self._module.device_mesh is not None:
            probe.train(size.batch_duration)
            self._module.zero_grad(set_to_none=True)
        elif not self._is_chosen and not self._fits_as_resumed(size):
            self._require_fit(probe, size)
        if not probe.fits(probe.validate):
            raise self._nothing_fits("Validation does not fit beside the optimiser")

    def _fits_as_resumed(self, size: GlobalBatchSize) -> bool:
        """A run that goes on keeps its batches, so only checkpointing can suit it to this card."""
        if not self._can_checkpoint:
            return False
        probe = _MemoryProbe(self._module, self._data, size, _RESERVED_SHARE)
        if not (fits := probe.fits(partial(probe.train, size.batch_duration))):
            self._turn_on_checkpointing()
            notice(
                f"A batch of {size.batch_duration:g} s does not fit in the memory of {self._device}, "
                "so the run takes model.activation_checkpointing=true."
            )
        return fits

    def _require_fit(self, probe: "_MemoryProbe", size: GlobalBatchSize) -> None:
        """Raises InputError, with settings that do fit, if this size does not."""
        if (divisor := probe.divisor_that_fits(size.batch_duration)) == 1:
            return
        size = size._replace(accumulation=self._module.trainer.accumulate_grad_batches)
        remedies = [_as_settings(_divided(size, divisor))] if divisor else []
        if not self._module.activation_checkpointing:
            self._module.set_activation_checkpointing(True)
            if divisor := probe.divisor_that_fits(size.batch_duration):
                smaller = f" {_as_settings(_divided(size, divisor))}" * (divisor > 1)
                remedies.append(f"model.activation_checkpointing=true{smaller}")
        if not remedies:
            raise self._nothing_fits("Not even one clip fits")
        advice = f"This fits: {'. So does this: '.join(remedies)}."
        if self._is_resumed:
            advice += (
                " Another batch size is another run: give it a new out, and this one as model.pretrained."
            )
        elif self._module.lora is None:
            advice += " recipe=lora also needs less."
        raise InputError(
            f"A batch of {size.batch_duration:g} s does not fit in the memory of {self._device}. {advice}"
        )


def _divided(size: GlobalBatchSize, by: int) -> GlobalBatchSize:
    return size._replace(accumulation=size.accumulation * by, batch_duration=size.batch_duration / by)


def _as_settings(size: GlobalBatchSize) -> str:
    return f"data.batch_duration={size.batch_duration:g} trainer.accumulate_grad_batches={size.accumulation}"


class _MemoryProbe:
    """Trains and validates on made-up batches, with `size` at other durations. It leaves no trace.

    It keeps `reserved_share` of a card free meanwhile.
    """

    def __init__(
        self, module: SpeechModule, data: SpeechDataModule, size: GlobalBatchSize, reserved_share: float = 0.0
    ) -> None:
        self._trainer, self._module, self._data, self._size = module.trainer, module, data, size
        self._device = self._trainer.strategy.root_device
        self._reserved_bytes = reserved_share * (_room(self._device) or 0)
        self._optimizer = module.optimization.memory(self._device)
        if (store := data.distillation.store).is_teacher_retained:
            store.teacher()  # With adapters it is made on first use, and in fp32 that takes a copy.
        self._durations = data.train_durations
        self._num_tokens = data.train_corpus.num_tokens[data.train_rows]
        padded = padded_seconds(self._durations, module.model.network.encoder, module.window)
        self._longest, self._total_seconds = float(padded.max()), float(padded.sum())

    def largest_duration(self) -> float | None:
        """Halves a batch that is as large as is useful until it fits, and then bisects three times."""
        useful = self._total_seconds / (_MIN_STEPS_PER_EPOCH * self._size.num_batches)
        useful = _MAX_AUTO_SECONDS if self._data.is_sequential else min(useful, _MAX_AUTO_SECONDS)
        largest = max(self._size.batch_duration, useful) / (1 - _SPARE_SHARE)
        if (divisor := self.divisor_that_fits(largest)) is None:
            return None
        fitting = first_fit = largest / divisor
        for step in (first_fit / 2, first_fit / 4, first_fit / 8) if divisor != 1 else ():
            fitting += step * self.fits(partial(self.train, fitting + step))
        return float(max(1, round(fitting * (1 - _SPARE_SHARE))))

    def divisor_that_fits(self, batch_duration: float) -> int | None:
        divisor = 1
        while not self.fits(partial(self.train, batch_duration / divisor)):
            if batch_duration / divisor <= self._longest / 2:  # Long clips are alone in their batches by now.
                return None
            divisor *= 2
        return divisor

    def fits(self, stage: Callable[[], None]) -> bool:
        """Whether it does on every rank."""
        fits = True
        try:
            stage()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            fits = False
        self._module.zero_grad(set_to_none=True)
        free_memory()
        return bool(ranks.reduce(self._trainer, [fits], "min")[0])

    def _taken(self, bytes_per_parameter: float, beside: float = 0.0) -> list[Tensor]:
        """Takes up memory for each trained parameter, in the pieces that an optimiser would."""
        share = 1 if self._module.device_mesh is None else 1 / self._trainer.world_size
        sizes = [
            p.numel() * share * bytes_per_parameter for p in self._module.parameters() if p.requires_grad
        ]
        return [torch.empty(int(size), dtype=torch.uint8, device=self._device) for size in (*sizes, beside)]

    def train(self, batch_duration: float) -> None:
        module = self._module
        # An optimiser makes its state only at the first step.
        held = self._taken(self._optimizer.state, self._reserved_bytes)
        shapes = list(self._shapes(batch_duration))
        replay, encoder = self._data.replay, module.model.network.encoder
        beside = [] if replay is None else list(replay.shapes(encoder, module.window, batch_duration))
        accumulates = self._trainer.accumulate_grad_batches > 1 or batch_duration < self._size.batch_duration
        # The first again, now that gradients take room too.
        for index in [*range(max(len(shapes), len(beside))), 0]:
            with self._trainer.precision_plugin.forward_context():
                losses = [module.made_up_loss(*some[index % len(some)]) for some in (shapes, beside) if some]
            # As Lightning does. Otherwise the replay's gradients are held beside the earlier batches'.
            if not accumulates:
                module.zero_grad(set_to_none=True)
            torch.stack(losses).sum().backward()
        held += self._taken(self._optimizer.step)

    def validate(self) -> None:
        """One whole window, since decoding takes only as many more as there is room for."""
        held = self._taken(self._optimizer.state)
        model = self._module.decoding_model()
        model = prepare(model, choosing_precision(model))
        with decoding(model, "auto"):
            silence = np.zeros(model.network.encoder.max_samples, np.float32)
            cross = cross_cache(model, encode(model, [silence], None))
            SelfCache(cross, [0] * _RETRY_BEAM, model.max_tokens)
        del held

    def _shapes(self, batch_duration: float) -> Iterator[BatchShape]:
        """Each bucket's largest batch, after augmentation and joining."""
        model, data, settings = self._module.model, self._data, self._data.settings
        stretch = SAMPLE_RATE / (1 - (settings.speed_change or 0))
        max_samples = model.network.encoder.max_samples
        sampler = data.make_sampler(self._module.window, self._size._replace(batch_duration=batch_duration))
        for bucket in sampler.batches.buckets:
            is_full = bool(bucket.draws) or data.is_sequential
            num_rows = bucket.batch_size if is_full else min(bucket.batch_size, len(bucket.rows))
            num_samples = min(math.ceil(self._durations[bucket.rows].max() * stretch), max_samples)
            num_tokens = math.ceil(self._num_tokens[bucket.rows].max() * (1 + 2 * settings.token_splitting))
            num_tokens = min(num_tokens, model.max_tokens)
            yield BatchShape(num_rows, num_samples, num_tokens, (num_tokens - 1) * data.is_student)
            # Attention grows faster than the length, so the longest joined rows need the most.
            size = min(num_rows, (max_samples + MAX_PAUSE) // (num_samples + MAX_PAUSE))
            if settings.join_share and size > 1:
                num_joined = size * (num_samples + MAX_PAUSE) - MAX_PAUSE
                yield BatchShape(
                    math.ceil(num_rows / size), num_joined, min(size * num_tokens, model.max_tokens)
                )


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
