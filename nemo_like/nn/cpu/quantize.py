"""Copies a finished network for decoding, with its linear layers in int8 or another lower precision.

The int8 layers are for x86 processors, and run on the oneDNN kernels that torch's compiler uses. A copy in
bf16 or fp16 serves a GPU too.
"""

import copy
import platform
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_like.devices import has_bf16
from nemo_like.nn.attention import Attention, merge_heads, round_up, split_heads
from nemo_like.nn.cpu import is_ours
from nemo_like.nn.cpu.attention import MIN_POSITIONS_BY_HEADS, attend_by_heads
from nemo_like.nn.decoder import Decoder
from nemo_like.nn.lora import LoraLinear
from nemo_like.nn.network import EncoderDecoder


@torch.no_grad()
def inference_copy(network: EncoderDecoder, dtype: torch.dtype) -> EncoderDecoder:
    """`network` is not changed. The copy shares all its weights but those of the linear layers."""
    with torch.autocast("cpu", enabled=False):
        return _convert(network, dtype, "")


def _convert(module: Any, dtype: torch.dtype, path: str) -> Any:
    """`path` is the module's place in the network, such as `.decoder.layers.0`."""
    if _is_converted(module, dtype):
        layer = _linear(module, dtype, path)
        if dtype == torch.int8:
            layer.weight = module.weight.detach()  # For a parent that reads it.
        return layer
    if not is_ours(module) and type(module) not in (nn.ModuleList, nn.Dropout):
        return module
    twin = copy.copy(module)
    twin.training = False
    vars(twin).pop("forward", None)  # Training's wrappers are bound to the original.
    twin._modules = {
        name: _convert(child, dtype, f"{path}.{name}") for name, child in module._modules.items()
    }
    if type(twin) is Attention and path.startswith(".encoder."):
        return _EncoderAttention(twin, dtype)
    return _ConvertedDecoder(twin, dtype) if type(twin) is Decoder else twin


def _is_converted(layer: nn.Module, dtype: torch.dtype) -> bool:
    """By exact type, as a subclass has its own `forward`. An adapter is merged if a copy is due anyway."""
    return type(layer) is nn.Linear or (type(layer) is LoraLinear and layer.weight.dtype != dtype)


def _linear(layer: nn.Linear, dtype: torch.dtype, path: str) -> nn.Module:
    layer = layer.merged() if isinstance(layer, LoraLinear) else layer
    if dtype != torch.int8:
        return _CastLinear(layer.weight, layer.bias, dtype)
    # The tokens' rows are few, yet rounding them to one byte is a third of the network's error. Without VNNI,
    # a second byte costs twice as much.
    reads_audio = path.endswith((".cross_attention.key", ".cross_attention.value"))
    takes_two_bytes = path.startswith(".decoder.") and not reads_audio and has_vnni()
    is_rectified = path.endswith(".down")
    return Int8Linear([layer.weight], layer.bias, is_rectified=is_rectified, takes_two_bytes=takes_two_bytes)


class _CastLinear(nn.Module):
    """Holds its weights in `dtype`. Autocast alone would cast them again for every batch."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight.detach().to(dtype))
        self.bias = None if bias is None else nn.Buffer(bias.detach().to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


class _EncoderAttention(Attention):
    """Takes over an attention's copy. Beside int8 layers it attends in bf16, if the processor has that."""

    def __init__(self, twin: Attention, dtype: torch.dtype) -> None:
        vars(self).update(vars(twin))
        self.attends_in_bf16 = dtype == torch.int8 and has_bf16()

    def project_qkv(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def project(layer: nn.Module) -> Tensor:
            heads = split_heads(layer(x), self.num_heads)
            if self.attends_in_bf16 and x.shape[1] >= MIN_POSITIONS_BY_HEADS:
                return heads.to(torch.bfloat16, memory_format=torch.contiguous_format)
            # A processor's attention gains more from contiguous heads than the copy costs.
            return heads.contiguous() if x.is_cpu else heads

        return project(self.query), project(self.key), project(self.value)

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


# The integer that stands for an input of zero. With signed inputs, oneDNN can be 1,000 times slower.
_MIDDLE = 128
# The largest weight, and the largest pair of them whose products with 255 fit into 16 bits.
_LARGEST, _NARROW_PAIRS = 127, 128
_TINY = 1e-20
# A byte times this is that byte twice.
_BOTH_BYTES = 257
# oneDNN makes and keeps a kernel for each number of rows. So that is rounded up: to a multiple of this, or
# below it to a power of two.
_ROW_STEP = 64
# Weights are rounded this many rows at a time, so that no fp32 copy of them is made.
_CHUNK = 512

# Takes unsigned rows (rows, inputs), and gives `rows @ weights.T * scales + bias` in fp32.
_Product = Callable[[Tensor], Tensor]
# The output's scale, zero and type, and no operation after it.
_AS_FP32: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")


def _matrix_product(weights: Tensor, scales: Tensor, bias: Tensor) -> _Product:
    packed = torch.ops.onednn.qlinear_prepack(weights, None)
    zeros = torch.zeros(len(weights), dtype=torch.long)
    multiply = torch.ops.onednn.qlinear_pointwise.default
    return lambda rows: multiply(rows, 1.0, 0, packed, scales, zeros, bias, *_AS_FP32)


def _convolution(weights: Tensor, scales: Tensor, bias: Tensor) -> _Product:
    """Up to twice as fast with AVX2 alone, where the matrix product packs its weights in every call."""
    pointwise = ([1, 1], [0, 0], [1, 1], 1)
    packed = torch.ops.onednn.qconv_prepack(weights[:, :, None, None], scales, 1.0, 0, *pointwise, None)
    convolve, zeros = torch.ops.onednn.qconv2d_pointwise.default, torch.zeros(len(weights), dtype=torch.long)

    def multiply(rows: Tensor) -> Tensor:
        image = rows[None, None].permute(0, 3, 1, 2)
        return convolve(image, 1.0, 0, packed, scales, zeros, bias, *pointwise, *_AS_FP32)[0, :, 0].T

    return multiply


def _kernel(pair_limit: int) -> Callable[[Tensor, Tensor, Tensor], _Product]:
    # With AVX-512, the convolution can be tens of times slower.
    is_plain_avx2 = pair_limit == _NARROW_PAIRS and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return _convolution if is_plain_avx2 else _matrix_product


@cache
def weight_limit() -> int | None:
    """The largest sum of two neighbouring weights that this processor multiplies exactly.

    Without VNNI, each two products are summed in 16 bits. None means that there is no fast kernel.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not is_x86 or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    rows = torch.full((64, 64), 255, dtype=torch.uint8)
    for limit in (2 * _LARGEST, _NARROW_PAIRS):
        # In both orders, so that a kernel which paired any others would overflow.
        pair = [_LARGEST, limit - _LARGEST]
        weights = torch.tensor([pair + pair, pair + pair[::-1]], dtype=torch.int8).repeat(32, 16)
        with suppress(AttributeError, RuntimeError):  # Some builds have no oneDNN.
            found = _kernel(limit)(weights, torch.ones(64).float(), torch.zeros(64).float())(rows)
            if bool((found == 32 * 255 * limit).all()):
                return limit
    return None


def has_vnni() -> bool:
    """Whether the processor sums int8 products in 32 bits, which also makes them cheaper."""
    return weight_limit() == 2 * _LARGEST


def _steps(weight: Tensor, pair_limit: int) -> Tensor:
    """(outputs, inputs) -> (outputs,): the finest that keep each weight, and each pair, within its limit."""
    steps = weight.abs().amax(dim=1) / _LARGEST
    if pair_limit < 2 * _LARGEST and weight.shape[1] > 1:
        pairs = weight[:, :-1:2] + weight[:, 1::2]
        # Rounding can add one to a pair.
        steps = torch.maximum(steps, pairs.abs().amax(dim=1) / (pair_limit - 1))
    return steps.float() + _TINY


class Int8Linear(nn.Module):
    """A linear layer that multiplies in int8, and takes and gives floats.

    Each output has a scale, and so has each row of the input, so no row's result depends on its batch.
    """

    def __init__(
        self,
        weights: Iterable[Tensor],
        bias: Tensor | None,
        *,
        is_rectified: bool = False,
        takes_two_bytes: bool = False,
    ) -> None:
        """`weights`, each (outputs, inputs), are stacked by output.

        A rectified input is barely negative, and gets finer steps. Inputs of two bytes have next to no
        error, and go through the kernel as two rows.
        """
        super().__init__()
        limit = weight_limit()
        assert limit is not None
        steps, rounded, sums = [], [], []
        for chunk in (chunk for weight in weights for chunk in weight.split(_CHUNK)):
            steps.append(_steps(chunk, limit))
            whole = (chunk / steps[-1][:, None]).round_()
            rounded.append(whole.to(torch.int8))
            sums.append(whole.sum(dim=1))
        self.zero = 24 if is_rectified else _MIDDLE
        # The kernel's bias takes the zero out again. Its own zero point would sum the weights in every call.
        scales = torch.cat(steps)
        self.multiply = _kernel(limit)(torch.cat(rounded), scales, -self.zero * scales * torch.cat(sums))
        self.bias = None if bias is None else bias.detach().float()
        # A whole row of them, since torch vectorises no operation that broadcasts two inputs along the row.
        self.offsets = torch.full(rounded[0].shape[1:], self.zero + 0.5)
        self.takes_two_bytes = takes_two_bytes

    def _product(self, whole: Tensor) -> Tensor:
        """Of the lowest byte of each integer in `whole`: (..., inputs) -> (rows, outputs)."""
        num_rows = whole.shape[:-1].numel()
        size = min(round_up(num_rows, _ROW_STEP), 2 ** (num_rows - 1).bit_length())
        rounded = torch.empty(size, whole.shape[-1], dtype=torch.uint8)
        rounded[:num_rows].view(whole.shape).copy_(whole)
        return self.multiply(rounded)[:num_rows]

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).float()
        above = rows.amax(dim=1, keepdim=True).div_(255 - self.zero)
        steps = torch.maximum(above, rows.amin(dim=1, keepdim=True).div_(-self.zero)).add_(_TINY)
        # The casts round down. By way of a wider integer, they are twice as fast.
        if self.takes_two_bytes:
            whole = (rows / steps.div_(_BOTH_BYTES)).add_(self.zero * _BOTH_BYTES + 0.5).int()
            low, high = self._product(torch.stack([whole, whole >> 8])).chunk(2)
            y = low.add_(high, alpha=256)
        else:
            y = self._product(torch.addcmul(self.offsets, rows, steps.reciprocal()).to(torch.int16))
        y = y.mul_(steps) if self.bias is None else torch.addcmul(self.bias, y, steps, out=y)
        return y.view(*x.shape[:-1], -1)


class Int8Vocabulary(Int8Linear):
    """The output layer in int8. It gives the logits but for a shift, which changes no probability.

    Whisper's last layer has a few huge features, to which all tokens give nearly the same weight. Centring
    the weights and moving each feature's scale onto the input cuts the error to a fifth.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        sample = weight[:: max(len(weight) // 2048, 1)].float()
        centre = sample.mean(dim=0)
        spread = (sample - centre).square().mean(dim=0).sqrt()
        spread = spread.clamp(min=0.01 * float(spread.max()) + _TINY)
        super().__init__(((chunk - centre).div_(spread) for chunk in weight.split(_CHUNK)), bias)
        self.spread = spread

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x * self.spread)
