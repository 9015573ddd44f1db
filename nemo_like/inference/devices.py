"""Which device and number format to compute in."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nemo_like.errors import InputError, first_line, require_choice
from nemo_like.files import PathLike
from nemo_like.formats.load import load_model
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.nn.instructions import has_amx, has_bf16
from nemo_like.nn.int8 import weight_limit

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.int8,
}
PRECISIONS = ("auto", *DTYPES)
# In a narrower network, converting the inputs of a product costs what the product saves.
_MIN_WIDTH_TO_LOWER = 256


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


def ready_model(model: Model | PathLike, device: str | torch.device | None) -> Model:
    """With no device, a loaded model stays where it is."""
    if isinstance(model, Model) and device is None:
        return model
    chosen = pick_device(device or "auto")
    loaded = model if isinstance(model, Model) else load_model(model)
    loaded.network.to(chosen)
    return loaded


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


def choose_precision(model: Model, precision: str, compile: bool = False) -> str:
    """What `auto` stands for, or `precision` if the model's device has it."""
    require_choice("precision", precision, PRECISIONS)
    device = model.device
    is_fp32 = model.network.decoder.embedding.dtype == torch.float32
    if precision == "int8" and not is_fp32:
        raise InputError("int8 is made from fp32 weights. Choose --precision auto for this network.")
    if precision == "tf32" and device.type != "cuda":
        raise InputError("tf32 needs a CUDA device. Choose --precision auto or fp32.")
    if precision == "int8":
        if compile:
            raise InputError("int8 cannot be compiled. Leave out --compile, or choose --precision auto.")
        if device.type == "cpu" and weight_limit():
            return precision
        warn("int8 needs an x86 processor with AVX2, so the precision is chosen for this device instead.")
    elif precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if has_fast_bf16(device) else "fp16"
    # A network that its user has cast runs as it is, which is what `fp32` does.
    if device.type != "cpu" or not is_fp32 or model.network.decoder.config.width < _MIN_WIDTH_TO_LOWER:
        return "fp32"
    # Other bf16 hardware than AMX gains less than int8 does.
    if not has_amx() and not compile and weight_limit():
        return "int8"
    return "bf16" if has_fast_bf16(device) else "fp32"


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
