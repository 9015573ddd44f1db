"""The pieces that encoders and the decoder share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(batch,) -> (batch, size), true within each row's length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def key_mask(lengths: Tensor, size: int) -> Tensor | None:
    """(batch, 1, 1, size), or None when nothing is padded, which allows the fastest attention kernels."""
    return None if bool((lengths == size).all()) else length_mask(lengths, size)[:, None, None]


class Attention(nn.Module):
    """Keys and values are projected apart from their use, so that a caller can cache them."""

    def __init__(self, width: int, num_heads: int, *, key_bias: bool = False) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=key_bias)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def project(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, time, width) -> keys and values, each (batch, heads, time, head width)."""
        return self._split_heads(self.key(source)), self._split_heads(self.value(source))

    def forward(
        self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, *, causal: bool = False
    ) -> Tensor:
        """x: (batch, time, width). `mask` is true where attention is allowed."""
        queries = self._split_heads(self.query(x))
        mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, is_causal=causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, inner_width)
        self.down = nn.Linear(inner_width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))
