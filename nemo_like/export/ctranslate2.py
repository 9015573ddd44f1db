"""`--to ctranslate2`: writes a Whisper model as a folder that faster-whisper loads with no network."""

import itertools
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from nemo_like.errors import InputError
from nemo_like.export.runtime import Runtime, keywords, suppressed_list, task_of
from nemo_like.files import write_json
from nemo_like.formats.whisper_hf import Whisper, feature_config, whisper_parts
from nemo_like.formats.whisper_openai import borrowed_codes
from nemo_like.model import Model
from nemo_like.text.prompt import Slots

# It decodes up to this many tokens, whatever the model can hold.
_WHISPER_MAX_TOKENS = 448


class FasterWhisper(Runtime):
    """Whisper in faster-whisper, which runs it on CTranslate2."""

    target, family = "ctranslate2", Whisper
    name, package, module = "faster-whisper", "faster-whisper", "faster_whisper"
    long_seconds = 3600.0
    # It fills the rest of a window with features of zero, which are not those of silence.
    padding = "import numpy; audio = numpy.pad(audio, (0, 480000 - len(audio)))"

    @classmethod
    def require_writer(cls) -> None:
        if find_spec("ctranslate2") is None:
            raise InputError(f"Writing for CTranslate2 needs its package. Run: {cls.install}")

    def require_representable(self) -> None:
        require_representable(self.model)

    def write(self, path: Path) -> None:
        write_folder(self.model, path)

    def language_codes(self) -> dict[str, str]:
        return borrowed_codes(self.model, self.name)

    def setup(self, location: str, device: str) -> str:
        kind, _, index = device.partition(":")
        place = {"device": kind} | ({"device_index": int(index)} if index else {})
        listed = suppressed_list(self.model)
        return (
            "from faster_whisper import WhisperModel\n"
            f"model = WhisperModel({location!r}, {keywords(place)}, compute_type='float32')\n{listed}"
        )

    def load(self, location: str, device: str) -> None:
        from ctranslate2 import set_random_seed

        # By default it samples where it doubts a text, and a check should give the same figures twice.
        set_random_seed(0)
        super().load(location, device)

    def _request(self, slots: Slots) -> dict[str, Any]:
        # A language that has lent its code may still be detected by us, and then shows as a difference.
        request = {"language": self.language_codes().get(slots["source_lang"], slots["source_lang"])}
        return request | ({"task": "translate"} if task_of(slots) == "translate" else {})

    def greedy_call(self, slots: Slots) -> str:
        search = {"beam_size": 1, "temperature": 0.0, "without_timestamps": True, "no_speech_threshold": None}
        request = self._request(slots)
        if self.model.max_tokens < _WHISPER_MAX_TOKENS:
            request["max_new_tokens"] = self.model.max_tokens - len(self.model.prompt.encode(slots))
        # It would suppress the stock tokens and not this model's, and it adds to the list that it is given.
        return (
            "segments, _ = model.transcribe(\n"
            f"    audio, {keywords(request)}, suppress_tokens=list(suppressed),\n"
            f"    {keywords(search)},\n)\n"
            "text = ''.join(segment.text for segment in segments)"
        )

    def default_call(self, slots: Slots) -> str:
        return (
            f"segments, _ = model.transcribe(audio, {keywords(self._request(slots))})\n"
            "text = ''.join(segment.text for segment in segments)"
        )


# faster-whisper pads every window to this many encoder positions, whatever the model says.
_WINDOW_POSITIONS = 1500
# It looks these up for every call. The two names of the last are of older and newer tokenizers.
_NEEDED_TOKENS = (
    ("translate",),
    ("transcribe",),
    ("startoflm",),
    ("startofprev",),
    ("nospeech", "nocaptions"),
)


def require_representable(model: Model) -> None:
    """Raises InputError if faster-whisper cannot run the model."""
    encoder, tokenizer, prompt = whisper_parts(model, "CTranslate2")
    if encoder.config.max_positions != _WINDOW_POSITIONS:
        raise InputError(
            f"faster-whisper always gives the encoder 30 s, and this model's takes {model.max_seconds:g} s. "
            "Use --to transformers."
        )
    for names in _NEEDED_TOKENS:
        if not any(f"<|{name}|>" in tokenizer.special_ids for name in names):
            raise InputError(
                f"faster-whisper needs a <|{names[0]}|> token, which this model lacks. Use --to transformers."
            )
    start, end = map(tokenizer.token_id, ("<|startoftranscript|>", "<|notimestamps|>"))
    for code, token in (prompt.language_probe.tokens if prompt.language_probe else {}).items():
        if not start < token < end:
            raise InputError(
                f"CTranslate2 reads every token after <|notimestamps|> as a time, and that of {code} is one. "
                "Use --to transformers."
            )
    borrowed_codes(model, FasterWhisper.name)


def write_folder(model: Model, folder: Path) -> None:
    from ctranslate2.specs import WhisperSpec

    encoder, tokenizer, prompt = whisper_parts(model, "CTranslate2")
    decoder = model.network.decoder.config
    spec = WhisperSpec(
        encoder.config.num_layers, encoder.config.num_heads, decoder.num_layers, decoder.num_heads
    )
    _fill_network(spec, {name: tensor.float().cpu() for name, tensor in model.network.state_dict().items()})

    tokens = prompt.language_probe.tokens if prompt.language_probe else {}
    codes = borrowed_codes(model, FasterWhisper.name)
    names = {tokens[ours]: f"<|{theirs}|>" for ours, theirs in codes.items() if ours in tokens}
    definition = _renamed(tokenizer.definition, names)
    spec.register_vocabulary(_vocabulary(definition, decoder.vocab_size, multilingual=prompt.multilingual))
    spec.config.lang_ids = sorted(names)
    spec.config.suppress_ids = model.suppressed_tokens
    spec.config.suppress_ids_begin = model.suppressed_first_tokens
    # Word times cannot do without some heads, and the later layers' are the usual choice.
    later = itertools.product(range(decoder.num_layers // 2, decoder.num_layers), range(decoder.num_heads))
    spec.config.alignment_heads = model.extras.get("alignment_heads") or list(later)
    spec.validate()
    spec.optimize()
    spec.save(str(folder))
    # Without these, faster-whisper downloads a stock tokenizer, and assumes 80 mel bands.
    (folder / "tokenizer.json").write_text(definition, encoding="utf-8")
    write_json(folder / "preprocessor_config.json", feature_config(encoder))


def _fill_network(spec: Any, weights: dict[str, Tensor]) -> None:
    def linear(target: Any, *names: str) -> None:
        """Several projections of one input are stored as one, so the keys get a bias of zeros."""
        matrices = [weights[f"{name}.weight"] for name in names]
        biases = [
            weights.get(f"{name}.bias", torch.zeros(len(matrix)))
            for name, matrix in zip(names, matrices, strict=True)
        ]
        target.weight, target.bias = torch.cat(matrices).numpy(), torch.cat(biases).numpy()

    def norm(target: Any, name: str) -> None:
        target.gamma, target.beta = weights[f"{name}.weight"].numpy(), weights[f"{name}.bias"].numpy()

    def attention(target: Any, name: str, *groups: tuple[str, ...]) -> None:
        norm(target.layer_norm, f"{name}_norm")
        for fused, group in zip(target.linear, (*groups, ("out",)), strict=True):
            linear(fused, *(f"{name}.{part}" for part in group))

    for side, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        stack.position_encodings.encodings = weights[f"{side}.positions"].numpy()
        norm(stack.layer_norm, f"{side}.norm")
        for index, layer in enumerate(stack.layer):
            name = f"{side}.layers.{index}"
            attention(layer.self_attention, f"{name}.self_attention", ("query", "key", "value"))
            if side == "decoder":
                attention(layer.attention, f"{name}.cross_attention", ("query",), ("key", "value"))
            norm(layer.ffn.layer_norm, f"{name}.feed_forward_norm")
            linear(layer.ffn.linear_0, f"{name}.feed_forward.up")
            linear(layer.ffn.linear_1, f"{name}.feed_forward.down")
    linear(spec.encoder.conv1, "encoder.conv1")
    linear(spec.encoder.conv2, "encoder.conv2")
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = weights["decoder.embedding"].numpy()


def _renamed(definition: str, names: dict[int, str]) -> str:
    """A tokenizer.json in which each id of `names` trades its name with the token that had the new one."""
    parsed = json.loads(definition)
    by_id = {token["id"]: token for token in parsed["added_tokens"]}
    for token_id, name in names.items():
        other = next(token for token in by_id.values() if token["content"] == name)
        other["content"], by_id[token_id]["content"] = by_id[token_id]["content"], name
    return json.dumps(parsed, ensure_ascii=False)


def _vocabulary(definition: str, size: int, *, multilingual: bool) -> list[str]:
    ids = tokenizers.Tokenizer.from_str(definition).get_vocab()
    pieces = {token_id: piece for piece, token_id in ids.items()}
    # Older tokenizers do not name the time tokens, which every runtime finds by place.
    first_time = ids["<|notimestamps|>"] + 1
    vocabulary = [pieces.get(index, f"<|{(index - first_time) * 0.02:.2f}|>") for index in range(size)]
    # CTranslate2 takes a model for multilingual if it has an empty piece, as OpenAI's have. faster-whisper
    # spells text from tokenizer.json, so a piece's name here means nothing else.
    if not multilingual:
        return [piece or "<|empty|>" for piece in vocabulary]
    if "" not in vocabulary:
        vocabulary[ids["<|endoftext|>"] - 1] = ""
    return vocabulary
