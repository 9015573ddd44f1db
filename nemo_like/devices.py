"""Chooses the device and the number format to compute in, and tells how much memory a device has left."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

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
_OUT_OF_MEMORY_SIGNS = (
    *("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory", "bad alloc"),
    # cuBLAS, cuDNN and cuFFT allocate outside torch.
    *("alloc failed", "allocation failed", "not initialized when calling `cublascreate"),
    # cuDNN passes over each way to convolve whose workspace does not fit.
    *("unable to find an engine", "unable to find a valid cudnn algorithm"),
    "invalid buffer size",  # Apple's GPU.
)


def pick_device(name: str | torch.device) -> torch.device:
    """`auto` is CUDA if there is a card, for training too. Any other name is tried at once, to fail early.

    Apple's GPU must be asked for. It is untested, and keeps buffers for each new shape of a batch.
    """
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
    with ExitStack() as stack:
        # A recorded CUDA graph would keep the address of a cached cast.
        dtype = DTYPES[precision] if is_half else None
        stack.enter_context(torch.autocast(device.type, dtype, is_half, cache_enabled=False))
        stack.enter_context(without_cudnn_attention)
        if precision == "tf32":
            stack.enter_context(restoring_fp32_precision())
            torch.set_float32_matmul_precision("high")
        yield


class _WithoutCudnnAttention:
    """Keeps attention to the flash and memory-efficient kernels.

    From the H100 on, torch prefers cuDNN's, which builds a plan for each new shape. That can take a second,
    and most batches bring a new shape. The switch is global, so it stays off until the last thread leaves.
    """

    def __init__(self) -> None:
        self._lock, self._depth, self._was_enabled = threading.Lock(), 0, True

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
            torch.backends.cuda.enable_cudnn_sdp(False)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                torch.backends.cuda.enable_cudnn_sdp(self._was_enabled)


without_cudnn_attention = _WithoutCudnnAttention()


def prefer_tf32() -> None:
    """Has fp32 products on CUDA use TF32, unless the caller has asked torch for exact ones.

    It always sets the precision, so that Lightning can read it: see `restoring_fp32_precision`.
    """
    is_exact = getattr(torch.backends.cuda.matmul, "fp32_precision", None) == "ieee"
    torch.set_float32_matmul_precision("highest" if is_exact else "high")


@contextmanager
def restoring_fp32_precision() -> Iterator[None]:
    """Puts the precision of fp32 products back as the caller had it, in whichever way that was set.

    From 2.9 on, torch has `fp32_precision` beside `set_float32_matmul_precision`. The older call sets both,
    but reading its value raises where only the newer one has been set.
    """
    backends: Any = torch.backends
    matmuls = [backends.cuda.matmul, backends.mkldnn.matmul] if hasattr(backends, "fp32_precision") else []
    newer = [matmul.fp32_precision for matmul in matmuls]

    def restore_newer() -> None:
        for matmul, precision in zip(matmuls, newer, strict=True):
            # One that only followed `torch.backends.fp32_precision` goes on doing so.
            matmul.fp32_precision = "none"
            if matmul.fp32_precision != precision:
                matmul.fp32_precision = precision

    for matmul in matmuls:
        matmul.fp32_precision = "ieee"
    older = torch.get_float32_matmul_precision()
    restore_newer()
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        restore_newer()


def free_bytes(device: torch.device) -> int | None:
    """What this process can still allocate on a card. None for a device that shares the host's memory."""
    if device.type != "cuda":
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    free, total = torch.cuda.mem_get_info(index)
    limit = torch.cuda.get_per_process_memory_fraction(index) * total
    # What torch has reserved and does not use is free too.
    return int(min(free + torch.cuda.memory_reserved(index), limit)) - torch.cuda.memory_allocated(index)


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's allocator for a card raises an error of its own kind. The others say it in words."""
    text = str(error).lower().replace("_", " ")
    says_so = isinstance(error, RuntimeError | OSError) and any(sign in text for sign in _OUT_OF_MEMORY_SIGNS)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


def free_memory() -> None:
    """Releases what a failed batch left behind, before a smaller one is tried."""
    gc.collect()
    torch.cuda.empty_cache()
