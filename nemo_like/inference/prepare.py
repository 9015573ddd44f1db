"""Makes a model ready for a decoding job: on its device, in its precision, and compiled if that is asked."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nemo_like.decoding.cuda_graph import Step, decoder_step
from nemo_like.devices import DTYPES, PRECISIONS, has_amx, has_fast_bf16, pick_device
from nemo_like.errors import InputError, first_line, require_choice
from nemo_like.files import PathLike
from nemo_like.formats.load import load_model
from nemo_like.formats.weights import release_file_pages
from nemo_like.logging import warn
from nemo_like.model import Model
from nemo_like.nn.cpu import is_ours
from nemo_like.nn.cpu.quantize import inference_copy, weight_limit
from nemo_like.nn.network import EncoderDecoder

# In a narrower network, converting the inputs of a product costs what the product saves.
_MIN_WIDTH_TO_CONVERT = 256
# The embedding is read in parts, as it can be half of the weights.
_ROWS_AT_ONCE = 8192


def ready_model(model: Model | PathLike, device: str | torch.device | None) -> Model:
    """Loads the model if it is a name, and moves it. With no device, a loaded model stays where it is."""
    if isinstance(model, Model) and device is None:
        return model
    chosen = pick_device(device or "auto")
    loaded = model if isinstance(model, Model) else load_model(model)
    loaded.network.to(chosen)
    return loaded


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
    if device.type != "cpu" or not is_fp32 or model.network.decoder.config.width < _MIN_WIDTH_TO_CONVERT:
        return "fp32"
    # Other bf16 hardware than AMX gains less than int8 does.
    if not has_amx() and not compile and weight_limit():
        return "int8"
    return "bf16" if has_fast_bf16(device) else "fp32"


@dataclass(eq=False, repr=False, kw_only=True)
class PreparedModel(Model):
    """A model whose network is made for one decoding job. It does not follow later changes to `source`."""

    source: Model
    # Never `auto`.
    precision: str
    compiled_step: Step | None = None


def source_of(model: Model) -> Model:
    """The model itself, or the one that it was prepared from."""
    return model.source if isinstance(model, PreparedModel) else model


_QUANTIZING = threading.Lock()
_QUANTIZED: WeakKeyDictionary[EncoderDecoder, tuple[list[int], Tensor, EncoderDecoder]] = WeakKeyDictionary()


def _sum_and_release(network: EncoderDecoder) -> Tensor:
    """The sum of each row of the weights. They are left in their file, since int8 reads few of them."""
    sums = []
    for parameter in network.parameters():
        for rows in torch.atleast_1d(parameter).split(_ROWS_AT_ONCE):
            sums.append(rows.sum(dim=-1).flatten().float())
            release_file_pages(rows)
    return torch.cat(sums)


@torch.no_grad()
def _quantized(network: EncoderDecoder) -> EncoderDecoder:
    """Quantising costs as much as a clip does, so the copy is kept until the weights change.

    That is told from their content, since a write through `.data` or NumPy leaves no other trace.
    """
    parts = [id(module) for module in network.modules()]
    sums = _sum_and_release(network)
    kept = _QUANTIZED.pop(network, None)
    if kept is None or kept[0] != parts or not torch.equal(kept[1], sums):
        del kept
        copy = inference_copy(network, torch.int8)
        kept = (parts, _sum_and_release(network), copy)
    _QUANTIZED[network] = kept
    return kept[2]


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo.exc import BackendCompilerFailed

    fast = torch.compile(function, dynamic=True)

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return fast(*arguments, **keywords)
        except BackendCompilerFailed as error:
            cause = first_line(error.inner_exception)
            raise InputError(f"torch could not compile the model ({cause}). Leave out --compile.") from error

    return call


def prepare(model: Model, precision: str, compile: bool = False) -> PreparedModel:
    """`model` is not changed. In fp32 and not compiled, the result shares its network."""
    model = source_of(model)
    precision, network, step = choose_precision(model, precision, compile), model.network, None
    if precision == "int8":
        with _QUANTIZING:
            network = _quantized(network)
    elif compile or DTYPES[precision] != torch.float32:
        network = inference_copy(network, DTYPES[precision])
    if compile:
        # The layers are alike, so they share one graph.
        for layer in getattr(network.encoder, "layers", ()) if is_ours(network.encoder) else ():
            if is_ours(layer):
                layer.forward = _compiled(layer.forward)
        step = _compiled(decoder_step)
    parts = {item.name: getattr(model, item.name) for item in fields(Model)}
    parts["network"] = network
    return PreparedModel(**parts, source=model, precision=precision, compiled_step=step)
