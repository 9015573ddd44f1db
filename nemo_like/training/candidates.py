"""The models that the end of a run compares: the starting one, kept steps, their blends and their average.

All are made of one network's memory, so a device holds one model however many are looked at.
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
    """For a run that trains the weights themselves. Each model is written over the last, from the files.

    It takes over the memory of `trained`, which is on the host. `load_start` gives the starting model.
    """

    def __init__(
        self,
        saved: BestModelCheckpoint,
        device: torch.device,
        trained: Model,
        load_start: Callable[[], Model],
    ) -> None:
        super().__init__(saved, device)
        self._on_host, self._load_start = trained.network.float().eval(), load_start
        self._on_device = model_on(device, trained).network

    @cached_property
    def _start(self) -> Model:
        return self._load_start()

    def _make(self, steps: Sequence[int], alpha: float) -> Model:
        return self._write_into(self._on_device, steps, alpha)

    def save(self, folder: Path, *steps: int, alpha: float = 1.0) -> None:
        if self._on_device is self._on_host:
            save_model(self.model(*steps, alpha=alpha), folder)
        else:
            save_model(self._write_into(self._on_host, steps, alpha), folder)

    def _write_into(self, network: EncoderDecoder, steps: Sequence[int], alpha: float) -> Model:
        models = [self._saved.load(step, self._start)[0] if step else self._start for step in steps]
        start, first, *others = (model.network.state_dict() for model in (self._start, *models))
        for name, target in network.state_dict().items():
            if (tensor := first[name]).is_floating_point():
                for count, other in enumerate(others, start=2):
                    tensor = tensor.lerp(other[name], 1 / count)
                tensor = tensor if alpha == 1 else start[name].lerp(tensor, alpha)
            target.copy_(tensor)
        return dataclasses.replace(models[0], network=network)
