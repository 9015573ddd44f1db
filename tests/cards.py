"""Stand-ins on the CPU for what is particular to a CUDA card: its graphs, and the cost of waiting for it."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_like.decoding import cuda_graph

aten = torch.ops.aten
# These wait for the card or copy from the host, and CUDA refuses to record them.
UNRECORDABLE = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh, aten.is_nonzero)


class Graph(TorchDispatchMode):
    """As CUDA's, it changes nothing while it records, and then repeats its kernels on the same tensors."""

    def __init__(self):
        super().__init__()
        self.kernels, self.overwritten, self.num_replays = [], [], 0

    def __torch_dispatch__(self, kernel, types, arguments=(), keywords=None):
        assert kernel.overloadpacket not in UNRECORDABLE
        if kernel._schema.is_mutable:
            self.overwritten.append((arguments[0], arguments[0].clone()))
        result = kernel(*arguments, **keywords or {})
        self.kernels.append((kernel, arguments, keywords or {}, result))
        return result

    @contextmanager
    def recording(self, **_):
        with self:
            yield
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def replay(self):
        self.num_replays += 1
        with torch._C.DisableTorchFunctionSubclass(), torch.autocast("cpu", enabled=False):
            for kernel, arguments, keywords, result in self.kernels:
                for old, new in zip(*map(tree_leaves, (result, kernel(*arguments, **keywords))), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def played_graphs():
    """Decoding on the CPU takes a card's path. Gives the graphs that it records."""
    graphs = []
    stand_ins = {
        "CUDAGraph": lambda: graphs.append(Graph()) or graphs[-1],
        "graph": Graph.recording,
        "device": nullcontext,
        "stream": nullcontext,
        "current_stream": mock.Mock(),
    }
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.multiple(cuda_graph, _has_graphs=lambda _: True, _side_stream=mock.Mock()),
    ):
        yield graphs


class OnCard(torch.Tensor):
    """Counts the calls that would wait for a card. What is computed from it is on the card too."""

    num_waits = 0
    READS = ("tolist", "item", "numpy", "nonzero", "cpu", "__bool__", "__float__", "__int__", "__index__")

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        cls.num_waits += name in cls.READS
        result = super().__torch_function__(function, types, arguments, keywords)
        return result.as_subclass(torch.Tensor).clone() if name == "cpu" else result
