"""Puts a model on a card to decode with, so that the card holds its weights once, and in half precision."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from nemo_like.devices import DTYPES, free_memory, has_fast_bf16, is_out_of_memory
from nemo_like.model import Model
from nemo_like.nn.cpu import is_ours
from nemo_like.nn.network import EncoderDecoder

Item = TypeVar("Item")
Result = TypeVar("Result")


def decoding_type(device: torch.device) -> torch.dtype:
    """The type that decoding on this device would round the matrices to anyway."""
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if has_fast_bf16(device) else torch.float16


def held_precision(model: Model) -> str:
    """The half precision that the model has weights in, since any other would need a copy, or else `auto`."""
    held = {parameter.dtype for parameter in model.network.parameters()}
    return next((name for name in ("bf16", "fp16") if DTYPES[name] in held), "auto")


def matrix_names(network: nn.Module) -> set[str]:
    """The weights of the linear layers. A user's own module may use its layers outside autocast."""
    return {
        f"{path}.{name}.weight"
        for path, parent in network.named_modules()
        for name, child in parent.named_children()
        if is_ours(parent) and type(child) is nn.Linear
    }


def network_on(
    device: torch.device, network: EncoderDecoder, weights: Mapping[str, Tensor]
) -> EncoderDecoder:
    """A network like this one, with `weights`. Those that are on the device already are shared."""
    matrices, dtype, memo = matrix_names(network), decoding_type(device), {}
    for name, own in network.state_dict(keep_vars=True).items():
        if (tensor := weights[name].detach()).device != device:
            tensor = tensor.to(device, dtype if name in matrices else tensor.dtype)
        memo[id(own)] = nn.Parameter(tensor, requires_grad=False) if isinstance(own, nn.Parameter) else tensor
    return copy.deepcopy(network, memo).to(device).eval()


def model_on(device: torch.device, model: Model) -> Model:
    """The model itself if it is there. Otherwise a copy, which the device holds until it is dropped."""
    if model.device == device:
        return model
    return dataclasses.replace(model, network=network_on(device, model.network, model.network.state_dict()))


def host_copy(model: Model, device: torch.device) -> Model:
    """A copy that stays as it is while `model` trains, in the types that `model_on(device, ...)` gives."""
    host, matrices = torch.device("cpu"), matrix_names(model.network)
    weights = {
        name: tensor.to(
            host, decoding_type(device) if name in matrices and device != host else None, copy=True
        )
        for name, tensor in model.network.state_dict().items()
    }
    return dataclasses.replace(model, network=network_on(host, model.network, weights))


def within_memory(work: Callable[[Sequence[Item]], Sequence[Result]], batch: Sequence[Item]) -> list[Result]:
    """The results of `work` on the batch, or on its halves in turn if memory runs out."""
    try:
        return list(work(batch))
    except (RuntimeError, MemoryError) as error:
        if len(batch) < 2 or not is_out_of_memory(error):
            raise
    # Only here, past the handler, has the traceback let go of the attempt's tensors.
    free_memory()
    middle = len(batch) // 2
    return within_memory(work, batch[:middle]) + within_memory(work, batch[middle:])
