"""Writes whisper.cpp's model file.

It has a header of sizes, the mel filters, the bytes of each text token, and then the tensors by OpenAI's
names. Every number is little-endian.
"""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from nemo_like.formats.whisper_hf import MEL_FILTERS
from nemo_like.formats.whisper_openai import dimensions, openai_weights
from nemo_like.model import Model

_MAGIC = int.from_bytes(b"ggml")
_HEADER = (
    "n_vocab",
    *(f"n_{side}_{size}" for side in ("audio", "text") for size in ("ctx", "state", "head", "layer")),
    "n_mels",
)
# A quantised row is cut into blocks of this many weights, each with a scale of its own in fp16.
BLOCK_SIZE = 32
# The version of the blocks' layout, which a quantised file adds to its type, in thousands.
_BLOCK_VERSION = 2 * 1000


def _levels(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """blocks: (count, 32). scales: (count, 1), rounded as they are stored. The nearest multiple of each."""
    return np.rint(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales != 0))


def _q8_0(weights: np.ndarray) -> np.ndarray:
    """Each block is its scale and 32 signed bytes."""
    blocks = weights.reshape(-1, BLOCK_SIZE)
    scales = (np.abs(blocks).max(axis=1, keepdims=True) / 127).astype("<f2")
    levels = _levels(blocks, scales).clip(-127, 127).astype(np.int8)
    return np.hstack([scales.view(np.uint8), levels.view(np.uint8)])


def _q5_0(weights: np.ndarray) -> np.ndarray:
    """Each block is its scale, the top bits of 32 levels from -16 to 15, and their other four bits."""
    blocks = weights.reshape(-1, BLOCK_SIZE)
    # The scale's sign gives the one spare level, -16, to the largest weight.
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    scales = (largest / -16).astype("<f2")
    levels = (_levels(blocks, scales).clip(-16, 15) + 16).astype(np.uint8)
    top_bits = np.packbits(levels >> 4, axis=1, bitorder="little")
    # A byte pairs a weight of the block's first half with the same one of its second.
    first, second = np.hsplit(levels & 15, 2)
    return np.hstack([scales.view(np.uint8), top_bits, first | second << 4])


class NumberFormat(NamedTuple):
    """A way to store weights, with ggml's numbers for a tensor of it and for a file that is mostly of it."""

    tensor_type: int
    file_type: int
    encode: Callable[[np.ndarray], np.ndarray]


NUMBER_FORMATS = {
    "fp32": NumberFormat(0, 0, lambda weights: weights.astype("<f4")),
    "fp16": NumberFormat(1, 1, lambda weights: weights.astype("<f2")),
    "q5_0": NumberFormat(6, 8 + _BLOCK_VERSION, _q5_0),
    "q8_0": NumberFormat(8, 7 + _BLOCK_VERSION, _q8_0),
}


def _write_integers(file: BinaryIO, *values: int) -> None:
    file.write(struct.pack(f"<{len(values)}i", *values))


def write_file(model: Model, path: Path, precision: str) -> None:
    """`model` is in a stock layout. `precision` names the number format of its matrices."""
    sizes, filters = dimensions(model), model.network.state_dict()[MEL_FILTERS].float().cpu().numpy()
    with path.open("wb") as file:
        _write_integers(file, _MAGIC, *(sizes[key] for key in _HEADER), NUMBER_FORMATS[precision].file_type)
        _write_integers(file, *filters.shape)
        file.write(filters.astype("<f4").tobytes())
        # whisper.cpp names the special tokens itself.
        _write_integers(file, model.tokenizer.eos_id)
        for piece in map(model.tokenizer.bytes_of, range(model.tokenizer.eos_id)):
            _write_integers(file, len(piece))
            file.write(piece)
        for name, tensor in openai_weights(model).items():
            _write_tensor(file, name, tensor.numpy(), precision)


def _write_tensor(file: BinaryIO, name: str, weights: np.ndarray, precision: str) -> None:
    # whisper.cpp fixes each tensor's format and shape, and does not convert one that is stored otherwise.
    if weights.ndim == 1 or name.endswith("positional_embedding"):
        precision = "fp32"
    elif weights.ndim == 3:
        precision = "fp16"
    shape = (len(weights), 1) if weights.ndim == 1 and ".conv" in name else weights.shape
    number_format = NUMBER_FORMATS[precision]
    _write_integers(file, len(shape), len(name), number_format.tensor_type, *reversed(shape))
    file.write(name.encode())
    file.write(number_format.encode(weights).tobytes())
