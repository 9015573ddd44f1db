"""The Canary family, and the reading and writing of its transformers folder, without transformers.

Cohere Transcribe has the same network in a slightly different layout, which is read and not written.
Canary's own format, the .nemo archive, is in nemo.py.
"""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.samples import mel_filters
from nemo_like.errors import InputError
from nemo_like.files import read_json, write_json
from nemo_like.formats import hf
from nemo_like.formats.weights import (
    ConfigSection,
    build_network,
    drop_tied_output,
    reading,
    write_tensors,
    write_tokenizer,
)
from nemo_like.logging import warn
from nemo_like.model import Model, SearchRules
from nemo_like.nn.decoder import CANARY_STYLE, DecoderConfig, fixed_positions
from nemo_like.nn.encoder import Encoder
from nemo_like.nn.fastconformer import FastConformer
from nemo_like.registry import Family
from nemo_like.text import sentencepiece as sp
from nemo_like.text.canary import Canary2Prompt, CanaryPrompt
from nemo_like.text.sentencepiece import UNIFIED, SentencePieceTokenizer

# The parts of a weight's name: ours, NeMo's and transformers'. They are matched between dots, in this order.
_ENCODER_NAMES = (
    ("encoder.projection", "encoder_decoder_proj", "decoder.proj"),
    ("encoder.features.window", "preprocessor.featurizer.window", "preprocessor.featurizer.window"),
    ("encoder.features.mel_filters", "preprocessor.featurizer.fb", "preprocessor.featurizer.fb"),
    ("subsampling.first", "pre_encode.conv.0", "subsampling.layers.0"),
    *(
        (f"subsampling.depthwise.{n}", f"pre_encode.conv.{3 * n + 2}", f"subsampling.layers.{3 * n + 2}")
        for n in range(5)
    ),
    *(
        (f"subsampling.pointwise.{n}", f"pre_encode.conv.{3 * n + 3}", f"subsampling.layers.{3 * n + 3}")
        for n in range(5)
    ),
    ("subsampling.out", "pre_encode.out", "subsampling.linear"),
    ("attention.query", "self_attn.linear_q", "self_attn.q_proj"),
    ("attention.key", "self_attn.linear_k", "self_attn.k_proj"),
    ("attention.value", "self_attn.linear_v", "self_attn.v_proj"),
    ("attention.out", "self_attn.linear_out", "self_attn.o_proj"),
    ("attention.distance", "self_attn.linear_pos", "self_attn.relative_k_proj"),
    ("attention.content_bias", "self_attn.pos_bias_u", "self_attn.bias_u"),
    ("attention.distance_bias", "self_attn.pos_bias_v", "self_attn.bias_v"),
    ("convolution.gate", "conv.pointwise_conv1", "conv.pointwise_conv1"),
    ("convolution.depthwise", "conv.depthwise_conv", "conv.depthwise_conv"),
    ("convolution.batch_norm", "conv.batch_norm", "conv.norm"),
    ("convolution.out", "conv.pointwise_conv2", "conv.pointwise_conv2"),
    ("up", "linear1", "linear1"),
    ("down", "linear2", "linear2"),
    ("feed_forward1_norm", "norm_feed_forward1", "norm_feed_forward1"),
    ("feed_forward2_norm", "norm_feed_forward2", "norm_feed_forward2"),
    ("attention_norm", "norm_self_att", "norm_self_att"),
    ("convolution_norm", "norm_conv", "norm_conv"),
    ("out_norm", "norm_out", "norm_out"),
)
_DECODER_NAMES = (
    ("decoder.embedding", "transf_decoder._embedding.token_embedding.weight", "decoder.embed_tokens.weight"),
    ("decoder.positions", "transf_decoder._embedding.position_embedding.pos_enc", "decoder.pos_emb.weight"),
    ("decoder.embedding_norm", "transf_decoder._embedding.layer_norm", "decoder.embedding_layernorm"),
    ("decoder.norm", "transf_decoder._decoder.final_layer_norm", "decoder.norm"),
    ("decoder.output_weight", "log_softmax.mlp.layer0.weight", "proj_out.weight"),
    ("decoder.output_bias", "log_softmax.mlp.layer0.bias", "proj_out.bias"),
    ("decoder.layers", "transf_decoder._decoder.layers", "decoder.layers"),
    ("self_attention_norm", "layer_norm_1", "input_layernorm"),
    ("cross_attention_norm", "layer_norm_2", "post_attention_layernorm"),
    ("feed_forward_norm", "layer_norm_3", "final_layernorm"),
    ("self_attention", "first_sub_layer", "self_attn"),
    ("cross_attention", "second_sub_layer", "encoder_attn"),
    ("feed_forward.up", "third_sub_layer.dense_in", "mlp.fc1"),
    ("feed_forward.down", "third_sub_layer.dense_out", "mlp.fc2"),
    ("query", "query_net", "q_proj"),
    ("key", "key_net", "k_proj"),
    ("value", "value_net", "v_proj"),
    ("out", "out_projection", "o_proj"),
)
_OURS, _NEMO, _TRANSFORMERS = range(3)
MEL_FILTERS, _WINDOW = "encoder.features.mel_filters", "encoder.features.window"
EMBEDDING, OUTPUT_WEIGHT, _POSITIONS = "decoder.embedding", "decoder.output_weight", "decoder.positions"

# Our settings, with their keys in config.json and what transformers assumes when one is absent.
_ENCODER_KEYS = {
    "width": ("hidden_size", 1024),
    "num_heads": ("num_attention_heads", 8),
    "num_layers": ("num_hidden_layers", 24),
    "inner_width": ("intermediate_size", 4096),
    "num_mels": ("num_mel_bins", 80),
    "subsampling_factor": ("subsampling_factor", 8),
    "subsampling_channels": ("subsampling_conv_channels", 256),
    "kernel_size": ("conv_kernel_size", 9),
    "scale_input": ("scale_input", True),
    "linear_bias": ("attention_bias", True),
    "conv_bias": ("convolution_bias", True),
    "dropout": ("dropout", 0.1),
    "attention_dropout": ("attention_dropout", 0.1),
}
_DECODER_KEYS = {
    "vocab_size": ("vocab_size", 16_384),
    "width": ("hidden_size", 1024),
    "num_heads": ("num_attention_heads", 8),
    "num_layers": ("num_hidden_layers", 8),
    "inner_width": ("intermediate_size", 4096),
    "max_positions": ("max_position_embeddings", 1024),
}
_FEATURE_KEYS = {
    "fft_size": ("n_fft", 512),
    "window_size": ("win_length", 400),
    "hop": ("hop_length", 160),
    "preemphasis": ("preemphasis", 0.97),
}
_CANARY_ENCODER = {"num_hidden_layers": 32, "num_mel_bins": 128, "scale_input": False}
_COHERE_ENCODER = _CANARY_ENCODER | {"hidden_size": 1280, "num_hidden_layers": 48, "intermediate_size": 5120}
_COHERE_ENCODER |= {"dropout": 0, "attention_dropout": 0}
_COHERE_MAX_SECONDS = 35
# They describe the file, or matter only to transformers' own training, batching and generation.
_HARMLESS = """
    _name_or_path architectures auto_map chunk_size_feed_forward dtype id2label label2id model_type
    output_attentions output_hidden_states problem_type return_dict torch_dtype transformers_version
    activation_dropout attention_dropout dropout_positions initializer_range layerdrop max_position_embeddings
    bos_token_id decoder_start_token_id eos_token_id pad_token_id is_decoder is_encoder_decoder use_cache
    decoder_config encoder_config tie_word_embeddings vocab_size
    feature_extractor_type feature_size padding_side padding_value processor_class return_attention_mask
    dither max_audio_clip_s min_energy_window_samples overlap_chunk_second
""".split()  # noqa: SIM905
# What CanaryProcessor.apply_transcription_request renders, for each prompt format.
_REQUEST = (
    "{%- set request = messages[0]['content'] | selectattr('type', 'equalto', 'text') | first -%}"
    "{%- set source = '<|' ~ request['source_language'] ~ '|>' -%}"
    "{%- set target = '<|' ~ request['target_language'] ~ '|>' -%}"
    "{%- set pnc = '<|pnc|>' if request['punctuation'] else '<|nopnc|>' -%}"
)
_TEMPLATES = {
    "canary": "<|startoftranscript|>{{ source }}"
    "{{ '<|transcribe|>' if source == target else '<|translate|>' }}{{ target }}{{ pnc }}",
    "canary2": "<|startofcontext|><|startoftranscript|><|emo:undefined|>{{ source }}{{ target }}{{ pnc }}"
    "<|noitn|><|notimestamp|><|nodiarize|>",
}


class Canary(Family):
    """NVIDIA's Canary and Cohere Transcribe: a FastConformer encoder, with a SentencePiece tokenizer."""

    encoders: ClassVar = {"fastconformer": FastConformer}
    tokenizers: ClassVar = {"sentencepiece": SentencePieceTokenizer}
    prompts: ClassVar = {prompt.name: prompt for prompt in (CanaryPrompt, Canary2Prompt)}
    model_types = ("canary", "cohere_asr")

    def load_folder(self, folder: Path, config: Mapping[str, Any], spares: Sequence[Path]) -> Model:
        return _load_folder(folder, config, spares)

    def initialize(self, encoder: Encoder) -> None:
        assert isinstance(encoder, FastConformer)
        encoder.subsampling.initialize()
        encoder.features.mel_filters = mel_filters(encoder.config.num_mels, encoder.config.fft_size)
        encoder.features.window = torch.hann_window(encoder.config.window_size, periodic=False)


# The weights' names


def _rename(name: str, sources: tuple[int, ...], target: int) -> str:
    table = _ENCODER_NAMES if re.match(r"encoder|preprocessor|decoder\.proj\.", name) else _DECODER_NAMES
    dotted = f".{name}."
    for row in table:
        for source in sources:
            dotted = dotted.replace(f".{row[source]}.", f".{row[target]}.")
    return dotted.strip(".")


def our_name(name: str) -> str:
    """From NeMo's name or transformers', since Cohere Transcribe's transformers checkpoint has NeMo's."""
    return _rename(name.removeprefix("model."), (_NEMO, _TRANSFORMERS), _OURS)


def nemo_name(name: str) -> str:
    return _rename(name, (_OURS,), _NEMO)


def _transformers_name(name: str) -> str:
    renamed = _rename(name, (_OURS,), _TRANSFORMERS)
    return renamed if renamed.startswith("proj_out.") else f"model.{renamed}"


def _sines_first(width: int) -> Tensor:
    """The order of channels that puts all the sines before the cosines, as transformers' Canary has them."""
    return torch.cat([torch.arange(0, width, 2), torch.arange(1, width, 2)])


# Reading


def _take(section: ConfigSection, keys: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    return {ours: section.take(key, default) for ours, (key, default) in keys.items()}


def _warn_of_unknown(section: ConfigSection, folder: Path) -> None:
    """A warning is enough for a section that the repository's own code shares, and transformers ignores."""
    if keys := section.unknown(_HARMLESS):
        warn(f"{folder} has settings that neither transformers nor nemo_like uses: {', '.join(keys)}.")


def _read_features(folder: Path, is_cohere: bool) -> dict[str, Any]:
    alone, in_processor = (hf.find_file(folder, n) for n in hf.FEATURE_FILES)
    values = read_json(in_processor).get("feature_extractor") if in_processor else None
    section = ConfigSection("feature_extractor", values or (read_json(alone) if alone else {}))
    section.only("sampling_rate", SAMPLE_RATE)
    settings = _take(section, _FEATURE_KEYS)
    settings["preemphasis"] = settings["preemphasis"] or 0.0
    _warn_of_unknown(section, folder)
    return settings | ({"dither": section.take("dither", 1e-5), "always_dither": True} if is_cohere else {})


def _read_encoder(config: Mapping[str, Any], is_cohere: bool) -> dict[str, Any]:
    given = config.get("encoder_config")
    section = ConfigSection(
        "encoder_config", _COHERE_ENCODER | (given or {}) if is_cohere else given or _CANARY_ENCODER
    )
    section.only("model_type", "parakeet_encoder")
    section.only("hidden_act", "silu")
    section.only("subsampler_hidden_act", "relu")
    section.only("subsampling_conv_kernel_size", 3)
    section.only("subsampling_conv_stride", 2)
    sizes = _take(section, _ENCODER_KEYS)
    section.only("num_key_value_heads", None, sizes["num_heads"])
    section.finish(_HARMLESS)
    return sizes


def _read_decoder(folder: Path, config: Mapping[str, Any], is_cohere: bool) -> DecoderConfig:
    name, values = ("config", config) if is_cohere else ("decoder_config", config.get("decoder_config"))
    section = ConfigSection(name, values)
    sizes = _take(section, _DECODER_KEYS)
    section.only("num_key_value_heads", None, sizes["num_heads"])
    section.only("head_dim", None, sizes["width"] // sizes["num_heads"])
    section.only("attention_bias", True)
    style = {
        "activation": section.only("hidden_act", "relu", "gelu"),
        "tied_output": config.get("tie_word_embeddings", not is_cohere),
    }
    if is_cohere:
        _warn_of_unknown(section, folder)
    else:
        section.finish(_HARMLESS)
        ConfigSection("config", config).finish(_HARMLESS)
    return DecoderConfig(**sizes, **CANARY_STYLE | style)


def _tokenizer_steps(stage: Any) -> Iterator[Mapping[str, Any]]:
    """A normaliser or pre-tokenizer, with its sequences flattened."""
    if stage is not None:
        inner = stage.get("normalizers") or stage.get("pretokenizers")
        yield from (step for child in inner for step in _tokenizer_steps(child)) if inner else [stage]


def tokenizer_from_json(definition: Mapping[str, Any]) -> SentencePieceTokenizer:
    """Rebuilds a SentencePiece model from the content of a tokenizer.json."""
    model = definition["model"]
    steps = [
        *_tokenizer_steps(definition.get("normalizer")),
        *_tokenizer_steps(definition.get("pre_tokenizer")),
    ]
    for kind in {model["type"], *(step["type"] for step in steps)} & {"WordPiece", "ByteLevel"}:
        raise InputError(f"its tokenizer is {kind}, and Canary's is SentencePiece. Use the model's own.")
    if model["type"] == "Unigram":
        texts, scores = dict(enumerate(text for text, _ in model["vocab"])), dict(model["vocab"])
    else:
        texts = {index: text for text, index in model["vocab"].items()}
        # SentencePiece merges the pair whose result scores highest, so an earlier merge gets a higher score.
        merged = [
            pair.replace(" ", "", 1) if isinstance(pair, str) else "".join(pair)
            for pair in model.get("merges", [])
        ]
        scores = {text: -rank for rank, text in reversed(list(enumerate(merged)))}
    added = {token["id"]: token["content"] for token in definition.get("added_tokens", [])}
    texts |= added
    unknown = texts.get(model.get("unk_id", -1)) or model.get("unk_token") or "<unk>"

    pieces = sp.parse_pieces()
    pieces.trainer_spec.model_type = sp.UNIGRAM if model["type"] == "Unigram" else sp.BPE
    for index in range(max(texts) + 1):
        text = texts.get(index, f"<|unused{index}|>")
        is_byte = model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        kind = sp.BYTE if is_byte else sp.USER_DEFINED if index in added else sp.NORMAL
        kind = sp.UNKNOWN if text == unknown else kind
        pieces.pieces.add(piece=text, type=kind, score=scores.get(text, -len(texts)))
    pieces.trainer_spec.byte_fallback = any(piece.type == sp.BYTE for piece in pieces.pieces)
    for step in steps:
        if step["type"] == "Precompiled":
            pieces.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"] or "")
    sp.text_processor(pieces)  # Fails here, where the file can be named, if the pieces make no model.
    return SentencePieceTokenizer({UNIFIED: pieces})


def _read_tokenizer(files: Sequence[Path]) -> SentencePieceTokenizer:
    if files[0].name == "tokenizer.json":
        with reading(files[0]):
            return tokenizer_from_json(read_json(files[0]))
    return SentencePieceTokenizer.from_files({path.name: path.read_bytes() for path in files})


def _load_folder(folder: Path, config: Mapping[str, Any], spares: Sequence[Path]) -> Model:
    is_cohere = config["model_type"] == "cohere_asr"
    with reading(folder):
        decoder = _read_decoder(folder, config, is_cohere)
        encoder = _read_encoder(config, is_cohere) | _read_features(folder, is_cohere)
        encoder |= {"output_width": decoder.width, "always_project": is_cohere}
        tokenizer = _read_tokenizer(hf.find_tokenizer(folder, spares))
        weights = hf.read_weights(folder, our_name)
        # transformers computes these itself, whatever the checkpoint holds.
        weights[MEL_FILTERS] = mel_filters(encoder["num_mels"], encoder["fft_size"])
        weights[_WINDOW] = torch.hann_window(encoder["window_size"], periodic=False)
        if not is_cohere:
            table = fixed_positions(decoder.max_positions, decoder.width)
            weights[_POSITIONS] = table[:, _sines_first(decoder.width)].contiguous()
        if decoder.tied_output:
            drop_tied_output(weights, OUTPUT_WEIGHT)
        network = build_network(FastConformer, encoder, decoder, weights)
        kind = Canary2Prompt if tokenizer.has_token("<|startofcontext|>") else CanaryPrompt
        limit = {"max_seconds": _COHERE_MAX_SECONDS} if is_cohere else {}
        prompt = kind(tokenizer, languages=tokenizer.languages(), **limit)
        return Model(
            network, tokenizer, prompt, window="fit", search=SearchRules(per_token=False, token_allowance=50)
        )


# Writing


def canary_parts(model: Model, target: str) -> tuple[FastConformer, SentencePieceTokenizer, CanaryPrompt]:
    """The encoder, the tokenizer and the prompt, if all three are ones that other runtimes have."""
    encoder, tokenizer, prompt = model.network.encoder, model.tokenizer, model.prompt
    if not (
        type(encoder) is FastConformer
        and (type(prompt) is CanaryPrompt or type(prompt) is Canary2Prompt)
        and isinstance(tokenizer, SentencePieceTokenizer)
    ):
        raise InputError(
            f"{target} cannot hold this model: it needs the fastconformer encoder and a canary prompt, and "
            f"this has {type(encoder).__name__} and {type(prompt).__name__}."
        )
    decoder = model.network.decoder.config
    for name in ("key_bias", "embedding_norm", "output_bias"):
        if not getattr(decoder, name):
            raise InputError(
                f"{target} cannot hold a decoder without {name}. Keep the model as a saved folder."
            )
    return encoder, tokenizer, prompt


def _has_interleaved_positions(model: Model) -> bool:
    """NeMo's table alternates sines and cosines, and transformers' has the sines first."""
    positions = model.network.decoder.positions.detach().cpu()
    return torch.allclose(positions, fixed_positions(*positions.shape), atol=1e-3)


def require_representable(model: Model) -> None:
    """Raises InputError if transformers' Canary cannot hold the model."""
    encoder, _, _ = canary_parts(model, "transformers")
    config, decoder = encoder.config, model.network.decoder.config
    if not isinstance(encoder.projection, torch.nn.Identity):
        raise InputError(
            "transformers' Canary has no projection between its encoder and decoder, and this model has one "
            f"({config.width} to {decoder.width} channels). Use --to nemo."
        )
    # transformers stores no filters, window or positions, so ours must be the ones that it computes.
    weights, table = model.network.state_dict(), fixed_positions(decoder.max_positions, decoder.width)
    computed = {
        _POSITIONS: table if _has_interleaved_positions(model) else table[:, _sines_first(decoder.width)],
        MEL_FILTERS: mel_filters(config.num_mels, config.fft_size),
        _WINDOW: torch.hann_window(config.window_size, periodic=False),
    }
    for name, expected in computed.items():
        if not torch.allclose(weights[name].cpu(), expected, atol=2e-3):
            raise InputError(
                f"transformers' Canary computes its own {name}, and this model's differs. Use --to nemo."
            )


def _reordered(name: str, tensor: Tensor, order: Tensor) -> Tensor:
    """A decoder weight after the channels of the residual stream are put in `order`."""
    if not name.startswith("decoder.") or name == "decoder.output_bias":
        return tensor
    if "norm." in name or ".out." in name or ".down." in name:
        return tensor[order]
    reads_audio = "cross_attention.key" in name or "cross_attention.value" in name
    return tensor if reads_audio or tensor.ndim == 1 else tensor[:, order]


def _weights_to_write(model: Model) -> dict[str, Tensor]:
    computed = (_POSITIONS, MEL_FILTERS, _WINDOW)
    weights = {name: t.cpu() for name, t in model.network.state_dict().items() if name not in computed}
    if not _has_interleaved_positions(model):
        return weights
    order = _sines_first(model.network.decoder.config.width)
    return {name: _reordered(name, tensor, order) for name, tensor in weights.items()}


def tokenizer_to_json(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    """For tokenizer.json. An aggregate tokenizer becomes one list, which cannot encode by language."""
    pieces, first = tokenizer.pieces, next(iter(tokenizer.parts.values()))
    unknown = next(index for index, piece in enumerate(pieces) if piece.type == sp.UNKNOWN)
    byte_fallback = first.trainer_spec.byte_fallback
    model: models.Model
    if tokenizer.is_unified and first.trainer_spec.model_type == sp.BPE:
        vocab = {piece.piece: index for index, piece in enumerate(pieces)}
        ranked = sorted(
            (piece for piece in pieces if piece.type == sp.NORMAL), key=lambda piece: -piece.score
        )
        splits = ((p.piece[:cut], p.piece[cut:]) for p in ranked for cut in range(1, len(p.piece)))
        merges = [pair for pair in splits if pair[0] in vocab and pair[1] in vocab]
        model = models.BPE(
            vocab, merges, unk_token=pieces[unknown].piece, fuse_unk=True, byte_fallback=byte_fallback
        )
    else:
        model = models.Unigram([(piece.piece, piece.score) for piece in pieces], unknown, byte_fallback)
    result = tokenizers.Tokenizer(model)
    if charsmap := first.normalizer_spec.precompiled_charsmap:
        result.normalizer = normalizers.Precompiled(charsmap)
    result.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    result.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback(), decoders.Fuse()])
    specials = (piece.piece for piece in pieces if sp.is_special(piece))
    result.add_special_tokens(
        [tokenizers.AddedToken(text, special=True, normalized=False) for text in specials]
    )
    return result


def write_folder(model: Model, folder: Path) -> None:
    encoder, tokenizer, prompt = canary_parts(model, "transformers")
    decoder, weights = model.network.decoder.config, _weights_to_write(model)
    first = prompt.encode(prompt.resolve({"source_lang": prompt.languages[0]}))[0]
    ids = {
        "bos_token_id": tokenizer.token_id("<|startoftranscript|>"),
        "eos_token_id": tokenizer.eos_id,
        "pad_token_id": tokenizer.pad_id,
    }
    encoder_config = {key: getattr(encoder.config, ours) for ours, (key, _) in _ENCODER_KEYS.items()}
    decoder_config = {key: getattr(decoder, ours) for ours, (key, _) in _DECODER_KEYS.items()}
    decoder_config |= {
        "num_key_value_heads": decoder.num_heads,
        "head_dim": decoder.width // decoder.num_heads,
    }
    config = {
        "architectures": ["CanaryForConditionalGeneration"],
        "model_type": "canary",
        "encoder_config": {"model_type": "parakeet_encoder", "layerdrop": 0.0, **encoder_config},
        "decoder_config": {"hidden_act": decoder.activation, **decoder_config, **ids},
        "vocab_size": decoder.vocab_size,
        "tie_word_embeddings": decoder.tied_output,
        "decoder_start_token_id": first,
        **ids,
    }
    features = {
        "feature_extractor_type": "ParakeetFeatureExtractor",
        "processor_class": "CanaryProcessor",
        "feature_size": encoder.config.num_mels,
        "sampling_rate": SAMPLE_RATE,
        **{key: getattr(encoder.config, ours) for ours, (key, _) in _FEATURE_KEYS.items()},
    }
    special = {"bos_token": "<|startoftranscript|>", "eos_token": "<|endoftext|>", "pad_token": "<pad>"}
    write_json(folder / hf.CONFIG_FILE, config)
    write_json(
        folder / hf.GENERATION_FILE,
        ids | {"decoder_start_token_id": first, "max_length": decoder.max_positions},
    )
    write_json(folder / "preprocessor_config.json", features)
    write_json(folder / "tokenizer_config.json", special | {"tokenizer_class": "TokenizersBackend"})
    opening = "▁" if tokenizer.is_unified else ""
    (folder / "chat_template.jinja").write_text(
        _REQUEST + opening + _TEMPLATES[prompt.name], encoding="utf-8"
    )
    tokenizer_to_json(tokenizer).save(str(folder / "tokenizer.json"))
    write_tokenizer(tokenizer, folder)
    write_tensors(folder / "model.safetensors", {_transformers_name(name): t for name, t in weights.items()})
