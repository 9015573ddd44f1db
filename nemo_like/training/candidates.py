"""The models that the end of a run compares: the starting one, kept steps, their blends and their average.

They take turns in one network's memory, so a card holds one model however many are looked at.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import torch

from nemo_like.model import Adapter, Model
from nemo_like.nn.lora import DOWN
from nemo_like.nn.network import EncoderDecoder
from nemo_like.training.checkpoint import BestModelCheckpoint, save_adapter, save_model
from nemo_like.training.lora import LoraTraining
from nemo_like.training.placement import decoding_type, model_on


class Candidates:
    """Makes models on a device, one at a time: asking for another ends the use of the last.

    A model is the mean of some kept `steps`, blended with the starting model so that `alpha` of it is theirs.
    Step 0 is the starting model.
    """

    def __init__(self, saved: BestModelCheckpoint, device: torch.device) -> None:
        self._saved, self.device = saved, device
        self._last: dict[tuple[tuple[int, ...], float], Model] = {}

    def model(self, *steps: int, alpha: float = 1.0) -> Model:
        if (steps, alpha) not in self._last:
            self._last.clear()
            self._last[steps, alpha] = self._make(steps, alpha)
        return self._last[steps, alpha]

    def _make(self, steps: Sequence[int], alpha: float) -> Model:
        raise NotImplementedError

    def save(self, folder: Path, *steps: int, alpha: float = 1.0) -> None:
        """Writes that model whole, in full precision."""
        raise NotImplementedError


class AdaptedCandidates(Candidates):
    """For a run with adapters. Each model is the frozen weights with other adapters, at another scale."""

    def __init__(self, saved: BestModelCheckpoint, device: torch.device, lora: LoraTraining) -> None:
        super().__init__(saved, device)
        self._lora = lora
        lora.place_frozen(device, decoding_type(device))

    def _make(self, steps: Sequence[int], alpha: float) -> Model:
        if not any(steps):
            return self._lora.switched_off(self.device)
        return self._lora.adapted(*self._read(steps, alpha), self.device)

    def _read(self, steps: Sequence[int], alpha: float) -> tuple[Model, Adapter]:
        start = self._lora.start
        models, adapters = zip(*(self._saved.load(step, start) for step in steps), strict=True)
        adapter = dataclasses.replace(mean_adapter(adapters), base=str(start.origin))  # It may have moved.
        return models[0], adapter.blended(alpha, start)

    def save(self, folder: Path, *steps: int, alpha: float = 1.0) -> None:
        model, adapter = self._read(steps, alpha)
        save_model(model, folder, adapter)

    def save_adapter(self, folder: Path, step: int, alpha: float) -> None:
        model, adapter = self._read([step], alpha)
        save_adapter(model, folder, adapter)


def mean_adapter(adapters: Sequence[Adapter]) -> Adapter:
    """The one that gives the mean of their models. Its rank is the sum of theirs."""
    first = adapters[0]
    layers = {
        name: torch.cat([one.layers[name] for one in adapters], dim=0 if name.endswith(DOWN) else 1)
        for name in first.layers
    }
    tables = {name: torch.stack([one.tables[name] for one in adapters]).mean(dim=0) for name in first.tables}
    return dataclasses.replace(first, scale=first.scale / len(adapters), layers=layers, tables=tables)


class WholeCandidates(Candidates):
    """For a run that trains the weights themselves. Each model is read in the last one's place.

    `load_start` gives the starting model, whose weights then replace those of `trained`.
    """

    def __init__(
        self,
        saved: BestModelCheckpoint,
        device: torch.device,
        trained: Model,
        load_start: Callable[[], Model],
    ) -> None:
        super().__init__(saved, device)
        self._trained, self._load_start = trained, load_start
        self._on_host = trained

    @cached_property
    def _start(self) -> Model:
        start = self._load_start()
        # In place, since the Trainer's optimiser still refers to the trained parameters.
        for name, parameter in start.network.named_parameters():
            self._trained.network.get_parameter(name).data = parameter.data
        return start

    @cached_property
    def _on_device(self) -> EncoderDecoder:
        return model_on(self.device, self._start).network

    def _make(self, steps: Sequence[int], alpha: float) -> Model:
        self._on_host = self._start  # The last one is freed before the next is read.
        if any(steps):
            self._on_host = self._read(steps, alpha)
        if self._on_host.device == self.device:
            return self._on_host
        self._on_device.load_state_dict(self._on_host.network.state_dict())
        return dataclasses.replace(self._on_host, network=self._on_device)

    def _read(self, steps: Sequence[int], alpha: float) -> Model:
        model, _ = self._saved.load(steps[0], self._start)
        for count, step in enumerate(steps[1:], start=2):
            _move_towards(model, self._saved.load(step, self._start)[0], 1 / count)
        if alpha != 1:
            _move_towards(model, self._start, 1 - alpha)
        return model

    def save(self, folder: Path, *steps: int, alpha: float = 1.0) -> None:
        self.model(*steps, alpha=alpha)
        save_model(self._on_host, folder)


def _move_towards(model: Model, other: Model, share: float) -> None:
    targets = other.network.state_dict()
    for name, tensor in model.network.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(targets[name], share)
