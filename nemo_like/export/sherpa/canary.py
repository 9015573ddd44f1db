"""Canary in sherpa-onnx.

sherpa-onnx was written for canary-180m-flash. It feeds that model's nine prompt tokens one at a time, which
it looks up by name, then counts positions from 1 again, and never lets the text of a sound be empty. So the
decoder's graph keeps its own count, reads the nine as a request, and runs the model's own prompt after them.

Past the model's vocabulary, the graph has a token that stops the search, and room for the names that the
first Canary lacks. A token with no text is listed under its id plus the size of that vocabulary: sherpa-onnx
then finds it by name, and writes nothing for the id that the graph gives.
"""

import itertools
import re
import string
from collections.abc import Iterator
from typing import Any

import numpy as np

from nemo_like.errors import InputError
from nemo_like.export.sherpa import fastconformer
from nemo_like.export.sherpa.decoder import Cache, cross_cache, cross_shapes, decoder_step, has_looped
from nemo_like.export.sherpa.graph import END, Graph
from nemo_like.export.sherpa.runtime import Sherpa
from nemo_like.formats.canary_hf import Canary, canary_parts
from nemo_like.text.prompt import Slots
from nemo_like.text.sentencepiece import BYTE, SPACE

# The length of its prompt, and where that has the languages and the choice of punctuation.
_REQUEST_LENGTH, _SOURCE, _TARGET, _PNC = 9, 3, 4, 5
# The token that stops the search, and those of the request that never change.
_EXTRA_TOKENS = (
    "endoftext",
    "startofcontext",
    "startoftranscript",
    "emo:undefined",
    "noitn",
    "notimestamp",
    "nodiarize",
)
# With a SPACE inside it, sherpa-onnx cannot take the list for one of byte-level pieces.
_NO_TEXT = f"<no{SPACE}text>"


class SherpaCanary(Sherpa):
    """Canary in sherpa-onnx."""

    family, constructor, section = Canary, "from_nemo_canary", "canary"
    framing = "samples = numpy.resize(audio, max(len(audio) // 160, 1) * 160)  # whole frames, as in training"

    def require_representable(self) -> None:
        encoder, _, _ = canary_parts(self.model, self.name)
        for name, theirs in fastconformer.FRAMING.items():
            if (ours := getattr(encoder.config, name)) != theirs:
                raise InputError(
                    f"sherpa-onnx makes features with a {name} of {theirs}, and this model's is {ours}. "
                    "Use --to nemo."
                )

    def language_codes(self) -> dict[str, str]:
        """It knows only codes of two letters. Another language gets its first two, or else a free pair."""
        languages = self.model.prompt.languages
        codes = {code: code for code in languages if re.fullmatch("[a-z]{2}", code)}
        for code in (code for code in languages if code not in codes):
            pairs = map("".join, itertools.product(reversed(string.ascii_lowercase), repeat=2))
            free = (pair for pair in (code[:2], *pairs) if pair not in codes.values())
            codes[code] = next(pair for pair in free if re.fullmatch("[a-z]{2}", pair))
        return codes

    def notes(self) -> list[str]:
        seconds = self.model.prompt.chunk_seconds[1]
        return [f"sherpa-onnx hears a recording whole. Cut one of over {seconds} s at its pauses first."]

    def request(self, slots: Slots) -> dict[str, Any]:
        codes = self.language_codes()
        source, target = codes[slots["source_lang"]], codes[slots["target_lang"]]
        return {"src_lang": source, "tgt_lang": target, "use_pnc": slots["pnc"]}

    @property
    def _num_tokens(self) -> int:
        return self.model.network.decoder.config.vocab_size + len(_EXTRA_TOKENS)

    def _id(self, name: str) -> int:
        return self.model.tokenizer.token_id(f"<|{name}|>")

    def tokens(self) -> Iterator[tuple[str, int]]:
        _, tokenizer, _ = canary_parts(self.model, self.name)
        size = self.model.network.decoder.config.vocab_size
        asked = self.language_codes() | {"pnc": "pnc", "nopnc": "nopnc"}
        names = {self._id(ours): theirs for ours, theirs in asked.items()}
        names |= enumerate(_EXTRA_TOKENS, size)
        for token in range(self._num_tokens):
            if not (content := tokenizer.bytes_of(token)):
                listed = token if token == size else token + self._num_tokens
                yield f"<|{names[token]}|>" if token in names else _NO_TEXT, listed
            elif tokenizer.pieces[token].type == BYTE:
                yield tokenizer.pieces[token].piece, token
            else:
                yield re.sub(r"\s", SPACE, content.decode(), flags=re.ASCII), token

    def metadata(self) -> dict[str, object]:
        return {
            "model_type": "EncDecMultiTaskModel",
            "vocab_size": self._num_tokens,
            "feat_dim": fastconformer.NUM_BINS,
            "normalize_type": "",
            # Only its limit of 0.3 tokens a frame follows from this. The graph has the model's own limit.
            "subsampling_factor": 4 * self.model.max_tokens,
            # How many empty states it starts with: the keys, the values, and the tokens that it has fed.
            "num_decoder_layers": 3,
            "decoder_hidden_size": self.model.network.decoder.config.width,
        }

    def build_encoder(self, graph: Graph) -> None:
        log_mel = graph.input("x", [1, "frames", fastconformer.NUM_BINS])
        graph.input("x_len", [1], np.int64)
        encoded = fastconformer.encode(graph, self.model, fastconformer.features(graph, self.model, log_mel))
        decoder = self.model.network.decoder.config
        audio, (key_shape, value_shape) = cross_cache(graph, decoder, encoded), cross_shapes(decoder)
        # It passes the first and the last on to the decoder.
        graph.output(audio.values, "cross_values", value_shape)
        graph.output(graph.size(encoded, 0), "length", [1], np.int64)
        graph.output(audio.keys, "cross_keys", key_shape)

    def build_decoder(self, graph: Graph) -> None:
        op, config = graph.op, self.model.network.decoder.config
        key_shape, value_shape = cross_shapes(config)
        pair = graph.cast(graph.input("token_and_position", [1, 2], np.int32), np.int64)
        text = Cache(*(graph.input(name, [1, "slots", config.width]) for name in ("keys", "values")))
        earlier = graph.cast(op("Reshape", graph.input("fed", [1, "count", "size"]), [-1]), np.int64)
        values = graph.input("cross_values", value_shape)
        audio = Cache(graph.input("cross_keys", key_shape), values)

        token = op("Mod", graph.slice(op("Squeeze", pair, [0]), 0, 0, 1), self._num_tokens)
        # The extra tokens have no embedding, and come only in the request.
        token = op("Min", token, config.vocab_size - 1)
        fed = graph.join(earlier, token)
        # Until the request is whole, each step starts afresh and is not used. Then the whole prompt is run.
        prompt, count = self._prompt(graph, fed), graph.size(fed, 0)
        is_whole, is_text = op("Equal", count, _REQUEST_LENGTH), op("Greater", count, _REQUEST_LENGTH)
        start, end = op("Where", is_whole, 0, len(prompt)), op("Where", is_whole, len(prompt), END)
        tokens = graph.slice(graph.join(*prompt, token), 0, start, end)
        num_written = op("Sub", count, _REQUEST_LENGTH)
        offset = op("Where", is_text, op("Add", num_written, len(prompt) - 1), 0)
        step = decoder_step(graph, config, tokens, offset, text, audio)

        has_ended = op("Or", op("Equal", token, self.model.tokenizer.eos_id), has_looped(graph, fed))
        is_full = op("GreaterOrEqual", num_written, self._token_limit(graph, audio, len(prompt)))
        stops, is_stop = op("And", is_text, op("Or", has_ended, is_full)), np.arange(len(_EXTRA_TOKENS)) == 0
        extra = op("Where", stops, np.where(is_stop, np.inf, -np.inf)[None], -np.inf)
        logits = op("Unsqueeze", graph.join(step.logits, extra, axis=1), [0])
        graph.output(logits, "logits", [1, 1, self._num_tokens])
        graph.output(op("Unsqueeze", step.text.keys, [0]), "next_keys", [1, "filled", config.width])
        graph.output(op("Unsqueeze", step.text.values, [0]), "next_values", [1, "filled", config.width])
        graph.output(op("Unsqueeze", graph.cast(fed, np.float32), [0, 2]), "next_fed", [1, "next_count", 1])

    def _token_limit(self, graph: Graph, audio: Cache, prompt_length: int) -> Any:
        """(1,): as `Model.max_new_tokens`, and no more than the decoder has positions for."""
        room, allowance = [self.model.max_tokens - prompt_length], self.model.search.token_allowance
        if allowance is None:
            return room
        allowed = graph.op("Add", graph.size(audio.values, 1), max(allowance - prompt_length, 0))
        return graph.op("Min", room, allowed)

    def _prompt(self, graph: Graph, fed: str) -> list[Any]:
        """Each token (1,) of the model's own prompt for the request at the start of `fed`."""
        op, prompt = graph.op, self.model.prompt
        padded = graph.join(fed, [0] * _REQUEST_LENGTH)
        source, target, pnc = (op("Gather", padded, [place]) for place in (_SOURCE, _TARGET, _PNC))
        language = prompt.languages[0]
        template = prompt.encode(prompt.resolve({"source_lang": language, "pnc": True}))
        chosen = {self._id(language): [source, target], self._id("pnc"): [pnc]}
        # Only the first prompt format has a token for the task.
        if "itn" not in prompt.slots:
            task = op("Where", op("Equal", source, target), self._id("transcribe"), self._id("translate"))
            chosen[self._id("transcribe")] = [task]
        return [chosen[token].pop(0) if token in chosen else [token] for token in template]
