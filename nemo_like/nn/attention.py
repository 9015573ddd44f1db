"""The Transformer's building blocks: padding masks, multi-head attention and the feed-forward layer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ACTIVATIONS = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def length_mask(lengths: Tensor, size: int) -> Tensor:
    """(batch,) -> (batch, size), true within each row's length."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def key_mask(lengths: Tensor, size: int) -> Tensor | None:
    """(batch,) -> (batch, 1, 1, size), or None if nothing is padded, which allows the fastest kernels."""
    # A compiled graph cannot branch on the lengths.
    is_whole = not torch.compiler.is_compiling() and bool((lengths == size).all())
    return None if is_whole else length_mask(lengths, size)[:, None, None]


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(time,) -> (time, width), with sines and cosines alternating."""
    frequencies = torch.exp(torch.arange(0, width, 2, device=positions.device) * (-math.log(10_000) / width))
    angles = positions[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """(..., time, width) -> (..., heads, time, head width)."""
    return x.unflatten(-1, (num_heads, -1)).transpose(-3, -2)


def merge_heads(x: Tensor) -> Tensor:
    """(batch, heads, time, head width) -> (batch, time, width)."""
    return x.transpose(1, 2).flatten(2)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, *, causal: bool = False
) -> Tensor:
    """softmax(queries @ keys.T / sqrt(head width) + mask) @ values, on (batch, heads, time, head width).

    `mask` is true where attention is allowed, or is added to the scores.
    """
    trains_bf16_on_cpu = queries.is_cpu and queries.dtype == torch.bfloat16 and torch.is_grad_enabled()
    if not trains_bf16_on_cpu or torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal)
    # On short clips, a processor's backward pass can be five times as fast in fp32, even with AMX.
    if mask is not None and mask.is_floating_point():
        mask = mask.float()
    with torch.autocast("cpu", enabled=False):
        queries, keys, values = queries.float(), keys.float(), values.float()
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal).bfloat16()


class Attention(nn.Module):
    """Multi-head attention. Projecting is a step of its own, so that a caller can cache keys and values.

    The projections take (batch, time, width), and give (batch, heads, time, head width).
    """

    def __init__(self, width: int, num_heads: int, *, key_bias: bool = False) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=key_bias)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def project_q(self, x: Tensor) -> Tensor:
        return split_heads(self.query(x), self.num_heads)

    def project_kv(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return split_heads(self.key(x), self.num_heads), split_heads(self.value(x), self.num_heads)

    def project_qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        keys, values = self.project_kv(x)
        return self.project_q(x), keys, values

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
        *,
        causal: bool = False,
    ) -> Tensor:
        """The arguments of `attend` -> (batch, time, width)."""
        return self.out(merge_heads(attend(queries, keys, values, mask, causal=causal)))


class FeedForward(nn.Module):
    """Two linear layers with an activation between them, applied at each position."""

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
        self.activation = _ACTIVATIONS[activation]()
        self.dropout = nn.Dropout(dropout)
        self.down = nn.Linear(inner_width, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.dropout(self.activation(self.up(x))))
