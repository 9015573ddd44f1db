"""The encoder of `nn/fastconformer.py` as ONNX nodes, with the step from sherpa-onnx's features to its own.

sherpa-onnx's mel filters end at 7600 Hz and Canary's at 8000, so its bins are not the ones that the model
learnt, and its frames lie half a step later. The graph asks for finer bins with no normalisation, and makes
the model's bins and frames from them.
"""

import math

import numpy as np

from nemo_like.audio import SAMPLE_RATE
from nemo_like.export.sherpa.graph import END, Graph
from nemo_like.formats.canary_hf import canary_parts
from nemo_like.model import Model

# About the most bins in which every filter still covers a frequency of the spectrum.
NUM_BINS = 160
# The frames that sherpa-onnx makes, by the names of our settings.
FRAMING = {"fft_size": 512, "window_size": 400, "hop": 160, "preemphasis": 0.97}
_TOP_FREQUENCY = 7600
# It raises any lower power to float32's epsilon, where the model adds half of that.
_FLOOR, _GUARD = 1.01 * 2.0**-23, 2.0**-24
# A frame from the two of theirs on each side of it. The outer ones undo most of the blur of a plain mean.
_NEIGHBOURS, _TAPS = [-2, -1, 0, 1], [-0.125, 0.625, 0.625, -0.125]


def filter_weights(filters: np.ndarray) -> np.ndarray:
    """(NUM_BINS, mels): the sums of sherpa-onnx's filters that come closest to `filters` (mels, spectrum)."""
    from librosa.filters import mel
    from scipy.optimize import nnls

    theirs = mel(sr=SAMPLE_RATE, n_fft=512, n_mels=NUM_BINS, fmax=_TOP_FREQUENCY).astype(np.float64)
    # Their last filter stands in for all that lies above its peak.
    is_above = np.arange(filters.shape[1]) >= theirs[-1].argmax()
    ours = filters * ~is_above + np.outer(filters @ is_above, theirs[-1] / theirs[-1].sum())
    # A negative weight could make a quiet bin's power negative beside a loud one.
    return np.stack([nnls(theirs.T, row)[0] for row in ours], axis=1)


def features(graph: Graph, model: Model, log_mel: str) -> str:
    """sherpa-onnx's (1, frames, NUM_BINS) -> the model's (frames, mels)."""
    op, filters = graph.op, canary_parts(model, "ONNX")[0].features.mel_filters
    power = op("ThresholdedRelu", op("Exp", op("Squeeze", log_mel, [0])), alpha=_FLOOR)
    x = op("Log", op("Add", op("MatMul", power, filter_weights(filters.double().cpu().numpy())), _GUARD))
    # From the first frame, or the mean's rounding would be magnified in a bin that never changes.
    x = op("Sub", x, graph.slice(x, 0, 0, 1))
    last = op("Sub", graph.size(x, 0), 1)
    places = op("Add", op("Unsqueeze", graph.count([0], graph.size(x, 0)), [1]), _NEIGHBOURS)
    x = op("MatMul", _TAPS, op("Gather", x, op("Max", op("Min", places, last), 0)))
    centred = op("Sub", x, op("ReduceMean", x, axes=[0]))
    degrees = graph.cast(op("Max", last, 1), np.float32)
    deviation = op("Sqrt", op("Div", op("ReduceSumSquare", centred, axes=[0]), degrees))
    return op("Div", centred, op("Add", deviation, 1e-5))


def encode(graph: Graph, model: Model, x: str) -> str:
    """Features (frames, mels) -> (positions, output width). A lone clip has no padding to mask."""
    op, config = graph.op, canary_parts(model, "ONNX")[0].config
    x = op("Relu", graph.convolution(op("Unsqueeze", x, [0, 1]), "encoder.subsampling.first", stride=2))
    for index in range(config.subsampling_factor.bit_length() - 2):
        x = graph.convolution(
            x, f"encoder.subsampling.depthwise.{index}", stride=2, groups=config.subsampling_channels
        )
        x = op("Relu", graph.convolution(x, f"encoder.subsampling.pointwise.{index}"))
    x = graph.linear(op("Flatten", op("Transpose", x, perm=[2, 0, 1, 3])), "encoder.subsampling.out")
    if config.scale_input:
        x = op("Mul", x, math.sqrt(config.width))

    distances = _distances(graph, graph.size(x, 0), config.width)
    for layer in (f"encoder.layers.{index}" for index in range(config.num_layers)):
        x = op("Add", x, op("Mul", graph.feed_forward(x, f"{layer}.feed_forward1", "silu"), 0.5))
        x = op(
            "Add", x, _attention(graph, x, f"{layer}.attention", distances, config.num_heads, config.width)
        )
        x = op("Add", x, _convolution(graph, x, f"{layer}.convolution", config.width))
        x = op("Add", x, op("Mul", graph.feed_forward(x, f"{layer}.feed_forward2", "silu"), 0.5))
        x = graph.norm(x, f"{layer}.out_norm")
    projects = config.always_project or config.width != config.output_width
    return graph.linear(x, "encoder.projection") if projects else x


def _distances(graph: Graph, time: str, width: int) -> str:
    """(2 * time, width): the sinusoids of the distances from time - 1 down to -time."""
    op = graph.op
    steps = graph.cast(graph.count(op("Sub", time, 1), op("Sub", -1, time), -1), np.float32)
    frequencies = np.exp(np.arange(0, width, 2) * (-math.log(10_000) / width))
    angles = op("Mul", op("Unsqueeze", steps, [1, 2]), frequencies[:, None])
    return op("Flatten", graph.join(op("Sin", angles), op("Cos", angles), axis=2))


def _attention(graph: Graph, x: str, name: str, distances: str, heads: int, width: int) -> str:
    op, normed, time = graph.op, graph.norm(x, f"{name}_norm"), graph.size(x, 0)
    queries, keys, values = (graph.linear(normed, f"{name}.{part}") for part in ("query", "key", "value"))

    def scores(against: str, bias: str) -> str:
        biased = op("Add", queries, op("Reshape", graph.weight(f"{name}.{bias}"), [-1]))
        return graph.scores(biased, graph.split_heads(against, heads, transposed=True), heads, width)

    by_distance = op("Flatten", scores(graph.linear(distances, f"{name}.distance"), "distance_bias"))
    # Rereading the rows one element shorter slides row i so that column j holds distance i - j.
    slid = op("Reshape", graph.slice(by_distance, 1, op("Sub", time, 1), -1), graph.join([heads], time, [-1]))
    summed = op("Add", scores(keys, "content_bias"), graph.slice(slid, 2, 0, time))
    return graph.attend(summed, graph.split_heads(values, heads), name)


def _convolution(graph: Graph, x: str, name: str, width: int) -> str:
    op, both = graph.op, graph.linear(graph.norm(x, f"{name}_norm"), f"{name}.gate")
    gated = op("Mul", graph.slice(both, 1, 0, width), op("Sigmoid", graph.slice(both, 1, width, END)))
    channels = op("Unsqueeze", op("Transpose", gated, perm=[1, 0]), [0])
    channels = graph.batch_norm(
        graph.convolution(channels, f"{name}.depthwise", groups=width), f"{name}.batch_norm"
    )
    frames = op("Transpose", op("Squeeze", channels, [0]), perm=[1, 0])
    return graph.linear(graph.activation(frames, "silu"), f"{name}.out")
