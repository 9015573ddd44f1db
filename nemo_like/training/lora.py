"""Training only part of a model: LoRA adapters, and frozen parameters."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from nemo_like.errors import InputError, suggest
from nemo_like.model import VOCABULARY_TABLES, Adapter, Model
from nemo_like.nn.lora import LoraLinear, TrainedRows, adapted_layers
from nemo_like.training.config import LoraSettings
from nemo_like.training.parallelize import whole
from nemo_like.training.placement import matrix_names, network_on

_HALF_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_ROWS_NAME = "decoder.parametrizations.{}.0.values"


class LoraTraining:
    """Trains adapters on a copy of a model that shares its weights, and decodes with them unmerged.

    `network` is that copy, and `start` the model as it came. Its weights stay on the host, in full precision.
    With `merges`, the model is given what has been learnt before each validation and at the end, which takes
    the host a second copy of the weights.
    """

    def __init__(self, model: Model, settings: LoraSettings, freeze: Sequence[str]) -> None:
        if model.origin is None:
            raise InputError("Adapters need a trained model to adapt. Set model.pretrained.")
        assert settings.rank is not None
        self._model, self._origin = model, model.origin
        self._base_digest = model.digest(with_vocabulary=False)
        self._base = model.network.cpu().state_dict()
        self._scale = 2.0 if settings.alpha is None else settings.alpha / settings.rank
        self.start = dataclasses.replace(
            model,
            prompt=copy.copy(model.prompt),
            suppressed_tokens=list(model.suppressed_tokens),
            suppressed_first_tokens=list(model.suppressed_first_tokens),
        )
        self.merges, self._is_merged = True, False
        own = dict(model.network.named_parameters())
        self._frozen = {name: nn.Parameter(p.detach(), requires_grad=False) for name, p in own.items()}
        self.network = copy.deepcopy(model.network, {id(own[name]): p for name, p in self._frozen.items()})
        parameters = dict(self.network.named_parameters())

        generator = torch.Generator().manual_seed(0)
        for name, linear in _layers_to_adapt(self.network, settings.layers, freeze).items():
            if settings.rank > (narrowest := min(linear.weight.shape)):
                raise InputError(
                    f"model.lora.rank is more than the width of {name}. Give {narrowest} or less."
                )
            bound = linear.in_features**-0.5
            down = torch.empty(settings.rank, linear.in_features).uniform_(-bound, bound, generator=generator)
            up = torch.zeros(linear.out_features, settings.rank)
            self.network.set_submodule(name, LoraLinear(linear, down, up, self._scale, settings.dropout))

        # The tokens of added languages have no weights yet for an adapter to correct.
        new_rows = [row for row, old in enumerate(model.kept_rows or ()) if old is None]
        self._rows = sorted({*new_rows, *model.prompt.taught_tokens}) if model.kept_rows else []
        self._tables = [t for t in VOCABULARY_TABLES if self._rows and f"decoder.{t}" in parameters]
        for table in self._tables:
            rows = TrainedRows(parameters[f"decoder.{table}"], self._rows)
            parametrize.register_parametrization(self.network.decoder, table, rows, unsafe=True)
        # What had been learnt at the last `update`.
        self.latest = self.adapter(self.network)

    def cast_frozen(self, precision: str, device: torch.device) -> None:
        """Holds the frozen matrices in half precision, if autocast would round them at every use anyway."""
        if dtype := _HALF_TYPES.get(precision):
            self.place_frozen(device, dtype)

    def place_frozen(self, device: torch.device, dtype: torch.dtype) -> None:
        """Moves the frozen weights, with the matrices in `dtype`. On the host in fp32 they take no room."""
        matrices = matrix_names(self._model.network)
        for name, parameter in self._frozen.items():
            parameter.data = self._base[name].to(device, dtype if name in matrices else None)

    def adapter(self, network: nn.Module) -> Adapter:
        """What `network`, or a sharded copy of it, has learnt. Every rank must call it."""
        trained: dict[str, Tensor] = {
            name: whole(parameter.detach()).to("cpu", torch.float32, copy=True)
            for name, parameter in network.named_parameters()
            if parameter.requires_grad
        }
        tables = {table: trained.pop(_ROWS_NAME.format(table)) for table in self._tables}
        return Adapter(
            self._origin, self._base_digest, self._scale, trained, self._model.kept_rows, self._rows, tables
        )

    def update(self, network: nn.Module) -> None:
        """Takes what `network` has learnt as the `latest`. Every rank must call it."""
        self.unmerge()
        self.latest = self.adapter(network)
        if self.merges:
            self._model.network.load_state_dict(self.latest.merged_into(self._base), assign=True)
            self._is_merged = True

    def unmerge(self) -> None:
        """Frees the merged weights."""
        if self._is_merged:
            self._model.network.load_state_dict(self._base, assign=True)
            self._is_merged = False

    def adapted(self, model: Model, adapter: Adapter, device: torch.device) -> Model:
        """To decode with: the frozen weights that the device has, `adapter`, and the rest of `model`."""
        # A processor decodes from full precision, whatever it trains in.
        placed = {name: p for name, p in self._frozen.items() if p.device == device and not p.is_cpu}
        weights = self._base | placed | dict(adapter.changed_tables(self._base))
        network = network_on(device, self._model.network, weights)
        for name, down, up in adapted_layers(adapter.layers):
            linear: Any = network.get_submodule(name)
            layer = LoraLinear(linear, down.to(linear.weight), up.to(linear.weight), adapter.scale)
            network.set_submodule(name, layer.requires_grad_(False).eval())
        return dataclasses.replace(model, network=network)

    def switched_off(self, device: torch.device) -> Model:
        """The starting model, as the same weights with the adapters at scale 0."""
        return self.adapted(self.start, dataclasses.replace(self.latest, scale=0.0, tables={}), device)


def _layers_to_adapt(
    network: nn.Module, layers: Sequence[str], freeze: Sequence[str]
) -> dict[str, nn.Linear]:
    held = _matching(dict(network.named_parameters()), freeze, "model.freeze")
    linear = {name: module for name, module in network.named_modules() if isinstance(module, nn.Linear)}
    names = sorted(_matching(linear, layers, "model.lora.layers"))
    if not (chosen := {name: linear[name] for name in names if f"{name}.weight" not in held}):
        raise InputError("model.lora.layers and model.freeze leave no layer to adapt. Choose more.")
    return chosen


def names_to_freeze(network: nn.Module, patterns: Sequence[str]) -> set[str]:
    """The parameters that `model.freeze` names, apart from any that are frozen already."""
    parameters = dict(network.named_parameters())
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    if (names := _matching(parameters, patterns, "model.freeze") & trained) == trained and patterns:
        raise InputError("model.freeze leaves nothing to train. Freeze less.")
    return names


@contextmanager
def frozen(network: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """The named parameters get no gradients for a while."""
    parameters = [network.get_parameter(name).requires_grad_(False) for name in names]
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def hold_frozen_statistics(network: nn.Module) -> None:
    """A frozen batch norm would otherwise go on learning its mean and variance."""
    for module in network.modules():
        if isinstance(module, _BatchNorm) and module.affine and not module.weight.requires_grad:
            module.eval()


def _matching(names: Iterable[str], patterns: Sequence[str], setting: str) -> set[str]:
    """A pattern is whole parts of a dotted name, with `*` for anything. Each must match something."""
    names, found = list(names), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        own = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not own:
            parts = sorted({part for name in names for part in name.split(".") if not part.isdigit()})
            raise InputError(
                f"{setting} has {pattern}, which matches nothing.{suggest(str(pattern), parts)} "
                f"Names are like {names[len(names) // 2]}, and are made of: {', '.join(parts)}."
            )
        found |= own
    return found
