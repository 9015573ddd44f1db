"""Copies a finished network for decoding, with its products fused and in a lower precision."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.devices import has_bf16
from nemo_like.nn.attention import Attention, attend_by_heads
from nemo_like.nn.cpu.int8 import Int8Linear, Int8Vocabulary, has_vnni
from nemo_like.nn.decoder import Decoder, DecoderLayer
from nemo_like.nn.whisper import EncoderLayer

_Module = TypeVar("_Module", bound=nn.Module)
# With fewer, making a kernel for each new length costs more than bf16 saves.
_MIN_POSITIONS_IN_BF16 = 500


class _CastLinear(nn.Module):
    """Autocast alone would cast the weights again for every batch."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight.detach().to(dtype))
        self.bias = None if bias is None else nn.Buffer(bias.detach().to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


def _joined(layers: Sequence[nn.Linear], dtype: torch.dtype, *, is_rectified: bool = False) -> nn.Module:
    """One layer that gives the outputs of all."""
    weights = [layer.weight for layer in layers]
    bias = torch.cat([x.weight.new_zeros(x.out_features) if x.bias is None else x.bias for x in layers])
    if dtype == torch.int8:
        return Int8Linear(weights, bias, is_rectified=is_rectified)
    return _CastLinear(torch.cat(weights) if len(weights) > 1 else weights[0], bias, dtype)


class _FusedAttention(Attention):
    """The projections that read the same input are one product."""

    def __init__(self, plain: Attention, dtype: torch.dtype, *, is_cross: bool) -> None:
        nn.Module.__init__(self)
        self.num_heads, self.out = plain.num_heads, _lower(plain.out, dtype)
        self.attends_in_bf16 = False
        if is_cross:
            self.query = _lower(plain.query, dtype)
        self.fused = _joined([*([] if is_cross else [plain.query]), plain.key, plain.value], dtype)

    def project(self, source: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (self._split_heads(part) for part in self.fused(source).chunk(2, dim=-1))
        return keys, values

    def project_all(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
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
        if self.attends_in_bf16 and queries.dtype == torch.bfloat16 and not causal:
            return self.merge(attend_by_heads(queries, keys, values, mask))
        return super().forward(queries, keys, values, mask, causal=causal)


def is_ours(module: nn.Module) -> bool:
    """Others' modules are left whole, since they may use their layers in any way."""
    return type(module).__module__.startswith("nemo_like.nn.")


def _widen_inputs(layer: DecoderLayer) -> None:
    """The tokens' rows are few, yet rounding them to 8 bits is a third of a network's error."""
    on_frames = [f"cross_attention.{name}" for name in ("fused", "key", "value")]
    for name, part in layer.named_modules():
        if isinstance(part, Int8Linear):
            part.takes_two_bytes = name not in on_frames


def _lower(module: Any, dtype: torch.dtype, name: str = "") -> Any:
    # By exact type: a subclass, such as an adapter, has a `forward` of its own, which must run.
    if type(module) is nn.Linear:
        layer = _joined([module], dtype, is_rectified=name == "down")
        if dtype == torch.int8:
            layer.weight = module.weight.detach()  # For a parent that reads it.
        return layer
    if type(module) is Attention and all(type(child) is nn.Linear for child in module.children()):
        return _FusedAttention(module, dtype, is_cross=name == "cross_attention")
    if not is_ours(module) and type(module) is not nn.ModuleList:
        return module
    twin = copy.copy(module)
    twin.training = False
    vars(twin).pop("forward", None)  # Training's wrappers are bound to the original.
    twin._modules = {key: _lower(child, dtype, key) for key, child in module._modules.items()}
    if isinstance(twin, EncoderLayer) and isinstance(twin.self_attention, _FusedAttention):
        twin.self_attention.attends_in_bf16 = dtype == torch.int8 and has_bf16()
    # Without VNNI, the rows that this adds cost twice as much.
    if isinstance(twin, DecoderLayer) and dtype == torch.int8 and has_vnni():
        _widen_inputs(twin)
    if isinstance(twin, Decoder):
        output = (twin.embedding if twin.output_weight is None else twin.output_weight, twin.output_bias)
        twin.lowered_output = Int8Vocabulary(*output) if dtype == torch.int8 else _CastLinear(*output, dtype)
    return twin


@torch.no_grad()
def inference_copy(network: _Module, dtype: torch.dtype) -> _Module:
    """`network` is not changed. The copy shares its embeddings, and its modules other than the products."""
    with torch.autocast("cpu", enabled=False):
        return _lower(network, dtype)
