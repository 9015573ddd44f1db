"""Low-rank adapters (Hu et al., 2021), and rows of a frozen table that can still learn."""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The names of an adapter's two matrices in a state dict.
DOWN, UP = "lora_down", "lora_up"


class LoraLinear(nn.Module):
    """A frozen layer plus `scale * up @ down`. It shares the layer's weights. Scale 0 switches it off."""

    def __init__(
        self, layer: nn.Linear, down: Tensor, up: Tensor, scale: float, dropout: float = 0.0
    ) -> None:
        """down: (rank, inputs). up: (outputs, rank)."""
        super().__init__()
        self.weight, self.bias, self.scale, self.dropout = layer.weight, layer.bias, scale, dropout
        self.lora_down, self.lora_up = nn.Parameter(down), nn.Parameter(up)

    def forward(self, x: Tensor) -> Tensor:
        if not self.scale:
            return F.linear(x, self.weight, self.bias)
        narrow = F.linear(F.dropout(x, self.dropout, self.training), self.lora_down)
        return F.linear(x, self.weight, self.bias) + F.linear(narrow * self.scale, self.lora_up)

    def merged(self) -> nn.Linear:
        """A plain layer that does the same, with a weight of its own."""
        layer = nn.Linear(self.weight.shape[1], len(self.weight), device="meta")
        layer.weight = nn.Parameter(_added(self.weight, self.lora_down, self.lora_up, self.scale), False)
        layer.bias = self.bias
        return layer


class TrainedRows(nn.Module):
    """A parametrization that lets some rows of a frozen table train, such as new tokens' embeddings."""

    rows: Tensor

    def __init__(self, table: Tensor, rows: list[int]) -> None:
        super().__init__()
        self.register_buffer("rows", torch.tensor(rows, device=table.device), persistent=False)
        self.values = nn.Parameter(table.detach()[self.rows].clone())

    def forward(self, table: Tensor) -> Tensor:
        return table.index_copy(0, self.rows, self.values)


def _added(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    down, up = (matrix.to(weight).flatten(1) for matrix in (down, up))
    return torch.addmm(weight.flatten(1), up, down, alpha=scale).view_as(weight)


def adapted_layers(adapters: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The name of each layer that has an adapter, and the adapter's `down` and `up`."""
    for layer in (name.removesuffix(f".{DOWN}") for name in adapters if name.endswith(f".{DOWN}")):
        yield layer, adapters[f"{layer}.{DOWN}"], adapters[f"{layer}.{UP}"]


def merged_weights(
    weights: Mapping[str, Tensor], adapters: Mapping[str, Tensor], scale: float
) -> Iterator[tuple[str, Tensor]]:
    """Those of `weights` that have an adapter, one at a time, with it added in."""
    for layer, down, up in adapted_layers(adapters):
        yield f"{layer}.weight", _added(weights[f"{layer}.weight"], down, up, scale)
