"""What this processor can do in bf16."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from nemo_like.errors import InputError, first_line


def _says(name: str) -> bool:
    """These checks are private, so a later torch may lack one."""
    return getattr(torch.cpu, name, bool)()


@cache
def has_bf16() -> bool:
    return _says("_is_amx_tile_supported") or _says("_is_avx512_bf16_supported")


@cache
def has_amx() -> bool:
    """A virtual machine can list it, and still refuse its use."""
    return _says("_is_amx_tile_supported") and _says("_init_amx")


DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.int8,
}

PRECISIONS = ("auto", *DTYPES)


def pick_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error).split(". ")[0]
        raise InputError(f"The device {name} cannot be used ({cause}). Choose auto, cpu or cuda:N.") from None
    return device


def has_fast_bf16(device: torch.device) -> bool:
    """Without hardware for it, bf16 is emulated and far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and has_bf16()


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator raises an error of its own kind. The CPU's and the libraries' say it in words."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "bad_alloc")
    says_so = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """int8 is the network's own doing. All around its products stays in fp32."""
    is_half = precision in ("bf16", "fp16")
    before = torch.get_float32_matmul_precision() if precision == "tf32" else None
    # A recorded graph would keep the address of a cached cast.
    with torch.autocast(device.type, DTYPES[precision] if is_half else None, is_half, cache_enabled=False):
        try:
            if before:
                torch.set_float32_matmul_precision("high")
            yield
        finally:
            if before:
                torch.set_float32_matmul_precision(before)
