"""The ways to compute attention, since torch's fused kernel is slow in bf16 on a processor."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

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
