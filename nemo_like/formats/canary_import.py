"""Reads transformers' Canary and Cohere Transcribe layouts, without transformers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.samples import mel_filters
from nemo_like.files import read_json
from nemo_like.formats import canary_names as names
from nemo_like.formats import pieces_json, transformers_folder
from nemo_like.formats.sections import Section
from nemo_like.formats.weights import build_network, drop_tied_output, reading
from nemo_like.logging import warn
from nemo_like.model import Model, SearchRules
from nemo_like.nn.decoder import CANARY_STYLE, DecoderConfig, fixed_positions
from nemo_like.nn.fastconformer import FastConformer
from nemo_like.text.canary import Canary2Prompt, CanaryPrompt, CanaryTokenizer

# Our settings, with their keys in config.json and what transformers assumes when one is absent.
ENCODER_KEYS = {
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
DECODER_KEYS = {
    "vocab_size": ("vocab_size", 16_384),
    "width": ("hidden_size", 1024),
    "num_heads": ("num_attention_heads", 8),
    "num_layers": ("num_hidden_layers", 8),
    "inner_width": ("intermediate_size", 4096),
    "max_positions": ("max_position_embeddings", 1024),
}
FEATURE_KEYS = {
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


def sines_first(width: int) -> Tensor:
    """transformers' Canary puts all the sines before the cosines, where NeMo alternates them."""
    return torch.cat([torch.arange(0, width, 2), torch.arange(1, width, 2)])


def _take(section: Section, keys: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    return {ours: section.take(key, default) for ours, (key, default) in keys.items()}


def _warn_of_unknown(section: Section, folder: Path) -> None:
    """For sections that a repository shares with its own code. transformers reads no more of them."""
    if keys := section.unknown(_HARMLESS):
        warn(f"{folder} has settings that neither transformers nor nemo_like uses: {', '.join(keys)}.")


def _features(folder: Path, is_cohere: bool) -> dict[str, Any]:
    alone, in_processor = (
        transformers_folder.find_file(folder, n) for n in transformers_folder.FEATURE_FILES
    )
    values = read_json(in_processor).get("feature_extractor") if in_processor else None
    section = Section("feature_extractor", values or (read_json(alone) if alone else {}))
    section.only("sampling_rate", SAMPLE_RATE)
    settings = _take(section, FEATURE_KEYS)
    settings["preemphasis"] = settings["preemphasis"] or 0.0
    _warn_of_unknown(section, folder)
    return settings | ({"dither": section.take("dither", 1e-5), "always_dither": True} if is_cohere else {})


def _encoder(config: Mapping[str, Any], is_cohere: bool) -> dict[str, Any]:
    given = config.get("encoder_config")
    section = Section(
        "encoder_config", _COHERE_ENCODER | (given or {}) if is_cohere else given or _CANARY_ENCODER
    )
    section.only("model_type", "parakeet_encoder")
    section.only("hidden_act", "silu")
    section.only("subsampler_hidden_act", "relu")
    section.only("subsampling_conv_kernel_size", 3)
    section.only("subsampling_conv_stride", 2)
    sizes = _take(section, ENCODER_KEYS)
    section.only("num_key_value_heads", None, sizes["num_heads"])
    section.finish(_HARMLESS)
    return sizes


def _decoder(folder: Path, config: Mapping[str, Any], is_cohere: bool) -> DecoderConfig:
    section = (
        Section("config", config) if is_cohere else Section("decoder_config", config.get("decoder_config"))
    )
    sizes = _take(section, DECODER_KEYS)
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
        Section("config", config).finish(_HARMLESS)
    return DecoderConfig(**sizes, **CANARY_STYLE | style)


def _tokenizer(files: Sequence[Path]) -> CanaryTokenizer:
    if files[0].name == "tokenizer.json":
        with reading(files[0]):
            return pieces_json.read(read_json(files[0]))
    return CanaryTokenizer.from_files({path.name: path.read_bytes() for path in files})


def load_folder(folder: Path, config: Mapping[str, Any], spares: Sequence[Path]) -> Model:
    """`spares` may have the tokenizer, if the folder has none."""
    is_cohere = config["model_type"] == "cohere_asr"
    with reading(folder):
        decoder = _decoder(folder, config, is_cohere)
        encoder = _encoder(config, is_cohere) | _features(folder, is_cohere)
        encoder |= {"output_width": decoder.width, "always_project": is_cohere}
        tokenizer = _tokenizer(transformers_folder.require_tokenizer(folder, spares))
        weights = transformers_folder.read_weights(folder, names.our_name)
        # transformers computes these itself, whatever the checkpoint holds.
        weights[names.MEL_FILTERS] = mel_filters(encoder["num_mels"], encoder["fft_size"])
        weights[names.WINDOW] = torch.hann_window(encoder["window_size"], periodic=False)
        if not is_cohere:
            table = fixed_positions(decoder.max_positions, decoder.width)
            weights[names.POSITIONS] = table[:, sines_first(decoder.width)].contiguous()
        if decoder.tied_output:
            drop_tied_output(weights, names.OUTPUT_WEIGHT)
        network = build_network(FastConformer, encoder, decoder, weights)
        kind = Canary2Prompt if tokenizer.has_token("<|startofcontext|>") else CanaryPrompt
        limit = {"max_seconds": _COHERE_MAX_SECONDS} if is_cohere else {}
        prompt = kind(tokenizer, languages=tokenizer.languages(), **limit)
        return Model(network, tokenizer, prompt, window="fit", search=SearchRules(False, token_allowance=50))
