"""Copies a finished network for decoding, with its linear layers in int8 or another lower precision.

The int8 copy is for x86 processors. One in bf16 or fp16 serves a GPU too.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.devices import has_bf16
from nemo_like.nn.attention import Attention, merge_heads, split_heads
from nemo_like.nn.cpu import is_ours
from nemo_like.nn.cpu.attention import attend_by_heads
from nemo_like.nn.cpu.int8 import Int8Linear, Int8Vocabulary, has_vnni
from nemo_like.nn.decoder import Decoder
from nemo_like.nn.network import EncoderDecoder

# With fewer, making a kernel for each new length costs more than bf16 saves.
_MIN_POSITIONS_IN_BF16 = 500


@torch.no_grad()
def inference_copy(network: EncoderDecoder, dtype: torch.dtype) -> EncoderDecoder:
    """`network` is not changed. The copy shares all its weights but those of the linear layers."""
    with torch.autocast("cpu", enabled=False):
        return _convert(network, dtype, "")


def _convert(module: Any, dtype: torch.dtype, path: str) -> Any:
    """`path` is the module's place in the network, such as `.decoder.layers.0`."""
    # By exact type: a subclass, such as an adapter, has a `forward` of its own, which must run.
    if type(module) is nn.Linear:
        layer = _linear([module], dtype, path)
        if dtype == torch.int8:
            layer.weight = module.weight.detach()  # For a parent that reads it.
        return layer
    if type(module) is Attention and all(type(child) is nn.Linear for child in module.children()):
        return _FusedAttention(module, dtype, path)
    if not is_ours(module) and type(module) not in (nn.ModuleList, nn.Dropout):
        return module
    twin = copy.copy(module)
    twin.training = False
    vars(twin).pop("forward", None)  # Training's wrappers are bound to the original.
    twin._modules = {
        name: _convert(child, dtype, f"{path}.{name}") for name, child in module._modules.items()
    }
    return _ConvertedDecoder(twin, dtype) if type(twin) is Decoder else twin


def _linear(layers: Sequence[nn.Linear], dtype: torch.dtype, path: str) -> nn.Module:
    """One layer that gives the outputs of all."""
    weights = [layer.weight for layer in layers]
    bias = torch.cat([x.weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in layers])
    if dtype != torch.int8:
        return _CastLinear(torch.cat(weights) if len(weights) > 1 else weights[0], bias, dtype)
    # The tokens' rows are few, yet rounding them to one byte is a third of the network's error. Without VNNI,
    # a second byte costs twice as much.
    reads_audio = path.endswith(tuple(f".cross_attention.{name}" for name in ("fused", "key", "value")))
    takes_two_bytes = path.startswith(".decoder.") and not reads_audio and has_vnni()
    return Int8Linear(weights, bias, is_rectified=path.endswith(".down"), takes_two_bytes=takes_two_bytes)


class _CastLinear(nn.Module):
    """Holds its weights in `dtype`. Autocast alone would cast them again for every batch."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight.detach().to(dtype))
        self.bias = None if bias is None else nn.Buffer(bias.detach().to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


class _FusedAttention(Attention):
    """Makes one product of the projections that read the same input."""

    def __init__(self, plain: Attention, dtype: torch.dtype, path: str) -> None:
        nn.Module.__init__(self)
        self.num_heads, self.out = plain.num_heads, _convert(plain.out, dtype, f"{path}.out")
        self.attends_in_bf16 = dtype == torch.int8 and path.startswith(".encoder.") and has_bf16()
        if path.endswith(".cross_attention"):
            self.query = _convert(plain.query, dtype, f"{path}.query")
            self.fused = _linear([plain.key, plain.value], dtype, f"{path}.fused")
        else:
            self.fused = _linear([plain.query, plain.key, plain.value], dtype, f"{path}.fused")

    def project_kv(self, x: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.fused(x).chunk(2, dim=-1)
        return split_heads(keys, self.num_heads), split_heads(values, self.num_heads)

    def project_qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.fused(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        if self.attends_in_bf16 and heads.shape[3] >= _MIN_POSITIONS_IN_BF16:
            heads = heads.to(torch.bfloat16, memory_format=torch.contiguous_format)
        # A processor's attention gains more from contiguous heads than the copy costs.
        queries, keys, values = (heads.contiguous() if x.is_cpu else heads).unbind()
        return queries, keys, values

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None = None,
        *,
        causal: bool = False,
    ) -> Tensor:
        if self.attends_in_bf16 and queries.dtype == torch.bfloat16:
            return self.out(merge_heads(attend_by_heads(queries, keys, values, mask)))
        return super().forward(queries, keys, values, mask, causal=causal)


class _ConvertedDecoder(Decoder):
    """Takes over a decoder's copy, and gives it an output layer in `dtype`."""

    def __init__(self, twin: Decoder, dtype: torch.dtype) -> None:
        vars(self).update(vars(twin))
        output = (twin.output_table, twin.output_bias)
        self.output = Int8Vocabulary(*output) if dtype == torch.int8 else _CastLinear(*output, dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(hidden).float()
