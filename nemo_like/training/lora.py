"""Training only part of a model: LoRA adapters, and frozen parameters."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from nemo_like.errors import InputError, suggest
from nemo_like.model import VOCABULARY_TABLES, Adapter, Model
from nemo_like.nn.lora import LoraLinear, TrainedRows
from nemo_like.training.config import LoraSettings
from nemo_like.training.parallelize import whole

_HALF_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_ROWS_NAME = "decoder.parametrizations.{}.0.values"


class LoraTraining:
    """Trains adapters on a copy of a model that shares its weights, and merges them into the model on demand.

    `network` is that copy. The model's own weights stay on the host, in full precision.
    """

    def __init__(self, model: Model, settings: LoraSettings, freeze: Sequence[str]) -> None:
        if model.origin is None:
            raise InputError("Adapters need a trained model to adapt. Set model.pretrained.")
        assert settings.rank is not None
        self._model, self._origin = model, model.origin
        self._base_digest = model.digest(with_vocabulary=False)
        self._base = model.network.cpu().state_dict()
        self._scale = 2.0 if settings.alpha is None else settings.alpha / settings.rank
        # The adapter that is merged into the model's weights at present.
        self.merged: Adapter | None = None
        shared = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.network.parameters()}
        self.network = copy.deepcopy(model.network, shared)
        parameters = dict(self.network.named_parameters())

        generator = torch.Generator().manual_seed(0)
        for name, linear in _layers_to_adapt(self.network, settings.layers, freeze).items():
            if settings.rank > (narrowest := min(linear.weight.shape)):
                raise InputError(
                    f"model.lora.rank is more than the width of {name}. Give {narrowest} or less."
                )
            self.network.set_submodule(
                name, LoraLinear(linear, settings.rank, self._scale, settings.dropout, generator)
            )

        # The tokens of added languages have no weights yet for an adapter to correct.
        new_rows = [row for row, old in enumerate(model.kept_rows or ()) if old is None]
        self._rows = sorted({*new_rows, *model.prompt.taught_tokens}) if model.kept_rows else []
        self._tables = [t for t in VOCABULARY_TABLES if self._rows and f"decoder.{t}" in parameters]
        for table in self._tables:
            rows = TrainedRows(parameters[f"decoder.{table}"], self._rows)
            parametrize.register_parametrization(self.network.decoder, table, rows, unsafe=True)

    def cast_frozen(self, precision: str) -> None:
        """Holds the frozen matrices in half precision, if autocast would round them at every use anyway."""
        if dtype := _HALF_TYPES.get(precision):
            for module in self.network.modules():
                if isinstance(module, nn.Linear | LoraLinear):
                    module.weight.data = module.weight.data.to(dtype)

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

    def merge(self, network: nn.Module) -> None:
        """Gives the model its starting weights plus what `network` has learnt."""
        self.unmerge()
        self.merged = self.adapter(network)
        self._model.network.load_state_dict(self.merged.merged_into(self._base), assign=True)

    def unmerge(self) -> None:
        """Frees the merged weights."""
        if self.merged is not None:
            self._model.network.load_state_dict(self._base, assign=True)
            self.merged = None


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
