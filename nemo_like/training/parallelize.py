"""Ways to train a larger model, or the same one faster: activation checkpointing, `torch.compile` and FSDP2.

Each is applied a layer at a time to a finished network. None wraps a layer, so the weights keep their names,
and a checkpoint is the same whichever were used.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from nemo_like.devices import is_out_of_memory
from nemo_like.errors import InputError, first_line
from nemo_like.nn.decoder import DecoderLayer
from nemo_like.nn.network import EncoderDecoder

# A kind of layer has a graph for one row and for several, for each kind of mask, and frozen and not.
# A decoder layer's index is a constant in its graph, so each has its own.
_GRAPHS_PER_LAYER = 32


def _layers_of(network: nn.Module) -> list[nn.Module]:
    """The members of every list named `layers`, which is how an encoder of your own marks its layers."""
    lists = (module for name, module in network.named_modules() if name.endswith(".layers"))
    return [layer for layers in lists if isinstance(layers, nn.ModuleList) for layer in layers]


# Activation checkpointing.


def set_activation_checkpointing(network: nn.Module, is_on: bool) -> None:
    """Each layer keeps only its input, and is run again in the backward pass. Off also undoes compiling."""
    for layer in _layers_of(network):
        vars(layer).pop("forward", None)
        if is_on:
            vars(layer)["forward"] = partial(_checkpointed_forward, layer)


def _checkpointed_forward(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    forward = partial(type(layer).forward, layer, **keywords)
    if not torch.is_grad_enabled():
        return forward(*arguments)
    contexts = lambda: (nullcontext(), steady_statistics(layer))  # noqa: E731
    return checkpoint(forward, *arguments, use_reentrant=False, context_fn=contexts)


@contextmanager
def steady_statistics(module: nn.Module) -> Iterator[None]:
    """Batch norm computes as usual, and its running statistics learn nothing."""
    norms = {norm: norm.momentum for norm in module.modules() if isinstance(norm, _BatchNorm)}
    for norm in norms:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in norms.items():
            norm.momentum = momentum


# Compiling.


def compile_layers(network: nn.Module, *, checkpointing: bool, backend: Any = "inductor") -> None:
    """Compiles each layer for training, with its own form of activation checkpointing if that is asked for.

    Layers of one kind share a graph, so the wait does not grow with the depth, and FSDP's hooks stay outside
    it. Shapes are dynamic: a new length compiles nothing, and nothing is padded to fit a graph.
    """
    set_activation_checkpointing(network, False)
    layers = _layers_of(network)
    compiled = torch.compile(
        _checkpointed if checkpointing else _plain, backend=backend, fullgraph=True, dynamic=True
    )
    for layer in layers:
        vars(layer)["forward"] = partial(_compiled_forward, layer, compiled, _GRAPHS_PER_LAYER * len(layers))


def _compiled_forward(
    layer: nn.Module, compiled: Callable[..., Any], limit: int, *arguments: Any, **keywords: Any
) -> Any:
    # Validation decodes, a token at a time, in shapes that training never has.
    if not (layer.training and torch.is_grad_enabled()):
        return _plain(layer, *arguments, **keywords)
    from torch._dynamo import config, exc
    from torch.fx.experimental import _config as shape_config

    try:
        with (
            # DDP would cut up the graphs to overlap them with its transfers, which a layer is too small for.
            config.patch(cache_size_limit=limit, accumulated_cache_size_limit=limit, optimize_ddp=False),
            # Sizes that happen to be equal in the first batch must not be taken to be so always.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return compiled(layer, *arguments, **keywords)
    except exc.TorchDynamoException as error:
        if is_out_of_memory(error):
            raise
        cause = first_line(getattr(error, "inner_exception", error))
        raise InputError(
            f"{type(layer).__name__} could not be compiled ({cause}). Set model.compile=false."
        ) from error


def _plain(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    return type(layer).forward(layer, *arguments, **keywords)


def _checkpointed(layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """The compiler repeats only the arithmetic, so batch norm's statistics move once."""
    return checkpoint(_plain, layer, *arguments, use_reentrant=False, **keywords)


# FSDP2: each rank trains a shard of the weights.


def is_sharded(network: nn.Module) -> bool:
    return isinstance(network, FSDPModule)


def sharded(network: EncoderDecoder, mesh: DeviceMesh) -> EncoderDecoder:
    """A sharded copy. The original stays whole, since each rank decodes for another number of steps."""
    if is_sharded(network):
        return network
    network = copy.deepcopy(network)
    for layer in _layers_of(network):
        if isinstance(layer, DecoderLayer):
            # These two are called before their layer is, when its weights are not gathered.
            fully_shard(layer.cross_attention.key, mesh=mesh)
            fully_shard(layer.cross_attention.value, mesh=mesh)
        fully_shard(layer, mesh=mesh)
    fully_shard(network, mesh=mesh)
    return network


def whole(tensor: Tensor) -> Tensor:
    """The tensor with all its shards. If it has any, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def copy_weights(source: nn.Module, target: nn.Module) -> None:
    """Gathers `source` into the whole `target`. Batch norm's statistics are the first rank's, as in DDP."""
    targets = target.state_dict()
    for name, tensor in source.state_dict().items():
        if not isinstance(tensor, DTensor):
            distributed.broadcast(tensor, src=0)
        targets[name].copy_(whole(tensor))


class ShardedStrategy(ModelParallelStrategy):
    """The strategy of `trainer=fsdp`: FSDP2, with checkpoints that are whole and like any other run's.

    Lightning's own sharded checkpoints bypass `CheckpointIO`, and their optimiser state has other keys.
    """

    def __init__(self, num_ranks: int) -> None:
        # Left to itself, it would split the tensors' maths among a node's devices.
        super().__init__(
            data_parallel_size=num_ranks, tensor_parallel_size=1, save_distributed_checkpoint=False
        )

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def _gathered(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """One at a time, so that no device holds them all. Only the first rank keeps them."""
        gathered = ((name, whole(tensor)) for name, tensor in tensors.items())
        return {name: tensor.cpu() for name, tensor in gathered if self.is_global_zero}

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return self._gathered(self.lightning_module.state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        state = optimizer.state_dict()
        return state | {
            "state": {index: self._gathered(own) for index, own in sorted(state["state"].items())}
        }

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        own = self.lightning_module.state_dict()
        weights = {
            name: _sharded_like(tensor, own[name]) for name, tensor in checkpoint["state_dict"].items()
        }
        self.lightning_module.load_state_dict(weights, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state = {
                index: {name: _sharded_like(tensor, parameters[index]) for name, tensor in own.items()}
                for index, own in sorted(stored["state"].items())
            }
            optimizer.load_state_dict(stored | {"state": state})


def _sharded_like(tensor: Tensor, reference: Tensor) -> Tensor:
    if not isinstance(reference, DTensor) or tensor.shape != reference.shape:
        return tensor
    return distribute_tensor(tensor, reference.device_mesh, reference.placements)
