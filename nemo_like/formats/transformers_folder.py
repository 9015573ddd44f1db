"""The files of a transformers folder that every family has."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_like.errors import InputError
from nemo_like.files import read_json
from nemo_like.formats.weights import read_tensors, reading
from nemo_like.text.canary_tokenizer import is_tokenizer_file

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
FEATURE_FILES = ("preprocessor_config.json", "processor_config.json")
_MODEL_TYPES = ("whisper", "canary", "cohere_asr")
# In order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def weights_entry(available: Collection[str]) -> str | None:
    """The file that holds the weights, or lists their shards."""
    return next((name for name in _WEIGHT_FILES if name in available), None)


def weight_files(entry: Path) -> list[str]:
    if entry.suffix != ".json":
        return [entry.name]
    with reading(entry):
        return sorted({Path(shard).name for shard in read_json(entry)["weight_map"].values()})


def tokenizer_files(available: Collection[str]) -> list[str]:
    """Our exports add their SentencePiece models, which tokenizer.json cannot always stand for."""
    if own := sorted(filter(is_tokenizer_file, available)):
        return own
    return (
        ["tokenizer.json"]
        if "tokenizer.json" in available
        else ["vocab.json", "merges.txt", "added_tokens.json"]
    )


def require_tokenizer(folder: Path, available: Collection[str]) -> list[str]:
    files = tokenizer_files(available)
    if not set(files) <= set(available):
        raise InputError(
            f"{folder} has no tokenizer. Copy in tokenizer.json from the model that it came from."
        )
    return files


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if config.get("model_type") not in _MODEL_TYPES:
        raise InputError(
            f"{path}: model_type is {config.get('model_type')!r}. "
            f"Give a model of type {', '.join(_MODEL_TYPES)}."
        )
    return config


def read_weights(folder: Path, available: Collection[str], rename: Callable[[str], str]) -> dict[str, Tensor]:
    entry = weights_entry(available)
    if entry is None:
        raise InputError(f"{folder} has no weights. Put model.safetensors, or its shards and index, there.")
    files = weight_files(folder / entry)
    return {rename(name): tensor for file in files for name, tensor in read_tensors(folder / file).items()}
