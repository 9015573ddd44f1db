"""Builds an ONNX graph node by node from a network's weights, in fp32 or int8, and saves it.

Nothing is traced, so a model of any size is written in seconds, whatever torch's exporters support.
A value is known by its name. Activations are (time, width), since sherpa-onnx decodes one clip at a time.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

# The first that has LayerNormalization, so that the older onnxruntime of a phone's build runs it too.
_OPSET, _IR_VERSION = 17, 8
_ONNXRUNTIME = "com.microsoft"
# A protobuf message holds 2 GiB. Past this, the weights go into a file beside the graph.
_MAX_INLINE_BYTES = 2_000_000_000
# Smaller tensors stay in the graph, which needs shapes to load. The others start on a page, to be mapped.
_PAGE = 4096
# In int8, each run of this many weights has its own scale, and so has each run of a layer's input.
# One scale for a whole input, as in onnxruntime's dynamic quantisation, is lost on Whisper's few huge values.
_BLOCK, _ZERO_POINT = 32, 128
# As the end of a slice: to the last element.
END = 2**62


class Graph:
    """An ONNX graph in the making. Layers are named as in `weights`, which is a network's state dict."""

    def __init__(self, weights: Mapping[str, Tensor], *, int8: bool) -> None:
        self._weights, self._int8 = weights, int8
        self._tensors: dict[str, np.ndarray] = {}
        self._nodes: list[dict[str, Any]] = []
        self._inputs: list[tuple[str, type, Sequence[int | str]]] = []
        self._outputs: list[tuple[str, type, Sequence[int | str]]] = []

    def input(self, name: str, shape: Sequence[int | str], dtype: type = np.float32) -> str:
        """A word in `shape` is a size that varies. sherpa-onnx passes inputs by their order."""
        self._inputs.append((name, dtype, shape))
        return name

    def output(self, value: str, name: str, shape: Sequence[int | str], dtype: type = np.float32) -> None:
        self._nodes.append({"op_type": "Identity", "inputs": [value], "outputs": [name]})
        self._outputs.append((name, dtype, shape))

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node, and returns its output. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"{kind}_{len(self._nodes)}"
        self._nodes.append({"op_type": kind, "inputs": names, "outputs": [output], **attributes})
        return output

    def _constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"constant_{len(self._tensors)}"
        self._tensors[name] = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return name

    # Shapes

    def size(self, x: str, axis: int) -> str:
        """(1,): the length of one axis."""
        return self.op("Shape", x, start=axis, end=axis + 1)

    def join(self, *parts: Any, axis: int = 0) -> str:
        return self.op("Concat", *parts, axis=axis)

    def slice(self, x: str, axis: int, start: int | str, end: int | str) -> str:
        """A bound that is a name has the shape (1,)."""
        bounds = (bound if isinstance(bound, str) else [bound] for bound in (start, end))
        return self.op("Slice", x, *bounds, [axis])

    def count(self, start: Any, end: Any, step: int = 1) -> str:
        """As `range`, for bounds of the shape (1,)."""
        return self.op("Range", self.op("Squeeze", start), self.op("Squeeze", end), step)

    def cast(self, x: str, dtype: type) -> str:
        from onnx.helper import np_dtype_to_tensor_dtype

        return self.op("Cast", x, to=np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def split_heads(self, x: str, num_heads: int, *, transposed: bool = False) -> str:
        """(time, width) -> (heads, time, head width), or with the last two `transposed`."""
        order = [1, 2, 0] if transposed else [1, 0, 2]
        return self.op("Transpose", self.op("Reshape", x, [0, num_heads, -1]), perm=order)

    # Weights

    def weight(self, name: str) -> str:
        """The tensor as it is, in fp32. One that the network lacks is an optional input left out."""
        if name not in self._weights:
            return ""
        self._tensors[name] = self._array(name)
        return name

    def _array(self, name: str) -> np.ndarray:
        return self._weights[name].detach().float().cpu().numpy()

    def _quantized(self, name: str, *, centred: bool = False) -> tuple[str, str]:
        """A matrix as bytes (rows, blocks, block size), and their scales (rows, blocks).

        If `centred`, its mean row is left out. That is most of each of Whisper's embeddings.
        """
        if f"{name}.int8" not in self._tensors:
            matrix = self._array(name).reshape(len(self._weights[name]), -1)
            if centred:
                matrix = matrix - matrix.mean(axis=0)
            blocks = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % _BLOCK))).reshape(len(matrix), -1, _BLOCK)
            scales = np.maximum(np.abs(blocks).max(axis=2) / 127, np.finfo(np.float32).tiny)
            blocks /= scales[..., None]
            self._tensors[f"{name}.int8"] = (blocks.round() + _ZERO_POINT).astype(np.uint8)
            self._tensors[f"{name}.scales"] = scales
        return f"{name}.int8", f"{name}.scales"

    # Layers

    def product(self, x: str, weight: str, bias: str, *, is_logits: bool = False) -> str:
        """`x @ weight.T + bias`. The weight may be that of a convolution with a kernel of one.

        Logits may come out all shifted alike, which changes no probability.
        """
        rows, columns = self._weights[weight].shape[:2]
        if not self._int8:
            self._tensors[weight] = self._array(weight).reshape(rows, columns)
            return self.op("Gemm", x, weight, self.weight(bias), transB=1)
        # Accuracy level 4 multiplies in int8.
        layout = {"K": columns, "N": rows, "bits": 8, "block_size": _BLOCK, "accuracy_level": 4}
        y = self.op(
            "MatMulNBits", x, *self._quantized(weight, centred=is_logits), domain=_ONNXRUNTIME, **layout
        )
        return self.op("Add", y, self.weight(bias)) if bias in self._weights else y

    def linear(self, x: str, layer: str) -> str:
        return self.product(x, f"{layer}.weight", f"{layer}.bias")

    def embedding(self, ids: str, table: str) -> str:
        """(time,) -> (time, width). A table that is also the output layer's is stored once."""
        if not self._int8:
            return self.op("Gather", self.weight(table), ids)
        blocks, scales = (self.op("Gather", part, ids) for part in self._quantized(table, centred=True))
        values = self.op("Sub", self.cast(blocks, np.float32), float(_ZERO_POINT))
        rows = self.op("Flatten", self.op("Mul", values, self.op("Unsqueeze", scales, [2])))
        mean = self._array(table).mean(axis=0)
        return self.op("Add", self.slice(rows, 1, 0, len(mean)), mean)

    def convolution(self, x: str, layer: str, *, stride: int = 1, groups: int = 1) -> str:
        """Centred, on (1, channels, ...). Convolutions hold few of the weights, and stay in fp32."""
        kernel = self._weights[f"{layer}.weight"].shape[2:]
        shape = {"pads": [size // 2 for size in kernel] * 2, "strides": [stride] * len(kernel)}
        return self.op("Conv", x, *self._affine(layer), group=groups, **shape)

    def _affine(self, layer: str) -> tuple[str, str]:
        return self.weight(f"{layer}.weight"), self.weight(f"{layer}.bias")

    def norm(self, x: str, layer: str) -> str:
        return self.op("LayerNormalization", x, *self._affine(layer))

    def batch_norm(self, x: str, layer: str) -> str:
        statistics = (self.weight(f"{layer}.running_{name}") for name in ("mean", "var"))
        return self.op("BatchNormalization", x, *self._affine(layer), *statistics)

    def activation(self, x: str, name: str) -> str:
        if name == "relu":
            return self.op("Relu", x)
        if name == "silu":
            return self.op("Mul", x, self.op("Sigmoid", x))
        # GELU, in the order that onnxruntime fuses.
        gate = self.op("Add", self.op("Erf", self.op("Div", x, math.sqrt(2))), 1.0)
        return self.op("Mul", self.op("Mul", x, gate), 0.5)

    def feed_forward(self, x: str, layer: str, activation: str) -> str:
        """With the norm that comes before it."""
        inner = self.linear(self.norm(x, f"{layer}_norm"), f"{layer}.up")
        return self.linear(self.activation(inner, activation), f"{layer}.down")

    def scores(self, queries: str, keys: str, num_heads: int, width: int) -> str:
        """Queries (time, width) and keys (heads, head width, frames) -> (heads, time, frames)."""
        scaled = self.op("Mul", queries, (width // num_heads) ** -0.5)
        return self.op("MatMul", self.split_heads(scaled, num_heads), keys)

    def attend(self, scores: str, values: str, layer: str) -> str:
        """Scores (heads, time, frames) and values (heads, frames, head width) -> (time, width)."""
        mixed = self.op("MatMul", self.op("Softmax", scores), values)
        return self.linear(self.op("Flatten", self.op("Transpose", mixed, perm=[1, 0, 2])), f"{layer}.out")

    def save(self, path: Path, metadata: Mapping[str, object]) -> None:
        """Weights that are too large for one file go into another, with the suffix `.weights`."""
        from onnx import helper

        def described(name: str, dtype: type, shape: Sequence[int | str]) -> Any:
            return helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
            )

        inputs, outputs = ([described(*value) for value in end] for end in (self._inputs, self._outputs))
        graph = helper.make_graph(
            [helper.make_node(**node) for node in self._nodes], path.stem, inputs, outputs
        )
        opsets = [helper.make_opsetid("", _OPSET), *[helper.make_opsetid(_ONNXRUNTIME, 1)] * self._int8]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="nemo_like"
        )
        helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
        is_large = sum(array.nbytes for array in self._tensors.values()) > _MAX_INLINE_BYTES
        for name, array in self._tensors.items():
            data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=data_type)
            if is_large and array.nbytes >= _PAGE:
                _store_apart(tensor, array, path.with_suffix(".weights"))
            else:
                tensor.raw_data = array.tobytes()
        path.write_bytes(model.SerializeToString())


def _store_apart(tensor: Any, array: np.ndarray, path: Path) -> None:
    """Appends `array` to the file. onnx's own way would first copy all the weights into the message."""
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _PAGE))
        for key, value in {"location": path.name, "offset": file.tell(), "length": array.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        file.write(array.tobytes())
    tensor.data_location = tensor.EXTERNAL
