"""The ways to compute attention, since torch's fused kernel is slow in bf16 on a processor without AMX."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_like.nn.instructions import has_amx


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, *, causal: bool = False
) -> Tensor:
    """(batch, heads, time, head width) -> the same. `mask` is true where allowed, or added to the scores."""
    is_trained_in_bf16 = queries.is_cpu and queries.dtype == torch.bfloat16 and torch.is_grad_enabled()
    if not is_trained_in_bf16 or torch.compiler.is_compiling() or has_amx():
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal)
    # On short clips, the backward pass is five times as fast in fp32.
    if mask is not None and mask.is_floating_point():
        mask = mask.float()
    with torch.autocast("cpu", enabled=False):
        queries, keys, values = queries.float(), keys.float(), values.float()
        return F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal).bfloat16()


def attend_by_heads(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """`attend` as plain products, which do gain from bf16. A mask is (batch, 1, 1, keys). No gradients."""
    batch, heads, time, width = queries.shape
    mixed, queries = queries.new_empty(batch, time, heads, width).transpose(1, 2), queries * width**-0.5
    if mask is not None and not mask.is_floating_point():
        mask = torch.where(mask, 0.0, -torch.inf)
    for row in range(batch):
        for head in range(heads):
            scores = queries[row, head] @ keys[row, head].T
            if mask is not None:
                scores += mask[row, 0].to(scores.dtype)
            mixed[row, head] = scores.softmax(dim=-1) @ values[row, head]
    return mixed
