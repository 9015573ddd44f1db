"""Whisper in sherpa-onnx.

sherpa-onnx follows a clip with 10 s of features that are zero, where the model learnt silence to the end of
its window. It suppresses no token, and ends no loop. The graphs see to all three, however they are called.
"""

import base64
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from nemo_like.errors import InputError
from nemo_like.export.runtime import task_of
from nemo_like.export.sherpa.decoder import Cache, cross_cache, cross_shapes, decoder_step, has_looped
from nemo_like.export.sherpa.graph import END, Graph
from nemo_like.export.sherpa.runtime import Sherpa
from nemo_like.formats.whisper_hf import Whisper, whisper_parts
from nemo_like.text.prompt import Slots

# It passes clips of up to this many encoder positions, whatever the model says.
_WINDOW_POSITIONS = 1500
# Whisper's features are floored this far below a clip's peak, and never lie below the second.
_RANGE, _LOWEST = 2.0, -1.5
# Added to a logit, this outweighs any that the model gives.
_CERTAIN = 1e3


class SherpaWhisper(Sherpa):
    """Whisper in sherpa-onnx."""

    family, constructor, section = Whisper, "from_whisper", "whisper"
    framing = "samples = numpy.pad(audio, (80, 0))  # or its frames would lie 5 ms later than in training"
    # Its own limit of 6 cuts off fast speech, and languages that take a token or more for each letter.
    stream_options: ClassVar[dict[str, str]] = {"max_tokens_per_second": "30"}

    def require_representable(self) -> None:
        encoder, _, _ = whisper_parts(self.model, self.name)
        if encoder.config.max_positions != _WINDOW_POSITIONS:
            raise InputError(
                "sherpa-onnx gives the encoder up to 30 s, and this model's takes "
                f"{self.model.max_seconds:g} s. Use --to transformers."
            )

    def notes(self) -> list[str]:
        window = "its short window, and keeps its speed" if self.window == "fit" else "its full 30 s window"
        return [
            f"Whatever `tail_paddings` is, the model gets {window}.",
            "sherpa-onnx drops all after a clip's first 29.5 s. Cut longer audio at its pauses first.",
        ]

    def request(self, slots: Slots) -> dict[str, Any]:
        if self.model.prompt.language_probe is None:
            return {}
        return {"language": slots["source_lang"], "task": task_of(slots)}

    def tokens(self) -> Iterator[tuple[str, int]]:
        for token in range(self.model.network.decoder.config.vocab_size):
            if content := self.model.tokenizer.bytes_of(token):
                yield base64.b64encode(content).decode(), token

    def metadata(self) -> dict[str, object]:
        encoder, tokenizer, prompt = whisper_parts(self.model, self.name)
        decoder = self.model.network.decoder.config
        start = tokenizer.token_id("<|startoftranscript|>")
        transcribe, translate = map(tokenizer.token_id, ("<|transcribe|>", "<|translate|>"))
        languages = prompt.language_probe.tokens if prompt.language_probe else {}
        # It puts the language that is asked for, or detected, in the second place.
        opening = [start, min(languages.values()), transcribe] if languages else [start]
        return {
            # It tells the family by how this begins.
            "model_type": "whisper",
            "n_mels": encoder.config.num_mels,
            "n_vocab": decoder.vocab_size,
            "n_text_ctx": decoder.max_positions,
            "n_text_state": decoder.width,
            "n_text_layer": decoder.num_layers,
            "n_alignment_heads": len(self._alignment_heads()),
            "is_multilingual": int(prompt.multilingual),
            "all_language_codes": ",".join(languages),
            "all_language_tokens": ",".join(map(str, languages.values())),
            "sot_sequence": ",".join(map(str, opening)),
            "sot": start,
            "eot": tokenizer.eos_id,
            "blank_id": next(
                token for token in range(decoder.vocab_size) if tokenizer.bytes_of(token) == b" "
            ),
            "transcribe": transcribe,
            "translate": translate,
            "no_speech": prompt.no_speech_token,
            "no_timestamps": tokenizer.token_id("<|notimestamps|>"),
        }

    def _alignment_heads(self) -> list[int]:
        """The heads that time the tokens, counted through the layers. By default, all of the later layers."""
        decoder = self.model.network.decoder.config
        heads = list(itertools.product(range(decoder.num_layers), range(decoder.num_heads)))
        named = set(map(tuple, self.model.extras.get("alignment_heads") or []))
        # A distilled model may still name heads of the layers that it lost.
        later = range(decoder.num_layers // 2 * decoder.num_heads, len(heads))
        return [index for index, head in enumerate(heads) if head in named] or list(later)

    def build_encoder(self, graph: Graph) -> None:
        op, config = graph.op, whisper_parts(self.model, self.name)[0].config
        x = self._window(graph, graph.input("mel", [1, config.num_mels, "frames"]))
        x = graph.activation(graph.convolution(x, "encoder.conv1"), "gelu")
        x = graph.activation(graph.convolution(x, "encoder.conv2", stride=2), "gelu")
        x = op("Transpose", op("Squeeze", x, [0]), perm=[1, 0])
        x = op("Add", x, graph.slice(graph.weight("encoder.positions"), 0, 0, graph.size(x, 0)))
        heads = config.num_heads
        for index in range(config.num_layers):
            name = f"encoder.layers.{index}.self_attention"
            normed = graph.norm(x, f"{name}_norm")
            keys = graph.split_heads(graph.linear(normed, f"{name}.key"), heads, transposed=True)
            values = graph.split_heads(graph.linear(normed, f"{name}.value"), heads)
            scores = graph.scores(graph.linear(normed, f"{name}.query"), keys, heads, config.width)
            x = op("Add", x, graph.attend(scores, values, name))
            x = op("Add", x, graph.feed_forward(x, f"encoder.layers.{index}.feed_forward", "gelu"))
        decoder = self.model.network.decoder.config
        audio = cross_cache(graph, decoder, graph.norm(x, "encoder.norm"))
        key_shape, value_shape = cross_shapes(decoder)
        graph.output(audio.keys, "n_layer_cross_k", key_shape)
        graph.output(audio.values, "n_layer_cross_v", value_shape)

    def _window(self, graph: Graph, mel: str) -> str:
        """Drops the frames of zeros after the clip, and fills the model's own window with silence."""
        op, config = graph.op, whisper_parts(self.model, self.name)[0].config
        is_audio = op("Greater", op("ReduceMax", op("Abs", mel), axes=[0, 1], keepdims=0), 0.0)
        ends = op("Add", graph.count([0], graph.size(mel, 2)), 1)
        length = op("ReduceMax", op("Where", is_audio, ends, 1))
        clip = graph.slice(mel, 2, 0, length)
        silence = op("Max", op("Sub", op("ReduceMax", clip, keepdims=0), _RANGE), _LOWEST)
        positions: Any = [config.max_positions]
        if self.window == "fit":
            fitted = op("Add", op("Div", op("Add", length, 1), 2), config.tail_positions)
            positions = op("Min", positions, fitted)
        missing = op("Sub", op("Mul", positions, 2), length)
        return op("Pad", clip, graph.join([0] * 5, missing), silence)

    def build_decoder(self, graph: Graph) -> None:
        op, config = graph.op, self.model.network.decoder.config
        key_shape, value_shape = cross_shapes(config)
        layers, width = config.num_layers, config.width
        tokens = op("Squeeze", graph.input("tokens", [1, "new"], np.int64), [0])
        keys = graph.input("in_n_layer_self_k_cache", ["rows", 1, "slots", width])
        values = graph.input("in_n_layer_self_v_cache", [layers, 1, "slots", width])
        audio = Cache(graph.input("n_layer_cross_k", key_shape), graph.input("n_layer_cross_v", value_shape))
        offset = graph.input("offset", [1], np.int64)
        step = decoder_step(
            graph, config, tokens, offset, Cache(graph.slice(keys, 0, 0, layers), values), audio
        )
        # Only the caches last from call to call, so the tokens so far ride in the keys, as one more layer.
        earlier = op("Reshape", graph.slice(graph.slice(keys, 0, -1, END), 3, 0, 1), [-1])
        fed = graph.join(graph.cast(graph.slice(earlier, 0, 0, offset), np.int64), tokens)
        carried = op("Expand", op("Unsqueeze", graph.cast(fed, np.float32), [1]), [1, width])

        ending = _CERTAIN * (np.arange(config.vocab_size) == self.model.tokenizer.eos_id)
        logits = op("Add", step.logits, self._logit_bias(graph, tokens, offset))
        logits = op("Where", has_looped(graph, fed), ending, logits)
        graph.output(op("Unsqueeze", logits, [0]), "logits", [1, 1, config.vocab_size])
        caches = (("k", graph.join(step.text.keys, carried), layers + 1), ("v", step.text.values, layers))
        for part, cached, rows in caches:
            cached = op("Reshape", cached, [rows, 1, -1, width])
            graph.output(cached, f"out_n_layer_self_{part}_cache", [rows, 1, "filled", width])
        heads = self._alignment_heads()
        scores = op("Unsqueeze", op("Gather", graph.join(*step.cross_scores), heads), [0])
        graph.output(scores, "cross_attention_weights", [1, len(heads), "new", "positions"])

    def _logit_bias(self, graph: Graph, tokens: str, offset: str) -> str:
        """(1, vocabulary): what is suppressed at a later step or the first, or the rule for detection."""
        model, op = self.model, graph.op
        later, first, detection = biases = np.zeros((3, model.network.decoder.config.vocab_size))
        later[model.suppressed_tokens] = first[model.suppressed_tokens] = -np.inf
        first[model.suppressed_first_tokens] = -np.inf
        row = graph.cast(op("Equal", offset, 0), np.int64)
        if (probe := model.prompt.language_probe) is not None:
            # A model that was saved with a language is never asked to detect one.
            if model.prompt.default_language is not None:
                detection[probe.tokens[model.prompt.default_language]] = _CERTAIN
            row = op("Where", op("Equal", op("Add", offset, graph.size(tokens, 0)), 1), 2, row)
        return op("Gather", biases, row)
