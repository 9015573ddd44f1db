"""Whisper as OpenAI lays it out: the `.pt` file, and the names and vocabulary that whisper.cpp shares.

Neither file says where its special tokens are. A runtime works that out from the vocabulary's size, so a
model goes into one of the three released vocabularies before it is written.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_like.errors import InputError
from nemo_like.files import read_json, read_text, require_version
from nemo_like.formats import hf, hub, native
from nemo_like.formats.weights import build_network, read_tensors, reading
from nemo_like.formats.whisper_hf import MEL_FILTERS, cached_mel_filters, whisper_parts
from nemo_like.model import Model
from nemo_like.nn.decoder import DecoderConfig
from nemo_like.nn.whisper import WhisperEncoder
from nemo_like.text.whisper import WhisperPrompt, WhisperTokenizer

# The parts of a weight's name: ours, then OpenAI's. Each is matched between dots.
_NAMES = (
    ("encoder.norm", "encoder.ln_post"),
    ("decoder.norm", "decoder.ln"),
    ("layers", "blocks"),
    ("self_attention_norm", "attn_ln"),
    ("cross_attention_norm", "cross_attn_ln"),
    ("feed_forward_norm", "mlp_ln"),
    ("self_attention", "attn"),
    ("cross_attention", "cross_attn"),
    ("feed_forward.up", "mlp.0"),
    ("feed_forward.down", "mlp.2"),
    ("positions", "positional_embedding"),
    ("embedding", "token_embedding.weight"),
)
# Our config fields and their keys in `dims`.
_ENCODER_KEYS = {
    "max_positions": "n_audio_ctx",
    "width": "n_audio_state",
    "num_heads": "n_audio_head",
    "num_layers": "n_audio_layer",
    "num_mels": "n_mels",
}
_DECODER_KEYS = {
    "vocab_size": "n_vocab",
    "max_positions": "n_text_ctx",
    "width": "n_text_state",
    "num_heads": "n_text_head",
    "num_layers": "n_text_layer",
}
# A feed-forward layer is this many times as wide as the model.
_INNER_RATIO = 4
_WINDOW_SECONDS = 30

# In the order of their tokens, from the best known to the least. Only large-v3 and turbo have the last.
_LISTED = """
    en zh de es ru ko fr ja pt tr pl ca nl ar sv it id hi fi vi he uk el ms cs ro da hu ta no th ur hr bg lt
    la mi ml cy sk te fa lv bn sr az sl kn et mk br eu is hy ne mn bs kk sq sw gl mr pa si km sn yo so af oc
    ka be tg sd gu am yi lo uz fo ht ps tk nn mt sa lb my bo tl mg as tt haw ln ha ba jw su yue
"""
_LANGUAGES = _LISTED.split()
_NEWEST_CODE = _LANGUAGES[-1]
# Hebrew's in the English-only tokenizers, and in fine-tunes of the first multilingual ones.
_OLD_CODES = {"iw": "he"}
# Runtimes split these languages' words at every character, so their codes would not suit another.
_UNSPACED_CODES = ("zh", "ja", "th", "lo", "my", "yue")
# For each released vocabulary's size: its counts of text tokens and of languages, and a model that has them.
_VOCABULARIES = {
    51_864: (50_256, 99, "openai/whisper-tiny.en"),
    51_865: (50_257, 99, "openai/whisper-tiny"),
    51_866: (50_257, 100, "openai/whisper-tiny"),
}
_ENGLISH_ONLY = 51_864
_NUM_TIME_TOKENS = 1501


def _renamed(weights: Mapping[str, Tensor], pairs: list[tuple[str, str]]) -> dict[str, Tensor]:
    def rename(name: str) -> str:
        dotted = f".{name}."
        for old, new in pairs:
            dotted = dotted.replace(f".{old}.", f".{new}.")
        return dotted.strip(".")

    return {rename(name): tensor for name, tensor in weights.items()}


def openai_weights(model: Model) -> dict[str, Tensor]:
    """The weights by OpenAI's names, in fp32 on the CPU. The mel filters are not among them."""
    weights = {name: tensor.float().cpu() for name, tensor in model.network.state_dict().items()}
    del weights[MEL_FILTERS]
    return _renamed(weights, list(_NAMES))


def dimensions(model: Model) -> dict[str, int]:
    """The sizes by OpenAI's names."""
    encoder, decoder = model.network.encoder.settings, model.network.decoder.config
    sizes = {key: encoder[ours] for ours, key in _ENCODER_KEYS.items()}
    return sizes | {key: getattr(decoder, ours) for ours, key in _DECODER_KEYS.items()}


# Fitting a model to a runtime that knows only the released ones


def borrowed_codes(model: Model, runtime: str) -> dict[str, str]:
    """Each language's code in a runtime with a fixed list. An added one borrows another's, which is lost."""
    _, _, prompt = whisper_parts(model, runtime)
    codes = {code: prompt.added.get(code, code) for code in prompt.languages}
    lenders = [code for code in codes if code not in (*prompt.added, *_UNSPACED_CODES, "en")]
    for code in (code for code, own in prompt.added.items() if code == own != _NEWEST_CODE):
        if not lenders:
            raise InputError(
                f"{runtime} has a fixed list of languages, and none is left to lend its code to {code}. "
                "Use --to transformers."
            )
        codes[code] = codes.pop(lenders.pop())
    return codes


def stock_code(codes: Mapping[str, str], language: str) -> str:
    """The code to ask such a runtime for, given the `borrowed_codes`."""
    code = codes.get(language, language)
    return _OLD_CODES.get(code, code)


def in_stock_layout(model: Model, runtime: str) -> Model:
    """The model with a released vocabulary, in which each added language has its lender's token.

    It shares the other weights with `model`. Raises InputError if `runtime` could not hold it.
    """
    encoder, tokenizer, prompt = whisper_parts(model, runtime)
    decoder, codes = model.network.decoder.config, borrowed_codes(model, runtime)
    moves = {
        tokenizer.token_id(f"<|{code}|>"): tokenizer.token_id(f"<|{codes[code]}|>")
        for code, own in prompt.added.items()
        if own != codes[code]
    }
    if moves:
        kept = [token for token in range(decoder.vocab_size) if token not in moves]
        places = {token: place for place, token in enumerate(kept)}
        origins = {lender: token for token, lender in moves.items()}
        weights = model.network.state_dict()
        weights["decoder.embedding"] = weights["decoder.embedding"][[origins.get(row, row) for row in kept]]
        tokenizer = tokenizer.without_tokens(moves)
        settings: dict[str, Any] = {
            "languages": list(codes),
            "added": {code: codes[code] for code in prompt.added},
        }
        model = replace(
            model,
            network=build_network(
                WhisperEncoder, encoder.settings, replace(decoder, vocab_size=len(kept)), weights
            ),
            tokenizer=tokenizer,
            prompt=WhisperPrompt(tokenizer, **prompt.settings() | settings),
            suppressed_tokens=[places[token] for token in model.suppressed_tokens if token in places],
            suppressed_first_tokens=[places[t] for t in model.suppressed_first_tokens if t in places],
        )
    if reason := _misfit(model, runtime):
        raise InputError(f"{runtime} cannot hold this model: {reason}. Use --to transformers.")
    return model


def _misfit(model: Model, runtime: str) -> str | None:
    encoder, tokenizer, prompt = whisper_parts(model, runtime)
    decoder = model.network.decoder.config
    if model.max_seconds != _WINDOW_SECONDS:
        return f"it always gives the encoder {_WINDOW_SECONDS} s, and this one takes {model.max_seconds:g} s"
    if {encoder.config.inner_width, decoder.inner_width} != {_INNER_RATIO * decoder.width}:
        return f"its feed-forward layers must be {_INNER_RATIO} times as wide as the model"
    if decoder.vocab_size not in _VOCABULARIES:
        sizes = ", ".join(map(str, _VOCABULARIES))
        return (
            f"it finds tokens by the vocabulary's size, which is {decoder.vocab_size} and not one of {sizes}"
        )
    if prompt.multilingual == (decoder.vocab_size == _ENGLISH_ONLY):
        return f"it takes a model for English-only if, and only if, it has {_ENGLISH_ONLY} tokens"
    num_text, num_languages, _ = _VOCABULARIES[decoder.vocab_size]
    names = ["endoftext", "startoftranscript", *_LANGUAGES[:num_languages], "translate", "transcribe"]
    places = {name: place for place, name in enumerate(names, num_text)}
    places["notimestamps"] = decoder.vocab_size - _NUM_TIME_TOKENS - 1
    found = {
        _OLD_CODES.get(token[2:-2], token[2:-2]): place for token, place in tokenizer.special_ids.items()
    }
    for name, place in places.items():
        if found.get(name) != place:
            return f"it takes token {place} for <|{name}|>, which this tokenizer does not"
    return None


# The .pt file


def write_file(model: Model, path: Path) -> None:
    """`model` is in a stock layout. openai-whisper ignores our entry, which says what OpenAI's leave out."""
    files = {name: content.decode() for name, content in model.tokenizer.files().items()}
    # A copy, or a tensor that is a view would bring all that it is a view of.
    weights = {name: tensor.clone() for name, tensor in openai_weights(model).items()}
    ours = native.describe(model) | {"tokenizer_files": files}
    # Given a path, torch would put the name of the staged file into the archive.
    with path.open("wb") as file:
        torch.save(
            {"dims": dimensions(model), "model_state_dict": weights, native.CHECKPOINT_KEY: ours}, file
        )


def load_file(path: Path) -> Model:
    """Reads one that we wrote, or OpenAI's own, whose tokenizer comes from the Hub."""
    checkpoint = read_tensors(path)
    if not isinstance(checkpoint, dict) or not {"dims", "model_state_dict"} <= checkpoint.keys():
        raise InputError(
            f"{path} is not a Whisper model in OpenAI's format, which has dims and model_state_dict. "
            "Give one that whisper.load_model reads."
        )
    with reading(path):
        sizes = checkpoint["dims"]
        weights = _renamed(checkpoint["model_state_dict"], [(theirs, ours) for ours, theirs in _NAMES])
        weights[MEL_FILTERS] = cached_mel_filters(int(sizes["n_mels"]))
        if (ours := checkpoint.get(native.CHECKPOINT_KEY)) is None:
            return _stock_model(sizes, weights)
        require_version(ours, native.FORMAT_VERSION, path)
        files = {name: content.encode() for name, content in ours["tokenizer_files"].items()}
        return native.build(ours, files, weights, {})


def _stock_model(sizes: Mapping[str, int], weights: dict[str, Tensor]) -> Model:
    def config(keys: dict[str, str]) -> dict[str, Any]:
        values = {ours: sizes[key] for ours, key in keys.items()}
        return values | {"inner_width": _INNER_RATIO * values["width"]}

    if (vocab_size := sizes["n_vocab"]) not in _VOCABULARIES:
        raise InputError(
            f"it has no tokenizer, and no released Whisper has its {vocab_size} tokens. "
            "Give the model as a transformers folder."
        )
    network = build_network(
        WhisperEncoder, config(_ENCODER_KEYS), DecoderConfig(**config(_DECODER_KEYS)), weights
    )
    _, num_languages, source = _VOCABULARIES[vocab_size]
    tokenizer = WhisperTokenizer(read_text(hub.fetch_file(source, "tokenizer.json"), "utf-8"))
    generation = read_json(hub.fetch_file(source, hf.GENERATION_FILE))
    suppressed, languages = generation["suppress_tokens"], _LANGUAGES[:num_languages]
    if _NEWEST_CODE in languages:
        place = tokenizer.token_id("<|translate|>")
        tokenizer = tokenizer.with_token(f"<|{_NEWEST_CODE}|>", place)
        suppressed = [token + (token >= place) for token in suppressed]
    multilingual = vocab_size != _ENGLISH_ONLY
    prompt = WhisperPrompt(
        tokenizer,
        languages=languages if multilingual else ["en"],
        multilingual=multilingual,
        max_seconds=_WINDOW_SECONDS,
    )
    return Model(
        network,
        tokenizer,
        prompt,
        suppressed_tokens=suppressed,
        suppressed_first_tokens=generation["begin_suppress_tokens"],
    )
