"""Our own model folder, and the same content inside a training checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_like.errors import InputError, require_choice
from nemo_like.files import is_vacant, read_json, require_version, require_writable, staged_folder, write_json
from nemo_like.formats.weights import build_network, read_tensors, reading, write_tensors
from nemo_like.model import Model
from nemo_like.nn.decoder import DecoderConfig
from nemo_like.nn.whisper_encoder import WINDOWS, WhisperEncoder, WhisperEncoderConfig
from nemo_like.text.whisper_prompt import WhisperPrompt
from nemo_like.text.whisper_tokenizer import WhisperTokenizer

FORMAT_VERSION = 1
DESCRIPTION_FILE = "nemo_like.json"
WEIGHTS_FILE = "model.safetensors"
CHECKPOINT_KEY = "nemo_like"
_CHECKPOINT_PREFIX = "network."

# A description names its parts from these tables, so loading one never imports or calls what it says.
ENCODERS = {"whisper": (WhisperEncoder, WhisperEncoderConfig)}
TOKENIZERS = {"whisper": WhisperTokenizer}
PROMPTS = {"whisper": WhisperPrompt}


def _describe(model: Model) -> dict[str, Any]:
    encoder = model.network.encoder
    encoder_name = next(name for name, (kind, _) in ENCODERS.items() if isinstance(encoder, kind))
    return {
        "format_version": FORMAT_VERSION,
        "encoder": {"name": encoder_name, "settings": asdict(encoder.config)},
        "decoder": asdict(model.network.decoder.config),
        "tokenizer": {"name": model.tokenizer.name, "files": sorted(model.tokenizer.files())},
        "prompt": {"name": model.prompt.name, "settings": model.prompt.settings()},
        "window": model.window,
        "suppressed_tokens": model.suppressed_tokens,
        "suppressed_first_tokens": model.suppressed_first_tokens,
        "extras": model.extras,
    }


def restore_decoding(model: Model, description: Mapping[str, Any]) -> None:
    """Sets the parts of a description that training changes."""
    require_choice("window", description["window"], WINDOWS)
    model.window = description["window"]
    model.suppressed_tokens = list(description["suppressed_tokens"])
    model.suppressed_first_tokens = list(description["suppressed_first_tokens"])


def _build(
    description: Mapping[str, Any], files: Mapping[str, bytes], weights: Mapping[str, Tensor]
) -> Model:
    def part(kind: str, table: Mapping[str, Any]) -> Any:
        require_choice(f"the {kind}", description[kind]["name"], table)
        return table[description[kind]["name"]]

    encoder_type, config_type = part("encoder", ENCODERS)
    encoder_config = config_type(**description["encoder"]["settings"])
    network = build_network(encoder_type, encoder_config, DecoderConfig(**description["decoder"]), weights)
    tokenizer = part("tokenizer", TOKENIZERS).from_files(files)
    prompt = part("prompt", PROMPTS)(tokenizer, **description["prompt"]["settings"])
    model = Model(network, tokenizer, prompt, extras=description["extras"])
    restore_decoding(model, description)
    return model


def save_folder(model: Model, folder: Path) -> None:
    require_writable(folder)
    if not is_vacant(folder) and not (folder / DESCRIPTION_FILE).is_file():
        raise InputError(f"{folder} holds something other than a saved model. Choose a new or empty folder.")
    with staged_folder(folder) as staging:
        write_tensors(staging / WEIGHTS_FILE, model.network.state_dict())
        for name, content in model.tokenizer.files().items():
            (staging / name).write_bytes(content)
        write_json(staging / DESCRIPTION_FILE, _describe(model))


def load_folder(folder: Path) -> Model:
    description = read_json(folder / DESCRIPTION_FILE)
    require_version(description, FORMAT_VERSION, folder / DESCRIPTION_FILE)
    with reading(folder):
        files = {name: (folder / Path(name).name).read_bytes() for name in description["tokenizer"]["files"]}
        return _build(description, files, read_tensors(folder / WEIGHTS_FILE))


def checkpoint_entry(model: Model) -> dict[str, Any]:
    """What makes a Lightning checkpoint a whole model. It holds plain values only."""
    return _describe(model) | {"tokenizer_files": model.tokenizer.files()}


def load_checkpoint(path: Path) -> Model:
    checkpoint = read_tensors(path)
    if not isinstance(checkpoint, dict) or CHECKPOINT_KEY not in checkpoint:
        raise InputError(f"{path} was not written by nemo_like. Give a model folder or a Hub id instead.")
    with reading(path):
        entry = checkpoint[CHECKPOINT_KEY]
        require_version(entry, FORMAT_VERSION, path)
        weights = {
            name.removeprefix(_CHECKPOINT_PREFIX): tensor
            for name, tensor in checkpoint["state_dict"].items()
            if name.startswith(_CHECKPOINT_PREFIX)
        }
        return _build(entry, entry["tokenizer_files"], weights)
