"""Reads a Whisper model from a transformers folder, without transformers."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.mel import mel_filters
from nemo_like.errors import InputError
from nemo_like.files import read_json, read_text
from nemo_like.formats import transformers_names as names
from nemo_like.formats.weights import build_network, read_tensors, reading
from nemo_like.model import Model
from nemo_like.nn.decoder import DecoderConfig
from nemo_like.nn.whisper_encoder import FFT_SIZE, WhisperEncoder, WhisperEncoderConfig
from nemo_like.text.whisper_prompt import WhisperPrompt
from nemo_like.text.whisper_tokenizer import WhisperTokenizer

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
# In order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ENGLISH_ONLY_VOCAB_SIZE = 51_864


def weights_entry(available: Collection[str]) -> str | None:
    """The file that holds the weights, or lists their shards."""
    return next((name for name in _WEIGHT_FILES if name in available), None)


def weight_files(entry: Path) -> list[str]:
    if entry.suffix != ".json":
        return [entry.name]
    with reading(entry):
        return sorted({Path(shard).name for shard in read_json(entry)["weight_map"].values()})


def tokenizer_files(available: Collection[str]) -> list[str]:
    if "tokenizer.json" in available:
        return ["tokenizer.json"]
    return ["vocab.json", "merges.txt", "added_tokens.json"]


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    for key, supported in (("model_type", "whisper"), ("activation_function", "gelu")):
        if config.get(key, supported) != supported:
            raise InputError(f"{path}: {key} is {config[key]!r}. Give a model whose {key} is {supported!r}.")
    return config


def _read_weights(folder: Path, available: Collection[str]) -> dict[str, Tensor]:
    entry = weights_entry(available)
    if entry is None:
        raise InputError(f"{folder} has no weights. Put model.safetensors, or its shards and index, there.")
    weights = {
        names.our_name(name): tensor
        for file in weight_files(folder / entry)
        for name, tensor in read_tensors(folder / file).items()
    }
    output = weights.pop("proj_out.weight", None)
    if output is not None and not torch.equal(weights.setdefault("decoder.embedding", output), output):
        raise InputError(
            f"{folder}: proj_out differs from the token embedding. Give a model with tie_word_embeddings."
        )
    return weights


def _read_tokenizer(folder: Path, available: Collection[str]) -> WhisperTokenizer:
    files = tokenizer_files(available)
    if not set(files) <= set(available):
        raise InputError(
            f"{folder} has no tokenizer. Copy in tokenizer.json from the model that it came from."
        )
    if len(files) == 1:
        with reading(folder / files[0]):
            return WhisperTokenizer(read_text(folder / files[0]))
    vocab, merges, added = (folder / name for name in files)
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocab), str(merges)))
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    ids = read_json(added)
    if (end := bpe.token_to_id("<|endoftext|>")) is not None:
        ids["<|endoftext|>"] = end
    for token in sorted(ids, key=ids.__getitem__):
        # As in the released files, time tokens and ordinary words are not marked special.
        is_special = re.fullmatch(r"<\|[a-z]+\|>", token) is not None
        bpe.add_tokens([tokenizers.AddedToken(token, special=is_special, normalized=False)])
        if bpe.token_to_id(token) != ids[token]:
            raise InputError(f"{added} does not continue {vocab.name}. Use files that were saved together.")
    return WhisperTokenizer(bpe.to_str())


def load_folder(folder: Path) -> Model:
    available = {path.name for path in folder.iterdir()}
    config = read_config(folder / CONFIG_FILE)
    # Older checkpoints keep the decoding settings in config.json.
    generation = config | (read_json(folder / GENERATION_FILE) if GENERATION_FILE in available else {})
    with reading(folder):
        encoder = WhisperEncoderConfig(**{ours: config[key] for ours, key in names.ENCODER_KEYS.items()})
        decoder = DecoderConfig(**{ours: config[key] for ours, key in names.DECODER_KEYS.items()})
        tokenizer = _read_tokenizer(folder, available)
        weights = _read_weights(folder, available)
        weights[names.MEL_FILTERS] = mel_filters(encoder.num_mels, FFT_SIZE)
        network = build_network(WhisperEncoder, encoder, decoder, weights)

        # An English-only model's tokenizer has the language tokens too, but the model never saw them.
        multilingual = generation.get("is_multilingual", decoder.vocab_size != _ENGLISH_ONLY_VOCAB_SIZE)
        codes = [token[2:-2] for token in tokenizer.special_ids if re.fullmatch(r"<\|[a-z]{2,3}\|>", token)]
        prompt = WhisperPrompt(
            tokenizer,
            languages=codes if multilingual else ["en"],
            multilingual=multilingual,
            max_seconds=network.encoder.max_samples // SAMPLE_RATE,
        )
        if tokenizer.token_id("<|notimestamps|>") >= decoder.vocab_size:
            raise InputError("the tokenizer is larger than the model's vocabulary. Use the model's own.")

        def token_list(key: str) -> list[int]:
            return [token for token in generation.get(key) or [] if 0 <= token < decoder.vocab_size]

        return Model(
            network,
            tokenizer,
            prompt,
            suppressed_tokens=token_list("suppress_tokens"),
            suppressed_first_tokens=token_list("begin_suppress_tokens"),
            extras={key: generation[key] for key in names.CARRIED_KEYS if key in generation},
        )
