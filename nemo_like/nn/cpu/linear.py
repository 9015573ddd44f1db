"""Hands a network's fp32 products to oneDNN, on the processors where torch's own choice is slow.

torch multiplies with Intel's MKL, which on an AMD processor with AVX-512 has under half of oneDNN's rate.
"""

import platform
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nemo_like.nn.cpu.attention import MIN_POSITIONS_BY_HEADS, attend_by_heads

# In a narrower network, each call's overhead outweighs the gain.
_MIN_WIDTH = 256


@cache
def _is_mkl_slow() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())
    has_onednn = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_amd and has_onednn and torch.backends.cpu.get_cpu_capability() == "AVX512"


def faster_fp32_products(width: int) -> AbstractContextManager[Any]:
    """For a block that runs a network of this width, with no gradients."""
    return OneDnnProducts() if width >= _MIN_WIDTH and _is_mkl_slow() else nullcontext()


class OneDnnProducts(TorchFunctionMode):
    """While entered, it replaces two of torch's functions. So no network is copied, and hooks still run."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dtype == weight.dtype == torch.float32 and input.dim() >= weight.dim() == 2 and input.numel():
        bias = None if bias is None else bias.contiguous()  # The kernel ignores its strides.
        return torch.ops.mkldnn._linear_pointwise.default(input, weight.contiguous(), bias, "none", [], "")
    return F.linear(input, weight, bias)


def _attention(query: Tensor, key: Tensor, value: Tensor, *others: Any, **named: Any) -> Tensor:
    is_plain = all(option is None or option is False for option in (*others, *named.values()))
    is_long = query.dim() == 4 and query.shape[2] >= MIN_POSITIONS_BY_HEADS
    if is_plain and is_long and query.shape == key.shape == value.shape:
        return attend_by_heads(query, key, value, linear=_linear)
    return F.scaled_dot_product_attention(query, key, value, *others, **named)


_REPLACEMENTS: dict[object, Callable[..., Any]] = {
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
}
