"""Low-rank adapters (Hu et al., 2021), and rows of a frozen table that can still learn."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The names of an adapter's two matrices in a state dict.
DOWN, UP = "lora_down", "lora_up"


class LoraLinear(nn.Module):
    """A frozen layer plus `scale * up @ down`, which starts at zero. It shares the layer's weights."""

    def __init__(
        self, layer: nn.Linear, rank: int, scale: float, dropout: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.weight, self.bias, self.scale, self.dropout = layer.weight, layer.bias, scale, dropout
        bound, device = layer.in_features**-0.5, layer.weight.device
        down = torch.empty(rank, layer.in_features).uniform_(-bound, bound, generator=generator)
        self.lora_down = nn.Parameter(down.to(device))
        self.lora_up = nn.Parameter(torch.zeros(layer.out_features, rank, device=device))

    def forward(self, x: Tensor) -> Tensor:
        narrow = F.linear(F.dropout(x, self.dropout, self.training), self.lora_down)
        return F.linear(x, self.weight, self.bias) + F.linear(narrow * self.scale, self.lora_up)


class TrainedRows(nn.Module):
    """A parametrization that lets some rows of a frozen table train, such as new tokens' embeddings."""

    rows: Tensor

    def __init__(self, table: Tensor, rows: list[int]) -> None:
        super().__init__()
        self.register_buffer("rows", torch.tensor(rows, device=table.device), persistent=False)
        self.values = nn.Parameter(table.detach()[self.rows].clone())

    def forward(self, table: Tensor) -> Tensor:
        return table.index_copy(0, self.rows, self.values)


def merge(weights: Mapping[str, Tensor], adapters: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """`weights` with each layer's adapter added in. The tensors that have none are not copied."""
    merged = dict(weights)
    for layer in (name.removesuffix(f".{DOWN}") for name in adapters if name.endswith(f".{DOWN}")):
        weight = weights[f"{layer}.weight"]
        up, down = (adapters[f"{layer}.{part}"].to(weight).flatten(1) for part in (UP, DOWN))
        merged[f"{layer}.weight"] = torch.addmm(weight.flatten(1), up, down, alpha=scale).view_as(weight)
    return merged
