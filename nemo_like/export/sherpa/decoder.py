"""The text decoder of `nn/decoder.py` as ONNX nodes, which both families share.

sherpa-onnx hands the caches from one call to the next unread. So the audio's keys and values are made once
by the encoder's graph, already split into heads, and the text's cache holds only the tokens so far.
"""

from dataclasses import dataclass

import numpy as np

from nemo_like.export.sherpa.graph import END, Graph
from nemo_like.nn.decoder import DecoderConfig

# A loop is 12 copies of a phrase of up to 16 tokens, and more copies of a very short one.
_LOOP_COPIES, _MAX_PERIOD, _MIN_LOOP_TOKENS = 12, 16, 32


@dataclass(frozen=True)
class Cache:
    """The names of the keys and the values of all layers."""

    keys: str
    values: str


@dataclass(frozen=True)
class Step:
    """What the decoder gives for some new tokens."""

    # (1, vocabulary), after the last token.
    logits: str
    # (layers * tokens so far, width)
    text: Cache
    # Each layer's (heads, new tokens, frames), before the softmax.
    cross_scores: list[str]


def cross_shapes(config: DecoderConfig) -> tuple[list[int | str], list[int | str]]:
    """Of the audio's keys, and of its values."""
    rows, head_width = config.num_layers * config.num_heads, config.width // config.num_heads
    return [rows, head_width, "positions"], [rows, "positions", head_width]


def cross_cache(graph: Graph, config: DecoderConfig, encoded: str) -> Cache:
    """The encoder's output (positions, width) -> the keys and values of `cross_shapes`."""
    keys, values = [], []
    for index in range(config.num_layers):
        name = f"decoder.layers.{index}.cross_attention"
        keys.append(
            graph.split_heads(graph.linear(encoded, f"{name}.key"), config.num_heads, transposed=True)
        )
        values.append(graph.split_heads(graph.linear(encoded, f"{name}.value"), config.num_heads))
    return Cache(graph.join(*keys), graph.join(*values))


def decoder_step(
    graph: Graph, config: DecoderConfig, tokens: str, offset: str, text: Cache, audio: Cache
) -> Step:
    """`tokens` (new,) follow the first `offset` (1,) of those in `text`, which has a layer after another."""
    op, heads, width = graph.op, config.num_heads, config.width
    end = op("Add", offset, graph.size(tokens, 0))
    positions = graph.count(offset, end)
    is_later = op("Greater", graph.count([0], end), op("Unsqueeze", positions, [1]))
    causal_mask = op("Where", is_later, -np.inf, 0.0)
    past_keys, past_values = (
        graph.slice(op("Reshape", cached, [config.num_layers, -1, width]), 1, 0, offset)
        for cached in (text.keys, text.values)
    )

    x = graph.embedding(tokens, "decoder.embedding")
    x = op("Add", x, op("Gather", graph.weight("decoder.positions"), positions))
    if config.embedding_norm:
        x = graph.norm(x, "decoder.embedding_norm")
    keys, values, cross_scores = [], [], []
    for index in range(config.num_layers):
        name = f"decoder.layers.{index}.self_attention"
        normed = graph.norm(x, f"{name}_norm")
        keys.append(graph.join(op("Gather", past_keys, index), graph.linear(normed, f"{name}.key")))
        values.append(graph.join(op("Gather", past_values, index), graph.linear(normed, f"{name}.value")))
        queries = graph.linear(normed, f"{name}.query")
        scores = graph.scores(queries, graph.split_heads(keys[-1], heads, transposed=True), heads, width)
        scores = op("Add", scores, causal_mask)
        x = op("Add", x, graph.attend(scores, graph.split_heads(values[-1], heads), name))

        name = f"decoder.layers.{index}.cross_attention"
        queries = graph.linear(graph.norm(x, f"{name}_norm"), f"{name}.query")
        rows = np.arange(heads) + index * heads
        cross_scores.append(graph.scores(queries, op("Gather", audio.keys, rows), heads, width))
        x = op("Add", x, graph.attend(cross_scores[-1], op("Gather", audio.values, rows), name))

        x = op("Add", x, graph.feed_forward(x, f"decoder.layers.{index}.feed_forward", config.activation))
    last = graph.norm(graph.slice(x, 0, -1, END), "decoder.norm")
    table = "decoder.embedding" if config.tied_output else "decoder.output_weight"
    logits = graph.product(last, table, "decoder.output_bias", is_logits=True)
    return Step(logits, Cache(graph.join(*keys), graph.join(*values)), cross_scores)


def has_looped(graph: Graph, tokens: str) -> str:
    """Whether `tokens` (count,) end in a loop, which sherpa-onnx would write on until its limit of tokens."""
    op, periods = graph.op, np.arange(1, _MAX_PERIOD + 1)[:, None]
    spans = np.maximum(_LOOP_COPIES * periods, _MIN_LOOP_TOKENS)
    # Counted back from the end. Each token is compared with the one a period before it.
    places = -1 - np.minimum(np.arange(spans.max()), spans - periods - 1)
    padded = graph.join(-1 - np.arange(spans.max()), tokens)
    gaps = op("Abs", op("Sub", op("Gather", padded, places), op("Gather", padded, places - periods)))
    return op("Equal", op("ReduceMin", op("ReduceMax", gaps, axes=[1], keepdims=0)), 0)
