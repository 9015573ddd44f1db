"""The ways to compute attention, since torch's fused kernel is slow in bf16 on a processor."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.nn.dropout import Dropout

_BITS_PER_NAT = math.log2(math.e)
# So many queries' scores stay in a core's cache.
_QUERY_BLOCK = 500
# bf16 spans 2^-126 to 2^127, so this leaves room for the values. Whisper's totals stay near 2^80 or below.
_SAFE_TOTAL = 2.0**100


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, *, causal: bool = False
) -> Tensor:
    """(batch, heads, time, head width) -> the same. `mask` is true where allowed, or added to the scores."""
    is_trained_in_bf16 = queries.is_cpu and queries.dtype == torch.bfloat16 and torch.is_grad_enabled()
    if not is_trained_in_bf16 or torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal)
    # On short clips, the backward pass is five times as fast in fp32, even with AMX.
    if mask is not None and mask.is_floating_point():
        mask = mask.float()
    with torch.autocast("cpu", enabled=False):
        queries, keys, values = queries.float(), keys.float(), values.float()
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal).bfloat16()


def _weighted_sums(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, shift: bool) -> Tensor:
    """One head's values, weighted by two to the power of the scores. `shift` makes the largest weight one."""
    sums = []
    for block in queries.split(_QUERY_BLOCK):
        scores = block @ keys.T
        if mask is not None:
            scores += mask
        if shift:
            scores -= scores.amax(dim=1, keepdim=True)
        sums.append(scores.exp2_() @ values)
    return torch.cat(sums)


def attend_by_heads(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """`attend` as plain products, which do gain from bf16. A mask is (batch, 1, 1, keys). No gradients.

    Of softmax's three passes over the scores, only the power is left. A column of ones beside the values
    gives the weights' total, and the shift that guards against overflow is made only if that total asks.
    """
    batch, heads, time, width = queries.shape
    mixed = queries.new_empty(batch, time, heads, width).transpose(1, 2)
    queries, values = queries * (_BITS_PER_NAT * width**-0.5), F.pad(values, (0, 1), value=1.0)
    if mask is not None:
        mask = mask * _BITS_PER_NAT if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
    for row in range(batch):
        own_mask = None if mask is None else mask[row, 0].to(queries.dtype)
        for head in range(heads):
            inputs = queries[row, head], keys[row, head], values[row, head], own_mask
            sums = _weighted_sums(*inputs, shift=False)
            least, most = map(float, sums[:, -1].aminmax())
            if not 1 / _SAFE_TOTAL < least <= most < _SAFE_TOTAL:
                sums = _weighted_sums(*inputs, shift=True)
            torch.div(sums[:, :-1], sums[:, -1:], out=mixed[row, head])
    return mixed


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

    def queries(self, x: Tensor) -> Tensor:
        return self._split_heads(self.query(x))

    def project(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, time, width) -> keys and values, each (batch, heads, time, head width)."""
        return self._split_heads(self.key(source)), self._split_heads(self.value(source))

    def project_all(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, for self-attention."""
        keys, values = self.project(x)
        return self.queries(x), keys, values

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
        *,
        causal: bool = False,
    ) -> Tensor:
        """`mask` is true where attention is allowed, or is added to the scores."""
        return self.merge(attend(queries, keys, values, mask, causal=causal))

    def merge(self, mixed: Tensor) -> Tensor:
        """(batch, heads, time, head width) -> (batch, time, width)."""
        return self.out(mixed.transpose(1, 2).flatten(2))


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
        return self.down(self.dropout(self.activation(self.up(x))))
