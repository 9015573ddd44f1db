"""The pieces that encoders and the decoder share."""

import math

import torch
from torch import Tensor, nn

from nemo_like.nn.attending import attend
from nemo_like.nn.dropout import Dropout
from nemo_like.nn.packing import PADDED, Packing


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(batch,) -> (batch, size), true within each row's length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def key_mask(lengths: Tensor, size: int) -> Tensor | None:
    """(batch, 1, 1, size), or None when nothing is padded, which allows the fastest attention kernels."""
    # A compiled graph cannot branch on the lengths.
    is_whole = not torch.compiler.is_compiling() and bool((lengths == size).all())
    return None if is_whole else length_mask(lengths, size)[:, None, None]


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(time,) -> (time, width), with sines and cosines alternating."""
    rates = torch.exp(torch.arange(0, width, 2, device=positions.device) * (-math.log(10_000) / width))
    angles = positions[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


class Attention(nn.Module):
    """Keys and values are projected apart from their use, so that a caller can cache them.

    With a `packing`, inputs and outputs are packed. Heads never are.
    """

    def __init__(self, width: int, num_heads: int, *, key_bias: bool = False) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=key_bias)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def _split_heads(self, x: Tensor, packing: Packing) -> Tensor:
        return packing.unpack(x).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def queries(self, x: Tensor, packing: Packing = PADDED) -> Tensor:
        return self._split_heads(self.query(x), packing)

    def project(self, source: Tensor, packing: Packing = PADDED) -> tuple[Tensor, Tensor]:
        """(batch, time, width) -> keys and values, each (batch, heads, time, head width)."""
        return self._split_heads(self.key(source), packing), self._split_heads(self.value(source), packing)

    def project_all(self, x: Tensor, packing: Packing = PADDED) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, for self-attention."""
        keys, values = self.project(x, packing)
        return self.queries(x, packing), keys, values

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
        packing: Packing = PADDED,
        *,
        causal: bool = False,
    ) -> Tensor:
        """`mask` is true where attention is allowed, or is added to the scores."""
        return self.merge(attend(queries, keys, values, mask, causal=causal), packing)

    def merge(self, mixed: Tensor, packing: Packing = PADDED) -> Tensor:
        """(batch, heads, time, head width) -> (batch, time, width)."""
        return self.out(packing.pack(mixed.transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    def __init__(
        self,
        width: int,
        inner_width: int,
        activation: str = "gelu",
        dropout: float = 0.0,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.up = nn.Linear(width, inner_width, bias=bias)
        self.activation = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU}[activation]()
        self.dropout = Dropout(dropout)
        self.down = nn.Linear(inner_width, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.dropout.after(self.activation, self.up(x)))
