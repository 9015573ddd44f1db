"""A CUDA card that is not there. It counts the tensors that a real one would hold, and computes very little.

Its tensors are on `cuda:0` for torch and for the code under test, so autocast, autograd and every branch on
the device act as on a card. Each operation is intercepted before its kernel. Weights are *hollow*: they have
a shape and no content, and so has whatever is made from them. All else, such as audio, tokens and masks, is
computed on the processor. Mixing the two devices raises an error, and so does filling the card.

It changes torch for good, so it needs a process of its own, and Linux's build of torch for CUDA.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
CARD, HOST, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
# CUDA's allocator rounds every size up to a multiple of this.
BLOCK = 512
# On the host, a smaller result of hollow tensors is plain zeros.
MIN_HOLLOW_BYTES = 2**16
MAY_MIX_DEVICES = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Meter:
    """The bytes of the storages that are alive on one device."""

    def __init__(self, capacity: float = float("inf")) -> None:
        self.capacity, self.used, self.peak = capacity, 0, 0

    def count(self, storage: UntypedStorage) -> UntypedStorage:
        size = -(-storage.nbytes() // BLOCK) * BLOCK
        if self.used + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes.")
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._free, size).atexit = False
        return storage

    def _free(self, size: int) -> None:
        self.used -= size

    def reset_peak(self, *_: object) -> None:
        self.peak = self.used


def make_hollow(tensor: Tensor) -> Tensor:
    tensor.untyped_storage().is_hollow = True
    return tensor


def is_hollow(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "is_hollow")


@cache
def _is_view(func: Any) -> bool:
    """Whether it changes only how a storage is read, which needs no kernel."""
    may_copy = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return (func.is_view or torch.Tag.inplace_view in func.tags) and not may_copy


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _mapped(change: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """With each tensor changed, and lists as tuples."""
    if isinstance(value, kind):
        return change(value)
    return tuple([_mapped(change, one, kind) for one in value]) if isinstance(value, list | tuple) else value


def _layout(tensor: Tensor) -> tuple:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _over(storage: UntypedStorage, dtype: torch.dtype, offset: int, size: Any, stride: Any) -> Tensor:
    """A tensor on the storage's device."""
    if storage.device != CARD:
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)
    layout = {"dtype": dtype, "size": size, "stride": stride, "storage_offset": offset}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)


class _Output:
    """How to make one result of an operation on hollow tensors, from its twin on the meta device."""

    def __init__(self, twin: Tensor, inputs: list[Tensor]) -> None:
        storage = twin.untyped_storage()
        self.layout, self.num_bytes = _layout(twin), storage.nbytes()
        # The input that it is a view of, or that was changed in place.
        self.base = next((n for n, one in enumerate(inputs) if one.untyped_storage() is storage), None)
        self.is_base = self.base is not None and twin is inputs[self.base]


class PretendCard(TorchDispatchMode):
    """Inside it, torch has one card of `capacity` bytes. `host` counts only hollow tensors."""

    def __init__(self, capacity: float, *, has_bf16: bool, opened: dict[Any, Callable]) -> None:
        """`opened` has the Python bodies of operators whose temporaries are to be counted too."""
        super().__init__()
        self.card, self.host = Meter(capacity), Meter()
        self._opened, self._outputs = opened, {}
        self._stand_in_for_the_driver((8, 0) if has_bf16 else (7, 5))

    def _stand_in_for_the_driver(self, capability: tuple[int, int]) -> None:
        card = self.card
        _claim_a_context()
        torch._C._ensureCUDADeviceGuardSet()
        torch._C._set_only_lift_cpu_tensors(True)
        torch.autograd.set_multithreading_enabled(False)
        ignored = ("init", "_lazy_init", "set_device", "synchronize", "empty_cache", "set_rng_state_all")
        answers = dict.fromkeys(ignored)
        answers |= {"is_available": True, "device_count": 1, "current_device": 0, "is_bf16_supported": True}
        answers |= {"get_device_capability": capability, "get_per_process_memory_fraction": 1.0}
        answers |= {"get_device_name": "card", "get_rng_state_all": [], "is_current_stream_capturing": False}
        for name, answer in answers.items():
            setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        torch.cuda.device.__enter__ = torch.cuda.device.__exit__ = lambda *_: None
        torch.cuda.mem_get_info = lambda *_: (int(card.capacity) - card.used, int(card.capacity))
        torch.cuda.memory_allocated = torch.cuda.memory_reserved = lambda *_: card.used
        torch.cuda.max_memory_allocated = lambda *_: card.peak
        torch.cuda.reset_peak_memory_stats = card.reset_peak
        torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda _: None
        Tensor.pin_memory = lambda tensor: tensor
        torch._C._cuda_clearCublasWorkspaces = lambda: None
        F.scaled_dot_product_attention = _efficient_attention

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._opened:
            with self:
                return self._opened[func](*args, **kwargs)
        if _is_view(func):
            return func(*args, **kwargs)
        inputs = list(_tensors((*args, *kwargs.values())))
        num_on_card = sum(tensor.is_cuda for tensor in inputs)
        device = kwargs.get("device") or (CARD if num_on_card else HOST)
        may_be_mixed = 0 < num_on_card < len(inputs) and func.overloadpacket not in MAY_MIX_DEVICES
        if may_be_mixed and any(tensor.is_cpu and tensor.ndim for tensor in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        if device.type != "meta" and any(map(is_hollow, inputs)):
            return self._skip(func, args, kwargs, device.type == "cuda")
        if num_on_card or device.type == "cuda":
            return self._compute(func, args, kwargs, device.type == "cuda")
        return func(*args, **kwargs)

    def _on_card(self, num_bytes: int) -> UntypedStorage:
        # The address is never read.
        return self.card.count(torch._C._construct_storage_from_data_pointer(BLOCK, CARD, num_bytes))

    def _compute(self, func: Any, args: tuple, kwargs: dict, is_for_card: bool) -> Any:
        """A storage on the card keeps its `content` on the host."""
        twins, storages = {}, {}

        def twin_of(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            twin = _over(storage.content, *_layout(tensor)) if tensor.is_cuda else tensor
            twins[id(twin)], storages[id(twin.untyped_storage())] = (twin, tensor), storage
            return twin

        def original_of(twin: Tensor) -> Tensor:
            if id(twin) in twins:
                return twins[id(twin)][1]
            if (storage := storages.get(id(content := twin.untyped_storage()))) is None:
                if not is_for_card:
                    return twin
                storage = self._on_card(content.nbytes())
                storage.content = content
            return _over(storage, *_layout(twin))

        keywords = {name: HOST if name == "device" else _mapped(twin_of, v) for name, v in kwargs.items()}
        return _mapped(original_of, func(*_mapped(twin_of, args), **keywords))

    def _skip(self, func: Any, args: tuple, kwargs: dict, is_for_card: bool) -> Any:
        """Makes hollow results of the right shapes. What is changed in place stays as it is."""
        if not func._schema.returns:
            return None
        if func is aten._local_scalar_dense.default:
            return 0.0 if args[0].is_floating_point() else 0
        if func is aten.index.Tensor:  # The result's shape follows from what a mask holds.
            with self:
                masks = ((i is not None and i.dtype == torch.bool, i) for i in args[1])
                args = (
                    args[0],
                    [j for is_mask, i in masks for j in (i.nonzero().unbind(1) if is_mask else [i])],
                )
        inputs = list(_tensors((*args, *kwargs.values())))
        key = (func, _mapped(_layout, args), *kwargs, _mapped(_layout, [*kwargs.values()]))
        if key not in self._outputs:
            self._outputs[key] = _plan(func, args, kwargs)

        def make(output: _Output) -> Tensor:
            if output.is_base:
                return inputs[output.base]
            if output.base is not None:
                return _over(inputs[output.base].untyped_storage(), *output.layout)
            if is_for_card:
                return make_hollow(_over(self._on_card(output.num_bytes), *output.layout))
            # Pages of zeros take no memory until they are written.
            zeros = torch.from_numpy(np.zeros(output.num_bytes, np.uint8)).untyped_storage()
            if output.num_bytes < MIN_HOLLOW_BYTES:
                return _over(zeros, *output.layout)
            return make_hollow(_over(self.host.count(zeros), *output.layout))

        return _mapped(make, self._outputs[key], _Output)


@cache
def _claim_a_context() -> object:
    """Autograd asks torch's C++ `CUDAHooks` whether the card has a context, which only the driver could say.

    This gives that object a copy of its table of methods, with another answer. The result must be kept alive.
    """
    get_hooks = ctypes.CDLL("libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, slot = get_hooks(), ctypes.sizeof(ctypes.c_void_p)
    # Two slots of type information come first. Then two destructors, isBuilt, isAvailable, hasPrimaryContext.
    table = (ctypes.c_void_p * 128)(*(ctypes.c_void_p * 128).from_address(hooks[0] - 2 * slot))
    answer = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: True)
    table[2 + 4] = ctypes.cast(answer, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + 2 * slot
    return table, answer


def _plan(func: Any, args: tuple, kwargs: dict) -> Any:
    inputs = []

    def twin_of(tensor: Tensor) -> Tensor:
        inputs.append(_over(UntypedStorage(tensor.untyped_storage().nbytes(), device=META), *_layout(tensor)))
        return inputs[-1]

    twins = _mapped(twin_of, args)
    keywords = {name: META if name == "device" else _mapped(twin_of, v) for name, v in kwargs.items()}
    return _mapped(lambda twin: _Output(twin, inputs), func(*twins, **keywords))


def _efficient_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    """The kernel that every card has. torch would ask the driver which to take."""
    if torch.is_autocast_enabled("cuda"):
        queries, keys, values = (x.to(torch.get_autocast_dtype("cuda")) for x in (queries, keys, values))
    if mask is not None:
        mask = mask.to(queries.dtype).expand(*queries.shape[:3], keys.shape[2])
    attend = aten._scaled_dot_product_efficient_attention
    return attend(queries, keys, values, mask, torch.is_grad_enabled(), is_causal=is_causal)[0]
