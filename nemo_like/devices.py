"""Chooses the device and the number format to compute in, and recognises a device that is out of memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from nemo_like.errors import InputError, first_line

# The type that each precision multiplies in.
DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.int8,
}
PRECISIONS = ("auto", *DTYPES)


def pick_device(name: str | torch.device) -> torch.device:
    """`auto` is the GPU if there is one. Any other name is tried at once, so that a wrong one fails early."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error).split(". ")[0]
        raise InputError(f"The device {name} cannot be used ({cause}). Choose auto, cpu or cuda:N.") from None
    return device


def _cpu_supports(check: str) -> bool:
    """torch keeps these checks private, so a later version may lack one."""
    return getattr(torch.cpu, check, bool)()


@cache
def has_bf16() -> bool:
    """Whether the processor has instructions for bf16."""
    return _cpu_supports("_is_amx_tile_supported") or _cpu_supports("_is_avx512_bf16_supported")


@cache
def has_amx() -> bool:
    """Whether Intel's matrix unit can be used. A virtual machine can list it and still refuse it."""
    return _cpu_supports("_is_amx_tile_supported") and _cpu_supports("_init_amx")


def has_fast_bf16(device: torch.device) -> bool:
    """Without hardware for it, bf16 is emulated and far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and has_bf16()


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """Turns on autocast or tf32. int8 needs neither: its layers convert their own inputs from fp32."""
    is_half = precision in ("bf16", "fp16")
    before = torch.get_float32_matmul_precision() if precision == "tf32" else None
    # A recorded CUDA graph would keep the address of a cached cast.
    with torch.autocast(device.type, DTYPES[precision] if is_half else None, is_half, cache_enabled=False):
        try:
            if before:
                torch.set_float32_matmul_precision("high")
            yield
        finally:
            if before:
                torch.set_float32_matmul_precision(before)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator raises an error of its own kind. The CPU's and the libraries' say it in words."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "bad_alloc")
    says_so = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


def free_memory() -> None:
    """Releases what a failed batch left behind, before a smaller one is tried."""
    gc.collect()
    torch.cuda.empty_cache()
