"""Chooses parts of a network by name, and holds some still."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from nemo_like.errors import InputError, require_at_least, require_choice, suggest
from nemo_like.model import VOCABULARY_TABLES, Adapter, Model
from nemo_like.nn.lora import LoraLinear, TrainedRows
from nemo_like.training.parallelize import whole


def matching(names: Iterable[str], patterns: Sequence[str], setting: str) -> set[str]:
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


def to_freeze(network: nn.Module, patterns: Sequence[str]) -> set[str]:
    """The names of the parameters, apart from any that are frozen already."""
    parameters = dict(network.named_parameters())
    trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
    if (frozen := matching(parameters, patterns, "model.freeze") & trained) == trained and patterns:
        raise InputError("model.freeze leaves nothing to train. Freeze less.")
    return frozen


def set_frozen(network: nn.Module, names: Iterable[str], is_frozen: bool) -> None:
    for name in names:
        network.get_parameter(name).requires_grad_(not is_frozen)


def hold_frozen_statistics(network: nn.Module) -> None:
    """A frozen batch norm would otherwise go on learning its mean and variance."""
    for module in network.modules():
        if isinstance(module, _BatchNorm) and module.affine and not module.weight.requires_grad:
            module.eval()


_ROWS_NAME = "decoder.parametrizations.{}.0.values"


@dataclass(frozen=True)
class LoraOptions:
    """The fields are the `model.lora.*` settings."""

    rank: int = 16
    # The adapters are multiplied by alpha / rank. None is twice the rank.
    alpha: float | None = None
    dropout: float = 0.0
    layers: Sequence[str] = ("layers",)
    # Adapters start at zero and are few, so they take this much larger a rate than the weights would.
    RATE_FACTOR: ClassVar[float] = 10.0

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        for name in settings:
            require_choice("A key of lora", name, [entry.name for entry in fields(cls)])
        return cls(**settings)

    def __post_init__(self) -> None:
        require_at_least("model.lora.rank", self.rank, 1)
        require_at_least("model.lora.alpha", self.alpha, 0.001)
        if not 0 <= self.dropout < 1:
            raise InputError(f"model.lora.dropout cannot be {self.dropout}. Give a share from 0 to below 1.")

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


class LoraTraining:
    """`network` is what trains. The model's own weights stay on the host, in full precision."""

    def __init__(self, model: Model, options: LoraOptions, frozen: Sequence[str]) -> None:
        if model.origin is None:
            raise InputError("Adapters need a trained model to adapt. Set model.pretrained.")
        self._model, self._options, self._base_digest = model, options, model.digest(with_vocabulary=False)
        self._base = model.network.cpu().state_dict()
        # The adapter that the model's weights have in them now.
        self.merged: Adapter | None = None
        shared = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.network.parameters()}
        self.network = copy.deepcopy(model.network, shared)
        parameters = dict(self.network.named_parameters())
        held = matching(parameters, frozen, "model.freeze")
        linear = {name: m for name, m in self.network.named_modules() if isinstance(m, nn.Linear)}
        chosen = [
            n
            for n in sorted(matching(linear, options.layers, "model.lora.layers"))
            if f"{n}.weight" not in held
        ]
        if not chosen:
            raise InputError("model.lora.layers and model.freeze leave no layer to adapt. Choose more.")
        generator = torch.Generator().manual_seed(0)
        for name in chosen:
            if options.rank > (narrowest := min(linear[name].weight.shape)):
                raise InputError(
                    f"model.lora.rank is more than the width of {name}. Give {narrowest} or less."
                )
            self.network.set_submodule(
                name, LoraLinear(linear[name], options.rank, options.scale, options.dropout, generator)
            )
        # The tokens of added languages have no weights yet for an adapter to correct.
        new_rows = [row for row, old in enumerate(model.kept_rows or ()) if old is None]
        self._rows = sorted({*new_rows, *model.prompt.taught_tokens}) if model.kept_rows else []
        self._tables = [t for t in VOCABULARY_TABLES if self._rows and f"decoder.{t}" in parameters]
        for table in self._tables:
            rows = TrainedRows(parameters[f"decoder.{table}"], self._rows)
            parametrize.register_parametrization(self.network.decoder, table, rows, unsafe=True)

    def halve_frozen(self, dtype: torch.dtype) -> None:
        """Autocast would round these weights to `dtype` at every use, so this changes no result."""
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
        source, model = self._model.origin, self._model
        assert source is not None
        return Adapter(
            source, self._base_digest, self._options.scale, trained, model.kept_rows, self._rows, tables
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
